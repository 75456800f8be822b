// The executor's behaviour, which is the same on a pool that it owns and on one that it borrows.

#include <filesystem>
#include <thread>

#include "common/status.h"
#include "server/embedded/embedded.h"
#include "tests/client/cluster.h"
#include "worker/machine/cpus.h"

namespace towline::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

std::unique_ptr<Embedded> StartEmbedded(Handlers& handlers, EmbeddedOptions options = {}) {
  options.setup = [&handlers](Worker& worker) { return handlers.Register(worker); };
  return Embedded::Start(std::move(options)).value();
}

std::filesystem::path FolderOf(const Embedded& pool) {
  return std::filesystem::path(pool.endpoint().address.substr(strlen("unix:"))).parent_path();
}

void ExpectToSurviveAKilledWorker(Client& client, const Endpoint& endpoint) {
  const std::vector<Future<int64_t>> futures =
      client.SubmitMany<int64_t>("g", "fragile", Numbers(8));
  ASSERT_TRUE(DoomedWorker(endpoint).AwaitDeath());

  EXPECT_EQ(Value(client.Launch<int64_t>("square", 3)), 9);
  Worker successor({.endpoint = endpoint});
  ASSERT_OK((successor.Handle<int64_t, int64_t>("fragile", [](int64_t n) { return n; })));
  ASSERT_OK(successor.Start());
  EXPECT_EQ(Values(client.WaitAll<int64_t>("g")), Numbers(8));
}

class ExecutorTest : public ::testing::TestWithParam<Mode> {
 protected:
  void SetUp() override {
    ContextOptions options = {.mode = GetParam()};
    if (GetParam() == Mode::kRemote) {
      cluster_.emplace().StartWorker(handlers_);
      options.endpoint = cluster_->endpoint();
    } else {
      options.embedded.worker.slots = 4;
      options.embedded.setup = [this](Worker& worker) { return handlers_.Register(worker); };
    }
    ASSERT_OK_AND_ASSIGN(context_, Context::Create(options));
  }

  void TearDown() override {
    if (!handlers_.gate.HasBeenNotified()) handlers_.gate.Notify();
  }

  Client& client() { return context_->client(); }

  Handlers handlers_;
  std::optional<Cluster> cluster_;
  std::optional<Context> context_;
};

INSTANTIATE_TEST_SUITE_P(Modes, ExecutorTest, ::testing::Values(Mode::kEmbedded, Mode::kRemote),
                         [](const auto& info) {
                           return info.param == Mode::kEmbedded ? "Embedded" : "Remote";
                         });

TEST_P(ExecutorTest, LaunchReturnsTheValueOrTheError) {
  EXPECT_EQ(Value(client().Launch<int64_t>("square", 7)), 49);

  const Result<int64_t> failed = client().Launch<int64_t>("square", -7);
  EXPECT_THAT(failed.status(), FailsWith(Code::kUnknown, "negative: -7"));
  ASSERT_NE(failed.failure(), nullptr);
  EXPECT_EQ(failed.failure()->reason(), v1::FAILURE_REASON_ERROR);
  EXPECT_THAT(failed.failure()->stack_trace(), HasSubstr("cluster.cc"));
}

TEST_P(ExecutorTest, MapKeepsInputOrderThoughTheFirstTaskEndsLast) {
  std::jthread opener([this] {
    EXPECT_TRUE(Eventually([this] { return handlers_.squared == 999; }));
    handlers_.gate.Notify();
  });
  EXPECT_EQ(Values(client().Map<int64_t>("gated", Numbers(1000))), Squares(1000));
}

TEST_P(ExecutorTest, MapZipsListsAndBindsSharedArguments) {
  const std::vector<int> xs = {1, 2, 3};
  const std::vector<int> ys = {4, 5, 6};
  EXPECT_THAT(Values(client().MapZip<int64_t>("affine", std::tie(xs, ys),
                                              {.shared = PackArguments(10, 1)})),
              ElementsAre(14, 25, 36));
}

TEST_P(ExecutorTest, MapOfNothingIsNothing) {
  const std::vector<int> none;
  EXPECT_THAT(Values(client().Map<int64_t>("square", none)), IsEmpty());
  EXPECT_THAT(Values(client().MapZip<int64_t>("affine", std::tie(none, none))), IsEmpty());
}

