#ifndef TOWLINE_SERVER_CORE_TASKS_REQUEST_LOG_H_
#define TOWLINE_SERVER_CORE_TASKS_REQUEST_LOG_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/numeric/int128.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/core/base/context.h"
#include "server/core/tasks/group.h"

namespace towline::core {

// Remembers calls that had a request id, so that a repeat gets the first one's answer: for the life
// of their group, and for ten minutes at least.
class RequestLog {
 public:
  // A call, with a hash of what it asks for. One with an empty id is never found or remembered.
  struct Request {
    const std::string& name_space;
    const std::string& id;
    uint64_t content_hash;
  };

  struct Entry {
    GroupId group;
    uint64_t content_hash;
    uint64_t answer;
    absl::Time time;
    RowId row;  // 0 if it is not stored.
  };

  explicit RequestLog(Context& context) : context_(context) {}

  // Returns the earlier call, null if there was none, or ALREADY_EXISTS if it asked for something
  // else. The entry is valid until the next change.
  absl::StatusOr<const Entry*> Find(const Request& request) const;

  void Add(const Request& request, Group& group, uint64_t answer);
  void Restore(RowId row, GroupId group, const records::Request& record);

  // Starts the countdown for the calls on a group that is released, or was not recovered.
  void OnGroupGone(GroupId group);

 private:
  Context& context_;
  absl::flat_hash_map<absl::uint128, Entry> entries_;
  absl::flat_hash_map<GroupId, std::vector<absl::uint128>> keys_of_group_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_TASKS_REQUEST_LOG_H_
