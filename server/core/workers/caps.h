#ifndef TOWLINE_SERVER_CORE_WORKERS_CAPS_H_
#define TOWLINE_SERVER_CORE_WORKERS_CAPS_H_

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/container/node_hash_map.h"

namespace towline::core {

struct Lane;

// The tasks of one namespace that have one v1::Cap key. Each of their lanes has its own limit.
struct Cap {
  uint64_t running = 0;  // Attempts that workers hold, and that are not parked.
  std::vector<Lane*> lanes;
};

// Says how many more tasks with a v1::Cap may start. Such tasks are sent only to idle slots, so an
// attempt stands for a slot. Nothing is stored: the counts come from the attempts.
class Caps {
 public:
  // Call these around the life of each lane. Add sets Lane::cap, if its needs have one.
  void Add(Lane& lane);
  void Remove(Lane& lane);

  // After a restart the counts are unknown until the workers are back, and nothing may start.
  void SetKnown(const std::string& name_space, bool known);

  // UINT64_MAX for a lane without a cap.
  uint64_t Room(const Lane& lane) const;

 private:
  absl::node_hash_map<std::pair<std::string, std::string>, Cap> caps_;  // By namespace and key.
  absl::flat_hash_set<std::string> unknown_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_WORKERS_CAPS_H_
