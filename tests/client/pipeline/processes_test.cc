// Modules and their coordinator as processes of their own, which are killed. Each is this binary,
// started again with only the current test and a role.

#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <functional>
#include <map>

#include "absl/strings/str_split.h"
#include "common/endpoint.h"
#include "server/rpc/server.h"
#include "tests/client/pipeline/support.h"

namespace towline::pipeline {
namespace {

using Opener = std::function<Queue(const std::string& name, const QueueOptions& options)>;
using Graph = void (*)(Pipeline& pipeline, const Opener& open);

constexpr const char* kRole = "PIPELINE_TEST_ROLE";
constexpr const char* kFolder = "PIPELINE_TEST_FOLDER";
constexpr const char* kCoordinator = "coordinator";

Endpoint EndpointIn(const std::string& folder) {
  return {.address = "unix:" + folder + "/socket", .token = "secret"};
}

Opener OpenerOf(Client& client) {
  return [&client](const std::string& name, const QueueOptions& options) {
    return OpenQueue(client, name, options).value();
  };
}

class Processes : public ::testing::Test {
 protected:
  ~Processes() override {
    while (!children_.empty()) Kill(children_.begin()->first);
  }

  // In a child: plays its role and exits. Otherwise starts the coordinator, and connects.
  void Begin(Graph graph) {
    if (const std::string role = GetEnv(kRole); !role.empty()) Play(role, GetEnv(kFolder), graph);
    folder_.emplace();
    Start(kCoordinator);
    client_.emplace(Channel::Create(EndpointIn(folder_->path())).value());
    Pipeline pipeline;
    graph(pipeline, OpenerOf(*client_));  // It creates the queues.
    for (const ModuleStats& module : pipeline.stats()) modules_.push_back(module.name);
  }

  Queue Attach(const std::string& name) { return AttachQueue(*client_, name).value(); }

  void Start(const std::string& role) {
    const ::testing::TestInfo& test = *::testing::UnitTest::GetInstance()->current_test_info();
    Texts arguments = {"/proc/self/exe", "--gtest_brief=1",
                       absl::StrCat("--gtest_filter=", test.test_suite_name(), ".", test.name())};
    Texts variables = {absl::StrCat(kRole, "=", role), absl::StrCat(kFolder, "=", folder_->path())};
    char* argv[] = {arguments[0].data(), arguments[1].data(), arguments[2].data(), nullptr};
    char* envp[] = {variables[0].data(), variables[1].data(), nullptr};
    CHECK_EQ(posix_spawn(&children_[role], argv[0], nullptr, nullptr, argv, envp), 0);
  }

  // Returns how it ended, as waitpid tells.
  int Await(const std::string& role) {
    int status = -1;
    waitpid(children_.extract(role).mapped(), &status, 0);
    return status;
  }

  int Kill(const std::string& role) {
    kill(children_.at(role), SIGKILL);
    return Await(role);
  }

  Texts modules_;

 private:
  [[noreturn]] static void Play(const std::string& role, const std::string& folder, Graph graph) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    const Endpoint endpoint = EndpointIn(folder);
    if (role == kCoordinator) {
      const auto server = Server::Start({.listen = endpoint.address,
                                         .data_folder = folder + "/data",
                                         .token = endpoint.token})
                              .value();
      while (true) pause();
    }
    Client client(Channel::Create(endpoint).value());
    Pipeline pipeline;
    graph(pipeline, OpenerOf(client));
    const absl::Status status = pipeline.RunOnly(role);
    LOG_IF(ERROR, !status.ok()) << status;
    _exit(status.ok() ? 0 : 1);
  }

