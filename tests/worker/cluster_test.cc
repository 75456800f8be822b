// What takes a real coordinator: nested tasks, blobs, dependencies, adoption and drains.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <memory>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "client/client.h"
#include "common/limits.h"
#include "server/rpc/server.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/fake_coordinator.h"
#include "worker/command.h"
#include "worker/worker.h"

namespace towline::testing {
namespace {

using ::testing::HasSubstr;

absl::Time Soon() { return absl::Now() + kPatience; }

// A coordinator, a client, and a worker with one slot that the test starts.
class ClusterTest : public ::testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK_AND_ASSIGN(server_, Server::Start(server_options_));
    server_options_.listen = server_->address();
    const Endpoint endpoint = {.address = server_->address(), .token = server_options_.token};
    options_ = {.endpoint = endpoint, .slots = 1};
    worker_ = std::make_unique<Worker>(options_);
    ASSERT_OK_AND_ASSIGN(Client client, Client::Connect(endpoint));
    client_ = std::make_unique<Client>(std::move(client));
  }

  void RestartCoordinator() {
    server_.reset();
    ASSERT_OK_AND_ASSIGN(server_, Server::Start(server_options_));
  }

  // Adds `hold`, which counts its runs and returns its input after `release_`.
  void HandleHold(Worker& worker) {
    ASSERT_OK((worker.Handle<std::string, std::string>("hold", [this](std::string input) {
      ++runs_;
      release_.WaitForNotificationWithTimeout(kPatience);
      return input;
    })));
  }

  void AwaitRuns(int count) {
    ASSERT_TRUE(Eventually([&] { return runs_ >= count; }));
  }

  std::atomic<int> runs_ = 0;
  absl::Notification release_;
  ServerOptions server_options_ = {
      .listen = "127.0.0.1:0", .data_folder = MakeTestFolder(), .sync = false, .token = "token"};
  std::unique_ptr<Server> server_;
  WorkerOptions options_;
  std::unique_ptr<Worker> worker_;
  std::unique_ptr<Client> client_;
};

