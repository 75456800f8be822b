#ifndef TOWLINE_TESTS_SIMULATION_SWEEP_H_
#define TOWLINE_TESTS_SIMULATION_SWEEP_H_

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <vector>

#include "tests/simulation/adopting_worker.h"
#include "tests/simulation/coordinator.h"
#include "tests/simulation/session.h"
#include "tests/simulation/world.h"

namespace towline::simulation {

// A script with a graph of keyed and capped tasks, and its workers. It is killed and run again
// until all has succeeded, and resumes as a Python Executor does. It audits that no success runs
// again, that no run hears of a failure which it has superseded, and that the cap holds.
class Sweep {
 public:
  Sweep(World& world, Coordinator& coordinator);

  bool done() const;

 private:
  // Its key and output are its place in `steps_`, and its input has the run that sent it too.
  struct Step {
    bool has_succeeded() const { return good_generation != UINT32_MAX; }

    std::vector<size_t> dependencies;
    int first_good_run = 0;  // With the input of an earlier run it fails.
    uint32_t good_generation = UINT32_MAX;
    int64_t failed_generation = -1;    // The latest that an earlier run has heard of.
    std::optional<v1::Result> result;  // In this run.
  };

  void Run();
  void SubmitAll(const v1::GroupInfo& group);
  void Submit(const v1::GroupInfo& group, size_t first, size_t end);
  void OnResults(const v1::Reply& reply);
  void Conclude();
  void Work(AdoptingWorker& worker, const v1::Batch& batch, const v1::Assignment& task);

  // Audits that the call is accepted.
  void Call(const v1::Call& call, Session::OnReply on_reply);

  World& world_;
  Random& random_;
  Coordinator& coordinator_;
  std::vector<Step> steps_;
  std::list<AdoptingWorker> workers_;
  uint32_t cap_ = 0;
  uint32_t running_ = 0;
  Lifetime lifetime_;

  int run_ = 0;
  bool spares_started_ = false;
  std::optional<Session> session_;
  std::map<uint64_t, size_t> step_of_index_;
  Lifetime this_run_;
};

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_SWEEP_H_
