#include "cli/pipeline/run_queues.h"

#include <cstdint>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/btree_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/queue/remote.h"
#include "common/status.h"

namespace towline::spec {
namespace {

constexpr char kRunMark[] = "stdin.mark";

// What kills a runner is never an item, whose task has a budget of losses of its own. So the
// dead-letter queue is closed, which makes items stay where they are.
constexpr char kNoDead[] = "stdin.dead";

// How long the queues of a run without a name outlast a runner that was killed.
constexpr absl::Duration kUnnamedKeep = absl::Minutes(10);

// The other queues outlast the run's bookmark, so that a run never expires in part.
constexpr absl::Duration kKeepMargin = absl::Hours(1);

constexpr uint64_t kMaxFailedBytes = uint64_t{1} << 40;

// The queues of a run, by the rest of their names.
using Listing = absl::btree_map<std::string, v1::QueueInfo>;

absl::StatusOr<Listing> ListRun(Client& client, const std::string& prefix) {
  TOWLINE_ASSIGN_OR_RETURN(std::vector<v1::QueueInfo> all, ListQueues(client));
  Listing listing;
  for (v1::QueueInfo& queue : all) {
    if (!absl::StartsWith(queue.name(), prefix)) continue;
    std::string rest = queue.name().substr(prefix.size());
    listing.emplace(std::move(rest), std::move(queue));
  }
  return listing;
}

absl::Status UnlessGone(const absl::Status& status) {
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

absl::Status Delete(Client& client, const std::string& name) {
  TOWLINE_ASSIGN_OR_RETURN(const Queue queue, AttachQueue(client, name));
  return UnlessGone(queue.Delete());
}

// The bookmark goes first: whatever is left without it counts for nothing.
absl::Status DeleteAll(Client& client, const std::string& prefix, const Listing& listing) {
  if (listing.contains(kRunMark)) {
    TOWLINE_RETURN_IF_ERROR(Delete(client, prefix + kRunMark));
  }
  for (const auto& [rest, queue] : listing) {
    if (rest != kRunMark) TOWLINE_RETURN_IF_ERROR(Delete(client, queue.name()));
  }
  return absl::OkStatus();
}

// The coordinator would give a runner that was killed some minutes to come back.
absl::Status CancelTasks(Client& client, const std::string& prefix) {
  TOWLINE_ASSIGN_OR_RETURN(const std::vector<v1::GroupInfo> groups, client.ListGroups());
  for (const v1::GroupInfo& listed : groups) {
    if (!listed.name().empty()) continue;
    const GroupRef group = GroupRef::Id(listed.id());
    const absl::StatusOr<v1::GroupInfo> info = client.GetGroup(group);
    TOWLINE_RETURN_IF_ERROR(
        UnlessGone(info.ok() && info->note() == prefix ? client.Release(group) : info.status()));
  }
  return absl::OkStatus();
}

bool NeedsRelay(const Graph& graph, const Stage& stage) {
  const auto has_gaps = [&graph](size_t edge) { return graph.edges[edge].has_gaps; };
  const auto shared = [&graph](size_t edge) {
    return graph.edges[edge].queue.external() && graph.edges[edge].writers.size() > 1;
  };
  return stage.spec.emit() == v1::EMIT_LINES || absl::c_any_of(stage.outputs, shared) ||
         (absl::c_any_of(stage.outputs, has_gaps) && !absl::c_all_of(stage.outputs, has_gaps));
}

class Opener {
 public:
  Opener(Client& client, const std::string& run, const RunOptions& options, Console& console)
      : client_(client), prefix_(RunPrefix(run)), options_(options), console_(console) {}

  absl::StatusOr<RunQueues> Open(const Graph& graph) && {
    if (named()) TOWLINE_RETURN_IF_ERROR(FindEarlierRun());
    TOWLINE_ASSIGN_OR_RETURN(Queue mark, Own(kRunMark, {}));
    RunQueues queues = {std::move(mark)};
    if (named()) {
      TOWLINE_ASSIGN_OR_RETURN(const Queue dead, Own(kNoDead, {}));
      TOWLINE_RETURN_IF_ERROR(dead.Close());
    }
    for (const Edge& edge : graph.edges) {
      TOWLINE_ASSIGN_OR_RETURN(Queue queue, OpenEdge(graph, edge));
      queues.edges.push_back(std::move(queue));
    }
    for (const Stage& stage : graph.stages) {
      TOWLINE_RETURN_IF_ERROR(OpenStage(graph, stage, queues.stages.emplace_back()));
    }
    for (const auto& [rest, queue] : unclaimed_) {
      if (queue.waiting() + queue.leased() == 0 || absl::EndsWith(rest, ".mark")) continue;
      return absl::InvalidArgumentError(
          absl::StrCat("the run `", options_.name, "` has items in the queue ", queue.name(),
                       ", for which this spec has no place; finish it with the spec that it had, "
                       "or use --fresh"));
    }
    return queues;
  }

 private:
  bool named() const { return !options_.name.empty(); }

  absl::Status FindEarlierRun() {
    TOWLINE_ASSIGN_OR_RETURN(unclaimed_, ListRun(client_, prefix_));
    if (unclaimed_.empty()) return absl::OkStatus();
    TOWLINE_RETURN_IF_ERROR(CancelTasks(client_, prefix_));
    if (unclaimed_.contains(kRunMark) && !options_.fresh) return absl::OkStatus();
    return DeleteAll(client_, prefix_, std::exchange(unclaimed_, {}));
  }

  absl::StatusOr<Queue> Own(const std::string& rest, QueueOptions options) {
    // The runner closes its queues itself, since a resumed run can have other writers.
    options.writers = kMaxWriters;
    if (options_.embedded && !named()) return Queue::InMemory(rest, options);
    if (rest != kNoDead) options.dead_letter_queue = prefix_ + kNoDead;
    options.keep = named() ? options_.keep : kUnnamedKeep;
    if (named() && rest != kRunMark) *options.keep += kKeepMargin;
    TOWLINE_ASSIGN_OR_RETURN(Queue queue, OpenQueue(client_, prefix_ + rest, options));

    const auto earlier = unclaimed_.extract(rest);
    if (earlier.empty()) return queue;
    const v1::QueueOptions& had = earlier.mapped().options();
    if (had.max_items() != options.max_items || had.max_bytes() != options.max_bytes ||
        had.drop_oldest() != options.drop_oldest) {
      console_.OnNote(absl::StrCat("the queue ", queue.name(),
                                   " keeps the bounds that it began with, until --fresh"));
    }
    if (rest != kNoDead) TOWLINE_RETURN_IF_ERROR(queue.Reopen());
    return queue;
  }

  absl::StatusOr<Queue> OpenEdge(const Graph& graph, const Edge& edge) {
    const std::string& name = edge.queue.name();
    const QueueOptions options = {.max_items = edge.queue.max_items(),
                                  .max_bytes = edge.queue.max_bytes(),
                                  .drop_oldest = edge.queue.drop_oldest()};
    if (!edge.queue.external()) {
      if (!edge.reader.has_value()) return Own(name, options);
      return Own(absl::StrCat(graph.stages[*edge.reader].spec.name(), "/", name), options);
    }
    TOWLINE_ASSIGN_OR_RETURN(Queue queue, OpenQueue(client_, name, options));
    TOWLINE_ASSIGN_OR_RETURN(const v1::QueueInfo info, queue.Info());
    if (info.closed() && !edge.writers.empty()) TOWLINE_RETURN_IF_ERROR(queue.Reopen());
    return queue;
  }

  absl::Status OpenStage(const Graph& graph, const Stage& stage, StageQueues& queues) {
    const std::string& name = stage.spec.name();
    if (named()) {
      TOWLINE_ASSIGN_OR_RETURN(
          queues.failed,
          Own(name + ".failed", {.max_items = kMaxQueueItems, .max_bytes = kMaxFailedBytes}));
    }
    if (NeedsRelay(graph, stage)) {
      TOWLINE_ASSIGN_OR_RETURN(
          queues.relay,
          Own(name + ".relay", {.max_items = kDefaultEdgeItems, .max_bytes = kDefaultEdgeBytes}));
      TOWLINE_ASSIGN_OR_RETURN(queues.relay_mark, Own(name + ".mark", {}));
    }
    return absl::OkStatus();
  }

  Client& client_;
  const std::string prefix_;
  const RunOptions& options_;
  Console& console_;

  // What an earlier runner has left, and the graph has not asked for yet.
  Listing unclaimed_;
};

}  // namespace

std::string RunPrefix(absl::string_view run) { return absl::StrCat("pipeline/", run, "/"); }

absl::StatusOr<RunQueues> RunQueues::Open(const Graph& graph, Client& client,
                                          const std::string& run, const RunOptions& options,
                                          Console& console) {
  return Opener(client, run, options, console).Open(graph);
}

absl::Status ReleaseRun(Client& client, absl::string_view name) {
  const std::string prefix = RunPrefix(name);
  TOWLINE_ASSIGN_OR_RETURN(const Listing listing, ListRun(client, prefix));
  if (listing.empty()) return absl::NotFoundError(absl::StrCat("there is no run `", name, "`"));
  TOWLINE_RETURN_IF_ERROR(DeleteAll(client, prefix, listing));
  return CancelTasks(client, prefix);
}

}  // namespace towline::spec
