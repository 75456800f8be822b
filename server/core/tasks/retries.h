#ifndef TOWLINE_SERVER_CORE_TASKS_RETRIES_H_
#define TOWLINE_SERVER_CORE_TASKS_RETRIES_H_

#include <vector>

#include "absl/status/status.h"
#include "server/core/tasks/corrections.h"
#include "server/core/tasks/dependencies.h"
#include "server/core/tasks/group.h"
#include "server/core/tasks/lifecycle.h"

namespace towline::core {

// Revives finished tasks, for Retry and for SubmitRequest.retry_before.
class Retries {
 public:
  Retries(Lifecycle& lifecycle, Dependencies& dependencies, Corrections& corrections)
      : lifecycle_(lifecycle), dependencies_(dependencies), corrections_(corrections) {}

  // The targets must be done, and differ. After a refusal nothing has changed.
  absl::Status Revive(Group& group, const std::vector<Corrections::Target>& targets,
                      const Corrections::Content& content);

 private:
  Lifecycle& lifecycle_;
  Dependencies& dependencies_;
  Corrections& corrections_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_TASKS_RETRIES_H_
