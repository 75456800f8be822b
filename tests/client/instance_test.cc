// Stateful workers on a real coordinator: order, broadcasts, and the loss of either.

#include "client/instance.h"

#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/limits.h"
#include "tests/client/cluster.h"
#include "worker/instance_host.h"

namespace towline::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Has no lock, as befits sync mode.
class Journal {
 public:
  int64_t Append(int64_t entry) {
    entries_.push_back(entry);
    return std::ssize(entries_) - 1;
  }

  std::string Read() const { return absl::StrJoin(entries_, ","); }

  // Waits for a child between two entries.
  absl::Status Bracket(int64_t n, TaskContext& task) {
    Append(n);
    const Result<int64_t> square = task.Launch<int64_t>("gated", n);
    Append(square.ok() ? *square + 1 : -1);
    return square.status();
  }

  void Throw() { throw std::runtime_error(absl::StrCat("boom at ", entries_.size())); }

 private:
  std::vector<int64_t> entries_;
};

void ExpectStateLost(const Result<int64_t>& result) {
  ASSERT_NE(result.failure(), nullptr) << result.status();
  EXPECT_EQ(result.failure()->reason(), v1::FAILURE_REASON_STATE_LOST);
  EXPECT_THAT(result.status(), FailsWith(Code::kNotFound, "state"));
}

class InstanceTest : public ClusterTest {
 protected:
  Worker& Host(const std::string& name, const InstanceOptions& options = {}) {
    Worker& worker = *workers_.emplace_back(std::make_unique<Worker>(WorkerOptions{
        .endpoint = cluster_.endpoint(), .name = name, .labels = {{"role", "journal"}}}));
    InstanceHost<Journal> host(worker, options);
    EXPECT_OK(host.Method("append", &Journal::Append));
    EXPECT_OK(host.Method("read", &Journal::Read));
    EXPECT_OK(host.Method("bracket", &Journal::Bracket));
    EXPECT_OK(host.Method("throw", &Journal::Throw));
    EXPECT_OK(host.Method("repeat", [](Journal& /*journal*/, const std::string& text, int times) {
      return absl::StrJoin(std::vector(times, text), "");
    }));
    EXPECT_OK(host.Method(
        "size", [](Journal& /*journal*/, const std::string& text) { return std::ssize(text); }));
    EXPECT_OK(host.Method("unsendable", [](Journal& /*journal*/, TaskContext& task) {
      (*task.output().mutable_metadata())["key"] = std::string(kMaxMetadataBytes, 'x');
    }));
    EXPECT_OK(host.Method("keep", [this](Journal& /*journal*/, Reply<int64_t> reply) {
      kept_.emplace(std::move(reply));
      has_kept_.Notify();
    }));
    EXPECT_OK(worker.Start());
    EXPECT_OK(worker.WaitUntilConnected());
    return worker;
  }

  Instance Find(const std::string& name) { return Instance::Find(client_, name).value(); }

  InstanceSet HostSet(size_t count, const InstanceOptions& options = {}) {
    for (size_t rank = count; rank > 0; --rank) Host(absl::StrCat("w", rank - 1), options);
    return InstanceSet::Find(client_, {.labels = {{"role", "journal"}}, .count = count}).value();
  }

  static std::string Read(const Instance& journal) {
    return journal.Call<std::string>("read").ToStatusOr().value_or("unreadable");
  }

  void AwaitGate() {
    ASSERT_TRUE(Eventually([this] { return handlers_.at_gate == 1; }));
  }

  std::optional<Reply<int64_t>> kept_;
  absl::Notification has_kept_;
  std::vector<std::unique_ptr<Worker>> workers_;
};

TEST_F(InstanceTest, CallsRunInRequestOrderWhateverTheirPriorityOrGroup) {
  Host("a");
  Host("b");
  const Instance journal = Find("a");
  std::vector<Future<int64_t>> places;
  places.reserve(2000);
  for (int n = 0; n < 2000; ++n) {
    places.push_back(
        journal.Submit<int64_t>("append", n, {.priority = n / 100, .durable = n % 7 != 0}));
  }
  for (int n = 0; n < 2000; ++n) ASSERT_EQ(Value(places[n].Wait()), n);
  EXPECT_EQ(Read(Find("b")), "");
}

TEST_F(InstanceTest, ARefusedCallDoesNotReorderTheOthers) {
  Host("a");
  const Instance journal = Find("a");
  std::vector<Future<>> refused;
  for (int n = 0; n < 3000; ++n) {
    if (n % 500 == 1)
      refused.push_back(journal.Submit("append", -1, {.retries = 1, .at_most_once = true}));
    journal.Submit("append", n, {.priority = n % 2, .durable = n % 1000 != 3});
  }
  EXPECT_EQ(Read(journal), absl::StrJoin(Numbers(3000), ","));
  for (const Future<>& call : refused)
    EXPECT_THAT(call.Wait().status(), FailsWith(Code::kInvalidArgument, ""));
}

