#include "server/core/events/teams.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "common/time.h"
#include "server/core/validate/validate.h"

namespace towline::core {
namespace {

using Node = records::Team::Node;

constexpr absl::Duration kDefaultGrace = absl::Seconds(3);
constexpr absl::Duration kGraceAfterRestart = absl::Seconds(10);
constexpr absl::Duration kKeep = absl::Minutes(10);

// So that a tiny timeout does not spin while it is put off.
constexpr absl::Duration kShortestExtension = absl::Milliseconds(100);

constexpr size_t kMaxNodesNamed = 16;

std::string TopicOf(uint64_t team_id) { return absl::StrCat("team.", team_id); }

bool IsIn(const Node& node, v1::NodeState state) { return node.info().state() == state; }
bool IsLive(const Node& node) { return IsIn(node, v1::NODE_STATE_LIVE); }
bool IsAbsent(const Node& node) { return IsIn(node, v1::NODE_STATE_ABSENT); }
bool IsDead(const Node& node) { return IsIn(node, v1::NODE_STATE_DEAD); }

// Returns the id of the first node for which `predicate` holds.
template <typename Predicate>
std::optional<int> FindNode(const records::Team& team, Predicate predicate) {
  const auto node = std::ranges::find_if(team.nodes(), predicate);
  if (node == team.nodes().end()) return std::nullopt;
  return node - team.nodes().begin();
}

std::optional<int> NodeOf(const records::Team& team, const std::string& incarnation) {
  return FindNode(team, [&](const Node& node) { return node.incarnation() == incarnation; });
}

std::string Describe(const records::Team& team, int node) {
  return absl::StrCat("node ", node, " of team `", team.name(), "`");
}

// Returns the id of the live node that `incarnation` is.
absl::StatusOr<int> MemberOf(const records::Team& team, const std::string& incarnation) {
  const std::optional<int> id = NodeOf(team, incarnation);
  if (!id.has_value()) {
    return absl::AbortedError(absl::StrCat("this process is no node of team `", team.name(),
                                           "`: it never was, or another has taken its id"));
  }
  const Node& node = team.nodes(*id);
  if (IsLive(node)) return *id;
  return absl::AbortedError(
      absl::StrCat(Describe(team, *id),
                   IsIn(node, v1::NODE_STATE_LEFT) ? " has left" : " was given up for dead: ",
                   node.info().failure()));
}

}  // namespace

// A JoinTeam call.
class Teams::Membership final : public OpenCall {
 public:
  Membership(Teams& teams, CallKey key, Team& team, int node)
      : teams_(teams), key_(std::move(key)), team_id_(team.id), node_(node) {
    team.seats[node].call = this;
    team.seats[node].timer.Cancel();
  }

  ~Membership() override {
    if (ending_.has_value()) return;
    Team& team = *teams_.Find(team_id_);
    team.seats[node_].call = nullptr;
    teams_.StartGrace(team, node_, absl::ZeroDuration());
  }

  const CallKey& key() const { return key_; }

  // The call has lost its seat.
  void End(absl::Status status) { ending_ = std::move(status); }

  absl::Status Check() const override { return ending_.value_or(absl::OkStatus()); }

  absl::StatusOr<Turn> Read(v1::Reply& reply, size_t& message_bytes) override {
    const Team* team = teams_.Find(team_id_);
    if (team == nullptr) return absl::NotFoundError("the team's run is deleted");
    if (!teams_.context_.journal.IsDurable(team->commit)) return Turn{Stop::kCommitting};
    if (std::exchange(version_, team->version) == team->version) return Turn{Stop::kWaiting};

    reply.mutable_join_team()->set_node_id(node_);
    v1::TeamInfo& info = *reply.mutable_join_team()->mutable_team();
    info.set_id(team->id);
    info.set_name(team->record.name());
    info.set_topic(TopicOf(team->id));
    for (const Node& node : team->record.nodes()) *info.add_nodes() = node.info();
    info.set_finished(team->record.finished());
    info.set_barrier(team->record.barrier());
    info.set_position(team->record.position());
    message_bytes += info.ByteSizeLong();
    return Turn{ending_.has_value() ? Stop::kDone : Stop::kWaiting, /*has_news=*/true};
  }

