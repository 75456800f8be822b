#ifndef TOWLINE_TESTS_FUZZ_CORE_FUZZER_H_
#define TOWLINE_TESTS_FUZZ_CORE_FUZZER_H_

#include <cstddef>

#include "absl/strings/string_view.h"

namespace towline::fuzz {

// How far an input got.
struct Progress {
  size_t dispatched = 0;
  size_t results = 0;
  size_t event_batches = 0;
  size_t item_batches = 0;
  size_t barriers = 0;
  size_t refusals = 0;
  size_t restarts = 0;
};

// Feeds a core the calls, worker messages, commits, closes, time steps and restarts that `bytes`
// stand for. Fails a CHECK if the core breaks the contract of its effects, or cannot restart from
// the rows that it wrote.
Progress FuzzCore(absl::string_view bytes);

}  // namespace towline::fuzz

#endif  // TOWLINE_TESTS_FUZZ_CORE_FUZZER_H_
