#include "cli/pipeline/graph.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

namespace towline::spec {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr char kDiamond[] = R"(# Two branches that meet again.
stages { name: "first" handler: "h" parallelism: 4 }
stages { name: "left" command: ["echo", "{}"] parallelism: 2 }
stages { name: "right" shell: "echo \"a\\b\" &" inputs: "first" }
stages { name: "both" handler: "h" inputs: ["left", "right"] join: JOIN_ZIP }
stages { name: "last" handler: "h" parallelism: 2 outputs: ["stdout", "logs/all"] }
queues { name: "first" max_items: 5 }
queues { name: "logs/all" external: true }
)";

// Each edge as "WRITERS>QUEUE>READER".
std::vector<std::string> Edges(const Graph& graph) {
  const auto name = [&graph](std::string* out, size_t stage) {
    *out += graph.stages[stage].spec.name();
  };
  std::vector<std::string> edges;
  for (const Edge& edge : graph.edges) {
    std::string& text = edges.emplace_back(
        absl::StrCat(absl::StrJoin(edge.writers, "+", name), ">", edge.queue.name(), ">"));
    if (edge.reader.has_value()) name(&text, *edge.reader);
  }
  return edges;
}

Graph Read(const std::string& text) {
  absl::StatusOr<Graph> graph = ReadSpec(text, "f");
  EXPECT_TRUE(graph.ok()) << graph.status();
  return std::move(graph).value_or(Graph());
}

TEST(Spec, StagesFormAChainByDefault) {
  const Graph graph = Read(R"(stages { name: "a" handler: "h" } stages { name: "b" shell: "x" })");
  EXPECT_THAT(Edges(graph), ElementsAre(">stdin>a", "a>a>b", "b>stdout>"));
  EXPECT_EQ(graph.stages[0].spec.parallelism(), 1);
}

TEST(Spec, EveryReaderHasItsOwnCopyOfAQueue) {
  const Graph graph = Read(kDiamond);
  EXPECT_THAT(Edges(graph),
              ElementsAre(">stdin>first", "first>first>left", "first>first>right", "left>left>both",
                          "right>right>both", "both>both>last", "last>logs/all>", "last>stdout>"));
  for (const size_t edge : graph.EdgesOf("first"))
    EXPECT_EQ(graph.edges[edge].queue.max_items(), 5);
}

TEST(Spec, WhatLeadsToAZipKeepsOrderAndGaps) {
  const Graph graph = Read(kDiamond);
  std::string ordered;
  for (const Stage& stage : graph.stages) ordered += stage.spec.ordered() ? 'y' : 'n';
  EXPECT_EQ(ordered, "yyynn");
  std::string gaps;
  for (const Edge& edge : graph.edges) gaps += edge.has_gaps ? 'y' : 'n';
  EXPECT_EQ(gaps, "yyyyynnn");
}

TEST(Spec, ReadsTheSameHoweverItWasSaved) {
  const std::string dot = ToDot(Read(kDiamond));
  for (const char* ending : {"\r\n", "\r", "\n\n"}) {
    EXPECT_EQ(ToDot(Read("\xEF\xBB\xBF" + absl::StrReplaceAll(kDiamond, {{"\n", ending}}))), dot);
  }
}

TEST(Spec, DotKeepsTextAsText) {
  const std::string dot = ToDot(Read(kDiamond));
  EXPECT_THAT(dot, HasSubstr(R"("right" [label="right\necho \"a\\b\" &amp;"];)"));
  EXPECT_THAT(dot, HasSubstr(R"("both" [label="both\nh()\njoin zip"];)"));
  EXPECT_THAT(dot, HasSubstr(R"("first" -> "right" [label="up to 5"];)"));
  EXPECT_THAT(dot, HasSubstr(R"("last" -> "queue logs/all";)"));
}

