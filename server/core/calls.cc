#include "server/core/calls.h"

#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "common/status.h"
#include "server/core/hash.h"
#include "server/core/submit_inputs.h"
#include "server/core/subscription.h"
#include "server/core/task_query.h"
#include "server/core/validate.h"

namespace towline::core {
namespace {

// A session is not read any more long before this. It bounds what one message can ask for.
constexpr size_t kMaxUnreadReplyBytes = 64 * kMiB;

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

bool HasSucceeded(const TaskHandle& task) {
  return task->state == Task::State::kDone &&
         task.group->ResultFrom(task->position).reason() == v1::FAILURE_REASON_UNSPECIFIED;
}

// Returns the tasks that the request revives, each once. The group keeps all of its tasks.
std::vector<Corrections::Target> FindTargets(Group& group, const v1::RetryRequest& request) {
  const Indices& indices = request.indices();
  std::vector<Corrections::Target> targets;
  absl::flat_hash_set<uint64_t> seen;
  int visited = 0;
  ForEachTask(group, indices, [&](const TaskHandle& task) {
    const int place = indices.empty() ? 0 : visited++;
    if (task->state == Task::State::kDone && (request.even_if_succeeded() || !HasSucceeded(task)) &&
        (indices.empty() || seen.insert(task.index).second)) {
      targets.push_back({task, place});
    }
  });
  return targets;
}

absl::Status CheckRevivable(const TaskHandle& task) {
  if (task.spec().options.has_yield_to()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "task ", task.index, " is a generator whose stream has ended; submit a new one"));
  }
  // A gate that has opened for its output does not close again.
  if (task.chunk->pins > 0 && HasSucceeded(task)) {
    return absl::FailedPreconditionError(
        absl::StrCat("task ", task.index,
                     " cannot run again yet: unfinished tasks depend on it, or on "
                     "one that was submitted with it"));
  }
  return absl::OkStatus();
}

// One call. Each method fills in the reply and returns the commit that it must wait for.
class Handler {
 public:
  Handler(Parts& parts, PeerId peer, const std::string& name_space, const v1::Call& call,
          v1::Reply& reply)
      : parts_(parts),
        context_(parts.context),
        peer_(peer),
        name_space_(name_space),
        call_(call),
        reply_(reply) {}

  absl::StatusOr<Commit> Run() {
    switch (call_.request_case()) {
      case v1::Call::kSubmit:
        return Submit();
      case v1::Call::kCancel:
        return Cancel();
      case v1::Call::kRetry:
        return Retry();
      case v1::Call::kRelease:
        return Release();
      case v1::Call::kGetGroup:
        return GetGroup();
      case v1::Call::kListGroups:
        TOWLINE_RETURN_IF_ERROR(parts_.inspector.ListGroups(name_space_, call_.list_groups(),
                                                            *reply_.mutable_list_groups()));
        return context_.journal.latest();
      case v1::Call::kListWorkers:
        parts_.inspector.ListWorkers(name_space_, call_.list_workers(),
                                     *reply_.mutable_list_workers());
        return 0;
      case v1::Call::kDrainWorker:
        TOWLINE_RETURN_IF_ERROR(parts_.roster.Drain(name_space_, call_.drain_worker().name()));
        reply_.mutable_drain_worker();
        return 0;
      case v1::Call::kPublish:
        return parts_.topics.Publish(name_space_, call_.publish(), *reply_.mutable_publish());
      case v1::Call::kDeleteTopic:
        return DeleteTopic();
      case v1::Call::kListTopics:
        parts_.inspector.ListTopics(name_space_, call_.list_topics(),
                                    *reply_.mutable_list_topics());
        return parts_.topics.Sync();
      case v1::Call::kLeaveTeam:
        reply_.mutable_leave_team();
        return parts_.teams.Leave(name_space_, call_.leave_team());
      case v1::Call::kFinishTeam:
        reply_.mutable_finish_team();
        return parts_.teams.Finish(name_space_, call_.finish_team().team_id());
      case v1::Call::kOpenQueue:
        return OpenQueue();
      case v1::Call::kCloseQueue:
        return CloseQueue();
      case v1::Call::kDeleteQueue:
        return DeleteQueue();
      case v1::Call::kGetQueue:
        return GetQueue();
      case v1::Call::kListQueues:
        parts_.inspector.ListQueues(name_space_, call_.list_queues(),
                                    *reply_.mutable_list_queues());
        return context_.journal.latest();
      default:
        return absl::InternalError("the call has no single reply");
    }
  }

