#include "server/core/tasks/retention.h"

#include <algorithm>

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
  group.record.set_released(true);
  group.expiry.Cancel();
  tasks_.groups.Unlist(group);
  ready_.RemoveGroup(group);
  tasks_.statistics.OnReleased(group);
  tasks_.agenda.changed.insert(group.id);
  tasks_.news.released.emplace_back(group.record.name_space(), group.id);
  WindUp(group);
  if (group.pins == 0) return Destroy(group);
  lifecycle_.Save(group);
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
}

void Retention::Consume(const TaskHandle& task) {
  if (task->consumed) return;
  task->consumed = true;
  if (++task.chunk->consumed == task.chunk->tasks.size()) {
    tasks_.agenda.spent_chunks.push_back(task.key());
  }
}

void Retention::Shed(TaskKey key) {
  const TaskHandle task = tasks_.groups.Find(key);
  if (!task) return;
  Group& group = *task.group;
  Chunk& chunk = *task.chunk;
  if (group.record.released()) {
    if (group.pins == 0) Destroy(group);
    return;
  }
  if (chunk.consumed < chunk.tasks.size() || chunk.pins > 0) return;

  v1::TaskCounts& forgotten = *group.record.mutable_forgotten();
  if (group.ended.failed() + group.ended.cancelled() == 0) {
    CountEnding(v1::FAILURE_REASON_UNSPECIFIED, static_cast<int>(chunk.tasks.size()), forgotten);
  } else {
    for (const Task& done : chunk.tasks) {
      CountEnding(group.ResultFrom(done.position).reason(), +1, forgotten);
    }
  }
  group.record.set_min_size(group.size);
  group.record.set_min_results(group.results);
  lifecycle_.Save(group);

  group.counts[static_cast<size_t>(Task::State::kDone)] -= chunk.tasks.size();
  for (const absl::uint128 hash : chunk.keys) group.index_of_key.erase(hash);
  for (const Task& done : chunk.tasks)
    lifecycle_.Leave(group, *group.ResultFrom(done.position).update);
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

void Retention::Destroy(Group& group) {
  EraseRow(context_, group, group.id);
  for (auto& [end_index, chunk] : group.chunks) Erase(group, chunk);
  for (const auto& [row, update] : group.updates) {
    EraseRow(context_, group, row);
    update->blobs.RemoveAll(context_.blobs);
  }
  if (group.open_update != nullptr) group.open_update->blobs.RemoveAll(context_.blobs);
  for (auto& [row, revision] : group.revisions) {
    EraseRow(context_, group, row);
    revision.blobs.RemoveAll(context_.blobs);
  }
  tasks_.groups.Erase(group.id);
}

}  // namespace towline::core
