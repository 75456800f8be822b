#include "server/core/tasks/retention.h"

#include <algorithm>
#include <utility>

namespace towline::core {

void Retention::Touch(Group& group) {
  group.last_use_time = context_.now;
  Review(group);
}

void Retention::Review(Group& group) {
  // Children end with their parent, and a named group not before its tasks.
  const bool expires = group.readers == 0 && !group.nested() && !group.record.released() &&
                       (group.anonymous() || group.unfinished() == 0);
  if (!expires) return group.expiry.Cancel();
  const absl::Time since = group.anonymous()
                               ? group.last_use_time
                               : std::max(group.last_use_time, group.last_result_time);
  group.expiry =
      context_.timers.At(since + absl::Microseconds(group.record.keep_micros()), [this, &group] {
        if (!group.anonymous()) tasks_.expired_names.Add(group, context_.now);
        Release(group);
      });
}

void Retention::Release(Group& group) {
  if (group.record.released()) return;
  // If a part of it stays, the chunks that go must not be in an open update.
  if (!group.pins.empty()) lifecycle_.CloseUpdate(group);
  group.record.set_released(true);
  group.expiry.Cancel();
  tasks_.groups.Unlist(group);
  ready_.RemoveGroup(group);
  tasks_.statistics.OnReleased(group);
  tasks_.agenda.changed.insert(group.id);
  tasks_.news.released.emplace_back(group.record.name_space(), group.id);
  WindUp(group);
  if (!group.pins.empty()) lifecycle_.Save(group);
  Trim(group);
}

void Retention::WindUp(Group& group) {
  requests_.OnGroupGone(group.id);
  tasks_.secrets.EraseAll(group);
  for (auto& [end_index, chunk] : group.chunks) {
    for (TaskHandle task{&group, &chunk, chunk.first_index}; chunk.unfinished > 0; ++task.index) {
      if (!task->finished()) lifecycle_.Withdraw(task);
    }
    dependencies_.Detach(chunk);
  }
  for (const auto& [index, waiting] : group.dependants) {
    tasks_.agenda.decided.push_back({group.id, index});
  }
  for (const auto& [index, guests] : group.guests) tasks_.pins.Touch(guests);
}

void Retention::Trim(Group& group) {
  if (group.pins.empty()) return Destroy(group);
  EraseRevisions(group);
  for (auto& [end_index, chunk] : group.chunks) {
    chunk.blobs.RemoveAll(context_.blobs);
    for (TaskHandle task{&group, &chunk, chunk.first_index}; task.index < end_index; ++task.index) {
      DropIfUnneeded(task);
    }
  }
}

void Retention::Consume(const TaskHandle& task) {
  task->consumed = true;
  DropIfUnneeded(task);
}

void Retention::EndHolds(Group& group, Range indices) {
  for (auto entry = group.chunks.upper_bound(indices.begin);
       entry != group.chunks.end() && entry->second.first_index < indices.end; ++entry) {
    auto& [end_index, chunk] = *entry;
    for (TaskHandle task{&group, &chunk, std::max(indices.begin, chunk.first_index)};
         task.index < std::min(indices.end, end_index); ++task.index) {
      task->held = false;
      DropIfUnneeded(task);
    }
  }
}

void Retention::DropIfUnneeded(const TaskHandle& task) {
  Group& group = *task.group;
  const bool unwanted = (task->consumed && !task->held) || group.record.released();
  if (!unwanted || task->dropped || (!group.pins.empty() && group.pins.contains(task.index)))
    return;
  task->dropped = true;
  if (task->state == Task::State::kDone) {
    const ResultHandle result = group.ResultFrom(task->position);
    if (!result.update->blobs.empty()) result.update->blobs.Remove(context_.blobs, result.offset);
  }
  if (++task.chunk->dropped == task.chunk->tasks.size()) {
    tasks_.agenda.spent_chunks.push_back(task.key());
  }
}

void Retention::Shed(TaskKey key) {
  const TaskHandle first = tasks_.groups.Find(key);
  if (!first) return;
  Group& group = *first.group;
  Chunk& chunk = *first.chunk;
  if (group.record.released() && group.pins.empty()) return Destroy(group);

  v1::TaskCounts& forgotten = *group.record.mutable_forgotten();
  const bool all_succeeded = group.ended.failed() + group.ended.cancelled() == 0;
  int succeeded = 0;
  for (TaskHandle task{&group, &chunk, chunk.first_index}; task.index < chunk.end_index();
       ++task.index) {
    --group.counts[static_cast<size_t>(task->state)];
    if (task->state == Task::State::kWithdrawn) {
      lifecycle_.MoveHistory(task, nullptr);
      continue;
    }
    const ResultHandle result = group.ResultFrom(task->position);
    if (all_succeeded) {
      ++succeeded;
    } else {
      CountEnding(result.reason(), +1, forgotten);
    }
    lifecycle_.Leave(group, *result.update);
  }
  CountEnding(v1::FAILURE_REASON_UNSPECIFIED, succeeded, forgotten);
  group.record.set_min_size(group.size);
  group.record.set_min_results(group.results);
  lifecycle_.Save(group);

  for (const absl::uint128 hash : chunk.keys) group.index_of_key.erase(hash);
  dependencies_.Detach(chunk);
  Erase(group, chunk);
  group.recent_chunk = nullptr;
  group.chunks.erase(chunk.end_index());
}

void Retention::Erase(Group& group, Chunk& chunk) {
  EraseRow(context_, group, chunk.row);
  tasks_.secrets.RemoveUser(group, chunk.secrets_row);
  chunk.blobs.RemoveAll(context_.blobs);
  tasks_.kept_tasks -= chunk.tasks.size();
}

void Retention::EraseRevisions(Group& group) {
  group.corrections.clear();
  for (auto& [row, revision] : std::exchange(group.revisions, {})) {
    EraseRow(context_, group, row);
    revision.blobs.RemoveAll(context_.blobs);
  }
}

void Retention::Destroy(Group& group) {
  EraseRow(context_, group, group.id);
  for (auto& [end_index, chunk] : group.chunks) Erase(group, chunk);
  for (const auto& [row, update] : group.updates) {
    EraseRow(context_, group, row);
    update->blobs.RemoveAll(context_.blobs);
  }
  if (group.open_update != nullptr) group.open_update->blobs.RemoveAll(context_.blobs);
  EraseRevisions(group);
  tasks_.groups.Erase(group.id);
}

}  // namespace towline::core
