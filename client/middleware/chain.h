// A loop of middlewares, alone or as one node of a team. docs/middleware.md is its manual.
//
//   towline::middleware::Chain chain;
//   chain.Use(Collect);
//   chain.Use(Learn);
//   absl::Status status = chain.Run(1000);

#ifndef TOWLINE_CLIENT_MIDDLEWARE_CHAIN_H_
#define TOWLINE_CLIENT_MIDDLEWARE_CHAIN_H_

#include <atomic>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <future>
#include <limits>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/codec.h"
#include "client/middleware/context.h"
#include "client/middleware/lock.h"
#include "client/middleware/mailbox.h"
#include "client/middleware/middleware.h"
#include "client/middleware/pool.h"
#include "client/middleware/team_link.h"
#include "common/status.h"

namespace towline::middleware {

struct ChainOptions {
  // Run halves on a pool of this many threads (one at least), not on the caller's.
  bool async = false;
  size_t pool_size = 3;

  std::vector<std::string> labels;

  // Gets the errors and exceptions of listeners, on their threads. By default they are logged.
  std::function<void(const absl::Status&)> on_listener_error;
};

// At most one may be set.
struct EmitOptions {
  bool only_local = false;
  bool only_remote = false;
};

struct WaitForOptions {
  absl::Duration timeout = absl::InfiniteDuration();

  // With false, a time-out is DEADLINE_EXCEEDED.
  bool ignore_timeout = true;
};

// Returns a middleware that does something around the given one, usually by Wrap.
using Wrapper = std::function<Middleware(Middleware)>;

// One thread drives a chain: it makes the calls from Start to Renew, never from a middleware or a
// listener. All the others are thread-safe. What middlewares and listeners refer to must outlive
// the chain.
//
// An error in a half fails the step. Fronts that have not begun are then skipped and waits end, but
// every stacked back half still runs.
class Chain {
 public:
  // Without a link the chain stands alone. node.h makes one that is part of a team.
  explicit Chain(const ChainOptions& options = {}, std::unique_ptr<TeamLink> link = nullptr);

  Chain(const Chain&) = delete;
  Chain& operator=(const Chain&) = delete;

  // Ends all waits, waits for the halves that are running, runs the stacked ones, and leaves.
  ~Chain();

  // Goes to step 0, with the fields of `defaults` as the defaults, and its kept names. A chain that
  // stands alone is no longer finished. A new chain has no defaults.
  void Start(const Context& defaults);

  // Adds a middleware to every step. With a lock, such as lock(), each of its halves holds that.
  void Use(Middleware middleware, std::optional<Lock> lock = std::nullopt);

  // Decorates every middleware, whether added before or after. A later wrapper is further out.
  void UseWrapper(Wrapper wrapper);

  // Runs steps, each being all fronts and then all backs, until the chain is finished or has made
  // `max_step`, which finishes it. Returns the first error, once nothing is running any more; an
  // error does not finish the team. Stop ends it with OK. Another Run needs a Start first.
  absl::Status Run(int64_t max_step = std::numeric_limits<int64_t>::max());

  // A step by hand. Forward runs a front and stacks its back, and Backward runs the stack, last in
  // first out. An async chain only schedules them, and Sync waits for all or for the first error.
  // Each returns the step's first error so far.
  absl::Status Forward(Middleware middleware, const std::optional<Lock>& lock = std::nullopt);
  absl::Status Backward();
  absl::Status Sync();

  // Completes what is left of this step, and returns its first error. The next step begins with the
  // defaults, the kept fields and no error.
  absl::Status Renew();

  // How many back halves Backward would run. In an async chain, how many there can be.
  size_t stacked() const { return stack_.size(); }

  Context& context() { return context_; }
  const Lock& lock() const { return lock_; }

  // Calls `listener` with each event whose name matches the glob: as an Event, or its payload as a
  // T. It returns void or a status. Events of this node come on the emitting thread. Those of other
  // nodes come in order on one thread, which must not wait for an event or a barrier; they are held
  // until the first Run, Forward, WaitFor or Barrier, so a listener from before then misses none.
  template <typename T = Event, std::invocable<const T&> Listener>
  void On(std::string glob, Listener listener) {
    mailbox_.Add(std::move(glob), Adapt<T>(std::move(listener)), /*once=*/false);
  }

