#include "server/core/base/journal.h"

#include <glog/logging.h>

#include <algorithm>
#include <iterator>
#include <utility>

namespace towline::core {

void Journal::StartIds(uint64_t first_id) {
  first_id_ = next_id_ = first_id;
  ReserveIds();
}

void Journal::ReserveIds() {
  id_limit_ = next_id_ + kIdBlock;
  records::Record record;
  record.mutable_id_reservation()->set_limit(id_limit_);
  Put(kReservationRow, /*owner=*/0, record);
}

Commit Journal::Put(RowId id, uint64_t owner, const records::Record& record,
                    std::shared_ptr<const std::string> page) {
  const Row& row = open_.puts.emplace_back(
      Row{id, owner, record.SerializeAsString(), std::move(page), record.has_secrets()});
  open_bytes_ += sizeof(Row) + row.record.size() + (row.page == nullptr ? 0 : row.page->size());
  return Touch();
}

Commit Journal::Erase(RowId id) {
  open_.erases.push_back(id);
  return Touch();
}

void Journal::After(Commit commit, std::function<void()> function) {
  CHECK_LE(commit, latest_);
  Functions& functions = IsDurable(commit) ? runnable_
                         : commit == cut_  ? after_committing_
                                           : after_open_;
  functions.push_back(std::move(function));
}

bool Journal::RunOne() {
  if (runnable_.empty()) return false;
  const std::function<void()> function = std::move(runnable_.front());
  runnable_.pop_front();
  function();
  return true;
}

std::optional<Transaction> Journal::Cut() {
  if (!due()) return std::nullopt;
  cut_ = latest_;
  after_committing_.swap(after_open_);
  committing_bytes_ = std::exchange(open_bytes_, 0);
  return std::exchange(open_, {});
}

void Journal::OnCommitted() {
  CHECK(!idle());
  durable_ = cut_;
  committing_bytes_ = 0;
  std::move(after_committing_.begin(), after_committing_.end(), std::back_inserter(runnable_));
  after_committing_.clear();
}

}  // namespace towline::core
