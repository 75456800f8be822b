#include "worker/backlog.h"

#include <utility>

namespace towline::internal {

void Claim::AddTo(v1::Hello& hello) const {
  v1::Claim& claim = *hello.add_claims();
  claim.set_attempt_id(attempt_id);
  claim.set_group_id(group_id);
  claim.set_index(index);
  claim.set_generation(generation);
  claim.set_earlier_attempts(earlier_attempts);
}

Claim ClaimOf(const Delivery& delivery, const v1::Assignment& assignment) {
  return {.attempt_id = assignment.attempt_id(),
          .group_id = delivery.batch->group_id(),
          .index = assignment.index(),
          .generation = assignment.generation(),
          .earlier_attempts = assignment.earlier_attempts()};
}

bool Backlog::HasMoreThan(size_t count) const {
  size_t seen = 0;
  for (const Entry& entry : entries_) {
    seen += entry.end - entry.next;
    if (seen > count) return true;
  }
  return false;
}

void Backlog::Add(std::shared_ptr<const Delivery> delivery) {
  const int count = delivery->batch->tasks_size();
  if (count > 0) entries_.push_back({std::move(delivery), 0, count});
}

Task Backlog::Take() {
  Entry& entry = entries_.front();
  Task task = {entry.delivery, entry.delivery->batch->mutable_tasks(entry.next)};
  if (++entry.next == entry.end) entries_.pop_front();
  return task;
}

void Backlog::Remove(absl::FunctionRef<bool(uint64_t)> unwanted, std::vector<uint64_t>& removed) {
  for (Entry& entry : entries_) {
    // Only pointers move, so the batch's running tasks are not disturbed.
    auto& tasks = *entry.delivery->batch->mutable_tasks();
    int kept_end = entry.next;
    for (int i = entry.next; i < entry.end; ++i) {
      if (unwanted(tasks[i].attempt_id())) {
        removed.push_back(tasks[i].attempt_id());
      } else {
        tasks.SwapElements(i, kept_end++);
      }
    }
    entry.end = kept_end;
  }
  std::erase_if(entries_, [](const Entry& entry) { return entry.next == entry.end; });
}

void Backlog::RemoveUnpinned(std::vector<uint64_t>& removed) {
  std::erase_if(entries_, [&removed](const Entry& entry) {
    const v1::Batch& batch = *entry.delivery->batch;
    if (batch.pinned()) return false;
    for (int i = entry.next; i < entry.end; ++i) removed.push_back(batch.tasks(i).attempt_id());
    return true;
  });
}

void Backlog::AddClaims(v1::Hello& hello) const {
  for (const Entry& entry : entries_) {
    for (int i = entry.next; i < entry.end; ++i) {
      ClaimOf(*entry.delivery, entry.delivery->batch->tasks(i)).AddTo(hello);
    }
  }
}

}  // namespace towline::internal
