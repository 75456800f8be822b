// The worker's side of worker.proto, and its life from Start to its goodbye.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/synchronization/blocking_counter.h"
#include "absl/synchronization/notification.h"
#include "common/limits.h"
#include "common/time.h"
#include "tests/support/parse.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/fake_coordinator.h"
#include "worker/machine/cpus.h"
#include "worker/worker.h"

namespace towline::testing {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::UnorderedElementsAre;

template <typename Messages>
std::vector<uint64_t> Ids(const Messages& messages) {
  std::vector<uint64_t> ids;
  for (const auto& message : messages) ids.push_back(message.attempt_id());
  return ids;
}

auto Outcomes(int count) {
  return [count](const v1::WorkRequest& heard) { return heard.outcomes_size() >= count; };
}

auto Returned(int count) {
  return [count](const v1::WorkRequest& heard) { return heard.returned_size() >= count; };
}

// A worker with one slot. Its handler `hold` runs until `release_`, and `wait` until cancelled.
class ProtocolTest : public ::testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK(worker_.HandleRaw("hold", [this](TaskContext& /*context*/) {
      running_.Notify();
      release_.WaitForNotificationWithTimeout(kPatience);
      return absl::OkStatus();
    }));
    ASSERT_OK(worker_.HandleRaw("wait", [this](TaskContext& context) {
      running_.Notify();
      context.output().set_data(context.WaitForCancellation(kPatience) ? "so far" : "never told");
      return absl::OkStatus();
    }));
    ASSERT_OK(worker_.HandleRaw("shared", [](TaskContext& context) {
      context.output() = context.shared();
      return absl::OkStatus();
    }));
    ASSERT_OK(worker_.Start());
  }

  void TearDown() override { coordinator_.AcknowledgeAll(); }

  // Has attempt 1 occupy the slot.
  void Occupy(const std::string& handler) {
    coordinator_.Send(Tasks(handler, 1, {""}));
    ASSERT_TRUE(running_.WaitForNotificationWithTimeout(kPatience));
  }

  // Returns once the worker has read all that was sent, by way of an attempt that it gives back.
  void Sync() {
    constexpr uint64_t kProbe = 999'999;
    v1::WorkResponse probe = Tasks("echo", kProbe, {""});
    probe.add_retract(kProbe);
    coordinator_.Send(probe);
    coordinator_.Await([](const v1::WorkRequest& heard) {
      return !heard.returned().empty() && *heard.returned().rbegin() == kProbe;
    });
  }

  absl::Notification running_;
  absl::Notification release_;
  FakeCoordinator coordinator_;
  Worker worker_{coordinator_.Options(1)};
};

TEST_F(ProtocolTest, HelloOptsIntoEverything) {
  const v1::Hello hello = coordinator_.AwaitHello().hello();
  EXPECT_EQ(hello.name(), worker_.name());
  EXPECT_THAT(hello.handlers(), ElementsAre("echo", "hold", "shared", "wait"));
  EXPECT_EQ(hello.slots(), 1);
  EXPECT_NE(hello.incarnation(), 0);
  const v1::Capabilities& can = hello.capabilities();
  EXPECT_TRUE(can.prefetch() && can.blobs() && can.shared_cache() && can.packed_tasks());
  EXPECT_EQ(FromProto(can.adoption_grace()), absl::Seconds(10));
  EXPECT_OK(worker_.WaitUntilConnected(kPatience));
}

TEST_F(ProtocolTest, QuickResultDoesNotWaitBehindLongTask) {
  v1::WorkResponse response = Tasks("echo", 2, {"quick"});
  response.MergeFrom(Tasks("hold", 3, {""}));
  coordinator_.Send(response);
  const v1::Outcome outcome = coordinator_.AwaitOutcome(2);
  EXPECT_EQ(outcome.output().data(), "quick");
  EXPECT_TRUE(outcome.has_run_time());
  release_.Notify();
}

