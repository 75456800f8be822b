// The calls on queues.

#include <memory>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "server/core/calls/handlers.h"
#include "server/core/parts.h"

namespace towline::core::handlers {

absl::StatusOr<Commit> OpenQueue(Parts& parts, const Caller& caller, v1::Reply& reply) {
  const v1::OpenQueueRequest& request = caller.call.open_queue();
  TOWLINE_ASSIGN_OR_RETURN(
      Queue * queue,
      parts.queues.table.Open(caller.name_space, request.queue(), request.options()));
  parts.queues.table.Use(*queue);
  if (request.reopen()) {
    records::Queue& record = parts.queues.table.EditRecord(*queue);
    record.set_closed(false);
    record.clear_finished_writers();
  }
  Describe(*queue, *reply.mutable_open_queue()->mutable_queue());
  // It may take the name of one whose deletion is not yet stored.
  return queue->durable() ? queue->last_commit : parts.context.journal.latest();
}

absl::StatusOr<Commit> CloseQueue(Parts& parts, const Caller& caller, v1::Reply& reply) {
  TOWLINE_ASSIGN_OR_RETURN(
      Queue * queue,
      parts.queues.table.Resolve(caller.name_space, caller.call.close_queue().queue()));
  parts.queues.transfers.Close(*queue, caller.call.close_queue());
  reply.mutable_close_queue();
  return queue->last_commit;
}

absl::StatusOr<Commit> DeleteQueue(Parts& parts, const Caller& caller, v1::Reply& reply) {
  const v1::DeleteQueueRequest& request = caller.call.delete_queue();
  TOWLINE_ASSIGN_OR_RETURN(Queue * queue,
                           parts.queues.table.Resolve(caller.name_space, request.queue()));
  if (request.id() != 0 && request.id() != queue->id) {
    return absl::NotFoundError(absl::StrCat(queue->Describe(), " has another id"));
  }
  parts.queues.transfers.Delete(*queue);
  reply.mutable_delete_queue();
  return parts.context.journal.latest();
}

absl::StatusOr<Commit> GetQueue(Parts& parts, const Caller& caller, v1::Reply& reply) {
  TOWLINE_ASSIGN_OR_RETURN(
      const Queue* queue,
      parts.queues.table.Resolve(caller.name_space, caller.call.get_queue().queue()));
  Describe(*queue, *reply.mutable_get_queue()->mutable_queue());
  return queue->last_commit;
}

absl::StatusOr<Commit> ListQueues(Parts& parts, const Caller& caller, v1::Reply& reply) {
  parts.inspector.ListQueues(caller.name_space, caller.call.list_queues(),
                             *reply.mutable_list_queues());
  return parts.context.journal.latest();
}

Opened Get(Parts& parts, const Caller& caller) {
  const v1::GetRequest& request = caller.call.get();
  TOWLINE_ASSIGN_OR_RETURN(Queue * queue,
                           parts.queues.table.Resolve(caller.name_space, request.queue()));
  return parts.queues.leases.Get(caller.key, *queue, request);
}

Opened Hold(Parts& parts, const Caller& caller) {
  const v1::HoldRequest& request = caller.call.hold();
  TOWLINE_ASSIGN_OR_RETURN(Queue * queue,
                           parts.queues.table.Resolve(caller.name_space, request.queue()));
  return parts.queues.leases.Hold(caller.key, parts.sessions.IsStream(caller.key.first), *queue,
                                  request);
}

absl::Status Transfer(Parts& parts, const Caller& caller) {
  const auto& [key, name_space, call] = caller;
  auto reply = std::make_unique<v1::Reply>();
  reply->set_id(call.id());
  TOWLINE_ASSIGN_OR_RETURN(
      const Transfers::Outcome outcome,
      parts.queues.transfers.Try(name_space, call, Transfers::kLastInLine, *reply));
  if (const Commit* commit = std::get_if<Commit>(&outcome)) {
    parts.sessions.Answer(key.first, std::move(reply), *commit);
    return absl::OkStatus();
  }
  TOWLINE_RETURN_IF_ERROR(parts.sessions.CheckRoom(key));
  TOWLINE_ASSIGN_OR_RETURN(
      std::unique_ptr<OpenCall> blocked,
      parts.queues.transfers.Block(key, call, *std::get<Transfers::Load>(outcome).queue));
  parts.sessions.Start(key, std::move(blocked));
  return absl::OkStatus();
}

}  // namespace towline::core::handlers
