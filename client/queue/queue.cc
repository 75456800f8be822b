#include "client/queue/queue.h"

#include <glog/logging.h>

#include <algorithm>
#include <atomic>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/queue/store.h"
#include "common/status.h"
#include "common/text.h"

namespace towline {
namespace queue_internal {

// What a blocking call waits with.
struct Waiter {
  explicit Waiter(std::shared_ptr<Store> queue) : store(std::move(queue)) {}

  // Repeats `attempt` at each notification until it returns true or an error.
  template <typename Attempt>
  absl::Status Await(const char* what, absl::Time deadline, Attempt attempt) {
    bool blocked = false;
    const absl::Cleanup unblock = [&] {
      if (blocked) store->OnBlock(false);
    };
    while (true) {
      const uint64_t epoch = waker->epoch();
      TOWLINE_ASSIGN_OR_RETURN(const bool done, attempt());
      if (done) return absl::OkStatus();
      if (!std::exchange(blocked, true)) store->OnBlock(true);
      if (!waker->Wait(epoch, deadline)) {
        return absl::DeadlineExceededError(
            absl::StrCat("no ", what, " queue `", store->name(), "` came before the deadline"));
      }
    }
  }

  // As Await, but Cancel ends it.
  template <typename Attempt>
  absl::Status AwaitOrCancel(const char* what, absl::Time deadline, Attempt attempt) {
    return Await(what, deadline, [&]() -> absl::StatusOr<bool> {
      if (cancelled) return CancelledError();
      return attempt();
    });
  }

  absl::Status CancelledError() const {
    return absl::CancelledError(
        absl::StrCat("a call to queue `", store->name(), "` was cancelled"));
  }

  void Cancel() {
    cancelled = true;
    waker->Notify();
  }

  const std::shared_ptr<Store> store;
  const std::shared_ptr<Waker> waker = std::make_shared<Waker>();
  std::atomic<bool> cancelled = false;
};

constexpr const char* kRoom = "room in";
constexpr const char* kAnswer = "answer about";

struct ProducerState : Waiter {
  ProducerState(const std::shared_ptr<Store>& queue, const ProducerOptions& options)
      : Waiter(queue),
        name(options.name.empty() ? RandomId() : options.name),
        writer(queue->NewWriter({.outputs = {queue}, .producer = options, .waker = waker})) {}

  ~ProducerState() {
    const absl::StatusOr<bool> flushed = writer->Flushed();
    if (cancelled || (flushed.ok() && *flushed) || (!flushed.ok() && told)) return;
    const absl::Status status = Flush(absl::Now() + kAnswerTime);
    LOG_IF(WARNING, !status.ok()) << "a producer's last items may not have been put: " << status;
  }

  absl::Status Flush(absl::Time deadline) {
    return Tell(AwaitOrCancel(kRoom, deadline, [this] { return writer->Flushed(); }));
  }

  absl::Status Tell(absl::Status status) {
    if (!status.ok() && !absl::IsDeadlineExceeded(status)) told = true;
    return status;
  }

  const std::string name;
  const std::unique_ptr<Writer> writer;
  std::atomic<bool> told = false;  // The caller has seen an error.
};

struct ConsumerState : Waiter {
  ConsumerState(const std::shared_ptr<Store>& queue, const ConsumerOptions& options)
      : Waiter(queue),
        reader(queue->NewReader(options, waker)),
        acks(queue->NewWriter({.inputs = {reader}, .waker = waker})) {}

  ~ConsumerState() {
    const absl::Time deadline = absl::Now() + kAnswerTime;
    const absl::Status flushed = Flush(deadline);
    LOG_IF(WARNING, !flushed.ok() && !absl::IsNotFound(flushed))
        << "a consumer's last items may be delivered again: " << flushed;
    reader->GiveBackAll();
    Settle(deadline).IgnoreError();  // Otherwise its lease lapses.
  }

  absl::Status Flush(absl::Time deadline) {
    return Await(kAnswer, deadline, [this] { return acks->Flushed(); });
  }

  absl::Status Settle(absl::Time deadline) {
    return Await(kAnswer, deadline, [this] { return reader->Settled(); });
  }

  // One try of GetBatch. Returns whether `items` is its answer.
  absl::StatusOr<bool> TryGet(size_t max_items, absl::Time deadline, std::vector<Item>& items,
                              bool& needs_flush) {
    while (true) {
      TOWLINE_ASSIGN_OR_RETURN(const bool flushed, acks->Flushed());
      if (needs_flush && !flushed) return false;
      if (!items.empty()) return true;
      const absl::StatusOr<Supply> supply = reader->Poll(max_items, deadline, items);
      // While acknowledgements are on their way, the queue thinks that we hold more than we do. And
      // if a suspect kills this process, they must not be lost with it.
      const bool full = absl::IsResourceExhausted(supply.status());
      if (full && !needs_flush) {
        needs_flush = true;
        continue;
      }
      TOWLINE_RETURN_IF_ERROR(supply.status());
      if (*supply == Supply::kPending) return false;
      if (*supply == Supply::kEnded) return true;
      if (*supply == Supply::kItems && !items.front().suspect) return true;
      if (*supply == Supply::kClosed && flushed && reader->holds()) return true;
      needs_flush = true;
    }
  }

