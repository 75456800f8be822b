#ifndef TOWLINE_SERVER_CORE_CONTEXT_H_
#define TOWLINE_SERVER_CORE_CONTEXT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/time/time.h"
#include "server/core/blob_table.h"
#include "server/core/effects.h"
#include "server/core/expired_names.h"
#include "server/core/group.h"
#include "server/core/group_table.h"
#include "server/core/journal.h"
#include "server/core/notices.h"
#include "server/core/options.h"
#include "server/core/page_cache.h"
#include "server/core/pin_table.h"
#include "server/core/secret_table.h"
#include "server/core/statistics.h"
#include "server/core/timers.h"
#include "server/core/worker_table.h"

namespace towline::core {

// A session and the id of one of its calls.
using CallKey = std::pair<PeerId, uint64_t>;

using QueueId = uint64_t;

// Consequences that one part of the core leaves for a part above it, and that Core::Flush works
// off. So no part calls upwards, and a chain of failures or releases of any length needs no stack.
struct Agenda {
  struct Abandoned {
    WorkerNumber worker;
    AttemptId attempt;
  };

  struct EndedGenerator {
    std::string name_space;
    std::string queue;
    TaskKey task;
    RowId chunk;
    std::optional<v1::Failure> failure;
  };

  // Attempts whose task no longer needs them.
  std::vector<Abandoned> abandoned;

  // Tasks that others wait for, and whose fate is now known.
  std::vector<TaskKey> decided;

  // A task of each chunk that has dependencies and may no longer need them.
  std::vector<TaskKey> finished_chunks;

  // A task of each chunk that has been consumed or has lost its last pin.
  std::vector<TaskKey> spent_chunks;

  // Groups whose parent task has ended.
  std::vector<GroupId> orphans;

  // Groups that were released, by namespace and id.
  std::vector<std::pair<std::string, GroupId>> released;

  // Workers whose line of pinned tasks has changed, or that are gone.
  absl::btree_set<PinKey> pins;

  std::vector<EndedGenerator> ended_generators;

  // Queues that have changed, that may have expired, and that have offered items to a Get.
  absl::btree_set<QueueId> queues;
  std::vector<QueueId> idle_queues;
  absl::btree_set<QueueId> offering_queues;

  // Groups with news for their readers.
  absl::btree_set<GroupId> changed;

  // Events for the coordinator to publish.
  std::vector<Notice> notices;

  // Open calls that may have something to send.
  std::vector<CallKey> woken;

  // Workers that may be able to take tasks, or have something to be told.
  absl::btree_set<WorkerNumber> stirred;
};

// What every part of the core works on.
struct Context {
  Context(const Options& options, absl::Time now) : options(options), now(now) {}

  void EraseRow(const Group& group, RowId row) {
    if (group.durable) journal.Erase(row);
    pages.Erase(row);
  }

  const Options options;
  absl::Time now;

  Timers timers;
  Journal journal;
  PageCache pages{options.cache_bytes, journal};
  BlobTable blobs{journal, timers};
  SecretTable secrets{journal};
  ExpiredNames expired_names{options.max_expired_names, journal};
  GroupTable groups{expired_names};
  WorkerTable workers;
  PinTable pins;
  uint64_t kept_tasks = 0;  // In all chunks.
  Statistics statistics{now};

  Agenda agenda;
  Effects effects;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_CONTEXT_H_
