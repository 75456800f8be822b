#ifndef TOWLINE_SERVER_CORE_BASE_TIMERS_H_
#define TOWLINE_SERVER_CORE_BASE_TIMERS_H_

#include <cstdint>
#include <functional>
#include <utility>

#include "absl/container/btree_map.h"
#include "absl/time/time.h"

namespace towline::core {

// Functions to call at given times, earliest first and otherwise in the order in which they were
// set.
class Timers {
  using Key = std::pair<absl::Time, uint64_t>;

 public:
  // Cancels its timer when it is destroyed or assigned to, so the function may point into whatever
  // owns the handle. It must not outlive the Timers.
  class Handle {
   public:
    Handle() = default;
    Handle(Handle&& other) noexcept { *this = std::move(other); }
    Handle& operator=(Handle&& other) noexcept {
      Cancel();
      timers_ = std::exchange(other.timers_, nullptr);
      key_ = other.key_;
      return *this;
    }
    ~Handle() { Cancel(); }

    bool pending() const { return timers_ != nullptr && timers_->due_.contains(key_); }

    void Cancel() {
      if (timers_ != nullptr) std::exchange(timers_, nullptr)->due_.erase(key_);
    }

    // Lets the timer fire whatever becomes of the handle.
    void Detach() { timers_ = nullptr; }

   private:
    friend class Timers;
    Handle(Timers* timers, Key key) : timers_(timers), key_(std::move(key)) {}

    Timers* timers_ = nullptr;
    Key key_;
  };

  [[nodiscard]] Handle At(absl::Time time, std::function<void()> function) {
    const Key key(time, ++count_);
    due_.emplace(key, std::move(function));
    return {this, key};
  }

  // Calls the earliest function if it is due, and returns whether it did.
  bool RunOne(absl::Time now) {
    if (next_time() > now) return false;
    const std::function<void()> function = std::move(due_.begin()->second);
    due_.erase(due_.begin());
    function();
    return true;
  }

  absl::Time next_time() const {
    return due_.empty() ? absl::InfiniteFuture() : due_.begin()->first.first;
  }

 private:
  absl::btree_map<Key, std::function<void()>> due_;
  uint64_t count_ = 0;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_BASE_TIMERS_H_
