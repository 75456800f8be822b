#include "server/core/attempts.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "common/text.h"
#include "common/time.h"
#include "server/core/validate.h"

namespace towline::core {
namespace {

// How long past a time-out the worker's own outcome, which has the task's output, is waited for.
constexpr absl::Duration kTimeoutSlack = absl::Seconds(1);

constexpr absl::Duration kLongestRoundTrip = absl::Milliseconds(100);

// A worker is paused after this many failures in a row, each quicker than kQuickFailure.
constexpr uint32_t kFailuresBeforePause = 10;
constexpr absl::Duration kQuickFailure = absl::Seconds(1);
constexpr absl::Duration kFirstPause = absl::Seconds(2);
constexpr uint32_t kMaxPauseDoublings = 5;

std::string TimeoutMessage(const v1::TaskOptions& options) {
  return absl::StrCat("timed out after ", absl::FormatDuration(FromProto(options.timeout())));
}

// A worker may give only the reasons that it can know.
v1::FailureReason ReasonOf(const v1::Outcome& outcome) {
  if (!outcome.has_failure()) return v1::FAILURE_REASON_UNSPECIFIED;
  const v1::FailureReason reason = outcome.failure().reason();
  return reason == v1::FAILURE_REASON_TIMED_OUT || reason == v1::FAILURE_REASON_INVALID_OUTPUT
             ? reason
             : v1::FAILURE_REASON_ERROR;
}

bool AwaitsChildren(Context& context, TaskKey task) {
  const Group* group = context.groups.Find(task.group);
  if (group == nullptr || !group->children.contains(task.index)) return false;
  const Group* children = context.groups.Find(group->children.at(task.index));
  return children != nullptr && children->unfinished() > 0;
}

void AddRoundTrip(Worker& worker, absl::Duration sample) {
  sample = std::clamp(sample, absl::ZeroDuration(), kLongestRoundTrip);
  worker.round_trip += (sample - worker.round_trip) / 8;
}

}  // namespace

Commit Attempts::Begin(Worker& worker, AttemptId id, const TaskHandle& task, Weight weight) {
  scheduler_.AddAttempt(worker, id,
                        {.task = task.key(),
                         .line = &scheduler_.LineOf(task),
                         .send_time = context_.now,
                         .weight = static_cast<int32_t>(weight),
                         .went_to_idle_slot = worker.has_idle_slot()});
  if (const v1::TaskOptions& options = task.spec().options; options.has_timeout()) {
    SetTimeout(worker, id, context_.now + FromProto(options.timeout()) + kTimeoutSlack);
  }
  return ledger_.Start(task, id, worker);
}

void Attempts::OnSent(Worker& worker, const v1::WorkResponse& message) {
  for (const v1::Batch& batch : message.batches()) {
    if (!batch.has_timeout()) continue;
    for (const v1::Assignment& task : batch.tasks()) {
      const auto attempt = worker.attempts.find(task.attempt_id());
      if (attempt == worker.attempts.end()) continue;
      attempt->second.send_time = context_.now;
      SetTimeout(worker, attempt->first, context_.now + FromProto(batch.timeout()) + kTimeoutSlack);
    }
  }
}

void Attempts::ReturnUnsent(Worker& worker) {
  for (const AttemptId id : worker.connection->outbox.UnsentAttempts()) Return(worker, id);
}

TaskHandle Attempts::CurrentTask(const Worker& worker, Iterator attempt) {
  const TaskHandle task = context_.groups.Find(attempt->second.task);
  const bool current = task && task->state == Task::State::kRunning &&
                       task->attempt == attempt->first && task->worker == worker.number;
  return current && !attempt->second.abandoned ? task : TaskHandle();
}

void Attempts::OnReport(Worker& worker, const v1::WorkRequest& report) {
  for (const AttemptId id : report.parked()) SetParked(worker, id, true);
  for (const AttemptId id : report.resumed()) SetParked(worker, id, false);

  size_t bytes = 0;
  for (const v1::Outcome& outcome : report.outcomes()) {
    OnOutcome(worker, outcome);
    const bool plain = !outcome.has_failure() && IsPlain(outcome.output());
    bytes += plain ? outcome.output().data().size() : outcome.ByteSizeLong();
  }
  // An outcome that was dropped as a repeat may repeat one that is not durable yet, so it waits
  // too.
  worker.connection->outbox.AddOutcomes(report.outcomes_size(), bytes, context_.journal.latest());

  for (const AttemptId id : report.returned()) Return(worker, id);
}

void Attempts::SetParked(Worker& worker, AttemptId id, bool parked) {
  const auto attempt = worker.attempts.find(id);
  if (attempt == worker.attempts.end()) return;
  const Group* group = context_.groups.Find(attempt->second.task.group);
  scheduler_.SetParked(worker, attempt->second, parked,
                       group == nullptr ? 0 : group->record.depth());
}

void Attempts::OnOutcome(Worker& worker, const v1::Outcome& outcome) {
  const auto attempt = worker.attempts.find(outcome.attempt_id());
  if (attempt == worker.attempts.end()) return;
  worker.backed_up = false;
  const TaskHandle task = CurrentTask(worker, attempt);
  const Attempt ended = attempt->second;
  scheduler_.RemoveAttempt(worker, attempt);
  if (!task) return;

  Ending ending{.output = outcome.has_output() ? &outcome.output() : nullptr,
                .reason = ReasonOf(outcome),
                .message = outcome.failure().message(),
                .stack_trace = outcome.failure().stack_trace(),
                .worker = worker.name,
                .run_time = outcome.has_run_time()
                                ? std::clamp(FromProto(outcome.run_time()), absl::ZeroDuration(),
                                             kLongestDuration)
                                : context_.now - ended.send_time};
  if (ended.went_to_idle_slot) {
    AddRoundTrip(worker, context_.now - ended.send_time - ending.run_time);
  }
  scheduler_.AddRunTime(*ended.line, ending.run_time);

  std::string verdict;
  absl::Status valid = Validate(outcome.output(), "the output", kMaxPacketBytes);
  if (outcome.output().has_blob() && !context_.blobs.Contains(outcome.output().blob())) {
    valid.Update(absl::NotFoundError("the output names a blob that the coordinator does not have"));
  }
  if (!valid.ok()) {
    ending.output = nullptr;
    ending.reason = v1::FAILURE_REASON_INVALID_OUTPUT;
    ending.message = valid.message();
  }
  const v1::TaskOptions& options = task.spec().options;
  if (options.has_timeout() && ending.reason != v1::FAILURE_REASON_TIMED_OUT &&
      ending.run_time > FromProto(options.timeout())) {
    ending.reason = v1::FAILURE_REASON_TIMED_OUT;
    ending.message = verdict = TimeoutMessage(options);
  }
  Judge(worker, *ended.line->lane, ending);
  ledger_.Report(task, ending);
}

// Pauses a worker that fails everything at once, as one with a missing library or a dead disk does.
// Being the quickest, it would otherwise take most of the tasks. Where the other workers fail too,
// it is the tasks that are at fault.
void Attempts::Judge(Worker& worker, const Lane& lane, const Ending& ending) {
  if (ending.reason == v1::FAILURE_REASON_UNSPECIFIED) {
    ++worker.succeeded;
    worker.quick_failures = 0;
    worker.pauses = 0;
    return;
  }
  ++worker.failed;
  // Calls on an instance say nothing of how it does with other tasks.
  if (lane.needs->pinned) return;
  const bool quick = ending.reason == v1::FAILURE_REASON_ERROR && ending.run_time < kQuickFailure;
  worker.quick_failures = quick ? worker.quick_failures + 1 : 0;
  if (worker.quick_failures < kFailuresBeforePause || worker.pause.pending()) return;

  const auto does_better = [](const Worker* other) {
    return other->available() && other->quick_failures == 0 &&
           (other->succeeded > 0 || !other->attempts.empty());
  };
  if (absl::c_none_of(lane.workers, does_better)) return;
  const absl::Duration pause = kFirstPause * (1 << std::min(worker.pauses++, kMaxPauseDoublings));
  worker.pause = context_.timers.At(
      context_.now + pause, [this, &worker] { context_.agenda.stirred.insert(worker.number); });
  worker.pause_cause = absl::StrCat(
      worker.quick_failures,
      " tasks in a row failed at once, the last with: ", ToUtf8(ending.message, kMaxNameBytes));
}

void Attempts::Return(Worker& worker, AttemptId id) {
  const auto attempt = worker.attempts.find(id);
  if (attempt == worker.attempts.end()) return;
  if (const TaskHandle task = CurrentTask(worker, attempt)) ledger_.Return(task);
  scheduler_.RemoveAttempt(worker, attempt);
}

void Attempts::Reconcile(Worker& worker, const v1::Hello& hello) {
  absl::flat_hash_set<AttemptId> claimed;
  for (const v1::Claim& claim : hello.claims()) claimed.insert(claim.attempt_id());

  std::vector<AttemptId> never_started;
  for (auto& [id, attempt] : worker.attempts) {
    scheduler_.SetParked(worker, attempt, false, 0);
    attempt.retracted = false;
    attempt.went_to_idle_slot = false;
    if (!claimed.contains(id)) {
      never_started.push_back(id);
    } else if (attempt.abandoned) {
      worker.connection->outbox.Cancel(id);
    }
  }
  for (const AttemptId id : never_started) Return(worker, id);

  for (const v1::Claim& claim : hello.claims()) {
    if (!worker.attempts.contains(claim.attempt_id())) Adopt(worker, claim);
  }
}

// Handles a claim that this core knows nothing of: one from before a restart, or a stale one.
void Attempts::Adopt(Worker& worker, const v1::Claim& claim) {
  const AttemptId id = claim.attempt_id();
  if (!context_.journal.WasIssued(id)) return worker.connection->outbox.Cancel(id);

  TaskHandle task = context_.groups.Find({claim.group_id(), claim.index()});
  if (task &&
      (task.group->record.released() || task.group->record.name_space() != worker.name_space)) {
    task = {};
  }
  if (task && (task->state == Task::State::kDelayed || task->state == Task::State::kReady) &&
      task.chunk->gate_open() && !task.spec().options.at_most_once() &&
      (!task.spec().pinned() || task.spec().pin_key == worker.pin_key)) {
    const records::History& history = task.group->HistoryOf(task.index);
    if (history.generation() == claim.generation() &&
        history.attempts() == claim.earlier_attempts()) {
      Begin(worker, id, task, kSlotWeight);
      worker.attempts.at(id).went_to_idle_slot = false;
      return;
    }
  }
  // Stale, but it has a slot and resources until the worker has stopped it.
  scheduler_.AddAttempt(worker, id,
                        {.line = task ? &scheduler_.LineOf(task) : nullptr,
                         .send_time = context_.now,
                         .abandoned = true});
  worker.connection->outbox.Cancel(id);
}

void Attempts::Cancel(Worker& worker, AttemptId id) {
  const auto attempt = worker.attempts.find(id);
  if (attempt == worker.attempts.end() || std::exchange(attempt->second.abandoned, true)) return;
  if (!worker.connection.has_value()) return;
  worker.connection->outbox.Cancel(id);
  context_.agenda.stirred.insert(worker.number);
}

void Attempts::WriteOff(Worker& worker, bool said_goodbye) {
  // A parked attempt can resume and kill the worker before that is reported. So with none active,
  // the suspects are those that have no children left to wait for.
  std::vector<AttemptId> suspects;
  for (const auto& [id, attempt] : worker.attempts) {
    if (worker.active() > 0 ? !attempt.parked : !AwaitsChildren(context_, attempt.task)) {
      suspects.push_back(id);
    }
  }
  while (!worker.attempts.empty()) {
    const auto attempt = worker.attempts.begin();
    if (const TaskHandle task = CurrentTask(worker, attempt)) {
      const bool alone = suspects.size() == 1 && suspects.front() == attempt->first;
      ledger_.Lose(task,
                   said_goodbye ? Ledger::Loss::kGoodbye
                   : alone      ? Ledger::Loss::kAlone
                                : Ledger::Loss::kShared,
                   worker.name);
    }
    scheduler_.RemoveAttempt(worker, attempt);
  }
}

void Attempts::SetTimeout(Worker& worker, AttemptId id, absl::Time time) {
  worker.timeouts[id] = context_.timers.At(time, [this, &worker, id] { OnTimeout(worker, id); });
}

void Attempts::OnTimeout(Worker& worker, AttemptId id) {
  const auto attempt = worker.attempts.find(id);
  const TaskHandle task = CurrentTask(worker, attempt);
  if (!task) return;
  // A worker that is away, or only just back, may hold an outcome that came in time. And the
  // attempt may still be waiting to be written.
  if (!worker.connection.has_value() ||
      worker.connection->start_time + kTimeoutSlack > context_.now ||
      absl::c_linear_search(worker.connection->outbox.UnsentAttempts(), id)) {
    return SetTimeout(worker, id, context_.now + kTimeoutSlack);
  }
  const std::string message = TimeoutMessage(task.spec().options);
  const absl::Duration run_time = context_.now - attempt->second.send_time;
  scheduler_.AddRunTime(*attempt->second.line, run_time);
  ++worker.failed;
  Cancel(worker, id);
  ledger_.Report(task, {.reason = v1::FAILURE_REASON_TIMED_OUT,
                        .message = message,
                        .worker = worker.name,
                        .run_time = run_time});
}

}  // namespace towline::core
