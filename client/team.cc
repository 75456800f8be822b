#include "client/team.h"

#include <glog/logging.h>

#include <atomic>
#include <utility>

#include "absl/time/clock.h"
#include "client/client.h"
#include "client/internal/backend.h"
#include "client/internal/requests.h"
#include "client/internal/session.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "common/time.h"

namespace towline {
namespace client_internal {
namespace {

// How long the destructor waits for its LeaveTeam. A node that it misses counts as dead.
constexpr absl::Duration kLeaveTimeout = absl::Seconds(5);

// The JoinTeam call, which comes back to the same run. The session's lock guards it.
class Membership final : public Call {
 public:
  explicit Membership(const v1::JoinTeamRequest& request) : Call(Kind::kStream) {
    *message().mutable_join_team() = request;
  }

  std::optional<v1::JoinTeamResponse> latest;
  std::atomic<bool> finished = false;
  absl::Status status;
  absl::CondVar changed;

 private:
  size_t OnSend() override {
    if (latest.has_value()) message().mutable_join_team()->set_team_id(latest->team().id());
    return Call::OnSend();
  }

  bool OnReply(v1::Reply& reply, const Envelope& /*envelope*/) override {
    if (reply.join_team().has_team()) latest = reply.join_team();
    if (reply.join_team().team().finished()) finished = true;
    if (reply.last()) status.Update(absl::AbortedError("the coordinator ended the membership"));
    changed.SignalAll();
    return false;
  }

  void OnError(absl::Status error) override {
    status.Update(std::move(error));
    changed.SignalAll();
  }
};

// One Barrier call. It is a stream so that abandoning it hangs up.
class Arrival final : public Call {
 public:
  explicit Arrival(absl::CondVar& changed) : Call(Kind::kStream), changed_(changed) {}

  std::optional<absl::StatusOr<v1::BarrierResponse>> answer;

 private:
  bool OnReply(v1::Reply& reply, const Envelope& /*envelope*/) override {
    answer = reply.barrier();
    changed_.SignalAll();
    return true;
  }

  void OnError(absl::Status error) override {
    answer = std::move(error);
    changed_.SignalAll();
  }

  absl::CondVar& changed_;
};

absl::StatusOr<v1::JoinTeamRequest> MakeRequest(const TeamOptions& options) {
  v1::JoinTeamRequest request;
  TOWLINE_RETURN_IF_ERROR(CheckName("the team's name", options.name));
  if (!options.role.empty()) TOWLINE_RETURN_IF_ERROR(CheckName("the role", options.role));
  TOWLINE_RETURN_IF_ERROR(CheckLimit("a node", options.labels.size(), kMaxLabels, "labels"));
  for (const std::string& label : options.labels) {
    TOWLINE_RETURN_IF_ERROR(CheckName("a label", label));
    request.add_labels(label);
  }
  request.set_team(options.name);
  request.set_size(options.size);
  if (options.node_id.has_value()) request.set_node_id(*options.node_id);
  request.set_incarnation(RandomId());
  request.set_role(options.role);
  if (options.grace.has_value()) towline::ToProto(*options.grace, request.mutable_grace());
  if (options.recovery != absl::ZeroDuration()) {
    towline::ToProto(options.recovery, request.mutable_recovery());
  }
  request.set_restarted(options.restarted);
  return request;
}

class Node final : public Team {
 public:
  Node(std::shared_ptr<Backend> backend, const v1::JoinTeamRequest& request)
      : backend_(std::move(backend)),
        incarnation_(request.incarnation()),
        membership_(std::make_shared<Membership>(request)) {}

  ~Node() override {
    const absl::Status left = Leave("", absl::Now() + kLeaveTimeout);
    LOG_IF(WARNING, !left.ok()) << "leaving the team: " << left;
  }

  absl::Status Start(absl::Time deadline) {
    Session::Lock lock(session());
    session().Open(membership_);
    const auto heard = [this] { return membership_->latest || !membership_->status.ok(); };
    membership_->status.Update(lock.Await(membership_->changed, heard, deadline, "the team"));
    if (!membership_->status.ok()) {
      session().Abandon(*membership_);
      return membership_->status;
    }
    node_id_ = membership_->latest->node_id();
    team_id_ = state().id();
    topic_ = state().topic();
    passed_ = state().barrier();
    return absl::OkStatus();
  }

