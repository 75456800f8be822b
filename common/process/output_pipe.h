#ifndef TOWLINE_COMMON_PROCESS_OUTPUT_PIPE_H_
#define TOWLINE_COMMON_PROCESS_OUTPUT_PIPE_H_

#include <sys/ioctl.h>
#include <unistd.h>

#include <cerrno>
#include <string>

#include "absl/status/statusor.h"
#include "common/file.h"
#include "common/status.h"

namespace towline::internal {

// Returns what a program's pipe holds now, and so never waits for a writer. Keep both ends open:
// the guardian tells when the stream is over, and a hang-up before that is a wake-up for nothing.
inline absl::StatusOr<std::string> ReadAvailable(const Pipe& pipe) {
  int available = 0;
  const bool counted = ioctl(pipe.read_end.get(), FIONREAD, &available) == 0;
  std::string data(available, '\0');
  if (counted && (data.empty() || read(pipe.read_end.get(), data.data(), available) == available)) {
    return data;
  }
  return SystemError(errno, "cannot read the program's output");
}

}  // namespace towline::internal

#endif  // TOWLINE_COMMON_PROCESS_OUTPUT_PIPE_H_
