#ifndef TOWLINE_SERVER_CORE_WORKERS_ATTEMPTS_H_
#define TOWLINE_SERVER_CORE_WORKERS_ATTEMPTS_H_

#include <cstdint>
#include <optional>

#include "absl/time/time.h"
#include "server/core/base/context.h"
#include "server/core/tasks/group_table.h"
#include "server/core/tasks/lifecycle.h"
#include "server/core/workers/scheduler.h"
#include "server/core/workers/trials.h"
#include "server/core/workers/worker.h"
#include "server/core/workers/worker_table.h"
#include "towline/v1/worker.pb.h"

namespace towline::core {

// Follows each attempt from when a worker gets it until the worker no longer has it.
//
// An attempt is current while its task is running under its id. Once it is not, nothing that the
// worker says about it reaches the task: that is the fence against stale attempts.
class Attempts {
 public:
  Attempts(Context& context, GroupTable& groups, WorkerTable& workers, Scheduler& scheduler,
           Lifecycle& lifecycle)
      : context_(context),
        groups_(groups),
        workers_(workers),
        scheduler_(scheduler),
        lifecycle_(lifecycle),
        trials_(context, workers) {}

  // Gives `count` waiting tasks of a chunk to a worker, from `first` on, with ids from `id` on.
  // Several must be ready, and have neither a time-out nor at_most_once. Returns the commit that
  // the worker must not hear of it before.
  Commit Begin(Worker& worker, AttemptId id, const TaskHandle& first, Weight weight,
               uint32_t count = 1);

  // Starts the time-outs of a message's attempts anew, since it may have waited to be written.
  void OnSent(Worker& worker, const v1::WorkResponse& message);

  // Takes back, free of charge, what a worker whose stream is ending was never told of.
  void ReturnUnsent(Worker& worker);

  // Takes in what a connected worker reports of its attempts.
  void OnReport(Worker& worker, const v1::WorkRequest& report);

  // Makes what a worker holds agree with the claims in its hello.
  void Reconcile(Worker& worker, const v1::Hello& hello);

  // Tells the worker to stop an attempt that is no longer current, if it still has it.
  void Cancel(Worker& worker, AttemptId id);

  // Writes off all that a worker holds.
  void WriteOff(Worker& worker, bool said_goodbye);

 private:
  // What a worker says of one attempt, in either form.
  struct Outcome {
    AttemptId id;
    const v1::Packet* output;    // May be null.
    const v1::Failure* failure;  // Null for a success.
    std::optional<absl::Duration> run_time;
  };

  // Returns the task of the entry's attempt `id` if that is current, and otherwise null.
  TaskHandle CurrentTask(const Worker& worker, const Attempt& entry, AttemptId id);

  void SetParked(Worker& worker, AttemptId id, bool parked);
  void OnSuccesses(Worker& worker, Successes successes);
  void SucceedInBulk(Worker& worker, Successes& successes);
  void OnOutcome(Worker& worker, const Outcome& outcome);
  absl::Status Check(const v1::Packet& output) const;
  void Return(Worker& worker, AttemptId id);
  void Adopt(Worker& worker, const v1::Claim& claim);
  void SetTimeout(Worker& worker, AttemptId id, absl::Time time);
  void OnTimeout(Worker& worker, AttemptId id);

  Context& context_;
  GroupTable& groups_;
  WorkerTable& workers_;
  Scheduler& scheduler_;
  Lifecycle& lifecycle_;
  Trials trials_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_WORKERS_ATTEMPTS_H_
