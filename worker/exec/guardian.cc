#include "worker/exec/guardian.h"

#include <fcntl.h>
#include <glog/logging.h>
#include <link.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstring>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "common/endpoint.h"
#include "common/spawn.h"
#include "common/status.h"
#include "worker/exec/guardian_protocol.h"
#include "worker/machine/monotonic.h"

namespace towline::internal {
namespace {

// A guardian that has spoken as recently as this is not asked for news.
constexpr absl::Duration kFreshAnswer = absl::Milliseconds(1);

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

// Carries one of a program's streams to its sink. Both ends stay open here, as it is the guardian
// who tells when the stream is over, and a hang-up before that would be a wake-up for nothing.
class OutputPipe {
 public:
  explicit OutputPipe(Guardian::Sink sink) : sink_(sink) {}

  absl::Status Open() {
    TOWLINE_ASSIGN_OR_RETURN(pipe_, MakePipe());
    return absl::OkStatus();
  }

  int read_end() const { return pipe_.read_end.get(); }
  int write_end() const { return pipe_.write_end.get(); }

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
  Pipe pipe_;
  std::string buffer_;
};

absl::Status GuardianDied() {
  return absl::InternalError(
      absl::StrCat("the worker's process `", kGuardianName, "`, which ran the command, has died"));
}

}  // namespace

std::vector<std::string> InheritedEnvironment() {
  std::vector<std::string> environment = EnvironmentWith({});
  std::erase_if(environment, IsSecretVariable);
  return environment;
}

absl::StatusOr<std::unique_ptr<Guardian>> Guardian::Start(const rlimit& open_files) {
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
  SpawnOptions options = {
      .program = "/proc/self/exe",
      .argv = {kGuardianName},
      .environment = InheritedEnvironment(),
      .files = {null.get(), null.get(), null.get(), theirs.get(), program_id.get()},
      .leads_group = true,
      .blocks_signals = true};
  options.environment.push_back(absl::StrCat(kGuardianVariable, "=1"));
  const absl::StatusOr<pid_t> pid = Spawn(std::move(options));
  if (!pid.ok()) return WithContext(pid.status(), "there is no process to guard commands");
  prlimit(*pid, RLIMIT_NOFILE, &open_files, nullptr);  // If it has died, Run says so.
  return absl::WrapUnique(new Guardian(*pid, std::move(ours), std::move(program_id)));
}

Guardian::~Guardian() {
  shutdown(socket_.get(), SHUT_RDWR);
  while (waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

bool Guardian::usable() const {
  // Between runs a guardian says nothing, so only its death makes the socket readable.
  pollfd socket = {.fd = socket_.get(), .events = POLLIN};
  return !failed_ && !signalled_ && poll(&socket, 1, 0) == 0;
}

absl::StatusOr<ProgramEnd> Guardian::Run(const Program& program, const std::stop_token& stop,
                                         Sink on_stdout, Sink on_stderr) {
  may_have_started_ = false;
  std::array<OutputPipe, 2> pipes = {OutputPipe(on_stdout), OutputPipe(on_stderr)};
  for (OutputPipe& pipe : pipes) TOWLINE_RETURN_IF_ERROR(pipe.Open());
  may_have_started_ = true;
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

  signalled_ = report.was_signalled != 0;
  last_heard_ = MonotonicNow();
  failed_ = report.kind == Kind::kGaveUp;
  LOG_IF(WARNING, failed_) << "a process that " << program.argv[0] << " started cannot be killed";
  may_have_started_ = report.kind != Kind::kNotStarted;
  if (!may_have_started_) return ProgramEnd{.start_error = report.value};
  return ProgramEnd{.wait_status = report.value};
}

bool Guardian::WasSignalled() {
  if (signalled_ || failed_ || MonotonicNow() - last_heard_ < kFreshAnswer) return signalled_;
  const GuardianOrder order = {.kind = GuardianOrder::Kind::kAsk};
  failed_ = !SendBytes(socket_.get(), &order, sizeof(order)) ||
            !ReceiveBytes(socket_.get(), &signalled_, sizeof(signalled_));
  last_heard_ = MonotonicNow();
  return signalled_;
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
