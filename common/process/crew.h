#ifndef TOWLINE_COMMON_PROCESS_CREW_H_
#define TOWLINE_COMMON_PROCESS_CREW_H_

#include <sys/resource.h>

#include <cstddef>
#include <optional>
#include <set>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/process/guardian.h"

namespace towline::internal {

// Programs that run side by side, each under a guardian, and are ended together. Thread-safe.
class Crew {
 public:
  // As for Guardian::Start.
  explicit Crew(const std::optional<rlimit>& open_files = std::nullopt) : open_files_(open_files) {}

  // Calls `member` with each number below `size`, each on a thread of its own, and waits for all.
  void Run(size_t size, absl::FunctionRef<void(size_t)> member) ABSL_LOCKS_EXCLUDED(mutex_);

  // For a member: runs a program to its end, and returns its wait status. CANCELLED after End, and
  // an error of SystemError if it cannot be started.
  absl::StatusOr<int> RunProgram(const Program& program) ABSL_LOCKS_EXCLUDED(mutex_);

  // Signals the programs, starts none any more, and kills those that outlast `grace`.
  void End(int signal, Reach reach, absl::Duration grace) ABSL_LOCKS_EXCLUDED(mutex_);

  // Returns whether End has been called, or is within `timeout`.
  bool AwaitEnd(absl::Duration timeout) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  const std::optional<rlimit> open_files_;

  absl::Mutex mutex_;
  absl::CondVar changed_;
  std::set<const Guardian*> guardians_ ABSL_GUARDED_BY(mutex_);
  bool ending_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Time kill_time_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
};

}  // namespace towline::internal

#endif  // TOWLINE_COMMON_PROCESS_CREW_H_
