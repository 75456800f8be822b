// Which packets make a pass, and passes that end later.

#include <map>
#include <stdexcept>

#include "client/queue/store.h"
#include "tests/client/pipeline/support.h"

namespace towline::pipeline {
namespace {

class Joins : public HomeTest {
 protected:
  ModuleOptions Options(std::shared_ptr<const JoinPolicy> join) const {
    return {.name = "join", .inputs = {a_, b_}, .outputs = {out_}, .join = std::move(join)};
  }

  // The passes for two closed inputs. A failed one ends with its error.
  Texts Passes(std::shared_ptr<const JoinPolicy> join, const std::vector<SharedPacket>& a,
               const std::vector<SharedPacket>& b) {
    EXPECT_OK(a_.PutBatch(a));
    EXPECT_OK(b_.PutBatch(b));
    Texts passes;
    Module module(Options(std::move(join)), [&](const Inputs& inputs) -> Output {
      return passes.emplace_back(Show(inputs));
    });
    module.OnFailure([&](const NoOutput& why) {
      passes.push_back(absl::StrCat(Show(why.inputs), ": ", why.status.message()));
    });
    EXPECT_OK(module.Shutdown());
    EXPECT_OK(Spinning(module).Join());
    dropped_ = module.stats().dropped;
    EXPECT_FALSE(module.is_working());
    return passes;
  }

  const Queue a_ = Open("a");
  const Queue b_ = Open("b");
  const Queue out_ = Open("out");
  uint64_t dropped_ = 0;
};
TOWLINE_TEST_IN_BOTH_HOMES(Joins);

TEST_P(Joins, AnyTakesAtMostOneFromEach) {
  const Texts passes = Passes(nullptr, {1, 2, 3}, {7});
  if (GetParam() == Home::kMemory) {
    EXPECT_EQ(passes, (Texts{"1 7", "2 -", "3 -"}));
  }
  std::string a;
  std::string b;
  for (const std::string& pass : passes) {
    EXPECT_NE(pass, "- -");
    if (pass.front() != '-') a += pass.front();
    if (pass.back() != '-') b += pass.back();
  }
  EXPECT_EQ(a + " " + b, "123 7");
}

TEST_P(Joins, AnyWaitsOnAllInputsAtOnce) {
  Module module(Options(nullptr), Show);
  const Spinning spinning(module);
  Consumer consumer = out_.NewConsumer();
  for (const auto& [queue, pass] : {std::pair(b_, "- 1"), {a_, "1 -"}, {b_, "- 1"}}) {
    Fill(queue, {1});
    EXPECT_EQ(consumer.Get().value()->packet->data(), pass);
  }
}

TEST_P(Joins, ZipTakesOneFromEachAndReportsWhatIsLeftOver) {
  EXPECT_EQ(Passes(JoinZip(), {1, 2, 3}, {7, 8}),
            (Texts{"1 7", "2 8", "3 -: input `b` has ended, so a packet has no partner"}));
}

TEST_P(Joins, TimestampDropsOlderTakesEqualAndLeavesNewer) {
  EXPECT_EQ(Passes(JoinByTimestamp(), {At(3), At(5), At(6), At(9)},
                   {At(1), At(2), At(3), At(6), At(7), At(10), At(11)}),
            (Texts{"3 3", "5 -", "6 6", "9 -"}));
  EXPECT_EQ(dropped_, 5);
  EXPECT_EQ(DrainItems(out_).at(2).packet->timestamp().seconds(), 6);
}

TEST_P(Joins, TimestampHasAToleranceAndRefusesUndatedPackets) {
  EXPECT_EQ(Passes(JoinByTimestamp(absl::Seconds(1)), {At(10), At(20), At(30)},
                   {At(8), 0, At(9), At(21)}),
            (Texts{"- 0: a packet of input `b` has no timestamp to be joined by", "10 9", "20 21",
                   "30 -"}));
}

TEST_P(Joins, TimestampWaitsForAnInputToCatchUp) {
  Module module(Options(JoinByTimestamp()), Show);
  Spinning spinning(module);
  ASSERT_OK(a_.Put(At(5)));
  ASSERT_OK(b_.Put(At(4)));
  ASSERT_TRUE(Eventually([&] { return module.stats().dropped == 1 && InfoOf(b_).leased() == 0; }));
  EXPECT_EQ(module.stats().passes, 0);
  ASSERT_OK(b_.Put(At(5)));
  ASSERT_OK(module.Shutdown());
  EXPECT_EQ(DrainTexts(out_), Texts{"5 5"});
}

TEST_P(Joins, APolicyThatBreaksItsContractEndsTheModule) {
  struct Idle final : JoinPolicy {
    bool Ready(Fronts& /*fronts*/) const override { return true; }
    absl::Status Take(Fronts& /*fronts*/) const override { return absl::OkStatus(); }
  };
  Fill(a_, {1});
  Module module(Options(std::make_shared<Idle>()), Show);
  EXPECT_THAT(Spinning(module).Join(), FailsWith(Code::kInvalidArgument, "took nothing"));
  EXPECT_EQ(CloseAndDrain(a_), Ints{1});
}

TEST_P(Joins, ASuspectIsAllThatTheModuleHoldsDuringItsPass) {
  Fill(a_, {-1});
  std::vector<Consumer> dead;
  for (int losses = 0; losses < 2; ++losses) {
    ASSERT_OK(dead.emplace_back(a_.NewConsumer({.name = "join"})).Get());
  }
  Fill(a_, Numbers(50));
  Fill(b_, Numbers(50));
  int suspects = 0;
  Module module(Options(nullptr), [&](const Inputs& inputs) -> Output {
    if (inputs[0] && NumberIn(inputs) == -1) {
      ++suspects;
      EXPECT_EQ(InfoOf(a_).leased() + InfoOf(b_).leased(), 1);
    }
    return Show(inputs);
  });
  ASSERT_OK(module.Shutdown());
  EXPECT_OK(Spinning(module).Join());
  EXPECT_EQ(suspects, 1);
}

TEST_P(Joins, FailedInputsThatDoNotFitTogetherGoOneByOne) {
  Fill(a_, {1, 3});
  Fill(b_, {2, 4});
  ModuleOptions options = Options(JoinZip());
  const Queue failed = Open("failed", {.max_items = 1});
  options.failed_inputs = failed;
  Module module(options, [](const Inputs&) -> Output { return absl::InternalError("bad"); });
  auto drained = InBackground([&] { return Drain(failed); });
  EXPECT_OK(module.Shutdown());
  EXPECT_OK(Spinning(module).Join());
  EXPECT_OK(failed.Close());
  EXPECT_EQ(drained.get(), (Ints{1, 2, 3, 4}));
}

// A queue without items that refuses so many gets, as a coordinator does while a consumer holds
// 256 MiB.
class Refuser final : public queue_internal::Store, public queue_internal::Reader {
 public:
  Refuser(const std::string& name, int refusals) : Store(name), refusals_(refusals) {}

