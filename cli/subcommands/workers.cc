// `workers` and `drain`: a cluster's workers, seen from outside.

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "cli/connect/connection.h"
#include "cli/output/describe.h"
#include "cli/shell/subcommand.h"
#include "cli/shell/terminal.h"
#include "common/status.h"

namespace towline::cli {
namespace {

using WorkerList = std::vector<v1::WorkerInfo>;

constexpr absl::Duration kPollInterval = absl::Milliseconds(50);
constexpr absl::Duration kDrainPollInterval = absl::Milliseconds(200);

std::string OrDash(std::string text) { return text.empty() ? "-" : std::move(text); }

std::string Labels(const v1::WorkerInfo& worker) {
  const std::map<std::string, std::string> sorted(worker.labels().begin(), worker.labels().end());
  return OrDash(absl::StrJoin(sorted, " ", absl::PairFormatter("=")));
}

std::string Resources(const v1::WorkerInfo& worker) {
  const std::map<std::string, uint32_t> sorted(worker.resources().begin(),
                                               worker.resources().end());
  return OrDash(absl::StrJoin(sorted, " ", [&worker](std::string* out, const auto& resource) {
    absl::StrAppend(out, resource.first, "=", resource.second);
    const auto used = worker.resources_in_use().find(resource.first);
    if (used != worker.resources_in_use().end() && used->second > 0) {
      absl::StrAppend(out, " (", used->second, " in use)");
    }
  }));
}

std::string WorkerTable(const WorkerList& workers) {
  if (workers.empty()) return "There are no workers. To start one: towline worker --exec\n";
  std::vector<std::vector<std::string>> rows = {{"WORKER", "STATE", "SLOTS", "HELD", "SUCCEEDED",
                                                 "FAILED", "UP", "LABELS", "RESOURCES",
                                                 "HANDLERS"}};
  std::string details;
  for (const v1::WorkerInfo& worker : workers) {
    rows.push_back({worker.name(), StateName(worker.state()), absl::StrCat(worker.slots()),
                    absl::StrCat(worker.held()), absl::StrCat(worker.succeeded()),
                    absl::StrCat(worker.failed()), Age(worker.join_time()), Labels(worker),
                    Resources(worker), absl::StrJoin(worker.handlers(), " ")});
    if (!worker.state_detail().empty()) {
      absl::StrAppend(&details, Printable(worker.name() + ": " + worker.state_detail()), "\n");
    }
  }
  // Without labels and resources it fits in 80 columns.
  for (auto column = std::ssize(rows[0]) - 1; column > 0; --column) {
    const auto is_dash = [column](const auto& row) { return row[column] == "-"; };
    if (!std::all_of(rows.begin() + 1, rows.end(), is_dash)) continue;
    for (std::vector<std::string>& row : rows) row.erase(row.begin() + column);
  }
  return absl::StrCat(FormatTable(rows), details.empty() ? "" : "\n", details);
}

// Returns a line for each of a worker's tasks that a bounded search finds. Tasks start in order, so
// it looks around the place that each group has come to.
std::string HeldTasks(Client& client, const v1::WorkerInfo& worker) {
  constexpr uint64_t kReach = 16384;
  constexpr uint64_t kMaxLines = 16;
  constexpr int kMaxGroups = 32;
  std::string lines;
  uint64_t found = 0;
  int searched = 0;
  for (const v1::GroupInfo& group : client.ListGroups().value_or(std::vector<v1::GroupInfo>())) {
    const v1::TaskCounts& counts = group.counts();
    if (counts.running() == 0) continue;
    if (found >= std::min(worker.held(), kMaxLines) || ++searched > kMaxGroups) break;
    const uint64_t end = group.first_index() + counts.total();
    const uint64_t front = end - counts.waiting();
    TaskQuery query;
    for (uint64_t index = front - std::min(front, kReach); index < std::min(end, front + kReach);
         ++index) {
      query.indices.push_back(index);
    }
    // The group may have gone meanwhile.
    for (const v1::TaskInfo& task :
         client.GetTasks(GroupRef::Id(group.id()), query).value_or(std::vector<v1::TaskInfo>())) {
      if (task.state() != v1::TASK_STATE_RUNNING || task.worker() != worker.name()) continue;
      if (++found > kMaxLines) break;
      absl::StrAppend(&lines, "  task ", task.index(), " of ", Printable(GroupLabel(group)),
                      ", running for ", Age(task.dispatch_time()), "\n");
    }
  }
  found = std::min(found, kMaxLines);
  if (found > 0 && found < worker.held()) {
    absl::StrAppend(&lines, "  and ", worker.held() - found, " more\n");
  }
  return lines;
}

class Workers final : public Subcommand {
 public:
  Help help() const override {
    return {"workers", "List the workers, or wait until there are enough", "",
            "HELD counts the tasks that a worker is running or has fetched ahead.\n\n"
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
      absl::StatusOr<WorkerList> workers = List(start + timeout_ + kStall);
      std::string state(workers.status().message());
      if (workers.ok()) {
        const auto active =
            std::ranges::count(*workers, v1::WORKER_STATE_ACTIVE, &v1::WorkerInfo::state);
        if (std::cmp_greater_equal(active, wanted_)) return workers;
        state = absl::StrCat(active, " of ", Count(wanted_, "worker"), " active");
      } else if (!MayBeStarting(workers.status()) ||
                 absl::Now() - start >= connection_.client.patience) {
        return workers;
      }
      const absl::Duration waited = absl::Now() - start;
      if (waited >= timeout_) return absl::DeadlineExceededError("timed out: " + state);
      if (waited >= kStall && !std::exchange(explained, true)) Note("waiting: " + state);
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
            "It lists the tasks that the worker is still running. Giving up the wait does not end\n"
            "the drain.\n\n"
            "Example:\n"
            "  towline drain gpu-box-3 --wait && ssh gpu-box-3 reboot\n"};
  }

