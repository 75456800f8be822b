#include "cli/pipeline/stalls.h"

#include <optional>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "common/status.h"

namespace towline::spec {
namespace {

constexpr absl::Duration kStall = absl::Seconds(3);
constexpr absl::Duration kInterval = absl::Seconds(1);
constexpr absl::Duration kTimeout = absl::Milliseconds(500);

// How long a run that is ending waits for a sign of the coordinator.
constexpr absl::Duration kLastAnswerTime = absl::Seconds(3);

bool IsSilence(const absl::Status& status) {
  return absl::IsDeadlineExceeded(status) || absl::IsUnavailable(status);
}

// Writers put batches, for which a queue can have too little room before it has none.
bool IsCrowded(const v1::QueueInfo& queue) {
  return !queue.closed() && !queue.options().drop_oldest() &&
         (2 * queue.waiting() >= queue.options().max_items() ||
          2 * queue.waiting_bytes() >= queue.options().max_bytes());
}

}  // namespace

void Stalls::Observe(absl::Time now, const std::vector<pipeline::ModuleStats>& stats,
                     const std::vector<std::unique_ptr<TaskStep>>& steps) {
  if (now < next_look_) return;
  stages_.resize(stats.size(), {.since = now});
  const bool all_idle = absl::c_all_of(steps, [](const auto& s) { return s->unfinished() == 0; });
  for (size_t place = 0; place < stats.size(); ++place) {
    Progress& stage = stages_[place];
    if (stats[place].passes != stage.passes) stage = {stats[place].passes, now};
    if (now - stage.since < kStall) continue;

    const absl::Time deadline = absl::Now() + kTimeout;
    const absl::StatusOr<std::string> reason =
        steps[place]->unfinished() > 0 ? ExplainTasks(*steps[place], deadline)
                                       : ExplainQueues(graph_.stages[place], all_idle, deadline);
    // An error that lasts also ends the run, which reports it.
    if (IsSilence(reason.status())) {
      if (!std::exchange(told_of_outage_, true)) {
        console_.OnNote("the coordinator does not answer; waiting");
      }
      break;
    }
    if (!reason.ok() || reason->empty()) continue;
    if (std::exchange(stage.told, *reason) != *reason) {
      console_.OnNote(absl::StrCat("stage `", stats[place].name, "` waits: ", *reason));
    }
  }
  next_look_ = absl::Now() + kInterval;
}

absl::StatusOr<std::string> Stalls::ExplainTasks(TaskStep& step, absl::Time deadline) const {
  const std::optional<uint64_t> id = step.group_id();
  if (!id.has_value()) return "";
  TOWLINE_ASSIGN_OR_RETURN(const v1::GroupInfo group,
                           client_.GetGroup(GroupRef::Id(*id), deadline));
  return group.stalled() ? absl::StrJoin(group.waiting_reasons(), "; ") : "";
}

absl::StatusOr<std::string> Stalls::ExplainQueues(const Stage& stage, bool all_idle,
                                                  absl::Time deadline) const {
  for (const size_t edge : stage.outputs) {
    if (!graph_.edges[edge].queue.external()) continue;
    TOWLINE_ASSIGN_OR_RETURN(const v1::QueueInfo info, edges_[edge].Info(deadline));
    if (info.blocked_puts() > 0) return absl::StrCat("the queue `", info.name(), "` is full");
  }
  if (stage.spec.join() == v1::JOIN_ANY || !all_idle) return "";
  std::string empty;
  std::string crowded;
  for (const size_t edge : stage.inputs) {
    TOWLINE_ASSIGN_OR_RETURN(const v1::QueueInfo info, edges_[edge].Info(deadline));
    const std::string& name = graph_.edges[edge].queue.name();
    if (!info.closed() && info.waiting() + info.leased() == 0) empty = name;
    if (IsCrowded(info)) crowded = name;
  }
  if (empty.empty() || crowded.empty()) return "";
  return absl::StrCat("nothing comes from `", empty, "`, while `", crowded,
                      "` is filling up. If the two have one source, `", crowded,
                      "` needs a larger max_items or max_bytes");
}

void Watchdog::Watch(Client& client, const Console& console) const {
  while (!done_.WaitForNotificationWithTimeout(kTimeout)) {
    if (!ending_ && !console.interrupted()) continue;
    // Any answer will do, such as that there is no such group.
    if (IsSilence(client.GetGroup("towline.pipeline", absl::Now() + kLastAnswerTime).status())) {
      client.Close(absl::Now()).IgnoreError();
      return;
    }
  }
}

}  // namespace towline::spec