TEST_F(InstanceTest, AFailedCallIsAReplyAndTheInstanceGoesOn) {
  Host("a");
  const Instance journal = Find("a");
  EXPECT_EQ(Value(journal.Call<int64_t>("append", 7)), 0);

  const Result<> thrown = journal.Call("throw");
  ASSERT_NE(thrown.failure(), nullptr);
  EXPECT_THAT(thrown.failure()->message(), HasSubstr("boom at 1"));
  EXPECT_THAT(thrown.failure()->stack_trace(), HasSubstr("in handler `throw`"));
  EXPECT_EQ(thrown.failure()->worker(), "a");

  // Neither a member that was not registered, nor another worker's handler.
  for (const char* method : {"Append", "square"}) {
    EXPECT_THAT(journal.Call(method, 1).status(), FailsWith(Code::kUnknown, method));
  }
  EXPECT_THAT(journal.Call("append", "seven").status(), FailsWith(Code::kUnknown, "bad input"));
  EXPECT_THAT(journal.Call("repeat", PackArguments("x")).status(),
              FailsWith(Code::kUnknown, "bad input"));
  EXPECT_THAT(journal.Call("unsendable").status(), FailsWith(Code::kResourceExhausted, "metadata"));
  EXPECT_EQ(journal.Call<std::string>("repeat", PackArguments(std::string(kMiB, 'x'), 5))->size(),
            5 * kMiB);
  EXPECT_EQ(Read(journal), "7");
}

TEST_F(InstanceTest, SyncModeKeepsItsSlotWhileItWaits) {
  Host("a");
  const Instance journal = Find("a");
  journal.Submit("bracket", 0);
  const Future<> later = journal.Submit("append", 2);
  AwaitGate();
  EXPECT_THAT(later.Wait(Soon()).status(), FailsWith(Code::kDeadlineExceeded, ""));
  handlers_.gate.Notify();
  EXPECT_EQ(Read(journal), "0,1,2");
}

TEST_F(InstanceTest, AsyncModeGoesOnInOrderWhileAMethodWaits) {
  Host("a", {.mode = InstanceMode::kAsync, .threads = 1});
  const Instance journal = Find("a");
  const Future<> waiting = journal.Submit("bracket", 0);
  for (int n = 2; n < 6; ++n) journal.Submit("append", n);
  EXPECT_EQ(Read(journal), "0,2,3,4,5");
  handlers_.gate.Notify();
  EXPECT_OK(waiting.Wait().status());
}

TEST_F(InstanceTest, AStopEndsABlockedInstanceAndEveryCallHasAResult) {
  Worker& worker = Host("a");
  const Instance journal = Find("a");
  std::vector<Future<int64_t>> calls = {journal.Submit<int64_t>("bracket", 0)};
  for (int n = 0; n < 100; ++n) calls.push_back(journal.Submit<int64_t>("append", n));
  AwaitGate();
  worker.Stop();
  for (const Future<int64_t>& call : calls) ExpectStateLost(call.Wait());
}

TEST_F(InstanceTest, AStopEndsAnIdleInstance) {
  for (const InstanceMode mode : {InstanceMode::kSync, InstanceMode::kAsync}) {
    Worker& worker = Host("a", {.mode = mode});
    const Instance journal = Find("a");
    EXPECT_EQ(Value(journal.Call<int64_t>("append", 1)), 0);
    worker.Stop();
    EXPECT_OK(worker.Wait());
    ExpectStateLost(journal.Call<int64_t>("append", 2));
  }
}

TEST_F(InstanceTest, AStopLosesTheCallsWhoseRepliesAreUnsent) {
  Worker& worker = Host("a", {.mode = InstanceMode::kAsync});
  const Future<int64_t> call = Find("a").Submit<int64_t>("keep");
  has_kept_.WaitForNotification();
  worker.Stop();
  ExpectStateLost(call.Wait());
}

TEST_F(InstanceTest, BroadcastsStartInOneOrderInAsyncModeToo) {
  const InstanceSet journals = HostSet(2, {.mode = InstanceMode::kAsync, .threads = 1});
  const auto waiting = journals.SubmitBroadcast("bracket", 0).value();
  for (int n = 1; n < 200; ++n) ASSERT_OK(journals.SubmitBroadcast("append", n));
  for (const size_t rank : {0, 1})
    EXPECT_EQ(Read(journals[rank]), absl::StrJoin(Numbers(200), ","));
  handlers_.gate.Notify();
  for (const Future<>& call : waiting) EXPECT_OK(call.Wait().status());
}

TEST_F(InstanceTest, ACallAfterKill9NeverReachesTheSuccessor) {
  auto doomed = std::make_unique<DoomedWorker>(cluster_.endpoint());
  const Instance first = Find("doomed");
  EXPECT_EQ(Value(first.Call<int64_t>("add", 5)), 5);
  ExpectStateLost(first.Call<int64_t>("fragile", 0));
  ExpectStateLost(first.Call<int64_t>("add", 1));

  doomed = std::make_unique<DoomedWorker>(cluster_.endpoint());
  const Instance second = Find("doomed");
  ExpectStateLost(first.Call<int64_t>("add", 1));
  EXPECT_EQ(Value(second.Call<int64_t>("add", 2)), 2);
}

