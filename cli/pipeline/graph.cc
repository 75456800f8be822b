#include "cli/pipeline/graph.h"

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "cli/pipeline/checks.h"
#include "common/status.h"

namespace towline::spec {
namespace {

// Turns a spec into a graph, a step at a time.
class Builder {
 public:
  Builder(v1::PipelineSpec spec, const Places& places) : spec_(std::move(spec)), places_(places) {}

  absl::StatusOr<Graph> Build() && {
    graph_.timestamped = spec_.timestamped();
    TOWLINE_RETURN_IF_ERROR(AddStages());
    TOWLINE_RETURN_IF_ERROR(AddQueues());
    TOWLINE_RETURN_IF_ERROR(Wire());
    for (const auto& [name, queue] : queues_) TOWLINE_RETURN_IF_ERROR(CheckEnds(name, queue));
    AddEdges();
    visits_.resize(graph_.stages.size());
    for (size_t stage = 0; stage < graph_.stages.size(); ++stage) {
      TOWLINE_RETURN_IF_ERROR(Visit(stage));
    }
    TOWLINE_RETURN_IF_ERROR(PrepareJoins());
    return std::move(graph_);
  }

 private:
  struct Queue {
    std::optional<size_t> declared;  // Its place in the spec's queues.
    v1::PipelineQueue spec;
    std::vector<size_t> writers;
    std::vector<size_t> readers;
  };

  enum class Visited : uint8_t { kNo, kBegun, kDone };

  static absl::Status At(const std::vector<std::string>& places, size_t place,
                         absl::string_view kind, const std::string& name,
                         const absl::Status& status) {
    if (status.ok()) return status;
    const std::string subject = name.empty() ? absl::StrCat(kind, " number ", place + 1)
                                             : absl::StrCat(kind, " `", name, "`");
    return WithContext(status, place < places.size() ? places[place] + ": " + subject : subject);
  }

  absl::Status AtStage(size_t stage, const absl::Status& status) const {
    return At(places_.stages, stage, "stage", NameOf(stage), status);
  }

  absl::Status AtQueue(size_t declared, const absl::Status& status) const {
    return At(places_.queues, declared, "queue", spec_.queues(static_cast<int>(declared)).name(),
              status);
  }

  const std::string& NameOf(size_t stage) const { return graph_.stages[stage].spec.name(); }

  absl::Status AddStages() {
    if (spec_.stages().empty() || std::cmp_greater(spec_.stages_size(), kMaxStages)) {
      return Invalid("a spec needs 1 to ", kMaxStages,
                     R"( stages, such as: stages { name: "sum" command: "sha256sum" })");
    }
    absl::flat_hash_set<std::string> names;
    for (v1::PipelineStage& given : *spec_.mutable_stages()) {
      const size_t place = graph_.stages.size();
      v1::PipelineStage& stage = graph_.stages.emplace_back(Stage{std::move(given)}).spec;
      TOWLINE_RETURN_IF_ERROR(AtStage(place, CheckStage(stage)));
      if (!names.insert(stage.name()).second) {
        return AtStage(place, Invalid("an earlier stage has the same name"));
      }
      if (!stage.has_parallelism()) stage.set_parallelism(1);
      if (stage.join() == v1::JOIN_UNSPECIFIED) stage.set_join(v1::JOIN_ANY);
      if (stage.emit() == v1::EMIT_UNSPECIFIED) stage.set_emit(v1::EMIT_WHOLE);
    }
    return absl::OkStatus();
  }

  absl::Status AddQueues() {
    size_t place = 0;
    for (const v1::PipelineQueue& queue : spec_.queues()) {
      TOWLINE_RETURN_IF_ERROR(AtQueue(place, CheckQueue(queue)));
      if (!queues_.emplace(queue.name(), Queue{place, queue}).second) {
        return AtQueue(place, Invalid("an earlier queue has the same name"));
      }
      ++place;
    }
    return absl::OkStatus();
  }

