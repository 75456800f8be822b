#include "client/pipeline/outflow.h"

#include <algorithm>
#include <utility>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace towline::pipeline::internal {
namespace {

using queue_internal::Transaction;
using queue_internal::WriterOptions;

constexpr size_t kMaxErrorBytes = 4 * kKiB;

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

inline absl::Status Outflow::PrepareStaged() {
  if (remote_.staged.puts.empty()) return absl::OkStatus();
  absl::Status status = remote_.writer->Prepare(remote_.staged);
  if (!status.ok()) {
    memory_.staged.Clear();
    remote_.staged.Clear();
  }
  return status;
}

absl::Status Outflow::StageOutput(const SharedPacket& output) {
  for (const Sink& sink : sinks_) {
    if (sink.lost.ok()) {
      sink.route.lane->staged.puts.push_back({sink.route.place, output});
    } else {
      context_.ReportSinkErrors(sink.lost);
    }
  }
  return PrepareStaged();
}

absl::Status Outflow::StageFailure(const Inputs& inputs, const absl::Status& error) {
  for (size_t i = 0; i < inputs.size() && failed_inputs_.has_value(); ++i) {
    if (!inputs[i]) continue;
    Packet packet = *inputs[i];
    (*packet.mutable_metadata())["towline.error"] = ToUtf8(error.ToString(), kMaxErrorBytes);
    failed_inputs_->lane->staged.puts.push_back({failed_inputs_->place, std::move(packet)});
  }
  return PrepareStaged();
}

absl::StatusOr<bool> Outflow::Add(Lane& lane, Transaction& transaction) {
  while (!transaction.empty()) {
    absl::StatusOr<bool> added = lane.writer->TryAdd(transaction);
    if (added.ok()) return added;
    TOWLINE_RETURN_IF_ERROR(Recover(lane, added.status()));
  }
  return true;
}

absl::StatusOr<bool> Outflow::Put() {
  if (remote_.staged.empty()) return memory_.staged.empty() ? true : Add(memory_, memory_.staged);
  TOWLINE_ASSIGN_OR_RETURN(const bool added, Add(memory_, memory_.staged));
  if (!added || remote_.has_inputs) return added;
  return Add(remote_, remote_.staged);
}

absl::StatusOr<bool> Outflow::RemoteFlushed() {
  while (remote_.writer != nullptr) {
    absl::StatusOr<bool> flushed = remote_.writer->Flushed();
    if (flushed.ok()) return flushed;
    TOWLINE_RETURN_IF_ERROR(Recover(remote_, flushed.status()));
  }
  return true;
}

absl::StatusOr<bool> Outflow::SendAcks() {
  if (unsent_acks_ == 0) return true;
  TOWLINE_ASSIGN_OR_RETURN(bool sent, Add(remote_, remote_.acks));
  if (sent && !memory_.acks.empty()) {
    // An input in memory stays until a coordinator has its output.
    TOWLINE_ASSIGN_OR_RETURN(sent, RemoteFlushed());
    sent = sent && remote_.staged.empty();
    if (sent) TOWLINE_RETURN_IF_ERROR(Add(memory_, memory_.acks).status());
  }
  if (sent) unsent_acks_ = 0;
  return sent;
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