TEST_F(ProtocolTest, RetractsAndCancelsOnlyWhatHasNotStarted) {
  Occupy("hold");
  coordinator_.Send(Tasks("echo", 2, {"a", "b", "c", "d", "e"}));
  coordinator_.Send("retract: [1, 3, 77] cancel: [5, 78]");
  EXPECT_THAT(coordinator_.Await(Returned(2)).returned(), ElementsAre(3, 5));
  release_.Notify();
  EXPECT_THAT(Ids(coordinator_.Await(Outcomes(4)).outcomes()), ElementsAre(1, 2, 4, 6));
  EXPECT_FALSE(coordinator_.AwaitOutcome(1).has_failure());
}

TEST_F(ProtocolTest, AnOvertakerStartsFirst) {
  Occupy("hold");
  coordinator_.Send(Tasks("echo", 2, {"a", "b"}));
  v1::WorkResponse overtaker = Tasks("echo", 4, {"c"});
  overtaker.mutable_batches(0)->set_overtakes(true);
  coordinator_.Send(overtaker);
  Sync();
  release_.Notify();
  EXPECT_THAT(Ids(coordinator_.Await(Outcomes(4)).outcomes()), ElementsAre(1, 4, 2, 3));
}

TEST_F(ProtocolTest, CancelReachesHandlerButNotTheNextOne) {
  Occupy("wait");
  coordinator_.Send(Tasks("echo", 2, {"next"}));
  coordinator_.Send("cancel: 1");
  EXPECT_EQ(coordinator_.AwaitOutcome(1).failure().reason(), v1::FAILURE_REASON_CANCELLED);
  EXPECT_FALSE(coordinator_.AwaitOutcome(2).has_failure());
}

TEST_F(ProtocolTest, TimeOutKeepsOutput) {
  coordinator_.Send(
      "batches { handler: 'wait' tasks { attempt_id: 1 } timeout { nanos: 1000000 }}");
  const v1::Outcome outcome = coordinator_.AwaitOutcome(1);
  EXPECT_EQ(outcome.failure().reason(), v1::FAILURE_REASON_TIMED_OUT);
  EXPECT_EQ(outcome.failure().message(), "timed out after 1ms");
  EXPECT_EQ(outcome.output().data(), "so far");
}

TEST_F(ProtocolTest, RemembersLastSharedPacket) {
  coordinator_.Send("batches { handler: 'shared' tasks { attempt_id: 1 } shared { data: 's' } }");
  coordinator_.Send("batches { handler: 'shared' tasks { attempt_id: 2 } }");
  coordinator_.Send("batches { handler: 'shared' tasks { attempt_id: 3 } same_shared: true }");
  EXPECT_EQ(coordinator_.AwaitOutcome(1).output().data(), "s");
  EXPECT_EQ(coordinator_.AwaitOutcome(2).output().data(), "");
  EXPECT_EQ(coordinator_.AwaitOutcome(3).output().data(), "s");
}

TEST_F(ProtocolTest, SurvivesNonsense) {
  coordinator_.Send("acknowledged: 1000 batches { handler: 'echo' }");
  coordinator_.Send(Tasks("unheard-of", 1, {""}));
  EXPECT_THAT(coordinator_.AwaitOutcome(1).failure().message(),
              HasSubstr("no handler `unheard-of`"));

  // The worker drops this stream, and the next shows that it still has the outcome.
  coordinator_.Send("batches { handler: 'shared' tasks { attempt_id: 2 } same_shared: true }");
  const v1::WorkRequest heard = coordinator_.Await(
      [](const v1::WorkRequest& request) { return !request.hello().claims().empty(); });
  EXPECT_THAT(Ids(heard.hello().claims()), ElementsAre(1));
}

