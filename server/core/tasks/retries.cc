#include "server/core/tasks/retries.h"

#include <cstdint>

#include "absl/container/btree_map.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"

namespace towline::core {
namespace {

absl::Status CheckRevivable(const TaskHandle& task) {
  if (task.spec().options.has_yield_to()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "task ", task.index, " is a generator whose stream has ended; submit a new one"));
  }
  // A gate that has opened for its output does not close again.
  if (task.group->pins.contains(task.index) && task.succeeded()) {
    return absl::FailedPreconditionError(
        absl::StrCat("task ", task.index, " cannot run again yet: unfinished tasks depend on it"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Retries::Revive(Group& group, const std::vector<Corrections::Target>& targets,
                             const Corrections::Content& content) {
  if (group.anonymous()) {
    return absl::FailedPreconditionError("the tasks of an anonymous group cannot be retried");
  }
  if (targets.empty()) return absl::OkStatus();
  for (const auto& [task, place] : targets) TOWLINE_RETURN_IF_ERROR(CheckRevivable(task));
  TOWLINE_RETURN_IF_ERROR(corrections_.Correct(group, targets, content));
  // All are revived before any gate is looked at, since they may depend on each other.
  absl::btree_map<uint64_t, Chunk*> gated;
  for (const auto& [task, place] : targets) {
    lifecycle_.Revive(task);
    if (task.chunk->gate != nullptr) gated[task.chunk->first_index] = task.chunk;
  }
  for (const auto& [first_index, chunk] : gated) dependencies_.Attach(group, *chunk);
  ++group.retry_calls;
  lifecycle_.RaiseBarrier(group);
  return absl::OkStatus();
}

}  // namespace towline::core
