#ifndef TOWLINE_TESTS_SIMULATION_QUEUES_H_
#define TOWLINE_TESTS_SIMULATION_QUEUES_H_

#include <cstdint>
#include <list>
#include <map>
#include <set>
#include <string>

#include "tests/simulation/coordinator.h"
#include "tests/simulation/session.h"
#include "tests/simulation/world.h"

namespace towline::simulation {

// A pipeline over durable queues, and the audit that every item comes out of it exactly once.
//
//   producers -> "in" -> competing stages -> "out" -> sink
//                  `-> "in.dead", for the items that kill their stage
class Queues {
 public:
  Queues(World& world, Coordinator& coordinator);
  ~Queues();

  bool done() const { return done_; }

 private:
  class Process;
  class Producer;
  class Consumer;
  class Stage;
  class Sink;

  struct Item {
    bool poison = false;
    std::string queue;  // Where it came out, and under which number.
    uint64_t number = 0;
  };

  void Start();
  void OnCameOut(const std::string& queue, uint64_t number, const v1::Packet& packet);
  void OnSinkDone(const std::string& queue);

  World& world_;
  Coordinator& coordinator_;
  Session janitor_;
  v1::QueueOptions options_;  // But for `writers`, of both queues.
  int producer_count_ = 0;
  bool all_hold_ = true;  // No stage has a lease that can lapse while it lives.

  std::map<std::string, Item> items_;  // By tag.
  std::map<char, std::string> latest_tags_;
  std::list<Producer> producers_;
  std::list<Stage> stages_;
  std::list<Sink> sinks_;
  bool done_ = true;
};

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_QUEUES_H_
