// The state of groups and their tasks. Mostly data: the lifecycle makes the changes.

#ifndef TOWLINE_SERVER_CORE_TASKS_GROUP_H_
#define TOWLINE_SERVER_CORE_TASKS_GROUP_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "absl/numeric/int128.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "server/core/base/blob_table.h"
#include "server/core/base/journal.h"
#include "server/core/base/page.h"
#include "server/core/base/records.pb.h"
#include "server/core/base/timers.h"
#include "towline/v1/task.pb.h"

namespace towline::core {

using GroupId = uint64_t;
using AttemptId = uint64_t;

// Stands for one incarnation of a worker. Never 0.
using PinKey = uint64_t;

// A small number for a worker, given to another once the worker is gone.
using WorkerNumber = uint32_t;

// Names a task in a way that cannot dangle.
struct TaskKey {
  GroupId group = 0;
  uint64_t index = 0;

  static TaskKey Of(const v1::TaskRef& ref) { return {ref.group_id(), ref.index()}; }
  void CopyTo(v1::TaskRef& ref) const {
    ref.set_group_id(group);
    ref.set_index(index);
  }
  bool operator==(const TaskKey&) const = default;
};

// The 16 bytes that every task costs.
struct Task {
  enum class State : uint8_t {
    kDelayed,    // Until a commit, a backoff or the return of workers after a restart.
    kBlocked,    // By its dependencies.
    kReady,      // In the scheduler.
    kRunning,    // Held by a worker.
    kDone,       // It has a result, which may not be durable yet.
    kWithdrawn,  // Its group was released before it had a result.
  };
  static constexpr size_t kStates = 6;

  // The ticket of a task that is delayed along with its whole chunk.
  static constexpr uint64_t kChunkTicket = 0;

  bool finished() const { return state >= State::kDone; }

  union {
    uint64_t ticket = kChunkTicket;  // kDelayed: only who has this may end the delay.
    AttemptId attempt;               // kRunning.
    uint64_t position;               // kDone: in the group's order of completion.
  };
  uint32_t fingerprint = 0;
  WorkerNumber worker : 23 = 0;  // kRunning.
  bool consumed : 1 = false;     // kDone: the client of its anonymous group has had the result.
  bool held : 1 = false;         // SubmitRequest.hold, until Forget.
  bool dropped : 1 = false;      // Finished, and nobody needs it. It goes with its chunk.
  State state : 6 = State::kDelayed;
};
static_assert(sizeof(Task) == 16);

// How much of a worker a task needs for itself.
enum class Isolation : uint8_t {
  kNone,     // It may be prefetched.
  kOwnSlot,  // It is sent only to an idle slot.
  kAlone,    // It is suspected of killing workers.
};

struct Line;
struct Tally;

// What the tasks of a chunk have in common. Consecutive chunks of a group share it.
struct Spec {
  bool pinned() const { return pin_key != 0; }

  std::string handler;
  v1::TaskOptions options;
  bool has_blobs = false;
  v1::WorkerRef pin;
  PinKey pin_key = 0;

  // The scheduler's line for each Isolation, once it has been looked up.
  std::array<Line*, 3> lines{};
};

// The tasks that a chunk depends on.
struct Gate {
  std::vector<TaskKey> dependencies;

  // Not 0 while the dependencies are pinned and counted. A new one outdates earlier notices.
  uint64_t ticket = 0;
  size_t unmet = 0;

  // The length of the longest chain of dependencies that leads here.
  uint32_t level = 0;

  // Once it is open: the name of the worker that made most of the bytes in their blobs, if any.
  std::string home;
};

// What the next batch of a line needs from other pages than that of its inputs, as far as it has
// been read. It is copied, so that the pages need not be in memory together.
struct Gathered {
  // The outputs of the dependencies of one chunk.
  uint64_t gate_ticket = 0;
  std::vector<v1::Packet> outputs;
  size_t bytes = 0;

  std::optional<uint64_t> shared_hash;
  v1::Packet shared;
};

// Where a packet is stored.
struct PageEntry {
  RowId row = 0;
  size_t page_size = 0;
  size_t offset = 0;
};

struct SharedPacket {
  PageEntry entry;
  uint64_t hash = 0;
};

// A row of corrections.
struct Revision {
  // The parts of a task that it replaces.
  bool has_inputs = false;
  bool has_shared = false;
  bool has_options = false;
  std::set<std::string> secret_names;

