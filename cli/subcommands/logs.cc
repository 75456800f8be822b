#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "cli/connect/connection.h"
#include "cli/job/command_tasks.h"
#include "cli/job/task_items.h"
#include "cli/output/live_output.h"
#include "cli/output/printer.h"
#include "cli/output/python_calls.h"
#include "cli/shell/signals.h"
#include "cli/shell/subcommand.h"
#include "cli/shell/terminal.h"
#include "client/command/encoding.h"
#include "common/status.h"

namespace towline::cli {
namespace {

// After so much silence, a topic that is being replayed may have been deleted.
constexpr absl::Duration kReplaySilence = absl::Milliseconds(500);

// Prints what the tasks of a group have put out, from their results and their live output.
class LogReader {
 public:
  LogReader(Connection& connection, const v1::GroupInfo& group, std::optional<uint64_t> index,
            bool tag)
      : connection_(connection),
        client_(connection.client()),
        group_id_(group.id()),
        index_(index),
        tag_(tag),
        printer_({.tag = tag, .as_log = true}, client_.blobs()),
        live_(client_, printer_, {.skip_gaps = true, .whole_lines = !index.has_value()}),
        items_(client_, group_id_) {}

  // Prints the finished tasks in order, and then the others: so far, or with `follow` to their end.
  absl::Status Run(bool follow) {
    absl::Status status = ShowFinished();
    if (status.ok()) status = follow && !connection_.is_idle() ? Follow() : ShowUnfinished();
    status.Update(printer_.Flush());
    return status;
  }

 private:
  GroupRef group() const { return GroupRef::Id(group_id_); }

  ResultStream<> OpenResults(WaitOptions options) {
    options.leave_blobs = true;
    if (index_.has_value()) options.indices = {*index_};
    return client_.Results(group(), options);
  }

  absl::Status ShowFinished() {
    ResultStream<> results = OpenResults({.only_finished = true});
    TOWLINE_RETURN_IF_ERROR(ListTopics());
    while (true) {
      TOWLINE_RETURN_IF_ERROR(CheckSignal());
      TOWLINE_ASSIGN_OR_RETURN(const std::optional<Result<>> result, results.Next());
      if (!result.has_value()) return absl::OkStatus();
      TOWLINE_RETURN_IF_ERROR(Show(*result));
    }
  }

  absl::Status ShowUnfinished() {
    const absl::btree_map<uint64_t, uint64_t> topics = last_numbers_;
    for (const auto& [index, last_number] : topics) {
      if (is_shown(index)) continue;
      TOWLINE_ASSIGN_OR_RETURN(const std::vector<v1::TaskInfo> tasks,
                               client_.GetTasks(group(), {.indices = {index}}));
      TOWLINE_ASSIGN_OR_RETURN(const std::optional<CommandItem> item, items_.Find(index));
      live_.Follow(index, tasks[0].generation(), OrNull(item));
      TOWLINE_RETURN_IF_ERROR(Replay(index, /*except_run_id=*/0));
      // A task that has succeeded meanwhile loses its topic, and then only its result has the rest.
      ResultStream<> finished = OpenResults({.indices = {index}, .only_finished = true});
      TOWLINE_ASSIGN_OR_RETURN(const std::optional<Result<>> result, finished.Next());
      TOWLINE_RETURN_IF_ERROR(result.has_value() ? Show(*result)
                                                 : live_.Finish(index, Packet()).status());
    }
    return absl::OkStatus();
  }

  absl::Status Follow() {
    TOWLINE_RETURN_IF_ERROR(live_.Listen(group_id_, index_, /*from_start=*/true));
    ResultStream<> results =
        OpenResults({.order = Order::kCompletion, .follow = !index_.has_value()});
    absl::Time next_tick = absl::Now();
    while (true) {
      TOWLINE_RETURN_IF_ERROR(CheckSignal());
      const absl::StatusOr<std::optional<Result<>>> next = results.Next(next_tick);
      TOWLINE_RETURN_IF_ERROR(live_.Drain());
      if (next.ok()) {
        if (!next->has_value()) return absl::OkStatus();
        TOWLINE_RETURN_IF_ERROR(ShowIfNew(**next));
        if (absl::Now() < next_tick) continue;
      } else if (!absl::IsDeadlineExceeded(next.status())) {
        return next.status();
      }
      TOWLINE_RETURN_IF_ERROR(printer_.Flush());
      TOWLINE_RETURN_IF_ERROR(CheckReader());
      TOWLINE_ASSIGN_OR_RETURN(const bool over, IsOver());
      if (over) return absl::OkStatus();
      next_tick = absl::Now() + kTick;
    }
  }

