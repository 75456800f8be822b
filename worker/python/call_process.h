#ifndef TOWLINE_WORKER_PYTHON_CALL_PROCESS_H_
#define TOWLINE_WORKER_PYTHON_CALL_PROCESS_H_

#include <sys/resource.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/file.h"
#include "common/process/guardian.h"
#include "worker/python/tenant.h"
#include "worker/python/wire.h"

namespace towline::python {

struct ProcessOptions {
  // Starts an interpreter that speaks the wire. A folder for its own use is added as an argument.
  std::vector<std::string> command;

  // Whether stdout and stderr go to the Executor, instead of to ours.
  bool captures = true;

  std::optional<rlimit> open_files;

  // For its environment, beside this process's.
  std::map<std::string, std::string> variables;
};

// The host's end of a process that runs one Executor's calls. For one thread at a time, unless a
// method says otherwise.
class CallProcess {
 public:
  // Set `tenant` before it is used.
  static absl::StatusOr<std::shared_ptr<CallProcess>> Start(const ProcessOptions& options);

  // Calls AwaitExit.
  ~CallProcess();

  // Waits until it has noticed that the rest of its last calls were revoked.
  void AwaitStop();

  // From any thread: it takes a token before it starts a call. TakeTokens returns how many it got.
  void GiveTokens(size_t count) const;
  size_t TakeTokens(size_t most) const;

  // These ignore its death, which Read tells of. `dependencies` are whole frames.
  void SendCalls(absl::string_view context, absl::string_view dependencies, absl::string_view first,
                 const v1::Pack& others);
  void Send(FrameKind kind, absl::string_view payload, uint64_t number = 0);

  // Between calls: passes on which stored objects its Executor has dropped, if that is news and
  // it has read all before.
  void TellOfFreed();

  // Returns the next frame, once what was printed before it is published. Returns nothing at
  // `deadline`, which is by MonotonicNow, and once it has an `end`.
  std::optional<Frame> Read(absl::Duration deadline);
  bool has_calls() const { return unanswered_ > 0; }
  bool has_unread() const { return !unread_.empty(); }

  // From any thread: publishes what it has printed or logged, and returns whether there was any.
  bool Forward();

  // How many calls like its last it would end in `time`, and have room to report. 0 if unknown.
  size_t CallsWithin(absl::Duration time) const;

  // Whether a shutdown's signal has ended it, or has reached it since the last time.
  bool MetSignal();

  // From any thread: these reach its process group.
  void Interrupt();
  void Kill();

  void AskToExit();

  // Gives it three seconds from AskToExit for its threads and `atexit` functions. Afterwards it has
  // an `end`, and all that it has started is gone.
  void AwaitExit();

  // For an actor, from any one thread. Waits a while for calls that were pending to be ready, and
  // returns their numbers. It kills a process that has ended.
  std::vector<uint64_t> AwaitReady(absl::Duration timeout);

  // From any thread: ends that wait.
  void Wake() const;

  bool killed() const { return killed_; }  // From any thread. Also true once it has an `end`.
  bool usable() const { return !killed_ && !end_.has_value(); }
  bool has_will() const;  // Some tasks are to end with it. From any thread.
  uint64_t calls_ended() const { return calls_ended_; }
  const std::optional<internal::ProgramEnd>& end() const { return end_; }
  internal::Guardian& guardian() { return *guardian_; }

  std::shared_ptr<Tenant> tenant;
  uint32_t epoch = 0;
  std::vector<std::string> gpus;
  absl::Duration idle_time;               // When it was last given back, by MonotonicNow.
  std::atomic<bool> interrupted = false;  // Set by Interrupt.

 private:
  CallProcess() = default;

  absl::Status Launch(const ProcessOptions& options);
  void Write(std::initializer_list<absl::string_view> parts);
  void LetReportsGather() const;

  // Waits until `fd` can be read, it has printed or it has ended. Returns whether it has ended.
  bool Poll(int fd, absl::Duration deadline) const;
  void Bury();

  std::string folder_;
  FileDescriptor orders_;
  FileDescriptor reports_;
  Pipe tokens_;
  Pipe signals_;
  Pipe ready_;
  Pipe will_;
  std::array<Pipe, 3> printing_;  // Notes, and if they are captured stdout and stderr.
  std::unique_ptr<internal::Guardian> guardian_;
  absl::Mutex forwarding_;

  // The last that it was sent.
  std::string context_;
  std::shared_ptr<const std::string> freed_;
  std::vector<char> buffer_;
  absl::string_view unread_;  // In `buffer_`.
  FrameReader reader_;

  size_t unanswered_ = 0;
  uint64_t calls_ended_ = 0;
  uint64_t last_nanos_ = 0;
  size_t last_bytes_ = 0;
  size_t draft_bytes_ = 0;    // Of the call that is running.
  bool has_printed_ = false;  // Before the last read.
  bool met_signal_ = false;
  std::atomic<bool> killed_ = false;
  absl::Duration exit_deadline_ = absl::InfiniteDuration();
  std::optional<internal::ProgramEnd> end_;
};

}  // namespace towline::python

#endif  // TOWLINE_WORKER_PYTHON_CALL_PROCESS_H_
