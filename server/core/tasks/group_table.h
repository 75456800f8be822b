#ifndef TOWLINE_SERVER_CORE_TASKS_GROUP_TABLE_H_
#define TOWLINE_SERVER_CORE_TASKS_GROUP_TABLE_H_

#include <cstdint>
#include <string>
#include <utility>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/status/statusor.h"
#include "server/core/tasks/expired_names.h"
#include "server/core/tasks/group.h"
#include "towline/v1/group.pb.h"

namespace towline::core {

// Owns the groups, and finds them.
class GroupTable {
 public:
  // Top-level groups that are not released, by namespace and id.
  using Listing = absl::btree_map<std::pair<std::string, GroupId>, Group*>;

  // `expired` must outlive it.
  explicit GroupTable(const ExpiredNames& expired) : expired_(expired) {}

  // A group that is not released can be found by its record's `ref` from now on.
  Group& Add(GroupId id, records::Group record);

  // Leaves the group to be found only by its id.
  void Unlist(const Group& group);

  void Erase(GroupId id) { groups_.erase(id); }

  // These find released groups too. Null if there is none.
  Group* Find(GroupId id);
  TaskHandle Find(TaskKey key);

  // Finds a task on behalf of a peer. Null if it is another namespace's, or released.
  TaskHandle Find(const std::string& name_space, TaskKey key);

  // Finds a group on behalf of a caller, or says NOT_FOUND.
  absl::StatusOr<Group*> Resolve(const std::string& name_space, const v1::GroupRef& ref);

  const Listing& listing() const { return listing_; }
  size_t size() const { return groups_.size(); }

 private:
  const ExpiredNames& expired_;
  absl::node_hash_map<GroupId, Group> groups_;
  absl::flat_hash_map<std::string, Group*> by_name_or_token_;
  Listing listing_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_TASKS_GROUP_TABLE_H_
