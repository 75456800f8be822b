#ifndef TOWLINE_SERVER_CORE_CLIENTS_INTAKE_H_
#define TOWLINE_SERVER_CORE_CLIENTS_INTAKE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/core/base/context.h"
#include "server/core/clients/submit_plan.h"
#include "server/core/queues/queue_table.h"
#include "server/core/tasks/dependencies.h"
#include "server/core/tasks/lifecycle.h"
#include "server/core/tasks/request_log.h"
#include "server/core/tasks/retries.h"
#include "server/core/tasks/task_tables.h"
#include "server/core/workers/scheduler.h"
#include "server/core/workers/worker_table.h"
#include "towline/v1/coordinator.pb.h"

namespace towline::core {

// Carries out Submit: checks its SubmitPlan, stores the new tasks as chunks, and has those revived
// that are to run again.
class Intake {
 public:
  Intake(Context& context, TaskTables& tasks, const WorkerTable& workers, Scheduler& scheduler,
         Lifecycle& lifecycle, Dependencies& dependencies, Retries& retries, RequestLog& requests,
         const QueueTable& queues)
      : context_(context),
        tasks_(tasks),
        workers_(workers),
        scheduler_(scheduler),
        lifecycle_(lifecycle),
        dependencies_(dependencies),
        retries_(retries),
        requests_(requests),
        queues_(queues) {}

  // `request` must be valid. Returns its group, or a refusal after which nothing has changed.
  absl::StatusOr<Group*> Submit(const std::string& name_space, const v1::SubmitRequest& request,
                                v1::SubmitResponse& response);

 private:
  absl::StatusOr<records::Group> PlanGroup(const std::string& name_space,
                                           const v1::SubmitRequest& request, bool& durable);
  absl::Status CheckNewTasks(const std::string& name_space, const SubmitPlan& plan);
  absl::Status CheckRoomAndBlobs(const v1::SubmitRequest& request) const;
  absl::Status CheckEdges(const std::string& name_space, const SubmitPlan& plan, const Group* group,
                          uint64_t size);
  absl::Status FindWorkers(const std::string& name_space, SubmitPlan& plan) const;
  absl::Status CheckQueue(const std::string& name_space, const SubmitPlan& plan,
                          bool durable) const;
  absl::Status Revive(Group& group, const SubmitPlan& plan);
  void AddChunks(Group& group, const SubmitPlan& plan);

  Context& context_;
  TaskTables& tasks_;
  const WorkerTable& workers_;
  Scheduler& scheduler_;
  Lifecycle& lifecycle_;
  Dependencies& dependencies_;
  Retries& retries_;
  RequestLog& requests_;
  const QueueTable& queues_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_CLIENTS_INTAKE_H_
