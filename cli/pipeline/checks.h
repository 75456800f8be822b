// What can be wrong with one stage or queue of a spec, whatever the others are.

#ifndef TOWLINE_CLI_PIPELINE_CHECKS_H_
#define TOWLINE_CLI_PIPELINE_CHECKS_H_

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "cli/pipeline/graph.h"

namespace towline::spec {

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

inline bool IsStream(absl::string_view queue) { return queue == kStdin || queue == kStdout; }

// Errors are INVALID_ARGUMENT, and leave it to the caller to say which stage or queue is meant.
absl::Status CheckStage(const v1::PipelineStage& stage);
absl::Status CheckQueue(const v1::PipelineQueue& queue);

}  // namespace towline::spec

#endif  // TOWLINE_CLI_PIPELINE_CHECKS_H_
