// What a run does when it stands still.

#ifndef TOWLINE_CLI_PIPELINE_STALLS_H_
#define TOWLINE_CLI_PIPELINE_STALLS_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "cli/pipeline/graph.h"
#include "cli/pipeline/run.h"
#include "cli/pipeline/task_step.h"
#include "client/client.h"
#include "client/queue/queue.h"

namespace towline::spec {

// Tells the console, once, why a stage has stood still for some seconds, where the reason is not
// plain: no worker can take its tasks, nobody reads its external queue, or its join waits for one
// input while another fills up. Not thread-safe.
class Stalls {
 public:
  // The references must outlive it.
  Stalls(const Graph& graph, const std::vector<Queue>& edges, Client& client, Console& console)
      : graph_(graph), edges_(edges), client_(client), console_(console) {}

  // Call it often. It asks the coordinator at most once a second.
  void Observe(absl::Time now, const std::vector<pipeline::ModuleStats>& stats,
               const std::vector<std::unique_ptr<TaskStep>>& steps);

 private:
  struct Progress {
    uint64_t passes = 0;
    absl::Time since;
    std::string told;
  };

  // These return nothing if there is nothing to tell.
  absl::StatusOr<std::string> ExplainTasks(TaskStep& step, absl::Time deadline) const;
  absl::StatusOr<std::string> ExplainQueues(const Stage& stage, bool all_idle,
                                            absl::Time deadline) const;

  const Graph& graph_;
  const std::vector<Queue>& edges_;
  Client& client_;
  Console& console_;

  std::vector<Progress> stages_;
  absl::Time next_look_ = absl::InfinitePast();
  bool told_of_outage_ = false;
};

// Once a run is ending, closes its client if the coordinator does not answer. Otherwise each call
// that is open, or that clears up, would wait out the client's patience.
class Watchdog {
 public:
  // The references must outlive it. An interrupted console counts as OnEnding.
  Watchdog(Client& client, const Console& console)
      : thread_([this, &client, &console] { Watch(client, console); }) {}

  ~Watchdog() {
    done_.Notify();
    thread_.join();
  }

  void OnEnding() { ending_ = true; }

 private:
  void Watch(Client& client, const Console& console) const;

  std::atomic<bool> ending_ = false;
  absl::Notification done_;
  std::thread thread_;
};

}  // namespace towline::spec

#endif  // TOWLINE_CLI_PIPELINE_STALLS_H_
