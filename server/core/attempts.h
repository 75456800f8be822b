#ifndef TOWLINE_SERVER_CORE_ATTEMPTS_H_
#define TOWLINE_SERVER_CORE_ATTEMPTS_H_

#include "absl/time/time.h"
#include "server/core/context.h"
#include "server/core/ledger.h"
#include "server/core/scheduler.h"
#include "server/core/worker.h"
#include "towline/v1/worker.pb.h"

namespace towline::core {

// Follows each attempt from when a worker gets it until the worker no longer has it.
//
// An attempt is current while its task is running under its id. Once it is not, nothing that the
// worker says about it reaches the task: that is the fence against stale attempts.
class Attempts {
 public:
  Attempts(Context& context, Scheduler& scheduler, Ledger& ledger)
      : context_(context), scheduler_(scheduler), ledger_(ledger) {}

  // Gives a waiting task to a worker. Returns the commit that the worker must not hear of it
  // before.
  Commit Begin(Worker& worker, AttemptId id, const TaskHandle& task, Weight weight);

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
  using Iterator = absl::btree_map<AttemptId, Attempt>::iterator;

  // Returns the attempt's task if the attempt is current, and otherwise null.
  TaskHandle CurrentTask(const Worker& worker, Iterator attempt);

  void SetParked(Worker& worker, AttemptId id, bool parked);
  void OnOutcome(Worker& worker, const v1::Outcome& outcome);
  void Return(Worker& worker, AttemptId id);
  void Adopt(Worker& worker, const v1::Claim& claim);
  void SetTimeout(Worker& worker, AttemptId id, absl::Time time);
  void OnTimeout(Worker& worker, AttemptId id);
  void Judge(Worker& worker, const Lane& lane, const Ending& ending);

  Context& context_;
  Scheduler& scheduler_;
  Ledger& ledger_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_ATTEMPTS_H_
