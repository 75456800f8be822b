#include "client/pipeline/intake.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/status.h"

namespace towline::pipeline {
namespace {

const SharedPacket& NoPacket() {
  static const auto* const none = new SharedPacket();
  return *none;
}

}  // namespace

const SharedPacket& Inputs::operator[](size_t index) const {
  return index < packets_.size() ? packets_[index] : NoPacket();
}

const SharedPacket& Inputs::operator[](absl::string_view name) const {
  if (names_ == nullptr) return NoPacket();
  return (*this)[std::ranges::find(*names_, name) - names_->begin()];
}

namespace internal {
namespace {

using queue_internal::Supply;

// A batch is this much work: enough to pay for getting it, and too little to keep from others.
constexpr absl::Duration kMemoryBatchTime = absl::Milliseconds(2);
constexpr absl::Duration kRemoteBatchTime = absl::Milliseconds(20);

}  // namespace

Intake::Intake(Context& context)
    : context_(context), lone_(context.joins_any && context.options.inputs.size() == 1) {
  for (const InputQueue& input : context.options.inputs) {
    queue_internal::Store& store = *input.queue.store();
    inputs_.push_back(
        {.reader = store.NewReader({.name = context.options.name}, context.waker),
         .batch_time = store.home() == nullptr ? kMemoryBatchTime : kRemoteBatchTime});
  }
}

std::vector<std::shared_ptr<queue_internal::Reader>> Intake::readers() const {
  std::vector<std::shared_ptr<queue_internal::Reader>> readers;
  readers.reserve(inputs_.size());
  for (const Input& input : inputs_) readers.push_back(input.reader);
  return readers;
}

bool Intake::needs_items() const { return std::ranges::any_of(inputs_, &Input::empty); }

absl::Status Intake::Refill(Input& input, size_t free_slots) const {
  const size_t most = context_.options.max_prefetch;
  if (!input.items.empty()) {
    const double batches = absl::FDivDuration(input.batch_time, absl::Now() - input.arrived);
    const auto limit = static_cast<double>(std::min(2 * input.prefetch, most));
    input.prefetch = static_cast<size_t>(
        std::clamp(batches * static_cast<double>(input.items.size()), 1.0, limit));
    input.items.clear();
    input.next = 0;
  }
  // A closed queue has nothing new to say until this module has settled what it holds.
  while (!input.ended && !(input.closed && input.reader->holds())) {
    TOWLINE_ASSIGN_OR_RETURN(const Supply supply,
                             input.reader->Poll(std::clamp(free_slots, input.prefetch, most),
                                                absl::InfiniteFuture(), input.items));
    if (supply == Supply::kPending) break;
    input.closed = supply != Supply::kItems;
    input.ended = supply == Supply::kEnded;
    if (supply == Supply::kItems) {
      input.arrived = absl::Now();
      break;
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Intake::State> Intake::Next(size_t free_slots, Pass& pass) {
  bool any = false;
  for (Input& input : inputs_) {
    if (input.empty()) TOWLINE_RETURN_IF_ERROR(Refill(input, free_slots));
    any = any || !input.empty();
  }
  if (any) return Join(pass);
  if (std::ranges::all_of(inputs_, &Input::ended)) return State::kEnded;
  return std::ranges::all_of(inputs_, &Input::closed) ? State::kClosed : State::kPending;
}

absl::StatusOr<Intake::State> Intake::Join(Pass& pass) {
  if (pass.inputs.names_ == nullptr) {
    pass.inputs.names_ = &context_.input_names;
    pass.inputs.packets_.resize(inputs_.size());
  }
  for (size_t i = 0; i < inputs_.size(); ++i) {
    Input& input = inputs_[i];
    if (input.empty() || input.items[input.next].failure == nullptr) continue;
    const Item& item = input.items[input.next++];
    pass.error = WithContext(FailureToStatus(*item.failure), absl::StrCat("input `", name(i), "`"));
    pass.receipts.push_back({i, item.number});
    pass.suspect = item.suspect;
    return State::kPass;
  }

  const JoinPolicy& policy = *context_.options.join;
  const bool ready = policy.Ready(*this);
  if (ready) {
    pass_ = &pass;
    pass.error = policy.Take(*this);
    pass_ = nullptr;
  }
  if (misused_) return BrokenPolicy("took or dropped what it may not");
  if (ready) {
    if (pass.receipts.empty()) return BrokenPolicy("was ready, but took nothing");
    return State::kPass;
  }
  if (!dropped_.empty()) return State::kDropped;
  const auto awaited = [](const Input& input) { return input.empty() && !input.closed; };
  if (std::ranges::none_of(inputs_, awaited))
    return BrokenPolicy("waits, though nothing can change");
  return State::kPending;
}

absl::Status Intake::BrokenPolicy(const char* what) {
  return absl::InvalidArgumentError(absl::StrCat("the join policy ", what));
}

const Item* Intake::front(size_t input) const {
  const Input& from = inputs_[input];
  // A failure that a drop has uncovered gets its own pass next time.
  return from.empty() || !from.items[from.next].packet ? nullptr : &from.items[from.next];
}

void Intake::Take(size_t input) {
  misused_ |= pass_ == nullptr || front(input) == nullptr || pass_->inputs.packets_[input];
  if (misused_) return;
  Item& item = inputs_[input].items[inputs_[input].next++];
  pass_->inputs.packets_[input] = std::exchange(item.packet, {});
  pass_->receipts.push_back({input, item.number});
  pass_->suspect |= item.suspect;
}

void Intake::Drop(size_t input) {
  misused_ |= front(input) == nullptr;
  if (misused_) return;
  dropped_.push_back({input, inputs_[input].items[inputs_[input].next++].number});
  context_.dropped.Add();
}

void Intake::GiveBackRest() {
  for (Input& input : inputs_) {
    std::vector<uint64_t> numbers;
    while (!input.empty()) numbers.push_back(input.items[input.next++].number);
    input.reader->GiveBack(numbers);
    input.items.clear();
    input.next = 0;
  }
}

void Intake::GiveBackAll() {
  dropped_.clear();
  for (Input& input : inputs_) {
    input.reader->GiveBackAll();
    input = {.reader = input.reader, .batch_time = input.batch_time};
  }
}

absl::StatusOr<bool> Intake::Settled() {
  for (const Input& input : inputs_) {
    TOWLINE_ASSIGN_OR_RETURN(const bool settled, input.reader->Settled());
    if (!settled) return false;
  }
  return true;
}

}  // namespace internal
}  // namespace towline::pipeline
