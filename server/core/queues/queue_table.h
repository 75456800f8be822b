#ifndef TOWLINE_SERVER_CORE_QUEUES_QUEUE_TABLE_H_
#define TOWLINE_SERVER_CORE_QUEUES_QUEUE_TABLE_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "absl/status/statusor.h"
#include "server/core/base/context.h"
#include "server/core/queues/producers.h"
#include "server/core/queues/queue.h"

namespace towline::core {

// What an item counts towards QueueOptions.max_bytes.
uint64_t ItemBytes(const v1::Packet& item);

// Queues that need another look. QueueParts works it off.
struct QueueAgenda {
  absl::btree_set<QueueId> changed;
  std::vector<QueueId> idle;          // They may have expired.
  absl::btree_set<QueueId> offering;  // They have offered items to a Get, which may not take them.
};

// Owns the queues, and makes every change to their items and rows.
//
// Changes gather in memory and become rows just before a transaction is cut, so all that one call
// does to several queues is stored together or not at all.
class QueueTable {
 public:
  // By namespace and name.
  using Listing = absl::btree_map<std::pair<std::string, std::string>, Queue*>;

  QueueTable(Context& context, Producers& producers) : context_(context), producers_(producers) {}

  const Listing& listing() const { return listing_; }
  QueueAgenda& agenda() { return agenda_; }

  // Null if there is none.
  Queue* Find(QueueId id);
  Queue* Find(const std::string& name_space, const std::string& name) const;

  // Finds a queue on behalf of a caller, or says NOT_FOUND.
  absl::StatusOr<Queue*> Resolve(const std::string& name_space, const std::string& name) const;

  // Finds a queue or creates it. The name and options must be valid.
  absl::StatusOr<Queue*> Open(const std::string& name_space, const std::string& name,
                              const v1::QueueOptions& options);

  // Notes that a call has used the queue, which puts off its expiry.
  void Use(Queue& queue) const { queue.last_use_time = context_.now; }

  // Whether nobody needs the queue any more. If not, it is back in QueueAgenda::idle in due time.
  bool Expired(Queue& queue);

  // No call may be left on the queue.
  void Erase(Queue& queue);

  // Has the queue's changes written, and its waiting calls look again.
  void Touch(Queue& queue);
  records::Queue& EditRecord(Queue& queue);

  // These add items, whatever the queue's bounds. They can be got once they are durable.
  void Append(Queue& queue, const v1::Packet& item);
  void AppendFailure(Queue& queue, const v1::Failure& failure);

  // Moves those items of `range` that are in `from`, or anywhere, and returns how many they were.
  uint64_t Move(Queue& queue, Range range, std::optional<Holder> from, Holder to);

  // Moves all that `from` has.
  uint64_t MoveAll(Queue& queue, Holder from, Holder to);

  // Counts a loss against all that a consumer holds, which then waits again or is doomed.
  void Lapse(Queue& queue, Holder consumer);

  static uint64_t CountLive(Queue& queue, Range range);

  // Turns changes into pages and rows if it is time to, and returns whether it did.
  bool Write();

  // Recovery, in the order of rows. False means that the row does not fit the others.
  bool Restore(QueueId id, records::Queue record);
  bool Restore(RowId row, QueueId owner, const records::Items& record);
  bool Restore(RowId row, QueueId owner, const records::Fates& record);

 private:
  Queue& Add(QueueId id, records::Queue record);
  void WatchIdleness(Queue& queue, absl::Time time);

  Segment& StartSegment(Queue& queue);
  static void AddItem(Queue& queue, Segment& segment, uint32_t bytes);
  void MoveRun(Queue& queue, Segment& segment, Range run, Holder to);
  void SetLosses(Queue& queue, Segment& segment, Range run, uint32_t losses);

  void ClosePage(Queue& queue);
  void Write(Queue& queue);
  void SaveFates(const Queue& queue, Segment& segment);
  void EraseRows(const Queue& queue, const Segment& segment);

  Context& context_;
  Producers& producers_;
  std::map<QueueId, Queue> queues_;
  Listing listing_;
  QueueAgenda agenda_;

  absl::btree_set<QueueId> unwritten_durable_;
  absl::btree_set<QueueId> unwritten_volatile_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_QUEUES_QUEUE_TABLE_H_
