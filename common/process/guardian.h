#ifndef TOWLINE_COMMON_PROCESS_GUARDIAN_H_
#define TOWLINE_COMMON_PROCESS_GUARDIAN_H_

#include <sys/resource.h>
#include <sys/types.h>

#include <chrono>
#include <csignal>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/file.h"
#include "common/process/guardian_protocol.h"

namespace towline::internal {

// Like EnvironmentWith, but without this process's credentials.
std::vector<std::string> InheritedEnvironment(
    const std::map<std::string, std::string>& changes = {});

// Raises this process's soft limit on open files to the hard one, and returns the limit that it had
// at first, for its programs.
rlimit MakeRoomForGuardians();

// It leads a process group, and has no terminal and an empty stdin. No string may contain NUL.
struct Program {
  std::vector<std::string> argv;  // Not empty.
  std::vector<std::string> environment;

  // Its descriptors from 1 on, at most kMaxProgramFiles. The caller keeps them.
  std::vector<int> files;

  // If it is not open, the folder that this process had when it started the guardian.
  FileDescriptor folder;

  // If not empty, a folder to remove should this process die before the program has ended.
  std::string scratch_folder;

  // Processes that outlast it get half a second before SIGTERM, as `program > >(tee log)` needs.
  // Without this they get none, and when it is stopped its process group is killed at once.
  bool gentle = false;

  // It starts with SIGINT blocked, and unblocks that once it has a handler. It also ignores those
  // of kShutdownSignals that this process ignores, as under nohup.
  bool blocks_interrupt = false;
};

// A shell adds the number of a signal to this, for the exit status of a child that died of it.
inline constexpr int kSignalBase = 128;

struct ProgramEnd {
  // Whether it died of one of kShutdownSignals, or says as a shell does that its child did.
  bool ByShutdownSignal() const;

  int start_error = 0;  // The errno, if the program could not be started.
  int wait_status = 0;
};

// What becomes of a program whose guardian has died.
inline constexpr ProgramEnd kKilled = {.wait_status = SIGKILL};

// Returns a phrase such as "was killed by SIGSEGV".
std::string DescribeEnd(int wait_status);

// Whom a signal is for: the program alone, or its process group.
enum class Reach : uint8_t { kProgram, kGroup };

// The owner's handle on a guardian process (see guardian_process.cc), which runs one program at a
// time and lets nothing that it starts outlive the program, or this process. What is left gets
// SIGTERM, and SIGKILL half a second later.
//
// For one thread at a time, but once Launch has returned any thread may call Signal and Stop.
class Guardian {
 public:
  // Its programs get the limit `open_files`, or else this process's.
  static absl::StatusOr<std::unique_ptr<Guardian>> Start(
      const std::optional<rlimit>& open_files = std::nullopt);

  Guardian(const Guardian&) = delete;
  Guardian& operator=(const Guardian&) = delete;

  // Ends the guardian process and what it runs, and waits for it.
  ~Guardian();

  // Whether it can launch a program: it has none, and has not died, failed or told of a signal.
  bool usable() const;

  // Does not wait for the program to start. Needs usable().
  absl::Status Launch(const Program& program);

  // Does nothing if the program has ended.
  void Signal(int number, Reach reach = Reach::kGroup) const;

  // Ends all of the program's processes.
  void Stop() const;

  // Waits until they are gone. Call it once for each Launch. Fails if the guardian has died.
  absl::StatusOr<ProgramEnd> Wait();

  // Wait would not block if poll finds this readable, or if WasSignalled has heard of the end.
  int end_event() const { return socket_.get(); }
  bool has_heard_end() const { return end_.has_value(); }

  // Whether the guardian has been sent one of kShutdownSignals. Only who signals every process
  // below this one, as a shutdown does, has a reason to.
  bool WasSignalled();

 private:
  Guardian(pid_t pid, FileDescriptor socket, FileDescriptor program_id)
      : pid_(pid), socket_(std::move(socket)), program_id_(std::move(program_id)) {}

  // Wait notices if the guardian is gone.
  void Send(const GuardianOrder& order) const;

  // Returns the kind of the next report, and keeps what it says. Nothing if the guardian is gone.
  std::optional<GuardianReport::Kind> Receive();

  void KillProgramGroup() const;

  const pid_t pid_;
  FileDescriptor socket_;
  FileDescriptor program_id_;  // See kProgramIdFile.
  bool vacant_ = true;
  bool signalled_ = false;
  std::optional<GuardianReport> end_;  // Until Wait takes it.
  std::chrono::steady_clock::time_point last_heard_;
};

}  // namespace towline::internal

#endif  // TOWLINE_COMMON_PROCESS_GUARDIAN_H_
