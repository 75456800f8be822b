#include "server/core/workers/batch_maker.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "common/limits.h"
#include "common/status.h"

namespace towline::core {
namespace {

// Upper bounds on what the fields around the packets take in a message.
constexpr size_t kBatchOverheadBytes = 12 * kKiB;
constexpr size_t kDependencyOverheadBytes = 22;

// Dependencies' outputs are sent along up to this size, and otherwise fetched by the worker.
constexpr size_t kMaxGatheredBytes = 1 * kMiB;

constexpr size_t kLargestPacked = kMaxPackedBytes + kPackedItemBytes;

// A slot has at most about this much input at hand.
constexpr size_t kPrefetchBytesPerSlot = 4 * kMiB;

static_assert(kMaxPacketBytes + kMaxSharedBytes + kMaxSecretsBytes + kBatchOverheadBytes +
                  kMaxDependencies * kDependencyOverheadBytes + 2 * kKiB <
              kMaxResponseBytes);

// Fills in what the tasks of a chunk have in common.
void Describe(const TaskHandle& first, v1::Batch& batch) {
  const Spec& spec = first.spec();
  batch.set_handler(spec.handler);
  batch.set_group_id(first.group->id);
  if (spec.options.has_timeout()) *batch.mutable_timeout() = spec.options.timeout();
  if (!spec.options.resources().empty()) *batch.mutable_resources() = spec.options.resources();
  if (spec.options.has_yield_to()) *batch.mutable_yield_to() = spec.options.yield_to();
  if (!spec.options.secrets().empty()) *batch.mutable_secrets() = spec.options.secrets();
  batch.set_pinned(spec.pinned());
  batch.set_without_slot(spec.options.without_slot());
  batch.set_transient(!first.group->durable);
}

// `outputs` are those of all of them, or none.
void AddDependencies(const Gate& gate, absl::Span<const v1::Packet> outputs, v1::Batch& batch) {
  for (size_t i = 0; i < gate.dependencies.size(); ++i) {
    v1::Dependency& dependency = *batch.add_dependencies();
    gate.dependencies[i].CopyTo(*dependency.mutable_task());
    if (!outputs.empty()) *dependency.mutable_output() = outputs[i];
  }
}

// Empty if the task's input, which is entry `offset` of `page`, names none.
v1::BlobRef BlobOfInput(const TaskHandle& task, const Page& page, size_t offset) {
  if (task.chunk->blobs.empty() && task.correction() == nullptr) return {};
  v1::Packet input;
  page.ReadInput(offset, input);
  return input.blob();
}

}  // namespace

uint64_t BatchMaker::Send(Worker& worker, const TaskHandle& first, Portion portion,
                          Gathered& gathered) {
  const absl::StatusOr<const Page*> found = Prepare(first, gathered);
  if (!found.ok()) return Fail(first, portion.tasks, found.status());
  if (*found == nullptr) return 0;
  const Page& page = **found;
  const Chunk& chunk = *first.chunk;
  WorkerOutbox& outbox = worker.connection->outbox;
  StandIns& stand_ins = context_.stand_ins;
  const bool fills = !stand_ins.IsReader(worker.connection->peer);

  const PageEntry input = first.input();
  const std::optional<SharedPacket> shared = first.shared();
  const bool same_shared = shared && outbox.HasShared(shared->hash);
  v1::Packet shared_packet;
  if (shared && !same_shared) {
    if (shared->entry.row == input.row) {
      page.ReadInput(shared->entry.offset, shared_packet);
    } else {
      shared_packet = gathered.shared;
    }
  }
  size_t bytes = shared_packet.ByteSizeLong() + SecretsBytes(first.spec().options.secrets());
  if (fills) bytes += StandInBytes(shared_packet.blob());
  const v1::BlobRef first_blob = fills ? BlobOfInput(first, page, input.offset) : v1::BlobRef();
  const size_t first_bytes =
      kBatchOverheadBytes + page.EntryBytes(input.offset) + StandInBytes(first_blob);
  absl::Span<const v1::Packet> outputs;
  if (chunk.gate != nullptr) {
    bytes += chunk.gate->dependencies.size() * kDependencyOverheadBytes;
    size_t output_bytes = gathered.bytes;
    for (const v1::Packet& output : gathered.outputs) {
      // However small they are, no more than can be at hand together.
      if (fills && output.blob().stands_in()) {
        output_bytes += std::max<size_t>(output.blob().size_bytes(), kLargeValueBytes / 4);
      }
    }
    if (output_bytes <= kMaxGatheredBytes &&
        bytes + first_bytes + output_bytes < kMaxResponseBytes - 2 * kKiB) {
      outputs = gathered.outputs;
      bytes += output_bytes;
    }
  }
  if (fills) {
    const absl::StatusOr<bool> common = Fetch(shared_packet, outputs);
    if (!common.ok()) return Fail(first, portion.tasks, common.status());
    const absl::StatusOr<bool> own = stand_ins.Fetch(first_blob);
    if (!own.ok()) return Fail(first, 1, own.status());
    if (!*common || !*own) return 0;
  }

  v1::Batch& batch = *outbox.Open(bytes + first_bytes).add_batches();
  Describe(first, batch);
  batch.set_overtakes(portion.overtakes);
  outbox.Charge(batch.ByteSizeLong() + bytes + kBatchItemBytes);
  batch.set_same_shared(same_shared);
  if (shared && !same_shared) {
    outbox.NoteShared(shared->hash);
    *batch.mutable_shared() = std::move(shared_packet);
    if (fills) stand_ins.Fill(*batch.mutable_shared());
  }
  if (chunk.gate != nullptr) AddDependencies(*chunk.gate, outputs, batch);
  for (v1::Dependency& dependency : *batch.mutable_dependencies()) {
    if (fills && dependency.has_output()) stand_ins.Fill(*dependency.mutable_output());
  }

  const size_t room = std::min(outbox.spare_bytes(), kBatchBytes);
  const uint64_t packed = Pack(worker, first, page, portion, room, batch);
  return packed > 0 ? packed : Assign(worker, first, page, portion, room, batch);
}

uint64_t BatchMaker::Fail(const TaskHandle& first, uint64_t count, const absl::Status& damage) {
  for (TaskHandle task = first; task.index < first.index + count; ++task.index) {
    lifecycle_.Finish(task, {.reason = v1::FAILURE_REASON_DATA_LOSS, .message = damage.message()});
  }
  return count;
}

// Gives the worker the first task, and those after it that can go along. Returns how many.
uint64_t BatchMaker::Assign(Worker& worker, const TaskHandle& first, const Page& page,
                            Portion portion, size_t room_bytes, v1::Batch& batch) {
  StandIns& stand_ins = context_.stand_ins;
  const bool fills = !stand_ins.IsReader(worker.connection->peer);
  const size_t first_offset = first.input().offset;
  Commit commit = 0;
  size_t bytes = 0;
  TaskHandle task = first;
  for (; task.index < first.index + portion.tasks && portion.weight > 0; ++task.index) {
    const size_t offset = first_offset + (task.index - first.index);
    const v1::BlobRef blob = BlobOfInput(task, page, offset);
    const size_t encoded_bytes = page.EntryBytes(offset) + kBatchItemBytes;
    const size_t input_bytes = encoded_bytes + StandInBytes(blob);
    const size_t sent_bytes = fills ? input_bytes : encoded_bytes;
    if (task.index > first.index) {
      // The next is fetched even if it does not fit, so that it is at hand for the next message.
      const bool at_hand = !fills || stand_ins.Fetch(blob).value_or(false);
      if (!at_hand || bytes + sent_bytes > room_bytes) break;
    }
    bytes += sent_bytes;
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
    page.ReadInput(offset, *assignment.mutable_input());
    if (fills) stand_ins.Fill(*assignment.mutable_input());
    commit = attempts_.Begin(worker, assignment.attempt_id(), task, weight);
    if (portion.overtakes) worker.overtaker = assignment.attempt_id();
  }
  worker.connection->outbox.Charge(bytes);
  worker.connection->outbox.HoldUntil(commit);
  return task.index - first.index;
}

// Gives the worker as many tasks as can go into the batch packed, and returns how many.
uint64_t BatchMaker::Pack(Worker& worker, const TaskHandle& first, const Page& page,
                          Portion portion, size_t room_bytes, v1::Batch& batch) {
  const Group& group = *first.group;
  const v1::TaskOptions& options = first.spec().options;
  if (!worker.reads_packs || portion.overtakes || options.has_timeout() || options.at_most_once()) {
    return 0;
  }

  const Weight each = portion.weight_per_task;
  uint64_t most = std::min<uint64_t>(portion.tasks, (portion.weight + each - 1) / each);
  for (uint64_t i = 0; i < most && !group.histories.empty(); ++i) {
    if (group.histories.contains(first.index + i)) most = i;
  }
  const size_t offset = first.input().offset;
  if (most == 0 || !page.SuitsPack(offset, worker.reads_typed_packs)) return 0;

  v1::PackedTasks& tasks = *batch.mutable_packed_tasks();
  // The message has room for the first in any case, and the last may go past the bound.
  const size_t max_bytes = std::max(room_bytes, kLargestPacked + 1) - kLargestPacked;
  size_t bytes = 0;
  const auto count = static_cast<uint32_t>(
      page.ReadIntoPack(offset, most, max_bytes, bytes, *tasks.mutable_inputs()));
  tasks.set_first_attempt_id(context_.journal.NewIds(count));
  tasks.set_first_index(first.index);
  attempts_.Begin(worker, tasks.first_attempt_id(), first, each, count);
  worker.connection->outbox.Charge(bytes);
  return count;
}

// Returns the page of the inputs once all that the batch needs is in memory, and until then null.
absl::StatusOr<const Page*> BatchMaker::Prepare(const TaskHandle& first, Gathered& gathered) {
  const Chunk& chunk = *first.chunk;
  if (chunk.gate != nullptr) {
    TOWLINE_ASSIGN_OR_RETURN(const bool complete, GatherOutputs(*chunk.gate, gathered));
    if (!complete) return nullptr;
  }
  const PageEntry input = first.input();
  if (const std::optional<SharedPacket> shared = first.shared();
      shared && shared->entry.row != input.row && gathered.shared_hash != shared->hash) {
    TOWLINE_ASSIGN_OR_RETURN(const Page* page,
                             context_.pages.Find(shared->entry.row, shared->entry.page_size));
    if (page == nullptr) return nullptr;
    gathered.shared.Clear();
    page->ReadInput(shared->entry.offset, gathered.shared);
    gathered.shared_hash = shared->hash;
  }
  // Read ahead, so that a backlog on disk is served as fast as one in memory.
  if (const Chunk* next = first.group->ChunkFrom(chunk.end_index());
      first.offset() == 0 && next != nullptr && next->tasks.front().state == Task::State::kReady) {
    context_.pages.Find(next->row, next->page_size()).IgnoreError();
  }
  return context_.pages.Find(input.row, input.page_size);
}

// Returns whether it has all of the outputs, or enough to know that they are too large.
absl::StatusOr<bool> BatchMaker::GatherOutputs(const Gate& gate, Gathered& gathered) {
  if (gathered.gate_ticket != gate.ticket) gathered = {.gate_ticket = gate.ticket};
  while (gathered.bytes <= kMaxGatheredBytes &&
         gathered.outputs.size() < gate.dependencies.size()) {
    const TaskHandle task = groups_.Find(gate.dependencies[gathered.outputs.size()]);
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

// StandIns::Fetch for all that the tasks of a batch have in common.
absl::StatusOr<bool> BatchMaker::Fetch(const v1::Packet& shared,
                                       absl::Span<const v1::Packet> outputs) {
  TOWLINE_ASSIGN_OR_RETURN(bool all, context_.stand_ins.Fetch(shared.blob()));
  for (const v1::Packet& output : outputs) {
    TOWLINE_ASSIGN_OR_RETURN(const bool fetched, context_.stand_ins.Fetch(output.blob()));
    all = all && fetched;
  }
  return all;
}

}  // namespace towline::core
