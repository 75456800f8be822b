#include "server/core/base/page_cache.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace towline::core {

size_t PageCache::Cost(const Entry& entry) {
  constexpr size_t kBookkeepingBytes = 192;
  return entry.page.bytes()->size() + kBookkeepingBytes;
}

void PageCache::Add(RowId row, Page page, std::optional<Commit> commit) {
  const auto entry = entries_.insert(entries_.end(), {row, std::move(page), commit});
  resident_[row] = entry;
  resident_bytes_ += Cost(*entry);
}

absl::StatusOr<const Page*> PageCache::Find(RowId row, size_t size) {
  if (const auto found = resident_.find(row); found != resident_.end()) {
    entries_.splice(entries_.end(), entries_, found->second);
    return &found->second->page;
  }
  if (const auto found = damaged_.find(row); found != damaged_.end()) return found->second;
  if (loading_.emplace(row, size).second) loads_.push_back(row);
  return nullptr;
}

void PageCache::Retire(RowId row) {
  const auto found = resident_.find(row);
  if (found == resident_.end()) return;
  const Entries::iterator entry = found->second;
  if (entry->commit.has_value() && journal_.IsDurable(*entry->commit)) {
    Drop(entry);
  } else {
    entries_.splice(entries_.begin(), entries_, entry);
  }
}

void PageCache::Erase(RowId row) {
  if (const auto found = resident_.find(row); found != resident_.end()) Drop(found->second);
  if (spilled_.erase(row) > 0) journal_.Erase(row);
  loading_.erase(row);
  damaged_.erase(row);
}

void PageCache::OnLoaded(RowId row, absl::StatusOr<std::string> bytes) {
  const auto load = loading_.extract(row);
  if (load.empty()) return;
  absl::StatusOr<Page> page =
      bytes.ok() ? Page::FromBytes(*std::move(bytes), load.mapped()) : bytes.status();
  if (page.ok()) return Add(row, *std::move(page), Commit{0});
  damaged_[row] = absl::DataLossError(
      absl::StrCat("row ", row, " of the store is damaged (", page.status().message(),
                   "); release its group, delete its topic or queue, or restore a backup"));
}

void PageCache::Trim() {
  size_t excess_bytes = resident_bytes_ - std::min(resident_bytes_, budget_bytes_);
  for (auto entry = entries_.begin(); excess_bytes > 0;) {
    excess_bytes -= std::min(excess_bytes, Cost(*entry));
    if (!entry->commit.has_value()) {
      records::Record record;
      record.mutable_spill();
      entry->commit = journal_.Put(entry->row, /*owner=*/0, record, entry->page.bytes());
      spilled_.insert(entry->row);
    }
    entry = journal_.IsDurable(*entry->commit) ? Drop(entry) : std::next(entry);
  }
}

PageCache::Entries::iterator PageCache::Drop(Entries::iterator entry) {
  resident_bytes_ -= Cost(*entry);
  resident_.erase(entry->row);
  return entries_.erase(entry);
}

}  // namespace towline::core
