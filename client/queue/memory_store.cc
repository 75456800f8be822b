// Shares a MemoryQueue between threads. The locks are the standard library's, which cost a fraction
// of those of Debian's Abseil.

#include <algorithm>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "client/queue/memory_queue.h"
#include "client/queue/queue.h"
#include "client/queue/store.h"
#include "common/status.h"

namespace towline {
namespace queue_internal {
namespace {

class MemoryStore final : public Store {
 public:
  MemoryStore(const std::string& name, const QueueOptions& options)
      : Store(name), queue(name, options) {}

  // Returns `action(queue, aftermath)`, called under the lock.
  template <typename Action>
  auto With(Action action) {
    Aftermath after;
    const std::scoped_lock lock(mutex);
    return action(queue, after);
  }

  const void* home() const override { return nullptr; }

  std::shared_ptr<Reader> NewReader(const ConsumerOptions& options,
                                    std::shared_ptr<Waker> waker) override;
  std::unique_ptr<Writer> NewWriter(WriterOptions options) override;

  absl::Status Close(const CloseOptions& options, absl::Time /*deadline*/) override {
    return IfExists([&](Aftermath& after) { queue.Close(options, after); });
  }

  absl::Status Reopen(absl::Time /*deadline*/) override {
    return IfExists([&](Aftermath& /*after*/) { queue.Reopen(); });
  }

  absl::Status Delete(absl::Time /*deadline*/) override {
    return IfExists([&](Aftermath& after) { queue.Delete(after); });
  }

  absl::StatusOr<v1::QueueInfo> Info(absl::Time /*deadline*/) override {
    v1::QueueInfo info;
    TOWLINE_RETURN_IF_ERROR(IfExists([&](Aftermath& /*after*/) { info = queue.Info(); }));
    return info;
  }

  absl::StatusOr<Queue> DeadLetters(absl::Time /*deadline*/) override {
    TOWLINE_RETURN_IF_ERROR(IfExists([](Aftermath& /*after*/) {}));
    return Queue(dead_letters());
  }

  std::shared_ptr<MemoryStore> dead_letters() {
    const std::scoped_lock lock(mutex);
    if (dead_letters_ == nullptr) {
      dead_letters_ =
          std::make_shared<MemoryStore>(queue.Info().options().dead_letter_queue(), QueueOptions());
    }
    return dead_letters_;
  }

  std::mutex mutex;  // Guards all below. Several are taken in the order of their addresses.
  MemoryQueue queue;

 private:
  absl::Status IfExists(absl::FunctionRef<void(Aftermath&)> action) {
    Aftermath after;
    const std::scoped_lock lock(mutex);
    TOWLINE_RETURN_IF_ERROR(queue.CheckExists());
    action(after);
    return absl::OkStatus();
  }

  std::shared_ptr<MemoryStore> dead_letters_;
};

class MemoryReader final : public Reader {
 public:
  MemoryReader(std::shared_ptr<MemoryStore> store, Holder holder)
      : store_(std::move(store)), holder_(std::move(holder)) {
    const std::vector<Item> doomed = store_->With(
        [this](MemoryQueue& queue, Aftermath& after) { return queue.Join(holder_, after); });
    for (const Item& item : doomed) {
      const bool moved = store_->dead_letters()->With([&](MemoryQueue& dead, Aftermath& after) {
        const bool fits = dead.HasRoom(1, item.packet.size_bytes(), nullptr).value_or(false);
        if (fits) dead.Push(Item(item), after);
        return fits;
      });
      store_->With(
          [&](MemoryQueue& queue, Aftermath& after) { queue.Bury(item.number, moved, after); });
    }
  }

  ~MemoryReader() override {
    store_->With([this](MemoryQueue& queue, Aftermath& after) { queue.Leave(holder_, after); });
  }

  MemoryStore& store() const { return *store_; }

  absl::StatusOr<Supply> Poll(size_t max_items, absl::Time /*deadline*/,
                              std::vector<Item>& items) override {
    return store_->With([&](MemoryQueue& queue, Aftermath& after) {
      return queue.Lease(holder_, max_items, items, after);
    });
  }

  bool holds() const override {
    const std::scoped_lock lock(store_->mutex);
    return holder_.items > 0;
  }

  void GiveBack(absl::Span<const uint64_t> numbers) override {
    if (numbers.empty()) return;
    const absl::flat_hash_set<uint64_t> chosen(numbers.begin(), numbers.end());
    GiveBackIf([&chosen](uint64_t number) { return chosen.contains(number); });
  }

  void GiveBackAll() override {
    GiveBackIf([](uint64_t /*number*/) { return true; });
  }

  absl::StatusOr<bool> Settled() override { return true; }

 private:
  void GiveBackIf(absl::FunctionRef<bool(uint64_t)> selected) {
    store_->With(
        [&](MemoryQueue& queue, Aftermath& after) { queue.GiveBack(&holder_, selected, after); });
  }

  const std::shared_ptr<MemoryStore> store_;
  Holder holder_;  // The store's lock guards it.
};

// Applies a transaction within TryAdd, holding the locks of all its queues.
class MemoryWriter final : public Writer {
 public:
  explicit MemoryWriter(WriterOptions options)
      : options_(std::move(options)),
        producer_(options_.producer.task.has_value() ? options_.producer.task->SerializeAsString()
                                                     : options_.producer.name),
        next_sequences_(options_.outputs.size(), options_.producer.first_sequence) {}

