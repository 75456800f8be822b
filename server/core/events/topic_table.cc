#include "server/core/events/topic_table.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "server/core/validate/validate.h"

namespace towline::core {
namespace {

// Only the latest star is ever tried again, so the time is at most the product of the lengths.
bool Matches(absl::string_view glob, absl::string_view name) {
  size_t in_glob = 0;
  size_t after_star = 0;
  size_t star_end = 0;  // Where in `name` the run that the star stands for ends.
  for (size_t in_name = 0; in_name < name.size();) {
    const char wanted = in_glob < glob.size() ? glob[in_glob] : '\0';
    if (wanted == '*') {
      after_star = ++in_glob;
      star_end = in_name;
    } else if (wanted == '?' || wanted == name[in_name]) {
      ++in_glob;
      ++in_name;
    } else if (after_star > 0) {
      in_glob = after_star;
      in_name = ++star_end;
    } else {
      return false;
    }
  }
  return glob.find_first_not_of('*', in_glob) == absl::string_view::npos;
}

}  // namespace

Topic* TopicTable::Find(TopicId id) {
  const auto found = topics_.find(id);
  return found == topics_.end() ? nullptr : &found->second;
}

Topic* TopicTable::Find(const std::string& name_space, const std::string& name) {
  const auto found = listing_.find({name_space, name});
  return found == listing_.end() ? nullptr : found->second;
}

Topic& TopicTable::Add(TopicId id, records::Topic record) {
  Topic& topic = topics_[id];
  topic.id = id;
  topic.record = std::move(record);
  topic.visible_number = topic.next_number = topic.record.first_number();
  const std::string& name_space = topic.record.name_space();
  listing_[{name_space, topic.record.name()}] = &topic;

  const auto matches = [&](const std::string& glob) { return Matches(glob, topic.record.name()); };
  for (auto entry = watchers_.lower_bound({name_space, {}});
       entry != watchers_.end() && entry->first.first == name_space; ++entry) {
    if (std::ranges::any_of(entry->second->globs, matches)) Watch(*entry->second, topic);
  }
  return topic;
}

void TopicTable::Erase(Topic& topic) {
  for (const auto& [call, watch] : topic.watches) {
    Watcher& watcher = *watch.watcher;
    watcher.topics.erase(topic.id);
    if (!watch.due) continue;
    std::erase_if(watcher.due, [&](const auto& entry) { return entry.second == &topic; });
    if (watcher.Missed(topic.record.loss())) Fail(watcher, Gap(topic));
  }
  WakeWatchers(topic);
  watches_ -= topic.watches.size();
  listing_.erase({topic.record.name_space(), topic.record.name()});
  topics_.erase(topics_.find(topic.id));
}

void TopicTable::AddWatcher(Watcher& watcher) {
  watchers_[{watcher.name_space, watcher.call}] = &watcher;
  for (const std::string& glob : watcher.globs) {
    const std::string prefix = glob.substr(0, glob.find_first_of("*?"));
    for (auto entry = listing_.lower_bound({watcher.name_space, prefix});
         entry != listing_.end() && entry->first.first == watcher.name_space &&
         absl::StartsWith(entry->first.second, prefix);
         ++entry) {
      Topic& topic = *entry->second;
      if (!watcher.topics.contains(topic.id) && Matches(glob, topic.record.name())) {
        Watch(watcher, topic);
      }
      if (prefix == glob) break;
    }
  }
}

void TopicTable::RemoveWatcher(Watcher& watcher) {
  watchers_.erase({watcher.name_space, watcher.call});
  for (const TopicId id : watcher.topics) topics_.at(id).watches.erase(watcher.call);
  watches_ -= watcher.topics.size();
}

void TopicTable::Watch(Watcher& watcher, Topic& topic) {
  if (!watcher.failure.ok()) return;
  if (watcher.Missed(topic.record.loss())) return Fail(watcher, Gap(topic));
  if (watches_ >= context_.options.max_watches) {
    return Fail(watcher, OverLimit("the coordinator", watches_ + 1, context_.options.max_watches,
                                   "pairs of a subscription and a topic that it covers"));
  }
  const auto next = topic.BatchFrom(watcher.position);
  const bool due = next != topic.batches.end();
  if (due) watcher.due[std::max(next->position, watcher.position)] = &topic;
  topic.watches[watcher.call] = {&watcher, due};
  watcher.topics.insert(topic.id);
  ++watches_;
}

void TopicTable::Fail(Watcher& watcher, const absl::Status& status) {
  watcher.failure.Update(status);
  wakeups_.push_back(watcher.call);
}

void TopicTable::OnAppended(Topic& topic, uint64_t position) {
  for (auto& [call, watch] : topic.watches) {
    if (!std::exchange(watch.due, true)) watch.watcher->due[position] = &topic;
  }
}

void TopicTable::WakeWatchers(const Topic& topic) {
  for (const auto& [call, watch] : topic.watches) {
    if (watch.due) wakeups_.push_back(call);
  }
}

absl::Status TopicTable::Gap(const Topic& topic) {
  return absl::OutOfRangeError(absl::StrCat(
      "topic `", topic.record.name(),
      "` has dropped or lost events that this subscription had yet to get; subscribe anew, and "
      "read faster or have the topic keep more"));
}

}  // namespace towline::core
