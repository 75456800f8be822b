#include "client/middleware/mailbox.h"

#include <fnmatch.h>

#include <algorithm>
#include <chrono>
#include <limits>
#include <stop_token>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"
#include "common/time.h"

namespace towline::middleware::internal {
namespace {

// It must not change while the event is kept. Unlike ByteSizeLong, it writes nothing.
size_t SizeOf(const Event& event) { return event.payload().data().size(); }

}  // namespace

bool MatchesGlob(const std::string& glob, const std::string& text) {
  return glob == text || fnmatch(glob.c_str(), text.c_str(), FNM_NOESCAPE) == 0;
}

absl::Status ValidateEventName(const std::string& name) {
  constexpr char kRefused[] = "*?[";  // With the final NUL.
  if (!name.empty() && name.size() <= kMaxNameBytes && IsUtf8(name) &&
      name.find_first_of(kRefused, 0, sizeof(kRefused)) == std::string::npos) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat("`", ToUtf8(name, kMaxNameBytes),
                                                 "` is no event name: that is 1 to ", kMaxNameBytes,
                                                 " bytes of UTF-8 without NUL, `*`, `?` or `[`"));
}

void Mailbox::Add(std::string glob, Listener listener, bool once) {
  auto shared = std::make_shared<const Listener>(std::move(listener));
  const std::scoped_lock lock(mutex_);
  subscriptions_.push_back({std::move(glob), std::move(shared), once});
}

size_t Mailbox::Remove(const std::string& glob) {
  std::vector<Subscription> before;  // So that captures are destroyed outside the lock.
  const std::scoped_lock lock(mutex_);
  before = subscriptions_;
  return std::erase_if(subscriptions_, [&](const Subscription& subscription) {
    return MatchesGlob(glob, subscription.glob);
  });
}

std::vector<std::shared_ptr<const Mailbox::Listener>> Mailbox::TakeListeners(
    const std::string& name) {
  std::vector<std::shared_ptr<const Listener>> listeners;
  const std::scoped_lock lock(mutex_);
  for (auto next = subscriptions_.begin(); next != subscriptions_.end();) {
    const bool matches = MatchesGlob(next->glob, name);
    if (matches) listeners.push_back(next->listener);
    next = matches && next->once ? subscriptions_.erase(next) : next + 1;
  }
  return listeners;
}

void Mailbox::Deliver(Event event) {
  const auto shared = std::make_shared<const Event>(std::move(event));
  for (const std::shared_ptr<const Listener>& listener : TakeListeners(shared->name())) {
    const absl::Status status = (*listener)(*shared);
    if (status.ok()) continue;
    report_(WithContext(status, absl::StrCat("a listener for the event `", shared->name(), "`")));
  }

  const std::scoped_lock lock(mutex_);
  int64_t step = std::max(context_.total_step(), shared->total_step());
  for (Waiter& waiter : waiters_) {
    if (waiter.event != nullptr || waiter.name != shared->name()) continue;
    waiter.event = shared;
    step = context_.total_step();  // It is used up in this step, whichever it was meant for.
    changed_.notify_all();
  }
  Keep(step, shared);
}

absl::StatusOr<std::shared_ptr<const Event>> Mailbox::Wait(const std::string& name,
                                                           absl::Duration timeout) {
  const std::stop_token stop = context_.stop_token();
  const int64_t step = context_.total_step();
  std::unique_lock lock(mutex_);
  if (const auto kept = kept_.lower_bound({name, step});
      kept != kept_.end() && kept->first.first == name) {
    std::shared_ptr<const Event> event = kept->second;
    Drop(kept);
    Keep(step, event);
    return event;
  }

  const auto waiter = waiters_.insert(waiters_.end(), {name, nullptr});
  changed_.wait_for(
      lock, stop,
      absl::ToChronoNanoseconds(std::clamp(timeout, absl::ZeroDuration(), kLongestDuration)),
      [&] { return waiter->event != nullptr || waits_ended_; });
  std::shared_ptr<const Event> event = std::move(waiter->event);
  waiters_.erase(waiter);

  if (event != nullptr || waits_ended_) return event;
  lock.unlock();
  if (stop.stop_requested()) {
    return absl::CancelledError(
        absl::StrCat("the wait for `", name, "` has ended: ", context_.failure().message()));
  }
  return absl::DeadlineExceededError(
      absl::StrCat("no event `", name, "` came within ", absl::FormatDuration(timeout)));
}

void Mailbox::EndWaits() {
  const std::scoped_lock lock(mutex_);
  waits_ended_ = true;
  changed_.notify_all();
}

void Mailbox::ForgetBefore(int64_t step) {
  if (!keeps_any_.load(std::memory_order_relaxed)) return;
  const std::scoped_lock lock(mutex_);
  for (auto entry = kept_.begin(); entry != kept_.end();) {
    // A name's entries for later steps are skipped in one go: a node far ahead leaves many.
    entry = entry->first.second < step
                ? Drop(entry)
                : kept_.upper_bound({entry->first.first, std::numeric_limits<int64_t>::max()});
  }
  keeps_any_.store(!kept_.empty(), std::memory_order_relaxed);
}

void Mailbox::Keep(int64_t step, const std::shared_ptr<const Event>& event) {
  Key key = {event->name(), step};
  if (const auto replaced = kept_.find(key); replaced != kept_.end()) Drop(replaced);
  while (!kept_.empty() &&
         (kept_.size() >= kMaxKeptEvents || kept_bytes_ + SizeOf(*event) > kMaxKeptBytes)) {
    // A name that floods pays with its own oldest event.
    const auto own = kept_.lower_bound({event->name(), std::numeric_limits<int64_t>::min()});
    Drop(own == kept_.end() ? kept_.begin() : own);
  }
  kept_.emplace(std::move(key), event);
  kept_bytes_ += SizeOf(*event);
  keeps_any_.store(true, std::memory_order_relaxed);
}

Mailbox::Kept::iterator Mailbox::Drop(Kept::iterator entry) {
  kept_bytes_ -= SizeOf(*entry->second);
  return kept_.erase(entry);
}

}  // namespace towline::middleware::internal
