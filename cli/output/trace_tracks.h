// Where a worker's tasks go on a timeline.
//
// No result says in which slot its task ran, or when it began: only how long it took, and when the
// coordinator recorded it. That is a little after its end, and the same instant for a whole batch.
// Perfetto drops slices that overlap on one track, so those of one slot have to be moved apart.

#ifndef TOWLINE_CLI_OUTPUT_TRACE_TRACKS_H_
#define TOWLINE_CLI_OUTPUT_TRACE_TRACKS_H_

#include <cstddef>
#include <cstdint>
#include <vector>

namespace towline::cli {

// Times count from the start of the timeline.
struct Placement {
  int64_t finish_nanos = 0;
  int64_t length_nanos = 0;

  // Tracks::Place sets these.
  int64_t start_nanos = 0;
  size_t track = 0;
};

// The tracks of one worker. Its memory grows with their number alone. Not thread-safe.
class Tracks {
 public:
  // A slice that would have to move further than this gets a new track.
  static constexpr int64_t kMaxShiftNanos = 25'000'000;

  // Between two slices, so that a reader's rounding cannot make them overlap.
  static constexpr int64_t kGapNanos = 4;

  // Places further slices, which come in the order of their finish. Each keeps its length, which
  // must be positive, and overlaps no other. It ends at its finish, or earlier to make room for the
  // next; later only where it would begin before 0, or within a slice of an earlier call.
  void Place(const std::vector<Placement*>& slices);

  size_t size() const { return free_nanos_.size(); }

 private:
  void ChooseTracks(const std::vector<Placement*>& slices);

  // For each track: from when it is free.
  std::vector<int64_t> free_nanos_;
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_OUTPUT_TRACE_TRACKS_H_
