#ifndef TOWLINE_TESTS_SIMULATION_CLIENT_H_
#define TOWLINE_TESTS_SIMULATION_CLIENT_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "tests/simulation/coordinator.h"
#include "tests/simulation/session.h"
#include "tests/simulation/world.h"

namespace towline::simulation {

// A user's program, which takes several groups from their first Submit to their end. After a crash
// it is run again: it submits its named groups anew, and leaves its anonymous ones behind.
class Client {
 public:
  // `accepted` lists the tasks that anybody has submitted, to draw dependencies from.
  Client(World& world, Coordinator& coordinator, std::vector<v1::TaskRef>& accepted);
  ~Client();

  bool done() const { return jobs_left_ == 0; }

 private:
  class Job;

  void OpenSessions();
  void Crash();

  World& world_;
  Coordinator& coordinator_;
  std::vector<v1::TaskRef>& accepted_;
  std::vector<std::unique_ptr<Job>> jobs_;
  int jobs_left_;
  std::vector<std::string> free_names_;

  // Two, so that calls on one group race.
  std::deque<Session> sessions_;
  Lifetime process_;
};

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_CLIENT_H_
