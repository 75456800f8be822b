#include "worker/command.h"

#include <sys/wait.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <source_location>
#include <string>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/base/thread_annotations.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "client/command/encoding.h"
#include "client/command/files.h"
#include "common/file.h"
#include "common/limits.h"
#include "common/process/guardian.h"
#include "common/status.h"
#include "common/time.h"
#include "worker/exec/file_watch.h"
#include "worker/exec/live_output.h"
#include "worker/exec/output.h"
#include "worker/exec/piped_run.h"
#include "worker/exec/room.h"
#include "worker/exec/task_folder.h"

namespace towline {
namespace {

using internal::CommandOutput;
using internal::Guardian;
using internal::LiveOutput;
using internal::Program;
using internal::ProgramEnd;
using internal::TaskFolder;

// A larger result goes from its files straight into a blob.
constexpr size_t kMaxInlineResultBytes = 2 * kMiB;

// A shell's exit codes.
constexpr int kCannotRun = 126;
constexpr int kNotFound = 127;

// Gives each variable that has only a name the value of that secret.
absl::Status FillInSecrets(const TaskContext& context, v1::Command& command) {
  for (std::string& variable : *command.mutable_environment()) {
    if (absl::StrContains(variable, '=')) continue;
    const auto secret = context.secrets().find(variable);
    if (secret == context.secrets().end()) {
      return absl::InvalidArgumentError(
          absl::StrCat("the command's variable `", variable,
                       "` is not NAME=VALUE, and the task has no such secret (an older coordinator "
                       "passes none on)"));
    }
    absl::StrAppend(&variable, "=", secret->second);
  }
  return absl::OkStatus();
}

absl::Status Validate(const v1::Command& command) {
  if (command.argv().empty()) {
    return absl::InvalidArgumentError(
        "the task's shared packet must be a towline.v1.Command with an `argv`");
  }
  const auto has_nul = [](const std::string& text) { return absl::StrContains(text, '\0'); };
  if (absl::c_any_of(command.argv(), has_nul) || absl::c_any_of(command.environment(), has_nul) ||
      has_nul(command.folder())) {
    return absl::InvalidArgumentError("a command's words, folder and environment cannot hold NUL");
  }
  const auto lacks_name = [](const std::string& variable) { return variable.starts_with('='); };
  if (absl::c_any_of(command.environment(), lacks_name)) {
    return absl::InvalidArgumentError("a variable of the command has no name");
  }
  return absl::OkStatus();
}

// A view comes from the store's folder or the machine's cache, so it is not fetched for each task.
absl::Status ReadShared(TaskContext& context, Blobs::Sink sink) {
  if (!context.shared().has_blob()) return sink(context.shared().data());
  const absl::StatusOr<BlobView> view = context.client().blobs().View(
      context.shared().blob(), {.abandoned = [&context] { return context.cancelled(); }});
  TOWLINE_RETURN_IF_ERROR(WithContext(view.status(), "cannot fetch the command's files"));
  // Reading the file, and not its mapping, keeps the worker's resident memory small.
  const int fd = view->fd();
  if (fd < 0) return SystemError(errno, "cannot open the command's files");
  for (size_t offset = 0; offset < view->data().size(); offset += kMiB) {
    if (context.cancelled()) return absl::CancelledError("the task was told to stop");
    TOWLINE_ASSIGN_OR_RETURN(const std::string piece, ReadAt(fd, offset, kMiB));
    TOWLINE_RETURN_IF_ERROR(sink(piece));
  }
  return absl::OkStatus();
}

absl::StatusOr<CommandItem> ReadInput(TaskContext& context, TaskFolder& folder) {
  if (!IsCommandInput(context.input())) {
    if (context.input().blob().stands_in()) {
      TOWLINE_RETURN_IF_ERROR(context.client().blobs().Inflate(context.input()));
    }
    if (!context.input().has_blob()) return CommandItem{.text = context.input().data()};
    return absl::InvalidArgumentError("the item is far over the size that an argument can have");
  }
  v1::CommandInput input;
  TOWLINE_RETURN_IF_ERROR(
      ReadParcel([&](Blobs::Sink sink) { return context.ReadInput(sink); }, input, folder.sinks()));
  return ToItem(std::move(input));
}

void SetVariable(std::string variable, std::vector<std::string>& environment) {
  const absl::string_view name(variable.data(), variable.find('=') + 1);
  std::erase_if(environment, [&](const std::string& old) { return absl::StartsWith(old, name); });
  environment.push_back(std::move(variable));
}

std::vector<std::string> MakeEnvironment(const v1::Command& command, const std::string& folder,
                                         const GpuPool::Lease& gpus, const TaskContext& context) {
  std::vector<std::string> environment = internal::InheritedEnvironment();
  if (absl::StartsWith(folder, "/")) SetVariable("PWD=" + folder, environment);
  for (const std::string& variable : command.environment()) SetVariable(variable, environment);
  SetVariable(absl::StrCat("TOWLINE_INDEX=", context.index()), environment);
  SetVariable(absl::StrCat("TOWLINE_ATTEMPT=", context.attempt()), environment);
  for (const auto& [name, value] : gpus->variables) {
    SetVariable(absl::StrCat(name, "=", value), environment);
  }
  return environment;
}

// Fills in the exit code and the signal, and returns what went wrong, or "".
std::string Interpret(const ProgramEnd& end, const v1::Command& command, const std::string& program,
                      v1::CommandResult& result) {
  const auto name = [&] {
    return command.shell() && end.start_error == 0 ? "the script" : QuoteCommand({program});
  };
  if (end.start_error != 0) {
    result.set_exit_code(end.start_error == ENOENT ? kNotFound : kCannotRun);
    const char* hint = end.start_error == ENOEXEC ? " (a script needs a #! line)" : "";
    if (end.start_error == ENOENT && absl::StrContains(program, ' ')) {
      hint = " (a whole command line needs a shell, as with --shell)";
    }
    if (end.start_error == ENOENT && !absl::StrContains(program, '/')) {
      return absl::StrCat("command not found: ", name(), hint);
    }
    return absl::StrCat(SystemError(end.start_error, "cannot run " + name()).message(), hint);
  }
  if (WIFSIGNALED(end.wait_status)) {
    const int signal = WTERMSIG(end.wait_status);
    result.set_signal(signal);
    result.set_exit_code(internal::kSignalBase + signal);
    const char* meaning = sigdescr_np(signal);
    return absl::StrCat(name(), " was ended by signal ", signal, " (",
                        meaning == nullptr ? "unnamed" : meaning, ")");
  }
  result.set_exit_code(WEXITSTATUS(end.wait_status));
  if (result.exit_code() == 0) return "";
  return absl::StrCat(name(), " ended with exit code ", result.exit_code());
}

absl::Status SetOutput(const Parcel& parcel, TaskContext& context) {
  TOWLINE_ASSIGN_OR_RETURN(context.output(), parcel.MakePacket(kMaxInlineResultBytes));
  if (parcel.size_bytes() <= kMaxInlineResultBytes) return absl::OkStatus();
  return context.UploadOutput(
      [&parcel](uint64_t offset, size_t max_bytes) { return parcel.Read(offset, max_bytes); });
}

// The handler. It keeps a guardian for each command that has run at once. Thread-safe.
class CommandRunner {
 public:
  CommandRunner(Endpoint endpoint, Gpus gpus, const rlimit& open_files)
      : open_files_(open_files), gpus_(std::move(gpus)), live_(std::move(endpoint)) {}

