#include <algorithm>
#include <cstdint>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "cli/connect/connection.h"
#include "cli/job/job.h"
#include "cli/job/task_items.h"
#include "cli/output/describe.h"
#include "cli/output/trace_tracks.h"
#include "cli/shell/subcommand.h"
#include "cli/shell/terminal.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/time.h"

namespace towline::cli {
namespace {

// What bounds the memory: so many tasks are laid out together, with so much of each text.
constexpr size_t kSlicesAtOnce = 16'384;
constexpr size_t kMaxSliceTextBytes = 300;

using TraceJson = nlohmann::ordered_json;

// Shows what a table would show, which is always UTF-8.
TraceJson TraceString(std::string text) {
  return Printable(ItemLabel({.text = std::move(text)}, kMaxSliceTextBytes));
}

// As a JSON number. A double would lose the nanoseconds that keep two slices apart.
std::string TraceMicros(int64_t nanos) {
  return absl::StrFormat("%d.%03d", nanos / 1000, nanos % 1000);
}

// One task's last attempt.
struct TraceSlice {
  uint64_t index = 0;
  std::string worker;
  const char* state = "succeeded";
  absl::Time finish_time;
  absl::Duration run_time;

  std::string mark;  // What its name begins with, unless it succeeded at once.
  TraceJson arguments = TraceJson::object();
  Placement place;
};

TraceSlice SliceOf(const Result<>& result) {
  const v1::Execution& execution = result.execution();
  TraceSlice slice = {.index = result.index(),
                      .worker = execution.worker(),
                      .finish_time = FromProto(execution.finish_time()),
                      .run_time = FromProto(execution.run_time()),
                      .arguments = {{"attempts", execution.attempts()}}};
  if (const v1::Failure* failure = result.failure()) {
    slice.state = failure->reason() == v1::FAILURE_REASON_CANCELLED ? "cancelled" : "failed";
    slice.mark = slice.state;
    slice.arguments["reason"] = ReasonName(failure->reason());
    slice.arguments["message"] = TraceString(failure->message());
  }
  if (execution.attempts() > 1) {
    absl::StrAppend(&slice.mark, slice.mark.empty() ? "" : ", ", "attempt ", execution.attempts());
  }
  if (result.generation() > 0) slice.arguments["generation"] = result.generation();
  return slice;
}

TraceSlice SliceOf(const v1::TaskInfo& running, absl::Time now) {
  return {.index = running.index(),
          .worker = running.worker(),
          .state = "running",
          .finish_time = now,
          .run_time = now - FromProto(running.dispatch_time()),
          .mark = "running"};
}

// Prints a group's slices in Chrome's trace event format, an event to a line.
class TraceWriter {
 public:
  // `client` must outlive it.
  TraceWriter(Client& client, const v1::GroupInfo& group)
      : start_time_(FromProto(group.create_time())), items_(client, group.id()) {
    const TraceJson about = {{"group", TraceString(group.name())},
                             {"create_time", absl::FormatTime(start_time_, absl::UTCTimeZone())}};
    text_ = absl::StrCat(R"({"otherData":)", about.dump(), R"(,"traceEvents":[)");
    if (const std::optional<JobSpec> spec = ReadNote(group); spec.has_value()) {
      job_ = spec->has_command() ? TraceJson{{"command", TraceString(DescribeJob(*spec))}}
                                 : TraceJson{{"handler", TraceString(spec->handler())}};
    }
  }

  // In the order of their finish.
  absl::Status Add(TraceSlice slice) {
    // The bounds keep a worker's or a clock's nonsense from overflowing.
    const auto nanos = [](absl::Duration time) {
      return absl::ToInt64Nanoseconds(std::clamp(time, absl::Nanoseconds(1), kLongestDuration));
    };
    slice.place = {nanos(slice.finish_time - start_time_), nanos(slice.run_time)};
    slices_.push_back(std::move(slice));
    return slices_.size() < kSlicesAtOnce ? absl::OkStatus() : WriteSlices();
  }

  absl::Status Finish() {
    TOWLINE_RETURN_IF_ERROR(WriteSlices());
    return Print(text_ + "\n]}\n");
  }

 private:
  // Perfetto takes a thread's id to be unique among all processes and threads.
  struct Process {
    uint64_t id = 0;
    std::vector<uint64_t> thread_ids;
    Tracks tracks;
  };

  absl::Status WriteSlices() {
    absl::btree_map<absl::string_view, std::vector<Placement*>> by_worker;
    for (TraceSlice& slice : slices_) by_worker[slice.worker].push_back(&slice.place);
    for (const auto& [worker, places] : by_worker) Place(std::string(worker), places);

    // Events may come in any order, and items are cheap to fetch in this one.
    std::ranges::sort(slices_, {}, &TraceSlice::index);
    for (const TraceSlice& slice : slices_) {
      TOWLINE_RETURN_IF_ERROR(WriteSlice(slice));
      if (text_.size() >= 64 * kKiB) TOWLINE_RETURN_IF_ERROR(Print(std::exchange(text_, "")));
    }
    slices_.clear();
    return absl::OkStatus();
  }

