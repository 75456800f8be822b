#include "worker/command.h"

#include <fcntl.h>
#include <sys/wait.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <source_location>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/base/thread_annotations.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "common/file.h"
#include "common/limits.h"
#include "common/status.h"
#include "worker/command_result.h"
#include "worker/guardian.h"
#include "worker/guardian_protocol.h"
#include "worker/spool.h"

namespace towline {
namespace {

using internal::Guardian;
using internal::Program;
using internal::ProgramEnd;
using internal::Spool;

// Linux takes no longer argument.
constexpr size_t kMaxItemBytes = 128 * kKiB - 1;

// A shell's exit codes.
constexpr int kCannotRun = 126;
constexpr int kNotFound = 127;
constexpr int kSignalBase = 128;

absl::Status Validate(const v1::Command& command, const Packet& item) {
  if (command.argv().empty()) {
    return absl::InvalidArgumentError(
        "the task's shared packet must be a towline.v1.Command with an `argv`");
  }
  const auto has_nul = [](const std::string& text) { return absl::StrContains(text, '\0'); };
  if (absl::c_any_of(command.argv(), has_nul) || absl::c_any_of(command.environment(), has_nul) ||
      has_nul(command.folder())) {
    return absl::InvalidArgumentError("a command's words, folder and environment cannot hold NUL");
  }
  for (const std::string& variable : command.environment()) {
    if (const size_t equals = variable.find('='); equals == 0 || equals == std::string::npos) {
      return absl::InvalidArgumentError(
          absl::StrCat("the command's variable `", variable, "` is not NAME=VALUE"));
    }
  }
  if (command.literal()) return absl::OkStatus();
  if (item.has_blob() || item.data().size() > kMaxItemBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("the item is over the ", kMaxItemBytes, " bytes that an argument can have"));
  }
  return has_nul(item.data())
             ? absl::InvalidArgumentError("the item holds a NUL byte, which no argument can")
             : absl::OkStatus();
}

void SetVariable(std::string variable, std::vector<std::string>& environment) {
  const absl::string_view name(variable.data(), variable.find('=') + 1);
  std::erase_if(environment, [&](const std::string& old) { return absl::StartsWith(old, name); });
  environment.push_back(std::move(variable));
}

// Opens a folder that this user may enter: "/." needs that right, which O_PATH alone does not.
absl::StatusOr<FileDescriptor> OpenFolder(const std::string& path) {
  FileDescriptor folder(open((path + "/.").c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  if (!folder.is_open()) return SystemError(errno, absl::StrCat("cannot enter the folder ", path));
  return folder;
}

// Sets `folder` of `program`, and `scratch_folder` if it had to make one.
absl::Status ChooseFolder(const v1::Command& command, Program& program) {
  if (!command.folder().empty()) {
    absl::StatusOr<FileDescriptor> folder = OpenFolder(command.folder());
    if (folder.ok()) {
      program.folder = *std::move(folder);
      return absl::OkStatus();
    }
    // A worker that is out of descriptors may well have the folder.
    if (command.strict_folder() || absl::IsResourceExhausted(folder.status())) {
      return folder.status();
    }
  }
  std::string path = absl::StrCat(internal::TemporaryFolder(), "/towline-task-XXXXXX");
  if (mkdtemp(path.data()) == nullptr) {
    return SystemError(errno, absl::StrCat("cannot create a scratch folder in ",
                                           internal::TemporaryFolder(), " (the worker's TMPDIR)"));
  }
  program.scratch_folder = path;
  TOWLINE_ASSIGN_OR_RETURN(program.folder, OpenFolder(path));
  return absl::OkStatus();
}

std::vector<std::string> MakeEnvironment(const v1::Command& command, const std::string& folder,
                                         const TaskContext& context) {
  std::vector<std::string> environment = internal::InheritedEnvironment();
  if (absl::StartsWith(folder, "/")) SetVariable("PWD=" + folder, environment);
  for (const std::string& variable : command.environment()) SetVariable(variable, environment);
  SetVariable(absl::StrCat("TOWLINE_INDEX=", context.index()), environment);
  SetVariable(absl::StrCat("TOWLINE_ATTEMPT=", context.attempt()), environment);
  return environment;
}

// Fills in the exit code and the signal, and returns what went wrong, or "".
std::string Interpret(const ProgramEnd& end, const std::string& program,
                      v1::CommandResult& result) {
  const auto name = [&program] { return QuoteCommand({program}); };
  if (end.start_error != 0) {
    result.set_exit_code(end.start_error == ENOENT ? kNotFound : kCannotRun);
    if (end.start_error == ENOENT && !absl::StrContains(program, '/')) {
      return absl::StrCat("command not found: ", name());
    }
    return absl::StrCat(SystemError(end.start_error, "cannot run " + name()).message(),
                        end.start_error == ENOEXEC ? " (a script needs a #! line)" : "");
  }
  if (WIFSIGNALED(end.wait_status)) {
    const int signal = WTERMSIG(end.wait_status);
    result.set_signal(signal);
    result.set_exit_code(kSignalBase + signal);
    const char* meaning = sigdescr_np(signal);
    return absl::StrCat(name(), " was ended by signal ", signal, " (",
                        meaning == nullptr ? "unnamed" : meaning, ")");
  }
  result.set_exit_code(WEXITSTATUS(end.wait_status));
  if (result.exit_code() == 0) return "";
  return absl::StrCat(name(), " ended with exit code ", result.exit_code());
}

// The handler. It keeps a guardian for each command that has run at once. Thread-safe.
class CommandRunner {
 public:
  absl::Status Run(TaskContext& context);

 private:
  absl::StatusOr<ProgramEnd> RunProgram(const Program& program, const TaskContext& context,
                                        Spool& stdout_data, Spool& stderr_data);
  absl::StatusOr<std::unique_ptr<Guardian>> TakeGuardian();

  absl::Mutex mutex_;
  std::vector<std::unique_ptr<Guardian>> idle_guardians_ ABSL_GUARDED_BY(mutex_);
};

absl::Status CommandRunner::Run(TaskContext& context) {
  const absl::StatusOr<v1::Command> command = FromPacket<v1::Command>(context.shared());
  if (!command.ok()) return WithContext(command.status(), "bad shared packet");
  TOWLINE_RETURN_IF_ERROR(Validate(*command, context.input()));

  Program program;
  const absl::Cleanup remove_scratch = [&program] {
    if (!program.scratch_folder.empty()) internal::RemoveTree(program.scratch_folder);
  };
  TOWLINE_RETURN_IF_ERROR(ChooseFolder(*command, program));
  const bool in_scratch = !program.scratch_folder.empty();
  program.argv = ExpandCommand(*command, context.input().data(), context.index(), context.slot());
  program.environment =
      MakeEnvironment(*command, in_scratch ? program.scratch_folder : command->folder(), context);

  Spool stdout_data;
  Spool stderr_data;
  TOWLINE_ASSIGN_OR_RETURN(const ProgramEnd end,
                           RunProgram(program, context, stdout_data, stderr_data));
  v1::CommandResult result;
  std::string trouble = Interpret(end, program.argv[0], result);
  TOWLINE_RETURN_IF_ERROR(WithContext(
      internal::WriteCommandResult(result, std::move(stdout_data), std::move(stderr_data), context),
      "cannot store the command's output"));
  if (trouble.empty()) return absl::OkStatus();
  if (in_scratch) {
    absl::StrAppend(&trouble, "; it ran in a scratch folder",
                    command->folder().empty() ? "" : ", as the worker cannot enter ",
                    command->folder());
  }
  return absl::UnknownError(trouble);
}

absl::StatusOr<ProgramEnd> CommandRunner::RunProgram(const Program& program,
                                                     const TaskContext& context, Spool& stdout_data,
                                                     Spool& stderr_data) {
  TOWLINE_ASSIGN_OR_RETURN(std::unique_ptr<Guardian> guardian, TakeGuardian());
  TOWLINE_ASSIGN_OR_RETURN(const ProgramEnd end,
                           guardian->Run(
                               program, context.stop_token(),
                               [&](absl::string_view piece) { return stdout_data.Append(piece); },
                               [&](absl::string_view piece) { return stderr_data.Append(piece); }));
  const absl::MutexLock lock(&mutex_);
  idle_guardians_.push_back(std::move(guardian));
  return end;
}

absl::StatusOr<std::unique_ptr<Guardian>> CommandRunner::TakeGuardian() {
  std::unique_ptr<Guardian> guardian;
  if (const absl::MutexLock lock(&mutex_); !idle_guardians_.empty()) {
    guardian = std::move(idle_guardians_.back());
    idle_guardians_.pop_back();
  }
  if (guardian != nullptr && guardian->usable()) return guardian;
  return Guardian::Start();
}

}  // namespace

absl::Status HandleCommands(Worker& worker) {
  return worker.Register(
      kCommandHandler,
      [runner = std::make_shared<CommandRunner>()](TaskContext& context) {
        return runner->Run(context);
      },
      {.stream_input = true}, std::source_location::current(), /*reserved=*/true);
}

}  // namespace towline
