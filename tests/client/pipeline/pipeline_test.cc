// Several modules in one process.

#include "tests/client/pipeline/support.h"

namespace towline::pipeline {
namespace {

using Pipelines = HomeTest;
TOWLINE_TEST_IN_BOTH_HOMES(Pipelines);

constexpr Mode kModes[] = {Mode::kParallel, Mode::kSequential};

TEST(MemoryPipelines, FanOutCopiesNoPayload) {
  const Queue in = Queue::InMemory("in");
  const Queue left = Queue::InMemory("left");
  const Queue right = Queue::InMemory("right");
  const Queue end = Queue::InMemory("end");
  std::string payload(1000, 'x');
  const void* const bytes = payload.data();
  ASSERT_OK(in.Put(std::move(payload)));
  Pipeline pipeline;
  pipeline.Add({.name = "split", .inputs = {in}, .outputs = {left, right}}, Forward);
  pipeline.Add({.name = "pass", .inputs = {left}, .outputs = {end}}, Forward);
  ASSERT_OK(pipeline.Shutdown());
  ASSERT_OK(pipeline.Run());
  EXPECT_EQ(DrainItems(right).at(0).packet->data().data(), bytes);
  EXPECT_EQ(DrainItems(end).at(0).packet->data().data(), bytes);
}

TEST_P(Pipelines, ShutdownDrainsEveryStageAndRestartGoesOn) {
  const Queue first = Open("first", {.max_items = 8});
  const Queue second = Open("second", {.max_items = 8});
  Pipeline pipeline;
  Ints seen;
  const Module& source = pipeline.Add({.name = "endless", .outputs = {first}}, CountTo(-1));
  pipeline.Add({.name = "middle", .inputs = {first}, .outputs = {second}}, Forward);
  pipeline.Add({.name = "last", .inputs = {second}}, Forward)
      .OnOutput([&](const SharedPacket& packet) {
        seen.push_back(packet.As<int64_t>().value());
        return packet->data().ends_with("99") ? pipeline.Shutdown() : absl::OkStatus();
      });
  for (const Mode mode : kModes) {
    const size_t before = seen.size();
    ASSERT_OK(pipeline.Run(mode));
    EXPECT_GT(seen.size(), before);
    EXPECT_EQ(seen, Numbers(static_cast<int64_t>(source.stats().outputs)));
    EXPECT_FALSE(pipeline.is_working());
    ASSERT_OK(pipeline.Restart());
  }
}

TEST_P(Pipelines, AStageThatTakesTheFirstItemsEndsThoseBeforeItCleanly) {
  const Queue first = Open("first", {.max_items = 2});
  const Queue second = Open("second", {.max_items = 2});
  const Queue third = Open("third");
  const Queue last = Open("last");
  Pipeline pipeline;
  int left = 0;
  pipeline.Add({.name = "endless", .outputs = {first}}, CountTo(-1));
  pipeline.Add({.name = "before", .inputs = {first}, .outputs = {second}}, Forward);
  pipeline.Add({.name = "head", .inputs = {second}, .outputs = {third}},
               [&left](const Inputs& inputs) { return left-- > 0 ? inputs[0] : Output::End(); });
  pipeline.Add({.name = "after", .inputs = {third}, .outputs = {last}}, Forward);
  for (const Mode mode : kModes) {
    ASSERT_OK(pipeline.Restart());
    left = 5;
    ASSERT_OK(pipeline.Run(mode));
    EXPECT_EQ(Drain(last).size(), 5);
  }

  // Queues that an earlier run has left closed are still an error.
  Pipeline again;
  again.Add({.name = "endless", .outputs = {first}}, CountTo(-1));
  again.Add({.name = "before", .inputs = {first}}, Forward);
  EXPECT_THAT(again.RunOnly("endless"), FailsWith(Code::kFailedPrecondition, "closed"));
}

TEST_P(Pipelines, AbortEndsABlockedPipelineWithoutAnError) {
  const Queue first = Open("first", {.max_items = 2});
  const Queue unread = Open("unread", {.max_items = 2, .writers = 1});
  Pipeline pipeline;
  pipeline.Add({.name = "endless", .outputs = {first}}, CountTo(-1));
  pipeline.Add({.name = "middle", .inputs = {first}, .outputs = {unread}}, Forward);
  for (const Mode mode : kModes) {
    auto run = InBackground([&] { return pipeline.Run(mode); });
    EXPECT_TRUE(EventuallyBlocksAPut(unread));
    EXPECT_TRUE(Eventually([&] { return pipeline.is_working(); }));
    EXPECT_OK(pipeline.Abort());
    EXPECT_OK(run.get());
    EXPECT_EQ(InfoOf(first).waiting(), 0);
    EXPECT_EQ(Drain(unread).size(), 2);
    ASSERT_OK(pipeline.Restart());
  }
}

TEST_P(Pipelines, AModuleThatEndsWithAnErrorStopsTheOthers) {
  for (const Mode mode : kModes) {
    const Queue idle = Open("idle");
    const Queue link = Open("link");
    Pipeline pipeline;
    pipeline.Add({.name = "waits", .inputs = {idle}, .outputs = {link}}, Forward);
    pipeline.Add({.name = "broken",
                  .inputs = {link},
                  .initializer = [] { return absl::NotFoundError("no model"); }},
                 Forward);
    EXPECT_THAT(pipeline.Run(mode), FailsWith(Code::kNotFound, "`broken`: initialising: no model"));
    EXPECT_FALSE(InfoOf(link).closed());
  }
}

TEST_P(Pipelines, TwinsShareAnInputAndTheirOutputClosesAfterBoth) {
  const Queue in = Queue::InMemory("in", {.max_items = 100});
  const Queue out = Open("out", {.writers = 2});
  Pipeline pipeline;
  pipeline.Add({.name = "count", .outputs = {in}}, CountTo(20000));
  pipeline.Add({.name = "one", .inputs = {in}, .outputs = {out}}, Forward);
  pipeline.Add({.name = "two", .inputs = {in}, .outputs = {out}}, Forward);
  ASSERT_OK(pipeline.Run());
  Ints all = Drain(out);
  std::ranges::sort(all);
  EXPECT_EQ(all, Numbers(20000));
}

TEST_P(Pipelines, AGraphThatCannotRunIsRefused) {
  const Queue out = Open("out");
  Pipeline pipeline;
  pipeline.Add({.name = "a", .outputs = {out}}, CountTo(1));
  EXPECT_THAT(pipeline.RunOnly("b"), FailsWith(Code::kNotFound, "there are: a"));
  pipeline.Add({.name = "b", .outputs = {out}}, CountTo(1));
  EXPECT_THAT(pipeline.Run(), FailsWith(Code::kInvalidArgument, "writers = 2"));
  Pipeline twins;
  twins.Add({.name = "a"}, CountTo(1));
  twins.Add({.name = "a"}, CountTo(1));
  EXPECT_THAT(twins.Run(), FailsWith(Code::kInvalidArgument, "named `a`"));
  EXPECT_EQ(InfoOf(out).put(), 0);
}

TEST(Profiles, TheTableMarksTheBottleneck) {
  const absl::Duration second = absl::Seconds(1);
  EXPECT_EQ(FormatProfile({{.name = "read",
                            .passes = 1000,
                            .elapsed = 10 * second,
                            .busy = 16 * second,
                            .max_in_flight = 8,
                            .blocked_on_output = 8 * second},
                           {.name = "detect",
                            .passes = 1000,
                            .failed = 2,
                            .elapsed = 10 * second,
                            .busy = 9 * second,
                            .blocked_on_input = second},
                           {.name = "idle", .elapsed = 10 * second}}),
            "module     passes   failed  dropped per second  per pass  busy  no input  no room\n"
            "read         1000        0        0      100.0   16.0 ms   20%        0%      80%\n"
            "detect       1000        2        0      100.0    9.0 ms   90%       10%       0%"
            "  <- bottleneck\n"
            "idle            0        0        0        0.0         -    0%        0%       0%\n");
}

TEST(Profiles, NoBottleneckIsMarkedUnlessEveryModuleWasTimed) {
  const absl::Duration second = absl::Seconds(1);
  const ModuleStats timed = {.name = "timed", .passes = 1, .elapsed = second, .busy = second / 2};
  const ModuleStats untimed = {.name = "other", .passes = 1, .elapsed = second};
  const ModuleStats elsewhere = {.name = "other"};
  for (const ModuleStats& other : {untimed, elsewhere}) {
    const std::string table = FormatProfile({timed, other});
    EXPECT_THAT(table, ::testing::HasSubstr("   -     -        0%       0%\nTo find the"));
    EXPECT_THAT(table, ::testing::Not(::testing::HasSubstr("<- bottleneck")));
  }
}

}  // namespace
}  // namespace towline::pipeline
