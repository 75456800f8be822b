// Who is next: the ready tasks, ordered by priority and fair share, and the workers that suit them.
//
// A Lane has all ready tasks with the same needs. Within it, each top-level group has a Line, which
// holds ranges of indices. So the cost of a decision depends on neither tasks nor, but for a
// logarithm, groups.

#ifndef TOWLINE_SERVER_CORE_WORKERS_SCHEDULER_H_
#define TOWLINE_SERVER_CORE_WORKERS_SCHEDULER_H_

#include <compare>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "server/core/base/context.h"
#include "server/core/tasks/group.h"
#include "server/core/tasks/group_table.h"
#include "server/core/tasks/pin_table.h"
#include "server/core/tasks/task_tables.h"
#include "server/core/workers/caps.h"
#include "server/core/workers/worker.h"

namespace towline::core {

// What decides which workers can run a task.
struct Needs {
  bool operator<(const Needs& other) const { return Tie() < other.Tie(); }
  auto Tie() const
      -> std::tuple<const std::string&, const std::string&, const Labels&, const Resources&, bool,
                    Isolation, bool, const std::string&, uint32_t, bool> {
    return {name_space, handler,      labels,  resources,   blobs,
            isolation,  without_slot, cap_key, cap_running, pinned};
  }

  std::string name_space;
  std::string handler;
  Labels labels;
  Resources resources;
  bool blobs = false;
  Isolation isolation = Isolation::kNone;
  bool without_slot = false;
  std::string cap_key;  // Empty for none.
  uint32_t cap_running = 0;

  // Such a lane has no workers and its lines no runs: they only keep accounts. See Pins.
  bool pinned = false;
};

// The first of a worker's shortcomings for some Needs, in the order in which they are checked.
enum class Mismatch : uint8_t { kHandler, kLabels, kResources, kBlobs, kWithoutSlot, kNone };
Mismatch Compare(const Needs& needs, const Worker& worker);

// A line's place in the order; the least goes first. Among equal priorities that is the group with
// the fewest slots now, and then the one that has had the least time lately.
struct Turn {
  auto operator<=>(const Turn&) const = default;

  int64_t negated_priority = 0;
  int64_t slots_held = 0;
  double usage = 0;
  int64_t negated_depth = 0;
  int64_t negated_level = 0;
  GroupId group = 0;  // With the index: a group's tasks start in order, whatever their lines.
  uint64_t index = 0;
  uint64_t line_number = 0;
};

// Consecutive ready tasks of a group, in the order in which a line serves them. The range may be
// out of date: a task is checked when it is taken.
struct RunKey {
  // That of a run of tasks like this one.
  static RunKey Of(const TaskHandle& task, uint64_t end_index);

  auto operator<=>(const RunKey&) const = default;

  int64_t negated_priority = 0;
  int64_t negated_depth = 0;
  int64_t negated_level = 0;  // A graph runs depth first, which frees its intermediates early.
  GroupId group = 0;
  uint64_t end_index = 0;
};

struct Share;

struct Line {
  Lane* lane = nullptr;
  Share* share = nullptr;
  uint64_t number = 0;

  absl::btree_map<RunKey, uint64_t> runs;  // To the first index.
  uint64_t queued = 0;                     // The length of all runs.
  std::optional<Turn> turn;                // Its key in the lane, while it has runs.
  Gathered gathered;

  // How long its tasks take, and how many that is known from.
  int64_t run_nanos = 0;
  int64_t samples = 0;

  // Tasks that were stuck on a worker may be longer than that, and are not bundled again.
  absl::Time spread_until = absl::InfinitePast();

  // One of its tasks has waited for others. Prefetched, they would only be returned.
  bool parks = false;

  // Some of its runs may have a Gate::home.
  bool has_homes = false;
};

// A top-level group and its descendants, which count as one for fairness.
struct Share {
  GroupId root = 0;
  std::vector<std::unique_ptr<Line>> lines;
  size_t groups = 0;
  size_t attempts = 0;
  Weight load = 0;

  // The logarithm of the run time that it has had, in which each second counts for more than the
  // one before. That equals letting all old usage fade, with no need to visit anybody.
  double usage = -std::numeric_limits<double>::infinity();
  int64_t uncounted_nanos = 0;

