// Tasks that a slot has reserved for a delegate.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <memory>
#include <set>
#include <vector>

#include "absl/synchronization/notification.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/fake_coordinator.h"
#include "worker/runtime/attempt.h"
#include "worker/worker.h"

namespace towline::testing {
namespace {

// Starts the first two of the reserved tasks at once, and no others.
class EagerDelegate final : public internal::Delegate {
 public:
  void Allow(size_t count) override { unstarted_ = count - std::min<size_t>(count, 2); }
  size_t Revoke(size_t most) override {
    const size_t count = std::min(most, unstarted_);
    unstarted_ -= count;
    return count;
  }
  bool has_next_outcome() const override { return false; }

 private:
  size_t unstarted_ = 0;
};

// A worker with one slot, whose attempt 1 has reserved 2 to 5, and runs until `release_`.
class ReserveTest : public ::testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK(worker_.HandleRaw("delegating", [this](TaskContext& context) {
      auto& attempt = static_cast<internal::Attempt&>(context);
      if (attempt.input().data() != "first") return absl::OkStatus();
      attempt.delegate = std::make_unique<EagerDelegate>();
      EXPECT_EQ(attempt.Reserve(10, 10).data(), "abcd");
      reserved_.Notify();
      release_.WaitForNotificationWithTimeout(kPatience);
      return absl::OkStatus();
    }));
    ASSERT_OK(worker_.Start());
    coordinator_.Send(Tasks("delegating", 1, {"first", "a", "b", "c", "d"}));
    ASSERT_TRUE(reserved_.WaitForNotificationWithTimeout(kPatience));
  }

  void TearDown() override { coordinator_.AcknowledgeAll(); }

  std::vector<uint64_t> AwaitReturned(int count) {
    const v1::WorkRequest heard = coordinator_.Await(
        [count](const v1::WorkRequest& request) { return request.returned_size() >= count; });
    return {heard.returned().begin(), heard.returned().end()};
  }

  absl::Notification reserved_;
  absl::Notification release_;
  FakeCoordinator coordinator_;
  Worker worker_{coordinator_.Options(1)};
};

TEST_F(ReserveTest, ADrainReturnsOnlyWhatHasNotStarted) {
  worker_.Drain();
  EXPECT_THAT(AwaitReturned(2), ::testing::ElementsAre(4, 5));
  release_.Notify();
  for (const uint64_t id : {1, 2, 3}) EXPECT_FALSE(coordinator_.AwaitOutcome(id).has_failure());
}

TEST_F(ReserveTest, CancelReachesOnlyTheTaskThatIsRunning) {
  coordinator_.Send("cancel: [1, 3, 5]");
  EXPECT_THAT(AwaitReturned(1), ::testing::ElementsAre(5));
  release_.Notify();
  for (const uint64_t id : {1, 2, 4}) EXPECT_FALSE(coordinator_.AwaitOutcome(id).has_failure());
  EXPECT_EQ(coordinator_.AwaitOutcome(3).failure().reason(), v1::FAILURE_REASON_CANCELLED);
}

TEST_F(ReserveTest, AnotherIsReturnedForOneThatHasStarted) {
  coordinator_.Send("retract: 3");
  EXPECT_THAT(AwaitReturned(1), ::testing::ElementsAre(5));
  release_.Notify();
}

TEST_F(ReserveTest, TheyAreClaimedOnTheNextStream) {
  coordinator_.HangUp(absl::UnavailableError("restarting"));
  const v1::Hello hello = coordinator_.AwaitHello().hello();
  std::multiset<uint64_t> claimed;
  for (const v1::Claim& claim : hello.claims()) claimed.insert(claim.attempt_id());
  EXPECT_THAT(claimed, ::testing::ElementsAre(1, 2, 3, 4, 5));
  release_.Notify();
}

}  // namespace
}  // namespace towline::testing
