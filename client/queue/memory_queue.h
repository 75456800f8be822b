// The state of a queue in memory. It does what queue.proto says of a coordinator's, but a lease
// lapses only when another consumer takes over its name.

#ifndef TOWLINE_CLIENT_QUEUE_MEMORY_QUEUE_H_
#define TOWLINE_CLIENT_QUEUE_MEMORY_QUEUE_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/queue/store.h"

namespace towline::queue_internal {

using Wakers = absl::InlinedVector<std::shared_ptr<Waker>, 2>;

// Work that is better done with no lock held. Make it before taking one.
struct Aftermath {
  Aftermath() = default;
  Aftermath(const Aftermath&) = delete;
  Aftermath& operator=(const Aftermath&) = delete;
  ~Aftermath() {
    for (const std::shared_ptr<Waker>& waker : wakers) waker->Notify();
  }

  Wakers wakers;
  std::vector<SharedPacket> garbage;
};

// A consumer, as its queue knows it.
struct Holder {
  std::string name;
  std::shared_ptr<Waker> waker;
  size_t items = 0;
  uint64_t bytes = 0;
  bool replaced = false;
};

// Not thread-safe.
class MemoryQueue {
 public:
  MemoryQueue(const std::string& name, const QueueOptions& options);

  // NOT_FOUND once it is deleted.
  absl::Status CheckExists() const;

  // Whether items could be put now. If not, `waker` is notified when that may have changed.
  absl::StatusOr<bool> HasRoom(size_t items, uint64_t bytes, const std::shared_ptr<Waker>& waker);

  // Needs HasRoom, or a failure.
  void Push(Item&& item, Aftermath& after);

  // The highest sequence that it has had from a producer, for the caller to keep up.
  uint64_t& LastSequence(const std::string& producer) { return sequences_[producer]; }

  // Adds a consumer. The items of an earlier one of its name wait again, with one more loss. Those
  // that have had too many are returned, and stay leased to nobody until Bury.
  std::vector<Item> Join(Holder& holder, Aftermath& after);
  void Bury(uint64_t number, bool has_moved, Aftermath& after);
  void Leave(Holder& holder, Aftermath& after);

  absl::StatusOr<Supply> Lease(Holder& holder, size_t max_items, std::vector<Item>& items,
                               Aftermath& after);

  // Gives back those of the holder's items that `selected` picks by number.
  void GiveBack(const Holder* holder, absl::FunctionRef<bool(uint64_t)> selected, Aftermath& after);

  // These are about the items from `first` on, whoever holds them.
  bool HasAll(uint64_t first, uint64_t count) const;
  void Remove(uint64_t first, uint64_t count, Aftermath& after);

  void StopWaking(const Waker* waker);

  void Close(const CloseOptions& options, Aftermath& after);
  void Reopen();
  void Delete(Aftermath& after);
  v1::QueueInfo Info() const;

 private:
  struct Leased {
    uint64_t number() const { return item.number; }

    Item item;
    Holder* holder = nullptr;
    bool vacant = false;  // Only its number is left.
  };

  size_t leased_count() const { return leased_.size() - vacant_; }
  void Vacate(Leased& leased);
  void Compact();
  bool Fits(size_t items, uint64_t bytes) const;
  bool IsSuspect(const Item& item) const;
  Item PopWaiting();
  void Discard(Aftermath& after);

  const std::string name_;
  const QueueOptions options_;

  // Both in the order of their numbers. Between calls, at most half of `leased_` is vacant.
  std::deque<Item> waiting_;
  std::vector<Leased> leased_;
  size_t vacant_ = 0;
  uint64_t waiting_bytes_ = 0;

  uint64_t put_ = 0;  // Also the last number.
  uint64_t dropped_ = 0;
  uint64_t dead_ = 0;
  bool closed_ = false;
  bool deleted_ = false;
  absl::flat_hash_set<std::string> finished_writers_;
  absl::flat_hash_map<std::string, uint64_t> sequences_;

  uint32_t consumers_ = 0;
  absl::flat_hash_map<std::string, Holder*> named_;

  // Who waits for an item or the end, and who for room. Each is notified once.
  Wakers getters_;
  Wakers putters_;
};

}  // namespace towline::queue_internal

#endif  // TOWLINE_CLIENT_QUEUE_MEMORY_QUEUE_H_
