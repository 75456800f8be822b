// The calls on topics and teams.

#include <memory>
#include <string>

#include "absl/strings/str_cat.h"
#include "server/core/calls/handlers.h"
#include "server/core/events/subscription.h"
#include "server/core/parts.h"

namespace towline::core::handlers {

absl::StatusOr<Commit> Publish(Parts& parts, const Caller& caller, v1::Reply& reply) {
  return parts.events.topics.Publish(caller.name_space, caller.call.publish(),
                                     *reply.mutable_publish());
}

absl::StatusOr<Commit> DeleteTopic(Parts& parts, const Caller& caller, v1::Reply& reply) {
  const std::string& name = caller.call.delete_topic().topic();
  if (!parts.events.topics.Delete(caller.name_space, name)) {
    return absl::NotFoundError(absl::StrCat("there is no topic `", name, "`"));
  }
  reply.mutable_delete_topic();
  return parts.context.journal.latest();
}

absl::StatusOr<Commit> ListTopics(Parts& parts, const Caller& caller, v1::Reply& reply) {
  parts.inspector.ListTopics(caller.name_space, caller.call.list_topics(),
                             *reply.mutable_list_topics());
  return parts.events.topics.Sync();
}

Opened Subscribe(Parts& parts, const Caller& caller) {
  return std::make_unique<Subscription>(parts.context, parts.events.table, parts.events.topics,
                                        caller.key, caller.name_space, caller.call.subscribe());
}

Opened JoinTeam(Parts& parts, const Caller& caller) {
  return parts.events.teams.Join(caller.key, caller.name_space, caller.call.join_team());
}

Opened Barrier(Parts& parts, const Caller& caller) {
  return parts.events.teams.Arrive(caller.key, caller.name_space, caller.call.barrier());
}

absl::StatusOr<Commit> LeaveTeam(Parts& parts, const Caller& caller, v1::Reply& reply) {
  reply.mutable_leave_team();
  return parts.events.teams.Leave(caller.name_space, caller.call.leave_team());
}

absl::StatusOr<Commit> FinishTeam(Parts& parts, const Caller& caller, v1::Reply& reply) {
  reply.mutable_finish_team();
  return parts.events.teams.Finish(caller.name_space, caller.call.finish_team().team_id());
}

}  // namespace towline::core::handlers
