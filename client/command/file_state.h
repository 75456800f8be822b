// Notes how a file or folder is, and later tells whether it has changed. FileState in
// towline/v1/command.proto is the specification.
//
// A relative path starts from the `folder` that is given with it. With "" it leads nowhere.

#ifndef TOWLINE_CLIENT_COMMAND_FILE_STATE_H_
#define TOWLINE_CLIENT_COMMAND_FILE_STATE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "towline/v1/command.pb.h"

namespace towline {

// All but the digest.
v1::FileState StatFile(const std::string& folder, const std::string& path);
bool SameStat(const v1::FileState& a, const v1::FileState& b);

// Stands for what a shell's pattern matches.
v1::FileState PatternState(const std::string& pattern);

// Returns a pattern that matches only `text`.
std::string EscapePattern(absl::string_view text);

// Completes a file's state from StatFile, for keeping.
void SealFile(const std::string& folder, v1::FileState& state);

// Both at once. Nothing if there is no file at `path`, or it is a folder.
std::optional<v1::FileState> ReadFileState(const std::string& folder, const std::string& path);

class FolderCache;

// What a pattern matches, or what is below a folder at any depth but for data folders.
struct FolderListing {
  static FolderListing Read(const std::string& folder, const v1::FileState& state,
                            FolderCache& cache);

  std::string DigestOfPaths() const;

  std::map<std::string, v1::FileState> entries;  // From StatFile, by their paths.
  std::string digest;                            // Empty, like `entries`, if there are too many.
  absl::Duration read_time;
};

// Spares the tasks that all name one large folder from reading it each. Thread-safe.
class FolderCache {
 public:
  using Names = std::shared_ptr<const std::vector<std::string>>;

  // Those in the folder at `location`, sorted.
  Names NamesIn(const std::string& location);

  // A digest is kept for twenty times as long as it took to make.
  std::optional<std::string> Find(const std::string& folder, const std::string& path);
  void Keep(const std::string& folder, const std::string& path, const FolderListing& listing);

 private:
  struct Entry {
    std::string digest;
    absl::Time expire_time;
  };

  absl::Mutex mutex_;
  absl::flat_hash_map<std::pair<std::string, std::string>, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, std::pair<v1::FileState, Names>> names_ ABSL_GUARDED_BY(mutex_);
};

// Like FolderListing::digest, but without the hidden files and caches that programs leave beside
// their input. It also notices a change that has kept a file's size and time, and so a copy.
std::string DigestOfVisible(const std::string& folder, const v1::FileState& state,
                            FolderCache& cache);

// From good news to bad.
enum class FileChange : uint8_t {
  kNone,
  kUnknown,  // It is gone, or on another machine, or a folder with too many entries.
  kChanged,
};

// What has become of a file since it had `state`, maybe as another machine saw it. A small file
// that was only touched or copied has not changed.
FileChange FindChange(const std::string& folder, const v1::FileState& state, FolderCache& digests);

}  // namespace towline

#endif  // TOWLINE_CLIENT_COMMAND_FILE_STATE_H_
