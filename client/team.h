// A process's membership of a team. proto/towline/v1/team.proto specifies the calls, their errors,
// and the fields of the same names. client/middleware builds on it.

#ifndef TOWLINE_CLIENT_TEAM_H_
#define TOWLINE_CLIENT_TEAM_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "towline/v1/team.pb.h"

namespace towline {

class Client;

struct TeamOptions {
  std::string name;
  uint32_t size = 1;

  // Default: the lowest that is free.
  std::optional<uint32_t> node_id;

  std::string role;
  std::vector<std::string> labels;

  // How long the node stays live without a connection (3 s).
  std::optional<absl::Duration> grace;

  // If this node dies, how long the others wait for a process to take its place.
  absl::Duration recovery = absl::ZeroDuration();

  // This process takes the place of one that died.
  bool restarted = false;

  // Bounds Join.
  absl::Time deadline = absl::InfiniteFuture();
};

// One node of a team. Its calls share the client's connection, so they take effect after the
// client's earlier events, and ride through restarts of the coordinator.
//
// Thread-safe, but one Barrier at a time. Leave before the client closes, or the node counts as
// dead.
class Team {
 public:
  // Returns once this process is a node. The others may not have joined yet.
  static absl::StatusOr<std::unique_ptr<Team>> Join(Client& client, const TeamOptions& options);

  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  // Leaves, and waits a few seconds at most for the coordinator to know.
  virtual ~Team() = default;

  virtual uint32_t node_id() const = 0;

  // The topic for the events of this run of the team. Read it from its start.
  virtual const std::string& topic() const = 0;

  // The latest state that has arrived.
  virtual v1::TeamInfo info() const = 0;

  // Whether the team is known to be finished. It takes no lock.
  virtual bool finished() const = 0;

  // OK while this process is a node. CANCELLED after Leave, or else why the membership ended.
  virtual absl::Status status() const = 0;

  // Waits until `condition` holds for the team's state, and returns that state. Fails once status()
  // does. `condition` runs under a lock of the client, so it must neither block nor call it.
  virtual absl::StatusOr<v1::TeamInfo> Await(absl::FunctionRef<bool(const v1::TeamInfo&)> condition,
                                             absl::Time deadline) = 0;

  // Waits until every node that has not left is at this barrier too, or the team is finished. An
  // error names the nodes that are missing or dead, and the next call is then for the same barrier.
  // It also fails once status() does. The coordinator keeps the time, anew after its restart.
  virtual absl::StatusOr<v1::BarrierResponse> Barrier(absl::Duration timeout) = 0;

  // Finishes the whole team.
  virtual absl::Status Finish(absl::Time deadline) = 0;

  // Ends the membership, but not the team, and wakes Await and Barrier. With a `failure` the node
  // dies of that instead. A second call does nothing.
  virtual absl::Status Leave(absl::string_view failure, absl::Time deadline) = 0;

 protected:
  Team() = default;
};

}  // namespace towline

#endif  // TOWLINE_CLIENT_TEAM_H_
