#include "client/internal/outcome.h"

#include "absl/strings/str_cat.h"

namespace towline::client_internal {

absl::string_view HowToRepeatTasks(const GroupRef& group, bool named) {
  if (group.kind() == GroupRef::Kind::kAnonymous || group.kind() == GroupRef::Kind::kChildren) {
    return "a task may have run, so repeat only what may run twice";
  }
  if (named) return "repeat the call with the same keys or first_index, which adds no task twice";
  return "to add no task twice, repeat the call with first_index set to the group's first_index "
         "plus the number of tasks that it had before; where others add to the group too, always "
         "give keys";
}

absl::string_view HowToRepeat(const v1::Call& request) {
  constexpr absl::string_view kSafe = "the call is safe to repeat";
  switch (request.request_case()) {
    case v1::Call::kCancel:
    case v1::Call::kDrainWorker:
    case v1::Call::kOpenQueue:
    case v1::Call::kCloseQueue:
    case v1::Call::kFinishTeam:
    case v1::Call::kLeaveTeam:
      return kSafe;
    case v1::Call::kRelease:
    case v1::Call::kDeleteTopic:
    case v1::Call::kDeleteQueue:
      return "the call is safe to repeat until the name is used again";
    case v1::Call::kRetry:
      return "look at the tasks first, since a repeat also runs those that have failed again";
    case v1::Call::kPublish:
      if (request.publish().events().empty()) return kSafe;
      return "look at the topic first, since a repeat may publish the events twice";
    case v1::Call::kExchange:
      // If the first took effect, a repeat finds the items that it acknowledges gone.
      if (!request.exchange().acks().empty()) return kSafe;
      return "a repeat may put the items twice; only a named producer can be run again safely";
    default:
      return "";
  }
}

absl::Status WithOutcome(const absl::Status& cause, Reach reach, absl::string_view advice) {
  if (reach == Reach::kRefused || advice.empty()) return cause;
  if (reach == Reach::kUnsent) {
    return {cause.code(), absl::StrCat(cause.message(), "; the request was withdrawn unsent")};
  }
  return {cause.code(), absl::StrCat(cause.message(), "; the outcome is unknown: ", advice)};
}

}  // namespace towline::client_internal
