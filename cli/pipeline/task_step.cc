#include "cli/pipeline/task_step.h"

#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/cord.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "cli/pipeline/pump.h"
#include "common/status.h"
#include "common/text.h"
#include "common/time.h"
#include "towline/v1/command.pb.h"

namespace towline::spec {
namespace {

using pipeline::Inputs;
using pipeline::Output;

constexpr char kExecHandler[] = "towline.exec";

// Marks the error of a pass that the console has been told of.
constexpr char kReported[] = "towline.reported";

SubmitOptions TaskOptionsOf(const Stage& stage, const RunOptions& run, const std::string& note) {
  const v1::PipelineStage& spec = stage.spec;
  SubmitOptions options = {
      .retries = spec.retries(),
      .priority = spec.priority(),
      .required_labels = {spec.required_labels().begin(), spec.required_labels().end()},
      .resources = {spec.resources().begin(), spec.resources().end()},
      .note = note,
  };
  if (spec.has_retry_backoff()) options.retry_backoff = FromProto(spec.retry_backoff());
  if (spec.has_timeout()) options.timeout = FromProto(spec.timeout());
  if (run.embedded) options.durable = false;
  if (stage.is_command()) {
    v1::Command command;
    *command.mutable_argv() = spec.command();
    if (!spec.shell().empty()) {
      command.add_argv(spec.shell());
      command.set_shell(true);
    }
    for (const std::string& variable : spec.environment()) {
      const size_t equals = variable.find('=');
      command.add_environment(variable.substr(0, equals));
      options.secrets[variable.substr(0, equals)] = variable.substr(equals + 1);
    }
    command.set_folder(run.folder);
    command.set_no_live_output(true);
    command.set_no_file_report(true);
    options.shared = ToPacket(command);
  }
  return options;
}

bool IsItem(const SharedPacket& packet) { return packet && !IsGap(packet); }

size_t CountItems(const Inputs& inputs) {
  size_t items = 0;
  for (size_t i = 0; i < inputs.size(); ++i) items += IsItem(inputs[i]) ? 1 : 0;
  return items;
}

// The items of a pass, with tabs between them.
std::string TextOf(const Inputs& inputs) {
  std::string text;
  for (size_t i = 0; i < inputs.size(); ++i) {
    absl::StrAppend(&text, i == 0 ? "" : "\t", inputs[i] ? inputs[i]->data() : "");
  }
  return text;
}

}  // namespace

TaskStep::TaskStep(const Graph& graph, const Stage& stage, Client& client,
                   const RunOptions& options, const std::string& note, std::optional<Queue> failed,
                   Console& console)
    : stage_(stage),
      leaves_gaps_(absl::c_any_of(stage.outputs,
                                  [&graph](size_t edge) { return graph.edges[edge].has_gaps; })),
      failed_(std::move(failed)),
      console_(console),
      tasks_(client.StartMap(stage.is_command() ? kExecHandler : stage.spec.handler(),
                             TaskOptionsOf(stage, options, note), {.order = Order::kCompletion})) {}

void TaskStep::Begin(const Inputs& inputs, pipeline::Completion done) {
  const size_t needed = stage_.spec.join() == v1::JOIN_ZIP ? inputs.size() : 1;
  if (CountItems(inputs) < needed) return done(Nothing());
  {
    const absl::MutexLock lock(&mutex_);
    passes_.emplace(begun_++, Pass{inputs, std::move(done)});
  }
  const absl::Status pushed = tasks_.Push(TaskInput(inputs));
  if (pushed.ok()) return;
  {
    const absl::MutexLock lock(&mutex_);
    refusal_.Update(pushed);
  }
  tasks_.Cancel();
}

Packet TaskStep::TaskInput(const Inputs& inputs) const {
  if (inputs.size() == 1) return *inputs[0];
  if (stage_.is_command()) {
    v1::CommandInput record;
    record.set_item(TextOf(inputs));
    for (size_t i = 0; i < inputs.size(); ++i) {
      v1::CommandInput::Field& field = *record.add_fields();
      field.set_name(inputs.name(i));
      if (inputs[i]) field.set_value(inputs[i]->data());
    }
    return ToPacket(record);
  }
  v1::Arguments arguments;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (IsItem(inputs[i])) (*arguments.mutable_named())[inputs.name(i)] = *inputs[i];
  }
  return ToPacket(arguments);
}

