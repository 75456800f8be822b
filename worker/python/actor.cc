#include "worker/python/actor.h"

#include <source_location>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "worker/machine/monotonic.h"

namespace towline::python {
namespace {

// How often it looks for what an idle actor has printed, and whether its Executor is still there.
constexpr absl::Duration kForwardingPeriod = absl::Milliseconds(100);
constexpr absl::Duration kProbingPeriod = absl::Seconds(2);

// For the last outcomes to reach the coordinator.
constexpr absl::Duration kPartingGrace = absl::Seconds(10);

Loan& LoanOf(internal::Attempt& attempt) { return static_cast<Loan&>(*attempt.delegate); }

}  // namespace

Actor::Actor(HostOptions host, const Loan& loan)
    : host_(std::move(host)),
      process_(loan.process()),
      overlaps_(loan.context().role == Role::kOverlappingLife) {}

absl::Status Actor::Live(const HostOptions& host, internal::Attempt& life, const Loan& loan) {
  // A worker that is stopped may leave a handler behind.
  const std::shared_ptr<Actor> actor(new Actor(host, loan));
  Worker worker({.endpoint = host.endpoint,
                 .name = absl::StrCat("actor-", life.task().group_id(), "-", life.index()),
                 .adoption_grace = host.adoption_grace,
                 .host = life.task(),
                 .incarnation = 1});
  worker.HostInstance(
      {.mode = actor->overlaps_ ? InstanceMode::kAsync : InstanceMode::kSync, .threads = 1},
      [] { return absl::OkStatus(); });
  const auto handler = [actor](TaskContext& task) {
    return actor->RunMethod(static_cast<internal::Attempt&>(task));
  };
  absl::Status status = worker.Register(kHandler, handler, {.stream_input = true},
                                        std::source_location(), /*reserved=*/true);
  if (status.ok()) status = worker.Start();
  if (!status.ok()) actor->process_->Kill();

  const auto on_cancel = life.OnCancel([&actor] {
    actor->was_cancelled_ = true;
    actor->process_->Kill();
  });
  actor->Tend();
  if (const std::optional<std::string> loss = actor->End()) FailCall(life, *loss, kLostType);
  worker.Drain(life.cancelled() ? absl::ZeroDuration() : kPartingGrace);
  return status.ok() ? worker.Wait() : status;
}

absl::Status Actor::RunMethod(internal::Attempt& attempt) {
  const absl::MutexLock lock(&mutex_);
  if (attempt.delegate == nullptr) {
    TOWLINE_ASSIGN_OR_RETURN(const Context context, Context::Parse(attempt.shared(), host_.python));
    if (context.role == Role::kStop || stopping_) {
      if (context.role != Role::kStop) FailCall(attempt, "the actor has ended", kLostType);
      stopping_ = true;
      process_->Wake();
      return absl::OkStatus();
    }
    attempt.delegate = std::make_unique<Loan>(host_, context, process_, overlaps_);
  }
  Loan& loan = LoanOf(attempt);
  // Only an earlier call can have seen the end. Until then the pipe may have this one's outcome.
  const Loan::End end = process_->end().has_value() ? Loan::End::kUnstarted : loan.Run(attempt);
  has_timed_out_ |= loan.has_timed_out();
  if (end == Loan::End::kUnstarted) {
    attempt.Reclaim();
    FailCall(attempt, DescribeLoss(), kLostType);
  } else if (end == Loan::End::kPending) {
    attempt.Defer();
    Pending& pending = pending_[loan.pending_number()];
    pending.attempt = &attempt;
    pending.on_cancel.emplace(attempt.stop_token(), [this] { process_->Wake(); });
  }
  return absl::OkStatus();
}

void Actor::Tend() {
  absl::Duration probe_time = internal::MonotonicNow() + kProbingPeriod;
  for (bool printed = false; !process_->killed(); printed = process_->Forward()) {
    const std::vector<uint64_t> ready =
        process_->AwaitReady(printed ? absl::ZeroDuration() : kForwardingPeriod);
    if (internal::MonotonicNow() >= probe_time) {
      // The group of an actor that a call has made outlasts the Executor.
      if (process_->tenant->IsGone()) process_->Kill();
      probe_time = internal::MonotonicNow() + kProbingPeriod;
    }
    if (!ready.empty()) {
      mutex_.Lock();
    } else if (!mutex_.TryLock()) {
      continue;
    }
    if (!process_->killed()) TendPending(ready);
    const bool is_over = stopping_ && pending_.empty();
    mutex_.Unlock();
    if (is_over) return;
  }
}

void Actor::TendPending(const std::vector<uint64_t>& ready) {
  for (const uint64_t number : ready) {
    auto entry = pending_.extract(number);
    if (entry.empty()) continue;
    entry.mapped().on_cancel.reset();
    internal::Attempt& attempt = *entry.mapped().attempt;
    LoanOf(attempt).Finish(attempt);
    attempt.Resolve(absl::OkStatus());
  }
  if (absl::c_linear_search(ready, 0)) {
    for (auto& [number, pending] : pending_) {
      if (pending.attempt->cancelled() && !std::exchange(pending.was_told, true)) {
        process_->Send(FrameKind::kCancel, "", number);
      }
    }
  }
  if (!process_->has_calls()) process_->TellOfFreed();
}

std::optional<std::string> Actor::End() {
  const absl::MutexLock lock(&mutex_);
  if (!process_->killed()) {
    process_->AwaitExit();
    return std::nullopt;
  }
  std::string loss = DescribeLoss();
  for (auto& [number, pending] : std::exchange(pending_, {})) {
    pending.on_cancel.reset();
    FailCall(*pending.attempt, loss, kLostType);
    pending.attempt->Resolve(absl::OkStatus());
  }
  return loss;
}

std::string Actor::DescribeLoss() {
  process_->AwaitExit();
  if (was_cancelled_) return "the actor is lost: its worker was stopped, or its maker has ended";
  if (has_timed_out_) return "the actor is lost: one of its calls timed out";
  return "the actor is lost: its process " + internal::DescribeEnd(process_->end()->wait_status);
}

}  // namespace towline::python
