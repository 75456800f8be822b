#ifndef TOWLINE_SERVER_CORE_TASKS_WAITS_H_
#define TOWLINE_SERVER_CORE_TASKS_WAITS_H_

#include <memory>
#include <string>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "server/core/base/context.h"
#include "server/core/base/open_call.h"
#include "server/core/tasks/group_table.h"
#include "server/core/tasks/retention.h"

namespace towline::core {

// The open WaitAll calls, and what they mean for their groups.
class Waits {
 public:
  Waits(Context& context, GroupTable& groups, Wakeups& wakeups, Retention& retention)
      : context_(context), groups_(groups), wakeups_(wakeups), retention_(retention) {}

  // `request` must be valid. The call must not outlive this.
  absl::StatusOr<std::unique_ptr<OpenCall>> Open(CallKey key, const std::string& name_space,
                                                 const v1::WaitAllRequest& request);

  void OnGroupChanged(GroupId group);

 private:
  class Wait;

  Context& context_;
  GroupTable& groups_;
  Wakeups& wakeups_;
  Retention& retention_;
  absl::flat_hash_map<GroupId, absl::btree_set<CallKey>> waits_of_group_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_TASKS_WAITS_H_
