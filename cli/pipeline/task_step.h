#ifndef TOWLINE_CLI_PIPELINE_TASK_STEP_H_
#define TOWLINE_CLI_PIPELINE_TASK_STEP_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "cli/pipeline/graph.h"
#include "cli/pipeline/run.h"
#include "client/client.h"
#include "client/pipeline/module.h"

namespace towline::spec {

// The step of a stage's module: each pass is a task of one streaming Map. Thread-safe.
//
// Only a task's own result ends its pass. If the Map breaks, the passes stay open, so that their
// items stay in their queues and do not count as failed. So destroy it after the module has stopped
// spinning, and before the module.
class TaskStep {
 public:
  // `note` goes on the tasks' group. `failed` is the module's `failed_inputs`. The references must
  // outlive it.
  TaskStep(const Graph& graph, const Stage& stage, Client& client, const RunOptions& options,
           const std::string& note, std::optional<Queue> failed, Console& console);

  // The module's AsyncStep, and its failure callback.
  void Begin(const pipeline::Inputs& inputs, pipeline::Completion done) ABSL_LOCKS_EXCLUDED(mutex_);
  void OnNoOutput(const pipeline::NoOutput& pass) const;

  // Ends passes as their results come. It needs a thread, and returns OK only after Finish.
  absl::Status Collect() ABSL_LOCKS_EXCLUDED(mutex_);

  // No pass will begin any more.
  void Finish() { tasks_.Finish(); }

  // Cancels the tasks, and makes Collect return.
  void Cancel() { tasks_.Cancel(); }

  size_t unfinished() const ABSL_LOCKS_EXCLUDED(mutex_);

  // Failures that its module takes for outputs.
  uint64_t failed_gaps() const { return failed_gaps_; }

  std::optional<uint64_t> group_id() { return tasks_.group_id(); }

 private:
  struct Pass {
    pipeline::Inputs inputs;
    pipeline::Completion done;
  };

  Packet TaskInput(const pipeline::Inputs& inputs) const;
  absl::StatusOr<pipeline::Output> Conclude(const pipeline::Inputs& inputs, Result<>& result);
  absl::StatusOr<pipeline::Output> Fail(const pipeline::Inputs& inputs, const v1::Failure& failure);
  pipeline::Output Nothing() const;

  const Stage& stage_;
  const bool leaves_gaps_;
  const std::optional<Queue> failed_;
  Console& console_;
  MapStream<> tasks_;
  std::atomic<uint64_t> failed_gaps_ = 0;

  mutable absl::Mutex mutex_;
  absl::flat_hash_map<uint64_t, Pass> passes_ ABSL_GUARDED_BY(mutex_);  // By place in the Map.
  uint64_t begun_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status refusal_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace towline::spec

#endif  // TOWLINE_CLI_PIPELINE_TASK_STEP_H_
