// The state of topics and of those who read them.

#ifndef TOWLINE_SERVER_CORE_EVENTS_TOPIC_H_
#define TOWLINE_SERVER_CORE_EVENTS_TOPIC_H_

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/core/base/context.h"
#include "server/core/base/open_call.h"
#include "server/core/base/page.h"

namespace towline::core {

// The id of the topic's row.
using TopicId = uint64_t;

// Events of one call that are on one page. An event that names a blob is a batch of its own.
struct Batch {
  uint64_t end_position() const { return position + count; }

  // Of the first event that is kept. Positions are ids of the journal.
  uint64_t position = 0;
  uint64_t number = 0;
  uint32_t offset = 0;  // In the page.

  uint32_t count = 0;
  uint32_t page_size = 0;  // 0 while the page is open.
  RowId row = 0;

  uint64_t bytes = 0;  // As retention counts them.
  absl::Time time;
  std::string publisher;
  std::string blob;  // A digest, or empty.
};

struct Watcher;

struct Topic {
  // A subscription that covers the topic. It is `due` while the topic is in its Watcher::due.
  struct Watch {
    Watcher* watcher;
    bool due = false;
  };

  bool durable() const { return record.options().durable(); }
  bool Visible(const Batch& batch) const { return batch.number < visible_number; }

  // Returns the first batch that ends after `position`.
  std::deque<Batch>::const_iterator BatchFrom(uint64_t position) const {
    return std::ranges::upper_bound(batches, position, {}, &Batch::end_position);
  }

  TopicId id = 0;
  records::Topic record;

  // The events from record.first_number() up to `next_number` are kept. Those below
  // `visible_number` are as durable as they will get: only they are read, and count for retention.
  std::deque<Batch> batches;
  uint64_t visible_number = 0;
  uint64_t next_number = 0;
  uint64_t visible_bytes = 0;

  // The page that is still being added to, and its row or 0.
  PageBuilder open_page;
  RowId open_row = 0;

  // Whether the record has changed since it was put, and what can go when it is put next.
  bool changed = false;
  std::vector<RowId> dropped_rows;
  std::vector<std::string> dropped_blobs;

  Commit options_commit = 0;
  absl::btree_map<CallKey, Watch> watches;
  Timers::Handle expiry;
};

// What the topics know of a subscription.
struct Watcher {
  // Whether `loss` took events that the subscription was still to get.
  bool Missed(const records::Loss& loss) const {
    return !allows_gaps && loss.end_position() > position && loss.stamp() > origin;
  }

  CallKey call;
  std::string name_space;
  std::vector<std::string> globs;
  bool allows_gaps = false;

  // As in v1::EventCursor.
  uint64_t position = 0;
  uint64_t origin = 0;

  absl::btree_set<TopicId> topics;

  // The topics that it has yet to read to their end, each by the position of its next event, which
  // may have been dropped since.
  std::map<uint64_t, Topic*> due;

  // Why it must end.
  absl::Status failure;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_EVENTS_TOPIC_H_
