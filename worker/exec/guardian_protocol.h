// What a worker and its guardians say to each other over a socket. Both are the same program, so
// the messages are plain structs.

#ifndef TOWLINE_WORKER_EXEC_GUARDIAN_PROTOCOL_H_
#define TOWLINE_WORKER_EXEC_GUARDIAN_PROTOCOL_H_

#include <sys/types.h>

#include <array>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <string>

#include "common/file.h"

namespace towline::internal {

// A program that starts with this variable becomes a guardian instead of reaching `main`. It is
// defined beside the code that sees to that, so that whoever starts a guardian links it.
extern const char* const kGuardianVariable;

// The guardian's name in `ps`. It leaves out "towline", so that killing workers by name spares it.
inline constexpr char kGuardianName[] = "task-guardian";

// The signals with which a shutdown asks processes to end. A guardian leaves them pending.
inline constexpr std::array<int, 3> kShutdownSignals = {SIGHUP, SIGINT, SIGTERM};

// The guardian's end of the socket.
inline constexpr int kGuardianSocket = 3;

// A file in memory with one pid_t: the running program's, which is also that of its group, or 0.
// The worker reads it only if the guardian dies. A message would have to wake it for every program.
inline constexpr int kProgramIdFile = 4;

// With kRun come PassedFiles, and then `text_bytes` of strings that each end with NUL: the scratch
// folder or "", the arguments, and the environment. A kStop between two runs is ignored. kAsk comes
// only between runs, and is answered with a bool: whether one of kShutdownSignals was ever sent to
// it.
struct GuardianOrder {
  enum class Kind : uint64_t { kRun, kStop, kAsk };

  Kind kind = Kind::kStop;
  uint64_t argument_count = 0;
  uint64_t text_bytes = 0;
};

// The working folder, stdout and stderr.
using PassedFiles = std::array<int, 3>;
using ReceivedFiles = std::array<FileDescriptor, 3>;

// The answer to a run.
struct GuardianReport {
  enum class Kind : int {
    kNotStarted,  // `value` is the errno.
    kEnded,       // `value` is the wait status. No process is left.
    kGaveUp,      // The same, but some process could not be killed. The guardian exits.
  };

  Kind kind = Kind::kNotStarted;
  int value = 0;
  int was_signalled = 0;  // As the answer to kAsk. Not a bool, which would leave padding to send.
};

// These move exactly `size` bytes, and return false if the other end is gone.
bool SendBytes(int socket, const void* data, size_t size, const PassedFiles* files = nullptr);
bool ReceiveBytes(int socket, void* data, size_t size, ReceivedFiles* files = nullptr);

// Removes a folder with all that is in it, read-only or not, as far as it can.
void RemoveTree(const std::string& folder);

}  // namespace towline::internal

#endif  // TOWLINE_WORKER_EXEC_GUARDIAN_PROTOCOL_H_
