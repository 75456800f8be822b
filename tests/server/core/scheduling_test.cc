// Which task goes to which worker, and when.

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/server/core/rig.h"

namespace towline::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

constexpr char kPrefetches[] = " capabilities { prefetch: true }";

class Scheduling : public CoreRig {
 protected:
  // Has the worker finish microsecond tasks until the core trusts that they are that short.
  void WarmUp(FakeWorker& worker) {
    for (int round = 0; round < 8; ++round)
      Succeed(worker, worker.held.size(), absl::Microseconds(1));
  }

  // Moves the worker's newest attempt to the front.
  static void StartOvertaker(FakeWorker& worker) {
    std::ranges::rotate(worker.held, worker.held.end() - 1);
    EXPECT_TRUE(worker.held.front().batch.overtakes());
  }

  void CutShort(FakeWorker& worker, const std::string& fields) {
    auto request = Parse<v1::WorkRequest>(
        fields + " outcomes { failure { reason: FAILURE_REASON_WORKER_LOST } }");
    request.mutable_outcomes(0)->set_attempt_id(worker.held.front().task.attempt_id());
    worker.held.pop_front();
    Report(worker, request);
  }

  // Parks the worker's newest attempt, after giving it children. `fields` are as for Submit.
  void ParkWithChildren(FakeWorker& worker, int children, const std::string& fields = "") {
    const Held parent = worker.held.back();
    Submit("child", children,
           absl::StrCat("group { parent { group_id: ", parent.batch.group_id(),
                        " index: ", parent.task.index(), " } } ", fields));
    Report(worker, Parse<v1::WorkRequest>(absl::StrCat("parked: ", parent.task.attempt_id())));
  }
};

TEST_F(Scheduling, HigherPriorityStartsFirstAcrossAndWithinGroups) {
  Submit("low", 1, "options { priority: -1 }");
  Submit("mixed", 1);
  Submit("high", 1, "options { priority: 5 }");
  Submit("urgent", 1, "group { name: 'mixed' } options { priority: 9 }");
  FakeWorker& worker = Join();
  for (const char* next : {"urgent0", "high0", "mixed0", "low0"}) {
    ASSERT_THAT(worker.held, SizeIs(1));
    EXPECT_EQ(worker.held[0].task.input().data(), next);
    Succeed(worker);
  }
}

TEST_F(Scheduling, ALateGroupGetsItsShareOfTheSlotsAsTheyFree) {
  const uint64_t early = Submit("early", 1000);
  FakeWorker& worker = Join("slots: 8");
  const uint64_t late = Submit("late", 1000);
  EXPECT_EQ(CountHeld(worker, early), 8);
  for (int i = 0; i < 4; ++i) Succeed(worker);
  for (int i = 0; i < 50; ++i) {
    EXPECT_EQ(CountHeld(worker, late), 4) << "after " << i;
    Succeed(worker);
  }
}

TEST_F(Scheduling, GroupsShareOneSlotByTimeNotByCount) {
  const std::map<uint64_t, absl::Duration> length = {{Submit("long", 1000), absl::Seconds(1)},
                                                     {Submit("short", 1000), absl::Seconds(0.1)}};
  FakeWorker& worker = Join();
  std::map<uint64_t, double> seconds;
  for (int i = 0; i < 500; ++i) {
    const uint64_t group = worker.held.at(0).batch.group_id();
    seconds[group] += absl::ToDoubleSeconds(length.at(group));
    Advance(length.at(group));
    Succeed(worker, 1, length.at(group));
  }
  EXPECT_NEAR(seconds.begin()->second / seconds.rbegin()->second, 1, 0.1);
}

TEST_F(Scheduling, SaysWhatNoWorkerHas) {
  Submit(
      "g", 2,
      "options { required_labels { key: 'gpu' value: 'a100' } resources { key: 'ram' value: 2 } }");
  EXPECT_THAT(Info("g").waiting_reasons(), ElementsAre("no worker has handler `work`"));
  FakeWorker& other = Join("labels { key: 'gpu' value: 't4' } resources { key: 'ram' value: 8 }");
  EXPECT_THAT(Info("g").waiting_reasons(), ElementsAre(HasSubstr("has the labels gpu=a100")));
  const std::string a100 =
      "slots: 2 labels { key: 'gpu' value: 'a100' } resources { key: 'ram' value: ";
  FakeWorker& small = Join(a100 + "1 }");
  EXPECT_THAT(Info("g").waiting_reasons(), ElementsAre(HasSubstr("has the resources ram=2")));
  FakeWorker& fit = Join(a100 + "3 }");
  EXPECT_THAT(Info("g").waiting_reasons(), ElementsAre(HasSubstr("not enough free")));
  EXPECT_THAT(other.held, IsEmpty());
  EXPECT_THAT(small.held, IsEmpty());
  EXPECT_THAT(fit.held, SizeIs(1));
}

