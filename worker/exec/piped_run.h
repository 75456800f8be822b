#ifndef TOWLINE_WORKER_EXEC_PIPED_RUN_H_
#define TOWLINE_WORKER_EXEC_PIPED_RUN_H_

#include <stop_token>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/process/guardian.h"

namespace towline::internal {

using OutputSink = absl::FunctionRef<absl::Status(absl::string_view piece)>;

// Runs `program` until all its processes are gone, with pipes to the sinks as its files. They are
// ended early on `stop`. After an error, such as a sink's, destroying the guardian ends them. Sets
// `started` to whether the program may have done something.
absl::StatusOr<ProgramEnd> RunPiped(Guardian& guardian, Program& program,
                                    const std::stop_token& stop, OutputSink on_stdout,
                                    OutputSink on_stderr, bool& started);

}  // namespace towline::internal

#endif  // TOWLINE_WORKER_EXEC_PIPED_RUN_H_
