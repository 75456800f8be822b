#include "worker/runtime/backlog.h"

#include <numeric>
#include <utility>

#include "common/pack.h"

namespace towline::internal {

void Claim::AddTo(v1::Hello& hello) const {
  v1::Claim& claim = *hello.add_claims();
  claim.set_attempt_id(attempt_id);
  claim.set_group_id(group_id);
  claim.set_index(index);
  claim.set_generation(generation);
  claim.set_earlier_attempts(earlier_attempts);
}

Delivery::Delivery(std::shared_ptr<const Boxed<v1::WorkResponse>> message, v1::Batch& batch)
    : message(std::move(message)),
      batch(batch),
      packed_ends(batch.packed_tasks().inputs().sizes_size()) {
  const auto& sizes = batch.packed_tasks().inputs().sizes();
  std::partial_sum(sizes.begin(), sizes.end(), packed_ends.begin());
}

Claim Delivery::ClaimAt(int place) const {
  if (place < packed_size()) {
    const v1::PackedTasks& tasks = batch.packed_tasks();
    return {.attempt_id = tasks.first_attempt_id() + place,
            .group_id = batch.group_id(),
            .index = tasks.first_index() + place};
  }
  const v1::Assignment& assignment = batch.tasks(place - packed_size());
  return {.attempt_id = assignment.attempt_id(),
          .group_id = batch.group_id(),
          .index = assignment.index(),
          .generation = assignment.generation(),
          .earlier_attempts = assignment.earlier_attempts()};
}

Packet& Delivery::InputAt(int place, Packet& spare) const {
  if (place >= packed_size()) return *batch.mutable_tasks(place - packed_size())->mutable_input();
  const v1::Pack& pack = batch.packed_tasks().inputs();
  if (!IsBare(spare)) spare.Clear();
  if (spare.type() != pack.type()) spare.set_type(pack.type());
  const uint32_t begin = place == 0 ? 0 : packed_ends[place - 1];
  std::string& data = *spare.mutable_data();
  data.clear();
  data.append(pack.data().data() + PackOffset(pack) + begin, packed_ends[place] - begin);
  return spare;
}

bool Delivery::IsLike(const Delivery& other) const {
  const auto task_of = [](const v1::Dependency& dependency) {
    return std::pair(dependency.task().group_id(), dependency.task().index());
  };
  return handler == other.handler && batch.group_id() == other.batch.group_id() &&
         shared == other.shared && timeout == other.timeout && batch.resources().empty() &&
         other.batch.resources().empty() &&
         std::ranges::equal(batch.dependencies(), other.batch.dependencies(), {}, task_of, task_of);
}

void Backlog::Add(std::shared_ptr<const Delivery> delivery) {
  const int count = delivery->size();
  if (count == 0) return;
  const auto place = delivery->batch.overtakes() ? entries_.begin() : entries_.end();
  entries_.insert(place, {std::move(delivery), 0, count});
  size_ += count;
}

Task Backlog::Take() {
  Entry& entry = entries_.front();
  Task task = {entry.delivery, entry.next};
  if (++entry.next == entry.end) entries_.pop_front();
  --size_;
  return task;
}

void Backlog::PutBack(Task task) {
  if (!empty() && entries_.front().delivery == task.delivery &&
      entries_.front().next == task.place + 1) {
    --entries_.front().next;
  } else {
    entries_.push_front({std::move(task.delivery), task.place, task.place + 1});
  }
  ++size_;
}

void Backlog::Remove(absl::FunctionRef<bool(uint64_t)> unwanted, std::vector<uint64_t>& removed) {
  for (const Entry& entry : std::exchange(entries_, {})) {
    int first_kept = entry.next;
    const auto keep_until = [&](int end) {
      if (first_kept < end) entries_.push_back({entry.delivery, first_kept, end});
      first_kept = end + 1;
    };
    for (int i = entry.next; i < entry.end; ++i) {
      const uint64_t id = entry.delivery->ClaimAt(i).attempt_id;
      if (!unwanted(id)) continue;
      removed.push_back(id);
      --size_;
      keep_until(i);
    }
    keep_until(entry.end);
  }
}

void Backlog::RemoveUnpinned(std::vector<uint64_t>& removed) {
  std::erase_if(entries_, [&](const Entry& entry) {
    if (entry.delivery->batch.pinned()) return false;
    for (int i = entry.next; i < entry.end; ++i) {
      removed.push_back(entry.delivery->ClaimAt(i).attempt_id);
    }
    size_ -= entry.end - entry.next;
    return true;
  });
}

void Backlog::RemoveLast(size_t count, std::vector<uint64_t>& removed) {
  for (; count > 0 && !empty() && !entries_.back().delivery->batch.pinned(); --count, --size_) {
    Entry& entry = entries_.back();
    removed.push_back(entry.delivery->ClaimAt(--entry.end).attempt_id);
    if (entry.next == entry.end) entries_.pop_back();
  }
}

void Backlog::AddClaims(v1::Hello& hello) const {
  for (const Entry& entry : entries_) {
    for (int i = entry.next; i < entry.end; ++i) entry.delivery->ClaimAt(i).AddTo(hello);
  }
}

}  // namespace towline::internal
