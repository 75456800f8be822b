// The threads that run handlers, and the slots that they take turns with.

#include <glog/logging.h>

#include <system_error>
#include <utility>

#include "worker/scheduler.h"

namespace towline::internal {

namespace {

// How long a runner stays though every slot has an idle one already.
constexpr absl::Duration kSurplusRunnerLife = absl::Seconds(10);

}  // namespace

void Scheduler::RunTasks(Runner& runner) {
  const absl::MutexLock lock(&mutex_);
  waking_ = false;
  while (CanBegin() || AwaitWork()) {
    Begin(runner);
    {
      const Unlocked unlocked(mutex_);
      runner.Run();
    }
    Finish(runner);
    Flush();  // Before the next task, which may take hours.
  }
  runner.exited = true;
}

bool Scheduler::AwaitWork() {
  while (phase_ != Phase::kEnded) {
    const bool surplus = idle_runners_++ >= hello_.slots();
    const bool unneeded = work_waits_.WaitWithTimeout(
        &mutex_, surplus ? kSurplusRunnerLife : absl::InfiniteDuration());
    --idle_runners_;
    waking_ = false;
    if (CanBegin()) return true;
    if (unneeded) break;
  }
  return false;
}

// Attempts that resume come before those that have not started.
bool Scheduler::CanBegin() const {
  return !backlog_.empty() && free_slots_.size() > resuming_ && !outbox_.full();
}

void Scheduler::Begin(Runner& runner) {
  Task task = backlog_.Take();
  runner.deadline = task.delivery->timeout;
  if (runner.deadline != absl::InfiniteDuration()) {
    runner.deadline += MonotonicNow();
    if (runner.deadline < next_timeout_) {
      next_timeout_ = runner.deadline;
      changed_.SignalAll();
    }
  }
  runner.Begin(std::move(task), TakeSlot());
  runner.busy = true;
  ++busy_runners_;
  WakeRunner();
}

void Scheduler::Finish(Runner& runner) {
  if (!runner.Report(outbox_)) abandoned_.push_back(runner.claim());
  FreeSlot(runner.slot());
  runner.busy = false;
  if (--busy_runners_ == 0 && phase_ != Phase::kWorking) changed_.SignalAll();
}

// One runner is woken at a time, and wakes the next if it leaves work behind. So a batch costs at
// most one wake-up for each slot, and a lone task one.
void Scheduler::WakeRunner() {
  if (waking_ || !CanBegin()) return;
  waking_ = true;
  if (idle_runners_ > 0) return work_waits_.Signal();

  Runner& runner = runners_.emplace_back(*this);
  try {
    runner.thread = std::thread([self = shared_from_this(), &runner] { self->RunTasks(runner); });
  } catch (const std::system_error& error) {
    LOG_FIRST_N(ERROR, 1) << "worker " << hello_.name() << " cannot start a thread, so tasks wait; "
                          << "raise `ulimit -u` or use fewer slots: " << error.what();
    runners_.pop_back();
    waking_ = false;
  }
}

void Scheduler::Park(Runner& runner) {
  const absl::MutexLock lock(&mutex_);
  runner.parked = true;
  outbox_.SetParked(runner.claim().attempt_id, true);
  ReturnBacklog();
  FreeSlot(runner.slot());
  Flush();
}

uint32_t Scheduler::Unpark(Runner& runner) {
  const absl::MutexLock lock(&mutex_);
  runner.parked = false;
  outbox_.SetParked(runner.claim().attempt_id, false);
  ++resuming_;
  Flush();
  while (free_slots_.empty()) slot_freed_.Wait(&mutex_);
  --resuming_;
  return TakeSlot();
}

uint32_t Scheduler::TakeSlot() {
  const uint32_t slot = free_slots_.back();
  free_slots_.pop_back();
  return slot;
}

void Scheduler::FreeSlot(uint32_t slot) {
  free_slots_.push_back(slot);
  if (resuming_ > 0) slot_freed_.Signal();
}

}  // namespace towline::internal
