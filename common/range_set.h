#ifndef TOWLINE_COMMON_RANGE_SET_H_
#define TOWLINE_COMMON_RANGE_SET_H_

#include <cstdint>
#include <iterator>
#include <utility>

#include "absl/container/btree_map.h"

namespace towline {

// The numbers from `begin` up to, but without, `end`.
struct Range {
  uint64_t size() const { return end - begin; }

  uint64_t begin = 0;
  uint64_t end = 0;
};

// A set of numbers whose memory follows its runs, not its size.
class RangeSet {
 public:
  // From the beginning of each run to its end. None touch.
  using Runs = absl::btree_map<uint64_t, uint64_t>;

  bool empty() const { return runs_.empty(); }
  const Runs& runs() const { return runs_; }

  // The lowest run. Needs !empty().
  Range front() const { return {runs_.begin()->first, runs_.begin()->second}; }

  bool Contains(uint64_t number) const {
    const auto above = runs_.upper_bound(number);
    return above != runs_.begin() && number < std::prev(above)->second;
  }

  // `range` must not be empty, and none of it may be in the set.
  void Add(Range range) {
    auto above = runs_.lower_bound(range.end);
    if (above != runs_.end() && above->first == range.end) {
      range.end = above->second;
      above = runs_.erase(above);
    }
    if (above != runs_.begin() && std::prev(above)->second == range.begin) {
      std::prev(above)->second = range.end;
    } else {
      runs_.emplace_hint(above, range.begin, range.end);
    }
  }

  // Removes as much of `range` as is in the set. It must not be empty.
  void Remove(Range range) {
    auto run = runs_.lower_bound(range.begin);
    uint64_t reach = 0;  // The furthest end of the runs that are cut.
    if (run != runs_.begin() && std::prev(run)->second > range.begin) {
      reach = std::exchange(std::prev(run)->second, range.begin);
    }
    for (; run != runs_.end() && run->first < range.end; run = runs_.erase(run)) {
      reach = run->second;
    }
    if (reach > range.end) runs_.emplace_hint(run, range.end, reach);
  }

 private:
  Runs runs_;
};

}  // namespace towline

#endif  // TOWLINE_COMMON_RANGE_SET_H_
