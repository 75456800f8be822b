#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "cli/connection.h"
#include "cli/describe.h"
#include "cli/subcommand.h"
#include "cli/terminal.h"
#include "common/status.h"
#include "common/time.h"

namespace towline::cli {
namespace {

using Rows = std::vector<std::vector<std::string>>;

// Failures are printed in tables of this many rows, so that memory does not grow with the group.
constexpr size_t kRowsPerTable = 1000;

std::string GroupTable(const std::vector<v1::GroupInfo>& groups) {
  Rows rows = {
      {"GROUP", "STATE", "TOTAL", "WAITING", "RUNNING", "SUCCEEDED", "FAILED", "CANCELLED", "AGE"}};
  std::string reasons;
  for (const v1::GroupInfo& group : groups) {
    const v1::TaskCounts& counts = group.counts();
    rows.push_back({GroupLabel(group), StateName(counts), absl::StrCat(counts.total()),
                    absl::StrCat(counts.waiting()), absl::StrCat(counts.running()),
                    absl::StrCat(counts.succeeded()), absl::StrCat(counts.failed()),
                    absl::StrCat(counts.cancelled()),
                    ShortDuration(absl::Now() - FromProto(group.create_time()))});
    for (const std::string& reason : group.waiting_reasons()) {
      absl::StrAppend(&reasons, Printable(GroupLabel(group)), " waits: ", Printable(reason), "\n");
    }
  }
  return absl::StrCat(FormatTable(rows), reasons.empty() ? "" : "\n", reasons);
}

class Status final : public Subcommand {
 public:
  Help help() const override {
    return {"status", "Show groups, why their tasks wait, and what failed", "[GROUP]",
            "A group without a name is shown as @ID, by which it can be cancelled.\n\n"
            "Example:\n"
            "  towline status nightly --failed\n"};
  }

  void Declare(Flags& flags) override {
    flags.Optional("GROUP", group_, "Only this group");
    flags.Switch("--failed", failed_, "List its failed tasks, or else the groups that have some");
    flags.Switch("--json", json_, "Print a JSON object for each row, one to a line");
    connection_.DeclareWithData(flags);
  }

  absl::StatusOr<int> Run() override {
    TOWLINE_ASSIGN_OR_RETURN(const std::unique_ptr<Connection> connection,
                             Connection::Open(connection_));
    Client& client = connection->client();
    TOWLINE_RETURN_IF_ERROR(failed_ && !group_.empty() ? ShowFailures(client) : ShowGroups(client));
    return kExitOk;
  }

 private:
  absl::Status ShowGroups(Client& client) const {
    std::vector<v1::GroupInfo> groups;
    if (group_.empty()) {
      TOWLINE_ASSIGN_OR_RETURN(groups, client.ListGroups());
    } else {
      TOWLINE_ASSIGN_OR_RETURN(groups.emplace_back(), client.GetGroup(ParseGroup(group_)));
    }
    std::erase_if(groups, [this](const v1::GroupInfo& group) {
      return failed_ && group.counts().failed() + group.counts().cancelled() == 0;
    });
    for (v1::GroupInfo& group : groups) {
      if (!connection_.data_folder.empty() && !group.waiting_reasons().empty()) {
        group.clear_waiting_reasons();
        group.add_waiting_reasons(absl::StrCat("nothing runs in a data folder until: ",
                                               CommandFor("wait", connection_, group.name())));
      }
      if (json_) TOWLINE_RETURN_IF_ERROR(Print(ToJson(group)));
    }
    return json_ ? absl::OkStatus() : Print(GroupTable(groups));
  }

  absl::Status ShowFailures(Client& client) const {
    TOWLINE_ASSIGN_OR_RETURN(const GroupRef group, FindReadableGroup(client, group_));
    ResultStream<> results = client.Results(
        group,
        {.only_failed = true, .only_finished = true, .with_execution = true, .leave_blobs = true});
    Rows rows = {{"INDEX", "REASON", "ATTEMPTS", "WORKER", "MESSAGE"}};
    while (true) {
      TOWLINE_ASSIGN_OR_RETURN(const std::optional<Result<>> result, results.Next());
      if (!result.has_value()) return json_ ? absl::OkStatus() : Print(FormatTable(rows));
      const v1::Failure* failure = result->failure();
      if (failure == nullptr) continue;
      if (json_) {
        TOWLINE_RETURN_IF_ERROR(Print(ToJson(TaskRecord{
            .index = result->index(), .failure = failure, .execution = &result->execution()})));
        continue;
      }
      if (rows.size() > kRowsPerTable) {
        TOWLINE_RETURN_IF_ERROR(Print(FormatTable(rows)));
        rows.clear();
      }
      rows.push_back({absl::StrCat(result->index()), ReasonName(failure->reason()),
                      absl::StrCat(failure->attempts()),
                      failure->worker().empty() ? "-" : failure->worker(), failure->message()});
    }
  }

  std::string group_;
  bool failed_ = false;
  bool json_ = false;
  ConnectionFlags connection_;
};

}  // namespace

std::unique_ptr<Subcommand> StatusSubcommand() { return std::make_unique<Status>(); }

}  // namespace towline::cli