TEST(Spec, MistakesAreRefusedWithTheirLineAndName) {
  // Each follows a first line with the stage `a`. "S(" stands for the start of a stage `b`.
  const std::pair<const char*, const char*> cases[] = {
      {"stages { name 'b' }", "f:2:15: Expected \":\""},
      {"S(\n", "f:3:1: Expected identifier, got: the end of the file. Is a } missing?"},
      {"S( paralelism: 2 }", "no field named \"paralelism\". It has: name, handler,"},
      {"S( timeout: '30s' }", "A time is written as { seconds: 30 }"},
      {"S( join: ZIP }", "Use JOIN_ANY"},
      {"S( join: 9 }", "f:2: stage `b`: its join or emit"},
      {"stages { name: \u201cb\u201d }", "Use plain quotes"},
      {"stages { name: 'a' shell: 'x' }", "f:2: stage `a`: an earlier stage has the same name"},
      {"stages: [{ name: 'b' shell: 'x' },\n{ name: 'b' shell: 'x' }]", "f:3: stage `b`"},
      {"stages { shell: 'x' }", "f:2: stage number 2: a name is"},
      {"stages { name: 'stdin' shell: 'x' }", "the runner's own queue"},
      {"stages { name: 'b' }", "exactly one of"},
      {"S( shell: 'x' }", "exactly one of"},
      {"stages { name: 'b' command: 'gzip -k' }", "a list of words"},
      {"stages { name: 'b' shell: 'x' environment: 'A' }", "`A` in environment"},
      {"S( parallelism: 0 }", "parallelism must be"},
      {"S( tolerance {} }", "tolerance is for JOIN_TIMESTAMP"},
      {"S( timeout {} }", "timeout must be"},
      {"S( resources { key: 'gpu' } }", "a value above 0"},
      {"S( inputs: 'c' }", "f:2: stage `b`: its input `c` is an unknown queue"},
      {"S( outputs: 'c' }", "f:2: stage `b`: its output `c` is an unknown queue"},
      {"S( inputs: ['a', 'a'] }", "`a` is twice"},
      {"S( inputs: 'stdout' }", "cannot read stdout"},
      {"S( outputs: 'stdin' }", "cannot write stdin"},
      {"S( join: JOIN_ZIP }", "needs two inputs"},
      {"queues { name: 'q' }", "f:2: queue `q`: no stage reads or writes it"},
      {"queues { name: 'stdin' }\nqueues { name: 'stdin' }", "f:3: queue `stdin`: an earlier"},
      {"queues { name: 'stdin' max_items: 16777217 }", "max_items is at most"},
      {"S( } queues { name: 'a' external: true }", "either read by one stage, or only written"},
      {"S( inputs: ['a', 'b'] }",
       "f:2: stage `b`: it is in a cycle, which could never end: b -> b"},
      {"S( inputs: ['a', 'c'] } stages { name: 'c' shell: 'x' }", ": b -> c -> b"},
      {"S( inputs: ['a', 'stdin'] join: JOIN_TIMESTAMP }", "timestamped: true"},
      {"S( inputs: ['a', 'stdin'] join: JOIN_ZIP } queues { name: 'a' drop_oldest: true }",
       "pair the wrong ones"},
      {"S( inputs: 'stdin' outputs: 'a' } "
       "stages { name: 'c' shell: 'x' inputs: ['a', 'stdin'] join: JOIN_ZIP }",
       "`a` has several writers"},
  };
  for (const auto& [rest, says] : cases) {
    const std::string text = "stages { name: 'a' shell: 'x' }\n" +
                             absl::StrReplaceAll(rest, {{"S(", "stages { name: 'b' handler: 'h'"}});
    const absl::Status status = ReadSpec(text, "f").status();
    EXPECT_EQ(status.code(), absl::StatusCode::kInvalidArgument) << text;
    EXPECT_THAT(std::string(status.message()), HasSubstr(says)) << text;
  }
}

TEST(Spec, HasLimits) {
  const auto refusal = [](const std::string& text) {
    return std::string(ReadSpec(text, "f").status().message());
  };
  std::string chain;
  for (size_t i = 0; i < kMaxStages; ++i)
    absl::StrAppend(&chain, "stages{name:'", i, "' shell:'x'}");
  EXPECT_EQ(Read(chain).edges.size(), kMaxStages + 1);
  EXPECT_THAT(refusal(chain + "stages {}"), HasSubstr("f: a spec needs 1 to 256 stages"));
  EXPECT_THAT(refusal("# Nothing.\n"), HasSubstr("f: a spec needs 1 to 256 stages"));
  EXPECT_THAT(refusal(std::string(kMaxSpecBytes + 1, ' ')), HasSubstr("limit of 1 MiB"));
}

// Of random wirings, those that are accepted can be worked off, stage by stage, from their sources.
TEST(Spec, WhatIsAcceptedCanEnd) {
  const std::vector<std::string> names = {"a", "b", "c", "q", kStdin, kStdout};
  std::mt19937 random(1);
  int accepted = 0;
  for (int round = 0; round < 5000; ++round) {
    v1::PipelineSpec spec;
    for (size_t i = 0; i < 3; ++i) {
      v1::PipelineStage& stage = *spec.add_stages();
      stage.set_name(names[i]);
      stage.set_handler("h");
      while (random() % 3 == 0) stage.add_inputs(names[random() % names.size()]);
      while (random() % 4 == 0) stage.add_outputs(names[random() % names.size()]);
    }
    const absl::StatusOr<Graph> graph = MakeGraph(spec);
    if (!graph.ok()) continue;
    ++accepted;
    std::vector<bool> ended(3);
    const auto has_ended = [&](size_t input) {
      const Edge& edge = graph->edges[input];
      if (edge.writers.empty()) return edge.queue.name() == kStdin;
      return std::ranges::all_of(edge.writers,
                                 [&](size_t writer) -> bool { return ended[writer]; });
    };
    for (size_t i = 0; i < 9; ++i) {
      ended[i % 3] = std::ranges::all_of(graph->stages[i % 3].inputs, has_ended);
    }
    ASSERT_THAT(ended, ElementsAre(true, true, true)) << spec.DebugString();
  }
  EXPECT_GT(accepted, 500);
}

}  // namespace
}  // namespace towline::spec
