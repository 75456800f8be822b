#include "server/core/workers/scheduler.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

#include "absl/algorithm/container.h"

namespace towline::core {
namespace {

// Run time this far back counts 1/e as much towards a group's fair share.
constexpr absl::Duration kUsageMemory = absl::Seconds(30);

// At this many times Options::max_parked, a worker takes only what is deeper than all of them.
constexpr size_t kHardParkingFactor = 16;

Isolation IsolationOf(const TaskHandle& task) {
  const uint32_t losses = task.group->HistoryOf(task.index).losses();
  const v1::TaskOptions& options = task.spec().options;
  if (options.without_slot()) return Isolation::kOwnSlot;
  if (losses >= 2) return Isolation::kAlone;
  // What had been sent behind a pinned task would start before its retry.
  const bool own_slot = losses == 1 || options.at_most_once() || options.has_timeout() ||
                        options.has_cap() || !options.resources().empty() ||
                        (options.retries() > 0 && task.spec().pinned());
  return own_slot ? Isolation::kOwnSlot : Isolation::kNone;
}

// The run that a task from Peek begins: no earlier run of its kind is left.
auto RunOf(Line& line, const TaskHandle& first) {
  return line.runs.lower_bound(RunKey::Of(first, first.index + 1));
}

bool IsQueuedIn(const Line& line, const TaskHandle& task) {
  return task->state == Task::State::kReady &&
         task.spec().lines[static_cast<size_t>(IsolationOf(task))] == &line;
}

// Whether `task`, which is later in the chunk of `first`, can be in its batch for all that has been
// corrected.
bool IsCorrectedAlike(const TaskHandle& first, const TaskHandle& task) {
  const Correction* a = first.correction();
  const Correction* b = task.correction();
  if (a == nullptr || b == nullptr) return a == b;
  const auto shared_row = [](const Correction* c) { return c->shared ? c->shared->entry.row : 0; };
  return a->spec == b->spec && shared_row(a) == shared_row(b) && a->input.row == b->input.row &&
         a->input.offset + (task.index - first.index) == b->input.offset;
}

void Connect(Lane& lane, Worker& worker) {
  if (lane.needs->pinned || worker.host.has_value() ||
      Compare(*lane.needs, worker) != Mismatch::kNone) {
    return;
  }
  lane.workers.push_back(&worker);
  lane.slots += worker.slots;
  if (worker.counted_idle) ++lane.idle_workers;
  worker.lanes.push_back(&lane);
}

// Quick to rise and slow to fall: too low an estimate makes tasks queue behind long ones. But a
// trivial task that takes some milliseconds has probably only lost its core.
int64_t NextEstimate(int64_t estimate, int64_t nanos) {
  constexpr int64_t kTrivialNanos = 10'000;
  constexpr int64_t kTimeSliceNanos = 10'000'000;
  if (estimate == 0) return nanos;
  const int64_t error = nanos - estimate;
  if (error <= 0) return estimate + error / 32;
  const bool preempted = estimate < kTrivialNanos && nanos < kTimeSliceNanos;
  return estimate + (preempted ? std::min(error / 8, estimate) : error / 8);
}

// log(e^a + e^b), without overflow.
double AddLogarithms(double a, double b) {
  const auto [low, high] = std::minmax(a, b);
  return high + std::log1p(std::exp(low - high));
}

}  // namespace

RunKey RunKey::Of(const TaskHandle& task, uint64_t end_index) {
  return {.negated_priority = -task.priority(),
          .negated_depth = -int64_t{task.group->record.depth()},
          .negated_level = -int64_t{task.chunk->level()},
          .group = task.group->id,
          .end_index = end_index};
}

Mismatch Compare(const Needs& needs, const Worker& worker) {
  if (!worker.handlers.contains(needs.handler)) return Mismatch::kHandler;
  if (!absl::c_includes(worker.labels, needs.labels)) return Mismatch::kLabels;
  for (const auto& [name, units] : needs.resources) {
    const auto found = worker.resources.find(name);
    if (found == worker.resources.end() || found->second < units) return Mismatch::kResources;
  }
  if (needs.blobs && !worker.reads_blobs) return Mismatch::kBlobs;
  return needs.without_slot && !worker.runs_without_slot ? Mismatch::kWithoutSlot : Mismatch::kNone;
}

void Scheduler::AddGroup(const Group& group) {
  Share& share = shares_[group.root_id()];
  share.root = group.root_id();
  ++share.groups;
}

void Scheduler::RemoveGroup(const Group& group) {
  Share& share = shares_.at(group.root_id());
  if (--share.groups > 0) return;
  for (const std::unique_ptr<Line>& line : share.lines) {
    line->runs.clear();
    line->queued = 0;
  }
  MarkStale(share);
}

void Scheduler::AddWorker(Worker& worker) {
  workers_[worker.name_space].push_back(&worker);
  for (auto lane = lanes_.lower_bound({.name_space = worker.name_space});
       lane != lanes_.end() && lane->first.name_space == worker.name_space; ++lane) {
    Connect(lane->second, worker);
  }
}

void Scheduler::RemoveWorker(Worker& worker) {
  for (Lane* lane : std::exchange(worker.lanes, {})) {
    std::erase(lane->workers, &worker);
    lane->slots -= worker.slots;
    if (worker.counted_idle) --lane->idle_workers;
    if (lane->reserved == &worker) lane->reserved = nullptr;
    // Others may have left the lane's tasks to this worker.
    Wake(*lane);
  }
  worker.counted_idle = false;
  const auto peers = workers_.find(worker.name_space);
  std::erase(peers->second, &worker);
  if (peers->second.empty()) workers_.erase(peers);
}

void Scheduler::SetAttemptsKnown(const std::string& name_space, bool known) {
  caps_.SetKnown(name_space, known);
  for (auto lane = lanes_.lower_bound({.name_space = name_space});
       known && lane != lanes_.end() && lane->first.name_space == name_space; ++lane) {
    Wake(lane->second);
  }
}

// At its bound of parked tasks, a worker takes of their lines only what can help the deepest to
// end. Other lines stay open, since the parked tasks may be waiting for those.
uint32_t Scheduler::MinDepth(const Worker& worker, const Line& line) const {
  const size_t bound = std::max<size_t>(context_.options.max_parked, 1);
  const size_t parked = worker.parked_depths.size();
  const size_t alike = worker.max_parked_alike == 0 ? bound : worker.max_parked_alike;
  if (parked < std::min(bound, alike)) return 0;
  if (parked >= kHardParkingFactor * bound) return *worker.parked_depths.rbegin() + 1;
  const auto [first, end] = std::pair(worker.parked_by_line.lower_bound({line.number, 0}),
                                      worker.parked_by_line.lower_bound({line.number + 1, 0}));
  for (auto last = end; last != first;) {
    const auto level = worker.parked_by_line.lower_bound(*std::prev(last));
    if (parked >= bound || std::cmp_greater_equal(std::distance(level, last), alike)) {
      return level->second + 1;
    }
    last = level;
  }
  return 0;
}

Lane& Scheduler::LaneFor(Needs needs) {
  const auto [entry, is_new] = lanes_.try_emplace(std::move(needs));
  Lane& lane = entry->second;
  if (!is_new) return lane;
  lane.needs = &entry->first;
  caps_.Add(lane);
  if (const auto peers = workers_.find(lane.needs->name_space); peers != workers_.end()) {
    for (Worker* worker : peers->second) Connect(lane, *worker);
  }
  return lane;
}

Line& Scheduler::LineOf(const TaskHandle& task) {
  Spec& spec = task.spec();
  const Isolation isolation = IsolationOf(task);
  Line*& line = spec.lines[static_cast<size_t>(isolation)];
  if (line != nullptr) return *line;

  const auto& labels = spec.options.required_labels();
  Resources resources(spec.options.resources().begin(), spec.options.resources().end());
  absl::erase_if(resources, [](const auto& resource) { return resource.second == 0; });
  Lane& lane = LaneFor({.name_space = task.group->record.name_space(),
                        .handler = spec.handler,
                        .labels = Labels(labels.begin(), labels.end()),
                        .resources = std::move(resources),
                        .blobs = spec.has_blobs,
                        .isolation = isolation,
                        .without_slot = spec.options.without_slot(),
                        .cap_key = spec.options.cap().key(),
                        .cap_running = spec.options.cap().running(),
                        .pinned = spec.pinned()});
  Share& share = shares_.at(task.group->root_id());
  const auto known = absl::c_find_if(share.lines, [&](const auto& l) { return l->lane == &lane; });
  if (known != share.lines.end()) return *(line = known->get());

  line = share.lines.emplace_back(std::make_unique<Line>()).get();
  line->lane = &lane;
  line->share = &share;
  line->number = ++lines_made_;
  ++lane.lines;
  return *line;
}

void Scheduler::Enqueue(const TaskHandle& first, uint64_t count) {
  if (first.spec().pinned()) {
    pin_table_.Add(first);
    return;
  }
  Line& line = LineOf(first);
  uint64_t begin = first.index;
  uint64_t end = begin + count;
  // Absorb the runs that this one touches, so that runs never overlap.
  const RunKey key = RunKey::Of(first, begin);
  for (auto run = line.runs.lower_bound(key);
       run != line.runs.end() && run->first == RunKey::Of(first, run->first.end_index) &&
       run->second <= end;
       run = line.runs.erase(run)) {
    begin = std::min(begin, run->second);
    end = std::max(end, run->first.end_index);
    line.queued -= run->first.end_index - run->second;
  }
  line.runs.emplace(RunKey::Of(first, end), begin);
  line.queued += end - begin;
  if (!first.chunk->home().empty() && !std::exchange(line.has_homes, true)) ++lines_with_homes_;
  MarkStale(*line.share);
  Wake(*line.lane);
}

TaskHandle Scheduler::Peek(Line& line, uint32_t min_depth) {
  for (auto run = line.runs.begin(); run != line.runs.end();) {
    const RunKey key = run->first;
    if (-key.negated_depth < min_depth) {
      // The rest of this priority is shallower still.
      run = line.runs.lower_bound({.negated_priority = key.negated_priority, .negated_depth = 1});
      continue;
    }
    uint64_t& begin = run->second;
    Group* group = groups_.Find(key.group);
    for (; group != nullptr && begin < key.end_index; ++begin, --line.queued) {
      const TaskHandle task = group->Find(begin);
      // A correction can have moved it to another priority.
      if (task && IsQueuedIn(line, task) && RunKey::Of(task, key.end_index) == key) return task;
    }
    line.queued -= key.end_index - begin;
    run = line.runs.erase(run);
    MarkStale(*line.share);
  }
  return {};
}

uint64_t Scheduler::RunLength(Line& line, const TaskHandle& first, uint64_t limit) {
  const uint64_t end = std::min(
      {RunOf(line, first)->first.end_index, first.chunk->end_index(), first.index + limit});
  TaskHandle task = first;
  if (first.group->all_alike()) {
    while (task.index < end && task->state == Task::State::kReady) ++task.index;
  } else {
    while (task.index < end && IsCorrectedAlike(first, task) && IsQueuedIn(line, task))
      ++task.index;
  }
  return task.index - first.index;
}

TaskHandle Scheduler::FindAtHome(const Line& line, const TaskHandle& first, const Worker& worker) {
  // Tasks that have left count too, so the first is passed by no more than these.
  int reach = 32;
  for (auto run = line.runs.lower_bound(RunKey::Of(first, first.index + 1));
       run != line.runs.end() && run->first == RunKey::Of(first, run->first.end_index); ++run) {
    for (uint64_t index = run->second; index < run->first.end_index; ++index) {
      if (reach-- == 0) return {};
      const TaskHandle task = first.group->Find(index);
      if (task && task.chunk->home() == worker.name && IsQueuedIn(line, task) &&
          task.priority() == first.priority()) {
        return task;
      }
    }
  }
  return {};
}

void Scheduler::Dequeue(Line& line, const TaskHandle& first, uint64_t count) {
  const auto run = RunOf(line, first);
  run->second += count;
  line.queued -= count;
  if (run->second == run->first.end_index) line.runs.erase(run);
  if (line.runs.empty()) line.gathered = {};
  MarkStale(*line.share);
}

// Adds or removes what attempts take while they are not parked.
void Scheduler::Charge(Worker& worker, const Attempt& attempts, int sign) {
  const int64_t count = int64_t{sign} * attempts.count;
  const Weight load = IsWithoutSlot(attempts) ? 0 : count * attempts.weight;
  worker.load += load;
  if (attempts.line == nullptr) return;
  attempts.line->share->load += load;
  MarkStale(*attempts.line->share);

  const Needs& needs = *attempts.line->lane->needs;
  if (needs.isolation == Isolation::kAlone) worker.running_alone += count;
  if (needs.pinned) worker.pinned += count;
  if (needs.without_slot) {
    worker.without_slot += count;
    for (const auto& [name, units] : needs.resources) {
      worker.resources_without_slot[name] += count * units;
    }
  }
  if (Cap* cap = attempts.line->lane->cap) {
    cap->running += count;
    if (sign > 0) return;
    for (Lane* lane : cap->lanes) {
      if (!lane->turns.empty()) Wake(*lane);
    }
  }
}

void Scheduler::AddAttempts(Worker& worker, const Attempt& attempts) {
  Charge(worker, attempts, +1);
  if (const Line* line = attempts.line) {
    line->share->attempts += attempts.count;
    for (const auto& [name, units] : line->lane->needs->resources) {
      worker.resources_in_use[name] += uint64_t{units} * attempts.count;
    }
  }
  worker.attempts.Add(attempts);
}

void Scheduler::SetParked(Worker& worker, Attempt& attempt, bool parked, uint32_t depth) {
  if (IsWithoutSlot(attempt) || std::exchange(attempt.parked, parked) == parked) return;
  Charge(worker, attempt, parked ? -1 : +1);
  const uint64_t line_number = attempt.line == nullptr ? 0 : attempt.line->number;
  if (parked) {
    attempt.depth = depth;
    worker.parked_depths.insert(depth);
    worker.parked_by_line.insert({line_number, depth});
    if (attempt.line != nullptr) attempt.line->parks = true;
  } else {
    worker.parked_depths.erase(worker.parked_depths.find(attempt.depth));
    worker.parked_by_line.erase(worker.parked_by_line.find({line_number, attempt.depth}));
  }
}

Attempt Scheduler::TakeAttempts(Worker& worker, AttemptId id, uint32_t count) {
  Attempt attempts = worker.attempts.Take(id, count);
  SetParked(worker, attempts, false, 0);
  Charge(worker, attempts, -1);
  if (const Line* line = attempts.line) {
    line->share->attempts -= count;
    for (const auto& [name, units] : line->lane->needs->resources) {
      worker.resources_in_use[name] -= uint64_t{units} * count;
    }
  }
  // An attempt with a time-out has an entry of its own.
  if (!worker.timeouts.empty()) worker.timeouts.erase(id);
  return attempts;
}

void Scheduler::AddRunTimes(Line& line, absl::Span<const uint64_t> run_nanos) {
  if (line.lane->needs->without_slot) return;
  int64_t estimate = line.run_nanos;
  int64_t uncounted = line.share->uncounted_nanos;
  for (const uint64_t sample : run_nanos) {
    const int64_t nanos = std::max<int64_t>(1, static_cast<int64_t>(sample));
    estimate = NextEstimate(estimate, nanos);
    uncounted += std::min(nanos, INT64_MAX - uncounted);
  }
  line.run_nanos = estimate;
  line.samples += std::ssize(run_nanos);
  line.share->uncounted_nanos = uncounted;
  MarkStale(*line.share);
}

void Scheduler::AddRunTime(Line& line, absl::Duration run_time) {
  AddRunTimes(line, {static_cast<uint64_t>(absl::ToInt64Nanoseconds(run_time))});
}

void Scheduler::Wake(Lane& lane) {
  if (!std::exchange(lane.woken, true)) woken_.push_back(&lane);
}

void Scheduler::MarkStale(Share& share) {
  if (!std::exchange(share.stale, true)) stale_.push_back(&share);
}

void Scheduler::Refresh() {
  for (Share* share : stale_) {
    Refresh(*share);
    if (share->groups == 0 && share->attempts == 0) Erase(*share);
  }
  stale_.clear();
}

void Scheduler::Refresh(Share& share) {
  share.stale = false;
  if (const int64_t nanos = std::exchange(share.uncounted_nanos, 0); nanos > 0) {
    const double age = absl::FDivDuration(context_.now - absl::UnixEpoch(), kUsageMemory);
    share.usage = AddLogarithms(share.usage, std::log(static_cast<double>(nanos)) + age);
  }
  for (const std::unique_ptr<Line>& line : share.lines) {
    Lane& lane = *line->lane;
    if (line->turn.has_value()) lane.turns.erase(*std::exchange(line->turn, std::nullopt));
    if (!line->runs.empty()) {
      const auto& [first, index] = *line->runs.begin();
      line->turn = {first.negated_priority,
                    share.load / kSlotWeight,
                    share.usage,
                    first.negated_depth,
                    first.negated_level,
                    first.group,
                    index,
                    line->number};
      lane.turns.emplace(*line->turn, line.get());
    } else if (std::exchange(line->has_homes, false)) {
      --lines_with_homes_;
    }
    if (lane.turns.empty()) lane.reserved = nullptr;
  }
}

void Scheduler::Erase(Share& share) {
  for (const std::unique_ptr<Line>& line : share.lines) {
    Lane* lane = line->lane;
    if (--lane->lines > 0) continue;
    for (Worker* worker : lane->workers) std::erase(worker->lanes, lane);
    if (lane->woken) std::erase(woken_, lane);
    caps_.Remove(*lane);
    lanes_.erase(lanes_.find(*lane->needs));
  }
  shares_.erase(shares_.find(share.root));
}

void Scheduler::CountIdle(Worker& worker) {
  const bool idle = worker.available() && worker.has_idle_slot() && worker.running_alone == 0;
  if (std::exchange(worker.counted_idle, idle) == idle) return;
  for (Lane* lane : worker.lanes) lane->idle_workers += idle ? 1 : -1;
}

std::vector<Worker*> Scheduler::TakeWokenWorkers() {
  std::vector<Worker*> workers;
  for (Lane* lane : woken_) {
    lane->woken = false;
    if (lane->workers.empty()) continue;
    // Tasks that come one at a time should spread over the workers too.
    const auto first =
        lane->workers.begin() + static_cast<ptrdiff_t>(lane->rotation++ % lane->workers.size());
    std::rotate_copy(lane->workers.begin(), first, lane->workers.end(),
                     std::back_inserter(workers));
  }
  woken_.clear();
  return workers;
}

std::vector<const Line*> Scheduler::WaitingLines(const Group& group) {
  std::vector<const Line*> lines;
  for (const std::unique_ptr<Line>& line : shares_.at(group.root_id()).lines) {
    if (Peek(*line, /*min_depth=*/0)) lines.push_back(line.get());
  }
  return lines;
}

}  // namespace towline::core
