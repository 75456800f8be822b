// Running a spec: a module for each stage, whose step submits a task. docs/pipeline-specs.md tells
// what holds when something dies.

#ifndef TOWLINE_CLI_PIPELINE_RUN_H_
#define TOWLINE_CLI_PIPELINE_RUN_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "cli/pipeline/graph.h"
#include "client/client.h"
#include "client/pipeline/module.h"
#include "client/queue/item.h"

namespace towline::spec {

struct RunOptions {
  // A run with a name keeps its queues, and its failed items, until it is released or nobody has
  // used them for `keep`. Running it again resumes it, and takes it over from a runner that is
  // still alive.
  std::string name;
  absl::Duration keep = absl::InfiniteDuration();

  // The coordinator is in this process. So tasks need not be stored, and without a name the queues
  // can be in memory.
  bool embedded = false;

  // For a named run: forget it first; put its failed items back; take the input as further lines,
  // instead of checking that it begins with those that the run has had and passing over them.
  bool fresh = false;
  bool retry_failed = false;
  bool new_input = false;

  // Where commands run.
  std::string folder;

  // As in ModuleOptions.
  bool profile = false;
};

// The outside of a run. Calls can come from several threads at once.
class Console {
 public:
  virtual ~Console() = default;

  // Hands each line of the input to `add`, and calls `flush` before it waits for more. It returns
  // their errors. It has a thread of its own, and is called only if a stage reads stdin.
  virtual absl::Status ReadInput(absl::FunctionRef<absl::Status(std::string line)> add,
                                 absl::FunctionRef<absl::Status()> flush) = 0;

  // Makes ReadInput return soon, even if that is called later.
  virtual void StopInput() = 0;

  // Both are called on the thread of Run, and an error ends the run. Items are acknowledged once
  // they are printed, and can be blobs. A tick comes ten times a second.
  virtual absl::Status Print(absl::Span<const Item> items) = 0;
  virtual absl::Status Tick(const std::vector<pipeline::ModuleStats>& stages) = 0;

  // Whether the user wants the run to end. Tick must then say so too.
  virtual bool interrupted() const = 0;

  // A pass has failed for good. `item` is its items, with tabs between them.
  virtual void OnFailure(const std::string& stage, absl::string_view item,
                         const v1::Failure& failure) = 0;

  // All that a command wrote to its stderr.
  virtual void OnStderr(absl::string_view bytes) = 0;

  // For people: why nothing moves, or what else they may not expect.
  virtual void OnNote(const std::string& text) = 0;
};

struct RunResult {
  // A coordinator's queue in which a stage's failed items are, from this attempt and earlier ones.
  struct Failed {
    std::string queue;
    uint64_t items = 0;

    // Whether RunOptions::retry_failed can put them back: not before a join or into one, where they
    // would be out of step, nor into an external queue.
    bool retryable = false;
  };

  // Why it ended early. After bad input the lines before it have gone through, unless the run was
  // given other lines than it had before, when nothing has moved.
  absl::Status status;

  // In the order of the spec, or none if nothing was started.
  std::vector<pipeline::ModuleStats> stages;

  // Only of a named run that came to its end.
  std::vector<Failed> failed;
};

// Returns when every stage has ended, or at the first error. Either way no task is left running,
// and nothing is left of a run without a name. If the coordinator does not answer by then, it
// closes the client instead, and leaves those to expire.
RunResult Run(const Graph& graph, Client& client, const RunOptions& options, Console& console);

// Forgets a named run, items and all, and cancels its tasks. NOT_FOUND if there is none.
absl::Status ReleaseRun(Client& client, absl::string_view name);

// Returns a packet of the line, with the timestamp that it begins with. See
// PipelineSpec.timestamped. INVALID_ARGUMENT if there is none.
absl::StatusOr<Packet> StampLine(std::string line);

}  // namespace towline::spec

#endif  // TOWLINE_CLI_PIPELINE_RUN_H_
