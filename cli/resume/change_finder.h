// Resuming: which of a group's results are out of date, because a file has changed.

#ifndef TOWLINE_CLI_RESUME_CHANGE_FINDER_H_
#define TOWLINE_CLI_RESUME_CHANGE_FINDER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "cli/job/job.h"
#include "cli/job/return_guard.h"
#include "client/client.h"
#include "client/command/file_state.h"
#include "client/command/paths.h"

namespace towline::cli {

// An item for which the group has a task.
struct KnownTask {
  // Notes what has become of one of its files. The worst news stands.
  void Note(FileChange news, const std::string& file) {
    if (news <= change) return;
    change = news;
    path = file;
  }

  const v1::TaskInfo& info;
  const CommandItem& item;
  bool is_retried = false;  // It runs again in any case.

  FileChange change = FileChange::kNone;
  std::string path;

  // A new or changed file that may be its input. If it is its output, a rerun would destroy it.
  std::string doubtful_path;
};

// Not thread-safe. The client and the job must outlive it.
class ChangeFinder {
 public:
  ChangeFinder(Client& client, const Job& job, uint64_t group_id, std::string return_folder,
               bool doubts_are_changes = false);

  // Returns one of the note's `files` that has changed, unless the group's tasks write to it.
  absl::StatusOr<std::optional<std::string>> FindInCommand(const JobSpec& note);

  // Returns a file that only one of the two has, unless the group's tasks have made or removed it.
  absl::StatusOr<std::optional<std::string>> FindNewOrGone(const JobSpec& old, const JobSpec& now);

  // Sets `note.common_folders`, and returns whether they differ from those of `old`, the group's
  // note so far. With `forgives`, no change up to now casts doubt on a result.
  absl::StatusOr<bool> ReviewCommonFolders(const JobSpec& old, bool forgives, JobSpec& note);

  // Fills in the rest of each task. `note` is the group's. INVALID_ARGUMENT if a task is out of
  // date, and running it again would replace a returned file that the user has changed.
  absl::Status Find(std::vector<KnownTask>& tasks, const JobSpec& note);

 private:
  // What the group's finished tasks have done to a file.
  struct Writers {
    uint64_t count = 0;
    uint64_t size_bytes = 0;  // These two are as the latest of them left it.
    int64_t modify_nanos = 0;
    bool left_it_differently = false;
  };

  // Of the tasks that have listed a common folder, how many there are and how many saw it change.
  struct Listers {
    uint64_t count = 0;
    uint64_t writers = 0;
  };

  // The check of one task of a command.
  struct Check {
    KnownTask& task;
    const Packet& output;  // Empty without a result.
    std::set<std::string> changed_inputs;
  };

  absl::Status FindForCommand(absl::Span<KnownTask> tasks, uint64_t first_watched_index);
  absl::Status FindForHandler(absl::Span<KnownTask> tasks, uint64_t first_watched_index);
  absl::Status CheckSent(Check& check, const Packet& input);
  absl::Status CheckReport(Check& check, const v1::FileReport& report);
  void CheckCommonFolders(KnownTask& task, const v1::FileReport& report) const;
  absl::Status CheckFile(Check& check, const std::string& folder, const v1::FileState& file);
  absl::Status CheckReturned(const Check& check, const v1::CommandResult& head);

  absl::Status ReadReports();
  absl::StatusOr<Writers> WritersOf(const std::string& path);

  Client& client_;
  const Job& job_;
  GroupRef group_;
  std::string return_folder_;
  bool returns_here_;  // Into the folder that files are sent from.
  bool doubts_are_changes_;
  ReturnGuard guard_;
  CommandPaths paths_;
  std::unique_ptr<FolderCache> folder_digests_ = std::make_unique<FolderCache>();

  // After a correction, the job can send other paths than a finished task was sent.
  bool sends_same_paths_ = true;

  google::protobuf::RepeatedPtrField<JobSpec::CommonFolder> common_folders_;

  // It takes all results to make this, so that waits until a change has to be explained.
  std::optional<absl::flat_hash_map<PathDigest, Writers>> writers_;
  absl::flat_hash_map<std::string, Listers> listers_;
  uint64_t reports_ = 0;
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_RESUME_CHANGE_FINDER_H_