TEST_F(InstanceTest, ARestartOfTheCoordinatorRepeatsAndReordersNothing) {
  constexpr int kCalls = 6000;
  const InstanceSet journals = HostSet(2);
  std::vector<Future<int64_t>> places;
  for (int n = 0; n < kCalls; ++n) {
    if (n % 10 == 0) {
      places.push_back(journals.SubmitBroadcast<int64_t>("append", n).value()[0]);
    } else {
      places.push_back(journals[0].Submit<int64_t>("append", n));
    }
    if (n % 1500 == 1000) {
      EXPECT_OK(places[n - 700].Wait().status());
      cluster_.RestartServer();
    }
  }
  for (int n = 0; n < kCalls; ++n) ASSERT_EQ(Value(places[n].Wait()), n);
  EXPECT_EQ(Value(journals[1].Call<int64_t>("append", 0)), kCalls / 10);
}

TEST_F(InstanceTest, BroadcastsOfManyClientsRunInOneOrderOnEveryMember) {
  const InstanceSet journals = HostSet(3);
  const auto broadcast = [this](int first) {
    Client client = cluster_.Connect();
    const InstanceSet set = InstanceSet::Find(client, {.names = {"w2", "w0", "w1"}}).value();
    for (int n = first; n < first + 100; ++n) {
      const std::vector<int64_t> places = Values(set.Broadcast<int64_t>("append", n));
      ASSERT_THAT(places, ElementsAre(places[0], places[0], places[0]));
    }
  };
  {
    const std::jthread other(broadcast, 1000);
    broadcast(0);
  }
  EXPECT_EQ(Read(journals[0]), Read(journals[2]));
  EXPECT_EQ(Value(journals[1].Call<int64_t>("append", 0)), 200);
}

TEST_F(InstanceTest, EachRankHasItsOwnInputAndResult) {
  const InstanceSet journals = HostSet(3);
  EXPECT_OK(journals.Scatter("append", {"10", "11", "12"}));
  EXPECT_EQ(Read(Find("w1")), "11");
  EXPECT_THAT(journals.Scatter("append", {"1"}),
              FailsWith(Code::kInvalidArgument, "1 inputs for 3"));

  workers_[1]->Stop();
  ASSERT_OK_AND_ASSIGN(const auto entries, journals.Broadcast<int64_t>("read"));
  EXPECT_EQ(Value(entries[0]), 10);
  ExpectStateLost(entries[1]);
  EXPECT_EQ(Value(entries[2]), 12);
  EXPECT_EQ(entries[2].index(), 2);
}

TEST_F(InstanceTest, ABroadcastLargerThanARequestIsStillOneCall) {
  const InstanceSet journals = HostSet(7);
  const std::string large(5 * kMiB / 2, 'x');
  EXPECT_THAT(Values(journals.Broadcast<int64_t>("size", large)), Each(large.size()));
  EXPECT_THAT(Values(journals.Scatter<int64_t>("size", std::vector(7, large))), Each(large.size()));

  const std::vector<std::string> inputs(2, std::string(kMiB, '0'));
  EXPECT_THAT(client_.Map("append", inputs, {.workers = {journals[0].ref(), {.name = "absent"}}}),
              FailsWith(Code::kNotFound, "absent"));
  EXPECT_EQ(Read(journals[0]), "");
}

TEST_F(InstanceTest, FindWaitsForTheWholeSetAndSaysWhatIsMissing) {
  const auto find = [this](InstanceQuery query) {
    query.deadline = Soon();
    return InstanceSet::Find(client_, query);
  };
  const std::map<std::string, std::string> labels = {{"role", "journal"}};
  Host("b");
  EXPECT_THAT(find({.names = {"a", "b", "c"}}), FailsWith(Code::kDeadlineExceeded, "`a`, `c`"));
  EXPECT_THAT(find({.labels = labels, .count = 2}),
              FailsWith(Code::kDeadlineExceeded, "role=journal: 1 of 2"));
  EXPECT_THAT(find({}), FailsWith(Code::kInvalidArgument, "names or labels"));
  EXPECT_THAT(find({.names = {"b", "b"}}), FailsWith(Code::kInvalidArgument, "twice"));

  std::jthread late([this] { Host("a"); });
  ASSERT_OK_AND_ASSIGN(const InstanceSet set,
                       InstanceSet::Find(client_, {.labels = labels, .count = 2}));
  late.join();
  EXPECT_EQ(set[0].name() + set[1].name(), "ab");
  EXPECT_EQ(find({.labels = labels}).value().size(), 2);
  EXPECT_THAT(find({.labels = labels, .count = 1}),
              FailsWith(Code::kFailedPrecondition, "more than 1"));
  EXPECT_THAT(Values(find({.names = {"b"}}).value().Broadcast<int64_t>("append", 1)),
              ElementsAre(0));
}

}  // namespace
}  // namespace towline::testing
