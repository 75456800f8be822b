#include "server/core/tasks/statistics.h"

#include <utility>

namespace towline::core {
namespace {

// A tally goes to another handler only after this long without tasks, so that its last counts can
// be scraped.
constexpr absl::Duration kTallyRest = absl::Minutes(2);

uint64_t WaitingIn(const Tally& tally) {
  using enum Task::State;
  return tally.count(kDelayed) + tally.count(kBlocked) + tally.count(kReady);
}

HandlerFigures FiguresOf(const Tally& tally) {
  HandlerFigures figures = tally.figures;
  figures.waiting = WaitingIn(tally);
  figures.blocked = tally.count(Task::State::kBlocked);
  figures.running = tally.count(Task::State::kRunning);
  return figures;
}

}  // namespace

Statistics::Statistics(const absl::Time& now)
    : now_(now),
      others_{.figures = {.name_space = kOtherName, .handler = kOtherName},
              .last_use_time = absl::InfinitePast()} {}

void Statistics::OnSubmitted(const Group& group, Chunk& chunk) {
  chunk.tally = &TallyFor(group, chunk);
  chunk.tally->counts[static_cast<size_t>(Task::State::kDelayed)] += chunk.tasks.size();
  chunk.tally->figures.submitted += chunk.tasks.size();
  chunk.submit_time = now_;
  if (group.unfinished() == chunk.tasks.size()) SetUnfinished(group, true);
}

void Statistics::OnRecovered(Group& group) {
  for (auto& [end_index, chunk] : group.chunks) {
    if (chunk.unfinished == 0) continue;
    chunk.tally = &TallyFor(group, chunk);
    for (const Task& task : chunk.tasks) ++chunk.tally->counts[static_cast<size_t>(task.state)];
  }
  if (group.unfinished() > 0) SetUnfinished(group, true);
}

void Statistics::OnRetry(const TaskHandle& task, RetryCause cause) {
  Chunk& chunk = *task.chunk;
  if (chunk.unfinished == 0) {
    chunk.tally = &TallyFor(*task.group, chunk);
    SetUnfinished(*task.group, true);
  }
  ++chunk.tally->figures.retries[static_cast<size_t>(cause)];
}

void Statistics::OnResults(Group& group, const records::Update& update) {
  // Results come in runs from one chunk.
  for (int i = 0, size = update.indices_size(); i < size;) {
    const Chunk& chunk = *group.Find(update.indices(i)).chunk;
    HandlerFigures& figures = chunk.tally->figures;
    const uint64_t first_index = chunk.first_index;
    const uint64_t tasks = chunk.tasks.size();
    uint64_t first_runs = 0;
    for (; i < size && update.indices(i) - first_index < tasks; ++i) {
      const v1::FailureReason reason = update.reasons(i);
      const int64_t run_nanos = update.run_nanos(i);
      ++figures.results[reason];
      if (reason != v1::FAILURE_REASON_UNSPECIFIED && run_nanos == 0) continue;
      figures.run_time.Add(run_nanos);
      if (update.generations(i) == 0) ++first_runs;
    }
    if (chunk.submit_time != absl::InfinitePast()) {
      figures.latency.Add(absl::ToInt64Nanoseconds(now_ - chunk.submit_time), first_runs);
    }
    chunk.tally->last_use_time = now_;
  }
  if (group.unfinished() == 0) SetUnfinished(group, false);
}

void Statistics::OnReleased(const Group& group) { SetUnfinished(group, false); }

std::vector<HandlerFigures> Statistics::Figures() const {
  std::vector<HandlerFigures> figures;
  figures.reserve(tallies_.size() + 1);
  for (const Tally& tally : tallies_) figures.push_back(FiguresOf(tally));
  if (others_.last_use_time != absl::InfinitePast()) figures.push_back(FiguresOf(others_));
  return figures;
}

Tally& Statistics::TallyFor(const Group& group, const Chunk& chunk) {
  const auto key_of = [](const Tally& tally) {
    return Key(tally.figures.name_space, tally.figures.handler);
  };
  const Key key(group.record.name_space(), chunk.spec->handler);
  if (recent_ == nullptr || key_of(*recent_) != key) {
    if (const auto known = tally_of_names_.find(key); known != tally_of_names_.end()) {
      recent_ = known->second;
    } else if (Tally* tally = TakeFreeTally()) {
      tally_of_names_.erase(key_of(*tally));
      *tally = {
          .figures = {.name_space = std::string(key.first), .handler = std::string(key.second)}};
      recent_ = tally_of_names_[key_of(*tally)] = tally;
    } else {
      recent_ = &others_;
    }
  }
  recent_->last_use_time = now_;
  return *recent_;
}

// Returns a new tally, or the one that has rested longest, or null.
Tally* Statistics::TakeFreeTally() {
  if (tallies_.size() < kMaxNamedFigures) return &tallies_.emplace_back();
  Tally* free = nullptr;
  absl::Time oldest = now_ - kTallyRest;
  for (Tally& tally : tallies_) {
    if (tally.last_use_time < oldest &&
        WaitingIn(tally) + tally.count(Task::State::kRunning) == 0) {
      free = &tally;
      oldest = tally.last_use_time;
    }
  }
  return free;
}

void Statistics::SetUnfinished(const Group& group, bool unfinished) {
  if (group.nested()) return;
  GroupSet::key_type key(group.record.name_space(), group.id);
  if (unfinished) {
    unfinished_groups_.insert(std::move(key));
  } else {
    unfinished_groups_.erase(key);
  }
}

}  // namespace towline::core