TEST_F(ProtocolTest, ClaimsWhatItHoldsAndSendsOutcomesAgain) {
  const uint64_t incarnation = coordinator_.AwaitHello().hello().incarnation();
  coordinator_.Send(Tasks("echo", 10, {"a", "b", "c", "d"}));
  coordinator_.Await(Outcomes(4));
  coordinator_.Send("acknowledged: 2");
  coordinator_.Send("acknowledged: 1");
  Occupy("hold");
  coordinator_.Send(
      "batches { handler: 'echo' group_id: 8 "
      "tasks { attempt_id: 20 index: 5 generation: 2 earlier_attempts: 3 } }");
  Sync();

  coordinator_.HangUp(absl::UnavailableError("restarting"));
  const v1::WorkRequest heard = coordinator_.Await(Outcomes(2));
  EXPECT_EQ(heard.hello().incarnation(), incarnation);
  EXPECT_EQ(heard.hello().earlier_streams(), 1);
  ASSERT_THAT(Ids(heard.hello().claims()), ElementsAre(12, 13, 20, 1));
  EXPECT_EQ(Spell(heard.hello().claims(2)),
            "attempt_id: 20 group_id: 8 index: 5 generation: 2 earlier_attempts: 3");
  EXPECT_THAT(Ids(heard.outcomes()), ElementsAre(12, 13));
  EXPECT_EQ(heard.outcomes(1).output().data(), "d");
  EXPECT_THAT(heard.returned(), IsEmpty());
  release_.Notify();
  EXPECT_THAT(Ids(coordinator_.Await(Outcomes(4)).outcomes()), ElementsAre(12, 13, 1, 20));
}

TEST_F(ProtocolTest, PausesAtTheBoundOnUnacknowledgedOutcomes) {
  constexpr int kBound = 65536;
  coordinator_.Send(Tasks("echo", 1, std::vector<std::string>(kBound + 2, "0123456789abcdef")));
  coordinator_.Await(Outcomes(kBound));
  coordinator_.Send("retract: 65537");
  EXPECT_THAT(coordinator_.Await(Returned(1)).returned(), ElementsAre(kBound + 1));
  coordinator_.AcknowledgeAll();
  EXPECT_EQ(coordinator_.Await(Outcomes(kBound + 1)).outcomes(kBound).attempt_id(), kBound + 2);
  EXPECT_LE(coordinator_.largest_request_bytes(), kBatchBytes);
}

TEST_F(ProtocolTest, PausesAtTheBoundOnUnacknowledgedBytes) {
  for (uint64_t id = 1; id <= 33; ++id) {
    coordinator_.Send(Tasks("echo", id, {std::string(2 * kMiB, 'x')}));
  }
  coordinator_.Await(Outcomes(32));
  coordinator_.Send("retract: 33");
  EXPECT_THAT(coordinator_.Await(Returned(1)).returned(), ElementsAre(33));
}

TEST_F(ProtocolTest, DrainFinishesReturnsAndLeavesOnceAcknowledged) {
  Occupy("hold");
  coordinator_.Send(Tasks("echo", 2, {"queued"}));
  Sync();
  worker_.Drain();
  coordinator_.Send(Tasks("echo", 3, {"on its way"}));
  const v1::WorkRequest heard = coordinator_.Await(Returned(3));
  EXPECT_TRUE(heard.draining());
  EXPECT_THAT(heard.returned(), ::testing::IsSupersetOf({2, 3}));

  release_.Notify();
  EXPECT_FALSE(coordinator_.AwaitOutcome(1).has_failure());
  coordinator_.HangUp(absl::UnavailableError("before the acknowledgement"));
  const v1::WorkRequest again = coordinator_.Await(Outcomes(1));
  EXPECT_TRUE(again.draining());
  EXPECT_FALSE(again.goodbye());
  coordinator_.AcknowledgeAll();
  coordinator_.AwaitGoodbye();
  EXPECT_OK(worker_.Wait());
}

TEST_F(ProtocolTest, CoordinatorCanDrain) {
  coordinator_.Send("drain: true");
  EXPECT_OK(worker_.Wait());
  EXPECT_TRUE(coordinator_.AwaitGoodbye().draining());
}

TEST_F(ProtocolTest, TaskThatOutlastsTheGraceHasNoOutcome) {
  Occupy("wait");
  worker_.Drain();
  worker_.Drain(absl::Milliseconds(1));
  EXPECT_OK(worker_.Wait());
  EXPECT_THAT(coordinator_.AwaitGoodbye().outcomes(), IsEmpty());
}

TEST_F(ProtocolTest, EndsWhenItsNameIsTaken) {
  Occupy("wait");
  coordinator_.HangUp(absl::AbortedError("another has the name"));
  EXPECT_THAT(worker_.Wait(), FailsWith(StatusCode::kAborted, "another has the name"));
}

