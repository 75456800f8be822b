#ifndef TOWLINE_SERVER_CORE_TASKS_TASK_PARTS_H_
#define TOWLINE_SERVER_CORE_TASKS_TASK_PARTS_H_

#include "server/core/base/context.h"
#include "server/core/base/notices.h"
#include "server/core/base/open_call.h"
#include "server/core/tasks/corrections.h"
#include "server/core/tasks/dependencies.h"
#include "server/core/tasks/lifecycle.h"
#include "server/core/tasks/request_log.h"
#include "server/core/tasks/retention.h"
#include "server/core/tasks/retries.h"
#include "server/core/tasks/task_tables.h"
#include "server/core/tasks/waits.h"

namespace towline::core {

// All that changes tasks. Each part uses only those above it.
struct TaskParts {
  TaskParts(Context& context, TaskTables& tables, ReadyTasks& ready, Notices& notices,
            Wakeups& wakeups)
      : tables(tables),
        lifecycle(context, tables, notices, ready),
        dependencies(context, tables, lifecycle),
        corrections(context, tables),
        retries(lifecycle, dependencies, corrections),
        requests(context),
        retention(context, tables, ready, lifecycle, dependencies, requests),
        waits(context, tables.groups, wakeups, retention) {}

  // Each of these does one kind of outstanding work, and returns whether there was any.

  // Passes the ends of tasks on to their children and dependants, and sheds what is spent.
  bool Settle();

  // Makes rows of results, and tells the readers of what is durable.
  bool Publish();

  TaskTables& tables;
  Lifecycle lifecycle;
  Dependencies dependencies;
  Corrections corrections;
  Retries retries;
  RequestLog requests;
  Retention retention;
  Waits waits;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_TASKS_TASK_PARTS_H_
