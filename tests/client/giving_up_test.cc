// A call that gives up is not carried out later, or else says that its outcome is unknown.

#include <string>
#include <thread>
#include <vector>

#include "client/queue/remote.h"
#include "tests/client/cluster.h"

namespace towline::testing {
namespace {

constexpr char kWithdrawn[] = "withdrawn unsent";

class GivingUpTest : public ClusterTest {
 protected:
  // Returns once the client has noticed, so that it sends nothing.
  void BeginOutage(Client& client) {
    cluster_.StopServer();
    ASSERT_TRUE(Eventually([&client] {
      return absl::StrContains(client.ListGroups(Soon()).status().message(), "no coordinator");
    }));
  }

  // Calls take effect in order, so this counts whatever the client still had to send.
  uint64_t CountTasks() {
    uint64_t total = 0;
    const std::vector<v1::GroupInfo> groups = client_.ListGroups().value();
    for (const v1::GroupInfo& group : groups) total += group.counts().total();
    return total;
  }
};

TEST_F(GivingUpTest, AnEnqueueThatWasNotSentIsWithdrawn) {
  BeginOutage(client_);
  const auto before = client_.Submit<int64_t>("g", "square", 2);
  EXPECT_THAT(client_.Enqueue("g", "square", Numbers(20'000), {.deadline = Soon()}),
              FailsWith(Code::kDeadlineExceeded, kWithdrawn));
  const auto after = client_.Submit<int64_t>("g", "square", 3);
  cluster_.StartServer();
  EXPECT_EQ(Values(client_.WaitAll<int64_t>("g")), (std::vector<int64_t>{4, 9}));
  EXPECT_OK(client_.Close());
}

TEST_F(GivingUpTest, AnEnqueueThatRunsOutOfRoomWithdrawsItsEarlierTasks) {
  Client client = cluster_.Connect({.max_unaccepted_bytes = 1});
  BeginOutage(client);
  EXPECT_THAT(client.Enqueue("g", "square", Numbers(2), {.deadline = Soon()}),
              FailsWith(Code::kDeadlineExceeded, kWithdrawn));
  cluster_.StartServer();
  EXPECT_EQ(client.GetGroup("g").status().code(), Code::kNotFound);
}

TEST_F(GivingUpTest, AnEnqueueThatWasSentSaysHowToRepeatIt) {
  ASSERT_OK(client_.Enqueue("g", "square", Numbers(1)));
  // A deadline that has passed leaves no time for the answer, unless this thread is held up.
  uint64_t before = 0;
  absl::Status status;
  ASSERT_TRUE(Eventually([&] {
    before = CountTasks();
    status = client_.Enqueue("g", "square", Numbers(3), {.deadline = absl::Now()}).status();
    return !status.ok() && !absl::StrContains(status.message(), kWithdrawn);
  }));
  EXPECT_THAT(status, FailsWith(Code::kDeadlineExceeded, "outcome is unknown: to add no task"));
  ASSERT_OK(client_.Enqueue("g", "square", Numbers(3), {.first_index = before}));
  EXPECT_EQ(CountTasks(), before + 3);
}

TEST_F(GivingUpTest, ALaunchIsWithdrawnFromAmongOtherTasks) {
  BeginOutage(client_);
  const GroupRef anonymous = GroupRef::Anonymous();
  const std::string large(2 * kKiB, 'x');
  std::vector<Future<std::string>> futures;
  std::vector<std::string> inputs;
  const auto submit = [&](const std::string& input, const SubmitOptions& options) {
    futures.push_back(client_.Submit<std::string>(anonymous, "echo", input, options));
    inputs.push_back(input);
  };
  const auto give_up = [&](const std::string& input) {
    EXPECT_EQ(client_.Launch("echo", input, {.deadline = Soon()}).status().code(),
              Code::kDeadlineExceeded);
  };
  give_up("alone");
  submit("a", {});
  give_up("after a packed one");
  submit("b", {});
  give_up(large);

  // Tasks that are added during the wait come behind it: in its batch, and in the next.
  submit("c", {});
  const Future<> middle = client_.Submit(anonymous, "echo", "middle");
  const Future<> unpacked = client_.Submit(anonymous, "echo", large + "!");
  submit(large, {});
  submit("d", {.retries = 1});
  client_internal::Abandon(middle);
  client_internal::Abandon(unpacked);
  EXPECT_THAT(middle.Wait().status(), FailsWith(Code::kCancelled, "withdrawn"));

  cluster_.StartServer();
  for (size_t i = 0; i < futures.size(); ++i) {
    const Result<std::string> result = futures[i].Wait();
    ASSERT_OK(result.status());
    EXPECT_EQ(*result, inputs[i]);
  }
  EXPECT_EQ(CountTasks(), futures.size());
  EXPECT_OK(client_.Drain());
}

TEST_F(GivingUpTest, AMapAndABroadcastAreWithdrawn) {
  const v1::WorkerInfo info = [&] {
    EXPECT_EQ(Value(client_.Launch<int64_t>("square", 2)), 4);
    return client_.ListWorkers().value().at(0);
  }();
  const WorkerRef worker = {info.name(), info.incarnation()};
  BeginOutage(client_);
  EXPECT_THAT(client_.Map("square", Numbers(50), {.deadline = Soon()}),
              FailsWith(Code::kDeadlineExceeded, kWithdrawn));
  EXPECT_EQ(client_.Map("square", Numbers(2), {.workers = {worker, worker}, .deadline = Soon()})
                .status()
                .code(),
            Code::kDeadlineExceeded);
  cluster_.StartServer();
  EXPECT_EQ(Value(client_.Launch<int64_t>("square", 3)), 9);
  EXPECT_EQ(CountTasks(), 2);
  EXPECT_EQ(handlers_.squared, 2);
}

TEST_F(GivingUpTest, ATaskWhoseInputWasNotUploadedIsWithdrawn) {
  BeginOutage(client_);
  const std::vector<std::string> inputs = {std::string(8 * kMiB, 'x')};
  const auto withdrawn = FailsWith(Code::kDeadlineExceeded, kWithdrawn);
  EXPECT_THAT(client_.Enqueue("g", "echo", inputs, {.deadline = Soon()}).status(), withdrawn);
  EXPECT_THAT(client_.Launch("echo", inputs[0], {.deadline = Soon()}).status(), withdrawn);
  EXPECT_THAT(client_.Map("echo", inputs, {.deadline = Soon()}).status(), withdrawn);
  cluster_.StartServer();
  EXPECT_EQ(CountTasks(), 0);
}

TEST_F(GivingUpTest, ALaunchOrMapThatWasSentSaysThatItMayHaveRun) {
  EXPECT_THAT(client_.Map("nobody", Numbers(2), {.deadline = Soon()}),
              FailsWith(Code::kDeadlineExceeded, "outcome is unknown: a task may have run"));
  EXPECT_THAT(client_.Launch("nobody", 0, {.deadline = Soon()}).status(),
              FailsWith(Code::kDeadlineExceeded, "outcome is unknown: a task may have run"));
}

TEST_F(GivingUpTest, OtherChangesAreWithdrawnToo) {
  ASSERT_OK(client_.Enqueue("g", "nobody", Numbers(1)));
  ASSERT_OK_AND_ASSIGN(const Queue queue, OpenQueue(client_, "q"));
  BeginOutage(client_);
  const auto withdrawn = FailsWith(Code::kDeadlineExceeded, kWithdrawn);
  EXPECT_THAT(client_.Cancel("g", {}, Soon()), withdrawn);
  EXPECT_THAT(client_.Release("g", Soon()), withdrawn);
  EXPECT_THAT(queue.Close({}, Soon()), withdrawn);
  EXPECT_THAT(queue.Put(1, Soon()), withdrawn);
  cluster_.StartServer();
  EXPECT_EQ(client_.GetGroup("g").value().counts().waiting(), 1);
  EXPECT_EQ(queue.Info().value().waiting(), 0);
  EXPECT_FALSE(queue.Info().value().closed());
}

TEST_F(GivingUpTest, APutThatWasSentSaysSoWhenPatienceEnds) {
  Client client = cluster_.Connect({.patience = absl::Milliseconds(600)});
  ASSERT_OK_AND_ASSIGN(const Queue queue, OpenQueue(client, "q", {.max_items = 1}));
  ASSERT_OK(queue.Put(1));
  absl::Status status;
  std::jthread putter([&] { status = queue.Put(2); });
  ASSERT_TRUE(Eventually([&] { return queue.Info().value().blocked_puts() > 0; }));
  cluster_.StopServer();
  putter.join();
  EXPECT_THAT(status, FailsWith(Code::kUnavailable, "outcome is unknown: a repeat may put"));
}

}  // namespace
}  // namespace towline::testing
