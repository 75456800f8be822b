#include "common/process/guardian.h"

#include <fcntl.h>
#include <glog/logging.h>
#include <link.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstring>

#include "absl/algorithm/container.h"
#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "common/endpoint.h"
#include "common/program.h"
#include "common/spawn.h"
#include "common/status.h"

namespace towline::internal {
namespace {

// A guardian that has spoken as recently as this is not asked for news.
constexpr std::chrono::milliseconds kFreshAnswer(1);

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

uint32_t IgnoredSignals() {
  uint32_t ignored = 0;
  for (const int number : kShutdownSignals) {
    if (IsIgnored(number)) ignored |= 1U << number;
  }
  return ignored;
}

absl::Status GuardianDied() {
  return absl::InternalError(
      absl::StrCat("the process `", kGuardianName, "`, which ran the program, has died"));
}

}  // namespace

std::vector<std::string> InheritedEnvironment(const std::map<std::string, std::string>& changes) {
  std::vector<std::string> environment = EnvironmentWith(changes);
  std::erase_if(environment, IsSecretVariable);
  return environment;
}

rlimit MakeRoomForGuardians() {
  static const rlimit kOriginal = [] {
    rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &limit);
    return limit;
  }();
  RaiseOpenFileLimit();
  return kOriginal;
}

bool ProgramEnd::ByShutdownSignal() const {
  return absl::c_linear_search(kShutdownSignals, WIFSIGNALED(wait_status)
                                                     ? WTERMSIG(wait_status)
                                                     : WEXITSTATUS(wait_status) - kSignalBase);
}

std::string DescribeEnd(int wait_status) {
  if (WIFEXITED(wait_status)) return absl::StrCat("exited with status ", WEXITSTATUS(wait_status));
  const int number = WTERMSIG(wait_status);
  const char* name = sigabbrev_np(number);
  if (name == nullptr) return absl::StrCat("was killed by signal ", number);
  return absl::StrCat("was killed by SIG", name, number == SIGKILL ? " (out of memory?)" : "");
}

absl::StatusOr<std::unique_ptr<Guardian>> Guardian::Start(const std::optional<rlimit>& open_files) {
  if (!IsInMainProgram()) {
    return absl::FailedPreconditionError(
        "to run other programs, link Towline into the program, not into a shared library");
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
  if (!pid.ok()) return WithContext(pid.status(), "there is no process to guard programs");
  if (open_files.has_value()) prlimit(*pid, RLIMIT_NOFILE, &*open_files, nullptr);
  return absl::WrapUnique(new Guardian(*pid, std::move(ours), std::move(program_id)));
}

Guardian::~Guardian() {
  shutdown(socket_.get(), SHUT_RDWR);
  while (waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

bool Guardian::usable() const {
  // Between programs a guardian says nothing, so only its death makes the socket readable.
  pollfd socket = {.fd = socket_.get(), .events = POLLIN};
  return vacant_ && !signalled_ && poll(&socket, 1, 0) == 0;
}

absl::Status Guardian::Launch(const Program& program) {
  CHECK_LE(program.files.size(), kMaxProgramFiles);
  vacant_ = false;

  // One message, so that the guardian wakes once.
  std::string bytes = std::string(sizeof(GuardianOrder), '\0') + program.scratch_folder + '\0';
  for (const std::string& word : program.argv) bytes.append(word).push_back('\0');
  for (const std::string& word : program.environment) bytes.append(word).push_back('\0');
  const GuardianOrder order = {.kind = GuardianOrder::Kind::kLaunch,
                               .has_folder = program.folder.is_open(),
                               .gentle = program.gentle,
                               .blocks_interrupt = program.blocks_interrupt,
                               .ignored_signals = program.blocks_interrupt ? IgnoredSignals() : 0,
                               .argument_count = static_cast<uint32_t>(program.argv.size()),
                               .text_bytes = bytes.size() - sizeof(GuardianOrder)};
  std::memcpy(bytes.data(), &order, sizeof(order));
  std::vector<int> files = program.files;
  if (order.has_folder) files.push_back(program.folder.get());
  if (SendBytes(socket_.get(), bytes.data(), bytes.size(), files)) return absl::OkStatus();
  return errno == EPIPE ? GuardianDied() : SystemError(errno, "cannot pass a program its files");
}

void Guardian::Signal(int number, Reach reach) const {
  using Kind = GuardianOrder::Kind;
  Send({.kind = reach == Reach::kGroup ? Kind::kSignalGroup : Kind::kSignal, .signal = number});
}

void Guardian::Stop() const { Send({.kind = GuardianOrder::Kind::kStop}); }

absl::StatusOr<ProgramEnd> Guardian::Wait() {
  if (!end_.has_value()) Receive();
  const std::optional<GuardianReport> end = std::exchange(end_, std::nullopt);
  if (!end.has_value()) {
    KillProgramGroup();
    return GuardianDied();
  }
  vacant_ = end->kind != GuardianReport::Kind::kGaveUp;
  LOG_IF(WARNING, !vacant_) << "a process that a program has started cannot be killed";
  if (end->kind == GuardianReport::Kind::kNotStarted) return ProgramEnd{.start_error = end->value};
  return ProgramEnd{.wait_status = end->value};
}

bool Guardian::WasSignalled() {
  if (signalled_ || std::chrono::steady_clock::now() - last_heard_ < kFreshAnswer)
    return signalled_;
  Send({.kind = GuardianOrder::Kind::kAsk});
  while (Receive().value_or(GuardianReport::Kind::kAnswer) != GuardianReport::Kind::kAnswer) {
  }
  return signalled_;
}

void Guardian::Send(const GuardianOrder& order) const {
  SendBytes(socket_.get(), &order, sizeof(order));
}

std::optional<GuardianReport::Kind> Guardian::Receive() {
  GuardianReport report;
  if (!ReceiveBytes(socket_.get(), &report, sizeof(report))) return std::nullopt;
  last_heard_ = std::chrono::steady_clock::now();
  signalled_ = report.was_signalled != 0;
  if (report.kind != GuardianReport::Kind::kAnswer) end_ = report;
  return report.kind;
}

void Guardian::KillProgramGroup() const {
  pid_t group = 0;
  if (pread(program_id_.get(), &group, sizeof(group), 0) == sizeof(group) && group > 1) {
    kill(-group, SIGKILL);
  }
}

}  // namespace towline::internal
