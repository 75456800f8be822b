// The part of Lifecycle that writes and erases rows, and publishes results once they are durable.

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "server/core/tasks/lifecycle.h"

namespace towline::core {
namespace {

// Keeps the rows of a mass cancellation or retry to a size that is quick to write and read.
constexpr int kMaxHistoriesPerUpdate = 16384;

}  // namespace

void Lifecycle::Save(Group& group) {
  if (!group.durable) return;
  records::Record record;
  *record.mutable_group() = group.record;
  group.last_commit = context_.journal.Put(group.id, group.id, record);
}

void Lifecycle::RaiseBarrier(Group& group) {
  group.barrier_commit = group.last_commit;
  context_.journal.After(group.last_commit,
                         [this, id = group.id] { tasks_.agenda.changed.insert(id); });
}

// Leaves in the row only what tells a repeated Submit from a new one.
void Lifecycle::DropPage(Group& group, const Chunk& chunk) {
  context_.pages.Erase(chunk.row);
  if (!group.durable) return;
  records::Record record;
  records::Chunk& stored = *record.mutable_chunk();
  stored.set_first_index(chunk.first_index);
  stored.set_handler(chunk.spec->handler);
  stored.set_secrets_row(chunk.secrets_row);
  stored.set_held(true);
  for (const Task& task : chunk.tasks) stored.add_fingerprints(task.fingerprint);
  for (const absl::uint128 key : chunk.keys) {
    stored.add_key_hashes(absl::Uint128High64(key));
    stored.add_key_hashes(absl::Uint128Low64(key));
  }
  group.last_commit = context_.journal.Put(chunk.row, group.id, record);
}

void Lifecycle::DropResult(Group& group, ResultHandle result) {
  CountEnding(result.reason(), -1, group.ended);
  result.update->blobs.Remove(context_.blobs, result.offset);
  Leave(group, *result.update);
}

void Lifecycle::SaveHistory(const TaskHandle& task) {
  if (!task.group->durable) return;
  Update& update = OpenUpdate(*task.group);
  *update.record.add_histories() = task.group->HistoryOf(task.index);
  MoveHistory(task, &update);
  if (update.record.histories_size() >= kMaxHistoriesPerUpdate) CloseUpdate(*task.group);
}

void Lifecycle::MoveHistory(const TaskHandle& task, Update* update) {
  auto& updates = task.group->update_of_history;
  if (update == nullptr && updates.empty()) return;
  const auto earlier = updates.extract(task.index);
  if (update != nullptr) {
    updates[task.index] = update;
    ++update->users;
  }
  if (earlier) Leave(*task.group, *earlier.mapped());
}

Update& Lifecycle::OpenUpdate(Group& group) {
  if (group.open_update == nullptr) {
    group.open_update = std::make_unique<Update>();
    group.open_update->record.set_first_position(group.results);
    (group.durable ? open_durable_ : open_volatile_).insert(group.id);
    if (group.durable) group.last_commit = context_.journal.Touch();
  }
  return *group.open_update;
}

bool Lifecycle::CloseUpdates() {
  // A durable update stays open while the store is busy, so that it becomes one large row.
  if (context_.journal.idle()) open_volatile_.merge(open_durable_);
  const absl::btree_set<GroupId> ids = std::exchange(open_volatile_, {});
  for (const GroupId id : ids) {
    if (Group* group = tasks_.groups.Find(id)) CloseUpdate(*group);
  }
  return !ids.empty();
}

void Lifecycle::CloseUpdate(Group& group) {
  if (group.open_update == nullptr) return;
  std::unique_ptr<Update> update = std::move(group.open_update);
  update->row = context_.journal.NewId();
  update->record.set_time_micros(absl::ToUnixMicros(context_.now));
  tasks_.statistics.OnResults(group, update->record);
  Page page = std::exchange(group.open_page, {}).Build();

  std::optional<Commit> commit;
  if (group.durable) {
    records::Record record;
    record.mutable_update()->Swap(&update->record);
    commit = context_.journal.Put(update->row, group.id, record, page.bytes());
    record.mutable_update()->Swap(&update->record);
  }
  Update& closed = AddUpdate(group, std::move(update));
  if (page.size() == 0) return Leave(group, closed);
  context_.pages.Add(closed.row, std::move(page), commit);
  context_.journal.After(commit.value_or(0),
                         [this, id = group.id, end = group.results] { Publish(id, end); });
}

Update& Lifecycle::AddUpdate(Group& group, std::unique_ptr<Update> update) {
  records::Update& record = update->record;
  google::protobuf::RepeatedPtrField<records::History>().Swap(record.mutable_histories());
  google::protobuf::RepeatedPtrField<std::string>().Swap(record.mutable_blobs());
  if (!record.indices().empty()) {
    group.log[update->end_position()] = update.get();
    group.last_result_time = absl::FromUnixMicros(record.time_micros());
  }
  const RowId row = update->row;
  return *(group.updates[row] = std::move(update));
}

void Lifecycle::Erase(Group& group, Update& update) {
  if (update.page_size() > 0) {
    group.log.erase(update.end_position());
    if (group.record.min_results() < update.end_position()) {
      group.record.set_min_results(group.results);
      Save(group);
    }
  }
  EraseRow(context_, group, update.row);
  update.blobs.RemoveAll(context_.blobs);
  group.recent_update = nullptr;
  group.updates.erase(group.updates.find(update.row));
}

void Lifecycle::Publish(GroupId id, uint64_t end_position) {
  Group* group = tasks_.groups.Find(id);
  if (group == nullptr) return;
  Update& update = *group->ResultFrom(std::exchange(group->published_results, end_position)).update;
  tasks_.agenda.changed.insert(id);
  if (!group->dependants.empty()) {
    for (const uint64_t index : update.record.indices()) {
      if (group->dependants.contains(index)) tasks_.agenda.decided.push_back({id, index});
    }
  }
  if (!group->guests.empty()) {
    for (const uint64_t index : update.record.indices()) {
      if (const auto guests = group->guests.extract(index)) tasks_.pins.Touch(guests.mapped());
    }
  }
  Leave(*group, update);
}

}  // namespace towline::core
