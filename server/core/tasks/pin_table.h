#ifndef TOWLINE_SERVER_CORE_TASKS_PIN_TABLE_H_
#define TOWLINE_SERVER_CORE_TASKS_PIN_TABLE_H_

#include <algorithm>
#include <cstdint>
#include <string>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "absl/container/node_hash_map.h"
#include "server/core/base/hash.h"
#include "server/core/tasks/group.h"

namespace towline::core {

inline PinKey PinKeyOf(const std::string& name_space, const std::string& worker,
                       uint64_t incarnation) {
  return Hash(name_space, Hash(worker, incarnation)) | 1;
}

// The tasks that are pinned to one incarnation of a worker, and that it has yet to get.
struct PinLine {
  std::string name_space;
  v1::WorkerRef worker;

  // By the row of their chunk, which is the order of acceptance: where in the chunk to look next.
  absl::btree_map<RowId, TaskKey> chunks;

  Gathered gathered;
};

// Owns the lines of pinned tasks, and finds them.
class PinTable {
 public:
  bool empty() const { return lines_.empty(); }

  // Null if there is none.
  PinLine* Find(PinKey key) {
    const auto found = lines_.find(key);
    return found == lines_.end() ? nullptr : &found->second;
  }

  // Gives a pinned task, and those after it in its chunk, their place in line.
  void Add(const TaskHandle& task) {
    const Spec& spec = *task.chunk->spec;
    const auto [entry, is_new] = lines_.try_emplace(spec.pin_key);
    PinLine& line = entry->second;
    if (is_new) line = {.name_space = task.group->record.name_space(), .worker = spec.pin};
    TaskKey& next = line.chunks.try_emplace(task.chunk->row, task.key()).first->second;
    next.index = std::min(next.index, task.index);
    Touch(spec.pin_key);
  }

  void Erase(PinKey key) { lines_.erase(key); }

  // Notes that a line has changed, or that its worker is gone.
  void Touch(PinKey key) { touched_.insert(key); }
  absl::btree_set<PinKey>& touched() { return touched_; }

 private:
  absl::node_hash_map<PinKey, PinLine> lines_;
  absl::btree_set<PinKey> touched_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_TASKS_PIN_TABLE_H_
