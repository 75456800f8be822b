#include "server/core/batch_maker.h"

#include <algorithm>

#include "common/limits.h"
#include "common/status.h"

namespace towline::core {
namespace {

// Upper bounds on what the fields around the packets take in a message.
constexpr size_t kBatchOverheadBytes = 12 * kKiB;
constexpr size_t kDependencyOverheadBytes = 22;

// Dependencies' outputs are sent along up to this size, and otherwise fetched by the worker.
constexpr size_t kMaxGatheredBytes = 1 * kMiB;

// A slot has at most about this much input at hand.
constexpr size_t kPrefetchBytesPerSlot = 4 * kMiB;

static_assert(kMaxPacketBytes + kMaxSharedBytes + kBatchOverheadBytes +
                  kMaxDependencies * kDependencyOverheadBytes + 2 * kKiB <
              kMaxResponseBytes);

// Fills in what the tasks of a chunk have in common.
void Describe(const TaskHandle& first, v1::Batch& batch) {
  const Spec& spec = *first.chunk->spec;
  batch.set_handler(spec.handler);
  batch.set_group_id(first.group->id);
  if (spec.options.has_timeout()) *batch.mutable_timeout() = spec.options.timeout();
  if (!spec.options.resources().empty()) *batch.mutable_resources() = spec.options.resources();
}

void AddDependencies(const Gate& gate, const Line::Gathered* gathered, v1::Batch& batch) {
  for (size_t i = 0; i < gate.dependencies.size(); ++i) {
    v1::Dependency& dependency = *batch.add_dependencies();
    gate.dependencies[i].CopyTo(*dependency.mutable_task());
    if (gathered != nullptr) *dependency.mutable_output() = gathered->outputs[i];
  }
}

}  // namespace

bool BatchMaker::Send(Worker& worker, Line& line, const TaskHandle& first, Portion portion) {
  const absl::StatusOr<const Page*> found = Prepare(line, first);
  if (!found.ok()) {
    const uint64_t count = Scheduler::RunLength(line, first, kMaxTasksPerCall);
    scheduler_.Dequeue(line, first, count);
    for (TaskHandle task = first; task.index < first.index + count; ++task.index) {
      ledger_.Finish(task,
                     {.reason = v1::FAILURE_REASON_DATA_LOSS, .message = found.status().message()});
    }
    return true;
  }
  if (*found == nullptr) return false;
  const Page& page = **found;
  const Chunk& chunk = *first.chunk;
  WorkerOutbox& outbox = worker.connection->outbox;

  const bool same_shared = chunk.shared_hash && outbox.RememberShared(*chunk.shared_hash);
  const bool send_shared = chunk.shared_hash && !same_shared;
  size_t bytes = send_shared ? page.EntryBytes(chunk.tasks.size()) : 0;
  if (chunk.gate != nullptr) bytes += chunk.gate->dependencies.size() * kDependencyOverheadBytes;
  const size_t first_bytes = kBatchOverheadBytes + page.EntryBytes(first.offset());
  const bool send_outputs =
      chunk.gate != nullptr && line.gathered.bytes <= kMaxGatheredBytes &&
      bytes + first_bytes + line.gathered.bytes < kMaxResponseBytes - 2 * kKiB;
  if (send_outputs) bytes += line.gathered.bytes;

  v1::Batch& batch = *outbox.Open(bytes + first_bytes).add_batches();
  Describe(first, batch);
  outbox.Charge(batch.ByteSizeLong() + bytes + kBatchItemBytes);
  batch.set_same_shared(same_shared);
  if (send_shared) page.ReadInput(chunk.tasks.size(), *batch.mutable_shared());
  if (chunk.gate != nullptr)
    AddDependencies(*chunk.gate, send_outputs ? &line.gathered : nullptr, batch);

  const uint64_t end = first.index + Scheduler::RunLength(line, first, portion.tasks);
  const size_t room = std::min(outbox.spare_bytes(), kBatchBytes);
  Commit commit = 0;
  bytes = 0;
  TaskHandle task = first;
  for (; task.index < end && portion.weight > 0; ++task.index) {
    const size_t input_bytes = page.EntryBytes(task.offset()) + kBatchItemBytes;
    if (task.index > first.index && bytes + input_bytes > room) break;
    bytes += input_bytes;
    const Weight weight =
        std::max<Weight>(portion.weight_per_task,
                         static_cast<Weight>(kSlotWeight * input_bytes / kPrefetchBytesPerSlot));
    portion.weight -= weight;

    const records::History& history = task.group->HistoryOf(task.index);
    v1::Assignment& assignment = *batch.add_tasks();
    assignment.set_attempt_id(context_.journal.NewId());
    assignment.set_index(task.index);
    assignment.set_generation(history.generation());
    assignment.set_earlier_attempts(history.attempts());
    page.ReadInput(task.offset(), *assignment.mutable_input());
    commit = attempts_.Begin(worker, assignment.attempt_id(), task, weight);
  }
  outbox.Charge(bytes);
  outbox.HoldUntil(commit);
  scheduler_.Dequeue(line, first, task.index - first.index);
  return true;
}

// Returns the page of the inputs once all that the batch needs is in memory, and until then null.
absl::StatusOr<const Page*> BatchMaker::Prepare(Line& line, const TaskHandle& first) {
  const Chunk& chunk = *first.chunk;
  if (chunk.gate != nullptr) {
    TOWLINE_ASSIGN_OR_RETURN(const bool gathered, GatherOutputs(line, *chunk.gate));
    if (!gathered) return nullptr;
  }
  // Read ahead, so that a backlog on disk is served as fast as one in memory.
  if (const Chunk* next = first.group->ChunkFrom(chunk.end_index());
      first.offset() == 0 && next != nullptr && next->tasks.front().state == Task::State::kReady) {
    context_.pages.Find(next->row, next->page_size()).IgnoreError();
  }
  return context_.pages.Find(chunk.row, chunk.page_size());
}

// Copies the outputs one by one, so that their pages need not be in memory together. Returns
// whether it has all of them, or enough to know that they are too large.
absl::StatusOr<bool> BatchMaker::GatherOutputs(Line& line, const Gate& gate) {
  Line::Gathered& gathered = line.gathered;
  if (gathered.gate_ticket != gate.ticket) gathered = {.gate_ticket = gate.ticket};
  while (gathered.bytes <= kMaxGatheredBytes &&
         gathered.outputs.size() < gate.dependencies.size()) {
    const TaskHandle task = context_.groups.Find(gate.dependencies[gathered.outputs.size()]);
    const ResultHandle handle = task.group->ResultFrom(task->position);
    TOWLINE_ASSIGN_OR_RETURN(const Page* page,
                             context_.pages.Find(handle.update->row, handle.update->page_size()));
    if (page == nullptr) return false;
    gathered.bytes += page->EntryBytes(handle.offset) + kDependencyOverheadBytes;
    v1::Result result;
    if (gathered.bytes <= kMaxGatheredBytes) page->ReadResult(handle.offset, result);
    gathered.outputs.push_back(std::move(*result.mutable_output()));
  }
  return true;
}

}  // namespace towline::core
