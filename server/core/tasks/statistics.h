#ifndef TOWLINE_SERVER_CORE_TASKS_STATISTICS_H_
#define TOWLINE_SERVER_CORE_TASKS_STATISTICS_H_

#include <array>
#include <cstdint>
#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "server/core/figures.h"
#include "server/core/tasks/group.h"

namespace towline::core {

// Where the tasks of one handler and namespace are counted.
struct Tally {
  uint64_t count(Task::State state) const { return counts[static_cast<size_t>(state)]; }

  // Kept in step with Group::counts. Only the unfinished states mean anything.
  std::array<uint64_t, Task::kStates> counts{};

  HandlerFigures figures;  // But for its gauges.
  absl::Time last_use_time;
};

// Counts tasks for metrics, so that reading the figures visits neither tasks nor groups. A task
// costs a few increments; names are looked up once for a chunk. No decision depends on any of it.
class Statistics {
 public:
  // Top-level groups by namespace and id.
  using GroupSet = absl::btree_set<std::pair<std::string, GroupId>>;

  // `now` is the core's time, and must outlive this.
  explicit Statistics(const absl::Time& now);

  // Call these before any of the tasks changes its state: for a chunk that a client has added, and
  // for a group that was read from the store.
  void OnSubmitted(const Group& group, Chunk& chunk);
  void OnRecovered(Group& group);

  // Call it before the task is delayed.
  void OnRetry(const TaskHandle& task, RetryCause cause);

  // Call it once for each new update, when nothing more is added to it.
  void OnResults(Group& group, const records::Update& update);

  void OnReleased(const Group& group);

  // Has at most kMaxNamedFigures entries, and one for the rest if there ever was a rest.
  std::vector<HandlerFigures> Figures() const;

  // Those with unfinished tasks, and for the length of a commit those that have just finished.
  const GroupSet& unfinished_groups() const { return unfinished_groups_; }

 private:
  using Key = std::pair<absl::string_view, absl::string_view>;  // Points into a tally.

  Tally& TallyFor(const Group& group, const Chunk& chunk);
  Tally* TakeFreeTally();
  void SetUnfinished(const Group& group, bool unfinished);

  const absl::Time& now_;
  std::deque<Tally> tallies_;
  absl::flat_hash_map<Key, Tally*> tally_of_names_;
  Tally* recent_ = nullptr;
  Tally others_;
  GroupSet unfinished_groups_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_TASKS_STATISTICS_H_
