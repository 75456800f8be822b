#ifndef TOWLINE_SERVER_CORE_INTAKE_H_
#define TOWLINE_SERVER_CORE_INTAKE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/core/context.h"
#include "server/core/dependencies.h"
#include "server/core/ledger.h"
#include "server/core/queues.h"
#include "server/core/request_log.h"
#include "server/core/scheduler.h"
#include "server/core/task_tables.h"
#include "server/core/worker_table.h"
#include "towline/v1/coordinator.pb.h"

namespace towline::core {

// Carries out Submit: tells new tasks from repeated ones, and stores the new ones as chunks.
class Intake {
 public:
  Intake(Context& context, TaskTables& tasks, const WorkerTable& workers, Scheduler& scheduler,
         Ledger& ledger, Dependencies& dependencies, RequestLog& requests, const Queues& queues)
      : context_(context),
        tasks_(tasks),
        workers_(workers),
        scheduler_(scheduler),
        ledger_(ledger),
        dependencies_(dependencies),
        requests_(requests),
        queues_(queues) {}

  // `request` must be valid. Returns its group, or a refusal after which nothing has changed.
  absl::StatusOr<Group*> Submit(const std::string& name_space, const v1::SubmitRequest& request,
                                v1::SubmitResponse& response);

 private:
  struct Plan;

  absl::StatusOr<records::Group> PlanGroup(const std::string& name_space,
                                           const v1::SubmitRequest& request, bool& durable);
  absl::Status CheckNewTasks(const std::string& name_space, const Plan& plan);
  absl::Status FindWorkers(const std::string& name_space, Plan& plan) const;
  absl::Status CheckQueue(const std::string& name_space, const Plan& plan, bool durable) const;
  void AddChunks(Group& group, const Plan& plan);

  Context& context_;
  TaskTables& tasks_;
  const WorkerTable& workers_;
  Scheduler& scheduler_;
  Ledger& ledger_;
  Dependencies& dependencies_;
  RequestLog& requests_;
  const Queues& queues_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_INTAKE_H_