TEST_F(ProtocolTest, EndsWhenItsHelloIsRefused) {
  coordinator_.HangUp(absl::InvalidArgumentError("bad hello"));
  EXPECT_THAT(worker_.Wait(), FailsWith(StatusCode::kInvalidArgument, "bad hello"));
  EXPECT_THAT(worker_.WaitUntilConnected(), FailsWith(StatusCode::kInvalidArgument, "bad hello"));
}

TEST_F(ProtocolTest, KeepsTryingWhenItsTokenIsRefused) {
  coordinator_.HangUp(absl::UnauthenticatedError("wrong token"));
  coordinator_.Send(Tasks("echo", 1, {"back"}));
  EXPECT_EQ(coordinator_.AwaitOutcome(1).output().data(), "back");
}

TEST(WorkerTest, KeepsTryingWhileItsTokenFileIsMissingOrEmpty) {
  FakeCoordinator coordinator;
  WorkerOptions options = coordinator.Options(1);
  options.endpoint.token.clear();
  options.endpoint.token_file = MakeTestFolder() + "/token";
  Worker worker(options);
  ASSERT_OK(worker.Start());
  const auto complaint = [&] { return worker.WaitUntilConnected(absl::ZeroDuration()); };
  ASSERT_TRUE(Eventually([&] { return absl::StrContains(complaint().message(), "No such file"); }));
  std::ofstream file(options.endpoint.token_file);
  ASSERT_TRUE(
      Eventually([&] { return !absl::StrContains(complaint().message(), "No such file"); }));
  file << "secret" << std::flush;
  EXPECT_OK(worker.WaitUntilConnected(kPatience));
}

TEST(WorkerTest, FillsEverySlotAndNoMore) {
  FakeCoordinator coordinator;
  coordinator.AcknowledgeAll();
  absl::BlockingCounter all_running(3);
  absl::Notification release;
  Worker worker(coordinator.Options(3));
  ASSERT_OK((worker.Handle<Packet, uint32_t>("slot", [&](const Packet&, TaskContext& context) {
    all_running.DecrementCount();
    release.WaitForNotificationWithTimeout(kPatience);
    return context.slot();
  })));
  ASSERT_OK(worker.Start());
  coordinator.Send(Tasks("slot", 1, {"", "", "", ""}));
  all_running.Wait();
  coordinator.Send("retract: [1, 2, 3, 4]");
  EXPECT_THAT(coordinator.Await(Returned(1)).returned(), ElementsAre(4));
  release.Notify();
  std::vector<std::string> slots;
  for (const uint64_t id : {1, 2, 3}) slots.push_back(coordinator.AwaitOutcome(id).output().data());
  EXPECT_THAT(slots, UnorderedElementsAre("0", "1", "2"));
}

// After trivial tasks a runner rests, or reads the stream itself, and outcomes wait for others.
TEST(WorkerTest, ALongTaskAmongTrivialOnesHoldsUpNeitherTasksNorOutcomes) {
  FakeCoordinator coordinator;
  coordinator.AcknowledgeAll();
  absl::Notification release;
  Worker worker(coordinator.Options(2));
  ASSERT_OK(worker.HandleRaw("mixed", [&](TaskContext& context) {
    if (context.input().data() == "long") release.WaitForNotificationWithTimeout(2 * kPatience);
    return absl::OkStatus();
  }));
  ASSERT_OK(worker.Start());
  constexpr int kLone = 50;
  for (int id = 1; id <= kLone; ++id) {
    coordinator.Send(Tasks("mixed", id, {""}));
    coordinator.AwaitOutcome(id);
  }
  std::vector<std::string> inputs(5001);
  inputs[2500] = "long";
  coordinator.Send(Tasks("mixed", kLone + 1, inputs));
  coordinator.Await(Outcomes(kLone + 5000));
  coordinator.Send(Tasks("mixed", 9000, {""}));
  EXPECT_EQ(coordinator.Await(Outcomes(kLone + 5001)).outcomes_size(), kLone + 5001);
  release.Notify();
}

