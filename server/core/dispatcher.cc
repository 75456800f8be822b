#include "server/core/dispatcher.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"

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

// Prefetched tasks that have waited for this many horizons are retracted even if no slot is idle,
// so that they keep no task of a higher priority or another group waiting.
constexpr int kHorizonsUntilOverdue = 8;

// Returns the weight of a task of `line`, or nothing if it must not be prefetched.
std::optional<Weight> PrefetchWeight(const Worker& worker, const Line& line) {
  if (line.lane->needs->isolation != Isolation::kNone || line.parks) return std::nullopt;
  const auto run = static_cast<double>(line.run_nanos);
  const double share = run / (run + absl::ToDoubleNanoseconds(worker.horizon()));
  // The estimate is trusted only as far as it has been borne out.
  const Weight weight =
      std::max(1 + static_cast<Weight>(kSlotWeight * share), kSlotWeight / (1 + 4 * line.samples));
  return weight <= kHeaviestPrefetch ? std::optional(weight) : std::nullopt;
}

// Within a round trip prefetched tasks may well have run, and moving them would gain nothing.
absl::Duration Patience(const Worker& worker) { return absl::Milliseconds(1) + worker.round_trip; }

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

bool CanPrefetch(const Worker& worker) {
  return worker.prefetches && !worker.backed_up && worker.succeeded > 0 &&
         worker.quick_failures < kFailuresBeforeDoubt && SpareWeight(worker) >= kSmallestTopUp &&
         worker.attempts.size() < kMaxPrefetched;
}

bool HasFree(const Worker& worker, const std::string& resource, uint32_t units) {
  const auto in_use = worker.resources_in_use.find(resource);
  const uint64_t used = in_use == worker.resources_in_use.end() ? 0 : in_use->second;
  return used + units <= worker.resources.at(resource);
}

}  // namespace

bool Dispatcher::Run() {
  scheduler_.Refresh();
  absl::btree_set<WorkerNumber>& stirred = context_.agenda.stirred;
  stirred.merge(stalled_);
  stalled_.clear();

  std::vector<Worker*> workers;
  ++runs_;
  const auto list = [&](Worker* worker) {
    if (worker != nullptr && std::exchange(worker->last_run, runs_) != runs_)
      workers.push_back(worker);
  };
  for (Worker* worker : scheduler_.TakeWokenWorkers()) list(worker);
  for (const WorkerNumber number : stirred) list(context_.workers.Find(number));

  const bool filled = RunPhase(workers, Phase::kIdleSlots);
  const bool topped_up = RunPhase(workers, Phase::kPrefetch);
  for (Worker* worker : workers) {
    Scheduler::CountIdle(*worker);
    WatchSurplus(*worker);
  }
  return filled || topped_up;
}

// Goes round the workers, one batch each, until none takes any more.
bool Dispatcher::RunPhase(std::vector<Worker*> workers, Phase phase) {
  std::erase_if(workers, [phase](const Worker* worker) {
    return phase == Phase::kIdleSlots ? !worker->has_idle_slot() : !CanPrefetch(*worker);
  });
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
  const bool has_room = phase == Phase::kIdleSlots ? worker.has_idle_slot() : CanPrefetch(worker);
  if (!has_room || !worker.available() || worker.running_alone > 0 ||
      !worker.connection->outbox.has_room()) {
    return false;
  }
  PinLine* pins = context_.pins.empty() ? nullptr : context_.pins.Find(worker.pin_key);
  const TaskHandle head = pins == nullptr ? TaskHandle() : pins_.Head(*pins);
  const bool pinned =
      head && head->state == Task::State::kReady && head.group->record.depth() >= MinDepth(worker);
  if (!pinned) {
    FindCandidates(worker);
    if (candidates_.empty()) return false;
  }
  if (pinned ? OfferPinned(worker, phase, *pins, head) : OfferNext(worker, phase, workers_left)) {
    context_.agenda.stirred.insert(worker.number);
    return true;
  }
  // Any other is busy, and gets its next offer with its next outcome.
  if (worker.has_idle_slot()) stalled_.insert(worker.number);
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
  const Candidate* choice = Choose(worker);
  if (choice == nullptr) return false;
  Line& line = *choice->line;
  const std::optional<Weight> weight = PrefetchWeight(worker, line);
  // If the task whose turn it is needs an idle slot, prefetching others would keep it from one.
  if (phase == Phase::kPrefetch && !weight.has_value()) return false;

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
  portion.tasks = Scheduler::RunLength(line, choice->task, std::min(portion.tasks, part));
  const uint64_t taken = batches_.Send(worker, choice->task, portion, line.gathered);
  if (taken > 0) scheduler_.Dequeue(line, choice->task, taken);
  return taken > 0;
}

