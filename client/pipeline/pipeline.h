// Modules that run together. docs/pipelines.md is the manual.
//
//   towline::pipeline::Pipeline pipeline;
//   pipeline.Add({.name = "detect", .inputs = {frames}, .outputs = {boxes}}, Detect);
//   pipeline.Add({.name = "track", .inputs = {boxes}}, Track).OnOutput(Show);
//   TOWLINE_RETURN_IF_ERROR(pipeline.Run());

#ifndef TOWLINE_CLIENT_PIPELINE_PIPELINE_H_
#define TOWLINE_CLIENT_PIPELINE_PIPELINE_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "client/pipeline/module.h"

namespace towline::pipeline {

// Add modules first, from one thread. While one thread is in Run, any other, and the steps and
// callbacks, may make the calls from Shutdown to stats.
class Pipeline {
 public:
  // The module lives as long as the pipeline.
  Module& Add(ModuleOptions options, Step step);
  Module& Add(ModuleOptions options, AsyncStep step);

  // Spins every module until it has ended: each on a thread of its own, or in sequential mode in
  // turn on this one. If a module ends with an error, the others are stopped and that is returned.
  // It is no error that later modules have shut down and left it no sink: it ends, as do those
  // before it in turn, and their inputs stay queued. Nothing runs if two modules have one name, or
  // a queue has more writers than it expects.
  absl::Status Run(Mode mode = Mode::kParallel);

  // Spins one module, on this thread, and leaves the others to other processes.
  absl::Status RunOnly(absl::string_view name);

  // Drains: shuts down the sources, and closes the queues that no module writes to. Run returns
  // when all that was queued has gone through.
  absl::Status Shutdown(absl::Time deadline = absl::InfiniteFuture());

  // These apply to every module.
  absl::Status Abort(absl::Time deadline = absl::InfiniteFuture());
  void Stop();
  bool is_working() const;
  std::vector<ModuleStats> stats() const;
  absl::Status Restart(absl::Time deadline = absl::InfiniteFuture());

 private:
  absl::Status Check() const;
  void RunOnThreads(const std::vector<bool>& were_cut_off);
  void RunInTurn(const std::vector<bool>& were_cut_off);

  // Whether it has no sinks but closed queues that other modules read.
  bool IsCutOff(const Module& module) const;

  // Returns the status of a module that has ended. One that was cut off before the run began, as by
  // an earlier run, keeps its error.
  absl::Status Conclude(Module& module, bool was_cut_off);

  std::vector<std::unique_ptr<Module>> modules_;
};

// A table with a line for each module: its passes, rate, time per pass, and the shares of its time
// that it was busy and blocked. The busiest is marked as the bottleneck, if every module was timed.
std::string FormatProfile(const std::vector<ModuleStats>& modules);

}  // namespace towline::pipeline

#endif  // TOWLINE_CLIENT_PIPELINE_PIPELINE_H_
