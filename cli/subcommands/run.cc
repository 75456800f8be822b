#include <csignal>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "cli/connect/connection.h"
#include "cli/shell/signals.h"
#include "cli/shell/subcommand.h"
#include "cli/shell/terminal.h"
#include "client/middleware/runner.h"
#include "common/program.h"
#include "common/status.h"

namespace towline::cli {
namespace {

class RunTeam final : public Subcommand {
 public:
  Help help() const override {
    return {"run", "Run the nodes of a team", "-- PROGRAM [ARGUMENT...]",
            "Each node finds its team, id, role and coordinator in its environment. Without an\n"
            "address the coordinator is embedded. If a node fails, the others are ended and the\n"
            "exit status is 1. Signals are passed on, and a second one kills the nodes.\n\n"
            "Example:\n"
            "  towline run --team train --size 4 --role collector --role 0=learner -- ./train\n"};
  }

  void Declare(Flags& flags) override {
    flags.Value("--team", "NAME", options_.team, "What the nodes join; needed with an address");
    flags.Value("--size", "N", size_, "The number of nodes in the whole team");
    flags.Value("--role", "[ID=]ROLE", roles_, "The role of every node, or of one; repeatable");
    flags.Value("--first-id", "ID", options_.first_id, "The first node to start here (0)");
    flags.Value("--count", "N", options_.count, "How many to start here (all the rest)");
    flags.Switch("--auto-recover", options_.auto_recover, "Start a node that fails again");
    flags.Value("--max-restarts", "N", max_restarts_, "How often, for each node (3)");
    flags.Value("--recovery", "TIME", options_.recovery, "How long the others wait for it (1m)");
    flags.Value("--grace", "TIME", options_.grace, "From ending the nodes to killing them (10s)");
    DeclareEndpoint(flags, connection_.endpoint);
    flags.Rest(options_.command);
  }

  absl::StatusOr<int> Run() override {
    const bool embedded = !connection_.NamesCluster();
    TOWLINE_RETURN_IF_ERROR(CompleteOptions(embedded));
    CatchSignals(2);
    RaiseOpenFileLimit();
    TOWLINE_ASSIGN_OR_RETURN(
        const std::unique_ptr<Connection> connection,
        embedded ? Connection::Embed(connection_, std::nullopt) : Connection::Open(connection_));
    options_.endpoint = connection->endpoint();

    middleware::Runner runner(options_);
    Latch ended;
    std::thread signals([&] {
      if (ended.AwaitSignal()) runner.Signal(CaughtSignal());
      if (ended.AwaitSignal()) runner.Signal(SIGKILL);
    });
    const absl::Status status = runner.Run();
    ended.Set();
    signals.join();
    if (CaughtSignal() != 0) return kExitSignal + CaughtSignal();
    if (absl::IsAborted(status)) {
      Note(status.message());
      return kExitTasksFailed;
    }
    TOWLINE_RETURN_IF_ERROR(status);
    return kExitOk;
  }

 private:
  absl::Status CompleteOptions(bool embedded) {
    if (!size_.has_value()) return absl::InvalidArgumentError("give the team's --size");
    options_.size = *size_;
    if (max_restarts_.has_value() && !options_.auto_recover) {
      return absl::InvalidArgumentError("--max-restarts needs --auto-recover");
    }
    options_.max_restarts = max_restarts_.value_or(options_.max_restarts);
    if (embedded && (options_.first_id > 0 || options_.count.value_or(*size_) < *size_)) {
      return absl::InvalidArgumentError(
          "the rest of the team could not reach an embedded coordinator; give an --address");
    }
    if (embedded && options_.team.empty()) options_.team = "local";
    options_.on_restart = [](const std::string& message) { Note(message); };
    for (const std::string& text : roles_) {
      TOWLINE_RETURN_IF_ERROR(WithContext(AddRole(text), absl::StrCat("--role ", text)));
    }
    return absl::OkStatus();
  }

  absl::Status AddRole(const std::string& text) {
    const size_t equals = text.find('=');
    std::string* role = &options_.role;
    if (equals != std::string::npos) {
      uint32_t id = 0;
      TOWLINE_RETURN_IF_ERROR(ParseValue(text.substr(0, equals), id));
      role = &options_.roles[id];
    }
    if (!role->empty()) {
      return absl::InvalidArgumentError("a node has one role; give each its own as ID=ROLE");
    }
    return ParseValue(equals == std::string::npos ? text : text.substr(equals + 1), *role);
  }

  ConnectionFlags connection_;
  middleware::RunnerOptions options_;
  std::optional<uint32_t> size_;
  std::optional<uint32_t> max_restarts_;
  std::vector<std::string> roles_;
};

}  // namespace

std::unique_ptr<Subcommand> RunSubcommand() { return std::make_unique<RunTeam>(); }

}  // namespace towline::cli
