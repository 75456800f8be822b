// The life of a guardian process. It starts one program at a time for its owner, and is a "child
// subreaper": Linux makes it the parent of every orphan below it. So all that a program starts
// stays among the guardian's descendants, whatever its group or session, and a guardian without
// children knows that nothing is left.
//
// This runs before the program's static constructors and `main`, which it never reaches. It must
// use nothing that needs them, such as logging, streams or protobuf.

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/file.h"
#include "common/process/guardian_protocol.h"

namespace towline::internal {

const char* const kGuardianVariable = "TOWLINE_GUARDIAN";

namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

// See Program::gentle.
constexpr milliseconds kLinger(500);

// From SIGTERM to SIGKILL. The coordinator waits one second for the output of a time-out.
constexpr milliseconds kTermGrace(500);

// SIGKILL is repeated for processes that were being born, until some seem immune to it.
constexpr milliseconds kKillPause(50);
constexpr int kKillRounds = 100;

// Returns the parent of a process, or 0 if it is gone.
pid_t ParentOf(pid_t pid) {
  const std::string path = "/proc/" + std::to_string(pid) + "/stat";
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 256> line = {};
  if (!file.is_open() || read(file.get(), line.data(), line.size() - 1) <= 0) return 0;
  // "PID (NAME) STATE PARENT ...", where the name can hold any character.
  const char* name_end = std::strrchr(line.data(), ')');
  constexpr size_t kToParent = sizeof(") S ") - 1;
  if (name_end == nullptr || std::strlen(name_end) <= kToParent) return 0;
  return static_cast<pid_t>(std::strtol(name_end + kToParent, nullptr, 10));
}

std::vector<pid_t> Descendants() {
  std::multimap<pid_t, pid_t> children;
  if (DIR* processes = opendir("/proc"); processes != nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): a guardian has one thread.
    while (const dirent* entry = readdir(processes)) {
      const auto pid = static_cast<pid_t>(std::strtol(entry->d_name, nullptr, 10));
      if (pid > 0) children.emplace(ParentOf(pid), pid);
    }
    closedir(processes);
  }
  std::vector<pid_t> found = {getpid()};
  for (size_t i = 0; i < found.size(); ++i) {
    while (auto child = children.extract(found[i])) found.push_back(child.mapped());
  }
  found.erase(found.begin());
  return found;
}

// Returns the files that `program` may be, by the PATH in `environment`.
std::vector<std::string> Candidates(const std::string& program, char* const* environment) {
  if (program.empty() || program.find('/') != std::string::npos) return {program};
  std::string_view path = "/bin:/usr/bin";
  for (; *environment != nullptr; ++environment) {
    if (std::string_view(*environment).starts_with("PATH="))
      path = std::strchr(*environment, '=') + 1;
  }
  std::vector<std::string> files;
  for (size_t at = 0, end = 0; at <= path.size(); at = end + 1) {
    end = std::min(path.find(':', at), path.size());
    files.push_back(std::string(path.substr(at, end - at)) + (end == at ? "" : "/") + program);
  }
  return files;
}

// What came with a kLaunch.
struct Launch {
  GuardianOrder order;
  std::vector<FileDescriptor> files;
  std::vector<std::string> candidates;
  char* const* argv = nullptr;
  char* const* environment = nullptr;
};

// Turns a child of vfork into the program, or returns the errno. Unlike execvp, it hands no file to
// a shell.
int Execute(const Launch& launch) {
  const auto& [order, files, candidates, argv, environment] = launch;
  const int count = static_cast<int>(files.size()) - (order.has_folder ? 1 : 0);
  if (order.has_folder && fchdir(files.back().get()) != 0) return errno;
  for (int i = 0; i < count; ++i) {
    if (dup2(files[i].get(), i + 1) < 0) return errno;
  }
  for (const int number : kShutdownSignals) {
    if ((order.ignored_signals >> number & 1U) != 0) std::signal(number, SIG_IGN);
  }
  sigset_t blocked;
  sigemptyset(&blocked);
  if (order.blocks_interrupt) sigaddset(&blocked, SIGINT);
  pthread_sigmask(SIG_SETMASK, &blocked, nullptr);

  bool denied = false;
  for (const std::string& file : candidates) {
    execve(file.c_str(), argv, environment);
    denied |= errno == EACCES;
    if (errno != EACCES && errno != ENOENT && errno != ENOTDIR && errno != ESTALE) return errno;
  }
  return denied ? EACCES : candidates.size() == 1 ? errno : ENOENT;
}

