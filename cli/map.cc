#include <unistd.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "cli/connection.h"
#include "cli/feeder.h"
#include "cli/items.h"
#include "cli/printer.h"
#include "cli/signals.h"
#include "cli/subcommand.h"
#include "cli/task_flags.h"
#include "cli/terminal.h"
#include "cli/watcher.h"
#include "common/channel.h"
#include "common/limits.h"
#include "common/sha256.h"
#include "common/status.h"
#include "common/text.h"
#include "worker/command.h"

namespace towline::cli {
namespace {

constexpr size_t kMaxPendingBytes = 64 * kMiB;

// Returns how many tasks a group had when a mark was first put on it. The mark is the request id of
// a Submit without inputs, whose answer the group remembers for life.
absl::StatusOr<uint64_t> SizeWhenFirstMarked(const Endpoint& endpoint, uint64_t group_id,
                                             const std::string& mark, absl::Time deadline) {
  v1::SubmitRequest request;
  request.mutable_group()->set_id(group_id);
  request.set_handler(kEchoHandler);
  request.set_request_id(absl::StrCat("towline map ", group_id, " ", mark));
  TOWLINE_ASSIGN_OR_RETURN(const std::shared_ptr<Channel> channel, Channel::Create(endpoint));
  while (true) {
    v1::SubmitResponse response;
    absl::Status status =
        channel->Call("/towline.v1.CoordinatorService/Submit", request, response, deadline);
    if (status.ok()) return response.first_index();
    if (!absl::IsUnavailable(status) || absl::Now() >= deadline || CaughtSignal() != 0)
      return status;
    absl::SleepFor(absl::Milliseconds(100));
  }
}

class Map final : public Subcommand {
 public:
  Help help() const override {
    return {"map", "Run a command or a handler for each line of stdin",
            "-- COMMAND... | --handler NAME",
            "With no address it needs no server. No shell is involved. In COMMAND:\n"
            "  {}    the item       {.}   without its extension   {#}   its number, from 1\n"
            "  {/}   its base name  {/.}  that, without extension {%}   the slot, from 1\n"
            "  {//}  its folder     {{}}  a literal {}\n"
            "With no placeholder, the item is the last argument.\n\n"
            "Exit status: 0 all succeeded, 1 some failed, 2 wrong usage or input, 3 the\n"
            "coordinator could not be reached or refused, 130 interrupted.\n\n"
            "Example:\n"
            "  find . -name '*.log' | towline map -j 8 -- sha256sum {}\n"
            "  towline map --data .towline --group thumbs -- convert {} {.}.png < files.txt\n"};
  }

  void Declare(Flags& flags) override {
    flags.Value("-j,--jobs", "N", jobs_, "Run N at once (the usable CPUs, or all of a cluster)");
    flags.Switch("--dry-run", dry_run_, "Print the commands, and run nothing");
    flags.Switch("--fail-fast", fail_fast_, "Cancel the rest when a task fails");
    flags.Value("--group", "NAME", group_, "Keep the results: a later run does only what is new");
    flags.Switch("--detach", detach_, "Submit, print the group's name, and do not wait");
    task_.Declare(flags);
    output_.Declare(flags);
    connection_.DeclareWithData(flags);
  }

  absl::StatusOr<int> Run() override {
    TOWLINE_ASSIGN_OR_RETURN(options_, task_.MakeOptions(/*literal=*/false));
    if (!task_.is_command() && !task_.words().empty()) {
      return absl::InvalidArgumentError("give a command or --handler, not both");
    }
    NoteIfStdinIsTerminal();
    if (dry_run_) return DryRun();
    TOWLINE_RETURN_IF_ERROR(ChoosePlace());
    if (!detach_) CatchSignals(1);
    TOWLINE_ASSIGN_OR_RETURN(
        const std::unique_ptr<Connection> connection,
        remote_ ? Connection::Open(connection_)
                : Connection::Embed(connection_, LocalWorker{jobs_.value_or(0), group_}));
    if (group_.empty()) return Stream(connection->client(), std::nullopt);

    TOWLINE_ASSIGN_OR_RETURN(const v1::GroupInfo group, OpenGroup(*connection));
    absl::StatusOr<int> outcome = detach_ ? Detach(connection->client(), GroupRef::Id(group.id()))
                                          : Stream(connection->client(), group);
    if (!outcome.ok() && CaughtSignal() != 0) {
      Note(absl::StrCat(remote_ ? "detached, and the tasks go on" : "stopped",
                        "; to come back, run the same command again, or: ",
                        CommandFor("wait", connection_, group_)));
    } else if (outcome.ok() && *outcome == kExitTasksFailed) {
      Note(absl::StrCat("to run those again, first: ", CommandFor("retry", connection_, group_)));
    }
    return outcome;
  }

 private:
  Separator separator() const { return output_.nul ? Separator::kNul : Separator::kLine; }

  // Decides between a cluster, a data folder and a temporary pool, and checks the flags against it.
  absl::Status ChoosePlace() {
    const bool by_variable = connection_.endpoint.address.empty() &&
                             connection_.data_folder.empty() && !GetEnv("TOWLINE_ADDRESS").empty();
    remote_ = by_variable || !connection_.endpoint.address.empty();
    if (by_variable) Note("running on " + GetEnv("TOWLINE_ADDRESS") + ", as $TOWLINE_ADDRESS says");
    if (jobs_ == 0U) return absl::InvalidArgumentError("-j must be at least 1");
    if (remote_) {
      if (detach_ && (fail_fast_ || jobs_.has_value())) {
        return absl::InvalidArgumentError("-j and --fail-fast work only without --detach");
      }
      if (detach_ && group_.empty()) group_ = "map-" + RandomId().substr(0, 8);
    } else {
      TOWLINE_RETURN_IF_ERROR(CheckLocal());
      if (!connection_.data_folder.empty()) {
        if (group_.empty()) group_ = "default";
        options_.required_labels[LocalWorker::kGroupLabel] = group_;
      } else if (!std::exchange(group_, "").empty()) {
        Note("without --data or --address, nothing is kept of the group");
      }
    }
    if (group_.empty() && options_.keep.has_value()) {
      return absl::InvalidArgumentError("--keep needs --data, or --address and --group");
    }
    return absl::OkStatus();
  }

