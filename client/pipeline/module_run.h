#ifndef TOWLINE_CLIENT_PIPELINE_MODULE_RUN_H_
#define TOWLINE_CLIENT_PIPELINE_MODULE_RUN_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>

#include "absl/container/node_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/pipeline/context.h"
#include "client/pipeline/intake.h"
#include "client/pipeline/outflow.h"

namespace towline::pipeline::internal {

class Mailbox;

// What came of one Advance. After the last three the module's waker will be notified.
enum class Progress : uint8_t {
  kPass,   // It made a pass, or began one.
  kAgain,  // It can go on at once.
  kEnded,  // No input is left, and the queues have every output.
  kNoInput,
  kNoRoom,
  kBusy,  // It waits for passes to end.
};

// One run of a module, from its first Spin to its end. Advance never waits for a queue, so the same
// code serves a thread of the module's own and a thread that all modules share. Not thread-safe.
class ModuleRun {
 public:
  explicit ModuleRun(Context& context);

  // With `draining`, a source begins no more passes. An error is final.
  absl::StatusOr<Progress> Advance(bool draining);

  // Before the thread turns to something else: acknowledges what is done.
  absl::Status Pause();

  // Gives back all that it holds. With `flush`, it first waits a little for what is on its way.
  void Leave(bool flush);

 private:
  // A pass that has begun, and is not yet delivered.
  struct Flight {
    Pass pass;
    std::optional<Output> output;
    absl::Time began;
  };

  enum class Phase : uint8_t { kNew, kStaged, kCalledBack };

  absl::StatusOr<Progress> TryAdvance(bool draining);
  bool ChooseAtOnce(bool draining);
  absl::StatusOr<Progress> Choose(bool draining);
  absl::StatusOr<std::optional<Progress>> AwaitQuiet();
  absl::Status MakePass();
  absl::Status BeginPass();
  void Collect();
  absl::StatusOr<bool> DeliverLanded();
  absl::StatusOr<bool> Deliver(const Pass& pass, Output& output);
  absl::Status Stage(const Pass& pass, Output& output);
  absl::Status StageNoOutput(const Pass& pass, const Output& output);
  bool HasCallbacksFor(const Output& output) const;
  void CallBack(const Pass& pass, const Output& output);
  void StartOver();
  size_t free_slots() const;

  Context& context_;
  Intake intake_;
  std::optional<Outflow> outflow_;

  // The pass to begin next. For a Step it stays here until it is delivered.
  Flight next_;
  bool chosen_ = false;
  Phase phase_ = Phase::kNew;  // Of the flight that is being delivered.

  // The passes of an AsyncStep, by ticket.
  const std::shared_ptr<Mailbox> mailbox_;
  absl::node_hash_map<uint64_t, Flight> flights_;
  std::deque<uint64_t> landed_;  // In the order of delivery.
  uint64_t next_ticket_ = 0;
  uint64_t next_in_order_ = 0;
  size_t running_ = 0;

  bool needs_quiet_ = false;  // Get nothing until all that it holds is settled.
  size_t refusals_ = 0;       // For holding too much, since the last pass.
  bool step_ended_ = false;
};

}  // namespace towline::pipeline::internal

#endif  // TOWLINE_CLIENT_PIPELINE_MODULE_RUN_H_
