#include "cli/resume/common_folder.h"

#include <algorithm>
#include <filesystem>
#include <system_error>

#include "absl/algorithm/container.h"
#include "cli/resume/script_files.h"
#include "client/command/file_state.h"

namespace towline::cli {
namespace {

namespace fs = std::filesystem;

// Such as /tmp.
bool IsEverybodys(const fs::path& location) {
  std::error_code ignored;
  return (fs::status(location, ignored).permissions() & fs::perms::sticky_bit) != fs::perms::none;
}

}  // namespace

std::vector<CommonFolder> CommonFolder::Find(const JobSpec& spec, const CommandPaths& paths) {
  const std::string folder = FolderOf(spec);
  std::vector<CommonFolder> found;
  const auto add = [&](const v1::FileState& state) {
    if (HasPlaceholder(state.path(), spec.has_fields())) return;
    std::vector<int64_t> change_nanos = {state.change_nanos()};
    const FolderListing listing = FolderListing::Read(folder, state);
    for (const auto& [path, entry] : listing.entries) change_nanos.push_back(entry.change_nanos());
    std::ranges::sort(change_nanos);
    found.push_back(CommonFolder(state.path(), std::move(change_nanos)));
  };
  for (const std::string& word : paths.words) {
    const v1::FileState state = StatFile(folder, word);
    if (state.kind() == v1::FileState::KIND_FOLDER && !paths.entered.contains(word) &&
        !IsEverybodys(fs::path(folder) / word)) {
      add(state);
    }
  }
  for (const std::string& pattern : paths.patterns) add(PatternState(pattern));
  return found;
}

bool CommonFolder::HasChangedFor(const v1::FileReport& report,
                                 const std::set<std::string>& own_paths) const {
  const auto lies_inside = [this](const std::string& path) {
    return (fs::path(path) / "")
        .lexically_normal()
        .native()
        .starts_with((fs::path(path_) / "").lexically_normal().native());
  };
  return change_nanos_.back() > report.end_nanos() &&
         (report.in_folder() || path_.starts_with('/')) && absl::c_none_of(own_paths, lies_inside);
}

void CommonFolder::Learn(const v1::FileReport& report) {
  const auto first = std::ranges::lower_bound(change_nanos_, report.start_nanos());
  is_output_ |= first != change_nanos_.end() && *first <= report.end_nanos();
}

}  // namespace towline::cli
