// `cancel`, `retry` and `release`: each makes one call about one group.

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "cli/connect/connection.h"
#include "cli/output/python_calls.h"
#include "cli/shell/subcommand.h"
#include "cli/shell/terminal.h"
#include "common/status.h"

namespace towline::cli {
namespace {

class ChangeGroup : public Subcommand {
 public:
  void Declare(Flags& flags) final {
    flags.Required("GROUP", group_, "The group's name, or @ID");
    DeclareMore(flags);
    connection_.DeclareWithData(flags);
  }

  absl::StatusOr<int> Run() final {
    TOWLINE_ASSIGN_OR_RETURN(const std::unique_ptr<Connection> connection,
                             Connection::Open(connection_));
    TOWLINE_ASSIGN_OR_RETURN(const std::string change,
                             Change(connection->client(), ParseGroup(group_)));
    TOWLINE_RETURN_IF_ERROR(Print(absl::StrCat(Printable(group_), ": ", change, "\n")));
    return kExitOk;
  }

 protected:
  bool in_data_folder() const { return !connection_.data_folder.empty(); }

 private:
  virtual void DeclareMore(Flags& /*flags*/) {}

  // Returns what was done, for people.
  virtual absl::StatusOr<std::string> Change(Client& client, const GroupRef& group) = 0;

  std::string group_;
  ConnectionFlags connection_;
};

class Cancel final : public ChangeGroup {
 public:
  Help help() const override {
    return {"cancel", "Stop a group's unfinished tasks", "GROUP",
            "Example:\n"
            "  towline cancel nightly --index 3\n"};
  }

 private:
  void DeclareMore(Flags& flags) override {
    flags.Value("--index", "N", indices_, "Cancel only this task; repeatable");
  }

  absl::StatusOr<std::string> Change(Client& client, const GroupRef& group) override {
    TOWLINE_ASSIGN_OR_RETURN(const uint64_t count, client.Cancel(group, indices_));
    return "cancelled " + Count(count, "task");
  }

  std::vector<uint64_t> indices_;
};

class Retry final : public ChangeGroup {
 public:
  Help help() const override {
    return {
        "retry", "Run a group's failed and cancelled tasks again", "GROUP",
        "They run as they were; `map --retry-failed` can correct them. With --data, they run at\n"
        "the next `wait` or `map` on that folder.\n\n"
        "Example:\n"
        "  towline retry nightly && towline wait nightly\n"};
  }

 private:
  void DeclareMore(Flags& flags) override {
    flags.Value("--index", "N", indices_, "Retry only this task; repeatable");
  }

  absl::StatusOr<std::string> Change(Client& client, const GroupRef& group) override {
    TOWLINE_ASSIGN_OR_RETURN(const uint64_t count, client.Retry(group, indices_));
    std::string change = Count(count, "task") + " will run again";
    if (count == 0 || !in_data_folder()) return change;
    TOWLINE_ASSIGN_OR_RETURN(const v1::GroupInfo info, client.GetGroup(group));
    TOWLINE_ASSIGN_OR_RETURN(const bool has_calls, HasCalls(client, info));
    return has_calls ? change + ", with their Python script" : change;
  }

  std::vector<uint64_t> indices_;
};

class Release final : public ChangeGroup {
 public:
  Help help() const override {
    return {"release", "Cancel a group, forget its results and free its name", "GROUP",
            "Example:\n"
            "  towline release nightly\n"};
  }

 private:
  absl::StatusOr<std::string> Change(Client& client, const GroupRef& group) override {
    TOWLINE_RETURN_IF_ERROR(client.Release(group));
    return "released";
  }
};

}  // namespace

std::unique_ptr<Subcommand> CancelSubcommand() { return std::make_unique<Cancel>(); }
std::unique_ptr<Subcommand> RetrySubcommand() { return std::make_unique<Retry>(); }
std::unique_ptr<Subcommand> ReleaseSubcommand() { return std::make_unique<Release>(); }

}  // namespace towline::cli
