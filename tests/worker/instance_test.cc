// What a worker does with pinned tasks, and with the calls of an instance.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/fake_coordinator.h"
#include "worker/instance_host.h"

namespace towline::testing {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

v1::WorkResponse Calls(const std::string& method, uint64_t first_id,
                       const std::vector<std::string>& inputs) {
  v1::WorkResponse response = Tasks(method, first_id, inputs);
  response.mutable_batches(0)->set_pinned(true);
  return response;
}

// Keeps the replies of its calls, for the test to send.
class Desk {
 public:
  void Keep(Reply<int> reply) {
    const absl::MutexLock lock(&mutex_);
    threads_.insert(std::this_thread::get_id());
    replies_.push_back(std::move(reply));
  }

  // Waits until it has `count`, and takes all that it has.
  std::deque<Reply<int>> Take(size_t count) {
    const auto enough = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return replies_.size() >= count;
    };
    const absl::MutexLock lock(&mutex_, absl::Condition(&enough));
    return std::exchange(replies_, {});
  }

  size_t threads() {
    const absl::MutexLock lock(&mutex_);
    return threads_.size();
  }

 private:
  absl::Mutex mutex_;
  std::deque<Reply<int>> replies_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<std::thread::id, std::hash<std::thread::id>> threads_ ABSL_GUARDED_BY(mutex_);
};

class HostTest : public ::testing::Test {
 protected:
  void Start(const InstanceOptions& options) {
    coordinator_.AcknowledgeAll();
    InstanceHost<Desk> host(*worker_, options, [this] {
      auto desk = std::make_unique<Desk>();
      desk_ = desk.get();
      return desk;
    });
    ASSERT_OK(host.Method("keep", &Desk::Keep));
    ASSERT_OK(host.Method("plain", [](Desk& /*desk*/, int n) { return n + 1; }));
    ASSERT_OK(
        host.Method("now", [](Desk& /*desk*/, int n, Reply<int> reply) { reply.Send(n + 2); }));
    ASSERT_OK(host.Method(
        "throw", [](Desk& /*desk*/, Reply<int> /*reply*/) { throw std::runtime_error("boom"); }));
    ASSERT_OK(host.Method("hold", [this](Desk& /*desk*/) {
      running_.Notify();
      release_.WaitForNotificationWithTimeout(kPatience);
    }));
    ASSERT_OK(worker_->Start());
  }

  // Returns what the worker has said, once it has read all that was sent.
  v1::WorkRequest Sync() {
    const uint64_t probe = ++last_probe_;
    v1::WorkResponse response = Tasks("echo", probe, {""});
    response.add_retract(probe);
    coordinator_.Send(response);
    return coordinator_.Await([probe](const v1::WorkRequest& heard) {
      return std::ranges::count(heard.returned(), probe) > 0;
    });
  }

  static constexpr uint64_t kFirstProbe = 1'000'000;
  uint64_t last_probe_ = kFirstProbe - 1;
  absl::Notification running_;
  absl::Notification release_;
  Desk* desk_ = nullptr;
  FakeCoordinator coordinator_;
  std::optional<Worker> worker_{std::in_place, coordinator_.Options(7)};
};

constexpr InstanceOptions kAsync = {.mode = InstanceMode::kAsync, .threads = 2};

TEST_F(HostTest, ThousandsAreInFlightOnAFewThreadsAndNoMoreThanTheBound) {
  constexpr int kBound = 3000;
  Start({.mode = InstanceMode::kAsync, .max_in_flight = kBound, .threads = 2});
  EXPECT_EQ(coordinator_.AwaitHello().hello().slots(), kBound);
  coordinator_.Send(Calls("keep", 1, std::vector<std::string>(kBound + 5)));
  std::deque<Reply<int>> replies = desk_->Take(kBound);
  EXPECT_THAT(Sync().outcomes(), IsEmpty());
  EXPECT_EQ(replies.size() + desk_->Take(0).size(), kBound);
  EXPECT_LE(desk_->threads(), 2);

  for (Reply<int>& reply : replies) reply.Send(1);
  for (Reply<int>& reply : desk_->Take(5)) reply.Send(2);
  EXPECT_EQ(coordinator_.AwaitOutcome(kBound + 5).output().data(), "2");
}

TEST_F(HostTest, AQuickReplyDoesNotWaitForOlderCallsOrForAThread) {
  Start({.mode = InstanceMode::kAsync, .threads = 1});
  coordinator_.Send(Calls("keep", 1, {"", ""}));
  coordinator_.Send(Calls("plain", 3, {"10"}));
  coordinator_.Send(Calls("now", 4, {"10"}));
  coordinator_.Send(Calls("hold", 5, {""}));
  EXPECT_EQ(coordinator_.AwaitOutcome(3).output().data(), "11");
  EXPECT_EQ(coordinator_.AwaitOutcome(4).output().data(), "12");

  running_.WaitForNotification();
  std::deque<Reply<int>> replies = desk_->Take(2);
  replies[1].Send(22);
  EXPECT_EQ(coordinator_.AwaitOutcome(2).output().data(), "22");
  EXPECT_EQ(Sync().outcomes_size(), 3);
  replies[0].Send(absl::UnknownError("too late"));
  replies[0].Send(5);
  EXPECT_EQ(coordinator_.AwaitOutcome(1).failure().message(), "too late");
  release_.Notify();
}

