#include "worker/guardian.h"

#include <fcntl.h>
#include <glog/logging.h>
#include <link.h>
#include <poll.h>
#include <spawn.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "absl/memory/memory.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "common/endpoint.h"
#include "common/status.h"
#include "worker/guardian_protocol.h"

namespace towline::internal {
namespace {

// Whether this code is in the program's own file, so that starting that file again reaches it.
bool IsInMainProgram() {
  const auto search_first_object = [](dl_phdr_info* object, size_t /*size*/, void* /*unused*/) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(&IsInMainProgram) - object->dlpi_addr;
    for (const auto& segment : absl::MakeSpan(object->dlpi_phdr, object->dlpi_phnum)) {
      if (segment.p_type == PT_LOAD && address - segment.p_vaddr < segment.p_memsz) return 1;
    }
    return -1;
  };
  return dl_iterate_phdr(search_first_object, nullptr) == 1;
}

// Starts a guardian process with `files` as its descriptors from 0, in a process group of its own,
// with default dispositions and every signal blocked. Returns 0 or an errno.
int SpawnGuardian(absl::Span<const int> files, pid_t& pid) {
  std::vector<std::string> variables = InheritedEnvironment();
  variables.push_back(absl::StrCat(kGuardianVariable, "=1"));
  std::vector<char*> environment(variables.size() + 1);
  std::ranges::transform(variables, environment.begin(), [](std::string& v) { return v.data(); });
  std::string name = kGuardianName;
  const std::array<char*, 2> argv = {name.data(), nullptr};

  posix_spawnattr_t attributes;
  posix_spawn_file_actions_t actions;
  posix_spawnattr_init(&attributes);
  posix_spawn_file_actions_init(&actions);
  const absl::Cleanup destroy = [&] {
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
  };

  // Unlike sigfillset, this includes libc's own two signals, which the child would else ignore.
  sigset_t all;
  std::memset(&all, 0xFF, sizeof(all));
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setsigmask(&attributes, &all);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETPGROUP);

  // Our descriptors may have any numbers, so they are first moved out of the way.
  const int count = static_cast<int>(files.size());
  std::vector<FileDescriptor> moved;
  for (int number = 0; number < count; ++number) {
    moved.emplace_back(fcntl(files[number], F_DUPFD_CLOEXEC, count));
    if (!moved.back().is_open()) return errno;
    const int error = posix_spawn_file_actions_adddup2(&actions, moved.back().get(), number);
    if (error != 0) return error;
  }
  const int error = posix_spawn_file_actions_addclosefrom_np(&actions, count);
  if (error != 0) return error;
  return posix_spawn(&pid, "/proc/self/exe", &actions, &attributes, argv.data(),
                     environment.data());
}

// Carries one of a program's streams to its sink. Both ends stay open here, as it is the guardian
// who tells when the stream is over, and a hang-up before that would be a wake-up for nothing.
class OutputPipe {
 public:
  explicit OutputPipe(Guardian::Sink sink) : sink_(sink) {}

  absl::Status Open() {
    std::array<int, 2> ends;
    if (pipe2(ends.data(), O_CLOEXEC) != 0) return SystemError(errno, "cannot create a pipe");
    read_end_ = FileDescriptor(ends[0]);
    write_end_ = FileDescriptor(ends[1]);
    return absl::OkStatus();
  }

  int read_end() const { return read_end_.get(); }
  int write_end() const { return write_end_.get(); }

  // Passes on what the pipe holds now, and so never waits for a writer.
  absl::Status Pump() {
    int available = 0;
    if (ioctl(read_end(), FIONREAD, &available) == 0 && available == 0) return absl::OkStatus();
    buffer_.resize(available);
    const ssize_t got = available == 0 ? -1 : read(read_end(), buffer_.data(), buffer_.size());
    if (got < 0) return SystemError(errno, "cannot read the command's output");
    return sink_(absl::string_view(buffer_.data(), got));
  }

 private:
  Guardian::Sink sink_;
  FileDescriptor read_end_;
  FileDescriptor write_end_;
  std::string buffer_;
};

absl::Status GuardianDied() {
  return absl::InternalError(
      absl::StrCat("the worker's process `", kGuardianName, "`, which ran the command, has died"));
}

}  // namespace

std::vector<std::string> InheritedEnvironment() {
  std::vector<std::string> environment;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (!IsSecretVariable(*entry)) environment.emplace_back(*entry);
  }
  return environment;
}