TEST_F(Scheduling, SmallUsersOfAResourceDoNotStarveALargeOne) {
  Submit("small", 100, "options { resources { key: 'gpu' value: 1 } }");
  FakeWorker& worker = Join("slots: 8 resources { key: 'gpu' value: 2 }");
  const uint64_t large = Submit("large", 1, "options { resources { key: 'gpu' value: 2 } }");
  Succeed(worker);
  EXPECT_THAT(worker.held, SizeIs(1));
  // The slots that it does not need are not kept for it.
  const uint64_t plain = Submit("plain", 1);
  EXPECT_EQ(CountHeld(worker, plain), 1);
  Succeed(worker);
  EXPECT_EQ(CountHeld(worker, large), 1);
}

TEST_F(Scheduling, PrefetchesThousandsOfShortTasksAndNoLongOnes) {
  Submit("short", 50'000);
  FakeWorker& worker = Join(absl::StrCat("slots: 2", kPrefetches));
  EXPECT_THAT(worker.held, SizeIs(2)) << "nothing is known of them yet";
  WarmUp(worker);
  EXPECT_GT(worker.held.size(), 2000);
  ASSERT_OK(Call("release { group { name: 'short' } }"));
  Succeed(worker, worker.held.size());

  Submit("long", 100);
  for (int i = 0; i < 50; ++i) Succeed(worker, 1, absl::Seconds(1));
  EXPECT_THAT(worker.held, SizeIs(2));
}

TEST_F(Scheduling, OneSlowTaskAmongTrivialOnesDoesNotShrinkTheBatchesButSeveralDo) {
  Submit("g", 60'000);
  FakeWorker& worker = Join(kPrefetches);
  WarmUp(worker);
  const auto held_after = [&](int slow_tasks) {
    v1::WorkRequest report;
    for (; !worker.held.empty(); worker.held.pop_front()) {
      v1::Outcome& outcome = *report.add_outcomes();
      outcome.set_attempt_id(worker.held.front().task.attempt_id());
      const bool slow = std::ssize(worker.held) <= slow_tasks;
      outcome.mutable_run_time()->set_nanos(slow ? 3'000'000 : 1000);
    }
    Report(worker, report);
    return worker.held.size();
  };
  EXPECT_GT(held_after(1), 1000);
  EXPECT_LT(held_after(10), 10);
}

TEST_F(Scheduling, NeverPrefetchesAtMostOnceTasksOrToAPlainWorker) {
  Submit("plain", 100, "handler: 'other'");
  Submit("once", 100, "options { at_most_once: true }");
  FakeWorker& plain = Join("handlers: 'other'");
  FakeWorker& eager = Join(kPrefetches);
  WarmUp(plain);
  WarmUp(eager);
  EXPECT_THAT(plain.held, SizeIs(1));
  EXPECT_THAT(eager.held, SizeIs(1));
}

TEST_F(Scheduling, APrefetchedTaskMovesToAnIdleWorkerOnlyOnceItIsReturned) {
  Submit("g", 10'000);
  FakeWorker& busy = Join(kPrefetches);
  while (Info("g").counts().waiting() > 0) Succeed(busy, busy.held.size(), absl::Microseconds(1));
  Submit("g", 10);
  FakeWorker& idle = Join(kPrefetches);
  const uint64_t running = busy.held.front().task.attempt_id();
  Advance(absl::Milliseconds(2));
  ASSERT_THAT(busy.retracted, ::testing::Not(IsEmpty()));
  EXPECT_THAT(busy.retracted, ::testing::Not(::testing::Contains(running)));
  EXPECT_THAT(idle.held, IsEmpty());

  // While the first stays on one task, the other gets all the rest.
  for (int round = 0; round < 100; ++round) {
    Obey(busy);
    Succeed(idle, idle.held.size(), absl::Microseconds(1));
    Advance(absl::Milliseconds(2));
  }
  EXPECT_THAT(busy.held, SizeIs(1));
  EXPECT_EQ(Info("g").counts().succeeded(), 10'009);
}

TEST_F(Scheduling, TrivialTasksAreSpreadOnlyOnceTheirWorkerIsKnownToBeStuck) {
  std::vector<FakeWorker*> workers(8);
  for (FakeWorker*& worker : workers) worker = &Join(kPrefetches);
  const auto count_busy = [&workers] {
    return std::ranges::count_if(workers, [](const FakeWorker* w) { return !w->held.empty(); });
  };
  // A round trip is 500 us, and a task 1 us.
  for (Submit("g", 200); count_busy() > 0;) {
    Advance(absl::Microseconds(500));
    for (FakeWorker* worker : workers) Succeed(*worker, worker->held.size(), absl::Microseconds(1));
  }
  Submit("g", 64);
  ASSERT_EQ(count_busy(), 1);
  FakeWorker& holder = **std::ranges::max_element(
      workers, {}, [](const FakeWorker* worker) { return worker->held.size(); });
  for (const int busy : {2, 8}) {
    Advance(absl::Microseconds(1600));
    Obey(holder);
    EXPECT_EQ(count_busy(), busy);
  }
}

TEST_F(Scheduling, AWorkerHasLongerToAnswerWhileOthersAreLateToo) {
  FakeWorker& busy = Join(kPrefetches);
  Submit("g", 10'000);
  while (Info("g").counts().waiting() > 0) Succeed(busy, busy.held.size(), absl::Microseconds(1));
  Succeed(busy, busy.held.size() - 1, absl::Microseconds(1));
  FakeWorker& late = Join();
  Submit("g", 1);
  Advance(absl::Milliseconds(20));
  Submit("g", 10);
  ASSERT_THAT(busy.held, SizeIs(11));
  Succeed(late, 1, absl::Microseconds(1));

  Advance(absl::Milliseconds(10));
  EXPECT_THAT(busy.retracted, IsEmpty());
  Advance(absl::Milliseconds(12));
  EXPECT_THAT(busy.retracted, SizeIs(5));
}

TEST_F(Scheduling, TasksThatTurnOutLongDoNotHoldBackAHigherPriority) {
  Submit("bulk", 50'000);
  FakeWorker& worker = Join(kPrefetches);
  WarmUp(worker);
  const uint64_t urgent = Submit("urgent", 1, "options { priority: 1 at_most_once: true }");
  Advance(absl::Milliseconds(100));
  Obey(worker);
  ASSERT_THAT(worker.held, SizeIs(1));
  Succeed(worker);
  EXPECT_EQ(worker.held.at(0).batch.group_id(), urgent);
}

TEST_F(Scheduling, OneTaskOfAGroupWithNothingUnderWayOvertakesAtATime) {
  Submit("bulk", 50'000);
  FakeWorker& worker = Join(kPrefetches);
  WarmUp(worker);
  const uint64_t first = Submit("first", 5);
  const uint64_t second = Submit("second", 1);
  EXPECT_EQ(CountHeld(worker, first), 1);
  EXPECT_EQ(CountHeld(worker, second), 0);
  EXPECT_EQ(worker.held.back().batch.group_id(), first);
  EXPECT_TRUE(worker.held.back().batch.overtakes());

  StartOvertaker(worker);
  Succeed(worker, 1, absl::Microseconds(1));
  EXPECT_EQ(worker.held.back().batch.group_id(), second);
  EXPECT_TRUE(worker.held.back().batch.overtakes());
}

TEST_F(Scheduling, NoTaskOvertakesAHigherPriorityOrIfItNeedsASlotOfItsOwn) {
  Submit("bulk", 5000, "options { priority: 1 }");
  FakeWorker& worker = Join(kPrefetches);
  while (Info("bulk").counts().waiting() > 0)
    Succeed(worker, worker.held.size(), absl::Microseconds(1));
  ASSERT_GT(worker.held.size(), 1);
  EXPECT_EQ(CountHeld(worker, Submit("low", 1)), 0);
  EXPECT_EQ(CountHeld(worker, Submit("once", 1, "options { priority: 2 at_most_once: true }")), 0);
  EXPECT_EQ(CountHeld(worker, Submit("high", 1, "options { priority: 3 }")), 1);
}

TEST_F(Scheduling, NoTaskOvertakesPinnedOnes) {
  FakeWorker& worker = Join(absl::StrCat("name: 'w'", kPrefetches));
  Submit("calls", 1000, "workers { name: 'w' }");
  while (Info("calls").counts().waiting() > 0) Succeed(worker, 1, absl::Microseconds(1));
  Succeed(worker, 1, absl::Microseconds(1));
  ASSERT_GT(worker.held.size(), 1);
  EXPECT_EQ(CountHeld(worker, Submit("lone", 1)), 0);
}

TEST_F(Scheduling, ALongOvertakerKeepsNoTaskFromAnIdleWorker) {
  Submit("bulk", 10'000);
  FakeWorker& busy = Join(kPrefetches);
  while (Info("bulk").counts().waiting() > 0)
    Succeed(busy, busy.held.size(), absl::Microseconds(1));
  const uint64_t lone = Submit("lone", 1);
  StartOvertaker(busy);
  FakeWorker& idle = Join(kPrefetches);
  // Less time in all than it takes tasks to be overdue.
  for (int round = 0; round < 25; ++round) {
    Advance(absl::Milliseconds(2));
    Obey(busy);
    Succeed(idle, idle.held.size(), absl::Microseconds(1));
  }
  EXPECT_EQ(Info("bulk").counts().succeeded(), 10'000);
  EXPECT_EQ(CountHeld(busy, lone), 1);
}

TEST_F(Scheduling, AnOvertakerThatCannotStartMovesToAnIdleWorker) {
  Submit("bulk", 50'000, "handler: 'other'");
  FakeWorker& busy = Join(absl::StrCat("handlers: 'other'", kPrefetches));
  WarmUp(busy);
  const uint64_t lone = Submit("lone", 1);
  ASSERT_EQ(CountHeld(busy, lone), 1);
  FakeWorker& idle = Join();
  Advance(absl::Milliseconds(2));
  Obey(busy);
  EXPECT_EQ(CountHeld(idle, lone), 1);
}

TEST_F(Scheduling, AnAttemptThatAShutdownCutShortCostsNothing) {
  Submit("g", 1, "options { loss_retries: 0 }");
  CutShort(Join(), "draining: true");
  EXPECT_EQ(Info("g").counts().waiting(), 1);

  // A worker that stays cannot say so.
  CutShort(Join(), "");
  EXPECT_EQ(Finished("g").at(0).failure().reason(), v1::FAILURE_REASON_ERROR);
}

TEST_F(Scheduling, BlameNarrowsToTheTaskThatKillsItsWorker) {
  Submit("g", 4, "options { loss_retries: 1 }");
  for (int loss = 0; loss < 2; ++loss) {
    FakeWorker& worker = Join("slots: 4");
    ASSERT_THAT(worker.held, SizeIs(4));
    Disconnect(worker);
  }
  for (FakeWorker* worker = &Join("slots: 4"); !worker->held.empty();) {
    ASSERT_THAT(worker->held, SizeIs(1));
    if (worker->held[0].task.index() != 2) {
      Succeed(*worker);
      continue;
    }
    Restart();  // The counts are stored, but a loss during an outage is not seen.
    Disconnect(Join("slots: 4"));
    worker = &Join("slots: 4");
  }
  EXPECT_EQ(Info("g").counts().succeeded(), 3);
  const v1::Failure failure = Finished("g").at(2).failure();
  EXPECT_EQ(failure.reason(), v1::FAILURE_REASON_WORKER_LOST);
  EXPECT_EQ(failure.attempts(), 4);
}

TEST_F(Scheduling, ChildrenRunBeforeFurtherParents) {
  Submit("parent", 5);
  FakeWorker& worker = Join();
  ParkWithChildren(worker, 1);
  EXPECT_EQ(worker.held.back().task.input().data(), "child0");
}

TEST_F(Scheduling, AtTheBoundOfParkedParentsOnlyDeeperTasksStart) {
  options_.max_parked = 1;
  Restart();
  Submit("parent", 1);
  FakeWorker& worker = Join();
  Submit("parent", 5, "options { priority: 1 }");
  ParkWithChildren(worker, 1);
  ASSERT_THAT(worker.held, SizeIs(2));
  EXPECT_EQ(worker.held.back().task.input().data(), "child0");
}

TEST_F(Scheduling, AtThatBoundOtherGroupsStillStart) {
  options_.max_parked = 1;
  Restart();
  Submit("producer", 2);
  FakeWorker& worker = Join();
  ParkWithChildren(worker, 0);
  EXPECT_THAT(worker.held, SizeIs(1));
  Submit("consumer", 1);
  EXPECT_EQ(worker.held.back().task.input().data(), "consumer0");
}

TEST_F(Scheduling, AWorkerCanBoundItsParkedTasksOfOneDepth) {
  Submit("parent", 5);
  FakeWorker& worker = Join("capabilities { max_parked_alike: 1 }");
  ParkWithChildren(worker, 0);
  EXPECT_THAT(worker.held, SizeIs(1));
  Submit("other", 1);
  EXPECT_THAT(worker.held, SizeIs(2));
}

constexpr char kWithoutSlots[] = " capabilities { without_slot: true prefetch: true }";

TEST_F(Scheduling, TasksWithoutASlotGoToTheWorkerWithTheFewestAndLeaveItsSlotsFree) {
  FakeWorker& unable = Join("handlers: 'life'");
  Submit("lives", 3, "handler: 'life' options { without_slot: true }");
  EXPECT_THAT(Info("lives").waiting_reasons(), ElementsAre(HasSubstr("without a slot")));
  FakeWorker& a = Join(absl::StrCat("handlers: 'life'", kWithoutSlots));
  FakeWorker& b = Join(absl::StrCat("handlers: 'life'", kWithoutSlots));
  EXPECT_TRUE(a.held.at(2).batch.without_slot());
  Submit("g", 9);
  Submit("lives", 3, "handler: 'life' options { without_slot: true }");
  Advance(absl::Seconds(5));
  EXPECT_THAT(unable.held, SizeIs(1));
  EXPECT_THAT(a.held, SizeIs(4));
  EXPECT_THAT(b.held, SizeIs(4));
  EXPECT_TRUE(a.retracted.empty() && b.retracted.empty());
}

TEST_F(Scheduling, NothingWaitsForTheResourcesOfATaskWithoutASlot) {
  FakeWorker& worker = Join(absl::StrCat("resources { key: 'gpu' value: 2 }", kWithoutSlots));
  Submit("life", 1, "options { without_slot: true resources { key: 'gpu' value: 1 } }");
  Submit("both", 1, "options { priority: 1 resources { key: 'gpu' value: 2 } }");
  Submit("one", 1, "options { resources { key: 'gpu' value: 1 } }");
  ASSERT_THAT(worker.held, SizeIs(2));
  EXPECT_EQ(worker.held.back().task.input().data(), "one0");
  Succeed(worker, 2);
  EXPECT_EQ(worker.held.at(0).task.input().data(), "both0");
}

constexpr char kCapOfTwo[] = "options { cap { key: 'k' running: 2 } }";

TEST_F(Scheduling, ACapHoldsAcrossGroupsAndWorkersAndHoldsUpNothingElse) {
  FakeWorker& a = Join(absl::StrCat("slots: 4", kPrefetches));
  FakeWorker& b = Join(absl::StrCat("slots: 4", kPrefetches));
  Submit("x", 20, kCapOfTwo);
  Submit("y", 20, kCapOfTwo);
  EXPECT_THAT(Info("y").waiting_reasons(), ElementsAre(HasSubstr("the cap `k` allows 2")));
  const uint64_t free = Submit("free", 6);
  EXPECT_EQ(CountHeld(a, free) + CountHeld(b, free), 6);
  ASSERT_OK(Call("cancel { group { name: 'free' } }"));
  for (FakeWorker* worker : {&a, &b}) Succeed(*worker, worker->held.size());
  for (int left = 38; left > 0; --left) {
    ASSERT_EQ(a.held.size() + b.held.size(), std::min(left, 2));
    Succeed(a.held.empty() ? b : a, 1, absl::Microseconds(1));
  }
}

TEST_F(Scheduling, AParkedTaskDoesNotCountTowardsItsCap) {
  FakeWorker& worker = Join("slots: 4");
  Submit("parent", 9, kCapOfTwo);
  ParkWithChildren(worker, 2, kCapOfTwo);
  ASSERT_THAT(worker.held, SizeIs(3));
  EXPECT_EQ(worker.held.back().task.input().data(), "child0");
}

TEST_F(Scheduling, AfterARestartCappedTasksWaitUntilTheWorkersAreBack) {
  const std::string hello =
      "name: 'a' incarnation: 7 capabilities { adoption_grace { seconds: 9 } }";
  const uint64_t group = Submit("x", 1, kCapOfTwo);
  const uint64_t attempt = Join(hello).held.at(0).task.attempt_id();
  Restart();
  FakeWorker& other = Join("slots: 4");
  Submit("y", 4, kCapOfTwo);
  EXPECT_THAT(other.held, IsEmpty());
  FakeWorker& back =
      Join(absl::StrCat(hello, " claims { attempt_id: ", attempt, " group_id: ", group, " }"));
  EXPECT_EQ(other.held.size() + back.held.size(), 1);
}

TEST_F(Scheduling, ParentsAreStalledWhenAllTheirDescendantsAre) {
  Submit("parent", 1);
  FakeWorker& worker = Join();
  ParkWithChildren(worker, 1);
  EXPECT_FALSE(Info("parent").stalled());
  ParkWithChildren(worker, 2, "handler: 'rare'");
  EXPECT_TRUE(Info("parent").stalled());
  EXPECT_THAT(Info("parent").waiting_reasons(),
              ElementsAre("no worker has handler `rare`", "tasks wait for their children"));

  Report(worker,
         Parse<v1::WorkRequest>(absl::StrCat("resumed: ", worker.held.back().task.attempt_id())));
  EXPECT_FALSE(Info("parent").stalled());
}

TEST_F(Scheduling, AParentIsNotStalledWhileAChildsResultMayWakeIt) {
  Submit("parent", 1);
  FakeWorker& worker = Join();
  ParkWithChildren(worker, 1, "handler: 'rare'");
  ParkWithChildren(worker, 1);
  worker.held.pop_front();
  Succeed(worker);
  EXPECT_FALSE(Info("parent").stalled());
  Advance(absl::Seconds(2));
  EXPECT_TRUE(Info("parent").stalled());
}

TEST_F(Scheduling, TasksBehindTheBoundOfStalledParentsAreStalledToo) {
  options_.max_parked = 1;
  Restart();
  Submit("parent", 2);
  ParkWithChildren(Join(), 1, "handler: 'rare'");
  EXPECT_EQ(Info("parent").counts().waiting(), 1);
  EXPECT_TRUE(Info("parent").stalled());
}

TEST_F(Scheduling, AParentIsStalledByAChildThatNeedsItsResources) {
  const std::string gpu = "resources { key: 'gpu' value: 1 }";
  Submit("parent", 1, "options { " + gpu + " }");
  ParkWithChildren(Join(gpu), 1, "options { " + gpu + " }");
  EXPECT_TRUE(Info("parent").stalled());
}

TEST_F(Scheduling, AParentThatKillsItsWorkerAsItResumesIsBlamed) {
  Submit("parent", 1, "options { loss_retries: 0 }");
  FakeWorker& worker = Join();
  ParkWithChildren(worker, 1);
  worker.held.pop_front();
  Succeed(worker);
  Disconnect(worker);
  EXPECT_EQ(Finished("parent").at(0).failure().reason(), v1::FAILURE_REASON_WORKER_LOST);
}

TEST_F(Scheduling, RetriesWaitTwiceAsLongEachTime) {
  Submit("g", 1, "options { retries: 2 retry_backoff { seconds: 10 } }");
  FakeWorker& worker = Join();
  for (const int seconds : {10, 20}) {
    Fail(worker);
    Advance(absl::Seconds(seconds) - absl::Milliseconds(1));
    EXPECT_THAT(Info("g").waiting_reasons(), ElementsAre(HasSubstr("backing off")));
    Advance(absl::Milliseconds(1));
  }
  Fail(worker);
  EXPECT_EQ(Finished("g").at(0).failure().attempts(), 3);
}

}  // namespace
}  // namespace towline::testing
