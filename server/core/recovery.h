#ifndef TOWLINE_SERVER_CORE_RECOVERY_H_
#define TOWLINE_SERVER_CORE_RECOVERY_H_

#include <vector>

#include "absl/status/status.h"
#include "server/core/core.h"
#include "server/core/parts.h"

namespace towline::core {

// Fills new parts with the state that a store's rows describe. See Core::Recover.
absl::Status RecoverState(Parts& parts, Core::Scan scan, const std::vector<v1::BlobRef>& blobs);

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_RECOVERY_H_
