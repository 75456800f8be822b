#include "client/pipeline/outflow.h"

#include <algorithm>
#include <string>
#include <utility>

#include <cstring>
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace towline::pipeline::internal {
namespace {

using queue_internal::Transaction;
using queue_internal::WriterOptions;

constexpr size_t kMaxErrorBytes = 4 * kKiB;

// Adds as much of the error as the metadata has room for.
Packet WithError(Packet packet, const absl::Status& error) {
  auto& metadata = *packet.mutable_metadata();
  metadata.erase(kErrorKey);
  size_t used = std::strlen(kErrorKey);
  for (const auto& [key, value] : metadata) used += key.size() + value.size();
  if (used < kMaxMetadataBytes) {
    const std::string text = error.ToString(absl::StatusToStringMode::kWithNoExtraData);
    metadata[kErrorKey] = ToUtf8(text, std::min(kMaxErrorBytes, kMaxMetadataBytes - used));
  }
  return packet;
}

}  // namespace

Outflow::Outflow(Context& context,
                 const std::vector<std::shared_ptr<queue_internal::Reader>>& readers)
    : context_(context) {
  const ModuleOptions& options = context.options;
  struct Plan {
    Lane* lane;
    WriterOptions writer;
    queue_internal::Store* store = nullptr;
  };
  Plan plans[] = {{&memory_}, {&remote_}};
  const auto plan_for = [&plans](const Queue& queue) -> Plan& {
    Plan& plan = plans[queue.store()->home() == nullptr ? 0 : 1];
    plan.store = queue.store().get();
    return plan;
  };
  const auto add_output = [&plan_for](const Queue& queue) {
    Plan& plan = plan_for(queue);
    plan.writer.outputs.push_back(queue.store());
    return Route{plan.lane, plan.writer.outputs.size() - 1};
  };

  for (size_t i = 0; i < readers.size(); ++i) {
    Plan& plan = plan_for(options.inputs[i].queue);
    inputs_.push_back({plan.lane, plan.writer.inputs.size()});
    plan.writer.inputs.push_back(readers[i]);
    plan.lane->has_inputs = true;
  }
  for (const Queue& queue : options.outputs) sinks_.push_back({queue, add_output(queue)});
  if (options.failed_inputs.has_value()) failed_inputs_ = add_output(*options.failed_inputs);
  for (auto& [lane, writer, store] : plans) {
    if (store == nullptr) continue;
    writer.waker = context.waker;
    if (options.deterministic) {
      writer.producer = {.name = options.name, .first_sequence = context.outputs.value() + 1};
    }
    lane->writer = store->NewWriter(std::move(writer));
  }
}

absl::Status Outflow::StageOutput(const SharedPacket& output) {
  for (const Sink& sink : sinks_) {
    if (sink.lost.ok()) {
      sink.route.lane->staged.puts.push_back({sink.route.place, output});
    } else {
      context_.ReportSinkErrors(sink.lost);
    }
  }
  if (remote_.staged.puts.empty()) return absl::OkStatus();
  absl::Status status = remote_.writer->Check(remote_.staged);
  if (!status.ok()) {
    memory_.staged.Clear();
    remote_.staged.Clear();
  }
  return status;
}

// Nothing about the inputs themselves may end the module, since each restart would meet them again.
absl::Status Outflow::StageFailure(const Inputs& inputs, const absl::Status& error) {
  if (!failed_inputs_.has_value()) return absl::OkStatus();
  Lane& lane = *failed_inputs_->lane;
  std::deque<Transaction> failures;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i]) continue;
    Transaction failure = {.puts = {{failed_inputs_->place, WithError(*inputs[i], error)}}};
    if (const absl::Status status = lane.writer->Check(failure); status.ok()) {
      failures.push_back(std::move(failure));
    } else {
      context_.ReportSinkErrors(WithContext(status, "a failed input cannot be put"));
    }
  }
  TOWLINE_ASSIGN_OR_RETURN(const bool fit, FitTogether(failures));
  if (fit) {
    for (const Transaction& failure : failures) lane.staged.puts.push_back(failure.puts.front());
  } else {
    staged_apart_ = std::move(failures);
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Outflow::FitTogether(const std::deque<Transaction>& failures) {
  const std::optional<Queue>& queue = context_.options.failed_inputs;
  if (failures.size() < 2 || !queue.has_value()) return true;
  if (!failed_inputs_options_.has_value()) {
    TOWLINE_ASSIGN_OR_RETURN(const v1::QueueInfo info, queue->Info());
    failed_inputs_options_ = info.options();
  }
  uint64_t bytes = 0;  // With enough to spare for a packet that becomes a blob.
  for (const Transaction& failure : failures) bytes += failure.puts[0].packet.size_bytes() + kKiB;
  return failures.size() <= failed_inputs_options_->max_items() &&
         bytes <= failed_inputs_options_->max_bytes();
}

absl::StatusOr<bool> Outflow::Add(Lane& lane, Transaction& transaction) {
  while (!transaction.empty()) {
    absl::StatusOr<bool> added = lane.writer->TryAdd(transaction);
    if (added.value_or(false)) ++lane.taken;
    if (added.ok()) return added;
    TOWLINE_RETURN_IF_ERROR(Recover(lane, added.status()));
  }
  return true;
}

absl::StatusOr<bool> Outflow::Put() {
  for (; !staged_apart_.empty() && failed_inputs_.has_value(); staged_apart_.pop_front()) {
    TOWLINE_ASSIGN_OR_RETURN(const bool added, Add(*failed_inputs_->lane, staged_apart_.front()));
    if (!added) return false;
  }
  if (remote_.staged.empty()) return memory_.staged.empty() ? true : Add(memory_, memory_.staged);
  TOWLINE_ASSIGN_OR_RETURN(const bool added, Add(memory_, memory_.staged));
  if (!added || remote_.has_inputs) return added;
  return Add(remote_, remote_.staged);
}

absl::StatusOr<bool> Outflow::CommitRemote() {
  TOWLINE_ASSIGN_OR_RETURN(const bool added, Add(remote_, remote_.staged));
  if (!added) return false;
  for (const Receipt& receipt : staged_receipts_) debts_.push_back({receipt, remote_.taken});
  staged_receipts_.clear();
  return true;
}

absl::StatusOr<bool> Outflow::RemoteFlushed() {
  while (remote_.writer != nullptr) {
    absl::StatusOr<bool> flushed = remote_.writer->Flushed();
    if (flushed.ok()) return flushed;
    TOWLINE_RETURN_IF_ERROR(Recover(remote_, flushed.status()));
  }
  return true;
}

absl::Status Outflow::AckApplied() {
  const uint64_t applied = debts_.empty() ? 0 : remote_.taken - remote_.writer->unapplied();
  for (; !debts_.empty() && debts_.front().transactions <= applied; debts_.pop_front()) {
    const Receipt& receipt = debts_.front().receipt;
    memory_.acks.AddAck(inputs_[receipt.input].place, receipt.number);
  }
  return Add(memory_, memory_.acks).status();
}

absl::StatusOr<bool> Outflow::SendAcks() {
  if (unsent_acks() == 0) return true;
  absl::Status status = debts_.empty() ? absl::OkStatus() : RemoteFlushed().status();
  status.Update(AckApplied());
  TOWLINE_RETURN_IF_ERROR(status);
  TOWLINE_ASSIGN_OR_RETURN(const bool sent, Add(remote_, remote_.acks));
  if (sent) unsent_acks_ = 0;
  return sent && debts_.empty();
}

absl::StatusOr<bool> Outflow::Flush() {
  TOWLINE_ASSIGN_OR_RETURN(const bool sent, SendAcks());
  return sent ? RemoteFlushed() : false;
}

absl::Status Outflow::Recover(Lane& lane, const absl::Status& error) {
  overtaken_ = absl::IsAborted(error);
  if (!absl::IsFailedPrecondition(error) && !absl::IsNotFound(error)) return error;

  // The refusal is of a whole exchange, so ask which of its queues is the cause.
  Sink* cause = nullptr;
  bool others_live = !context_.output_callbacks.empty();
  for (Sink& sink : sinks_) {
    if (!sink.lost.ok()) continue;
    const absl::StatusOr<v1::QueueInfo> info = sink.queue.Info();
    const bool refuses = info.ok() ? info->closed() : absl::IsNotFound(info.status());
    if (refuses && cause == nullptr && sink.route.lane == &lane) cause = &sink;
    others_live = others_live || !refuses;
  }
  if (cause == nullptr || !others_live) return error;

  cause->lost = error;
  auto& puts = lane.staged.puts;
  const auto missed = std::ranges::remove(puts, cause->route.place, &Transaction::Put::output);
  context_.ReportSinkErrors(error, missed.size() + lane.writer->DropOutput(cause->route.place));
  puts.erase(missed.begin(), missed.end());
  return absl::OkStatus();
}

}  // namespace towline::pipeline::internal
