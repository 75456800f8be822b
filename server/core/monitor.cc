#include "server/core/monitor.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <map>
#include <tuple>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/btree_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/time.h"
#include "server/core/clients/task_query.h"
#include "server/core/parts.h"
#include "server/core/tasks/reader.h"

namespace towline::core {
namespace {

// How much one call looks at, so that it holds the coordinator up for a few milliseconds at most.
constexpr size_t kMaxGroupsSearched = 20'000;
constexpr uint64_t kMaxResultsSearched = 4'000'000;
constexpr size_t kMaxChunksSearched = 1000;
constexpr size_t kMaxCandidates = 50'000;

// Adds the first namespaces of a listing, and passes over all but one entry of each.
template <typename Listing>
void AddNamespaces(const Listing& listing, absl::btree_set<std::string>& names) {
  auto entry = listing.begin();
  for (size_t added = 0; entry != listing.end() && added < kMaxNamedFigures; ++added) {
    names.insert(entry->first.first);
    entry = listing.lower_bound({entry->first.first + '\0', {}});
  }
}

// Calls `visit` with the ids below `id` in a namespace, from the greatest, while it returns true.
template <typename Listing, typename KeyOf>
void VisitDownwards(const Listing& listing, KeyOf key_of, const std::string& name_space, GroupId id,
                    absl::FunctionRef<bool(GroupId)> visit) {
  for (auto entry = std::make_reverse_iterator(listing.lower_bound({name_space, id}));
       entry != listing.rend() && std::invoke(key_of, *entry).first == name_space &&
       visit(std::invoke(key_of, *entry).second);
       ++entry) {
  }
}

absl::StatusOr<Group*> GroupWithId(GroupTable& groups, const std::string& name_space, GroupId id) {
  v1::GroupRef ref;
  ref.set_id(id);
  return groups.Resolve(name_space, ref);
}

std::vector<QueueFigures> FullestQueues(const QueueTable& all) {
  std::vector<const Queue*> queues;
  queues.reserve(all.listing().size());
  for (const auto& [key, queue] : all.listing()) queues.push_back(queue);
  const auto named_end = queues.begin() + std::min<ptrdiff_t>(std::ssize(queues), kMaxNamedFigures);
  std::nth_element(queues.begin(), named_end, queues.end(), [](const Queue* a, const Queue* b) {
    return std::tie(b->live, a->id) < std::tie(a->live, b->id);
  });
  std::sort(queues.begin(), named_end, [](const Queue* a, const Queue* b) {
    return std::tie(a->record.name_space(), a->record.name()) <
           std::tie(b->record.name_space(), b->record.name());
  });

  std::vector<QueueFigures> figures;
  for (auto queue = queues.begin(); queue != named_end; ++queue) {
    Describe(**queue, figures.emplace_back(QueueFigures{(*queue)->record.name_space()}).info);
  }
  if (named_end == queues.end()) return figures;
  v1::QueueInfo& rest = figures.emplace_back(QueueFigures{kOtherName}).info;
  rest.set_name(kOtherName);
  std::for_each(named_end, queues.end(), [&rest](const Queue* queue) {
    rest.set_waiting(rest.waiting() + queue->waiting.count);
    rest.set_waiting_bytes(rest.waiting_bytes() + queue->waiting.bytes);
    rest.set_leased(rest.leased() + queue->live - queue->waiting.count);
  });
  return figures;
}

std::vector<std::string> LatestHandlers(const Group& group, size_t limit) {
  absl::btree_set<std::string> handlers;
  size_t chunks = 0;
  for (auto chunk = group.chunks.rbegin();
       chunk != group.chunks.rend() && handlers.size() < limit && ++chunks <= kMaxChunksSearched;
       ++chunk) {
    handlers.insert(chunk->second.spec->handler);
  }
  return {handlers.begin(), handlers.end()};
}

// A worker's oldest attempts are those in its slots. The others are prefetched.
std::vector<v1::TaskInfo> LongestRunning(const WorkerTable& table, Group& group, size_t limit) {
  if (group.count(Task::State::kRunning) == 0) return {};
  std::vector<std::pair<AttemptId, uint64_t>> running;
  size_t candidates = 0;
  const std::string& name_space = group.record.name_space();
  const WorkerTable::Listing& workers = table.listing();
  for (auto entry = workers.lower_bound({name_space, ""});
       entry != workers.end() && entry->first.first == name_space && candidates < kMaxCandidates;
       ++entry) {
    size_t slots = entry->second->slots + entry->second->parked_depths.size();
    entry->second->attempts.ForEach([&](const Attempt& attempt) {
      if (!IsWithoutSlot(attempt) && slots-- == 0) return false;
      ++candidates;
      const TaskHandle task =
          attempt.task.group == group.id ? group.Find(attempt.task.index) : TaskHandle();
      if (task && task->state == Task::State::kRunning && task->attempt == attempt.id) {
        running.emplace_back(attempt.id, task.index);
      }
      return true;
    });
  }
  absl::c_sort(running);
  std::vector<v1::TaskInfo> tasks(std::min(limit, running.size()));
  for (size_t i = 0; i < tasks.size(); ++i) {
    Describe(table, group.Find(running[i].second), tasks[i]);
  }
  return tasks;
}

// Sets what a result's record says, which needs no page.
void DescribeResult(ResultHandle handle, v1::Result& result) {
  result.set_index(handle.update->record.indices(handle.offset));
  result.set_generation(handle.update->record.generations(handle.offset));
  Describe(handle, *result.mutable_execution());
}

void FindFailures(Group& group, uint64_t position, size_t limit, GroupView& view) {
  if (group.ended.failed() == 0) return;
  const auto is_failure = [](int reason) {
    return reason != v1::FAILURE_REASON_UNSPECIFIED && reason != v1::FAILURE_REASON_CANCELLED;
  };
  // Finding an update, or a task, takes as long as passing over many reasons.
  constexpr uint64_t kLookUpCost = 100;
  uint64_t searched = 0;
  while (view.failures.size() < group.ended.failed()) {
    ResultHandle result = group.ResultFrom(position);
    if (result.update == nullptr || result.position() >= group.published_results) return;
    if (searched >= kMaxResultsSearched) break;
    const auto& reasons = result.update->record.reasons();
    const auto first = reasons.begin() + result.offset;
    const auto found = std::find_if(first, reasons.end(), is_failure);
    searched += kLookUpCost + (found - first);
    result.offset = static_cast<int>(found - reasons.begin());
    position = result.position();
    if (found == reasons.end()) continue;
    // Unless a retry has outdated it.
    const TaskHandle task = group.Find(result.update->record.indices(result.offset));
    if (task && task->state == Task::State::kDone && task->position == position) {
      if (view.failures.size() == limit) break;
      v1::Result& failure = view.failures.emplace_back();
      DescribeResult(result, failure);
      failure.mutable_failure()->set_reason(result.reason());
    }
    ++position;
  }
  if (view.failures.size() < group.ended.failed()) view.next_position = position;
}

}  // namespace

std::vector<HandlerFigures> Monitor::CountTasks() const {
  return parts_.task_tables.statistics.Figures();
}

std::vector<HandlerFigures> Monitor::CountHandlers() const {
  const std::vector<HandlerFigures> counted = CountTasks();
  std::map<std::pair<absl::string_view, absl::string_view>, HandlerFigures> by_name;
  for (const HandlerFigures& figures : counted) {
    by_name.try_emplace({figures.name_space, figures.handler}, figures);
  }
  for (const auto& [key, worker] : parts_.workers.table.listing()) {
    if (worker->host.has_value()) continue;
    for (const std::string& handler : worker->handlers) {
      auto entry = by_name.find({worker->name_space, handler});
      if (entry == by_name.end()) {
        if (by_name.size() >= kMaxNamedFigures) continue;
        entry = by_name
                    .try_emplace({worker->name_space, handler},
                                 HandlerFigures{worker->name_space, handler})
                    .first;
      }
      if (worker->available()) entry->second.slots += worker->slots;
    }
  }
  std::vector<HandlerFigures> handlers;
  handlers.reserve(by_name.size());
  for (auto& [key, figures] : by_name) handlers.push_back(std::move(figures));
  return handlers;
}

std::vector<PoolFigures> Monitor::CountPools() const {
  std::vector<PoolFigures> pools;
  for (const auto& [key, worker] : parts_.workers.table.listing()) {
    if (worker->host.has_value()) continue;
    if (pools.empty() ||
        (pools.back().name_space != key.first && pools.size() <= kMaxNamedFigures)) {
      pools.push_back({pools.size() < kMaxNamedFigures ? key.first : kOtherName});
    }
    PoolFigures& pool = pools.back();
    ++pool.workers[StateOf(*worker)];
    if (!worker->connection.has_value()) continue;
    pool.slots += worker->slots;
    pool.busy_slots += std::min(worker->active(), worker->slots);
  }
  return pools;
}

Holdings Monitor::CountHoldings() const {
  const Context& context = parts_.context;
  Holdings holdings{.tasks = {parts_.task_tables.kept_tasks, context.options.max_tasks},
                    .groups = {parts_.task_tables.groups.size(), context.options.max_groups},
                    .topics = {0, context.options.max_topics},
                    .queues = {parts_.queues.table.listing().size(), context.options.max_queues},
                    .uncommitted_bytes = context.journal.pending_bytes(),
                    .fullest_queues = FullestQueues(parts_.queues.table)};
  for (const auto& [key, topic] : parts_.events.table.listing()) {
    if (!topic->record.deleted()) ++holdings.topics.count;
    holdings.topic_bytes += topic->visible_bytes;
  }
  return holdings;
}

std::vector<std::string> Monitor::ListNamespaces() const {
  absl::btree_set<std::string> names;
  AddNamespaces(parts_.task_tables.groups.listing(), names);
  AddNamespaces(parts_.workers.table.listing(), names);
  AddNamespaces(parts_.events.table.listing(), names);
  AddNamespaces(parts_.queues.table.listing(), names);
  std::vector<std::string> first(names.begin(), names.end());
  first.resize(std::min(first.size(), kMaxNamedFigures));
  return first;
}

GroupPage Monitor::FindGroups(const GroupSearch& search) const {
  GroupPage page;
  const auto offer = [&](const Group& group) {
    if ((!search.only_failed || group.ended.failed() > 0) &&
        absl::StrContains(group.record.ref().name(), search.name_part)) {
      parts_.inspector.Describe(group, page.groups.emplace_back());
    }
  };
  GroupSearch::Place place = search.place;
  v1::GroupRef ref;
  ref.set_name(search.name_part);
  const Group* named = parts_.task_tables.groups.Resolve(search.name_space, ref).value_or(nullptr);
  if (named != nullptr && !place.among_finished && place.below_id == UINT64_MAX) offer(*named);

  const Statistics::GroupSet& unfinished = parts_.task_tables.statistics.unfinished_groups();
  size_t searched = 0;
  const auto visit = [&](GroupId id) {
    if (page.groups.size() >= search.page_size || ++searched > kMaxGroupsSearched) {
      page.next = place;
      return false;
    }
    place.below_id = id;
    const Group* group = parts_.task_tables.groups.Find(id);
    const bool seen = place.among_finished && unfinished.contains({search.name_space, id});
    if (group != named && !seen) offer(*group);
    return true;
  };
  if (!place.among_finished) {
    VisitDownwards(unfinished, std::identity(), search.name_space, place.below_id, visit);
    if (page.next.has_value()) return page;
    place = {.among_finished = true};
  }
  VisitDownwards(parts_.task_tables.groups.listing(), &GroupTable::Listing::value_type::first,
                 search.name_space, place.below_id, visit);
  return page;
}

absl::StatusOr<GroupView> Monitor::ViewGroup(const std::string& name_space, uint64_t id,
                                             uint64_t position, size_t page_size) const {
  TOWLINE_ASSIGN_OR_RETURN(Group * group, GroupWithId(parts_.task_tables.groups, name_space, id));
  GroupView view{.handlers = LatestHandlers(*group, page_size),
                 .longest_running = LongestRunning(parts_.workers.table, *group, page_size)};
  parts_.inspector.Describe(*group, view.info);
  FindFailures(*group, position, page_size, view);
  return view;
}

absl::StatusOr<bool> Monitor::ViewTask(const std::string& name_space, const v1::TaskRef& task_ref,
                                       TaskView& view) const {
  Context& context = parts_.context;
  TOWLINE_ASSIGN_OR_RETURN(Group * group,
                           GroupWithId(parts_.task_tables.groups, name_space, task_ref.group_id()));
  TOWLINE_RETURN_IF_ERROR(group->CheckNotExpired(task_ref.index()));
  const TaskHandle task = group->Find(task_ref.index());
  if (!task) {
    return absl::NotFoundError(
        absl::StrCat(group->Describe(),
                     task_ref.index() < group->size ? " has forgotten task " : " has no task ",
                     task_ref.index()));
  }
  // What has been read is kept, so the pages need not be in memory together.
  const auto read = [&context](const PageEntry& entry, auto make_packet) -> absl::StatusOr<bool> {
    TOWLINE_ASSIGN_OR_RETURN(const Page* page, context.pages.Find(entry.row, entry.page_size));
    if (page != nullptr) page->ReadInput(entry.offset, make_packet());
    return page != nullptr;
  };
  if (task.has_input() && !view.info.has_input()) {
    absl::StatusOr<bool> done =
        read(task.input(), [&view]() -> v1::Packet& { return *view.info.mutable_input(); });
    if (!done.value_or(false)) return done;
  }
  if (const std::optional<SharedPacket> shared = task.shared();
      shared && task.has_input() && !view.shared) {
    absl::StatusOr<bool> done =
        read(shared->entry, [&view]() -> v1::Packet& { return view.shared.emplace(); });
    if (!done.value_or(false)) return done;
  }
  view.handler = task.spec().handler;
  Describe(parts_.workers.table, task, view.info);
  if (task->state != Task::State::kDone) return true;
  if (!group->Published(task)) {
    view.info.set_state(v1::TASK_STATE_RUNNING);
    return true;
  }
  const ResultHandle result = group->ResultFrom(task->position);
  TOWLINE_ASSIGN_OR_RETURN(const Page* page,
                           context.pages.Find(result.update->row, result.update->page_size()));
  if (page == nullptr) return false;
  page->ReadResult(result.offset, view.result.emplace());
  DescribeResult(result, *view.result);
  return true;
}

v1::ListWorkersResponse Monitor::ListWorkers(const std::string& name_space,
                                             const v1::ListWorkersRequest& request) const {
  v1::ListWorkersResponse response;
  parts_.inspector.ListWorkers(name_space, request, response);
  return response;
}

v1::ListTopicsResponse Monitor::ListTopics(const std::string& name_space,
                                           const v1::ListTopicsRequest& request) const {
  v1::ListTopicsResponse response;
  parts_.inspector.ListTopics(name_space, request, response);
  return response;
}

v1::ListQueuesResponse Monitor::ListQueues(const std::string& name_space,
                                           const v1::ListQueuesRequest& request) const {
  v1::ListQueuesResponse response;
  parts_.inspector.ListQueues(name_space, request, response);
  return response;
}

}  // namespace towline::core
