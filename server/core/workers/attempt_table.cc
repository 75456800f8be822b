#include "server/core/workers/attempt_table.h"

#include <iterator>

namespace towline::core {
namespace {

// Returns those of `whole` from `id` up to `end_id`.
Attempt PartOf(const Attempt& whole, AttemptId id, AttemptId end_id) {
  Attempt part = whole;
  part.id = id;
  part.task.index += id - whole.id;
  part.count = static_cast<uint32_t>(end_id - id);
  return part;
}

}  // namespace

void AttemptTable::Add(const Attempt& attempts) {
  entries_.emplace_hint(entries_.end(), attempts.end_id() - 1, attempts);
  size_ += attempts.count;
}

const Attempt* AttemptTable::Find(AttemptId id) const {
  const auto entry = entries_.lower_bound(id);
  return entry == entries_.end() || entry->second.id > id ? nullptr : &entry->second;
}

const Attempt* AttemptTable::FindBefore(AttemptId end_id) const {
  const auto after = entries_.lower_bound(end_id);
  return after == entries_.begin() ? nullptr : &std::prev(after)->second;
}

Attempt* AttemptTable::SingleOut(AttemptId id) {
  const Attempt* entry = Find(id);
  if (entry == nullptr) return nullptr;
  if (entry->count > 1) Add(Take(id, 1));
  return &entries_.at(id);
}

Attempt AttemptTable::Take(AttemptId id, uint32_t count) {
  const auto entry = entries_.lower_bound(id);
  const Attempt whole = entry->second;
  if (id + count < whole.end_id()) {
    entry->second = PartOf(whole, id + count, whole.end_id());
  } else {
    entries_.erase(entry);
  }
  if (whole.id < id) entries_.emplace(id - 1, PartOf(whole, whole.id, id));
  size_ -= count;
  return PartOf(whole, id, id + count);
}

void AttemptTable::ForEach(absl::FunctionRef<bool(const Attempt&)> visit) const {
  for (const auto& [last_id, whole] : entries_) {
    for (AttemptId id = whole.id; id < whole.end_id(); ++id) {
      if (!visit(PartOf(whole, id, id + 1))) return;
    }
  }
}

}  // namespace towline::core
