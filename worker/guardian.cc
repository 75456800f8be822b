#include "worker/guardian.h"

#include <fcntl.h>
#include <glog/logging.h>
#include <link.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdint>

#include "absl/memory/memory.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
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

// Carries one of a program's streams to its sink.
class OutputPipe {
 public:
  explicit OutputPipe(Guardian::Sink sink) : sink_(sink) {}

  // Returns the end to write to.
  absl::StatusOr<FileDescriptor> Open() {
    std::array<int, 2> ends;
    if (pipe2(ends.data(), O_CLOEXEC) != 0) return SystemError(errno, "cannot create a pipe");
    read_end_ = FileDescriptor(ends[0]);
    return FileDescriptor(ends[1]);
  }

  // -1 after the end of the stream, which poll ignores.
  int fd() const { return read_end_.get(); }

  // Passes on what the pipe holds now, and so never waits for a writer.
  absl::Status Pump() {
    int available = 0;
    if (!read_end_.is_open() || ioctl(fd(), FIONREAD, &available) != 0 || available == 0) {
      read_end_.Close();
      return absl::OkStatus();
    }
    buffer_.resize(available);
    const ssize_t got = read(fd(), buffer_.data(), buffer_.size());
    if (got < 0) return SystemError(errno, "cannot read the command's output");
    return sink_(absl::string_view(buffer_.data(), got));
  }

 private:
  Guardian::Sink sink_;
  FileDescriptor read_end_;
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
    if (!absl::StartsWith(*entry, "TOWLINE_TOKEN=") &&
        !absl::StartsWith(*entry, "TOWLINE_TOKEN_FILE=")) {
      environment.emplace_back(*entry);
    }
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

  // The descriptors that are open here may have any numbers, so /dev/null is moved out of the way.
  TOWLINE_ASSIGN_OR_RETURN(const FileDescriptor opened, OpenFile("/dev/null", O_RDWR));
  const FileDescriptor null(fcntl(opened.get(), F_DUPFD_CLOEXEC, kGuardianSocket + 1));
  if (!null.is_open()) return SystemError(errno, "cannot open /dev/null");

  std::vector<std::string> variables = InheritedEnvironment();
  variables.push_back(absl::StrCat(kGuardianVariable, "=1"));
  std::vector<char*> environment(variables.size() + 1);
  std::ranges::transform(variables, environment.begin(), [](std::string& v) { return v.data(); });
  std::string name = kGuardianName;
  const std::array<char*, 2> argv = {name.data(), nullptr};

  pid_t pid = 0;
  const int error = Spawn("/proc/self/exe", argv.data(), environment.data(),
                          {.files = {{theirs.get(), kGuardianSocket},
                                     {null.get(), STDIN_FILENO},
                                     {null.get(), STDOUT_FILENO},
                                     {null.get(), STDERR_FILENO}},
                           .block_signals = true},
                          pid);
  if (error != 0) return SystemError(error, "cannot start /proc/self/exe to guard commands");
  return absl::WrapUnique(new Guardian(pid, std::move(ours)));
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
  {
    TOWLINE_ASSIGN_OR_RETURN(const FileDescriptor stdout_end, pipes[0].Open());
    TOWLINE_ASSIGN_OR_RETURN(const FileDescriptor stderr_end, pipes[1].Open());
    failed_ = true;  // Until the guardian reports a clean end.
    if (!SendProgram(program, stdout_end.get(), stderr_end.get())) return GuardianDied();
  }
  const std::stop_callback on_stop(stop, [this] { SendStop(); });

  using Kind = GuardianReport::Kind;
  GuardianReport report = {.kind = Kind::kStarted};
  while (report.kind == Kind::kStarted) {
    std::array<pollfd, 3> sources = {{{.fd = pipes[0].fd(), .events = POLLIN},
                                      {.fd = pipes[1].fd(), .events = POLLIN},
                                      {.fd = socket_.get(), .events = POLLIN}}};
    if (poll(sources.data(), sources.size(), -1) < 0) continue;
    for (size_t i = 0; i < pipes.size(); ++i) {
      // After an error the caller destroys this failed guardian, which ends the program.
      if (sources[i].revents != 0) TOWLINE_RETURN_IF_ERROR(pipes[i].Pump());
    }
    const pid_t group = report.value;
    if (sources[2].revents != 0 && !ReceiveBytes(socket_.get(), &report, sizeof(report))) {
      if (group > 0) kill(-group, SIGKILL);
      return GuardianDied();
    }
  }
  for (OutputPipe& pipe : pipes) TOWLINE_RETURN_IF_ERROR(pipe.Pump());

  failed_ = report.kind == Kind::kGaveUp;
  LOG_IF(WARNING, failed_) << "a process that " << program.argv[0] << " started cannot be killed";
  if (report.kind == Kind::kNotStarted) return ProgramEnd{.start_error = report.value};
  return ProgramEnd{.wait_status = report.value};
}

bool Guardian::SendProgram(const Program& program, int stdout_fd, int stderr_fd) const {
  std::string text = program.scratch_folder + '\0';
  for (const std::string& word : program.argv) text.append(word).push_back('\0');
  for (const std::string& word : program.environment) text.append(word).push_back('\0');
  const GuardianOrder order = {GuardianOrder::Kind::kRun, program.argv.size(), text.size()};
  const PassedFiles files = {program.folder.get(), stdout_fd, stderr_fd};
  return SendBytes(socket_.get(), &order, sizeof(order), &files) &&
         SendBytes(socket_.get(), text.data(), text.size());
}

void Guardian::SendStop() const {
  const GuardianOrder order = {.kind = GuardianOrder::Kind::kStop};
  SendBytes(socket_.get(), &order, sizeof(order));  // Run notices if the guardian is gone.
}

}  // namespace towline::internal
