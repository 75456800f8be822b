#include "client/middleware/chain.h"

#include <glog/logging.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace towline::middleware {
namespace {

constexpr char kStoppedMessage[] = "the chain has stopped";

std::vector<std::string> Labels(const ChainOptions& options, uint32_t node_id, bool distributed) {
  std::vector<std::string> labels = {absl::StrCat("node.", node_id),
                                     distributed ? "distributed" : "standalone"};
  if (options.async) labels.emplace_back("async");
  labels.insert(labels.end(), options.labels.begin(), options.labels.end());
  return labels;
}

// A listener can fail on every event, so each error is logged only at first.
std::function<void(const absl::Status&)> LogSome() {
  return [count = std::make_shared<std::atomic<uint64_t>>(0)](const absl::Status& error) {
    const uint64_t number = ++*count;
    LOG_IF(WARNING, number <= 10 || number % 1000 == 0)
        << error << " (listener error " << number << ")";
  };
}

std::function<void(const absl::Status&)> Reporter(const ChainOptions& options) {
  if (!options.on_listener_error) return LogSome();
  return [report = options.on_listener_error, log = LogSome()](const absl::Status& error) {
    const absl::Status status = internal::Call(report, error);
    if (!status.ok()) log(WithContext(status, "on_listener_error"));
  };
}

}  // namespace

Chain::Chain(const ChainOptions& options, std::unique_ptr<TeamLink> link)
    : place_(link == nullptr ? Place() : link->place()),
      labels_(Labels(options, place_.node_id, link != nullptr)),
      mailbox_(context_, Reporter(options)),
      pool_(options.async ? std::make_unique<internal::Pool>(std::max<size_t>(options.pool_size, 1))
                          : nullptr),
      link_(std::move(link)) {}

Chain::~Chain() {
  Stop();
  CompleteStep();
}

void Chain::Start(const Context& defaults) {
  v1::ChainContext message = defaults.ToProto();
  CompleteStep();
  context_.Reset(std::move(message));
  ClearFailure();
  fronts_ = 0;
  has_run_ = false;
  if (link_ != nullptr) return;
  mailbox_.ForgetBefore(std::numeric_limits<int64_t>::max());
  finished_ = false;
}

void Chain::Use(Middleware middleware, std::optional<Lock> lock) {
  entries_.push_back({Decorate(std::move(middleware)), std::move(lock)});
}

void Chain::UseWrapper(Wrapper wrapper) {
  for (Entry& entry : entries_) entry.middleware = wrapper(entry.middleware);
  wrappers_.push_back(std::move(wrapper));
}

Middleware Chain::Decorate(Middleware middleware) const {
  for (const Wrapper& wrapper : wrappers_) middleware = wrapper(std::move(middleware));
  return middleware;
}

absl::Status Chain::Run(int64_t max_step) {
  if (max_step < 0) return absl::InvalidArgumentError("max_step must not be negative");
  if (std::exchange(has_run_, true)) {
    return absl::FailedPreconditionError("the chain has run; call Start to run it again");
  }
  Listen();
  for (int64_t step = 1; step <= max_step; ++step) {
    for (const Entry& entry : entries_) ScheduleFront(entry.middleware, entry.lock);
    CompleteStep();
    if (step == max_step || context_.failed() || finished()) break;
    NextStep();
  }
  absl::Status status = context_.failure();
  if (status.ok()) status = Finish();
  return stopped_ && absl::IsCancelled(status) ? absl::OkStatus() : status;
}

absl::Status Chain::Forward(Middleware middleware, const std::optional<Lock>& lock) {
  Listen();
  ScheduleFront(Decorate(std::move(middleware)), lock);
  return context_.failure();
}

absl::Status Chain::Backward() {
  ScheduleBacks();
  return context_.failure();
}

absl::Status Chain::Sync() {
  if (pool_ != nullptr) pool_->Wait(context_.stop_token());
  return context_.failure();
}

absl::Status Chain::Renew() {
  CompleteStep();
  absl::Status status = context_.failure();
  ClearFailure();
  NextStep();
  return status;
}

void Chain::ScheduleFront(const Middleware& middleware, const std::optional<Lock>& lock) {
  const size_t position = fronts_++;
  const Lock::Turn turn(lock);
  if (pool_ == nullptr) {
    Back back = RunFront(middleware, turn, position);
    if (!back.empty()) stack_.push_back({position, lock, std::move(back)});
    return;
  }
  // The back takes its place now, so that the stack's order does not depend on the threads' pace.
  std::promise<Back> back;
  if (middleware.yields()) stack_.push_back({position, lock, Back(), back.get_future()});
  pool_->Add([this, middleware, turn, position, back = std::move(back)]() mutable {
    back.set_value(RunFront(middleware, turn, position));
  });
}

