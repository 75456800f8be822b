#ifndef TOWLINE_CLIENT_PIPELINE_INTAKE_H_
#define TOWLINE_CLIENT_PIPELINE_INTAKE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/pipeline/context.h"
#include "client/pipeline/join.h"
#include "client/pipeline/step.h"
#include "client/queue/store.h"

namespace towline::pipeline::internal {

// An item of one of a module's inputs.
struct Receipt {
  size_t input;
  uint64_t number;
};

// The inputs of one pass.
struct Pass {
  // Makes it ready for the next pass, at less cost than a new one.
  void Clear() {
    for (SharedPacket& packet : inputs.packets_) packet = {};
    while (!receipts.empty()) receipts.pop_back();
    error = absl::OkStatus();
    suspect = false;
  }

  Inputs inputs;
  absl::InlinedVector<Receipt, 2> receipts;
  absl::Status error;  // The pass fails with it, and the step is not called.
  bool suspect = false;
};

// A module's input side: it gets items in batches, and has the join policy make passes of them. It
// never waits, so it asks all empty inputs at once.
class Intake final : private Fronts {
 public:
  enum class State : uint8_t {
    kPass,
    kDropped,  // It has only dropped items, and can go on.
    kPending,  // The waker will be notified.
    kClosed,   // As kPending, but no new items will come.
    kEnded,
  };

  explicit Intake(Context& context);

  std::vector<std::shared_ptr<queue_internal::Reader>> readers() const;

  // Whether Next will turn to a queue.
  bool needs_items() const;

  // Fills the empty `pass` if it can. The caller could begin `free_slots` passes.
  absl::StatusOr<State> Next(size_t free_slots, Pass& pass);

  // As Next, for the commonest case only: a lone input has an ordinary packet at hand.
  bool NextAtHand(Pass& pass) {
    if (!lone_ || inputs_[0].empty() || pass.inputs.size() == 0) return false;
    Item& item = inputs_[0].items[inputs_[0].next];
    if (!item.packet || item.suspect) return false;
    ++inputs_[0].next;
    pass.inputs.packets_[0] = std::move(item.packet);
    pass.receipts.push_back({0, item.number});
    return true;
  }

  // What the policy has dropped, for the caller to acknowledge and clear.
  std::vector<Receipt>& dropped() { return dropped_; }

  // These give back the items that are in no pass, or all that are not acknowledged.
  void GiveBackRest();
  void GiveBackAll();
  absl::StatusOr<bool> Settled();

 private:
  struct Input {
    bool empty() const { return next == items.size(); }

    std::shared_ptr<queue_internal::Reader> reader;
    absl::Duration batch_time;  // How much work to take at once.
    std::vector<Item> items;
    size_t next = 0;
    absl::Time arrived;
    size_t prefetch = 1;
    bool closed = false;
    bool ended = false;
  };

  size_t size() const override { return inputs_.size(); }
  const std::string& name(size_t input) const override { return context_.input_names[input]; }
  const Item* front(size_t input) const override;
  bool ended(size_t input) const override {
    return inputs_[input].empty() && inputs_[input].closed;
  }
  void Take(size_t input) override;
  void Drop(size_t input) override;

  absl::Status Refill(Input& input, size_t free_slots) const;
  absl::StatusOr<State> Join(Pass& pass);
  static absl::Status BrokenPolicy(const char* what);

  Context& context_;
  const bool lone_;  // It has one input and the default policy.
  std::vector<Input> inputs_;
  std::vector<Receipt> dropped_;
  Pass* pass_ = nullptr;  // While the policy may take.
  bool misused_ = false;
};

}  // namespace towline::pipeline::internal

#endif  // TOWLINE_CLIENT_PIPELINE_INTAKE_H_