  bool stale = false;  // Its lines' turns are out of date.
};

struct Lane {
  const Needs* needs = nullptr;
  Cap* cap = nullptr;
  absl::btree_map<Turn, Line*> turns;
  size_t lines = 0;

  std::vector<Worker*> workers;
  size_t slots = 0;
  size_t idle_workers = 0;
  size_t rotation = 0;  // Where in `workers` the next round of offers begins.

  // The slowest recent answer of its workers, where that was far slower than usual, and until when
  // that is remembered. Others will be as late if the coordinator or the network is the cause.
  absl::Duration lag;
  absl::Time lag_until = absl::InfinitePast();

  // With Isolation::kAlone: the one worker that is being emptied for it.
  Worker* reserved = nullptr;
  bool woken = false;
};

inline bool IsWithoutSlot(const Attempt& attempt) {
  return attempt.line != nullptr && attempt.line->lane->needs->without_slot;
}

class Scheduler final : public ReadyTasks {
 public:
  Scheduler(Context& context, GroupTable& groups, PinTable& pin_table)
      : context_(context), groups_(groups), pin_table_(pin_table) {}

  void AddGroup(const Group& group) override;
  void RemoveGroup(const Group& group) override;
  void Enqueue(const TaskHandle& first, uint64_t count) override;

  // Call these around each connection of a worker.
  void AddWorker(Worker& worker);
  void RemoveWorker(Worker& worker);

  const Caps& caps() const { return caps_; }

  // Says whether all workers of the namespace that may hold tasks have told which.
  void SetAttemptsKnown(const std::string& name_space, bool known);

  // Returns how deep a task of `line` must be nested for the worker to take it, given its parked
  // ones.
  uint32_t MinDepth(const Worker& worker, const Line& line) const;

  // Returns the first ready task of `line` that is nested `min_depth` deep or more, or null.
  TaskHandle Peek(Line& line, uint32_t min_depth);

  // Returns how many ready tasks that can share a batch, up to `limit`, begin with one from Peek.
  static uint64_t RunLength(Line& line, const TaskHandle& first, uint64_t limit);

  // Returns a ready task whose home is `worker`, from among the few that begin with one from Peek
  // and are as urgent, or null. It need not be dequeued.
  static TaskHandle FindAtHome(const Line& line, const TaskHandle& first, const Worker& worker);
  bool has_homes() const { return lines_with_homes_ > 0; }

  // Removes them from the line.
  void Dequeue(Line& line, const TaskHandle& first, uint64_t count);

  // Returns the line that a task belongs in.
  Line& LineOf(const TaskHandle& task);

  // Keep the sums of a worker and of a share in step with the attempts that the worker holds.
  void AddAttempts(Worker& worker, const Attempt& attempts);
  void SetParked(Worker& worker, Attempt& attempt, bool parked, uint32_t depth);
  Attempt TakeAttempts(Worker& worker, AttemptId id, uint32_t count);  // As AttemptTable::Take.

  // Notes how long tasks of `line` ran. No time may be over kLongestDuration.
  void AddRunTimes(Line& line, absl::Span<const uint64_t> run_nanos);
  void AddRunTime(Line& line, absl::Duration run_time);

  // Brings the order of lines up to date, and frees what is no longer used.
  void Refresh();
  bool needs_refresh() const { return !stale_.empty(); }

  // Brings a worker's part in Lane::idle_workers up to date.
  static void CountIdle(Worker& worker);

  // Returns the workers of the lanes that have gained tasks since the last call.
  std::vector<Worker*> TakeWokenWorkers();

  // Returns the lines of a group's share that have ready tasks.
  std::vector<const Line*> WaitingLines(const Group& group);

 private:
  Lane& LaneFor(Needs needs);
  void Charge(Worker& worker, const Attempt& attempts, int sign);
  void Wake(Lane& lane);
  void MarkStale(Share& share);
  void Refresh(Share& share);
  void Erase(Share& share);

  Context& context_;
  GroupTable& groups_;
  PinTable& pin_table_;
  std::map<Needs, Lane> lanes_;
  Caps caps_;
  absl::node_hash_map<GroupId, Share> shares_;
  absl::flat_hash_map<std::string, std::vector<Worker*>> workers_;  // By namespace.
  std::vector<Share*> stale_;
  std::vector<Lane*> woken_;
  uint64_t lines_made_ = 0;
  size_t lines_with_homes_ = 0;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_WORKERS_SCHEDULER_H_
