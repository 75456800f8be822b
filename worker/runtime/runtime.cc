#include "worker/runtime/runtime.h"

#include <glog/logging.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/internal/backend.h"
#include "common/status.h"
#include "common/time.h"

namespace towline::internal {
namespace {

// How often unused shared packets and the threads of surplus runners are let go of.
constexpr absl::Duration kTidyPeriod = absl::Seconds(30);

// How long a leaving worker waits for its cancelled handlers.
constexpr absl::Duration kHandlerPatience = absl::Seconds(2);

// How long it waits for acknowledgements. Between these bounds the grace of the drain decides.
constexpr absl::Duration kLeastAckPatience = absl::Seconds(2);
constexpr absl::Duration kMostAckPatience = absl::Seconds(10);

// How long it waits for the answer to a goodbye that it said without them.
constexpr absl::Duration kGoodbyePatience = absl::Seconds(1);

v1::Hello MakeHello(const WorkerOptions& options, const Registry& registry) {
  v1::Hello hello;
  hello.set_name(options.name);
  for (const auto& [name, handler] : registry) hello.add_handlers(name);
  std::sort(hello.mutable_handlers()->begin(), hello.mutable_handlers()->end());
  hello.set_slots(options.slots);
  hello.mutable_labels()->insert(options.labels.begin(), options.labels.end());
  hello.mutable_resources()->insert(options.resources.begin(), options.resources.end());
  hello.set_incarnation(
      options.incarnation != 0
          ? options.incarnation
          : absl::Uniform<uint64_t>(absl::BitGen(), 1, std::numeric_limits<uint64_t>::max()));
  if (options.host.has_value()) *hello.mutable_host() = *options.host;

  v1::Capabilities& capabilities = *hello.mutable_capabilities();
  capabilities.set_prefetch(true);
  capabilities.set_blobs(true);
  capabilities.set_shared_cache(true);
  capabilities.set_packed_tasks(true);
  capabilities.set_typed_packs(true);
  capabilities.set_without_slot(true);
  capabilities.set_max_parked_alike(options.max_parked_alike);
  ToProto(options.adoption_grace, capabilities.mutable_adoption_grace());
  return hello;
}

}  // namespace

Runtime::Runtime(const WorkerOptions& options, Concurrency concurrency, Registry registry,
                 const std::shared_ptr<Channel>& channel)
    : registry_(std::move(registry)),
      concurrency_(concurrency),
      hello_(MakeHello(options, registry_)),
      drain_grace_(options.drain_grace),
      services_(channel, options.shared_cache_bytes),
      link_(channel, "/towline.v1.WorkerService/Work", *this),
      free_threads_(concurrency.threads) {
  for (uint32_t slot = options.slots; slot > 0; --slot) free_slots_.push_back(slot - 1);
}

absl::Status Runtime::Run() {
  link_.Start();
  const absl::MutexLock lock(&mutex_);
  Supervise();
  StopAttempts();
  if (refusal_.ok()) SayGoodbye();

  phase_ = Phase::kEnded;
  work_waits_.SignalAll();
  changed_.SignalAll();
  {
    const Unlocked unlocked(mutex_);
    link_.Stop();
  }
  JoinRunners([](const Runner& runner) { return !runner.busy; });
  for (Runner& runner : runners_) runner.thread.detach();
  if (!jobs_.empty()) {
    LOG(WARNING) << "worker " << hello_.name() << " leaves handlers behind that ignore their "
                 << "cancellation: " << jobs_.size() << ", the first in task "
                 << jobs_.front().index() << " of group " << jobs_.front().claim().group_id;
    for_last_jobs_ = shared_from_this();
  }
  return refusal_;
}

void Runtime::DropHandlers() {
  if (const absl::MutexLock lock(&mutex_); std::ranges::any_of(runners_, &Runner::busy)) return;
  for (auto& [name, handler] : registry_) handler.function = nullptr;
}

absl::Status Runtime::WaitUntilConnected(absl::Duration deadline) {
  const absl::MutexLock lock(&mutex_);
  AwaitChange([this] { return stream_.accepted || phase_ == Phase::kEnded; }, deadline);
  TOWLINE_RETURN_IF_ERROR(refusal_);
  if (phase_ == Phase::kEnded) return absl::CancelledError("the worker has ended");
  if (stream_.accepted) return absl::OkStatus();
  return absl::DeadlineExceededError(
      absl::StrCat("the worker is not connected: ",
                   last_disconnection_.ok() ? "no answer yet" : last_disconnection_.message()));
}

void Runtime::Drain(absl::Duration grace) {
  const absl::MutexLock lock(&mutex_);
  BeginDrain(grace);
  if (!services_.drained.HasBeenNotified()) services_.drained.Notify();
  Flush();
}

void Runtime::BeginDrain(absl::Duration grace) {
  phase_ = std::max(phase_, grace > absl::ZeroDuration() ? Phase::kDraining : Phase::kStopping);
  drain_deadline_ = std::min(drain_deadline_, MonotonicNow() + grace);
  ReclaimAll();
  ReturnBacklog();
  without_slot_.RemoveUnpinned(outbox_.returned());
  changed_.SignalAll();
}

void Runtime::ReturnBacklog() { backlog_.RemoveUnpinned(outbox_.returned()); }

void Runtime::Supervise() {
  absl::Duration next_tidying = MonotonicNow() + kTidyPeriod;
  // A task without a slot may never end by itself, and the others may need it until they have.
  while (phase_ == Phase::kWorking || has_jobs_in_slots() || !backlog_.empty()) {
    const absl::Duration now = MonotonicNow();
    if (now >= drain_deadline_) return;
    if (now >= next_timeout_) {
      EnforceTimeouts(now);
    } else if (now >= next_flush_) {
      next_flush_ = absl::InfiniteDuration();
      Flush();
    } else if (now >= next_reclaim_) {
      ReclaimOverdue(now);
    } else if (now >= next_easing_) {
      EaseShortage(now);
    } else if (now >= next_tidying) {
      next_tidying = now + kTidyPeriod;
      JoinRunners([](const Runner& runner) { return runner.exited; });
      const Unlocked unlocked(mutex_);
      services_.shared_cache.DropUnused();
    } else {
      changed_.WaitWithTimeout(&mutex_, std::min({drain_deadline_, next_timeout_, next_flush_,
                                                  next_reclaim_, next_easing_, next_tidying}) -
                                            now);
    }
  }
}

void Runtime::EnforceTimeouts(absl::Duration now) {
  next_timeout_ = absl::InfiniteDuration();
  for (const Job& job : jobs_) {
    if (job.deadline > now) next_timeout_ = std::min(next_timeout_, job.deadline);
  }
  Interrupt(Interruption::kTimedOut, [now](const Job& job) { return job.deadline <= now; });
}

// The goodbye lets the tasks run elsewhere, so they are given a moment to end here first.
void Runtime::StopAttempts() {
  phase_ = std::max(phase_, Phase::kStopping);
  Interrupt(Interruption::kWorkerLeaves, [](const Job& /*job*/) { return true; });
  {
    const Unlocked unlocked(mutex_);
    services_.client.blobs().Stop();
  }
  // The client's session has the leases of the outcomes' blobs. Those that the coordinator is slow
  // to acknowledge get a grace period instead.
  if (outbox_.keeps_blobs()) Flush();
  AwaitChange([this] { return !outbox_.keeps_blobs() || !stream_.open; },
              MonotonicNow() + kLeastAckPatience);
  if (outbox_.keeps_blobs() || !jobs_.empty()) {
    client_internal::BackendOf(services_.client)->leases->Lapse();
  }
  {
    const Unlocked unlocked(mutex_);
    // What a handler submitted without waiting for it, and then returned, should still arrive.
    const absl::Status closed = services_.client.Close(absl::Now() + kGoodbyePatience);
    LOG_IF(WARNING, absl::IsDeadlineExceeded(closed))
        << "worker " << hello_.name() << ": " << closed.message();
  }
  AwaitChange([this] { return jobs_.empty(); }, MonotonicNow() + kHandlerPatience);
}

void Runtime::SayGoodbye() {
  phase_ = Phase::kLeaving;
  Flush();
  const absl::Duration start = MonotonicNow();
  while (stream_.open || !outbox_.all_acknowledged() || !abandoned_.empty() || !jobs_.empty() ||
         !backlog_.empty()) {
    if (phase_ == Phase::kEnded) return;
    const absl::Duration earliest = stream_.open ? start + kLeastAckPatience : start;
    const absl::Duration left =
        std::clamp(drain_deadline_, earliest, start + kMostAckPatience) - MonotonicNow();
    if (left <= absl::ZeroDuration()) break;
    changed_.WaitWithTimeout(&mutex_, left);
  }
  if (phase_ == Phase::kEnded) return;
  phase_ = Phase::kGoodbye;
  Flush();
  AwaitChange([this] { return !stream_.open; }, MonotonicNow() + kGoodbyePatience);
}

void Runtime::JoinRunners(absl::FunctionRef<bool(const Runner&)> which) {
  std::list<Runner> chosen;
  for (auto runner = runners_.begin(); runner != runners_.end();) {
    const auto candidate = runner++;
    if (which(*candidate)) chosen.splice(chosen.end(), runners_, candidate);
  }
  const Unlocked unlocked(mutex_);
  for (Runner& runner : chosen) runner.thread.join();
}

void Runtime::Interrupt(Interruption cause, absl::FunctionRef<bool(const Job&)> which) {
  std::vector<std::stop_source> sources;
  for (Job& job : jobs_) {
    if (!which(job)) continue;
    if (job.reserved.empty()) {
      sources.push_back(job.Interrupt(cause));
    } else if (job.for_last == Interruption::kNone) {
      job.for_last = cause;
    }
  }
  const Unlocked unlocked(mutex_);
  for (const std::stop_source& source : sources) source.request_stop();
}

void Runtime::Flush() {
  gathering_ = absl::InfiniteDuration();
  if (!std::exchange(stream_.idle, false)) return;
  const Unlocked unlocked(mutex_);
  link_.Flush();
}

void Runtime::AwaitChange(absl::FunctionRef<bool()> done, absl::Duration deadline) {
  while (!done()) {
    const absl::Duration left = deadline - MonotonicNow();
    if (left <= absl::ZeroDuration()) return;
    changed_.WaitWithTimeout(&mutex_, left);
  }
}

}  // namespace towline::internal
