#include "tests/simulation/instances.h"

#include <algorithm>
#include <memory>
#include <string>
#include <utility>

#include "common/time.h"

namespace towline::simulation {
namespace {

constexpr char kMethod[] = "method";
constexpr int kGroups = 2;

}  // namespace

// A worker with one slot that prefetches and adopts.
class Instances::Instance {
 public:
  Instance(Instances& instances, std::string name)
      : instances_(instances), world_(instances.world_), name_(std::move(name)) {
    Boot();
  }

  bool has_joined() const { return has_joined_; }

  void CopyTo(v1::WorkerRef& ref) const {
    ref.set_name(name_);
    ref.set_incarnation(incarnation_);
  }

  void Stop() {
    process_ = {};
    if (stream_ != nullptr) std::exchange(stream_, nullptr)->Abandon(Stream::kPeer);
  }

 private:
  struct Held {
    v1::Claim claim;
    size_t call = 0;
    bool cancelled = false;
  };

  void Boot() {
    incarnation_ = world_.random().Next() | 1;
    streams_ = 0;
    next_call_ = 0;
    busy_ = false;
    queued_.clear();
    ended_.clear();
    Connect();
  }

  void Connect() {
    const auto on_message = [this](const MessagePtr& message) {
      OnResponse(static_cast<const v1::WorkResponse&>(*message));
    };
    const auto on_end = [this](const absl::Status&) {
      stream_ = nullptr;
      const bool away = world_.Fault(world_.mix().partition);
      world_.After(away ? world_.Outage() : absl::ZeroDuration(), process_, [this] { Connect(); });
    };
    stream_ = instances_.coordinator_.Connect(Coordinator::Service::kWorker, kInstancesNamespace,
                                              {on_message, on_end});
    if (stream_ == nullptr) {
      return world_.After(world_.ReconnectDelay(), process_, [this] { Connect(); });
    }
    auto request = std::make_shared<v1::WorkRequest>();
    v1::Hello& hello = *request->mutable_hello();
    hello.set_name(name_);
    hello.add_handlers(kMethod);
    hello.set_incarnation(incarnation_);
    hello.set_earlier_streams(streams_++);
    hello.mutable_capabilities()->set_prefetch(true);
    hello.mutable_capabilities()->mutable_adoption_grace()->set_seconds(10);
    for (const Held& held : queued_) *hello.add_claims() = held.claim;
    for (const Held& held : ended_) {
      *hello.add_claims() = held.claim;
      AddOutcome(held, *request);
    }
    acknowledged_ = 0;
    stream_->Send(Stream::kPeer, request);
  }

  static void AddOutcome(const Held& held, v1::WorkRequest& request) {
    v1::Outcome& outcome = *request.add_outcomes();
    outcome.set_attempt_id(held.claim.attempt_id());
    outcome.mutable_run_time()->set_nanos(1000);
    if (held.cancelled) outcome.mutable_failure();
  }

  void OnResponse(const v1::WorkResponse& response) {
    has_joined_ = true;
    world_.Audit(response.retract().empty(), "a pinned task is not retracted", name_);
    for (const v1::Batch& batch : response.batches()) {
      for (const v1::Assignment& task : batch.tasks()) {
        Held& held = queued_.emplace_back(Held{.call = std::stoul(task.input().data())});
        held.claim.set_attempt_id(task.attempt_id());
        held.claim.set_group_id(batch.group_id());
        held.claim.set_index(task.index());
      }
    }
    for (Held& held : queued_) {
      held.cancelled |= std::ranges::count(response.cancel(), held.claim.attempt_id()) > 0;
    }
    for (; acknowledged_ < response.acknowledged(); ++acknowledged_) ended_.pop_front();
    world_.Reach(Situation::kCallPrefetched, queued_.size() > 1);
    RunNext();
  }

  void RunNext() {
    if (busy_ || queued_.empty()) return;
    busy_ = true;
    if (const Held& held = queued_.front(); !held.cancelled) {
      Call& call = instances_.calls_[held.call];
      world_.Audit(call.incarnation == incarnation_, "a pinned task never moves", held.call);
      world_.Audit(std::exchange(next_call_, held.call + 1) <= held.call,
                   "pinned tasks start once, in the order of acceptance", held.call);
      call.ran = true;
    }
    world_.After(world_.random().UpTo(world_.mix().task_time), process_, [this] {
      if (world_.Fault(world_.mix().worker_crash / 4)) {
        Stop();
        return world_.After(world_.Outage(), process_, [this] { Boot(); });
      }
      auto request = std::make_shared<v1::WorkRequest>();
      AddOutcome(ended_.emplace_back(std::move(queued_.front())), *request);
      queued_.pop_front();
      if (stream_ != nullptr) stream_->Send(Stream::kPeer, request);
      busy_ = false;
      RunNext();
    });
  }

