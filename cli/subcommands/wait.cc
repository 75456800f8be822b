#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "cli/connect/connection.h"
#include "cli/job/job.h"
#include "cli/job/task_items.h"
#include "cli/output/printer.h"
#include "cli/output/python_calls.h"
#include "cli/output/watcher.h"
#include "cli/resume/change_finder.h"
#include "cli/shell/signals.h"
#include "cli/shell/subcommand.h"
#include "cli/shell/terminal.h"
#include "common/status.h"
#include "worker/machine/cpus.h"

namespace towline::cli {
namespace {

// `job` is from the group's note.
absl::Status RefuseChangedCommand(Client& client, const v1::GroupInfo& group, const Job& job) {
  TOWLINE_ASSIGN_OR_RETURN(const std::optional<std::string> file,
                           ChangeFinder(client, job, group.id(), ".").FindInCommand(job.spec()));
  if (!file.has_value()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the group `", group.name(), "` was made before ", *file,
                   " was changed; to run the rest with it, use `towline map --retry-failed`"));
}

class Wait final : public Subcommand {
 public:
  Help help() const override {
    return {"wait", "Wait for a group's tasks, and print their outputs in order", "GROUP",
            "It also writes the files that they return. With --data, it runs the unfinished\n"
            "tasks itself. The exit status is as for `map`. Ctrl-C cancels nothing.\n\n"
            "Example:\n"
            "  towline wait nightly > report.txt\n"};
  }

  void Declare(Flags& flags) override {
    flags.Required("GROUP", group_, "The group's name");
    flags.Value("--index", "N", indices_, "Only this task; repeatable");
    flags.Value("-j,--jobs", "N", jobs_, "With --data: run N tasks at once (as for its `map`)");
    flags.Value("--gpus", "LIST", gpus_, "With --data: the GPUs for its tasks (as for its `map`)");
    output_.Declare(flags);
    connection_.DeclareWithData(flags);
  }

  absl::StatusOr<int> Run() override {
    const uint32_t slots = jobs_.has_value() ? jobs_->For(UsableCpus()) : 0;
    if ((slots != 0 || !gpus_.empty()) && connection_.data_folder.empty()) {
      return absl::InvalidArgumentError(
          "-j and --gpus need --data; a cluster's workers have their own");
    }
    TOWLINE_RETURN_IF_ERROR(output_.Check());
    output_.spare_changed_files = true;
    CatchSignals(1);
    TOWLINE_ASSIGN_OR_RETURN(const std::unique_ptr<Connection> connection,
                             Connection::Open(connection_));
    TOWLINE_ASSIGN_OR_RETURN(const v1::GroupInfo group,
                             FindReadableGroup(connection->client(), group_));
    TOWLINE_ASSIGN_OR_RETURN(const bool has_calls, HasCalls(connection->client(), group));
    if (has_calls) return AwaitCalls(*connection, group);
    GroupWatch watch = {.indices = indices_, .worker = {slots, group.name()}};
    std::optional<Job> job;
    if (std::optional<JobSpec> spec = ReadNote(group); spec.has_value()) {
      if (!gpus_.empty()) spec->set_gpus(gpus_);
      const bool runs_tasks = !connection_.data_folder.empty() && !group.has_finish_time();
      if (runs_tasks) {
        TOWLINE_ASSIGN_OR_RETURN(watch.worker, LocalWorkerFor(*spec, group.name(), slots));
      }
      spec->clear_send();  // Nothing is submitted, so those files need not be here.
      TOWLINE_ASSIGN_OR_RETURN(job, Job::Create(*std::move(spec)));
      watch.job = &*job;
      if (runs_tasks)
        TOWLINE_RETURN_IF_ERROR(RefuseChangedCommand(connection->client(), group, *job));
    }
    return WatchGroup(*connection, group, output_, watch);
  }

 private:
  absl::StatusOr<int> AwaitCalls(Connection& connection, const v1::GroupInfo& group) const {
    if (output_.shapes_results()) {
      return absl::InvalidArgumentError(
          absl::StrCat("the group `", group.name(),
                       "` has Python calls, whose results only their script can read"));
    }
    TOWLINE_ASSIGN_OR_RETURN(const uint64_t failed,
                             ShowCalls(connection, group, {.indices = indices_, .follow = true}));
    Client& client = connection.client();
    TOWLINE_ASSIGN_OR_RETURN(const v1::GroupInfo now, client.GetGroup(GroupRef::Id(group.id())));
    bool unfinished = !now.has_finish_time();
    if (!indices_.empty()) {
      TOWLINE_ASSIGN_OR_RETURN(const std::vector<v1::TaskInfo> tasks,
                               client.GetTasks(GroupRef::Id(group.id()), {.indices = indices_}));
      unfinished = std::ranges::any_of(tasks, IsUnfinished);
    }
    if (unfinished && connection.is_idle()) {
      return absl::FailedPreconditionError(absl::StrCat(
          "the group `", group.name(), "` has unfinished calls, and ", kWhyCallsAreIdle));
    }
    Note(absl::StrCat(now.counts().succeeded(), " of ", Count(now.counts().total(), "Python call"),
                      " succeeded; run their script again for the results"));
    return failed > 0 ? kExitTasksFailed : kExitOk;
  }

  std::string group_;
  std::vector<uint64_t> indices_;
  std::optional<JobCount> jobs_;
  std::string gpus_;
  OutputFlags output_;
  ConnectionFlags connection_;
};

}  // namespace

std::unique_ptr<Subcommand> WaitSubcommand() { return std::make_unique<Wait>(); }

}  // namespace towline::cli
