#ifndef TOWLINE_TESTS_SIMULATION_EVENTS_H_
#define TOWLINE_TESTS_SIMULATION_EVENTS_H_

#include <cstdint>
#include <list>
#include <map>
#include <string>
#include <utility>

#include "tests/simulation/coordinator.h"
#include "tests/simulation/session.h"
#include "tests/simulation/world.h"

namespace towline::simulation {

// How the digests of the blobs that events name begin.
inline constexpr char kEventBlobPrefix[] = "event-";

// Publishers and subscribers on a few topics of every kind, and the audits of what they are told.
// When the publishers are done, a last subscriber reads all that is kept.
class Events {
 public:
  Events(World& world, Coordinator& coordinator);
  ~Events();

  bool done() const { return actors_ == 0; }

 private:
  class Publisher;
  class Subscriber;

  enum class Kind { kLossless, kKeepLatest, kFewEvents, kFewBytes, kShortAge, kVolatile, kDeleted };

  struct Topic {
    bool lossy() const { return kind > Kind::kKeepLatest; }

    Kind kind;
    uint64_t end_position = 0;  // Of the events that are acknowledged.
    uint64_t last_number = 0;
  };

  struct Event {
    std::string topic;
    std::string publisher;
    absl::Time send_time;
    absl::Time told_time = absl::InfiniteFuture();  // When it was first acknowledged or seen.
    uint64_t number = 0;                            // If it is known.
  };

  void OnTold(const std::string& tag, uint64_t number);
  void OnPublisherDone();
  void OnSubscriberDone();

  World& world_;
  Coordinator& coordinator_;
  std::map<std::string, Topic> topics_;
  std::map<std::string, Event> events_;                               // By tag.
  std::map<std::pair<std::string, uint64_t>, std::string> numbered_;  // To the tag.
  std::list<Publisher> publishers_;
  std::list<Subscriber> subscribers_;
  Session janitor_;
  int publishing_ = 0;
  int subscribing_ = 0;
  int actors_ = 0;
  Lifetime lifetime_;
};

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_EVENTS_H_
