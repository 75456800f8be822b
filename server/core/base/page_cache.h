#ifndef TOWLINE_SERVER_CORE_BASE_PAGE_CACHE_H_
#define TOWLINE_SERVER_CORE_BASE_PAGE_CACHE_H_

#include <cstddef>
#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "server/core/base/journal.h"
#include "server/core/base/page.h"

namespace towline::core {

// The pages that are in memory. Past its budget it drops the least recently used, and has them read
// from the store again when they are asked for. A page that was never stored is written first.
class PageCache {
 public:
  PageCache(size_t budget_bytes, Journal& journal)
      : budget_bytes_(budget_bytes), journal_(journal) {}

  // `commit` is the one that stores the page, if any does.
  void Add(RowId row, Page page, std::optional<Commit> commit);

  // Returns the page, which should have `size` entries, or DATA_LOSS. It is valid until Retire,
  // Erase or Trim. Returns null if the page has to be read: ask again after the next OnLoaded.
  absl::StatusOr<const Page*> Find(RowId row, size_t size);

  // Says that the page is unlikely to be needed again, so that it goes as soon as it is durable.
  void Retire(RowId row);

  // Forgets the page of a row that is being erased.
  void Erase(RowId row);

  void OnLoaded(RowId row, absl::StatusOr<std::string> bytes);

  // Gets back within the budget, as far as commits allow. Call it when all users have had their
  // turn since OnLoaded, so that no page is dropped before it was of use.
  void Trim();

  std::vector<RowId> TakeLoads() { return std::exchange(loads_, {}); }

 private:
  struct Entry {
    RowId row;
    Page page;
    std::optional<Commit> commit;
  };
  using Entries = std::list<Entry>;

  static size_t Cost(const Entry& entry);
  Entries::iterator Drop(Entries::iterator entry);

  const size_t budget_bytes_;
  Journal& journal_;

  Entries entries_;  // The next to be dropped comes first.
  absl::flat_hash_map<RowId, Entries::iterator> resident_;
  size_t resident_bytes_ = 0;

  absl::flat_hash_set<RowId> spilled_;
  absl::flat_hash_map<RowId, size_t> loading_;  // To the number of entries.
  absl::flat_hash_map<RowId, absl::Status> damaged_;
  std::vector<RowId> loads_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_BASE_PAGE_CACHE_H_
