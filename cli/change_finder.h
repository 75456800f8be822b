// Resuming: which of a group's results are out of date, because a file has changed.

#ifndef TOWLINE_CLI_CHANGE_FINDER_H_
#define TOWLINE_CLI_CHANGE_FINDER_H_

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cli/job.h"
#include "client/client.h"
#include "worker/command_watch.h"

namespace towline::cli {

// Sets JobSpec.files to the files here that the command names, as they are now.
void ListFilesOfCommand(JobSpec& spec);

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
  FileChange change = FileChange::kNone;
  std::string path;
};

// Not thread-safe. The client and the job must outlive it.
class ChangeFinder {
 public:
  ChangeFinder(Client& client, const Job& job, uint64_t group_id, std::string return_folder)
      : client_(client),
        job_(job),
        group_(GroupRef::Id(group_id)),
        return_folder_(std::move(return_folder)) {}

  // Returns one of the note's `files` that has changed, unless the group's tasks write to it.
  absl::StatusOr<std::optional<std::string>> FindInCommand(const JobSpec& note);

  // Sets each task's `change` and `path`. `note` is the group's. INVALID_ARGUMENT if a task is out
  // of date, and running it again would replace a returned file that the user has changed.
  absl::Status Find(std::vector<KnownTask>& tasks, const JobSpec& note);

 private:
  // `output` is that of the task's result, and empty without one.
  absl::Status CheckCommand(KnownTask& task, const Packet& output);
  absl::Status CheckReport(KnownTask& task, const v1::FileReport& report);
  absl::Status CheckSent(KnownTask& task, const Packet& output);
  absl::Status CheckReturned(const KnownTask& task, const Packet& output,
                             const v1::CommandResult& head);

  // How many of the group's finished tasks have changed the file.
  absl::StatusOr<uint64_t> CountWriters(const std::string& path);

  Client& client_;
  const Job& job_;
  GroupRef group_;
  std::string return_folder_;

  // After a correction, the job can send other paths than a finished task was sent.
  bool sends_same_paths_ = true;

  // It takes all results to make this, so that waits until a change has to be explained.
  std::optional<absl::flat_hash_map<PathDigest, uint64_t>> writers_;
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_CHANGE_FINDER_H_
