#include "client/queue/store.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "common/time.h"

namespace towline::queue_internal {

void Waker::Notify() {
  {
    const std::scoped_lock lock(mutex_);
    ++epoch_;
    for (const std::weak_ptr<Waker>& follower : followers_) {
      if (const std::shared_ptr<Waker> waker = follower.lock()) waker->Notify();
    }
  }
  changed_.notify_all();
}

bool Waker::Wait(uint64_t seen, absl::Time deadline) {
  std::unique_lock lock(mutex_);
  const auto notified = [&] { return epoch_ != seen; };
  if (deadline != absl::InfiniteFuture()) {
    return changed_.wait_until(lock, absl::ToChronoTime(std::max(deadline, absl::UnixEpoch())),
                               notified);
  }
  changed_.wait(lock, notified);
  return true;
}

void Waker::AddFollower(const std::shared_ptr<Waker>& follower) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(followers_, [](const std::weak_ptr<Waker>& other) { return other.expired(); });
  followers_.push_back(follower);
}

absl::Time AnswerDeadline(absl::Time deadline) {
  return std::max(deadline, absl::Now()) + kAnswerTime;
}

v1::QueueOptions ToProto(const QueueOptions& options) {
  v1::QueueOptions out;
  if (options.durable.has_value()) out.set_durable(*options.durable);
  out.set_max_items(options.max_items);
  out.set_max_bytes(options.max_bytes);
  out.set_drop_oldest(options.drop_oldest);
  out.set_max_losses(options.max_losses);
  out.set_dead_letter_queue(options.dead_letter_queue);
  out.set_writers(options.writers);
  if (options.keep.has_value()) towline::ToProto(*options.keep, out.mutable_keep());
  return out;
}

}  // namespace towline::queue_internal
