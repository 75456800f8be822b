#include "worker/worker.h"

#include <glog/logging.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <optional>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "common/limits.h"
#include "common/net/channel.h"
#include "common/status.h"
#include "common/text.h"
#include "worker/machine/cpus.h"
#include "worker/runtime/exceptions.h"
#include "worker/runtime/runtime.h"

namespace towline {
namespace {

constexpr absl::Duration kMaxAdoptionGrace = absl::Hours(1);

absl::Status ValidateName(absl::string_view kind, absl::string_view name) {
  if (!name.empty() && name.size() <= kMaxNameBytes && IsUtf8(name) &&
      std::ranges::none_of(name, absl::ascii_iscntrl)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(kind, " `", ToUtf8(name, kMaxNameBytes),
                                                 "` must be UTF-8 of 1 to ", kMaxNameBytes,
                                                 " bytes, without control characters"));
}

// Containers on the host's network share its name, and their processes have the same numbers. So
// this returns "-cN" for a PID namespace other than the machine's own, whose inode is fixed.
std::string ContainerMark() {
  constexpr ino_t kMachineInode = 0xEFFFFFFC;
  struct stat space = {};
  if (stat("/proc/self/ns/pid", &space) != 0 || space.st_ino == kMachineInode) return "";
  return absl::StrCat("-c", space.st_ino & 0xFFFFFFF);
}

std::string DefaultName() {
  static std::atomic<uint64_t> workers = 0;
  std::string name =
      absl::StrCat(ToUtf8(HostName(), HOST_NAME_MAX + 1), ContainerMark(), "-", getpid());
  if (const uint64_t number = ++workers; number > 1) absl::StrAppend(&name, "-", number);
  return name;
}

// Fills in the defaults, and checks all but the endpoint.
absl::Status Resolve(WorkerOptions& options) {
  if (options.name.empty()) options.name = DefaultName();
  if (options.slots == 0) options.slots = std::min<uint32_t>(UsableCpus(), kMaxSlots);
  TOWLINE_RETURN_IF_ERROR(ValidateName("the worker name", options.name));
  if (options.slots > kMaxSlots) {
    return absl::InvalidArgumentError(absl::StrCat("a worker has at most ", kMaxSlots, " slots"));
  }
  if (options.labels.size() > kMaxLabels || options.resources.size() > kMaxLabels) {
    return absl::InvalidArgumentError(
        absl::StrCat("a worker has at most ", kMaxLabels, " labels, and as many resources"));
  }
  for (const auto& [label, value] : options.labels) {
    TOWLINE_RETURN_IF_ERROR(ValidateName("the label", label));
    if (!value.empty()) TOWLINE_RETURN_IF_ERROR(ValidateName("the label value", value));
  }
  for (const auto& [resource, units] : options.resources) {
    TOWLINE_RETURN_IF_ERROR(ValidateName("the resource", resource));
  }
  if (options.adoption_grace <= absl::ZeroDuration() ||
      options.adoption_grace > kMaxAdoptionGrace) {
    return absl::InvalidArgumentError(absl::StrCat("adoption_grace must be over 0, and at most ",
                                                   absl::FormatDuration(kMaxAdoptionGrace)));
  }
  return absl::OkStatus();
}

// Sets `slots` to what an instance needs.
absl::StatusOr<internal::Concurrency> Resolve(const InstanceOptions& options, uint32_t& slots) {
  if (options.mode == InstanceMode::kSync) {
    slots = 1;
    return internal::Concurrency{.threads = 1, .parks = false};
  }
  if (options.max_in_flight == 0 || options.max_in_flight > kMaxSlots) {
    return absl::InvalidArgumentError(absl::StrCat("max_in_flight must be from 1 to ", kMaxSlots));
  }
  slots = options.max_in_flight;
  const uint32_t threads = options.threads == 0 ? UsableCpus() : options.threads;
  return internal::Concurrency{.threads = std::min(threads, slots)};
}

absl::Status Initialize(absl::string_view owner, const std::function<absl::Status()>& initializer) {
  if (initializer == nullptr) return absl::OkStatus();
  std::string stack_trace;
  absl::Status status = internal::CatchExceptions(initializer, stack_trace);
  if (status.ok()) return status;
  return {status.code(), absl::StrCat("the ", owner, "'s initialiser failed: ", status.message(),
                                      stack_trace.empty() ? "" : "\n", stack_trace)};
}

// An input that is a blob is passed on by its name.
absl::Status Echo(TaskContext& context) {
  MovePacket(context.input(), context.output());
  return absl::OkStatus();
}

}  // namespace

struct Worker::State {
  explicit State(WorkerOptions worker_options) : options(std::move(worker_options)) {}

