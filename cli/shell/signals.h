// Signals, and waits that they or another thread can end.

#ifndef TOWLINE_CLI_SHELL_SIGNALS_H_
#define TOWLINE_CLI_SHELL_SIGNALS_H_

#include <functional>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "common/file.h"

namespace towline::cli {

// Makes a write to a closed pipe, or past the limit on file size, an error instead of death.
void SurviveFailedWrites();

// Catches the first `count` of SIGINT, SIGTERM and SIGHUP (unless that is ignored, as under nohup).
// The next one kills the process. Signals within 20 ms count as one, since `timeout` and the like
// send theirs twice. A blocked system call of the main thread ends with EINTR. Call it once.
void CatchSignals(int count);

// The first signal that was caught, or 0.
int CaughtSignal();

// CANCELLED once a signal was caught.
absl::Status CheckSignal();

// Ends another thread's wait. Once set, it stays so. Thread-safe.
class Latch {
 public:
  Latch();

  void Set();

  // Waits until `fd` can be read and returns true, or returns false once the latch is set.
  bool AwaitReadable(int fd) const;

  // Likewise for a caught signal that no earlier call has returned for. Needs CatchSignals.
  bool AwaitSignal() const;

  // Likewise for the end of stdin, whose content it discards.
  bool AwaitEndOfStdin() const;

 private:
  FileDescriptor event_;
};

// Instead of CatchSignals, for a subcommand that tells signals apart. It blocks them for good, but
// for an ignored SIGINT or SIGHUP, so make it before any thread.
class SignalQueue {
 public:
  explicit SignalQueue(const std::vector<int>& numbers);

  // Readable while a signal waits.
  int fd() const { return fd_.get(); }

  // Waits for a signal, and returns its number.
  int Take() const;

 private:
  FileDescriptor fd_;
};

// Calls a function for each caught signal for as long as it lives, on a thread of its own. The
// argument counts the signals, from 1. Nothing else in the program may use Latch::AwaitSignal.
class SignalThread {
 public:
  explicit SignalThread(std::function<void(int count)> on_signal);
  SignalThread(const SignalThread&) = delete;
  SignalThread& operator=(const SignalThread&) = delete;
  ~SignalThread();

 private:
  Latch ended_;
  std::thread thread_;
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_SHELL_SIGNALS_H_
