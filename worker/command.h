// Running programs as tasks. towline/v1/command.proto is the specification.

#ifndef TOWLINE_WORKER_COMMAND_H_
#define TOWLINE_WORKER_COMMAND_H_

#include "absl/status/status.h"
#include "client/command/command_line.h"
#include "towline/v1/command.pb.h"
#include "worker/machine/gpus.h"
#include "worker/worker.h"

namespace towline {

inline constexpr char kCommandHandler[] = "towline.exec";

// Gives `worker` the handler kCommandHandler, and so lets its clients run any program as this user.
// Call it before Worker::Start. `gpus` is from ChooseGpus, which also sets the worker's resources.
//
// Each slot that runs commands gets a guardian: a small process, started from this program's own
// file, that ends whatever a command leaves behind, even after `kill -9` of the worker.
//
// It raises this process's soft limit on open files to the hard one; commands get the old one. The
// worker uses no more slots than the limits on open files and processes have room for, and this
// fails with RESOURCE_EXHAUSTED if that is none.
absl::Status HandleCommands(Worker& worker, Gpus gpus = {});

}  // namespace towline

#endif  // TOWLINE_WORKER_COMMAND_H_