TEST(WorkerTest, LeavesAHandlerBehindThatIgnoresCancellation) {
  struct Latches {
    absl::Notification running;
    absl::Notification release;
  };
  const auto latches = std::make_shared<Latches>();
  FakeCoordinator coordinator;
  {
    Worker worker(coordinator.Options(1));
    ASSERT_OK(worker.HandleRaw("deaf", [latches](TaskContext& /*context*/) {
      latches->running.Notify();
      latches->release.WaitForNotification();
      return absl::OkStatus();
    }));
    ASSERT_OK(worker.Start());
    coordinator.Send(Tasks("deaf", 1, {""}));
    ASSERT_TRUE(latches->running.WaitForNotificationWithTimeout(kPatience));
  }
  EXPECT_THAT(coordinator.AwaitGoodbye().outcomes(), IsEmpty());
  latches->release.Notify();
  EXPECT_TRUE(Eventually([&] { return latches.use_count() == 1; }));
}

TEST(WorkerTest, DefaultsDifferWhereTheyMust) {
  FakeCoordinator coordinator;
  Worker first(coordinator.Options(0));
  Worker second(coordinator.Options(0));
  ASSERT_OK(first.Start());
  first.Stop();
  ASSERT_OK(second.Start());
  EXPECT_THAT(first.name(), HasSubstr(std::to_string(getpid())));
  EXPECT_NE(first.name(), second.name());
  EXPECT_EQ(first.slots(), UsableCpus());
  EXPECT_THAT(first.Start(), FailsWith(StatusCode::kFailedPrecondition, "only once"));
}

TEST(WorkerTest, InitialiserRunsOnceAndItsFailureStopsTheWorker) {
  FakeCoordinator coordinator;
  WorkerOptions options = coordinator.Options(2);
  int calls = 0;
  options.initializer = [&calls] {
    if (++calls > 1) throw std::runtime_error("no model");
    return absl::OkStatus();
  };
  Worker worker(options);
  EXPECT_EQ(calls, 0);
  ASSERT_OK(worker.Start());
  coordinator.HangUp(absl::UnavailableError("connect again"));
  coordinator.AwaitHello();
  EXPECT_EQ(calls, 1);

  Worker failing(options);
  EXPECT_THAT(failing.Run(), FailsWith(StatusCode::kUnknown, "no model"));
  EXPECT_THAT(failing.Wait(), FailsWith(StatusCode::kUnknown, "initialiser"));
}

TEST(WorkerTest, RefusesBadHandlersAndOptions) {
  const Handler nothing = [](TaskContext& /*context*/) { return absl::OkStatus(); };
  const FakeCoordinator coordinator;
  Worker worker(coordinator.Options(1));
  EXPECT_OK(worker.HandleRaw("a", nothing));
  EXPECT_THAT(worker.HandleRaw("a", nothing), FailsWith(StatusCode::kAlreadyExists, "`a`"));
  EXPECT_THAT(worker.HandleRaw("echo", nothing), FailsWith(StatusCode::kAlreadyExists, "`echo`"));
  for (const std::string& name :
       std::vector<std::string>{"towline.exec", "", "\xff", std::string(257, 'x')}) {
    EXPECT_THAT(worker.HandleRaw(name, nothing),
                FailsWith(StatusCode::kInvalidArgument, "handler"));
  }
  EXPECT_THAT(worker.Start(), FailsWith(StatusCode::kAlreadyExists, "`a`"));
  EXPECT_THAT(worker.HandleRaw("b", nothing), FailsWith(StatusCode::kFailedPrecondition, "Start"));

  EXPECT_THAT(Worker(coordinator.Options(kMaxSlots + 1)).Start(),
              FailsWith(StatusCode::kInvalidArgument, "16384 slots"));
  WorkerOptions options = coordinator.Options(1);
  options.labels["gpu"] = "\xff";
  EXPECT_THAT(Worker(options).Start(), FailsWith(StatusCode::kInvalidArgument, "UTF-8"));
}

TEST(WorkerTest, StopBeforeStartEndsIt) {
  const FakeCoordinator coordinator;
  Worker worker(coordinator.Options(1));
  worker.Stop();
  worker.Stop();
  EXPECT_OK(worker.Run());
  EXPECT_THAT(worker.WaitUntilConnected(), FailsWith(StatusCode::kCancelled, "ended"));
}

}  // namespace
}  // namespace towline::testing
