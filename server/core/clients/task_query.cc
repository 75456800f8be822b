#include "server/core/clients/task_query.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/time.h"
#include "server/core/base/hash.h"

namespace towline::core {
namespace {

constexpr size_t kMaxRunningShown = 1000;

// More would not fit in a response.
constexpr int kMaxTasksShown = kBatchBytes / kBatchItemBytes;

std::vector<uint64_t> RunningTasks(const WorkerTable& table, Group& group) {
  std::vector<uint64_t> indices;
  const std::string& name_space = group.record.name_space();
  const WorkerTable::Listing& workers = table.listing();
  for (auto entry = workers.lower_bound({name_space, ""});
       entry != workers.end() && entry->first.first == name_space; ++entry) {
    entry->second->attempts.ForEach([&](const Attempt& attempt) {
      const TaskHandle task =
          attempt.task.group == group.id ? group.Find(attempt.task.index) : TaskHandle();
      if (task && task->state == Task::State::kRunning && task->attempt == attempt.id) {
        indices.push_back(task.index);
      }
      return true;
    });
  }
  std::ranges::sort(indices);
  indices.resize(std::min(indices.size(), kMaxRunningShown));
  return indices;
}

v1::TaskState StateOf(v1::FailureReason reason) {
  if (reason == v1::FAILURE_REASON_UNSPECIFIED) return v1::TASK_STATE_SUCCEEDED;
  return reason == v1::FAILURE_REASON_CANCELLED ? v1::TASK_STATE_CANCELLED : v1::TASK_STATE_FAILED;
}

}  // namespace

void Describe(const WorkerTable& workers, const TaskHandle& task, v1::TaskInfo& info) {
  if (!task) return;
  info.set_index(task.index);
  info.set_handler(task.spec().handler);
  info.set_title(task.spec().options.title());
  if (task->state == Task::State::kDone) {
    const ResultHandle result = task.group->ResultFrom(task->position);
    info.set_state(StateOf(result.reason()));
    return info.set_generation(result.update->record.generations(result.offset));
  }
  info.set_generation(task.group->HistoryOf(task.index).generation());
  if (task->state != Task::State::kRunning) return info.set_state(v1::TASK_STATE_WAITING);
  const Worker& worker = *workers.Find(task->worker);
  info.set_state(v1::TASK_STATE_RUNNING);
  info.set_worker(worker.name);
  ToProto(worker.attempts.Find(task->attempt)->send_time, info.mutable_dispatch_time());
}

TaskQuery::TaskQuery(Context& context, GroupTable& groups, const WorkerTable& workers, PeerId peer,
                     Group& group, const v1::GetTasksRequest& request)
    : context_(context),
      groups_(groups),
      peer_(peer),
      group_(group.id),
      commit_(group.last_commit),
      with_input_(request.with_input()) {
  const auto add = [&](const TaskHandle& task) {
    if (snapshot_.tasks_size() < kMaxTasksShown) Describe(workers, task, *snapshot_.add_tasks());
  };
  for (const uint64_t index : request.indices()) add(group.Find(index));
  for (const std::string& key : request.keys()) {
    const auto found = group.index_of_key.find(WideHash(key, 0));
    add(found == group.index_of_key.end() ? TaskHandle() : group.Find(found->second));
  }
  if (!request.indices().empty() || !request.keys().empty()) return;
  for (const uint64_t index : RunningTasks(workers, group)) add(group.Find(index));
}

absl::StatusOr<OpenCall::Turn> TaskQuery::Read(v1::Reply& reply, size_t& message_bytes) {
  if (!context_.journal.IsDurable(commit_)) return Turn{Stop::kCommitting};
  Group* group = groups_.Find(group_);
  if (group == nullptr) return absl::NotFoundError(absl::StrCat("group ", group_, " is released"));

  v1::GetTasksResponse& response = *reply.mutable_get_tasks();
  for (const v1::TaskInfo& info : snapshot_.tasks()) {
    const bool wants_input = with_input_ && info.state() != v1::TASK_STATE_UNSPECIFIED;
    const TaskHandle task = wants_input ? group->Find(info.index()) : TaskHandle();
    const Page* page = nullptr;
    size_t bytes = kBatchItemBytes + info.handler().size() + info.title().size();
    if (task && task.has_input()) {
      const PageEntry input = task.input();
      TOWLINE_ASSIGN_OR_RETURN(page, context_.pages.Find(input.row, input.page_size));
      if (page == nullptr) return Turn{response.tasks().empty() ? Stop::kLoading : Stop::kDone};
      bytes += page->EntryBytes(input.offset);
    }
    if (message_bytes + bytes + kKiB > kMaxResponseBytes) {
      return Turn{response.tasks().empty() ? Stop::kFull : Stop::kDone};
    }
    message_bytes += bytes;
    v1::TaskInfo& copy = *response.add_tasks() = info;
    if (page == nullptr) continue;
    page->ReadInput(task.input().offset, *copy.mutable_input());
    if (context_.stand_ins.IsReader(peer_)) continue;
    const auto obstacle = context_.stand_ins.FillReply(*copy.mutable_input(), message_bytes);
    if (obstacle.ok() && !obstacle->has_value()) continue;
    response.mutable_tasks()->RemoveLast();
    if (!response.tasks().empty()) break;
    TOWLINE_RETURN_IF_ERROR(obstacle.status());
    return Turn{obstacle->value_or(Stop::kFull)};
  }
  return Turn{Stop::kDone};
}

}  // namespace towline::core
