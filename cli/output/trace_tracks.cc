#include "cli/output/trace_tracks.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/container/btree_set.h"

namespace towline::cli {

void Tracks::Place(const std::vector<Placement*>& slices) {
  ChooseTracks(slices);

  // A result is recorded late, never early, so it is the earlier slice that gives way.
  std::vector<int64_t> taken_nanos(size(), INT64_MAX);
  for (size_t i = slices.size(); i-- > 0;) {
    Placement& slice = *slices[i];
    int64_t& taken = taken_nanos[slice.track];
    slice.start_nanos = std::min(slice.finish_nanos, taken) - slice.length_nanos;
    taken = slice.start_nanos - kGapNanos;
  }
  for (Placement* slice : slices) {
    int64_t& free = free_nanos_[slice->track];
    slice->start_nanos = std::max(slice->start_nanos, free);
    free = slice->start_nanos + slice->length_nanos + kGapNanos;
  }
}

// A task most likely ran in the slot that became free nearest to its start.
void Tracks::ChooseTracks(const std::vector<Placement*>& slices) {
  absl::btree_set<std::pair<int64_t, size_t>> by_free_time;
  for (size_t track = 0; track < size(); ++track) by_free_time.emplace(free_nanos_[track], track);

  for (Placement* slice : slices) {
    int64_t start = std::max<int64_t>(slice->finish_nanos - slice->length_nanos, 0);
    const auto after = by_free_time.lower_bound({start, 0});
    const bool near = after != by_free_time.end() && after->first - start <= kMaxShiftNanos;
    auto nearest = near ? after : by_free_time.end();
    if (after != by_free_time.begin() &&
        (!near || start - std::prev(after)->first <= after->first - start)) {
      nearest = std::prev(after);
    }
    if (nearest == by_free_time.end()) {
      slice->track = size();
      free_nanos_.push_back(0);
    } else {
      slice->track = nearest->second;
      start = std::max(start, nearest->first);
      by_free_time.erase(nearest);
    }
    by_free_time.emplace(start + slice->length_nanos + kGapNanos, slice->track);
  }
}

}  // namespace towline::cli
