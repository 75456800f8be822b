#ifndef TOWLINE_SERVER_CORE_DEPENDENCIES_H_
#define TOWLINE_SERVER_CORE_DEPENDENCIES_H_

#include <string>

#include "absl/status/status.h"
#include "server/core/context.h"
#include "server/core/group.h"
#include "server/core/ledger.h"
#include "server/core/task_tables.h"

namespace towline::core {

// Opens the gate of a chunk when all that it depends on has succeeded, and fails the chunk when one
// of those does not. Meanwhile, and until the chunk has finished, their results are pinned.
//
// A task can depend only on tasks that were accepted before it, so there are no cycles.
class Dependencies {
 public:
  Dependencies(Context& context, TaskTables& tasks, Ledger& ledger)
      : context_(context), tasks_(tasks), ledger_(ledger) {}

  // NOT_FOUND unless a new task of the namespace can depend on `dependency`.
  absl::Status Check(const std::string& name_space, const v1::TaskRef& dependency);

  // Call it when a chunk has gained unfinished tasks. Does nothing if it has no dependencies.
  void Attach(Group& group, Chunk& chunk);

  // Gives up the chunk's pins if it has any and has finished.
  void Detach(Chunk& chunk);

  // Tells the chunks that wait for `key` that it has a published result, or will never have one.
  void OnDecided(TaskKey key);

 private:
  void Fail(Group& group, Chunk& chunk, TaskKey dependency);

  Context& context_;
  TaskTables& tasks_;
  Ledger& ledger_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_DEPENDENCIES_H_
