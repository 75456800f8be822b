// Who may call the coordinator, and from where.

#ifndef TOWLINE_SERVER_RPC_ACCESS_H_
#define TOWLINE_SERVER_RPC_ACCESS_H_

#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace towline {

// Checks the value of a call's `authorization` metadata. Any value will do if `token` is empty.
absl::Status Authenticate(absl::string_view authorization, const std::string& token);

// Refuses an address that is malformed, or that other machines can reach unless `plaintext`.
absl::Status CheckListener(absl::string_view address, bool plaintext);

}  // namespace towline

#endif  // TOWLINE_SERVER_RPC_ACCESS_H_
