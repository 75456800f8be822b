// The group of a Python Executor, as `status`, `logs`, `wait` and `retry` see it. Only its script
// can read the results, and in a data folder only its script runs the calls.

#ifndef TOWLINE_CLI_OUTPUT_PYTHON_CALLS_H_
#define TOWLINE_CLI_OUTPUT_PYTHON_CALLS_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/connect/connection.h"

namespace towline::cli {

inline constexpr char kWhyCallsAreIdle[] = "nothing runs until its Python script is run again";

// Goes by the group's first task.
absl::StatusOr<bool> HasCalls(Client& client, const v1::GroupInfo& group);

struct CallsView {
  std::vector<uint64_t> indices;  // Default: all.
  bool with_printed = false;      // What the calls have printed, which is not kept by call.
  bool follow = false;            // Until they have ended, or nothing here runs them.
};

// Prints the failures of the calls, and returns how many failed or were cancelled.
absl::StatusOr<uint64_t> ShowCalls(Connection& connection, const v1::GroupInfo& group,
                                   const CallsView& view);

}  // namespace towline::cli

#endif  // TOWLINE_CLI_OUTPUT_PYTHON_CALLS_H_