  RowId secrets_row = 0;
  PageBlobs blobs;
  size_t users = 0;  // The corrections that list it.
};

// What a corrected task has in place of its chunk's.
struct Correction {
  std::shared_ptr<Spec> spec;
  PageEntry input;
  std::optional<SharedPacket> shared;
  std::vector<RowId> revisions;  // Those that it is made of.
};

// One row of results and histories, kept in memory without its page.
struct Update {
  size_t page_size() const { return record.indices_size(); }
  uint64_t end_position() const { return record.first_position() + page_size(); }

  RowId row = 0;
  records::Update record;
  PageBlobs blobs;

  // The tasks whose latest result or history it has, and one more until it is published.
  size_t users = 1;
};

// Consecutive tasks that were submitted together, and are stored as one row.
struct Chunk {
  uint64_t end_index() const { return first_index + tasks.size(); }
  size_t page_size() const { return tasks.size() + (shared_hash.has_value() ? 1 : 0); }
  bool gate_open() const { return gate == nullptr || (gate->ticket != 0 && gate->unmet == 0); }
  uint32_t level() const { return gate == nullptr ? 0 : gate->level; }
  absl::string_view home() const { return gate == nullptr ? absl::string_view() : gate->home; }

  RowId row = 0;
  uint64_t first_index = 0;
  std::shared_ptr<Spec> spec;
  std::vector<Task> tasks;
  std::unique_ptr<Gate> gate;  // Null without dependencies.
  std::optional<uint64_t> shared_hash;
  RowId secrets_row = 0;
  PageBlobs blobs;
  std::vector<absl::uint128> keys;  // Only in an anonymous group, which forgets them.

  uint32_t unfinished = 0;
  uint32_t dropped = 0;
  uint32_t with_other_shared = 0;  // By a correction.

  // No task of an anonymous group runs again, so its large inputs go when it has finished: a blob
  // at once, and a large page with the chunk's last task.
  bool drops_blobs = false;
  bool drops_page = false;

  // Statistics sets these. The tally is the right one only while a task is unfinished.
  Tally* tally = nullptr;
  absl::Time submit_time = absl::InfinitePast();  // Not stored.
};

struct Group;

// Points to a task, for as long as nothing is released or shed. Null if `chunk` is.
struct TaskHandle {
  explicit operator bool() const { return chunk != nullptr; }
  Task& operator*() const { return chunk->tasks[offset()]; }
  Task* operator->() const { return &**this; }
  size_t offset() const { return index - chunk->first_index; }
  TaskKey key() const;

  // This task and those after it, which must be in its chunk.
  absl::Span<Task> Span(size_t count) const { return {&chunk->tasks[offset()], count}; }

  bool succeeded() const;

  // Whether the input and the shared packet are still kept.
  bool has_input() const {
    return !(*this)->finished() || !(chunk->drops_blobs || chunk->drops_page);
  }

  // Null for all but a few tasks. Those below take it into account.
  const Correction* correction() const;
  Spec& spec() const;
  int64_t priority() const;  // Its ancestors' included.
  PageEntry input() const;
  std::optional<SharedPacket> shared() const;

  Group* group = nullptr;
  Chunk* chunk = nullptr;
  uint64_t index = 0;
};

// Points to a result: entry `offset` of an update's arrays and of its page.
struct ResultHandle {
  v1::FailureReason reason() const { return update->record.reasons(offset); }
  uint64_t position() const { return update->record.first_position() + offset; }

  Update* update = nullptr;
  int offset = 0;
};

struct Group {
  // A chunk that waits for a task of this group.
  struct Dependant {
    TaskKey first_task;
    uint64_t ticket;
  };

  bool anonymous() const { return record.ref().has_token(); }
  bool nested() const { return record.ref().has_parent(); }
  GroupId root_id() const { return nested() ? record.root_id() : id; }

  // For messages: "group `thumbs`".
  std::string Describe() const;

  // NOT_FOUND if the index was that of a task of an earlier group of this name.
  absl::Status CheckNotExpired(uint64_t index) const;

  // The same, or OUT_OF_RANGE if no task has had the index yet.
  absl::Status CheckIndex(uint64_t index) const;

  // Returns the first chunk that ends after `index`, or null.
  Chunk* ChunkFrom(uint64_t index);

  // Null if there is no such task, or no longer.
  TaskHandle Find(uint64_t index) {
    const bool in_recent = recent_chunk != nullptr && index >= recent_chunk->first_index &&
                           index < recent_chunk->end_index();
    if (!in_recent) recent_chunk = ChunkFrom(index);
    if (recent_chunk == nullptr || index < recent_chunk->first_index) return {};
    return {this, recent_chunk, index};
  }

