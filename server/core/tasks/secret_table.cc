#include "server/core/tasks/secret_table.h"

#include <algorithm>

namespace towline::core {
namespace {

bool Includes(const Secrets& all, const Secrets& some) {
  return std::all_of(some.begin(), some.end(), [&all](const auto& secret) {
    const auto found = all.find(secret.first);
    return found != all.end() && found->second == secret.second;
  });
}

}  // namespace

bool SameSecrets(const Secrets& a, const Secrets& b) {
  return a.size() == b.size() && Includes(a, b);
}

Secrets Overlay(Secrets below, const Secrets& above) {
  for (const auto& [name, value] : above) below[name] = value;
  return below;
}

v1::TaskOptions OptionsToStore(v1::TaskOptions options) {
  options.DiscardUnknownFields();
  options.clear_secrets();
  return options;
}

RowId SecretTable::Put(Group& group, const Secrets& secrets) {
  if (secrets.empty()) return 0;
  std::map<RowId, Entry>& rows = groups_[group.id];
  if (!rows.empty() && SameSecrets(rows.rbegin()->second.secrets, secrets)) {
    return rows.rbegin()->first;
  }
  const RowId row = journal_.NewId();
  rows[row].secrets = secrets;
  if (group.durable) {
    records::Record record;
    *record.mutable_secrets()->mutable_values() = secrets;
    group.last_commit = journal_.Put(row, group.id, record);
  }
  return row;
}

void SecretTable::Restore(const Group& group, RowId row, const records::Secrets& record) {
  groups_[group.id][row] = {
      .secrets = record.values(),
      .users = static_cast<size_t>(std::ranges::count(group.record.secrets_rows(), row))};
}

SecretTable::Entry* SecretTable::Find(GroupId group, RowId row) {
  const auto rows = row == 0 ? groups_.end() : groups_.find(group);
  if (rows == groups_.end()) return nullptr;
  const auto entry = rows->second.find(row);
  return entry == rows->second.end() ? nullptr : &entry->second;
}

const Secrets& SecretTable::AddUser(const Group& group, RowId row) {
  Entry* entry = Find(group.id, row);
  if (entry == nullptr) return records::Secrets::default_instance().values();
  ++entry->users;
  return entry->secrets;
}

void SecretTable::RemoveUser(const Group& group, RowId row) {
  Entry* entry = Find(group.id, row);
  if (entry == nullptr || --entry->users > 0) return;
  groups_.at(group.id).erase(row);
  if (group.durable) journal_.Erase(row);
}

void SecretTable::EraseAll(const Group& group) {
  const auto rows = groups_.extract(group.id);
  if (rows.empty() || !group.durable) return;
  for (const auto& [row, entry] : rows.mapped()) journal_.Erase(row);
}

void SecretTable::GiveToGroup(Group& group, const Secrets& secrets) {
  if (GroupHas(group, secrets)) return;
  const RowId row = Put(group, secrets);
  AddUser(group, row);
  group.record.add_secrets_rows(row);
}

bool SecretTable::GroupHas(const Group& group, const Secrets& secrets) const {
  return secrets.empty() || Includes(OfGroup(group), secrets);
}

Secrets SecretTable::OfGroup(const Group& group) const {
  Secrets own;
  const auto rows = groups_.find(group.id);
  if (rows == groups_.end()) return own;
  for (const auto& [row, entry] : rows->second) {
    if (std::ranges::count(group.record.secrets_rows(), row) > 0) {
      own = Overlay(std::move(own), entry.secrets);
    }
  }
  return own;
}

}  // namespace towline::core
