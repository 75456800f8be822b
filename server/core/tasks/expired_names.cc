#include "server/core/tasks/expired_names.h"

#include "absl/strings/str_cat.h"
#include "common/time.h"

namespace towline::core {

void ExpiredNames::Add(const Group& group, absl::Time now) {
  records::Record record;
  records::ExpiredName& expired = *record.mutable_expired_name();
  expired.set_name_space(group.record.name_space());
  expired.set_name(group.record.ref().name());
  expired.set_group_id(group.id);
  expired.set_end_index(group.size);
  expired.set_expire_micros(absl::ToUnixMicros(now));
  const RowId row = journal_.NewId();
  journal_.Put(row, /*owner=*/0, record);
  Restore(row, std::move(expired));
}

void ExpiredNames::Restore(RowId row, records::ExpiredName record) {
  Forget(record.name_space(), record.name());
  by_name_[{record.name_space(), record.name()}] = row;
  by_id_[record.group_id()] = row;
  records_[row] = std::move(record);
  if (records_.size() <= max_names_) return;
  const records::ExpiredName& oldest = records_.begin()->second;
  Forget(oldest.name_space(), oldest.name());
}

bool ExpiredNames::Forget(const std::string& name_space, const std::string& name) {
  const auto entry = by_name_.extract({name_space, name});
  if (entry.empty()) return false;
  const RowId row = entry.mapped();
  by_id_.erase(records_.at(row).group_id());
  records_.erase(row);
  journal_.Erase(row);
  return true;
}

const records::ExpiredName* ExpiredNames::Find(const std::string& name_space,
                                               const v1::GroupRef& ref) const {
  if (ref.has_name()) {
    const auto found = by_name_.find({name_space, ref.name()});
    return found == by_name_.end() ? nullptr : &records_.at(found->second);
  }
  const auto found = by_id_.find(ref.id());
  if (found == by_id_.end()) return nullptr;
  const records::ExpiredName& record = records_.at(found->second);
  return record.name_space() == name_space ? &record : nullptr;
}

absl::Status ExpiredError(absl::string_view subject, int64_t expire_micros) {
  return absl::NotFoundError(
      absl::StrCat(subject, " expired at ", FormatUtc(absl::FromUnixMicros(expire_micros))));
}

}  // namespace towline::core
