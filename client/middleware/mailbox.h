#ifndef TOWLINE_CLIENT_MIDDLEWARE_MAILBOX_H_
#define TOWLINE_CLIENT_MIDDLEWARE_MAILBOX_H_

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/middleware/context.h"
#include "client/middleware/team_link.h"
#include "common/limits.h"

namespace towline::middleware::internal {

// Shell patterns: "*", "?" and "[a-z]".
bool MatchesGlob(const std::string& glob, const std::string& text);

absl::Status ValidateEventName(const std::string& name);

// Hands a node's events to its listeners and waiters. Thread-safe. Listeners run with no lock held.
class Mailbox {
 public:
  using Listener = std::function<absl::Status(const Event&)>;

  // How much is kept for waiters to come. The latest event stays whatever its size.
  static constexpr size_t kMaxKeptEvents = 1024;
  static constexpr size_t kMaxKeptBytes = 64 * kMiB;

  // `context` must outlive it. `report` gets the errors of listeners.
  Mailbox(const Context& context, std::function<void(const absl::Status&)> report)
      : context_(context), report_(std::move(report)) {}

  void Add(std::string glob, Listener listener, bool once);
  size_t Remove(const std::string& glob);

  void Deliver(Event event);

  // Returns this step's event of that name, or else the next; null once EndWaits has been called.
  // Fails with DEADLINE_EXCEEDED, or with CANCELLED if the step has failed.
  absl::StatusOr<std::shared_ptr<const Event>> Wait(const std::string& name,
                                                    absl::Duration timeout);
  void EndWaits();

  // Drops the events of the steps before this one.
  void ForgetBefore(int64_t step);

 private:
  struct Subscription {
    std::string glob;
    std::shared_ptr<const Listener> listener;
    bool once;
  };

  struct Waiter {
    const std::string& name;
    std::shared_ptr<const Event> event;
  };

  // An event's name, and the last step in which a waiter gets it.
  using Key = std::pair<std::string, int64_t>;
  using Kept = std::map<Key, std::shared_ptr<const Event>>;

  std::vector<std::shared_ptr<const Listener>> TakeListeners(const std::string& name);

  // These need `mutex_`.
  void Keep(int64_t step, const std::shared_ptr<const Event>& event);
  Kept::iterator Drop(Kept::iterator entry);

  const Context& context_;
  const std::function<void(const absl::Status&)> report_;

  // Whether `kept_` may have an entry, so that a step without events takes no lock.
  std::atomic<bool> keeps_any_ = false;

  std::mutex mutex_;  // Guards all below.
  std::condition_variable_any changed_;
  std::vector<Subscription> subscriptions_;
  std::list<Waiter> waiters_;
  Kept kept_;
  size_t kept_bytes_ = 0;
  bool waits_ended_ = false;
};

}  // namespace towline::middleware::internal

#endif  // TOWLINE_CLIENT_MIDDLEWARE_MAILBOX_H_
