#include "cli/job/return_guard.h"

#include <set>

#include "absl/algorithm/container.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/command/file_state.h"
#include "common/sha256.h"
#include "common/time.h"

namespace towline::cli {
namespace {

// ".", "a" and "a/b" for "a/b/c".
std::vector<std::string> FoldersAbove(const std::string& path) {
  std::vector<std::string> folders = {"."};
  for (size_t end = path.find('/'); end != std::string::npos; end = path.find('/', end + 1)) {
    folders.push_back(path.substr(0, end));
  }
  return folders;
}

std::string PlaceName(const std::string& path, uint64_t inode) {
  const auto digest = ShortSha256<8>(absl::StrCat(inode, " ", path));
  return absl::BytesToHexString({digest.data(), digest.size()});
}

}  // namespace

std::string ReturnGuard::NamePlaces(const std::vector<std::string>& paths) const {
  std::set<std::string> names;
  for (const std::string& path : paths) {
    for (const std::string& place : FoldersAbove(path + "/")) {
      const v1::FileState state = StatFile(folder_, place);
      if (state.kind() == v1::FileState::KIND_FOLDER) names.insert(PlaceName(place, state.inode()));
    }
  }
  return absl::StrJoin(names, " ");
}

void ReturnGuard::LookAbove(const std::string& path) {
  for (const std::string& folder : FoldersAbove(path)) FirstSighting(folder);
}

bool ReturnGuard::Predates(const std::string& path, absl::Time change_time,
                           const v1::CommandResult& result) {
  const absl::Time request_time = FromProto(result.request_time());
  const auto was_in_place = [&](const std::string& folder) {
    const Sighting first = FirstSighting(folder);
    return first.change_time < request_time ||
           absl::StrContains(result.request_places(), PlaceName(folder, first.inode));
  };
  return change_time < request_time && absl::c_all_of(FoldersAbove(path), was_in_place);
}

ReturnGuard::Sighting ReturnGuard::FirstSighting(const std::string& path) {
  const v1::FileState now = StatFile(folder_, path);
  Sighting& first = sightings_[path];
  if (first.inode != now.inode()) first = {now.inode(), absl::FromUnixNanos(now.change_nanos())};
  return first;
}

}  // namespace towline::cli
