#include "cli/named_group.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "cli/records.h"
#include "cli/signals.h"
#include "cli/task_items.h"
#include "cli/terminal.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/time.h"

namespace towline::cli {
namespace {

constexpr uint64_t kStatesPerCall = 16384;
constexpr size_t kRevivalBytes = 8 * kMiB;

// An input with files can be as large as a packet.
constexpr size_t kInputsPerCall = 1024;
constexpr size_t kInputsWithFilesPerCall = 16;

bool SameOptions(const v1::TaskOptions& a, const v1::TaskOptions& b) {
  const auto sorted = [](const auto& map) { return std::map(map.begin(), map.end()); };
  return a.retries() == b.retries() && FromProto(a.timeout()) == FromProto(b.timeout()) &&
         a.at_most_once() == b.at_most_once() && a.priority() == b.priority() &&
         sorted(a.required_labels()) == sorted(b.required_labels()) &&
         sorted(a.resources()) == sorted(b.resources());
}

// Completes "the group was made ...", for jobs with different digests.
std::string Difference(const JobSpec& old, const JobSpec& now) {
  const v1::Command& was = old.command();
  const v1::Command& is = now.command();
  if (DescribeJob(old) != DescribeJob(now)) return "with another command: " + DescribeJob(old);
  if (was.folder() != is.folder() || was.strict_folder() != is.strict_folder()) {
    return absl::StrCat("to run in ", was.folder(), was.strict_folder() ? " by --workdir" : "");
  }
  if (!std::ranges::equal(was.environment(), is.environment())) return "with another --env";
  if (!std::ranges::equal(was.returns(), is.returns())) return "with another --return";
  if (!std::ranges::equal(old.send(), now.send())) return "with another --send";
  if (old.has_fields() != now.has_fields()) return old.has_fields() ? "of records" : "of lines";
  return "before a file of --send was changed";
}

absl::Status Refuse(const v1::GroupInfo& group, absl::string_view how, bool correctable) {
  return absl::InvalidArgumentError(
      absl::StrCat("the group `", group.name(), "` was made ", how, "; give ",
                   correctable ? "--retry-failed to correct what has not succeeded, " : "",
                   "--fresh to start over, or another --group"));
}

}  // namespace

NamedGroup::NamedGroup(Client& client, Job& job, v1::GroupInfo info)
    : client_(client), job_(job), info_(std::move(info)) {}

absl::StatusOr<NamedGroup> NamedGroup::Open(Client& client, const std::string& name, Mode mode,
                                            Job& job, const SubmitOptions& options) {
  const GroupRef named = ParseGroup(name);
  if (mode == Mode::kFresh) {
    const absl::Status released = client.Release(named);
    if (!absl::IsNotFound(released)) TOWLINE_RETURN_IF_ERROR(released);
  }
  TOWLINE_RETURN_IF_ERROR(
      client.Enqueue(named, job.spec().handler(), std::vector<std::string>(), options).status());
  TOWLINE_ASSIGN_OR_RETURN(v1::GroupInfo info, client.GetGroup(named));
  NamedGroup group(client, job, std::move(info));
  TOWLINE_RETURN_IF_ERROR(group.Adopt(mode));
  return group;
}

absl::Status NamedGroup::Adopt(Mode mode) {
  const std::string& note = job_.options().note;
  if (info_.counts().total() == 0) {
    if (info_.note() == note) return absl::OkStatus();
    return client_.Retry(ref(), {}, RetryOptions{.note = note}).status();
  }
  const std::optional<JobSpec> old = ReadNote(info_);
  if (!old.has_value()) return Refuse(info_, "by something other than `map`", false);
  const bool same_handler = old->handler() == job_.spec().handler();
  if (mode == Mode::kRetryFailed && same_handler) return CorrectUnfinished(*old);
  if (old->digest() != job_.spec().digest()) {
    return Refuse(info_, Difference(*old, job_.spec()), same_handler);
  }
  if (!SameOptions(old->options(), job_.spec().options())) {
    Note("only new items get the changed options; for the others, add --retry-failed");
  }
  return absl::OkStatus();
}

absl::Status NamedGroup::CorrectUnfinished(const JobSpec& old) {
  const bool new_work = old.digest() != job_.spec().digest();
  const bool new_options = !SameOptions(old.options(), job_.spec().options());
  // A task that runs is not ended for the sake of its options: it may be hours into good work.
  const auto outdated = [&](const v1::TaskInfo& task) {
    return new_work || (new_options && task.state() == v1::TASK_STATE_WAITING);
  };
  same_send_ = std::ranges::equal(old.send(), job_.spec().send());
  const bool any_may_change = new_work || new_options || !job_.spec().send().empty();

  if (new_work && job_.command() != nullptr) {
    // A mistyped field must not become the group's command.
    TOWLINE_ASSIGN_OR_RETURN(const std::optional<CommandItem> first,
                             ItemFinder(client_, info_.id()).Find(0));
    TOWLINE_RETURN_IF_ERROR(
        DescribeCommand(job_.spec().command(), {first.value_or(CommandItem())}).status());
  }

  std::optional<uint64_t> not_failed;
  Revival revival = {.unfinished = true};
  for (uint64_t first = 0; first < info_.counts().total(); first += kStatesPerCall) {
    TaskQuery query;
    query.indices.resize(std::min(kStatesPerCall, info_.counts().total() - first));
    std::iota(query.indices.begin(), query.indices.end(), first);
    TOWLINE_ASSIGN_OR_RETURN(const std::vector<v1::TaskInfo> tasks, client_.GetTasks(ref(), query));
    std::vector<uint64_t> unfinished;
    for (const v1::TaskInfo& task : tasks) {
      if (task.state() == v1::TASK_STATE_FAILED || task.state() == v1::TASK_STATE_CANCELLED) {
        failed_.insert(task.index());
        continue;
      }
      not_failed = task.index();
      // To restart a task that runs would be to start it twice.
      const bool must_stay = old.options().at_most_once() && task.state() == v1::TASK_STATE_RUNNING;
      if (IsUnfinished(task) && any_may_change && !must_stay) unfinished.push_back(task.index());
    }
    TOWLINE_RETURN_IF_ERROR(Rework(unfinished, revival, outdated));
  }
  if (corrected_ > 0) Note("corrected " + Count(corrected_, "unfinished task"));

  // The note changes last, so that after a crash the next run corrects the rest. Retry is the call
  // for that, and with no index it would revive every failure. If all have failed, Send does it.
  if (!not_failed.has_value()) return absl::OkStatus();
  const SubmitOptions& options = job_.options();
  return client_.Retry(ref(), {*not_failed}, {options.shared, options, {}, options.note}).status();
}

absl::Status NamedGroup::ReviveAll() {
  Revival revival;
  return Rework({failed_.begin(), failed_.end()}, revival, [](const auto&) { return true; });
}

absl::Status NamedGroup::Rework(
    const std::vector<uint64_t>& indices, Revival& revival,
    absl::FunctionRef<bool(const v1::TaskInfo&)> even_if_input_is_same) {
  const size_t step = job_.spec().send().empty() ? kInputsPerCall : kInputsWithFilesPerCall;
  for (size_t first = 0; first < indices.size(); first += step) {
    TOWLINE_RETURN_IF_ERROR(CheckSignal());
    const auto part = absl::MakeConstSpan(indices).subspan(first, step);
    TOWLINE_ASSIGN_OR_RETURN(const std::vector<v1::TaskInfo> tasks,
                             client_.GetTasks(ref(), {.indices = {part.begin(), part.end()},
                                                      .with_input = true,
                                                      .leave_blobs = true}));
    for (const v1::TaskInfo& task : tasks) {
      if (task.input().type() == kSubmittedCommandType) continue;  // It has a command of its own.
      TOWLINE_ASSIGN_OR_RETURN(Packet input, RemakeInput(task));
      const bool same = input.data() == task.input().data() &&
                        input.blob().sha256() == task.input().blob().sha256();
      if (same && !even_if_input_is_same(task)) continue;
      TOWLINE_RETURN_IF_ERROR(Add(revival, task.index(), std::move(input)));
    }
  }
  return Send(revival);
}

absl::StatusOr<Packet> NamedGroup::RemakeInput(const v1::TaskInfo& task) {
  if (job_.command() == nullptr) return task.input();
  TOWLINE_ASSIGN_OR_RETURN(const CommandItem item, ReadItem(task.input(), client_.blobs()));
  absl::StatusOr<Input> input = job_.MakeInput(item, task.index(), client_.blobs());
  if (input.ok()) return std::move(input->packet());
  // If the command suits the item, one of its files is gone, and the task keeps its copies.
  const bool file_is_gone = same_send_ && !job_.spec().send().empty() &&
                            absl::IsInvalidArgument(input.status()) &&
                            DescribeCommand(job_.spec().command(), {item, task.index()}).ok();
  if (file_is_gone) return task.input();
  return WithContext(input.status(), NameTask(task.index(), &item));
}

absl::Status NamedGroup::Add(Revival& revival, uint64_t index, Packet input) {
  revival.indices.push_back(index);
  revival.bytes += input.data().size() + kBatchItemBytes;
  // A blob that no task names is soon deleted.
  const bool urgent = input.has_blob();
  revival.inputs.push_back(std::move(input));
  return urgent || revival.bytes >= kRevivalBytes ? Send(revival) : absl::OkStatus();
}

absl::Status NamedGroup::Send(Revival& revival) {
  Revival sent = std::exchange(revival, {.unfinished = revival.unfinished});
  if (sent.indices.empty()) return absl::OkStatus();
  RetryOptions corrections = {job_.options().shared, job_.options(), std::move(sent.inputs)};
  if (sent.unfinished) {
    TOWLINE_RETURN_IF_ERROR(client_.Cancel(ref(), sent.indices).status());
  } else {
    corrections.note = job_.options().note;
  }
  TOWLINE_ASSIGN_OR_RETURN(const uint64_t count, client_.Retry(ref(), sent.indices, corrections));
  (sent.unfinished ? corrected_ : revived_) += count;
  return absl::OkStatus();
}

absl::Status NamedGroup::Admit(std::vector<CommandItem>& batch, Sink sink) {
  TaskQuery query;
  for (const CommandItem& item : batch) query.keys.push_back(keys_.Next(ItemIdentity(item)));
  const uint64_t first_position = std::exchange(position_, position_ + batch.size());

  // Looking first saves reading and sending the files of tasks that exist.
  std::vector<v1::TaskInfo> tasks;
  if (!failed_.empty() || (info_.counts().total() > 0 && !job_.spec().send().empty())) {
    TOWLINE_ASSIGN_OR_RETURN(tasks, client_.GetTasks(ref(), query));
  }
  const auto exists = [&tasks](size_t i) {
    return i < tasks.size() && tasks[i].state() != v1::TASK_STATE_UNSPECIFIED;
  };

  std::vector<uint64_t> failed;
  for (size_t i = 0; i < tasks.size(); ++i) {
    if (exists(i) && failed_.erase(tasks[i].index()) > 0) failed.push_back(tasks[i].index());
  }
  Revival revival;
  TOWLINE_RETURN_IF_ERROR(Rework(failed, revival, [](const auto&) { return true; }));

  for (size_t i = 0; i < batch.size(); ++i) {
    TOWLINE_RETURN_IF_ERROR(job_.ClaimReturns(batch[i], first_position + i));
    TOWLINE_ASSIGN_OR_RETURN(
        Input input, exists(i) ? absl::StatusOr<Input>(batch[i].text)
                               : job_.MakeInput(batch[i], first_position + i, client_.blobs()));
    TOWLINE_RETURN_IF_ERROR(sink(batch[i], std::move(input), query.keys[i]));
  }
  return absl::OkStatus();
}

}  // namespace towline::cli
