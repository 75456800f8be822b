#ifndef TOWLINE_SERVER_CORE_TASKS_SECRET_TABLE_H_
#define TOWLINE_SERVER_CORE_TASKS_SECRET_TABLE_H_

#include <cstddef>
#include <map>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "server/core/base/journal.h"
#include "server/core/base/records.pb.h"
#include "server/core/tasks/group.h"
#include "server/core/validate/validate.h"
#include "towline/v1/task.pb.h"

namespace towline::core {

bool SameSecrets(const Secrets& a, const Secrets& b);

// Returns `below` with the values of `above`, where that has any.
Secrets Overlay(Secrets below, const Secrets& above);

// Returns what an ordinary row may hold of a request's options.
v1::TaskOptions OptionsToStore(v1::TaskOptions options);

// Keeps tasks' secrets in rows of their own, which a store keeps apart to erase them. Other rows
// name them. The row 0 stands for no secrets.
class SecretTable {
 public:
  // `journal` must outlive it.
  explicit SecretTable(Journal& journal) : journal_(journal) {}

  // Returns the group's latest row if that has just these secrets, and else a new one. Call AddUser
  // for it.
  RowId Put(Group& group, const Secrets& secrets);
  void Restore(const Group& group, RowId row, const records::Secrets& record);

  // Returns the row's secrets, which are none once the group is released.
  const Secrets& AddUser(const Group& group, RowId row);
  void RemoveUser(const Group& group, RowId row);
  void EraseAll(const Group& group);

  // See SubmitRequest.match_secrets. The caller saves the group's record.
  void GiveToGroup(Group& group, const Secrets& secrets);
  bool GroupHas(const Group& group, const Secrets& secrets) const;
  Secrets OfGroup(const Group& group) const;

 private:
  struct Entry {
    Secrets secrets;
    size_t users = 0;
  };

  Entry* Find(GroupId group, RowId row);

  Journal& journal_;
  absl::flat_hash_map<GroupId, std::map<RowId, Entry>> groups_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_TASKS_SECRET_TABLE_H_
