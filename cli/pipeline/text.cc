// A spec as text: read from protobuf's text format, and written as DOT.

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "cli/pipeline/graph.h"
#include "common/decoder.h"
#include "common/status.h"
#include "common/text.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/io/tokenizer.h"
#include "google/protobuf/text_format.h"

namespace towline::spec {
namespace {

using ::google::protobuf::Descriptor;
using ::google::protobuf::TextFormat;

constexpr size_t kMaxQuotedBytes = 100;
constexpr size_t kMaxLabelBytes = 48;

// Later errors mostly follow from the first.
struct FirstError final : google::protobuf::io::ErrorCollector {
#if GOOGLE_PROTOBUF_VERSION < 4022000
  void AddError(int at_line, int at_column, const std::string& text) override {
#else
  void RecordError(int at_line, int at_column, absl::string_view text) override {
#endif
    if (!message.empty()) return;
    line = static_cast<size_t>(std::max(at_line, 0));
    column = at_column;
    message = std::string(text);
  }

  size_t line = 0;  // From 0, like the column.
  int column = 0;
  std::string message;
};

// What would have been right, for the mistakes that the parser's own words do not mend.
std::string Remedy(absl::string_view message, absl::string_view line) {
  for (const Descriptor* type : {v1::PipelineSpec::descriptor(), v1::PipelineStage::descriptor(),
                                 v1::PipelineQueue::descriptor()}) {
    if (!absl::StrContains(message, absl::StrCat(type->full_name(), "\" has no field"))) continue;
    std::vector<std::string> fields(type->field_count());
    for (int i = 0; i < type->field_count(); ++i) fields[i] = type->field(i)->name();
    return absl::StrCat(" It has: ", absl::StrJoin(fields, ", "), ".");
  }
  if (absl::StrContains(message, "field \"join\"")) {
    return " Use JOIN_ANY, JOIN_ZIP or JOIN_TIMESTAMP.";
  }
  if (absl::StrContains(message, "field \"emit\"")) {
    return " Use EMIT_WHOLE, EMIT_LINES or EMIT_INPUT.";
  }
  if (absl::StartsWith(message, "Expected \"{\"") &&
      (absl::StrContains(line, "timeout") || absl::StrContains(line, "retry_backoff") ||
       absl::StrContains(line, "tolerance"))) {
    return " A time is written as { seconds: 30 }.";
  }
  if (absl::StrContains(message, "non ascii")) return " Use plain quotes and blanks.";
  if (absl::StrContains(message, "escape sequence")) return " Write a backslash as two.";
  return "";
}

absl::Status SyntaxError(const FirstError& error, absl::string_view text,
                         absl::string_view file_name) {
  const std::vector<absl::string_view> lines = absl::StrSplit(text, '\n');
  const absl::string_view line =
      error.line < lines.size() ? absl::StripAsciiWhitespace(lines[error.line]) : "";
  const std::string message =
      error.message + (absl::EndsWith(error.message, "got: ") ? "the end of the file" : "");
  return absl::InvalidArgumentError(absl::StrCat(
      file_name, ":", error.line + 1, ":", error.column + 1, ": ",
      absl::StripSuffix(ToUtf8(message, 2 * kMaxQuotedBytes), "."), ".",
      Remedy(error.message, line),
      line.empty() ? " Is a } missing?" : " The line is: " + ToUtf8(line, kMaxQuotedBytes)));
}

// The places of the messages in a repeated field of the spec. That of a message's name is also
// right in the form `stages: [{...}, {...}]`.
std::vector<std::string> PlacesOf(const TextFormat::ParseInfoTree& tree, const char* field_name,
                                  int count, absl::string_view file_name) {
  const auto* field = v1::PipelineSpec::descriptor()->FindFieldByName(field_name);
  std::vector<std::string> places;
  for (int i = 0; i < count; ++i) {
    int line = -1;
    if (const TextFormat::ParseInfoTree* message = tree.GetTreeForNested(field, i)) {
      line = message->GetLocation(field->message_type()->FindFieldByName("name"), -1).line;
    }
    if (line < 0) line = tree.GetLocation(field, i).line;
    places.push_back(line < 0 ? std::string(file_name) : absl::StrCat(file_name, ":", line + 1));
  }
  return places;
}

// A DOT string, whose lines show exactly these texts.
std::string Quoted(std::vector<std::string> lines) {
  for (std::string& line : lines) {
    for (char& c : line) c = absl::ascii_iscntrl(c) ? ' ' : c;
    line = absl::StrReplaceAll(line, {{"\\", "\\\\"}, {"\"", "\\\""}, {"&", "&amp;"}});
  }
  return absl::StrCat("\"", absl::StrJoin(lines, "\\n"), "\"");
}

std::string StageLabel(const v1::PipelineStage& stage) {
  // Only one of the three is there.
  const std::string work = stage.handler().empty()
                               ? absl::StrJoin(stage.command(), " ") + stage.shell()
                               : absl::StrCat(stage.handler(), "()");
  std::vector<std::string> lines = {stage.name(), ToUtf8(work, kMaxLabelBytes)};
  std::vector<std::string> traits;
  if (stage.inputs_size() > 1) {
    traits.push_back(
        absl::AsciiStrToLower(absl::StrReplaceAll(v1::Join_Name(stage.join()), {{"_", " "}})));
  }
  if (stage.parallelism() > 1) {
    traits.push_back(absl::StrCat(stage.parallelism(), " at once"));
    if (stage.ordered()) traits.emplace_back("ordered");
  }
  if (!traits.empty()) lines.push_back(absl::StrJoin(traits, ", "));
  return Quoted(std::move(lines));
}

std::string EdgeAttributes(const Edge& edge, absl::string_view writer) {
  std::vector<std::string> lines;
  if (edge.reader.has_value() && !writer.empty() && edge.queue.name() != writer) {
    lines.push_back(edge.queue.name());
  }
  if (edge.queue.max_items() != kDefaultEdgeItems || edge.queue.drop_oldest()) {
    lines.push_back(
        absl::StrCat(edge.queue.drop_oldest() ? "latest " : "up to ", edge.queue.max_items()));
  }
  return lines.empty() ? "" : absl::StrCat(" [label=", Quoted(std::move(lines)), "]");
}

}  // namespace

absl::StatusOr<Graph> ReadSpec(absl::string_view text, absl::string_view file_name) {
  if (text.size() > kMaxSpecBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat(file_name, " is over the limit of ", kMaxSpecBytes / kMiB, " MiB for a spec"));
  }
  const std::string clean =
      absl::StrReplaceAll(absl::StripPrefix(text, kUtf8Mark), {{"\r\n", "\n"}, {"\r", "\n"}});
  FirstError error;
  TextFormat::ParseInfoTree tree;
  TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  parser.WriteLocationsTo(&tree);
  v1::PipelineSpec spec;
  if (!parser.ParseFromString(clean, &spec)) return SyntaxError(error, clean, file_name);

