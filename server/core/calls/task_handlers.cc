// The calls on groups, tasks and workers.

#include <memory>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "common/status.h"
#include "server/core/base/hash.h"
#include "server/core/base/submit_inputs.h"
#include "server/core/calls/handlers.h"
#include "server/core/clients/task_query.h"
#include "server/core/parts.h"

namespace towline::core::handlers {
namespace {

using Indices = google::protobuf::RepeatedField<uint64_t>;

// Visits the tasks that are kept among `indices`, or all tasks if it is empty.
void ForEachTask(Group& group, const Indices& indices,
                 absl::FunctionRef<void(const TaskHandle&)> visit) {
  for (const uint64_t index : indices) {
    if (const TaskHandle task = group.Find(index)) visit(task);
  }
  if (!indices.empty()) return;
  for (auto& [end_index, chunk] : group.chunks) {
    for (TaskHandle task{&group, &chunk, chunk.first_index}; task.index < end_index; ++task.index) {
      visit(task);
    }
  }
}

// Returns the tasks that the request revives, each once.
std::vector<Corrections::Target> FindTargets(Group& group, const v1::RetryRequest& request) {
  const Indices& indices = request.indices();
  std::vector<Corrections::Target> targets;
  absl::flat_hash_set<uint64_t> seen;
  int visited = 0;
  ForEachTask(group, indices, [&](const TaskHandle& task) {
    const int place = indices.empty() ? 0 : visited++;
    if (task->state == Task::State::kDone && (request.even_if_succeeded() || !task.succeeded()) &&
        (indices.empty() || seen.insert(task.index).second)) {
      targets.push_back({task, place});
    }
  });
  return targets;
}

bool MayHaveStarted(const Parts& parts, const TaskHandle& task) {
  return parts.workers.roster.MayBeHeld(task) || task.group->HistoryOf(task.index).attempts() > 0;
}

// The answer to a change, and when it may be given.
struct Changed {
  uint64_t count;
  Commit commit;
};

// Applies `change` to the request's group, unless its request id shows that this was done before.
template <typename Request>
absl::StatusOr<Changed> ChangeOnce(Parts& parts, const Caller& caller, const Request& request,
                                   const Indices& indices, uint64_t details_hash,
                                   absl::FunctionRef<absl::StatusOr<uint64_t>(Group&)> change) {
  uint64_t content_hash = Hash(caller.call.request_case(), details_hash);
  for (const uint64_t index : indices) content_hash = Hash(index, content_hash);
  const RequestLog::Request key{caller.name_space, request.request_id(), content_hash};
  TOWLINE_ASSIGN_OR_RETURN(const RequestLog::Entry* earlier, parts.tasks.requests.Find(key));
  if (earlier != nullptr) return Changed{earlier->answer, parts.context.journal.latest()};

  TOWLINE_ASSIGN_OR_RETURN(Group * group,
                           parts.task_tables.groups.Resolve(caller.name_space, request.group()));
  for (const uint64_t index : indices) TOWLINE_RETURN_IF_ERROR(group->CheckIndex(index));
  TOWLINE_ASSIGN_OR_RETURN(const uint64_t count, change(*group));
  parts.tasks.requests.Add(key, *group, count);
  parts.tasks.retention.Touch(*group);
  return Changed{count, group->last_commit};
}

}  // namespace

absl::StatusOr<Commit> Submit(Parts& parts, const Caller& caller, v1::Reply& reply) {
  TOWLINE_ASSIGN_OR_RETURN(
      Group * group,
      parts.intake.Submit(caller.name_space, caller.call.submit(), *reply.mutable_submit()));
  parts.tasks.retention.Touch(*group);
  // Who submits one task to an anonymous group that is being read wants its result. If that comes
  // soon, one message carries both, and the round trip has four messages instead of five.
  if (group->anonymous() && group->readers > 0 && InputCount(caller.call.submit()) == 1) {
    parts.sessions.Linger(caller.key.first);
  }
  return group->last_commit;
}

absl::StatusOr<Commit> Cancel(Parts& parts, const Caller& caller, v1::Reply& reply) {
  const v1::CancelRequest& request = caller.call.cancel();
  const auto cancel = [&](Group& group) {
    uint64_t count = 0;
    ForEachTask(group, request.indices(), [&](const TaskHandle& task) {
      if (task->finished() || (request.only_unstarted() && MayHaveStarted(parts, task))) return;
      const Worker* worker =
          task->state == Task::State::kRunning ? parts.workers.table.Find(task->worker) : nullptr;
      parts.tasks.lifecycle.Abandon(task);
      parts.tasks.lifecycle.Finish(
          task, {.reason = v1::FAILURE_REASON_CANCELLED,
                 .message = "cancelled",
                 .worker = worker == nullptr ? absl::string_view() : worker->name});
      ++count;
    });
    return count;
  };
  TOWLINE_ASSIGN_OR_RETURN(const Changed changed,
                           ChangeOnce(parts, caller, request, request.indices(),
                                      request.only_unstarted() ? 1 : 0, cancel));
  reply.mutable_cancel()->set_cancelled(changed.count);
  return changed.commit;
}

absl::StatusOr<Commit> Retry(Parts& parts, const Caller& caller, v1::Reply& reply) {
  const v1::RetryRequest& request = caller.call.retry();
  const auto retry = [&](Group& group) -> absl::StatusOr<uint64_t> {
    const std::vector<Corrections::Target> targets = FindTargets(group, request);
    TOWLINE_RETURN_IF_ERROR(parts.tasks.retries.Revive(
        group, targets,
        {.inputs = SubmitInputs(request),
         .shared = request.has_shared() ? &request.shared() : nullptr,
         .options = request.has_options() ? &request.options() : nullptr}));
    if (request.has_note()) {
      group.record.set_note(request.note());
      parts.task_tables.secrets.GiveToGroup(group, request.options().secrets());
      parts.tasks.lifecycle.Save(group);
    }
    return targets.size();
  };
  TOWLINE_ASSIGN_OR_RETURN(
      const Changed changed,
      ChangeOnce(parts, caller, request, request.indices(), Corrections::Hash(request), retry));
  reply.mutable_retry()->set_retried(changed.count);
  return changed.commit;
}

absl::StatusOr<Commit> Release(Parts& parts, const Caller& caller, v1::Reply& reply) {
  Group* released = nullptr;
  const auto note = [&released](Group& group) {
    released = &group;
    return uint64_t{0};
  };
  const absl::Status found = ChangeOnce(parts, caller, caller.call.release(), {}, 0, note).status();
  if (released != nullptr) {
    parts.task_tables.expired_names.Forget(caller.name_space, released->record.ref().name());
    // Only now, since the request is remembered in the group's name.
    parts.tasks.retention.Release(*released);
  } else if (!absl::IsNotFound(found) ||
             !parts.task_tables.expired_names.Forget(caller.name_space,
                                                     caller.call.release().group().name())) {
    TOWLINE_RETURN_IF_ERROR(found);
  }
  reply.mutable_release();
  return parts.context.journal.latest();
}

absl::StatusOr<Commit> Forget(Parts& parts, const Caller& caller, v1::Reply& reply) {
  const v1::ForgetRequest& request = caller.call.forget();
  TOWLINE_ASSIGN_OR_RETURN(Group * group,
                           parts.task_tables.groups.Resolve(caller.name_space, request.group()));
  for (int i = 0; i < request.ranges_size(); i += 2) {
    parts.tasks.retention.EndHolds(*group, {request.ranges(i), request.ranges(i + 1)});
  }
  reply.mutable_forget();
  return 0;
}

absl::StatusOr<Commit> GetGroup(Parts& parts, const Caller& caller, v1::Reply& reply) {
  TOWLINE_ASSIGN_OR_RETURN(Group * group, parts.task_tables.groups.Resolve(
                                              caller.name_space, caller.call.get_group().group()));
  if (group->anonymous()) parts.tasks.retention.Touch(*group);
  v1::GroupInfo& info = *reply.mutable_get_group()->mutable_group();
  parts.inspector.Describe(*group, info);
  info.set_note(group->record.note());
  CountTitles(*group, info);
  return group->last_commit;
}

absl::StatusOr<Commit> ListGroups(Parts& parts, const Caller& caller, v1::Reply& reply) {
  TOWLINE_RETURN_IF_ERROR(parts.inspector.ListGroups(caller.name_space, caller.call.list_groups(),
                                                     *reply.mutable_list_groups()));
  return parts.context.journal.latest();
}

absl::StatusOr<Commit> ListWorkers(Parts& parts, const Caller& caller, v1::Reply& reply) {
  parts.inspector.ListWorkers(caller.name_space, caller.call.list_workers(),
                              *reply.mutable_list_workers());
  return 0;
}

absl::StatusOr<Commit> DrainWorker(Parts& parts, const Caller& caller, v1::Reply& reply) {
  TOWLINE_RETURN_IF_ERROR(
      parts.workers.roster.Drain(caller.name_space, caller.call.drain_worker().name()));
  reply.mutable_drain_worker();
  return 0;
}

Opened WaitAll(Parts& parts, const Caller& caller) {
  return parts.tasks.waits.Open(caller.key, caller.name_space, caller.call.wait_all());
}

Opened GetTasks(Parts& parts, const Caller& caller) {
  const v1::GetTasksRequest& request = caller.call.get_tasks();
  GroupTable& groups = parts.task_tables.groups;
  TOWLINE_ASSIGN_OR_RETURN(Group * group, groups.Resolve(caller.name_space, request.group()));
  if (group->anonymous()) parts.tasks.retention.Touch(*group);
  return std::make_unique<TaskQuery>(parts.context, groups, parts.workers.table, caller.key.first,
                                     *group, request);
}

}  // namespace towline::core::handlers
