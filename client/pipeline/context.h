// What a module keeps across restarts, and shares with the parts that do its work.

#ifndef TOWLINE_CLIENT_PIPELINE_CONTEXT_H_
#define TOWLINE_CLIENT_PIPELINE_CONTEXT_H_

#include <glog/logging.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "client/pipeline/module.h"
#include "client/queue/store.h"
#include "common/status.h"

namespace towline::pipeline::internal {

// Calls a user's function. An exception becomes a status, from which its result must be made.
template <typename Function>
auto Guarded(const Function& function) -> decltype(function()) {
  try {
    return function();
  } catch (...) {
    return CurrentException();
  }
}

// One thread adds to it, and any reads it.
class Counter {
 public:
  void Add(uint64_t amount = 1) { value_.store(value() + amount, std::memory_order_relaxed); }
  uint64_t value() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<uint64_t> value_ = 0;
};

// Lets one kind of warning through every ten seconds.
class Throttle {
 public:
  bool Admits() {
    const absl::Time now = absl::Now();
    if (now < quiet_until_) return false;
    quiet_until_ = now + absl::Seconds(10);
    return true;
  }

 private:
  absl::Time quiet_until_ = absl::InfinitePast();
};

// The spinning thread changes it. Others only read the counters and what `mutex` guards.
struct Context {
  void ReportSinkErrors(const absl::Status& status, uint64_t count = 1) {
    LOG_IF(WARNING, sink_warnings.Admits())
        << "module `" << options.name << "`: a sink failed: " << status;
    const std::scoped_lock lock(mutex);
    last_sink_error = status;
    sink_errors.Add(count);
  }

  ModuleOptions options;
  std::vector<std::string> input_names;
  bool joins_any = false;  // It has the default policy.
  Step step;
  AsyncStep async_step;  // Instead of `step`.
  std::vector<std::function<absl::Status(const SharedPacket&)>> output_callbacks;
  std::vector<std::function<void(const NoOutput&)>> failure_callbacks;

  // Notified by its queues, by passes that end, and by those who want it to end.
  const std::shared_ptr<queue_internal::Waker> waker = std::make_shared<queue_internal::Waker>();

  Counter outputs;
  Counter skipped;
  Counter failed;
  Counter dropped;
  Counter sink_errors;
  Counter busy_nanos;
  std::atomic<bool> in_hand = false;

  Throttle sink_warnings;
  Throttle slow_warnings;
  Throttle failure_warnings;

  mutable std::mutex mutex;  // Guards `last_sink_error`.
  absl::Status last_sink_error;
};

}  // namespace towline::pipeline::internal

#endif  // TOWLINE_CLIENT_PIPELINE_CONTEXT_H_
