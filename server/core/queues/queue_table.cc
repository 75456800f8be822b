#include "server/core/queues/queue_table.h"

#include <algorithm>
#include <iterator>

#include "absl/functional/function_ref.h"
#include "common/limits.h"
#include "common/time.h"
#include "google/protobuf/io/coded_stream.h"
#include "server/core/validate/validate.h"

namespace towline::core {
namespace {

constexpr absl::string_view kDeadSuffix = ".dead";

v1::QueueOptions WithDefaults(const std::string& name, v1::QueueOptions options) {
  options.DiscardUnknownFields();
  if (!options.has_durable()) options.set_durable(true);
  if (options.max_items() == 0) options.set_max_items(kDefaultQueueItems);
  if (options.max_bytes() == 0) options.set_max_bytes(kDefaultQueueBytes);
  if (options.max_losses() == 0) options.set_max_losses(kDefaultMaxLosses);
  if (options.dead_letter_queue().empty()) {
    options.set_dead_letter_queue(
        absl::StrCat(name.substr(0, kMaxNameBytes - kDeadSuffix.size()), kDeadSuffix));
  }
  return options;
}

absl::Duration KeepOf(const Queue& queue, const Options& options) {
  return queue.options().has_keep() ? FromProto(queue.options().keep()) : options.default_keep;
}

// Visits the items of `range` that are not gone, in runs with one segment, holder and loss count.
void ForEachRun(Queue& queue, Range range, absl::FunctionRef<void(Segment&, Range)> visit) {
  auto entry = queue.segments.upper_bound(range.begin);
  if (entry != queue.segments.begin()) --entry;
  for (; entry != queue.segments.end() && entry->first < range.end; ++entry) {
    Segment& segment = entry->second;
    const uint64_t end = std::min(range.end, segment.end_number());
    for (Range run{std::max(range.begin, segment.first_number)}; run.begin < end;
         run.begin = run.end) {
      const Item first = segment.at(run.begin);
      run.end = run.begin + 1;
      while (run.end < end && segment.at(run.end).holder == first.holder &&
             segment.at(run.end).losses == first.losses) {
        ++run.end;
      }
      if (first.holder != kGone) visit(segment, run);
    }
  }
}

// See records::Fates.
uint32_t FateOf(const Item& item) { return item.holder == kGone ? 0 : 1 + item.losses; }

}  // namespace

uint64_t ItemBytes(const v1::Packet& item) {
  if (!IsPlain(item)) return item.ByteSizeLong() + item.blob().size_bytes();
  const size_t size = item.data().size();
  return size == 0 ? 0 : 1 + google::protobuf::io::CodedOutputStream::VarintSize64(size) + size;
}

Queue* QueueTable::Find(QueueId id) {
  const auto found = queues_.find(id);
  return found == queues_.end() ? nullptr : &found->second;
}

Queue* QueueTable::Find(const std::string& name_space, const std::string& name) const {
  const auto found = listing_.find({name_space, name});
  return found == listing_.end() ? nullptr : found->second;
}

absl::StatusOr<Queue*> QueueTable::Resolve(const std::string& name_space,
                                           const std::string& name) const {
  if (Queue* queue = Find(name_space, name)) return queue;
  return absl::NotFoundError(absl::StrCat("there is no queue `", name, "`"));
}

absl::StatusOr<Queue*> QueueTable::Open(const std::string& name_space, const std::string& name,
                                        const v1::QueueOptions& options) {
  if (Queue* queue = Find(name_space, name)) return queue;
  if (queues_.size() >= context_.options.max_queues) {
    return OverLimit("the coordinator", queues_.size() + 1, context_.options.max_queues, "queues");
  }
  const QueueId id = context_.journal.NewId();
  records::Queue record;
  record.set_name_space(name_space);
  record.set_name(name);
  *record.mutable_options() = WithDefaults(name, options);
  record.set_min_next_number(id);
  Queue& queue = Add(id, std::move(record));
  EditRecord(queue);
  return &queue;
}

Queue& QueueTable::Add(QueueId id, records::Queue record) {
  Queue& queue = queues_[id];
  queue.id = id;
  queue.record = std::move(record);
  queue.visible_number = queue.next_number = queue.record.min_next_number();
  listing_[{queue.record.name_space(), queue.record.name()}] = &queue;
  Use(queue);
  WatchIdleness(queue, context_.now + KeepOf(queue, context_.options));
  return queue;
}

void QueueTable::WatchIdleness(Queue& queue, absl::Time time) {
  queue.expiry = context_.timers.At(time, [this, id = queue.id] { agenda_.idle.push_back(id); });
}

bool QueueTable::Expired(Queue& queue) {
  if (queue.visits > 0 || (queue.live > 0 && !queue.options().has_keep())) Use(queue);
  const absl::Time end = queue.last_use_time + KeepOf(queue, context_.options);
  if (end > context_.now) WatchIdleness(queue, end);
  return end <= context_.now;
}

void QueueTable::Erase(Queue& queue) {
  for (const auto& [first_number, segment] : queue.segments) EraseRows(queue, segment);
  producers_.ForgetAll(queue);
  if (queue.durable()) context_.journal.Erase(queue.id);
  listing_.erase({queue.record.name_space(), queue.record.name()});
  queues_.erase(queues_.find(queue.id));
}

void QueueTable::Touch(Queue& queue) {
  (queue.durable() ? unwritten_durable_ : unwritten_volatile_).insert(queue.id);
  if (queue.durable()) queue.last_commit = context_.journal.Touch();
  agenda_.changed.insert(queue.id);
}

records::Queue& QueueTable::EditRecord(Queue& queue) {
  queue.record_changed = true;
  Touch(queue);
  return queue.record;
}

Segment& QueueTable::StartSegment(Queue& queue) {
  ClosePage(queue);
  Touch(queue);
  Segment& segment = queue.segments[queue.next_number];
  segment.row = context_.journal.NewId();
  segment.first_number = queue.next_number;
  return *(queue.open_segment = &segment);
}

void QueueTable::AddItem(Queue& queue, Segment& segment, uint32_t bytes) {
  queue.waiting.numbers.Add({segment.end_number(), segment.end_number() + 1});
  ++queue.waiting.count;
  queue.waiting.bytes += bytes + segment.blob_bytes;
  segment.items.push_back({.bytes = bytes});
  ++segment.live;
  ++queue.live;
  queue.next_number = std::max(queue.next_number, segment.end_number());
}

void QueueTable::Append(Queue& queue, const v1::Packet& item) {
  const bool fits = queue.open_segment != nullptr && !queue.open_page.full() && !item.has_blob();
  Segment& segment = fits ? *queue.open_segment : StartSegment(queue);
  // So a later queue, whose numbers begin at its id, has none of this one's.
  context_.journal.NewId();
  queue.open_page.AddInput(item);
  if (!item.has_blob()) return AddItem(queue, segment, ItemBytes(item));

  segment.blob = item.blob().sha256();
  segment.blob_bytes = item.blob().size_bytes();
  context_.blobs.AddUser(segment.blob);
  AddItem(queue, segment, item.ByteSizeLong());
  ClosePage(queue);
}

void QueueTable::AppendFailure(Queue& queue, const v1::Failure& failure) {
  Segment& segment = StartSegment(queue);
  segment.failure = true;
  queue.open_page.AddResult(nullptr, &failure);
  AddItem(queue, segment, failure.ByteSizeLong());
  ClosePage(queue);
}

uint64_t QueueTable::Move(Queue& queue, Range range, std::optional<Holder> from, Holder to) {
  uint64_t moved = 0;
  ForEachRun(queue, range, [&](Segment& segment, Range run) {
    if (from.has_value() && segment.at(run.begin).holder != *from) return;
    MoveRun(queue, segment, run, to);
    moved += run.size();
  });
  return moved;
}

uint64_t QueueTable::MoveAll(Queue& queue, Holder from, Holder to) {
  const Holding& holding = queue.HoldingOf(from);
  const uint64_t count = holding.count;
  while (holding.count > 0) Move(queue, holding.numbers.front(), from, to);
  return count;
}

void QueueTable::MoveRun(Queue& queue, Segment& segment, Range run, Holder to) {
  const Holder from = segment.at(run.begin).holder;
  uint64_t bytes = segment.blob_bytes;
  for (uint64_t number = run.begin; number < run.end; ++number) {
    bytes += segment.at(number).bytes;
    segment.at(number).holder = to;
  }
  Holding& source = queue.HoldingOf(from);
  source.numbers.Remove(run);
  source.count -= run.size();
  source.bytes -= bytes;
  if (source.count == 0 && from < kDoomed) queue.emptied.push_back(from);
  agenda_.changed.insert(queue.id);

  if (to == kGone) {
    segment.live -= run.size();
    queue.live -= run.size();
    queue.changed_segments.insert(segment.first_number);
    return Touch(queue);
  }
  Holding& target = queue.HoldingOf(to);
  target.numbers.Add(run);
  target.count += run.size();
  target.bytes += bytes;
}

void QueueTable::Lapse(Queue& queue, Holder consumer) {
  const Holding& holding = queue.HoldingOf(consumer);
  while (holding.count > 0) {
    ForEachRun(queue, holding.numbers.front(), [&](Segment& segment, Range run) {
      SetLosses(queue, segment, run, segment.at(run.begin).losses + 1);
      queue.changed_segments.insert(segment.first_number);
      Touch(queue);
      queue.gap_commit = queue.last_commit;
    });
  }
}

void QueueTable::SetLosses(Queue& queue, Segment& segment, Range run, uint32_t losses) {
  const uint32_t limit = queue.options().max_losses();
  for (uint64_t number = run.begin; number < run.end; ++number) {
    segment.at(number).losses = std::min(losses, limit);
  }
  MoveRun(queue, segment, run, losses >= limit ? kDoomed : kWaiting);
}

uint64_t QueueTable::CountLive(Queue& queue, Range range) {
  uint64_t count = 0;
  ForEachRun(queue, range, [&count](Segment& /*segment*/, Range run) { count += run.size(); });
  return count;
}

void QueueTable::ClosePage(Queue& queue) {
  const Segment* segment = std::exchange(queue.open_segment, nullptr);
  if (segment == nullptr) return;
  Page page = std::exchange(queue.open_page, {}).Build();
  std::optional<Commit> commit;
  if (queue.durable()) {
    records::Record record;
    records::Items& stored = *record.mutable_items();
    stored.set_first_number(segment->first_number);
    for (const Item& item : segment->items) stored.add_bytes(item.bytes);
    stored.set_failure(segment->failure);
    stored.set_blob(segment->blob);
    stored.set_blob_bytes(segment->blob_bytes);
    commit = context_.journal.Put(segment->row, queue.id, record, page.bytes());
  }
  context_.pages.Add(segment->row, std::move(page), commit);
  context_.journal.After(commit.value_or(0), [this, id = queue.id, end = segment->end_number()] {
    if (Queue* queue = Find(id)) queue->visible_number = end;
    agenda_.changed.insert(id);
  });
}

bool QueueTable::Write() {
  if (context_.journal.due()) {
    unwritten_volatile_.merge(unwritten_durable_);
    unwritten_durable_.clear();
  }
  const absl::btree_set<QueueId> ids = std::exchange(unwritten_volatile_, {});
  for (const QueueId id : ids) {
    if (Queue* queue = Find(id)) Write(*queue);
  }
  return !ids.empty();
}

void QueueTable::Write(Queue& queue) {
  ClosePage(queue);
  for (const uint64_t first_number : std::exchange(queue.changed_segments, {})) {
    Segment& segment = queue.segments.at(first_number);
    if (segment.live > 0) {
      SaveFates(queue, segment);
      continue;
    }
    // Otherwise the next number follows from the last segment.
    if (segment.end_number() == queue.next_number) queue.record_changed = true;
    EraseRows(queue, segment);
    queue.segments.erase(first_number);
  }
  producers_.Write(queue);
  if (std::exchange(queue.record_changed, false) && queue.durable()) {
    queue.record.set_min_next_number(queue.next_number);
    records::Record record;
    *record.mutable_queue() = queue.record;
    context_.journal.Put(queue.id, queue.id, record);
  }
}

void QueueTable::SaveFates(const Queue& queue, Segment& segment) {
  if (!queue.durable()) return;
  records::Record record;
  records::Fates& stored = *record.mutable_fates();
  stored.set_first_number(segment.first_number);
  for (auto run = segment.items.begin(); run != segment.items.end();) {
    const uint32_t fate = FateOf(*run);
    const auto end = std::find_if(run, segment.items.end(),
                                  [fate](const Item& item) { return FateOf(item) != fate; });
    stored.add_lengths(end - run);
    stored.add_fates(fate);
    run = end;
  }
  if (segment.fates_row == 0) segment.fates_row = context_.journal.NewId();
  context_.journal.Put(segment.fates_row, queue.id, record);
}

void QueueTable::EraseRows(const Queue& queue, const Segment& segment) {
  if (queue.durable()) context_.journal.Erase(segment.row);
  if (segment.fates_row != 0) context_.journal.Erase(segment.fates_row);
  context_.pages.Erase(segment.row);
  if (!segment.blob.empty()) context_.blobs.RemoveUser(segment.blob);
}

bool QueueTable::Restore(QueueId id, records::Queue record) {
  if (!record.options().durable() || Find(record.name_space(), record.name())) return false;
  Add(id, std::move(record));
  return true;
}

bool QueueTable::Restore(RowId row, QueueId owner, const records::Items& record) {
  Queue* queue = Find(owner);
  if (queue == nullptr || record.bytes().empty() ||
      (!queue->segments.empty() &&
       record.first_number() < queue->segments.rbegin()->second.end_number())) {
    return false;
  }
  Segment& segment =
      queue->segments[record.first_number()] = {.row = row,
                                                .first_number = record.first_number(),
                                                .failure = record.failure(),
                                                .blob = record.blob(),
                                                .blob_bytes = record.blob_bytes()};
  if (!segment.blob.empty()) context_.blobs.AddUser(segment.blob);
  segment.items.reserve(record.bytes_size());
  for (const uint32_t bytes : record.bytes()) AddItem(*queue, segment, bytes);
  queue->visible_number = queue->next_number;
  return true;
}

bool QueueTable::Restore(RowId row, QueueId owner, const records::Fates& record) {
  Queue* queue = Find(owner);
  if (queue == nullptr || !queue->segments.contains(record.first_number()) ||
      record.lengths_size() != record.fates_size()) {
    return false;
  }
  Segment& segment = queue->segments.at(record.first_number());
  if (std::exchange(segment.fates_row, row) != 0) return false;
  Range run{.end = segment.first_number};
  for (int i = 0; i < record.fates_size(); ++i) {
    run = {run.end, run.end + record.lengths(i)};
    if (run.size() == 0 || run.end > segment.end_number()) return false;
    if (record.fates(i) == 0) {
      MoveRun(*queue, segment, run, kGone);
    } else {
      SetLosses(*queue, segment, run, record.fates(i) - 1);
    }
  }
  queue->changed_segments.clear();
  return run.end == segment.end_number();
}

}  // namespace towline::core
