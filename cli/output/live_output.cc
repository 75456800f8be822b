#include "cli/output/live_output.h"

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "cli/job/command_tasks.h"
#include "cli/job/task_items.h"
#include "cli/shell/terminal.h"
#include "client/command/encoding.h"
#include "common/limits.h"
#include "common/status.h"

namespace towline::cli {
namespace {

constexpr size_t kMaxHeldBytes = 1 * kMiB;

// So that a flood of output does not keep results and signals waiting.
constexpr absl::Duration kLongestDrain = absl::Milliseconds(200);

}  // namespace

LiveOutput::LiveOutput(Client& client, Printer& printer, LiveOptions options)
    : client_(client), printer_(printer), options_(std::move(options)) {}

absl::Status LiveOutput::Listen(uint64_t group_id, std::optional<uint64_t> index, bool from_start) {
  group_id_ = group_id;
  const std::string glob =
      index.has_value() ? OutputTopic(group_id, *index) : OutputTopics(group_id);
  TOWLINE_ASSIGN_OR_RETURN(events_, client_.Subscribe<v1::OutputChunk>(
                                        {glob}, {.from_start = from_start, .allow_gaps = true}));
  return absl::OkStatus();
}

absl::Status LiveOutput::Drain() {
  const absl::Time end = absl::Now() + kLongestDrain;
  std::optional<uint64_t> passed_over;
  while (events_.has_value() && events_->ready() && absl::Now() < end) {
    const absl::StatusOr<std::optional<Event<v1::OutputChunk>>> event = events_->Poll(end);
    // Anybody may publish on the topic, so an event need not be a chunk.
    if (absl::IsInvalidArgument(event.status()) || absl::IsDeadlineExceeded(event.status()))
      continue;
    TOWLINE_RETURN_IF_ERROR(event.status());
    if (!event->has_value()) continue;
    const v1::OutputChunk& chunk = (*event)->value();
    if (!follows(chunk.index()) && passed_over != chunk.index()) {
      TOWLINE_RETURN_IF_ERROR(Discover(chunk.index()));
      if (!follows(chunk.index())) passed_over = chunk.index();
    }
    TOWLINE_RETURN_IF_ERROR(Add(chunk));
  }
  return absl::OkStatus();
}

// A task that has finished is not followed: its result is printed already, or soon will be.
absl::Status LiveOutput::Discover(uint64_t index) {
  TOWLINE_ASSIGN_OR_RETURN(
      const std::vector<v1::TaskInfo> found,
      client_.GetTasks(GroupRef::Id(group_id_),
                       {.indices = {index}, .with_input = true, .leave_blobs = true}));
  if (!IsUnfinished(found[0])) return absl::OkStatus();
  TOWLINE_ASSIGN_OR_RETURN(const std::optional<CommandItem> item,
                           ItemOf(found[0], client_.blobs()));
  if (!options_.wanted || options_.wanted(index, OrNull(item))) {
    Follow(index, found[0].generation(), OrNull(item));
  }
  return absl::OkStatus();
}

void LiveOutput::Follow(uint64_t index, uint32_t generation, const CommandItem* item) {
  tasks_[index] = {generation, NameTask(index, item), printer_.Tag(index, item)};
}

absl::Status LiveOutput::Add(const v1::OutputChunk& chunk) {
  const auto found = tasks_.find(chunk.index());
  if (found == tasks_.end() || chunk.generation() < found->second.generation)
    return absl::OkStatus();
  Task& task = found->second;
  if (!task.runs.empty() && !task.runs.contains(chunk.run_id())) {
    TOWLINE_RETURN_IF_ERROR(Release(chunk.index(), task));
    TOWLINE_RETURN_IF_ERROR(printer_.AddNote(task.name + " started again"));
  }
  const Stream stream = chunk.stream() == v1::OUTPUT_STREAM_STDERR ? kStderr : kStdout;
  Cursor& cursor = task.runs[chunk.run_id()][stream];
  if (chunk.offset() > cursor.offset && options_.skip_gaps) {
    TOWLINE_RETURN_IF_ERROR(Release(chunk.index(), task));
    TOWLINE_RETURN_IF_ERROR(printer_.AddNote(
        absl::StrCat(task.name, ": ", Count(chunk.offset() - cursor.offset, "byte"),
                     " of live output skipped")));
    cursor.offset = chunk.offset();
  }
  if (chunk.offset() > cursor.offset && !std::exchange(cursor.waits_for_result, true)) {
    return printer_.AddNote(
        task.name + " has written more than live output carries; the rest comes when it ends");
  }
  if (chunk.offset() != cursor.offset) return absl::OkStatus();
  cursor.offset += chunk.data().size();
  cursor.held += chunk.data();

  size_t ready = cursor.held.size();
  if (options_.whole_lines && ready < kMaxHeldBytes) {
    const size_t end = chunk.data().find_last_of("\r\n");
    ready = end == std::string::npos ? 0 : ready - chunk.data().size() + end + 1;
  }
  absl::Status status = printer_.AddText(chunk.index(), task.tag, stream,
                                         absl::string_view(cursor.held).substr(0, ready));
  cursor.held.erase(0, ready);
  return status;
}

absl::StatusOr<Shown> LiveOutput::Finish(uint64_t index, const Packet& output) {
  auto entry = tasks_.extract(index);
  Shown shown = {};
  if (entry.empty() || entry.mapped().runs.empty()) return shown;
  Task& task = entry.mapped();
  bool started_again = false;
  if (IsCommandResult(output)) {
    TOWLINE_ASSIGN_OR_RETURN(const uint64_t run_id, ReadRunId(output, client_.blobs()));
    const auto run = task.runs.extract(run_id);
    started_again = run.empty();
    for (size_t i = 0; !run.empty() && i < shown.size(); ++i) {
      shown[i] = run.mapped()[i].offset - run.mapped()[i].held.size();
    }
  }
  TOWLINE_RETURN_IF_ERROR(Release(index, task));
  if (started_again) TOWLINE_RETURN_IF_ERROR(printer_.AddNote(task.name + " started again"));
  return shown;
}

absl::Status LiveOutput::Release(uint64_t index, Task& task) {
  for (auto& [run_id, cursors] : task.runs) {
    for (const Stream stream : {kStdout, kStderr}) {
      TOWLINE_RETURN_IF_ERROR(
          printer_.AddText(index, task.tag, stream, std::exchange(cursors[stream].held, "")));
    }
  }
  return absl::OkStatus();
}

}  // namespace towline::cli
