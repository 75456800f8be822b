#ifndef TOWLINE_WORKER_TASK_CONTEXT_H_
#define TOWLINE_WORKER_TASK_CONTEXT_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <iterator>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "client/client.h"
#include "common/status.h"
#include "towline/v1/task.pb.h"

namespace towline {

template <typename T>
class Child;
template <typename Out>
class Reply;

// What a handler knows about its task, and can do from inside it. It lives until the handler has
// returned, and sent its Reply if it takes one. The calls about cancellation are thread-safe; the
// others are for one thread at a time.
class TaskContext {
 public:
  TaskContext(const TaskContext&) = delete;
  TaskContext& operator=(const TaskContext&) = delete;

  // The task's name. The same in every attempt, so it suits making side effects repeatable.
  virtual v1::TaskRef task() const = 0;
  virtual uint64_t index() const = 0;

  // From 1, and from 1 again in each generation that Retry begins.
  virtual uint32_t attempt() const = 0;
  virtual uint32_t generation() const = 0;

  // From 0. No other running handler of this worker has it. It can change at a wait for children
  // and at a Yield. Tasks without a slot all have Worker::slots().
  virtual uint32_t slot() const = 0;

  // The units of the worker's resources that this task holds.
  virtual const google::protobuf::Map<std::string, uint32_t>& resources() const = 0;

  // SubmitOptions::secrets.
  virtual const google::protobuf::Map<std::string, std::string>& secrets() const = 0;

  // The handler may take its contents. One that has an `In` has had them taken already.
  virtual Packet& input() = 0;

  // Empty if the task has none. FromPacket<T> decodes it.
  virtual const Packet& shared() const = 0;

  // Passes the input's bytes to `sink` in pieces. See HandlerOptions::stream_input.
  virtual absl::Status ReadInput(Blobs::Sink sink) = 0;

  // The input's bytes, of which it may take those in input(). With HandlerOptions::stream_input a
  // blob is mapped, not copied.
  virtual absl::StatusOr<BlobView> ViewInput() = 0;

  // The outputs of the tasks that this one depends on, in the order in which they were given. A
  // BlobView of a large one is no copy.
  virtual size_t dependency_count() const = 0;
  template <typename T = Packet>
  absl::StatusOr<T> DependencyOutput(size_t position) {
    TOWLINE_ASSIGN_OR_RETURN(Packet packet, DependencyPacket(position));
    if constexpr (client_internal::kIsView<T>) {
      return ViewOf(packet);
    } else {
      TOWLINE_RETURN_IF_ERROR(client().blobs().Inflate(packet, UntilCancelled()));
      return FromPacket<T>(std::move(packet));
    }
  }

  // The same, but one that names a blob is left so. That is kept until this task has ended.
  virtual absl::StatusOr<Packet> DependencyPacket(size_t position) = 0;

  // The task's output, of any size, even if the handler then fails. A value that a typed handler
  // returns replaces it.
  virtual Packet& output() = 0;

  // Any of these gives the output's bytes in bounded memory, in place of its `data`. WriteOutput
  // appends, through a file in $TMPDIR. UploadOutput sends what is on disk already. SetOutput takes
  // a blob from client().blobs(), and keeps the lease until the coordinator has the result.
  virtual absl::Status WriteOutput(absl::string_view piece) = 0;
  virtual absl::Status UploadOutput(Blobs::Reader reader) = 0;
  virtual void SetOutput(BlobLease blob) = 0;

  // As returning `bytes` does: they are the output, and large ones are written from where they are.
  virtual absl::Status SetOutput(const BlobView& bytes) = 0;

  // Whether the handler should return now: the task was cancelled, has timed out, or has outlasted
  // the grace of a drain. Whatever it returns then, the attempt does not count as a success.
  bool cancelled() const { return stop_token().stop_requested(); }
  virtual std::stop_token stop_token() const = 0;

  // Sleeps until cancelled(), which it returns, or for `timeout`. The task keeps its slot.
  bool WaitForCancellation(absl::Duration timeout = absl::InfiniteDuration()) const;

