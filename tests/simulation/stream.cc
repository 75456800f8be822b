#include "tests/simulation/stream.h"

#include <algorithm>
#include <utility>

namespace towline::simulation {

Stream::Stream(World& world, uint64_t id, Listener peer, Listener coordinator)
    : world_(world), id_(id), ends_{End{std::move(peer)}, End{std::move(coordinator)}} {}

void Stream::Send(Side from, MessagePtr message) {
  const Side to = Opposite(from);
  Carry(to, [this, to, message = std::move(message)] {
    if (!cut_ && world_.Fault(world_.mix().cut)) Cut();
    if (cut_) return world_.Reach(to == kPeer ? Situation::kReplyLost : Situation::kRequestLost);
    if (ends_[to].open) ends_[to].listener.on_message(message);
  });
}

absl::Time Stream::Close(Side from, const absl::Status& status) {
  ends_[from].open = false;
  Carry(Opposite(from), [this, from, status] {
    if (!cut_) Finish(Opposite(from), status);
  });
  return ends_[Opposite(from)].last_arrival;
}

void Stream::Abandon(Side side) {
  ends_[side].open = false;
  if (!cut_) Cut();
}

void Stream::Carry(Side to, std::function<void()> arrive) {
  absl::Time& arrival = ends_[to].last_arrival;
  arrival = std::max(arrival, world_.now() + world_.Delay(world_.mix().latency));
  world_.After(arrival - world_.now(), lifetime_,
               [self = shared_from_this(), arrive = std::move(arrive)] { arrive(); });
}

void Stream::Cut() {
  world_.Trace("stream ", id_, " is cut");
  cut_ = true;
  for (const Side side : {kPeer, kCoordinator}) {
    world_.After(world_.Outage(), lifetime_, [self = shared_from_this(), side] {
      self->Finish(side, absl::UnavailableError("cut"));
    });
  }
}

void Stream::Finish(Side side, const absl::Status& status) {
  if (std::exchange(ends_[side].open, false)) ends_[side].listener.on_end(status);
}

}  // namespace towline::simulation
