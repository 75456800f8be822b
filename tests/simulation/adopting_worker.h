#ifndef TOWLINE_TESTS_SIMULATION_ADOPTING_WORKER_H_
#define TOWLINE_TESTS_SIMULATION_ADOPTING_WORKER_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "tests/simulation/coordinator.h"
#include "tests/simulation/world.h"

namespace towline::simulation {

// With this grace a worker that does not crash is never lost.
inline constexpr absl::Duration kLongGrace = absl::Minutes(15);

v1::Hello AdoptingHello(const std::string& name, const std::string& handler, absl::Duration grace);

// A worker's side of the protocol, with adoption. What its tasks do is up to its owner. Destroying
// it is the worker's crash.
class AdoptingWorker {
 public:
  struct Handlers {
    std::function<void(const v1::Batch&, const v1::Assignment&)> on_task;
    std::function<void(uint64_t attempt_id)> on_cancel = [](uint64_t) {};
    std::function<void(const v1::Outcome&)> on_acknowledged = [](const v1::Outcome&) {};
  };

  // `hello` builds on AdoptingHello. Only a hosted worker suffers partitions.
  AdoptingWorker(World& world, Coordinator& coordinator, std::string name_space, v1::Hello hello,
                 Handlers handlers);
  ~AdoptingWorker();

  // These end an attempt, unless it has ended.
  void End(const v1::Outcome& outcome);
  void Succeed(uint64_t attempt_id, const std::string& output);
  void Fail(uint64_t attempt_id, const std::string& message);

  // Says goodbye, until that is answered.
  void Leave();

  // Whether its goodbye was answered, or it was told not to connect again.
  bool has_left() const { return has_left_; }

 private:
  struct Held {
    v1::Claim claim;
    std::optional<v1::Outcome> outcome;
  };

  void Connect();
  void Receive(const v1::WorkResponse& response);
  void Send(v1::WorkRequest request);

  World& world_;
  Coordinator& coordinator_;
  const std::string name_space_;
  v1::Hello hello_;
  const Handlers handlers_;
  std::map<uint64_t, Held> held_;
  bool leaving_ = false;
  bool has_left_ = false;

  std::shared_ptr<Stream> stream_;
  std::deque<uint64_t> unacknowledged_;  // Attempt ids, in the order of their outcomes.
  uint64_t acknowledged_ = 0;
  Lifetime lifetime_;
};

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_ADOPTING_WORKER_H_
