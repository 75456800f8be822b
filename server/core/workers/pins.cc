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
  Worker* worker = workers_.Find(line->name_space, line->worker.name());
  if (worker != nullptr && worker->pin_key != key) worker = nullptr;
  if (worker == nullptr && !Head(*line)) return pin_table_.Erase(key);

  const bool hosted = line->worker.has_host();
  if (hosted ? LearnEndOfHost(key, *line) : worker == nullptr) {
    if (worker != nullptr) roster_.Evict(*worker);
    while (const TaskHandle task = Head(*line)) lifecycle_.LoseState(task);
    return pin_table_.Erase(key);
  }
  if (worker != nullptr) workers_.Stir(*worker);
  if (!hosted && !Head(*line)) pin_table_.Erase(key);
}

// Sets PinLine::end_of_host and returns true, or has the line reviewed again when it can.
bool Pins::LearnEndOfHost(PinKey key, PinLine& line) {
  const TaskHandle host = groups_.Find(line.name_space, TaskKey::Of(line.worker.host()));
  if (host && !host.group->Published(host)) {
    host.group->guests[host.index].insert(key);
    return false;
  }
  v1::Result result;
  if (host && !host.succeeded()) {
    const auto [update, offset] = host.group->ResultFrom(host->position);
    const absl::StatusOr<const Page*> page = context_.pages.Find(update->row, update->page_size());
    if (page.ok() && *page == nullptr) {
      loading_.insert(key);
      return false;
    }
    if (page.ok()) (*page)->ReadResult(offset, result);
  }
  const std::string& message = result.failure().message();
  line.end_of_host = message.empty() ? "the task that hosted it has ended" : message;
  return true;
}

}  // namespace towline::core
