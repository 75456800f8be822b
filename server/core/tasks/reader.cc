#include "server/core/tasks/reader.h"

#include <algorithm>
#include <functional>

#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/time.h"

namespace towline::core {
namespace {

// Bounds the time of one Read, however many results it has to skip.
constexpr int kMaxSteps = 65536;

// Makes an output that is a blob fit for a peer that knows neither stand-ins nor leases.
absl::StatusOr<std::optional<Reader::Stop>> Adapt(Context& context, const Group& group,
                                                  v1::Packet& output, size_t& message_bytes) {
  if (output.blob().stands_in()) return context.stand_ins.FillReply(output, message_bytes);
  // The result can be gone before the peer reads the blob, as at the end of a Map.
  if (group.anonymous()) {
    context.blobs.Keep(output.blob().sha256(), context.now + context.options.blob_grace);
  }
  return std::nullopt;
}

}  // namespace

void Describe(ResultHandle result, v1::Execution& execution) {
  const records::Update& record = result.update->record;
  execution.set_worker(record.worker_names(static_cast<int>(record.workers(result.offset))));
  execution.set_attempts(record.attempts(result.offset));
  ToProto(absl::Nanoseconds(record.run_nanos(result.offset)), execution.mutable_run_time());
  ToProto(absl::FromUnixMicros(record.time_micros()), execution.mutable_finish_time());
}

absl::StatusOr<Reader> Reader::Open(const Group& group, const v1::WaitAllRequest& request) {
  Reader reader;
  reader.group_id_ = group.id;
  reader.opening_commit_ = group.last_commit;
  reader.by_completion_ = request.order() == v1::ORDER_COMPLETION;
  reader.follow_ = request.follow();
  reader.only_failed_ = request.only_failed();
  reader.only_finished_ = request.only_finished();
  reader.with_execution_ = request.with_execution();
  reader.packs_ = request.accept_packed() && !request.with_execution();
  reader.typed_packs_ = request.accept_typed_packs();
  reader.indices_.assign(request.indices().begin(), request.indices().end());
  for (const uint64_t index : reader.indices_) {
    TOWLINE_RETURN_IF_ERROR(group.CheckIndex(index));
    if (reader.by_completion_) reader.index_set_.insert(index);
  }
  if (request.first_index() != 0)
    TOWLINE_RETURN_IF_ERROR(group.CheckNotExpired(request.first_index()));
  if (reader.indices_.empty()) {
    reader.first_place_ = std::max(request.first_index(), group.record.first_index());
  }
  reader.frontier_ = reader.first_place_;
  reader.end_index_ = group.size;
  reader.position_ = reader.by_completion_ ? 0 : reader.first_place_;
  reader.consumed_ = reader.position_;
  if (!request.has_cursor()) return reader;

  const v1::Cursor& cursor = request.cursor();
  if (cursor.group_id() != group.id) {
    return absl::NotFoundError("the cursor is of another group: its own is gone");
  }
  reader.end_index_ = cursor.end_index();
  const uint64_t last = reader.by_completion_ ? group.results : reader.EndPlace(group);
  if (cursor.end_index() > group.size || cursor.position() < reader.position_ ||
      cursor.position() > std::max(last, reader.position_)) {
    return absl::InvalidArgumentError("`cursor` did not come from such a request");
  }
  reader.position_ = cursor.position();
  return reader;
}

bool Reader::CanRead(const Journal& journal, const Group& group) const {
  return journal.IsDurable(std::max(opening_commit_, group.barrier_commit));
}

uint64_t Reader::EndPlace(const Group& group) const {
  return indices_.empty() ? EndIndex(group) : indices_.size();
}

bool Reader::Wants(ResultHandle result) const {
  return !only_failed_ || result.reason() != v1::FAILURE_REASON_UNSPECIFIED;
}

// Returns the task of a result in the log, if it was asked for and has that result still.
TaskHandle Reader::SelectedTask(Group& group, ResultHandle result) const {
  const uint64_t index = result.update->record.indices(result.offset);
  const bool asked_for = indices_.empty() ? index >= first_place_ && index < EndIndex(group)
                                          : index_set_.contains(index);
  const TaskHandle task = asked_for ? group.Find(index) : TaskHandle();
  const bool current = task && !task->dropped && task->state == Task::State::kDone &&
                       task->position == result.position();
  return current ? task : TaskHandle();
}

bool Reader::AllDone(Group& group) {
  if (follow_ && !group.record.sealed()) return false;
  for (const uint64_t end = EndPlace(group); frontier_ < end;) {
    const TaskHandle task = group.Find(IndexAt(frontier_));
    if (task && task->state != Task::State::kDone) return false;
    if (!indices_.empty() || (task && task.chunk->unfinished > 0)) {
      ++frontier_;
    } else if (task) {
      frontier_ = task.chunk->end_index();
    } else {
      const Chunk* next = group.ChunkFrom(frontier_);
      frontier_ = next == nullptr ? end : next->first_index;
    }
  }
  return true;
}

absl::StatusOr<std::optional<Reader::Stop>> Reader::NextByIndex(Group& group,
                                                                ResultHandle& result) {
  if (position_ >= EndPlace(group)) {
    return follow_ && !group.record.sealed() ? Stop::kWaiting : Stop::kDone;
  }
  const TaskHandle task = group.Find(IndexAt(position_));
  if (!task || task->dropped) {
    return absl::OutOfRangeError(absl::StrCat(group.Describe(),
                                              " has forgotten the result of task ",
                                              IndexAt(position_), ", which was acknowledged"));
  }
  if (group.Published(task)) {
    result = group.ResultFrom(task->position);
  } else if (!only_finished_) {
    return Stop::kWaiting;
  }
  return std::nullopt;
}

// Where there are more results ahead than tasks to look for, it is quicker to look those up.
void Reader::SkipOtherTasks(Group& group) {
  if (position_ >= looked_up_until_) {
    if (group.published_results <= position_ + indices_.size()) return;
    looked_up_.clear();
    for (const uint64_t index : indices_) {
      const TaskHandle task = group.Find(index);
      if (task && group.Published(task)) looked_up_.push_back(task->position);
    }
    std::ranges::sort(looked_up_, std::greater());
    looked_up_until_ = group.published_results;
  }
  while (!looked_up_.empty() && looked_up_.back() < position_) looked_up_.pop_back();
  position_ = looked_up_.empty() ? looked_up_until_ : looked_up_.back();
}

std::optional<Reader::Stop> Reader::NextByCompletion(Group& group, ResultHandle& result) {
  if (!indices_.empty()) SkipOtherTasks(group);
  if (position_ >= end_position_.value_or(UINT64_MAX)) return Stop::kDone;
  const ResultHandle next = group.ResultFrom(position_);
  if (next.update == nullptr || next.position() >= group.published_results) {
    // What is missing up to here has been shed.
    position_ = std::max(position_, group.published_results);
    return position_ >= end_position_.value_or(UINT64_MAX) ? Stop::kDone : Stop::kWaiting;
  }
  position_ = next.position();
  if (SelectedTask(group, next)) result = next;
  return std::nullopt;
}

// Packs the result at the cursor if it can be, with those that follow it both in its update and in
// its chunk. The cursor is left on the last of them. Needs `message_bytes` < kBatchBytes.
bool Reader::Pack(Group& group, ResultHandle result, const Page& page,
                  v1::WaitAllResponse& response, size_t& message_bytes) {
  const records::Update& record = result.update->record;
  if (record.generations(result.offset) != 0 || !page.SuitsPack(result.offset, typed_packs_))
    return false;

  // An update is published whole.
  const uint64_t first_index = record.indices(result.offset);
  const TaskHandle first = group.Find(first_index);
  const uint64_t end_index = std::min(EndIndex(group), first.chunk->end_index());
  size_t most = std::min<size_t>(record.indices_size() - result.offset, end_index - first_index);
  if (end_position_.has_value()) most = std::min(most, *end_position_ - position_);
  const uint64_t* const indices = record.indices().data() + result.offset;
  const uint32_t* const generations = record.generations().data() + result.offset;
  const Task* const tasks = &*first;
  const auto is_current = [tasks, position = result.position()](size_t i) {
    return tasks[i].state == Task::State::kDone && tasks[i].position == position + i;
  };
  size_t run = 1;
  while (run < most && indices_.empty() && indices[run] == first_index + run &&
         generations[run] == 0 && is_current(run)) {
    ++run;
  }
  v1::PackedResults& packed = *response.mutable_packed_results();
  const size_t count =
      page.ReadIntoPack(result.offset, run, kBatchBytes, message_bytes, *packed.mutable_outputs());
  if (count == 0) return false;  // Those before it have another type.
  packed.mutable_indices()->Add(indices, indices + count);
  position_ += count - 1;
  return true;
}

absl::StatusOr<Reader::Stop> Reader::Read(Context& context, PeerId peer, Group& group,
                                          v1::WaitAllResponse& response, size_t& message_bytes) {
  if (by_completion_) {
    if (std::exchange(retry_calls_, group.retry_calls) != group.retry_calls) {
      frontier_ = first_place_;
      end_position_.reset();
    }
    if (!end_position_ && (only_finished_ || AllDone(group))) end_position_ = group.results;
  }

  std::optional<Stop> stop;
  const Update* update = nullptr;
  const Page* page = nullptr;
  for (int steps = 0; steps < kMaxSteps; ++steps, ++position_) {
    ResultHandle result;
    if (by_completion_) {
      stop = NextByCompletion(group, result);
    } else {
      TOWLINE_ASSIGN_OR_RETURN(stop, NextByIndex(group, result));
    }
    if (stop.has_value() || message_bytes >= kBatchBytes) break;
    if (result.update == nullptr || !Wants(result)) continue;

    if (std::exchange(update, result.update) != result.update) {
      absl::StatusOr<const Page*> found = context.pages.Find(update->row, update->page_size());
      // The results before a damaged one are delivered first.
      if (!found.ok() && !HasResults(response)) return found.status();
      page = found.value_or(nullptr);
      if (found.ok() && page == nullptr) stop = Stop::kLoading;
      if (page == nullptr) break;
    }
    if (packs_ && response.results().empty() &&
        Pack(group, result, *page, response, message_bytes)) {
      continue;
    }
    const size_t bytes = page->EntryBytes(result.offset) + kBatchItemBytes;
    if (message_bytes + bytes > kMaxResponseBytes - kKiB) break;
    message_bytes += bytes;

    v1::Result& out = *response.add_results();
    page->ReadResult(result.offset, out);
    if (out.output().has_blob() && !context.stand_ins.IsReader(peer)) {
      const auto obstacle = Adapt(context, group, *out.mutable_output(), message_bytes);
      if (!obstacle.ok() || obstacle->has_value()) {
        response.mutable_results()->RemoveLast();
        if (!obstacle.ok() && !HasResults(response)) return obstacle.status();
        stop = obstacle.value_or(Stop::kFull);
        break;
      }
    }
    out.set_index(update->record.indices(result.offset));
    out.set_generation(update->record.generations(result.offset));
    if (with_execution_) Describe(result, *out.mutable_execution());
  }

  v1::Cursor& cursor = *response.mutable_cursor();
  cursor.set_group_id(group_id_);
  cursor.set_position(position_);
  cursor.set_end_index(end_index_);
  return stop.value_or(Stop::kFull);
}

void Reader::Acknowledge(uint64_t position) {
  acknowledged_ = std::max(acknowledged_, std::min(position, position_));
}

// It starts from the beginning even after a resumption, since the acknowledgements of the earlier
// call may have been lost.
void Reader::TakeConsumed(Group& group, absl::FunctionRef<void(const TaskHandle&)> visit) {
  for (; consumed_ < acknowledged_; ++consumed_) {
    TaskHandle task;
    if (by_completion_) {
      const ResultHandle result = group.ResultFrom(consumed_);
      if (result.update == nullptr || result.position() >= acknowledged_) break;
      consumed_ = result.position();
      task = SelectedTask(group, result);
    } else if (task = group.Find(IndexAt(consumed_)); !task && indices_.empty()) {
      const Chunk* next = group.ChunkFrom(consumed_);
      if (next == nullptr) break;
      consumed_ = next->first_index - 1;
    }
    // With only_finished, the cursor may have passed a task before it had its result.
    if (task && group.Published(task) && (by_completion_ || !only_finished_) &&
        (!only_failed_ || Wants(group.ResultFrom(task->position)))) {
      visit(task);
    }
  }
  consumed_ = std::max(consumed_, acknowledged_);
}

}  // namespace towline::core
