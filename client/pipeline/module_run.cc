#include "client/pipeline/module_run.h"

#include <glog/logging.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/clock.h"
#include "common/status.h"

namespace towline::pipeline {
namespace internal {
namespace {

// How long a module that is stopped waits for room for the outputs that are on their way.
constexpr absl::Duration kLastFlushTime = absl::Seconds(2);

// It begins no pass while this many inputs are done with and not acknowledged.
constexpr size_t kMaxUnsentAcks = 4096;

void AwaitTrue(queue_internal::Waker& waker, absl::Duration timeout,
               absl::FunctionRef<absl::StatusOr<bool>()> done) {
  const absl::Time deadline = absl::Now() + timeout;
  uint64_t epoch = waker.epoch();
  while (!done().value_or(true) && waker.Wait(epoch, deadline)) epoch = waker.epoch();
}

}  // namespace

// Carries the outputs of an AsyncStep to the spinning thread. Thread-safe.
class Mailbox {
 public:
  struct Letter {
    uint64_t ticket;
    Output output;
    absl::Time sent;
  };

  explicit Mailbox(std::shared_ptr<queue_internal::Waker> waker) : waker_(std::move(waker)) {}

  void Post(uint64_t ticket, Output output) {
    std::unique_lock lock(mutex_);
    letters_.push_back({ticket, std::move(output), absl::Now()});
    const bool first = letters_.size() == 1;
    lock.unlock();
    if (first) waker_->Notify();
  }

  std::vector<Letter> TakeAll() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(letters_, {});
  }

 private:
  const std::shared_ptr<queue_internal::Waker> waker_;
  std::mutex mutex_;  // Guards `letters_`.
  std::vector<Letter> letters_;
};

// What the copies of a Completion share.
class Promise {
 public:
  Promise(std::shared_ptr<Mailbox> mailbox, uint64_t ticket)
      : mailbox_(std::move(mailbox)), ticket_(ticket) {}

  ~Promise() {
    if (!kept_) Keep(absl::CancelledError("the step dropped its Completion without calling it"));
  }

  void Keep(Output output) {
    if (!kept_.exchange(true)) mailbox_->Post(ticket_, std::move(output));
  }

