#include "server/core/workers/pins.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace towline::core {

TaskHandle Pins::Head(PinLine& line) {
  for (; !line.chunks.empty(); line.chunks.erase(line.chunks.begin())) {
    auto& [row, next] = *line.chunks.begin();
    TaskHandle task = groups_.Find(next);
    if (!task || task.chunk->row != row) continue;
    for (; task.index < task.chunk->end_index(); next.index = ++task.index) {
      if (task->state != Task::State::kRunning && !task->finished()) return task;
    }
  }
  return {};
}

uint64_t Pins::RunLength(TaskHandle head, uint64_t limit) {
  const uint64_t first = head.index;
  const uint64_t end = std::min(head.chunk->end_index(), first + limit);
  while (head.index < end && head->state == Task::State::kReady) ++head.index;
  return head.index - first;
}

bool Pins::RefuseUnsuited(const Worker& worker, const TaskHandle& head) {
  const Spec& spec = head.spec();
  std::string message;
  if (!worker.handlers.contains(spec.handler)) {
    message = absl::StrCat("worker `", worker.name, "` has no handler `", spec.handler,
                           "`; it has: ", absl::StrJoin(worker.handlers, ", "));
  } else if (spec.has_blobs && !worker.reads_blobs) {
    message = absl::StrCat("worker `", worker.name, "` does not read blobs");
  } else {
    return false;
  }
  lifecycle_.Finish(
      head, {.reason = v1::FAILURE_REASON_ERROR, .message = message, .worker = worker.name});
  return true;
}

void Pins::Review(PinKey key) {
  PinLine* line = pin_table_.Find(key);
  if (line == nullptr) return;
  const Worker* worker = workers_.Find(line->name_space, line->worker.name());
  if (worker != nullptr && worker->pin_key == key) {
    workers_.Stir(*worker);
  } else {
    while (const TaskHandle task = Head(*line)) lifecycle_.LoseState(task);
  }
  if (!Head(*line)) pin_table_.Erase(key);
}

}  // namespace towline::core
