#ifndef TOWLINE_COMMON_NET_BACKOFF_H_
#define TOWLINE_COMMON_NET_BACKOFF_H_

#include <algorithm>

#include "absl/time/time.h"

namespace towline {

// A stream that the coordinator has served for this long has made progress, even if it was idle.
inline constexpr absl::Duration kSteadyStream = absl::Seconds(1);

// How long to pause before opening a stream again. python/towline/_net/link.py has the same rules.
//
// Streams that nobody answered are counted apart from those that broke without progress, so that a
// long outage does not slow the return from the next one.
class Backoff {
 public:
  enum class Ending {
    kUnanswered,
    kFruitless,  // Somebody answered, but nothing got further than on the stream before.
    kProgressed,
  };

  // Returns the pause after a stream that ended like this.
  absl::Duration After(Ending ending) {
    if (ending == Ending::kUnanswered) return Double(unanswered_pause_);
    unanswered_pause_ = kShortestPause;
    if (ending == Ending::kFruitless) return Double(fruitless_pause_);
    return fruitless_pause_ = kShortestPause;
  }

  // Whether three streams or more were fruitless since the last progress.
  bool stalled() const { return fruitless_pause_ >= 8 * kShortestPause; }

 private:
  static constexpr absl::Duration kShortestPause = absl::Milliseconds(10);

  // Well within the time for which the coordinator keeps a worker's tasks, or a node's place.
  static constexpr absl::Duration kLongestPause = absl::Seconds(1);

  static absl::Duration Double(absl::Duration& pause) {
    return pause = std::min(2 * pause, kLongestPause);
  }

  absl::Duration unanswered_pause_ = kShortestPause;
  absl::Duration fruitless_pause_ = kShortestPause;
};

}  // namespace towline

#endif  // TOWLINE_COMMON_NET_BACKOFF_H_