TEST_P(ExecutorTest, MapRefusesListsOfUnequalLength) {
  EXPECT_THAT(client().MapZip("affine", std::tuple(Numbers(2), Numbers(3))),
              FailsWith(Code::kInvalidArgument, "equal length, not 2, 3"));
}

TEST_P(ExecutorTest, EachItemHasItsOwnStatusAndNoFailureHidesAnother) {
  const std::vector<int> inputs = {-1, 2, -3};
  ASSERT_OK(client().Enqueue("g", "square", inputs));
  for (const auto& results :
       {client().Map<int64_t>("square", inputs), client().WaitAll<int64_t>("g")}) {
    ASSERT_OK(results);
    ASSERT_EQ(results->size(), 3);
    EXPECT_THAT((*results)[0].status(), FailsWith(Code::kUnknown, "negative: -1"));
    EXPECT_EQ(Value((*results)[1]), 4);
    EXPECT_THAT((*results)[2].status(), FailsWith(Code::kUnknown, "negative: -3"));
    EXPECT_EQ((*results)[2].index(), 2);
  }
}

TEST_P(ExecutorTest, SubmitReturnsAtOnceAndWaitWaitsForOne) {
  const Future<int64_t> slow = client().Submit<int64_t>("g", "gated", 1000);
  const Future<int64_t> quick = client().Submit<int64_t>("g", "gated", 2);
  EXPECT_EQ(Value(quick.Wait()), 4);
  EXPECT_FALSE(slow.ready());
  handlers_.gate.Notify();
  EXPECT_EQ(Value(slow.Wait()), 1'000'000);
  EXPECT_EQ(Value(slow.Wait()), 1'000'000);
}

TEST_P(ExecutorTest, WaitAllCoversOneSeveralOrAllGroupsInSubmissionOrder) {
  for (int i = 0; i < 3; ++i) {
    client().Submit("b", "square", i);
    client().Submit("a", "square", 10 + i);
    client().Submit("c", i == 1 ? "echo" : "square", 20 + i);
  }
  const Future<> anonymous = client().Submit(GroupRef::Anonymous(), "square", 1);
  EXPECT_THAT(Values(client().WaitAll<int64_t>("c")), ElementsAre(400, 21, 484));

  ASSERT_OK_AND_ASSIGN(const auto several, client().WaitGroups<int64_t>({"a", "b"}));
  ASSERT_EQ(several.size(), 2);
  EXPECT_THAT(Values(several[0].results), ElementsAre(100, 121, 144));
  EXPECT_THAT(Values(several[1].results), ElementsAre(0, 1, 4));

  ASSERT_OK_AND_ASSIGN(const auto all, client().WaitAll<int64_t>());
  ASSERT_EQ(all.size(), 3);
  EXPECT_EQ(all[0].group + all[1].group + all[2].group, "bac");
  EXPECT_THAT(Values(all[0].results), ElementsAre(0, 1, 4));
  EXPECT_TRUE(anonymous.ready());
}

TEST_P(ExecutorTest, WaitAllTellsOfARefusalThatNoFutureHasTold) {
  client().Submit("g", "square", 1);
  client().Submit("g", "square", 2, {.retries = 1, .at_most_once = true});
  EXPECT_THAT(client().WaitAll("g"), FailsWith(Code::kInvalidArgument, "an earlier Submit"));

  EXPECT_THAT(client().Submit("g", "", 3).Wait().status(),
              FailsWith(Code::kInvalidArgument, "handler"));
  EXPECT_THAT(Values(client().WaitAll<int64_t>("g")), ElementsAre(1));
}

TEST_P(ExecutorTest, EveryWaitCanHaveADeadline) {
  const auto late = FailsWith(Code::kDeadlineExceeded, "deadline passed");
  const Future<int64_t> future = client().Submit<int64_t>("g", "gated", 0);
  EXPECT_THAT(future.Wait(Soon()).status(), late);
  EXPECT_THAT(client().Launch("gated", 0, {.deadline = Soon()}).status(), late);
  EXPECT_THAT(client().Map("gated", {"0"}, {.deadline = Soon()}), late);
  EXPECT_THAT(client().WaitAll("g", {.deadline = Soon()}), late);
  EXPECT_THAT(client().WaitGroups({"g"}, {.deadline = Soon()}), late);
  EXPECT_THAT(client().WaitAll(Soon()), late);
  EXPECT_THAT(client().Results("g").Next(Soon()), late);

  // Nobody can ask for the results of the Launch and the Map any more, so those were cancelled.
  EXPECT_TRUE(Eventually([this] { return handlers_.at_gate == 1; }));
  handlers_.gate.Notify();
  EXPECT_EQ(Value(future.Wait()), 0);
}