  ~MemoryWriter() override {
    for (size_t i = 0; i < options_.outputs.size(); ++i) {
      const std::scoped_lock lock(output(i).mutex);
      output(i).queue.StopWaking(options_.waker.get());
    }
  }

  absl::Status Check(const Transaction& /*transaction*/) const override {
    if (options_.producer.first_sequence > 0) return absl::OkStatus();
    return absl::InvalidArgumentError("first_sequence must be at least 1");
  }

  absl::StatusOr<bool> TryAdd(Transaction& transaction) override {
    if (transaction.acks.empty() && transaction.puts.size() == 1 && producer_.empty()) {
      return TryPut(transaction);
    }
    absl::InlinedVector<std::mutex*, 4> locks;
    const auto involve = [&locks](MemoryStore& store) {
      const auto* place = std::ranges::lower_bound(locks, &store.mutex);
      if (place == locks.end() || *place != &store.mutex) locks.insert(place, &store.mutex);
    };
    for (const Transaction::Ack& ack : transaction.acks) involve(input(ack.input));
    for (const Transaction::Put& put : transaction.puts) involve(output(put.output));

    Aftermath after;
    for (std::mutex* mutex : locks) mutex->lock();
    const absl::Cleanup unlock = [&locks] {
      for (std::mutex* mutex : locks) mutex->unlock();
    };
    TOWLINE_ASSIGN_OR_RETURN(const bool ready, IsReady(transaction));
    if (ready) Apply(transaction, after);
    return ready;
  }

  absl::StatusOr<bool> Flushed() override { return true; }
  uint64_t unapplied() const override { return 0; }
  bool overdrawn() const override { return false; }
  size_t DropOutput(size_t /*output*/) override { return 0; }

 private:
  MemoryStore& input(size_t index) const {
    return static_cast<MemoryReader&>(*options_.inputs[index]).store();
  }
  MemoryStore& output(size_t index) const {
    return static_cast<MemoryStore&>(*options_.outputs[index]);
  }

  // The commonest transaction: one put that cannot be a repeat.
  absl::StatusOr<bool> TryPut(Transaction& transaction) {
    auto& [index, packet] = transaction.puts.front();
    return output(index).With([&](MemoryQueue& queue, Aftermath& after) {
      absl::StatusOr<bool> room = queue.HasRoom(1, packet.size_bytes(), options_.waker);
      if (room.value_or(false)) {
        queue.Push({.packet = std::move(packet)}, after);
        transaction.puts.pop_back();
      }
      return room;
    });
  }

  bool IsRepeat(size_t index, uint64_t sequence) const {
    return !producer_.empty() && sequence <= output(index).queue.LastSequence(producer_);
  }

  absl::StatusOr<bool> IsReady(const Transaction& transaction) const {
    struct Load {
      size_t repeats = 0;
      size_t items = 0;
      uint64_t bytes = 0;
    };
    absl::InlinedVector<Load, 4> loads(options_.outputs.size());
    bool adds = false;
    for (const auto& [index, packet] : transaction.puts) {
      Load& load = loads[index];
      if (IsRepeat(index, next_sequences_[index] + load.repeats)) {
        ++load.repeats;
        continue;
      }
      adds = true;
      ++load.items;
      load.bytes += packet.size_bytes();
    }
    for (const auto& [index, first, count] : transaction.acks) {
      TOWLINE_RETURN_IF_ERROR(input(index).queue.CheckExists());
      if (!adds || input(index).queue.HasAll(first, count)) continue;
      return absl::AbortedError(absl::StrCat("an item of queue `", input(index).name(),
                                             "` is gone, because another consumer was first"));
    }
    bool room = true;
    for (size_t i = 0; i < loads.size(); ++i) {
      if (loads[i].items == 0) continue;
      TOWLINE_ASSIGN_OR_RETURN(
          const bool fits, output(i).queue.HasRoom(loads[i].items, loads[i].bytes, options_.waker));
      room = room && fits;
    }
    return room;
  }

  void Apply(Transaction& transaction, Aftermath& after) {
    for (const auto& [index, first, count] : transaction.acks) {
      input(index).queue.Remove(first, count, after);
    }
    for (auto& [index, packet] : transaction.puts) {
      MemoryQueue& queue = output(index).queue;
      if (!producer_.empty()) {
        const uint64_t sequence = next_sequences_[index]++;
        if (IsRepeat(index, sequence)) continue;
        queue.LastSequence(producer_) = sequence;
      }
      queue.Push({.packet = std::move(packet)}, after);
    }
    transaction.Clear();
  }

  const WriterOptions options_;
  const std::string producer_;            // Empty if nothing can repeat it.
  std::vector<uint64_t> next_sequences_;  // Each output's lock guards its own.
};

std::shared_ptr<Reader> MemoryStore::NewReader(const ConsumerOptions& options,
                                               std::shared_ptr<Waker> waker) {
  return std::make_shared<MemoryReader>(std::static_pointer_cast<MemoryStore>(shared_from_this()),
                                        Holder{.name = options.name, .waker = std::move(waker)});
}

std::unique_ptr<Writer> MemoryStore::NewWriter(WriterOptions options) {
  return std::make_unique<MemoryWriter>(std::move(options));
}

}  // namespace
}  // namespace queue_internal

Queue Queue::InMemory(const std::string& name, const QueueOptions& options) {
  return Queue(std::make_shared<queue_internal::MemoryStore>(name, options));
}

}  // namespace towline
