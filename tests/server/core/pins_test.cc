#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/server/core/rig.h"

namespace towline::testing {
namespace {

using enum absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

constexpr char kToA[] = "workers { name: 'a' } ";
constexpr char kAdoptingA[] =
    "name: 'a' incarnation: 7 capabilities { adoption_grace { seconds: 10 } } ";

class Pins : public CoreRig {
 protected:
  // Runs all that the worker gets, and returns the inputs.
  std::vector<std::string> RunAll(FakeWorker& worker) {
    std::vector<std::string> inputs;
    while (!worker.held.empty()) {
      inputs.push_back(worker.held.front().task.input().data());
      Succeed(worker);
    }
    return inputs;
  }
};

TEST_F(Pins, StartInTheOrderOfAcceptanceAndBeforeOtherTasks) {
  FakeWorker& a = Join("name: 'a'");
  Submit("plain", 2);
  StallStore();
  Send(
      "submit { group { name: 'x' } handler: 'work' inputs { data: 'x0' } workers { name: 'a' } }");
  Submit("y", 2, absl::StrCat(kToA, "group_options { durable: false } options { priority: 9 }"));
  ResumeStore();
  Submit("z", 1, kToA);
  EXPECT_THAT(Info("z").waiting_reasons(), ElementsAre(HasSubstr("pinned")));
  EXPECT_THAT(RunAll(a), ElementsAre("plain0", "x0", "y0", "y1", "z0", "plain1"));
}

TEST_F(Pins, OneThatBacksOffHoldsUpTheRestUntilItIsCancelled) {
  FakeWorker& a = Join("name: 'a'");
  Submit("x", 2, absl::StrCat(kToA, "options { retries: 5 }"));
  Fail(a);
  EXPECT_THAT(a.held, IsEmpty());
  Advance(absl::Seconds(1));
  EXPECT_EQ(a.held.at(0).task.index(), 0);
  Fail(a);
  EXPECT_OK(Call("cancel { group { name: 'x' } indices: 0 }"));
  EXPECT_THAT(RunAll(a), ElementsAre("x1"));
}

TEST_F(Pins, NeverMoveAndSayThatTheStateIsLost) {
  FakeWorker& a = Join("name: 'a'");
  const uint64_t incarnation = Call("list_workers {}")->list_workers().workers(0).incarnation();
  FakeWorker& idle = Join();
  Submit("x", 2, kToA);
  EXPECT_TRUE(a.held.at(0).batch.pinned());
  FakeWorker& successor = Join("name: 'a'");
  Submit("x", 1, absl::StrCat("workers { name: 'a' incarnation: ", incarnation, " }"));
  EXPECT_TRUE(idle.held.empty() && successor.held.empty());
  const std::vector<v1::Result> results = Finished("x");
  ASSERT_THAT(results, SizeIs(3));
  for (const v1::Result& result : results) {
    EXPECT_EQ(result.failure().reason(), v1::FAILURE_REASON_STATE_LOST);
    EXPECT_EQ(result.failure().message(), "worker `a` is gone, and its state is lost");
  }
}

TEST_F(Pins, ArePrefetchedButNeverRetracted) {
  FakeWorker& a = Join("name: 'a' capabilities { prefetch: true }");
  Join();
  Submit("x", 100, kToA);
  Succeed(a, 1, absl::Microseconds(1));
  EXPECT_GT(a.held.size(), 1);
  Advance(absl::Seconds(1));
  EXPECT_THAT(a.retracted, IsEmpty());
}

TEST_F(Pins, ABroadcastHasAResultForEveryRank) {
  FakeWorker& a = Join("name: 'a'");
  FakeWorker& b = Join("name: 'b' handlers: 'other'");
  const std::string ranks = "workers { name: 'b' } workers { name: 'a' } ";
  Submit("x", 2, ranks + "shared { data: 's' }");
  EXPECT_EQ(a.held.at(0).batch.shared().data(), "s");
  Submit("x", 2, ranks + "handler: 'other' inputs { data: 'y' } workers { name: 'b' }");
  EXPECT_THAT(RunAll(a), ElementsAre("x1"));
  EXPECT_THAT(RunAll(b), ElementsAre("x0", "y", "x1"));
  EXPECT_EQ(Finished("x").at(3).failure().message(),
            "worker `a` has no handler `other`; it has: work");
}

TEST_F(Pins, SurviveARestartWithTheirWorker) {
  FakeWorker& before = Join(kAdoptingA);
  const uint64_t group = Submit("x", 2, kToA);
  const uint64_t attempt = before.held.at(0).task.attempt_id();
  Restart();
  Submit("y", 1, kToA);
  FakeWorker& after =
      Join(absl::StrCat(kAdoptingA, "claims { attempt_id: ", attempt, " group_id: ", group, " }"));
  after.held = before.held;
  EXPECT_THAT(RunAll(after), ElementsAre("x0", "x1", "y0"));

  Submit("z", 2, kToA);
  Restart();
  Advance(absl::Seconds(10));
  EXPECT_EQ(Info("z").counts().failed(), 2);
}

TEST_F(Pins, AreRefusedWholeIfAWorkerIsUnknown) {
  FakeWorker& a = Join("name: 'a'");
  const std::string submit = absl::StrCat("submit { group { name: 'x' } handler: 'work' ", kToA);
  EXPECT_THAT(Call(submit + "workers { name: 'b' } inputs {} inputs {} }"),
              FailsWith(kNotFound, "no worker `b`"));
  EXPECT_THAT(Call(submit + "workers { name: 'a' } inputs {} }"),
              FailsWith(kInvalidArgument, "2 `workers` for 1 `inputs`"));
  EXPECT_THAT(Call(submit + "inputs {} keys: 'k' }"), FailsWith(kInvalidArgument, "excludes"));
  EXPECT_THAT(a.held, IsEmpty());
}

}  // namespace
}  // namespace towline::testing