 private:
  absl::StatusOr<queue_internal::Supply> Poll(size_t /*max_items*/, absl::Time /*deadline*/,
                                              std::vector<Item>& /*items*/) override {
    if (refusals_-- > 0) return absl::ResourceExhaustedError("acknowledge some");
    return queue_internal::Supply::kEnded;
  }
  bool holds() const override { return false; }
  void GiveBack(absl::Span<const uint64_t> /*numbers*/) override {}
  void GiveBackAll() override {}
  absl::StatusOr<bool> Settled() override { return true; }

  const void* home() const override { return nullptr; }
  std::shared_ptr<Reader> NewReader(const ConsumerOptions& /*options*/,
                                    std::shared_ptr<queue_internal::Waker> /*waker*/) override {
    return {shared_from_this(), this};
  }
  std::unique_ptr<queue_internal::Writer> NewWriter(
      queue_internal::WriterOptions options) override {
    return rest_.store()->NewWriter(std::move(options));
  }
  absl::Status Close(const CloseOptions& options, absl::Time deadline) override {
    return rest_.Close(options, deadline);
  }
  absl::Status Reopen(absl::Time deadline) override { return rest_.Reopen(deadline); }
  absl::Status Delete(absl::Time deadline) override { return rest_.Delete(deadline); }
  absl::StatusOr<v1::QueueInfo> Info(absl::Time deadline) override { return rest_.Info(deadline); }
  absl::StatusOr<Queue> DeadLetters(absl::Time deadline) override {
    return rest_.DeadLetters(deadline);
  }

