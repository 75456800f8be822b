#include "client/queue/memory_queue.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "common/status.h"

namespace towline::queue_internal {
namespace {

// From this many losses on, an item is delivered alone.
constexpr uint32_t kSuspectLosses = 2;

QueueOptions WithDefaults(const std::string& name, QueueOptions options) {
  options.durable = false;
  options.keep.reset();
  if (options.max_items == 0) options.max_items = kDefaultQueueItems;
  if (options.max_bytes == 0) options.max_bytes = kDefaultQueueBytes;
  if (options.max_losses == 0) options.max_losses = kDefaultMaxLosses;
  if (options.dead_letter_queue.empty()) options.dead_letter_queue = name + ".dead";
  return options;
}

void Enlist(Wakers& wakers, const std::shared_ptr<Waker>& waker) {
  if (std::ranges::find(wakers, waker) == wakers.end()) wakers.push_back(waker);
}

inline void Wake(Wakers& wakers, Aftermath& after) {
  if (wakers.empty()) return;
  std::ranges::move(wakers, std::back_inserter(after.wakers));
  wakers.clear();
}

// The entries of a sorted list whose numbers are in a range.
template <typename List, typename Number>
auto Within(List& list, Number number, uint64_t first, uint64_t count) {
  return std::ranges::subrange(std::ranges::lower_bound(list, first, {}, number),
                               std::ranges::lower_bound(list, first + count, {}, number));
}

}  // namespace

MemoryQueue::MemoryQueue(const std::string& name, const QueueOptions& options)
    : name_(name), options_(WithDefaults(name, options)) {}

absl::Status MemoryQueue::CheckExists() const {
  if (!deleted_) return absl::OkStatus();
  return absl::NotFoundError(absl::StrCat("queue `", name_, "` was deleted"));
}

inline bool MemoryQueue::Fits(size_t items, uint64_t bytes) const {
  return (waiting_.empty() && items == 1) || (waiting_.size() + items <= options_.max_items &&
                                              waiting_bytes_ + bytes <= options_.max_bytes);
}

absl::StatusOr<bool> MemoryQueue::HasRoom(size_t items, uint64_t bytes,
                                          const std::shared_ptr<Waker>& waker) {
  if (closed_) {
    TOWLINE_RETURN_IF_ERROR(CheckExists());
    return absl::FailedPreconditionError(absl::StrCat("queue `", name_, "` is closed"));
  }
  if (Fits(items, bytes) || options_.drop_oldest) return true;
  if (items > options_.max_items || (items > 1 && bytes > options_.max_bytes)) {
    return absl::ResourceExhaustedError(
        absl::StrCat("queue `", name_, "` holds at most ", options_.max_items, " items and ",
                     options_.max_bytes, " bytes; put fewer at a time"));
  }
  if (waker != nullptr) Enlist(putters_, waker);
  return false;
}

inline Item MemoryQueue::PopWaiting() {
  Item item = std::move(waiting_.front());
  waiting_.pop_front();
  waiting_bytes_ -= item.packet.size_bytes();
  return item;
}

void MemoryQueue::Push(Item&& item, Aftermath& after) {
  while (options_.drop_oldest && item.packet && !Fits(1, item.packet.size_bytes())) {
    after.garbage.push_back(PopWaiting().packet);
    ++dropped_;
  }
  item.number = ++put_;
  waiting_bytes_ += item.packet.size_bytes();
  waiting_.push_back(std::move(item));
  Wake(getters_, after);
}

std::vector<Item> MemoryQueue::Join(Holder& holder, Aftermath& after) {
  ++consumers_;
  std::vector<Item> doomed;
  Holder* const earlier =
      holder.name.empty() ? nullptr : std::exchange(named_[holder.name], &holder);
  if (earlier == nullptr) return doomed;
  for (Leased& leased : leased_) {
    if (leased.holder != earlier || ++leased.item.losses < options_.max_losses) continue;
    leased.holder = nullptr;
    doomed.push_back(
        {.number = leased.number(), .packet = leased.item.packet, .failure = leased.item.failure});
  }
  GiveBack(earlier, [](uint64_t /*number*/) { return true; }, after);
  *earlier = {.name = holder.name, .waker = earlier->waker, .replaced = true};
  --consumers_;
  after.wakers.push_back(earlier->waker);
  return doomed;
}

void MemoryQueue::Bury(uint64_t number, bool has_moved, Aftermath& after) {
  if (has_moved) {
    Remove(number, 1, after);
    ++dead_;
  } else {
    GiveBack(nullptr, [number](uint64_t other) { return other == number; }, after);
  }
}

void MemoryQueue::Leave(Holder& holder, Aftermath& after) {
  StopWaking(holder.waker.get());
  if (holder.replaced) return;
  GiveBack(&holder, [](uint64_t /*number*/) { return true; }, after);
  named_.erase(holder.name);
  --consumers_;
}

inline bool MemoryQueue::IsSuspect(const Item& item) const {
  return item.losses >= std::min(kSuspectLosses, options_.max_losses - 1);
}

absl::StatusOr<Supply> MemoryQueue::Lease(Holder& holder, size_t max_items,
                                          std::vector<Item>& items, Aftermath& after) {
  TOWLINE_RETURN_IF_ERROR(CheckExists());
  if (holder.replaced) {
    return absl::AbortedError(absl::StrCat("another consumer of queue `", name_,
                                           "` has taken over the name `", holder.name, "`"));
  }
  if (waiting_.empty()) {
    if (closed_ && leased_count() == 0) return Supply::kEnded;
    if (closed_ && holder.items > 0) return Supply::kClosed;
    Enlist(getters_, holder.waker);
    return Supply::kPending;
  }
  const auto may_hold = [&] {
    return holder.items < kMaxLeasedItems && holder.bytes < kMaxLeasedBytes;
  };
  if (!may_hold()) {
    return absl::ResourceExhaustedError(absl::StrCat("a consumer of queue `", name_, "` may hold ",
                                                     kMaxLeasedItems, " items or ", kMaxLeasedBytes,
                                                     " bytes; acknowledge some"));
  }
  const bool alone = IsSuspect(waiting_.front());
  size_t left = alone ? 1 : std::min(max_items, waiting_.size());
  items.reserve(items.size() + left);
  const bool came_back = !leased_.empty() && waiting_.front().number <= leased_.back().number();
  if (came_back) Compact();
  const auto earlier = static_cast<ptrdiff_t>(leased_.size());
  for (; left > 0 && may_hold() && IsSuspect(waiting_.front()) == alone; --left) {
    Item& item = leased_.emplace_back(Leased{PopWaiting(), &holder}).item;
    item.suspect = alone;
    ++holder.items;
    holder.bytes += item.packet.size_bytes();
    items.push_back(item);
  }
  if (came_back)
    std::ranges::inplace_merge(leased_, leased_.begin() + earlier, {}, &Leased::number);
  Wake(putters_, after);
  return Supply::kItems;
}

inline void MemoryQueue::Vacate(Leased& leased) {
  if (Holder* holder = std::exchange(leased.holder, nullptr)) {
    --holder->items;
    holder->bytes -= leased.item.packet.size_bytes();
  }
  leased.vacant = true;
  ++vacant_;
}

void MemoryQueue::Compact() {
  if (std::exchange(vacant_, 0) == 0) return;
  std::erase_if(leased_, [](const Leased& leased) { return leased.vacant; });
}

void MemoryQueue::GiveBack(const Holder* holder, absl::FunctionRef<bool(uint64_t)> selected,
                           Aftermath& after) {
  std::vector<Item> returned;
  for (Leased& leased : leased_) {
    if (leased.vacant || leased.holder != holder || !selected(leased.number())) continue;
    Vacate(leased);
    waiting_bytes_ += leased.item.packet.size_bytes();
    returned.push_back(std::move(leased.item));
  }
  Compact();
  if (returned.empty()) return;
  // Only items that came back earlier can belong among these.
  const auto earlier =
      static_cast<ptrdiff_t>(Within(waiting_, &Item::number, 0, returned.back().number).size());
  const auto count = static_cast<ptrdiff_t>(returned.size());
  waiting_.insert(waiting_.begin(), std::make_move_iterator(returned.begin()),
                  std::make_move_iterator(returned.end()));
  std::ranges::inplace_merge(waiting_.begin(), waiting_.begin() + count,
                             waiting_.begin() + count + earlier, {}, &Item::number);
  Wake(getters_, after);
}

bool MemoryQueue::HasAll(uint64_t first, uint64_t count) const {
  const auto held =
      std::ranges::count(Within(leased_, &Leased::number, first, count), false, &Leased::vacant);
  return held + Within(waiting_, &Item::number, first, count).size() == count;
}

void MemoryQueue::Remove(uint64_t first, uint64_t count, Aftermath& after) {
  const auto range = Within(leased_, &Leased::number, first, count);
  if (after.garbage.empty()) after.garbage.reserve(range.size());
  uint64_t held = 0;
  for (Leased& leased : range) {
    if (leased.vacant) continue;
    Vacate(leased);
    after.garbage.push_back(std::move(leased.item.packet));
    ++held;
  }
  if (vacant_ > leased_count()) Compact();
  if (held < count) {
    const auto returned = Within(waiting_, &Item::number, first, count);
    for (const Item& item : returned) waiting_bytes_ -= item.packet.size_bytes();
    waiting_.erase(returned.begin(), returned.end());
    Wake(putters_, after);
  }
  if (closed_ && leased_count() == 0) Wake(getters_, after);
}

void MemoryQueue::StopWaking(const Waker* waker) {
  for (Wakers* wakers : {&getters_, &putters_}) {
    const auto* found = std::ranges::find(*wakers, waker, &std::shared_ptr<Waker>::get);
    if (found != wakers->end()) wakers->erase(found);
  }
}

void MemoryQueue::Discard(Aftermath& after) {
  dropped_ += waiting_.size() + leased_count();
  Remove(1, put_, after);
}

void MemoryQueue::Close(const CloseOptions& options, Aftermath& after) {
  const bool whole = options.writer.empty();
  if (!closed_ && (whole || finished_writers_.insert(options.writer).second)) {
    if (options.failure.has_value()) {
      Push({.failure = std::make_shared<const v1::Failure>(*options.failure)}, after);
    }
    closed_ = whole || finished_writers_.size() >= options_.writers;
  }
  if (options.discard) Discard(after);
  Wake(getters_, after);
  Wake(putters_, after);
}

void MemoryQueue::Reopen() {
  closed_ = false;
  finished_writers_.clear();
}

void MemoryQueue::Delete(Aftermath& after) {
  Close({.discard = true}, after);
  deleted_ = true;
}

v1::QueueInfo MemoryQueue::Info() const {
  v1::QueueInfo info;
  info.set_name(name_);
  *info.mutable_options() = ToProto(options_);
  info.set_closed(closed_);
  info.set_finished_writers(finished_writers_.size());
  info.set_waiting(waiting_.size());
  info.set_waiting_bytes(waiting_bytes_);
  info.set_leased(leased_count());
  info.set_put(put_);
  info.set_dropped(dropped_);
  info.set_dead(dead_);
  info.set_consumers(consumers_);
  info.set_blocked_puts(putters_.size());
  return info;
}

}  // namespace towline::queue_internal
