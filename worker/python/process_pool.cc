#include "worker/python/process_pool.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "common/status.h"
#include "worker/machine/monotonic.h"

namespace towline::python {
namespace {

// An idle process is kept for each slot, and at least this many, for Executors that alternate.
constexpr size_t kLeastIdle = 4;

// How often it looks for what the threads of idle processes have printed. A full pipe halts them.
constexpr absl::Duration kTendingPeriod = absl::Milliseconds(100);

// An idle Executor is looked for after a quarter of the idle time, within these bounds.
constexpr absl::Duration kShortestProbe = absl::Milliseconds(250);
constexpr absl::Duration kLongestProbe = absl::Seconds(30);

}  // namespace

ProcessPool::ProcessPool(ProcessOptions options, size_t slots)
    : options_(std::move(options)),
      max_idle_(static_cast<ptrdiff_t>(std::max(slots, kLeastIdle))),
      thread_([this] { Tend(); }) {}

ProcessPool::~ProcessPool() {
  stopped_.Notify();
  thread_.join();
  Dismiss(idle_.begin(), idle_.end());  // So that they exit side by side.
}

absl::Status ProcessPool::StartSpare() {
  const absl::MutexLock lock(&mutex_);
  TOWLINE_ASSIGN_OR_RETURN(spare_, CallProcess::Start(options_));
  return absl::OkStatus();
}

absl::StatusOr<ProcessPool::Process> ProcessPool::Borrow(uint64_t group_id, Client& client) {
  std::shared_ptr<Tenant> tenant;
  Process process;
  {
    const absl::MutexLock lock(&mutex_);
    Tenancy& tenancy = tenancies_[group_id];
    if (tenancy.tenant == nullptr) tenancy.tenant = std::make_shared<Tenant>(group_id, client);
    tenant = tenancy.tenant;
    tenancy.used_time = internal::MonotonicNow();
    tenancy.probe_time = tenancy.used_time + kShortestProbe;
    const auto latest = std::ranges::find(std::views::reverse(idle_), tenant, &CallProcess::tenant);
    if (latest != idle_.rend()) {
      lent_.push_back(*latest);
      idle_.erase(std::prev(latest.base()));
      return lent_.back();
    }
    process = std::exchange(spare_, nullptr);
    if (std::ssize(idle_) > max_idle_) Dismiss(idle_.begin(), idle_.end() - max_idle_);
  }
  if (process == nullptr) {
    AwaitLeavers();  // They may hold what the new one needs, such as a GPU's memory.
    TOWLINE_ASSIGN_OR_RETURN(process, CallProcess::Start(options_));
  }
  process->tenant = std::move(tenant);
  const absl::MutexLock lock(&mutex_);
  return lent_.emplace_back(std::move(process));
}

void ProcessPool::GiveBack(const Process& process, bool reusable) {
  const absl::MutexLock lock(&mutex_);
  std::erase(lent_, process);
  idle_.push_back(process);
  if (!reusable) Dismiss(idle_.end() - 1, idle_.end());
}

void ProcessPool::Interrupt() {
  const absl::MutexLock lock(&mutex_);
  for (const Process& process : lent_) process->Interrupt();
}

void ProcessPool::Tend() {
  for (bool printed = false;
       !stopped_.WaitForNotificationWithTimeout(printed ? absl::ZeroDuration() : kTendingPeriod);) {
    printed = TendIdle();
    EvictEnded();
    AwaitLeavers();
  }
}

bool ProcessPool::TendIdle() {
  absl::ReleasableMutexLock lock(&mutex_);
  for (const Process& process : idle_) process->TellOfFreed();
  const std::vector<Process> idle = idle_;
  lock.Release();
  return std::ranges::count_if(idle, &CallProcess::Forward) > 0;
}

void ProcessPool::EvictEnded() {
  const absl::Duration now = internal::MonotonicNow();
  std::map<uint64_t, std::shared_ptr<Tenant>> due;
  {
    const absl::MutexLock lock(&mutex_);
    for (auto& [group_id, tenancy] : tenancies_) {
      if (std::ranges::count(lent_, tenancy.tenant, &CallProcess::tenant) > 0) {
        tenancy.used_time = now;
      } else if (now >= tenancy.probe_time) {
        tenancy.probe_time =
            now + std::clamp((now - tenancy.used_time) / 4, kShortestProbe, kLongestProbe);
        due[group_id] = tenancy.tenant;
      }
    }
  }
  for (const auto& [group_id, tenant] : due) {
    if (!tenant->IsGone()) continue;
    const absl::MutexLock lock(&mutex_);
    const auto is_others = [&](const Process& process) { return process->tenant != tenant; };
    Dismiss(std::ranges::stable_partition(idle_, is_others).begin(), idle_.end());
    // While a process has it too, the next probe looks again.
    if (tenant.use_count() == 2) tenancies_.erase(group_id);
  }
}

void ProcessPool::Dismiss(std::vector<Process>::iterator first,
                          std::vector<Process>::iterator last) {
  for (const Process& process : std::ranges::subrange(first, last)) {
    leaving_.emplace_back(process)->AskToExit();
  }
  idle_.erase(first, last);
}

void ProcessPool::AwaitLeavers() {
  const absl::MutexLock awaiting(&awaiting_mutex_);
  std::vector<Process> leaving;
  const absl::MutexLock lock(&mutex_);
  leaving.swap(leaving_);  // Its destructor waits, with only the outer lock.
}

}  // namespace towline::python
