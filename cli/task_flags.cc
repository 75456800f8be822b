#include "cli/task_flags.h"

#include <cstdlib>
#include <filesystem>
#include <system_error>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "worker/command.h"

namespace towline::cli {

void TaskFlags::Declare(Flags& flags) {
  flags.Rest(words_);
  flags.Value("--handler", "NAME", handler_, "Call a worker's handler instead of a command");
  flags.Value("--env", "NAME[=VALUE]", environment_, "Set a variable, or pass ours on; repeatable");
  flags.Value("--workdir", "DIR", workdir_, "Run in this folder, or fail (default: ours)");
  flags.Value("--retries", "N", options_.retries, "Run a task that fails up to N times more");
  flags.Value("--timeout", "TIME", options_.timeout, "Fail an attempt that takes longer: 30s, 2h");
  flags.Switch("--at-most-once", options_.at_most_once, "Never start a task twice");
  flags.Value("--priority", "N", options_.priority, "Higher starts first (0)");
  flags.Value("--require", "LABEL=VALUE", options_.required_labels,
              "Only on workers with this label; repeatable");
  flags.Value("--resource", "NAME=N", options_.resources,
              "Hold N units of a worker's resource; repeatable");
  flags.Value("--keep", "TIME", options_.keep, "Keep a new named group this long once done (7d)");
  flags.Switch("--no-durable", durable_, "Do not store a new group: a restart loses it", false);
}

std::string TaskFlags::handler() const { return is_command() ? kCommandHandler : handler_; }

absl::StatusOr<v1::Command> TaskFlags::MakeCommand(bool literal) const {
  if (words_.empty()) return absl::InvalidArgumentError("give a command after --, or --handler");
  v1::Command command;
  command.mutable_argv()->Add(words_.begin(), words_.end());
  command.set_literal(literal);

  // If our folder is gone this is empty, which asks for a scratch folder.
  std::error_code error;
  const std::filesystem::path here = std::filesystem::current_path(error);
  command.set_folder((workdir_.empty() ? here : here / workdir_).string());
  command.set_strict_folder(!workdir_.empty());

  for (const std::string& variable : environment_) {
    if (absl::StrContains(variable, '=')) {
      TOWLINE_RETURN_IF_ERROR(WithContext(SplitAssignment(variable).status(), "--env"));
      command.add_environment(variable);
      continue;
    }
    const char* value =
        std::getenv(variable.c_str());  // NOLINT(concurrency-mt-unsafe): none is set.
    if (value == nullptr) {
      return absl::InvalidArgumentError(
          absl::StrCat("--env ", variable, ": it is not set here; export it, or give NAME=VALUE"));
    }
    command.add_environment(absl::StrCat(variable, "=", value));
  }
  return command;
}

absl::StatusOr<SubmitOptions> TaskFlags::MakeOptions(bool literal) const {
  if (options_.at_most_once && options_.retries > 0) {
    return absl::InvalidArgumentError("give --at-most-once or --retries, not both");
  }
  SubmitOptions options = options_;
  if (!durable_) options.durable = false;
  if (is_command()) {
    TOWLINE_ASSIGN_OR_RETURN(const v1::Command command, MakeCommand(literal));
    options.shared = ToPacket(command);
  } else if (!environment_.empty() || !workdir_.empty()) {
    return absl::InvalidArgumentError("--env and --workdir are for commands, not for --handler");
  }
  return options;
}

}  // namespace towline::cli
