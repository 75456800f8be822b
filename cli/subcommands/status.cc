#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "cli/connect/connection.h"
#include "cli/job/command_tasks.h"
#include "cli/job/job.h"
#include "cli/job/task_items.h"
#include "cli/output/describe.h"
#include "cli/output/printer.h"
#include "cli/output/python_calls.h"
#include "cli/shell/subcommand.h"
#include "cli/shell/terminal.h"
#include "client/command/encoding.h"
#include "common/limits.h"
#include "common/status.h"

namespace towline::cli {
namespace {

using Row = std::vector<std::string>;
using Groups = std::vector<v1::GroupInfo>;

// Failures are printed in tables of this many rows, so that memory does not grow with the group.
constexpr size_t kRowsPerTable = 1000;

// How many tasks the view of one group lists.
constexpr size_t kRunningShown = 20;
constexpr size_t kFailuresShown = 5;

constexpr size_t kMaxItemCellBytes = 100;
constexpr size_t kMaxErrorLineBytes = 300;
constexpr uint64_t kMaxSearchedOutputBytes = 64 * kMiB;

// "resize: b.png", or the one of the two that the task has.
std::string ItemCell(const std::string& title, const std::optional<CommandItem>& item) {
  if (!item.has_value() || (!title.empty() && item->text == title)) {
    return title.empty() ? "-" : title;
  }
  return absl::StrCat(title, title.empty() ? "" : ": ", ItemLabel(*item, kMaxItemCellBytes));
}

// A task counts as running for as long as its worker may come back.
std::string WorkerCell(const std::string& name, const std::vector<v1::WorkerInfo>& workers) {
  const auto worker = std::ranges::find(workers, name, &v1::WorkerInfo::name);
  const bool is_away = worker != workers.end() && worker->state() == v1::WORKER_STATE_DISCONNECTED;
  return is_away ? name + " (disconnected)" : name;
}

// Leaves out the columns with these headings.
std::string TableWithout(std::vector<Row> rows, const Row& headings) {
  for (const std::string& heading : headings) {
    const auto column = std::ranges::find(rows[0], heading) - rows[0].begin();
    if (std::cmp_equal(column, rows[0].size())) continue;
    for (Row& row : rows) row.erase(row.begin() + column);
  }
  return FormatTable(rows);
}

std::string GroupTable(const Groups& groups) {
  std::vector<Row> rows = {
      {"GROUP", "STATE", "TOTAL", "WAITING", "RUNNING", "SUCCEEDED", "FAILED", "CANCELLED", "AGE"}};
  std::string reasons;
  Row unused = {"CANCELLED"};
  for (const v1::GroupInfo& group : groups) {
    const v1::TaskCounts& counts = group.counts();
    rows.push_back({GroupLabel(group), StateName(counts), absl::StrCat(counts.total()),
                    absl::StrCat(counts.waiting()), absl::StrCat(counts.running()),
                    absl::StrCat(counts.succeeded()), absl::StrCat(counts.failed()),
                    absl::StrCat(counts.cancelled()), Age(group.create_time())});
    if (counts.cancelled() > 0) unused.clear();
    for (const std::string& reason : group.waiting_reasons()) {
      absl::StrAppend(&reasons, Printable(GroupLabel(group)), " waits: ", Printable(reason), "\n");
    }
  }
  return absl::StrCat(TableWithout(std::move(rows), unused), reasons.empty() ? "" : "\n", reasons);
}

std::string TitleTable(const v1::GroupInfo& group) {
  std::vector<Row> rows = {
      {"TITLE", "TOTAL", "WAITING", "RUNNING", "SUCCEEDED", "FAILED", "CANCELLED"}};
  for (const auto& [title, counts] : group.titles()) {
    rows.push_back({title, absl::StrCat(counts.total()), absl::StrCat(counts.waiting()),
                    absl::StrCat(counts.running()), absl::StrCat(counts.succeeded()),
                    absl::StrCat(counts.failed()), absl::StrCat(counts.cancelled())});
  }
  std::sort(rows.begin() + 1, rows.end());
  return TableWithout(std::move(rows), group.counts().cancelled() == 0 ? Row{"CANCELLED"} : Row{});
}

// The last line of a command's stderr, which tends to say why it failed. Empty if there is none, or
// it would take long to fetch.
absl::StatusOr<std::string> LastErrorLine(const Packet& output, Blobs& blobs) {
  if (!IsCommandResult(output) || output.blob().size_bytes() > kMaxSearchedOutputBytes) return "";
  std::string tail;
  const auto keep_tail = [&tail](absl::string_view piece) {
    absl::StrAppend(&tail, piece);
    tail.erase(0, tail.size() - std::min<size_t>(tail.size(), 64 * kKiB));
    return absl::OkStatus();
  };
  const auto ignore = [](absl::string_view) { return absl::OkStatus(); };
  TOWLINE_RETURN_IF_ERROR(ReadStreams(output, blobs, ignore, keep_tail).status());
  absl::StripTrailingAsciiWhitespace(&tail);
  tail.erase(0, tail.find_last_of("\r\n") + 1);
  return ItemLabel({.text = std::string(absl::StripAsciiWhitespace(tail))}, kMaxErrorLineBytes);
}

class Status final : public Subcommand {
 public:
  Help help() const override {
    return {"status", "Show groups, why their tasks wait, and what failed", "[GROUP]",
            "With GROUP it also shows the command, and some running and failed tasks. A group\n"
            "without a name is shown as @ID, by which it can be cancelled.\n\n"
            "Example:\n"
            "  towline status nightly --failed\n"
            "  towline status --data .towline thumbs --failed --json | jq -r .item\n"};
  }