 private:
  Teams& teams_;
  const CallKey key_;
  const uint64_t team_id_;
  const int node_;
  uint64_t version_ = 0;  // The last that was sent.
  std::optional<absl::Status> ending_;
};

// A Barrier call.
class Teams::Barrier final : public OpenCall {
 public:
  Barrier(Teams& teams, CallKey key, Team& team, v1::BarrierRequest request)
      : teams_(teams), key_(std::move(key)), request_(std::move(request)) {
    team.barriers.insert(key_);
    if (request_.has_timeout()) StartTimer(absl::ZeroDuration());
  }

  ~Barrier() override {
    if (Team* team = teams_.Find(request_.team_id())) team->barriers.erase(key_);
  }

  absl::StatusOr<Turn> Read(v1::Reply& reply, size_t& /*message_bytes*/) override {
    const Team* team = teams_.Find(request_.team_id());
    if (team == nullptr) return absl::NotFoundError("the team's run is deleted");
    const records::Team& record = team->record;
    if (!record.finished() && record.barrier() < request_.number()) {
      TOWLINE_RETURN_IF_ERROR(MemberOf(record, request_.incarnation()).status());
      TOWLINE_RETURN_IF_ERROR(CheckMissing(*team));
      return Turn{Stop::kWaiting};
    }
    if (!teams_.context_.journal.IsDurable(team->commit)) return Turn{Stop::kCommitting};
    reply.mutable_barrier()->set_position(record.position());
    reply.mutable_barrier()->set_finished(record.finished());
    return Turn{Stop::kDone};
  }

 private:
  void StartTimer(absl::Duration at_least) {
    Context& context = teams_.context_;
    timer_ = context.timers.At(context.now + std::max(FromProto(request_.timeout()), at_least),
                               [this] { teams_.wakeups_.push_back(key_); });
  }

  // Fails if the nodes that have not arrived are not to be waited for any longer.
  absl::Status CheckMissing(const Team& team) {
    std::vector<std::string> missing;
    bool recovering = false;
    for (int id = 0; id < team.record.nodes_size(); ++id) {
      const Node& node = team.record.nodes(id);
      if (node.barrier() >= request_.number() || IsIn(node, v1::NODE_STATE_LEFT)) continue;
      if (IsDead(node)) {
        return absl::AbortedError(absl::StrCat(Describe(team.record, id), " died before barrier ",
                                               request_.number(), ": ", node.info().failure()));
      }
      recovering |= node.recovery_micros() > 0 && team.seats[id].call == nullptr;
      if (missing.size() < kMaxNodesNamed) {
        missing.push_back(absl::StrCat("node ", id, IsAbsent(node) ? " (never joined)" : ""));
      } else if (missing.size() == kMaxNodesNamed) {
        missing.emplace_back("more");
      }
    }
    if (!request_.has_timeout() || timer_.pending()) return absl::OkStatus();
    if (recovering) {
      StartTimer(kShortestExtension);
      return absl::OkStatus();
    }
    return absl::DeadlineExceededError(absl::StrCat("barrier ", request_.number(), " of team `",
                                                    team.record.name(), "` timed out waiting for ",
                                                    absl::StrJoin(missing, ", ")));
  }

