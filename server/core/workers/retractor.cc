#include "server/core/workers/retractor.h"

#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/algorithm/container.h"
#include "server/core/workers/scheduler.h"

namespace towline::core {
namespace {

// Prefetched tasks that have waited for this many horizons are retracted even if no slot is idle,
// so that they keep no task of a higher priority or another group waiting.
constexpr int kHorizonsUntilOverdue = 8;

// Within a round trip prefetched tasks may well have run, and moving them would gain nothing.
absl::Duration Patience(const Worker& worker) { return absl::Milliseconds(1) + worker.round_trip; }

bool HasThief(const Lane* lane) { return lane->idle_workers > 0; }

bool CanMove(const Attempt& attempt) {
  return !attempt.parked && !attempt.abandoned && !IsWithoutSlot(attempt) &&
         !attempt.line->lane->needs->pinned;
}

// Gives the newest attempt below `id` an entry of its own. There must be one.
Attempt& SingleOutBefore(Worker& worker, AttemptId id) {
  return *worker.attempts.SingleOut(worker.attempts.FindBefore(id)->end_id() - 1);
}

}  // namespace

void Retractor::Watch(Worker& worker) {
  if (!worker.connection.has_value() || !worker.prefetches || !worker.has_queue()) {
    return worker.retraction_timer.Cancel();
  }
  if (worker.retraction_timer.pending()) return;
  worker.retraction_timer =
      context_.timers.At(context_.now + Patience(worker), [this, &worker] { Review(worker); });
}

void Retractor::Review(Worker& worker) {
  if (!worker.has_queue()) return;
  // Its place among the others does not tell whether it has started.
  if (Attempt* overtaker = worker.attempts.SingleOut(worker.overtaker);
      overtaker != nullptr && CanMove(*overtaker) && HasThief(overtaker->line->lane) &&
      context_.now - overtaker->send_time >= Patience(worker)) {
    AskFor(worker, *overtaker);
  }

  const Attempt* newest = worker.attempts.FindBefore(UINT64_MAX);
  if (newest->id == worker.overtaker) newest = worker.attempts.FindBefore(worker.overtaker);
  const absl::Duration wait = context_.now - newest->send_time;
  if (wait < Patience(worker)) {
    worker.retraction_timer = context_.timers.At(newest->send_time + Patience(worker),
                                                 [this, &worker] { Review(worker); });
    return;
  }
  const auto explains_wait = [&](const Lane* lane) {
    return context_.now < lane->lag_until && wait < 2 * lane->lag;
  };
  if (absl::c_any_of(worker.lanes, explains_wait)) return Watch(worker);
  if (wait > kHorizonsUntilOverdue * worker.horizon()) return AskForAll(worker);
  // If it has been asked for, the answer is on its way.
  if (!newest->retracted && absl::c_any_of(worker.lanes, HasThief)) AskForNewest(worker);
  Watch(worker);
}

// Attempts start in order, so the newest are those that wait. As in work stealing, take half.
void Retractor::AskForNewest(Worker& worker) {
  // The first time, the worker may only have been slow to answer. Spreading trivial tasks over a
  // large pool would then cost a message for each, and so make further answers late.
  const bool is_stuck = worker.backed_up;
  size_t unseen = worker.active() - worker.slots;
  size_t wanted = (unseen + 1) / 2;
  for (AttemptId id = UINT64_MAX; wanted > 0 && unseen > 0;) {
    Attempt& attempt = SingleOutBefore(worker, id);
    id = attempt.id;
    if (attempt.parked || IsWithoutSlot(attempt) || id == worker.overtaker) continue;
    --unseen;
    if (!CanMove(attempt) || !HasThief(attempt.line->lane)) continue;
    --wanted;
    if (AskFor(worker, attempt)) NoteBackUp(worker, *attempt.line, /*spread=*/is_stuck);
  }
}

// The running ones too: after a restart nobody knows whether one of them has overtaken the others.
void Retractor::AskForAll(Worker& worker) {
  AttemptId id = UINT64_MAX;
  for (size_t unseen = worker.attempts.size(); unseen > 0; --unseen) {
    Attempt& attempt = SingleOutBefore(worker, id);
    id = attempt.id;
    if (CanMove(attempt) && AskFor(worker, attempt)) {
      NoteBackUp(worker, *attempt.line, /*spread=*/true);
    }
  }
}

// Returns false if it has been asked for before.
bool Retractor::AskFor(Worker& worker, Attempt& attempt) {
  if (std::exchange(attempt.retracted, true)) return false;
  worker.connection->outbox.Retract(attempt.id);
  workers_.Stir(worker);
  return true;
}

void Retractor::NoteBackUp(Worker& worker, Line& line, bool spread) const {
  worker.backed_up = true;
  if (spread) line.spread_until = context_.now + worker.horizon();
}

}  // namespace towline::core
