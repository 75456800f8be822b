#ifndef TOWLINE_SERVER_CORE_EVENTS_TOPIC_WRITER_H_
#define TOWLINE_SERVER_CORE_EVENTS_TOPIC_WRITER_H_

#include <cstdint>
#include <string>
#include <utility>

#include "absl/container/btree_set.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/core/base/context.h"
#include "server/core/base/notices.h"
#include "server/core/events/publishers.h"
#include "server/core/events/topic.h"
#include "server/core/events/topic_table.h"
#include "server/core/tasks/group_table.h"
#include "server/core/tasks/task_tables.h"

namespace towline::core {

// Every change to a topic and its rows: events are added, become visible, and are dropped.
//
// Changes gather in memory and become rows just before a transaction is cut: a page and at most a
// record for each topic, and one row for all publishers. Those that nobody waits for (notices, and
// what retention drops) ride with the next transaction, and ask for one only if none comes soon.
class TopicWriter {
 public:
  // The row that holds the records::Horizon.
  static constexpr RowId kHorizonRow = 2;

  TopicWriter(Context& context, GroupTable& groups, TopicTable& table, Publishers& publishers)
      : context_(context), groups_(groups), table_(table), publishers_(publishers) {}

  // `request` must be valid. Returns the commit that the response must wait for.
  absl::StatusOr<Commit> Publish(const std::string& name_space, const v1::PublishRequest& request,
                                 v1::PublishResponse& response);
  void Publish(const Notice& notice);

  // Returns whether there was such a topic.
  bool Delete(const std::string& name_space, const std::string& name);

  // Deletes the topics that belong to a group.
  void DeleteOfGroup(const std::string& name_space, GroupId group);

  // The position after the topic's latest event. 0 if it keeps none.
  uint64_t EndPosition(const std::string& name_space, const std::string& name);

  // All that forgotten topics have lost.
  const records::Loss& forgotten() const { return horizon_.loss(); }

  // Returns a commit after which every change so far is durable.
  Commit Sync();

  // Turns changes into pages and rows if it is time to, and returns whether it did.
  bool Write();

  // Recovery, in the order of rows. False means that the row does not fit the others.
  void Restore(const records::Horizon& record) { horizon_ = record; }
  bool Restore(TopicId id, records::Topic record);
  bool Restore(RowId row, TopicId owner, const records::Events& record);
  void FinishRecovery(TaskNews& news);

 private:
  using Packets = google::protobuf::RepeatedPtrField<v1::Packet>;

  absl::Status Admit(const Topic* topic, const v1::PublishRequest& request, int first,
                     bool adds_publisher) const;
  Topic& Create(const std::string& name_space, const std::string& name, bool durable);
  void Configure(Topic& topic, const v1::TopicOptions& options);
  void Append(Topic& topic, const Packets& events, int first, const std::string& publisher);
  void ClosePage(Topic& topic);
  void Reveal(TopicId id, uint64_t end_number, uint64_t bytes);

  void Trim(Topic& topic);
  void Drop(Topic& topic, uint64_t count);
  void NoteLoss(Topic& topic, uint64_t end_position);
  void Forget(Topic& topic);

  void WriteSoon(const Topic& topic);
  void Write(Topic& topic);
  void Save(Topic& topic);
  void SaveHorizon();

  Context& context_;
  GroupTable& groups_;
  TopicTable& table_;
  Publishers& publishers_;
  records::Horizon horizon_;

  // Deleted topics stay for a while, to tell subscribers what they missed. Oldest first.
  absl::btree_set<std::pair<int64_t, TopicId>> deleted_;

  absl::btree_set<TopicId> unwritten_durable_;
  absl::btree_set<TopicId> unwritten_volatile_;
  Timers::Handle write_timer_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_EVENTS_TOPIC_WRITER_H_