  Teams& teams_;
  const CallKey key_;
  const v1::BarrierRequest request_;
  Timers::Handle timer_;
};

absl::StatusOr<std::unique_ptr<OpenCall>> Teams::Join(CallKey key, const std::string& name_space,
                                                      const v1::JoinTeamRequest& request) {
  TOWLINE_ASSIGN_OR_RETURN(Team * team, RunFor(name_space, request));
  TOWLINE_ASSIGN_OR_RETURN(const int id, SeatFor(*team, key.first, request));
  Node& node = *team->record.mutable_nodes(id);
  const bool returns = node.incarnation() == request.incarnation();
  EndCall(team->seats[id],
          absl::AbortedError(absl::StrCat(Describe(team->record, id),
                                          returns ? " has made a newer call" : " was replaced")));
  auto call = std::make_unique<Membership>(*this, key, *team, id);
  if (returns) return call;

  node.set_incarnation(request.incarnation());
  node.set_grace_micros(
      absl::ToInt64Microseconds(request.has_grace() ? FromProto(request.grace()) : kDefaultGrace));
  node.set_recovery_micros(absl::ToInt64Microseconds(FromProto(request.recovery())));
  v1::NodeInfo& info = *node.mutable_info();
  info.set_state(v1::NODE_STATE_LIVE);
  info.set_role(request.role());
  *info.mutable_labels() = request.labels();
  info.clear_failure();
  Announce(*team);
  return call;
}

// Returns the run that the caller belongs to. A new one always has a seat for it.
absl::StatusOr<Teams::Team*> Teams::RunFor(const std::string& name_space,
                                           const v1::JoinTeamRequest& request) {
  if (request.team_id() != 0) return Resolve(name_space, request.team_id());
  const auto found = latest_.find({name_space, request.team()});
  Team* latest = found == latest_.end() ? nullptr : found->second;
  if (latest != nullptr && !IsOverFor(*latest, request)) return latest;
  if (teams_.size() >= context_.options.max_teams) {
    return OverLimit("the coordinator", teams_.size() + 1, context_.options.max_teams,
                     "runs of teams");
  }
  if (latest != nullptr) {
    latest->record.set_superseded(true);
    Save(*latest);
  }
  records::Team record;
  record.set_name_space(name_space);
  record.set_name(request.team());
  for (uint32_t id = 0; id < request.size(); ++id) {
    v1::NodeInfo& info = *record.add_nodes()->mutable_info();
    info.set_id(id);
    info.set_state(v1::NODE_STATE_ABSENT);
  }
  return &Add(context_.journal.NewId(), std::move(record));
}

bool Teams::IsOverFor(const Team& team, const v1::JoinTeamRequest& request) {
  const records::Team& record = team.record;
  if (request.restarted() || NodeOf(record, request.incarnation()).has_value()) return false;
  if (!record.finished()) {
    if (std::ranges::any_of(team.seats, &Seat::call)) return false;
    if (std::ranges::any_of(record.nodes(), IsDead)) return true;
  }
  if (request.size() != team.seats.size()) return true;
  return request.has_node_id() ? !IsAbsent(record.nodes(static_cast<int>(request.node_id())))
                               : std::ranges::none_of(record.nodes(), IsAbsent);
}

absl::StatusOr<int> Teams::SeatFor(const Team& team, PeerId peer,
                                   const v1::JoinTeamRequest& request) {
  const records::Team& record = team.record;
  // A call on a stream that is older than the holder's was overtaken on its way.
  const auto is_stale = [&](int id) {
    return team.seats[id].call != nullptr && team.seats[id].call->key().first > peer;
  };
  if (request.team_id() != 0 || NodeOf(record, request.incarnation()).has_value()) {
    TOWLINE_ASSIGN_OR_RETURN(const int id, MemberOf(record, request.incarnation()));
    if (!is_stale(id)) return id;
    return absl::AbortedError(absl::StrCat(Describe(record, id), " has made a newer call"));
  }
  if (request.size() != team.seats.size()) {
    return absl::FailedPreconditionError(absl::StrCat("team `", record.name(), "` is running with ",
                                                      team.seats.size(), " nodes, not ",
                                                      request.size()));
  }
  if (request.has_node_id()) {
    const int id = static_cast<int>(request.node_id());
    if (team.seats[id].call == nullptr || (request.restarted() && !is_stale(id))) return id;
    return absl::AlreadyExistsError(absl::StrCat(
        Describe(record, id), " is already connected; give each process an id of its own"));
  }

  const auto is_free = [&](const Node& node) {
    return team.seats[node.info().id()].call == nullptr && node.info().role() == request.role();
  };
  const auto has_died = [&](const Node& node) {
    return is_free(node) && !node.info().failure().empty();
  };
  for (const std::optional<int> id :
       {FindNode(record, IsAbsent), FindNode(record, has_died), FindNode(record, is_free)}) {
    if (id.has_value()) return *id;
  }
  return absl::FailedPreconditionError(
      absl::StrCat("team `", record.name(), "` already has all its ", request.size(), " nodes"));
}

absl::StatusOr<std::unique_ptr<OpenCall>> Teams::Arrive(CallKey key, const std::string& name_space,
                                                        const v1::BarrierRequest& request) {
  TOWLINE_ASSIGN_OR_RETURN(Team * team, Resolve(name_space, request.team_id()));
  if (const absl::StatusOr<int> id = MemberOf(team->record, request.incarnation()); id.ok()) {
    Node& node = *team->record.mutable_nodes(*id);
    node.set_barrier(std::max(node.barrier(), request.number()));
    OpenBarriers(*team);
  }
  return std::make_unique<Barrier>(*this, key, *team, request);
}

absl::StatusOr<Commit> Teams::Leave(const std::string& name_space,
                                    const v1::LeaveTeamRequest& request) {
  TOWLINE_ASSIGN_OR_RETURN(Team * team, Resolve(name_space, request.team_id()));
  const absl::StatusOr<int> id = MemberOf(team->record, request.incarnation());
  if (!id.ok()) return team->commit;
  EndCall(team->seats[*id], absl::OkStatus());
  team->seats[*id].timer.Cancel();
  if (request.failure().empty()) {
    team->record.mutable_nodes(*id)->mutable_info()->set_state(v1::NODE_STATE_LEFT);
    Announce(*team);
  } else {
    Die(*team, *id, ToUtf8(request.failure(), kMaxNameBytes));
  }
  return team->commit;
}

absl::StatusOr<Commit> Teams::Finish(const std::string& name_space, uint64_t team_id) {
  TOWLINE_ASSIGN_OR_RETURN(Team * team, Resolve(name_space, team_id));
  if (team->record.finished()) return team->commit;
  team->record.set_finished(true);
  team->record.set_position(topics_.EndPosition(name_space, TopicOf(team_id)));
  Announce(*team);
  return team->commit;
}

Teams::Team* Teams::Find(uint64_t id) {
  const auto found = teams_.find(id);
  return found == teams_.end() ? nullptr : &found->second;
}

absl::StatusOr<Teams::Team*> Teams::Resolve(const std::string& name_space, uint64_t id) {
  Team* team = Find(id);
  if (team != nullptr && team->record.name_space() == name_space) return team;
  return absl::NotFoundError(absl::StrCat("there is no run of a team with the id ", id));
}

Teams::Team& Teams::Add(uint64_t id, records::Team record) {
  Team& team = teams_[id];
  team.id = id;
  team.record = std::move(record);
  team.seats.resize(team.record.nodes_size());
  if (!team.record.superseded()) latest_[{team.record.name_space(), team.record.name()}] = &team;
  return team;
}

void Teams::StartGrace(Team& team, int node, absl::Duration at_least) {
  const absl::Duration grace = absl::Microseconds(team.record.nodes(node).grace_micros());
  team.seats[node].timer =
      context_.timers.At(context_.now + std::max(grace, at_least),
                         [this, &team, node] { Die(team, node, "its connection was lost"); });
}

void Teams::StartRecovery(Team& team, int node) {
  const absl::Duration wait = absl::Microseconds(team.record.nodes(node).recovery_micros());
  team.seats[node].timer = context_.timers.At(context_.now + wait, [this, &team, node] {
    team.record.mutable_nodes(node)->mutable_info()->set_state(v1::NODE_STATE_DEAD);
    Announce(team);
  });
}

void Teams::Die(Team& team, int node, const std::string& failure) {
  const bool may_recover = team.record.nodes(node).recovery_micros() > 0;
  v1::NodeInfo& info = *team.record.mutable_nodes(node)->mutable_info();
  info.set_state(may_recover ? v1::NODE_STATE_RECOVERING : v1::NODE_STATE_DEAD);
  info.set_failure(failure);
  if (may_recover) StartRecovery(team, node);
  Announce(team);
}

void Teams::EndCall(Seat& seat, absl::Status status) {
  if (seat.call == nullptr) return;
  wakeups_.push_back(seat.call->key());
  std::exchange(seat.call, nullptr)->End(std::move(status));
}

// Follows every change that members are told of.
void Teams::Announce(Team& team) {
  ++team.version;
  OpenBarriers(team);
  Review(team);
  Save(team);
}

void Teams::OpenBarriers(Team& team) {
  std::optional<uint64_t> lowest;
  for (const Node& node : team.record.nodes()) {
    if (IsIn(node, v1::NODE_STATE_LEFT)) continue;
    lowest = std::min(lowest.value_or(UINT64_MAX), node.barrier());
  }
  if (team.record.finished() || lowest.value_or(0) <= team.record.barrier()) return;
  team.record.set_barrier(lowest.value_or(0));
  team.record.set_position(topics_.EndPosition(team.record.name_space(), TopicOf(team.id)));
  Save(team);
}

// Sets or clears the run's expiry.
void Teams::Review(Team& team) {
  const auto is_there = [](const Node& node) {
    return IsLive(node) || IsIn(node, v1::NODE_STATE_RECOVERING);
  };
  if (std::ranges::any_of(team.record.nodes(), is_there)) return team.expiry.Cancel();
  team.expiry = context_.timers.At(context_.now + kKeep, [this, &team] { Erase(team); });
}

// Calls are woken once for all the changes of a commit. Until it is durable they wait for it.
void Teams::Save(Team& team) {
  team.commit = context_.journal.Touch();
  unwritten_.insert(team.id);
}

bool Teams::Write() {
  if (unwritten_.empty() || !context_.journal.due()) return false;
  for (const uint64_t id : std::exchange(unwritten_, {})) {
    const Team& team = teams_.at(id);
    records::Record record;
    *record.mutable_team() = team.record;
    context_.journal.Put(id, id, record);
    for (const CallKey& key : team.barriers) wakeups_.push_back(key);
    for (const Seat& seat : team.seats) {
      if (seat.call != nullptr) wakeups_.push_back(seat.call->key());
    }
  }
  return true;
}

void Teams::Erase(Team& team) {
  const uint64_t id = team.id;
  topics_.Delete(team.record.name_space(), TopicOf(id));
  context_.journal.Erase(id);
  for (const CallKey& key : team.barriers) wakeups_.push_back(key);
  if (!team.record.superseded()) latest_.erase({team.record.name_space(), team.record.name()});
  unwritten_.erase(id);
  teams_.erase(id);
}

bool Teams::Restore(RowId row, records::Team record) {
  for (int id = 0; id < record.nodes_size(); ++id) {
    if (std::cmp_not_equal(record.nodes(id).info().id(), id)) return false;
  }
  if (record.nodes().empty() ||
      (!record.superseded() && latest_.contains({record.name_space(), record.name()}))) {
    return false;
  }
  Team& team = Add(row, std::move(record));
  for (int id = 0; id < team.record.nodes_size(); ++id) {
    if (IsLive(team.record.nodes(id))) StartGrace(team, id, kGraceAfterRestart);
    if (IsIn(team.record.nodes(id), v1::NODE_STATE_RECOVERING)) StartRecovery(team, id);
  }
  Review(team);
  return true;
}

}  // namespace towline::core
