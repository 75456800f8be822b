#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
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
#include "common/process/crew.h"
#include "common/spawn.h"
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

class Supervise final : public Subcommand {
 public:
  Help help() const override {
    return {"supervise", "Keep Python workers running (the Python package runs this)",
            "-- PYTHON... ';' [HOST...]",
            "It runs PYTHON for each name, with its number in $TOWLINE_PROCESS, but any HOST for\n"
            "the last name. It replaces those that die. SIGTERM or Ctrl-C drains them, and a\n"
            "second signal stops them at once.\n\n"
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

    crew_.emplace(internal::MakeRoomForGuardians());
    CatchSignals(std::numeric_limits<int>::max());
    const SignalThread signals([this](int count) {
      Note(count == 1 ? DrainingNote(grace_) : "stopping");
      count == 1 ? Leave(kDrainSignal, grace_) : Leave(kStopSignal, absl::ZeroDuration());
    });
    crew_->Run(names_.size(), [&](size_t number) {
      if (number + 1 == names_.size() && !host.empty()) {
        Keep(names_[number], {.argv = host, .environment = EnvironmentWith({})}, 0);
      } else {
        Keep(names_[number],
             {.argv = python,
              .environment = EnvironmentWith({{"TOWLINE_PROCESS", absl::StrCat(number)}})},
             kPythonStatusBase);
      }
    });
    return exit_status_.load();
  }

 private:
  // Runs one worker's process and its replacements.
  void Keep(const std::string& name, internal::Program program, int status_base) {
    program.files = {STDOUT_FILENO, STDERR_FILENO};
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