void TaskStep::OnNoOutput(const pipeline::NoOutput& pass) const {
  if (pass.status.ok() || pass.status.GetPayload(kReported).has_value()) return;
  v1::Failure failure;
  failure.set_reason(v1::FAILURE_REASON_ERROR);
  failure.set_message(std::string(pass.status.message()));
  console_.OnFailure(stage_.spec.name(), TextOf(pass.inputs), failure);
}

absl::Status TaskStep::Collect() {
  while (true) {
    absl::StatusOr<std::optional<Result<>>> next = tasks_.Next();
    std::optional<Pass> pass;
    {
      const absl::MutexLock lock(&mutex_);
      TOWLINE_RETURN_IF_ERROR(refusal_);
      if (!next.ok() || !next->has_value()) return next.status();
      const auto found = passes_.find((*next)->index());
      if (found == passes_.end()) return absl::InternalError("a result came for no task");
      pass = found->second;
    }
    TOWLINE_ASSIGN_OR_RETURN(Output output, Conclude(pass->inputs, **next));
    pass->done(std::move(output));
    const absl::MutexLock lock(&mutex_);
    passes_.erase((*next)->index());
  }
}

size_t TaskStep::unfinished() const {
  const absl::MutexLock lock(&mutex_);
  return passes_.size();
}

absl::StatusOr<Output> TaskStep::Conclude(const Inputs& inputs, Result<>& result) {
  // Whoever cancels a task wants the run stopped, and finds no fault with the item.
  if (!result.ok() && (result.failure() == nullptr || absl::IsCancelled(result.status()))) {
    return result.status();
  }
  Packet output;
  if (stage_.is_command()) {
    TOWLINE_ASSIGN_OR_RETURN(
        v1::CommandResult command,
        FromPacket<v1::CommandResult>(result.ok() ? *result : result.failed_output()));
    if (!command.stderr_data().empty()) console_.OnStderr(command.stderr_data());
    output.set_data(std::move(*command.mutable_stdout_data()));
  } else if (result.ok()) {
    output = std::move(*result);
  }
  if (!result.ok()) return Fail(inputs, *result.failure());

  if (stage_.spec.emit() == v1::EMIT_INPUT) {
    if (inputs.size() == 1) return Output(inputs[0]);
    return stage_.is_command() ? Output(TextOf(inputs)) : Output(TaskInput(inputs));
  }
  std::string& data = *output.mutable_data();
  if (stage_.is_command() && absl::EndsWith(data, "\n") && IsUtf8(data) &&
      data.find('\0') == std::string::npos) {
    data.pop_back();
  }
  return data.empty() && output.type().empty() ? Nothing() : Output(std::move(output));
}

absl::StatusOr<Output> TaskStep::Fail(const Inputs& inputs, const v1::Failure& failure) {
  v1::Failure shown = failure;
  if (stage_.is_command()) shown.clear_stack_trace();  // It could show only the worker's own code.
  console_.OnFailure(stage_.spec.name(), TextOf(inputs), shown);
  if (!leaves_gaps_) {
    absl::Status status = absl::UnknownError(failure.message());
    status.SetPayload(kReported, absl::Cord());
    return Output(std::move(status));
  }
  ++failed_gaps_;
  // A pass cannot both fail and leave a gap, so its items are kept first. A crash in between lists
  // them twice.
  for (size_t i = 0; failed_.has_value() && i < inputs.size(); ++i) {
    if (!IsItem(inputs[i])) continue;
    Packet packet = *inputs[i];
    (*packet.mutable_metadata())[pipeline::kErrorKey] = failure.message();
    TOWLINE_RETURN_IF_ERROR(failed_->Put(std::move(packet)));
  }
  return Nothing();
}

Output TaskStep::Nothing() const {
  if (!leaves_gaps_) return Output::Skip();
  Packet gap;
  gap.set_type(kGapType);
  return gap;
}

}  // namespace towline::spec