  void Declare(Flags& flags) override {
    flags.Optional("GROUP", group_, "Only this group");
    flags.Switch("--failed", failed_, "List the failed and cancelled tasks: their items, and why");
    flags.Switch("--json", json_, "Print a JSON object for each row, one to a line");
    flags_.DeclareWithData(flags);
  }

  absl::StatusOr<int> Run() override {
    TOWLINE_ASSIGN_OR_RETURN(connection_, Connection::Open(flags_));
    Groups groups;
    if (group_.empty()) {
      TOWLINE_ASSIGN_OR_RETURN(groups, client().ListGroups());
    } else {
      TOWLINE_ASSIGN_OR_RETURN(groups.emplace_back(), failed_
                                                          ? FindReadableGroup(client(), group_)
                                                          : client().GetGroup(ParseGroup(group_)));
    }
    TOWLINE_RETURN_IF_ERROR(failed_ ? ShowFailures(groups, SIZE_MAX) : ShowGroups(groups));
    if (!failed_ && !json_ && !group_.empty()) TOWLINE_RETURN_IF_ERROR(ShowDetails(groups[0]));
    return kExitOk;
  }

 private:
  Client& client() const { return connection_->client(); }

  // A data folder has one worker, of which there is nothing to tell.
  Row Unused() const { return flags_.data_folder.empty() ? Row{} : Row{"WORKER"}; }

  absl::Status ShowGroups(Groups& groups) const {
    for (v1::GroupInfo& group : groups) {
      const bool stalled = group.stalled() || connection_->is_idle();
      if (!flags_.data_folder.empty() && stalled && !group.waiting_reasons().empty()) {
        // A script that is running has its own reasons, such as resources that it lacks.
        TOWLINE_ASSIGN_OR_RETURN(const bool has_calls, HasCalls(client(), group));
        if (!has_calls || connection_->is_idle()) {
          group.clear_waiting_reasons();
          group.add_waiting_reasons(has_calls ? kWhyCallsAreIdle : WhyIdle(flags_, group));
        }
      }
      if (json_) TOWLINE_RETURN_IF_ERROR(Print(ToJson(group)));
    }
    return json_ ? absl::OkStatus() : Print(GroupTable(groups));
  }

  absl::Status ShowDetails(const v1::GroupInfo& group) const {
    if (const std::optional<JobSpec> spec = ReadNote(group); spec.has_value()) {
      TOWLINE_RETURN_IF_ERROR(Print("\nCommand: " + Printable(DescribeJob(*spec)) + "\n"));
    }
    if (!group.titles().empty()) TOWLINE_RETURN_IF_ERROR(Print("\n" + TitleTable(group)));
    if (group.counts().running() > 0) TOWLINE_RETURN_IF_ERROR(ShowRunning(group));
    const uint64_t failures = group.counts().failed() + group.counts().cancelled();
    if (failures == 0 || group.name().empty()) return absl::OkStatus();
    TOWLINE_RETURN_IF_ERROR(Print("\nFailed:\n"));
    TOWLINE_RETURN_IF_ERROR(ShowFailures({group}, kFailuresShown));
    if (failures <= kFailuresShown) return absl::OkStatus();
    return Print(Printable(absl::StrCat("and ", failures - kFailuresShown, " more: ",
                                        CommandFor("status", flags_, group.name(), "--failed"))) +
                 "\n");
  }

