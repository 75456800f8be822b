#include "server/core/clients/inspector.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/limits.h"
#include "common/text.h"
#include "common/time.h"
#include "server/core/queues/leases.h"

namespace towline::core {
namespace {

constexpr int kMaxReasons = 16;
constexpr size_t kMaxTitles = 64;
constexpr size_t kMaxReasonBytes = 1 * kKiB;

// How long a parked parent may take to say that a child's result has woken it.
constexpr absl::Duration kWakingTime = absl::Seconds(1);

// Says when a page of a listing is full.
class PageBudget {
 public:
  explicit PageBudget(uint32_t page_size)
      : entries_(page_size == 0 ? kDefaultSize : std::min(page_size, kMaxSize)) {}

  bool spent() const { return entries_ == 0 || bytes_ >= kBatchBytes; }

  void Charge(const google::protobuf::MessageLite& entry) {
    --entries_;
    bytes_ += entry.ByteSizeLong();
  }

 private:
  static constexpr uint32_t kDefaultSize = 100;
  static constexpr uint32_t kMaxSize = 1000;

  uint32_t entries_;
  size_t bytes_ = 0;
};

template <typename Map>
std::string Pairs(const Map& map) {
  return absl::StrJoin(map, ", ", absl::PairFormatter("="));
}

void DescribeWorker(const Worker& worker, v1::WorkerInfo& info) {
  info.set_name(worker.name);
  info.set_state(StateOf(worker));
  if (info.state() == v1::WORKER_STATE_PAUSED) info.set_state_detail(worker.pause_cause);
  for (const std::string& handler : worker.handlers) info.add_handlers(handler);
  info.set_slots(worker.slots);
  for (const auto& [name, value] : worker.labels) (*info.mutable_labels())[name] = value;
  for (const auto& [name, units] : worker.resources) (*info.mutable_resources())[name] = units;
  info.set_held(worker.attempts.size());
  info.set_succeeded(worker.succeeded);
  info.set_failed(worker.failed);
  info.set_incarnation(worker.incarnation);
  for (const auto& [name, units] : worker.resources_in_use) {
    if (units > 0) (*info.mutable_resources_in_use())[name] = units;
  }
  ToProto(worker.join_time, info.mutable_join_time());
}

}  // namespace

v1::WorkerState StateOf(const Worker& worker) {
  if (!worker.connection.has_value()) return v1::WORKER_STATE_DISCONNECTED;
  if (worker.connection->draining) return v1::WORKER_STATE_DRAINING;
  return worker.pause.pending() ? v1::WORKER_STATE_PAUSED : v1::WORKER_STATE_ACTIVE;
}

void CountTitles(Group& group, v1::GroupInfo& info) {
  if (!group.has_titles) return;
  auto& titles = *info.mutable_titles();
  const bool all_alike_succeeded =
      group.corrections.empty() && group.ended.failed() + group.ended.cancelled() == 0;
  const Spec* spec = nullptr;
  v1::TaskCounts* counts = nullptr;  // Of its title, if that is counted.
  for (auto& [end_index, chunk] : group.chunks) {
    const size_t step = all_alike_succeeded && chunk.unfinished == 0 ? chunk.tasks.size() : 1;
    for (TaskHandle task{&group, &chunk, chunk.first_index}; task.index < end_index;
         task.index += step) {
      if (spec != &task.spec()) {
        spec = &task.spec();
        const std::string& title = spec->options.title();
        const bool counted =
            !title.empty() && (titles.size() < kMaxTitles || titles.contains(title));
        counts = counted ? &titles[title] : nullptr;
      }
      if (counts == nullptr) continue;
      counts->set_total(counts->total() + step);
      if (task->state == Task::State::kDone) {
        CountEnding(group.ResultFrom(task->position).reason(), static_cast<int>(step), *counts);
      } else if (task->state == Task::State::kRunning) {
        counts->set_running(counts->running() + 1);
      } else {
        counts->set_waiting(counts->waiting() + 1);
      }
    }
  }
}

void Inspector::Describe(const Group& group, v1::GroupInfo& info) {
  using enum Task::State;
  const absl::Time create_time = absl::FromUnixMicros(group.record.create_micros());
  info.set_id(group.id);
  info.set_name(group.record.ref().name());
  info.set_durable(group.durable);
  info.set_sealed(group.record.sealed());
  ToProto(create_time, info.mutable_create_time());
  info.set_position(group.results);
  info.set_first_index(group.record.first_index());
  if (group.record.has_predecessor_expire_micros()) {
    ToProto(absl::FromUnixMicros(group.record.predecessor_expire_micros()),
            info.mutable_predecessor_expire_time());
  }
  if (group.unfinished() == 0) {
    ToProto(std::max(create_time, group.last_result_time), info.mutable_finish_time());
  }
  v1::TaskCounts& counts = *info.mutable_counts() = group.ended;
  counts.set_total(group.size - info.first_index());
  counts.set_running(group.count(kRunning));
  counts.set_waiting(group.unfinished() - group.count(kRunning));

  const auto add_reason = [&info](absl::string_view text) {
    std::string reason = ToUtf8(text, kMaxReasonBytes);
    if (info.waiting_reasons_size() < kMaxReasons &&
        !absl::c_linear_search(info.waiting_reasons(), reason)) {
      info.add_waiting_reasons(std::move(reason));
    }
  };
  if (group.count(kBlocked) > 0) add_reason("dependencies have not finished");
  if (group.count(kDelayed) > 0) {
    if (const size_t workers = roster_.awaited_workers(group.record.name_space()); workers > 0) {
      add_reason(absl::StrCat("the coordinator has restarted, and waits for ", workers,
                              " worker(s) to come back"));
    } else {
      add_reason(group.histories.empty() ? "being stored" : "backing off before a retry");
    }
  }
  if (group.has_pins && group.count(kReady) > 0) {
    if (const std::string reason = WhyPinnedWait(group); !reason.empty()) add_reason(reason);
  }
  bool stalled = OnlyWaits(group);
  // The lines of a share also have its nested tasks, which a running parent may be waiting for.
  if (group.count(kReady) > 0 || !group.children.empty()) {
    for (const Line* line : scheduler_.WaitingLines(group)) {
      add_reason(WhyWaiting(*line->lane));
      stalled = stalled && absl::c_all_of(line->lane->workers, [&](const Worker* worker) {
                  return ParentsKeepOut(*line, *worker);
                });
    }
  }
  if (stalled && counts.running() > 0) add_reason("tasks wait for their children");
  info.set_stalled(stalled);
}

// Whether there are unfinished tasks, and each waits in a line, for a dependency, or for children
// of which the same is true.
bool Inspector::OnlyWaits(const Group& group) const {
  using enum Task::State;
  uint64_t running = group.count(kRunning);
  if (group.unfinished() == 0 || group.count(kDelayed) > 0 || running > group.children.size() ||
      (group.has_pins && group.count(kReady) > 0)) {
    return false;
  }
  for (auto entry = group.children.begin(); running > 0; ++entry) {
    if (entry == group.children.end()) return false;
    const TaskHandle parent = groups_.Find({group.id, entry->first});
    if (!parent || parent->state != kRunning) continue;
    const Group& children = *groups_.Find(entry->second);
    if (!workers_.Find(parent->worker)->attempts.Find(parent->attempt)->parked ||
        children.published_results < children.results ||
        children.last_result_time + kWakingTime > context_.now || !OnlyWaits(children)) {
      return false;
    }
    --running;
  }
  return group.count(kBlocked) == 0 || GatesStayShut(group);
}

// Whether a worker has only parked tasks, and takes none of the line until one of them ends.
bool Inspector::ParentsKeepOut(const Line& line, const Worker& worker) const {
  if (worker.active() > 0 || worker.parked_depths.empty()) return false;
  const auto is_taken = [&worker](const auto& need) {
    const auto in_use = worker.resources_in_use.find(need.first);
    return in_use != worker.resources_in_use.end() &&
           in_use->second + need.second > worker.resources.at(need.first);
  };
  const auto is_deep_enough = [depth = scheduler_.MinDepth(worker, line)](const auto& run) {
    return -run.first.negated_depth >= depth;
  };
  return absl::c_any_of(line.lane->needs->resources, is_taken) ||
         absl::c_none_of(line.runs, is_deep_enough);
}

// Whether every blocked task waits for one that has yet to end, not merely to be stored.
bool Inspector::GatesStayShut(const Group& group) const {
  return absl::c_all_of(group.chunks, [this](const auto& entry) {
    const Chunk& chunk = entry.second;
    return chunk.unfinished == 0 || chunk.gate_open() ||
           absl::c_any_of(chunk.gate->dependencies, [this](TaskKey key) {
             const TaskHandle task = groups_.Find(key);
             return task && !task->finished();
           });
  });
}

// Empty if none of the ready tasks is pinned.
std::string Inspector::WhyPinnedWait(const Group& group) const {
  const Spec* last = nullptr;
  for (const auto& [end_index, chunk] : group.chunks) {
    const Spec& spec = *chunk.spec;
    const auto is_ready = [](const Task& task) { return task.state == Task::State::kReady; };
    if (&spec == last || !spec.pinned() || chunk.unfinished == 0 ||
        absl::c_none_of(chunk.tasks, is_ready)) {
      continue;
    }
    last = &spec;
    if (spec.pin.has_host() && !workers_.Find(group.record.name_space(), spec.pin.name())) {
      const TaskKey key = TaskKey::Of(spec.pin.host());
      const TaskHandle host = groups_.Find(group.record.name_space(), key);
      if (!host) continue;
      const std::string& title = host.spec().options.title();
      return absl::StrCat("calls wait for worker `", spec.pin.name(), "`, which task ", key.index,
                          title.empty() ? "" : absl::StrCat(" (", title, ")"), " of ",
                          host.group->Describe(), " has yet to start");
    }
  }
  return last == nullptr ? "" : "calls wait for their turn on the worker that they are pinned to";
}

std::string Inspector::WhyWaiting(const Lane& lane) const {
  const Needs& needs = *lane.needs;
  if (lane.workers.empty()) return WhyNoWorker(needs);
  if (scheduler_.caps().Room(lane) == 0) {
    const bool full = lane.cap->running >= needs.cap_running;
    return absl::StrCat("the cap `", needs.cap_key, "` allows ", needs.cap_running,
                        " running task(s), and ",
                        full ? "has them" : "workers have yet to come back after a restart");
  }
  const std::string workers = absl::StrCat("the workers for `", needs.handler, "`");
  if (absl::c_none_of(lane.workers, [](const Worker* worker) { return worker->available(); })) {
    return absl::StrCat(workers, " are draining or paused");
  }
  if (absl::c_any_of(lane.workers, [](const Worker* worker) { return worker->pause.pending(); })) {
    return absl::StrCat(workers, " are busy or paused; `towline workers` says which");
  }
  if (needs.isolation == Isolation::kAlone) {
    return "a task that was on two lost workers must run alone, and no worker is empty yet";
  }
  if (!needs.resources.empty() && (lane.idle_workers > 0 || needs.without_slot)) {
    return absl::StrCat(workers, " have not enough free of the resources ", Pairs(needs.resources));
  }
  return absl::StrCat(workers, " are busy");
}

std::string Inspector::WhyNoWorker(const Needs& needs) const {
  Mismatch closest = Mismatch::kHandler;
  const WorkerTable::Listing& workers = workers_.listing();
  for (auto entry = workers.lower_bound({needs.name_space, ""});
       entry != workers.end() && entry->first.first == needs.name_space; ++entry) {
    if (!entry->second->host.has_value())
      closest = std::max(closest, Compare(needs, *entry->second));
  }
  const std::string none = absl::StrCat("no worker with handler `", needs.handler, "` ");
  switch (closest) {
    case Mismatch::kHandler:
      return absl::StrCat("no worker has handler `", needs.handler, "`");
    case Mismatch::kLabels:
      return absl::StrCat(none, "has the labels ", Pairs(needs.labels));
    case Mismatch::kResources:
      return absl::StrCat(none, "has the resources ", Pairs(needs.resources));
    case Mismatch::kBlobs:
      return absl::StrCat(none, "reads blobs");
    case Mismatch::kWithoutSlot:
      return absl::StrCat(none, "runs tasks without a slot");
    case Mismatch::kNone:
      break;
  }
  return absl::StrCat(none, "is connected");
}

absl::Status Inspector::ListGroups(const std::string& name_space,
                                   const v1::ListGroupsRequest& request,
                                   v1::ListGroupsResponse& response) {
  GroupId first = 0;
  if (!request.page_token().empty() && !absl::SimpleAtoi(request.page_token(), &first)) {
    return absl::InvalidArgumentError("`page_token` did not come from ListGroups");
  }
  PageBudget budget(request.page_size());
  const GroupTable::Listing& groups = groups_.listing();
  for (auto entry = groups.lower_bound({name_space, first});
       entry != groups.end() && entry->first.first == name_space; ++entry) {
    if (budget.spent()) {
      response.set_next_page_token(absl::StrCat(entry->first.second));
      break;
    }
    v1::GroupInfo& info = *response.add_groups();
    Describe(*entry->second, info);
    budget.Charge(info);
  }
  return absl::OkStatus();
}

void Inspector::ListWorkers(const std::string& name_space, const v1::ListWorkersRequest& request,
                            v1::ListWorkersResponse& response) const {
  PageBudget budget(request.page_size());
  const WorkerTable::Listing& workers = workers_.listing();
  for (auto entry = workers.lower_bound({name_space, request.page_token()});
       entry != workers.end() && entry->first.first == name_space; ++entry) {
    if (entry->second->host.has_value()) continue;
    if (budget.spent()) return response.set_next_page_token(entry->first.second);
    v1::WorkerInfo& info = *response.add_workers();
    DescribeWorker(*entry->second, info);
    budget.Charge(info);
  }
}

void Inspector::ListTopics(const std::string& name_space, const v1::ListTopicsRequest& request,
                           v1::ListTopicsResponse& response) const {
  PageBudget budget(request.page_size());
  for (auto entry = topics_.listing().lower_bound({name_space, request.page_token()});
       entry != topics_.listing().end() && entry->first.first == name_space; ++entry) {
    const Topic& topic = *entry->second;
    if (topic.record.deleted()) continue;
    if (budget.spent()) return response.set_next_page_token(topic.record.name());
    v1::TopicInfo& info = *response.add_topics();
    info.set_name(topic.record.name());
    *info.mutable_options() = topic.record.options();
    info.set_first_number(topic.record.first_number());
    info.set_next_number(topic.visible_number);
    info.set_bytes(topic.visible_bytes);
    info.set_subscriptions(topic.watches.size());
    info.set_has_dropped(topic.record.loss().end_position() != 0);
    budget.Charge(info);
  }
}

void Inspector::ListQueues(const std::string& name_space, const v1::ListQueuesRequest& request,
                           v1::ListQueuesResponse& response) const {
  PageBudget budget(request.page_size());
  for (auto entry = queues_.listing().lower_bound({name_space, request.page_token()});
       entry != queues_.listing().end() && entry->first.first == name_space; ++entry) {
    if (budget.spent()) return response.set_next_page_token(entry->first.second);
    v1::QueueInfo& info = *response.add_queues();
    core::Describe(*entry->second, info);
    budget.Charge(info);
  }
}

}  // namespace towline::core
