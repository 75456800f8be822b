#include "client/middleware/node.h"

#include <glog/logging.h>

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <set>
#include <stop_token>
#include <thread>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/memory/memory.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/middleware/runner.h"
#include "common/status.h"

namespace towline::middleware {
namespace {

// How long leaving, or cancelling a task, waits for a coordinator that does not answer.
constexpr absl::Duration kFarewellTimeout = absl::Seconds(3);

std::set<uint32_t> LostNodes(const v1::TeamInfo& team) {
  std::set<uint32_t> lost;
  for (const v1::NodeInfo& node : team.nodes()) {
    if (node.state() == v1::NODE_STATE_DEAD || node.state() == v1::NODE_STATE_RECOVERING) {
      lost.insert(node.id());
    }
  }
  return lost;
}

// One thread reads the team's topic and another watches its state. A third makes the barrier's
// call, which cannot be interrupted, so that the caller can be.
class CoordinatorLink final : public TeamLink {
 public:
  // `team` must outlive it.
  CoordinatorLink(Team& team, Place place, Publisher publisher, Subscription<> subscription)
      : team_(team),
        place_(std::move(place)),
        publisher_(std::move(publisher)),
        subscription_(std::move(subscription)) {}

  Place place() const override { return place_; }

  void Listen(Observer observer) override {
    observer_ = std::move(observer);
    reader_ = std::jthread([this] { Fail(WithContext(Read(), "the team's events")); });
    watcher_ = std::jthread([this] { Fail(WithContext(Watch(), "this node's membership")); });
  }

  absl::Status Send(const Event& event) override {
    return publisher_.Publish(team_.topic(), event);
  }

  absl::Status Barrier(absl::Duration timeout, std::stop_token stop) override {
    std::unique_lock lock(mutex_);
    if (stop.stop_requested() || !changed_.wait(lock, stop, [this] { return !in_barrier_; })) {
      return Interrupted();
    }
    in_barrier_ = true;
    const absl::Cleanup let_next_in = [this] {
      in_barrier_ = false;
      changed_.notify_all();
    };
    // A call that was interrupted has left its arrival to this one.
    if (!arrival_.joinable()) arrival_ = std::jthread([this, timeout] { Arrive(timeout); });
    const bool open = changed_.wait(lock, stop, [this] {
      return answer_.has_value() && (!answer_->ok() || position_ >= (*answer_)->position());
    });
    if (!open) return Interrupted();
    arrival_.join();
    const absl::StatusOr<v1::BarrierResponse> answer = *std::exchange(answer_, std::nullopt);
    if (answer.ok() && answer->finished()) {
      lock.unlock();
      Tell(observer_.on_finish);
      lock.lock();
    }
    return answer.status();
  }

  absl::Status Finish() override {
    absl::Status status = publisher_.Flush();
    status.Update(team_.Finish(absl::InfiniteFuture()));
    return status;
  }

  void Leave(const absl::Status& failure) override {
    leaving_.request_stop();
    subscription_.Cancel();
    const absl::Status status =
        team_.Leave(failure.ok() ? "" : failure.ToString(), absl::Now() + kFarewellTimeout);
    LOG_IF(WARNING, !status.ok() && failure.ok()) << "leaving the team: " << status;
    const std::scoped_lock observer_is_idle(telling_);
  }

 private:
  static absl::Status Interrupted() {
    return absl::CancelledError(
        "the barrier was left, as the step has failed or the chain stopped");
  }

  template <typename Function, typename... Arguments>
  void Tell(const Function& function, Arguments&&... arguments) {
    const std::scoped_lock lock(telling_);
    if (!leaving_.stop_requested()) function(std::forward<Arguments>(arguments)...);
  }

  void Fail(const absl::Status& error) { Tell(observer_.on_failure, error); }

  // Read and Watch end only with an error, which after Leave is CANCELLED.
  absl::Status Read() {
    while (true) {
      TOWLINE_ASSIGN_OR_RETURN(const auto received, subscription_.Poll());
      if (received.has_value() && !received->value().type().empty()) {
        absl::StatusOr<Event> event = FromPacket<Event>(received->value());
        if (event.ok() && event->node_id() != place_.node_id &&
            !absl::StartsWith(event->name(), "towline.")) {
          Tell(observer_.on_event, *std::move(event));
        }
      }
      const std::scoped_lock lock(mutex_);
      position_ = subscription_.cursor().position();
      changed_.notify_all();
    }
  }

  absl::Status Watch() {
    bool finished = false;
    std::set<uint32_t> lost;
    const auto has_news = [&](const v1::TeamInfo& team) {
      return team.finished() != finished || LostNodes(team) != lost;
    };
    while (true) {
      TOWLINE_ASSIGN_OR_RETURN(const v1::TeamInfo team,
                               team_.Await(has_news, absl::InfiniteFuture()));
      const std::set<uint32_t> known = std::exchange(lost, LostNodes(team));
      for (const v1::NodeInfo& node : team.nodes()) {
        if (!lost.contains(node.id()) || known.contains(node.id())) continue;
        Event event;
        event.set_name(kNodeLostEvent);
        event.set_node_id(node.id());
        event.mutable_payload()->set_data(node.failure());
        Tell(observer_.on_event, std::move(event));
      }
      if (std::exchange(finished, team.finished()) || !finished) continue;
      std::unique_lock lock(mutex_);
      changed_.wait(lock, leaving_.get_token(), [&] { return position_ >= team.position(); });
      lock.unlock();
      Tell(observer_.on_finish);
    }
  }

