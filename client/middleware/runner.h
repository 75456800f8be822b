// Starts the nodes of a team as processes of this machine. `towline run` does the same.
//
//   towline::middleware::Runner runner({.team = "train", .size = 3, .command = {"./trainer"}});
//   absl::Status status = runner.Run();

#ifndef TOWLINE_CLIENT_MIDDLEWARE_RUNNER_H_
#define TOWLINE_CLIENT_MIDDLEWARE_RUNNER_H_

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/endpoint.h"
#include "common/process/crew.h"

namespace towline::middleware {

// What a runner tells a node, beside the variables of an Endpoint.
inline constexpr char kTeamVariable[] = "TOWLINE_TEAM";
inline constexpr char kTeamSizeVariable[] = "TOWLINE_TEAM_SIZE";
inline constexpr char kNodeIdVariable[] = "TOWLINE_NODE_ID";
inline constexpr char kRoleVariable[] = "TOWLINE_ROLE";
inline constexpr char kRestartsVariable[] = "TOWLINE_RESTARTS";          // How many so far.
inline constexpr char kRecoveryVariable[] = "TOWLINE_RECOVERY_SECONDS";  // 0 on its last try.

struct RunnerOptions {
  std::string team;

  // The nodes of the whole team. This runner starts `count` of them (all the rest) from `first_id`.
  uint32_t size = 1;
  uint32_t first_id = 0;
  std::optional<uint32_t> count;

  // The role of every node that has none in `roles`, which goes by id.
  std::string role;
  std::map<uint32_t, std::string> roles;

  // The program, which is looked up in $PATH, and its arguments.
  std::vector<std::string> command;

  // The nodes' coordinator.
  Endpoint endpoint;

  // Start a node that fails again, up to `max_restarts` times for each. The others' barriers wait
  // for it to join for `recovery`.
  bool auto_recover = false;
  uint32_t max_restarts = 3;
  absl::Duration recovery = absl::Minutes(1);

  // From the signal that is to end the nodes until they are killed.
  absl::Duration grace = absl::Seconds(10);

  // Told why a node is started again, on another thread. Calls do not overlap, and must not use
  // the runner. By default it is logged.
  std::function<void(const std::string& message)> on_restart;
};

// Nodes share this process's stdout and stderr, and have no stdin or terminal. Each has a guardian:
// a small process, started from this program's own file, that ends all that the node has started
// when the node ends, and when this process does, even by SIGKILL. Thread-safe.
class Runner {
 public:
  explicit Runner(RunnerOptions options) : options_(std::move(options)) {}

  // Starts the nodes, and returns when none is left: OK if all exited with 0. When one fails for
  // good, the others get SIGTERM, and the error is ABORTED and names it. INVALID_ARGUMENT for bad
  // options or a program that cannot be started. Call it once.
  absl::Status Run() ABSL_LOCKS_EXCLUDED(mutex_);

  // Sends the signal to every node, and starts none any more. Run ends with CANCELLED.
  void Signal(int number) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  // Runs one node, with its restarts.
  absl::Status Supervise(uint32_t id, const Endpoint& endpoint) ABSL_LOCKS_EXCLUDED(mutex_);

  void End(const absl::Status& reason, int signal) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const RunnerOptions options_;
  ::towline::internal::Crew crew_;

  absl::Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace towline::middleware

#endif  // TOWLINE_CLIENT_MIDDLEWARE_RUNNER_H_
