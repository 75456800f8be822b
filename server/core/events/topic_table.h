#ifndef TOWLINE_SERVER_CORE_EVENTS_TOPIC_TABLE_H_
#define TOWLINE_SERVER_CORE_EVENTS_TOPIC_TABLE_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "absl/container/btree_map.h"
#include "absl/status/status.h"
#include "server/core/base/context.h"
#include "server/core/base/open_call.h"
#include "server/core/events/topic.h"

namespace towline::core {

// Owns the topics, deleted ones included, and keeps track of which subscription covers which.
class TopicTable {
 public:
  // By namespace and name.
  using Listing = absl::btree_map<std::pair<std::string, std::string>, Topic*>;

  TopicTable(Context& context, Wakeups& wakeups) : context_(context), wakeups_(wakeups) {}

  size_t size() const { return topics_.size(); }
  const Listing& listing() const { return listing_; }

  // Null if there is none.
  Topic* Find(TopicId id);
  Topic* Find(const std::string& name_space, const std::string& name);

  // The name must be free.
  Topic& Add(TopicId id, records::Topic record);

  // The topic must have no events.
  void Erase(Topic& topic);

  // Has the watcher cover the topics that match, now and later, until it is removed. This and any
  // later change may set Watcher::failure.
  void AddWatcher(Watcher& watcher);
  void RemoveWatcher(Watcher& watcher);

  // Says that the topic has got events from `position` on, which need not be visible yet.
  static void OnAppended(Topic& topic, uint64_t position);

  void Wake(const Watcher& watcher) { wakeups_.push_back(watcher.call); }
  void WakeWatchers(const Topic& topic);

  // The refusal for a subscription that has missed events of `topic`.
  static absl::Status Gap(const Topic& topic);

 private:
  void Watch(Watcher& watcher, Topic& topic);
  void Fail(Watcher& watcher, const absl::Status& status);

  Context& context_;
  Wakeups& wakeups_;
  std::map<TopicId, Topic> topics_;
  Listing listing_;
  absl::btree_map<std::pair<std::string, CallKey>, Watcher*> watchers_;  // By namespace.
  uint64_t watches_ = 0;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_EVENTS_TOPIC_TABLE_H_
