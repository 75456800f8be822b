#include "server/core/workers/dispatcher.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "common/limits.h"
#include "server/core/workers/trials.h"

namespace towline::core {
namespace {

// Topping up in smaller steps would cost more messages than it saves time.
constexpr Weight kSmallestTopUp = kSlotWeight / 4;

// A task heavier than this runs for so long that a round trip no longer matters.
constexpr Weight kHeaviestPrefetch = kSlotWeight - kSmallestTopUp;

// Keeps the claims of a worker with many slots within one message.
constexpr size_t kMaxPrefetched = 32768;

// A worker that fails this often in a row may be broken, and should not have thousands at hand.
constexpr uint32_t kFailuresBeforeDoubt = 3;

bool MayWaitOnWorker(const Line& line) {
  return line.lane->needs->isolation == Isolation::kNone && !line.parks;
}

// Returns the weight of a task of `line`, or nothing if it must not be prefetched.
std::optional<Weight> PrefetchWeight(const Worker& worker, const Line& line) {
  if (!MayWaitOnWorker(line)) return std::nullopt;
  const auto run = static_cast<double>(line.run_nanos);
  const double share = run / (run + absl::ToDoubleNanoseconds(worker.horizon()));
  // The estimate is trusted only as far as it has been borne out.
  const Weight weight =
      std::max(1 + static_cast<Weight>(kSlotWeight * share), kSlotWeight / (1 + 4 * line.samples));
  return weight <= kHeaviestPrefetch ? std::optional(weight) : std::nullopt;
}

Weight SpareWeight(const Worker& worker) {
  return static_cast<Weight>(worker.slots) * kSlotWeight - worker.load;
}

// The most that a worker takes in one batch.
BatchMaker::Portion PortionFor(const Worker& worker, bool idle_slots,
                               std::optional<Weight> weight) {
  const Weight each = weight.value_or(kSlotWeight);
  if (idle_slots) {
    const uint64_t slots = worker.slots - worker.active();
    return {slots, static_cast<Weight>(slots) * kSlotWeight, each};
  }
  const Weight spare = std::min(SpareWeight(worker), kSlotWeight);
  return {static_cast<uint64_t>((spare + each - 1) / each), spare, each};
}

bool KeepsUp(const Worker& worker) {
  return worker.prefetches && !worker.backed_up && worker.succeeded > 0 &&
         worker.quick_failures < kFailuresBeforeDoubt;
}

bool CanPrefetch(const Worker& worker) {
  return KeepsUp(worker) && SpareWeight(worker) >= kSmallestTopUp &&
         worker.attempts.size() < kMaxPrefetched;
}

void NotePriority(Worker& worker, const TaskHandle& next) {
  const int64_t priority = next.priority();
  worker.top_priority = worker.has_queue() ? std::max(worker.top_priority, priority) : priority;
}

// Whether the worker has the units of a resource beside those in `taken`.
bool HasBeside(const absl::btree_map<std::string, uint64_t>& taken, const Worker& worker,
               const std::pair<const std::string, uint32_t>& need) {
  const auto found = taken.find(need.first);
  const uint64_t units = found == taken.end() ? 0 : found->second;
  return units + need.second <= worker.resources.at(need.first);
}

}  // namespace

bool Dispatcher::Run() {
  scheduler_.Refresh();
  absl::btree_set<WorkerNumber>& stirred = workers_.stirred();
  stirred.merge(stalled_);
  stalled_.clear();

  std::vector<Worker*> workers;
  ++runs_;
  const auto list = [&](Worker* worker) {
    if (worker != nullptr && std::exchange(worker->last_run, runs_) != runs_)
      workers.push_back(worker);
  };
  for (Worker* worker : scheduler_.TakeWokenWorkers()) list(worker);
  for (const WorkerNumber number : stirred) list(workers_.Find(number));

  const bool placed = PlaceWithoutSlot(workers);
  const bool went_home = scheduler_.has_homes() && RunPhase(workers, Phase::kAtHome);
  const bool filled = RunPhase(workers, Phase::kIdleSlots);
  const bool overtook = RunPhase(workers, Phase::kOvertaking);
  const bool topped_up = RunPhase(workers, Phase::kPrefetch);
  for (Worker* worker : workers) {
    Scheduler::CountIdle(*worker);
    retractor_.Watch(*worker);
  }
  return placed || went_home || filled || overtook || topped_up;
}

bool Dispatcher::HasRoom(const Worker& worker, Phase phase) {
  switch (phase) {
    case Phase::kWithoutSlot:
      return worker.without_slot < kMaxSlots && absl::c_any_of(
                                                    worker.lanes,
                                                    [](const Lane* lane) {
                                                      return lane->needs->without_slot &&
                                                             !lane->turns.empty();
                                                    });
    case Phase::kAtHome:
    case Phase::kIdleSlots:
      return worker.has_idle_slot();
    case Phase::kOvertaking:
      // One at a time, so that a stream of new groups cannot starve the queue.
      return worker.has_queue() && worker.pinned == 0 && KeepsUp(worker) &&
             worker.attempts.Find(worker.overtaker) == nullptr;
    case Phase::kPrefetch:
      return CanPrefetch(worker);
  }
  return false;
}

// Offers each such task to the worker that has the fewest, until none takes any more.
bool Dispatcher::PlaceWithoutSlot(const std::vector<Worker*>& workers) {
  absl::btree_set<std::pair<size_t, size_t>> order;  // With their places in `workers`.
  for (size_t i = 0; i < workers.size(); ++i) {
    if (HasRoom(*workers[i], Phase::kWithoutSlot)) order.emplace(workers[i]->without_slot, i);
  }
  bool any = false;
  while (!order.empty()) {
    const size_t i = order.extract(order.begin()).value().second;
    if (!Offer(*workers[i], Phase::kWithoutSlot, /*workers_left=*/1)) continue;
    order.emplace(workers[i]->without_slot, i);
    any = true;
  }
  return any;
}

// Goes round the workers, one batch each, until none takes any more.
bool Dispatcher::RunPhase(std::vector<Worker*> workers, Phase phase) {
  std::erase_if(workers, [phase](const Worker* worker) { return !HasRoom(*worker, phase); });
  bool any = false;
  while (!workers.empty()) {
    size_t takers = 0;
    for (size_t i = 0; i < workers.size(); ++i) {
      if (Offer(*workers[i], phase, workers.size() - i)) workers[takers++] = workers[i];
    }
    workers.resize(takers);
    any = any || takers > 0;
  }
  return any;
}

bool Dispatcher::Offer(Worker& worker, Phase phase, size_t workers_left) {
  if (!HasRoom(worker, phase) || !worker.available() || worker.running_alone > 0 ||
      !worker.connection->outbox.has_room()) {
    return false;
  }
  const bool needs_slot = phase != Phase::kWithoutSlot;
  PinLine* pins = needs_slot && !pin_table_.empty() ? pin_table_.Find(worker.pin_key) : nullptr;
  if (pins != nullptr && (phase == Phase::kOvertaking || phase == Phase::kAtHome)) return false;
  const TaskHandle head = pins == nullptr ? TaskHandle() : pins_.Head(*pins);
  const bool pinned =
      head && head->state == Task::State::kReady &&
      head.group->record.depth() >= scheduler_.MinDepth(worker, scheduler_.LineOf(head));
  if (!pinned) {
    FindCandidates(worker);
    if (candidates_.empty()) return false;
  }
  if (pinned ? OfferPinned(worker, phase, *pins, head) : OfferNext(worker, phase, workers_left)) {
    workers_.Stir(worker);
    return true;
  }
  // Any other is busy, and gets its next offer with its next outcome.
  if (!needs_slot || (worker.has_idle_slot() && phase != Phase::kAtHome)) {
    stalled_.insert(worker.number);
  }
  return false;
}

bool Dispatcher::OfferPinned(Worker& worker, Phase phase, PinLine& pins, const TaskHandle& head) {
  if (pins_.RefuseUnsuited(worker, head)) return true;
  const std::optional<Weight> weight = PrefetchWeight(worker, scheduler_.LineOf(head));
  if (phase == Phase::kPrefetch && !weight.has_value()) return false;
  BatchMaker::Portion portion = PortionFor(worker, phase == Phase::kIdleSlots, weight);
  portion.tasks = Pins::RunLength(head, portion.tasks);
  return batches_.Send(worker, head, portion, pins.gathered) > 0;
}

bool Dispatcher::OfferNext(Worker& worker, Phase phase, size_t workers_left) {
  const Candidate* choice = Choose(worker, phase);
  if (choice == nullptr) return false;
  if (phase == Phase::kWithoutSlot) return Send(worker, *choice, {1, kSlotWeight, kSlotWeight});
  if (phase == Phase::kOvertaking) return OfferOvertaker(worker, *choice);
  Line& line = *choice->line;
  if (worker.trial.wants_sample()) {
    if (phase == Phase::kAtHome) return false;
    const TaskHandle sample = DrawSample(scheduler_, worker, choice->task);
    return SendFromMiddle(worker, sample, {1, kSlotWeight, kSlotWeight}) > 0;
  }
  const std::optional<Weight> weight = PrefetchWeight(worker, line);
  // If the task whose turn it is needs an idle slot, prefetching others would keep it from one.
  if (phase == Phase::kPrefetch && !weight.has_value()) return false;
  // A task leaves its home only for an idle slot.
  if (phase == Phase::kAtHome ||
      (phase == Phase::kPrefetch && !choice->task.chunk->home().empty())) {
    return OfferAtHome(worker, *choice, weight);
  }

  BatchMaker::Portion portion = PortionFor(worker, phase == Phase::kIdleSlots, weight);
  const Needs& needs = *line.lane->needs;
  const bool one_by_one = phase == Phase::kIdleSlots &&
                          (candidates_.size() > 1 || line.lane->turns.size() > 1 ||
                           !needs.resources.empty() || needs.isolation == Isolation::kAlone);
  // The workers still to be asked in this round get their part.
  uint64_t part = one_by_one ? 1 : (line.queued + workers_left - 1) / workers_left;
  // But tasks that together take under half a round trip go to one worker, even if others are idle:
  // a message for each would cost more than they do.
  if (!one_by_one && weight && CanPrefetch(worker) && context_.now >= line.spread_until) {
    const BatchMaker::Portion most = PortionFor(worker, /*idle_slots=*/false, weight);
    const uint64_t bundle =
        std::min<uint64_t>(most.tasks, worker.round_trip / absl::Nanoseconds(2 * line.run_nanos));
    if (bundle > portion.tasks) portion = {bundle, most.weight, most.weight_per_task};
    part = std::max(part, bundle);
  }
  portion.tasks = Scheduler::RunLength(
      line, choice->task, std::min({portion.tasks, part, scheduler_.caps().Room(*line.lane)}));
  NotePriority(worker, choice->task);
  return Send(worker, *choice, portion);
}

bool Dispatcher::OfferAtHome(Worker& worker, const Candidate& choice,
                             std::optional<Weight> weight) {
  if (!choice.line->has_homes) return false;
  const TaskHandle task = Scheduler::FindAtHome(*choice.line, choice.task, worker);
  if (!task) return false;
  const BatchMaker::Portion one = {1, kSlotWeight, weight.value_or(kSlotWeight)};
  NotePriority(worker, task);
  if (task.index == choice.task.index) return Send(worker, choice, one);
  Gathered gathered;  // The line's own may be half done for its first task.
  return batches_.Send(worker, task, one, gathered) > 0;
}

// A group that has nothing under way does not wait behind the thousands of another, unless its
// tasks are known to take longer than those do together.
bool Dispatcher::OfferOvertaker(Worker& worker, const Candidate& choice) {
  const Line& line = *choice.line;
  if (line.share->attempts > 0 || !MayWaitOnWorker(line) ||
      absl::Nanoseconds(line.run_nanos) > worker.horizon() ||
      choice.task.priority() < worker.top_priority) {
    return false;
  }
  const Weight weight = PrefetchWeight(worker, line).value_or(kSlotWeight);
  return Send(worker, choice,
              {.tasks = 1, .weight = weight, .weight_per_task = weight, .overtakes = true});
}

bool Dispatcher::Send(Worker& worker, const Candidate& choice, BatchMaker::Portion portion) {
  const uint64_t taken = scheduler_.MinDepth(worker, *choice.line) > 0
                             ? SendFromMiddle(worker, choice.task, portion)
                             : batches_.Send(worker, choice.task, portion, choice.line->gathered);
  if (taken > 0) scheduler_.Dequeue(*choice.line, choice.task, taken);
  return taken > 0;
}

uint64_t Dispatcher::SendFromMiddle(Worker& worker, const TaskHandle& task,
                                    BatchMaker::Portion portion) {
  const uint64_t taken = batches_.Send(worker, task, portion, worker.gathered);
  if (taken > 0) worker.gathered = {};
  return taken;
}

void Dispatcher::FindCandidates(const Worker& worker) {
  // Peek drops tasks that have left their line, which can change the order.
  do {
    scheduler_.Refresh();
    candidates_.clear();
    for (const Lane* lane : worker.lanes) {
      if (scheduler_.caps().Room(*lane) == 0) continue;
      for (const auto& [turn, line] : lane->turns) {
        if (const TaskHandle task = scheduler_.Peek(*line, scheduler_.MinDepth(worker, *line))) {
          candidates_.push_back({line, task});
          break;
        }
      }
    }
  } while (scheduler_.needs_refresh());
  absl::c_sort(candidates_,
               [](const Candidate& a, const Candidate& b) { return a.line->turn < b.line->turn; });
}

// Returns the first candidate that the worker can take without starving one before it, or null.
const Dispatcher::Candidate* Dispatcher::Choose(Worker& worker, Phase phase) {
  absl::flat_hash_set<absl::string_view> contested;
  for (const Candidate& candidate : candidates_) {
    Lane& lane = *candidate.line->lane;
    const Resources& resources = lane.needs->resources;
    const bool has_resources = absl::c_all_of(resources, [&](const auto& resource) {
      return !contested.contains(resource.first) &&
             HasBeside(worker.resources_in_use, worker, resource);
    });
    if (!has_resources) {
      // What a parked task holds is freed only after its children have run, and what one without a
      // slot holds maybe never. So nothing waits for those.
      const auto will_be_free = [&worker](const auto& resource) {
        return HasBeside(worker.resources_without_slot, worker, resource);
      };
      if (!worker.parked_depths.empty() || !absl::c_all_of(resources, will_be_free)) continue;
      for (const auto& resource : resources) contested.insert(resource.first);
      continue;
    }
    if (lane.needs->without_slot != (phase == Phase::kWithoutSlot)) continue;
    if (lane.needs->isolation != Isolation::kAlone) return &candidate;
    if (worker.active() == 0) {
      lane.reserved = nullptr;
      return &candidate;
    }
    if (lane.reserved == nullptr || !lane.reserved->available()) lane.reserved = &worker;
    if (lane.reserved == &worker) return nullptr;
  }
  return nullptr;
}

}  // namespace towline::core
