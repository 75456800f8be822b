#ifndef TOWLINE_SERVER_CORE_TASK_PARTS_H_
#define TOWLINE_SERVER_CORE_TASK_PARTS_H_

#include "server/core/context.h"
#include "server/core/corrections.h"
#include "server/core/dependencies.h"
#include "server/core/ledger.h"
#include "server/core/notices.h"
#include "server/core/open_call.h"
#include "server/core/request_log.h"
#include "server/core/retention.h"
#include "server/core/task_tables.h"
#include "server/core/waits.h"

namespace towline::core {

// All that changes tasks. Each part uses only those above it.
struct TaskParts {
  TaskParts(Context& context, TaskTables& tables, ReadyTasks& ready, Notices& notices,
            Wakeups& wakeups)
      : tables(tables),
        ledger(context, tables, notices, ready),
        dependencies(context, tables, ledger),
        corrections(context, tables),
        requests(context),
        retention(context, tables, ready, ledger, dependencies, requests),
        waits(context, tables.groups, wakeups, retention) {}

  // Each of these does one kind of outstanding work, and returns whether there was any.

  // Passes the ends of tasks on to their children and dependants, and sheds what is spent.
  bool Settle();

  // Makes rows of results, and tells the readers of what is durable.
  bool Publish();

  TaskTables& tables;
  Ledger ledger;
  Dependencies dependencies;
  Corrections corrections;
  RequestLog requests;
  Retention retention;
  Waits waits;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_TASK_PARTS_H_