  const Places places = {PlacesOf(tree, "stages", spec.stages_size(), file_name),
                         PlacesOf(tree, "queues", spec.queues_size(), file_name)};
  absl::StatusOr<Graph> graph = MakeGraph(std::move(spec), places);
  if (graph.ok() || absl::StartsWith(graph.status().message(), absl::StrCat(file_name, ":"))) {
    return graph;
  }
  return WithContext(graph.status(), file_name);
}

std::string ToDot(const Graph& graph) {
  std::string nodes;
  std::string arrows;
  const auto stage_id = [&graph](size_t stage) {
    return Quoted({graph.stages[stage].spec.name()});
  };
  for (size_t stage = 0; stage < graph.stages.size(); ++stage) {
    absl::StrAppend(&nodes, "  ", stage_id(stage), " [label=", StageLabel(graph.stages[stage].spec),
                    "];\n");
  }
  for (size_t place = 0; place < graph.edges.size(); ++place) {
    const Edge& edge = graph.edges[place];
    const std::string& name = edge.queue.name();
    // An external queue can have the name of a stage.
    const std::string outside = Quoted({edge.queue.external() ? "queue " + name : name});
    if ((edge.writers.empty() || !edge.reader.has_value()) && graph.EdgesOf(name)[0] == place) {
      absl::StrAppend(&nodes, "  ", outside,
                      " [shape=", edge.queue.external() ? "cylinder" : "plaintext", "];\n");
    }
    const std::string to = edge.reader.has_value() ? stage_id(*edge.reader) : outside;
    if (edge.writers.empty()) {
      absl::StrAppend(&arrows, "  ", outside, " -> ", to, EdgeAttributes(edge, ""), ";\n");
    }
    for (const size_t writer : edge.writers) {
      absl::StrAppend(&arrows, "  ", stage_id(writer), " -> ", to,
                      EdgeAttributes(edge, graph.stages[writer].spec.name()), ";\n");
    }
  }
  return absl::StrCat("digraph pipeline {\n  rankdir=LR;\n  node [shape=box];\n", nodes, arrows,
                      "}\n");
}

}  // namespace towline::spec
