#ifndef TOWLINE_TESTS_SIMULATION_ACTORS_H_
#define TOWLINE_TESTS_SIMULATION_ACTORS_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "tests/simulation/adopting_worker.h"
#include "tests/simulation/coordinator.h"
#include "tests/simulation/session.h"
#include "tests/simulation/world.h"

namespace towline::simulation {

// A host with one slot, tasks without a slot on it that each host a worker, and a client that calls
// those. It audits that a call starts once and in its order, and fails only with its host's cause.
class Actors {
 public:
  Actors(World& world, Coordinator& coordinator);

  bool done() const { return host_ == nullptr || host_->has_left(); }

 private:
  enum class Fate : uint8_t { kLives, kFails, kLeavesAndFails, kLosesItsWorker, kIsCancelled };

  struct Actor {
    uint64_t index = 0;  // Of its life, which hosts it.
    Fate fate = Fate::kLives;
    bool has_started = false;
    uint64_t attempt_id = 0;
    std::unique_ptr<AdoptingWorker> worker;
    uint64_t next_call = 0;  // No lower index may start.
    Lifetime lifetime;
  };

  // By index. A life, a call, or with no actor a task for the host's slot.
  struct Entry {
    Actor* actor = nullptr;
    bool has_edge = false;
    bool has_started = false;
    std::optional<v1::Result> result;
  };

  void Begin();
  void Submit(Actor* actor, bool is_life);
  void Cancel(const Actor& actor);
  void OnResults(const v1::Reply& reply);
  void AuditResults() const;
  void Live(Actor& actor, uint64_t attempt_id);
  void MeetFate(Actor& actor);
  void Answer(Actor& actor, const v1::Assignment& task);
  v1::WorkerRef RefOf(const Actor& actor) const;

  World& world_;
  Random& random_;
  Coordinator& coordinator_;
  Session session_;
  std::unique_ptr<AdoptingWorker> host_;
  std::deque<Actor> actors_;
  std::vector<Entry> tasks_;
  uint64_t group_id_ = 0;
  bool ending_ = false;
  Lifetime lifetime_;
};

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_ACTORS_H_