  absl::Status ShowRunning(const v1::GroupInfo& group) const {
    TOWLINE_ASSIGN_OR_RETURN(std::vector<v1::TaskInfo> tasks,
                             client().GetTasks(GroupRef::Id(group.id())));
    if (tasks.empty()) return absl::OkStatus();
    tasks.resize(std::min(tasks.size(), kRunningShown));
    TOWLINE_ASSIGN_OR_RETURN(const std::vector<v1::WorkerInfo> workers, client().ListWorkers());
    ItemFinder items(client(), group.id());
    std::vector<Row> rows = {{"INDEX", "TIME", "WORKER", "ITEM"}};
    for (const v1::TaskInfo& task : tasks) {
      TOWLINE_ASSIGN_OR_RETURN(const std::optional<CommandItem> item, items.Find(task.index()));
      rows.push_back({absl::StrCat(task.index()),
                      task.has_dispatch_time() ? Age(task.dispatch_time()) : "-",
                      WorkerCell(task.worker(), workers), ItemCell(task.title(), item)});
    }
    std::string text = "\nRunning:\n" + TableWithout(std::move(rows), Unused());
    if (group.counts().running() > kRunningShown) {
      absl::StrAppend(&text, "and ", group.counts().running() - kRunningShown, " more\n");
    }
    return Print(text);
  }

  // `most` is for each group.
  absl::Status ShowFailures(const Groups& groups, size_t most) const {
    std::vector<Row> rows = {{"GROUP", "INDEX", "ITEM", "REASON", "WORKER", "MESSAGE"}};
    Row unused = Unused();
    if (!group_.empty()) unused.emplace_back("GROUP");
    for (const v1::GroupInfo& group : groups) {
      if (group.name().empty() || group.counts().failed() + group.counts().cancelled() == 0)
        continue;
      ItemFinder items(client(), group.id());
      ResultStream<> results = client().Results(GroupRef::Id(group.id()), {.only_failed = true,
                                                                           .only_finished = true,
                                                                           .with_execution = true,
                                                                           .leave_blobs = true});
      for (size_t count = 0; count < most; ++count) {
        TOWLINE_ASSIGN_OR_RETURN(const std::optional<Result<>> result, results.Next());
        if (!result.has_value()) break;
        if (rows.size() > kRowsPerTable) {
          TOWLINE_RETURN_IF_ERROR(Print(TableWithout(rows, unused)));
          rows.resize(1);
        }
        TOWLINE_RETURN_IF_ERROR(AddFailure(group.name(), *result, items, rows));
      }
    }
    if (json_) return absl::OkStatus();
    if (rows.size() == 1) return Print("No task has failed.\n");
    return Print(TableWithout(std::move(rows), unused));
  }

  // Prints the failure as JSON, or adds a row for it.
  absl::Status AddFailure(const std::string& group, const Result<>& result, ItemFinder& items,
                          std::vector<Row>& rows) const {
    if (result.failure() == nullptr) return result.status();
    const v1::Failure& failure = *result.failure();
    TOWLINE_ASSIGN_OR_RETURN(const std::optional<CommandItem> item, items.Find(result.index()));
    TOWLINE_ASSIGN_OR_RETURN(const std::string error_line,
                             LastErrorLine(result.failed_output(), client().blobs()));
    if (json_) {
      return Print(ToJson(TaskRecord{.group = &group,
                                     .index = result.index(),
                                     .item = item.has_value() ? &item->text : nullptr,
                                     .failure = &failure,
                                     .execution = &result.execution(),
                                     .last_error_line = error_line}));
    }
    TOWLINE_ASSIGN_OR_RETURN(const std::string title, items.FindTitle(result.index()));
    std::string message = failure.message();
    if (failure.attempts() > 1) absl::StrAppend(&message, " (", failure.attempts(), " attempts)");
    if (!error_line.empty()) absl::StrAppend(&message, ": ", error_line);
    rows.push_back({group, absl::StrCat(result.index()), ItemCell(title, item),
                    ReasonName(failure.reason()), failure.worker().empty() ? "-" : failure.worker(),
                    std::move(message)});
    return absl::OkStatus();
  }

  std::string group_;
  bool failed_ = false;
  bool json_ = false;
  ConnectionFlags flags_;
  std::unique_ptr<Connection> connection_;
};

}  // namespace

std::unique_ptr<Subcommand> StatusSubcommand() { return std::make_unique<Status>(); }

}  // namespace towline::cli