  uint32_t node_id() const override { return node_id_; }
  const std::string& topic() const override { return topic_; }
  bool finished() const override { return membership_->finished; }

  v1::TeamInfo info() const override {
    const Session::Lock lock(session());
    return state();
  }

  absl::Status status() const override {
    const Session::Lock lock(session());
    return membership_->status;
  }

  absl::StatusOr<v1::TeamInfo> Await(absl::FunctionRef<bool(const v1::TeamInfo&)> condition,
                                     absl::Time deadline) override {
    const Blocking blocking(backend_->options.on_block);
    Session::Lock lock(session());
    const auto done = [&] { return !membership_->status.ok() || condition(state()); };
    TOWLINE_RETURN_IF_ERROR(lock.Await(membership_->changed, done, deadline, "the team"));
    TOWLINE_RETURN_IF_ERROR(membership_->status);
    return state();
  }

  absl::StatusOr<v1::BarrierResponse> Barrier(absl::Duration timeout) override {
    const auto arrival = std::make_shared<Arrival>(membership_->changed);
    v1::BarrierRequest& request = *arrival->message().mutable_barrier();
    request.set_team_id(team_id_);
    request.set_incarnation(incarnation_);
    if (timeout != absl::InfiniteDuration()) towline::ToProto(timeout, request.mutable_timeout());

    const Blocking blocking(backend_->options.on_block);
    Session::Lock lock(session());
    TOWLINE_RETURN_IF_ERROR(membership_->status);
    request.set_number(passed_ + 1);
    // Silence is no sign of trouble here, so it is the membership that runs out of patience.
    session().Open(arrival, absl::InfiniteDuration());
    const auto done = [&] { return arrival->answer.has_value() || !membership_->status.ok(); };
    const absl::Status waited =
        lock.Await(membership_->changed, done, absl::InfiniteFuture(), "the barrier");
    session().Abandon(*arrival);
    TOWLINE_RETURN_IF_ERROR(waited);
    if (!arrival->answer.has_value()) return membership_->status;
    TOWLINE_ASSIGN_OR_RETURN(v1::BarrierResponse response, *std::move(arrival->answer));
    ++passed_;
    if (response.finished()) membership_->finished = true;
    return response;
  }

  absl::Status Finish(absl::Time deadline) override {
    v1::Call call;
    call.mutable_finish_team()->set_team_id(team_id_);
    TOWLINE_RETURN_IF_ERROR(session().Invoke(call, deadline).status());
    membership_->finished = true;
    return absl::OkStatus();
  }

  absl::Status Leave(absl::string_view failure, absl::Time deadline) override {
    if (const Session::Lock lock(session()); membership_->status.ok()) {
      membership_->status = absl::CancelledError("the node has left its team");
      membership_->changed.SignalAll();
    } else {
      return absl::OkStatus();
    }
    v1::Call call;
    v1::LeaveTeamRequest& request = *call.mutable_leave_team();
    request.set_team_id(team_id_);
    request.set_incarnation(incarnation_);
    request.set_failure(ToUtf8(failure, kMaxNameBytes));
    absl::Status left = session().Invoke(call, deadline).status();
    const Session::Lock lock(session());
    session().Abandon(*membership_);
    return left;
  }

 private:
  Session& session() const { return backend_->session; }

  // Needs the session's lock.
  const v1::TeamInfo& state() const { return membership_->latest->team(); }

  const std::shared_ptr<Backend> backend_;
  const std::string incarnation_;
  const std::shared_ptr<Membership> membership_;

  // Fixed by Start.
  uint32_t node_id_ = 0;
  uint64_t team_id_ = 0;
  std::string topic_;

  uint64_t passed_ = 0;  // The number of the last barrier. The session's lock guards it.
};

}  // namespace
}  // namespace client_internal

absl::StatusOr<std::unique_ptr<Team>> Team::Join(Client& client, const TeamOptions& options) {
  TOWLINE_ASSIGN_OR_RETURN(const v1::JoinTeamRequest request,
                           client_internal::MakeRequest(options));
  auto node = std::make_unique<client_internal::Node>(client_internal::BackendOf(client), request);
  TOWLINE_RETURN_IF_ERROR(node->Start(options.deadline));
  return node;
}

}  // namespace towline