  absl::Status Handle(TaskContext& context);

 private:
  // Sets `started` once the program may have done something.
  absl::Status Run(TaskContext& context, bool& started);

  // `live` can be null.
  absl::StatusOr<ProgramEnd> RunProgram(const v1::Command& command, TaskContext& context,
                                        const std::string& folder, Program& program,
                                        CommandOutput& output, LiveOutput::Run* live,
                                        bool& started);
  absl::StatusOr<std::unique_ptr<Guardian>> TakeGuardian();

  const rlimit open_files_;
  GpuPool gpus_;
  LiveOutput live_;
  FolderCache folder_digests_;

  absl::Mutex start_mutex_;  // Starting a guardian takes many descriptors for a moment.
  absl::Mutex mutex_;
  std::vector<std::unique_ptr<Guardian>> idle_guardians_ ABSL_GUARDED_BY(mutex_);
};

absl::Status CommandRunner::Handle(TaskContext& context) {
  bool started = false;
  const absl::Status status = Run(context, started);
  if (status.ok()) return absl::OkStatus();
  if (!started && internal::IsShortage(status)) {
    context.Postpone(status);
    const absl::MutexLock lock(&mutex_);
    idle_guardians_.clear();  // They may hold what is missing.
  }
  // A status code or a place in this file would tell a command's user nothing.
  return absl::UnknownError(status.message());
}

absl::Status CommandRunner::Run(TaskContext& context, bool& started) {
  TaskFolder folder;
  v1::Command command;
  TOWLINE_RETURN_IF_ERROR(ReadParcel([&](Blobs::Sink sink) { return ReadShared(context, sink); },
                                     command, folder.sinks()));
  TOWLINE_RETURN_IF_ERROR(FillInSecrets(context, command));
  TOWLINE_RETURN_IF_ERROR(Validate(command));
  TOWLINE_ASSIGN_OR_RETURN(const CommandItem item,
                           command.literal() ? CommandItem() : ReadInput(context, folder));
  const Bindings bindings = {item, context.index(), context.slot()};
  TOWLINE_ASSIGN_OR_RETURN(const std::vector<std::string> returns,
                           ExpandReturns(command, bindings));

  Program program = {.gentle = true};
  TOWLINE_ASSIGN_OR_RETURN(program.argv, ExpandCommand(command, bindings));
  TOWLINE_ASSIGN_OR_RETURN(program.folder, folder.Open(command, returns));
  if (folder.is_scratch()) program.scratch_folder = folder.path();

  const FileWatch watch(command, bindings, program.argv, returns,
                        folder.is_scratch() ? "" : folder.path(), folder_digests_);
  const absl::Time request_time =
      context.input().has_timestamp() ? FromProto(context.input().timestamp()) : absl::Now();
  CommandOutput output;
  LiveOutput::Run live(live_, context);
  TOWLINE_ASSIGN_OR_RETURN(const ProgramEnd end,
                           RunProgram(command, context, folder.path(), program, output,
                                      command.no_live_output() ? nullptr : &live, started));
  v1::CommandResult result;
  result.set_run_id(live.End());
  watch.Report(result);
  if (!returns.empty()) {
    ToProto(request_time, result.mutable_request_time());
    ToProto(absl::Now(), result.mutable_end_time());
    const auto& metadata = context.input().metadata();
    if (metadata.contains(kPlacesKey)) result.set_request_places(metadata.at(kPlacesKey));
  }
  std::string trouble = Interpret(end, command, program.argv[0], result);
  Parcel parcel = output.MakeParcel(result);
  for (const std::string& path : returns) {
    if (!trouble.empty() || context.cancelled()) break;
    const absl::Status added = AddFiles(absl::StrCat(folder.path(), "/", path), path, parcel);
    if (added.ok()) continue;
    trouble = absl::IsNotFound(added) && !folder.Has(path)
                  ? absl::StrCat("the command did not make ", QuoteCommand({path}))
                  : absl::StrCat("cannot return ", added.message());
    parcel = output.MakeParcel(result);
  }
  TOWLINE_RETURN_IF_ERROR(
      WithContext(SetOutput(parcel, context), "cannot store the command's output"));
  if (!trouble.empty()) return absl::UnknownError(trouble + folder.Explain(command));
  live.Succeed();
  return absl::OkStatus();
}

absl::StatusOr<ProgramEnd> CommandRunner::RunProgram(const v1::Command& command,
                                                     TaskContext& context,
                                                     const std::string& folder, Program& program,
                                                     CommandOutput& output, LiveOutput::Run* live,
                                                     bool& started) {
  // The lease outlives the guardian, which waits for the program's processes if the run fails.
  const auto held = context.resources().find(kGpuResource);
  TOWLINE_ASSIGN_OR_RETURN(
      const GpuPool::Lease gpus,
      gpus_.Take(held == context.resources().end() ? 0 : held->second, context.stop_token()));
  program.environment = MakeEnvironment(command, folder, gpus, context);

  const auto into = [live, &output](v1::OutputStream stream) {
    return [live, &output, stream](absl::string_view piece) {
      if (live != nullptr) live->Append(stream, piece);
      return output.Append(stream, piece);
    };
  };

  TOWLINE_ASSIGN_OR_RETURN(std::unique_ptr<Guardian> guardian, TakeGuardian());
  const absl::StatusOr<ProgramEnd> end =
      internal::RunPiped(*guardian, program, context.stop_token(), into(v1::OUTPUT_STREAM_STDOUT),
                         into(v1::OUTPUT_STREAM_STDERR), started);
  TOWLINE_RETURN_IF_ERROR(end.status());
  if (const int error = end->start_error; error != 0) {
    absl::Status refusal = SystemError(error, "cannot start " + QuoteCommand({program.argv[0]}));
    if (internal::IsShortage(refusal)) return refusal;
  }

  // The guardian stays with the task for as long as it may be asked.
  const std::shared_ptr<Guardian> witness(guardian.release(), [this](Guardian* idle) {
    const absl::MutexLock lock(&mutex_);
    idle_guardians_.emplace_back(idle);
  });
  context.WatchForShutdown(
      [witness, killed = end->ByShutdownSignal()] { return killed || witness->WasSignalled(); });
  return *end;
}

absl::StatusOr<std::unique_ptr<Guardian>> CommandRunner::TakeGuardian() {
  std::unique_ptr<Guardian> guardian;
  if (const absl::MutexLock lock(&mutex_); !idle_guardians_.empty()) {
    guardian = std::move(idle_guardians_.back());
    idle_guardians_.pop_back();
  }
  if (guardian != nullptr && guardian->usable()) return guardian;
  const absl::MutexLock lock(&start_mutex_);
  return Guardian::Start(open_files_);
}

}  // namespace

absl::Status HandleCommands(Worker& worker, Gpus gpus) {
  TOWLINE_ASSIGN_OR_RETURN(const internal::CommandRoom room, internal::MakeRoomForCommands());
  worker.LimitSlots(room.commands, room.reason);
  return worker.Register(
      kCommandHandler,
      [runner =
           std::make_shared<CommandRunner>(worker.endpoint(), std::move(gpus), room.open_files)](
          TaskContext& context) { return runner->Handle(context); },
      {.stream_input = true, .stream_shared = true, .gather_outcomes = true},
      std::source_location(),
      /*reserved=*/true);
}

}  // namespace towline
