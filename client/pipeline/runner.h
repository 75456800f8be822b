#ifndef TOWLINE_CLIENT_PIPELINE_RUNNER_H_
#define TOWLINE_CLIENT_PIPELINE_RUNNER_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/pipeline/context.h"
#include "client/pipeline/module.h"
#include "client/pipeline/module_run.h"

namespace towline::pipeline::internal {

// The life of a module: it begins, drives and ends a ModuleRun, and does the waiting. The calls
// that Module has too are documented there.
class Runner {
 public:
  // What the module has been asked to do. A later one overrides an earlier one.
  enum class Intent : uint8_t { kRun, kDrain, kStop, kAbort };

  // One of the steps is set.
  Runner(ModuleOptions options, Step step, AsyncStep async_step);
  ~Runner();

  Context& context() { return context_; }

  Progress Spin(Mode mode);
  void Intend(Intent intent);
  absl::Status Shutdown(absl::Time deadline);
  absl::Status Abort(absl::Time deadline);
  absl::Status Restart(absl::Time deadline);

  // The error with which it has ended is none.
  void Excuse();

  bool is_working() const;
  absl::Status status() const;
  ModuleStats stats() const;

 private:
  // Adds up stretches of time.
  class Stopwatch {
   public:
    void Start(absl::Time now) { since_ = std::min(since_, now); }
    void Stop(absl::Time now) { *this = Stopwatch(Read(now)); }
    absl::Duration Read(absl::Time now) const {
      return total_ + std::max(now - since_, absl::ZeroDuration());
    }

    explicit Stopwatch(absl::Duration total = absl::ZeroDuration()) : total_(total) {}

   private:
    absl::Duration total_;
    absl::Time since_ = absl::InfiniteFuture();
  };

  absl::Status Begin();
  absl::StatusOr<Progress> Drive(Mode mode);
  void End(absl::Status status);
  void NoteWait(Progress progress);
  absl::Status CloseInputs(bool discard, absl::Time deadline) const;

  Context context_;
  const absl::Status options_status_;
  std::atomic<Intent> intent_ = Intent::kRun;

  // These belong to the thread that has set `occupied_`.
  std::optional<ModuleRun> run_;
  bool initialized_ = false;
  bool waiting_ = false;
  bool finished_outputs_ = false;

  mutable std::mutex mutex_;  // Guards all below.
  bool occupied_ = false;
  bool shut_down_ = false;
  bool ended_ = false;
  absl::Status status_;
  Stopwatch elapsed_;
  Stopwatch blocked_on_input_;
  Stopwatch blocked_on_output_;
};

}  // namespace towline::pipeline::internal

#endif  // TOWLINE_CLIENT_PIPELINE_RUNNER_H_
