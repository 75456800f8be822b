#ifndef TOWLINE_SERVER_CORE_WORKERS_DISPATCHER_H_
#define TOWLINE_SERVER_CORE_WORKERS_DISPATCHER_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/container/btree_set.h"
#include "server/core/base/context.h"
#include "server/core/tasks/pin_table.h"
#include "server/core/workers/batch_maker.h"
#include "server/core/workers/pins.h"
#include "server/core/workers/retractor.h"
#include "server/core/workers/scheduler.h"
#include "server/core/workers/worker.h"
#include "server/core/workers/worker_table.h"

namespace towline::core {

// Decides which worker gets which tasks, and how many.
//
// Tasks that take no slot are placed first. Then idle slots are filled, across all workers,
// beginning with the tasks whose dependencies they have made. Then a group that has nothing under
// way may send one task to the front of a worker's queue. Then workers that prefetch are topped up
// to one Worker::horizon of work per slot, by the measured run time of each line: thousands of
// microsecond tasks, and none of the long ones. Where that estimate was wrong, the tasks are
// retracted.
class Dispatcher {
 public:
  Dispatcher(Context& context, WorkerTable& workers, PinTable& pin_table, Scheduler& scheduler,
             Pins& pins, BatchMaker& batches)
      : context_(context),
        workers_(workers),
        pin_table_(pin_table),
        scheduler_(scheduler),
        pins_(pins),
        batches_(batches),
        retractor_(context, workers) {}

  // Makes offers to all workers for which something has changed, and leaves them stirred. Returns
  // whether any tasks were taken.
  bool Run();

 private:
  enum class Phase : uint8_t { kWithoutSlot, kAtHome, kIdleSlots, kOvertaking, kPrefetch };

  struct Candidate {
    Line* line;
    TaskHandle task;
  };

  static bool HasRoom(const Worker& worker, Phase phase);
  bool PlaceWithoutSlot(const std::vector<Worker*>& workers);
  bool RunPhase(std::vector<Worker*> workers, Phase phase);
  bool Offer(Worker& worker, Phase phase, size_t workers_left);
  bool OfferPinned(Worker& worker, Phase phase, PinLine& pins, const TaskHandle& head);
  bool OfferNext(Worker& worker, Phase phase, size_t workers_left);
  bool OfferAtHome(Worker& worker, const Candidate& choice, std::optional<Weight> weight);
  bool OfferOvertaker(Worker& worker, const Candidate& choice);
  bool Send(Worker& worker, const Candidate& choice, BatchMaker::Portion portion);
  uint64_t SendFromMiddle(Worker& worker, const TaskHandle& task, BatchMaker::Portion portion);
  void FindCandidates(const Worker& worker);
  const Candidate* Choose(Worker& worker, Phase phase);

  Context& context_;
  WorkerTable& workers_;
  PinTable& pin_table_;
  Scheduler& scheduler_;
  Pins& pins_;
  BatchMaker& batches_;
  Retractor retractor_;
  uint64_t runs_ = 0;

  // For the worker at hand, the next line of each of its lanes, in the order of their turns.
  std::vector<Candidate> candidates_;

  // Workers that have an idle slot but took none of the tasks that wait, for a cause that can pass
  // without news from them. They get an offer in every run.
  absl::btree_set<WorkerNumber> stalled_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_WORKERS_DISPATCHER_H_
