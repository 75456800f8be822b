#ifndef TOWLINE_SERVER_CORE_PARTS_H_
#define TOWLINE_SERVER_CORE_PARTS_H_

#include "absl/time/time.h"
#include "server/core/base/context.h"
#include "server/core/base/notices.h"
#include "server/core/base/open_call.h"
#include "server/core/clients/commit_shares.h"
#include "server/core/clients/inspector.h"
#include "server/core/clients/intake.h"
#include "server/core/clients/sessions.h"
#include "server/core/effects.h"
#include "server/core/events/event_parts.h"
#include "server/core/options.h"
#include "server/core/queues/queue_parts.h"
#include "server/core/tasks/task_parts.h"
#include "server/core/tasks/task_tables.h"
#include "server/core/workers/scheduler.h"
#include "server/core/workers/worker_parts.h"

namespace towline::core {

// The parts of the core, wired together. Each uses only what is above it in this list.
struct Parts {
  Parts(const Options& options, absl::Time now) : context(options, now) {}

  Context context;

  // What a part leaves for those below it in this list.
  Notices notices;
  Wakeups wakeups;
  Effects effects;

  TaskTables task_tables{context};
  Scheduler scheduler{context, task_tables.groups, task_tables.pins};
  TaskParts tasks{context, task_tables, scheduler, notices, wakeups};
  WorkerParts workers{context, task_tables, tasks.lifecycle, scheduler, notices, effects};
  EventParts events{context, task_tables.groups, wakeups};
  QueueParts queues{context, task_tables.groups, wakeups};

  Intake intake{context,       task_tables,     workers.table,
                scheduler,     tasks.lifecycle, tasks.dependencies,
                tasks.retries, tasks.requests,  queues.table};
  Inspector inspector{context,        task_tables.groups, workers.table, scheduler,
                      workers.roster, events.table,       queues.table};
  Sessions sessions{context, effects};
  CommitShares commit_shares;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_PARTS_H_
