#include "cli/shell/signals.h"

#include <glog/logging.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <utility>

#include "common/program.h"

namespace towline::cli {
namespace {

constexpr int64_t kSameSignalMs = 20;

// What the handler shares with the rest of the program.
std::atomic<int> first_signal = 0;
std::atomic<int> signals_left = 0;
std::atomic<int64_t> last_signal_ms = -kSameSignalMs;
std::atomic<int> signal_event = -1;

void SetHandler(int number, void (*handler)(int)) {
  struct sigaction action = {};
  action.sa_handler = handler;
  sigaction(number, &action, nullptr);
}

void OnSignal(int number) {
  const int saved_errno = errno;
  timespec now = {};
  clock_gettime(CLOCK_MONOTONIC, &now);
  const int64_t now_ms = now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
  if (now_ms - last_signal_ms >= kSameSignalMs) {
    last_signal_ms = now_ms;
    if (first_signal == 0) first_signal = number;
    if (signals_left-- > 0) {
      eventfd_write(signal_event, 1);
    } else {
      SetHandler(number, SIG_DFL);
      raise(number);
    }
  }
  errno = saved_errno;
}

int MakeEvent() {
  const int fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
  PCHECK(fd >= 0) << "eventfd";
  return fd;
}

}  // namespace

void SurviveFailedWrites() {
  for (const int number : {SIGPIPE, SIGXFSZ}) SetHandler(number, [](int) {});
}

void CatchSignals(int count) {
  signal_event = MakeEvent();
  signals_left = count;
  SetHandler(SIGINT, OnSignal);
  SetHandler(SIGTERM, OnSignal);
  if (!IsIgnored(SIGHUP)) SetHandler(SIGHUP, OnSignal);
}

int CaughtSignal() { return first_signal; }

absl::Status CheckSignal() {
  return first_signal == 0 ? absl::OkStatus() : absl::CancelledError("interrupted");
}

Latch::Latch() : event_(MakeEvent()) {}

void Latch::Set() { eventfd_write(event_.get(), 1); }

bool Latch::AwaitReadable(int fd) const {
  std::array<pollfd, 2> fds = {{{event_.get(), POLLIN, 0}, {fd, POLLIN, 0}}};
  while (poll(fds.data(), fds.size(), -1) < 0) PCHECK(errno == EINTR) << "poll";
  return fds[0].revents == 0;
}

bool Latch::AwaitSignal() const {
  eventfd_t taken = 0;
  return AwaitReadable(signal_event) && eventfd_read(signal_event, &taken) == 0;
}

bool Latch::AwaitEndOfStdin() const {
  while (AwaitReadable(STDIN_FILENO)) {
    char ignored = 0;
    const ssize_t count = read(STDIN_FILENO, &ignored, 1);
    if (count == 0 || (count < 0 && errno != EINTR && errno != EAGAIN)) return true;
  }
  return false;
}

SignalQueue::SignalQueue(const std::vector<int>& numbers) {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : numbers) {
    if (!IsIgnored(number) || (number != SIGINT && number != SIGHUP)) sigaddset(&signals, number);
  }
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  fd_ = FileDescriptor(signalfd(-1, &signals, SFD_CLOEXEC));
  PCHECK(fd_.is_open()) << "signalfd";
}

int SignalQueue::Take() const {
  signalfd_siginfo signal = {};
  while (read(fd_.get(), &signal, sizeof(signal)) < 0) PCHECK(errno == EINTR) << "signalfd";
  return static_cast<int>(signal.ssi_signo);
}

SignalThread::SignalThread(std::function<void(int count)> on_signal)
    : thread_([this, on_signal = std::move(on_signal)] {
        for (int count = 1; ended_.AwaitSignal(); ++count) on_signal(count);
      }) {}

SignalThread::~SignalThread() {
  ended_.Set();
  thread_.join();
}

}  // namespace towline::cli
