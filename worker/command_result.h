#ifndef TOWLINE_WORKER_COMMAND_RESULT_H_
#define TOWLINE_WORKER_COMMAND_RESULT_H_

#include "absl/status/status.h"
#include "towline/v1/command.pb.h"
#include "worker/spool.h"
#include "worker/task_context.h"

namespace towline::internal {

// Makes `result`, with the two streams added, the task's output. A large one goes from the spools'
// files straight into a blob.
absl::Status WriteCommandResult(v1::CommandResult result, Spool stdout_data, Spool stderr_data,
                                TaskContext& context);

}  // namespace towline::internal

#endif  // TOWLINE_WORKER_COMMAND_RESULT_H_
