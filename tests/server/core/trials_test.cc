// Which workers are paused for failing everything, and which are not.

#include <cstdint>

#include "tests/server/core/rig.h"

namespace towline::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

class WorkerTrials : public CoreRig {
 protected:
  // Ends the worker's oldest attempt, with a failure if its index is in [begin, end).
  void RunWithBadInputs(FakeWorker& worker, uint64_t begin, uint64_t end) {
    const uint64_t index = worker.held.front().task.index();
    const bool is_bad = index >= begin && index < end;
    is_bad ? Fail(worker) : Succeed(worker);
  }

  v1::WorkerInfo FirstWorker() { return Call("list_workers {}").value().list_workers().workers(0); }
};

TEST_F(WorkerTrials, PausesAWorkerThatFailsEverythingWhileAnotherSucceeds) {
  Submit("g", 1000);
  FakeWorker& broken = Join("name: 'a'");
  FakeWorker& sound = Join("name: 'b'");
  Succeed(sound);
  while (!broken.held.empty()) Fail(broken);
  EXPECT_EQ(Info("g").counts().failed(), 15);
  EXPECT_EQ(FirstWorker().state(), v1::WORKER_STATE_PAUSED);
  EXPECT_THAT(FirstWorker().state_detail(), HasSubstr("no such library"));
  EXPECT_THAT(Info("g").waiting_reasons(), ElementsAre(HasSubstr("paused")));

  // It gets one more chance after a while, and a longer pause if it misses that.
  Advance(absl::Seconds(2));
  Fail(broken);
  Advance(absl::Seconds(3));
  EXPECT_THAT(broken.held, IsEmpty());
  Advance(absl::Seconds(1));
  Succeed(broken);
  EXPECT_EQ(FirstWorker().state(), v1::WORKER_STATE_ACTIVE);
}

TEST_F(WorkerTrials, AnotherGroupIsNoEvidenceAgainstAWorker) {
  Submit("long", 2);
  Succeed(Join("name: 'b'"));
  Advance(absl::Seconds(2));
  FakeWorker& healthy = Join("name: 'a'");
  Submit("bad", 40);
  while (!healthy.held.empty()) Fail(healthy);
  EXPECT_EQ(FirstWorker().state(), v1::WORKER_STATE_ACTIVE);
  EXPECT_EQ(Info("bad").counts().failed(), 40);
}

TEST_F(WorkerTrials, PausesNobodyWhenTheTasksAreAtFault) {
  Submit("g", 100);
  FakeWorker& first = Join();
  FakeWorker& second = Join();
  while (!first.held.empty() || !second.held.empty()) {
    if (!first.held.empty()) Fail(first);
    if (!second.held.empty()) Fail(second);
    ASSERT_EQ(FirstWorker().state(), v1::WORKER_STATE_ACTIVE);
  }
  EXPECT_EQ(Info("g").counts().failed(), 100);
}

TEST_F(WorkerTrials, BadInputsSideBySideKeepNoSoundWorkerFromWork) {
  Submit("g", 400);
  FakeWorker& unlucky = Join("name: 'a'");
  FakeWorker& other = Join("name: 'b'");
  Succeed(other);
  while (!unlucky.held.empty()) RunWithBadInputs(unlucky, 10, 210);
  EXPECT_EQ(FirstWorker().state(), v1::WORKER_STATE_ACTIVE);
  EXPECT_EQ(Info("g").counts().failed(), 200);
  EXPECT_EQ(Info("g").counts().waiting(), 0);
}

TEST_F(WorkerTrials, ASampleThatKeepsRunningEndsTheTrial) {
  Submit("g", 1000);
  FakeWorker& unlucky = Join("name: 'a' slots: 16");
  Succeed(Join("name: 'b'"));
  for (int i = 0; i < 16; ++i) Fail(unlucky);
  Advance(absl::Seconds(1));
  EXPECT_THAT(unlucky.held, SizeIs(16));
}

TEST_F(WorkerTrials, ABrokenWorkerSparesAGroupOfLongTasks) {
  Submit("g", 1000);
  FakeWorker& broken = Join("name: 'a' slots: 8");
  Join("name: 'b'");
  while (!broken.held.empty()) Fail(broken);
  // Nothing is known yet of how the other does.
  EXPECT_EQ(FirstWorker().state(), v1::WORKER_STATE_ACTIVE);
  Advance(absl::Seconds(1));
  EXPECT_EQ(FirstWorker().state(), v1::WORKER_STATE_PAUSED);
  for (int second = 0; second < 60; ++second) {
    Advance(absl::Seconds(1));
    while (!broken.held.empty()) Fail(broken);
  }
  EXPECT_LT(Info("g").counts().failed(), 30);
}

TEST_F(WorkerTrials, APauseEndsWhenTheTasksFailElsewhereToo) {
  Submit("g", 1000);
  FakeWorker& first = Join("name: 'a'");
  FakeWorker& second = Join("name: 'b'");
  Succeed(second);
  while (!first.held.empty()) Fail(first);
  ASSERT_EQ(FirstWorker().state(), v1::WORKER_STATE_PAUSED);
  for (int i = 0; i < 15; ++i) Fail(second);
  EXPECT_EQ(FirstWorker().state(), v1::WORKER_STATE_ACTIVE);
  EXPECT_THAT(first.held, SizeIs(1));
}

TEST_F(WorkerTrials, ALoneWorkerKeepsTheOrderOfTasksThatFail) {
  Submit("g", 40);
  FakeWorker& worker = Join();
  for (uint64_t index = 0; index < 40; ++index) {
    ASSERT_THAT(worker.held, SizeIs(1));
    EXPECT_EQ(worker.held.front().task.index(), index);
    Fail(worker);
  }
}

}  // namespace
}  // namespace towline::testing
