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
  if (!IsPlain(spare)) spare.Clear();
  const uint32_t begin = place == 0 ? 0 : packed_ends[place - 1];
  std::string& data = *spare.mutable_data();
  data.clear();
  data.append(batch.packed_tasks().inputs().data().data() + begin, packed_ends[place] - begin);
  return spare;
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
  const int count = delivery->size();
  if (count == 0) return;
  const auto place = delivery->batch.overtakes() ? entries_.begin() : entries_.end();
  entries_.insert(place, {std::move(delivery), 0, count});
}

Task Backlog::Take() {
  Entry& entry = entries_.front();
  Task task = {entry.delivery, entry.next};
  if (++entry.next == entry.end) entries_.pop_front();
  return task;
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
      keep_until(i);
    }
    keep_until(entry.end);
  }
}

void Backlog::RemoveUnpinned(std::vector<uint64_t>& removed) {
  std::erase_if(entries_, [&removed](const Entry& entry) {
    if (entry.delivery->batch.pinned()) return false;
    for (int i = entry.next; i < entry.end; ++i) {
      removed.push_back(entry.delivery->ClaimAt(i).attempt_id);
    }
    return true;
  });
}

void Backlog::AddClaims(v1::Hello& hello) const {
  for (const Entry& entry : entries_) {
    for (int i = entry.next; i < entry.end; ++i) entry.delivery->ClaimAt(i).AddTo(hello);
  }
}

}  // namespace towline::internal
