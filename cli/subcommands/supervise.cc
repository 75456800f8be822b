#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "cli/shell/signals.h"
#include "cli/shell/subcommand.h"
#include "cli/shell/terminal.h"
#include "cli/subcommands/worker_flags.h"
#include "common/endpoint.h"
#include "common/file.h"
#include "common/process/crew.h"
#include "common/spawn.h"
#include "common/status.h"
#include "worker/machine/monotonic.h"

namespace towline::cli {
namespace {

// A Python process adds this to the exit statuses of `towline`, since a handler may choose those.
constexpr int kPythonStatusBase = 180;

// The pause before a replacement doubles between these, until a process has lived long enough.
constexpr absl::Duration kShortestPause = absl::Milliseconds(20);
constexpr absl::Duration kLongestPause = absl::Seconds(2);
constexpr absl::Duration kHealthyLife = absl::Seconds(5);

// How long past the grace of a drain a process may take to leave, before it is killed.
constexpr absl::Duration kLeavingTime = absl::Seconds(4);

// They have credentials, so they go in a file: a handler might print its process's environment.
absl::StatusOr<FileDescriptor> TakeSettings() {
  constexpr char kVariable[] = "TOWLINE_SETTINGS";
  FileDescriptor file(memfd_create(kVariable, MFD_CLOEXEC));
  if (!file.is_open()) return SystemError(errno, "cannot create a file in memory");
  TOWLINE_RETURN_IF_ERROR(WriteAll(file.get(), GetEnv(kVariable)));
  unsetenv(kVariable);  // NOLINT(concurrency-mt-unsafe): there is one thread yet.
  return file;
}

class Supervise final : public Subcommand {
 public:
  Help help() const override {
    return {
        "supervise", "Keep Python workers running (the Python package runs this)",
        "-- PYTHON... ';' [HOST...]",
        "It runs PYTHON for each name, but any HOST for the last. PYTHON has its number in\n"
        "$TOWLINE_PROCESS, and the text of $TOWLINE_SETTINGS as descriptor 3. Those that die\n"
        "are replaced. SIGTERM or Ctrl-C drains them, and a second signal stops them at once.\n\n"
        "Example:\n"
        "  python -m towline.worker my_module   # becomes `towline supervise`\n"};
  }

  void Declare(Flags& flags) override {
    flags.Value("--name", "NAME", names_, "That of a worker; repeatable");
    flags.Value("--grace", "TIME", grace_, "How long their drain lets tasks finish (25s)");
    flags.Rest(words_);
  }

  absl::StatusOr<int> Run() override {
    const auto separator = std::ranges::find(words_, ";");
    if (separator == words_.begin() || separator == words_.end()) {
      return absl::InvalidArgumentError("give a program, and then `;`");
    }
    const std::vector<std::string> python(words_.begin(), separator);
    const std::vector<std::string> host(separator + 1, words_.end());

    TOWLINE_ASSIGN_OR_RETURN(const FileDescriptor settings, TakeSettings());
    crew_.emplace(internal::MakeRoomForGuardians());
    CatchSignals(std::numeric_limits<int>::max());
    const SignalThread signals([this](int count) {
      Note(count == 1 ? DrainingNote(grace_) : "stopping");
      count == 1 ? Leave(kDrainSignal, grace_) : Leave(kStopSignal, absl::ZeroDuration());
    });
    crew_->Run(names_.size(), [&](size_t number) {
      if (number + 1 == names_.size() && !host.empty()) {
        return Keep(names_[number],
                    {.argv = host,
                     .environment = EnvironmentWith({}),
                     .files = {STDOUT_FILENO, STDERR_FILENO}},
                    0);
      }
      Keep(names_[number],
           {.argv = python,
            .environment =
                internal::InheritedEnvironment({{"TOWLINE_PROCESS", absl::StrCat(number)}}),
            .files = {STDOUT_FILENO, STDERR_FILENO, settings.get()}},
           kPythonStatusBase);
    });
    return exit_status_.load();
  }

 private:
  // Runs one worker's process and its replacements.
  void Keep(const std::string& name, internal::Program program, int status_base) {
    program.blocks_interrupt = true;
    bool replaced = false;
    for (absl::Duration pause; !crew_->AwaitEnd(pause);) {
      const absl::Duration start = internal::MonotonicNow();
      const absl::StatusOr<int> end = crew_->RunProgram(program);
      if (crew_->AwaitEnd(absl::ZeroDuration())) return;
      if (!end.ok()) {
        Note(absl::StrCat("cannot start worker ", name, " yet: ", end.status().message()));
        pause = kLongestPause;
        continue;
      }
      const int status = WIFEXITED(*end) ? WEXITSTATUS(*end) - status_base : -1;
      if (status == kExitOk) return;
      if (status == kExitRefused || (status == kExitUsage && !replaced)) {
        exit_status_ = status;
        return Leave(kDrainSignal, grace_);
      }
      Note(absl::StrCat("worker ", name, " ", internal::DescribeEnd(*end), ", and is replaced"));
      replaced = true;
      pause = internal::MonotonicNow() - start < kHealthyLife
                  ? std::clamp(2 * pause, kShortestPause, kLongestPause)
                  : absl::ZeroDuration();
    }
  }

  void Leave(int signal, absl::Duration grace) {
    crew_->End(signal, internal::Reach::kProgram, grace + kLeavingTime);
  }

  std::vector<std::string> names_;
  absl::Duration grace_ = kSignalGrace;
  std::vector<std::string> words_;
  std::optional<internal::Crew> crew_;
  std::atomic<int> exit_status_ = kExitOk;
};

}  // namespace

std::unique_ptr<Subcommand> SuperviseSubcommand() { return std::make_unique<Supervise>(); }

}  // namespace towline::cli
