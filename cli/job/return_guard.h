#ifndef TOWLINE_CLI_JOB_RETURN_GUARD_H_
#define TOWLINE_CLI_JOB_RETURN_GUARD_H_

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/time/time.h"
#include "towline/v1/command.pb.h"

namespace towline::cli {

// Tells which files a task may replace with those that it returns: only what was in its place,
// unchanged, when the task was asked for.
//
// A file's time of change shows an edit or a move of the file itself, but not the move of a folder
// above it. So each of those folders must be as old as well, or be one that the request names.
// Paths are as in FilePiece. Not thread-safe.
class ReturnGuard {
 public:
  // `folder` is where returned files go.
  explicit ReturnGuard(std::string folder) : folder_(std::move(folder)) {}

  // Returns the CommandResult.request_places of a task that is about to be asked for these paths.
  std::string NamePlaces(const std::vector<std::string>& paths) const;

  // Call it before anything is written for `path`, which makes the folders above it look new.
  void LookAbove(const std::string& path);

  bool Predates(const std::string& path, absl::Time change_time, const v1::CommandResult& result);

 private:
  struct Sighting {
    uint64_t inode = 0;
    absl::Time change_time;
  };

  // How the folder that is at `path` now was when this first met it.
  Sighting FirstSighting(const std::string& path);

  std::string folder_;
  absl::flat_hash_map<std::string, Sighting> sightings_;
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_JOB_RETURN_GUARD_H_
