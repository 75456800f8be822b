#include "server/core/workers/trials.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numbers>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "common/text.h"

namespace towline::core {
namespace {

using Stage = Trial::Stage;

// A trial begins after this many failures in a row, each quicker than kQuickFailure.
constexpr uint32_t kFailuresBeforeTrial = 10;
constexpr absl::Duration kQuickFailure = absl::Seconds(1);
constexpr uint32_t kSamples = 5;

// How far from the place that was drawn a sample is looked for.
constexpr uint64_t kSampleReach = 64;

// How often a worker that waits for the outcomes of others is judged again.
constexpr absl::Duration kJudgingPeriod = absl::Milliseconds(100);

constexpr absl::Duration kFirstPause = absl::Seconds(2);
constexpr uint32_t kMaxPauseDoublings = 5;

// What another worker shows about the tasks of a group, from the least to the most.
enum class Evidence : uint8_t { kNone, kNotYet, kTheyRun };

Evidence EvidenceOf(const Worker& other, GroupId group, absl::Time now) {
  if (other.connection->draining || other.trial.stage >= Stage::kFailed) return Evidence::kNone;
  if (other.last_success_group == group && other.quick_failures == 0) return Evidence::kTheyRun;
  Evidence evidence = Evidence::kNone;
  // Those after these have only been waiting for a slot.
  size_t started = other.slots + other.parked_depths.size();
  other.attempts.ForEach([&](const Attempt& attempt) {
    if (IsWithoutSlot(attempt)) return true;
    if (attempt.task.group != group) return --started > 0;
    evidence = now - attempt.send_time >= kQuickFailure ? Evidence::kTheyRun : Evidence::kNotYet;
    return false;
  });
  return evidence;
}

}  // namespace

void Trials::OnBegun(Worker& worker, AttemptId id, uint32_t count) {
  Trial& trial = worker.trial;
  if (!trial.wants_sample()) return;
  for (; count > 0 && trial.samples_left > 0; --count, --trial.samples_left) {
    trial.open_samples.push_back(id++);
    ++trial.draws;
  }
  trial.timer = context_.timers.At(context_.now + kQuickFailure, [this, &worker] {
    if (!worker.trial.open_samples.empty()) Acquit(worker);
  });
}

void Trials::OnEnded(Worker& worker, const Attempt& attempt, const Ending& ending) {
  if (IsWithoutSlot(attempt)) return;
  const Lane& lane = *attempt.line->lane;
  const GroupId group = attempt.task.group;
  const bool succeeded = ending.reason == v1::FAILURE_REASON_UNSPECIFIED;
  if (succeeded) {
    worker.pauses = 0;
    worker.last_success_group = group;
  }
  // A failed call on an instance says nothing of how its worker does with other tasks.
  if (!succeeded && lane.needs->pinned) return;
  if (ending.reason != v1::FAILURE_REASON_ERROR || ending.run_time >= kQuickFailure) {
    return Acquit(worker);
  }
  if (++worker.quick_failures < kFailuresBeforeTrial) return;

  Trial& trial = worker.trial;
  if (trial.stage == Stage::kSampling) {
    if (std::erase(trial.open_samples, attempt.id) == 0) return;
    if (trial.samples_left > 0 || !trial.open_samples.empty()) return;
    trial.lane = &lane;
    trial.group = group;
    worker.pause_cause = absl::StrCat(
        worker.quick_failures,
        " tasks in a row failed at once, the last with: ", ToUtf8(ending.message, kMaxNameBytes));
    return Judge(worker);
  }
  if (trial.stage == Stage::kFailed) return;

  // With nobody to do better, a trial would only disturb the order of the tasks.
  const auto may_do_better = [&](const Worker* other) {
    return other != &worker && (trial.stage == Stage::kNone
                                    ? !other->connection->draining
                                    : EvidenceOf(*other, group, context_.now) != Evidence::kNone);
  };
  if (absl::c_none_of(lane.workers, may_do_better)) return;
  Enter(worker, Stage::kSampling);
  trial.samples_left = kSamples;
}

// For a worker that has failed all its samples.
void Trials::Judge(Worker& worker) {
  Enter(worker, Stage::kFailed);
  // Its lane may have gone since, or it may have left that with its stream.
  const Lane* lane = worker.trial.lane;
  if (!absl::c_linear_search(worker.lanes, lane)) return Enter(worker, Stage::kExcused);

  Evidence best = Evidence::kNone;
  for (const Worker* other : lane->workers) {
    best = std::max(best, EvidenceOf(*other, worker.trial.group, context_.now));
  }
  if (best == Evidence::kTheyRun) return Pause(worker);
  if (best == Evidence::kNotYet) {
    worker.trial.timer =
        context_.timers.At(context_.now + kJudgingPeriod, [this, &worker] { Judge(worker); });
    return;
  }
  // Nobody does better with this group, which also speaks for those that were judged by it before.
  for (Worker* other : lane->workers) {
    if (other->trial.stage == Stage::kFailed && other->trial.group == worker.trial.group) {
      Enter(*other, Stage::kExcused);
    }
  }
}

void Trials::Pause(Worker& worker) {
  const absl::Duration pause = kFirstPause * (1 << std::min(worker.pauses++, kMaxPauseDoublings));
  worker.pause = context_.timers.At(context_.now + pause, [this, &worker] {
    Enter(worker, Stage::kSampling);
    worker.trial.samples_left = 1;
  });
}

void Trials::Acquit(Worker& worker) {
  worker.quick_failures = 0;
  if (worker.trial.stage != Stage::kNone) Enter(worker, Stage::kNone);
}

void Trials::Enter(Worker& worker, Stage stage) {
  worker.trial.stage = stage;
  worker.trial.samples_left = 0;
  worker.trial.open_samples.clear();
  worker.trial.timer.Cancel();
  worker.pause.Cancel();
  workers_.Stir(worker);
}

TaskHandle DrawSample(Scheduler& scheduler, const Worker& worker, const TaskHandle& head) {
  const Line& line = scheduler.LineOf(head);
  const auto last_run = std::prev(line.runs.upper_bound(RunKey::Of(head, UINT64_MAX)));
  const uint64_t span = last_run->first.end_index - head.index;

  // The fractions of successive multiples of the golden ratio lie far apart.
  const double fraction = std::fmod(static_cast<double>(worker.trial.draws) * std::numbers::phi, 1);
  const auto place = static_cast<uint64_t>(fraction * static_cast<double>(span));
  for (uint64_t step = 0; step < std::min(place, kSampleReach); ++step) {
    const TaskHandle task = head.group->Find(head.index + place - step);
    if (task && task->state == Task::State::kReady && task.priority() == head.priority() &&
        &scheduler.LineOf(task) == &line) {
      return task;
    }
  }
  return head;
}

}  // namespace towline::core
