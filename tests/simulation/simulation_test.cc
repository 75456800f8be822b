#include "tests/simulation/simulation.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <sstream>

namespace towline::simulation {
namespace {

TEST(SimulationTest, QuickSetKeepsTheGuaranteesAndReachesEverySituation) {
  SituationCounts total = {};
  for (uint64_t seed = 1; seed <= 1000; ++seed) {
    const Report report = Simulate(seed);
    ASSERT_EQ(report.violation, "") << "Replay it: bazel run //tests/simulation:simulate " << seed;
    for (size_t i = 0; i < total.size(); ++i) total[i] += report.situations[i];
  }
  for (size_t i = 0; i < total.size(); ++i) EXPECT_GT(total[i], 0) << kSituationNames[i];
}

TEST(SimulationTest, TracingDoesNotChangeTheRun) {
  for (uint64_t seed = 1; seed <= 10; ++seed) {
    std::ostringstream trace;
    EXPECT_EQ(Simulate(seed, &trace).trace_hash, Simulate(seed).trace_hash);
    EXPECT_THAT(trace.str(), ::testing::HasSubstr("submit {"));
  }
  EXPECT_NE(Simulate(1).trace_hash, Simulate(2).trace_hash);
}

}  // namespace
}  // namespace towline::simulation
