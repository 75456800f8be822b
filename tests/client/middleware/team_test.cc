// Chains in teams, and remote middlewares, on a real coordinator.

#include <atomic>
#include <csignal>
#include <future>
#include <optional>
#include <stdexcept>

#include "common/limits.h"
#include "tests/client/middleware/processes.h"

namespace towline::middleware {
namespace {

using Scenario = Teams;

constexpr EmitOptions kOnlyRemote = {.only_remote = true};

std::future<absl::Status> Background(RunnerOptions options) {
  return std::async(std::launch::async,
                    [options = std::move(options)] { return Runner(options).Run(); });
}

std::future<absl::Status> Arrive(Node& node) {
  return std::async(std::launch::async, [&node] { return node.chain().Barrier(); });
}

// NOLINTBEGIN(google-readability-avoid-underscore-in-googletest-name): the scenarios' names.

TEST_F(Scenario, parallel_pipeline) {
  std::atomic<int> count = 0;
  IfNode([&](Chain& chain) {
    chain.On("count", [&](const Event&) { ++count; });
    chain.Use([&](Context&) { return chain.Emit("count", "", kOnlyRemote); });
    chain.Use(Barrier(chain));
    EXPECT_OK(chain.Run(10));
    EXPECT_EQ(count, 10);
  });
  EXPECT_OK(Runner(Nodes(2)).Run());
}

TEST_F(Scenario, emit_remote) {
  std::vector<std::string> heard;
  IfNode([&](Chain& chain) {
    chain.On<std::string>("greeting", [&](const std::string& text) { heard.push_back(text); });
    if (chain.node_id() == 1) {
      chain.Use([&](Context&) { return chain.Emit("greeting", "Hi", kOnlyRemote); });
    }
    chain.Use(Barrier(chain));
    EXPECT_OK(chain.Run(10));
    EXPECT_EQ(heard, std::vector<std::string>(chain.node_id() == 0 ? 10 : 0, "Hi"));
  });
  EXPECT_OK(Runner(Nodes(2)).Run());
}

TEST_F(Scenario, early_stop) {
  IfNode([](Chain& chain) {
    chain.Use(Barrier(chain));
    EXPECT_OK(chain.Run(chain.node_id() == 0 ? 10 : 2));
    EXPECT_GE(chain.context().total_step(), 1);
    EXPECT_LT(chain.context().total_step(), 3);
  });
  EXPECT_OK(Runner(Nodes(2)).Run());
}

TEST_F(Scenario, broadcast_finish) {
  IfNode([](Chain& chain) {
    chain.Use([&](Context& context) {
      return chain.node_id() == 1 && context.total_step() == 1 ? chain.Finish() : absl::OkStatus();
    });
    chain.Use(Barrier(chain));
    EXPECT_OK(chain.Run(20));
    EXPECT_LE(chain.context().total_step(), 1);
  });
  std::future<absl::Status> first = Background(Nodes(3, 0, 1));
  EXPECT_OK(Runner(Nodes(3, 1, 2)).Run());
  EXPECT_OK(first.get());
}

// NOLINTEND(google-readability-avoid-underscore-in-googletest-name)

TEST_F(Teams, NodesHaveIdsRolesAndLabels) {
  IfNode(
      [](Chain& chain) {
        EXPECT_EQ(chain.team_size(), 2);
        EXPECT_EQ(chain.HasRole("learner"), chain.node_id() == 1);
        EXPECT_EQ(chain.HasRole("collector"), chain.node_id() == 0);
        EXPECT_THAT(chain.labels(),
                    ElementsAre("node." + GetEnv(kNodeIdVariable), "distributed", "gpu"));
        EXPECT_OK(chain.Barrier());
      },
      {.chain = {.labels = {"gpu"}}});
  RunnerOptions options = Nodes(2);
  options.role = "collector";
  options.roles[1] = "learner";
  EXPECT_OK(Runner(options).Run());
}

TEST_F(Teams, ABarrierNamesANodeThatWasKilled) {
  IfNode(
      [](Chain& chain) {
        EXPECT_OK(chain.Barrier());
        raise(SIGKILL);
      },
      {.team = {.grace = absl::Milliseconds(1)}});
  Gate noticed;
  ASSERT_OK_AND_ASSIGN(const auto node, Join(2, 0));
  node->chain().On(kNodeLostEvent, [&](const Event& event) {
    EXPECT_EQ(event.node_id(), 1);
    noticed.Open();
  });
  std::future<absl::Status> runner = Background(Nodes(2, 1, 1));
  node->chain().Use(Barrier(node->chain()));
  EXPECT_THAT(node->chain().Run(), FailsWith(Code::kAborted, "node 1"));
  EXPECT_EQ(node->chain().context().total_step(), 1);
  noticed.Pass();
  EXPECT_THAT(runner.get(), FailsWith(Code::kAborted, "node 1 was killed by signal 9"));
}

// Node 1 is killed on its first try, and fails with an error on its second.
TEST_F(Teams, ANodeThatIsRecoveringDoesNotFinishTheTeam) {
  IfNode([](Chain& chain) {
    const std::string restarts = GetEnv(kRestartsVariable);
    chain.Use([&](Context& context) {
      if (chain.node_id() == 0 || context.total_step() == 0 || restarts == "2") {
        return absl::OkStatus();
      }
      if (restarts == "0") raise(SIGKILL);
      return Fails(context);
    });
    chain.Use(Barrier(chain));
    if (!chain.Run(6).ok()) {
      chain.Stop();
      _exit(1);
    }
    EXPECT_EQ(restarts, chain.node_id() == 0 ? "0" : "2");
    if (chain.node_id() == 0) {
      EXPECT_EQ(chain.context().total_step(), 5);
    }
  });
  RunnerOptions options = Nodes(2);
  options.auto_recover = true;
  options.max_restarts = 2;
  std::vector<std::string> messages;
  options.on_restart = [&](const std::string& message) { messages.push_back(message); };
  EXPECT_OK(Runner(options).Run());
  EXPECT_THAT(messages, ElementsAre("node 1 was killed by signal 9 (Killed); restart 1 of 2",
                                    "node 1 exited with 1; restart 2 of 2"));
}

TEST_F(Teams, EachListenerHearsOnceWhatWasSentBeforeItsNodeStarted) {
  std::vector<std::string> early;
  std::vector<std::string> late;
  ASSERT_OK_AND_ASSIGN(const auto first, Join(2, 0));
  first->chain().On("*", [&](const Event& event) { early.push_back(event.name()); });
  ASSERT_OK(first->chain().Emit("all"));
  ASSERT_OK(first->chain().Emit("local", "", {.only_local = true}));
  ASSERT_OK(first->chain().Emit("remote", std::string(kMaxResponseBytes, 'x'), kOnlyRemote));
  ASSERT_OK(first->client().Publish(first->team().topic(), "no event"));
  ASSERT_OK(first->client().Flush());

  int errors = 0;
  ASSERT_OK_AND_ASSIGN(const auto second,
                       Join(2, 1, {.on_listener_error = [&](const absl::Status&) { ++errors; }}));
  second->chain().On("*", [](const Event&) { throw std::runtime_error("boom"); });
  for (int i = 0; i < 2; ++i) {
    second->chain().On("*", [&](const Event& event) { late.push_back(event.name()); });
  }
  std::future<absl::Status> arrival = Arrive(*first);
  ASSERT_OK(second->chain().Barrier());
  ASSERT_OK(arrival.get());
  EXPECT_THAT(early, ElementsAre("all", "local"));
  EXPECT_THAT(late, ElementsAre("all", "all", "remote", "remote"));
  EXPECT_EQ(errors, 2);
}

TEST_F(Teams, WaitsKeepTwoNodesInStepWithoutABarrier) {
  constexpr int kSteps = 30;
  IfNode([](Chain& chain) {
    chain.Use([&](Context& context) -> Halves {
      co_await chain.Emit("step", context.total_step(), kOnlyRemote);
      const std::optional<Event> event = co_await chain.WaitFor("step");
      EXPECT_EQ(*FromPacket<int>(event.value().payload()), context.total_step());
    });
    EXPECT_OK(chain.Run(kSteps));
  });
  EXPECT_OK(Runner(Nodes(2)).Run());
}

TEST_F(Teams, StopAndScopeExitOnlyLeave) {
  ASSERT_OK_AND_ASSIGN(const auto stays, Join(3, 0));
  ASSERT_OK_AND_ASSIGN(const auto stops, Join(3, 1));
  ASSERT_OK(Join(3, 2));
  // Even a listener can stop its own chain.
  stops->chain().On("stop", [&](const Event&) { stops->chain().Stop(); });
  ASSERT_OK(stays->chain().Emit("stop"));
  EXPECT_THAT(stops->chain().WaitFor("never"), FailsWith(Code::kCancelled, "stopped"));
  stays->chain().Use(Barrier(stays->chain()));
  EXPECT_OK(stays->chain().Run(3));
  EXPECT_EQ(stays->chain().context().total_step(), 2);
}

TEST_F(Teams, FinishOpensBarriersAndEndsWaitsAfterEarlierEvents) {
  ASSERT_OK_AND_ASSIGN(const auto finishes, Join(4, 0));
  ASSERT_OK_AND_ASSIGN(const auto at_barrier, Join(4, 1));
  ASSERT_OK_AND_ASSIGN(const auto waits, Join(4, 2));
  std::future<absl::Status> arrival = Arrive(*at_barrier);
  ASSERT_OK(finishes->chain().Emit("result"));
  ASSERT_OK(finishes->chain().Finish());
  EXPECT_OK(arrival.get());
  EXPECT_TRUE(at_barrier->chain().finished());
  EXPECT_FALSE(waits->chain().WaitFor("never").value().has_value());
  EXPECT_TRUE(waits->chain().WaitFor("result").value().has_value());
}

TEST_F(Teams, ABarrierNamesANodeThatIsMissing) {
  ASSERT_OK_AND_ASSIGN(const auto node, Join(2, 0));
  EXPECT_THAT(node->chain().Barrier(absl::Milliseconds(10)),
              FailsWith(Code::kDeadlineExceeded, "node 1"));
}

TEST_F(Teams, AFailedRunLeavesItsBarrierAndCountsAsADeath) {
  ASSERT_OK_AND_ASSIGN(const auto other, Join(2, 0));
  ASSERT_OK_AND_ASSIGN(const auto node, Join(2, 1));
  node->chain().Use(Parallel({Barrier(node->chain()), Fails}));
  EXPECT_THAT(node->chain().Run(), FailsWith(Code::kDataLoss, "broken"));
  node->chain().Stop();
  other->chain().Use(Barrier(other->chain()));
  EXPECT_THAT(other->chain().Run(), FailsWith(Code::kAborted, "broken"));
  EXPECT_FALSE(other->chain().finished());
}

TEST_F(Teams, ABadJoinIsRefusedAndDisturbsNobody) {
  ASSERT_OK_AND_ASSIGN(const auto node, Join(1, 0));
  EXPECT_THAT(Join(1, 0), FailsWith(Code::kAlreadyExists, "node 0"));
  EXPECT_THAT(Join(2, 1), FailsWith(Code::kFailedPrecondition, "team"));
  EXPECT_THAT(Node::Join({.endpoint = cluster().endpoint()}),
              FailsWith(Code::kFailedPrecondition, "`towline run`"));
  EXPECT_OK(node->chain().Barrier());
}

TEST_F(Teams, ARemoteMiddlewareReturnsOnlyWhatItChanged) {
  Gate has_context;
  Gate changed_here;
  const Middleware train = [&](Context& context) -> Halves {
    has_context.Open();
    changed_here.Pass();
    const int x = co_await context.Get<int>("x");
    co_yield {};
    context.Set("y", x * context.total_step());
    context.Keep("y");
    context.Erase("scratch");
  };
  cluster_options_ = {.setup = [&](Worker& worker) { return Serve(worker, "train", train); }};
  Chain chain({.async = true});
  Context& context = chain.context();
  for (int step = 0; step < 2; ++step) ASSERT_OK(chain.Renew());
  context.Set("x", 21);
  context.Set("scratch", "");
  ASSERT_OK(chain.Forward(Remote(cluster().client(), "train")));
  has_context.Pass();
  context.Set("x", 0);
  changed_here.Open();
  ASSERT_OK(chain.Sync());
  EXPECT_EQ(*context.Get<int>("x"), 0);
  EXPECT_FALSE(context.Has("scratch"));
  ASSERT_OK(chain.Renew());
  EXPECT_EQ(*context.Get<int>("y"), 42);
}

TEST_F(Teams, ARemoteErrorFailsTheStepAndCancelsOtherTasks) {
  cluster_options_ = {.setup = [](Worker& worker) { return Serve(worker, "fails", Fails); }};
  Chain chain({.async = true});
  chain.Use(Remote(cluster().client(), "nobody has this"));
  chain.Use(Remote(cluster().client(), "fails"));
  EXPECT_THAT(chain.Run(), FailsWith(Code::kUnknown, "broken"));
}

}  // namespace
}  // namespace towline::middleware
