#ifndef TOWLINE_SERVER_WEB_HISTORY_H_
#define TOWLINE_SERVER_WEB_HISTORY_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "server/core/figures.h"

namespace towline::web {

// Each namespace's throughput and backlog over the last day, in a bounded number of points. Times
// are seconds on any steady clock. Not thread-safe.
class History {
 public:
  // How far back a chart can look.
  static constexpr std::array<int64_t, 3> kSpansSeconds = {300, 3600, 86400};
  static constexpr int64_t kPointsPerSpan = 150;

  // Stands for the `seconds` up to `end_time`.
  struct Point {
    int64_t end_time = 0;
    int64_t seconds = 0;
    uint64_t succeeded = 0;
    uint64_t failed = 0;
    uint64_t most_waiting = 0;
  };

  // Takes the counters as they are at `time`, which must be later than at the last call. One that
  // has fallen, or was missing then, has begun again from 0.
  void Add(int64_t time, const std::vector<core::HandlerFigures>& handlers);

  // Oldest first. `span` is a place in kSpansSeconds.
  std::vector<Point> Read(const std::string& name_space, size_t span) const;

 private:
  struct Counters {
    uint64_t succeeded = 0;
    uint64_t failed = 0;
  };
  using Series = std::array<std::deque<Point>, kSpansSeconds.size()>;

  static void Append(const Point& sample, Series& series);

  int64_t last_time_ = -1;
  std::map<std::pair<std::string, std::string>, Counters> counters_;  // By namespace and handler.
  std::map<std::string, Series> series_;                              // By namespace.
};

}  // namespace towline::web

#endif  // TOWLINE_SERVER_WEB_HISTORY_H_
