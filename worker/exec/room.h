// How many commands the system's limits let a worker run at once.

#ifndef TOWLINE_WORKER_EXEC_ROOM_H_
#define TOWLINE_WORKER_EXEC_ROOM_H_

#include <sys/resource.h>

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace towline::internal {

struct CommandRoom {
  uint32_t commands = 0;  // At least 1.
  std::string reason;     // Names the limit that allows no more.
  rlimit open_files{};    // For the commands: as it was before it was first raised here.
};

// Raises this process's soft limit on open files to the hard one. Fails if that leaves no room for
// even one command.
absl::StatusOr<CommandRoom> MakeRoomForCommands();

// Whether `status` is from SystemError, for a lack of descriptors, processes or memory.
bool IsShortage(const absl::Status& status);

}  // namespace towline::internal

#endif  // TOWLINE_WORKER_EXEC_ROOM_H_