  std::optional<TemporaryFolder> folder_;
  std::optional<Client> client_;
  std::map<std::string, pid_t> children_;
};

// A source of `count` packets, `period` seconds apart.
Step Ticks(int64_t count, int64_t period) {
  return [=, next = int64_t{0}](const Inputs&) mutable -> Output {
    if (next == count) return Output::End();
    return At(period * next++);
  };
}

// Two rates joined by timestamp, a fan-out to a filter and a running sum, and a zip of those.
void Diamond(Pipeline& pipeline, const Opener& open) {
  const auto queue = [&](const char* name) { return open(name, {.max_items = 16}); };
  const Queue slow = queue("slow");
  const Queue fast = queue("fast");
  const Queue left = queue("left");
  const Queue right = queue("right");
  const Queue sums = queue("sums");
  pipeline.Add({.name = "slow", .outputs = {slow}}, Ticks(300, 3));
  pipeline.Add({.name = "fast", .outputs = {fast}}, Ticks(500, 2));
  pipeline.Add(
      {.name = "join", .inputs = {slow, fast}, .outputs = {left, right}, .join = JoinByTimestamp()},
      [](const Inputs& inputs) {
        return inputs["fast"] ? Output(inputs["slow"]) : Output::Skip();
      });
  pipeline.Add({.name = "sum", .inputs = {left}, .outputs = {sums}},
               [sum = int64_t{0}](const Inputs& inputs) mutable -> Output {
                 return sum += NumberIn(inputs);
               });
  pipeline.Add(
      {.name = "zip", .inputs = {right, sums}, .outputs = {open("out", {})}, .join = JoinZip()},
      Show);
}

TEST_F(Processes, TheSameModulesGiveTheSameOutputsInAllThreeWays) {
  Begin(Diamond);
  Texts expected;
  for (int64_t time = 0, sum = 0; time < 900; time += 6)
    expected.push_back(absl::StrCat(time, " ", sum += time));

  for (const Mode mode : {Mode::kSequential, Mode::kParallel}) {
    const Queue out = Queue::InMemory("out");
    Pipeline pipeline;
    Diamond(pipeline, [&out](const std::string& name, const QueueOptions& options) {
      return name == "out" ? out : Queue::InMemory(name, options);
    });
    ASSERT_OK(pipeline.Run(mode));
    EXPECT_EQ(DrainTexts(out), expected);
  }
  for (const std::string& module : modules_) Start(module);
  EXPECT_EQ(DrainTexts(Attach("out")), expected);
  for (const std::string& module : modules_) EXPECT_EQ(Await(module), 0) << module;
}

constexpr int64_t kLineItems = 100'000;

// The queues are small, so that no stage can end long before the last item is read.
void Line(Pipeline& pipeline, const Opener& open) {
  const auto queue = [&](const char* name) { return open(name, {.max_items = 2000}); };
  const Queue counted = queue("counted");
  const Queue doubled = queue("doubled");
  pipeline.Add({.name = "count", .outputs = {counted}, .deterministic = true}, CountTo(kLineItems));
  pipeline.Add({.name = "double", .inputs = {counted}, .outputs = {doubled}},
               [](const Inputs& inputs) -> Output { return 2 * NumberIn(inputs); });
  pipeline.Add(
      {.name = "halve", .inputs = {doubled}, .outputs = {queue("out")}, .max_in_flight = 64},
      [](const Inputs& inputs, const Completion& done) { done(NumberIn(inputs) / 2); });
}

TEST_F(Processes, EveryItemComesOutOnceAndInOrderWhicheverProcessIsKilled) {
  Begin(Line);
  for (const std::string& module : modules_) Start(module);
  Texts victims = {"double",     kCoordinator, "halve", "count",
                   kCoordinator, "double",     "count", "halve"};
  constexpr size_t kItemsPerKill = 10'000;
  Consumer consumer = Attach("out").NewConsumer();
  Ints seen;
  size_t kills = 0;
  for (std::vector<Item> items; !(items = consumer.GetBatch(1000).value()).empty();) {
    std::ranges::copy(ValuesOf(items), std::back_inserter(seen));
    ASSERT_OK(consumer.Ack(items));
    if (kills == victims.size() || seen.size() < (kills + 1) * kItemsPerKill) continue;
    const std::string& victim = victims[kills++];
    EXPECT_EQ(Kill(victim), SIGKILL) << victim << " had ended";
    Start(victim);
  }
  EXPECT_EQ(kills, victims.size());
  EXPECT_TRUE(seen == Numbers(kLineItems)) << seen.size() << " items came out";
  for (const std::string& module : modules_) EXPECT_EQ(Await(module), 0) << module;
}

constexpr int64_t kPoison = 700;

void Fragile(Pipeline& pipeline, const Opener& open) {
  pipeline.Add({.name = "fragile",
                .inputs = {open("in", {}), open("side", {})},
                .outputs = {open("out", {})}},
               [](const Inputs& inputs) -> Output {
                 if (inputs[0] && NumberIn(inputs) == kPoison) raise(SIGKILL);
                 return Show(inputs);
               });
}

TEST_F(Processes, AnItemThatKeepsKillingItsConsumerGoesAloneToTheDeadLetters) {
  Begin(Fragile);
  const Queue inputs[] = {Attach("in"), Attach("side")};
  Ints expected[] = {Numbers(1000), Numbers(1000)};
  for (const Queue& input : inputs) {
    Fill(input, Numbers(1000));
    ASSERT_OK(input.Close());
  }
  for (uint32_t run = 0; run <= kDefaultMaxLosses; ++run) {
    Start("fragile");
    ASSERT_EQ(Await("fragile"), run < kDefaultMaxLosses ? SIGKILL : 0);
  }
  EXPECT_EQ(CloseAndDrain(inputs[0].DeadLetters().value()), Ints{kPoison});
  EXPECT_EQ(InfoOf(inputs[1]).dead(), 0);

  Ints seen[2];
  for (const std::string& pass : DrainTexts(Attach("out"))) {
    const Texts parts = absl::StrSplit(pass, ' ');
    for (const int i : {0, 1}) {
      if (parts[i] != "-") seen[i].push_back(std::stoi(parts[i]));
    }
  }
  std::erase(expected[0], kPoison);
  EXPECT_EQ(seen[0], expected[0]);
  EXPECT_EQ(seen[1], expected[1]);
}

}  // namespace
}  // namespace towline::pipeline
