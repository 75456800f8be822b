#include "tests/fuzz/core_fuzzer.h"

#include <gtest/gtest.h>

#include <string>

#include "tests/simulation/random.h"

namespace towline::fuzz {
namespace {

TEST(CoreFuzzerTest, RandomBytesReachDeepStatesAndCrashNothing) {
  constexpr size_t kInputs = 3000;
  Progress total;
  for (uint64_t seed = 0; seed < kInputs; ++seed) {
    simulation::Random random(seed);
    std::string bytes(random.Below(6144), '\0');
    for (char& byte : bytes) byte = static_cast<char>(random.Next());
    const Progress progress = FuzzCore(bytes);
    total.dispatched += progress.dispatched;
    total.results += progress.results;
    total.event_batches += progress.event_batches;
    total.item_batches += progress.item_batches;
    total.barriers += progress.barriers;
    total.refusals += progress.refusals;
    total.restarts += progress.restarts;
  }
  EXPECT_GT(total.dispatched, kInputs);
  EXPECT_GT(total.event_batches, kInputs / 10);
  EXPECT_GT(total.item_batches, kInputs / 20);
  EXPECT_GT(total.barriers, 0);
  EXPECT_GT(total.results, kInputs / 4);
  EXPECT_GT(total.refusals, kInputs);
  EXPECT_GT(total.restarts, 3 * kInputs);  // Each input has two anyway.
}

}  // namespace
}  // namespace towline::fuzz
