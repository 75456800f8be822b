#include "server/core/tasks/request_log.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "server/core/base/hash.h"

namespace towline::core {
namespace {

constexpr absl::Duration kShortestMemory = absl::Minutes(10);

absl::uint128 KeyOf(const RequestLog::Request& request) {
  return WideHash(request.id, Hash(request.name_space, 0));
}

}  // namespace

absl::StatusOr<const RequestLog::Entry*> RequestLog::Find(const Request& request) const {
  const auto found = request.id.empty() ? entries_.end() : entries_.find(KeyOf(request));
  if (found == entries_.end()) return nullptr;
  if (found->second.content_hash == request.content_hash) return &found->second;
  return absl::AlreadyExistsError(
      absl::StrCat("the request id `", request.id, "` was used for another request"));
}

void RequestLog::Add(const Request& request, Group& group, uint64_t answer) {
  if (request.id.empty()) return;
  const absl::uint128 key = KeyOf(request);
  records::Record record;
  records::Request& stored = *record.mutable_request();
  stored.set_id_hash_high(absl::Uint128High64(key));
  stored.set_id_hash_low(absl::Uint128Low64(key));
  stored.set_content_hash(request.content_hash);
  stored.set_time_micros(absl::ToUnixMicros(context_.now));
  stored.set_answer(answer);

  const RowId row = group.durable ? context_.journal.NewId() : 0;
  if (group.durable) group.last_commit = context_.journal.Put(row, group.id, record);
  Restore(row, group.id, stored);
}

void RequestLog::Restore(RowId row, GroupId group, const records::Request& record) {
  const absl::uint128 key = absl::MakeUint128(record.id_hash_high(), record.id_hash_low());
  entries_[key] = {group, record.content_hash(), record.answer(),
                   absl::FromUnixMicros(record.time_micros()), row};
  keys_of_group_[group].push_back(key);
}

void RequestLog::OnGroupGone(GroupId group) {
  auto keys = keys_of_group_.extract(group);
  if (keys.empty()) return;
  const absl::Time newest = entries_.at(keys.mapped().back()).time;
  const auto forget = [this, keys = std::move(keys.mapped())] {
    for (const absl::uint128 key : keys) {
      const auto entry = entries_.extract(key);
      if (!entry.empty() && entry.mapped().row != 0) context_.journal.Erase(entry.mapped().row);
    }
  };
  context_.timers.At(newest + kShortestMemory, forget).Detach();
}

}  // namespace towline::core
