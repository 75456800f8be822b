// What the error of a call that has given up says about the call's effect.
// python/towline/_base/outcome.py has the same advice.

#ifndef TOWLINE_CLIENT_INTERNAL_OUTCOME_H_
#define TOWLINE_CLIENT_INTERNAL_OUTCOME_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "client/options.h"
#include "towline/v1/coordinator.pb.h"

namespace towline::client_internal {

// How far a request has got. Of several, the greatest says the most.
enum class Reach : uint8_t {
  kRefused,
  kUnsent,
  kSent,  // It may have taken effect.
};

// Whether a call has run out of time or patience, as opposed to being refused.
inline bool GaveUp(const absl::Status& status) {
  return absl::IsDeadlineExceeded(status) || absl::IsUnavailable(status);
}

// How to repeat a Submit, whose tasks are `named` if they have keys or a first index.
absl::string_view HowToRepeatTasks(const GroupRef& group, bool named);

// How to repeat a request other than a Submit. Empty if it changes nothing.
absl::string_view HowToRepeat(const v1::Call& request);

// `cause`, and that the request was withdrawn, or else that its outcome is unknown, with `advice`.
// A refusal says it all, and so does the error of a request that has no advice.
absl::Status WithOutcome(const absl::Status& cause, Reach reach, absl::string_view advice);

}  // namespace towline::client_internal

#endif  // TOWLINE_CLIENT_INTERNAL_OUTCOME_H_