  void Declare(Flags& flags) override {
    flags.Required("NAME", name_, "The worker, as `towline workers` names it");
    flags.Switch("--wait", wait_, "Return only when it has left");
    flags.Value("--timeout", "TIME", timeout_, "The same, but give up after this long");
    connection_.Declare(flags);
  }

  absl::StatusOr<int> Run() override {
    TOWLINE_ASSIGN_OR_RETURN(const std::unique_ptr<Connection> connection,
                             Connection::Open(connection_));
    Client& client = connection->client();
    TOWLINE_ASSIGN_OR_RETURN(std::optional<v1::WorkerInfo> worker, Find(client));
    const absl::Status asked = client.DrainWorker(name_);
    if (!asked.ok()) return absl::Status(asked.code(), absl::StrCat(asked.message(), hint_));

    const absl::Time deadline = absl::Now() + timeout_.value_or(absl::InfiniteDuration());
    const std::string name = Printable(name_);
    for (std::optional<uint64_t> told; worker.has_value();) {
      if (told != worker->held() && (worker->held() > 0 || !told.has_value())) {
        const std::string tasks = told.has_value() ? "" : HeldTasks(client, *worker);
        const std::string left = ", and waiting for " + Count(worker->held(), "task");
        TOWLINE_RETURN_IF_ERROR(
            Print(absl::StrCat(name, ": draining", worker->held() > 0 ? left : "", "\n", tasks)));
        told = worker->held();
      }
      if (!wait_ && !timeout_.has_value()) return kExitOk;
      if (absl::Now() >= deadline) {
        return absl::DeadlineExceededError(absl::StrCat(
            "timed out: ", name_, " goes on draining, with ", Count(worker->held(), "task")));
      }
      absl::SleepFor(kDrainPollInterval);
      const uint64_t incarnation = worker->incarnation();
      TOWLINE_ASSIGN_OR_RETURN(worker, Find(client));
      // A service manager may have started it again.
      if (worker.has_value() && worker->incarnation() != incarnation) worker.reset();
    }
    TOWLINE_RETURN_IF_ERROR(Print(name + ": has left\n"));
    return kExitOk;
  }

 private:
  absl::StatusOr<std::optional<v1::WorkerInfo>> Find(Client& client) {
    TOWLINE_ASSIGN_OR_RETURN(const WorkerList workers, client.ListWorkers());
    std::vector<std::string> others;
    for (const v1::WorkerInfo& worker : workers) {
      if (worker.name() == name_) return worker;
      others.push_back(worker.name());
    }
    hint_ = DidYouMean(name_, others);
    return std::nullopt;
  }

  std::string name_;
  bool wait_ = false;
  std::optional<absl::Duration> timeout_;
  ConnectionFlags connection_;
  std::string hint_;  // If there is no such worker.
};

}  // namespace

std::unique_ptr<Subcommand> WorkersSubcommand() { return std::make_unique<Workers>(); }
std::unique_ptr<Subcommand> DrainSubcommand() { return std::make_unique<Drain>(); }

}  // namespace towline::cli
