#ifndef TOWLINE_SERVER_CORE_WORKERS_PINS_H_
#define TOWLINE_SERVER_CORE_WORKERS_PINS_H_

#include <cstdint>
#include <string>
#include <utility>

#include "absl/container/btree_set.h"
#include "server/core/base/context.h"
#include "server/core/tasks/group_table.h"
#include "server/core/tasks/lifecycle.h"
#include "server/core/tasks/pin_table.h"
#include "server/core/workers/roster.h"
#include "server/core/workers/worker.h"
#include "server/core/workers/worker_table.h"

namespace towline::core {

// Serves pinned tasks, which pass the scheduler's lanes by: each worker has one line of them, in
// the order of acceptance, and nothing overtakes its head.
class Pins {
 public:
  Pins(Context& context, GroupTable& groups, PinTable& pin_table, WorkerTable& workers,
       Lifecycle& lifecycle, Roster& roster)
      : context_(context),
        groups_(groups),
        pin_table_(pin_table),
        workers_(workers),
        lifecycle_(lifecycle),
        roster_(roster) {}

  // Returns the first task that the line's worker has yet to get, ready or not, or null.
  TaskHandle Head(PinLine& line);

  // How many ready tasks of one chunk, up to `limit`, begin with `head`.
  static uint64_t RunLength(TaskHandle head, uint64_t limit);

  // Fails `head` if `worker` cannot run it, and returns whether it did.
  bool RefuseUnsuited(const Worker& worker, const TaskHandle& head);

  // After a change to a line, its worker or that one's host: has the worker look again, or fails
  // what waits for it.
  void Review(PinKey key);

  void OnPageLoaded() { pin_table_.Touch(std::exchange(loading_, {})); }

 private:
  bool LearnEndOfHost(PinKey key, PinLine& line);

  Context& context_;
  GroupTable& groups_;
  PinTable& pin_table_;
  WorkerTable& workers_;
  Lifecycle& lifecycle_;
  Roster& roster_;

  absl::btree_set<PinKey> loading_;  // They wait for the page with their host's failure.
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_WORKERS_PINS_H_
