#ifndef TOWLINE_SERVER_CORE_RANGE_SET_H_
#define TOWLINE_SERVER_CORE_RANGE_SET_H_

#include <cstdint>

#include "absl/container/btree_map.h"

namespace towline::core {

// The numbers from `begin` up to, but without, `end`.
struct Range {
  uint64_t size() const { return end - begin; }

  uint64_t begin = 0;
  uint64_t end = 0;
};

// A set of numbers whose memory follows its runs, not its size.
class RangeSet {
 public:
  bool empty() const { return runs_.empty(); }

  // The lowest run. Needs !empty().
  Range front() const { return {runs_.begin()->second, runs_.begin()->first}; }

  // `range` must not be empty, and none of it may be in the set.
  void Add(Range range) {
    if (const auto below = runs_.find(range.begin); below != runs_.end()) {
      range.begin = below->second;
      runs_.erase(below);
    }
    const auto above = runs_.upper_bound(range.end);
    if (above != runs_.end() && above->second == range.end) {
      above->second = range.begin;
    } else {
      runs_.emplace_hint(above, range.end, range.begin);
    }
  }

  // `range` must not be empty, and all of it must be in the set.
  void Remove(Range range) {
    const auto run = runs_.lower_bound(range.end);
    const uint64_t begin = run->second;
    run->second = range.end;
    if (run->first == range.end) runs_.erase(run);
    if (begin < range.begin) runs_.emplace(range.begin, begin);
  }

 private:
  absl::btree_map<uint64_t, uint64_t> runs_;  // From the end to the beginning. None touch.
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_RANGE_SET_H_
