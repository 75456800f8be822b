#ifndef TOWLINE_SERVER_CORE_WORKERS_ATTEMPT_TABLE_H_
#define TOWLINE_SERVER_CORE_WORKERS_ATTEMPT_TABLE_H_

#include <cstddef>
#include <cstdint>

#include "absl/container/btree_map.h"
#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "server/core/tasks/group.h"

namespace towline::core {

// How much of a worker an attempt takes up. A long task weighs a whole slot, and a short one its
// share of the work that a slot should have at hand.
using Weight = int64_t;
inline constexpr Weight kSlotWeight = 8192;

// One attempt, or `count` that are alike: their ids are consecutive, and so are their tasks, which
// are of one chunk.
struct Attempt {
  AttemptId end_id() const { return id + count; }

  AttemptId id = 0;
  TaskKey task;
  uint32_t count = 1;
  int32_t weight = kSlotWeight;  // Of each.
  Line* line = nullptr;          // Null for a claim on a task that is gone.
  absl::Time send_time;
  bool went_to_idle_slot = false;

  // These are set only where `count` is 1.
  bool parked = false;
  uint8_t depth = 0;       // Of its group, while it is parked.
  bool retracted = false;  // Asked back, but not yet returned.
  bool abandoned = false;  // Its task has moved on, but it keeps its slot until it ends.
};

// The attempts that one worker holds. A batch stays one entry for as long as its attempts end in
// order and none is singled out. Every change invalidates pointers to entries.
class AttemptTable {
 public:
  // How many attempts, not entries.
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }

  // None of the ids may be in the table.
  void Add(const Attempt& attempts);

  // Returns the entry that has `id`, or null.
  const Attempt* Find(AttemptId id) const;

  // Returns the entry with the greatest ids below `end_id`, or null.
  const Attempt* FindBefore(AttemptId end_id) const;

  // Gives the attempt an entry of its own, and returns that. Null if it is not in the table.
  Attempt* SingleOut(AttemptId id);

  // Removes and returns `count` attempts from `id` on, which must be in one entry.
  Attempt Take(AttemptId id, uint32_t count);

  // Visits the attempts one by one, oldest first, until `visit` returns false.
  void ForEach(absl::FunctionRef<bool(const Attempt&)> visit) const;

 private:
  absl::btree_map<AttemptId, Attempt> entries_;  // By the last id, which a shrinking front keeps.
  size_t size_ = 0;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_WORKERS_ATTEMPT_TABLE_H_
