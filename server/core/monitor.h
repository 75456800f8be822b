#ifndef TOWLINE_SERVER_CORE_MONITOR_H_
#define TOWLINE_SERVER_CORE_MONITOR_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/core/figures.h"
#include "towline/v1/coordinator.pb.h"

namespace towline::core {

struct Parts;

// Asks for a page of groups: the unfinished ones first, and within each kind the newest.
struct GroupSearch {
  // Where a page begins.
  struct Place {
    bool among_finished = false;
    uint64_t below_id = UINT64_MAX;
  };

  std::string name_space;
  std::string name_part;  // A group with just this name leads the first page, however old it is.
  bool only_failed = false;
  Place place;
  size_t page_size = 0;
};

struct GroupPage {
  std::vector<v1::GroupInfo> groups;

  // A search looks at a bounded number of groups, so even an empty page can have a next.
  std::optional<GroupSearch::Place> next;
};

struct GroupView {
  v1::GroupInfo info;
  std::vector<std::string> handlers;  // Of its latest tasks.
  std::vector<v1::TaskInfo> longest_running;

  // In the order of completion. Each has only index, generation, execution and failure reason.
  std::vector<v1::Result> failures;
  std::optional<uint64_t> next_position;
};

struct TaskView {
  std::string handler;
  v1::TaskInfo info;  // With the input.
  std::optional<v1::Packet> shared;
  std::optional<v1::Result> result;
};

// Reads a core for metrics and the dashboard. Unlike a client's calls, none of these counts as use
// of a group, and none visits every task or group. Counts may be one commit ahead of the store;
// results are not. It is valid for as long as its core, and no more thread-safe.
class Monitor {
 public:
  explicit Monitor(Parts& parts) : parts_(parts) {}

  // The handlers that have had tasks, without their `slots`.
  std::vector<HandlerFigures> CountTasks() const;

  // These visit every worker, and CountHoldings every queue and topic. The first is CountTasks with
  // `slots`, and with the handlers that workers have but no task has named. All are sorted by name.
  std::vector<HandlerFigures> CountHandlers() const;
  std::vector<PoolFigures> CountPools() const;
  Holdings CountHoldings() const;

  // The first kMaxNamedFigures of those that have a group, worker, topic or queue.
  std::vector<std::string> ListNamespaces() const;

  GroupPage FindGroups(const GroupSearch& search) const;

  // Lists up to `page_size` tasks of each kind, and the failures from `position` on.
  absl::StatusOr<GroupView> ViewGroup(const std::string& name_space, uint64_t id, uint64_t position,
                                      size_t page_size) const;

  // Fills in `view`, which must start out empty. Returns false if a page must be read from the
  // store first: then call it again with the same `view`, before each Core::Flush.
  absl::StatusOr<bool> ViewTask(const std::string& name_space, const v1::TaskRef& task,
                                TaskView& view) const;

  // As the calls of the same names.
  v1::ListWorkersResponse ListWorkers(const std::string& name_space,
                                      const v1::ListWorkersRequest& request) const;
  v1::ListTopicsResponse ListTopics(const std::string& name_space,
                                    const v1::ListTopicsRequest& request) const;
  v1::ListQueuesResponse ListQueues(const std::string& name_space,
                                    const v1::ListQueuesRequest& request) const;

 private:
  Parts& parts_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_MONITOR_H_
