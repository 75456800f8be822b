// Running programs as tasks. towline/v1/command.proto is the specification.

#ifndef TOWLINE_WORKER_COMMAND_H_
#define TOWLINE_WORKER_COMMAND_H_

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "towline/v1/command.pb.h"
#include "worker/command_gpus.h"
#include "worker/command_line.h"
#include "worker/worker.h"

namespace towline {

inline constexpr char kCommandHandler[] = "towline.exec";

// Gives `worker` the handler kCommandHandler, and so lets its clients run any program as this user.
// Call it before Worker::Start.
//
// Each slot that runs commands gets a guardian: a small process, started from this program's own
// file, that ends whatever a command leaves behind, even after `kill -9` of the worker.
absl::Status HandleCommands(Worker& worker);

// The same, for a worker whose resources ChooseGpus has set.
absl::Status HandleCommandsWithGpus(Worker& worker, Gpus gpus);

// Returns the arguments that `command` runs with for one item. `index` and `slot` count from 0.
std::vector<std::string> ExpandCommand(const v1::Command& command, absl::string_view item,
                                       uint64_t index, uint32_t slot);

// Decodes a CommandResult of any size in bounded memory. Give it the data of the task's output, or
// the pieces of its blob in order. Not thread-safe.
class CommandResultReader {
 public:
  // Gets the next bytes of a stream. An error ends the reading.
  using Sink = std::function<absl::Status(absl::string_view)>;

  CommandResultReader(Sink on_stdout, Sink on_stderr);

  // Returns a sink's error, or DATA_LOSS if this is no CommandResult.
  absl::Status Add(absl::string_view piece);

  // Returns the result without its `stdout_data` and `stderr_data`, or DATA_LOSS if it is cut
  // short.
  absl::StatusOr<v1::CommandResult> Finish() const;

 private:
  enum class Expecting { kTag, kNumber, kLength, kBytes };

  absl::Status OnVarint(uint64_t value);

  Sink on_stdout_;
  Sink on_stderr_;
  v1::CommandResult result_;

  Expecting expecting_ = Expecting::kTag;
  uint64_t field_ = 0;
  uint64_t bytes_left_ = 0;
  uint64_t varint_ = 0;
  int varint_bits_ = 0;
};

}  // namespace towline

#endif  // TOWLINE_WORKER_COMMAND_H_
