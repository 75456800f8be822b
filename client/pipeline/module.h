// A loop from input queues, through a step, to output queues. docs/pipelines.md is its manual.

#ifndef TOWLINE_CLIENT_PIPELINE_MODULE_H_
#define TOWLINE_CLIENT_PIPELINE_MODULE_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/pipeline/join.h"
#include "client/pipeline/step.h"
#include "client/queue/queue.h"

namespace towline::pipeline {

namespace internal {
class Runner;
}  // namespace internal

// The metadata in which a packet of ModuleOptions::failed_inputs has its error.
inline constexpr char kErrorKey[] = "towline.error";

enum class Mode : uint8_t {
  kParallel,    // Spin loops, and waits for input and for room. Each module needs a thread.
  kSequential,  // Spin makes one pass, and waits for neither.
};

// An input of a module. A queue converts to the input of its own name.
struct InputQueue {
  // NOLINTNEXTLINE(google-explicit-constructor): `.inputs = {camera, imu}`.
  InputQueue(const Queue& source) : name(source.name()), queue(source) {}
  InputQueue(std::string input_name, Queue source)
      : name(std::move(input_name)), queue(std::move(source)) {}

  std::string name;
  Queue queue;
};

struct ModuleOptions {
  // Also its name as the consumer of its inputs and as a writer of its outputs. So a module that is
  // started again takes over from the dead one, and modules that share a queue need different
  // names.
  std::string name;

  // At most 64 each. They can be in memory or on a coordinator, but not of two Clients. A module
  // without inputs is a source: its step is called until it returns Output::End().
  std::vector<InputQueue> inputs;
  std::vector<Queue> outputs;

  // Default: JoinAny().
  std::shared_ptr<const JoinPolicy> join;

  // Called once, by the first Spin. An error or exception ends the module, and after Restart it is
  // tried again.
  std::function<absl::Status()> initializer;

  // If set, it gets the input packets of each failed pass, with the error under kErrorKey. The
  // module never closes it.
  std::optional<Queue> failed_inputs;

  // For an AsyncStep: how many passes may be unfinished, at most 16,384, and whether outputs keep
  // the order of the inputs. To keep it, finished passes wait for earlier ones. They count as
  // unfinished, but for `reorder_window` of them (at most 16,384).
  size_t max_in_flight = 1;
  bool ordered = true;
  size_t reorder_window = 0;

  // The most that it takes from an input at once, up to 16,384. Within that it takes a few
  // milliseconds of work, so one item at a time if the step is slow.
  size_t max_prefetch = 1024;

  // For a source that gives the same outputs in the same order whenever its process is started.
  // Those that a queue has already had from a module of this name are left out.
  bool deterministic = false;

  // A callback that takes longer draws a warning, at most one in ten seconds.
  absl::Duration slow_callback = absl::Milliseconds(100);

  // Measure the time of each pass.
  bool profile = false;
};

// Why a pass gave no output.
struct NoOutput {
  enum class Reason : uint8_t { kSkipped, kFailed };

  Reason reason;
  absl::Status status;  // OK if it was skipped.
  const Inputs& inputs;
};

// What a module has done since it was made.
struct ModuleStats {
  double passes_per_second() const;
  absl::Duration time_per_pass() const;

  std::string name;

  // passes = outputs + skipped + failed.
  uint64_t passes = 0;
  uint64_t outputs = 0;
  uint64_t skipped = 0;
  uint64_t failed = 0;

  // Input packets that the join policy dropped.
  uint64_t dropped = 0;

  // Callbacks that failed, and outputs that a closed or deleted queue missed.
  uint64_t sink_errors = 0;
  absl::Status last_sink_error;

  // From the first Spin to the end, or until now.
  absl::Duration elapsed;

  // The sum of its passes' times, which needs `profile`. Up to `max_in_flight` of them overlap.
  absl::Duration busy;
  size_t max_in_flight = 1;

  // How long it could have begun a pass but had no input, and how long an output had no room.
  absl::Duration blocked_on_input;
  absl::Duration blocked_on_output;
};

// One thread at a time may spin a module. The calls from Shutdown to stats may come from any
// thread, and from the step and the callbacks. It must not be destroyed while it spins.
//
// Over a coordinator's queues, a pass's inputs are acknowledged and its output is put in one
// exchange. So whichever process is killed, each output is put exactly once, though the step and
// the callbacks can see an input again.
class Module {
 public:
  // These touch no queue. What is wrong with the options comes from status().
  Module(ModuleOptions options, Step step);
  Module(ModuleOptions options, AsyncStep step);

  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;

  // Gives back the inputs that it holds.
  ~Module();

  const std::string& name() const { return options().name; }
  const ModuleOptions& options() const;

  // Callbacks run on the spinning thread in the order in which they were added, which must not be
  // while it spins. An output goes to every output queue and then to every callback. A queue that
  // is closed, or a callback that fails or throws, is counted and logged, and the others go on. If
  // no sink is left, the module ends with the error and its inputs stay in their queues.
  Module& OnOutput(std::function<absl::Status(const SharedPacket&)> callback);
  Module& OnFailure(std::function<void(const NoOutput&)> callback);

  // Makes passes. Returns false once the module has ended, which in parallel mode is when it
  // returns. When all inputs have ended it finishes as a writer of its outputs, so the end runs
  // down the pipeline.
  bool Spin(Mode mode = Mode::kParallel);

  // Drains: closes the input queues, which wakes all who wait on them. Spin handles what is queued
  // and then ends as above. A second Shutdown only warns.
  absl::Status Shutdown(absl::Time deadline = absl::InfiniteFuture());

  // As Shutdown, but what is queued or in hand is discarded.
  absl::Status Abort(absl::Time deadline = absl::InfiniteFuture());

  // Ends the module after its current pass, and closes nothing. The inputs whose outputs are not
  // yet put stay in their queues, for a Restart or a successor. A source drops what has no room.
  void Stop();

  // Whether a packet is in hand or input waits, counting those that other consumers of its inputs
  // hold. It asks the queues.
  bool is_working() const;

  // Why it cannot run or has ended early. Failed passes do not count.
  absl::Status status() const;

  ModuleStats stats() const;

  // Reopens its input and output queues and makes it usable again. FAILED_PRECONDITION while it
  // spins. Reopening a queue forgets all its finished writers, so restart the others too.
  absl::Status Restart(absl::Time deadline = absl::InfiniteFuture());

 private:
  friend class Pipeline;

  const std::unique_ptr<internal::Runner> runner_;
};

}  // namespace towline::pipeline

#endif  // TOWLINE_CLIENT_PIPELINE_MODULE_H_
