#include "tests/simulation/team.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "common/time.h"
#include "tests/simulation/session.h"

namespace towline::simulation {

class Team::Node {
 public:
  Node(Team& team, int id) : team_(team), world_(team.world_), id_(id) {
    Later([this] { Start(/*restarted=*/!team_.patient_); });
  }

  bool done() const { return done_; }

 private:
  // What a crash loses.
  struct Process {
    std::string incarnation;
    v1::TeamInfo info;
    uint64_t membership = 0;  // The id of the call.
    uint64_t step = 0;
    uint64_t position = 0;
    std::set<std::string> events;
    std::optional<v1::BarrierResponse> opened;  // While it reads up to the barrier.
    Lifetime lifetime;
  };

  void Later(std::function<void()> step) {
    world_.After(world_.random().UpTo(world_.mix().think_time), process_.lifetime, std::move(step));
  }

  uint64_t Call(const v1::Call& call, Session::OnReply on_reply) {
    return session_->Call(call, [this, on_reply = std::move(on_reply)](const v1::Reply& reply) {
      if (!reply.has_refusal()) return on_reply(reply);
      // A JoinTeam that is repeated after its node has left is refused.
      if (leaving_ && reply.id() == process_.membership) return;
      world_.Audit(!team_.patient_, "a sound team's call is accepted", reply.refusal().message());
      world_.Reach(Situation::kNodeMissed);
      Exit();
    });
  }

  // The process ends, though not within a reply.
  void Exit() {
    process_.lifetime = {};
    world_.After(absl::ZeroDuration(), process_.lifetime, [this] {
      process_.lifetime = {};
      session_.reset();
      done_ = true;
    });
  }

  void Start(bool restarted) {
    session_.emplace(world_, team_.coordinator_);
    process_.incarnation = world_.NewName("incarnation-");
    v1::Call call;
    v1::JoinTeamRequest& request = *call.mutable_join_team();
    request.set_team("team");
    request.set_size(team_.nodes_.size());
    request.set_node_id(id_);
    request.set_incarnation(process_.incarnation);
    request.set_restarted(restarted);
    ToProto(team_.patient_ ? absl::Hours(1) : absl::Seconds(1), request.mutable_grace());
    ToProto(absl::Seconds(world_.random().OneOf({0, 5})), request.mutable_recovery());
    process_.membership = Call(call, [this, told = team_.finish_told_](const v1::Reply& reply) {
      const v1::TeamInfo& info = reply.join_team().team();
      if (team_.id_ == 0) team_.id_ = info.id();
      world_.Audit(std::cmp_equal(reply.join_team().node_id(), id_) && info.id() == team_.id_,
                   "the nodes of a run find each other");
      world_.Audit(info.finished() ? team_.finish_called_ : !told, "a team finishes when told to");
      if (std::exchange(process_.info, info).id() == 0) Begin();
    });
  }

  void Begin() {
    process_.step = process_.info.barrier();
    v1::Call call;
    call.mutable_subscribe()->add_topics(process_.info.topic());
    call.mutable_subscribe()->set_start(v1::START_EARLIEST);
    Call(call, [this](const v1::Reply& reply) {
      for (const v1::EventBatch& batch : reply.subscribe().batches()) {
        for (const v1::Packet& event : batch.events()) process_.events.insert(event.data());
      }
      process_.position = reply.subscribe().cursor().position();
      EndStepIfThrough();
    });
    Later([this] { Step(); });
  }

  void Step() {
    if (world_.Fault(4 * world_.mix().client_crash)) return Crash();
    if (process_.step >= team_.steps_ || world_.random().Chance(0.1)) return Leave();
    arrived_ = std::max(arrived_, ++process_.step);
    v1::Call call;
    call.mutable_publish()->set_topic(process_.info.topic());
    call.mutable_publish()->add_events()->set_data(absl::StrCat(id_, "/", process_.step));
    Call(call, [](const v1::Reply&) {});

    v1::BarrierRequest& request = *call.mutable_barrier();
    request.set_team_id(process_.info.id());
    request.set_incarnation(process_.incarnation);
    request.set_number(process_.step);
    if (!team_.patient_) ToProto(absl::Seconds(20), request.mutable_timeout());
    Call(call, [this](const v1::Reply& reply) {
      const bool finished = reply.barrier().finished();
      const auto is_there = [&](const Node& node) {
        return node.arrived_ >= process_.step || node.left_;
      };
      world_.Reach(finished ? Situation::kBarrierFinished : Situation::kBarrierOpened);
      world_.Audit(finished ? team_.finish_called_ : std::ranges::all_of(team_.nodes_, is_there),
                   "a barrier opens when all have arrived, or on finish", process_.step);
      process_.opened = reply.barrier();
      EndStepIfThrough();
    });
  }

  void EndStepIfThrough() {
    if (!process_.opened.has_value() || process_.position < process_.opened->position()) return;
    const bool finished = process_.opened->finished();
    process_.opened.reset();
    for (const Node& node : team_.nodes_) {
      const std::string event = absl::StrCat(node.id_, "/", process_.step);
      world_.Audit(finished || node.left_ || process_.events.contains(event),
                   "a barrier's position covers the earlier events", event);
    }
    Later([this, finished] { finished ? Leave() : Step(); });
  }

  void Crash() {
    world_.Trace("node ", id_, " crashes");
    session_.reset();
    process_ = {};
    done_ = !team_.patient_ && world_.random().Chance(0.5);
    if (done_) return;
    world_.Reach(Situation::kNodeRestarted);
    world_.After(world_.Outage(), process_.lifetime, [this] { Start(/*restarted=*/true); });
  }

  void Leave() {
    v1::Call call;
    if (world_.random().Chance(0.4)) {
      team_.finish_called_ = true;
      call.mutable_finish_team()->set_team_id(process_.info.id());
      Call(call, [this](const v1::Reply&) { team_.finish_told_ = true; });
    }
    v1::LeaveTeamRequest& request = *call.mutable_leave_team();
    request.set_team_id(process_.info.id());
    request.set_incarnation(process_.incarnation);
    if (!team_.patient_ && world_.random().Chance(0.3)) request.set_failure("it failed");
    leaving_ = true;
    left_ = request.failure().empty();
    Call(call, [this](const v1::Reply&) { Exit(); });
  }

  Team& team_;
  World& world_;
  const int id_;
  std::optional<Session> session_;
  Process process_;
  uint64_t arrived_ = 0;
  bool leaving_ = false;
  bool left_ = false;
  bool done_ = false;
};

Team::Team(World& world, Coordinator& coordinator)
    : world_(world),
      coordinator_(coordinator),
      steps_(world.random().Between(1, 5)),
      patient_(world.random().Chance(0.6)) {
  for (int id = 0; id < world.mix().nodes; ++id) nodes_.emplace_back(*this, id);
}

Team::~Team() = default;

bool Team::done() const { return std::ranges::all_of(nodes_, &Node::done); }

}  // namespace towline::simulation