  // Calls `callback` once cancelled(), which may be at once, unless the returned object is gone by
  // then. It runs on one of the worker's own threads, so it must neither block nor throw.
  template <typename Callback>
  [[nodiscard]] std::stop_callback<Callback> OnCancel(Callback callback) const {
    return std::stop_callback<Callback>(stop_token(), std::move(callback));
  }

  // For a handler that runs other processes. A shutdown may signal those along with this one, and
  // what the handler makes of their end is then no result. Once it has returned, `was_signalled` is
  // asked, perhaps several times, whether SIGTERM, SIGINT or SIGHUP has reached them. If so, and
  // Worker::Drain has been called or is within half a second, the task runs elsewhere at no cost to
  // its retries. Without this call, see Worker::Drain.
  virtual void WatchForShutdown(std::function<bool()> was_signalled) = 0;

  // For a handler that has done nothing yet, because the process is short of something that may
  // soon be free, such as descriptors. Whatever the handler returns, the task goes back to waiting
  // as if it had never started, and the worker runs fewer tasks at once for a while. It logs
  // `cause`.
  virtual void Postpone(absl::Status cause) = 0;

  // Launch, Map and Submit are like the Client's, for children of this task. While it waits for
  // them the task gives up its slot, and the wait ends with CANCELLED once it is cancelled().
  //
  // Children are numbered in the order of the calls, unless they have `options.keys`. So a later
  // attempt finds those of an earlier one, instead of running them again. A call that is refused
  // leaves a gap in the numbers, after which only children with keys are accepted. Children that
  // are unfinished when this task gets its result are cancelled, and none is before.
  template <typename T = Packet>
  Result<T> Launch(absl::string_view handler, Input input, SubmitOptions options = {}) {
    const absl::Time deadline = options.deadline;
    return Submit<T>(handler, std::move(input), std::move(options)).Wait(deadline);
  }

  template <typename T = Packet, typename List = std::initializer_list<absl::string_view>>
  absl::StatusOr<std::vector<Result<T>>> Map(absl::string_view handler, const List& inputs,
                                             SubmitOptions options = {});

  template <typename T = Packet>
  Child<T> Submit(absl::string_view handler, Input input, SubmitOptions options = {}) {
    NumberChildren(1, options);
    return Child<T>(*this, client().Submit<T>(children(), handler, std::move(input), options),
                    options);
  }

  // As Publisher::Publish. The task's events are durable before its result is sent, and it fails if
  // one is refused. They are not taken back if the task fails, and each attempt publishes anew.
  absl::Status Publish(absl::string_view topic, Input event, const PublishOptions& options = {}) {
    return publisher().Publish(topic, std::move(event), options);
  }

  // The publisher behind that, whose Flush waits for the events sooner.
  virtual Publisher& publisher() = 0;

  // Puts an item of any size into the queue of a task that was submitted with `yield_to`. It waits
  // while the queue is full, without a slot, and otherwise lets the handler run ahead a little. All
  // items are in the queue before the task's result is sent, even if the handler then fails.
  //
  // Return when it fails: the task is cancelled(), or the queue is closed or gone. The task fails
  // then whatever the handler returns.
  virtual absl::Status Yield(Input item) = 0;

  // The worker's own client, for all else. A wait for results on the handler's thread gives up the
  // slot too, but does not end on cancellation. Do not close it.
  virtual Client& client() = 0;

 protected:
  TaskContext() = default;
  ~TaskContext() = default;

  // Gives up the slot, or waits for one. Calls nest.
  virtual void SetBlocked(bool blocked) = 0;

  TransferOptions UntilCancelled() const {
    return {.abandoned = [this] { return cancelled(); }};
  }

  // Takes the packet's data, if it has no blob.
  absl::StatusOr<BlobView> ViewOf(Packet& packet) {
    if (packet.has_blob()) return client().blobs().View(packet.blob(), UntilCancelled());
    return Codec<BlobView>::Read(packet);
  }

