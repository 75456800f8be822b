#ifndef TOWLINE_CLI_JOB_TASK_FLAGS_H_
#define TOWLINE_CLI_JOB_TASK_FLAGS_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cli/job/job.pb.h"
#include "cli/shell/flags.h"
#include "cli/shell/subcommand.h"
#include "client/options.h"

namespace towline::cli {

// What to run and how: the flags that `map` and `submit` share.
class TaskFlags {
 public:
  void Declare(Flags& flags);

  // A script looks like the value of --shell, so flags may follow it as they may any value. This
  // parses those for `owner`, which has these flags. Call it first.
  absl::Status ParseFlagsAfterScript(Subcommand& owner);

  // Whether the tasks are commands, and not calls of a named handler.
  bool is_command() const { return handler_.empty(); }

  // Whether a command or a handler is given.
  bool names_work() const { return !words_.empty() || !handler_.empty(); }

  // The arguments after the flags.
  const std::vector<std::string>& words() const { return words_; }

  bool has_keep() const { return keep_.has_value(); }

  // Returns the job that the flags describe.
  absl::StatusOr<JobSpec> MakeSpec() const;

  // Changes what the flags say about a job, other than its command or handler, and leaves the rest.
  absl::Status Amend(JobSpec& spec) const;

  // Sets what counts only for a new group.
  void SetGroupOptions(SubmitOptions& options) const;

 private:
  absl::Status AmendCommand(JobSpec& spec) const;

  std::string handler_;
  std::vector<std::string> words_;
  bool shell_ = false;
  std::vector<std::string> environment_;
  std::string workdir_;
  std::vector<std::string> send_;
  std::vector<std::string> returns_;

  std::optional<uint32_t> retries_;
  std::optional<absl::Duration> timeout_;
  bool at_most_once_ = false;
  std::optional<int32_t> priority_;
  std::map<std::string, std::string> labels_;
  std::map<std::string, uint32_t> resources_;

  std::optional<absl::Duration> keep_;
  bool durable_ = true;
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_JOB_TASK_FLAGS_H_
