#ifndef TOWLINE_SERVER_CORE_BASE_JOURNAL_H_
#define TOWLINE_SERVER_CORE_BASE_JOURNAL_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "server/core/base/records.pb.h"
#include "server/core/row.h"

namespace towline::core {

// Numbers the transactions of one core, from 1. Commit 0 is always durable: it is what changes to a
// group that is not durable wait for.
using Commit = uint64_t;

// Group commit. While one transaction is with the store, all changes gather in the next. Whatever
// reveals a change waits until its commit is durable.
class Journal {
 public:
  // The row that holds the records::IdReservation.
  static constexpr RowId kReservationRow = 1;

  // Ids are reserved in blocks of this size, and a restart skips the rest of the block.
  static constexpr uint64_t kIdBlock = uint64_t{1} << 32;

  // Makes NewId begin at `first_id`, which must be above every id ever used with this store.
  void StartIds(uint64_t first_id);

  // Returns a number for a row, attempt or event, greater than all before it, restarts included.
  uint64_t NewId() { return NewIds(1); }

  // Returns the first of `count` consecutive ids, which must be far fewer than a block.
  uint64_t NewIds(uint64_t count) {
    // Half a block early, so that the new limit is durable long before the old one is reached.
    if (next_id_ + kIdBlock / 2 > id_limit_) ReserveIds();
    return std::exchange(next_id_, next_id_ + count);
  }

  uint64_t next_id() const { return next_id_; }
  bool WasIssued(uint64_t id) const { return id < next_id_; }
  bool PredatesStart(uint64_t id) const { return id < first_id_; }

  // These return the commit that will carry the change. Touch promises one that is still to be put.
  Commit Put(RowId id, uint64_t owner, const records::Record& record,
             std::shared_ptr<const std::string> page = nullptr);
  Commit Erase(RowId id);
  Commit Touch() { return latest_ = cut_ + 1; }

  // The commit after which every change so far is durable.
  Commit latest() const { return latest_; }

  bool IsDurable(Commit commit) const { return commit <= durable_; }

  // How much has been put but is not yet durable.
  size_t pending_bytes() const { return open_bytes_ + committing_bytes_; }

  // How much of that is in the transaction that is still gathering.
  size_t open_bytes() const { return open_bytes_; }

  // Has RunOne call `function` once `commit` is durable.
  void After(Commit commit, std::function<void()> function);

  // Calls one function whose commit is durable, and returns whether there was one.
  bool RunOne();

  // Whether the store is free to take a transaction.
  bool idle() const { return durable_ == cut_; }

  // Whether Cut would return a transaction.
  bool due() const { return idle() && latest_ != cut_; }

  // Returns the next transaction, if there is one and the store is free.
  std::optional<Transaction> Cut();
  void OnCommitted();

 private:
  using Functions = std::deque<std::function<void()>>;

  void ReserveIds();

  uint64_t first_id_ = 0;
  uint64_t next_id_ = 0;
  uint64_t id_limit_ = 0;

  // durable_ <= cut_ <= latest_, and each is at most 1 ahead of the one before.
  Commit durable_ = 0;
  Commit cut_ = 0;
  Commit latest_ = 0;

  Transaction open_;
  size_t open_bytes_ = 0;
  size_t committing_bytes_ = 0;

  Functions after_open_;
  Functions after_committing_;
  Functions runnable_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_BASE_JOURNAL_H_
