#ifndef TOWLINE_TESTS_SIMULATION_WORKER_H_
#define TOWLINE_TESTS_SIMULATION_WORKER_H_

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "tests/simulation/coordinator.h"
#include "tests/simulation/ledger.h"
#include "tests/simulation/session.h"
#include "tests/simulation/world.h"

namespace towline::simulation {

// A machine that runs one worker process after another. It keeps to worker.proto, with capabilities
// drawn by chance, and tells the ledger what it really starts.
class Worker {
 public:
  // Worker 0 can run every task, so that all work can end.
  Worker(World& world, Coordinator& coordinator, Ledger& ledger, int number);

  // Whether it has no attempt that is queued, running or parked.
  bool idle() const;

 private:
  struct Held {
    enum class State { kQueued, kRunning, kParked, kEnded };

    v1::Claim claim;
    std::string handler;
    std::string tag;
    absl::Duration timeout;
    State state = State::kQueued;
    bool reported_parked = false;
    absl::Time start_time;
    uint64_t call = 0;  // Of a parent, on the process's session.
    v1::Outcome outcome;
    Lifetime lifetime;
  };

  // What a broken stream takes with it.
  struct Connection {
    std::shared_ptr<Stream> stream;
    v1::WorkRequest unsent;
    bool send_due = false;
    std::deque<uint64_t> unacknowledged;  // Attempt ids, in the order of their outcomes.
    uint64_t acknowledged = 0;
    Lifetime lifetime;
  };

  // What a crash takes with it.
  struct Process {
    uint64_t incarnation = 0;
    uint64_t streams = 0;
    bool sick = false;  // Every task fails at once.
    bool draining = false;
    std::map<uint64_t, Held> held;
    std::deque<uint64_t> queue;
    std::optional<Session> session;
    std::optional<Connection> connection;
    Lifetime lifetime;
  };

  bool adopts() const { return hello_.capabilities().has_adoption_grace(); }

  void Restart();
  void Connect();
  void OnStreamEnded(const absl::Status& status);
  void Receive(const v1::WorkResponse& response);
  void Drain();

  // Returns the next message, which is sent soon. Without a connection it is thrown away.
  v1::WorkRequest& Unsent();
  void Send(bool goodbye);

  void StartQueued();
  void Start(Held& held);
  void AwaitChildren(Held& held);
  void Work(Held& held);
  void End(Held& held, std::optional<v1::FailureReason> failure);
  void Return(uint64_t attempt_id);
  void ReturnQueued();

  World& world_;
  Coordinator& coordinator_;
  Ledger& ledger_;
  const int number_;
  std::string name_space_;
  v1::Hello hello_;
  bool stops_tasks_ = false;  // When they are cancelled or time out.
  bool reports_run_time_ = false;
  std::unique_ptr<Process> process_;
  v1::WorkRequest discarded_;
};

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_WORKER_H_
