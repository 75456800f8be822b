#include "server/web/pulse.h"

#include <utility>

namespace towline::web {

Pulse::Pulse(EngineView& engine) : engine_(engine) {
  Look();
  thread_ = std::thread([this] {
    constexpr absl::Duration kSecond = absl::Seconds(1);
    while (!stopping_.WaitForNotificationWithTimeout(kSecond - Uptime() % kSecond)) Look();
  });
}

Pulse::~Pulse() {
  stopping_.Notify();
  thread_.join();
}

void Pulse::Look() {
  const auto handlers = engine_.Get<std::vector<core::HandlerFigures>>(&core::Monitor::CountTasks);
  const absl::MutexLock lock(&mutex_);
  beat_uptime_ = Uptime();
  serving_ = handlers.ok();
  const int64_t second = absl::ToInt64Seconds(beat_uptime_);
  if (std::exchange(beat_second_, second) == second) return;
  history_.Add(second, handlers.value_or(std::vector<core::HandlerFigures>()));
}

Pulse::Beat Pulse::last_beat() const {
  const absl::MutexLock lock(&mutex_);
  return {Uptime() - beat_uptime_, serving_};
}

std::vector<History::Point> Pulse::ReadHistory(const std::string& name_space, size_t span) const {
  const absl::MutexLock lock(&mutex_);
  std::vector<History::Point> points = history_.Read(name_space, span);
  for (History::Point& point : points) point.end_time -= beat_second_;
  return points;
}

}  // namespace towline::web
