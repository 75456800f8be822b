#include "worker/runtime/attempt.h"

#include <glog/logging.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "common/limits.h"
#include "common/pack.h"
#include "common/sha256.h"
#include "common/status.h"
#include "common/text.h"
#include "common/time.h"
#include "worker/runtime/exceptions.h"

namespace towline {

bool TaskContext::WaitForCancellation(absl::Duration timeout) const {
  absl::Notification stopped;
  const auto callback = OnCancel([&stopped] { stopped.Notify(); });
  return stopped.WaitForNotificationWithTimeout(timeout);
}

namespace internal {
namespace {

// The attempt whose handler this thread is running.
thread_local Attempt* current_attempt = nullptr;

// Bounds on ShutdownWaits::run_time_per_wait.
constexpr absl::Duration kShortestWait = absl::Milliseconds(1);
constexpr absl::Duration kLongestWait = absl::Milliseconds(100);

// If the worker has had its signal, an outcome waits this long for signs that others have too.
constexpr absl::Duration kWaitInDrain = absl::Milliseconds(200);

// Grows with each child that is waited for, also by a script that then became this program.
int64_t FaultsOfChildren() noexcept {
  rusage usage = {};
  getrusage(RUSAGE_CHILDREN, &usage);
  return usage.ru_minflt;
}
const int64_t kFaultsAtStart = FaultsOfChildren();

bool HasHadChildren() {
  siginfo_t child = {};
  return FaultsOfChildren() != kFaultsAtStart ||
         waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) == 0;
}

// Text that is not UTF-8 would make the coordinator refuse the whole message that carries it.
absl::Status ValidateOutput(const Packet& output) {
  if (output.type().size() > kMaxNameBytes || !IsUtf8(output.type())) {
    return absl::InvalidArgumentError(
        absl::StrCat("its type must be UTF-8 of at most ", kMaxNameBytes, " bytes"));
  }
  size_t metadata_bytes = 0;
  for (const auto& [key, value] : output.metadata()) {
    if (!IsUtf8(key) || !IsUtf8(value)) {
      return absl::InvalidArgumentError(absl::StrCat("its metadata `", key, "` is not UTF-8"));
    }
    metadata_bytes += key.size() + value.size();
  }
  if (metadata_bytes > kMaxMetadataBytes) {
    return absl::ResourceExhaustedError(
        absl::StrCat("its metadata is over the limit of ", kMaxMetadataBytes, " bytes"));
  }
  if (output.has_blob() &&
      (!output.data().empty() || output.blob().sha256().size() != Sha256::kDigestBytes)) {
    return absl::InvalidArgumentError("with a blob it needs a SHA-256 digest, and no data");
  }
  return absl::OkStatus();
}

// Packet::Clear would keep the memory of the data.
void Discard(Packet& packet) { Packet().Swap(&packet); }

OffloadOptions OffloadOf(const v1::Batch& batch) {
  return {.may_stand_in = true, .durable = !batch.transient()};
}

}  // namespace

// A worker outlasts any outage of its coordinator, so its transfers and waits do too.
Services::Services(const std::shared_ptr<Channel>& channel, uint64_t shared_cache_bytes)
    : client(channel, {.patience = absl::InfiniteDuration(),
                       .on_block =
                           [](bool blocked) {
                             if (current_attempt != nullptr) current_attempt->SetBlocked(blocked);
                           },
                       .cache_blobs = true}),
      shared_cache(client.blobs(), shared_cache_bytes) {}

void Attempt::Begin(Task task, uint32_t slot) {
  claim_ = task.claim();
  task_ = std::move(task);
  slot_ = slot;
  shortage_ = absl::OkStatus();
  // Whoever had a Reply may still listen to its token.
  if (std::exchange(deferred_, false) || interruption_.load() != Interruption::kNone) {
    interruption_ = Interruption::kNone;
    stop_ = std::stop_source();
  }
}

std::stop_source Attempt::Interrupt(Interruption cause) {
  if (interruption_.load() == Interruption::kNone) interruption_ = cause;
  return stop_;
}

bool Attempt::Run(Clock::time_point start) {
  input_ = &task_.delivery->InputAt(task_.place, unpacked_input_);
  start_ = start;
  current_attempt = this;
  handler_status_ = CatchExceptions([this] { return CallHandler(); }, stack_trace_);
  current_attempt = nullptr;
  if (deferred_ && !half_ended_.exchange(true)) return false;
  End();
  return true;
}

void Attempt::Defer() {
  CHECK(!deferred_) << "a task has one Reply";
  deferred_ = true;
  half_ended_ = false;
}

void Attempt::Resolve(absl::Status status) {
  reply_status_ = std::move(status);
  if (!half_ended_.exchange(true)) return;
  End();
  OnResolved();
}

void Attempt::End() {
  // An exception says more than the reply that it made the handler drop.
  absl::Status status = std::exchange(handler_status_, absl::OkStatus());
  status.Update(std::exchange(reply_status_, absl::OkStatus()));
  if (yielder_ != nullptr) status.Update(yielder_->Flush());
  if (publisher_.has_value()) status.Update(publisher_->Flush());
  if (!status.ok()) Fail(v1::FAILURE_REASON_ERROR, status, std::exchange(stack_trace_, {}));

  if (!output_wanted()) {
    Discard(output_);
  } else if (const absl::Status packed = PackOutput(); !packed.ok()) {
    Discard(output_);
    // The handler's own error says more than one about the output that it left.
    if (status.ok()) {
      Fail(v1::FAILURE_REASON_INVALID_OUTPUT, WithContext(packed, "bad output"), "");
    }
  }
  run_time_ = told_run_time_.has_value() ? *told_run_time_ : Clock::now() - start_;
  Conclude();

  // The message that the input lies in stays for as long as any of its tasks does.
  if (std::exchange(input_inflated_, false) ||
      unpacked_input_.data().capacity() > 2 * kMaxPackedBytes) {
    Discard(unpacked_input_);
    std::string().swap(*input().mutable_data());
  }
  task_ = {};
  shared_blob_.reset();
  written_.reset();
  publisher_.reset();
  yielder_.reset();
  if (was_signalled_ != nullptr) WatchForShutdown(nullptr);
  told_run_time_.reset();
  numbered_children_ = 0;
  has_keyed_children_ = false;
}

absl::Status Attempt::CallHandler() {
  const Delivery& delivery = *task_.delivery;
  if (delivery.handler == nullptr) {
    return absl::NotFoundError(
        absl::StrCat("this worker has no handler `", batch().handler(), "`"));
  }
  shared_ = delivery.shared == nullptr ? &Packet::default_instance() : delivery.shared.get();
  if (shared_->has_blob() && !delivery.handler->options.stream_shared) {
    absl::StatusOr<std::shared_ptr<const Packet>> loaded = services_.shared_cache.Get(*shared_);
    if (!loaded.ok()) return WithContext(loaded.status(), "cannot fetch the shared packet");
    shared_blob_ = *std::move(loaded);
    shared_ = shared_blob_.get();
  }
  if (input().has_blob() && !delivery.handler->options.stream_input) {
    input_inflated_ = true;
    TOWLINE_RETURN_IF_ERROR(
        WithContext(client().blobs().Inflate(input(), UntilCancelled()), "cannot fetch the input"));
  }
  return delivery.handler->function(*this);
}

absl::Status Attempt::PackOutput() {
  if (written_.has_value() && written_->in_memory()) {
    output_.clear_blob();
    output_.set_data(std::move(*written_).Take());
  } else if (written_.has_value()) {
    TOWLINE_RETURN_IF_ERROR(UploadOutput(
        [this](uint64_t offset, size_t max_bytes) { return written_->Read(offset, max_bytes); }));
  }
  if (output_blob_) output_blob_.WriteTo(output_);
  if (output_.type() != safe_type_ && IsSafeType(output_.type())) safe_type_ = output_.type();
  packs_output_ =
      IsBare(output_) && output_.data().size() <= kMaxPackedBytes && output_.type() == safe_type_;
  if (packs_output_) {
    output_bytes_ = output_.data().size() + output_.type().size();
    return absl::OkStatus();
  }
  TOWLINE_RETURN_IF_ERROR(ValidateOutput(output_));

  TOWLINE_ASSIGN_OR_RETURN(
      output_blob_, client().blobs().Offload(output_, OffloadOf(batch()), WhileOutputWanted()));
  if (output_blob_) output_blob_.WriteTo(output_);
  const size_t bytes = output_.ByteSizeLong();
  if (bytes > kMaxPacketBytes) {
    return absl::ResourceExhaustedError(
        absl::StrCat("even without its data it is over the limit of ", kMaxPacketBytes, " bytes"));
  }
  output_bytes_ = bytes;
  return absl::OkStatus();
}

void Attempt::Fail(v1::FailureReason reason, const absl::Status& status, std::string stack_trace) {
  if (const RegisteredHandler* handler = task_.delivery->handler;
      handler != nullptr && handler->site.line() != 0) {
    absl::StrAppend(&stack_trace, "    in handler `", batch().handler(), "`, registered at ",
                    handler->site.file_name(), ":", handler->site.line(), "\n");
  }
  const std::string message = absl::IsUnknown(status) && !status.message().empty()
                                  ? std::string(status.message())
                                  : status.ToString();
  v1::Failure& failure = failure_.emplace();
  failure.set_reason(reason);
  failure.set_message(ToUtf8(message, kMaxFailureMessageBytes));
  failure.set_stack_trace(ToUtf8(stack_trace, kMaxStackTraceBytes));
}

// A handler that was told to stop may have done half its work, whatever it returned.
void Attempt::Conclude() {
  const Interruption cause = interruption_.load();
  const absl::Duration timeout = task_.delivery->timeout;
  if (cause == Interruption::kCancelled) {
    Fail(v1::FAILURE_REASON_CANCELLED, absl::UnknownError("cancelled"), "");
  } else if (cause == Interruption::kTimedOut ||
             (timeout != absl::InfiniteDuration() && absl::FromChrono(run_time_) > timeout)) {
    Fail(v1::FAILURE_REASON_TIMED_OUT,
         absl::UnknownError(absl::StrCat("timed out after ", absl::FormatDuration(timeout))), "");
  } else if (cause == Interruption::kNone && shortage_.ok() && EndedByShutdown()) {
    Fail(v1::FAILURE_REASON_WORKER_LOST, absl::UnknownError("its worker was shut down"), "");
  }
  abandoned_ = cause == Interruption::kWorkerLeaves ||
               (was_signalled_ != nullptr && interruption_.load() == Interruption::kWorkerLeaves);
}

bool Attempt::EndedByShutdown() {
  if (was_signalled_ == nullptr &&
      (!failure_.has_value() || deferred_ || delegate != nullptr || batch().pinned())) {
    return false;
  }
  const absl::Duration wait =
      std::min(absl::FromChrono(run_time_) / shutdown_waits_.run_time_per_wait, kLongestWait);
  const absl::Notification& drained = services_.drained;
  const auto await_drain = [&] {
    return wait < kShortestWait ? drained.HasBeenNotified()
                                : drained.WaitForNotificationWithTimeout(wait);
  };
  if (was_signalled_ == nullptr) {
    return (wait >= kShortestWait || drained.HasBeenNotified()) && HasHadChildren() &&
           await_drain();
  }
  if (await_drain() && !was_signalled_()) WaitForCancellation(kWaitInDrain);
  return was_signalled_() && drained.WaitForNotificationWithTimeout(shutdown_waits_.after_signal);
}

bool Attempt::Report(Outbox& outbox) {
  const bool postponed = !shortage_.ok();
  const bool has_outcome = !postponed && !abandoned_;
  if (postponed) outbox.returned().push_back(claim_.attempt_id);
  if (std::exchange(packs_output_, false) && has_outcome && !failure_.has_value() &&
      outbox.AddSuccess(claim_, output_, run_time_)) {
    // The memory of a small output serves the next.
    output_.data().capacity() > 2 * kMaxPackedBytes ? Discard(output_) : output_.Clear();
    output_bytes_ = 0;
    return true;
  }
  if (has_outcome) {
    const size_t failure_bytes = failure_.has_value() ? failure_->ByteSizeLong() : 0;
    v1::Outcome& outcome = outbox.AddOutcome(claim_, output_bytes_ + failure_bytes);
    if (output_blob_) outbox.KeepBlob(claim_, output_blob_);
    if (output_bytes_ > 0 || !failure_.has_value()) MovePacket(output_, *outcome.mutable_output());
    if (failure_.has_value()) *outcome.mutable_failure() = *std::move(failure_);
    ToProto(absl::FromChrono(run_time_), outcome.mutable_run_time());
  }
  output_.Clear();
  output_blob_ = {};
  output_bytes_ = 0;
  failure_.reset();
  return postponed || has_outcome;
}

v1::TaskRef Attempt::task() const {
  v1::TaskRef task;
  task.set_group_id(claim_.group_id);
  task.set_index(claim_.index);
  return task;
}

absl::Status Attempt::ReadInput(Blobs::Sink sink) {
  if (!input().has_blob()) return sink(input().data());
  return client().blobs().Get(input().blob(), [&](absl::string_view piece) {
    return cancelled() ? absl::CancelledError("the task was told to stop") : sink(piece);
  });
}

absl::Status Attempt::WriteOutput(absl::string_view piece) {
  if (!written_.has_value()) written_.emplace();
  return written_->Append(piece);
}

absl::Status Attempt::UploadOutput(Blobs::Reader reader) {
  TOWLINE_ASSIGN_OR_RETURN(output_blob_, client().blobs().WriteFrom(reader, WhileOutputWanted()));
  return absl::OkStatus();
}

absl::Status Attempt::SetOutput(const BlobView& bytes) {
  TOWLINE_ASSIGN_OR_RETURN(output_blob_, client().blobs().Offload(bytes.data(), OffloadOf(batch()),
                                                                  WhileOutputWanted()));
  if (!output_blob_) output_.set_data(std::string(bytes.data()));
  return absl::OkStatus();
}

Publisher& Attempt::publisher() {
  if (!publisher_.has_value()) publisher_ = client().NewPublisher();
  return *publisher_;
}

absl::Status Attempt::Yield(Input item) {
  if (!batch().has_yield_to()) {
    return absl::FailedPreconditionError(
        "the task has no queue to yield to; start it with an Enqueuer, or with `yield_to`");
  }
  if (yielder_ == nullptr) {
    yielder_ = Yielder::Create(client(), batch().yield_to().queue(), task(), stop_token(),
                               [this](bool blocked) { SetBlocked(blocked); });
  }
  if (item.view() != nullptr) {
    TOWLINE_ASSIGN_OR_RETURN(
        BlobLease blob,
        client().blobs().Offload(item.view()->data(), OffloadOf(batch()), UntilCancelled()));
    if (blob) item.SetBlob(std::move(blob));
  }
  return yielder_->Yield(item);
}

absl::StatusOr<Packet> Attempt::DependencyPacket(size_t position) {
  if (position >= dependency_count()) {
    return absl::OutOfRangeError(
        absl::StrCat("there is no dependency ", position, ": the task has ", dependency_count()));
  }
  const v1::Dependency& dependency = batch().dependencies(static_cast<int>(position));
  if (dependency.has_output()) return dependency.output();

  // The result exists, so this is a transfer, for which the task keeps its slot.
  ResultStream<Packet> stream = client().Results(GroupRef::Id(dependency.task().group_id()),
                                                 {.indices = {dependency.task().index()},
                                                  .lease_blobs = true,
                                                  .on_block = [](bool /*blocked*/) {}});
  return NextResult(stream, absl::InfiniteFuture()).ToStatusOr();
}

void Attempt::NumberChildren(size_t count, SubmitOptions& options) {
  if (!options.keys.empty()) {
    has_keyed_children_ = true;
    return;
  }
  const uint64_t first = std::exchange(numbered_children_, numbered_children_ + count);
  if (!has_keyed_children_) {
    options.first_index = first;
    return;
  }
  // Keyed children take up indices too, so from here on the ordinals have to be keys.
  options.first_index.reset();
  for (size_t i = 0; i < count; ++i) {
    options.keys.push_back(absl::StrCat("towline.child.", first + i));
  }
}

void Attempt::SetBlocked(bool blocked) {
  if (deferred_) return;  // It may be on any thread, so it has none to give up.
  if (blocked) {
    if (blocked_depth_++ == 0) Park();
  } else if (--blocked_depth_ == 0) {
    slot_ = Unpark();
  }
}

}  // namespace internal
}  // namespace towline
