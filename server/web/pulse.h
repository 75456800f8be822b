#ifndef TOWLINE_SERVER_WEB_PULSE_H_
#define TOWLINE_SERVER_WEB_PULSE_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "server/engine/engine_view.h"
#include "server/web/history.h"

namespace towline::web {

// Looks at the coordinator once a second, on a thread of its own. So a health check neither waits
// for the loop nor gives it work, and a chart has a past. Thread-safe.
class Pulse {
 public:
  struct Beat {
    absl::Duration age;  // Since the loop last answered.
    bool serving = false;
  };

  // Takes the first look before it returns.
  explicit Pulse(EngineView& engine);
  ~Pulse();

  Beat last_beat() const;

  // As History::Read, with times that are 0 now and negative before.
  std::vector<History::Point> ReadHistory(const std::string& name_space, size_t span) const;

 private:
  absl::Duration Uptime() const {
    return absl::FromChrono(std::chrono::steady_clock::now() - start_);
  }
  void Look();

  EngineView& engine_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();

  mutable absl::Mutex mutex_;
  absl::Duration beat_uptime_ ABSL_GUARDED_BY(mutex_);
  int64_t beat_second_ ABSL_GUARDED_BY(mutex_) = -1;
  bool serving_ ABSL_GUARDED_BY(mutex_) = false;
  History history_ ABSL_GUARDED_BY(mutex_);

  absl::Notification stopping_;
  std::thread thread_;
};

}  // namespace towline::web

#endif  // TOWLINE_SERVER_WEB_PULSE_H_
