// Events, waits, labels and stopping, on one node.

#include <google/protobuf/wrappers.pb.h>

#include <memory>
#include <optional>
#include <stdexcept>
#include <thread>

#include "tests/client/middleware/support.h"

namespace towline::middleware {
namespace {

using Greeting = google::protobuf::StringValue;

Greeting Hi() {
  Greeting greeting;
  greeting.set_value("Hi");
  return greeting;
}

// The payload of the event that a waiter gets without waiting, or "none".
std::string Peek(Chain& chain, const std::string& name) {
  const auto event = chain.WaitFor(name, {.timeout = absl::ZeroDuration()});
  EXPECT_OK(event);
  return event.ok() && event->has_value() ? (*event)->payload().data() : "none";
}

// Lets a test say exactly when another node's events come.
class ScriptedLink final : public TeamLink {
 public:
  explicit ScriptedLink(Observer& observer) : observer_(observer) {}

  Place place() const override { return {.node_id = 1, .team_size = 2, .role = "learner"}; }
  void Listen(Observer observer) override { observer_ = std::move(observer); }
  absl::Status Send(const Event& /*event*/) override { return absl::OkStatus(); }
  absl::Status Barrier(absl::Duration /*timeout*/, std::stop_token /*stop*/) override {
    return absl::OkStatus();
  }
  absl::Status Finish() override { return absl::OkStatus(); }
  void Leave(const absl::Status& /*failure*/) override {}

 private:
  Observer& observer_;
};

class Peer : public ::testing::Test {
 protected:
  void SetUp() override { ASSERT_OK(chain_.Barrier()); }

  void EmitAtStep(int step, const std::string& name = "ping") const {
    Event event;
    event.set_name(name);
    ToPacket(step, *event.mutable_payload());
    event.set_total_step(step);
    observer_.on_event(event);
  }

