#include "server/core/workers/caps.h"

#include <algorithm>

#include "server/core/workers/scheduler.h"

namespace towline::core {

void Caps::Add(Lane& lane) {
  if (lane.needs->cap_key.empty()) return;
  lane.cap = &caps_[{lane.needs->name_space, lane.needs->cap_key}];
  lane.cap->lanes.push_back(&lane);
}

void Caps::Remove(Lane& lane) {
  if (lane.cap == nullptr) return;
  std::erase(lane.cap->lanes, &lane);
  if (lane.cap->lanes.empty()) caps_.erase({lane.needs->name_space, lane.needs->cap_key});
}

void Caps::SetKnown(const std::string& name_space, bool known) {
  if (known) {
    unknown_.erase(name_space);
  } else {
    unknown_.insert(name_space);
  }
}

uint64_t Caps::Room(const Lane& lane) const {
  if (lane.cap == nullptr) return UINT64_MAX;
  if (unknown_.contains(lane.needs->name_space)) return 0;
  const uint64_t limit = lane.needs->cap_running;
  return limit - std::min(limit, lane.cap->running);
}

}  // namespace towline::core
