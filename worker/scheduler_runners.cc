// The threads that run handlers, and the slots that they take turns with.

#include <glog/logging.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "worker/scheduler.h"

namespace towline::internal {

namespace {

// How long a runner stays though enough others are idle.
constexpr absl::Duration kSurplusRunnerLife = absl::Seconds(10);

// See HandlerOptions::gather_outcomes.
constexpr absl::Duration kLongestGathering = absl::Milliseconds(10);

}  // namespace

void Scheduler::RunTasks(Runner& runner) {
  const absl::MutexLock lock(&mutex_);
  waking_ = false;
  while (CanBegin() || AwaitWork()) {
    Job& job = Begin();
    runner.busy = true;
    const bool gathers = job.gathers;
    bool ended = false;
    {
      const Unlocked unlocked(mutex_);
      ended = job.Run();
    }
    runner.busy = false;
    ++free_threads_;
    if (ended) Finish(job);
    WakeResumer();
    if (ended) gathers ? FlushSoon() : Flush();  // Before the next task, which may take hours.
  }
  if (jobs_.empty()) for_last_jobs_ = nullptr;
  runner.exited = true;
}

// The coordinator sends more only when it hears of outcomes, so it must hear before a slot runs
// dry.
void Scheduler::FlushSoon() {
  if (!CanBegin() || !backlog_.HasMoreThan(hello_.slots())) return Flush();
  if (next_flush_ != absl::InfiniteDuration()) return;
  next_flush_ = MonotonicNow() + kLongestGathering;
  changed_.SignalAll();
}

bool Scheduler::AwaitWork() {
  while (phase_ != Phase::kEnded) {
    const bool surplus = idle_runners_++ >= concurrency_.threads;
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
  return !backlog_.empty() && Vacancies() > resuming_ && !outbox_.full() &&
         phase_ < Phase::kStopping;
}

Scheduler::Job& Scheduler::Begin() {
  if (spare_jobs_.empty()) {
    spare_jobs_.emplace_front(*this);
    spare_jobs_.front().place = spare_jobs_.begin();
  }
  Job& job = spare_jobs_.front();
  jobs_.splice(jobs_.end(), spare_jobs_, job.place);

  Task task = backlog_.Take();
  job.gathers =
      task.delivery->handler != nullptr && task.delivery->handler->options.gather_outcomes;
  job.deadline = task.delivery->timeout;
  if (job.deadline != absl::InfiniteDuration()) {
    job.deadline += MonotonicNow();
    if (job.deadline < next_timeout_) {
      next_timeout_ = job.deadline;
      changed_.SignalAll();
    }
  }
  job.Begin(std::move(task), TakeVacancy());
  WakeRunner();
  return job;
}

void Scheduler::Finish(Job& job) {
  if (!job.Report(outbox_)) abandoned_.push_back(job.claim());
  free_slots_.push_back(job.slot());
  spare_jobs_.splice(spare_jobs_.begin(), jobs_, job.place);
  if (jobs_.empty() && phase_ != Phase::kWorking) changed_.SignalAll();
}

void Scheduler::OnResolved(Job& job) {
  const std::shared_ptr<Scheduler> self = shared_from_this();
  const absl::MutexLock lock(&mutex_);
  Finish(job);
  if (jobs_.empty()) for_last_jobs_ = nullptr;
  WakeResumer();
  WakeRunner();
  Flush();
}

// One runner is woken at a time, and wakes the next if it leaves work behind. So a batch costs at
// most one wake-up for each slot, and a lone task one.
void Scheduler::WakeRunner() {
  if (waking_ || !CanBegin()) return;
  waking_ = true;
  if (idle_runners_ > 0) return work_waits_.Signal();

  Runner& runner = runners_.emplace_back();
  try {
    runner.thread = std::thread([self = shared_from_this(), &runner] { self->RunTasks(runner); });
  } catch (const std::system_error& error) {
    LOG_FIRST_N(ERROR, 1) << "worker " << hello_.name() << " cannot start a thread, so tasks wait; "
                          << "raise `ulimit -u` or use fewer slots: " << error.what();
    runners_.pop_back();
    waking_ = false;
  }
}

void Scheduler::Park(Job& job) {
  if (!concurrency_.parks) return;
  const absl::MutexLock lock(&mutex_);
  job.parked = true;
  outbox_.SetParked(job.claim().attempt_id, true);
  ReturnBacklog();
  free_slots_.push_back(job.slot());
  ++free_threads_;
  WakeResumer();
  WakeRunner();  // For a pinned attempt.
  Flush();
}

uint32_t Scheduler::Unpark(Job& job) {
  if (!concurrency_.parks) return job.slot();
  const absl::MutexLock lock(&mutex_);
  job.parked = false;
  outbox_.SetParked(job.claim().attempt_id, false);
  ++resuming_;
  Flush();
  while (Vacancies() == 0) slot_freed_.Wait(&mutex_);
  --resuming_;
  return TakeVacancy();
}

size_t Scheduler::Vacancies() const { return std::min(free_slots_.size(), free_threads_); }

uint32_t Scheduler::TakeVacancy() {
  --free_threads_;
  const uint32_t slot = free_slots_.back();
  free_slots_.pop_back();
  return slot;
}

void Scheduler::WakeResumer() {
  if (resuming_ > 0) slot_freed_.Signal();
}

}  // namespace towline::internal
