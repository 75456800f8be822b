#ifndef TOWLINE_TESTS_SIMULATION_TEAM_H_
#define TOWLINE_TESTS_SIMULATION_TEAM_H_

#include <cstdint>
#include <list>

#include "tests/simulation/coordinator.h"
#include "tests/simulation/world.h"

namespace towline::simulation {

// One run of a team, and the audits of what its nodes are told. In each step a node publishes an
// event, passes a barrier, and reads up to the barrier's position. Nodes crash, leave and finish.
class Team {
 public:
  Team(World& world, Coordinator& coordinator);
  ~Team();

  bool done() const;

 private:
  class Node;

  World& world_;
  Coordinator& coordinator_;
  const uint64_t steps_;

  // Its nodes have a long grace period and come back after a crash, so no call may fail. Otherwise
  // they die easily, and give up at the first refusal.
  const bool patient_;

  bool finish_called_ = false;
  bool finish_told_ = false;
  uint64_t id_ = 0;
  std::list<Node> nodes_;
};

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_TEAM_H_
