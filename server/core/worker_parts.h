#ifndef TOWLINE_SERVER_CORE_WORKER_PARTS_H_
#define TOWLINE_SERVER_CORE_WORKER_PARTS_H_

#include "server/core/attempts.h"
#include "server/core/batch_maker.h"
#include "server/core/context.h"
#include "server/core/dispatcher.h"
#include "server/core/effects.h"
#include "server/core/ledger.h"
#include "server/core/notices.h"
#include "server/core/pins.h"
#include "server/core/roster.h"
#include "server/core/scheduler.h"
#include "server/core/task_tables.h"
#include "server/core/worker_table.h"

namespace towline::core {

// The workers, and all that gives them tasks. Each part uses only those above it.
struct WorkerParts {
  WorkerParts(Context& context, TaskTables& tasks, Ledger& ledger, Scheduler& scheduler,
              Notices& notices, Effects& effects)
      : attempts(context, tasks.groups, table, scheduler, ledger),
        roster(context, table, tasks.pins, notices, effects, scheduler, ledger, attempts),
        pins(tasks.groups, tasks.pins, table, ledger),
        batches(context, tasks.groups, ledger, attempts),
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

#endif  // TOWLINE_SERVER_CORE_WORKER_PARTS_H_
