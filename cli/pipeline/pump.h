// The parts of a run that put many items for one, and so must remember how far they have come.

#ifndef TOWLINE_CLI_PIPELINE_PUMP_H_
#define TOWLINE_CLI_PIPELINE_PUMP_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cli/pipeline/run.h"
#include "client/queue/queue.h"
#include "common/limits.h"

namespace towline::spec {

// The type of the packet that stands in for an output. See Edge::has_gaps.
inline constexpr char kGapType[] = "towline.gap";

inline bool IsGap(const SharedPacket& packet) { return packet && packet->type() == kGapType; }

// Puts packets into several queues in batches, each in one exchange with a bookmark: the only item
// of a queue of its own. A later pump on that queue reads it, and shuts the earlier one out.
// Only Cancel may be called beside another call.
class Pump {
 public:
  struct Target {
    Queue queue;
    bool has_gaps = false;
  };

  // So many packets of a source have been put.
  struct Bookmark {
    uint64_t packets = 0;
    std::string source;
  };

  Pump(Queue bookmarks, std::vector<Target> targets);

  // Comes first, and returns the last bookmark that was stored.
  absl::StatusOr<Bookmark> Open();

  // Adds a packet to the batch, which it may commit first. Afterwards `position` must be true of
  // it.
  absl::Status Add(const SharedPacket& packet);

  // Acknowledges an item with the batch.
  void Ack(Consumer& consumer, const Item& item);

  // Stores the batch and `position`, once the targets have room, if there is anything new.
  absl::Status Commit();

  // Makes blocked and later calls return CANCELLED.
  void Cancel() { consumer_.Cancel(); }

  Bookmark position;

 private:
  absl::Status TakeBookmark();

  const Queue bookmarks_;
  const std::vector<Target> targets_;
  Consumer consumer_;
  std::optional<Item> held_;

  // What a batch may hold, unless it is one packet. With a copy for each of 32 targets, it still
  // fits in a call.
  uint64_t max_packets_ = 512;
  uint64_t max_bytes_ = 256 * kKiB;

  Exchange batch_;
  bool changed_ = false;
  uint64_t packets_ = 0;
  uint64_t bytes_ = 0;
};

// Pumps the console's input. Unless `options.new_input`, that must begin with the lines which the
// pump has had, and they are passed over; `on_matched` is called as soon as they are. The lines
// before bad input are stored, and it is INVALID_ARGUMENT.
absl::Status PumpInput(Console& console, const RunOptions& options, bool timestamped, Pump& pump,
                       const std::function<void()>& on_matched);

// Pumps a queue to its end: its items as they are, or with `split` the lines of each.
absl::Status PumpQueue(Consumer& source, bool split, Pump& pump);

}  // namespace towline::spec

#endif  // TOWLINE_CLI_PIPELINE_PUMP_H_