 private:
  // The answer to a change, and when it may be given.
  struct Changed {
    uint64_t count;
    Commit commit;
  };

  absl::StatusOr<Commit> Submit() {
    TOWLINE_ASSIGN_OR_RETURN(
        Group * group, parts_.intake.Submit(name_space_, call_.submit(), *reply_.mutable_submit()));
    parts_.retention.Touch(*group);
    // Who submits one task to an anonymous group that is being read wants its result. If that comes
    // soon, one message carries both, and the round trip has four messages instead of five.
    if (group->anonymous() && group->readers > 0 && InputCount(call_.submit()) == 1) {
      parts_.sessions.Linger(peer_);
    }
    return group->last_commit;
  }

  // Dispatch is not stored, so that goes for every task that a restart has recovered.
  bool MayHaveStarted(const TaskHandle& task) const {
    return task->state == Task::State::kRunning ||
           task.group->HistoryOf(task.index).attempts() > 0 ||
           context_.journal.PredatesStart(task.chunk->row);
  }

  absl::StatusOr<Commit> Cancel() {
    const v1::CancelRequest& request = call_.cancel();
    const auto cancel = [&](Group& group) {
      uint64_t count = 0;
      ForEachTask(group, request.indices(), [&](const TaskHandle& task) {
        if (task->finished() || (request.only_unstarted() && MayHaveStarted(task))) return;
        const Worker* worker =
            task->state == Task::State::kRunning ? context_.workers.Find(task->worker) : nullptr;
        parts_.ledger.Abandon(task);
        parts_.ledger.Finish(task,
                             {.reason = v1::FAILURE_REASON_CANCELLED,
                              .message = "cancelled",
                              .worker = worker == nullptr ? absl::string_view() : worker->name});
        ++count;
      });
      return count;
    };
    TOWLINE_ASSIGN_OR_RETURN(
        const Changed changed,
        ChangeOnce(request, request.indices(), request.only_unstarted() ? 1 : 0, cancel));
    reply_.mutable_cancel()->set_cancelled(changed.count);
    return changed.commit;
  }

  absl::StatusOr<Commit> Retry() {
    const v1::RetryRequest& request = call_.retry();
    const auto retry = [&](Group& group) -> absl::StatusOr<uint64_t> {
      if (group.anonymous()) {
        return absl::FailedPreconditionError("the tasks of an anonymous group cannot be retried");
      }
      const std::vector<Corrections::Target> targets = FindTargets(group, request);
      for (const auto& [task, place] : targets) TOWLINE_RETURN_IF_ERROR(CheckRevivable(task));
      TOWLINE_RETURN_IF_ERROR(parts_.corrections.Correct(group, targets, request));
      if (request.has_note()) {
        group.record.set_note(request.note());
        context_.secrets.GiveToGroup(group, request.options().secrets());
        parts_.ledger.Save(group);
      }
      // All are revived before any gate is looked at, since they may depend on each other.
      absl::btree_map<uint64_t, Chunk*> gated;
      for (const auto& [task, place] : targets) {
        parts_.ledger.Revive(task);
        if (task.chunk->gate != nullptr) gated[task.chunk->first_index] = task.chunk;
      }
      for (const auto& [first_index, chunk] : gated) parts_.dependencies.Attach(group, *chunk);
      if (!targets.empty()) {
        ++group.retry_calls;
        parts_.ledger.RaiseBarrier(group);
      }
      return targets.size();
    };
    TOWLINE_ASSIGN_OR_RETURN(const Changed changed, ChangeOnce(request, request.indices(),
                                                               Corrections::Hash(request), retry));
    reply_.mutable_retry()->set_retried(changed.count);
    return changed.commit;
  }

  absl::StatusOr<Commit> Release() {
    Group* released = nullptr;
    const auto note = [&released](Group& group) {
      released = &group;
      return uint64_t{0};
    };
    const absl::Status found = ChangeOnce(call_.release(), {}, 0, note).status();
    if (released != nullptr) {
      context_.expired_names.Forget(name_space_, released->record.ref().name());
      // Only now, since the request is remembered in the group's name.
      parts_.retention.Release(*released);
    } else if (!absl::IsNotFound(found) ||
               !context_.expired_names.Forget(name_space_, call_.release().group().name())) {
      TOWLINE_RETURN_IF_ERROR(found);
    }
    reply_.mutable_release();
    return context_.journal.latest();
  }

