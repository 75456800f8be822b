#include "server/core/events/topic_writer.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "absl/strings/match.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/time.h"
#include "server/core/validate/validate.h"

namespace towline::core {
namespace {

constexpr absl::Duration kDefaultAge = absl::Hours(24);
constexpr uint64_t kDefaultBytes = 64 * kMiB;
constexpr uint64_t kNoticeBytes = 4 * kMiB;

// What a batch takes in memory, and an event in its page, beside the packets.
constexpr uint64_t kKeptBatchBytes = 256;
constexpr uint64_t kKeptEventBytes = 5;

// How long an empty topic is remembered, and so how long a cursor is good.
constexpr absl::Duration kTopicMemory = absl::Hours(7 * 24);

// How long a change that nobody waits for waits for a transaction to ride with.
constexpr absl::Duration kWriteDelay = absl::Milliseconds(20);

v1::TopicOptions WithDefaults(const std::string& topic, const v1::TopicOptions& given,
                              bool durable) {
  v1::TopicOptions options;
  options.set_durable(durable);
  options.set_keep_latest(given.keep_latest());
  if (given.keep_latest()) return options;
  const absl::Duration age = GroupOfTopic(topic).has_value() ? kLongestDuration : kDefaultAge;
  ToProto(given.has_max_age() ? FromProto(given.max_age()) : age, options.mutable_max_age());
  options.set_max_bytes(given.max_bytes() == 0 ? kDefaultBytes : given.max_bytes());
  options.set_max_events(given.max_events());
  return options;
}

uint64_t BytesOf(const v1::Packet& event) {
  if (IsPlain(event)) return kKeptEventBytes + event.data().size();
  return kKeptEventBytes + event.ByteSizeLong() + event.blob().size_bytes();
}

bool Exists(const Topic* topic) { return topic != nullptr && !topic->record.deleted(); }

// How many events of the first batch, which must be visible, are over the topic's limits.
uint64_t Excess(const Topic& topic, absl::Time now) {
  const v1::TopicOptions& options = topic.record.options();
  const Batch& first = topic.batches.front();
  const uint64_t kept = topic.visible_number - first.number;
  if (options.keep_latest()) return std::min<uint64_t>(kept - 1, first.count);
  if (first.time + FromProto(options.max_age()) <= now ||
      (topic.visible_bytes > options.max_bytes() && kept > first.count)) {
    return first.count;
  }
  if (options.max_events() == 0 || kept <= options.max_events()) return 0;
  return std::min<uint64_t>(kept - options.max_events(), first.count);
}

}  // namespace

absl::StatusOr<Commit> TopicWriter::Publish(const std::string& name_space,
                                            const v1::PublishRequest& request,
                                            v1::PublishResponse& response) {
  const Packets& events = request.events();
  const bool sequenced = request.first_sequence() != 0 && !events.empty();
  const uint64_t last_sequence = request.first_sequence() + events.size() - 1;
  const Publishers::Key key = sequenced ? Publishers::KeyOf(name_space, request) : 0;
  const Publishers::Mark* mark = sequenced ? publishers_.Find(key) : nullptr;
  if (mark != nullptr && mark->sequence >= last_sequence) {
    response.set_repeats(events.size());
    if (mark->sequence == last_sequence) response.set_last_number(mark->number);
    response.set_position(mark->position);
    return context_.journal.latest();
  }
  const int repeats = mark == nullptr || mark->sequence < request.first_sequence()
                          ? 0
                          : static_cast<int>(mark->sequence - request.first_sequence() + 1);

  Topic* topic = table_.Find(name_space, request.topic());
  TOWLINE_RETURN_IF_ERROR(Admit(topic, request, repeats, sequenced && mark == nullptr));
  const v1::TopicOptions& options = request.options();
  if (!Exists(topic)) {
    bool durable = !options.has_durable() || options.durable();
    if (const std::optional<GroupId> id = GroupOfTopic(request.topic())) {
      v1::GroupRef ref;
      ref.set_id(*id);
      TOWLINE_ASSIGN_OR_RETURN(const Group* group, groups_.Resolve(name_space, ref));
      durable = durable && group->durable;
    }
    topic = &Create(name_space, request.topic(), durable);
    Configure(*topic, options);
  } else if (request.has_options()) {
    Configure(*topic, options);
  }
  if (events.empty()) return topic->options_commit;

  Append(*topic, events, repeats, request.publisher());
  response.set_repeats(repeats);
  response.set_last_number(topic->next_number - 1);
  response.set_position(topic->batches.back().end_position());
  if (sequenced) {
    publishers_.Advance(key, {last_sequence, response.last_number(), response.position()},
                        topic->durable());
  }
  return topic->durable() ? context_.journal.Touch() : topic->options_commit;
}

absl::Status TopicWriter::Admit(const Topic* topic, const v1::PublishRequest& request, int first,
                                bool adds_publisher) const {
  const Options& limits = context_.options;
  if (const size_t count = table_.size() - deleted_.size();
      !Exists(topic) && count >= limits.max_topics) {
    return OverLimit("the coordinator", count + 1, limits.max_topics, "topics");
  }
  if (adds_publisher && publishers_.size() >= limits.max_publishers) {
    return OverLimit("the coordinator", publishers_.size() + 1, limits.max_publishers,
                     "publishers of the last ten minutes");
  }
  for (int i = first; i < request.events_size(); ++i) {
    TOWLINE_RETURN_IF_ERROR(context_.blobs.CheckPresent(request.events(i)));
  }
  return absl::OkStatus();
}

void TopicWriter::Publish(const Notice& notice) {
  Topic* topic = table_.Find(notice.name_space, notice.topic);
  if (topic == nullptr) {
    topic = &Create(notice.name_space, notice.topic, /*durable=*/true);
    topic->record.mutable_options()->set_max_bytes(kNoticeBytes);
  }
  Packets events;
  v1::Packet& event = *events.Add();
  event.set_data(notice.json);
  event.set_type("application/json");
  Append(*topic, events, 0, /*publisher=*/"");
}

Topic& TopicWriter::Create(const std::string& name_space, const std::string& name, bool durable) {
  Topic* topic = table_.Find(name_space, name);
  if (topic == nullptr) {
    records::Topic record;
    record.set_name_space(name_space);
    record.set_name(name);
    record.set_first_number(horizon_.first_number());
    topic = &table_.Add(context_.journal.NewId(), std::move(record));
  }
  deleted_.erase({topic->record.use_micros(), topic->id});
  topic->record.set_deleted(false);
  topic->record.clear_options();
  *topic->record.mutable_options() = WithDefaults(name, {}, durable);
  topic->changed = true;
  return *topic;
}

void TopicWriter::Configure(Topic& topic, const v1::TopicOptions& options) {
  // A publisher may send the same options with every call.
  v1::TopicOptions complete = WithDefaults(topic.record.name(), options, topic.durable());
  const bool is_new = topic.changed && topic.batches.empty();
  if (is_new || complete.SerializeAsString() != topic.record.options().SerializeAsString()) {
    *topic.record.mutable_options() = std::move(complete);
    topic.record.set_use_micros(absl::ToUnixMicros(context_.now));
    Save(topic);
    topic.options_commit = context_.journal.latest();
    Trim(topic);
  }
}

void TopicWriter::Append(Topic& topic, const Packets& events, int first,
                         const std::string& publisher) {
  topic.expiry.Cancel();  // Until the events are revealed.
  uint64_t position = context_.journal.NewIds(events.size() - first);
  TopicTable::OnAppended(topic, position);
  for (auto event = events.begin() + first; event != events.end();) {
    if (topic.open_page.full()) ClosePage(topic);
    if (topic.open_row == 0) topic.open_row = context_.journal.NewId();
    Batch batch{.position = position,
                .number = topic.next_number,
                .offset = static_cast<uint32_t>(topic.open_page.size()),
                .row = topic.open_row,
                .bytes = kKeptBatchBytes,
                .time = absl::FromUnixMicros(absl::ToUnixMicros(context_.now)),  // As stored.
                .publisher = publisher,
                .blob = event->blob().sha256()};
    if (!batch.blob.empty()) context_.blobs.AddUser(batch.blob);
    do {
      topic.open_page.AddInput(*event);
      batch.bytes += BytesOf(*event);
      ++batch.count;
    } while (++event != events.end() && batch.blob.empty() && !event->has_blob() &&
             !topic.open_page.full());
    position += batch.count;
    topic.next_number += batch.count;
    topic.batches.push_back(std::move(batch));
  }
  WriteSoon(topic);
}

void TopicWriter::ClosePage(Topic& topic) {
  const RowId row = std::exchange(topic.open_row, 0);
  if (row == 0) return;
  Page page = std::exchange(topic.open_page, {}).Build();
  const auto first = std::ranges::lower_bound(topic.batches, row, {}, &Batch::row);
  records::Record record;
  record.mutable_events()->set_first_number(first->number);
  uint64_t bytes = 0;
  for (auto batch = first; batch != topic.batches.end(); ++batch) {
    batch->page_size = page.size();
    bytes += batch->bytes;
    if (!topic.durable()) continue;
    records::Events::Batch& stored = *record.mutable_events()->add_batches();
    stored.set_position(batch->position);
    stored.set_count(batch->count);
    stored.set_bytes(batch->bytes);
    stored.set_time_micros(absl::ToUnixMicros(batch->time));
    stored.set_publisher(batch->publisher);
    stored.set_blob(batch->blob);
  }
  std::optional<Commit> commit;
  if (topic.durable()) commit = context_.journal.Put(row, topic.id, record, page.bytes());
  context_.pages.Add(row, std::move(page), commit);
  context_.journal.After(
      commit.value_or(topic.options_commit),
      [this, id = topic.id, end = topic.next_number, bytes] { Reveal(id, end, bytes); });
}

void TopicWriter::Reveal(TopicId id, uint64_t end_number, uint64_t bytes) {
  Topic* topic = table_.Find(id);
  if (topic == nullptr || end_number <= topic->visible_number) return;  // It was deleted.
  topic->visible_number = end_number;
  topic->visible_bytes += bytes;
  Trim(*topic);
  table_.WakeWatchers(*topic);
}

// Applies the topic's limits, and sets the timer for when time will have changed something.
void TopicWriter::Trim(Topic& topic) {
  while (!topic.batches.empty() && topic.Visible(topic.batches.front())) {
    const uint64_t excess = Excess(topic, context_.now);
    if (excess == 0) break;
    Drop(topic, excess);
  }
  const v1::TopicOptions& options = topic.record.options();
  if (topic.batches.empty()) {
    topic.expiry =
        context_.timers.At(absl::FromUnixMicros(topic.record.use_micros()) + kTopicMemory,
                           [this, &topic] { Forget(topic); });
  } else if (options.keep_latest() || !topic.Visible(topic.batches.front())) {
    topic.expiry.Cancel();
  } else {
    topic.expiry = context_.timers.At(topic.batches.front().time + FromProto(options.max_age()),
                                      [this, &topic] { Trim(topic); });
  }
}

// Drops `count` events, which must be all in the first batch.
void TopicWriter::Drop(Topic& topic, uint64_t count) {
  Batch& first = topic.batches.front();
  const bool visible = topic.Visible(first);
  first.position += count;
  first.number += count;
  first.offset += count;
  first.count -= count;
  topic.record.set_first_number(first.number);
  NoteLoss(topic, first.position);
  if (topic.durable()) {
    topic.changed = true;
    WriteSoon(topic);
  }
  if (first.count > 0) return;

  if (visible) topic.visible_bytes -= first.bytes;
  if (first.offset == first.page_size) {
    context_.pages.Erase(first.row);
    if (topic.durable()) topic.dropped_rows.push_back(first.row);
  }
  if (!first.blob.empty() && topic.durable()) topic.dropped_blobs.push_back(first.blob);
  if (!first.blob.empty() && !topic.durable()) context_.blobs.RemoveUser(first.blob);
  topic.batches.pop_front();
}

void TopicWriter::NoteLoss(Topic& topic, uint64_t end_position) {
  topic.record.set_use_micros(absl::ToUnixMicros(context_.now));
  if (topic.record.options().keep_latest()) return;
  topic.record.mutable_loss()->set_end_position(end_position);
  topic.record.mutable_loss()->set_stamp(context_.journal.NewId());
}

bool TopicWriter::Delete(const std::string& name_space, const std::string& name) {
  Topic* topic = table_.Find(name_space, name);
  if (!Exists(topic)) return false;
  ClosePage(*topic);
  while (!topic->batches.empty()) Drop(*topic, topic->batches.front().count);
  topic->visible_number = topic->next_number;
  topic->record.set_deleted(true);
  topic->record.set_use_micros(absl::ToUnixMicros(context_.now));
  Save(*topic);
  Trim(*topic);
  table_.WakeWatchers(*topic);
  deleted_.insert({topic->record.use_micros(), topic->id});
  if (deleted_.size() > context_.options.max_topics) Forget(*table_.Find(deleted_.begin()->second));
  return true;
}

void TopicWriter::DeleteOfGroup(const std::string& name_space, GroupId group) {
  const std::string prefix = TopicPrefixOf(group);
  std::vector<std::string> names;
  for (auto entry = table_.listing().lower_bound({name_space, prefix});
       entry != table_.listing().end() && entry->first.first == name_space &&
       absl::StartsWith(entry->first.second, prefix);
       ++entry) {
    names.push_back(entry->first.second);
  }
  for (const std::string& name : names) Delete(name_space, name);
}

// Erases an empty topic. The horizon takes over what its record has guarded against.
void TopicWriter::Forget(Topic& topic) {
  Write(topic);
  const records::Loss& loss = topic.record.loss();
  records::Loss& all = *horizon_.mutable_loss();
  all.set_end_position(std::max(all.end_position(), loss.end_position()));
  all.set_stamp(std::max(all.stamp(), loss.stamp()));
  horizon_.set_first_number(std::max(horizon_.first_number(), topic.next_number));
  SaveHorizon();
  context_.journal.Erase(topic.id);
  deleted_.erase({topic.record.use_micros(), topic.id});
  table_.Erase(topic);
}

uint64_t TopicWriter::EndPosition(const std::string& name_space, const std::string& name) {
  const Topic* topic = table_.Find(name_space, name);
  return topic == nullptr || topic->batches.empty() ? 0 : topic->batches.back().end_position();
}

Commit TopicWriter::Sync() {
  return unwritten_durable_.empty() ? context_.journal.latest() : context_.journal.Touch();
}

void TopicWriter::WriteSoon(const Topic& topic) {
  (topic.durable() ? unwritten_durable_ : unwritten_volatile_).insert(topic.id);
  if (!topic.durable() || write_timer_.pending()) return;
  write_timer_ = context_.timers.At(context_.now + kWriteDelay, [this] { Sync(); });
}

bool TopicWriter::Write() {
  if (context_.journal.due()) {
    publishers_.Write();
    write_timer_.Cancel();
    unwritten_volatile_.merge(unwritten_durable_);
    unwritten_durable_.clear();
  }
  const absl::btree_set<TopicId> ids = std::exchange(unwritten_volatile_, {});
  for (const TopicId id : ids) {
    if (Topic* topic = table_.Find(id)) Write(*topic);
  }
  return !ids.empty();
}

void TopicWriter::Write(Topic& topic) {
  if (topic.changed) Save(topic);
  ClosePage(topic);
}

void TopicWriter::Save(Topic& topic) {
  topic.changed = false;
  records::Record record;
  records::Topic& stored = *record.mutable_topic() = topic.record;
  if (!topic.durable()) {
    stored.set_first_number(topic.next_number);
    stored.set_save_stamp(context_.journal.NewId());
  }
  context_.journal.Put(topic.id, topic.id, record);
  for (const RowId row : std::exchange(topic.dropped_rows, {})) context_.journal.Erase(row);
  for (const std::string& digest : std::exchange(topic.dropped_blobs, {})) {
    context_.blobs.RemoveUser(digest);
  }
}

void TopicWriter::SaveHorizon() {
  records::Record record;
  *record.mutable_horizon() = horizon_;
  context_.journal.Put(kHorizonRow, /*owner=*/0, record);
}

bool TopicWriter::Restore(TopicId id, records::Topic record) {
  if (record.first_number() == 0 || table_.Find(record.name_space(), record.name())) return false;
  if (record.deleted()) deleted_.insert({record.use_micros(), id});
  table_.Add(id, std::move(record));
  return true;
}

bool TopicWriter::Restore(RowId row, TopicId owner, const records::Events& record) {
  Topic* topic = table_.Find(owner);
  if (!Exists(topic) || !topic->durable()) return false;
  uint32_t page_size = 0;
  for (const records::Events::Batch& stored : record.batches()) page_size += stored.count();
  // Only the first page can begin with events that are dropped.
  if (record.first_number() > topic->next_number ||
      record.first_number() + page_size <= topic->next_number ||
      (record.first_number() < topic->next_number && !topic->batches.empty())) {
    return false;
  }
  uint64_t number = record.first_number();
  for (const records::Events::Batch& stored : record.batches()) {
    const uint64_t dropped = topic->next_number - number;
    number += stored.count();
    if (dropped >= stored.count()) continue;
    if (!topic->batches.empty() && stored.position() < topic->batches.back().end_position()) {
      return false;
    }
    topic->batches.push_back(
        {.position = stored.position() + dropped,
         .number = topic->next_number,
         .offset = static_cast<uint32_t>(topic->next_number - record.first_number()),
         .count = static_cast<uint32_t>(stored.count() - dropped),
         .page_size = page_size,
         .row = row,
         .bytes = stored.bytes(),
         .time = absl::FromUnixMicros(stored.time_micros()),
         .publisher = stored.publisher(),
         .blob = stored.blob()});
    if (!stored.blob().empty()) context_.blobs.AddUser(stored.blob());
    topic->visible_bytes += stored.bytes();
    topic->visible_number = topic->next_number = number;
  }
  return true;
}

void TopicWriter::FinishRecovery(TaskNews& news) {
  const uint64_t start = context_.journal.NewId();
  if (horizon_.first_number() == 0) {
    // A new store has lost all that any other had, as far as cursors are concerned.
    horizon_.set_first_number(1);
    horizon_.mutable_loss()->set_end_position(start);
    horizon_.mutable_loss()->set_stamp(start);
    SaveHorizon();
  }
  for (const auto& [name, topic] : table_.listing()) {
    if (Exists(topic) && !topic->durable()) {
      // Each event since the record was put has taken an id, so none had a number this high.
      topic->visible_number = topic->next_number += start - topic->record.save_stamp();
      topic->record.set_first_number(topic->next_number);
      NoteLoss(*topic, start);
      Save(*topic);
      // Its group may not have been durable either.
      if (const std::optional<GroupId> group = GroupOfTopic(name.second);
          group.has_value() && groups_.Find(*group) == nullptr) {
        news.released.emplace_back(name.first, *group);
      }
    }
    Trim(*topic);
  }
}

}  // namespace towline::core
