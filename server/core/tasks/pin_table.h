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

inline PinKey PinKeyOf(const std::string& name_space, const v1::WorkerRef& worker) {
  uint64_t hash = worker.incarnation();
  if (worker.has_host()) hash = Hash(worker.host().group_id(), Hash(worker.host().index(), hash));
  return Hash(name_space, Hash(worker.name(), hash)) | 1;
}

// The tasks that are pinned to one incarnation of a worker, and that it has yet to get. A hosted
// worker has a line even while there are none.
struct PinLine {
  std::string name_space;
  v1::WorkerRef worker;

  // By the row of their chunk, which is the order of acceptance: where in the chunk to look next.
  absl::btree_map<RowId, TaskKey> chunks;

  Gathered gathered;

  // How the host of its worker has ended, for the failures of its tasks. Empty until it has.
  std::string end_of_host;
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

  // Makes the line if there is none, and touches it.
  PinLine& Open(PinKey key, const std::string& name_space, const v1::WorkerRef& worker) {
    const auto [entry, is_new] = lines_.try_emplace(key);
    if (is_new) entry->second = {.name_space = name_space, .worker = worker};
    Touch(key);
    return entry->second;
  }

  // Gives a pinned task, and those after it in its chunk, their place in line.
  void Add(const TaskHandle& task) {
    const Spec& spec = *task.chunk->spec;
    PinLine& line = Open(spec.pin_key, task.group->record.name_space(), spec.pin);
    TaskKey& next = line.chunks.try_emplace(task.chunk->row, task.key()).first->second;
    next.index = std::min(next.index, task.index);
  }

  void Erase(PinKey key) { lines_.erase(key); }

  // Notes that a line has changed, or that its worker or that one's host is gone.
  void Touch(PinKey key) { touched_.insert(key); }
  void Touch(const absl::btree_set<PinKey>& keys) { touched_.insert(keys.begin(), keys.end()); }
  absl::btree_set<PinKey>& touched() { return touched_; }

 private:
  absl::node_hash_map<PinKey, PinLine> lines_;
  absl::btree_set<PinKey> touched_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_TASKS_PIN_TABLE_H_
