#include "server/core/calls.h"

#include <memory>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "common/status.h"
#include "server/core/hash.h"
#include "server/core/subscription.h"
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
    if (group->anonymous() && group->readers > 0 && call_.submit().inputs_size() == 1) {
      parts_.sessions.Linger(peer_);
    }
    return group->last_commit;
  }

  absl::StatusOr<Commit> Cancel() {
    const v1::CancelRequest& request = call_.cancel();
    const auto cancel = [&](Group& group) {
      uint64_t count = 0;
      ForEachTask(group, request.indices(), [&](const TaskHandle& task) {
        if (task->finished()) return;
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
    TOWLINE_ASSIGN_OR_RETURN(const Changed changed, ChangeOnce(request, request.indices(), cancel));
    reply_.mutable_cancel()->set_cancelled(changed.count);
    return changed.commit;
  }

  absl::StatusOr<Commit> Retry() {
    const v1::RetryRequest& request = call_.retry();
    const auto retry = [&](Group& group) -> absl::StatusOr<uint64_t> {
      if (group.anonymous()) {
        return absl::FailedPreconditionError("the tasks of an anonymous group cannot be retried");
      }
      // All are revived before any gate is looked at, since they may depend on each other.
      uint64_t count = 0;
      absl::btree_map<uint64_t, Chunk*> gated;
      ForEachTask(group, request.indices(), [&](const TaskHandle& task) {
        if (task->state != Task::State::kDone ||
            group.ResultFrom(task->position).reason() == v1::FAILURE_REASON_UNSPECIFIED) {
          return;
        }
        parts_.ledger.Revive(task);
        if (task.chunk->gate != nullptr) gated[task.chunk->first_index] = task.chunk;
        ++count;
      });
      for (const auto& [first_index, chunk] : gated) parts_.dependencies.Attach(group, *chunk);
      if (count > 0) {
        ++group.retry_calls;
        parts_.ledger.RaiseBarrier(group);
      }
      return count;
    };
    TOWLINE_ASSIGN_OR_RETURN(const Changed changed, ChangeOnce(request, request.indices(), retry));
    reply_.mutable_retry()->set_retried(changed.count);
    return changed.commit;
  }

  absl::StatusOr<Commit> Release() {
    Group* released = nullptr;
    const auto note = [&released](Group& group) {
      released = &group;
      return uint64_t{0};
    };
    TOWLINE_RETURN_IF_ERROR(ChangeOnce(call_.release(), {}, note).status());
    // Only now, since the request is remembered in the group's name.
    if (released != nullptr) parts_.retention.Release(*released);
    reply_.mutable_release();
    return context_.journal.latest();
  }

  absl::StatusOr<Commit> GetGroup() {
    TOWLINE_ASSIGN_OR_RETURN(Group * group,
                             context_.groups.Resolve(name_space_, call_.get_group().group()));
    if (group->anonymous()) parts_.retention.Touch(*group);
    parts_.inspector.Describe(*group, *reply_.mutable_get_group()->mutable_group());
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

  // Applies `change` to the request's group, unless its request id shows that this was done before.
  template <typename Request>
  absl::StatusOr<Changed> ChangeOnce(const Request& request, const Indices& indices,
                                     absl::FunctionRef<absl::StatusOr<uint64_t>(Group&)> change) {
    uint64_t content_hash = Hash(call_.request_case(), 0);
    for (const uint64_t index : indices) content_hash = Hash(index, content_hash);
    const RequestLog::Request key{name_space_, request.request_id(), content_hash};
    TOWLINE_ASSIGN_OR_RETURN(const RequestLog::Entry* earlier, parts_.requests.Find(key));
    if (earlier != nullptr) return Changed{earlier->answer, context_.journal.latest()};

    TOWLINE_ASSIGN_OR_RETURN(Group * group, context_.groups.Resolve(name_space_, request.group()));
    for (const uint64_t index : indices) {
      if (index < group->size) continue;
      return absl::OutOfRangeError(absl::StrCat(group->Describe(), " has no task ", index));
    }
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
  return call.has_wait_all() || call.has_subscribe() || call.has_join_team() || call.has_barrier();
}

absl::StatusOr<std::unique_ptr<OpenCall>> Open(Parts& parts, const CallKey& key,
                                               const std::string& name_space,
                                               const v1::Call& call) {
  if (call.has_wait_all()) return parts.waits.Open(key, name_space, call.wait_all());
  if (call.has_join_team()) return parts.teams.Join(key, name_space, call.join_team());
  if (call.has_barrier()) return parts.teams.Arrive(key, name_space, call.barrier());
  return std::make_unique<Subscription>(parts.context, parts.topic_table, parts.topics, key,
                                        name_space, call.subscribe());
}

absl::Status Handle(Parts& parts, PeerId peer, const std::string& name_space,
                    const v1::Call& call) {
  Sessions& sessions = parts.sessions;
  if (sessions.backlog_bytes(peer) > kMaxUnreadReplyBytes) {
    return OverLimit("the session", sessions.backlog_bytes(peer), kMaxUnreadReplyBytes,
                     "bytes of unread replies");
  }
  TOWLINE_RETURN_IF_ERROR(Validate(call));
  if (StaysOpen(call)) {
    const CallKey key(peer, call.id());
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
