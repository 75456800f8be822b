// A PipelineSpec, checked and wired. towline/v1/pipeline.proto is the specification.

#ifndef TOWLINE_CLI_PIPELINE_GRAPH_H_
#define TOWLINE_CLI_PIPELINE_GRAPH_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/limits.h"
#include "towline/v1/pipeline.pb.h"

namespace towline::spec {

inline constexpr size_t kMaxSpecBytes = 1 * kMiB;
inline constexpr size_t kMaxStages = 256;
inline constexpr size_t kMaxQueuesPerStage = 32;
inline constexpr size_t kMaxStageNameBytes = 64;
inline constexpr uint64_t kDefaultEdgeItems = 1024;
inline constexpr uint64_t kDefaultEdgeBytes = 16 * kMiB;

inline constexpr char kStdin[] = "stdin";
inline constexpr char kStdout[] = "stdout";

// One reader's copy of a queue. Stages are known by their places in Graph::stages.
struct Edge {
  // With its bounds filled in.
  v1::PipelineQueue queue;

  // No writer: stdin or others fill it. No reader: stdout or others empty it.
  std::vector<size_t> writers;
  std::optional<size_t> reader;

  // It leads to a JOIN_ZIP or JOIN_TIMESTAMP, which relies on the order of its items.
  bool leads_to_join = false;

  // It leads to a JOIN_ZIP, so a pass without an output must leave a mark in it.
  bool has_gaps = false;
};

struct Stage {
  bool is_command() const { return spec.handler().empty(); }

  // With every default filled in, and `ordered` wherever it holds.
  v1::PipelineStage spec;

  // Places in Graph::edges. The inputs are in the order of `spec.inputs`.
  std::vector<size_t> inputs;
  std::vector<size_t> outputs;
};

// Has no cycle. Stages are in the order of the spec.
struct Graph {
  // The places of the edges that are copies of a queue.
  std::vector<size_t> EdgesOf(absl::string_view queue) const;

  std::vector<Stage> stages;
  std::vector<Edge> edges;
  bool timestamped = false;
};

// Where a spec's stages and queues were written, such as "etl.textproto:12". Either can be empty.
struct Places {
  std::vector<std::string> stages;
  std::vector<std::string> queues;
};

// Every error of these is INVALID_ARGUMENT, and names the stage or queue and its place.
absl::StatusOr<Graph> MakeGraph(v1::PipelineSpec spec, const Places& places = {});

// Reads protobuf's text format: UTF-8, with or without a mark, and any kind of line ending.
absl::StatusOr<Graph> ReadSpec(absl::string_view text, absl::string_view file_name);

// INVALID_ARGUMENT unless `name` would do for a stage.
absl::Status CheckName(absl::string_view name);

// Returns the graph in Graphviz's DOT language.
std::string ToDot(const Graph& graph);

}  // namespace towline::spec

#endif  // TOWLINE_CLI_PIPELINE_GRAPH_H_
