// A process's part in running tasks.
//
//   towline::Worker worker({.slots = 8});
//   absl::Status status = worker.Handle<Image, Thumb>(
//       "resize", [](const Image& image) -> absl::StatusOr<Thumb> { ... });
//   if (status.ok()) status = worker.Run();

#ifndef TOWLINE_WORKER_WORKER_H_
#define TOWLINE_WORKER_WORKER_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <source_location>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "common/endpoint.h"
#include "worker/handler.h"
#include "worker/task_context.h"

namespace towline {

struct Gpus;
class Worker;

namespace python {
class Actor;
struct HostOptions;
absl::Status HandleCalls(Worker& worker, HostOptions options);
}  // namespace python

// The handler that every worker has. Its output is its input.
inline constexpr char kEchoHandler[] = "echo";

struct WorkerOptions {
  Endpoint endpoint;

  // Unique in the namespace: a second worker with this name ends the first. Default: HOST-PID, or
  // HOST-cN-PID in a container, with a number added for every further worker of the process.
  std::string name;

  // How many handlers run at once. Default: UsableCpus().
  uint32_t slots = 0;

  // What tasks can require. A task holds its units of a resource while it runs.
  std::map<std::string, std::string> labels;
  std::map<std::string, uint32_t> resources;

  // Runs once, in Start, before the worker connects. An error or exception stops the worker.
  std::function<absl::Status()> initializer;

  // How long the coordinator keeps this worker's tasks for it when the connection breaks.
  absl::Duration adoption_grace = absl::Seconds(10);

  // The grace of a drain that the coordinator asks for.
  absl::Duration drain_grace = absl::InfiniteDuration();

  // Bounds the cache of shared packets that came as blobs. The latest is kept whatever its size,
  // and none for more than a minute after its last use.
  uint64_t shared_cache_bytes = uint64_t{256} << 20;

  // See v1::Capabilities.
  uint32_t max_parked_alike = 0;

  // The task that this worker lives in, on another worker. It then gets only the tasks that are
  // pinned to it, and ends with that task. See v1::Hello.
  std::optional<v1::TaskRef> host;

  // What pins name beside its name. Default: a random number.
  uint64_t incarnation = 0;
};

enum class InstanceMode : uint8_t {
  // One task at a time, in the order of the calls. It keeps the worker to itself even while it
  // waits, so the instance needs no lock.
  kSync,

  // Many tasks in flight, whose methods run on several threads at once.
  kAsync,
};

// For an InstanceHost. They replace WorkerOptions::slots, and hold for all of the worker's
// handlers.
struct InstanceOptions {
  InstanceMode mode = InstanceMode::kSync;

  // For kAsync: how many calls may be begun and unanswered, from 1 to 16,384, and how many methods
  // run at once. Default: UsableCpus().
  uint32_t max_in_flight = 4096;
  uint32_t threads = 0;
};

// Runs handlers for a coordinator. It keeps trying until the coordinator is there, and keeps
// running when the connection breaks. Thread-safe, but a handler must not call Run, Wait or Stop.
class Worker {
 public:
  // Only keeps the options. Start checks them.
  explicit Worker(WorkerOptions options = {});

  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  // Calls Stop.
  ~Worker();

  // Registers `function`, which takes `(In)` or `(In, TaskContext&)` and returns `Out` or
  // `absl::StatusOr<Out>`. `In` and `Out` have a Codec: Packet, std::string, a protobuf message. An
  // `In` of BlobView takes a large input without a copy. It
  // is called on up to `slots` threads at once. An error, an exception or an input that is no `In`
  // fails the task, not the worker. Where `Out` is void it returns an absl::Status or nothing.
  //
  // Fails with ALREADY_EXISTS if the name is taken, INVALID_ARGUMENT if it is malformed or begins
  // with "towline.", and FAILED_PRECONDITION after Start. Start repeats the first such error.
  template <typename In, typename Out, typename Function>
  absl::Status Handle(absl::string_view name, Function function,
                      std::source_location site = std::source_location::current()) {
    return HandleRaw(name, internal::TypedHandler<In, Out>(std::move(function)),
                     {.stream_input = client_internal::kIsView<In>}, site);
  }

  // As Handle, for a handler that reads its input from the context and writes its output there.
  absl::Status HandleRaw(absl::string_view name, Handler handler, HandlerOptions options = {},
                         std::source_location site = std::source_location::current());

  // Checks the options, runs the initialiser and begins to connect, which it does not wait for.
  // A worker starts once. An error here is also what Wait returns.
  absl::Status Start();

  // Waits until the coordinator has accepted the worker. Fails with DEADLINE_EXCEEDED and the
  // reason why it has not, or because the worker has ended.
  absl::Status WaitUntilConnected(absl::Duration timeout = absl::InfiniteDuration());

  // Waits until the worker has ended. OK after a drain or Stop, ABORTED if another worker took its
  // name or its host has ended, INVALID_ARGUMENT if the coordinator refused its hello.
  absl::Status Wait();

  // Start, then Wait.
  absl::Status Run();

  // Begins to leave, and returns at once: takes nothing new, gives back what has not started, and
  // ends when the running tasks have. Those that outlast `grace` are cancelled and run elsewhere,
  // at no cost to their retries. Pinned tasks are not given back: it runs those that it has, and
  // the ones left after `grace` fail. A further call can only shorten the grace. Tasks without a
  // slot are cancelled when the others have ended.
  //
  // The signal that a program calls this for may have ended its subprocesses too. So in a program
  // that has any, a task whose handler returns an error from here on runs elsewhere in the same
  // way, unless it is pinned. TaskContext::WatchForShutdown replaces that rule.
  void Drain(absl::Duration grace = absl::InfiniteDuration());

  // Drain without grace, then Wait. It takes a few seconds at most: a handler that ignores its
  // cancellation for two seconds is left running on its thread, with whatever it refers to.
  void Stop();

  // With their defaults filled in, once Start has succeeded.
  std::string name() const;
  uint32_t slots() const;

  // As given.
  Endpoint endpoint() const;

 private:
  friend absl::Status HandleCommands(Worker& worker, Gpus gpus);
  friend absl::Status python::HandleCalls(Worker& worker, python::HostOptions options);

  friend class python::Actor;

  template <typename T>
  friend class InstanceHost;

  struct State;

  // Start returns what is wrong with this call.
  void HostInstance(const InstanceOptions& options, std::function<absl::Status()> initializer);

  // Has Start use at most this many slots, and log `reason` if that is fewer than it was asked for.
  void LimitSlots(uint32_t most, std::string reason);

  // As HandleRaw. With `reserved` the name may begin with "towline.".
  absl::Status Register(absl::string_view name, Handler handler, HandlerOptions options,
                        std::source_location site, bool reserved);

  const std::unique_ptr<State> state_;
};

}  // namespace towline

#endif  // TOWLINE_WORKER_WORKER_H_
