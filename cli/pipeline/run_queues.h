// The queues of a run. On a coordinator, their names are "pipeline/RUN/" and then:
//
//   stdin.mark     the bookmark of the input, which stands for the run as a whole
//   stdin.dead     a dead-letter queue that takes nothing
//   STAGE/QUEUE    the stage's copy of a queue that it reads
//   STAGE.failed   its failed items
//   STAGE.relay    its outputs on their way to a relay, and STAGE.mark that relay's bookmark
//   stdout

#ifndef TOWLINE_CLI_PIPELINE_RUN_QUEUES_H_
#define TOWLINE_CLI_PIPELINE_RUN_QUEUES_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/pipeline/graph.h"
#include "cli/pipeline/run.h"
#include "client/client.h"
#include "client/queue/queue.h"

namespace towline::spec {

struct StageQueues {
  // Only in a named run.
  std::optional<Queue> failed;

  // A module gives all its queues the same packet for a pass, and finishes as their writer. So a
  // stage needs a relay if it emits lines, if only some of its edges have gaps, or if it shares an
  // external queue, which it could close before the other stage has ended.
  std::optional<Queue> relay;
  std::optional<Queue> relay_mark;
};

struct RunQueues {
  // Creates what is missing, and opens again what is closed. `run` is options.name, or made up if
  // that is empty. It cancels the tasks that an earlier runner has left. INVALID_ARGUMENT if the
  // run has items in a queue that the graph lacks.
  static absl::StatusOr<RunQueues> Open(const Graph& graph, Client& client, const std::string& run,
                                        const RunOptions& options, Console& console);

  Queue mark;

  // One for each of the graph's.
  std::vector<Queue> edges;
  std::vector<StageQueues> stages;
};

// What the names of a run's queues begin with, and the note of its groups.
std::string RunPrefix(absl::string_view run);

}  // namespace towline::spec

#endif  // TOWLINE_CLI_PIPELINE_RUN_QUEUES_H_