void Chain::ScheduleBacks() {
  for (; !stack_.empty(); stack_.pop_back()) {
    Stacked& top = stack_.back();
    const Lock::Turn turn(top.lock);
    if (pool_ == nullptr) {
      RunBack(top.back, turn, top.position);
      continue;
    }
    pool_->Add([this, turn, position = top.position, later = std::move(top.later)]() mutable {
      Back back = later.get();
      RunBack(back, turn, position);
    });
  }
}

Back Chain::RunFront(const Middleware& middleware, const Lock::Turn& turn, size_t position) {
  Back back;
  turn.Use([&] {
    if (context_.failed()) return;
    absl::StatusOr<Back> front = Wrap(middleware, context_);
    if (front.ok()) {
      back = *std::move(front);
    } else {
      FailHalf(front.status(), "front", position);
    }
  });
  return back;
}

void Chain::RunBack(Back& back, const Lock::Turn& turn, size_t position) {
  turn.Use([&] {
    if (const absl::Status status = back.Run(); !status.ok()) FailHalf(status, "back", position);
  });
}

void Chain::FailHalf(const absl::Status& error, const char* half, size_t position) {
  context_.Fail(WithContext(error, absl::StrCat("step ", context_.total_step(), ", ", half,
                                                " half of middleware ", position)));
}

void Chain::CompleteStep() {
  if (pool_ != nullptr) pool_->Wait();
  ScheduleBacks();
  if (pool_ != nullptr) pool_->Wait();
}

void Chain::NextStep() {
  context_.Renew();
  mailbox_.ForgetBefore(context_.total_step());
  fronts_ = 0;
}

void Chain::ClearFailure() {
  const std::scoped_lock lock(mutex_);
  if (ended_.ok()) context_.ClearFailure();
}

absl::Status Chain::Emit(std::string name, Input payload, EmitOptions options) {
  TOWLINE_RETURN_IF_ERROR(internal::ValidateEventName(name));
  if (absl::StartsWith(name, "towline.")) {
    return absl::InvalidArgumentError("event names that begin with `towline.` are reserved");
  }
  if (options.only_local && options.only_remote) {
    return absl::InvalidArgumentError("set only_local or only_remote, not both");
  }
  TOWLINE_RETURN_IF_ERROR(ended());
  Event event;
  event.set_name(std::move(name));
  std::move(payload).MoveTo(*event.mutable_payload());
  event.set_node_id(node_id());
  event.set_total_step(context_.total_step());
  if (link_ != nullptr && !options.only_local) {
    TOWLINE_RETURN_IF_ERROR(link_->Send(event));
  }
  if (!options.only_remote) mailbox_.Deliver(std::move(event));
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Event>> Chain::WaitFor(const std::string& name,
                                                    WaitForOptions options) {
  TOWLINE_RETURN_IF_ERROR(internal::ValidateEventName(name));
  Listen();
  const absl::StatusOr<std::shared_ptr<const Event>> event = mailbox_.Wait(name, options.timeout);
  if (event.ok() && *event != nullptr) return **event;
  if (event.ok() || (options.ignore_timeout && absl::IsDeadlineExceeded(event.status()))) {
    return std::nullopt;
  }
  return event.status();
}

absl::Status Chain::Barrier(absl::Duration timeout) {
  TOWLINE_RETURN_IF_ERROR(ended());
  if (link_ == nullptr) return absl::OkStatus();
  Listen();
  return link_->Barrier(timeout, context_.stop_token());
}

absl::Status Chain::Finish() {
  TOWLINE_RETURN_IF_ERROR(ended());
  finished_ = true;
  return link_ == nullptr ? absl::OkStatus() : link_->Finish();
}

void Chain::Stop() {
  if (stopped_.exchange(true)) return;
  const absl::Status failure = context_.failure();
  End(absl::CancelledError(kStoppedMessage));
  if (link_ != nullptr) link_->Leave(failure);
}

bool Chain::MatchLabels(const std::vector<std::string>& globs) const {
  for (const std::string& glob : globs) {
    for (const std::string& label : labels_) {
      if (internal::MatchesGlob(glob, label)) return true;
    }
  }
  return false;
}

void Chain::Listen() {
  if (link_ == nullptr) return;
  std::call_once(listening_, [this] {
    link_->Listen({
        .on_event = [this](Event event) { mailbox_.Deliver(std::move(event)); },
        .on_finish =
            [this] {
              finished_ = true;
              mailbox_.EndWaits();  // Their emitters may have made their last step.
            },
        .on_failure = [this](const absl::Status& error) { End(error); },
    });
  });
}

void Chain::End(const absl::Status& reason) {
  {
    const std::scoped_lock lock(mutex_);
    ended_.Update(reason);
  }
  context_.Fail(reason);
}

absl::Status Chain::ended() const {
  const std::scoped_lock lock(mutex_);
  return ended_;
}

}  // namespace towline::middleware
