#include "server/core/tasks/lifecycle.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "common/text.h"
#include "common/time.h"
#include "google/protobuf/util/message_differencer.h"

namespace towline::core {
namespace {

using State = Task::State;

constexpr absl::Duration kDefaultBackoff = absl::Milliseconds(100);
constexpr uint32_t kMaxBackoffDoublings = 6;
constexpr uint32_t kDefaultLossRetries = 3;

// A smaller page is not worth another write of its chunk's row.
constexpr uint64_t kLargePageBytes = 4 * kKiB;

std::shared_ptr<Spec> SpecFor(const Group& group, const records::Chunk& record,
                              const Secrets& secrets) {
  v1::TaskOptions options = record.options();
  if (!secrets.empty()) *options.mutable_secrets() = secrets;
  const bool has_blobs = !record.blobs().empty() && !record.only_stand_ins();
  const v1::WorkerRef& pin = record.pin();
  const PinKey pin_key = record.has_pin() ? PinKeyOf(group.record.name_space(), pin) : 0;
  if (!group.chunks.empty()) {
    const std::shared_ptr<Spec>& last = group.chunks.rbegin()->second.spec;
    const bool both_default = options.ByteSizeLong() + last->options.ByteSizeLong() == 0;
    if (last->handler == record.handler() && last->has_blobs == has_blobs &&
        last->pin_key == pin_key &&
        (both_default ||
         google::protobuf::util::MessageDifferencer::Equals(last->options, options))) {
      return last;
    }
  }
  return std::make_shared<Spec>(
      Spec{record.handler(), std::move(options), has_blobs, pin, pin_key});
}

absl::Duration Backoff(const v1::TaskOptions& options, uint32_t failures) {
  const absl::Duration first =
      options.has_retry_backoff() ? FromProto(options.retry_backoff()) : kDefaultBackoff;
  return first * (1 << std::min(failures - 1, kMaxBackoffDoublings));
}

v1::Failure MakeFailure(const Ending& ending, uint32_t attempts) {
  v1::Failure failure;
  failure.set_reason(ending.reason);
  failure.set_message(ToUtf8(ending.message, kMaxFailureMessageBytes));
  failure.set_stack_trace(ToUtf8(ending.stack_trace, kMaxStackTraceBytes));
  failure.set_worker(std::string(ending.worker));
  failure.set_attempts(attempts);
  if (ending.cause != nullptr) ending.cause->CopyTo(*failure.mutable_cause());
  return failure;
}

// Returns the name's place in the record's list. Results come in runs from one worker.
uint32_t InternWorker(absl::string_view name, records::Update& record) {
  if (record.worker_names().empty() || *record.worker_names().rbegin() != name) {
    record.add_worker_names(name.data(), name.size());
  }
  return record.worker_names_size() - 1;
}

}  // namespace

Chunk& Lifecycle::AddChunk(Group& group, RowId row, const records::Chunk& record) {
  Chunk chunk{.row = row,
              .first_index = record.first_index(),
              .spec = SpecFor(group, record, tasks_.secrets.AddUser(group, record.secrets_row())),
              .secrets_row = record.secrets_row()};
  const int size = record.fingerprints_size();
  chunk.tasks.resize(size);
  chunk.unfinished = size;
  for (int i = 0; i < size; ++i) {
    chunk.tasks[i].fingerprint = record.fingerprints(i);
    chunk.tasks[i].held = record.held();
  }
  chunk.drops_blobs = group.anonymous() && !record.blobs().empty();
  // A chunk that is not held soon goes as a whole.
  chunk.drops_page =
      record.held() && (record.page_bytes() == 0 || record.page_bytes() > kLargePageBytes);
  for (int i = 0; i < record.key_hashes_size() / 2; ++i) {
    const absl::uint128 key =
        absl::MakeUint128(record.key_hashes(2 * i), record.key_hashes(2 * i + 1));
    group.index_of_key[key] = chunk.first_index + i;
    if (group.anonymous()) chunk.keys.push_back(key);
  }
  if (record.has_shared_hash()) chunk.shared_hash = record.shared_hash();
  chunk.blobs.AddAll(context_.blobs, record);
  if (!record.dependencies().empty()) chunk.gate = std::make_unique<Gate>();
  for (const v1::TaskRef& dependency : record.dependencies()) {
    chunk.gate->dependencies.push_back(TaskKey::Of(dependency));
  }

  group.counts[static_cast<size_t>(State::kDelayed)] += size;
  group.size = std::max(group.size, chunk.end_index());
  tasks_.kept_tasks += size;
  const uint64_t end_index = chunk.end_index();
  Chunk& added = group.chunks.emplace_hint(group.chunks.end(), end_index, std::move(chunk))->second;
  if (!added.spec->options.title().empty()) group.has_titles = true;
  if (added.spec->pinned()) {
    group.has_pins = true;
    tasks_.pins.Add({&group, &added, added.first_index});
  }
  return added;
}

void Lifecycle::Admit(TaskKey first_task) {
  const TaskHandle first = tasks_.groups.Find(first_task);
  if (first) Queue(*first.group, *first.chunk, State::kDelayed);
}

void Lifecycle::Unblock(Group& group, Chunk& chunk) { Queue(group, chunk, State::kBlocked); }

// Moves a chunk's tasks on from kBlocked, or from kDelayed with the chunk's ticket.
void Lifecycle::Queue(Group& group, Chunk& chunk, State from) {
  const auto moves = [from](const TaskHandle& task) {
    return task->state == from && (from != State::kDelayed || task->ticket == Task::kChunkTicket);
  };
  const State to = chunk.gate_open() ? State::kReady : State::kBlocked;
  TaskHandle task{&group, &chunk, chunk.first_index};
  while (task.index < chunk.end_index()) {
    const TaskHandle first = task;
    // A task with a history may belong in another line than its neighbours, so it goes alone.
    for (; task.index < chunk.end_index() && moves(task); ++task.index) {
      if (task.index == first.index || group.histories.empty()) continue;
      if (group.histories.contains(task.index) || group.histories.contains(first.index)) break;
    }
    if (task.index == first.index) {
      ++task.index;
      continue;
    }
    Group::SetState(first, to, task.index - first.index);
    if (to == State::kReady) ready_.Enqueue(first, task.index - first.index);
  }
}

void Lifecycle::Delay(const TaskHandle& task) {
  Group::SetState(task, State::kDelayed);
  task->ticket = context_.journal.NewId();
  if (task.spec().pinned()) {
    tasks_.pins.Add(task);
  }
  const auto wake = [this, key = task.key(), ticket = task->ticket] {
    const TaskHandle task = tasks_.groups.Find(key);
    if (!task || task->state != State::kDelayed || task->ticket != ticket) return;
    Group::SetState(task, task.chunk->gate_open() ? State::kReady : State::kBlocked);
    if (task->state == State::kReady) ready_.Enqueue(task, 1);
  };
  const absl::Time time =
      absl::FromUnixMicros(task.group->HistoryOf(task.index).not_before_micros());
  context_.journal.After(task.group->last_commit, [this, time, wake] {
    if (time <= context_.now) return wake();
    context_.timers.At(time, wake).Detach();
  });
}

Commit Lifecycle::Start(const TaskHandle& first, const Dispatch& dispatch) {
  Group::SetState(first, State::kRunning, dispatch.count);
  for (AttemptId id = dispatch.first_id; Task & task : first.Span(dispatch.count)) {
    task.attempt = id++;
    task.worker = dispatch.worker;
  }
  if (!first.spec().options.at_most_once()) return 0;
  records::History& history = EditHistory(first);
  history.set_attempt_id(dispatch.first_id);
  history.set_worker_row(dispatch.worker_row);
  SaveHistory(first);
  return first.group->last_commit;
}

void Lifecycle::Return(const TaskHandle& task) {
  if (task.spec().options.at_most_once()) {
    records::History& history = EditHistory(task);
    history.clear_attempt_id();
    history.clear_worker_row();
    SaveHistory(task);
  }
  Group::SetState(task, State::kReady);
  ready_.Enqueue(task, 1);
}

void Lifecycle::Report(const TaskHandle& task, const Ending& ending) {
  const v1::TaskOptions& options = task.spec().options;
  if (ending.reason == v1::FAILURE_REASON_UNSPECIFIED ||
      task.group->HistoryOf(task.index).failures() >= options.retries()) {
    return Finish(task, ending);
  }
  tasks_.statistics.OnRetry(task, RetryCause::kFailure);
  records::History& history = EditHistory(task);
  history.set_attempts(history.attempts() + 1);
  history.set_failures(history.failures() + 1);
  history.set_not_before_micros(
      absl::ToUnixMicros(context_.now + Backoff(options, history.failures())));
  SaveHistory(task);
  Delay(task);
}

void Lifecycle::Abandon(const TaskHandle& task) {
  if (task->state != State::kRunning) return;
  tasks_.news.abandoned.push_back({task->worker, task->attempt});
}

void Lifecycle::Lose(const TaskHandle& task, Loss loss, absl::string_view worker) {
  if (task.spec().pinned()) return LoseState(task);
  const v1::TaskOptions& options = task.spec().options;
  const uint32_t budget = options.has_loss_retries() ? options.loss_retries() : kDefaultLossRetries;
  records::History& history = EditHistory(task);
  std::string message;
  if (options.at_most_once()) {
    message = absl::StrCat("its worker went away, and ",
                           options.has_yield_to() && !options.yield_to().deterministic()
                               ? "a generator that is not deterministic"
                               : "an at_most_once task",
                           " is not started again");
  } else if (loss == Loss::kAlone && history.lone_losses() >= budget) {
    message = absl::StrCat("its worker was lost while running only this task, ",
                           history.lone_losses() + 1, " time(s) in all");
  }
  if (!message.empty()) {
    return Finish(task,
                  {.reason = v1::FAILURE_REASON_WORKER_LOST, .message = message, .worker = worker});
  }
  tasks_.statistics.OnRetry(task, RetryCause::kWorkerLost);
  history.set_attempts(history.attempts() + 1);
  if (loss != Loss::kGoodbye) history.set_losses(history.losses() + 1);
  if (loss == Loss::kAlone) history.set_lone_losses(history.lone_losses() + 1);
  SaveHistory(task);
  Delay(task);
}

void Lifecycle::LoseState(const TaskHandle& task) {
  const std::string& worker = task.spec().pin.name();
  std::string message = absl::StrCat("worker `", worker, "` is gone, and its state is lost");
  const PinLine* line = tasks_.pins.Find(task.spec().pin_key);
  if (line != nullptr && !line->end_of_host.empty()) {
    absl::StrAppend(&message, ": ", line->end_of_host);
  }
  Finish(task, {.reason = v1::FAILURE_REASON_STATE_LOST, .message = message, .worker = worker});
}

void Lifecycle::Finish(const TaskHandle& task, const Ending& ending) {
  Group& group = *task.group;
  const records::History& history = group.HistoryOf(task.index);
  const uint32_t generation = history.generation();
  const uint32_t attempts = history.attempts() + (task->state == State::kRunning ? 1 : 0);

  Update& update = OpenUpdate(group);
  records::Update& record = update.record;
  ++update.users;
  if (ending.cause != nullptr) {
    ending.cause->CopyTo((*record.mutable_causes())[record.indices_size()]);
  }
  record.add_indices(task.index);
  record.add_reasons(ending.reason);
  record.add_generations(generation);
  record.add_attempts(attempts);
  record.add_run_nanos(absl::ToInt64Nanoseconds(ending.run_time));
  record.add_workers(InternWorker(ending.worker, record));
  if (ending.output != nullptr && ending.output->has_blob()) {
    NoteBlob(*ending.output, group.open_page.size(), record);
    update.blobs.Add(context_.blobs, group.open_page.size(), ending.output->blob().sha256());
  }
  std::optional<v1::Failure> failure;
  if (ending.reason != v1::FAILURE_REASON_UNSPECIFIED) failure = MakeFailure(ending, attempts);
  group.open_page.AddResult(ending.output, failure.has_value() ? &*failure : nullptr);

  Group::SetState(task, State::kDone);
  task->position = group.results++;
  CountEnding(ending.reason, +1, group.ended);
  MoveHistory(task, nullptr);
  OnEnded(task, failure.has_value() ? &*failure : nullptr);
  DropInputBlobs(task);
  if (task.chunk->drops_page && task.chunk->unfinished == 0) DropPage(group, *task.chunk);
  if (failure.has_value() && group.dependants.contains(task.index)) {
    tasks_.agenda.decided.push_back(task.key());
  }
  if (task.chunk->unfinished == 0 && group.unfinished() == 0 && group.record.ref().has_name()) {
    notices_.push_back(Notice::GroupFinished(group.record.name_space(), group.record.ref().name(),
                                             group.id, group.ended));
  }
  if (group.open_page.full()) CloseUpdate(group);
}

bool Lifecycle::CanSucceedInBulk(const TaskHandle& task) {
  const Spec& spec = *task.chunk->spec;
  const Group& group = *task.group;
  return group.all_alike() && group.children.empty() && !spec.options.has_yield_to();
}

void Lifecycle::Succeed(TaskHandle first, size_t count, Successes& successes,
                        absl::string_view worker) {
  Group& group = *first.group;
  Group::SetState(first, State::kDone, count);
  CountEnding(v1::FAILURE_REASON_UNSPECIFIED, static_cast<int>(count), group.ended);
  for (const uint64_t end = first.index + count; first.index < end;) {
    Update& update = OpenUpdate(group);
    records::Update& record = update.record;
    const size_t added = group.open_page.AddPacked(successes.outputs, end - first.index);
    const int size = record.indices_size() + static_cast<int>(added);
    record.mutable_indices()->Resize(size, 0);
    std::iota(record.mutable_indices()->end() - static_cast<int>(added),
              record.mutable_indices()->end(), first.index);
    record.mutable_reasons()->Resize(size, v1::FAILURE_REASON_UNSPECIFIED);
    record.mutable_generations()->Resize(size, 0);
    record.mutable_attempts()->Resize(size, 1);
    record.mutable_run_nanos()->Add(successes.run_nanos.begin(),
                                    successes.run_nanos.begin() + added);
    record.mutable_workers()->Resize(size, InternWorker(worker, record));
    for (uint64_t position = group.results; Task & task : first.Span(added))
      task.position = position++;
    update.users += added;
    group.results += added;
    first.index += added;
    successes.Skip(added);
    // A page takes none if it has outputs of another type.
    if (added == 0 || group.open_page.full()) CloseUpdate(group);
  }
}

void Lifecycle::Revive(const TaskHandle& task) {
  Group& group = *task.group;
  const ResultHandle result = group.ResultFrom(task->position);
  tasks_.statistics.OnRetry(task, RetryCause::kRequest);
  EditHistory(task).set_generation(result.update->record.generations(result.offset) + 1);
  SaveHistory(task);
  DropResult(group, result);
  Delay(task);
}

void Lifecycle::DropInputBlobs(const TaskHandle& task) {
  Chunk& chunk = *task.chunk;
  if (!chunk.drops_blobs) return;
  chunk.blobs.Remove(context_.blobs, task.offset());
  if (chunk.unfinished == 0) chunk.blobs.RemoveAll(context_.blobs);
}

void Lifecycle::Withdraw(const TaskHandle& task) {
  Abandon(task);
  Group::SetState(task, State::kWithdrawn);
  static const auto* const kReleased = new v1::Failure(MakeFailure(
      {.reason = v1::FAILURE_REASON_CANCELLED, .message = "its group was released"}, 0));
  OnEnded(task, kReleased);
}

void Lifecycle::OnEnded(const TaskHandle& task, const v1::Failure* failure) {
  Group& group = *task.group;
  const Spec& spec = task.spec();
  if (spec.options.has_yield_to()) {
    tasks_.news.ended_generators.push_back(
        {group.record.name_space(), spec.options.yield_to().queue(), task.key(), task.chunk->row,
         failure == nullptr ? std::nullopt : std::optional(*failure)});
  }
  if (PinLine* line = spec.pinned() ? tasks_.pins.Find(spec.pin_key) : nullptr) {
    if (task.chunk->unfinished == 0) line->chunks.erase(task.chunk->row);
    tasks_.pins.Touch(spec.pin_key);
  }
  if (!group.histories.empty()) group.histories.erase(task.index);
  if (const auto child = group.children.find(task.index); child != group.children.end()) {
    tasks_.agenda.orphans.push_back(child->second);
    group.children.erase(child);
  }
  if (task.chunk->unfinished > 0) return;
  context_.pages.Retire(task.chunk->row);
  if (task.chunk->gate != nullptr) tasks_.agenda.finished_chunks.push_back(task.key());
}

records::History& Lifecycle::EditHistory(const TaskHandle& task) {
  records::History& history = task.group->histories[task.index];
  history.set_index(task.index);
  return history;
}

}  // namespace towline::core
