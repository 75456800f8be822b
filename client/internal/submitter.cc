#include "client/internal/submitter.h"

#include <glog/logging.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/time/clock.h"
#include "client/internal/batch.h"
#include "common/status.h"
#include "common/text.h"

namespace towline::client_internal {
namespace {

// Lanes that nothing waits for are kept, with their WaitAll, until there are this many.
constexpr size_t kIdleLanes = 64;

// How long Close waits for its releases. An anonymous group that it misses expires.
constexpr absl::Duration kReleaseTimeout = absl::Seconds(5);

bool IsAnonymous(const GroupRef& group) { return group.kind() == GroupRef::Kind::kAnonymous; }

}  // namespace

Lane::Lane(uint64_t lane_id, GroupRef group_ref)
    : id(lane_id), group(std::move(group_ref)), token(IsAnonymous(group) ? RandomId() : "") {
  if (IsAnonymous(group)) {
    pinned = true;
    first_index = 0;
  }
}

void Lane::WriteAddress(bool by_id, v1::GroupRef& out) const {
  if (by_id && group_id != 0) {
    out.set_id(group_id);
  } else if (IsAnonymous(group)) {
    out.set_token(token);
  } else {
    CHECK(WriteGroup(group, out).ok()) << "MakeRecipe has checked the group";
  }
}

Submitter::Submitter(std::shared_ptr<Backend> backend)
    : backend_(std::move(backend)), tracker_(*backend_) {}

absl::Status Submitter::AwaitRoom(Session::Lock& lock, absl::Time deadline, const Lane* map) {
  const auto room = [this, map] {
    return unaccepted_bytes_ <= backend_->options.max_unaccepted_bytes || closing_ ||
           (map != nullptr && map->listener == nullptr);
  };
  if (!room()) {
    TOWLINE_RETURN_IF_ERROR(
        lock.Await(batch_answered_, room, deadline, "earlier tasks to be accepted"));
  }
  return CheckOpen();
}

absl::Status Submitter::AwaitOrder(Session::Lock& lock, const GroupRef& group, bool durable,
                                   absl::Time deadline) {
  const auto in_order = [&] {
    if (stranded_batches_ > 0) return false;
    if (newest_pinned_ == nullptr) return true;
    const std::shared_ptr<Lane>& lane = newest_pinned_->lane;
    if (lane->for_map || !IsAnonymous(lane->group)) return true;
    // While another thread waits to change lanes this one waits too, or that might never end.
    return awaiting_order_ == 1 && IsAnonymous(group) && lane == anonymous_[durable ? 1 : 0] &&
           !lane->following.broken();
  };
  ++awaiting_order_;
  const absl::Status waited =
      lock.Await(batch_answered_, in_order, deadline, "earlier tasks to be accepted");
  --awaiting_order_;
  TOWLINE_RETURN_IF_ERROR(waited);
  return CheckOpen();
}

bool Submitter::MayAddEdges(const Submission& submission) const {
  const std::shared_ptr<Lane>& lane = anonymous_[submission.recipe.durable ? 1 : 0];
  return std::ranges::all_of(submission.edges, [&](const Slot& edge) {
    return lane != nullptr && !lane->following.broken() &&
           &edge.promises->session() == &session() && edge.promises->lane_id() == lane->id &&
           edge.promises->Rejection(edge.number).ok();
  });
}

AnyFuture Submitter::Add(const GroupRef& group, const Submission& submission) {
  if (submission.wants_result) tracker_.Expect();
  const Batch& batch = Add(SharedLane(group, submission.recipe.durable), submission);
  return {batch.promises, std::max<size_t>(batch.count(), 1) - 1};
}

Batch& Submitter::Add(const std::shared_ptr<Lane>& lane, const Submission& submission) {
  Batch* batch = lane->newest;
  if (submission.recipe.pinned && batch != newest_pinned_) batch = nullptr;
  if (batch == nullptr || !session().MayAmend(*batch) || !batch->Suits(submission)) {
    const auto fresh = std::make_shared<Batch>(*this, submission);
    if (!lane->for_map) {
      fresh->promises =
          std::make_shared<Promises>(backend_, lane->group, submission.recipe.handover, fresh);
    }
    if (lane->group.kind() == GroupRef::Kind::kName) {
      made_.try_emplace(lane->group.name(), Made{.order = ++last_made_});
    }
    Send(fresh, lane);  // The session holds it: it is open, since Close has not begun.
    batch = fresh.get();
  }
  const size_t bytes_before = batch->memory_bytes();
  batch->Add(submission);
  unaccepted_bytes_ += batch->memory_bytes() - bytes_before;
  lane->size = batch->first_place + batch->count();
  return *batch;
}

void Submitter::Send(const std::shared_ptr<Batch>& batch, const std::shared_ptr<Lane>& lane) {
  batch->lane = lane;
  batch->MoveTo(lane->size);
  lane->size += batch->count();
  lane->newest = batch.get();
  if (batch->recipe().pinned) newest_pinned_ = batch.get();
  batch->entry = lane->unanswered.insert(lane->unanswered.end(), batch.get());
  unaccepted_bytes_ += batch->memory_bytes();
  session().Open(batch);
}

void Submitter::SendBounced(Lane& lane) {
  if (!lane.unanswered.empty() || lane.bounced.empty()) return;
  const std::multimap<uint64_t, Lane::Bounce> bounced = std::exchange(lane.bounced, {});
  // If the last met a gap, the group is there. The batches close that gap, so that their edges
  // still reach the tasks before it. Otherwise they need another group.
  const auto met_gap = [](const auto& entry) { return absl::IsOutOfRange(entry.second.refusal); };
  const bool stay = met_gap(*bounced.rbegin()) && lane.accepted.has_value() &&
                    *lane.accepted < std::ranges::find_if(bounced, met_gap)->first;
  const std::shared_ptr<Lane> own = bounced.begin()->second.batch->lane;
  if (stay) {
    lane.broken = false;
    lane.size = *lane.accepted;
  }
  for (const auto& entry : bounced) {
    const auto& [batch, refusal] = entry.second;
    if (stay && !met_gap(entry)) {
      Reject(*batch, refusal);  // What it did not find was not the group.
      continue;
    }
    Send(batch, stay ? own : SharedLane(own->group, batch->recipe().durable));
    batch->lane->newest = nullptr;  // A new task could get a slot that is taken.
    batch->DropLooseEdges(refusal);
  }
}

void Submitter::Reject(Batch& batch, const absl::Status& status) {
  batch.promises->Refuse(status, batch.reach());
  if (batch.wants_results()) tracker_.Refuse(batch.promises, batch.count(), status);
}

void Submitter::OnWithdrawn(Batch& batch, size_t memory_bytes) {
  Lane& lane = *batch.lane;
  // Calls are sent in order, so the later batches are unsent too, and can close the gap.
  for (auto later = std::next(batch.entry); later != lane.unanswered.end(); ++later) {
    (*later)->MoveTo((*later)->first_place - 1);
  }
  --lane.size;
  if (lane.newest == &batch) lane.newest = nullptr;  // A new task would get a slot that is taken.
  unaccepted_bytes_ -= memory_bytes;
  if (batch.wants_results()) tracker_.Settle(1);
  if (batch.count() > 0) return;
  session().Abandon(batch);
  OnAnswered(batch);
  SendBounced(lane);
}

void Submitter::OnAnswered(Batch& batch) {
  Lane& lane = *batch.lane;
  if (lane.newest == &batch) lane.newest = nullptr;
  if (newest_pinned_ == &batch) newest_pinned_ = nullptr;
  lane.unanswered.erase(batch.entry);
  if (lane.broken) --stranded_batches_;
  unaccepted_bytes_ -= batch.memory_bytes();
  batch_answered_.SignalAll();
}

void Submitter::OnAccepted(Batch& batch, const v1::SubmitResponse& receipt) {
  OnAnswered(batch);
  Lane& lane = *batch.lane;
  if (lane.pinned && lane.group_id != 0 && lane.group_id != receipt.group_id() &&
      lane.listener != nullptr) {
    return lane.listener->OnRefused(absl::NotFoundError("the group was released during the Map"));
  }
  lane.group_id = receipt.group_id();
  if (lane.group.kind() == GroupRef::Kind::kName) {
    const auto made = made_.try_emplace(lane.group.name(), Made{.order = ++last_made_}).first;
    made->second.group_id = receipt.group_id();
  }
  if (lane.listener != nullptr)
    lane.listener->OnAccepted(batch.first_place, batch.count(), receipt);
  if (batch.promises == nullptr) return;
  const std::shared_ptr<Promises> promises = std::move(batch.promises);
  promises->Accept(receipt, batch.count());
  if (IsAnonymous(lane.group) && batch.count() > 0) {
    const Range tasks = {batch.first_place, batch.first_place + batch.count()};
    if (lane.accepted.has_value()) lane.accepted = std::max(*lane.accepted, tasks.end);
    if (batch.recipe().hold) {
      promises->Hold(tasks, batch.input_bytes());
    } else {
      backend_->holds.Skip(lane.group_id, tasks);
    }
  }
  if (batch.wants_results()) {
    tracker_.Watch(promises, batch.count(), batch.input_bytes(), lane.following);
  }
  SendBounced(lane);
}

void Submitter::OnRefused(const std::shared_ptr<Batch>& batch, const absl::Status& status) {
  OnAnswered(*batch);
  const std::shared_ptr<Lane> lane = batch->lane;
  if (const auto made = made_.find(lane->group.name());
      made != made_.end() && made->second.group_id == 0 && lane->unanswered.empty()) {
    made_.erase(made);
  }
  if (lane->listener != nullptr) lane->listener->OnRefused(status);
  if (batch->promises == nullptr) return;
  if (!IsAnonymous(lane->group)) return Reject(*batch, status);

  // The numbering of this group has a gap now, or the group is lost, so later tasks need another.
  // This batch is sent again, if it surely was not accepted and that is not its own fault.
  std::shared_ptr<Lane>& current = anonymous_[batch->recipe().durable ? 1 : 0];
  if (current == lane) current = nullptr;
  if (!std::exchange(lane->broken, true)) stranded_batches_ += lane->unanswered.size();
  const bool behind_gap = absl::IsOutOfRange(status) && batch->first_place > 0;
  const bool group_lost =
      absl::IsNotFound(status) && batch->request().group().has_id() && batch->transmissions() == 1;
  if (behind_gap || group_lost) {
    lane->bounced.emplace(batch->first_place, Lane::Bounce{batch, status});
  } else {
    if (batch->reach() == Reach::kSent || batch->transmissions() > 1) lane->accepted.reset();
    Reject(*batch, status);
  }
  SendBounced(*lane);
}

const std::shared_ptr<Lane>& Submitter::SharedLane(const GroupRef& group, bool durable) {
  if (IsAnonymous(group)) {
    std::shared_ptr<Lane>& lane = anonymous_[durable ? 1 : 0];
    if (lane == nullptr || lane->following.broken()) {
      lane = OpenLane(group);
      Sweep();
    }
    return lane;
  }
  if (const auto found = lanes_.find(group); found != lanes_.end()) return found->second;
  if (lanes_.size() >= sweep_size_) Sweep();
  return lanes_.emplace(group, OpenLane(group)).first->second;
}

bool Submitter::IsIdle(const Lane& lane) const {
  return lane.unanswered.empty() && lane.following.idle() &&
         !(IsAnonymous(lane.group) && backend_->holds.HasAny(lane.group_id));
}

void Submitter::Sweep() {
  absl::erase_if(lanes_, [this](const auto& entry) {
    if (!IsIdle(*entry.second)) return false;
    entry.second->following.HangUp(session());
    return true;
  });
  sweep_size_ = std::max(kIdleLanes, 2 * lanes_.size());

  std::vector<std::shared_ptr<Lane>> retired;
  for (const std::shared_ptr<Lane>& lane : to_release_) {
    const bool current = lane->for_map || std::ranges::find(anonymous_, lane) != anonymous_.end();
    if (!current && IsIdle(*lane)) retired.push_back(lane);
  }
  for (const std::shared_ptr<Lane>& lane : retired) CloseLane(lane);
}

std::shared_ptr<Lane> Submitter::OpenLane(const GroupRef& group) {
  auto lane = std::make_shared<Lane>(++last_lane_id_, group);
  if (IsAnonymous(group)) to_release_.insert(lane);
  return lane;
}

void Submitter::CloseLane(const std::shared_ptr<Lane>& lane) {
  lane->listener = nullptr;
  batch_answered_.SignalAll();
  lane->following.HangUp(session());
  if (to_release_.erase(lane) == 0) return;
  backend_->holds.Erase(lane->group_id);
  // Otherwise a worker could start their tasks before the release arrives.
  while (!lane->unanswered.empty()) {
    session().Fail(*lane->unanswered.back()->shared_from_this(),
                   absl::CancelledError("the client was closed"));
  }
  if (lane->size == 0) return;
  v1::Call call;
  lane->WriteAddress(true, *call.mutable_release()->mutable_group());
  session().Post(call);
}

std::vector<std::string> Submitter::groups() const {
  std::vector<std::string> names;
  names.reserve(made_.size());
  for (const auto& [name, made] : made_) names.push_back(name);
  std::ranges::sort(names, {}, [this](const std::string& name) { return made_.at(name).order; });
  return names;
}

void Submitter::ForgetGroup(const GroupRef& group) {
  if (group.kind() == GroupRef::Kind::kId) {
    const auto made = absl::c_find_if(
        made_, [&group](const auto& entry) { return entry.second.group_id == group.id(); });
    if (made != made_.end()) ForgetGroup(GroupRef(made->first));
  }
  made_.erase(group.name());
  if (const auto found = lanes_.find(group); found != lanes_.end()) {
    // Its futures end with NOT_FOUND, as the caller meant them to.
    found->second->group_id = 0;
    found->second->following.Excuse();
  }
  tracker_.TakeUntoldError(&group).IgnoreError();
}

absl::Status Submitter::Close(absl::Time deadline) {
  const absl::MutexLock one_at_a_time(&close_mutex_);
  absl::Status status = backend_->outlet.Close(deadline);
  {
    Session::Lock lock(session());
    if (std::exchange(closing_, true)) return absl::OkStatus();
    batch_answered_.SignalAll();
    const auto accepted = [this] { return unaccepted_bytes_ == 0; };
    status.Update(lock.Await(batch_answered_, accepted, deadline, "the last tasks to be accepted"));
    status.Update(tracker_.TakeUntoldError(nullptr));
    session().EndStreams();
    for (const std::shared_ptr<Lane>& lane : std::vector(to_release_.begin(), to_release_.end())) {
      CloseLane(lane);
    }
    backend_->leases->Close();
  }
  session().Close(std::min(deadline, absl::Now() + kReleaseTimeout));
  tracker_.Stop();
  const Session::Lock lock(session());
  tracker_.TakeUntoldError(nullptr).IgnoreError();  // What closing cut short is in `status`.
  return status;
}

}  // namespace towline::client_internal
