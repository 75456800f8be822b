#ifndef TOWLINE_TESTS_CLI_INPUT_FUZZER_H_
#define TOWLINE_TESTS_CLI_INPUT_FUZZER_H_

#include <cstddef>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "cli/input/records.h"

namespace towline::testing {

struct Parsed {
  std::vector<CommandItem> items;
  absl::Status status;
};

Parsed ParseInPieces(absl::string_view input, const cli::RecordOptions& options,
                     size_t piece_bytes);

// Takes the bytes for records of some format, for a command or for an encoded result, as the first
// one says. It crashes if their reader does, or breaks one of its promises.
void FuzzInput(absl::string_view bytes);

}  // namespace towline::testing

#endif  // TOWLINE_TESTS_CLI_INPUT_FUZZER_H_
