// What a guardian and its owner say to each other over a socket. Both are the same program, so
// the messages are plain structs.

#ifndef TOWLINE_COMMON_PROCESS_GUARDIAN_PROTOCOL_H_
#define TOWLINE_COMMON_PROCESS_GUARDIAN_PROTOCOL_H_

#include <sys/types.h>

#include <array>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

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
// The owner reads it only if the guardian dies. A message would have to wake it for every program.
inline constexpr int kProgramIdFile = 4;

// How many descriptors a program can be given.
inline constexpr size_t kMaxProgramFiles = 9;

// With kLaunch come the program's descriptors and then any folder's, and `text_bytes` of strings
// that each end with NUL: the scratch folder or "", the arguments, and the environment. Signals and
// kStop are ignored between two programs.
struct GuardianOrder {
  enum class Kind : uint8_t { kLaunch, kSignal, kSignalGroup, kStop, kAsk };

  Kind kind = Kind::kStop;
  bool has_folder = false;
  bool gentle = false;
  bool blocks_interrupt = false;
  uint32_t ignored_signals = 0;  // A bit for each, by its number.
  int signal = 0;
  uint32_t argument_count = 0;
  uint64_t text_bytes = 0;
};

// Each kLaunch and each kAsk gets one.
struct GuardianReport {
  enum class Kind : int {
    kAnswer,      // To kAsk.
    kNotStarted,  // `value` is the errno.
    kEnded,       // `value` is the wait status. No process is left.
    kGaveUp,      // The same, but some process could not be killed. The guardian exits.
  };

  Kind kind = Kind::kAnswer;
  int value = 0;

  // Whether it was ever sent one of kShutdownSignals. A bool would leave padding to send.
  int was_signalled = 0;
};

// These move exactly `size` bytes, and return false if the other end is gone.
bool SendBytes(int socket, const void* data, size_t size, std::span<const int> files = {});
bool ReceiveBytes(int socket, void* data, size_t size,
                  std::vector<FileDescriptor>* files = nullptr);

// Removes a folder with all that is in it, read-only or not, as far as it can.
void RemoveTree(const std::string& folder);

}  // namespace towline::internal

#endif  // TOWLINE_COMMON_PROCESS_GUARDIAN_PROTOCOL_H_
