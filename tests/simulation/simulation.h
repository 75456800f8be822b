#ifndef TOWLINE_TESTS_SIMULATION_SIMULATION_H_
#define TOWLINE_TESTS_SIMULATION_SIMULATION_H_

#include <cstdint>
#include <ostream>
#include <string>

#include "tests/simulation/situation.h"

namespace towline::simulation {

struct Report {
  // The rule that was broken and by what, or empty.
  std::string violation;

  // Covers every message and its time. A seed gives the same one in every process.
  uint64_t trace_hash = 0;

  SituationCounts situations = {};
};

// Runs a cluster around the real core, with the work and the faults that `seed` stands for, until
// all is cleaned up or an audit fails. Prints what happens to `trace`, unless that is null.
Report Simulate(uint64_t seed, std::ostream* trace = nullptr);

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_SIMULATION_H_
