#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cli/connection.h"
#include "cli/printer.h"
#include "cli/signals.h"
#include "cli/subcommand.h"
#include "cli/terminal.h"
#include "cli/watcher.h"
#include "common/status.h"

namespace towline::cli {
namespace {

class Wait final : public Subcommand {
 public:
  Help help() const override {
    return {"wait", "Wait for a group's tasks, and print their outputs in order", "GROUP",
            "With --data, it runs the group's unfinished tasks itself. The exit status is as for\n"
            "`map`. Ctrl-C cancels nothing.\n\n"
            "Example:\n"
            "  towline wait nightly > report.txt\n"};
  }

  void Declare(Flags& flags) override {
    flags.Required("GROUP", group_, "The group's name");
    flags.Value("--index", "N", indices_, "Only this task; repeatable");
    flags.Value("-j,--jobs", "N", jobs_, "With --data: run N tasks at once (the usable CPUs)");
    output_.Declare(flags);
    connection_.DeclareWithData(flags);
  }

  absl::StatusOr<int> Run() override {
    if (jobs_ != 0 && connection_.data_folder.empty()) {
      return absl::InvalidArgumentError(
          "-j needs --data; a cluster's workers have their own slots");
    }
    CatchSignals(1);
    TOWLINE_ASSIGN_OR_RETURN(const std::unique_ptr<Connection> connection,
                             Connection::Open(connection_, LocalWorker{jobs_, group_}));
    Client& client = connection->client();
    TOWLINE_ASSIGN_OR_RETURN(const GroupRef group, FindReadableGroup(client, group_));
    ResultStream<> results = client.Results(group, {.order = output_.order(),
                                                    .indices = indices_,
                                                    .with_execution = output_.json,
                                                    .leave_blobs = true});
    Printer printer(output_, client.blobs());
    Watcher watcher(client, printer,
                    {.group = [&group] { return std::optional(group); },
                     .progress = output_.progress && CanShowProgress()});
    TOWLINE_RETURN_IF_ERROR(watcher.Run(results));
    return printer.Conclude();
  }

 private:
  std::string group_;
  std::vector<uint64_t> indices_;
  uint32_t jobs_ = 0;
  OutputFlags output_;
  ConnectionFlags connection_;
};

}  // namespace

std::unique_ptr<Subcommand> WaitSubcommand() { return std::make_unique<Wait>(); }

}  // namespace towline::cli
