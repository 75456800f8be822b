#ifndef TOWLINE_SERVER_CORE_RETENTION_H_
#define TOWLINE_SERVER_CORE_RETENTION_H_

#include <vector>

#include "server/core/context.h"
#include "server/core/dependencies.h"
#include "server/core/group.h"
#include "server/core/ledger.h"
#include "server/core/request_log.h"
#include "server/core/task_tables.h"

namespace towline::core {

// Gives back memory and rows: expiry and release of groups, and the shedding of what an anonymous
// group's client has consumed.
class Retention {
 public:
  Retention(Context& context, TaskTables& tasks, ReadyTasks& ready, Ledger& ledger,
            Dependencies& dependencies, RequestLog& requests)
      : context_(context),
        tasks_(tasks),
        ready_(ready),
        ledger_(ledger),
        dependencies_(dependencies),
        requests_(requests) {}

  // Notes that a call has used the group, which puts off its expiry.
  void Touch(Group& group);

  // Sets or clears the group's expiry after its tasks or readers have changed.
  void Review(Group& group);

  // The group may be destroyed by this. If others depend on it, that happens after they end. Its
  // secrets go at once.
  void Release(Group& group);

  // The two halves of Release, for a group that is recovered as released. Destroy needs it
  // unpinned.
  void WindUp(Group& group);
  void Destroy(Group& group);

  // Lets an anonymous group forget a published result.
  void Consume(const TaskHandle& task);

  // Erases the chunk with this task if all of it is consumed, or its whole group if that is
  // released, unless something is pinned.
  void Shed(TaskKey key);

 private:
  void Erase(Group& group, Chunk& chunk);

  Context& context_;
  TaskTables& tasks_;
  ReadyTasks& ready_;
  Ledger& ledger_;
  Dependencies& dependencies_;
  RequestLog& requests_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_RETENTION_H_
