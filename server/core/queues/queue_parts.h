#ifndef TOWLINE_SERVER_CORE_QUEUES_QUEUE_PARTS_H_
#define TOWLINE_SERVER_CORE_QUEUES_QUEUE_PARTS_H_

#include <utility>

#include "server/core/base/context.h"
#include "server/core/base/open_call.h"
#include "server/core/queues/leases.h"
#include "server/core/queues/producers.h"
#include "server/core/queues/queue_table.h"
#include "server/core/queues/transfers.h"
#include "server/core/tasks/task_tables.h"

namespace towline::core {

// Queues, with their producers and consumers. Each part uses only those above it.
struct QueueParts {
  QueueParts(Context& context, GroupTable& groups, Wakeups& wakeups)
      : producers(context),
        table(context, producers),
        leases(context, wakeups, table),
        transfers(context, groups, wakeups, table, producers, leases) {}

  // Does one kind of outstanding work, and returns whether there was any. Rows are written last, so
  // that each has all changes.
  bool Step(TaskNews& news) {
    const auto end_writer = [this](const TaskNews::EndedGenerator& generator) {
      transfers.OnGeneratorEnded(generator);
    };
    const auto expire = [this](QueueId id) {
      Queue* queue = table.Find(id);
      if (queue != nullptr && table.Expired(*queue)) transfers.Delete(*queue);
    };
    const auto serve = [this](QueueId id) {
      if (Queue* queue = table.Find(id)) transfers.Serve(*queue);
    };
    return WorkOff(news.ended_generators, end_writer) || WorkOff(table.agenda().idle, expire) ||
           WorkOff(table.agenda().changed, serve) || table.Write();
  }

  // Call it when the sessions have sent, which is where Gets lease items, and so make room, or
  // leave them to others. Returns whether Step has more to do.
  bool AfterSending() {
    QueueAgenda& agenda = table.agenda();
    agenda.changed.merge(std::exchange(agenda.offering, {}));
    return !agenda.changed.empty();
  }

  Producers producers;
  QueueTable table;
  Leases leases;
  Transfers transfers;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_QUEUES_QUEUE_PARTS_H_
