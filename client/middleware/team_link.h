#ifndef TOWLINE_CLIENT_MIDDLEWARE_TEAM_LINK_H_
#define TOWLINE_CLIENT_MIDDLEWARE_TEAM_LINK_H_

#include <cstdint>
#include <functional>
#include <stop_token>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "towline/v1/middleware.pb.h"

namespace towline::middleware {

using Event = v1::ChainEvent;

// A node tells its own listeners of this when another has died. The event's `node_id` is the dead
// node's, and its payload is the reason, as text.
inline constexpr char kNodeLostEvent[] = "towline.node_lost";

struct Place {
  uint32_t node_id = 0;
  uint32_t team_size = 1;
  std::string role;
};

// All that a chain needs of the network. node.h has the one that talks to a coordinator.
// Thread-safe. Destroying it waits for its calls of the observer.
class TeamLink {
 public:
  // Called on the link's threads, and from Barrier. Events come one at a time.
  struct Observer {
    std::function<void(Event)> on_event;

    // After the events that were sent before the finish. It can come more than once.
    std::function<void()> on_finish;

    // This node can no longer take part.
    std::function<void(const absl::Status&)> on_failure;
  };

  virtual ~TeamLink() = default;

  virtual Place place() const = 0;

  // Begins to deliver the other nodes' events, from the team's first. Called at most once, and
  // before Barrier.
  virtual void Listen(Observer observer) = 0;

  virtual absl::Status Send(const Event& event) = 0;

  // Returns once the observer has had the events that any node sent before it arrived.
  virtual absl::Status Barrier(absl::Duration timeout, std::stop_token stop) = 0;

  virtual absl::Status Finish() = 0;

  // With an error, the others take this node for dead. Called once. When it returns the observer
  // is not in use, unless by the caller.
  virtual void Leave(const absl::Status& failure) = 0;
};

}  // namespace towline::middleware

#endif  // TOWLINE_CLIENT_MIDDLEWARE_TEAM_LINK_H_