// At its bound of parked tasks, a worker takes only what can help the deepest of them to end.
uint32_t Dispatcher::MinDepth(const Worker& worker) const {
  const bool crowded =
      worker.parked_depths.size() >= std::max<size_t>(context_.options.max_parked, 1);
  return crowded ? *worker.parked_depths.rbegin() + 1 : 0;
}

void Dispatcher::FindCandidates(const Worker& worker) {
  const uint32_t min_depth = MinDepth(worker);
  // Peek drops tasks that have left their line, which can change the order.
  do {
    scheduler_.Refresh();
    candidates_.clear();
    for (const Lane* lane : worker.lanes) {
      for (const auto& [turn, line] : lane->turns) {
        if (const TaskHandle task = scheduler_.Peek(*line, min_depth)) {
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
const Dispatcher::Candidate* Dispatcher::Choose(Worker& worker) {
  absl::flat_hash_set<absl::string_view> contested;
  for (const Candidate& candidate : candidates_) {
    Lane& lane = *candidate.line->lane;
    const Resources& resources = lane.needs->resources;
    const bool has_resources = absl::c_all_of(resources, [&](const auto& resource) {
      return !contested.contains(resource.first) &&
             HasFree(worker, resource.first, resource.second);
    });
    if (!has_resources) {
      // What a parked task holds is freed only after its children have run, so nothing waits for
      // it.
      if (!worker.parked_depths.empty()) continue;
      for (const auto& resource : resources) contested.insert(resource.first);
      continue;
    }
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

void Dispatcher::WatchSurplus(Worker& worker) {
  if (!worker.connection.has_value() || !worker.prefetches || worker.active() <= worker.slots) {
    return worker.retraction_timer.Cancel();
  }
  if (worker.retraction_timer.pending()) return;
  worker.retraction_timer =
      context_.timers.At(context_.now + Patience(worker), [this, &worker] { Retract(worker); });
}

void Dispatcher::Retract(Worker& worker) {
  if (worker.active() <= worker.slots) return;
  const size_t surplus = worker.active() - worker.slots;
  const Attempt& newest = *worker.attempts.FindBefore(UINT64_MAX);
  const absl::Duration wait = context_.now - newest.send_time;
  if (wait < Patience(worker)) {
    worker.retraction_timer = context_.timers.At(newest.send_time + Patience(worker),
                                                 [this, &worker] { Retract(worker); });
    return;
  }
  const bool overdue = wait > kHorizonsUntilOverdue * worker.horizon();
  if (newest.retracted && !overdue) return WatchSurplus(worker);  // The answer is on its way.
  const auto has_thief = [](const Lane* lane) { return lane->idle_workers > 0; };

  // Attempts start in order, so the newest are those that wait. As in work stealing, take half.
  size_t wanted = overdue                                   ? surplus
                  : absl::c_any_of(worker.lanes, has_thief) ? (surplus + 1) / 2
                                                            : 0;
  size_t unseen = surplus;
  for (AttemptId id = UINT64_MAX; wanted > 0 && unseen > 0;) {
    id = worker.attempts.FindBefore(id)->end_id() - 1;
    Attempt& attempt = *worker.attempts.SingleOut(id);
    if (attempt.parked) continue;
    --unseen;
    if (attempt.abandoned || attempt.line->lane->needs->pinned) continue;
    if (!overdue && !has_thief(attempt.line->lane)) continue;
    --wanted;
    if (std::exchange(attempt.retracted, true)) continue;
    worker.connection->outbox.Retract(id);
    worker.backed_up = true;
    attempt.line->spread_until = context_.now + worker.horizon();
    context_.agenda.stirred.insert(worker.number);
  }
  if (!overdue) WatchSurplus(worker);
}

}  // namespace towline::core