  absl::StatusOr<Commit> GetGroup() {
    TOWLINE_ASSIGN_OR_RETURN(Group * group,
                             context_.groups.Resolve(name_space_, call_.get_group().group()));
    if (group->anonymous()) parts_.retention.Touch(*group);
    parts_.inspector.Describe(*group, *reply_.mutable_get_group()->mutable_group());
    reply_.mutable_get_group()->mutable_group()->set_note(group->record.note());
    return group->last_commit;
  }

  absl::StatusOr<Commit> DeleteTopic() {
    const std::string& name = call_.delete_topic().topic();
    if (!parts_.topics.Delete(name_space_, name)) {
      return absl::NotFoundError(absl::StrCat("there is no topic `", name, "`"));
    }
    reply_.mutable_delete_topic();
    return context_.journal.latest();
  }

  absl::StatusOr<Commit> OpenQueue() {
    const v1::OpenQueueRequest& request = call_.open_queue();
    TOWLINE_ASSIGN_OR_RETURN(Queue * queue,
                             parts_.queues.Open(name_space_, request.queue(), request.options()));
    parts_.queues.Use(*queue);
    if (request.reopen()) {
      records::Queue& record = parts_.queues.EditRecord(*queue);
      record.set_closed(false);
      record.clear_finished_writers();
    }
    Describe(*queue, *reply_.mutable_open_queue()->mutable_queue());
    // It may take the name of one whose deletion is not yet stored.
    return queue->durable() ? queue->last_commit : context_.journal.latest();
  }

  absl::StatusOr<Commit> CloseQueue() {
    TOWLINE_ASSIGN_OR_RETURN(Queue * queue,
                             parts_.queues.Resolve(name_space_, call_.close_queue().queue()));
    parts_.transfers.Close(*queue, call_.close_queue());
    reply_.mutable_close_queue();
    return queue->last_commit;
  }

  absl::StatusOr<Commit> DeleteQueue() {
    const v1::DeleteQueueRequest& request = call_.delete_queue();
    TOWLINE_ASSIGN_OR_RETURN(Queue * queue, parts_.queues.Resolve(name_space_, request.queue()));
    if (request.id() != 0 && request.id() != queue->id) {
      return absl::NotFoundError(absl::StrCat(queue->Describe(), " has another id"));
    }
    parts_.transfers.Delete(*queue);
    reply_.mutable_delete_queue();
    return context_.journal.latest();
  }

  absl::StatusOr<Commit> GetQueue() {
    TOWLINE_ASSIGN_OR_RETURN(const Queue* queue,
                             parts_.queues.Resolve(name_space_, call_.get_queue().queue()));
    Describe(*queue, *reply_.mutable_get_queue()->mutable_queue());
    return queue->last_commit;
  }

  // Applies `change` to the request's group, unless its request id shows that this was done before.
  template <typename Request>
  absl::StatusOr<Changed> ChangeOnce(const Request& request, const Indices& indices,
                                     uint64_t details_hash,
                                     absl::FunctionRef<absl::StatusOr<uint64_t>(Group&)> change) {
    uint64_t content_hash = Hash(call_.request_case(), details_hash);
    for (const uint64_t index : indices) content_hash = Hash(index, content_hash);
    const RequestLog::Request key{name_space_, request.request_id(), content_hash};
    TOWLINE_ASSIGN_OR_RETURN(const RequestLog::Entry* earlier, parts_.requests.Find(key));
    if (earlier != nullptr) return Changed{earlier->answer, context_.journal.latest()};

    TOWLINE_ASSIGN_OR_RETURN(Group * group, context_.groups.Resolve(name_space_, request.group()));
    for (const uint64_t index : indices) TOWLINE_RETURN_IF_ERROR(group->CheckIndex(index));
    TOWLINE_ASSIGN_OR_RETURN(const uint64_t count, change(*group));
    parts_.requests.Add(key, *group, count);
    parts_.retention.Touch(*group);
    return Changed{count, group->last_commit};
  }

  Parts& parts_;
  Context& context_;
  const PeerId peer_;
  const std::string& name_space_;
  const v1::Call& call_;
  v1::Reply& reply_;
};

bool StaysOpen(const v1::Call& call) {
  return call.has_wait_all() || call.has_subscribe() || call.has_join_team() ||
         call.has_barrier() || call.has_get() || call.has_hold() || call.has_get_tasks();
}

