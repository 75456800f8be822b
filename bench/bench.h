// The benchmarks behind `towline bench`. docs/performance.md describes what each figure means.

#ifndef TOWLINE_BENCH_BENCH_H_
#define TOWLINE_BENCH_BENCH_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "bench/measure.h"

namespace towline::bench {

// Rates and round trips, each beside the floor's.
absl::Status MeasureSpeed(const Settings& settings);

// A large backlog, many workers, a restart, rounds of release, a paused reader, and an idle
// cluster.
absl::Status MeasureScale(const Settings& settings);

// Plays a part in a benchmark, in a process that one of the above started as `towline bench WORDS`.
absl::Status PlayRole(const std::vector<std::string>& words);

}  // namespace towline::bench

#endif  // TOWLINE_BENCH_BENCH_H_
