#include "worker/python/process_pool.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/algorithm/container.h"
#include "common/status.h"
#include "worker/machine/monotonic.h"

namespace towline::python {
namespace {

// An idle process is kept for each slot, and at least this many, for Executors that alternate.
constexpr size_t kLeastIdle = 4;

// Those beyond that were started while others were parked, which may soon happen again.
constexpr absl::Duration kSurplusLife = absl::Seconds(5);

// How often it looks for what the threads of idle processes have printed. A full pipe halts them.
constexpr absl::Duration kTendingPeriod = absl::Milliseconds(100);

// An idle Executor is looked for after a quarter of the idle time, within these bounds.
constexpr absl::Duration kShortestProbe = absl::Milliseconds(250);
constexpr absl::Duration kLongestProbe = absl::Seconds(30);

}  // namespace

ProcessPool::ProcessPool(ProcessOptions options, size_t slots, Gpus gpus)
    : options_(std::move(options)),
      max_idle_(static_cast<ptrdiff_t>(std::max(slots, kLeastIdle))),
      gpus_(std::move(gpus)),
      thread_([this] { Tend(); }) {}

ProcessPool::~ProcessPool() {
  stopped_.Notify();
  thread_.join();
  Dismiss(idle_.begin(), idle_.end());  // So that they exit side by side.
}

absl::StatusOr<ProcessPool::Process> ProcessPool::Start(const GpuPool::Share& gpus) const {
  ProcessOptions options = options_;
  options.variables.insert(gpus.variables.begin(), gpus.variables.end());
  TOWLINE_ASSIGN_OR_RETURN(Process process, CallProcess::Start(options));
  process->gpus = gpus.ids;
  return process;
}

absl::Status ProcessPool::StartSpare() {
  TOWLINE_ASSIGN_OR_RETURN(const GpuPool::Lease none, gpus_.Take(0, {}));
  const absl::MutexLock lock(&mutex_);
  TOWLINE_ASSIGN_OR_RETURN(spare_, Start(*none));
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<ProcessPool::Lent>> ProcessPool::Borrow(const Context& context,
                                                                       TaskContext& task) {
  const auto held = task.resources().find(kGpuResource);
  TOWLINE_ASSIGN_OR_RETURN(
      GpuPool::Lease gpus,
      gpus_.Take(held == task.resources().end() ? 0 : held->second, task.stop_token()));
  std::shared_ptr<Tenant> tenant;
  Process process;
  {
    const absl::MutexLock lock(&mutex_);
    tenant = Admit(context, task.client());
    const auto latest = std::ranges::find_if(std::views::reverse(idle_), [&](const Process& idle) {
      return idle->tenant == tenant && idle->epoch == context.epoch && idle->gpus == gpus->ids;
    });
    if (latest != idle_.rend() && context.role == Role::kCall) {
      lent_.push_back(*latest);
      idle_.erase(std::prev(latest.base()));
      return std::make_unique<Lent>(*this, lent_.back(), std::move(gpus), context.max_calls);
    }
    // The spare one has imported nothing of the user's yet.
    if (gpus->ids.empty()) process = std::exchange(spare_, nullptr);
    DismissIf([&](const CallProcess& idle) {
      return (idle.tenant == tenant && idle.epoch < context.epoch) ||
             absl::c_find_first_of(idle.gpus, gpus->ids) != idle.gpus.end();
    });
    DismissSurplus(absl::ZeroDuration());
  }
  if (process == nullptr) {
    AwaitLeavers();  // They may hold what the new one needs, such as a GPU's memory.
    TOWLINE_ASSIGN_OR_RETURN(process, Start(*gpus));
  }
  process->tenant = std::move(tenant);
  process->epoch = context.epoch;
  const absl::MutexLock lock(&mutex_);
  lent_.push_back(process);
  return std::make_unique<Lent>(*this, std::move(process), std::move(gpus), context.max_calls);
}

std::shared_ptr<Tenant> ProcessPool::Admit(const Context& context, Client& client) {
  Tenancy& tenancy = tenancies_[context.tenant];
  if (tenancy.tenant == nullptr) tenancy.tenant = std::make_shared<Tenant>(context, client);
  tenancy.used_time = internal::MonotonicNow();
  tenancy.probe_time = tenancy.used_time + kShortestProbe;
  return tenancy.tenant;
}

void ProcessPool::GiveBack(const Process& process, uint64_t max_calls) {
  const bool is_worn = max_calls > 0 && process->calls_ended() >= max_calls;
  const absl::MutexLock lock(&mutex_);
  std::erase(lent_, process);
  idle_.emplace_back(process)->idle_time = internal::MonotonicNow();
  if (is_worn || !process->usable()) Dismiss(idle_.end() - 1, idle_.end());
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
  DismissSurplus(kSurplusLife);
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
    DismissIf([gone = tenant.get()](const CallProcess& idle) { return idle.tenant.get() == gone; });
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

void ProcessPool::DismissIf(absl::FunctionRef<bool(const CallProcess&)> condition) {
  const auto stays = [condition](const Process& process) { return !condition(*process); };
  Dismiss(std::ranges::stable_partition(idle_, stays).begin(), idle_.end());
}

void ProcessPool::DismissSurplus(absl::Duration idle_for) {
  if (std::ssize(idle_) <= max_idle_) return;
  const absl::Duration latest =
      std::min(internal::MonotonicNow() - idle_for, (*(idle_.end() - max_idle_ - 1))->idle_time);
  DismissIf(
      [latest](const CallProcess& idle) { return idle.idle_time <= latest && !idle.has_will(); });
}

void ProcessPool::AwaitLeavers() {
  const absl::MutexLock awaiting(&awaiting_mutex_);
  std::vector<Process> leaving;
  mutex_.Lock();
  leaving.swap(leaving_);
  mutex_.Unlock();
  for (const Process& process : leaving) process->AwaitExit();
}

}  // namespace towline::python