  // Returns the first result at or after `position` that is not shed. Null if there is none.
  ResultHandle ResultFrom(uint64_t position) const {
    if (recent_update != nullptr) {
      const uint64_t offset = position - recent_update->record.first_position();
      if (offset < recent_update->page_size()) return {recent_update, static_cast<int>(offset)};
    }
    return SearchResultFrom(position);
  }
  ResultHandle SearchResultFrom(uint64_t position) const;

  // Whether no task has a history or a correction, so that each is as its chunk says.
  bool all_alike() const { return histories.empty() && corrections.empty(); }

  // Whether anybody may be told of the task's result.
  bool Published(const TaskHandle& task) const {
    return task->state == Task::State::kDone && task->position < published_results;
  }

  // Returns the task's history, which for most tasks is empty.
  const records::History& HistoryOf(uint64_t index) const;

  // Null if there is none.
  const Correction* CorrectionOf(uint64_t index) const;

  uint64_t count(Task::State state) const { return counts[static_cast<size_t>(state)]; }
  uint64_t unfinished() const;

  // Moves `count` tasks of one chunk that are in one state, from `first` on, to another. Keeps the
  // counts of their chunk, group and tally.
  static void SetState(const TaskHandle& first, Task::State state, size_t count = 1);

  GroupId id = 0;
  records::Group record;
  bool durable = true;

  uint64_t size = 0;                 // The index of the next task.
  std::map<uint64_t, Chunk> chunks;  // By end_index().
  Chunk* recent_chunk = nullptr;
  absl::flat_hash_map<absl::uint128, uint64_t> index_of_key;
  absl::flat_hash_map<uint64_t, records::History> histories;
  absl::flat_hash_map<uint64_t, Update*> update_of_history;  // If it is stored.
  absl::flat_hash_map<uint64_t, Correction> corrections;
  std::map<RowId, Revision> revisions;
  bool has_pins = false;
  bool has_titles = false;

  std::array<uint64_t, Task::kStates> counts{};  // Of the tasks in `chunks`.
  v1::TaskCounts ended;                          // Only `succeeded`, `failed` and `cancelled`.

  // Results have consecutive positions. Those below `published_results` are durable.
  uint64_t results = 0;
  uint64_t published_results = 0;
  std::map<RowId, std::unique_ptr<Update>> updates;
  absl::btree_map<uint64_t, Update*> log;   // Those with results, by their end position.
  mutable Update* recent_update = nullptr;  // One of `log`, or null.

  // The update that is still being added to, or null, and its page.
  std::unique_ptr<Update> open_update;
  PageBuilder open_page;

  // The commit of the latest change; and of the latest seal or retry, which readers must not act on
  // before it is durable.
  Commit last_commit = 0;
  Commit barrier_commit = 0;
  uint64_t retry_calls = 0;

  absl::btree_map<uint64_t, std::vector<Dependant>> dependants;  // By the index waited for.
  absl::btree_map<uint64_t, GroupId> children;                   // By the index of the parent.
  absl::flat_hash_map<uint64_t, size_t> pins;  // By index: how many unfinished chunks depend on it.

  // By the index of their host: the pins to touch when its result is published, or it is released.
  absl::flat_hash_map<uint64_t, absl::btree_set<PinKey>> guests;

  size_t readers = 0;  // Open waits.
  absl::Time last_result_time = absl::InfinitePast();
  absl::Time last_use_time = absl::InfinitePast();
  Timers::Handle expiry;
};

inline TaskKey TaskHandle::key() const { return {group->id, index}; }

inline bool TaskHandle::succeeded() const {
  return (*this)->state == Task::State::kDone &&
         group->ResultFrom((*this)->position).reason() == v1::FAILURE_REASON_UNSPECIFIED;
}

inline const Correction* TaskHandle::correction() const {
  return group->corrections.empty() ? nullptr : group->CorrectionOf(index);
}

inline Spec& TaskHandle::spec() const {
  const Correction* corrected = correction();
  return corrected == nullptr ? *chunk->spec : *corrected->spec;
}

inline int64_t TaskHandle::priority() const {
  return group->record.base_priority() + spec().options.priority();
}

// Adds `amount` to the one of `succeeded`, `failed` and `cancelled` that `reason` stands for.
void CountEnding(v1::FailureReason reason, int amount, v1::TaskCounts& counts);

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_TASKS_GROUP_H_
