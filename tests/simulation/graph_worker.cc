#include "tests/simulation/graph_worker.h"

#include <algorithm>
#include <functional>
#include <string>

#include "common/limits.h"

namespace towline::simulation {
namespace {

v1::Hello GraphHello(const std::string& name) {
  v1::Hello hello = AdoptingHello(name, kGraphHandler, kLongGrace);
  hello.set_slots(kMaxSlots);  // Blocked tasks must keep no other waiting.
  hello.mutable_capabilities()->set_blobs(true);
  return hello;
}

}  // namespace

GraphWorker::GraphWorker(World& world, Coordinator& coordinator, const Graph& graph)
    : world_(world),
      coordinator_(coordinator),
      graph_(graph),
      session_(world, coordinator, kGraphsNamespace),
      worker_(world, coordinator, kGraphsNamespace, GraphHello(world.NewName("graph-worker-")),
              MakeHandlers()) {}

bool GraphWorker::is_at_rest() const {
  return std::ranges::all_of(held_, [](const auto& entry) {
    const Held& held = entry.second;
    // Only the outcome of a blob is acknowledged promptly.
    if (held.outcome.has_value()) return !held.outcome->output().has_blob();
    return held.node->blocked && held.node->unfinished();
  });
}

AdoptingWorker::Handlers GraphWorker::MakeHandlers() {
  const auto on_cancel = [this](uint64_t id) {
    if (held_.contains(id)) held_.at(id).cancelled = true;
  };
  const auto on_acknowledged = [this](const v1::Outcome& outcome) {
    held_.erase(outcome.attempt_id());
    if (outcome.output().has_blob()) session_.EndLease(outcome.output().blob());
  };
  return {std::bind_front(&GraphWorker::Begin, this), on_cancel, on_acknowledged};
}

void GraphWorker::Begin(const v1::Batch& batch, const v1::Assignment& task) {
  const Graph::Node& node = graph_.nodes.at(std::stoul(task.input().type()));
  Held& held = held_[task.attempt_id()] = {task.attempt_id(), &node, node.blobs};
  const auto is_same = [](const v1::Dependency& given, const Graph::Node* asked) {
    return given.task().group_id() == asked->group->id && given.task().index() == asked->index;
  };
  world_.Audit(std::ranges::equal(batch.dependencies(), node.dependencies, is_same),
               "a dependant gets its dependencies, in order", node.Name());
  for (const v1::Dependency& dependency : batch.dependencies()) {
    if (dependency.output().has_blob()) held.blobs.push_back(dependency.output().blob());
  }
  world_.After(world_.random().UpTo(world_.mix().task_time), lifetime_,
               [this, &held] { Work(held); });
}

void GraphWorker::Work(Held& held) {
  const Graph::Node& node = *held.node;
  if (node.blocked && !held.cancelled) {
    return world_.After(absl::Milliseconds(500), lifetime_, [this, &held] { Work(held); });
  }
  for (const v1::BlobRef& blob : held.blobs) {
    world_.Audit(coordinator_.store().blobs.contains(blob.sha256()) ||
                     graph_.lapsed.contains(blob.sha256()) || node.cancelled ||
                     node.group->released,
                 "a task that runs has its blobs", blob.sha256(), " of ", node.Name());
  }
  v1::Outcome outcome;
  outcome.set_attempt_id(held.attempt_id);
  if (node.fails) outcome.mutable_failure()->set_message("as planned");
  const auto end = [this, &held](const v1::Outcome& ending) {
    worker_.End(held.outcome.emplace(ending));
  };
  if (node.fails || world_.random().Chance(0.2)) return end(outcome);
  // Tasks can have the same output.
  const uint64_t content = world_.random().Chance(0.2) ? 0 : outcome.attempt_id();
  const v1::BlobRef& blob = *outcome.mutable_output()->mutable_blob() =
      BlobOf(world_.mix(), absl::StrCat(kGraphBlobPrefix, content));
  session_.Lease(blob, [end, outcome] { end(outcome); });
}

}  // namespace towline::simulation
