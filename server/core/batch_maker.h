#ifndef TOWLINE_SERVER_CORE_BATCH_MAKER_H_
#define TOWLINE_SERVER_CORE_BATCH_MAKER_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "server/core/attempts.h"
#include "server/core/context.h"
#include "server/core/ledger.h"
#include "server/core/scheduler.h"
#include "server/core/worker.h"

namespace towline::core {

// Turns the dispatcher's decisions into v1::Batch messages, which takes the pages of the inputs and
// of the dependencies' outputs.
class BatchMaker {
 public:
  // How much to send at most. The first task is sent in any case.
  struct Portion {
    uint64_t tasks;
    Weight weight;
    Weight weight_per_task;  // A large input weighs more.
  };

  BatchMaker(Context& context, Scheduler& scheduler, Ledger& ledger, Attempts& attempts)
      : context_(context), scheduler_(scheduler), ledger_(ledger), attempts_(attempts) {}

  // Sends tasks of `line` to `worker`, beginning with one from Scheduler::Peek, or fails them if
  // what they need is damaged. Returns false if a page has to be read first.
  bool Send(Worker& worker, Line& line, const TaskHandle& first, Portion portion);

 private:
  absl::StatusOr<const Page*> Prepare(Line& line, const TaskHandle& first);
  absl::StatusOr<bool> GatherOutputs(Line& line, const Gate& gate);

  Context& context_;
  Scheduler& scheduler_;
  Ledger& ledger_;
  Attempts& attempts_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_BATCH_MAKER_H_
