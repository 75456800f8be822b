#ifndef TOWLINE_SERVER_CORE_WORKERS_WORKER_PARTS_H_
#define TOWLINE_SERVER_CORE_WORKERS_WORKER_PARTS_H_

#include "server/core/base/context.h"
#include "server/core/base/notices.h"
#include "server/core/effects.h"
#include "server/core/tasks/lifecycle.h"
#include "server/core/tasks/task_tables.h"
#include "server/core/workers/attempts.h"
#include "server/core/workers/batch_maker.h"
#include "server/core/workers/dispatcher.h"
#include "server/core/workers/pins.h"
#include "server/core/workers/roster.h"
#include "server/core/workers/scheduler.h"
#include "server/core/workers/worker_table.h"

namespace towline::core {

// The workers, and all that gives them tasks. Each part uses only those above it.
struct WorkerParts {
  WorkerParts(Context& context, TaskTables& tasks, Lifecycle& lifecycle, Scheduler& scheduler,
              Notices& notices, Effects& effects)
      : attempts(context, tasks.groups, table, scheduler, lifecycle),
        roster(context, tasks.groups, table, tasks.pins, notices, effects, scheduler, lifecycle,
               attempts),
        pins(context, tasks.groups, tasks.pins, table, lifecycle, roster),
        batches(context, tasks.groups, lifecycle, attempts),
        dispatcher(context, table, tasks.pins, scheduler, pins, batches) {}

  // These two return whether there was anything to do.

  bool StopAbandoned(TaskNews& news) {
    return WorkOff(news.abandoned, [this](TaskNews::Abandoned abandoned) {
      if (Worker* worker = table.Find(abandoned.worker))
        attempts.Cancel(*worker, abandoned.attempt);
    });
  }

  bool ReviewPins(PinTable& lines) {
    return WorkOff(lines.touched(), [this](PinKey key) { pins.Review(key); });
  }

  // Adds the next message of every worker that has one to the effects.
  void Send() {
    WorkOff(table.stirred(), [this](WorkerNumber number) {
      if (Worker* worker = table.Find(number)) roster.Send(*worker);
    });
  }

  WorkerTable table;
  Attempts attempts;
  Roster roster;
  Pins pins;
  BatchMaker batches;
  Dispatcher dispatcher;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_WORKERS_WORKER_PARTS_H_
