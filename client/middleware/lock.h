#ifndef TOWLINE_CLIENT_MIDDLEWARE_LOCK_H_
#define TOWLINE_CLIENT_MIDDLEWARE_LOCK_H_

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>

namespace towline::middleware {

// Keeps the halves of some middlewares from overlapping. They get it in the order in which a chain
// schedules them: fronts as they were added, and backs in reverse. Copies are the same lock.
class Lock {
 private:
  friend class Chain;

  struct State {
    std::mutex mutex;  // Guards the numbers.
    std::condition_variable advanced;
    uint64_t next_ticket = 0;
    uint64_t serving = 0;
  };

  // A place in the line for a lock, or for none. It must be used once, or the line stalls.
  class Turn {
   public:
    explicit Turn(const std::optional<Lock>& lock) {
      if (!lock.has_value()) return;
      state_ = lock->state_;
      const std::scoped_lock guard(state_->mutex);
      ticket_ = state_->next_ticket++;
    }

    // Waits for the lock, and holds it during `half`.
    template <typename Half>
    void Use(const Half& half) const {
      if (state_ == nullptr) return half();
      std::unique_lock guard(state_->mutex);
      state_->advanced.wait(guard, [this] { return state_->serving == ticket_; });
      guard.unlock();
      half();
      guard.lock();
      ++state_->serving;
      state_->advanced.notify_all();
    }

   private:
    std::shared_ptr<State> state_;
    uint64_t ticket_ = 0;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace towline::middleware

#endif  // TOWLINE_CLIENT_MIDDLEWARE_LOCK_H_
