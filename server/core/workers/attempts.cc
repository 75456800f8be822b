#include "server/core/workers/attempts.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/time.h"
#include "server/core/validate/validate.h"

namespace towline::core {
namespace {

// How long past a time-out the worker's own outcome, which has the task's output, is waited for.
constexpr absl::Duration kTimeoutSlack = absl::Seconds(1);

constexpr absl::Duration kLongestRoundTrip = absl::Milliseconds(100);
constexpr uint64_t kLongestRunNanos = uint64_t{100} * 365 * 24 * 3600 * 1'000'000'000;

std::string TimeoutMessage(const v1::TaskOptions& options) {
  return absl::StrCat("timed out after ", absl::FormatDuration(FromProto(options.timeout())));
}

// A worker may give only the reasons that it can know.
v1::FailureReason ReasonOf(const v1::Failure& failure) {
  const v1::FailureReason reason = failure.reason();
  return reason == v1::FAILURE_REASON_TIMED_OUT || reason == v1::FAILURE_REASON_INVALID_OUTPUT
             ? reason
             : v1::FAILURE_REASON_ERROR;
}

bool IsCurrent(const Task& task, const Worker& worker, AttemptId id) {
  return task.state == Task::State::kRunning && task.attempt == id && task.worker == worker.number;
}

std::vector<AttemptId> IdsOf(const AttemptTable& attempts) {
  std::vector<AttemptId> ids;
  attempts.ForEach([&ids](const Attempt& attempt) {
    ids.push_back(attempt.id);
    return true;
  });
  return ids;
}

bool AwaitsChildren(GroupTable& groups, TaskKey task) {
  const Group* group = groups.Find(task.group);
  if (group == nullptr || !group->children.contains(task.index)) return false;
  const Group* children = groups.Find(group->children.at(task.index));
  return children != nullptr && children->unfinished() > 0;
}

void AddRoundTrip(Worker& worker, Lane& lane, absl::Duration sample, absl::Time now) {
  sample = std::clamp(sample, absl::ZeroDuration(), kLongestRoundTrip);
  if (sample > worker.horizon() / 2 && (sample >= lane.lag || now >= lane.lag_until)) {
    lane.lag = sample;
    lane.lag_until = now + sample;
  }
  const bool first = worker.succeeded + worker.failed == 0;
  worker.round_trip += (sample - worker.round_trip) / (first ? 1 : 8);
}

}  // namespace

Commit Attempts::Begin(Worker& worker, AttemptId id, const TaskHandle& first, Weight weight,
                       uint32_t count) {
  const bool takes_slot = !first.spec().options.without_slot();
  const Attempt attempts{.id = id,
                         .task = first.key(),
                         .count = count,
                         .weight = static_cast<int32_t>(weight),
                         .line = &scheduler_.LineOf(first),
                         .send_time = context_.now,
                         .went_to_idle_slot = takes_slot && worker.has_idle_slot()};
  scheduler_.AddAttempts(worker, attempts);
  if (takes_slot && !first.spec().pinned()) trials_.OnBegun(worker, id, count);
  if (const v1::TaskOptions& options = first.spec().options; options.has_timeout()) {
    SetTimeout(worker, id, context_.now + FromProto(options.timeout()) + kTimeoutSlack);
  }
  return lifecycle_.Start(first, {id, count, worker.number, worker.row});
}

void Attempts::OnSent(Worker& worker, const v1::WorkResponse& message) {
  for (const v1::Batch& batch : message.batches()) {
    if (!batch.has_timeout()) continue;
    for (const v1::Assignment& task : batch.tasks()) {
      Attempt* attempt = worker.attempts.SingleOut(task.attempt_id());
      if (attempt == nullptr) continue;
      attempt->send_time = context_.now;
      SetTimeout(worker, attempt->id, context_.now + FromProto(batch.timeout()) + kTimeoutSlack);
    }
  }
}

void Attempts::ReturnUnsent(Worker& worker) {
  for (const AttemptId id : worker.connection->outbox.UnsentAttempts()) Return(worker, id);
}

TaskHandle Attempts::CurrentTask(const Worker& worker, const Attempt& entry, AttemptId id) {
  if (entry.abandoned) return {};
  const TaskHandle task = groups_.Find({entry.task.group, entry.task.index + (id - entry.id)});
  return task && IsCurrent(*task, worker, id) ? task : TaskHandle();
}

void Attempts::OnReport(Worker& worker, const v1::WorkRequest& report) {
  for (const AttemptId id : report.parked()) SetParked(worker, id, true);
  for (const AttemptId id : report.resumed()) SetParked(worker, id, false);

  const v1::PackedOutcomes& packed = report.packed_outcomes();
  OnSuccesses(worker, Successes(packed));
  size_t bytes = packed.outputs().data().size();
  for (const v1::Outcome& outcome : report.outcomes()) {
    OnOutcome(worker,
              {.id = outcome.attempt_id(),
               .output = outcome.has_output() ? &outcome.output() : nullptr,
               .failure = outcome.has_failure() ? &outcome.failure() : nullptr,
               .run_time = outcome.has_run_time() ? std::optional(FromProto(outcome.run_time()))
                                                  : std::nullopt});
    const bool plain = !outcome.has_failure() && IsPlain(outcome.output());
    bytes += plain ? outcome.output().data().size() : outcome.ByteSizeLong();
    // The worker leases a blob until it hears of this.
    if (outcome.output().has_blob()) bytes += kMaxAckLagBytes;
  }
  // An outcome that was dropped as a repeat may repeat one that is not durable yet, so it waits
  // too.
  worker.connection->outbox.AddOutcomes(packed.attempt_ids_size() + report.outcomes_size(), bytes,
                                        context_.journal.latest());

  for (const AttemptId id : report.returned()) Return(worker, id);
}

void Attempts::SetParked(Worker& worker, AttemptId id, bool parked) {
  Attempt* attempt = worker.attempts.SingleOut(id);
  if (attempt == nullptr) return;
  const Group* group = groups_.Find(attempt->task.group);
  scheduler_.SetParked(worker, *attempt, parked, group == nullptr ? 0 : group->record.depth());
}

// The last of each run goes the way of any outcome, and so has all the consequences of the run.
void Attempts::OnSuccesses(Worker& worker, Successes successes) {
  v1::Packet output;
  if (const absl::string_view type = successes.outputs.type(); !type.empty()) {
    output.set_type(type.data(), type.size());
  }
  while (!successes.ids.empty()) {
    SucceedInBulk(worker, successes);
    const Outcome outcome{
        .id = successes.ids.front(),
        .output = &output,
        .run_time = absl::Nanoseconds(std::min(successes.run_nanos.front(), kLongestRunNanos))};
    const absl::string_view data = successes.outputs.Next();
    successes.Skip(1);
    output.set_data(data.data(), data.size());
    OnOutcome(worker, outcome);
  }
}

// Takes all but the last of the next successes that are of current attempts in one entry.
void Attempts::SucceedInBulk(Worker& worker, Successes& successes) {
  const absl::Span<const AttemptId> ids = successes.ids;
  const AttemptId id = ids.front();
  const Attempt* entry = ids.size() > 1 && ids[1] == id + 1 ? worker.attempts.Find(id) : nullptr;
  const TaskHandle first = entry == nullptr ? TaskHandle() : CurrentTask(worker, *entry, id);
  if (!first || !Lifecycle::CanSucceedInBulk(first)) return;

  uint32_t run = 0;
  PackReader outputs = successes.outputs;
  for (const Task& task : first.Span(std::min<size_t>(ids.size(), entry->end_id() - id))) {
    if (ids[run] != id + run || !IsCurrent(task, worker, ids[run]) ||
        outputs.Next().size() > kMaxPackedBytes || successes.run_nanos[run] > kLongestRunNanos) {
      break;
    }
    ++run;
  }
  if (run < 2) return;
  const Attempt ended = scheduler_.TakeAttempts(worker, id, run - 1);
  scheduler_.AddRunTimes(*ended.line, successes.run_nanos.first(ended.count));
  worker.succeeded += ended.count;
  lifecycle_.Succeed(first, ended.count, successes, worker.name);
}

void Attempts::OnOutcome(Worker& worker, const Outcome& outcome) {
  if (worker.attempts.Find(outcome.id) == nullptr) return;
  worker.backed_up = false;
  const Attempt ended = scheduler_.TakeAttempts(worker, outcome.id, 1);
  const TaskHandle task = CurrentTask(worker, ended, outcome.id);
  if (!task) return;
  // Only a worker that is leaving may say so, or a task could go round for ever.
  if (outcome.failure != nullptr && outcome.failure->reason() == v1::FAILURE_REASON_WORKER_LOST &&
      worker.connection->draining) {
    return lifecycle_.Lose(task, Lifecycle::Loss::kGoodbye, worker.name);
  }

  Ending ending{.output = outcome.output,
                .worker = worker.name,
                .run_time = std::clamp(outcome.run_time.value_or(context_.now - ended.send_time),
                                       absl::ZeroDuration(), kLongestDuration)};
  if (outcome.failure != nullptr) {
    ending.reason = ReasonOf(*outcome.failure);
    ending.message = outcome.failure->message();
    ending.stack_trace = outcome.failure->stack_trace();
  }
  if (ended.went_to_idle_slot) {
    AddRoundTrip(worker, *ended.line->lane, context_.now - ended.send_time - ending.run_time,
                 context_.now);
  }
  scheduler_.AddRunTime(*ended.line, ending.run_time);

  std::string verdict;
  const absl::Status valid = outcome.output == nullptr ? absl::OkStatus() : Check(*outcome.output);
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
  ++(ending.reason == v1::FAILURE_REASON_UNSPECIFIED ? worker.succeeded : worker.failed);
  trials_.OnEnded(worker, ended, ending);
  lifecycle_.Report(task, ending);
}

absl::Status Attempts::Check(const v1::Packet& output) const {
  TOWLINE_RETURN_IF_ERROR(Validate(output, "the output", kMaxPacketBytes));
  return context_.blobs.CheckPresent(output);
}

void Attempts::Return(Worker& worker, AttemptId id) {
  const Attempt* entry = worker.attempts.Find(id);
  if (entry == nullptr) return;
  if (const TaskHandle task = CurrentTask(worker, *entry, id)) lifecycle_.Return(task);
  scheduler_.TakeAttempts(worker, id, 1);
}

void Attempts::Reconcile(Worker& worker, const v1::Hello& hello) {
  absl::flat_hash_set<AttemptId> claimed;
  for (const v1::Claim& claim : hello.claims()) claimed.insert(claim.attempt_id());

  for (const AttemptId id : IdsOf(worker.attempts)) {
    if (!claimed.contains(id)) {
      Return(worker, id);  // It was never started.
      continue;
    }
    Attempt& attempt = *worker.attempts.SingleOut(id);
    scheduler_.SetParked(worker, attempt, false, 0);
    attempt.retracted = false;
    attempt.went_to_idle_slot = false;
    if (attempt.abandoned) worker.connection->outbox.Cancel(id);
  }
  for (const v1::Claim& claim : hello.claims()) {
    if (worker.attempts.Find(claim.attempt_id()) == nullptr) Adopt(worker, claim);
  }
}

// Handles a claim that this core knows nothing of: one from before a restart, or a stale one.
void Attempts::Adopt(Worker& worker, const v1::Claim& claim) {
  const AttemptId id = claim.attempt_id();
  if (!context_.journal.WasIssued(id)) return worker.connection->outbox.Cancel(id);

  const TaskHandle task = groups_.Find(worker.name_space, {claim.group_id(), claim.index()});
  if (task && (task->state == Task::State::kDelayed || task->state == Task::State::kReady) &&
      task.chunk->gate_open() && !task.spec().options.at_most_once() &&
      (!task.spec().pinned() || task.spec().pin_key == worker.pin_key)) {
    const records::History& history = task.group->HistoryOf(task.index);
    if (history.generation() == claim.generation() &&
        history.attempts() == claim.earlier_attempts()) {
      Begin(worker, id, task, kSlotWeight);
      worker.attempts.SingleOut(id)->went_to_idle_slot = false;
      worker.top_priority = std::max(worker.top_priority, task.priority());
      return;
    }
  }
  // Stale, but it has a slot and resources until the worker has stopped it.
  scheduler_.AddAttempts(worker, {.id = id,
                                  .line = task ? &scheduler_.LineOf(task) : nullptr,
                                  .send_time = context_.now,
                                  .abandoned = true});
  worker.connection->outbox.Cancel(id);
}

void Attempts::Cancel(Worker& worker, AttemptId id) {
  Attempt* attempt = worker.attempts.SingleOut(id);
  if (attempt == nullptr || std::exchange(attempt->abandoned, true)) return;
  if (!worker.connection.has_value()) return;
  worker.connection->outbox.Cancel(id);
  workers_.Stir(worker);
}

void Attempts::WriteOff(Worker& worker, bool said_goodbye) {
  // A parked attempt can resume and kill the worker before that is reported. So with none active,
  // the suspects are those that have no children left to wait for.
  std::vector<AttemptId> suspects;
  worker.attempts.ForEach([&](const Attempt& attempt) {
    if (IsWithoutSlot(attempt)) return true;
    if (worker.active() > 0 ? !attempt.parked : !AwaitsChildren(groups_, attempt.task)) {
      suspects.push_back(attempt.id);
    }
    return true;
  });
  for (const AttemptId id : IdsOf(worker.attempts)) {
    if (const TaskHandle task = CurrentTask(worker, *worker.attempts.Find(id), id)) {
      // One without a slot is never tried alone, so only its budget can stop it if it is the cause.
      const bool alone =
          task.spec().options.without_slot() || (suspects.size() == 1 && suspects.front() == id);
      lifecycle_.Lose(task,
                      said_goodbye ? Lifecycle::Loss::kGoodbye
                      : alone      ? Lifecycle::Loss::kAlone
                                   : Lifecycle::Loss::kShared,
                      worker.name);
    }
    scheduler_.TakeAttempts(worker, id, 1);
  }
}

void Attempts::SetTimeout(Worker& worker, AttemptId id, absl::Time time) {
  worker.timeouts[id] = context_.timers.At(time, [this, &worker, id] { OnTimeout(worker, id); });
}

void Attempts::OnTimeout(Worker& worker, AttemptId id) {
  const Attempt& attempt = *worker.attempts.Find(id);
  const TaskHandle task = CurrentTask(worker, attempt, id);
  if (!task) return;
  // A worker that is away, or only just back, may hold an outcome that came in time. And the
  // attempt may still be waiting to be written.
  if (!worker.connection.has_value() ||
      worker.connection->start_time + kTimeoutSlack > context_.now ||
      absl::c_linear_search(worker.connection->outbox.UnsentAttempts(), id)) {
    return SetTimeout(worker, id, context_.now + kTimeoutSlack);
  }
  const std::string message = TimeoutMessage(task.spec().options);
  const absl::Duration run_time = context_.now - attempt.send_time;
  scheduler_.AddRunTime(*attempt.line, run_time);
  ++worker.failed;
  Cancel(worker, id);
  lifecycle_.Report(task, {.reason = v1::FAILURE_REASON_TIMED_OUT,
                           .message = message,
                           .worker = worker.name,
                           .run_time = run_time});
}

}  // namespace towline::core
