// `workers` and `drain`: a cluster's workers, seen from outside.

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "cli/connection.h"
#include "cli/describe.h"
#include "cli/subcommand.h"
#include "cli/terminal.h"
#include "common/status.h"

namespace towline::cli {
namespace {

using WorkerList = std::vector<v1::WorkerInfo>;

constexpr absl::Duration kPollInterval = absl::Milliseconds(50);
constexpr absl::Duration kExplainAfter = absl::Seconds(3);

template <typename T>
std::string Assignments(const google::protobuf::Map<std::string, T>& map) {
  const std::map<std::string, T> sorted(map.begin(), map.end());
  return map.empty() ? "-" : absl::StrJoin(sorted, ",", absl::PairFormatter("="));
}

std::string WorkerTable(const WorkerList& workers) {
  std::vector<std::vector<std::string>> rows = {{"WORKER", "STATE", "SLOTS", "HELD", "SUCCEEDED",
                                                 "FAILED", "LABELS", "RESOURCES", "HANDLERS"}};
  std::string details;
  for (const v1::WorkerInfo& worker : workers) {
    rows.push_back({worker.name(), StateName(worker.state()), absl::StrCat(worker.slots()),
                    absl::StrCat(worker.held()), absl::StrCat(worker.succeeded()),
                    absl::StrCat(worker.failed()), Assignments(worker.labels()),
                    Assignments(worker.resources()), absl::StrJoin(worker.handlers(), ",")});
    if (!worker.state_detail().empty()) {
      absl::StrAppend(&details, Printable(worker.name() + ": " + worker.state_detail()), "\n");
    }
  }
  return absl::StrCat(FormatTable(rows), details.empty() ? "" : "\n", details);
}

class Workers final : public Subcommand {
 public:
  Help help() const override {
    return {"workers", "List the workers, or wait until there are enough", "",
            "Example:\n"
            "  towline workers --wait 4 --timeout 2m\n"};
  }

  void Declare(Flags& flags) override {
    flags.Value("--wait", "N", wanted_, "First wait for the coordinator and N active workers");
    flags.Value("--timeout", "TIME", timeout_, "Give up that wait after this long");
    flags.Switch("--json", json_, "Print a JSON object for each worker, one to a line");
    connection_.Declare(flags);
  }

  absl::StatusOr<int> Run() override {
    TOWLINE_ASSIGN_OR_RETURN(const WorkerList workers, wanted_ == 0 ? List() : Await());
    std::string lines;
    for (const v1::WorkerInfo& worker : workers) lines += ToJson(worker);
    TOWLINE_RETURN_IF_ERROR(Print(json_ ? lines : WorkerTable(workers)));
    return kExitOk;
  }

 private:
  absl::StatusOr<WorkerList> List(absl::Time deadline = absl::InfiniteFuture()) {
    if (open_ == nullptr) {
      TOWLINE_ASSIGN_OR_RETURN(open_, Connection::Open(connection_));
    }
    return open_->client().ListWorkers(deadline);
  }

  absl::StatusOr<WorkerList> Await() {
    const absl::Time start = absl::Now();
    bool explained = false;
    while (true) {
      absl::StatusOr<WorkerList> workers = List(start + timeout_ + kExplainAfter);
      std::string state(workers.status().message());
      if (workers.ok()) {
        const auto active =
            std::ranges::count(*workers, v1::WORKER_STATE_ACTIVE, &v1::WorkerInfo::state);
        if (active >= wanted_) return workers;
        state = absl::StrCat(active, " of ", Count(wanted_, "worker"), " active");
      } else if (!MayBeStarting(workers.status()) ||
                 absl::Now() - start >= connection_.client.patience) {
        return workers;
      }
      const absl::Duration waited = absl::Now() - start;
      if (waited >= timeout_) return absl::DeadlineExceededError("timed out: " + state);
      if (waited >= kExplainAfter && !std::exchange(explained, true)) Note("waiting: " + state);
      absl::SleepFor(kPollInterval);
    }
  }

  // A coordinator that is starting has no listener, and can make its token file just after we have
  // looked for it.
  bool MayBeStarting(const absl::Status& error) {
    if (absl::IsUnauthenticated(error)) return !std::exchange(token_refused_, true);
    return absl::IsUnavailable(error) || absl::IsNotFound(error);
  }

  uint32_t wanted_ = 0;
  absl::Duration timeout_ = absl::InfiniteDuration();
  bool json_ = false;
  ConnectionFlags connection_;
  std::unique_ptr<Connection> open_;
  bool token_refused_ = false;
};

class Drain final : public Subcommand {
 public:
  Help help() const override {
    return {"drain", "Ask a worker to finish what it has started, and leave", "NAME",
            "Example:\n"
            "  towline drain gpu-box-3\n"};
  }

  void Declare(Flags& flags) override {
    flags.Required("NAME", name_, "The worker, as `towline workers` names it");
    connection_.Declare(flags);
  }

  absl::StatusOr<int> Run() override {
    TOWLINE_ASSIGN_OR_RETURN(const std::unique_ptr<Connection> connection,
                             Connection::Open(connection_));
    TOWLINE_RETURN_IF_ERROR(connection->client().DrainWorker(name_));
    TOWLINE_RETURN_IF_ERROR(Print(Printable(name_) + ": draining\n"));
    return kExitOk;
  }

 private:
  std::string name_;
  ConnectionFlags connection_;
};

}  // namespace

std::unique_ptr<Subcommand> WorkersSubcommand() { return std::make_unique<Workers>(); }
std::unique_ptr<Subcommand> DrainSubcommand() { return std::make_unique<Drain>(); }

}  // namespace towline::cli