TEST_F(ClusterTest, EchoesMoreTasksThanItMayKeep) {
  ASSERT_OK(worker_->Start());
  std::vector<int> inputs(70'000);
  std::iota(inputs.begin(), inputs.end(), 0);
  ASSERT_OK_AND_ASSIGN(const auto results, client_->Map<int>("echo", inputs, {.deadline = Soon()}));
  for (const int i : inputs) ASSERT_TRUE(results[i].ok() && *results[i] == i) << i;
}

TEST_F(ClusterTest, RecursionFinishesOnOneSlotWithOneHandlerAtATime) {
  std::atomic<int> computing = 0;
  ASSERT_OK((worker_->Handle<int, int>("fib", [&](int n, TaskContext& context) {
    ++runs_;
    EXPECT_EQ(++computing, 1);
    std::vector<Child<int>> children;
    if (n >= 2) children = {context.Submit<int>("fib", n - 1), context.Submit<int>("fib", n - 2)};
    int sum = n < 2 ? n : 0;
    for (const Child<int>& child : children) {
      --computing;
      const Result<int> result = child.Wait();
      EXPECT_EQ(++computing, 1);
      EXPECT_OK(result.status());
      if (result.ok()) sum += *result;
    }
    --computing;
    return sum;
  })));
  ASSERT_OK(worker_->Start());
  ASSERT_OK_AND_ASSIGN(const int value,
                       client_->Launch<int>("fib", 10, {.deadline = Soon()}).ToStatusOr());
  EXPECT_EQ(value, 55);
  EXPECT_EQ(runs_, 177);
  worker_->Stop();
}

TEST_F(ClusterTest, AWorkerLivesInATaskWithoutASlotThroughARestart) {
  std::atomic<bool> has_joined = false;
  ASSERT_OK(worker_->HandleRaw("life", [&](TaskContext& context) {
    Worker inner(
        {.endpoint = options_.endpoint, .name = "inner", .host = context.task(), .incarnation = 7});
    TOWLINE_RETURN_IF_ERROR(inner.Start());
    TOWLINE_RETURN_IF_ERROR(inner.WaitUntilConnected(kPatience));
    has_joined = true;
    release_.WaitForNotificationWithTimeout(kPatience);
    return absl::UnknownError("out of memory");
  }));
  ASSERT_OK(worker_->Start());
  const Future<Packet> life = client_->Submit<Packet>(
      "g", "life", Packet(), {.at_most_once = true, .without_slot = true, .title = "Counter"});
  ASSERT_TRUE(Eventually([&] { return has_joined.load(); }));
  const SubmitOptions pinned = {.workers = {{"inner", 7}}, .deadline = Soon()};
  EXPECT_EQ(client_->Launch<int>("echo", 1, pinned).ToStatusOr().value_or(0), 1);
  RestartCoordinator();
  EXPECT_EQ(client_->Launch<int>("echo", 2, pinned).ToStatusOr().value_or(0), 2);
  const SubmitOptions capped = {.cap = Cap{"k", 1}, .deadline = Soon()};
  EXPECT_EQ(client_->Launch<int>("echo", 3, capped).ToStatusOr().value_or(0), 3);
  EXPECT_EQ(client_->GetGroup("g").value().titles().at("Counter").running(), 1);

  release_.Notify();
  EXPECT_THAT(std::string(life.Wait(Soon()).status().message()), HasSubstr("out of memory"));
  EXPECT_THAT(std::string(client_->Launch<int>("echo", 4, pinned).status().message()),
              HasSubstr("state is lost"));
}

TEST_F(ClusterTest, RetriedParentFindsItsChildren) {
  release_.Notify();
  HandleHold(*worker_);
  const auto parent = [](const Packet&, TaskContext& context) -> absl::StatusOr<std::string> {
    TOWLINE_ASSIGN_OR_RETURN(std::string text,
                             context.Launch<std::string>("hold", "a").ToStatusOr());
    for (const SubmitOptions& options : {SubmitOptions{}, {.keys = {"x", "y"}}, {}}) {
      TOWLINE_ASSIGN_OR_RETURN(const auto results,
                               context.Map<std::string>("hold", {"b", "c"}, options));
      for (const Result<std::string>& result : results) text += result.ok() ? *result : "?";
    }
    if (context.attempt() == 1) return absl::UnknownError("once more");
    return text;
  };
  ASSERT_OK((worker_->Handle<Packet, std::string>("parent", parent)));
  ASSERT_OK(worker_->Start());
  ASSERT_OK_AND_ASSIGN(
      const std::string text,
      client_->Launch<std::string>("parent", "", {.retries = 1, .deadline = Soon()}).ToStatusOr());
  EXPECT_EQ(text, "abcbcbc");
  EXPECT_EQ(runs_, 7);
}

// The parent has a retry left, so the coordinator keeps its children and their waits open.
TEST_F(ClusterTest, ParentThatTimesOutStopsWaiting) {
  ASSERT_OK(worker_->HandleRaw("parent", [this](TaskContext& context) {
    const absl::Status status = context.attempt() == 1 ? context.Launch("nobody", "").status()
                                                       : context.Map("nobody", {""}).status();
    runs_ += absl::IsCancelled(status) ? 1 : 0;
    return status;
  }));
  ASSERT_OK(worker_->Start());
  const Result<> result = client_->Launch(
      "parent", "", {.retries = 2, .timeout = absl::Milliseconds(100), .deadline = Soon()});
  ASSERT_NE(result.failure(), nullptr) << result.status();
  EXPECT_EQ(result.failure()->reason(), v1::FAILURE_REASON_TIMED_OUT);
  AwaitRuns(2);
}

TEST_F(ClusterTest, WaitOnTheWorkersClientGivesUpTheSlot) {
  ASSERT_OK((worker_->Handle<Packet, Packet>("relay", [](Packet input, TaskContext& context) {
    return context.client().Launch("echo", std::move(input)).ToStatusOr();
  })));
  ASSERT_OK(worker_->Start());
  EXPECT_OK(client_->Launch("relay", "x", {.deadline = Soon()}).status());
}

TEST_F(ClusterTest, RestartRerunsNeitherAParkedParentNorItsChildren) {
  HandleHold(*worker_);
  ASSERT_OK(worker_->HandleRaw("parent", [this](TaskContext& context) {
    ++runs_;
    TOWLINE_RETURN_IF_ERROR(context.Launch("hold", "first").status());
    return context.Launch("hold", "second").status();
  }));
  ASSERT_OK(worker_->Start());
  const Future<> future = client_->Submit("group", "parent", "");
  AwaitRuns(2);
  RestartCoordinator();
  release_.Notify();
  EXPECT_OK(future.Wait(Soon()).status());
  EXPECT_EQ(runs_, 3);
}

TEST_F(ClusterTest, EndOfTheGraceCostsNoRetry) {
  ASSERT_OK(worker_->HandleRaw("hold", [this](TaskContext& context) {
    ++runs_;
    return context.WaitForCancellation(kPatience) ? absl::CancelledError() : absl::OkStatus();
  }));
  ASSERT_OK(worker_->Start());
  const Future<> future = client_->Submit("group", "hold", "", {.loss_retries = 0});
  AwaitRuns(1);
  worker_->Stop();

  Worker successor(options_);
  release_.Notify();
  HandleHold(successor);
  ASSERT_OK(successor.Start());
  EXPECT_OK(future.Wait(Soon()).status());
  EXPECT_EQ(runs_, 2);
}

TEST_F(ClusterTest, LargePacketsGoUnnoticedAndASharedOneIsFetchedOnce) {
  const std::string input(4 * kMiB, 'i');
  const std::string shared(kMiB, 's');
  ASSERT_OK((worker_->Handle<std::string, std::string>(
      "join", [this](const std::string& text, TaskContext& context) {
        // A mark that a second download would not have.
        auto& metadata = *const_cast<Packet&>(context.shared()).mutable_metadata();
        runs_ += metadata.insert({"seen", ""}).second ? 1 : 0;
        return text + context.shared().data();
      })));
  ASSERT_OK(worker_->Start());
  for (const std::string& text : {input, std::string("small")}) {
    const Result<std::string> result = client_->Launch<std::string>(
        "join", text, {.shared = ToPacket(shared), .deadline = Soon()});
    ASSERT_OK(result.status());
    EXPECT_TRUE(*result == text + shared);
  }
  EXPECT_EQ(runs_, 1);
  const Result<std::string> echoed = client_->Launch<std::string>("echo", input);
  EXPECT_TRUE(echoed.ok() && *echoed == input);
}

TEST_F(ClusterTest, StreamsInputAndOutputInPieces) {
  const auto copy = [](TaskContext& context) {
    EXPECT_TRUE(context.input().has_blob());
    return context.ReadInput([&](absl::string_view piece) {
      EXPECT_LE(piece.size(), kBlobPieceBytes);
      return context.WriteOutput(piece);
    });
  };
  ASSERT_OK(worker_->HandleRaw("copy", copy, {.stream_input = true}));
  ASSERT_OK(worker_->Start());
  std::string input;
  while (input.size() < 7 * kMiB) absl::StrAppend(&input, input.size(), " ");
  const Result<std::string> result = client_->Launch<std::string>("copy", input);
  ASSERT_OK(result.status());
  EXPECT_TRUE(*result == input);
}

TEST_F(ClusterTest, GetsDependenciesOfEverySize) {
  ASSERT_OK(worker_->HandleRaw("sizes", [](TaskContext& context) -> absl::Status {
    for (size_t i = 0; i < context.dependency_count(); ++i) {
      TOWLINE_ASSIGN_OR_RETURN(const std::string text, context.DependencyOutput<std::string>(i));
      TOWLINE_RETURN_IF_ERROR(
          context.WriteOutput(absl::StrCat(text.size() / kMiB, text.substr(0, 1))));
    }
    return absl::OkStatus();
  }));
  ASSERT_OK(worker_->Start());
  SubmitOptions options = {.deadline = Soon()};
  char letter = 'a';
  for (const size_t bytes : {size_t{1}, 2 * kMiB, 2 * kMiB, 2 * kMiB, 5 * kMiB}) {
    options.dependencies.emplace_back(
        client_->Submit("parts", "echo", std::string(bytes, letter++)));
  }
  ASSERT_OK_AND_ASSIGN(const std::string sizes,
                       client_->Launch<std::string>("sizes", "", options).ToStatusOr());
  EXPECT_EQ(sizes, "0a2b2c2d5e");
}

TEST_F(ClusterTest, LargeOutputOfAFailedCommandIsOneBlob) {
  ASSERT_OK(HandleCommands(*worker_));
  ASSERT_OK(worker_->Start());
  v1::Command command;
  for (const char* word : {"sh", "-c", "head -c $0 /dev/zero; echo oops >&2; exit 4"}) {
    command.add_argv(word);
  }
  const Result<> result =
      client_->Launch(kCommandHandler, absl::StrCat(5 * kMiB),
                      {.shared = ToPacket(command), .leave_blobs = true, .deadline = Soon()});
  ASSERT_THAT(std::string(result.status().message()), HasSubstr("exit code 4"));

  Packet whole = result.failed_output();
  ASSERT_OK(client_->blobs().Inflate(whole));
  ASSERT_OK_AND_ASSIGN(const v1::CommandResult parsed, FromPacket<v1::CommandResult>(whole));
  EXPECT_EQ(parsed.exit_code(), 4);
  EXPECT_TRUE(parsed.stdout_data() == std::string(5 * kMiB, '\0'));
}

TEST_F(ClusterTest, SecondWorkerOfANameEndsTheFirst) {
  ASSERT_OK(worker_->Start());
  ASSERT_OK(worker_->WaitUntilConnected(kPatience));
  options_.name = worker_->name();
  Worker second(options_);
  ASSERT_OK(second.Start());
  EXPECT_THAT(worker_->Wait(), FailsWith(absl::StatusCode::kAborted, options_.name));
}

}  // namespace
}  // namespace towline::testing
