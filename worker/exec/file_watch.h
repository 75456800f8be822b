// Tells what a program has done to the files that its command names. FileReport in
// towline/v1/command.proto is the specification.

#ifndef TOWLINE_WORKER_EXEC_FILE_WATCH_H_
#define TOWLINE_WORKER_EXEC_FILE_WATCH_H_

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "client/command/command_line.h"
#include "client/command/file_state.h"
#include "towline/v1/command.pb.h"

namespace towline {

// Looks at a task's files before its program runs, and again afterwards.
class FileWatch {
 public:
  // `argv` is from ExpandCommand, and `returns` from ExpandReturns. `folder` is as in file_state.h.
  // `digests` must outlive it.
  FileWatch(const v1::Command& command, const Bindings& bindings,
            const std::vector<std::string>& argv, const std::vector<std::string>& returns,
            std::string folder, FolderCache& digests);

  // Sets `file_report`, if the command wants one.
  void Report(v1::CommandResult& result) const;

 private:
  // What a path was found in.
  enum class Source : uint8_t {
    kItem,  // A line, or a record's only field.
    kPart,  // One of several fields, or a word with a placeholder.
    kPlainWord,
    kNoInput,  // Anything, but it is an output or has no bearing on the task.
  };

  struct Watched {
    Source source;
    v1::FileState before;
    std::optional<FolderListing> listing;  // Of a folder or pattern, unless its digest was at hand.
  };

  void WatchItemIn(const std::string& root, const std::set<std::string>& of_item);
  void WatchFolder(v1::FileState state);

  // The first returns nothing for a file that is left out of the report.
  std::optional<v1::FileState> ReportFile(const Watched& file) const;
  v1::FileState ReportFolder(const Watched& file) const;

  const bool wanted_;
  const std::string folder_;
  FolderCache& digests_;
  std::vector<Watched> watched_;
  std::vector<v1::FileState> common_folders_;  // Each with its DigestOfVisible.
};

}  // namespace towline

#endif  // TOWLINE_WORKER_EXEC_FILE_WATCH_H_
