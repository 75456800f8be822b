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
absl::Status Validate(const v1::PackedOutcomes& outcomes);

// `field` is the packet's name in an error.
absl::Status Validate(const v1::Packet& packet, absl::string_view field, size_t max_bytes);

// The refusal of `amount` units of something whose limit is `limit`.
absl::Status OverLimit(absl::string_view what, size_t amount, size_t limit, absl::string_view unit);

// Streams stop being read long before this. It bounds the calls that arrive all at once.
inline constexpr size_t kMaxUncommittedBytes = size_t{256} << 20;

// Refuses new data while more than that waits for the disk.
absl::Status CheckUncommitted(size_t bytes);

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_VALIDATE_H_
