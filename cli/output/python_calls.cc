#include "cli/output/python_calls.h"

#include <algorithm>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "cli/job/task_items.h"
#include "cli/output/printer.h"
#include "cli/shell/signals.h"
#include "cli/shell/terminal.h"
#include "common/status.h"
#include "worker/python/wire.h"

namespace towline::cli {
namespace {

// Reads the topic that has what the calls of a group print.
class PrintedByCalls {
 public:
  PrintedByCalls(Client& client, uint64_t group_id, Printer& printer)
      : client_(client), topic_(python::TopicOf(group_id, "output")), printer_(printer) {}

  // Prints what the topic has gained since the last call.
  absl::Status CatchUp() {
    TOWLINE_ASSIGN_OR_RETURN(uint64_t end, EndNumber());
    if (!events_.has_value()) {
      TOWLINE_ASSIGN_OR_RETURN(
          events_, client_.Subscribe({topic_}, {.from_start = true, .allow_gaps = true}));
    }
    while (next_number_ < end) {
      TOWLINE_RETURN_IF_ERROR(CheckSignal());
      const absl::StatusOr<Event<>> event = events_->Next(absl::Now() + kPollTimeout);
      if (absl::IsDeadlineExceeded(event.status())) {  // The rest may have been dropped.
        TOWLINE_ASSIGN_OR_RETURN(end, EndNumber());
        continue;
      }
      TOWLINE_RETURN_IF_ERROR(event.status());
      next_number_ = event->number() + 1;
      const Packet& text = event->value();
      if (text.type() != python::kStdoutType && text.type() != python::kStderrType) continue;
      const Stream stream = text.type() == python::kStdoutType ? kStdout : kStderr;
      TOWLINE_RETURN_IF_ERROR(printer_.AddText(/*index=*/0, /*tag=*/"", stream, text.data()));
    }
    return absl::OkStatus();
  }

 private:
  // 0 if the topic has no events.
  absl::StatusOr<uint64_t> EndNumber() {
    TOWLINE_ASSIGN_OR_RETURN(const std::vector<v1::TopicInfo> topics, client_.ListTopics());
    const auto topic = std::ranges::find(topics, topic_, &v1::TopicInfo::name);
    const bool has_events = topic != topics.end() && topic->first_number() < topic->next_number();
    return has_events ? topic->next_number() : 0;
  }

  Client& client_;
  const std::string topic_;
  Printer& printer_;
  std::optional<Subscription<>> events_;
  uint64_t next_number_ = 0;
};

}  // namespace

absl::StatusOr<bool> HasCalls(Client& client, const v1::GroupInfo& group) {
  TOWLINE_ASSIGN_OR_RETURN(
      const std::vector<v1::TaskInfo> tasks,
      client.GetTasks(GroupRef::Id(group.id()), {.indices = {group.first_index()}}));
  return tasks[0].handler() == kCallHandler;
}

absl::StatusOr<uint64_t> ShowCalls(Connection& connection, const v1::GroupInfo& group,
                                   const CallsView& view) {
  Client& client = connection.client();
  Printer printer({.as_log = true}, client.blobs());
  PrintedByCalls printed(client, group.id(), printer);
  const auto catch_up = [&] {
    if (view.with_printed) TOWLINE_RETURN_IF_ERROR(printed.CatchUp());
    return printer.Flush();
  };
  TOWLINE_RETURN_IF_ERROR(catch_up());

  const bool follow = view.follow && !connection.is_idle();
  ResultStream<> failures = client.Results(GroupRef::Id(group.id()),
                                           {.order = follow ? Order::kCompletion : Order::kIndex,
                                            .indices = view.indices,
                                            .only_failed = true,
                                            .only_finished = !follow,
                                            .leave_blobs = true});
  ItemFinder items(client, group.id());
  uint64_t count = 0;
  while (true) {
    TOWLINE_RETURN_IF_ERROR(CheckSignal());
    const absl::StatusOr<std::optional<Result<>>> next = failures.Next(absl::Now() + kTick);
    if (absl::IsDeadlineExceeded(next.status())) {
      if (follow && connection.is_idle()) break;
      TOWLINE_RETURN_IF_ERROR(catch_up());
      TOWLINE_RETURN_IF_ERROR(CheckReader());
      continue;
    }
    TOWLINE_RETURN_IF_ERROR(next.status());
    if (!next->has_value()) break;
    const Result<>& result = **next;
    if (result.failure() == nullptr) return result.status();
    ++count;
    // An interrupted script leaves all the rest cancelled, of which there is nothing to tell.
    if (result.failure()->reason() == v1::FAILURE_REASON_CANCELLED && view.indices.empty())
      continue;
    TOWLINE_ASSIGN_OR_RETURN(const std::optional<CommandItem> item, items.Find(result.index()));
    TOWLINE_RETURN_IF_ERROR(
        printer.AddFailure(NameTask(result.index(), OrNull(item)), *result.failure()));
  }
  TOWLINE_RETURN_IF_ERROR(catch_up());
  return count;
}

}  // namespace towline::cli