  Instances& instances_;
  World& world_;
  const std::string name_;
  bool has_joined_ = false;

  uint64_t incarnation_ = 0;
  uint64_t streams_ = 0;
  size_t next_call_ = 0;
  bool busy_ = false;
  std::deque<Held> queued_;
  std::deque<Held> ended_;  // Until they are acknowledged.
  uint64_t acknowledged_ = 0;
  std::shared_ptr<Stream> stream_;
  Lifetime process_;
};

Instances::Instances(World& world, Coordinator& coordinator)
    : world_(world),
      coordinator_(coordinator),
      session_(world, coordinator, kInstancesNamespace),
      calls_of_group_(kGroups) {
  if (world.mix().instances == 0) return;
  for (int i = 0; i < world.mix().instances; ++i) {
    instances_.emplace_back(*this, absl::StrCat("instance", i));
  }
  groups_left_ = kGroups;
  submits_left_ = world.random().Between(2, 12);
  SubmitLater();
}

Instances::~Instances() = default;

void Instances::SubmitLater() {
  const bool joined = std::ranges::all_of(instances_, &Instance::has_joined);
  world_.After(joined ? world_.random().UpTo(world_.mix().think_time) : absl::Seconds(1), lifetime_,
               [this, joined] { joined ? Submit() : SubmitLater(); });
}

void Instances::Submit() {
  Random& random = world_.random();
  const int group = submits_left_ <= kGroups ? submits_left_ - 1 : random.Between(0, kGroups - 1);
  v1::Call call;
  v1::SubmitRequest& submit = *call.mutable_submit();
  submit.mutable_group()->set_name(absl::StrCat("calls", group));
  submit.set_handler(kMethod);
  submit.set_first_index(calls_of_group_[group].size());
  submit.mutable_options()->set_priority(random.Between(0, 2));
  const auto add_input = [&](const v1::WorkerRef& worker) {
    submit.add_inputs()->set_data(absl::StrCat(calls_.size()));
    calls_of_group_[group].push_back(calls_.size());
    calls_.push_back({worker.incarnation()});
  };
  if (random.Chance(0.5)) {
    for (const Instance& instance : instances_) instance.CopyTo(*submit.add_workers());
    for (const v1::WorkerRef& worker : submit.workers()) add_input(worker);
  } else {
    instances_.front().CopyTo(*submit.add_workers());
    for (int i = random.Between(1, world_.mix().tasks_per_submit); i > 0; --i) {
      add_input(submit.workers(0));
    }
  }
  const bool is_last = --submits_left_ < kGroups;
  session_.Call(call, [this, group, is_last](const v1::Reply& reply) {
    world_.Audit(reply.has_submit(), "a sound call is accepted", reply.refusal().message());
    if (is_last) Collect(group);
  });
  if (submits_left_ > 0) SubmitLater();
}

void Instances::Collect(int group) {
  v1::Call call;
  call.mutable_wait_all()->mutable_group()->set_name(absl::StrCat("calls", group));
  session_.Call(call, [this, group, ref = call.wait_all().group()](const v1::Reply& reply) {
    world_.Audit(reply.has_wait_all(), "calls can be waited for", reply.refusal().message());
    for (const v1::Result& result : reply.wait_all().results()) {
      const size_t place = calls_of_group_[group].at(result.index());
      const bool lost = result.failure().reason() == v1::FAILURE_REASON_STATE_LOST;
      world_.Reach(Situation::kStateLost, lost);
      world_.Audit(result.has_failure() ? lost && world_.mix().faults > 0 : calls_[place].ran,
                   "a call has run, or a fault has lost its worker", place);
    }
    if (!reply.last()) return;
    v1::Call release;
    *release.mutable_release()->mutable_group() = ref;
    session_.Call(release, [this](const v1::Reply&) {
      if (--groups_left_ > 0) return;
      for (Instance& instance : instances_) instance.Stop();
    });
  });
}

}  // namespace towline::simulation
