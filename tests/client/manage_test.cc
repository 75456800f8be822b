// Looking at tasks, and correcting or cancelling them.

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "tests/client/cluster.h"

namespace towline::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::SizeIs;

using ManageTest = ClusterTest;

TEST_F(ManageTest, GetTasksHidesPagesAndBlobs) {
  const std::vector<std::string> inputs = {std::string(2 * kMiB, 'a'), std::string(4 * kMiB, 'b'),
                                           std::string(5 * kMiB / 2, 'c')};
  ASSERT_OK(client_.Enqueue("g", "nobody", inputs, {.keys = {"a", "b", "c"}}));
  ASSERT_OK_AND_ASSIGN(const auto tasks,
                       client_.GetTasks("g", {.keys = {"c", "x", "a", "b"}, .with_input = true}));
  ASSERT_THAT(tasks, SizeIs(4));
  EXPECT_EQ(tasks[1].state(), v1::TASK_STATE_UNSPECIFIED);
  for (const int place : {0, 2, 3}) {
    EXPECT_EQ(tasks[place].state(), v1::TASK_STATE_WAITING);
    EXPECT_TRUE(tasks[place].input().data() == inputs[tasks[place].index()]);
  }
  EXPECT_EQ(client_.GetTasks("g", {.indices = std::vector<uint64_t>(kMaxTasksPerCall + 1, 2)})
                .value()
                .size(),
            kMaxTasksPerCall + 1);
  EXPECT_THAT(client_.GetTasks("g", {.indices = {0}, .keys = {"a"}}),
              FailsWith(Code::kInvalidArgument, "not both"));
}

TEST_F(ManageTest, OnlyUnstartedSparesWhatRuns) {
  const Future<int64_t> running = client_.Submit<int64_t>("g", "gated", 0);
  const Future<> waiting = client_.Submit("g", "nobody", "");
  ASSERT_TRUE(Eventually([this] { return handlers_.at_gate == 1; }));
  EXPECT_THAT(client_.GetTasks("g").value(), SizeIs(1));
  EXPECT_FALSE(client_.Cancel(running, {.only_unstarted = true}).value());
  EXPECT_EQ(client_.Cancel("g", {}, {.only_unstarted = true}).value(), 1);
  handlers_.gate.Notify();
  EXPECT_EQ(Value(running.Wait()), 0);
  EXPECT_THAT(waiting.Wait().status(), FailsWith(Code::kCancelled, ""));
}

TEST_F(ManageTest, RetryCorrectsInputsOptionsAndTheNote) {
  ASSERT_OK(client_.Enqueue("g", "flaky", {"x", "2", "y"}, {.note = "first"}));
  ASSERT_OK(client_.WaitAll("g"));
  EXPECT_EQ(client_.GetGroup("g").value().note(), "first");

  const Packet padded = ToPacket(std::string(4 * kMiB, ' ') + "1");
  EXPECT_THAT(client_.Retry("g", {0}, {.inputs = {padded, padded}}),
              FailsWith(Code::kInvalidArgument, "one for each"));
  EXPECT_EQ(client_.Retry("g", {0, 2}, {.inputs = {ToPacket(std::string(kMiB, ' ') + "1"), padded}})
                .value(),
            2);
  const SubmitOptions patient = {.retries = 1, .retry_backoff = absl::Milliseconds(1)};
  EXPECT_EQ(client_.Retry("g", {1}, {.options = patient, .note = "second"}).value(), 1);
  EXPECT_THAT(Values(client_.WaitAll<int64_t>("g")), ElementsAre(1, 2, 1));
  EXPECT_EQ(client_.GetGroup("g").value().note(), "second");
}

TEST_F(ManageTest, RetryCorrectsALargeSharedPacket) {
  ASSERT_OK(client_.Enqueue("g", "shared", {""}, {.required_labels = {{"gpu", "none"}}}));
  ASSERT_OK(client_.Cancel("g"));
  ASSERT_OK(client_.Retry(
      "g", {}, {.shared = ToPacket(std::string(kMiB, 's')), .options = SubmitOptions()}));
  EXPECT_EQ(client_.WaitAll<std::string>("g").value().at(0)->size(), kMiB);
}

TEST_F(ManageTest, AKeyAloneCanFindATask) {
  ASSERT_OK(client_.Enqueue("g", "square", {"3"}, {.keys = {"k"}}));
  EXPECT_THAT(client_.Enqueue("g", "square", {"4"}, {.keys = {"k"}}),
              FailsWith(Code::kAlreadyExists, ""));
  EXPECT_EQ(
      Value(client_.Submit<int64_t>("g", "square", 4, {.keys = {"k"}, .match_keys_only = true})
                .Wait()),
      9);
}

TEST_F(ManageTest, AGroupHasTopicsOfItsOwn) {
  const uint64_t id = client_.Enqueue("g", "echo", {""}).value().at(0).group_id();
  EXPECT_OK(client_.Publish(absl::StrCat("towline.group.", id, ".log"), "line"));
  EXPECT_OK(client_.Flush());
  for (const char* topic :
       {"towline.group.finished", "towline.group.7", "towline.group..x", "towline.group.7x."}) {
    EXPECT_THAT(CheckTopic(topic), FailsWith(Code::kInvalidArgument, "the coordinator's own"));
  }
}

}  // namespace
}  // namespace towline::testing
