#include "client/pipeline/module.h"

#include <glog/logging.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/pipeline/runner.h"
#include "common/limits.h"
#include "common/status.h"

namespace towline::pipeline {
namespace internal {
namespace {

// Together these stay well within what a consumer may hold.
constexpr size_t kMaxPasses = 16384;

absl::Status CheckCount(const char* option, size_t value, size_t least, size_t most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(option, " must be from ", least, " to ", most, ", not ", value));
}

template <typename T>
const T* FindTwice(const std::vector<T>& list) {
  for (auto next = list.begin(); next != list.end(); ++next) {
    if (std::find(list.begin(), next, *next) != next) return &*next;
  }
  return nullptr;
}

absl::Status CheckQueues(const Context& context) {
  const ModuleOptions& options = context.options;
  std::vector<Queue> inputs;
  inputs.reserve(options.inputs.size());
  for (const InputQueue& input : options.inputs) inputs.push_back(input.queue);
  std::vector<Queue> outputs = options.outputs;
  if (options.failed_inputs.has_value()) outputs.push_back(*options.failed_inputs);

  const void* client = nullptr;
  for (const std::vector<Queue>* side : {&inputs, &outputs}) {
    TOWLINE_RETURN_IF_ERROR(
        CheckCount("the number of queues on each side", side->size(), 0, kMaxQueuesPerExchange));
    if (const Queue* twice = FindTwice(*side)) {
      return absl::InvalidArgumentError(
          absl::StrCat("it has queue `", twice->name(), "` twice on one side"));
    }
    for (const Queue& queue : *side) {
      const void* home = queue.store()->home();
      if (client == nullptr) client = home;
      if (home == nullptr || home == client) continue;
      return absl::InvalidArgumentError("its queues are of two clients; open them all with one");
    }
  }
  if (const std::string* twice = FindTwice(context.input_names)) {
    return absl::InvalidArgumentError(absl::StrCat("two inputs are named `", *twice, "`"));
  }
  return absl::OkStatus();
}

absl::Status CheckOptions(const Context& context) {
  const ModuleOptions& options = context.options;
  TOWLINE_RETURN_IF_ERROR(
      CheckCount("the length of its name", options.name.size(), 1, kMaxNameBytes));
  if (!context.step && !context.async_step) return absl::InvalidArgumentError("it has no step");
  if (context.step && options.max_in_flight > 1) {
    return absl::InvalidArgumentError("max_in_flight needs an AsyncStep");
  }
  if (options.deterministic && (!options.inputs.empty() || !options.ordered)) {
    return absl::InvalidArgumentError("only an ordered module without inputs is deterministic");
  }
  TOWLINE_RETURN_IF_ERROR(CheckCount("max_in_flight", options.max_in_flight, 1, kMaxPasses));
  TOWLINE_RETURN_IF_ERROR(CheckCount("reorder_window", options.reorder_window, 0, kMaxPasses));
  TOWLINE_RETURN_IF_ERROR(CheckCount("max_prefetch", options.max_prefetch, 1, kMaxPasses));
  return CheckQueues(context);
}

Context MakeContext(ModuleOptions options, Step step, AsyncStep async_step) {
  std::vector<std::string> names;
  names.reserve(options.inputs.size());
  for (const InputQueue& input : options.inputs) names.push_back(input.name);
  const bool joins_any = options.join == nullptr;
  if (joins_any) options.join = JoinAny();
  return {.options = std::move(options),
          .input_names = std::move(names),
          .joins_any = joins_any,
          .step = std::move(step),
          .async_step = std::move(async_step)};
}

absl::Status AboutModule(const Context& context, const absl::Status& status) {
  return WithContext(status, absl::StrCat("module `", context.options.name, "`"));
}

absl::Status IgnoreDeleted(const absl::Status& status) {
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

}  // namespace

Runner::Runner(ModuleOptions options, Step step, AsyncStep async_step)
    : context_(MakeContext(std::move(options), std::move(step), std::move(async_step))),
      options_status_(AboutModule(context_, CheckOptions(context_))) {}

Runner::~Runner() {
  if (run_.has_value()) run_->Leave(true);
}

Progress Runner::Spin(Mode mode) {
  {
    const std::scoped_lock lock(mutex_);
    if (ended_ || !options_status_.ok()) return Progress::kEnded;
    if (std::exchange(occupied_, true)) {
      LOG(ERROR) << "module `" << context_.options.name << "` is spinning already";
      return Progress::kEnded;
    }
    if (!run_.has_value()) elapsed_.Start(absl::Now());
  }
  // Steps and callbacks have guards of their own. This one is for initialisers and join policies.
  const absl::StatusOr<Progress> progress = Guarded([&] { return Drive(mode); });
  const bool ends = progress.value_or(Progress::kEnded) == Progress::kEnded;
  if (ends) End(progress.status());
  const std::scoped_lock lock(mutex_);
  occupied_ = false;
  return ends ? Progress::kEnded : *progress;
}

absl::Status Runner::Begin() {
  if (!initialized_ && context_.options.initializer) {
    TOWLINE_RETURN_IF_ERROR(WithContext(Guarded(context_.options.initializer), "initialising"));
  }
  initialized_ = true;
  run_.emplace(context_);
  return absl::OkStatus();
}

absl::StatusOr<Progress> Runner::Drive(Mode mode) {
  while (true) {
    const uint64_t epoch = context_.waker->epoch();
    const Intent intent = intent_;
    if (intent >= Intent::kStop) return Progress::kEnded;
    if (!run_.has_value()) TOWLINE_RETURN_IF_ERROR(Begin());
    if (waiting_) NoteWait(Progress::kAgain);
    TOWLINE_ASSIGN_OR_RETURN(const Progress progress, run_->Advance(intent == Intent::kDrain));
    if (progress == Progress::kEnded) {
      finished_outputs_ = true;
      return progress;
    }
    if (progress == Progress::kAgain) continue;
    if (progress == Progress::kPass && mode == Mode::kParallel) continue;
    TOWLINE_RETURN_IF_ERROR(run_->Pause());
    if (progress != Progress::kPass) NoteWait(progress);
    if (mode == Mode::kSequential) return progress;
    context_.waker->Wait(epoch, absl::InfiniteFuture());
  }
}

void Runner::NoteWait(Progress progress) {
  const absl::Time now = absl::Now();
  const std::scoped_lock lock(mutex_);
  blocked_on_input_.Stop(now);
  blocked_on_output_.Stop(now);
  if (progress == Progress::kNoInput) blocked_on_input_.Start(now);
  if (progress == Progress::kNoRoom) blocked_on_output_.Start(now);
  waiting_ = progress == Progress::kNoInput || progress == Progress::kNoRoom;
}

void Runner::End(absl::Status status) {
  const bool aborted = intent_ == Intent::kAbort;
  if (aborted) status = absl::OkStatus();  // Its queues are being closed under it.
  if (run_.has_value()) run_->Leave(!aborted);
  run_.reset();
  finished_outputs_ = finished_outputs_ || aborted;
  if (finished_outputs_) {
    for (const Queue& output : context_.options.outputs) {
      status.Update(IgnoreDeleted(output.Close({.writer = context_.options.name})));
    }
  }
  NoteWait(Progress::kEnded);
  const std::scoped_lock lock(mutex_);
  elapsed_.Stop(absl::Now());
  status_ = AboutModule(context_, status);
  ended_ = true;
}

void Runner::Intend(Intent intent) {
  {
    const std::scoped_lock lock(mutex_);
    intent_ = std::max(intent_.load(), intent);
  }
  context_.waker->Notify();
}

absl::Status Runner::CloseInputs(bool discard, absl::Time deadline) const {
  absl::Status status;
  for (const InputQueue& input : context_.options.inputs) {
    status.Update(IgnoreDeleted(input.queue.Close({.discard = discard}, deadline)));
  }
  return AboutModule(context_, status);
}

absl::Status Runner::Shutdown(absl::Time deadline) {
  if (const std::scoped_lock lock(mutex_); std::exchange(shut_down_, true)) {
    LOG(WARNING) << "module `" << context_.options.name << "` is shut down already";
    return absl::OkStatus();
  }
  Intend(Intent::kDrain);
  absl::Status status = CloseInputs(false, deadline);
  const std::scoped_lock lock(mutex_);
  shut_down_ = status.ok();  // Otherwise it can be tried again.
  return status;
}

absl::Status Runner::Abort(absl::Time deadline) {
  Intend(Intent::kAbort);
  return CloseInputs(true, deadline);
}

absl::Status Runner::Restart(absl::Time deadline) {
  TOWLINE_RETURN_IF_ERROR(options_status_);
  if (const std::scoped_lock lock(mutex_); std::exchange(occupied_, true)) {
    return AboutModule(context_, absl::FailedPreconditionError("it spins; end it first"));
  }
  const absl::Cleanup vacate = [this] {
    const std::scoped_lock lock(mutex_);
    occupied_ = false;
  };
  if (run_.has_value()) End(absl::OkStatus());  // It was spun in sequential mode.
  // Reopening an open queue would only forget its other writers.
  const auto reopen = [&](const Queue& queue, bool has_finished) -> absl::Status {
    TOWLINE_ASSIGN_OR_RETURN(const v1::QueueInfo info, queue.Info(deadline));
    return info.closed() || has_finished ? queue.Reopen(deadline) : absl::OkStatus();
  };
  for (const InputQueue& input : context_.options.inputs) {
    TOWLINE_RETURN_IF_ERROR(AboutModule(context_, reopen(input.queue, false)));
  }
  for (const Queue& output : context_.options.outputs) {
    TOWLINE_RETURN_IF_ERROR(AboutModule(context_, reopen(output, finished_outputs_)));
  }
  finished_outputs_ = false;
  const std::scoped_lock lock(mutex_);
  intent_ = Intent::kRun;
  shut_down_ = false;
  ended_ = false;
  status_ = absl::OkStatus();
  return absl::OkStatus();
}

void Runner::Excuse() {
  const std::scoped_lock lock(mutex_);
  status_ = absl::OkStatus();
}

// An item counts in its queue from when it is put until its output has been, so there is no gap.
bool Runner::is_working() const {
  const auto has_items = [](const InputQueue& input) {
    const absl::StatusOr<v1::QueueInfo> info =
        input.queue.Info(absl::Now() + queue_internal::kAnswerTime);
    return info.ok() ? info->waiting() + info->leased() > 0 : !absl::IsNotFound(info.status());
  };
  const std::vector<InputQueue>& inputs = context_.options.inputs;
  return inputs.empty() ? context_.in_hand.load() : std::ranges::any_of(inputs, has_items);
}

absl::Status Runner::status() const {
  TOWLINE_RETURN_IF_ERROR(options_status_);
  const std::scoped_lock lock(mutex_);
  return status_;
}

ModuleStats Runner::stats() const {
  const std::scoped_lock lock(mutex_, context_.mutex);
  const absl::Time now = absl::Now();
  ModuleStats stats = {.name = context_.options.name,
                       .outputs = context_.outputs.value(),
                       .skipped = context_.skipped.value(),
                       .failed = context_.failed.value(),
                       .dropped = context_.dropped.value(),
                       .sink_errors = context_.sink_errors.value(),
                       .last_sink_error = context_.last_sink_error,
                       .elapsed = elapsed_.Read(now),
                       .busy = absl::Nanoseconds(context_.busy_nanos.value()),
                       .max_in_flight = context_.options.max_in_flight,
                       .blocked_on_input = blocked_on_input_.Read(now),
                       .blocked_on_output = blocked_on_output_.Read(now)};
  stats.passes = stats.outputs + stats.skipped + stats.failed;
  return stats;
}

}  // namespace internal

using internal::Runner;

double ModuleStats::passes_per_second() const {
  return elapsed > absl::ZeroDuration()
             ? static_cast<double>(passes) / absl::ToDoubleSeconds(elapsed)
             : 0;
}

absl::Duration ModuleStats::time_per_pass() const {
  return passes == 0 ? absl::ZeroDuration() : busy / passes;
}

Module::Module(ModuleOptions options, Step step)
    : runner_(std::make_unique<Runner>(std::move(options), std::move(step), nullptr)) {}

Module::Module(ModuleOptions options, AsyncStep step)
    : runner_(std::make_unique<Runner>(std::move(options), nullptr, std::move(step))) {}

Module::~Module() = default;

const ModuleOptions& Module::options() const { return runner_->context().options; }

Module& Module::OnOutput(std::function<absl::Status(const SharedPacket&)> callback) {
  runner_->context().output_callbacks.push_back(std::move(callback));
  return *this;
}

Module& Module::OnFailure(std::function<void(const NoOutput&)> callback) {
  runner_->context().failure_callbacks.push_back(std::move(callback));
  return *this;
}

bool Module::Spin(Mode mode) { return runner_->Spin(mode) != internal::Progress::kEnded; }
absl::Status Module::Shutdown(absl::Time deadline) { return runner_->Shutdown(deadline); }
absl::Status Module::Abort(absl::Time deadline) { return runner_->Abort(deadline); }
void Module::Stop() { runner_->Intend(Runner::Intent::kStop); }
bool Module::is_working() const { return runner_->is_working(); }
absl::Status Module::status() const { return runner_->status(); }
ModuleStats Module::stats() const { return runner_->stats(); }
absl::Status Module::Restart(absl::Time deadline) { return runner_->Restart(deadline); }

}  // namespace towline::pipeline
