// What an implementation of queues provides. Nothing here waits for room or for an item: a call
// that cannot go on says so, and its Waker is notified when it is worth another try. Deadlines,
// cancellation and waiting on several queues at once are built on that, once for both kinds.

#ifndef TOWLINE_CLIENT_QUEUE_STORE_H_
#define TOWLINE_CLIENT_QUEUE_STORE_H_

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "client/queue/item.h"
#include "client/queue/queue.h"
#include "towline/v1/queue.pb.h"

namespace towline::queue_internal {

// How long a coordinator has to answer after a deadline, and to hear a destructor's last words.
inline constexpr absl::Duration kAnswerTime = absl::Seconds(5);

// Counts notifications. Read the epoch, try, and then wait on that epoch: none is missed.
// Thread-safe.
class Waker {
 public:
  uint64_t epoch() const { return epoch_; }

  void Notify();

  // Returns false if the deadline passes while the epoch is still `seen`.
  bool Wait(uint64_t seen, absl::Time deadline);

  // Passes notifications on for as long as `follower` lives. There must be no cycle.
  void AddFollower(const std::shared_ptr<Waker>& follower);

 private:
  std::mutex mutex_;  // Guards `followers_`, and changes to `epoch_`.
  std::condition_variable changed_;
  std::atomic<uint64_t> epoch_ = 0;
  std::vector<std::weak_ptr<Waker>> followers_;
};

// What a Writer does all or not at all. `input` and `output` are places in its WriterOptions.
struct Transaction {
  struct Ack {
    size_t input;
    uint64_t first;
    uint64_t count;
  };
  struct Put {
    size_t output;
    SharedPacket packet;
  };

  void AddAck(size_t input, uint64_t number) {
    if (!acks.empty() && acks.back().input == input &&
        acks.back().first + acks.back().count == number) {
      ++acks.back().count;
    } else {
      acks.push_back({input, number, 1});
    }
  }

  bool empty() const { return acks.empty() && puts.empty(); }

  void Clear() {
    acks.resize(0);
    puts.resize(0);
  }

  absl::InlinedVector<Ack, 2> acks;
  absl::InlinedVector<Put, 2> puts;
};

enum class Supply : uint8_t {
  kItems,
  kPending,  // The waker will be notified.
  kClosed,   // The queue is closed and nothing waits, but this reader held items.
  kEnded,
};

// A consumer's hold on a queue. Thread-safe, but for Poll.
class Reader {
 public:
  virtual ~Reader() = default;

  // Appends the first waiting items to `items`. If it has to ask for them, it asks until
  // `deadline`, and may say DEADLINE_EXCEEDED after that. It blocks only to download a blob.
  virtual absl::StatusOr<Supply> Poll(size_t max_items, absl::Time deadline,
                                      std::vector<Item>& items) = 0;

  // Whether the queue counts any item as this reader's.
  virtual bool holds() const = 0;

  // These also stop asking, and give back what has come since the last Poll.
  virtual void GiveBack(absl::Span<const uint64_t> numbers) = 0;
  virtual void GiveBackAll() = 0;

  // Whether the queue has heard of all that was given back.
  virtual absl::StatusOr<bool> Settled() = 0;
};

// Applies transactions in order. Thread-safe. Destroying it abandons those that are not flushed.
class Writer {
 public:
  virtual ~Writer() = default;

  // Whether it could ever take the transaction. Call it before TryAdd.
  virtual absl::Status Check(const Transaction& transaction) const = 0;

  // Takes the transaction and clears it, or returns false if there is no room. It blocks only to
  // upload large packets. An error may be that of an earlier transaction, and then nothing later is
  // applied.
  virtual absl::StatusOr<bool> TryAdd(Transaction& transaction) = 0;

  // Whether all that it has taken is applied.
  virtual absl::StatusOr<bool> Flushed() = 0;

  // For a writer of one transaction, whose caller stops waiting because of `cause`. Returns the
  // error to tell, which says whether the transaction may have been applied, or OK if it was.
  virtual absl::Status GiveUp(absl::Status cause) { return cause; }

  // How many transactions it has taken since the first that is not applied, that one included.
  virtual uint64_t unapplied() const = 0;

  // Whether it has taken more than its outputs had room for, when they last said.
  virtual bool overdrawn() const = 0;

  // After an error: goes on, without the puts to `output` that it has taken. Returns their number.
  virtual size_t DropOutput(size_t output) = 0;
};

// The readers and stores are of one home, and no queue is twice on one side.
struct WriterOptions {
  std::vector<std::shared_ptr<Reader>> inputs;
  std::vector<std::shared_ptr<Store>> outputs;
  ProducerOptions producer;

  // Set for a writer of one transaction, for which this thread waits: how long that may take.
  std::optional<absl::Time> single_until;

  std::shared_ptr<Waker> waker;
};

// One queue. Thread-safe. The calls that Queue has too are documented there.
class Store : public std::enable_shared_from_this<Store> {
 public:
  explicit Store(std::string name) : name_(std::move(name)) {}
  virtual ~Store() = default;

  const std::string& name() const { return name_; }

  // Queues of one home can share a transaction. Null for memory, and otherwise one for each Client.
  virtual const void* home() const = 0;

  virtual std::shared_ptr<Reader> NewReader(const ConsumerOptions& options,
                                            std::shared_ptr<Waker> waker) = 0;

  // For any queues of this one's home.
  virtual std::unique_ptr<Writer> NewWriter(WriterOptions options) = 0;

  // As ClientOptions::on_block.
  virtual void OnBlock(bool /*blocked*/) {}

  virtual absl::Status Close(const CloseOptions& options, absl::Time deadline) = 0;
  virtual absl::Status Reopen(absl::Time deadline) = 0;
  virtual absl::Status Delete(absl::Time deadline) = 0;
  virtual absl::StatusOr<v1::QueueInfo> Info(absl::Time deadline) = 0;
  virtual absl::StatusOr<Queue> DeadLetters(absl::Time deadline) = 0;

 private:
  const std::string name_;
};

// When to stop waiting for the answer to a call that itself waits until `deadline`.
absl::Time AnswerDeadline(absl::Time deadline);

// Leaves `durable` unset if the options do.
v1::QueueOptions ToProto(const QueueOptions& options);

}  // namespace towline::queue_internal

#endif  // TOWLINE_CLIENT_QUEUE_STORE_H_