  const std::shared_ptr<Reader> reader;
  const std::unique_ptr<Writer> acks;
};

namespace {

absl::Status CheckPresent(const SharedPacket& packet) {
  return packet ? absl::OkStatus() : absl::InvalidArgumentError("there is no packet to put");
}

std::vector<uint64_t> NumbersOf(absl::Span<const Item> items) {
  std::vector<uint64_t> numbers;
  numbers.reserve(items.size());
  for (const Item& item : items) numbers.push_back(item.number);
  return numbers;
}

// The place of `value` in `list`, to which it is added if need be.
template <typename T>
size_t PlaceIn(std::vector<T>& list, const T& value) {
  const auto found = std::ranges::find(list, value);
  if (found != list.end()) return found - list.begin();
  list.push_back(value);
  return list.size() - 1;
}

absl::Status CheckExchange(const std::vector<ConsumerState*>& consumers,
                           const std::vector<Queue>& outputs, const Store& first) {
  if (std::max(consumers.size(), outputs.size()) > kMaxQueuesPerExchange) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "an exchange has at most ", kMaxQueuesPerExchange, " queues on each side; split it"));
  }
  std::vector<Queue> queues;
  for (const ConsumerState* consumer : consumers) PlaceIn(queues, Queue(consumer->store));
  if (queues.size() < consumers.size()) {
    return absl::InvalidArgumentError("an exchange takes only one consumer of each queue");
  }
  queues.insert(queues.end(), outputs.begin(), outputs.end());
  for (const Queue& queue : queues) {
    if (queue.store()->home() == first.home()) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("queues `", first.name(), "` and `", queue.name(),
                     "` cannot share an exchange; they must both be in memory or of one client"));
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace queue_internal

using queue_internal::ConsumerState;
using queue_internal::ProducerState;
using queue_internal::Transaction;

const std::string& Queue::name() const { return store_->name(); }

absl::Status Queue::Put(SharedPacket packet, absl::Time deadline) const {
  return Exchange().Put(*this, std::move(packet)).Commit(deadline);
}

absl::Status Queue::PutBatch(std::vector<SharedPacket> packets, absl::Time deadline) const {
  Exchange exchange;
  for (SharedPacket& packet : packets) exchange.Put(*this, std::move(packet));
  return exchange.Commit(deadline);
}

Producer Queue::NewProducer(const ProducerOptions& options) const {
  return Producer(std::make_unique<ProducerState>(store_, options));
}

Consumer Queue::NewConsumer(const ConsumerOptions& options) const {
  return Consumer(std::make_unique<ConsumerState>(store_, options));
}

absl::Status Queue::Close(const CloseOptions& options, absl::Time deadline) const {
  return store_->Close(options, deadline);
}

absl::Status Queue::Reopen(absl::Time deadline) const { return store_->Reopen(deadline); }

absl::Status Queue::Delete(absl::Time deadline) const { return store_->Delete(deadline); }

absl::StatusOr<v1::QueueInfo> Queue::Info(absl::Time deadline) const {
  return store_->Info(deadline);
}

absl::StatusOr<Queue> Queue::DeadLetters(absl::Time deadline) const {
  return store_->DeadLetters(deadline);
}

bool Queue::operator==(const Queue& other) const {
  if (store_ == other.store_) return true;
  const void* home = store_->home();
  return home != nullptr && home == other.store_->home() && name() == other.name();
}

Producer::Producer(std::unique_ptr<ProducerState> state) : state_(std::move(state)) {}
Producer::Producer(Producer&&) noexcept = default;
Producer& Producer::operator=(Producer&&) noexcept = default;
Producer::~Producer() = default;

absl::Status Producer::Put(SharedPacket packet, absl::Time deadline) {
  TOWLINE_RETURN_IF_ERROR(queue_internal::CheckPresent(packet));
  Transaction put;
  put.puts.push_back({0, std::move(packet)});
  TOWLINE_RETURN_IF_ERROR(state_->writer->Check(put));
  return state_->Tell(state_->AwaitOrCancel(queue_internal::kRoom, deadline,
                                            [&] { return state_->writer->TryAdd(put); }));
}

absl::Status Producer::Flush(absl::Time deadline) { return state_->Flush(deadline); }

absl::Status Producer::Finish(absl::Time deadline) {
  TOWLINE_RETURN_IF_ERROR(Flush(deadline));
  return state_->store->Close({.writer = state_->name}, deadline);
}

void Producer::Cancel() { state_->Cancel(); }

Consumer::Consumer(std::unique_ptr<ConsumerState> state) : state_(std::move(state)) {}
Consumer::Consumer(Consumer&&) noexcept = default;
Consumer& Consumer::operator=(Consumer&&) noexcept = default;
Consumer::~Consumer() = default;

absl::StatusOr<std::optional<Item>> Consumer::Get(absl::Time deadline) {
  TOWLINE_ASSIGN_OR_RETURN(std::vector<Item> items, GetBatch(1, deadline));
  if (items.empty()) return std::nullopt;
  return std::move(items.front());
}

absl::StatusOr<std::vector<Item>> Consumer::GetBatch(size_t max_items, absl::Time deadline) {
  if (max_items == 0) return absl::InvalidArgumentError("max_items must be at least 1");
  std::vector<Item> items;
  bool needs_flush = false;
  const bool remote = state_->store->home() != nullptr;
  absl::Status status = state_->AwaitOrCancel(
      remote ? queue_internal::kAnswer : "item of",
      remote ? queue_internal::AnswerDeadline(deadline) : deadline,
      [&] { return state_->TryGet(max_items, deadline, items, needs_flush); });
  if (status.ok()) return items;
  state_->reader->GiveBack(queue_internal::NumbersOf(items));  // And ask for no more.
  return status;
}

absl::Status Consumer::Ack(absl::Span<const Item> items) {
  constexpr size_t kItemsPerTransaction = kMaxItemsPerCall / 4;
  for (size_t first = 0; first < items.size(); first += kItemsPerTransaction) {
    Transaction acks;
    for (const Item& item : items.subspan(first, kItemsPerTransaction)) acks.AddAck(0, item.number);
    TOWLINE_RETURN_IF_ERROR(state_->Await(queue_internal::kAnswer, absl::InfiniteFuture(),
                                          [&] { return state_->acks->TryAdd(acks); }));
  }
  return absl::OkStatus();
}

absl::Status Consumer::Flush(absl::Time deadline) { return state_->Flush(deadline); }

absl::Status Consumer::GiveBack(absl::Span<const Item> items, absl::Time deadline) {
  state_->reader->GiveBack(queue_internal::NumbersOf(items));
  return state_->Settle(queue_internal::AnswerDeadline(deadline));
}

void Consumer::Cancel() { state_->Cancel(); }

Exchange& Exchange::Ack(Consumer& consumer, const Item& item) {
  acks_.emplace_back(consumer.state_.get(), item.number);
  return *this;
}

Exchange& Exchange::Put(const Queue& queue, SharedPacket packet) {
  puts_.emplace_back(queue, std::move(packet));
  return *this;
}

absl::Status Exchange::Commit(absl::Time deadline) {
  Exchange parts = std::exchange(*this, {});
  if (std::max(parts.acks_.size(), parts.puts_.size()) > kMaxItemsPerCall) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a batch has at most ", kMaxItemsPerCall, " items; split it"));
  }
  Transaction transaction;
  std::vector<ConsumerState*> consumers;
  std::vector<Queue> outputs;
  for (const auto& [consumer, number] : parts.acks_) {
    transaction.AddAck(queue_internal::PlaceIn(consumers, consumer), number);
  }
  for (auto& [queue, packet] : parts.puts_) {
    TOWLINE_RETURN_IF_ERROR(queue_internal::CheckPresent(packet));
    transaction.puts.push_back({queue_internal::PlaceIn(outputs, queue), std::move(packet)});
  }
  if (transaction.empty()) return absl::OkStatus();

