#ifndef TOWLINE_TESTS_SIMULATION_STREAM_H_
#define TOWLINE_TESTS_SIMULATION_STREAM_H_

#include <array>
#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "google/protobuf/message.h"
#include "tests/simulation/world.h"

namespace towline::simulation {

using MessagePtr = std::shared_ptr<const google::protobuf::Message>;

// A connection between a peer and the coordinator. Messages arrive late but in order, until it is
// cut. Then those on their way are lost, and each side finds out in its own time.
class Stream : public std::enable_shared_from_this<Stream> {
 public:
  enum Side { kPeer, kCoordinator };

  struct Listener {
    std::function<void(const MessagePtr&)> on_message;
    std::function<void(const absl::Status&)> on_end;
  };

  Stream(World& world, uint64_t id, Listener peer, Listener coordinator);

  void Send(Side from, MessagePtr message);

  // `from` hears no more. The other side hears `status`, after the messages that were sent, at
  // the time returned.
  absl::Time Close(Side from, const absl::Status& status);

  // The process at `side` dies, and the stream is cut.
  void Abandon(Side side);

  bool is_cut() const { return cut_; }

 private:
  struct End {
    Listener listener;
    absl::Time last_arrival = absl::InfinitePast();
    bool open = true;
  };

  static Side Opposite(Side side) { return side == kPeer ? kCoordinator : kPeer; }

  void Carry(Side to, std::function<void()> arrive);
  void Cut();
  void Finish(Side side, const absl::Status& status);

  World& world_;
  const uint64_t id_;
  std::array<End, 2> ends_;
  bool cut_ = false;
  Lifetime lifetime_;
};

}  // namespace towline::simulation

#endif  // TOWLINE_TESTS_SIMULATION_STREAM_H_
