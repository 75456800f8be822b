#ifndef TOWLINE_SERVER_CORE_EVENTS_TEAMS_H_
#define TOWLINE_SERVER_CORE_EVENTS_TEAMS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/core/base/context.h"
#include "server/core/base/open_call.h"
#include "server/core/events/topic_writer.h"

namespace towline::core {

// The runs of teams: who is a node, and which barriers are open. team.proto has the rules. A run is
// one row, which is written once for all that changed during a commit.
//
// Requests must be valid, and calls must not outlive this.
class Teams {
 public:
  Teams(Context& context, Wakeups& wakeups, TopicWriter& topics)
      : context_(context), wakeups_(wakeups), topics_(topics) {}

  absl::StatusOr<std::unique_ptr<OpenCall>> Join(CallKey key, const std::string& name_space,
                                                 const v1::JoinTeamRequest& request);
  absl::StatusOr<std::unique_ptr<OpenCall>> Arrive(CallKey key, const std::string& name_space,
                                                   const v1::BarrierRequest& request);

  // These return the commit that the answer must wait for.
  absl::StatusOr<Commit> Leave(const std::string& name_space, const v1::LeaveTeamRequest& request);
  absl::StatusOr<Commit> Finish(const std::string& name_space, uint64_t team_id);

  // Turns changes into rows if it is time to, and returns whether it did.
  bool Write();

  // False means that the row does not fit the others.
  bool Restore(RowId row, records::Team record);

 private:
  class Membership;
  class Barrier;

  // What is not stored about a node.
  struct Seat {
    Membership* call = nullptr;  // Null unless it is connected.
    Timers::Handle timer;        // The end of its grace period or of its recovery.
  };

  struct Team {
    uint64_t id = 0;
    records::Team record;
    std::vector<Seat> seats;
    absl::btree_set<CallKey> barriers;
    uint64_t version = 1;  // Grows with every change that members are told of.
    Commit commit = 0;
    Timers::Handle expiry;
  };

  Team* Find(uint64_t id);
  absl::StatusOr<Team*> Resolve(const std::string& name_space, uint64_t id);
  absl::StatusOr<Team*> RunFor(const std::string& name_space, const v1::JoinTeamRequest& request);
  static bool IsOverFor(const Team& team, const v1::JoinTeamRequest& request);
  static absl::StatusOr<int> SeatFor(const Team& team, PeerId peer,
                                     const v1::JoinTeamRequest& request);
  Team& Add(uint64_t id, records::Team record);

  void StartGrace(Team& team, int node, absl::Duration at_least);
  void StartRecovery(Team& team, int node);
  void Die(Team& team, int node, const std::string& failure);
  void EndCall(Seat& seat, absl::Status status);

  void Announce(Team& team);
  void OpenBarriers(Team& team);
  void Review(Team& team);
  void Save(Team& team);
  void Erase(Team& team);

  Context& context_;
  Wakeups& wakeups_;
  TopicWriter& topics_;
  std::map<uint64_t, Team> teams_;
  absl::flat_hash_map<std::pair<std::string, std::string>, Team*> latest_;  // By namespace, name.
  absl::btree_set<uint64_t> unwritten_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_EVENTS_TEAMS_H_
