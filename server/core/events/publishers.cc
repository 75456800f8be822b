#include "server/core/events/publishers.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "server/core/base/hash.h"

namespace towline::core {
namespace {

constexpr absl::Duration kMemory = absl::Minutes(10);

}  // namespace

Publishers::Key Publishers::KeyOf(const std::string& name_space,
                                  const v1::PublishRequest& request) {
  return WideHash(absl::StrCat(name_space, " ", request.topic(), " ", request.publisher()), 0);
}

const Publishers::Mark* Publishers::Find(Key key) const {
  const auto entry = entries_.find(key);
  return entry == entries_.end() ? nullptr : &entry->second.mark;
}

void Publishers::Advance(Key key, const Mark& mark, bool durable) {
  Entry& entry = Set(key, mark);
  if (durable && !std::exchange(entry.unwritten, true)) unwritten_.push_back(key);
}

Publishers::Entry& Publishers::Set(Key key, const Mark& mark) {
  const auto [place, is_new] = entries_.try_emplace(key);
  Entry& entry = place->second;
  entry.mark = mark;
  entry.time = context_.now;
  if (is_new) Expire(key);
  return entry;
}

// Forgets the mark now, or looks again when that may be due.
void Publishers::Expire(Key key) {
  Entry& entry = entries_.at(key);
  if (entry.unwritten) entry.time = context_.now;
  if (entry.time + kMemory > context_.now) {
    entry.expiry = context_.timers.At(entry.time + kMemory, [this, key] { Expire(key); });
    return;
  }
  MoveTo(0, entry);
  entries_.erase(key);
}

void Publishers::MoveTo(RowId row, Entry& entry) {
  if (row != 0) ++entries_of_row_[row];
  const RowId old = std::exchange(entry.row, row);
  if (old == 0 || --entries_of_row_.at(old) > 0) return;
  entries_of_row_.erase(old);
  context_.journal.Erase(old);
}

void Publishers::Write() {
  if (unwritten_.empty()) return;
  const RowId row = context_.journal.NewId();
  records::Record record;
  for (const Key key : std::exchange(unwritten_, {})) {
    Entry& entry = entries_.at(key);
    entry.unwritten = false;
    MoveTo(row, entry);
    records::Marks::Mark& stored = *record.mutable_marks()->add_marks();
    stored.set_key_high(absl::Uint128High64(key));
    stored.set_key_low(absl::Uint128Low64(key));
    stored.set_sequence(entry.mark.sequence);
    stored.set_number(entry.mark.number);
    stored.set_position(entry.mark.position);
  }
  context_.journal.Put(row, /*owner=*/0, record);
}

void Publishers::Restore(RowId row, const records::Marks& record) {
  for (const records::Marks::Mark& stored : record.marks()) {
    MoveTo(row, Set(absl::MakeUint128(stored.key_high(), stored.key_low()),
                    {stored.sequence(), stored.number(), stored.position()}));
  }
}

}  // namespace towline::core
