#include "worker/exec/file_watch.h"

#include <map>
#include <set>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "client/command/files.h"
#include "client/command/paths.h"
#include "common/limits.h"

namespace towline {
namespace {

using v1::FileState;

constexpr uint64_t kTasksThatListCommonFolders = 4;

// Of a folder that the program writes into.
constexpr int kMaxInputsInFolder = 256;
constexpr uint64_t kMaxSealedBytesInFolder = 16 * kMiB;

// A column that the command does not use can hold the name of a folder by chance. And "{//}" tells
// only where the item's file is.
bool MayBeInput(const std::string& folder, const std::set<std::string>& of_item,
                const std::vector<std::string>& argv) {
  if (of_item.contains(folder)) {
    return absl::c_any_of(argv, [&](const auto& word) { return absl::StrContains(word, folder); });
  }
  const std::string prefix = absl::StrCat(absl::StripSuffix(folder, "/"), "/");
  return absl::c_none_of(of_item, [&](const auto& path) { return path.starts_with(prefix); });
}

}  // namespace

FileWatch::FileWatch(const v1::Command& command, const Bindings& bindings,
                     const std::vector<std::string>& argv, const std::vector<std::string>& returns,
                     std::string folder, FolderCache& digests)
    : wanted_(!command.literal() && !command.no_file_report()),
      folder_(std::move(folder)),
      digests_(digests) {
  if (!wanted_) return;
  const bool has_fields = !bindings.item.fields.empty();
  const CommandPaths paths = CommandPaths::Of(command);
  const std::set<std::string> in_words = ExpandPaths(paths.words, bindings);
  const std::set<std::string> targets = ExpandPaths(paths.targets, bindings);

  const std::set<std::string> of_item = PathsOfItem(bindings.item);
  const auto is_returned = [&returns](const std::string& path) {
    return absl::c_linear_search(returns, InnerPath(path));
  };

  std::map<std::string, Source> sources;
  for (const std::string& path : of_item) {
    // A line that is returned is edited in place. A field that is returned names an output.
    const bool is_output =
        (targets.contains(path) && !in_words.contains(path)) || (has_fields && is_returned(path));
    const Source as_input = bindings.item.fields.size() > 1 ? Source::kPart : Source::kItem;
    sources[path] = is_output ? Source::kNoInput : as_input;
  }
  for (const std::string& path : in_words) {
    sources.emplace(path, is_returned(path) ? Source::kNoInput : Source::kPart);
  }
  for (const std::string& word : paths.words) {
    if (!HasPlaceholder(word, has_fields)) sources.emplace(word, Source::kPlainWord);
  }

  for (const std::string& path : returns) sources.emplace(path, Source::kNoInput);

  for (const auto& [path, source] : sources) {
    FileState before = StatFile(folder_, path);
    if (before.kind() != FileState::KIND_FOLDER) {
      watched_.push_back({source, std::move(before)});
    } else if (source == Source::kPlainWord) {
      WatchItemIn(path, of_item);
    } else if (source == Source::kNoInput || !MayBeInput(path, of_item, argv)) {
      watched_.push_back({Source::kNoInput, std::move(before)});
    } else {
      WatchFolder(std::move(before));
    }
  }
  for (const std::string& pattern : ExpandPatterns(paths.patterns, bindings)) {
    WatchFolder(PatternState(pattern));
  }
  if (bindings.index >= kTasksThatListCommonFolders) return;
  common_folders_ = paths.CommonFolders(folder_, has_fields);
  for (FileState& common : common_folders_)
    common.set_digest(DigestOfVisible(folder_, common, digests_));
}

// As in `tool --root images {}`.
void FileWatch::WatchItemIn(const std::string& root, const std::set<std::string>& of_item) {
  for (const std::string& path : of_item) {
    if (StatFile(folder_, path).kind() != FileState::KIND_UNSPECIFIED) continue;
    FileState state = StatFile(folder_, absl::StrCat(absl::StripSuffix(root, "/"), "/", path));
    if (state.kind() == FileState::KIND_FOLDER) {
      WatchFolder(std::move(state));
    } else if (state.kind() == FileState::KIND_FILE) {
      watched_.push_back({Source::kPart, std::move(state)});
    }
  }
}

void FileWatch::WatchFolder(FileState state) {
  Watched& file = watched_.emplace_back(Watched{Source::kPart, std::move(state)});
  if (std::optional<std::string> digest = digests_.Find(folder_, file.before.path())) {
    file.before.set_digest(*std::move(digest));
  } else {
    file.listing = FolderListing::Read(folder_, file.before, digests_);
  }
}

std::optional<FileState> FileWatch::ReportFile(const Watched& file) const {
  FileState after = StatFile(folder_, file.before.path());
  const bool existed = file.before.kind() != FileState::KIND_UNSPECIFIED;
  if (SameStat(file.before, after) && file.source != Source::kNoInput) {
    if (!existed || file.source == Source::kPlainWord) return std::nullopt;
  } else if (!existed || file.source == Source::kNoInput || file.source == Source::kPlainWord) {
    after.set_use(FileState::USE_OUTPUT);
    return after;
  } else if (after.kind() == FileState::KIND_UNSPECIFIED || file.source == Source::kItem) {
    after.set_use(FileState::USE_EDITED);
  } else {
    after.set_use(FileState::USE_REWRITTEN);
  }
  if (after.kind() == FileState::KIND_FILE) SealFile(folder_, after);
  return after;
}

FileState FileWatch::ReportFolder(const Watched& file) const {
  if (!file.listing.has_value()) return file.before;
  const std::string& path = file.before.path();
  const bool is_pattern = file.before.kind() == FileState::KIND_PATTERN;
  FileState after = is_pattern ? file.before : StatFile(folder_, path);
  if (after.kind() != file.before.kind()) {
    after.set_use(FileState::USE_EDITED);
    return after;
  }
  FolderListing listing = FolderListing::Read(folder_, after, digests_);
  if (listing.digest == file.listing->digest) {
    digests_.Keep(folder_, path, listing);
    after.set_digest(listing.digest);
    return after;
  }

  after.set_use(FileState::USE_WORKPLACE);
  after.set_digest(listing.DigestOfPaths());
  uint64_t sealed_bytes = 0;
  after.set_lacks_inputs(listing.digest.empty());
  for (auto& [below, entry] : listing.entries) {
    const auto before = file.listing->entries.find(below);
    if (entry.kind() != FileState::KIND_FILE || before == file.listing->entries.end() ||
        !SameStat(before->second, entry)) {
      continue;
    }
    if (after.inputs_size() == kMaxInputsInFolder) {
      after.clear_inputs();
      after.set_lacks_inputs(true);
      break;
    }
    if (sealed_bytes + entry.size_bytes() <= kMaxSealedBytesInFolder) {
      sealed_bytes += entry.size_bytes();
      SealFile(folder_, entry);
    }
    *after.add_inputs() = std::move(entry);
  }
  return after;
}

void FileWatch::Report(v1::CommandResult& result) const {
  if (!wanted_) return;
  v1::FileReport& report = *result.mutable_file_report();
  report.set_in_folder(!folder_.empty());
  for (const FileState& before : common_folders_) {
    FileState& common = *report.add_common_folders();
    common.set_path(before.path());
    if (DigestOfVisible(folder_, before, digests_) != before.digest())
      common.set_use(FileState::USE_OUTPUT);
  }
  report.set_end_nanos(absl::GetCurrentTimeNanos());
  for (const Watched& file : watched_) {
    const bool is_folder =
        file.before.kind() == FileState::KIND_PATTERN ||
        (file.before.kind() == FileState::KIND_FOLDER && file.source != Source::kNoInput);
    std::optional<FileState> state = is_folder ? ReportFolder(file) : ReportFile(file);
    if (state.has_value()) *report.add_files() = *std::move(state);
  }
}

}  // namespace towline
