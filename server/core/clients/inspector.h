#ifndef TOWLINE_SERVER_CORE_CLIENTS_INSPECTOR_H_
#define TOWLINE_SERVER_CORE_CLIENTS_INSPECTOR_H_

#include <string>

#include "absl/status/status.h"
#include "server/core/base/context.h"
#include "server/core/events/topic_table.h"
#include "server/core/queues/queue_table.h"
#include "server/core/tasks/group_table.h"
#include "server/core/workers/roster.h"
#include "server/core/workers/scheduler.h"
#include "server/core/workers/worker_table.h"
#include "towline/v1/coordinator.pb.h"

namespace towline::core {

v1::WorkerState StateOf(const Worker& worker);

// Fills in GroupInfo.titles, from the tasks that the group keeps.
void CountTitles(Group& group, v1::GroupInfo& info);

// Describes groups, workers, topics and queues to people, and says why tasks wait.
class Inspector {
 public:
  Inspector(Context& context, GroupTable& groups, const WorkerTable& workers, Scheduler& scheduler,
            const Roster& roster, const TopicTable& topics, const QueueTable& queues)
      : context_(context),
        groups_(groups),
        workers_(workers),
        scheduler_(scheduler),
        roster_(roster),
        topics_(topics),
        queues_(queues) {}

  void Describe(const Group& group, v1::GroupInfo& info);

  absl::Status ListGroups(const std::string& name_space, const v1::ListGroupsRequest& request,
                          v1::ListGroupsResponse& response);
  void ListWorkers(const std::string& name_space, const v1::ListWorkersRequest& request,
                   v1::ListWorkersResponse& response) const;
  void ListTopics(const std::string& name_space, const v1::ListTopicsRequest& request,
                  v1::ListTopicsResponse& response) const;
  void ListQueues(const std::string& name_space, const v1::ListQueuesRequest& request,
                  v1::ListQueuesResponse& response) const;

 private:
  bool OnlyWaits(const Group& group) const;
  bool ParentsKeepOut(const Line& line, const Worker& worker) const;
  bool GatesStayShut(const Group& group) const;
  std::string WhyPinnedWait(const Group& group) const;
  std::string WhyWaiting(const Lane& lane) const;
  std::string WhyNoWorker(const Needs& needs) const;

  Context& context_;
  GroupTable& groups_;
  const WorkerTable& workers_;
  Scheduler& scheduler_;
  const Roster& roster_;
  const TopicTable& topics_;
  const QueueTable& queues_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_CLIENTS_INSPECTOR_H_
