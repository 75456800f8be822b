// What each role may do. A refusal is PERMISSION_DENIED, and says which token it takes.

#ifndef TOWLINE_SERVER_RPC_ROLES_H_
#define TOWLINE_SERVER_RPC_ROLES_H_

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "server/access/access.h"
#include "server/core/core.h"
#include "towline/v1/coordinator.pb.h"

namespace towline {

// Whether a role may begin an RPC, such as "Submit".
absl::Status AuthorizeMethod(Role role, absl::string_view method);

// The same for a call on its way to the core, where it can also matter which group, handler and
// sponsor it names.
absl::Status AuthorizeCall(Role role, core::PeerId session, const v1::Call& call,
                           const core::Core& core);

}  // namespace towline

#endif  // TOWLINE_SERVER_RPC_ROLES_H_
