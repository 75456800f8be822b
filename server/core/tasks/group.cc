#include "server/core/tasks/group.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "server/core/tasks/expired_names.h"
#include "server/core/tasks/statistics.h"

namespace towline::core {

std::string Group::Describe() const {
  if (record.ref().has_name()) return absl::StrCat("group `", record.ref().name(), "`");
  return absl::StrCat("group ", id);
}

absl::Status Group::CheckNotExpired(uint64_t index) const {
  if (index >= record.first_index()) return absl::OkStatus();
  return ExpiredError(absl::StrCat("task ", index, " of ", Describe()),
                      record.predecessor_expire_micros());
}

absl::Status Group::CheckIndex(uint64_t index) const {
  if (index < size) return CheckNotExpired(index);
  return absl::OutOfRangeError(absl::StrCat(Describe(), " has no task ", index));
}

Chunk* Group::ChunkFrom(uint64_t index) {
  const auto found = chunks.upper_bound(index);
  return found == chunks.end() ? nullptr : &found->second;
}

ResultHandle Group::SearchResultFrom(uint64_t position) const {
  const auto found = log.upper_bound(position);
  if (found != log.end()) recent_update = found->second;
  Update* update = found == log.end() ? open_update.get() : found->second;
  if (update == nullptr || position >= results || update->record.indices().empty()) return {};
  const uint64_t first = update->record.first_position();
  return {update, static_cast<int>(std::max(position, first) - first)};
}

const records::History& Group::HistoryOf(uint64_t index) const {
  if (histories.empty()) return records::History::default_instance();
  const auto found = histories.find(index);
  return found == histories.end() ? records::History::default_instance() : found->second;
}

const Correction* Group::CorrectionOf(uint64_t index) const {
  const auto found = corrections.find(index);
  return found == corrections.end() ? nullptr : &found->second;
}

PageEntry TaskHandle::input() const {
  if (const Correction* corrected = correction()) return corrected->input;
  return {chunk->row, chunk->page_size(), offset()};
}

std::optional<SharedPacket> TaskHandle::shared() const {
  if (const Correction* corrected = correction()) return corrected->shared;
  if (!chunk->shared_hash.has_value()) return std::nullopt;
  return SharedPacket{{chunk->row, chunk->page_size(), chunk->tasks.size()}, *chunk->shared_hash};
}

uint64_t Group::unfinished() const {
  using enum Task::State;
  return count(kDelayed) + count(kBlocked) + count(kReady) + count(kRunning);
}

void Group::SetState(const TaskHandle& first, Task::State state, size_t count) {
  const auto recount = [&](std::array<uint64_t, Task::kStates>& counts) {
    counts[static_cast<size_t>(first->state)] -= count;
    counts[static_cast<size_t>(state)] += count;
  };
  recount(first.group->counts);
  if (Tally* tally = first.chunk->tally) recount(tally->counts);
  if (!first->finished()) first.chunk->unfinished -= count;
  for (Task& task : first.Span(count)) task.state = state;
  if (!first->finished()) first.chunk->unfinished += count;
}

void CountEnding(v1::FailureReason reason, int amount, v1::TaskCounts& counts) {
  if (reason == v1::FAILURE_REASON_UNSPECIFIED) {
    counts.set_succeeded(counts.succeeded() + amount);
  } else if (reason == v1::FAILURE_REASON_CANCELLED) {
    counts.set_cancelled(counts.cancelled() + amount);
  } else {
    counts.set_failed(counts.failed() + amount);
  }
}

}  // namespace towline::core