absl::StatusOr<std::unique_ptr<OpenCall>> Open(Parts& parts, const CallKey& key,
                                               const std::string& name_space,
                                               const v1::Call& call) {
  if (call.has_wait_all()) return parts.waits.Open(key, name_space, call.wait_all());
  if (call.has_join_team()) return parts.teams.Join(key, name_space, call.join_team());
  if (call.has_barrier()) return parts.teams.Arrive(key, name_space, call.barrier());
  if (call.has_get_tasks()) {
    TOWLINE_ASSIGN_OR_RETURN(Group * group,
                             parts.context.groups.Resolve(name_space, call.get_tasks().group()));
    if (group->anonymous()) parts.retention.Touch(*group);
    return std::make_unique<TaskQuery>(parts.context, *group, call.get_tasks());
  }
  if (call.has_get() || call.has_hold()) {
    const std::string& name = call.has_get() ? call.get().queue() : call.hold().queue();
    TOWLINE_ASSIGN_OR_RETURN(Queue * queue, parts.queues.Resolve(name_space, name));
    if (call.has_get()) return parts.leases.Get(key, *queue, call.get());
    return parts.leases.Hold(key, parts.sessions.IsStream(key.first), *queue, call.hold());
  }
  return std::make_unique<Subscription>(parts.context, parts.topic_table, parts.topics, key,
                                        name_space, call.subscribe());
}

// Put, Ack and Exchange stay open only if they find no room.
absl::Status Transfer(Parts& parts, const CallKey& key, const std::string& name_space,
                      const v1::Call& call) {
  auto reply = std::make_unique<v1::Reply>();
  reply->set_id(call.id());
  TOWLINE_ASSIGN_OR_RETURN(const Transfers::Outcome outcome,
                           parts.transfers.Try(name_space, call, Transfers::kLastInLine, *reply));
  if (const Commit* commit = std::get_if<Commit>(&outcome)) {
    parts.sessions.Answer(key.first, std::move(reply), *commit);
    return absl::OkStatus();
  }
  TOWLINE_RETURN_IF_ERROR(parts.sessions.CheckRoom(key));
  TOWLINE_ASSIGN_OR_RETURN(
      std::unique_ptr<OpenCall> blocked,
      parts.transfers.Block(key, call, *std::get<Transfers::Load>(outcome).queue));
  parts.sessions.Start(key, std::move(blocked));
  return absl::OkStatus();
}

absl::Status Handle(Parts& parts, PeerId peer, const std::string& name_space,
                    const v1::Call& call) {
  Sessions& sessions = parts.sessions;
  if (sessions.backlog_bytes(peer) > kMaxUnreadReplyBytes) {
    return OverLimit("the session", sessions.backlog_bytes(peer), kMaxUnreadReplyBytes,
                     "bytes of unread replies");
  }
  TOWLINE_RETURN_IF_ERROR(Validate(call));
  const CallKey key(peer, call.id());
  if (call.has_put() || call.has_ack() || call.has_exchange()) {
    return Transfer(parts, key, name_space, call);
  }
  if (StaysOpen(call)) {
    TOWLINE_RETURN_IF_ERROR(sessions.CheckRoom(key));
    TOWLINE_ASSIGN_OR_RETURN(std::unique_ptr<OpenCall> open, Open(parts, key, name_space, call));
    sessions.Start(key, std::move(open));
    return absl::OkStatus();
  }

  auto reply = std::make_unique<v1::Reply>();
  reply->set_id(call.id());
  TOWLINE_ASSIGN_OR_RETURN(const Commit commit,
                           Handler(parts, peer, name_space, call, *reply).Run());
  sessions.Answer(peer, std::move(reply), commit);
  return absl::OkStatus();
}

}  // namespace

void HandleCall(Parts& parts, PeerId peer, const v1::Call& call) {
  Sessions& sessions = parts.sessions;
  const std::string* name_space = sessions.NamespaceOf(peer);
  if (name_space == nullptr) return;
  if (call.has_acknowledge()) {
    return sessions.Acknowledge({peer, call.id()}, call.acknowledge().position());
  }
  if (call.has_hang_up()) return sessions.End({peer, call.id()});
  if (const absl::Status status = Handle(parts, peer, *name_space, call); !status.ok()) {
    sessions.Refuse(peer, call.id(), status);
  }
}

}  // namespace towline::core
