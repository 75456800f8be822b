#include "cli/watcher.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "cli/signals.h"
#include "cli/terminal.h"
#include "common/status.h"

namespace towline::cli {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(100);

// How often the group is looked at when neither progress nor --fail-fast needs it every tick.
constexpr absl::Duration kSlowPoll = absl::Seconds(1);
constexpr absl::Duration kPollTimeout = absl::Milliseconds(500);

// How long nothing must move before the reason is told, and before a changed reason is.
constexpr absl::Duration kStall = absl::Seconds(3);
constexpr absl::Duration kExplanationInterval = absl::Seconds(10);

}  // namespace

Watcher::Watcher(Client& client, Printer& printer, WatchOptions options)
    : client_(client), printer_(printer), options_(std::move(options)) {}

absl::Status Watcher::Run(ResultStream<>& results) {
  absl::Status status = PrintAll(results);
  status.Update(printer_.Flush());
  EraseProgress();
  return status;
}

absl::Status Watcher::PrintAll(ResultStream<>& results) {
  last_movement_ = absl::Now();
  absl::Time next_tick = last_movement_ + kTick;
  while (CaughtSignal() == 0) {
    if (!results.ready()) TOWLINE_RETURN_IF_ERROR(printer_.Flush());
    const absl::StatusOr<std::optional<Result<>>> next = results.Next(next_tick);
    if (next.ok()) {
      if (!next->has_value()) return absl::OkStatus();
      const Result<>& result = **next;
      if (!result.ok()) Halt();
      const std::string item = options_.take_item ? options_.take_item(result.index()) : "";
      TOWLINE_RETURN_IF_ERROR(printer_.Add(result, options_.take_item ? &item : nullptr));
    } else if (!absl::IsDeadlineExceeded(next.status())) {
      return next.status();
    }
    if (const absl::Time now = absl::Now(); now >= next_tick) {
      TOWLINE_RETURN_IF_ERROR(printer_.Flush());
      if (!next.ok()) TOWLINE_RETURN_IF_ERROR(CheckReader());
      Tick(now);
      next_tick = absl::Now() + kTick;
    }
  }
  return absl::CancelledError("interrupted");
}

void Watcher::Tick(absl::Time now) {
  if (now < next_poll_) return;
  if (!options_.progress && !options_.fail_fast) next_poll_ = now + kSlowPoll;
  const std::optional<GroupRef> group = options_.group();
  if (!group.has_value()) return;

  // An error that lasts also ends the stream of results, which reports it.
  const absl::StatusOr<v1::GroupInfo> info = client_.GetGroup(*group, now + kPollTimeout);
  if (!info.ok()) {
    if (!absl::IsNotFound(info.status())) Explain("the coordinator does not answer; waiting", now);
    return;
  }
  // In input order a failure can be far behind a slow task, so the counts show it first.
  if (info->counts().failed() > options_.earlier_failures) Halt();
  if (halted_) CancelRest();  // Again, for tasks that were on their way.
  Observe(*info, now);
}

void Watcher::Observe(const v1::GroupInfo& group, absl::Time now) {
  const v1::TaskCounts& counts = group.counts();
  const uint64_t done = counts.succeeded() + counts.failed() + counts.cancelled();
  if (!first_done_.has_value() || done < *first_done_) {
    first_done_ = done;
    first_time_ = now;
  }
  if (std::exchange(done_, done) != done || counts.running() > 0 || counts.waiting() == 0) {
    last_movement_ = now;
    explanation_.clear();
  } else if (!group.waiting_reasons().empty()) {
    Explain(absl::StrCat(Count(counts.waiting(), "task"),
                         " waiting: ", absl::StrJoin(group.waiting_reasons(), "; ")),
            now);
  }
  if (options_.progress) ShowProgress(ProgressLine(counts, now));
}

void Watcher::Explain(const std::string& message, absl::Time now) {
  if (now - last_movement_ < kStall || now - explained_ < kExplanationInterval ||
      message == explanation_) {
    return;
  }
  explanation_ = message;
  explained_ = now;
  Note(message);
}

void Watcher::Halt() {
  if (!options_.fail_fast || std::exchange(halted_, true)) return;
  options_.fail_fast();
  CancelRest();
}

void Watcher::CancelRest() {
  if (const std::optional<GroupRef> group = options_.group(); group.has_value()) {
    client_.Cancel(*group, {}, absl::Now() + kPollTimeout).IgnoreError();  // Every tick repeats it.
  }
}

std::string Watcher::ProgressLine(const v1::TaskCounts& counts, absl::Time now) const {
  const bool complete = options_.complete();
  std::string line = absl::StrCat(done_, "/", counts.total(), complete ? "" : "+", " done");
  if (counts.failed() > 0) absl::StrAppend(&line, ", ", counts.failed(), " failed");
  if (done_ > *first_done_ && now > first_time_) {
    const absl::Duration each = (now - first_time_) / static_cast<double>(done_ - *first_done_);
    const double per_second = absl::FDivDuration(absl::Seconds(1), each);
    if (per_second >= 1) {
      absl::StrAppendFormat(&line, ", %.*f/s", per_second < 100 ? 1 : 0, per_second);
    } else {
      absl::StrAppend(&line, ", one every ", ShortDuration(each));
    }
    if (complete) {
      const auto left = static_cast<double>(counts.waiting() + counts.running());
      absl::StrAppend(&line, ", ", ShortDuration(each * left), " left");
    }
  }
  return line;
}

}  // namespace towline::cli
