#ifndef TOWLINE_SERVER_CORE_TASKS_EXPIRED_NAMES_H_
#define TOWLINE_SERVER_CORE_TASKS_EXPIRED_NAMES_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "server/core/base/journal.h"
#include "server/core/base/records.pb.h"
#include "server/core/tasks/group.h"

namespace towline::core {

// Remembers the latest named groups that expired, so that callers can be told, and so that the next
// group of a name does not hand out the same indices.
class ExpiredNames {
 public:
  // `journal` must outlive it.
  ExpiredNames(size_t max_names, Journal& journal) : max_names_(max_names), journal_(journal) {}

  // Replaces what was known of the group's name.
  void Add(const Group& group, absl::Time now);
  void Restore(RowId row, records::ExpiredName record);

  // Returns whether the name was known.
  bool Forget(const std::string& name_space, const std::string& name);

  // Finds by name or by id. Null if there is none. The record is valid until the next change.
  const records::ExpiredName* Find(const std::string& name_space, const v1::GroupRef& ref) const;

 private:
  const size_t max_names_;
  Journal& journal_;
  absl::btree_map<RowId, records::ExpiredName> records_;  // Oldest first.
  absl::flat_hash_map<std::pair<std::string, std::string>, RowId> by_name_;
  absl::flat_hash_map<GroupId, RowId> by_id_;
};

// NOT_FOUND: "SUBJECT expired at TIME".
absl::Status ExpiredError(absl::string_view subject, int64_t expire_micros);

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_TASKS_EXPIRED_NAMES_H_
