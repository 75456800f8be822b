#ifndef TOWLINE_WORKER_PYTHON_PROCESS_POOL_H_
#define TOWLINE_WORKER_PYTHON_PROCESS_POOL_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "client/client.h"
#include "worker/python/call_process.h"
#include "worker/python/tenant.h"

namespace towline::python {

// Lends each Executor processes of its own. A thread forwards what the idle ones print, tells them
// of dropped objects, and ends those of Executors that have ended. Thread-safe.
class ProcessPool {
 public:
  using Process = std::shared_ptr<CallProcess>;

  ProcessPool(ProcessOptions options, size_t slots);

  // The clients that Borrow was given must be closed.
  ~ProcessPool();

  // Starts a process for whoever borrows first.
  absl::Status StartSpare() ABSL_LOCKS_EXCLUDED(mutex_);

  absl::StatusOr<Process> Borrow(uint64_t group_id, Client& client) ABSL_LOCKS_EXCLUDED(mutex_);

  // It does not block.
  void GiveBack(const Process& process, bool reusable) ABSL_LOCKS_EXCLUDED(mutex_);

  // Raises KeyboardInterrupt in the running calls.
  void Interrupt() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  // Times are by MonotonicNow.
  struct Tenancy {
    std::shared_ptr<Tenant> tenant;
    absl::Duration used_time;
    absl::Duration probe_time;
  };

  void Tend() ABSL_LOCKS_EXCLUDED(mutex_);
  bool TendIdle() ABSL_LOCKS_EXCLUDED(mutex_);  // Returns whether any has printed.
  void EvictEnded() ABSL_LOCKS_EXCLUDED(mutex_);

  // Asks the idle processes in [first, last) to exit.
  void Dismiss(std::vector<Process>::iterator first, std::vector<Process>::iterator last)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Waits for the processes that were asked to exit.
  void AwaitLeavers() ABSL_LOCKS_EXCLUDED(mutex_);

  const ProcessOptions options_;
  const ptrdiff_t max_idle_;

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