  // Waits for a result that `stream` is known to have, but not past cancellation.
  template <typename T>
  Result<T> NextResult(ResultStream<T>& stream, absl::Time deadline) const {
    const auto stop = OnCancel([&stream] { stream.Cancel(); });
    absl::StatusOr<std::optional<Result<T>>> next = stream.Next(deadline);
    if (!next.ok()) return Result<T>(next.status());
    if (!next->has_value()) return Result<T>(absl::InternalError("a task's result is missing"));
    return **std::move(next);
  }

 private:
  template <typename T>
  friend class Child;
  template <typename Out>
  friend class Reply;

  // Is without a slot for as long as it lives.
  class Parked {
   public:
    explicit Parked(TaskContext& context) : context_(context) { context_.SetBlocked(true); }
    Parked(const Parked&) = delete;
    Parked& operator=(const Parked&) = delete;
    ~Parked() { context_.SetBlocked(false); }

   private:
    TaskContext& context_;
  };

  GroupRef children() const { return GroupRef::ChildrenOf(task()); }

  // Sets `options` so that every attempt means the same tasks by its next `count` children.
  virtual void NumberChildren(size_t count, SubmitOptions& options) = 0;

  // After Defer the task ends only once Resolve has been called too, on any thread.
  virtual void Defer() = 0;
  virtual void Resolve(absl::Status status) = 0;
};

// A task that a handler has submitted. It must not outlive the handler's call.
template <typename T = Packet>
class Child {
 public:
  bool ready() const { return future_.ready(); }

  // Waits for the result. After DEADLINE_EXCEEDED the task goes on, and so can the wait.
  Result<T> Wait(absl::Time deadline = absl::InfiniteFuture()) const {
    if (ready()) return future_.Wait(deadline);
    const TaskContext::Parked parked(*context_);
    const absl::StatusOr<v1::TaskRef> task = future_.Accepted(deadline);
    if (!task.ok()) return Result<T>(task.status());

    // Unlike a future, a stream can be told to stop waiting.
    ResultStream<T> stream = context_->client().template Results<T>(
        GroupRef::Id(task->group_id()),
        {.indices = {task->index()}, .leave_blobs = leave_blobs_, .lease_blobs = lease_blobs_});
    return context_->NextResult(stream, deadline);
  }

  // For SubmitOptions::dependencies and Client::Cancel.
  const AnyFuture& future() const { return future_; }

 private:
  friend class TaskContext;

  Child(TaskContext& context, Future<T> future, const SubmitOptions& options)
      : context_(&context),
        future_(std::move(future)),
        leave_blobs_(options.leave_blobs),
        lease_blobs_(options.lease_blobs) {}

  TaskContext* context_;
  Future<T> future_;
  bool leave_blobs_;
  bool lease_blobs_;
};

template <typename T, typename List>
absl::StatusOr<std::vector<Result<T>>> TaskContext::Map(absl::string_view handler,
                                                        const List& inputs, SubmitOptions options) {
  const size_t count = std::size(inputs);
  if (!options.keys.empty() && options.keys.size() != count) {
    return absl::InvalidArgumentError("a Map needs one key for each input, or none");
  }
  std::vector<Result<T>> results;
  if (count == 0) return results;
  results.reserve(count);
  NumberChildren(count, options);
  const std::vector<std::string> keys = std::exchange(options.keys, {});

  const Parked parked(*this);
  MapStream<T> stream = client().StartMap<T>(handler, options, {.group = children()});
  const auto stop = OnCancel([&stream] { stream.Cancel(); });
  auto input = std::begin(inputs);
  for (size_t pushed = 0; results.size() < count;) {
    if (pushed < count && !stream.full()) {
      TOWLINE_RETURN_IF_ERROR(keys.empty() ? stream.Push(*input)
                                           : stream.Push(*input, keys[pushed]));
      ++input;
      if (++pushed == count) stream.Finish();
      continue;
    }
    TOWLINE_ASSIGN_OR_RETURN(std::optional<Result<T>> result, stream.Next(options.deadline));
    if (!result.has_value()) return absl::InternalError("a child has no result");
    results.push_back(*std::move(result));
  }
  return results;
}

}  // namespace towline

#endif  // TOWLINE_WORKER_TASK_CONTEXT_H_