  void Arrive(absl::Duration timeout) {
    const absl::Status sent = publisher_.Flush();
    absl::StatusOr<v1::BarrierResponse> answer = sent.ok() ? team_.Barrier(timeout) : sent;
    const std::scoped_lock lock(mutex_);
    answer_ = std::move(answer);
    changed_.notify_all();
  }

  Team& team_;
  const Place place_;
  Publisher publisher_;
  Subscription<> subscription_;
  Observer observer_;
  std::stop_source leaving_;

  // Held while the observer is called, which may call Leave.
  std::recursive_mutex telling_;

  std::mutex mutex_;       // Guards the three below it, and `arrival_`.
  uint64_t position_ = 0;  // The observer has had the events before it.
  bool in_barrier_ = false;
  std::optional<absl::StatusOr<v1::BarrierResponse>> answer_;
  std::condition_variable_any changed_;

  // Leave ends them all.
  std::jthread arrival_;
  std::jthread reader_;
  std::jthread watcher_;
};

absl::StatusOr<std::optional<uint32_t>> NumberFromEnvironment(const char* variable) {
  const std::string text = GetEnv(variable);
  if (text.empty()) return std::nullopt;
  if (uint32_t number = 0; absl::SimpleAtoi(text, &number)) return number;
  return absl::InvalidArgumentError(
      absl::StrCat("$", variable, " must be a whole number, but is `", text, "`"));
}

absl::Status ReadEnvironment(TeamOptions& team) {
  team.name = GetEnv(kTeamVariable);
  TOWLINE_ASSIGN_OR_RETURN(const auto size, NumberFromEnvironment(kTeamSizeVariable));
  if (team.name.empty() || !size.has_value()) {
    return absl::FailedPreconditionError(
        absl::StrCat("there is no team to join: start this program with `towline run`, or set $",
                     kTeamVariable, " and $", kTeamSizeVariable));
  }
  team.size = *size;
  TOWLINE_ASSIGN_OR_RETURN(team.node_id, NumberFromEnvironment(kNodeIdVariable));
  if (std::string role = GetEnv(kRoleVariable); !role.empty()) team.role = std::move(role);
  TOWLINE_ASSIGN_OR_RETURN(const auto restarts, NumberFromEnvironment(kRestartsVariable));
  team.restarted = restarts > 0U;
  TOWLINE_ASSIGN_OR_RETURN(const auto recovery, NumberFromEnvironment(kRecoveryVariable));
  if (recovery.has_value()) team.recovery = absl::Seconds(*recovery);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Node>> Node::Join(NodeOptions options) {
  if (options.team.name.empty()) TOWLINE_RETURN_IF_ERROR(ReadEnvironment(options.team));
  std::vector<std::string>& labels = options.team.labels;
  labels.insert(labels.end(), options.chain.labels.begin(), options.chain.labels.end());
  options.chain.labels = labels;

  TOWLINE_ASSIGN_OR_RETURN(Client client, Client::Connect(options.endpoint, options.client));
  std::unique_ptr<Node> node = absl::WrapUnique(new Node(std::move(client)));
  TOWLINE_ASSIGN_OR_RETURN(node->team_, Team::Join(node->client_, options.team));
  Team& team = *node->team_;
  const SubscribeOptions from_start = {
      .from_start = true, .exclude_own = true, .deadline = options.team.deadline};
  TOWLINE_ASSIGN_OR_RETURN(Subscription<> events,
                           node->client_.Subscribe({team.topic()}, from_start));
  node->chain_ = std::make_unique<Chain>(
      options.chain, std::make_unique<CoordinatorLink>(
                         team, Place{team.node_id(), options.team.size, options.team.role},
                         node->client_.NewPublisher(), std::move(events)));
  return node;
}

Middleware Remote(Client& client, std::string handler, SubmitOptions options) {
  return [&client, handler = std::move(handler), options = std::move(options)](Context& context) {
    const auto task = client.Submit<v1::ContextChanges>(GroupRef::Anonymous(), handler,
                                                        context.ToProto(), options);
    const auto cancel = [&] { client.Cancel(task, absl::Now() + kFarewellTimeout).IgnoreError(); };
    const std::stop_callback on_stop(context.stop_token(), cancel);
    Result<v1::ContextChanges> changes = task.Wait(options.deadline);
    if (!task.ready()) cancel();
    if (!changes.ok()) {
      return WithContext(changes.status(), absl::StrCat("the handler `", handler, "`"));
    }
    context.Apply(*std::move(changes));
    return absl::OkStatus();
  };
}

}  // namespace towline::middleware
