#ifndef TOWLINE_CLI_JOB_JOB_H_
#define TOWLINE_CLI_JOB_JOB_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cli/connect/connection.h"
#include "cli/job/command_tasks.h"
#include "cli/job/job.pb.h"
#include "client/blobs.h"
#include "client/options.h"

namespace towline::cli {

// Makes the tasks of a JobSpec, which are commands or calls of a handler. The const calls are
// thread-safe, also beside MakeInput and ClaimReturns. Whatever is the user's mistake is
// INVALID_ARGUMENT.
class Job {
 public:
  static absl::StatusOr<Job> Create(JobSpec spec);

  // Reads and uploads the files that are sent once, and completes spec() and options().
  absl::Status Prepare(Blobs& blobs);

  const JobSpec& spec() const { return spec_; }

  // With the shared packet.
  const SubmitOptions& options() const { return options_; }

  // Null for a handler.
  const CommandTasks* command() const { return command_.has_value() ? &*command_ : nullptr; }

  // `position` counts the items from 0.
  absl::StatusOr<Input> MakeInput(const CommandItem& item, uint64_t position, Blobs& blobs);

  // Call it once for each item of a list. It refuses one whose placeholders give a --return path
  // that an earlier item has, before any work is spent on it. A path that is the same for all, or
  // ends with "/", may be a folder that tasks share, so only the files that arrive can tell.
  absl::Status ClaimReturns(const CommandItem& item, uint64_t position);

  // The paths that a task may return, or nothing if they cannot be told. `item` may be null.
  std::optional<std::vector<std::string>> ReturnPaths(const CommandItem* item,
                                                      uint64_t index) const;

 private:
  explicit Job(JobSpec spec) : spec_(std::move(spec)) {}

  JobSpec spec_;
  std::optional<CommandTasks> command_;
  SubmitOptions options_;

  absl::flat_hash_map<PathDigest, uint64_t> claims_;  // The position of the item that has it.
};

// Returns what a group may keep of a prepared job, for all to read. Its `files` must fit.
std::string MakeNote(JobSpec spec);

// Returns a group's note, if `map` wrote it. `group` must be from GetGroup.
std::optional<JobSpec> ReadNote(const v1::GroupInfo& group);

// A group from format 1 has the values of --env in its command, and so in its digest. If `spec` has
// the same values, this gives it that command's, and returns true.
bool TakeStoredVariables(const JobSpec& stored, JobSpec& spec);

// The command as it was typed, or "--handler NAME".
std::string DescribeJob(const JobSpec& spec);

// Returns the worker that can run the job on this machine. With 0 `slots` it has the job's, or
// chooses.
absl::StatusOr<LocalWorker> LocalWorkerFor(const JobSpec& spec, std::string group, uint32_t slots);

}  // namespace towline::cli

#endif  // TOWLINE_CLI_JOB_JOB_H_