  // Fills in the default inputs and outputs, and notes who reads and writes what.
  absl::Status Wire() {
    std::string previous = kStdin;
    for (size_t place = 0; place < graph_.stages.size(); ++place) {
      v1::PipelineStage& stage = graph_.stages[place].spec;
      if (stage.inputs().empty()) {
        if (previous == kStdout) {
          return AtStage(place, Invalid("it needs inputs, since the stage before writes stdout"));
        }
        stage.add_inputs(previous);
      }
      if (stage.join() != v1::JOIN_ANY && stage.inputs_size() < 2) {
        return AtStage(place, Invalid(v1::Join_Name(stage.join()), " needs two inputs or more"));
      }
      for (const std::string& input : stage.inputs()) queues_[input].readers.push_back(place);
      previous = stage.outputs().empty() ? stage.name() : stage.outputs(0);
    }
    for (size_t place = 0; place < graph_.stages.size(); ++place) {
      v1::PipelineStage& stage = graph_.stages[place].spec;
      if (stage.outputs().empty()) {
        const auto own = queues_.find(stage.name());
        const bool used =
            own != queues_.end() && (!own->second.readers.empty() || own->second.spec.external());
        stage.add_outputs(used ? stage.name() : kStdout);
      }
      for (const std::string& output : stage.outputs()) queues_[output].writers.push_back(place);
    }
    return absl::OkStatus();
  }

  std::string WrittenQueues() const {
    std::vector<absl::string_view> names = {kStdin};
    for (const auto& [name, queue] : queues_) {
      if (!queue.writers.empty() && !IsStream(name)) names.emplace_back(name);
    }
    // A stage that writes stdout by default would have written its own queue, had that been read.
    for (const Stage& stage : graph_.stages) {
      if (stage.spec.outputs(0) == kStdout) names.emplace_back(stage.spec.name());
    }
    return absl::StrJoin(names, ", ");
  }

  absl::Status CheckEnds(const std::string& name, const Queue& queue) const {
    const bool written = !queue.writers.empty();
    const bool read = !queue.readers.empty();
    if (!written && !read) return AtQueue(*queue.declared, Invalid("no stage reads or writes it"));
    if (queue.readers.size() > kMaxQueuesPerStage) {
      return AtStage(queue.readers.back(),
                     Invalid("`", name, "` has more than ", kMaxQueuesPerStage, " readers"));
    }
    if (queue.spec.external()) {
      if (!read || (!written && queue.readers.size() == 1)) return absl::OkStatus();
      return AtQueue(*queue.declared,
                     Invalid("an external queue is either read by one stage, or only written"));
    }
    if (name == kStdin) {
      if (written) return AtStage(queue.writers[0], Invalid("it cannot write stdin"));
    } else if (name == kStdout) {
      if (read) return AtStage(queue.readers[0], Invalid("it cannot read stdout"));
    } else if (!written) {
      return AtStage(queue.readers[0],
                     Invalid("its input `", name, "` is an unknown queue: no stage writes it",
                             " (there are: ", WrittenQueues(), ")"));
    } else if (!read) {
      return AtStage(queue.writers[0],
                     Invalid("its output `", name, "` is an unknown queue: no stage reads it"));
    } else if (const absl::Status named = CheckName(name); !named.ok()) {
      return AtStage(queue.writers[0], WithContext(named, absl::StrCat("its output `", name, "`")));
    }
    return absl::OkStatus();
  }

  size_t AddEdge(const std::string& name, std::optional<size_t> reader) {
    const Queue& queue = queues_[name];
    const size_t place = graph_.edges.size();
    Edge& edge = graph_.edges.emplace_back(Edge{queue.spec, queue.writers, reader});
    edge.queue.set_name(name);
    if (edge.queue.max_items() == 0) edge.queue.set_max_items(kDefaultEdgeItems);
    if (edge.queue.max_bytes() == 0) edge.queue.set_max_bytes(kDefaultEdgeBytes);
    for (const size_t writer : queue.writers) graph_.stages[writer].outputs.push_back(place);
    return place;
  }

  void AddEdges() {
    for (size_t place = 0; place < graph_.stages.size(); ++place) {
      Stage& stage = graph_.stages[place];
      for (const std::string& name : stage.spec.inputs()) {
        stage.inputs.push_back(AddEdge(name, place));
      }
    }
    for (const auto& [name, queue] : queues_) {
      if (queue.readers.empty()) AddEdge(name, std::nullopt);
    }
  }

