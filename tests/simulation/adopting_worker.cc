#include "tests/simulation/adopting_worker.h"

#include <utility>

#include "common/time.h"
#include "tests/simulation/claim.h"

namespace towline::simulation {

AdoptingWorker::AdoptingWorker(World& world, Coordinator& coordinator, std::string name_space,
                               v1::Hello hello, Handlers handlers)
    : world_(world),
      coordinator_(coordinator),
      name_space_(std::move(name_space)),
      hello_(std::move(hello)),
      handlers_(std::move(handlers)) {
  Connect();
}

AdoptingWorker::~AdoptingWorker() {
  if (stream_ != nullptr) stream_->Abandon(Stream::kPeer);
}

void AdoptingWorker::Succeed(uint64_t attempt_id, const std::string& output) {
  v1::Outcome outcome;
  outcome.set_attempt_id(attempt_id);
  outcome.mutable_output()->set_data(output);
  End(outcome);
}

void AdoptingWorker::Fail(uint64_t attempt_id, const std::string& message) {
  v1::Outcome outcome;
  outcome.set_attempt_id(attempt_id);
  outcome.mutable_failure()->set_message(message);
  End(outcome);
}

void AdoptingWorker::End(const v1::Outcome& outcome) {
  const auto held = held_.find(outcome.attempt_id());
  if (held == held_.end() || held->second.outcome.has_value()) return;
  held->second.outcome = outcome;
  unacknowledged_.push_back(outcome.attempt_id());
  v1::WorkRequest request;
  *request.add_outcomes() = outcome;
  Send(request);
}

void AdoptingWorker::Leave() {
  leaving_ = true;
  v1::WorkRequest request;
  request.set_goodbye(true);
  Send(request);
}

void AdoptingWorker::Connect() {
  const auto on_message = [this](const MessagePtr& message) {
    Receive(static_cast<const v1::WorkResponse&>(*message));
  };
  const auto on_end = [this](const absl::Status& status) {
    stream_ = nullptr;
    has_left_ = status.ok() || absl::IsAborted(status);
    if (has_left_) return;
    const bool away = hello_.has_host() && world_.Fault(world_.mix().partition);
    world_.After(away ? world_.Outage() : absl::ZeroDuration(), lifetime_, [this] { Connect(); });
  };
  stream_ = coordinator_.Connect(Coordinator::Service::kWorker, name_space_, {on_message, on_end});
  if (stream_ == nullptr) {
    return world_.After(world_.ReconnectDelay(), lifetime_, [this] { Connect(); });
  }
  v1::WorkRequest request;
  request.set_goodbye(leaving_);
  *request.mutable_hello() = hello_;
  hello_.set_earlier_streams(hello_.earlier_streams() + 1);
  unacknowledged_.clear();
  acknowledged_ = 0;
  for (const auto& [id, held] : held_) {
    *request.mutable_hello()->add_claims() = held.claim;
    if (!held.outcome.has_value()) continue;
    *request.add_outcomes() = *held.outcome;
    unacknowledged_.push_back(id);
  }
  Send(request);
}

void AdoptingWorker::Receive(const v1::WorkResponse& response) {
  for (const v1::Batch& batch : response.batches()) {
    for (const v1::Assignment& task : batch.tasks()) {
      held_[task.attempt_id()] = {ClaimOf(batch, task)};
      handlers_.on_task(batch, task);
    }
  }
  for (const uint64_t id : response.cancel()) handlers_.on_cancel(id);
  for (; acknowledged_ < response.acknowledged(); ++acknowledged_, unacknowledged_.pop_front()) {
    const auto held = held_.extract(unacknowledged_.front());
    handlers_.on_acknowledged(held.mapped().outcome.value_or(v1::Outcome()));
  }
}

void AdoptingWorker::Send(v1::WorkRequest request) {
  if (stream_ == nullptr) return;
  stream_->Send(Stream::kPeer, std::make_shared<v1::WorkRequest>(std::move(request)));
}

v1::Hello AdoptingHello(const std::string& name, const std::string& handler, absl::Duration grace) {
  v1::Hello hello;
  hello.set_name(name);
  hello.set_incarnation(1);
  hello.add_handlers(handler);
  ToProto(grace, hello.mutable_capabilities()->mutable_adoption_grace());
  return hello;
}

}  // namespace towline::simulation