 private:
  const std::shared_ptr<Mailbox> mailbox_;
  const uint64_t ticket_;
  std::atomic<bool> kept_ = false;
};

ModuleRun::ModuleRun(Context& context)
    : context_(context),
      intake_(context),
      outflow_(std::in_place, context, intake_.readers()),
      mailbox_(std::make_shared<Mailbox>(context.waker)) {}

absl::StatusOr<Progress> ModuleRun::Advance(bool draining) {
  absl::StatusOr<Progress> progress = TryAdvance(draining);
  if (progress.ok() || !outflow_->overtaken()) return progress;
  StartOver();
  return Progress::kAgain;
}

absl::Status ModuleRun::Pause() {
  const absl::StatusOr<bool> flushed = outflow_->Flush();
  if (flushed.ok()) {
    context_.in_hand = !*flushed || next_.output.has_value() || !flights_.empty();
  } else if (outflow_->overtaken()) {
    StartOver();
    context_.waker->Notify();
    return absl::OkStatus();
  }
  return flushed.status();
}

// Forgets every pass that has not taken effect. Their inputs come again, unless they are gone.
void ModuleRun::StartOver() {
  outflow_->AckApplied().IgnoreError();  // The next Get will tell.
  outflow_.emplace(context_, intake_.readers());
  intake_.GiveBackAll();
  next_ = {};
  chosen_ = false;
  phase_ = Phase::kNew;
  flights_.clear();
  landed_.clear();
  next_in_order_ = next_ticket_;
  running_ = 0;
}

void ModuleRun::Leave(bool flush) {
  if (flush) AwaitTrue(*context_.waker, kLastFlushTime, [this] { return outflow_->Flush(); });
  outflow_.reset();
  intake_.GiveBackAll();
  AwaitTrue(*context_.waker, queue_internal::kAnswerTime, [this] { return intake_.Settled(); });
  context_.in_hand = false;
}

inline size_t ModuleRun::free_slots() const {
  const ModuleOptions& options = context_.options;
  return std::min(options.max_in_flight - running_,
                  options.max_in_flight + options.reorder_window - flights_.size());
}

absl::StatusOr<Progress> ModuleRun::TryAdvance(bool draining) {
  if (next_.output.has_value() || !flights_.empty()) {
    TOWLINE_ASSIGN_OR_RETURN(const bool delivered, DeliverLanded());
    if (!delivered) return Progress::kNoRoom;
  }
  if (free_slots() == 0) return Progress::kBusy;
  if (!chosen_ && !ChooseAtOnce(draining)) {
    TOWLINE_ASSIGN_OR_RETURN(const Progress progress, Choose(draining));
    if (progress != Progress::kPass) return progress;
    chosen_ = true;
  }
  // If a suspect kills this process, the queues must find it holding nothing else.
  if (next_.pass.suspect) {
    TOWLINE_ASSIGN_OR_RETURN(const std::optional<Progress> wait, AwaitQuiet());
    if (wait.has_value()) return *wait;
    TOWLINE_ASSIGN_OR_RETURN(const bool settled, intake_.Settled());
    if (!settled) return Progress::kNoInput;
    needs_quiet_ = true;
  }
  chosen_ = false;
  context_.in_hand.store(true, std::memory_order_release);
  TOWLINE_RETURN_IF_ERROR(context_.step ? MakePass() : BeginPass());
  return Progress::kPass;
}

// What there is to wait for until every pass has taken effect.
absl::StatusOr<std::optional<Progress>> ModuleRun::AwaitQuiet() {
  if (!flights_.empty()) return Progress::kBusy;
  TOWLINE_ASSIGN_OR_RETURN(const bool flushed, outflow_->Flush());
  if (!flushed) return Progress::kNoRoom;
  return std::nullopt;
}

// As Choose, where there is nothing to decide.
inline bool ModuleRun::ChooseAtOnce(bool draining) {
  if (needs_quiet_ || outflow_->unsent_acks() >= kMaxUnsentAcks) return false;
  return context_.options.inputs.empty() ? !draining && !step_ended_
                                         : intake_.NextAtHand(next_.pass);
}

// With kPass, `next_` has its inputs.
absl::StatusOr<Progress> ModuleRun::Choose(bool draining) {
  const bool is_source = context_.options.inputs.empty();
  const bool source_ends = is_source && (draining || step_ended_);
  if (needs_quiet_ || source_ends) {
    TOWLINE_ASSIGN_OR_RETURN(const std::optional<Progress> wait, AwaitQuiet());
    if (wait.has_value() || source_ends) return wait.value_or(Progress::kEnded);
    needs_quiet_ = false;
  }
  if (is_source) return Progress::kPass;

  if (outflow_->unsent_acks() >= kMaxUnsentAcks || intake_.needs_items()) {
    TOWLINE_RETURN_IF_ERROR(outflow_->SendAcks().status());
    if (outflow_->unsent_acks() >= kMaxUnsentAcks) return Progress::kNoRoom;
  }
  const absl::StatusOr<Intake::State> state = intake_.Next(free_slots(), next_.pass);
  // Each input can have been asked before the module was quiet.
  if (absl::IsResourceExhausted(state.status()) && refusals_++ < context_.options.inputs.size()) {
    needs_quiet_ = true;
    return Progress::kAgain;
  }
  TOWLINE_RETURN_IF_ERROR(state.status());
  for (const Receipt& receipt : intake_.dropped()) outflow_->AckLater(receipt);
  intake_.dropped().clear();

  switch (*state) {
    case Intake::State::kPass:
      if (next_.pass.suspect) intake_.GiveBackRest();
      refusals_ = 0;
      return Progress::kPass;
    case Intake::State::kDropped:
      refusals_ = 0;
      return Progress::kAgain;
    case Intake::State::kPending:
      return Progress::kNoInput;
    case Intake::State::kClosed:
    case Intake::State::kEnded:
      break;
  }
  TOWLINE_ASSIGN_OR_RETURN(const std::optional<Progress> wait, AwaitQuiet());
  return wait.value_or(*state == Intake::State::kEnded ? Progress::kEnded : Progress::kNoInput);
}

// Makes the pass in `next_`, and delivers it if there is room.
inline absl::Status ModuleRun::MakePass() {
  const bool profile = context_.options.profile;
  const int64_t began = profile ? absl::GetCurrentTimeNanos() : 0;
  const Pass& pass = next_.pass;
  Output output =
      pass.error.ok() ? Guarded([&] { return context_.step(pass.inputs); }) : Output(pass.error);
  if (profile) context_.busy_nanos.Add(absl::GetCurrentTimeNanos() - began);
  TOWLINE_ASSIGN_OR_RETURN(const bool delivered, Deliver(pass, output));
  if (delivered) {
    next_.pass.Clear();
  } else {
    next_.output.emplace(std::move(output));
  }
  return absl::OkStatus();
}

absl::Status ModuleRun::BeginPass() {
  if (context_.options.profile) next_.began = absl::Now();
  const uint64_t ticket = next_ticket_++;
  const Pass& pass = (flights_[ticket] = std::exchange(next_, {})).pass;
  ++running_;
  const Completion done(std::make_shared<Promise>(mailbox_, ticket));
  const absl::Status error = !pass.error.ok() ? pass.error : Guarded([&] {
    context_.async_step(pass.inputs, done);
    return absl::OkStatus();
  });
  if (!error.ok()) done(error);
  return DeliverLanded().status();
}

// Lines up the passes that have ended and whose turn it is.
void ModuleRun::Collect() {
  for (Mailbox::Letter& letter : mailbox_->TakeAll()) {
    const auto found = flights_.find(letter.ticket);
    if (found == flights_.end()) continue;  // It is from before StartOver.
    found->second.output.emplace(std::move(letter.output));
    --running_;
    if (context_.options.profile) {
      context_.busy_nanos.Add(absl::ToInt64Nanoseconds(letter.sent - found->second.began));
    }
    if (!context_.options.ordered) landed_.push_back(letter.ticket);
  }
  while (context_.options.ordered && next_in_order_ < next_ticket_ &&
         flights_.at(next_in_order_).output.has_value()) {
    landed_.push_back(next_in_order_++);
  }
}

// Returns whether every pass that could be delivered has been.
absl::StatusOr<bool> ModuleRun::DeliverLanded() {
  if (next_.output.has_value()) {
    TOWLINE_ASSIGN_OR_RETURN(const bool delivered, Deliver(next_.pass, *next_.output));
    if (!delivered) return false;
    next_.pass.Clear();
    next_.output.reset();
    return true;
  }
  if (running_ > 0) Collect();
  for (; !landed_.empty(); landed_.pop_front()) {
    Flight& flight = flights_.at(landed_.front());
    TOWLINE_ASSIGN_OR_RETURN(const bool delivered, Deliver(flight.pass, *flight.output));
    if (!delivered) return false;
    flights_.erase(landed_.front());
  }
  return true;
}

absl::StatusOr<bool> ModuleRun::Deliver(const Pass& pass, Output& output) {
  if (phase_ == Phase::kNew) {
    TOWLINE_RETURN_IF_ERROR(Stage(pass, output));
    phase_ = Phase::kStaged;
  }
  if (phase_ == Phase::kStaged) {
    TOWLINE_ASSIGN_OR_RETURN(const bool put, outflow_->Put());
    if (!put) return false;
    if (HasCallbacksFor(output)) CallBack(pass, output);
    outflow_->AddAcks(pass);
    phase_ = Phase::kCalledBack;
  }
  TOWLINE_ASSIGN_OR_RETURN(const bool committed, outflow_->Commit());
  if (committed) phase_ = Phase::kNew;
  return committed;
}

inline absl::Status ModuleRun::Stage(const Pass& pass, Output& output) {
  if (output.fresh_ != nullptr) {
    for (size_t i = 0; i < pass.inputs.size() && !output.fresh_->has_timestamp(); ++i) {
      const SharedPacket& input = pass.inputs[i];
      if (input && input->has_timestamp()) *output.fresh_->mutable_timestamp() = input->timestamp();
    }
    output.packet_ = SharedPacket(std::shared_ptr<const Packet>(std::move(output.fresh_)));
  }
  if (output.kind() == Output::Kind::kPacket) {
    absl::Status staged = outflow_->StageOutput(output.packet_);
    if (staged.ok()) {
      context_.outputs.Add();
      return staged;
    }
    output = WithContext(staged, "its output cannot be put");
  }
  return StageNoOutput(pass, output);
}

absl::Status ModuleRun::StageNoOutput(const Pass& pass, const Output& output) {
  if (output.kind() == Output::Kind::kFailed) {
    context_.failed.Add();
    LOG_IF(WARNING, context_.failure_callbacks.empty() && context_.failure_warnings.Admits())
        << "module `" << context_.options.name << "`: a pass failed: " << output.status_;
    return outflow_->StageFailure(pass.inputs, output.status_);
  }
  if (output.kind() == Output::Kind::kSkipped) {
    context_.skipped.Add();
  } else if (!std::exchange(step_ended_, true)) {
    for (const InputQueue& input : context_.options.inputs) {
      TOWLINE_RETURN_IF_ERROR(input.queue.Close());
    }
  }
  return absl::OkStatus();
}

inline bool ModuleRun::HasCallbacksFor(const Output& output) const {
  if (output.kind() == Output::Kind::kPacket) return !context_.output_callbacks.empty();
  return output.kind() != Output::Kind::kEnd && !context_.failure_callbacks.empty();
}

void ModuleRun::CallBack(const Pass& pass, const Output& output) {
  const ModuleOptions& options = context_.options;
  const auto call = [&](const auto& callback) {
    const int64_t began = absl::GetCurrentTimeNanos();
    const absl::Status status = Guarded(callback);
    const absl::Duration took = absl::Nanoseconds(absl::GetCurrentTimeNanos() - began);
    if (!status.ok()) context_.ReportSinkErrors(status);
    LOG_IF(WARNING, took > options.slow_callback && context_.slow_warnings.Admits())
        << "module `" << options.name << "`: a callback took " << took
        << ", in which the module stood still; give slow work a module of its own";
  };
  if (output.kind() == Output::Kind::kPacket) {
    for (const auto& callback : context_.output_callbacks) {
      call([&] { return callback(output.packet_); });
    }
  } else {
    const bool failed = output.kind() == Output::Kind::kFailed;
    const NoOutput why = {failed ? NoOutput::Reason::kFailed : NoOutput::Reason::kSkipped,
                          output.status_, pass.inputs};
    for (const auto& callback : context_.failure_callbacks) {
      call([&] {
        callback(why);
        return absl::OkStatus();
      });
    }
  }
}

}  // namespace internal

void Completion::operator()(Output output) const { promise_->Keep(std::move(output)); }

}  // namespace towline::pipeline
