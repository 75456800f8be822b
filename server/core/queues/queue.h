// The state of a queue. Mostly data: QueueTable changes what is stored, Leases the consumers, and
// Transfers the calls that wait for room.

#ifndef TOWLINE_SERVER_CORE_QUEUES_QUEUE_H_
#define TOWLINE_SERVER_CORE_QUEUES_QUEUE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "absl/numeric/int128.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "common/range_set.h"
#include "server/core/base/context.h"
#include "server/core/base/open_call.h"
#include "towline/v1/queue.pb.h"

namespace towline::core {

using QueueId = uint64_t;

// Where an item is: with the consumer of this number, or in one of the places below.
using Holder = uint16_t;
inline constexpr Holder kGone = 0xFFFF;
inline constexpr Holder kWaiting = 0xFFFE;
inline constexpr Holder kDoomed = 0xFFFD;  // On its way to the dead-letter queue.

// The 8 bytes that every item costs.
struct Item {
  uint32_t bytes = 0;  // Without its blob.
  Holder holder = kWaiting;
  uint8_t losses = 0;
};

// Consecutive items that are stored as one row, which is erased after the last of them. A failure,
// and an item with a blob, is alone in its segment.
struct Segment {
  uint64_t end_number() const { return first_number + items.size(); }
  Item& at(uint64_t number) { return items[number - first_number]; }

  RowId row = 0;
  uint64_t first_number = 0;
  std::vector<Item> items;
  uint32_t live = 0;

  bool failure = false;
  std::string blob;
  uint64_t blob_bytes = 0;

  // Says which items are gone, and how many losses the others have. 0 while none is or has any.
  RowId fates_row = 0;
};

// The items that are in one place.
struct Holding {
  RangeSet numbers;
  uint64_t count = 0;
  uint64_t bytes = 0;
};

struct Consumer;
struct Queue;

// An open Get or Hold, which owns this. The pointers are null once it has been sent away.
struct Visit {
  CallKey call;
  Queue* queue = nullptr;
  Consumer* consumer = nullptr;
  absl::Status failure;  // Why it was sent away, unless it is to end with no items.
  uint64_t sleep = 0;    // Its key in Queue::sleepers, or 0.
};

struct Consumer {
  Holder number = 0;
  std::string name;
  uint64_t incarnation = 0;
  uint64_t ousted = 0;  // The incarnation whose place it has taken, or 0.
  absl::Duration lease;

  // As Queue::gap_commit, for what an earlier incarnation has acknowledged.
  Commit start_commit = 0;

  Holding holding;
  std::vector<Visit*> visits;
  Visit* hold = nullptr;  // One of `visits`.
  PeerId session = 0;     // Of its latest Hold, if that came in a session.
  Timers::Handle lapse;   // Pending while it has no visits.
};

// How far a producer has come.
struct Producer {
  uint64_t sequence = 0;
  RowId row = 0;
  uint64_t turn = 0;  // Its key in Queue::producers_by_turn, or 0 for a task.
  absl::Time time;
};
using ProducerKey = absl::uint128;

class BlockedTransfer;

struct Queue {
  const v1::QueueOptions& options() const { return record.options(); }
  bool durable() const { return options().durable(); }
  std::string Describe() const { return absl::StrCat("queue `", record.name(), "`"); }

  // Whether the first waiting item can be delivered. None passes a doomed one, which may yet stay.
  bool has_offer() const {
    return waiting.count > 0 && doomed.count == 0 && waiting.numbers.front().begin < visible_number;
  }

  // The item must not be gone.
  Segment& SegmentOf(uint64_t number) { return std::prev(segments.upper_bound(number))->second; }

  Holding& HoldingOf(Holder holder) {
    return holder == kWaiting ? waiting : holder == kDoomed ? doomed : consumers[holder]->holding;
  }

  QueueId id = 0;  // Also the number of its first item.
  records::Queue record;

  std::map<uint64_t, Segment> segments;  // By their first number.
  uint64_t next_number = 0;
  uint64_t visible_number = 0;    // The items below it are durable.
  uint64_t cancellation_end = 0;  // The number after the latest item that tells of one.
  uint64_t live = 0;
  Holding waiting;
  Holding doomed;

  // The last segment, while items can still be added to it, and its page.
  Segment* open_segment = nullptr;
  PageBuilder open_page;

  // What is not yet in the journal, and the commit that will carry the latest change.
  bool record_changed = false;
  absl::btree_set<uint64_t> changed_segments;
  absl::btree_set<ProducerKey> changed_producers;
  Commit last_commit = 0;

  // Of the latest loss, dead letter, or acknowledgement of an item that was waiting. Gets wait for
  // it, or a crash would bring back an item that later ones had overtaken.
  Commit gap_commit = 0;

  absl::btree_map<ProducerKey, Producer> producers;
  absl::btree_map<uint64_t, ProducerKey> producers_by_turn;
  Timers::Handle producer_expiry;

  std::vector<std::unique_ptr<Consumer>> consumers;  // By number, with gaps.
  std::vector<Holder> free_numbers;
  absl::flat_hash_map<std::string, Consumer*> consumer_of_name;
  std::vector<Holder> emptied;  // Consumers whose last item has left them.
  size_t visits = 0;

  // Both oldest first.
  absl::btree_map<uint64_t, Visit*> sleepers;
  absl::btree_map<uint64_t, BlockedTransfer*> blocked;

  absl::Time last_use_time;
  Timers::Handle expiry;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_QUEUES_QUEUE_H_
