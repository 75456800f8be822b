#ifndef TOWLINE_WORKER_RUNTIME_ATTEMPT_H_
#define TOWLINE_WORKER_RUNTIME_ATTEMPT_H_

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "client/client.h"
#include "worker/machine/monotonic.h"
#include "worker/machine/spool.h"
#include "worker/runtime/backlog.h"
#include "worker/runtime/outbox.h"
#include "worker/runtime/shared_cache.h"
#include "worker/runtime/yielder.h"
#include "worker/task_context.h"

namespace towline::internal {

// What the attempts of one worker use together. Thread-safe.
struct Services {
  Services(const std::shared_ptr<Channel>& channel, uint64_t shared_cache_bytes);

  Client client;
  SharedCache shared_cache;

  // The program has called Worker::Drain, as it does for a signal.
  absl::Notification drained;
};

// Why an attempt was told to stop.
enum class Interruption : uint8_t { kNone, kCancelled, kTimedOut, kWorkerLeaves };

// How long an outcome waits for a shutdown's signal to reach the worker, since processes are
// signalled one by one and in any order.
struct ShutdownWaits {
  // A process can catch the signal and exit like any other, so every outcome waits for a part of
  // its run time that is too small to matter.
  int run_time_per_wait = 50;

  // If the signal is known to have reached the handler's processes.
  absl::Duration after_signal = absl::Milliseconds(500);
};

// What a handler passes its task on to, such as another process. A round trip to that would cost
// more than a brief task, so the handler can reserve the next tasks and pass them on too. Its slot
// then calls it for each of those in turn, only to collect the outcome.
//
// The runtime calls and destroys it with its lock held, so nothing here may block.
class Delegate {
 public:
  virtual ~Delegate() = default;

  // Lets it start that many reserved tasks, in their order.
  virtual void Allow(size_t count) = 0;

  // Forbids up to `most` of the last, and returns how many. The others have started.
  virtual size_t Revoke(size_t most) = 0;

  // Whether the handler is likely to return at once.
  virtual bool has_next_outcome() const = 0;
};

// Takes one attempt after another from a Task to an outcome. It is used again so that a small task
// allocates nothing.
//
// The calls come in the order Begin, Run, Report. All but Run need the runtime's lock.
class Attempt : public TaskContext {
 public:
  using Clock = std::chrono::steady_clock;

  void Begin(Task task, uint32_t slot);

  // Calls the handler, whose time counts from `start`. Returns false if that has left a Reply
  // unsent: the attempt must not be touched then, and OnResolved is called once it has ended.
  bool Run(Clock::time_point start);

  // Adds the outcome, or returns the attempt if it was postponed. Returns false and adds nothing if
  // the worker's leaving has interrupted it.
  bool Report(Outbox& outbox);

  // Why the handler has postponed the task, or OK. From its end until the next Begin.
  const absl::Status& shortage() const { return shortage_; }

  // From any thread, between Begin and Report. The first cause holds. The caller is to call
  // `request_stop` on the result once it holds no lock, as that runs the handler's callbacks.
  std::stop_source Interrupt(Interruption cause);

  const Claim& claim() const { return claim_; }

  // For a handler with a `delegate`: reserves its slot's share of the next tasks like this one,
  // within these bounds if there are so many, and returns their inputs. Call it once for a
  // delegate.
  virtual v1::Pack Reserve(size_t least, size_t most) = 0;

  // Gives back those that have not started. The runtime does so too, whenever it needs them.
  virtual void Reclaim() = 0;

  // For a handler that knows more than a status can say. It then returns OK.
  void Fail(v1::FailureReason reason, const absl::Status& status, std::string stack_trace);
  void SetRunTime(std::chrono::nanoseconds run_time) { told_run_time_ = run_time; }

  // As in TaskContext, which keeps these from ordinary handlers.
  void SetBlocked(bool blocked) final;
  void Defer() final;
  void Resolve(absl::Status status) final;

  // Whether the program has called Worker::Drain.
  bool drains() const { return services_.drained.HasBeenNotified(); }

  // Ends a transfer of the output once that would be thrown away.
  TransferOptions WhileOutputWanted() const {
    return {.abandoned = [this] { return !output_wanted(); }};
  }

  // Of the last that has ended.
  std::chrono::nanoseconds run_time() const { return run_time_; }

