// Running programs as tasks. towline/v1/command.proto is the specification.

#ifndef TOWLINE_WORKER_COMMAND_H_
#define TOWLINE_WORKER_COMMAND_H_

#include <functional>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/status.h"
#include "towline/v1/command.pb.h"
#include "worker/command_encoding.h"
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

// Decodes a CommandResult of any size in bounded memory. Give it the data of the task's output, or
// the pieces of its blob in order. Not thread-safe.
class CommandResultReader {
 public:
  // Gets the next bytes of a stream. An error ends the reading.
  using Sink = std::function<absl::Status(absl::string_view)>;

  // Returned files are passed over.
  CommandResultReader(Sink on_stdout, Sink on_stderr)
      : reader_(result_, {std::move(on_stdout), std::move(on_stderr)}) {}

  CommandResultReader(const CommandResultReader&) = delete;
  CommandResultReader& operator=(const CommandResultReader&) = delete;

  // Returns a sink's error, or DATA_LOSS if this is no CommandResult.
  absl::Status Add(absl::string_view piece) { return reader_.Add(piece); }

  // Returns the result without its output and files, or DATA_LOSS if it is cut short.
  absl::StatusOr<v1::CommandResult> Finish() const {
    TOWLINE_RETURN_IF_ERROR(reader_.Finish());
    return result_;
  }

 private:
  v1::CommandResult result_;
  ParcelReader reader_;
};

}  // namespace towline

#endif  // TOWLINE_WORKER_COMMAND_H_
