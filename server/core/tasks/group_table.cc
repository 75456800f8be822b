#include "server/core/tasks/group_table.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace towline::core {
namespace {

// A namespace has neither separator in it.
std::string LookupKey(const std::string& name_space, const v1::GroupRef& ref) {
  return absl::StrCat(name_space, ref.has_name() ? "/" : "~", ref.name(), ref.token());
}

absl::Status NotFound(const v1::GroupRef& ref) {
  if (ref.has_name())
    return absl::NotFoundError(absl::StrCat("there is no group `", ref.name(), "`"));
  if (ref.has_token()) return absl::NotFoundError("there is no group with this token");
  if (ref.has_parent()) {
    return absl::NotFoundError(absl::StrCat("task ", ref.parent().index(), " of group ",
                                            ref.parent().group_id(), " has no children"));
  }
  return absl::NotFoundError(absl::StrCat(
      "there is no group ", ref.id(),
      ": it was released, it expired, or it was not durable and the coordinator restarted"));
}

}  // namespace

Group& GroupTable::Add(GroupId id, records::Group record) {
  Group& group = groups_[id];
  group.id = id;
  group.record = std::move(record);
  group.size = std::max(group.record.first_index(), group.record.min_size());
  if (group.record.released()) return group;
  if (!group.nested()) {
    by_name_or_token_[LookupKey(group.record.name_space(), group.record.ref())] = &group;
    listing_[{group.record.name_space(), id}] = &group;
  } else if (Group* parent = Find(group.record.ref().parent().group_id())) {
    parent->children[group.record.ref().parent().index()] = id;
  }
  return group;
}

void GroupTable::Unlist(const Group& group) {
  if (!group.nested()) {
    by_name_or_token_.erase(LookupKey(group.record.name_space(), group.record.ref()));
    listing_.erase({group.record.name_space(), group.id});
  } else if (Group* parent = Find(group.record.ref().parent().group_id())) {
    const auto entry = parent->children.find(group.record.ref().parent().index());
    if (entry != parent->children.end() && entry->second == group.id) parent->children.erase(entry);
  }
}

Group* GroupTable::Find(GroupId id) {
  const auto found = groups_.find(id);
  return found == groups_.end() ? nullptr : &found->second;
}

TaskHandle GroupTable::Find(TaskKey key) {
  Group* group = Find(key.group);
  return group == nullptr ? TaskHandle() : group->Find(key.index);
}

TaskHandle GroupTable::Find(const std::string& name_space, TaskKey key) {
  const TaskHandle task = Find(key);
  const bool visible =
      task && !task.group->record.released() && task.group->record.name_space() == name_space;
  return visible ? task : TaskHandle();
}

absl::StatusOr<Group*> GroupTable::Resolve(const std::string& name_space, const v1::GroupRef& ref) {
  Group* group = nullptr;
  if (ref.has_id()) {
    group = Find(ref.id());
  } else if (!ref.has_parent()) {
    const auto found = by_name_or_token_.find(LookupKey(name_space, ref));
    if (found != by_name_or_token_.end()) group = found->second;
  } else if (const Group* parent = Find(ref.parent().group_id())) {
    const auto found = parent->children.find(ref.parent().index());
    if (found != parent->children.end()) group = Find(found->second);
  }
  if (group != nullptr && !group->record.released() && group->record.name_space() == name_space) {
    return group;
  }
  const records::ExpiredName* expired = expired_.Find(name_space, ref);
  if (expired == nullptr) return NotFound(ref);
  return ExpiredError(absl::StrCat("group `", expired->name(), "`"), expired->expire_micros());
}

}  // namespace towline::core