  // Refuses what would wait for ever with only this process's worker.
  absl::Status CheckLocal() const {
    const auto needs_cluster = [](absl::string_view what) {
      return absl::InvalidArgumentError(absl::StrCat(what, " needs a cluster: give --address"));
    };
    if (detach_) return needs_cluster("--detach");
    if (!options_.required_labels.empty()) return needs_cluster("--require");
    if (!options_.resources.empty()) return needs_cluster("--resource");
    if (task_.is_command() || task_.handler() == kEchoHandler) return absl::OkStatus();
    return needs_cluster(absl::StrCat("the handler `", task_.handler(), "`"));
  }

  absl::StatusOr<int> DryRun() const {
    if (!task_.is_command()) return absl::InvalidArgumentError("--dry-run needs a command");
    TOWLINE_ASSIGN_OR_RETURN(const v1::Command command, task_.MakeCommand(/*literal=*/false));
    uint64_t index = 0;
    TOWLINE_RETURN_IF_ERROR(ReadItems(separator(), Latch(), [&](const std::string& item) {
      const absl::StatusOr<std::string> line = DescribeCommand(command, {{item}, index++});
      return line.ok() ? Print(*line + "\n") : line.status();
    }));
    return kExitOk;
  }

  // Finds or creates the named group, and checks that it began with this command. Keys would show a
  // changed command only at the first item that the group knows, when new items have already run.
  absl::StatusOr<v1::GroupInfo> OpenGroup(Connection& connection) const {
    Client& client = connection.client();
    const GroupRef named = ParseGroup(group_);
    TOWLINE_RETURN_IF_ERROR(
        client.Enqueue(named, task_.handler(), std::vector<std::string>(), options_).status());
    TOWLINE_ASSIGN_OR_RETURN(v1::GroupInfo group, client.GetGroup(named));

    Sha256 work;
    work.Add(task_.handler());
    if (options_.shared.has_value()) work.Add(options_.shared->data());
    TOWLINE_ASSIGN_OR_RETURN(const uint64_t earlier_tasks,
                             SizeWhenFirstMarked(connection.endpoint(), group.id(),
                                                 absl::BytesToHexString(work.Finish()),
                                                 absl::Now() + connection_.client.patience));
    if (earlier_tasks > 0) {
      return absl::AlreadyExistsError(absl::StrCat(
          "the group `", group_,
          "` was made with another command, folder or --env; choose another ",
          "--group, or start over after: ", CommandFor("release", connection_, group_)));
    }
    return group;
  }

  absl::StatusOr<int> Detach(Client& client, const GroupRef& group) {
    TOWLINE_ASSIGN_OR_RETURN(const uint64_t count,
                             EnqueueItems(client, group, task_.handler(), options_, separator()));
    TOWLINE_RETURN_IF_ERROR(Print(Printable(group_) + "\n"));
    Note(absl::StrCat("submitted ", Count(count, "item"),
                      "; for the results: ", CommandFor("wait", connection_, group_)));
    return kExitOk;
  }

  absl::StatusOr<int> Stream(Client& client, const std::optional<v1::GroupInfo>& named) {
    MapOptions map = {.order = output_.order(),
                      .max_pending_bytes = kMaxPendingBytes,
                      .with_execution = output_.json};
    if (named.has_value()) map.group = GroupRef::Id(named->id());
    if (remote_ && jobs_.has_value()) map.max_pending = *jobs_;
    options_.leave_blobs = true;
    MapStream<> stream = client.StartMap(task_.handler(), options_, map);
    Feeder feeder(stream, separator(), /*keyed=*/named.has_value());

    WatchOptions watch = {
        .group = [&stream]() -> std::optional<GroupRef> {
          const std::optional<uint64_t> id = stream.group_id();
          return id.has_value() ? std::optional(GroupRef::Id(*id)) : std::nullopt;
        },
        .take_item = [&feeder](uint64_t position) { return feeder.TakeItem(position); },
        .complete = [&feeder] { return feeder.ended(); },
        .earlier_failures = named.has_value() ? named->counts().failed() : 0,
        .progress = output_.progress && CanShowProgress() && isatty(STDIN_FILENO) == 0,
    };
    if (fail_fast_) watch.fail_fast = [&feeder] { feeder.Stop(); };
    Printer printer(output_, client.blobs());
    TOWLINE_RETURN_IF_ERROR(Watcher(client, printer, std::move(watch)).Run(stream));
    const int exit_status = printer.Conclude();
    TOWLINE_RETURN_IF_ERROR(feeder.status());
    return exit_status;
  }

  std::optional<uint32_t> jobs_;
  bool dry_run_ = false;
  bool fail_fast_ = false;
  std::string group_;
  bool detach_ = false;
  TaskFlags task_;
  OutputFlags output_;
  ConnectionFlags connection_;

  bool remote_ = false;
  SubmitOptions options_;
};

}  // namespace

std::unique_ptr<Subcommand> MapSubcommand() { return std::make_unique<Map>(); }

}  // namespace towline::cli