  int refusals_;
  const Queue rest_ = Queue::InMemory("rest");
};

TEST(RefusedJoins, EachInputMayBeRefusedOnce) {
  const auto run = [](int refusals) {
    const Queue a(std::make_shared<Refuser>("a", refusals));
    const Queue b(std::make_shared<Refuser>("b", refusals));
    Module module({.name = "join", .inputs = {a, b}}, Show);
    return Spinning(module).Join();
  };
  EXPECT_OK(run(1));
  EXPECT_THAT(run(2), FailsWith(Code::kResourceExhausted, "acknowledge some"));
}

// The test ends each pass itself.
class AsyncSteps : public HomeTest {
 protected:
  Module& Start(bool ordered, size_t reorder_window = 0) {
    Fill(in_, Numbers(6));
    EXPECT_OK(in_.Close());
    return module_.emplace(ModuleOptions{.name = "m",
                                         .inputs = {in_},
                                         .outputs = {out_},
                                         .max_in_flight = 3,
                                         .ordered = ordered,
                                         .reorder_window = reorder_window},
                           [this](const Inputs& inputs, Completion done) {
                             begun_.emplace(NumberIn(inputs), std::move(done));
                           });
  }

  // Spins until it has begun `count` passes, and checks that it begins no more.
  void ExpectBegun(size_t count) {
    const auto spin = [&] { return module_->Spin(Mode::kSequential), begun_.size(); };
    ASSERT_TRUE(Eventually([&] { return spin() >= count; }));
    for (int i = 0; i < 5; ++i) EXPECT_EQ(spin(), count);
  }

  void Finish(const Ints& numbers) {
    for (const int64_t number : numbers) begun_.at(number)(number);
  }

  const Queue in_ = Open("in");
  const Queue out_ = Open("out");
  std::map<int64_t, Completion> begun_;
  std::optional<Module> module_;
};
TOWLINE_TEST_IN_BOTH_HOMES(AsyncSteps);

TEST_P(AsyncSteps, OrderedOutputsWaitForEarlierOnesUnderTheBound) {
  Module& module = Start(true, 1);
  ExpectBegun(3);
  Finish({2, 1});
  ExpectBegun(4);
  EXPECT_EQ(InfoOf(out_).put(), 0);
  Finish({0});
  ExpectBegun(6);
  Finish({5, 4, 3, 3});
  EXPECT_FALSE(module.Spin());
  EXPECT_EQ(Drain(out_), Numbers(6));
}

TEST_P(AsyncSteps, UnorderedOutputsLeaveAsTheyEnd) {
  Module& module = Start(false);
  ExpectBegun(3);
  Finish({2, 1});
  ExpectBegun(5);
  Finish({4});
  ExpectBegun(6);
  Finish({5, 0, 3});
  EXPECT_FALSE(module.Spin());
  EXPECT_EQ(Drain(out_), (Ints{2, 1, 4, 5, 0, 3}));
}

TEST_P(AsyncSteps, StopGivesBackWhatIsUnfinished) {
  Module& module = Start(false);
  ExpectBegun(3);
  Finish({1});
  ExpectBegun(4);
  module.Stop();
  EXPECT_FALSE(module.Spin());
  module_.reset();
  Finish({0});  // A completion can outlive its module.
  EXPECT_EQ(Drain(in_), (Ints{0, 2, 3, 4, 5}));
  EXPECT_EQ(CloseAndDrain(out_), Ints{1});
}

TEST_P(AsyncSteps, AStepThatThrowsOrDropsItsCompletionFailsThePass) {
  Fill(in_, Numbers(3));
  Module module({.name = "m", .inputs = {in_}, .outputs = {out_}, .max_in_flight = 2},
                [](const Inputs& inputs, const Completion& done) {
                  if (NumberIn(inputs) == 0) throw std::runtime_error("thrown");
                  if (NumberIn(inputs) == 2) done(inputs[0]);
                });
  std::vector<absl::Status> errors;
  module.OnFailure([&](const NoOutput& why) { errors.push_back(why.status); });
  ASSERT_OK(module.Shutdown());
  EXPECT_OK(Spinning(module).Join());
  EXPECT_THAT(errors, ::testing::ElementsAre(FailsWith(Code::kUnknown, "thrown"),
                                             FailsWith(Code::kCancelled, "Completion")));
  EXPECT_EQ(Drain(out_), Ints{2});
}

}  // namespace
}  // namespace towline::pipeline
