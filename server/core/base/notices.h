// The reserved topics, and the events that the coordinator itself publishes. See event.proto.

#ifndef TOWLINE_SERVER_CORE_BASE_NOTICES_H_
#define TOWLINE_SERVER_CORE_BASE_NOTICES_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "towline/v1/group.pb.h"

namespace towline::core {

inline constexpr absl::string_view kNoticePrefix = "towline.";

// How the names of a group's topics begin.
inline std::string TopicPrefixOf(uint64_t group) {
  return absl::StrCat(kNoticePrefix, "group.", group, ".");
}

// The group that a topic belongs to, if any.
inline std::optional<uint64_t> GroupOfTopic(absl::string_view topic) {
  absl::string_view rest = topic;
  uint64_t group = 0;
  if (absl::ConsumePrefix(&rest, kNoticePrefix) && absl::ConsumePrefix(&rest, "group.") &&
      absl::SimpleAtoi(rest.substr(0, rest.find('.')), &group) &&
      absl::StartsWith(topic, TopicPrefixOf(group))) {
    return group;
  }
  return std::nullopt;
}

struct Notice {
  static Notice WorkerJoined(const std::string& name_space, const std::string& name);
  static Notice WorkerLeft(const std::string& name_space, const std::string& name);
  static Notice GroupFinished(const std::string& name_space, const std::string& name, uint64_t id,
                              const v1::TaskCounts& ended);

  std::string name_space;
  std::string topic;
  std::string json;
};

// Events that the coordinator has yet to publish.
using Notices = std::vector<Notice>;

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_BASE_NOTICES_H_