  // Whether every result has been printed, and no other can come.
  absl::StatusOr<bool> IsOver() {
    const bool idle = connection_.is_idle();
    // An error that lasts also ends the stream of results, which reports it.
    const absl::StatusOr<v1::GroupInfo> info =
        client_.GetGroup(group(), absl::Now() + kPollTimeout);
    if (!info.ok()) return false;
    const uint64_t unfinished = info->counts().waiting() + info->counts().running();
    if (unfinished > 0 && !idle) return false;
    if (!index_.has_value()) return shown_count_ >= info->counts().total() - unfinished;
    TOWLINE_ASSIGN_OR_RETURN(const std::vector<v1::TaskInfo> tasks,
                             client_.GetTasks(group(), {.indices = {*index_}}));
    return IsUnfinished(tasks[0]);
  }

  bool is_shown(uint64_t index) const { return index < shown_.size() && shown_[index]; }

  absl::Status ShowIfNew(const Result<>& result) {
    const bool followed = live_.follows(result.index());
    if (is_shown(result.index()) && !followed) return absl::OkStatus();
    // All that a lost run has left is a topic, which can be newer than our list.
    if (!followed && !result.ok() && result.failure()->attempts() > 0 &&
        !IsCommandResult(result.failed_output())) {
      TOWLINE_RETURN_IF_ERROR(ListTopics());
    }
    return Show(result);
  }

  absl::Status Show(const Result<>& result) {
    const uint64_t index = result.index();
    const Packet& output = OutputOf(result);
    const bool has_topic = last_numbers_.contains(index);
    std::optional<CommandItem> item;
    if (tag_ || has_topic || !result.ok()) {
      TOWLINE_ASSIGN_OR_RETURN(item, items_.Find(index));
    }
    if (has_topic && !live_.follows(index)) {
      uint64_t run_id = 0;
      if (IsCommandResult(output)) {
        TOWLINE_ASSIGN_OR_RETURN(run_id, ReadRunId(output, client_.blobs()));
      }
      live_.Follow(index, result.generation(), OrNull(item));
      TOWLINE_RETURN_IF_ERROR(Replay(index, run_id));
    }
    TOWLINE_ASSIGN_OR_RETURN(const Shown shown, live_.Finish(index, output));
    if (!is_shown(index)) ++shown_count_;
    if (index >= shown_.size()) shown_.resize(index + 1);
    shown_[index] = true;
    return printer_.Add(result, {.item = OrNull(item), .shown = shown});
  }

  // Passes what a task's topic had when it was listed to `live_`.
  absl::Status Replay(uint64_t index, uint64_t except_run_id) {
    TOWLINE_ASSIGN_OR_RETURN(Subscription<> events,
                             client_.Subscribe({OutputTopic(group_id_, index)},
                                               {.from_start = true, .allow_gaps = true}));
    for (uint64_t number = 0; last_numbers_.contains(index) && number < last_numbers_[index];) {
      const absl::StatusOr<Event<>> event = events.Next(absl::Now() + kReplaySilence);
      if (absl::IsDeadlineExceeded(event.status())) {
        TOWLINE_RETURN_IF_ERROR(ListTopics());
        continue;
      }
      TOWLINE_RETURN_IF_ERROR(event.status());
      number = event->number();
      const absl::StatusOr<v1::OutputChunk> chunk = FromPacket<v1::OutputChunk>(event->value());
      if (chunk.ok() && chunk->run_id() != except_run_id)
        TOWLINE_RETURN_IF_ERROR(live_.Add(*chunk));
    }
    return absl::OkStatus();
  }

