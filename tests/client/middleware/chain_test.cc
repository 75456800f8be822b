// Steps, contexts, locks and the ways to combine middlewares, on one node.

#include <google/protobuf/wrappers.pb.h>

#include <cmath>
#include <limits>
#include <memory>
#include <stdexcept>

#include "tests/client/middleware/support.h"

namespace towline::middleware {
namespace {

void A(Context& context) { Append(context, 0); }
void B(Context& context) { Append(context, 1); }

Halves Y(Context& context) {
  Append(context, 0);
  co_yield {};
  Append(context, 0);
}

Middleware Writes(const char* text, Gate* before, Gate* after) {
  return [=](Context& context) {
    if (before != nullptr) before->Pass();
    Log(context, text);
    context.Set("result", text);
    if (after != nullptr) after->Open();
  };
}

// NOLINTBEGIN(google-readability-avoid-underscore-in-googletest-name): the scenarios' names.

TEST(Scenario, serial_pipeline) {
  Chain chain;
  for (const auto middleware : {A, B, A, B}) ASSERT_OK(chain.Forward(middleware));
  EXPECT_THAT(LogOf<int>(chain), ElementsAre(0, 1, 0, 1));
  ASSERT_OK(chain.Renew());
  EXPECT_EQ(chain.context().total_step(), 1);
  for (const auto middleware : {A, B}) ASSERT_OK(chain.Forward(middleware));
  EXPECT_THAT(LogOf<int>(chain), ElementsAre(0, 1));
}

TEST(Scenario, serial_yield_pipeline) {
  Chain chain;
  ASSERT_OK(chain.Forward(Y));
  ASSERT_OK(chain.Forward(B));
  EXPECT_EQ(chain.stacked(), 1);
  ASSERT_OK(chain.Backward());
  EXPECT_THAT(LogOf<int>(chain), ElementsAre(0, 1, 0));
  EXPECT_EQ(chain.stacked(), 0);
}

TEST(Scenario, async_pipeline) {
  Chain chain({.async = true});
  for (const auto middleware : {A, B, A, B}) {
    ASSERT_OK(chain.Forward(middleware));
    ASSERT_OK(chain.Sync());
  }
  ASSERT_OK(chain.Backward());
  EXPECT_THAT(LogOf<int>(chain), ElementsAre(0, 1, 0, 1));
  ASSERT_OK(chain.Renew());
  EXPECT_EQ(chain.context().total_step(), 1);
}

TEST(Scenario, async_yield_pipeline) {
  Chain chain({.async = true});
  for (const Middleware& middleware : {Middleware(Y), Middleware(B)}) {
    ASSERT_OK(chain.Forward(middleware));
    ASSERT_OK(chain.Sync());
  }
  ASSERT_OK(chain.Backward());
  ASSERT_OK(chain.Sync());
  EXPECT_THAT(LogOf<int>(chain), ElementsAre(0, 1, 0));
  EXPECT_EQ(chain.stacked(), 0);
}

TEST(Scenario, parallel_in_sequential) {
  Gate fast_done;
  Chain chain;
  chain.Use(Logs("begin"));
  chain.Use(Parallel({Writes("slow", &fast_done, nullptr), Writes("fast", nullptr, &fast_done)}));
  ASSERT_OK(chain.Run(1));
  EXPECT_THAT(LogOf(chain), ElementsAre("begin", "fast", "slow"));
}

TEST(Scenario, serial_in_parallel) {
  Gate others_done(2);
  Chain chain({.async = true});
  chain.Use(Writes("begin", nullptr, &others_done));
  chain.Use(Serial({Writes("slow", &others_done, nullptr), Logs("fast")}));
  chain.Use([&](Context&) { others_done.Open(); });  // It starts after all that can start at once.
  ASSERT_OK(chain.Run(1));
  EXPECT_THAT(LogOf(chain), ElementsAre("begin", "slow", "fast"));
}

TEST(Scenario, nested_middleware) {
  const Middleware child = [](Context& context) -> Halves {
    Append(context, 3 * context.total_step());
    co_yield {};
    Append(context, 3 * context.total_step() + 2);
  };
  Chain chain;
  chain.context().Keep("log");
  chain.Use([&](Context& context) -> Halves {
    Back back = co_await Wrap(child, context);
    Append(context, 3 * context.total_step() + 1);
    co_await back.Run();
  });
  ASSERT_OK(chain.Run(2));
  EXPECT_THAT(LogOf<int>(chain), ElementsAre(0, 1, 2, 3, 4, 5));
}

TEST(Scenario, use_lock) {
  Gate fast_started;
  Chain chain({.async = true});
  chain.Use(Writes("slow", &fast_started, nullptr), chain.lock());
  chain.Use(Writes("fast", nullptr, nullptr), chain.lock());
  chain.Use([&](Context&) { fast_started.Open(); });
  ASSERT_OK(chain.Run(1));
  EXPECT_EQ(*chain.context().Get<std::string>("result"), "fast");
}

TEST(Scenario, use_custom_lock) {
  Gate fast_done;
  const Lock lock;
  Chain chain({.async = true});
  chain.Use(Writes("slow", nullptr, nullptr), lock);
  chain.Use(Writes("slowest", &fast_done, nullptr), chain.lock());
  chain.Use(Writes("fast", nullptr, &fast_done), lock);
  ASSERT_OK(chain.Run(1));
  EXPECT_THAT(LogOf(chain), ElementsAre("slow", "fast", "slowest"));
  EXPECT_EQ(*chain.context().Get<std::string>("result"), "slowest");
}

// NOLINTEND(google-readability-avoid-underscore-in-googletest-name)

TEST(Step, RunsFrontsThenBacksInReverse) {
  Chain chain;
  chain.Use(Brackets("a"));
  chain.Use(Serial({Brackets("b"), Brackets("c")}));
  chain.Use(Logs("d"));
  ASSERT_OK(chain.Run(5));
  EXPECT_THAT(LogOf(chain), ElementsAre("a(", "b(", "c(", "d", ")c", ")b", ")a"));
  EXPECT_EQ(chain.context().total_step(), 4);
  EXPECT_TRUE(chain.finished());
}

TEST(Step, IsNotCutShortByFinish) {
  Chain chain;
  chain.Use(Brackets("a"));
  chain.Use([&](Context& c) { return c.total_step() == 2 ? chain.Finish() : absl::OkStatus(); });
  chain.Use(Logs("b"));
  ASSERT_OK(chain.Run());
  EXPECT_EQ(chain.context().total_step(), 2);
  EXPECT_THAT(LogOf(chain), ElementsAre("a(", "b", ")a"));
}

TEST(Step, ASecondRunNeedsAStart) {
  Chain chain;
  chain.Use(A);
  EXPECT_THAT(chain.Run(-1), FailsWith(Code::kInvalidArgument, "max_step"));
  ASSERT_OK(chain.Run(0));
  EXPECT_THAT(LogOf(chain), IsEmpty());
  EXPECT_THAT(chain.Run(1), FailsWith(Code::kFailedPrecondition, "call Start"));
  chain.Start(Context());
  ASSERT_OK(chain.Run(3));
  EXPECT_EQ(chain.context().total_step(), 2);
}

TEST(Step, AsyncRunsThreeAtOnceAndAllFrontsBeforeAnyBack) {
  Gate fronts(3);
  Gate backs(3);
  Chain chain({.async = true});
  for (int i = 0; i < 3; ++i) {
    chain.Use([&](Context& context) -> Halves {
      fronts.Meet();
      Append(context, 0);
      co_yield {};
      Append(context, 1);
      backs.Meet();
    });
  }
  ASSERT_OK(chain.Run(1));
  EXPECT_THAT(LogOf<int>(chain), ElementsAre(0, 0, 0, 1, 1, 1));
}

TEST(Step, SyncReturnsAtTheFirstErrorAndRenewRecovers) {
  Gate started;
  Gate released;
  Chain chain({.async = true});
  ASSERT_OK(chain.Forward([&](Context&) {
    started.Open();
    released.Pass();
  }));
  started.Pass();
  chain.Forward(Fails).IgnoreError();
  EXPECT_THAT(chain.Sync(), FailsWith(Code::kDataLoss, "broken"));
  released.Open();
  EXPECT_THAT(chain.Renew(), FailsWith(Code::kDataLoss, "broken"));
  ASSERT_OK(chain.Forward(A));
  ASSERT_OK(chain.Sync());
  EXPECT_THAT(LogOf<int>(chain), ElementsAre(0));
}

TEST(Step, AnErrorSkipsLaterFrontsButNoStackedBack) {
  const Middleware throws_in_back = [](Context&) -> Halves {
    co_yield {};
    throw std::runtime_error("a later error");
  };
  for (const bool async : {false, true}) {
    Chain chain({.async = async, .pool_size = 1});
    chain.Use(Brackets("a"));
    chain.Use(throws_in_back);
    chain.Use(Serial({Brackets("b"), Fails, Logs("skipped")}));
    chain.Use(Brackets("skipped"), chain.lock());
    EXPECT_THAT(chain.Run(3),
                FailsWith(Code::kDataLoss, "step 0, front half of middleware 2: broken"));
    EXPECT_THAT(LogOf(chain), ElementsAre("a(", "b(", ")b", ")a"));
    EXPECT_FALSE(chain.finished());
  }
}

TEST(Step, EveryKindOfFaultBecomesAStatus) {
  const auto run = [](Middleware middleware) {
    Chain chain;
    chain.Use(std::move(middleware));
    return chain.Run(1);
  };
  EXPECT_THAT(run([](Context&) { throw std::runtime_error("boom"); }),
              FailsWith(Code::kUnknown, "boom"));
  EXPECT_THAT(run([](Context&) -> Halves {
                co_yield {};
                throw 7;  // NOLINT(*-exception-baseclass)
              }),
              FailsWith(Code::kUnknown, "back half"));
  EXPECT_THAT(run([](Context& context) -> Halves {
                co_await context.Get<int>("missing");
                ADD_FAILURE();
              }),
              FailsWith(Code::kNotFound, "`missing`"));
  EXPECT_THAT(run([](Context&) -> Halves {
                co_yield {};
                co_yield {};
              }),
              FailsWith(Code::kFailedPrecondition, "yielded twice"));
}

TEST(Step, CapturesLiveUntilTheBackHasRunWhichScopeExitSeesTo) {
  auto capture = std::make_shared<int>(7);
  const std::weak_ptr<int> watcher = capture;
  int seen = 0;
  {
    Chain chain;
    const absl::Status status =
        chain.Forward([&seen, capture = std::move(capture)](Context&) -> Halves {
          co_yield {};
          seen = *capture;
        });
    ASSERT_OK(status);
    ASSERT_FALSE(watcher.expired());
  }
  EXPECT_EQ(seen, 7);
  EXPECT_TRUE(watcher.expired());
}

TEST(Context, RenewRestoresDefaultsAndKeepsForEver) {
  Context defaults;
  for (const char* name : {"reset", "kept", "erased"}) defaults.Set(name, 10);
  defaults.Keep("kept");
  Chain chain;
  chain.Start(defaults);
  Context& context = chain.context();
  context.Set("kept later", 1);
  context.Keep("kept later");
  for (int step = 0; step < 4; ++step) {
    EXPECT_EQ(*context.Get<int>("reset"), 10);
    EXPECT_EQ(*context.Get<int>("kept"), 10 + step);
    EXPECT_TRUE(context.Has("erased") && context.Has("kept later") && !context.Has("new"));
    for (const char* name : {"reset", "kept", "new"}) {
      ASSERT_OK(context.Update<int>(name, [](int& value) { ++value; }));
    }
    context.Erase("erased");
    EXPECT_FALSE(context.Has("erased"));
    ASSERT_OK(chain.Renew());
  }
  EXPECT_THAT(context.ToProto().kept(), ElementsAre("kept", "kept later"));
}

TEST(Context, UpdatesAreAtomic) {
  Chain chain({.async = true});
  chain.context().Keep("count");
  for (int i = 0; i < 3; ++i) {
    chain.Use([](Context& context) -> Halves {
      const auto increment = [](int& count) { ++count; };
      for (int n = 0; n < 500; ++n) co_await context.Update<int>("count", increment);
    });
  }
  ASSERT_OK(chain.Run(4));
  EXPECT_EQ(*chain.context().Get<int>("count"), 6000);
}

TEST(Context, ValuesAreEncodedAsSpecified) {
  google::protobuf::StringValue message;
  message.set_value("x");
  Context context;
  context.Set("integer", -12);
  context.Set("real", 0.1);
  context.Set("infinite", -std::numeric_limits<double>::infinity());
  context.Set("boolean", true);
  context.Set("text", "nan");
  context.Set("message", message);
  context.Set("list", std::vector<double>{1e-7, 3});
  const auto fields = context.ToProto().fields();
  EXPECT_EQ(fields.at("integer").data(), "-12");
  EXPECT_EQ(fields.at("real").data(), "0.1");
  EXPECT_EQ(fields.at("infinite").data(), "-inf");
  EXPECT_EQ(fields.at("boolean").data(), "true");
  EXPECT_EQ(fields.at("message").type(), "type.googleapis.com/google.protobuf.StringValue");
  EXPECT_EQ(fields.at("list").type(), "type.googleapis.com/towline.v1.Arguments");

  const Context copy(context.ToProto());
  EXPECT_EQ(*copy.Get<double>("integer"), -12);
  EXPECT_TRUE(*copy.Get<bool>("boolean"));
  EXPECT_TRUE(std::isnan(*copy.Get<double>("text")));
  EXPECT_EQ(*copy.Get<std::string>("text"), "nan");
  EXPECT_EQ(copy.Get<google::protobuf::StringValue>("message")->value(), "x");
  EXPECT_THAT(*copy.Get<std::vector<double>>("list"), ElementsAre(1e-7, 3));
}

TEST(Context, AWrongTypeIsNamedAndChangesNothing) {
  Context context;
  context.Set("rate", 0.5);
  EXPECT_THAT(context.Update<int>("rate", [](int& rate) { rate = 1; }),
              FailsWith(Code::kInvalidArgument, "field `rate`: expected a decimal integer"));
  EXPECT_THAT(context.Get<bool>("rate"), FailsWith(Code::kInvalidArgument, "true or false"));
  EXPECT_THAT(context.Get<std::vector<int>>("rate"), FailsWith(Code::kInvalidArgument, "a list"));
  EXPECT_EQ(*context.Get<double>("rate"), 0.5);
}

TEST(Lock, CoversEachHalfInOrderAndIsFreeAtTheYield) {
  int unguarded = 0;  // ThreadSanitizer reports a half that runs outside the lock.
  Chain chain({.async = true, .pool_size = 4});
  for (int i = 0; i < 4; ++i) {
    chain.Use(
        [&, i](Context&) -> Halves {
          EXPECT_EQ(unguarded++ % 8, i);
          co_yield {};
          EXPECT_EQ(unguarded++ % 8, 7 - i);
        },
        chain.lock());
  }
  ASSERT_OK(chain.Run(50));
  EXPECT_EQ(unguarded, 400);
}

TEST(Combine, ParallelRunsBacksAtOnceToo) {
  Gate backs(2);
  const Middleware meets = [&](Context& context) -> Halves {
    co_yield {};
    backs.Meet();
    Log(context, "back");
  };
  Chain chain;
  chain.Use(Parallel({meets, Parallel({}), meets}));
  chain.Use(Logs("next"));
  ASSERT_OK(chain.Run(1));
  EXPECT_THAT(LogOf(chain), ElementsAre("next", "back", "back"));
}

TEST(Combine, AnErrorInParallelEndsTheOthersWaitsAndRunsTheirBacks) {
  Chain chain;
  chain.Use(Parallel({WaitsForEver(chain), Brackets("a"), Fails}));
  EXPECT_THAT(chain.Run(1), FailsWith(Code::kDataLoss, "parallel middleware 2: broken"));
  EXPECT_THAT(LogOf(chain), ElementsAre("a(", ")a"));
}

TEST(Combine, AParentsErrorDoesNotSkipItsChildsBack) {
  const Middleware child = Brackets("child");
  Chain chain;
  chain.Use([&](Context& context) -> Halves {
    Back back = co_await Wrap(child, context);
    co_await Fails(context);
    ADD_FAILURE();
  });
  EXPECT_THAT(chain.Run(1), FailsWith(Code::kDataLoss, "broken"));
  EXPECT_THAT(LogOf(chain), ElementsAre("child(", ")child"));
}

TEST(Combine, WrappersDecorateEveryMiddlewareAndLaterOnesAreOutermost) {
  const auto wrapper = [](const char* name) -> Wrapper {
    return [name](Middleware inner) { return Serial({Brackets(name), std::move(inner)}); };
  };
  Chain chain;
  chain.Use(Logs("before"));
  chain.UseWrapper(wrapper("1"));
  chain.UseWrapper(wrapper("2"));
  chain.Use(Logs("after"));
  ASSERT_OK(chain.Run(1));
  EXPECT_THAT(LogOf(chain),
              ElementsAre("2(", "1(", "before", "2(", "1(", "after", ")1", ")2", ")1", ")2"));
}

}  // namespace
}  // namespace towline::middleware
