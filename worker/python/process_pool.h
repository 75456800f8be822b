#ifndef TOWLINE_WORKER_PYTHON_PROCESS_POOL_H_
#define TOWLINE_WORKER_PYTHON_PROCESS_POOL_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "client/client.h"
#include "worker/machine/gpus.h"
#include "worker/python/call_process.h"
#include "worker/python/tenant.h"
#include "worker/task_context.h"

namespace towline::python {

// Lends each Executor processes of its own. A thread forwards what the idle ones print, tells them
// of dropped objects, and ends those of Executors that have ended. Thread-safe.
class ProcessPool {
 public:
  using Process = std::shared_ptr<CallProcess>;

  // A process and its GPUs, which go back with this. That does not block.
  class Lent {
   public:
    Lent(ProcessPool& pool, Process process, GpuPool::Lease gpus, uint64_t max_calls)
        : pool_(pool),
          gpus_(std::move(gpus)),
          process_(std::move(process)),
          max_calls_(max_calls) {}
    Lent(const Lent&) = delete;
    Lent& operator=(const Lent&) = delete;
    ~Lent() { pool_.GiveBack(process_, max_calls_); }

    const Process& process() const { return process_; }

   private:
    ProcessPool& pool_;
    const GpuPool::Lease gpus_;
    const Process process_;
    const uint64_t max_calls_;
  };

  ProcessPool(ProcessOptions options, size_t slots, Gpus gpus);

  // The clients that Borrow was given must be closed.
  ~ProcessPool();

  // Starts a process for whoever borrows first.
  absl::Status StartSpare() ABSL_LOCKS_EXCLUDED(mutex_);

  // No other process has the task's GPUs by the time that this returns. An actor gets a new one.
  absl::StatusOr<std::unique_ptr<Lent>> Borrow(const Context& context, TaskContext& task)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // Raises KeyboardInterrupt in the running calls.
  void Interrupt() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  // Times are by MonotonicNow.
  struct Tenancy {
    std::shared_ptr<Tenant> tenant;
    absl::Duration used_time;
    absl::Duration probe_time;
  };

  absl::StatusOr<Process> Start(const GpuPool::Share& gpus) const;
  std::shared_ptr<Tenant> Admit(const Context& context, Client& client)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void GiveBack(const Process& process, uint64_t max_calls) ABSL_LOCKS_EXCLUDED(mutex_);

  void Tend() ABSL_LOCKS_EXCLUDED(mutex_);
  bool TendIdle() ABSL_LOCKS_EXCLUDED(mutex_);  // Returns whether any has printed.
  void EvictEnded() ABSL_LOCKS_EXCLUDED(mutex_);

  // Asks the idle processes in [first, last) to exit.
  void Dismiss(std::vector<Process>::iterator first, std::vector<Process>::iterator last)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void DismissIf(absl::FunctionRef<bool(const CallProcess&)> condition)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Keeps those whose end would be that of an actor.
  void DismissSurplus(absl::Duration idle_for) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Waits for the processes that were asked to exit.
  void AwaitLeavers() ABSL_LOCKS_EXCLUDED(mutex_);

  const ProcessOptions options_;
  const ptrdiff_t max_idle_;
  GpuPool gpus_;

  absl::Mutex awaiting_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);  // For waiting until leavers exit.
  absl::Mutex mutex_;
  std::map<uint64_t, Tenancy> tenancies_ ABSL_GUARDED_BY(mutex_);  // By group.
  std::vector<Process> lent_ ABSL_GUARDED_BY(mutex_);
  std::vector<Process> idle_ ABSL_GUARDED_BY(mutex_);  // The longest idle first.
  std::vector<Process> leaving_ ABSL_GUARDED_BY(mutex_);
  Process spare_ ABSL_GUARDED_BY(mutex_);

  absl::Notification stopped_;
  std::thread thread_;
};

}  // namespace towline::python

#endif  // TOWLINE_WORKER_PYTHON_PROCESS_POOL_H_