TEST_P(ExecutorTest, GroupsAreNotKeptForEver) {
  EXPECT_EQ(Values(client().Map<int64_t>("square", Numbers(3))), Squares(3));
  ASSERT_OK(client().Enqueue("expires", "square", {"2"}, {.keep = absl::Milliseconds(1)}));
  EXPECT_EQ(Value(client().Submit<int64_t>("released", "square", 2).Wait()), 4);
  ASSERT_OK(client().Release("released"));
  EXPECT_TRUE(Eventually([this] { return client().ListGroups().value().empty(); }));
  EXPECT_THAT(client().groups(), ElementsAre("expires"));

  for (const char* name : {"expires", "released"}) {
    EXPECT_EQ(Value(client().Submit<int64_t>(name, "square", 5).Wait()), 25);
    EXPECT_THAT(Values(client().WaitAll<int64_t>(name)), ElementsAre(25));
  }
}

TEST_P(ExecutorTest, ASecondCloseAndCallsAfterCloseDoNoHarm) {
  const Future<int64_t> earlier = client().Submit<int64_t>("g", "square", 3);
  ASSERT_OK(client().Drain());
  EXPECT_OK(context_->Close());
  EXPECT_OK(context_->Close());

  const auto closed = FailsWith(Code::kFailedPrecondition, "closed");
  EXPECT_THAT(client().Submit("g", "square", 1).Wait().status(), closed);
  EXPECT_THAT(client().Launch("square", 1).status(), closed);
  EXPECT_THAT(client().Map("square", {"1"}), closed);
  EXPECT_THAT(client().WaitAll("g"), closed);
  EXPECT_THAT(client().ListGroups(), closed);
  EXPECT_EQ(Value(earlier.Wait()), 9);
}

TEST(EmbeddedTest, HasASlotPerUsableCpuAndIsInitialisedOnce) {
  int setups = 0;
  int offset = 0;
  const auto initialise = [&offset] {
    offset += 100;
    return absl::OkStatus();
  };
  const auto setup = [&](Worker& worker) {
    ++setups;
    return worker.Handle<int, int>("shift", [&offset](int n) { return n + offset; });
  };
  ASSERT_OK_AND_ASSIGN(const auto pool,
                       Embedded::Start({.worker = {.initializer = initialise}, .setup = setup}));
  EXPECT_THAT(Values(pool->client().Map<int64_t>("shift", Numbers(3))), ElementsAre(100, 101, 102));
  EXPECT_EQ(setups, 1);
  EXPECT_EQ(pool->client().ListWorkers().value().at(0).slots(), UsableCpus());
}

TEST(EmbeddedTest, AFailedSetupIsTheErrorOfStart) {
  EXPECT_THAT(Embedded::Start({.setup = [](Worker&) { return absl::NotFoundError("no model"); }}),
              FailsWith(Code::kNotFound, "no model"));
}

