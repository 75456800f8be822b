#include "worker/command_watch.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <climits>
#include <filesystem>
#include <map>
#include <system_error>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "common/file.h"
#include "common/limits.h"
#include "common/sha256.h"
#include "worker/command_files.h"

namespace towline {
namespace {

using v1::FileState;

// These keep the watch cheap beside a command that hardly reads what it names.
constexpr uint64_t kMaxDigestedBytes = 4 * kMiB;
constexpr size_t kMaxFolderEntries = 10'000;
constexpr size_t kMaxPathsInWords = 256;

// The coarsest clock of a filesystem. Two changes within it can have one time.
constexpr absl::Duration kFileClockTick = absl::Seconds(2);

// "." often stands for a missing value in a table, and no task depends on all of "/".
bool CouldBePath(absl::string_view text) {
  return text.size() < PATH_MAX && text.find_first_not_of("./") != text.npos &&
         !absl::StrContains(text, '\0');
}

std::string Locate(const std::string& folder, const std::string& path) {
  if (path.starts_with('/')) return path;
  return folder.empty() ? "" : absl::StrCat(folder, "/", path);
}

int64_t ToNanos(timespec time) { return absl::ToUnixNanos(absl::TimeFromTimespec(time)); }

// All but the digest.
FileState Stat(const std::string& folder, const std::string& path) {
  FileState state;
  state.set_path(path);
  struct stat file = {};
  if (stat(Locate(folder, path).c_str(), &file) != 0) return state;
  if (!S_ISREG(file.st_mode) && !S_ISDIR(file.st_mode)) return state;
  state.set_kind(S_ISREG(file.st_mode) ? FileState::KIND_FILE : FileState::KIND_FOLDER);
  state.set_size_bytes(file.st_size);
  state.set_inode(file.st_ino);
  state.set_modify_nanos(ToNanos(file.st_mtim));
  state.set_change_nanos(ToNanos(file.st_ctim));
  return state;
}

bool SameStat(const FileState& a, const FileState& b) {
  return a.kind() == b.kind() && a.size_bytes() == b.size_bytes() && a.inode() == b.inode() &&
         a.modify_nanos() == b.modify_nanos() && a.change_nanos() == b.change_nanos();
}

// Empty if it cannot be read. It reads no more than the size, which spares the files of /proc.
std::string DigestFile(const std::string& location, uint64_t size_bytes) {
  const absl::StatusOr<FileDescriptor> file = OpenFile(location, O_RDONLY | O_NONBLOCK);
  if (!file.ok()) return "";
  const absl::StatusOr<std::string> head =
      ReadAt(file->get(), 0, std::min(size_bytes, kMaxDigestedBytes));
  if (!head.ok()) return "";
  Sha256 hash;
  hash.Add(*head);
  return hash.Finish();
}

std::string DigestFolder(const std::string& location) {
  namespace fs = std::filesystem;
  std::vector<std::string> entries;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(location,
                                              fs::directory_options::skip_permission_denied, error);
       !error && entry != end(entry); entry.increment(error)) {
    if (entries.size() == kMaxFolderEntries) return "";
    const FileState file = Stat("", entry->path());
    std::string& line = entries.emplace_back(entry->path().native().substr(location.size()));
    line.push_back('\0');
    if (file.kind() != FileState::KIND_FILE) continue;
    absl::StrAppend(&line, file.size_bytes(), " ", file.modify_nanos(), "\n");
  }
  absl::c_sort(entries);
  Sha256 hash;
  for (const std::string& entry : entries) hash.Add(entry);
  return hash.Finish();
}

void AddDigest(const std::string& folder, FileState& state) {
  const std::string location = Locate(folder, state.path());
  if (state.kind() == FileState::KIND_FOLDER) state.set_digest(DigestFolder(location));
  if (state.kind() == FileState::KIND_FILE) {
    state.set_digest(DigestFile(location, state.size_bytes()));
  }
}

bool IsWhollyDigested(const FileState& file) {
  return file.size_bytes() <= kMaxDigestedBytes && !file.digest().empty();
}

// Completes a file's state from Stat, for keeping.
void Seal(const std::string& folder, FileState& state) {
  AddDigest(folder, state);
  const bool recent = absl::FromUnixNanos(state.change_nanos()) + kFileClockTick > absl::Now();
  if (recent && IsWhollyDigested(state)) state.clear_change_nanos();
}

// For two states of a file. `is` is from Stat.
bool HasChanged(const std::string& folder, const FileState& was, FileState is) {
  if (SameStat(was, is)) return false;
  if (was.size_bytes() != is.size_bytes()) return true;
  AddDigest(folder, is);
  if (is.digest() != was.digest()) return true;
  // Of a large file, only a copy that has kept its time passes for the same.
  const bool is_copy = is.inode() != was.inode() && is.modify_nanos() == was.modify_nanos();
  return !IsWhollyDigested(is) && !is_copy;
}

}  // namespace

std::set<std::string> PathsOfItem(const CommandItem& item) {
  std::set<std::string> paths;
  if (item.fields.empty() && CouldBePath(item.text)) paths.insert(item.text);
  for (const CommandItem::Field& field : item.fields) {
    if (CouldBePath(field.value)) paths.insert(field.value);
  }
  return paths;
}

