// The worker's side of towline/v1/worker.proto.

#include <glog/logging.h>

#include <utility>

#include "absl/container/flat_hash_set.h"
#include "common/pack.h"
#include "common/status.h"
#include "common/time.h"
#include "worker/runtime/runtime.h"

namespace towline::internal {

void Runtime::OnConnect() {
  const absl::MutexLock lock(&mutex_);
  stream_ = {.open = true};
}

absl::Status Runtime::OnMessage(Parser parse) {
  const auto message = std::make_shared<const Boxed<v1::WorkResponse>>();
  v1::WorkResponse& response = **message;
  // INVALID_ARGUMENT would be taken for the coordinator's refusal of this worker.
  if (!parse(response).ok()) return absl::InternalError("the coordinator sent a malformed message");
  std::vector<std::shared_ptr<const Delivery>> deliveries;
  for (v1::Batch& batch : *response.mutable_batches()) {
    TOWLINE_ASSIGN_OR_RETURN(deliveries.emplace_back(), Unpack(message, batch));
  }

  std::vector<Outbox::Message> acknowledged;
  const absl::MutexLock lock(&mutex_);
  if (!std::exchange(stream_.accepted, true)) changed_.SignalAll();
  for (const std::shared_ptr<const Delivery>& delivery : deliveries) {
    (delivery->batch.without_slot() ? without_slot_ : backlog_).Add(delivery);
  }
  if (response.drain()) BeginDrain(drain_grace_);
  if (phase_ != Phase::kWorking) {
    ReturnBacklog();
    without_slot_.RemoveUnpinned(outbox_.returned());
  }
  if (!response.retract().empty() || !response.cancel().empty()) Withdraw(response);
  acknowledged = outbox_.Acknowledge(response.acknowledged());
  if (phase_ == Phase::kStopping) changed_.SignalAll();
  // New tasks are no progress: they also come while one outcome breaks every stream.
  if (!acknowledged.empty()) link_.NoteProgress();
  if (!last_disconnection_.ok() && !link_.stalled()) {
    LOG(INFO) << "worker " << hello_.name() << " is connected";
    last_disconnection_ = absl::OkStatus();
  }
  WakeRunner();
  if (!in_shortage()) StartWithoutSlot();
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const Delivery>> Runtime::Unpack(
    const std::shared_ptr<const Boxed<v1::WorkResponse>>& message, v1::Batch& batch) {
  if (!SizesAddUp(batch.packed_tasks().inputs())) {
    return absl::InternalError("the coordinator sent a malformed batch");
  }
  auto made = std::make_shared<Delivery>(message, batch);
  Delivery& delivery = *made;
  if (const auto found = registry_.find(batch.handler()); found != registry_.end()) {
    delivery.handler = &found->second;
  }
  if (const absl::Duration timeout = FromProto(batch.timeout()); timeout > absl::ZeroDuration()) {
    delivery.timeout = timeout;
  }
  if (batch.has_shared()) {
    // On the heap, so that remembering it does not keep the whole message.
    auto shared = std::make_shared<Packet>();
    MovePacket(*batch.mutable_shared(), *shared);
    last_shared_ = std::move(shared);
  }
  if (batch.has_shared() || batch.same_shared()) {
    if (last_shared_ == nullptr) {
      return absl::InternalError("the coordinator referred to a shared packet that it never sent");
    }
    delivery.shared = last_shared_;
  }
  return made;
}

// Attempts are indexed by nothing, which is free per task and costs one pass for each message here.
void Runtime::Withdraw(const v1::WorkResponse& response) {
  const absl::flat_hash_set<uint64_t> retract(response.retract().begin(), response.retract().end());
  const absl::flat_hash_set<uint64_t> cancel(response.cancel().begin(), response.cancel().end());
  std::vector<uint64_t>& returned = outbox_.returned();
  const size_t wanted = returned.size() + retract.size();
  ReclaimAll();
  backlog_.Remove([&](uint64_t id) { return retract.contains(id) || cancel.contains(id); },
                  returned);
  // The coordinator asks for the newest. It gets older ones for those that have started.
  if (starts_out_of_order_ && returned.size() < wanted) {
    backlog_.RemoveLast(wanted - returned.size(), returned);
  }
  without_slot_.Remove([&](uint64_t id) { return cancel.contains(id); }, returned);
  if (phase_ != Phase::kWorking) changed_.SignalAll();  // A drain may have waited for these.
  Interrupt(Interruption::kCancelled,
            [&](const Job& job) { return cancel.contains(job.last_attempt_id()); });
}

const google::protobuf::MessageLite* Runtime::NextMessage() {
  in_flight_.reset();
  const absl::MutexLock lock(&mutex_);
  const auto blank = [this]() -> v1::WorkRequest& {
    in_flight_ = std::make_shared<Boxed<v1::WorkRequest>>();
    return **in_flight_;
  };
  // Kept outcomes wait for the hello's acceptance, or every refused stream would carry them all.
  const bool may_report = stream_.accepted && !stream_.said_goodbye;
  const bool may_leave =
      phase_ == Phase::kGoodbye || (phase_ == Phase::kLeaving && outbox_.all_acknowledged());

  if (!std::exchange(stream_.said_hello, true)) {
    v1::WorkRequest& request = blank();
    WriteHello(*request.mutable_hello());
    stream_.said_draining = phase_ != Phase::kWorking;
    request.set_draining(stream_.said_draining);
  } else if (phase_ != Phase::kWorking && !std::exchange(stream_.said_draining, true)) {
    blank().set_draining(true);
  } else if (may_report &&
             outbox_.has_news(/*with_outcomes=*/gathering_ == absl::InfiniteDuration())) {
    in_flight_ = outbox_.Next();
  } else if (may_report && may_leave) {
    blank().set_goodbye(true);
    stream_.said_goodbye = true;
  }
  stream_.idle = in_flight_ == nullptr;
  return stream_.idle ? nullptr : &**in_flight_;
}

void Runtime::WriteHello(v1::Hello& hello) {
  hello = hello_;
  hello.set_earlier_streams(hellos_said_++);
  outbox_.Rewind();
  outbox_.AddClaims(hello);
  backlog_.AddClaims(hello);
  without_slot_.AddClaims(hello);
  for (const Claim& claim : abandoned_) claim.AddTo(hello);
  for (const Job& job : jobs_) {
    job.claim().AddTo(hello);
    for (const Task& task : job.reserved) task.claim().AddTo(hello);
    if (job.parked) {
      outbox_.SetParked(job.claim().attempt_id, true);
      ReturnBacklog();
    }
  }
}

bool Runtime::OnDisconnect(const absl::Status& status) {
  last_shared_.reset();
  in_flight_.reset();
  const absl::MutexLock lock(&mutex_);
  const StreamState ended = std::exchange(stream_, {});
  changed_.SignalAll();
  if (ended.said_goodbye) {
    phase_ = Phase::kEnded;
    return false;
  }
  // Without a stream, the error is of this side, such as a token file that is being written.
  if (ended.open && (absl::IsAborted(status) || absl::IsInvalidArgument(status))) {
    refusal_ = WithContext(status, "worker " + hello_.name());
    BeginDrain(absl::ZeroDuration());
    if (phase_ >= Phase::kLeaving) phase_ = Phase::kEnded;
    return false;
  }

  absl::Status cause = status.ok() ? absl::UnavailableError("the coordinator hung up") : status;
  LOG_IF(WARNING, cause != last_disconnection_ && phase_ < Phase::kLeaving)
      << "worker " << hello_.name() << " keeps trying to connect: " << cause.message();
  last_disconnection_ = std::move(cause);
  return true;
}

}  // namespace towline::internal
