// Checks of what peers send, as far as they need no state. Each returns INVALID_ARGUMENT naming the
// field, or RESOURCE_EXHAUSTED naming the limit.

#ifndef TOWLINE_SERVER_CORE_VALIDATE_H_
#define TOWLINE_SERVER_CORE_VALIDATE_H_

#include <cstddef>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "towline/v1/coordinator.pb.h"
#include "towline/v1/worker.pb.h"

namespace towline::core {

absl::Status Validate(const v1::Call& call);
absl::Status Validate(const v1::Hello& hello);

// `field` is the packet's name in an error.
absl::Status Validate(const v1::Packet& packet, absl::string_view field, size_t max_bytes);

// The refusal of `amount` units of something whose limit is `limit`.
absl::Status OverLimit(absl::string_view what, size_t amount, size_t limit, absl::string_view unit);

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_VALIDATE_H_