std::set<std::string> PathsInWords(const v1::Command& command) {
  constexpr absl::string_view kSeparators = " \t\n;|&<>()'\"`=";
  std::set<std::string> paths;
  const auto add = [&paths](absl::string_view text) {
    if (paths.size() < kMaxPathsInWords && CouldBePath(text)) paths.emplace(text);
  };
  absl::string_view previous;
  bool redirected = false;
  for (absl::string_view rest : command.argv()) {
    if (!redirected) add(rest);
    while (!rest.empty()) {
      const absl::string_view piece = rest.substr(0, rest.find_first_of(kSeparators));
      if (piece.empty()) {
        redirected = redirected || rest.front() == '>';
        rest.remove_prefix(1);
        continue;
      }
      rest.remove_prefix(piece.size());
      if (!std::exchange(redirected, false)) add(piece);
      // As in "python -m tools.train".
      if (std::exchange(previous, piece) == "-m") {
        add(absl::StrReplaceAll(piece, {{".", "/"}}) + ".py");
      }
    }
  }
  return paths;
}

std::optional<FileState> ReadFileState(const std::string& folder, const std::string& path) {
  FileState state = Stat(folder, path);
  if (state.kind() != FileState::KIND_FILE) return std::nullopt;
  Seal(folder, state);
  return state;
}

FileChange FindChange(const std::string& folder, const FileState& state) {
  FileState now = Stat(folder, state.path());
  if (now.kind() == FileState::KIND_UNSPECIFIED) {
    return state.kind() == FileState::KIND_UNSPECIFIED ? FileChange::kNone : FileChange::kUnknown;
  }
  if (now.kind() != state.kind()) return FileChange::kChanged;
  if (now.kind() == FileState::KIND_FILE) {
    return HasChanged(folder, state, std::move(now)) ? FileChange::kChanged : FileChange::kNone;
  }
  AddDigest(folder, now);
  if (now.digest() != state.digest()) return FileChange::kChanged;
  return now.digest().empty() ? FileChange::kUnknown : FileChange::kNone;
}

FileWatch::FileWatch(const v1::Command& command, const Bindings& bindings,
                     const std::vector<std::string>& returns, std::string folder)
    : wanted_(!command.literal() && !command.no_file_report()), folder_(std::move(folder)) {
  if (!wanted_) return;
  std::map<std::string, Source> sources;
  for (const std::string& path : PathsOfItem(bindings.item)) {
    const bool is_returned = absl::c_linear_search(returns, InnerPath(path));
    // A line that is returned is edited in place. A field that is returned names an output.
    sources[path] = is_returned && !bindings.item.fields.empty() ? Source::kReturns : Source::kItem;
  }
  for (const std::string& word : PathsInWords(command)) {
    if (!HasPlaceholder(word, !bindings.item.fields.empty())) {
      sources.emplace(word, Source::kPlainWord);
    } else if (const absl::StatusOr<std::string> path = ExpandWord(word, bindings);
               path.ok() && CouldBePath(*path)) {
      sources.emplace(*path, Source::kWordWithPlaceholder);
    }
  }
  for (const auto& [path, source] : sources) {
    FileState before = Stat(folder_, path);
    const bool in_word = source == Source::kPlainWord || source == Source::kWordWithPlaceholder;
    if (in_word && before.kind() != FileState::KIND_FILE) continue;
    if (before.kind() == FileState::KIND_FOLDER) AddDigest(folder_, before);
    watched_.push_back({source, std::move(before)});
  }
}

std::optional<FileState::Use> FileWatch::UseOf(const Watched& file, bool untouched) {
  switch (file.source) {
    case Source::kItem:
      if (!untouched) {
        return file.before.kind() == FileState::KIND_FILE ? FileState::USE_EDITED
                                                          : FileState::USE_OUTPUT;
      }
      if (file.before.kind() != FileState::KIND_UNSPECIFIED) return FileState::USE_UNSPECIFIED;
      break;
    case Source::kWordWithPlaceholder:
      if (untouched) return FileState::USE_UNSPECIFIED;
      break;
    case Source::kPlainWord:
      if (!untouched) return FileState::USE_OUTPUT;
      break;
    case Source::kReturns:
      return FileState::USE_OUTPUT;
  }
  return std::nullopt;
}

void FileWatch::Report(v1::CommandResult& result) const {
  if (!wanted_) return;
  v1::FileReport& report = *result.mutable_file_report();
  report.set_in_folder(!folder_.empty());
  for (const Watched& file : watched_) {
    FileState after = Stat(folder_, file.before.path());
    if (file.before.kind() == FileState::KIND_FOLDER) AddDigest(folder_, after);
    const std::optional<FileState::Use> use =
        UseOf(file, SameStat(file.before, after) && file.before.digest() == after.digest());
    if (!use.has_value()) continue;
    after.set_use(*use);
    if (use != FileState::USE_OUTPUT && after.kind() == FileState::KIND_FILE) Seal(folder_, after);
    *report.add_files() = std::move(after);
  }
}

}  // namespace towline