absl::StatusOr<std::unique_ptr<Guardian>> Guardian::Start() {
  if (!IsInMainProgram()) {
    return absl::FailedPreconditionError(
        "to run commands, link the command runner into the program, not into a shared library");
  }
  std::array<int, 2> ends;
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return SystemError(errno, "cannot create a socket");
  }
  FileDescriptor ours(ends[0]);
  const FileDescriptor theirs(ends[1]);

  TOWLINE_ASSIGN_OR_RETURN(const FileDescriptor null, OpenFile("/dev/null", O_RDWR));
  FileDescriptor program_id(memfd_create(kGuardianName, MFD_CLOEXEC));
  if (!program_id.is_open() || ftruncate(program_id.get(), sizeof(pid_t)) != 0) {
    return SystemError(errno, "cannot create a file in memory");
  }

  static_assert(kGuardianSocket == 3 && kProgramIdFile == 4);
  pid_t pid = 0;
  const int error =
      SpawnGuardian({null.get(), null.get(), null.get(), theirs.get(), program_id.get()}, pid);
  if (error != 0) return SystemError(error, "cannot start /proc/self/exe to guard commands");
  return absl::WrapUnique(new Guardian(pid, std::move(ours), std::move(program_id)));
}

Guardian::~Guardian() {
  shutdown(socket_.get(), SHUT_RDWR);
  while (waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

bool Guardian::usable() const {
  // Between runs a guardian says nothing, so only its death makes the socket readable.
  pollfd socket = {.fd = socket_.get(), .events = POLLIN};
  return !failed_ && poll(&socket, 1, 0) == 0;
}

absl::StatusOr<ProgramEnd> Guardian::Run(const Program& program, const std::stop_token& stop,
                                         Sink on_stdout, Sink on_stderr) {
  std::array<OutputPipe, 2> pipes = {OutputPipe(on_stdout), OutputPipe(on_stderr)};
  for (OutputPipe& pipe : pipes) TOWLINE_RETURN_IF_ERROR(pipe.Open());
  failed_ = true;  // Until the guardian reports a clean end.
  if (!SendProgram(program, pipes[0].write_end(), pipes[1].write_end())) return GuardianDied();
  const std::stop_callback on_stop(stop, [this] { SendStop(); });

  std::array<pollfd, 3> sources = {{{.fd = pipes[0].read_end(), .events = POLLIN},
                                    {.fd = pipes[1].read_end(), .events = POLLIN},
                                    {.fd = socket_.get(), .events = POLLIN}}};
  while (sources[2].revents == 0) {
    if (poll(sources.data(), sources.size(), -1) < 0) continue;
    for (size_t i = 0; i < pipes.size(); ++i) {
      // After an error the caller destroys this failed guardian, which ends the program.
      if (sources[i].revents != 0) TOWLINE_RETURN_IF_ERROR(pipes[i].Pump());
    }
  }
  using Kind = GuardianReport::Kind;
  GuardianReport report;
  if (!ReceiveBytes(socket_.get(), &report, sizeof(report))) {
    KillProgramGroup();
    return GuardianDied();
  }
  for (OutputPipe& pipe : pipes) TOWLINE_RETURN_IF_ERROR(pipe.Pump());

  failed_ = report.kind == Kind::kGaveUp;
  LOG_IF(WARNING, failed_) << "a process that " << program.argv[0] << " started cannot be killed";
  if (report.kind == Kind::kNotStarted) return ProgramEnd{.start_error = report.value};
  return ProgramEnd{.wait_status = report.value};
}

bool Guardian::SendProgram(const Program& program, int stdout_fd, int stderr_fd) const {
  // One message, so that the guardian wakes once.
  std::string bytes = std::string(sizeof(GuardianOrder), '\0') + program.scratch_folder + '\0';
  for (const std::string& word : program.argv) bytes.append(word).push_back('\0');
  for (const std::string& word : program.environment) bytes.append(word).push_back('\0');
  const GuardianOrder order = {GuardianOrder::Kind::kRun, program.argv.size(),
                               bytes.size() - sizeof(GuardianOrder)};
  std::memcpy(bytes.data(), &order, sizeof(order));
  const PassedFiles files = {program.folder.get(), stdout_fd, stderr_fd};
  return SendBytes(socket_.get(), bytes.data(), bytes.size(), &files);
}

void Guardian::KillProgramGroup() const {
  pid_t group = 0;
  if (pread(program_id_.get(), &group, sizeof(group), 0) == sizeof(group) && group > 1) {
    kill(-group, SIGKILL);
  }
}

void Guardian::SendStop() const {
  const GuardianOrder order = {.kind = GuardianOrder::Kind::kStop};
  SendBytes(socket_.get(), &order, sizeof(order));  // Run notices if the guardian is gone.
}

}  // namespace towline::internal
