// Runs the simulator on a range of seeds, or on one with its trace. See docs/testing.md.

#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdint>
#include <iostream>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/program.h"
#include "tests/simulation/random.h"
#include "tests/simulation/simulation.h"

namespace towline::simulation {
namespace {

// What to say if the core crashes.
char last_words[64];

void SayLastWords(int signal) {
  const absl::string_view words = last_words;
  if (write(STDERR_FILENO, words.data(), words.size()) < 0) _exit(1);
  _exit(128 + signal);
}

int RunSeeds(uint64_t first, uint64_t count, std::ostream* trace) {
  uint64_t failed = 0;
  uint64_t hash = 0;
  SituationCounts seeds_reaching = {};
  for (uint64_t seed = first; seed - first < count; ++seed) {
    absl::SNPrintF(last_words, sizeof(last_words), "seed %d: crashed\n", seed);
    const Report report = Simulate(seed, trace);
    hash = Random(hash ^ report.trace_hash).Next();
    for (size_t i = 0; i < seeds_reaching.size(); ++i) {
      seeds_reaching[i] += report.situations[i] > 0 ? 1 : 0;
    }
    if (report.violation.empty()) continue;
    ++failed;
    std::cout << "seed " << seed << ": " << report.violation << '\n' << std::flush;
  }
  for (size_t i = 0; trace == nullptr && i < seeds_reaching.size(); ++i) {
    absl::PrintF("%9d reached %s\n", seeds_reaching[i], kSituationNames[i]);
  }
  absl::PrintF("%d of %d seeds failed; trace hash %016x\n", failed, count, hash);
  return failed == 0 ? 0 : 1;
}

}  // namespace
}  // namespace towline::simulation

int main(int argc, char** argv) {
  towline::InitProgram(argv[0]);
  CLI::App app("Simulates a cluster under faults, and audits the coordinator's guarantees.");
  uint64_t seed = 0;
  uint64_t count = 1;
  app.add_option("seed", seed, "The first seed")->required();
  const CLI::Option* range =
      app.add_option("count", count, "How many seeds to run. Without it, one is traced");
  CLI11_PARSE(app, argc, argv);

  for (const int signal : {SIGABRT, SIGSEGV}) {
    if (std::signal(signal, towline::simulation::SayLastWords) == SIG_ERR) return 1;
  }
  return towline::simulation::RunSeeds(seed, count, range->empty() ? &std::cout : nullptr);
}
