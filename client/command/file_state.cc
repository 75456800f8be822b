#include "client/command/file_state.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <glob.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <system_error>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "common/file.h"
#include "common/limits.h"
#include "common/sha256.h"

namespace towline {
namespace {

using v1::FileState;

// These keep the watch cheap beside a command that hardly reads what it names.
constexpr uint64_t kMaxDigestedBytes = 4 * kMiB;
constexpr size_t kMaxFolderEntries = 10'000;

// The coarsest clock of a filesystem. Two changes within it can have one time.
constexpr absl::Duration kFileClockTick = absl::Seconds(2);

constexpr size_t kMinEntriesToKeep = 100;
constexpr size_t kMaxFoldersKept = 16;
constexpr int kKeepPerReadTime = 20;

std::string Locate(const std::string& folder, const std::string& path) {
  if (path.starts_with('/')) return path;
  return folder.empty() ? "" : absl::StrCat(folder, "/", path);
}

int64_t ToNanos(timespec time) { return absl::ToUnixNanos(absl::TimeFromTimespec(time)); }

// Empty if it cannot be read. It reads no more than the size, which spares the files of /proc.
std::string DigestFile(const std::string& folder, const FileState& state) {
  const absl::StatusOr<FileDescriptor> file =
      OpenFile(Locate(folder, state.path()), O_RDONLY | O_NONBLOCK);
  if (!file.ok()) return "";
  const absl::StatusOr<std::string> head =
      ReadAt(file->get(), 0, std::min(state.size_bytes(), kMaxDigestedBytes));
  if (!head.ok()) return "";
  Sha256 hash;
  hash.Add(*head);
  return hash.Finish();
}

bool IsDataFolder(const std::string& folder, const std::string& path) {
  return StatFile(folder, path + "/towline.db").kind() == FileState::KIND_FILE;
}

using Entries = std::map<std::string, FileState>;

// These two stop once they have too many.

Entries ListBelow(const std::string& folder, const std::string& path) {
  namespace fs = std::filesystem;
  const std::string location = Locate(folder, path);
  Entries entries;
  std::error_code error;
  constexpr auto kOptions = fs::directory_options::skip_permission_denied |
                            fs::directory_options::follow_directory_symlink;
  for (fs::recursive_directory_iterator entry(location, kOptions, error);
       !error && entry != end(entry) && entries.size() <= kMaxFolderEntries;
       entry.increment(error)) {
    const std::string below = path + entry->path().native().substr(location.size());
    FileState file = StatFile(folder, below);
    if (file.kind() == FileState::KIND_FOLDER && IsDataFolder(folder, below)) {
      entry.disable_recursion_pending();
    } else {
      entries[below] = std::move(file);
    }
  }
  return entries;
}

Entries ListMatches(const std::string& folder, const std::string& pattern, FolderCache& cache) {
  constexpr char kSpecial[] = "*?[\\";
  const size_t name_begin = pattern.rfind('/') + 1;
  const size_t special = pattern.find_first_of(kSpecial);
  Entries entries;
  if (special >= name_begin) {
    // So "in/{}_*" does not go through the whole folder for each item.
    const std::string parent = pattern.substr(0, name_begin);
    const std::string prefix = pattern.substr(name_begin, special - name_begin);
    const FolderCache::Names names = cache.NamesIn(Locate(folder, parent));
    for (auto name = std::ranges::lower_bound(*names, prefix);
         name != names->end() && name->starts_with(prefix) && entries.size() <= kMaxFolderEntries;
         ++name) {
      if (fnmatch(pattern.c_str() + name_begin, name->c_str(), FNM_PERIOD) != 0) continue;
      entries[parent + *name] = StatFile(folder, parent + *name);
    }
    return entries;
  }
  const size_t prefix_bytes = pattern.starts_with('/') ? 0 : folder.size() + 1;
  glob_t matches = {};
  // NOLINTNEXTLINE(concurrency-mt-unsafe): it is safe without GLOB_TILDE.
  glob(Locate(EscapePattern(folder), pattern).c_str(), GLOB_NOSORT, nullptr, &matches);
  for (size_t i = 0; i < std::min(matches.gl_pathc, kMaxFolderEntries + 1); ++i) {
    const std::string path = matches.gl_pathv[i] + prefix_bytes;
    entries[path] = StatFile(folder, path);
  }
  globfree(&matches);
  return entries;
}

// A copy keeps the time of modification, but nothing can keep that of change.
std::string DigestEntries(const Entries& entries, bool with_change_times) {
  Sha256 hash;
  for (const auto& [below, file] : entries) {
    hash.Add({below.c_str(), below.size() + 1});
    if (file.kind() != FileState::KIND_FILE) continue;
    hash.Add(absl::StrCat(file.size_bytes(), " ",
                          with_change_times ? file.change_nanos() : file.modify_nanos(), "\n"));
  }
  return hash.Finish();
}

bool IsRecent(const FileState& state) {
  return absl::FromUnixNanos(state.change_nanos()) + kFileClockTick > absl::Now();
}

bool IsWhollyDigested(const FileState& file) {
  return file.size_bytes() <= kMaxDigestedBytes && !file.digest().empty();
}

// For two states of a file. `is` is from StatFile.
bool HasChanged(const std::string& folder, const FileState& was, const FileState& is) {
  if (SameStat(was, is)) return false;
  if (was.size_bytes() != is.size_bytes()) return true;
  if (!was.digest().empty() && DigestFile(folder, is) != was.digest()) return true;
  // Of a large file, only a copy that has kept its time passes for the same.
  const bool is_copy = is.inode() != was.inode() && is.modify_nanos() == was.modify_nanos();
  return !IsWhollyDigested(was) && !is_copy;
}

}  // namespace

FileState StatFile(const std::string& folder, const std::string& path) {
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

FileState PatternState(const std::string& pattern) {
  FileState state;
  state.set_path(pattern);
  state.set_kind(FileState::KIND_PATTERN);
  return state;
}

std::string EscapePattern(absl::string_view text) {
  return absl::StrReplaceAll(text, {{"\\", "\\\\"}, {"*", "\\*"}, {"?", "\\?"}, {"[", "\\["}});
}

void SealFile(const std::string& folder, FileState& state) {
  state.set_digest(DigestFile(folder, state));
  if (IsRecent(state) && IsWhollyDigested(state)) state.clear_change_nanos();
}

std::optional<FileState> ReadFileState(const std::string& folder, const std::string& path) {
  FileState state = StatFile(folder, path);
  if (state.kind() != FileState::KIND_FILE) return std::nullopt;
  SealFile(folder, state);
  return state;
}

FolderListing FolderListing::Read(const std::string& folder, const FileState& state,
                                  FolderCache& cache) {
  const absl::Time start_time = absl::Now();
  FolderListing listing = {.entries = state.kind() == FileState::KIND_PATTERN
                                          ? ListMatches(folder, state.path(), cache)
                                          : ListBelow(folder, state.path())};
  if (listing.entries.size() > kMaxFolderEntries) return {.read_time = absl::Now() - start_time};
  listing.digest = DigestEntries(listing.entries, /*with_change_times=*/false);
  listing.read_time = absl::Now() - start_time;
  return listing;
}

std::string FolderListing::DigestOfPaths() const {
  Sha256 hash;
  for (const auto& [below, file] : entries) hash.Add({below.c_str(), below.size() + 1});
  return hash.Finish();
}

std::string DigestOfVisible(const std::string& folder, const FileState& state, FolderCache& cache) {
  FolderListing listing = FolderListing::Read(folder, state, cache);
  if (listing.digest.empty()) return "";
  const size_t top =
      state.kind() == FileState::KIND_PATTERN ? std::string::npos : state.path().size() - 1;
  std::erase_if(listing.entries, [top](const auto& entry) {
    const std::string& path = entry.first;
    return path.find("/.", top) != std::string::npos || absl::StrContains(path, "__pycache__");
  });
  return DigestEntries(listing.entries, /*with_change_times=*/true);
}

FolderCache::Names FolderCache::NamesIn(const std::string& location) {
  const FileState now = StatFile("", location);
  if (const absl::MutexLock lock(&mutex_); names_.contains(location)) {
    const auto& [state, names] = names_.at(location);
    if (SameStat(state, now)) return names;
  }
  const bool may_change_unseen = IsRecent(now);
  auto names = std::make_shared<std::vector<std::string>>();
  std::error_code error;
  for (std::filesystem::directory_iterator entry(location, error); !error && entry != end(entry);
       entry.increment(error)) {
    names->push_back(entry->path().filename());
  }
  std::ranges::sort(*names);
  if (may_change_unseen || names->size() < kMinEntriesToKeep) return names;
  const absl::MutexLock lock(&mutex_);
  if (names_.size() >= kMaxFoldersKept) names_.clear();
  names_[location] = {now, names};
  return names;
}

std::optional<std::string> FolderCache::Find(const std::string& folder, const std::string& path) {
  const absl::MutexLock lock(&mutex_);
  const auto found = entries_.find(std::pair(folder, path));
  if (found == entries_.end() || found->second.expire_time < absl::Now()) return std::nullopt;
  return found->second.digest;
}

void FolderCache::Keep(const std::string& folder, const std::string& path,
                       const FolderListing& listing) {
  if (!listing.digest.empty() && listing.entries.size() < kMinEntriesToKeep) return;
  const absl::Time now = absl::Now();
  const absl::MutexLock lock(&mutex_);
  absl::erase_if(entries_, [now](const auto& entry) { return entry.second.expire_time < now; });
  entries_[std::pair(folder, path)] = {listing.digest, now + kKeepPerReadTime * listing.read_time};
}

FileChange FindChange(const std::string& folder, const FileState& state, FolderCache& digests) {
  const bool is_pattern = state.kind() == FileState::KIND_PATTERN;
  const FileState now = is_pattern ? state : StatFile(folder, state.path());
  if (now.kind() == FileState::KIND_UNSPECIFIED) {
    return state.kind() == FileState::KIND_UNSPECIFIED ? FileChange::kNone : FileChange::kUnknown;
  }
  if (now.kind() != state.kind()) return FileChange::kChanged;
  if (now.kind() == FileState::KIND_FILE) {
    return HasChanged(folder, state, now) ? FileChange::kChanged : FileChange::kNone;
  }
  if (state.digest().empty()) return FileChange::kUnknown;
  std::optional<std::string> digest = digests.Find(folder, state.path());
  if (!digest.has_value()) {
    const FolderListing listing = FolderListing::Read(folder, state, digests);
    const bool matches_are_gone =
        is_pattern && listing.entries.empty() && listing.digest != state.digest();
    if (matches_are_gone) return FileChange::kUnknown;
    digests.Keep(folder, state.path(), listing);
    digest = listing.digest;
  }
  return digest == state.digest() ? FileChange::kNone : FileChange::kChanged;
}

}  // namespace towline
