// The threads that run handlers, and the slots that they take turns with.

#include <glog/logging.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <system_error>
#include <utility>

#include "absl/time/clock.h"
#include "common/status.h"
#include "worker/runtime/runtime.h"

namespace towline::internal {

namespace {

// How long a runner stays though enough others are idle.
constexpr absl::Duration kSurplusRunnerLife = absl::Seconds(10);

// After a task as short as this, its runner expects another, and reads the stream itself.
constexpr std::chrono::microseconds kBriefTask(20);

// Runners whose tasks are shorter than this only fight over the lock. One rests when, in a row of
// such tasks, it has so often begun one right after another runner did.
constexpr std::chrono::microseconds kTrivialTask(1);
constexpr int kJostlesBeforeRest = 4;
constexpr absl::Duration kRest = absl::Milliseconds(1);

// See HandlerOptions::gather_outcomes.
constexpr absl::Duration kLongestGathering = absl::Milliseconds(10);

// A message costs about as much as a short task, so the outcomes of a batch of them share one.
constexpr std::chrono::microseconds kShortTask(500);
constexpr absl::Duration kShortGathering = absl::Milliseconds(4);

// In a shortage, how often more tasks are tried. A task that waits here is given back as often,
// which must be before the coordinator's second of slack on its time-out is over.
constexpr absl::Duration kEasingPeriod = absl::Milliseconds(250);

// How often a shortage is logged again while it lets no task run.
constexpr absl::Duration kShortageLogPeriod = absl::Minutes(1);

}  // namespace

absl::Duration Runtime::Job::LongestWaitOfOutcome() const {
  if (gathers) return kLongestGathering;
  return has_company && run_time() < kShortTask ? kShortGathering : absl::ZeroDuration();
}

void Runtime::RunTasks(Runner& runner) {
  using Clock = Attempt::Clock;
  const absl::MutexLock lock(&mutex_);
  waking_ = false;
  int jostles = 0;
  // Reading the clock takes as long as a trivial task, so the next begins when that has ended.
  constexpr Clock::time_point kUnknown = Clock::time_point::min();
  Clock::time_point next_start = kUnknown;
  while (CanBegin() || AwaitWork()) {
    const bool jostled = std::exchange(last_runner_, &runner) != &runner;
    Job& job = Begin(backlog_.Take());
    WakeRunner();
    runner.busy = true;
    Clock::time_point start;
    bool ended = false;
    {
      const Unlocked unlocked(mutex_);
      start = next_start == kUnknown ? Clock::now() : next_start;
      ended = job.Run(start);
    }
    while (ended && !job.reserved.empty()) RunReserved(job);
    runner.busy = false;
    ++free_threads_;
    next_start = kUnknown;
    if (ended) Finish(job);
    WakeResumer();
    if (!ended) continue;

    const std::chrono::nanoseconds run_time = job.run_time();
    const bool gathered = Gather(job.LongestWaitOfOutcome());
    if (!gathered) Flush();  // Before the next task, which may take hours.

    jostles = run_time > kTrivialTask ? 0 : jostles + (jostled ? 1 : 0);
    if (jostles >= kJostlesBeforeRest && free_threads_ < concurrency_.threads) {
      jostles = 0;
      Rest();
    } else if (run_time < kBriefTask && backlog_.empty() && !has_jobs_in_slots()) {
      ReadForWork();
    } else if (run_time <= kTrivialTask && gathered) {
      next_start = start + run_time;
    }
  }
  if (jobs_.empty()) for_last_jobs_ = nullptr;
  runner.exited = true;
}

// As with WakeRunner, one thread is started at a time, and starts the next.
void Runtime::StartWithoutSlot() {
  if (without_slot_.empty() || starting_without_slot_) return;
  starting_without_slot_ = StartRunner(&Runtime::RunWithoutSlot);
}

void Runtime::RunWithoutSlot(Runner& runner) {
  const absl::MutexLock lock(&mutex_);
  JoinRunners([](const Runner& other) { return other.exited; });
  starting_without_slot_ = false;
  if (!without_slot_.empty()) {
    Job& job = Begin(without_slot_.Take());
    StartWithoutSlot();
    runner.busy = true;
    bool ended = false;
    {
      const Unlocked unlocked(mutex_);
      ended = job.Run(Attempt::Clock::now());
    }
    runner.busy = false;
    if (ended) Finish(job);
    Flush();
  }
  if (jobs_.empty()) for_last_jobs_ = nullptr;
  runner.exited = true;
}

// One runner rests at a time, and stands in for all that are idle: it looks at the backlog soon.
void Runtime::Rest() {
  if (std::exchange(resting_, true)) return;
  {
    const Unlocked unlocked(mutex_);
    absl::SleepFor(kRest);
  }
  resting_ = false;
}

// Saves the thread switch from the link to a runner.
void Runtime::ReadForWork() {
  if (phase_ != Phase::kWorking || std::exchange(waking_, true)) return;
  {
    const Unlocked unlocked(mutex_);
    link_.Visit([this] {
      const absl::MutexLock lock(&mutex_);
      return !backlog_.empty() || phase_ != Phase::kWorking;
    });
  }
  waking_ = false;
}

// Returns whether the outcomes can wait for others, and then has them sent within `limit`. The
// coordinator sends more only when it hears of outcomes, so it must hear before a slot runs dry.
bool Runtime::Gather(absl::Duration limit) {
  if (limit == absl::ZeroDuration() || outbox_.has_enough_to_send() || !CanBegin() ||
      backlog_.size() <= hello_.slots()) {
    return false;
  }
  FlushWithin(limit);
  return true;
}

void Runtime::FlushWithin(absl::Duration limit) {
  if (limit >= gathering_) return;
  gathering_ = limit;
  // A flush that is due already is soon enough, and needs no wake-up.
  if (const absl::Duration due = MonotonicNow() + limit; due < next_flush_) {
    next_flush_ = due;
    changed_.SignalAll();
  }
}

bool Runtime::AwaitWork() {
  // In a shortage the threads that do nothing may be what is missing.
  while (phase_ != Phase::kEnded && (!in_shortage() || idle_runners_ == 0)) {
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
bool Runtime::CanBegin() const {
  return !backlog_.empty() && Vacancies() > resuming_ && !outbox_.full() &&
         phase_ < Phase::kStopping && (!in_shortage() || Running() < most_running_);
}

Runtime::Job& Runtime::Begin(Task task) {
  if (spare_jobs_.empty()) {
    spare_jobs_.emplace_front(*this);
    spare_jobs_.front().place = spare_jobs_.begin();
  }
  Job& job = spare_jobs_.front();
  jobs_.splice(jobs_.end(), spare_jobs_, job.place);

  job.has_slot = !task.delivery->batch.without_slot();
  if (!job.has_slot) ++jobs_without_slot_;
  job.gathers =
      task.delivery->handler != nullptr && task.delivery->handler->options.gather_outcomes;
  job.has_company = task.delivery->size() > 1;
  job.deadline = task.delivery->timeout;
  if (job.deadline != absl::InfiniteDuration()) {
    job.deadline += MonotonicNow();
    if (job.deadline < next_timeout_) {
      next_timeout_ = job.deadline;
      changed_.SignalAll();
    }
  }
  job.Begin(std::move(task), job.has_slot ? TakeVacancy() : hello_.slots());
  return job;
}

void Runtime::Report(Job& job) {
  if (!job.Report(outbox_)) abandoned_.push_back(job.claim());
}

void Runtime::Finish(Job& job) {
  Report(job);
  job.delegate = nullptr;
  if (job.has_slot) {
    free_slots_.push_back(job.slot());
  } else {
    --jobs_without_slot_;
  }
  spare_jobs_.splice(spare_jobs_.begin(), jobs_, job.place);
  if (!job.shortage().ok()) OnShortage(job.shortage());
  if (phase_ != Phase::kWorking && !has_jobs_in_slots()) changed_.SignalAll();
}

void Runtime::OnResolved(Job& job) {
  const std::shared_ptr<Runtime> self = shared_from_this();
  const absl::MutexLock lock(&mutex_);
  Finish(job);
  if (jobs_.empty()) for_last_jobs_ = nullptr;
  WakeResumer();
  WakeRunner();
  Flush();
}

// One runner is woken at a time, and wakes the next if it leaves work behind. So a batch costs at
// most one wake-up for each slot, and a lone task one.
void Runtime::WakeRunner() {
  if (waking_ || resting_ || !CanBegin()) return;
  waking_ = true;
  if (idle_runners_ > 0) return work_waits_.Signal();
  waking_ = StartRunner(&Runtime::RunTasks);
}

// Returns false in a shortage.
bool Runtime::StartRunner(void (Runtime::*run)(Runner&)) {
  Runner& runner = runners_.emplace_back();
  try {
    runner.thread = std::thread(run, shared_from_this(), std::ref(runner));
    return true;
  } catch (const std::system_error& error) {
    runners_.pop_back();
    OnShortage(SystemError(error.code().value(), "cannot start a thread"));
    return false;
  }
}

void Runtime::OnShortage(const absl::Status& cause) {
  const absl::Duration now = MonotonicNow();
  if (shortage_logged_ == -absl::InfiniteDuration() ||
      (Running() == 0 && now - shortage_logged_ >= kShortageLogPeriod)) {
    shortage_logged_ = now;
    LOG(WARNING) << "tasks wait, because worker " << hello_.name() << " is short of open files, "
                 << "processes or memory (see `ulimit -a`): " << cause.message();
  }
  most_running_ = Running();
  next_easing_ = std::min(next_easing_, now + kEasingPeriod);
  changed_.SignalAll();
  work_waits_.SignalAll();
}

void Runtime::EaseShortage(absl::Duration now) {
  most_running_ += 1 + most_running_ / 4;
  next_easing_ = most_running_ > hello_.slots() ? absl::InfiniteDuration() : now + kEasingPeriod;
  ReturnBacklog();  // Another worker may have room.
  WakeRunner();
  StartWithoutSlot();
  Flush();
  JoinRunners([](const Runner& runner) { return runner.exited; });
}

void Runtime::Park(Job& job) {
  if (!concurrency_.parks) return;
  const absl::MutexLock lock(&mutex_);
  if (!job.has_slot) return;
  job.parked = true;
  outbox_.SetParked(job.claim().attempt_id, true);
  ReclaimAll();
  ReturnBacklog();
  free_slots_.push_back(job.slot());
  ++free_threads_;
  WakeResumer();
  WakeRunner();  // For a pinned attempt.
  Flush();
}

uint32_t Runtime::Unpark(Job& job) {
  if (!concurrency_.parks) return job.slot();
  const absl::MutexLock lock(&mutex_);
  if (!job.has_slot) return job.slot();
  job.parked = false;
  outbox_.SetParked(job.claim().attempt_id, false);
  ++resuming_;
  Flush();
  while (Vacancies() == 0) slot_freed_.Wait(&mutex_);
  --resuming_;
  return TakeVacancy();
}

size_t Runtime::Vacancies() const { return std::min(free_slots_.size(), free_threads_); }

size_t Runtime::Running() const { return hello_.slots() - free_slots_.size(); }

uint32_t Runtime::TakeVacancy() {
  --free_threads_;
  const uint32_t slot = free_slots_.back();
  free_slots_.pop_back();
  return slot;
}

void Runtime::WakeResumer() {
  if (resuming_ > 0) slot_freed_.Signal();
}

}  // namespace towline::internal
