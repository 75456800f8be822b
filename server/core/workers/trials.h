#ifndef TOWLINE_SERVER_CORE_WORKERS_TRIALS_H_
#define TOWLINE_SERVER_CORE_WORKERS_TRIALS_H_

#include <cstdint>

#include "server/core/base/context.h"
#include "server/core/tasks/lifecycle.h"
#include "server/core/workers/scheduler.h"
#include "server/core/workers/worker.h"
#include "server/core/workers/worker_table.h"

namespace towline::core {

// Finds and pauses the workers that fail everything at once, as one with a missing program or a
// full disk does. Being the quickest, such a worker would take most of the tasks.
//
// Failures in a row prove nothing, since bad inputs often lie side by side. They only begin a
// trial, in which the worker gets a few samples: tasks from all over the waiting part of a group.
// The trial ends when one succeeds or runs for a while. The worker is paused only if they all fail
// at once too, while another worker does better with tasks of the same group.
class Trials {
 public:
  Trials(Context& context, WorkerTable& workers) : context_(context), workers_(workers) {}

  // Notes that a worker has got `count` attempts that take a slot and are not pinned, with ids from
  // `id` on.
  void OnBegun(Worker& worker, AttemptId id, uint32_t count);

  // Notes how a current attempt has ended.
  void OnEnded(Worker& worker, const Attempt& attempt, const Ending& ending);

 private:
  void Judge(Worker& worker);
  void Pause(Worker& worker);
  void Acquit(Worker& worker);
  void Enter(Worker& worker, Trial::Stage stage);

  Context& context_;
  WorkerTable& workers_;
};

// Returns the next sample for a worker on trial: a ready task of the line, group and priority of
// `head`, which is from Scheduler::Peek. It stays in the line until Peek passes over it.
TaskHandle DrawSample(Scheduler& scheduler, const Worker& worker, const TaskHandle& head);

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_WORKERS_TRIALS_H_