  queue_internal::Waiter waiter(outputs.empty() ? consumers[0]->store : outputs[0].store());
  TOWLINE_RETURN_IF_ERROR(queue_internal::CheckExchange(consumers, outputs, *waiter.store));
  queue_internal::WriterOptions options = {.single_until = deadline, .waker = waiter.waker};
  for (const Queue& output : outputs) options.outputs.push_back(output.store());
  for (const ConsumerState* consumer : consumers) {
    options.inputs.push_back(consumer->reader);
    consumer->waker->AddFollower(waiter.waker);
  }
  const std::unique_ptr<queue_internal::Writer> writer =
      waiter.store->NewWriter(std::move(options));
  TOWLINE_RETURN_IF_ERROR(writer->Check(transaction));
  const auto attempt = [&]() -> absl::StatusOr<bool> {
    for (const ConsumerState* consumer : consumers) {
      if (consumer->cancelled) return consumer->CancelledError();
    }
    return transaction.empty() ? writer->Flushed() : writer->TryAdd(transaction);
  };
  absl::Status status = waiter.Await(queue_internal::kRoom, deadline, attempt);
  if (status.ok() && waiter.store->home() != nullptr) {
    status =
        waiter.Await(queue_internal::kAnswer, queue_internal::AnswerDeadline(deadline), attempt);
  }
  return status.ok() ? status : writer->GiveUp(std::move(status));
}

}  // namespace towline
