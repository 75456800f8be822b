// What a worker in a user's program reports for handlers that a shutdown or a shortage has hit.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>

#include <atomic>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "common/spawn.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/fake_coordinator.h"
#include "worker/machine/monotonic.h"
#include "worker/worker.h"

namespace towline::testing {
namespace {

class ShutdownTest : public ::testing::Test {
 protected:
  // Has `handler` run as attempt 1.
  void Begin(Handler handler) {
    ASSERT_OK(worker_.HandleRaw("h", std::move(handler)));
    ASSERT_OK(worker_.Start());
    coordinator_.AcknowledgeAll();
    coordinator_.Send("batches { handler: 'h' tasks { attempt_id: 1 } }");
  }

  v1::FailureReason AwaitReason() { return coordinator_.AwaitOutcome(1).failure().reason(); }

  static absl::Status FailInASubprocess() {
    const pid_t pid = Spawn({.program = "/bin/false", .argv = {"false"}}).value();
    waitpid(pid, nullptr, 0);
    return absl::UnknownError("the subprocess failed");
  }

  FakeCoordinator coordinator_;
  Worker worker_{coordinator_.Options(1)};
};

TEST_F(ShutdownTest, AnErrorInADrainIsBlamedOnTheSignalIfThereWereSubprocesses) {
  Begin([this](TaskContext& /*context*/) {
    worker_.Drain();
    return FailInASubprocess();
  });
  EXPECT_EQ(AwaitReason(), v1::FAILURE_REASON_WORKER_LOST);
}

TEST_F(ShutdownTest, TasksWithoutASlotStartBesideABusyOneAndAreStoppedAfterIt) {
  absl::Notification release;
  std::atomic<int> living = 0;
  ASSERT_OK(worker_.HandleRaw("life", [&](TaskContext& context) {
    ++living;
    context.WaitForCancellation(kPatience);
    --living;
    return absl::OkStatus();
  }));
  Begin([&](TaskContext& /*context*/) {
    release.WaitForNotificationWithTimeout(kPatience);
    return living == 1 ? absl::OkStatus() : absl::UnknownError("it was stopped too soon");
  });
  coordinator_.Send(
      "batches { handler: 'life' without_slot: true tasks { attempt_id: 2 } tasks { attempt_id: 3 "
      "} }");
  ASSERT_TRUE(Eventually([&] { return living == 2; }));
  coordinator_.Send("cancel: 2");
  EXPECT_EQ(coordinator_.AwaitOutcome(2).failure().reason(), v1::FAILURE_REASON_CANCELLED);
  worker_.Drain();
  coordinator_.Await([](const v1::WorkRequest& heard) { return heard.draining(); });
  release.Notify();
  EXPECT_FALSE(coordinator_.AwaitOutcome(1).has_failure());
  EXPECT_EQ(coordinator_.AwaitGoodbye().outcomes_size() + living, 2);
  EXPECT_OK(worker_.Wait());
}

TEST_F(ShutdownTest, AHandlerThatWatchesKnowsBetter) {
  Begin([this](TaskContext& context) {
    context.WatchForShutdown([] { return false; });
    worker_.Drain();
    return FailInASubprocess();
  });
  EXPECT_EQ(AwaitReason(), v1::FAILURE_REASON_ERROR);
}

TEST_F(ShutdownTest, ASuccessWaitsAMomentForTheSignalToReachTheWorker) {
  Begin([this](TaskContext& context) {
    absl::SleepFor(absl::Milliseconds(100));
    context.WatchForShutdown([this, end = internal::MonotonicNow()] {
      EXPECT_GE(internal::MonotonicNow() - end, absl::Milliseconds(1));
      worker_.Drain();
      return true;
    });
    return absl::OkStatus();
  });
  EXPECT_EQ(AwaitReason(), v1::FAILURE_REASON_WORKER_LOST);
}

TEST_F(ShutdownTest, ThatWaitIsNoPartOfTheTimeOut) {
  ASSERT_OK(worker_.HandleRaw("h", [](TaskContext& context) {
    context.WatchForShutdown([] { return true; });
    return absl::UnknownError("killed alone");
  }));
  ASSERT_OK(worker_.Start());
  coordinator_.AcknowledgeAll();
  coordinator_.Send(
      "batches { handler: 'h' tasks { attempt_id: 1 } timeout { nanos: 450000000 } }");
  EXPECT_EQ(AwaitReason(), v1::FAILURE_REASON_ERROR);
}

TEST_F(ShutdownTest, APostponedTaskIsReturnedAndRunsLater) {
  Begin([](TaskContext& context) {
    if (context.index() == 0) context.Postpone(absl::ResourceExhaustedError("no descriptors"));
    return absl::OkStatus();
  });
  const v1::WorkRequest heard =
      coordinator_.Await([](const v1::WorkRequest& all) { return !all.returned().empty(); });
  EXPECT_THAT(heard.returned(), ::testing::ElementsAre(1));
  EXPECT_THAT(heard.outcomes(), ::testing::IsEmpty());

  // It may give back further tasks before it has room again.
  for (int id = 2; id < 100; ++id) {
    coordinator_.Send(
        absl::StrCat("batches { handler: 'h' tasks { index: 1 attempt_id: ", id, "}}"));
    const v1::WorkRequest next = coordinator_.Await([id](const v1::WorkRequest& all) {
      return all.returned_size() + all.outcomes_size() == id;
    });
    if (!next.outcomes().empty()) return;
  }
  FAIL() << "no task ran again";
}

}  // namespace
}  // namespace towline::testing