TEST(EmbeddedTest, ScopeExitDrainsStopsAndCleansUp) {
  Handlers handlers;
  std::vector<Future<int64_t>> futures;
  std::filesystem::path folder;
  {
    const std::unique_ptr<Embedded> pool = StartEmbedded(handlers);
    folder = FolderOf(*pool);
    EXPECT_EQ(std::filesystem::status(folder).permissions(), std::filesystem::perms::owner_all);
    futures = pool->client().SubmitMany<int64_t>(GroupRef::Anonymous(), "square", Numbers(2000));
    ASSERT_OK(pool->client().Enqueue("g", "square", Numbers(20'000)));
  }
  EXPECT_EQ(handlers.squared, 22'000);
  EXPECT_EQ(Value(futures.back().Wait()), 1999 * 1999);
  EXPECT_FALSE(std::filesystem::exists(folder));
}

TEST(EmbeddedTest, CloseDoesNotWaitForEver) {
  Handlers handlers;
  std::unique_ptr<Embedded> pool = StartEmbedded(handlers);
  const Future<> typo = pool->client().Submit("g", "sqaure", 1);
  pool->client().Submit("g", "sum", 1, {.dependencies = {typo}});
  EXPECT_THAT(pool->Close(), FailsWith(Code::kFailedPrecondition, "sqaure"));

  pool = StartEmbedded(handlers);
  pool->client().Submit("g", "gated", 0);
  EXPECT_THAT(pool->Close(Soon()), FailsWith(Code::kDeadlineExceeded, "deadline"));
}

TEST(EmbeddedTest, CloseDoesNotWaitForAParentWhoseChildCannotRun) {
  const auto setup = [](Worker& worker) {
    return worker.Handle<int64_t, int64_t>(
        "parent", [](int64_t n, TaskContext& task) -> absl::StatusOr<int64_t> {
          TOWLINE_RETURN_IF_ERROR(task.Launch<int64_t>("sqaure", n).status());
          return n;
        });
  };
  ASSERT_OK_AND_ASSIGN(const std::unique_ptr<Embedded> pool, Embedded::Start({.setup = setup}));
  pool->client().Submit("g", "parent", 1);
  EXPECT_THAT(pool->Close(absl::Now() + absl::Minutes(1)),
              FailsWith(Code::kFailedPrecondition, "sqaure"));
}

TEST(EmbeddedTest, ADataFolderCarriesTasksToTheNextRun) {
  const TemporaryFolder folder;
  const EmbeddedOptions idle = {.data_folder = folder.path(), .run_worker = false};
  Handlers handlers;
  StartEmbedded(handlers, idle)->client().SubmitMany("g", "square", Numbers(5));
  EXPECT_EQ(handlers.squared, 0);

  const std::unique_ptr<Embedded> pool = StartEmbedded(handlers, {.data_folder = folder.path()});
  EXPECT_EQ(Values(pool->client().WaitAll<int64_t>("g")), Squares(5));
  EXPECT_THAT(Embedded::Start(idle), FailsWith(Code::kFailedPrecondition, folder.path()));
}

TEST(EmbeddedTest, WorksWhereTheTemporaryFolderIsTooDeepForASocket) {
  const TemporaryFolder folder;
  const std::string deep = folder.path() + "/" + std::string(100, 'x');
  std::filesystem::create_directory(deep);
  const std::string before = GetEnv("TMPDIR");
  Handlers handlers;
  setenv("TMPDIR", deep.c_str(), 1);  // NOLINT(concurrency-mt-unsafe): no thread of ours runs.
  EXPECT_EQ(Value(StartEmbedded(handlers)->client().Launch<int64_t>("square", 2)), 4);
  setenv("TMPDIR", before.c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
}

TEST(EmbeddedTest, FibonacciOfTenFinishesOnOneSlot) {
  Handlers handlers;
  const std::unique_ptr<Embedded> pool = StartEmbedded(handlers, {.worker = {.slots = 1}});
  EXPECT_EQ(Value(pool->client().Launch<int64_t>("fibonacci", 10)), 55);
}

TEST(EmbeddedTest, OutlivesAWorkerProcess) {
  Handlers handlers;
  const std::unique_ptr<Embedded> pool = StartEmbedded(handlers);
  ExpectToSurviveAKilledWorker(pool->client(), pool->endpoint());
}

using RemoteTest = ClusterTest;

TEST_F(RemoteTest, OutlivesAWorkerProcess) {
  ExpectToSurviveAKilledWorker(client_, cluster_.endpoint());
}

TEST_F(RemoteTest, ScopeExitLeavesThePoolAndNamedGroupsButEndsAnonymousOnes) {
  std::optional<Future<>> anonymous;
  {
    ASSERT_OK_AND_ASSIGN(Context context,
                         Context::Create({.mode = Mode::kRemote, .endpoint = cluster_.endpoint()}));
    anonymous = context.client().Submit(GroupRef::Anonymous(), "gated", 0);
    for (const int64_t n : Numbers(500)) context.client().Submit("g", "gated", n);
  }
  EXPECT_THAT(anonymous->Wait().status(), FailsWith(Code::kCancelled, "closed"));
  EXPECT_EQ(client_.ListGroups().value().size(), 1);
  handlers_.gate.Notify();
  EXPECT_EQ(Values(client_.WaitAll<int64_t>("g")), Squares(500));
}

}  // namespace
}  // namespace towline::testing
