#ifndef TOWLINE_WORKER_EXEC_GUARDIAN_H_
#define TOWLINE_WORKER_EXEC_GUARDIAN_H_

#include <sys/resource.h>
#include <sys/types.h>

#include <memory>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "common/file.h"

namespace towline::internal {

// This process's environment without its token, as "NAME=VALUE".
std::vector<std::string> InheritedEnvironment();

// No string may contain NUL.
struct Program {
  std::vector<std::string> argv;  // Not empty.
  std::vector<std::string> environment;
  FileDescriptor folder;

  // If not empty, a folder to remove should this process die before the program has ended.
  std::string scratch_folder;
};

struct ProgramEnd {
  int start_error = 0;  // The errno, if the program could not be started.
  int wait_status = 0;
};

// The worker's handle on a guardian process (see guardian_process.cc), which runs one program at a
// time and lets nothing that it starts outlive the run, or this process. Not thread-safe.
class Guardian {
 public:
  using Sink = absl::FunctionRef<absl::Status(absl::string_view piece)>;

  // `open_files` is the limit that its programs get.
  static absl::StatusOr<std::unique_ptr<Guardian>> Start(const rlimit& open_files);

  Guardian(const Guardian&) = delete;
  Guardian& operator=(const Guardian&) = delete;

  // Ends the guardian process and what it runs, and waits for it.
  ~Guardian();

  // Whether it can run a program: it has not died, failed in a run, or told of a signal.
  bool usable() const;

  // Runs `program` until all its processes are gone. They are ended early on `stop`. After an
  // error, such as a sink's, destroying the guardian ends them. Needs usable().
  absl::StatusOr<ProgramEnd> Run(const Program& program, const std::stop_token& stop,
                                 Sink on_stdout, Sink on_stderr);

  // False if it is certain that the last Run has not started its program.
  bool may_have_started() const { return may_have_started_; }

  // After a run without an error: whether the guardian has been sent one of kShutdownSignals. Only
  // who signals every process of the worker, as a shutdown does, has a reason to.
  bool WasSignalled();

 private:
  Guardian(pid_t pid, FileDescriptor socket, FileDescriptor program_id)
      : pid_(pid), socket_(std::move(socket)), program_id_(std::move(program_id)) {}

  bool SendProgram(const Program& program, int stdout_fd, int stderr_fd) const;
  void SendStop() const;
  void KillProgramGroup() const;

  const pid_t pid_;
  FileDescriptor socket_;
  FileDescriptor program_id_;  // See kProgramIdFile.
  bool failed_ = false;
  bool may_have_started_ = false;
  bool signalled_ = false;
  absl::Duration last_heard_;  // By MonotonicNow.
};

}  // namespace towline::internal

#endif  // TOWLINE_WORKER_EXEC_GUARDIAN_H_