  v1::TaskRef task() const final;
  uint64_t index() const final { return claim_.index; }
  uint32_t attempt() const final { return claim_.earlier_attempts + 1; }
  uint32_t generation() const final { return claim_.generation; }
  uint32_t slot() const final { return slot_; }
  const google::protobuf::Map<std::string, uint32_t>& resources() const final {
    return batch().resources();
  }
  const google::protobuf::Map<std::string, std::string>& secrets() const final {
    return batch().secrets();
  }
  Packet& input() final { return *input_; }
  const Packet& shared() const final { return *shared_; }
  absl::Status ReadInput(Blobs::Sink sink) final;
  absl::StatusOr<BlobView> ViewInput() final { return ViewOf(input()); }
  size_t dependency_count() const final { return batch().dependencies_size(); }
  absl::StatusOr<Packet> DependencyPacket(size_t position) final;
  Packet& output() final { return output_; }
  absl::Status WriteOutput(absl::string_view piece) final;
  absl::Status UploadOutput(Blobs::Reader reader) final;
  void SetOutput(BlobLease blob) final { output_blob_ = blob.StandingIn(true); }
  absl::Status SetOutput(const BlobView& bytes) final;
  std::stop_token stop_token() const final { return stop_.get_token(); }
  void WatchForShutdown(std::function<bool()> was_signalled) final {
    WatchForShutdown(std::move(was_signalled), {});
  }
  void WatchForShutdown(std::function<bool()> was_signalled, const ShutdownWaits& waits) {
    was_signalled_ = std::move(was_signalled);
    shutdown_waits_ = waits;
  }
  void Postpone(absl::Status cause) final { shortage_ = std::move(cause); }
  Publisher& publisher() final;
  absl::Status Yield(Input item) final;
  Client& client() final { return services_.client; }

  // The handler sets it. It lasts until the slot has run this task and all that it has reserved.
  std::unique_ptr<Delegate> delegate;

 protected:
  // `services` must outlive the attempt.
  explicit Attempt(Services& services) : services_(services) {}
  ~Attempt() = default;

  // The runtime's part. Unpark waits for a slot, and returns its number.
  virtual void Park() = 0;
  virtual uint32_t Unpark() = 0;
  virtual void OnResolved() = 0;

  const Delivery& delivery() const { return *task_.delivery; }

 private:
  void NumberChildren(size_t count, SubmitOptions& options) final;

  const v1::Batch& batch() const { return task_.delivery->batch; }

  // False once the outcome would be thrown away. That of a time-out is still read.
  bool output_wanted() const {
    const Interruption cause = interruption_.load();
    return cause == Interruption::kNone || cause == Interruption::kTimedOut;
  }

  absl::Status CallHandler();
  void End();
  absl::Status PackOutput();
  void Conclude();
  bool EndedByShutdown();

  Services& services_;

  Claim claim_;
  uint32_t slot_ = 0;
  std::atomic<Interruption> interruption_ = Interruption::kNone;
  std::stop_source stop_;

  // Needed only until End, which lets go of them.
  Task task_;
  Packet* input_ = nullptr;  // In the task's batch, or `unpacked_input_`.
  Packet unpacked_input_;
  std::string safe_type_;  // The last of an output that passed IsSafeType.
  Clock::time_point start_;
  absl::Status handler_status_;
  std::string stack_trace_;
  bool input_inflated_ = false;
  const Packet* shared_ = nullptr;
  std::shared_ptr<const Packet> shared_blob_;
  std::optional<Spool> written_;
  std::optional<Publisher> publisher_;
  std::unique_ptr<Yielder> yielder_;
  std::function<bool()> was_signalled_;
  ShutdownWaits shutdown_waits_;
  std::optional<std::chrono::nanoseconds> told_run_time_;
  int blocked_depth_ = 0;
  uint64_t numbered_children_ = 0;
  bool has_keyed_children_ = false;

  // With a Reply, the attempt is ended by the later of the handler's return and Resolve.
  bool deferred_ = false;
  std::atomic<bool> half_ended_ = false;
  absl::Status reply_status_;

  // From End to Report.
  Packet output_;
  BlobLease output_blob_;  // The handler may set it too.
  size_t output_bytes_ = 0;
  bool packs_output_ = false;
  std::optional<v1::Failure> failure_;
  std::chrono::nanoseconds run_time_{};
  bool abandoned_ = false;
  absl::Status shortage_;
};

}  // namespace towline::internal

#endif  // TOWLINE_WORKER_RUNTIME_ATTEMPT_H_
