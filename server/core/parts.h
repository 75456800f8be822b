#ifndef TOWLINE_SERVER_CORE_PARTS_H_
#define TOWLINE_SERVER_CORE_PARTS_H_

#include "absl/time/time.h"
#include "server/core/attempts.h"
#include "server/core/batch_maker.h"
#include "server/core/commit_shares.h"
#include "server/core/context.h"
#include "server/core/corrections.h"
#include "server/core/dependencies.h"
#include "server/core/dispatcher.h"
#include "server/core/inspector.h"
#include "server/core/intake.h"
#include "server/core/leases.h"
#include "server/core/ledger.h"
#include "server/core/options.h"
#include "server/core/pins.h"
#include "server/core/producers.h"
#include "server/core/publishers.h"
#include "server/core/queues.h"
#include "server/core/request_log.h"
#include "server/core/retention.h"
#include "server/core/roster.h"
#include "server/core/scheduler.h"
#include "server/core/sessions.h"
#include "server/core/teams.h"
#include "server/core/topic_table.h"
#include "server/core/topics.h"
#include "server/core/transfers.h"
#include "server/core/waits.h"

namespace towline::core {

// The parts of the core, wired together. Each uses only parts above it in this list.
struct Parts {
  Parts(const Options& options, absl::Time now) : context(options, now) {}

  Context context;

  // Tasks.
  Scheduler scheduler{context};
  Ledger ledger{context, scheduler};
  Dependencies dependencies{context, ledger};
  Corrections corrections{context};
  RequestLog requests{context};
  Retention retention{context, scheduler, ledger, dependencies, requests};

  // Workers.
  Attempts attempts{context, scheduler, ledger};
  Roster roster{context, scheduler, ledger, attempts};
  Pins pins{context, ledger};
  BatchMaker batches{context, ledger, attempts};
  Dispatcher dispatcher{context, scheduler, pins, batches};

  // Events.
  TopicTable topic_table{context};
  Publishers publishers{context};
  Topics topics{context, topic_table, publishers};
  Teams teams{context, topics};

  // Queues.
  Producers producers{context};
  Queues queues{context, producers};
  Leases leases{context, queues};
  Transfers transfers{context, queues, producers, leases};

  // Clients.
  Intake intake{context, scheduler, ledger, dependencies, requests, queues};
  Inspector inspector{context, scheduler, roster, topic_table, queues};
  Waits waits{context, retention};
  Sessions sessions{context};
  CommitShares commit_shares;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_PARTS_H_
