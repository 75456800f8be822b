#ifndef TOWLINE_WORKER_PYTHON_ACTOR_H_
#define TOWLINE_WORKER_PYTHON_ACTOR_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "worker/python/host.h"
#include "worker/python/loan.h"
#include "worker/runtime/attempt.h"

namespace towline::python {

// An object in a process of its own. The task that has made it, its *life*, goes on for as long as
// it does, and is the host of a worker to which the calls of its methods are pinned.
class Actor {
 public:
  // Returns once the actor has ended, and gives `life` a failure if it was lost. `loan` has run the
  // constructor.
  static absl::Status Live(const HostOptions& host, internal::Attempt& life, const Loan& loan);

 private:
  // A call that goes on in the process's event loop.
  struct Pending {
    internal::Attempt* attempt = nullptr;
    std::optional<std::stop_callback<std::function<void()>>> on_cancel;
    bool was_told = false;  // Of its cancellation.
  };

  Actor(HostOptions host, const Loan& loan);

  // The worker's handler.
  absl::Status RunMethod(internal::Attempt& attempt) ABSL_LOCKS_EXCLUDED(mutex_);

  // These are for the life's thread. The first returns when the actor is to end.
  void Tend() ABSL_LOCKS_EXCLUDED(mutex_);
  void TendPending(const std::vector<uint64_t>& ready) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::optional<std::string> End() ABSL_LOCKS_EXCLUDED(mutex_);  // Returns why it was lost.

  // For a process that has been killed or has ended.
  std::string DescribeLoss() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const HostOptions host_;
  const ProcessPool::Process process_;
  const bool overlaps_;
  std::atomic<bool> was_cancelled_ = false;

  absl::Mutex mutex_;  // Whoever talks to the process has it.
  std::map<uint64_t, Pending> pending_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  bool has_timed_out_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace towline::python

#endif  // TOWLINE_WORKER_PYTHON_ACTOR_H_
