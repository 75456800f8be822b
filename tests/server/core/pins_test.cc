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

// Task 0 of the group "x" hosts the worker `actor`.
class HostedWorkers : public Pins {
 protected:
  static constexpr char kHost[] =
      "name: 'host' incarnation: 1 capabilities { adoption_grace { seconds: 60 } without_slot: "
      "true }";

  void SetUp() override {
    Pins::SetUp();
    host_ = &Join(kHost);
    group_ = Submit("x", 1, "options { without_slot: true at_most_once: true title: 'Counter' }");
    actor_ = absl::StrCat("name: 'actor' incarnation: 7 host { group_id: ", group_, " } ");
  }

  void CallActor(int calls, const std::string& fields = "") {
    Submit("calls", calls, absl::StrCat("workers { ", actor_, "} ", fields));
  }

  FakeWorker& JoinActor(const std::string& fields = "") {
    return Join(actor_ + "capabilities { adoption_grace { seconds: 30 } } " + fields);
  }

  void ExpectLost(size_t calls, const std::string& cause) {
    const std::vector<v1::Result> results = Finished("calls");
    EXPECT_THAT(results, SizeIs(calls));
    for (const v1::Result& result : results) {
      EXPECT_EQ(result.failure().reason(), v1::FAILURE_REASON_STATE_LOST);
      EXPECT_THAT(result.failure().message(), HasSubstr(cause));
    }
  }

  FakeWorker* host_ = nullptr;
  uint64_t group_ = 0;
  std::string actor_;
};

TEST_F(HostedWorkers, CallsWaitForTheWorkerWhichGetsNothingElse) {
  CallActor(2);
  EXPECT_THAT(Info("calls").waiting_reasons(),
              ElementsAre(HasSubstr("task 0 (Counter) of group `x` has yet to start")));
  FakeWorker& actor = JoinActor("handlers: 'rare'");
  Submit("plain", 1, "handler: 'rare'");
  EXPECT_THAT(RunAll(actor), ElementsAre("calls0", "calls1"));
  EXPECT_THAT(Info("plain").waiting_reasons(), ElementsAre("no worker has handler `rare`"));
  EXPECT_THAT(Call("list_workers {}")->list_workers().workers(), SizeIs(1));
}

TEST_F(HostedWorkers, ACallWaitsForItsEdgesAndHoldsUpLaterOnesUnlessTheyFail) {
  FakeWorker& actor = JoinActor();
  Submit("calls", 2);
  CallActor(3, "edges { counts: [1, 1, 0] indices: [0, 1] }");
  EXPECT_THAT(actor.held, IsEmpty());
  host_->held.pop_front();
  Succeed(*host_);
  EXPECT_THAT(RunAll(actor), ElementsAre("calls0"));
  Fail(*host_);
  EXPECT_THAT(RunAll(actor), ElementsAre("calls2"));
}

TEST_F(HostedWorkers, CallsFailWithTheHostsFailureEvenAfterARestart) {
  CallActor(2);
  Fail(*host_);
  ExpectLost(2, "no such library");
  Restart();
  CallActor(1);
  ExpectLost(3, "no such library");
  EXPECT_THAT(JoinActor().closed.value(), FailsWith(kAborted, "has ended"));
}

TEST_F(HostedWorkers, AWorkerThatLeavesFirstWaitsForTheCause) {
  FakeWorker& actor = JoinActor();
  CallActor(2);
  Report(actor, Parse<v1::WorkRequest>("goodbye: true"));
  ExpectLost(0, "");
  Fail(*host_);
  ExpectLost(2, "no such library");
}

TEST_F(HostedWorkers, AWorkerThatIsLostEndsItsHostAndCannotComeAgain) {
  FakeWorker& actor = JoinActor();
  CallActor(2);
  Disconnect(actor);
  Advance(absl::Seconds(30));
  ExpectLost(2, "state is lost");
  EXPECT_THAT(host_->cancelled, SizeIs(1));
  EXPECT_TRUE(JoinActor().closed.has_value());
}

TEST_F(HostedWorkers, TheReleaseOfTheHostEndsTheWorker) {
  FakeWorker& actor = JoinActor();
  CallActor(2);
  ASSERT_OK(Call("release { group { name: 'x' } }"));
  ExpectLost(2, "the task that hosted it has ended");
  EXPECT_THAT(actor.closed.value(), FailsWith(kAborted, "has ended"));
}

TEST_F(HostedWorkers, SurviveARestartAndHoldUpNoOtherTask) {
  CallActor(2);
  const Held call = JoinActor().held.at(0);
  const uint64_t life = host_->held.at(0).task.attempt_id();
  Submit("plain", 1);
  Restart();
  FakeWorker& host =
      Join(absl::StrCat(kHost, " claims { attempt_id: ", life, " group_id: ", group_, " }"));
  EXPECT_THAT(RunAll(host), ElementsAre("plain0"));
  EXPECT_EQ(Call("cancel { group { name: 'calls' } only_unstarted: true }")->cancel().cancelled(),
            0);
  FakeWorker& actor = JoinActor(absl::StrCat("claims { attempt_id: ", call.task.attempt_id(),
                                             " group_id: ", call.batch.group_id(), " }"));
  actor.held.push_front(call);
  EXPECT_THAT(RunAll(actor), ElementsAre("calls0", "calls1"));
}

}  // namespace
}  // namespace towline::testing
