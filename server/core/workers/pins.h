#ifndef TOWLINE_SERVER_CORE_WORKERS_PINS_H_
#define TOWLINE_SERVER_CORE_WORKERS_PINS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "server/core/tasks/group_table.h"
#include "server/core/tasks/lifecycle.h"
#include "server/core/tasks/pin_table.h"
#include "server/core/workers/worker.h"
#include "server/core/workers/worker_table.h"

namespace towline::core {

// Serves pinned tasks, which pass the scheduler's lanes by: each worker has one line of them, in
// the order of acceptance, and nothing overtakes its head.
class Pins {
 public:
  Pins(GroupTable& groups, PinTable& pin_table, WorkerTable& workers, Lifecycle& lifecycle)
      : groups_(groups), pin_table_(pin_table), workers_(workers), lifecycle_(lifecycle) {}

  // Returns the first task that the line's worker has yet to get, ready or not, or null.
  TaskHandle Head(PinLine& line);

  // How many ready tasks of one chunk, up to `limit`, begin with `head`.
  static uint64_t RunLength(TaskHandle head, uint64_t limit);

  // Fails `head` if `worker` cannot run it, and returns whether it did.
  bool RefuseUnsuited(const Worker& worker, const TaskHandle& head);

  // After a change to a line or its worker: has the worker look again, or fails what waits for it.
  void Review(PinKey key);

 private:
  GroupTable& groups_;
  PinTable& pin_table_;
  WorkerTable& workers_;
  Lifecycle& lifecycle_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_WORKERS_PINS_H_