TEST_F(HostTest, ADroppedReplyOrAnExceptionFailsOnlyItsCall) {
  Start(kAsync);
  coordinator_.Send(Calls("keep", 1, {""}));
  desk_->Take(1);
  EXPECT_THAT(coordinator_.AwaitOutcome(1).failure().message(), HasSubstr("dropped its reply"));

  coordinator_.Send(Calls("throw", 2, {""}));
  const v1::Failure thrown = coordinator_.AwaitOutcome(2).failure();
  EXPECT_THAT(thrown.message(), HasSubstr("boom"));
  EXPECT_THAT(thrown.stack_trace(), HasSubstr("instance_test.cc"));

  coordinator_.Send(Calls("now", 3, {"no number", "1"}));
  EXPECT_THAT(coordinator_.AwaitOutcome(3).failure().message(), HasSubstr("bad input"));
  EXPECT_EQ(coordinator_.AwaitOutcome(4).output().data(), "3");
}

TEST_F(HostTest, CancellationAndTimeOutReachWhoeverHasTheReply) {
  Start(kAsync);
  coordinator_.Send(Calls("keep", 1, {""}));
  std::deque<Reply<int>> replies = desk_->Take(1);
  const auto on_cancel = replies[0].task().OnCancel([&replies] { replies[0].Send(0); });
  coordinator_.Send("cancel: 1");
  EXPECT_EQ(coordinator_.AwaitOutcome(1).failure().reason(), v1::FAILURE_REASON_CANCELLED);

  coordinator_.Send(
      "batches { handler: 'keep' tasks { attempt_id: 2 } timeout { nanos: 1000000 }}");
  for (Reply<int>& reply : desk_->Take(1)) EXPECT_TRUE(reply.task().WaitForCancellation(kPatience));
  EXPECT_EQ(coordinator_.AwaitOutcome(2).failure().reason(), v1::FAILURE_REASON_TIMED_OUT);
}

TEST_F(HostTest, CallsThatAwaitTheirReplyAreClaimedOnANewStream) {
  Start(kAsync);
  coordinator_.Send(Calls("keep", 1, {"", ""}));
  std::deque<Reply<int>> replies = desk_->Take(2);
  coordinator_.HangUp(absl::UnavailableError("restart"));
  EXPECT_EQ(coordinator_.AwaitHello().hello().claims_size(), 2);
}

TEST_F(HostTest, SyncModeBeginsNoCallBeforeTheLastIsAnswered) {
  Start({});
  EXPECT_EQ(coordinator_.AwaitHello().hello().slots(), 1);
  coordinator_.Send(Calls("keep", 1, {""}));
  coordinator_.Send(Calls("plain", 2, {"1"}));
  std::deque<Reply<int>> replies = desk_->Take(1);
  EXPECT_THAT(Sync().outcomes(), IsEmpty());
  replies[0].Send(1);
  coordinator_.AwaitOutcome(2);
  EXPECT_EQ(Sync().outcomes(0).attempt_id(), 1);
}

TEST_F(HostTest, ADrainRunsThePinnedTasksAndReturnsTheOthers) {
  Start({});
  coordinator_.Send(Calls("hold", 1, {""}));
  coordinator_.Send(Calls("plain", 2, {"1"}));
  coordinator_.Send(Tasks("plain", 3, {"1"}));
  coordinator_.Send("drain: true");
  coordinator_.Send(Calls("keep", 4, {""}));  // It was on its way.
  Sync();
  release_.Notify();
  desk_->Take(1)[0].Send(4);
  const v1::WorkRequest heard = coordinator_.AwaitGoodbye();
  EXPECT_THAT(heard.returned(), ElementsAre(3, kFirstProbe));
  EXPECT_EQ(heard.outcomes_size(), 3);
  EXPECT_OK(worker_->Wait());
}

TEST_F(HostTest, AStopEndsAWorkerWhoseInstanceKeepsReplies) {
  Start({.mode = InstanceMode::kAsync, .max_in_flight = 2});
  coordinator_.Send(Calls("keep", 1, {"", "", ""}));
  std::deque<Reply<int>> replies = desk_->Take(2);
  desk_->Keep(std::move(replies[0]));
  worker_.reset();
  const v1::WorkRequest heard = coordinator_.AwaitGoodbye();
  EXPECT_THAT(heard.outcomes(), IsEmpty());
  EXPECT_THAT(heard.returned(), IsEmpty());
  EXPECT_TRUE(replies[1].task().cancelled());
  replies[1].Send(1);  // It may outlive the worker.
}

TEST(InstanceHostTest, StartSaysWhatIsWrong) {
  const FakeCoordinator coordinator;
  const auto start = [&](const InstanceOptions& options, const InstanceHost<int>::Initializer& make,
                         int hosts = 1) {
    Worker worker(coordinator.Options(1));
    for (int i = 0; i < hosts; ++i) const InstanceHost<int> host(worker, options, make);
    return worker.Start();
  };
  const auto make = [] { return std::make_unique<int>(); };
  EXPECT_THAT(start({}, [] { return absl::NotFoundError("no model"); }),
              FailsWith(StatusCode::kNotFound, "the instance's initialiser failed: no model"));
  EXPECT_THAT(start({}, []() -> std::unique_ptr<int> { throw std::runtime_error("boom"); }),
              FailsWith(StatusCode::kUnknown, "boom"));
  EXPECT_THAT(start({}, [] { return std::unique_ptr<int>(); }),
              FailsWith(StatusCode::kInternal, "no instance"));
  EXPECT_THAT(start({}, make, 2), FailsWith(StatusCode::kAlreadyExists, "one instance"));
  for (const uint32_t bound : {0, 16385}) {
    EXPECT_THAT(start({.mode = InstanceMode::kAsync, .max_in_flight = bound}, make),
                FailsWith(StatusCode::kInvalidArgument, "max_in_flight"));
  }
}

}  // namespace
}  // namespace towline::testing
