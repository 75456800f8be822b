#ifndef TOWLINE_WORKER_PYTHON_LOAN_H_
#define TOWLINE_WORKER_PYTHON_LOAN_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "worker/python/host.h"
#include "worker/python/process_pool.h"
#include "worker/python/wire.h"
#include "worker/runtime/attempt.h"

namespace towline::python {

// A slot's use of a process, for one call and those that it reserves behind that.
class Loan final : public internal::Delegate {
 public:
  enum class End : uint8_t {
    kReturned,
    kFailed,
    kUnstarted,  // The process has died before the call, which has no outcome.
    kPending,    // It goes on in an actor's event loop. See `pending_number`.
  };

  // For calls, and for an actor's life.
  Loan(const HostOptions& host, const Context& context, std::unique_ptr<ProcessPool::Lent> lent);

  // For an actor's methods. Those that may overlap reserve no others.
  Loan(const HostOptions& host, const Context& context, ProcessPool::Process process,
       bool overlaps);

  void Allow(size_t count) override { process_->GiveTokens(count); }
  size_t Revoke(size_t most) override { return process_->TakeTokens(most); }
  bool has_next_outcome() const override { return process_->has_unread(); }

  // Gives `attempt` its outcome, unless the result says otherwise.
  End Run(internal::Attempt& attempt);

  // The same for one that was pending, once the process has said that it is ready.
  End Finish(internal::Attempt& attempt);

  const ProcessPool::Process& process() const { return process_; }
  const Context& context() const { return context_; }
  uint64_t pending_number() const { return pending_number_; }
  bool has_timed_out() const { return has_timed_out_; }

 private:
  struct Reports;

  void Send(internal::Attempt& attempt, absl::string_view dependencies);
  End Collect(internal::Attempt& attempt);

  // Returns the call's end if the frame tells it.
  std::optional<End> Take(Frame& frame, Reports& reports, internal::Attempt& attempt);
  End Conclude(Frame& frame, Reports& reports, internal::Attempt& attempt);

  void AnswerWithFile(const absl::StatusOr<std::string>& path);
  void SetParked(bool parked, internal::Attempt& attempt);
  End OnDeath(internal::Attempt& attempt);
  void WatchForShutdown(internal::Attempt& attempt, Clue clue);

  const HostOptions& host_;
  const Context context_;
  const std::unique_ptr<ProcessPool::Lent> lent_;  // Null for methods.
  const ProcessPool::Process process_;
  const bool reserves_;
  bool sent_ = false;
  bool parked_ = false;
  bool signalled_ = false;  // During the last call.
  bool has_timed_out_ = false;
  uint64_t pending_number_ = 0;
};

// Fails a call with an error that is no exception of its own. `type` is that of its output.
void FailCall(internal::Attempt& attempt, absl::string_view message, const char* type = "",
              std::string traceback = "");

}  // namespace towline::python

#endif  // TOWLINE_WORKER_PYTHON_LOAN_H_