bool WasSignalled() {
  sigset_t pending;
  sigpending(&pending);
  return std::ranges::any_of(kShutdownSignals,
                             [&](int signal) { return sigismember(&pending, signal) == 1; });
}

class GuardianProcess {
 public:
  GuardianProcess();

  // Runs programs until the owner is gone.
  void Serve();

 private:
  bool Run(Launch launch);
  int Start(const Launch& launch);
  GuardianReport Watch(bool gentle);
  void Obey(const GuardianOrder& order);
  void SignalAll(int signal) const;

  // Reaps children and listens to the owner until `done`, or for `timeout`.
  void Await(absl::FunctionRef<bool()> done, std::optional<milliseconds> timeout);

  // Waits for a signal or an order, and returns whether there is an order to read.
  bool Poll(int timeout_ms);

  void Reap();
  void Report(GuardianReport report);

  const pid_t owner_ = getppid();
  FileDescriptor child_signals_;
  volatile pid_t* program_id_ = nullptr;  // The content of kProgramIdFile.
  bool owner_gone_ = false;

  // Of the present program.
  pid_t program_ = 0;
  std::optional<int> wait_status_;
  bool has_children_ = false;
  bool told_to_stop_ = false;
};

// It is started with every signal blocked, and leaves them so.
GuardianProcess::GuardianProcess() {
  prctl(PR_SET_NAME, kGuardianName);
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  // The socket alone would not tell of the owner's death if a fork of it held the other end.
  prctl(PR_SET_PDEATHSIG, SIGCHLD);
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGCHLD);
  child_signals_ = FileDescriptor(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK));
  fcntl(kGuardianSocket, F_SETFD, FD_CLOEXEC);
  void* shared =
      mmap(nullptr, sizeof(pid_t), PROT_READ | PROT_WRITE, MAP_SHARED, kProgramIdFile, 0);
  if (shared != MAP_FAILED) program_id_ = static_cast<pid_t*>(shared);
  close(kProgramIdFile);

  // So that no descriptor that arrives has a number which a program is to get.
  for (size_t i = 0; i < kMaxProgramFiles; ++i) {
    const int filler = fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0);
    if (std::cmp_greater(filler, kMaxProgramFiles)) close(filler);
  }

  // A program that asked the terminal for a password would be stopped for ever. Now it fails.
  const FileDescriptor terminal(open("/dev/tty", O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (terminal.is_open()) ioctl(terminal.get(), TIOCNOTTY);
}

void GuardianProcess::Serve() {
  while (child_signals_.is_open() && program_id_ != nullptr && !owner_gone_) {
    if (!Poll(-1)) continue;
    Launch launch;
    if (!ReceiveBytes(kGuardianSocket, &launch.order, sizeof(launch.order), &launch.files)) return;
    if (launch.order.kind == GuardianOrder::Kind::kAsk) Report({});
    if (launch.order.kind == GuardianOrder::Kind::kLaunch && !Run(std::move(launch))) return;
  }
}

// Returns whether the guardian is fit for another.
bool GuardianProcess::Run(Launch launch) {
  const GuardianOrder& order = launch.order;
  std::string text(order.text_bytes, '\0');
  if (!ReceiveBytes(kGuardianSocket, text.data(), text.size())) return false;
  const std::string scratch_folder = text.substr(0, text.find('\0'));
  std::vector<char*> words;
  for (size_t at = scratch_folder.size() + 1; at < text.size(); at = text.find('\0', at) + 1) {
    words.push_back(&text[at]);
    if (words.size() == order.argument_count) words.push_back(nullptr);
  }
  words.push_back(nullptr);

  launch.argv = words.data();
  launch.environment = &words[order.argument_count + 1];
  launch.candidates = Candidates(words[0], launch.environment);
  const int error = Start(launch);
  launch.files.clear();

  const GuardianReport report =
      error == 0 ? Watch(order.gentle) : GuardianReport{GuardianReport::Kind::kNotStarted, error};
  *program_id_ = 0;
  Report(report);
  if (owner_gone_ && !scratch_folder.empty()) RemoveTree(scratch_folder);
  return report.kind != GuardianReport::Kind::kGaveUp;
}

// Returns 0 or an errno. posix_spawn would spend 64 system calls on signal handlers, and a guardian
// has none.
int GuardianProcess::Start(const Launch& launch) {
  volatile int error = 0;
  // NOLINTBEGIN(bugprone-unsafe-functions,clang-analyzer-*fork)
  const pid_t pid = vfork();
  if (pid == 0) {
    setpgid(0, 0);
    *program_id_ = getpid();
    error = Execute(launch);
    _exit(1);
  }
  // NOLINTEND(bugprone-unsafe-functions,clang-analyzer-*fork)
  if (pid < 0) return errno;
  if (error != 0) waitpid(pid, nullptr, 0);
  program_ = pid;
  return error;
}

GuardianReport GuardianProcess::Watch(bool gentle) {
  wait_status_.reset();
  has_children_ = true;
  told_to_stop_ = false;
  const auto must_stop = [this] { return told_to_stop_ || owner_gone_; };
  const auto all_gone = [this] { return !has_children_; };

  Await([&] { return wait_status_.has_value() || must_stop(); }, std::nullopt);
  if (gentle) Await([&] { return all_gone() || must_stop(); }, kLinger);
  if (!gentle && !wait_status_.has_value()) kill(-program_, SIGKILL);
  if (!all_gone()) {
    SignalAll(SIGTERM);
    Await(all_gone, kTermGrace);
  }
  for (int round = 0; round < kKillRounds && !all_gone(); ++round) {
    SignalAll(SIGKILL);
    Await(all_gone, kKillPause);
  }
  return {all_gone() ? GuardianReport::Kind::kEnded : GuardianReport::Kind::kGaveUp,
          wait_status_.value_or(SIGKILL)};
}

void GuardianProcess::Obey(const GuardianOrder& order) {
  using Kind = GuardianOrder::Kind;
  if (order.kind == Kind::kSignal && !wait_status_.has_value()) kill(program_, order.signal);
  if (order.kind == Kind::kSignalGroup && !wait_status_.has_value()) kill(-program_, order.signal);
  if (order.kind == Kind::kStop) told_to_stop_ = true;
  if (order.kind == Kind::kAsk) Report({});
}

void GuardianProcess::SignalAll(int signal) const {
  // A group is signalled in one step, which no fork can outrun. Its id is safe from reuse for as
  // long as the program is not reaped.
  const bool whole_group = !wait_status_.has_value();
  if (whole_group) kill(-program_, signal);
  for (const pid_t pid : Descendants()) {
    if (!whole_group || getpgid(pid) != program_) kill(pid, signal);
  }
}

void GuardianProcess::Await(absl::FunctionRef<bool()> done, std::optional<milliseconds> timeout) {
  const Clock::time_point start = Clock::now();
  while (!done()) {
    int timeout_ms = -1;
    if (timeout.has_value()) {
      const auto left = std::chrono::ceil<milliseconds>(start + *timeout - Clock::now());
      if (left.count() <= 0) return;
      timeout_ms = static_cast<int>(left.count());
    }
    if (Poll(timeout_ms)) {
      GuardianOrder order;
      owner_gone_ |= !ReceiveBytes(kGuardianSocket, &order, sizeof(order));
      if (!owner_gone_) Obey(order);
    }
    Reap();
  }
}

bool GuardianProcess::Poll(int timeout_ms) {
  std::array<pollfd, 2> sources = {{{.fd = child_signals_.get(), .events = POLLIN},
                                    {.fd = owner_gone_ ? -1 : kGuardianSocket, .events = POLLIN}}};
  poll(sources.data(), sources.size(), timeout_ms);
  signalfd_siginfo signal;
  if (sources[0].revents != 0 && read(child_signals_.get(), &signal, sizeof(signal)) > 0) {
    owner_gone_ |= getppid() != owner_;
  }
  return sources[1].revents != 0;
}

void GuardianProcess::Reap() {
  int status = 0;
  pid_t pid = 0;
  while ((pid = waitpid(-1, &status, WNOHANG)) > 0) {
    if (pid == program_ && !wait_status_.has_value()) wait_status_ = status;
  }
  has_children_ = pid == 0;
}

void GuardianProcess::Report(GuardianReport report) {
  report.was_signalled = WasSignalled();
  owner_gone_ |= !SendBytes(kGuardianSocket, &report, sizeof(report));
}

// 101 is the earliest priority that a program may use.
__attribute__((constructor(101))) void BecomeGuardianIfAsked() {
  if (secure_getenv(kGuardianVariable) == nullptr) return;
  GuardianProcess().Serve();
  _exit(0);
}

}  // namespace
}  // namespace towline::internal