  void Place(const std::string& worker, const std::vector<Placement*>& places) {
    Process& process = processes_[worker];
    if (process.id == 0) {
      process.id = ++last_id_;
      WriteName("process_name", process.id, process.id, worker.empty() ? "(no worker)" : worker);
    }
    process.tracks.Place(places);
    while (process.thread_ids.size() < process.tracks.size()) {
      process.thread_ids.push_back(++last_id_);
      WriteName("thread_name", process.id, last_id_,
                absl::StrCat("slot ", process.thread_ids.size()));
    }
  }

  void WriteName(const char* kind, uint64_t process, uint64_t thread, std::string name) {
    const TraceJson event = {{"ph", "M"},
                             {"pid", process},
                             {"tid", thread},
                             {"name", kind},
                             {"args", {{"name", TraceString(std::move(name))}}}};
    BeginEvent() += event.dump();
  }

  absl::Status WriteSlice(const TraceSlice& slice) {
    TOWLINE_ASSIGN_OR_RETURN(const std::optional<CommandItem> item, items_.Find(slice.index));
    std::string name = item.has_value() ? ItemLabel(*item) : NameTask(slice.index, nullptr);
    if (!slice.mark.empty()) name = absl::StrCat("[", slice.mark, "] ", name);
    const Process& process = processes_.at(slice.worker);
    TraceJson arguments = {{"index", slice.index}};
    arguments.update(job_);
    arguments.update(slice.arguments);
    absl::StrAppendFormat(
        &BeginEvent(),
        R"({"ph":"X","pid":%d,"tid":%d,"ts":%s,"dur":%s,"cat":"%s","name":%s,"args":%s})",
        process.id, process.thread_ids[slice.place.track], TraceMicros(slice.place.start_nanos),
        TraceMicros(slice.place.length_nanos), slice.state, TraceString(std::move(name)).dump(),
        arguments.dump());
    return absl::OkStatus();
  }

  std::string& BeginEvent() { return text_ += std::exchange(separator_, ",\n"); }

  const absl::Time start_time_;
  ItemFinder items_;
  TraceJson job_ = TraceJson::object();  // Arguments that all slices have.

  std::vector<TraceSlice> slices_;
  absl::btree_map<std::string, Process> processes_;
  uint64_t last_id_ = 0;

  std::string text_;
  const char* separator_ = "\n";
};

class Trace final : public Subcommand {
 public:
  Help help() const override {
    return {"trace", "Print a timeline of a group's tasks, for Perfetto", "GROUP",
            "Open the file at https://ui.perfetto.dev. It has a process for each worker, a track\n"
            "for each slot, and a slice for the last attempt of each task that has begun.\n\n"
            "Example:\n"
            "  towline trace nightly > nightly.json\n"
            "  towline trace --data .towline thumbs | gzip > thumbs.json.gz\n"};
  }

  void Declare(Flags& flags) override {
    flags.Required("GROUP", group_, "The group's name");
    connection_.DeclareWithData(flags);
  }

  absl::StatusOr<int> Run() override {
    TOWLINE_ASSIGN_OR_RETURN(const std::unique_ptr<Connection> connection,
                             Connection::Open(connection_));
    Client& client = connection->client();
    TOWLINE_ASSIGN_OR_RETURN(const v1::GroupInfo group, FindReadableGroup(client, group_));
    const GroupRef id = GroupRef::Id(group.id());
    TraceWriter writer(client, group);

    // Asked for first, so that a task which ends meanwhile is not missed.
    TOWLINE_ASSIGN_OR_RETURN(std::vector<v1::TaskInfo> tasks, client.GetTasks(id));
    if (tasks.size() == kMaxRunningListed && group.counts().running() > tasks.size()) {
      Note(absl::StrCat("the timeline has only the first ", tasks.size(), " of ",
                        Count(group.counts().running(), "running task")));
    }
    absl::btree_map<uint64_t, v1::TaskInfo> running;
    for (v1::TaskInfo& task : tasks) running[task.index()].Swap(&task);

    ResultStream<> results = client.Results(id, {.order = Order::kCompletion,
                                                 .only_finished = true,
                                                 .with_execution = true,
                                                 .leave_blobs = true});
    while (true) {
      TOWLINE_ASSIGN_OR_RETURN(const std::optional<Result<>> result, results.Next());
      if (!result.has_value()) break;
      running.erase(result->index());
      TOWLINE_RETURN_IF_ERROR(writer.Add(SliceOf(*result)));
    }
    const absl::Time now = absl::Now();
    for (const auto& [index, task] : running) {
      TOWLINE_RETURN_IF_ERROR(writer.Add(SliceOf(task, now)));
    }
    TOWLINE_RETURN_IF_ERROR(writer.Finish());
    return kExitOk;
  }

 private:
  // By GetTasks.
  static constexpr size_t kMaxRunningListed = 1000;

  std::string group_;
  ConnectionFlags connection_;
};

}  // namespace

std::unique_ptr<Subcommand> TraceSubcommand() { return std::make_unique<Trace>(); }

}  // namespace towline::cli