  TeamLink::Observer observer_;
  Chain chain_{{}, std::make_unique<ScriptedLink>(observer_)};
};

// NOLINTBEGIN(google-readability-avoid-underscore-in-googletest-name): the scenarios' names.

TEST(Scenario, emit) {
  std::vector<std::string> heard;
  Chain chain;
  chain.On<Greeting>("greeting", [&](const Greeting& hi) { heard.push_back(hi.value()); });
  chain.Use([&](Context&) { return chain.Emit("greeting", Hi()); });
  ASSERT_OK(chain.Run(10));
  EXPECT_EQ(heard, std::vector<std::string>(10, "Hi"));
}

TEST(Scenario, wait_for) {
  Chain chain({.async = true, .pool_size = 2});
  chain.context().Keep("log");
  chain.Use([&](Context& context) -> Halves {
    const std::optional<Event> event = co_await chain.WaitFor("greeting");
    EXPECT_EQ(event.value().total_step(), context.total_step());
    Log(context, FromPacket<Greeting>(event->payload())->value());
  });
  chain.Use([&](Context&) { return chain.Emit("greeting", Hi()); });
  ASSERT_OK(chain.Run(10));
  EXPECT_EQ(LogOf(chain), std::vector<std::string>(10, "Hi"));
}

TEST(Scenario, wait_for_timeout) {
  Chain chain({.async = true, .pool_size = 2});
  chain.Use([&](Context&) {
    return chain.WaitFor("greeting", {.timeout = absl::Seconds(0.3), .ignore_timeout = false})
        .status();
  });
  EXPECT_THAT(chain.Run(1), FailsWith(Code::kDeadlineExceeded, "`greeting` came within 300ms"));
}

TEST(Scenario, async_exception) {
  Gate waiting;
  Chain chain({.async = true, .pool_size = 2});
  chain.Use([&](Context&) {
    waiting.Open();
    EXPECT_THAT(chain.WaitFor("never"), FailsWith(Code::kCancelled, "boom"));
  });
  chain.Use([&](Context&) {
    waiting.Pass();
    throw std::runtime_error("boom");
  });
  EXPECT_THAT(chain.Run(2), FailsWith(Code::kUnknown, "boom"));
  EXPECT_EQ(chain.context().total_step(), 0);
}

// NOLINTEND(google-readability-avoid-underscore-in-googletest-name)

TEST(Events, OnOnceAndOff) {
  std::string heard;
  Chain chain;
  chain.On("a.1", [&](const Event&) { heard += "1"; });
  chain.On("a.1", [&](const Event&) { heard += "2"; });
  chain.Once("a.1", [&](const Event&) { heard += "o"; });
  chain.On("a.2", [&](const Event&) { heard += "x"; });
  chain.On("b*", [&](const Event& event) { heard += event.name(); });
  const auto emit_all = [&] {
    for (const char* name : {"a.1", "a.2", "bc"}) EXPECT_OK(chain.Emit(name));
    return std::exchange(heard, "");
  };
  EXPECT_EQ(emit_all(), "12oxbc");
  EXPECT_EQ(emit_all(), "12xbc");
  EXPECT_EQ(chain.Off("a.?"), 3);
  EXPECT_EQ(emit_all(), "bc");
}

TEST(Events, AListenerThatFailsIsReportedAndDisturbsNobody) {
  std::vector<absl::Status> errors;
  int heard = 0;
  Chain chain({.on_listener_error = [&](const absl::Status& error) { errors.push_back(error); }});
  chain.On("e", [](const Event&) { throw std::runtime_error("boom"); });
  chain.On<int>("e", [](int) { ADD_FAILURE(); });
  chain.On("e", [&](const Event&) { ++heard; });
  chain.Use([&](Context&) { return chain.Emit("e", "text"); });
  ASSERT_OK(chain.Run(1));
  EXPECT_EQ(heard, 1);
  EXPECT_THAT(errors, ElementsAre(FailsWith(Code::kUnknown, "event `e`: it threw an exception"),
                                  FailsWith(Code::kInvalidArgument, "decimal integer")));
}

TEST(Events, AListenerCanUseTheChain) {
  Chain chain;
  chain.On("first", [&](const Event&) {
    chain.Off("first");
    return chain.Emit("second", "nested");
  });
  ASSERT_OK(chain.Emit("first"));
  EXPECT_EQ(Peek(chain, "second"), "nested");
}

TEST(Events, BadNamesAndOptionsAreRefused) {
  Chain chain;
  for (const std::string& name :
       std::vector<std::string>{"", "a*", "\xFF", std::string(257, 'x'), std::string(1, '\0')}) {
    EXPECT_THAT(chain.Emit(name), FailsWith(Code::kInvalidArgument, "no event name"));
    EXPECT_THAT(chain.WaitFor(name), FailsWith(Code::kInvalidArgument, "no event name"));
  }
  EXPECT_THAT(chain.Emit(kNodeLostEvent), FailsWith(Code::kInvalidArgument, "reserved"));
  EXPECT_THAT(chain.Emit("e", "", {.only_local = true, .only_remote = true}),
              FailsWith(Code::kInvalidArgument, "not both"));
}

TEST(WaitFor, GetsAnEarlierEventOfTheSameStepOnly) {
  Chain chain;
  ASSERT_OK(chain.Emit("e", "old"));
  ASSERT_OK(chain.Emit("e", "latest"));
  ASSERT_OK(chain.Emit("e", "for the others", {.only_remote = true}));
  EXPECT_EQ(Peek(chain, "e"), "latest");
  EXPECT_EQ(Peek(chain, "e"), "latest");
  ASSERT_OK(chain.Renew());
  EXPECT_EQ(Peek(chain, "e"), "none");
}

TEST(WaitFor, DoesNotOutliveAFailedRun) {
  Chain chain;
  chain.Use(Fails);
  std::jthread outsider(
      [&] { EXPECT_THAT(chain.WaitFor("never"), FailsWith(Code::kCancelled, "broken")); });
  EXPECT_FALSE(chain.Run().ok());
}

TEST(Stop, EndsWaitsAndTheRunButRunsTheBacks) {
  Gate running;
  Chain chain;
  chain.Use(Brackets("a"));
  chain.Use([&](Context&) {
    running.Open();
    return chain.WaitFor("never").status();
  });
  std::jthread stopper([&] {
    running.Pass();
    chain.Stop();
  });
  EXPECT_OK(chain.Run());
  EXPECT_THAT(LogOf(chain), ElementsAre("a(", ")a"));
  EXPECT_FALSE(chain.finished());
  chain.Stop();
  chain.Renew().IgnoreError();
  EXPECT_THAT(chain.Forward(Logs("late")), FailsWith(Code::kCancelled, "stopped"));
  EXPECT_THAT(chain.Emit("late"), FailsWith(Code::kCancelled, "stopped"));
}

TEST(Stop, ScopeExitEndsAWait) {
  Gate waiting;
  absl::Status status;
  {
    Chain chain({.async = true});
    ASSERT_OK(chain.Forward([&](Context&) {
      waiting.Open();
      status = chain.WaitFor("never").status();
    }));
    waiting.Pass();
  }
  EXPECT_THAT(status, FailsWith(Code::kCancelled, "stopped"));
}

TEST(Labels, OfAChainThatStandsAlone) {
  const Chain chain({.async = true, .labels = {"gpu.a100"}});
  EXPECT_THAT(chain.labels(), UnorderedElementsAre("node.0", "standalone", "async", "gpu.a100"));
  EXPECT_TRUE(chain.MatchLabels({"distributed", "gpu.*"}));
  EXPECT_TRUE(chain.MatchLabels({"node.[0-3]"}));
  EXPECT_FALSE(chain.MatchLabels({"node.1", "gpu"}));
  EXPECT_TRUE(chain.HasRole("any"));
}

TEST_F(Peer, ThatIsAheadLosesNoEventToARenew) {
  for (int step = 0; step < 3; ++step) EmitAtStep(step);
  for (const char* expected : {"0", "1", "2", "none"}) {
    EXPECT_EQ(Peek(chain_, "ping"), expected);
    ASSERT_OK(chain_.Renew());
  }
}

TEST_F(Peer, ThatIsFarAheadCostsBoundedMemoryAndNoOtherEvent) {
  EmitAtStep(0, "other");
  for (size_t step = 0; step < internal::Mailbox::kMaxKeptEvents + 4; ++step) {
    EmitAtStep(static_cast<int>(step));
  }
  EXPECT_EQ(Peek(chain_, "ping"), "5");
  EXPECT_EQ(Peek(chain_, "other"), "0");
}

TEST_F(Peer, ThatFinishesEndsAWaitButNotTheStep) {
  chain_.Use([&](Context&) {
    const std::jthread peer(observer_.on_finish);
    EXPECT_FALSE(chain_.WaitFor("never").value().has_value());
  });
  chain_.Use(Logs("rest"));
  ASSERT_OK(chain_.Run());
  EXPECT_THAT(LogOf(chain_), ElementsAre("rest"));
}

TEST_F(Peer, ALostLinkFailsTheRun) {
  chain_.Use([&](Context&) { observer_.on_failure(absl::UnavailableError("cut off")); });
  EXPECT_THAT(chain_.Run(), FailsWith(Code::kUnavailable, "cut off"));
}

}  // namespace
}  // namespace towline::middleware
