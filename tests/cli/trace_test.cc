#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <random>
#include <vector>

#include "cli/output/trace_tracks.h"

namespace towline::cli {
namespace {

constexpr int64_t kMilli = 1'000'000;

// Returns the number of tracks.
size_t PlaceAll(std::vector<Placement>& slices, size_t at_once = SIZE_MAX) {
  Tracks tracks;
  std::vector<Placement*> some;
  for (Placement& slice : slices) {
    some.push_back(&slice);
    if (some.size() < at_once && &slice != &slices.back()) continue;
    tracks.Place(some);
    some.clear();
  }
  return tracks.size();
}

int64_t EndOf(const Placement& slice) { return slice.start_nanos + slice.length_nanos; }

TEST(Tracks, TasksThatRanTogetherEndAtTheirFinishSideBySide) {
  std::vector<Placement> slices = {{1000 * kMilli, 900 * kMilli}, {1000 * kMilli, 800 * kMilli}};
  EXPECT_EQ(PlaceAll(slices), 2);
  EXPECT_EQ(slices[0].start_nanos, 100 * kMilli);
  EXPECT_EQ(slices[1].start_nanos, 200 * kMilli);
}

TEST(Tracks, ABatchOfTinyTasksLinesUpBeforeItsFinish) {
  std::vector<Placement> slices(1000, {.finish_nanos = 50 * kMilli, .length_nanos = 2000});
  EXPECT_EQ(PlaceAll(slices), 1);
  EXPECT_EQ(EndOf(slices.back()), 50 * kMilli);
  EXPECT_EQ(EndOf(slices.front()), 50 * kMilli - 999 * (2000 + Tracks::kGapNanos));
}

TEST(Tracks, ALateResultTakesNoTrackFromALongTask) {
  std::vector<Placement> slices = {{100 * kMilli, 100 * kMilli},
                                   {110 * kMilli, 100 * kMilli},
                                   {1005 * kMilli, 900 * kMilli},
                                   {2000 * kMilli, 1000 * kMilli},
                                   {3000 * kMilli, 2890 * kMilli}};
  EXPECT_EQ(PlaceAll(slices), 2);
  EXPECT_EQ(slices[2].track, slices[3].track);
}

TEST(Tracks, WhateverComesNothingOverlapsOrMovesFar) {
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const auto below = [&random](int64_t limit) { return static_cast<int64_t>(random() % limit); };
    const int64_t longest = int64_t{2} << below(30);
    std::vector<Placement> slices;
    for (int64_t now = longest; slices.size() < 500;) {
      if (below(4) == 0) now += below(longest);
      slices.push_back({.finish_nanos = now, .length_nanos = 1 + below(longest)});
    }
    PlaceAll(slices, 1 + below(300));

    std::map<size_t, int64_t> free_nanos;
    for (const Placement& slice : slices) {
      ASSERT_GE(slice.start_nanos, free_nanos[slice.track]);
      free_nanos[slice.track] = EndOf(slice) + Tracks::kGapNanos;
      ASSERT_LE(std::abs(EndOf(slice) - slice.finish_nanos), Tracks::kMaxShiftNanos);
    }
  }
}

}  // namespace
}  // namespace towline::cli
