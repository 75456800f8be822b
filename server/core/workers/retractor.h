#ifndef TOWLINE_SERVER_CORE_WORKERS_RETRACTOR_H_
#define TOWLINE_SERVER_CORE_WORKERS_RETRACTOR_H_

#include "server/core/base/context.h"
#include "server/core/workers/worker.h"
#include "server/core/workers/worker_table.h"

namespace towline::core {

// Asks prefetched tasks back: some when a slot elsewhere is idle, and all when they have waited far
// longer than was planned. A task moves only once its holder has returned it.
class Retractor {
 public:
  Retractor(Context& context, WorkerTable& workers) : context_(context), workers_(workers) {}

  // Keeps an eye on the worker for as long as it holds more attempts than it has slots.
  void Watch(Worker& worker);

 private:
  void Review(Worker& worker);
  void AskForNewest(Worker& worker);
  void AskForAll(Worker& worker);
  bool AskFor(Worker& worker, Attempt& attempt);
  void NoteBackUp(Worker& worker, Line& line, bool spread) const;

  Context& context_;
  WorkerTable& workers_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_WORKERS_RETRACTOR_H_
