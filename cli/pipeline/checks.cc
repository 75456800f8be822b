#include "cli/pipeline/checks.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "common/status.h"
#include "common/text.h"
#include "common/time.h"

namespace towline::spec {
namespace {

using Names = google::protobuf::RepeatedPtrField<std::string>;

absl::Status CheckCharacters(absl::string_view name, size_t max_bytes, absl::string_view marks) {
  if (IsAsciiName(name, max_bytes, marks)) return absl::OkStatus();
  return Invalid("a name is 1 to ", max_bytes, " ASCII letters, digits and characters of \"", marks,
                 "\"");
}

absl::Status CheckList(const Names& names, absl::string_view field) {
  if (std::cmp_greater(names.size(), kMaxQueuesPerStage)) {
    return Invalid("it has more than ", kMaxQueuesPerStage, " ", field);
  }
  absl::flat_hash_set<absl::string_view> seen;
  for (const std::string& name : names) {
    if (!seen.insert(name).second) return Invalid("`", name, "` is twice in its ", field);
  }
  return absl::OkStatus();
}

absl::Status CheckWork(const v1::PipelineStage& stage) {
  const bool has_handler = !stage.handler().empty();
  if (has_handler + !stage.command().empty() + !stage.shell().empty() != 1) {
    return Invalid("give exactly one of handler, command and shell");
  }
  if (stage.handler().size() > kMaxNameBytes || !IsUtf8(stage.handler())) {
    return Invalid("a handler's name is at most ", kMaxNameBytes, " bytes of UTF-8");
  }
  if (absl::StartsWith(stage.handler(), "towline.")) {
    return Invalid("handlers that begin with \"towline.\" are Towline's own");
  }
  if (!stage.command().empty() && stage.command(0).empty()) {
    return Invalid("the command's program is empty");
  }
  if (stage.command_size() == 1 && absl::StrContains(stage.command(0), ' ') &&
      !absl::StrContains(stage.command(0).substr(0, stage.command(0).find(' ')), '/')) {
    return Invalid(R"(a command is a list of words, such as ["gzip", "-k"]; or use shell)");
  }
  if (has_handler && !stage.environment().empty()) {
    return Invalid("environment is for a command or shell, not for a handler");
  }
  for (const std::string& variable : stage.environment()) {
    if (!absl::StrContains(variable, '=') || variable.front() == '=') {
      return Invalid("`", variable, "` in environment is not NAME=VALUE");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckOptions(const v1::PipelineStage& stage) {
  if (stage.has_parallelism() && (stage.parallelism() == 0 || stage.parallelism() > kMaxSlots)) {
    return Invalid("parallelism must be from 1 to ", kMaxSlots);
  }
  if (!v1::Join_IsValid(stage.join()) || !v1::Emit_IsValid(stage.emit())) {
    return Invalid("its join or emit is a number that means nothing");
  }
  if (stage.has_timeout() && FromProto(stage.timeout()) <= absl::ZeroDuration()) {
    return Invalid("timeout must be above zero");
  }
  if (FromProto(stage.retry_backoff()) < absl::ZeroDuration()) {
    return Invalid("retry_backoff must not be negative");
  }
  if (stage.has_tolerance() &&
      (stage.join() != v1::JOIN_TIMESTAMP || FromProto(stage.tolerance()) < absl::ZeroDuration())) {
    return Invalid("tolerance is for JOIN_TIMESTAMP, and must not be negative");
  }
  if (std::max(stage.required_labels().size(), stage.resources().size()) > kMaxLabels) {
    return Invalid("it has more than ", kMaxLabels, " labels or resources");
  }
  for (const auto& [name, units] : stage.resources()) {
    if (name.empty() || units == 0) return Invalid("a resource needs a key, and a value above 0");
  }
  if (stage.required_labels().contains("")) return Invalid("a label needs a key");
  TOWLINE_RETURN_IF_ERROR(CheckList(stage.inputs(), "inputs"));
  return CheckList(stage.outputs(), "outputs");
}

}  // namespace

absl::Status CheckName(absl::string_view name) {
  return CheckCharacters(name, kMaxStageNameBytes, "_-");
}

absl::Status CheckStage(const v1::PipelineStage& stage) {
  TOWLINE_RETURN_IF_ERROR(CheckName(stage.name()));
  if (IsStream(stage.name())) return Invalid("that is the name of the runner's own queue");
  TOWLINE_RETURN_IF_ERROR(CheckWork(stage));
  return CheckOptions(stage);
}

absl::Status CheckQueue(const v1::PipelineQueue& queue) {
  if (queue.max_items() > kMaxQueueItems) return Invalid("max_items is at most ", kMaxQueueItems);
  if (!queue.external()) return CheckName(queue.name());
  if (IsStream(queue.name())) return Invalid("it cannot be external");
  return CheckCharacters(queue.name(), kMaxNameBytes, kNamePunctuation);
}

}  // namespace towline::spec