  // As On, for the first such event only.
  template <typename T = Event, std::invocable<const T&> Listener>
  void Once(std::string glob, Listener listener) {
    mailbox_.Add(std::move(glob), Adapt<T>(std::move(listener)), /*once=*/true);
  }

  // Removes the listeners whose name matches the glob, and returns how many. One that another
  // thread is about to call can still get that event.
  size_t Off(const std::string& glob) { return mailbox_.Remove(glob); }

  // Sends an event to the other nodes, and calls this node's listeners. A listener's error is not
  // the emitter's.
  absl::Status Emit(std::string name, Input payload = "", EmitOptions options = {});

  // Returns this step's latest event of that name, or else waits for the next. Gives no event after
  // a time-out, or once the team is finished. CANCELLED if the step fails or the chain stops.
  absl::StatusOr<std::optional<Event>> WaitFor(const std::string& name,
                                               WaitForOptions options = {});

  // Waits until every node that has not left has made as many calls, or the team is finished. All
  // that they emitted before has been delivered by then. ABORTED names a node that has died, and
  // DEADLINE_EXCEEDED those that are missing. A chain that stands alone does not wait.
  absl::Status Barrier(absl::Duration timeout = absl::InfiniteDuration());

  // Makes the present step the last, on every node of the team.
  absl::Status Finish();
  bool finished() const { return finished_.load(std::memory_order_acquire); }

  // Ends this chain for good and leaves the team, which goes on. After a failed step the others
  // take this node for dead. It does not wait for halves, and a second call does nothing.
  void Stop();

  uint32_t node_id() const { return place_.node_id; }
  uint32_t team_size() const { return place_.team_size; }
  const std::string& role() const { return place_.role; }

  // A node without a role has them all, so that one program also runs alone.
  bool HasRole(const std::string& role) const { return place_.role.empty() || place_.role == role; }

  // "node.N", "distributed" or "standalone", "async" if it is, and those of the options.
  const std::vector<std::string>& labels() const { return labels_; }

  // Whether any label matches any of the globs.
  bool MatchLabels(const std::vector<std::string>& globs) const;

 private:
  struct Entry {
    Middleware middleware;
    std::optional<Lock> lock;
  };

  struct Stacked {
    size_t position;
    std::optional<Lock> lock;
    Back back;
    std::future<Back> later;  // Instead of `back`, in an async chain.
  };

  template <typename T, typename Listener>
  static internal::Mailbox::Listener Adapt(Listener listener) {
    return [owned = std::make_shared<Listener>(std::move(listener))](const Event& event) {
      if constexpr (std::same_as<T, Event>) {
        return internal::Call(*owned, event);
      } else {
        const absl::StatusOr<T> payload = FromPacket<T>(event.payload());
        return payload.ok() ? internal::Call(*owned, *payload) : payload.status();
      }
    };
  }

  Middleware Decorate(Middleware middleware) const;

  void ScheduleFront(const Middleware& middleware, const std::optional<Lock>& lock);
  void ScheduleBacks();
  Back RunFront(const Middleware& middleware, const Lock::Turn& turn, size_t position);
  void RunBack(Back& back, const Lock::Turn& turn, size_t position);
  void FailHalf(const absl::Status& error, const char* half, size_t position);

  // Waits for the fronts, runs the backs, and waits for those.
  void CompleteStep();
  void NextStep();
  void ClearFailure();

  void Listen();

  // Fails this step and all later ones.
  void End(const absl::Status& reason);
  absl::Status ended() const;

  Context context_;
  const Lock lock_;
  const Place place_;
  const std::vector<std::string> labels_;
  internal::Mailbox mailbox_;

  // The driving thread's.
  std::vector<Entry> entries_;
  std::vector<Wrapper> wrappers_;
  std::vector<Stacked> stack_;
  size_t fronts_ = 0;  // In this step.
  bool has_run_ = false;

  std::atomic<bool> finished_ = false;
  std::atomic<bool> stopped_ = false;
  std::once_flag listening_;

  mutable std::mutex mutex_;  // Guards `ended_`.
  absl::Status ended_;

  // Last, since their threads use all of the above. Either can be null.
  const std::unique_ptr<internal::Pool> pool_;
  const std::unique_ptr<TeamLink> link_;
};

}  // namespace towline::middleware

#endif  // TOWLINE_CLIENT_MIDDLEWARE_CHAIN_H_
