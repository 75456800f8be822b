#include "tests/simulation/actors.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"

namespace towline::simulation {
namespace {

constexpr char kActorsName[] = "actors";  // Of the group and the handler.

}  // namespace

Actors::Actors(World& world, Coordinator& coordinator)
    : world_(world),
      random_(world.random()),
      coordinator_(coordinator),
      session_(world, coordinator, kActorsNamespace) {
  if (world.mix().actors == 0) return;
  v1::Hello hello = AdoptingHello("host", kActorsName, kLongGrace);
  hello.mutable_capabilities()->set_without_slot(true);
  const auto on_task = [this](const v1::Batch& batch, const v1::Assignment& task) {
    Actor* actor = tasks_.at(task.index()).actor;
    world_.Audit(batch.without_slot() == (actor != nullptr) && !batch.pinned(),
                 "only a life runs without a slot", task.index());
    if (actor != nullptr) return Live(*actor, task.attempt_id());
    world_.After(random_.UpTo(world_.mix().task_time), lifetime_,
                 [this, id = task.attempt_id()] { host_->Succeed(id, ""); });
  };
  const auto on_cancel = [this](uint64_t id) { host_->Fail(id, "stopped"); };
  host_ = std::make_unique<AdoptingWorker>(world, coordinator, kActorsNamespace, hello,
                                           AdoptingWorker::Handlers{on_task, on_cancel});
  v1::Call call;
  call.mutable_submit()->mutable_group()->set_name(kActorsName);
  session_.Call(call, [this](const v1::Reply& reply) {
    group_id_ = reply.submit().group_id();
    Begin();
  });
}

void Actors::Begin() {
  for (int i = 0; i < world_.mix().actors; ++i) {
    Actor& actor = actors_.emplace_back();
    actor.index = tasks_.size();
    actor.fate = random_.OneOf({Fate::kLives, Fate::kLives, Fate::kFails, Fate::kLeavesAndFails,
                                Fate::kLosesItsWorker, Fate::kIsCancelled});
    Submit(&actor, /*is_life=*/true);
    for (int calls = random_.Between(1, 10); calls > 0; --calls) {
      Submit(random_.Chance(0.2) ? nullptr : &actors_[random_.Below(actors_.size())], false);
    }
  }
  v1::Call call;
  call.mutable_wait_all()->mutable_group()->set_id(group_id_);
  call.mutable_wait_all()->set_order(v1::ORDER_COMPLETION);
  session_.Call(call, [this](const v1::Reply& reply) { OnResults(reply); });
}

v1::WorkerRef Actors::RefOf(const Actor& actor) const {
  v1::WorkerRef ref;
  ref.set_name(absl::StrCat("actor", actor.index));
  ref.set_incarnation(1);
  ref.mutable_host()->set_group_id(group_id_);
  ref.mutable_host()->set_index(actor.index);
  return ref;
}

void Actors::Submit(Actor* actor, bool is_life) {
  v1::Call call;
  v1::SubmitRequest& submit = *call.mutable_submit();
  submit.mutable_group()->set_id(group_id_);
  submit.set_handler(kActorsName);
  submit.set_first_index(tasks_.size());
  submit.add_inputs();
  if (is_life) {
    submit.mutable_options()->set_without_slot(true);
    submit.mutable_options()->set_at_most_once(true);
  } else if (actor != nullptr) {
    *submit.add_workers() = RefOf(*actor);
    const uint64_t other = random_.Below(tasks_.size());
    if (random_.Chance(0.3) && !std::ranges::count(actors_, other, &Actor::index)) {
      submit.mutable_edges()->add_counts(1);
      submit.mutable_edges()->add_indices(other);
    }
  }
  tasks_.push_back({.actor = actor, .has_edge = submit.has_edges()});
  session_.Call(call, [this](const v1::Reply& reply) {
    world_.Audit(reply.has_submit(), "a sound call is accepted", reply.refusal().message());
  });
}

void Actors::Cancel(const Actor& actor) {
  v1::Call call;
  call.mutable_cancel()->mutable_group()->set_id(group_id_);
  call.mutable_cancel()->add_indices(actor.index);
  session_.Call(call, [](const v1::Reply&) {});
}

void Actors::Live(Actor& actor, uint64_t attempt_id) {
  world_.Audit(!std::exchange(actor.has_started, true), "a life starts once", actor.index);
  actor.attempt_id = attempt_id;
  const Mix& mix = world_.mix();
  const absl::Duration step = mix.latency + mix.disk_time + mix.task_time;
  world_.After(random_.UpTo(4 * step), actor.lifetime, [this, &actor] {
    const v1::WorkerRef ref = RefOf(actor);
    v1::Hello hello = AdoptingHello(ref.name(), kActorsName, absl::Seconds(10));
    *hello.mutable_host() = ref.host();
    hello.mutable_capabilities()->set_prefetch(random_.Chance(0.5));
    const auto on_task = [this, &actor](const v1::Batch&, const auto& task) {
      Answer(actor, task);
    };
    actor.worker = std::make_unique<AdoptingWorker>(world_, coordinator_, kActorsNamespace, hello,
                                                    AdoptingWorker::Handlers{on_task});
  });
  world_.After(random_.UpTo(40 * step), lifetime_, [this, &actor] { MeetFate(actor); });
}

void Actors::MeetFate(Actor& actor) {
  const auto fail = [this, &actor] { host_->Fail(actor.attempt_id, "out of memory"); };
  switch (actor.fate) {
    case Fate::kLives:
      return;
    case Fate::kFails:
      return fail();
    case Fate::kLeavesAndFails:
      if (actor.worker != nullptr) actor.worker->Leave();
      return world_.After(random_.UpTo(absl::Seconds(1)), lifetime_, fail);
    case Fate::kLosesItsWorker:
      // A worker that the coordinator has never heard of cannot be missed.
      if (actor.next_call == 0) return fail();
      actor.lifetime = {};
      return actor.worker.reset();
    case Fate::kIsCancelled:
      return Cancel(actor);
  }
}

void Actors::Answer(Actor& actor, const v1::Assignment& task) {
  Entry& call = tasks_.at(task.index());
  world_.Audit(call.actor == &actor && task.index() != actor.index,
               "a hosted worker gets only its own calls", task.index());
  world_.Audit(std::exchange(actor.next_call, task.index() + 1) <= task.index(),
               "pinned tasks start once, in the order of acceptance", task.index());
  world_.Reach(Situation::kActorCalled);
  call.has_started = true;
  world_.After(random_.UpTo(world_.mix().task_time), actor.lifetime,
               [&actor, id = task.attempt_id()] { actor.worker->Succeed(id, ""); });
}

void Actors::OnResults(const v1::Reply& reply) {
  world_.Audit(reply.has_wait_all(), "calls can be waited for", reply.refusal().message());
  for (const v1::Result& result : reply.wait_all().results()) {
    tasks_.at(result.index()).result = result;
  }
  const auto is_open_call = [this](const Entry& task) {
    return !task.result.has_value() &&
           (task.actor == nullptr || &task != &tasks_[task.actor->index]);
  };
  if (std::ranges::none_of(tasks_, is_open_call) && !std::exchange(ending_, true)) {
    for (const Actor& actor : actors_) Cancel(actor);
  }
  if (!reply.last()) return;
  AuditResults();
  v1::Call call;
  call.mutable_release()->mutable_group()->set_id(group_id_);
  session_.Call(call, [this](const v1::Reply&) { host_->Leave(); });
}

void Actors::AuditResults() const {
  const auto failure_of = [](const Entry& task) {
    return task.result.value_or(v1::Result()).failure();
  };
  for (size_t index = 0; index < tasks_.size(); ++index) {
    const Entry& task = tasks_[index];
    if (task.actor == nullptr || task.actor->index == index) continue;
    const v1::Failure failure = failure_of(task);
    const v1::Failure cause = failure_of(tasks_[task.actor->index]);
    const bool worker_lost = cause.reason() == v1::FAILURE_REASON_WORKER_LOST;
    bool explained = failure.reason() == v1::FAILURE_REASON_UNSPECIFIED && task.has_started;
    if (failure.reason() == v1::FAILURE_REASON_DEPENDENCY_FAILED) {
      explained = task.has_edge && !task.has_started;
    } else if (failure.reason() == v1::FAILURE_REASON_STATE_LOST) {
      world_.Reach(worker_lost ? Situation::kHostedWorkerLost : Situation::kHostBlamed);
      explained = worker_lost ? task.actor->fate == Fate::kLosesItsWorker || world_.mix().faults > 0
                              : task.actor->fate != Fate::kLives &&
                                    absl::StrContains(failure.message(), cause.message());
    }
    world_.Audit(explained, "a call has run, or fails with its host's cause", "task ", index, ": ",
                 failure.message());
  }
}

}  // namespace towline::simulation
