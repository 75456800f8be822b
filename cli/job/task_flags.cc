#include "cli/job/task_flags.h"

#include <cstdlib>
#include <filesystem>
#include <set>
#include <system_error>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"
#include "common/time.h"
#include "worker/command.h"

namespace towline::cli {
namespace {

// If our folder is gone this is empty, which asks for a scratch folder.
std::filesystem::path Here() {
  std::error_code error;
  return std::filesystem::current_path(error);
}

// Takes a value of --env. The command gets only the name, and the value travels as a secret.
absl::Status SetVariable(const std::string& variable, JobSpec& spec) {
  const size_t equals = variable.find('=');
  const std::string name = variable.substr(0, equals);
  if (name.empty() || !IsUtf8(name)) {
    return absl::InvalidArgumentError("--env needs NAME or NAME=VALUE, with a name in UTF-8");
  }
  const char* own = std::getenv(name.c_str());  // NOLINT(concurrency-mt-unsafe): none is set.
  const char* value = equals == std::string::npos ? own : &variable[equals + 1];
  if (value == nullptr) {
    return absl::InvalidArgumentError(
        absl::StrCat("--env ", name, ": it is not set here; export it, or give NAME=VALUE"));
  }
  (*spec.mutable_options()->mutable_secrets())[name] = value;

  auto& names = *spec.mutable_command()->mutable_environment();
  std::set<std::string> sorted(names.begin(), names.end());
  std::erase_if(sorted, [&name](const std::string& old) { return old.starts_with(name + "="); });
  sorted.insert(name);
  names.Assign(sorted.begin(), sorted.end());
  return absl::OkStatus();
}

// With a slash or a placeholder before the space, it could be a path on a worker.
bool IsCommandLine(const std::string& program) {
  const size_t space = program.find_first_of(" \t\n");
  std::error_code error;
  return space < program.find_first_of("/{") && !std::filesystem::exists(program, error);
}

}  // namespace

void TaskFlags::Declare(Flags& flags) {
  flags.Rest(words_);
  flags.Value("--handler", "NAME", handler_, "Call a worker's handler instead of a command");
  flags.Switch("--shell", shell_, "The command is a script for /bin/sh");
  flags.Value("--env", "NAME[=VALUE]", environment_, "Set a variable, or pass ours on; repeatable");
  flags.Value("--workdir", "DIR", workdir_, "Run in this folder, or fail (default: ours)");
  flags.Value("--send", "PATH", send_, "Copy a file or folder to each task; repeatable");
  flags.Value("--return", "PATH", returns_, "Copy one back from each task; repeatable");
  flags.Value("--retries", "N", retries_, "Run a task that fails up to N times more");
  flags.Value("--timeout", "TIME", timeout_, "Fail an attempt that takes longer: 30s, 2h");
  flags.Switch("--at-most-once", at_most_once_, "Never start a task twice");
  flags.Value("--priority", "N", priority_, "Higher starts first (0)");
  flags.Value("--require", "LABEL=VALUE", labels_, "Only on workers with this label; repeatable");
  flags.Value("--resource", "NAME=N", resources_, "Hold N units of a resource, such as gpu=1");
  flags.Value("--keep", "TIME", keep_,
              "Forget a new group this long after it is done (cluster: 7d)");
  flags.Switch("--no-durable", durable_, "Do not store a new group: a restart loses it", false);
}

absl::Status TaskFlags::ParseFlagsAfterScript(Subcommand& owner) {
  if (!shell_ || words_.size() < 2 || !absl::StrContains(words_[0], ' ') ||
      !absl::StartsWith(words_[1], "-")) {
    return absl::OkStatus();
  }
  std::string script = words_[0];
  Flags flags;
  owner.Declare(flags);
  TOWLINE_ASSIGN_OR_RETURN(const auto help, flags.Parse({words_.begin() + 1, words_.end()}));
  if (help.has_value() || !words_.empty()) {
    return absl::InvalidArgumentError("put the whole script of --shell in one pair of quotes");
  }
  words_ = {std::move(script)};
  return absl::OkStatus();
}

absl::StatusOr<JobSpec> TaskFlags::MakeSpec() const {
  if (!names_work()) return absl::InvalidArgumentError("give a command after --, or --handler");
  if (!IsUtf8(handler_)) return absl::InvalidArgumentError("the handler's name must be UTF-8");
  JobSpec spec;
  spec.set_handler(is_command() ? kCommandHandler : handler_);
  spec.set_origin(Here().string());
  if (is_command()) {
    if (!shell_ && IsCommandLine(words_[0])) {
      return absl::InvalidArgumentError(
          absl::StrCat("`", words_[0],
                       "` is no program; give --shell to run it as a script, or drop the quotes"));
    }
    spec.mutable_command()->mutable_argv()->Add(words_.begin(), words_.end());
    spec.mutable_command()->set_folder(spec.origin());
  }
  TOWLINE_RETURN_IF_ERROR(Amend(spec));
  return spec;
}

absl::Status TaskFlags::Amend(JobSpec& spec) const {
  v1::TaskOptions& options = *spec.mutable_options();
  if (retries_.has_value()) options.set_retries(*retries_);
  if (timeout_.has_value()) ToProto(*timeout_, options.mutable_timeout());
  if (at_most_once_) options.set_at_most_once(true);
  if (priority_.has_value()) options.set_priority(*priority_);
  for (const auto& [name, value] : labels_) (*options.mutable_required_labels())[name] = value;
  for (const auto& [name, units] : resources_) (*options.mutable_resources())[name] = units;

  if (spec.has_command()) return AmendCommand(spec);
  if (!shell_ && environment_.empty() && workdir_.empty() && send_.empty() && returns_.empty()) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      "--shell, --env, --workdir, --send and --return are for commands, not for --handler");
}

absl::Status TaskFlags::AmendCommand(JobSpec& spec) const {
  v1::Command& command = *spec.mutable_command();
  if (shell_) command.set_shell(true);
  if (!workdir_.empty()) {
    command.set_folder((Here() / workdir_).string());
    command.set_strict_folder(true);
  }
  for (const std::string& variable : environment_) {
    TOWLINE_RETURN_IF_ERROR(SetVariable(variable, spec));
  }
  if (!returns_.empty()) command.mutable_returns()->Assign(returns_.begin(), returns_.end());
  if (!send_.empty()) {
    spec.mutable_send()->Assign(send_.begin(), send_.end());
    spec.set_origin(Here().string());
  }
  if (spec.send().empty() || spec.origin() == Here().string()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the files of --send are in ", spec.origin(), "; run this there"));
}

void TaskFlags::SetGroupOptions(SubmitOptions& options) const {
  options.keep = keep_;
  if (!durable_) options.durable = false;
}

}  // namespace towline::cli
