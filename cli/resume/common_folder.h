#ifndef TOWLINE_CLI_RESUME_COMMON_FOLDER_H_
#define TOWLINE_CLI_RESUME_COMMON_FOLDER_H_

#include <cstdint>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "cli/job/job.pb.h"
#include "client/command/paths.h"
#include "towline/v1/command.pb.h"

namespace towline::cli {

// A folder or pattern that a command names for every item, as in `--model weights/`. To list it
// around each task would cost too much, so this compares its times of change with the tasks' runs.
class CommonFolder {
 public:
  // As they are now. `paths` are those of the job's command.
  static std::vector<CommonFolder> Find(const JobSpec& spec, const CommandPaths& paths);

  const std::string& path() const { return path_; }

  // Whether it has changed since a task ended. Never if it holds one of `own_paths`, which the task
  // names for itself: then it only tells where those are.
  bool HasChangedFor(const v1::FileReport& report, const std::set<std::string>& own_paths) const;

  // Call it for each task of the group, before `is_output`.
  void Learn(const v1::FileReport& report);

  // Whether something in it was changed while a task ran.
  bool is_output() const { return is_output_; }

 private:
  CommonFolder(std::string path, std::vector<int64_t> change_nanos)
      : path_(std::move(path)), change_nanos_(std::move(change_nanos)) {}

  std::string path_;
  std::vector<int64_t> change_nanos_;  // Sorted, and not empty.
  bool is_output_ = false;
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_RESUME_COMMON_FOLDER_H_