  absl::Status ListTopics() {
    TOWLINE_ASSIGN_OR_RETURN(const std::vector<v1::TopicInfo> topics, client_.ListTopics());
    const std::string prefix(absl::StripSuffix(OutputTopics(group_id_), "*"));
    last_numbers_.clear();
    for (const v1::TopicInfo& topic : topics) {
      absl::string_view name = topic.name();
      uint64_t index = 0;
      if (absl::ConsumePrefix(&name, prefix) && absl::SimpleAtoi(name, &index) &&
          index == index_.value_or(index) && topic.first_number() < topic.next_number()) {
        last_numbers_[index] = topic.next_number() - 1;
      }
    }
    return absl::OkStatus();
  }

  Connection& connection_;
  Client& client_;
  const uint64_t group_id_;
  const std::optional<uint64_t> index_;
  const bool tag_;
  Printer printer_;
  LiveOutput live_;
  ItemFinder items_;

  // For each task that has live output: the number of its latest event.
  absl::btree_map<uint64_t, uint64_t> last_numbers_;

  std::vector<bool> shown_;
  uint64_t shown_count_ = 0;
};

class Logs final : public Subcommand {
 public:
  Help help() const override {
    return {
        "logs", "Print what a group's tasks have written, while they run and after",
        "GROUP [INDEX]",
        "It includes attempts that timed out or lost their worker. Where there are several\n"
        "tasks, each line begins with the task's index and item. It runs and cancels nothing.\n\n"
        "Example:\n"
        "  towline logs sweep -f\n"
        "  towline logs --data .towline thumbs 17\n"};
  }

  void Declare(Flags& flags) override {
    flags.Required("GROUP", group_, "The group's name");
    flags.Optional("INDEX", index_, "Only this task, as `towline status GROUP` numbers it");
    flags.Switch("-f,--follow", follow_, "Go on until the tasks have ended");
    flags.Switch("--no-tag", tag_, "Begin no line with its task", false);
    connection_.DeclareWithData(flags);
  }

  absl::StatusOr<int> Run() override {
    std::optional<uint64_t> index;
    if (!index_.empty()) {
      TOWLINE_RETURN_IF_ERROR(WithContext(ParseValue(index_, index), "INDEX `" + index_ + "`"));
    }
    CatchSignals(1);
    TOWLINE_ASSIGN_OR_RETURN(const std::unique_ptr<Connection> connection,
                             Connection::Open(connection_));
    Client& client = connection->client();
    TOWLINE_ASSIGN_OR_RETURN(v1::GroupInfo group, FindReadableGroup(client, group_));
    const bool tag = tag_ && !index.has_value() && group.counts().total() != 1;
    TOWLINE_ASSIGN_OR_RETURN(const bool has_calls, HasCalls(client, group));
    TOWLINE_RETURN_IF_ERROR(has_calls ? ShowLogOfCalls(*connection, group, index)
                                      : LogReader(*connection, group, index, tag).Run(follow_));
    if (follow_ && connection->is_idle()) {
      TOWLINE_ASSIGN_OR_RETURN(group, client.GetGroup(GroupRef::Id(group.id())));
      if (group.counts().waiting() + group.counts().running() > 0)
        Note(has_calls ? kWhyCallsAreIdle : WhyIdle(connection_, group));
    }
    return kExitOk;
  }

 private:
  absl::Status ShowLogOfCalls(Connection& connection, const v1::GroupInfo& group,
                              std::optional<uint64_t> index) const {
    if (!index.has_value()) {
      return ShowCalls(connection, group, {.with_printed = true, .follow = follow_}).status();
    }
    TOWLINE_ASSIGN_OR_RETURN(
        const uint64_t failed,
        ShowCalls(connection, group, {.indices = {*index}, .follow = follow_}));
    if (failed > 0) return absl::OkStatus();
    TOWLINE_ASSIGN_OR_RETURN(const std::optional<CommandItem> item,
                             ItemFinder(connection.client(), group.id()).Find(*index));
    Note(absl::StrCat(NameTask(*index, OrNull(item)),
                      " has not failed; for what all calls printed: ",
                      CommandFor("logs", connection_, group.name())));
    return absl::OkStatus();
  }

  std::string group_;
  std::string index_;
  bool follow_ = false;
  bool tag_ = true;
  ConnectionFlags connection_;
};

}  // namespace

std::unique_ptr<Subcommand> LogsSubcommand() { return std::make_unique<Logs>(); }

}  // namespace towline::cli