  // Refuses cycles, and lists the stages so that each comes after all that it leads to.
  absl::Status Visit(size_t stage) {
    if (visits_[stage] == Visited::kDone) return absl::OkStatus();
    if (visits_[stage] == Visited::kBegun) {
      std::string cycle;
      for (auto step = absl::c_find(path_, stage); step != path_.end(); ++step) {
        absl::StrAppend(&cycle, NameOf(*step), " -> ");
      }
      return AtStage(stage,
                     Invalid("it is in a cycle, which could never end: ", cycle, NameOf(stage)));
    }
    if (graph_.stages[stage].outputs.size() > kMaxQueuesPerStage) {
      return AtStage(stage, Invalid("its outputs have more than ", kMaxQueuesPerStage, " readers"));
    }
    visits_[stage] = Visited::kBegun;
    path_.push_back(stage);
    for (const size_t output : graph_.stages[stage].outputs) {
      const std::optional<size_t> reader = graph_.edges[output].reader;
      if (reader.has_value()) TOWLINE_RETURN_IF_ERROR(Visit(*reader));
    }
    path_.pop_back();
    visits_[stage] = Visited::kDone;
    last_first_.push_back(stage);
    return absl::OkStatus();
  }

  // Gives a join what it needs of the stages before it: order, gaps or timestamps.
  absl::Status PrepareJoins() {
    std::vector<bool> leads_to_join(graph_.stages.size());
    for (const size_t place : last_first_) {
      Stage& stage = graph_.stages[place];
      const v1::Join join = stage.spec.join();
      if (leads_to_join[place]) stage.spec.set_ordered(true);
      if (join == v1::JOIN_ANY && !leads_to_join[place]) continue;
      const bool passes_gaps =
          join == v1::JOIN_ANY && absl::c_any_of(stage.outputs, [this](size_t edge) {
            return graph_.edges[edge].has_gaps;
          });
      for (const size_t input : stage.inputs) {
        Edge& edge = graph_.edges[input];
        edge.leads_to_join = true;
        edge.has_gaps = join == v1::JOIN_ZIP || passes_gaps;
        TOWLINE_RETURN_IF_ERROR(AtStage(place, CheckJoined(edge)));
        for (const size_t writer : edge.writers) leads_to_join[writer] = true;
      }
    }
    return CheckTimestamps();
  }

  static absl::Status CheckJoined(const Edge& edge) {
    const std::string subject = absl::StrCat("its input `", edge.queue.name(), "` ");
    if (edge.writers.size() > 1) {
      return Invalid(subject, "has several writers, and so no order that a join could rely on");
    }
    if (edge.has_gaps && edge.queue.drop_oldest()) {
      return Invalid(subject, "drops items, after which JOIN_ZIP would pair the wrong ones");
    }
    return absl::OkStatus();
  }

  // Only a handler, an external queue or a timestamped stdin can give an item a timestamp.
  absl::Status CheckTimestamps() const {
    std::vector<bool> stamps(graph_.stages.size());
    const auto stamped = [&](size_t input) {
      const Edge& edge = graph_.edges[input];
      if (edge.writers.empty()) return edge.queue.external() || graph_.timestamped;
      return absl::c_any_of(edge.writers, [&](size_t writer) -> bool { return stamps[writer]; });
    };
    for (size_t left = last_first_.size(); left > 0; --left) {
      const size_t place = last_first_[left - 1];
      const Stage& stage = graph_.stages[place];
      stamps[place] = !stage.is_command() || absl::c_any_of(stage.inputs, stamped);
      if (stage.spec.join() == v1::JOIN_TIMESTAMP && !absl::c_all_of(stage.inputs, stamped)) {
        return AtStage(place, Invalid("not all its inputs have timestamps; if the lines of stdin ",
                                      "begin with one, add `timestamped: true` to the spec"));
      }
    }
    return absl::OkStatus();
  }

  v1::PipelineSpec spec_;
  const Places& places_;
  Graph graph_;
  absl::btree_map<std::string, Queue> queues_;

  std::vector<Visited> visits_;
  std::vector<size_t> path_;
  std::vector<size_t> last_first_;
};

}  // namespace

std::vector<size_t> Graph::EdgesOf(absl::string_view queue) const {
  std::vector<size_t> places;
  for (size_t place = 0; place < edges.size(); ++place) {
    if (edges[place].queue.name() == queue) places.push_back(place);
  }
  return places;
}

absl::StatusOr<Graph> MakeGraph(v1::PipelineSpec spec, const Places& places) {
  return Builder(std::move(spec), places).Build();
}

}  // namespace towline::spec