  absl::Status Add(absl::string_view name, internal::RegisteredHandler handler, bool reserved)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  absl::Status Launch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  absl::Mutex mutex;
  WorkerOptions options ABSL_GUARDED_BY(mutex);
  internal::Registry registry ABSL_GUARDED_BY(mutex);
  absl::Status first_refusal ABSL_GUARDED_BY(mutex);  // Of a handler or an instance.
  std::optional<InstanceOptions> instance ABSL_GUARDED_BY(mutex);
  std::function<absl::Status()> instance_initializer ABSL_GUARDED_BY(mutex);
  uint32_t most_slots ABSL_GUARDED_BY(mutex) = kMaxSlots;
  std::string reason_for_most_slots ABSL_GUARDED_BY(mutex);
  bool started ABSL_GUARDED_BY(mutex) = false;
  bool drained ABSL_GUARDED_BY(mutex) = false;
  std::shared_ptr<internal::Runtime> runtime ABSL_GUARDED_BY(mutex);
  std::optional<absl::Status> end ABSL_GUARDED_BY(mutex);
  std::thread thread;  // Runs the runtime.
};

// NOLINTNEXTLINE(performance-unnecessary-value-param): `emplace` moves it.
absl::Status Worker::State::Add(absl::string_view name, internal::RegisteredHandler handler,
                                bool reserved) {
  TOWLINE_RETURN_IF_ERROR(ValidateName("the handler name", name));
  const std::string subject = absl::StrCat("the handler `", name, "`");
  if (started) return absl::FailedPreconditionError(subject + " must be added before Start");
  if (!reserved && absl::StartsWith(name, "towline.")) {
    return absl::InvalidArgumentError(subject +
                                      " needs a name that does not begin with `towline.`");
  }
  if (handler.function == nullptr) return absl::InvalidArgumentError(subject + " is null");
  if (name == kEchoHandler || registry.contains(name)) {
    return absl::AlreadyExistsError(subject + " is there already");
  }
  if (registry.size() + 1 >= kMaxHandlers) {
    return absl::ResourceExhaustedError(
        absl::StrCat(subject, " is over the limit of ", kMaxHandlers, " handlers"));
  }
  registry.emplace(name, std::move(handler));
  return absl::OkStatus();
}

absl::Status Worker::State::Launch() {
  TOWLINE_RETURN_IF_ERROR(first_refusal);
  TOWLINE_RETURN_IF_ERROR(Resolve(options));
  if (options.slots > most_slots && !instance.has_value()) {
    LOG(WARNING) << "running " << most_slots << " tasks at once, not " << options.slots << ": "
                 << reason_for_most_slots;
    options.slots = most_slots;
  }
  internal::Concurrency concurrency = {.threads = options.slots};
  if (instance.has_value()) {
    TOWLINE_ASSIGN_OR_RETURN(concurrency, Resolve(*instance, options.slots));
  }
  TOWLINE_ASSIGN_OR_RETURN(const std::shared_ptr<Channel> channel,
                           Channel::Create(options.endpoint));
  if (!drained) {
    const std::function<absl::Status()> initializer = std::move(options.initializer);
    const std::function<absl::Status()> make_instance = std::exchange(instance_initializer, {});
    mutex.Unlock();
    absl::Status initialized = Initialize("worker", initializer);
    if (initialized.ok()) initialized = Initialize("instance", make_instance);
    mutex.Lock();
    TOWLINE_RETURN_IF_ERROR(initialized);
  }
  if (drained) {
    end = absl::OkStatus();
    return absl::OkStatus();
  }

  registry[kEchoHandler] = {Echo, {.stream_input = true}, std::source_location::current()};
  runtime = std::make_shared<internal::Runtime>(options, concurrency, std::move(registry), channel);
  thread = std::thread([this, running = runtime] {
    absl::Status status = running->Run();
    const absl::MutexLock lock(&mutex);
    end = std::move(status);
  });
  return absl::OkStatus();
}

Worker::Worker(WorkerOptions options) : state_(std::make_unique<State>(std::move(options))) {}

Worker::~Worker() {
  Stop();
  if (state_->thread.joinable()) state_->thread.join();
  absl::ReleasableMutexLock lock(&state_->mutex);
  const std::shared_ptr<internal::Runtime> runtime = state_->runtime;
  lock.Release();
  if (runtime != nullptr) runtime->DropHandlers();
}

absl::Status Worker::HandleRaw(absl::string_view name, Handler handler, HandlerOptions options,
                               std::source_location site) {
  return Register(name, std::move(handler), options, site, /*reserved=*/false);
}

absl::Status Worker::Register(absl::string_view name, Handler handler, HandlerOptions options,
                              std::source_location site, bool reserved) {
  const absl::MutexLock lock(&state_->mutex);
  absl::Status status = state_->Add(name, {std::move(handler), options, site}, reserved);
  state_->first_refusal.Update(status);
  return status;
}

void Worker::LimitSlots(uint32_t most, std::string reason) {
  const absl::MutexLock lock(&state_->mutex);
  state_->most_slots = most;
  state_->reason_for_most_slots = std::move(reason);
}

void Worker::HostInstance(const InstanceOptions& options,
                          std::function<absl::Status()> initializer) {
  const absl::MutexLock lock(&state_->mutex);
  if (state_->started) return;  // Its methods are refused.
  if (state_->instance.has_value()) {
    state_->first_refusal.Update(absl::AlreadyExistsError("a worker hosts only one instance"));
  }
  state_->instance = options;
  state_->instance_initializer = std::move(initializer);
}

absl::Status Worker::Start() {
  const absl::MutexLock lock(&state_->mutex);
  if (std::exchange(state_->started, true)) {
    return absl::FailedPreconditionError("a worker starts only once");
  }
  absl::Status status = state_->Launch();
  if (!status.ok()) state_->end = status;
  return status;
}

absl::Status Worker::WaitUntilConnected(absl::Duration timeout) {
  const absl::Duration deadline = internal::MonotonicNow() + timeout;
  const auto launched = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_->mutex) {
    return state_->runtime != nullptr || state_->end.has_value();
  };
  absl::ReleasableMutexLock lock(&state_->mutex);
  if (!state_->mutex.AwaitWithTimeout(absl::Condition(&launched), timeout)) {
    return absl::DeadlineExceededError("the worker has not started, or is still initialising");
  }
  if (state_->end.has_value()) {
    return state_->end->ok() ? absl::CancelledError("the worker has ended") : *state_->end;
  }
  const std::shared_ptr<internal::Runtime> runtime = state_->runtime;
  lock.Release();
  return runtime->WaitUntilConnected(deadline);
}

absl::Status Worker::Wait() {
  const auto ended = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_->mutex) {
    return state_->end.has_value() || (state_->drained && !state_->started);
  };
  const absl::MutexLock lock(&state_->mutex, absl::Condition(&ended));
  return state_->end.value_or(absl::OkStatus());
}

absl::Status Worker::Run() {
  TOWLINE_RETURN_IF_ERROR(Start());
  return Wait();
}

void Worker::Drain(absl::Duration grace) {
  absl::ReleasableMutexLock lock(&state_->mutex);
  state_->drained = true;
  const std::shared_ptr<internal::Runtime> runtime = state_->runtime;
  lock.Release();
  if (runtime != nullptr) runtime->Drain(grace);
}

void Worker::Stop() {
  Drain(absl::ZeroDuration());
  Wait().IgnoreError();
}

std::string Worker::name() const {
  const absl::MutexLock lock(&state_->mutex);
  return state_->options.name;
}

Endpoint Worker::endpoint() const {
  const absl::MutexLock lock(&state_->mutex);
  return state_->options.endpoint;
}

uint32_t Worker::slots() const {
  const absl::MutexLock lock(&state_->mutex);
  return state_->options.slots;
}

}  // namespace towline
