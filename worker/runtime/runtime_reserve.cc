// The tasks that a slot has reserved for its Delegate.

#include <algorithm>
#include <ranges>
#include <utility>

#include "common/pack.h"
#include "worker/runtime/runtime.h"

namespace towline::internal {
namespace {

// Reserved tasks that have not started go back to the backlog after this long if a slot is idle,
constexpr absl::Duration kShortReservation = absl::Milliseconds(2);

// and after this long in any case, since a more urgent task may have come.
constexpr absl::Duration kLongReservation = absl::Milliseconds(20);

// How long the outcome of a reserved task may wait for others to share its message.
constexpr absl::Duration kReservedGathering = absl::Milliseconds(4);

constexpr size_t kMaxReservedBytes = 256 * kKiB;

}  // namespace

v1::Pack Runtime::Reserve(Job& job, size_t least, size_t most) {
  v1::Pack inputs;
  const Delivery& like = job.delivery();
  if (most == 0 || like.timeout != absl::InfiniteDuration()) return inputs;
  const absl::MutexLock lock(&mutex_);
  if (phase_ != Phase::kWorking || job.cancelled() || !job.has_slot) return inputs;
  const size_t count = std::min(most, std::max(least, backlog_.size() / hello_.slots()));

  // The very next tasks are left to the idle slots, so that all start in order.
  std::vector<Task> left;
  while (left.size() < Vacancies() && !backlog_.empty()) left.push_back(backlog_.Take());
  Packet spare;
  while (job.reserved.size() < count && !backlog_.empty()) {
    Task task = backlog_.Take();
    const Packet& input = task.delivery->InputAt(task.place, spare);
    if (!task.delivery->IsLike(like) || input.has_blob() ||
        inputs.data().size() + input.data().size() > kMaxReservedBytes) {
      backlog_.PutBack(std::move(task));
      break;
    }
    AddToPack(input.data(), inputs);
    job.reserved.push_back(std::move(task));
  }
  for (Task& task : std::views::reverse(left)) backlog_.PutBack(std::move(task));
  if (job.reserved.empty()) return inputs;

  job.delegate->Allow(job.reserved.size());
  job.reserve_time = MonotonicNow();
  starts_out_of_order_ = true;
  if (next_reclaim_ == absl::InfiniteDuration()) {
    next_reclaim_ = job.reserve_time + kShortReservation;
    changed_.SignalAll();
  }
  return inputs;
}

void Runtime::Reclaim(Job& job) {
  if (job.reserved.empty()) return;
  for (size_t count = job.delegate->Revoke(job.reserved.size()); count > 0; --count) {
    backlog_.PutBack(std::move(job.reserved.back()));
    job.reserved.pop_back();
  }
  WakeRunner();
}

void Runtime::ReclaimAll() {
  for (Job& job : std::views::reverse(jobs_)) Reclaim(job);
}

void Runtime::ReclaimOverdue(absl::Duration now) {
  const bool idle = Vacancies() > 0 && backlog_.empty();
  next_reclaim_ = absl::InfiniteDuration();
  for (Job& job : std::views::reverse(jobs_)) {
    if (job.reserved.empty()) continue;
    if (now - job.reserve_time >= (idle ? kShortReservation : kLongReservation)) {
      Reclaim(job);
    } else {
      next_reclaim_ = now + kShortReservation;
    }
  }
}

void Runtime::RunReserved(Job& job) {
  Report(job);
  // As in Gather, the coordinator must hear of outcomes before the slot runs dry.
  const bool gathers = job.delegate->has_next_outcome() ||
                       (job.LongestWaitOfOutcome() > absl::ZeroDuration() && !backlog_.empty());
  job.Begin(std::move(job.reserved.front()), job.slot());
  job.reserved.pop_front();
  const Interruption cause =
      job.reserved.empty() ? std::exchange(job.for_last, Interruption::kNone) : Interruption::kNone;
  if (cause != Interruption::kNone) job.Interrupt(cause).request_stop();  // Nobody listens yet.

  if (gathers && !outbox_.has_enough_to_send()) {
    FlushWithin(kReservedGathering);
  } else {
    Flush();
  }
  const Unlocked unlocked(mutex_);
  job.Run(Attempt::Clock::now());
}

}  // namespace towline::internal
