#include "worker/machine/cgroups.h"

#include <fstream>
#include <optional>

#include "absl/algorithm/container.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace towline::internal {
namespace {

using Words = std::vector<std::string>;

bool ListHas(const std::string& list, const std::string& controller) {
  return absl::c_linear_search(Words(absl::StrSplit(list, ',')), controller);
}

// Returns this process's group, from lines such as "3:cpu,cpuacct:/a/b". That of version 2 has the
// controller "", as in "0::/a/b".
std::optional<std::string> FindGroup(const std::string& root, const std::string& controller) {
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const Words parts = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (parts.size() == 3 && ListHas(parts[1], controller)) return parts[2];
  }
  return std::nullopt;
}

// The list of mounts has octal escapes for spaces and backslashes, and systemd's names of groups
// have backslashes.
std::string UnescapeMountPath(const std::string& word) {
  std::string path;
  return absl::CUnescape(word, &path) ? path : word;
}

}  // namespace

std::vector<std::filesystem::path> CgroupFolders(const std::string& controller,
                                                 const std::string& root) {
  std::vector<std::filesystem::path> folders;
  std::ifstream mounts(root + "/proc/self/mountinfo");
  // "ID PARENT DEVICE GROUP FOLDER OPTIONS... - TYPE SOURCE CONTROLLERS"
  for (std::string line; std::getline(mounts, line);) {
    const Words words = absl::StrSplit(line, ' ');
    if (words.size() < 10) continue;
    const std::string& type = words[words.size() - 3];
    if (type != "cgroup2" && !(type == "cgroup" && ListHas(words.back(), controller))) continue;
    const std::optional<std::string> group = FindGroup(root, type == "cgroup2" ? "" : controller);
    if (!group.has_value()) continue;

    // In a container only a subtree is mounted.
    absl::string_view below = *group;
    if (!absl::ConsumePrefix(&below, UnescapeMountPath(words[3]))) continue;
    folders.emplace_back(root + UnescapeMountPath(words[4]));
    const Words steps = absl::StrSplit(below, '/', absl::SkipEmpty());
    for (const std::string& step : steps) folders.push_back(folders.back() / step);
  }
  return folders;
}

}  // namespace towline::internal
