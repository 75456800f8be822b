#ifndef TOWLINE_TESTS_SIMULATION_INSTANCES_H_
#define TOWLINE_TESTS_SIMULATION_INSTANCES_H_

#include <cstdint>
#include <deque>
#include <list>
#include <vector>

#include "tests/simulation/coordinator.h"
#include "tests/simulation/session.h"
#include "tests/simulation/world.h"

namespace towline::simulation {

// Stateful workers, a client that calls and broadcasts to them through two groups, and the audit
// that a call runs at most once, in its order, and where it was pinned. They have a namespace of
// their own, which the other audits do not see.
class Instances {
 public:
  Instances(World& world, Coordinator& coordinator);
  ~Instances();

  bool done() const { return groups_left_ == 0; }

 private:
  class Instance;

  // Its place in `calls_` is its input, and the order of acceptance.
  struct Call {
    uint64_t incarnation = 0;
    bool ran = false;
  };

  void SubmitLater();
  void Submit();
  void Collect(int group);

  World& world_;
  Coordinator& coordinator_;
  Session session_;
  std::list<Instance> instances_;
  std::deque<Call> calls_;
  std::vector<std::vector<size_t>> calls_of_group_;
  int submits_left_ = 0;
  int groups_left_ = 0;
  Lifetime lifetime_;
};

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_INSTANCES_H_
