// The coordinator's view of one worker.

#ifndef TOWLINE_SERVER_CORE_WORKERS_WORKER_H_
#define TOWLINE_SERVER_CORE_WORKERS_WORKER_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "absl/time/time.h"
#include "server/core/base/timers.h"
#include "server/core/effects.h"
#include "server/core/tasks/group.h"
#include "server/core/workers/attempt_table.h"
#include "server/core/workers/worker_outbox.h"

namespace towline::core {

using Labels = absl::btree_map<std::string, std::string>;
using Resources = absl::btree_map<std::string, uint32_t>;

struct Lane;

// How far it is known whether a worker's failures are its own fault. See Trials.
struct Trial {
  enum class Stage : uint8_t {
    kNone,
    kSampling,
    kFailed,   // It failed all its samples. It is paused, or waits for the outcomes of others.
    kExcused,  // It failed them, but no other worker did better.
  };

  bool wants_sample() const { return samples_left > 0; }
  bool keeps_from_work() const {
    return stage == Stage::kFailed || (stage == Stage::kSampling && !wants_sample());
  }

  Stage stage = Stage::kNone;
  uint32_t samples_left = 0;
  std::vector<AttemptId> open_samples;
  uint64_t draws = 1;          // Counts its samples, over all trials.
  const Lane* lane = nullptr;  // Of the last sample. Valid only if it is among the worker's lanes.
  GroupId group = 0;           // Of the last sample.
  Timers::Handle timer;
};

struct Worker {
  // What lasts only as long as a stream.
  struct Connection {
    PeerId peer;
    absl::Time start_time;
    WorkerOutbox outbox;
    bool draining = false;
  };

  v1::WorkerRef ref() const {
    v1::WorkerRef ref;
    ref.set_name(name);
    ref.set_incarnation(incarnation);
    if (host.has_value()) host->CopyTo(*ref.mutable_host());
    return ref;
  }

  // Attempts that have a slot or queue for one.
  size_t active() const { return attempts.size() - parked_depths.size() - without_slot; }
  bool has_idle_slot() const { return active() < slots; }
  bool has_queue() const { return active() > slots; }

  // Whether it can be given tasks at all.
  bool available() const {
    return connection.has_value() && !connection->draining && !trial.keeps_from_work();
  }

  // How long a slot should be able to go on without hearing from the coordinator.
  absl::Duration horizon() const { return absl::Milliseconds(8) + 2 * round_trip; }

  WorkerNumber number = 0;
  std::string name_space;
  std::string name;
  uint64_t incarnation = 0;
  std::optional<TaskKey> host;  // The task that it lives in. It then gets only pinned tasks.
  PinKey pin_key = 0;
  uint64_t earlier_streams = 0;
  absl::Time join_time;

  // Set for a worker that adopts. Only then is there a row.
  std::optional<absl::Duration> grace;
  RowId row = 0;

  // From its latest hello.
  absl::btree_set<std::string> handlers;
  Labels labels;
  Resources resources;
  size_t slots = 0;
  bool prefetches = false;
  bool reads_blobs = false;
  bool reads_packs = false;
  bool reads_typed_packs = false;
  bool runs_without_slot = false;
  uint32_t max_parked_alike = 0;

  std::optional<Connection> connection;
  Timers::Handle grace_timer;
  bool awaited = false;  // It was known before a restart, and is not back yet.

  // What it holds. The scheduler keeps the sums below.
  AttemptTable attempts;
  absl::btree_map<AttemptId, Timers::Handle> timeouts;
  Weight load = 0;
  absl::btree_map<std::string, uint64_t> resources_in_use;
  absl::btree_multiset<uint32_t> parked_depths;
  absl::btree_multiset<std::pair<uint64_t, uint32_t>> parked_by_line;  // Line::number and depth.
  size_t without_slot = 0;
  absl::btree_map<std::string, uint64_t> resources_without_slot;  // Among `resources_in_use`.
  size_t running_alone = 0;
  size_t pinned = 0;

  // The lanes whose tasks it can run, and whether they count it as idle.
  std::vector<Lane*> lanes;
  bool counted_idle = false;
  uint64_t last_run = 0;  // Of the dispatcher, in which it was considered.

  // For a task from the middle of a line. Were that gathered in the line's own, this worker and one
  // that wants the first task could undo each other's reading for ever.
  Gathered gathered;

  absl::Duration round_trip;
  Timers::Handle retraction_timer;
  bool backed_up = false;  // Tasks were retracted from it: prefetch none until its next outcome.

  AttemptId overtaker = 0;   // The last attempt that went to the front of its queue.
  int64_t top_priority = 0;  // No task in that queue has a higher one.

  uint64_t succeeded = 0;
  uint64_t failed = 0;
  GroupId last_success_group = 0;
  uint32_t quick_failures = 0;  // In a row.
  uint32_t pauses = 0;          // Since its last success.
  Trial trial;
  Timers::Handle pause;
  std::string pause_cause;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_WORKERS_WORKER_H_
