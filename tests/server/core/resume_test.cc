// Resuming by keys: Edges.keys, SubmitRequest.retry_before and GroupInfo.position.

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/server/core/rig.h"

namespace towline::testing {
namespace {

using enum absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::SizeIs;

class Resuming : public CoreRig {
 protected:
  // A task for each letter, which is its key. Its input is that, and `run`.
  static v1::Call Keyed(const std::string& letters, int run, const std::string& fields = "") {
    auto call = Parse<v1::Call>(absl::StrCat(
        "submit { group { name: 'g' } handler: 'work' match_keys_only: true ", fields, " }"));
    for (const char letter : letters) {
      call.mutable_submit()->add_keys(std::string(1, letter));
      call.mutable_submit()->add_inputs()->set_data(absl::StrCat(std::string(1, letter), run));
    }
    return call;
  }

  // Cancels what is unfinished, and returns the field that revives all that has failed.
  std::string StartOver() {
    EXPECT_OK(Call("cancel { group { name: 'g' } }"));
    return absl::StrCat(" retry_before: ", Info("g").position(), " ");
  }

  std::vector<std::string> RunEverything() {
    FakeWorker& worker = Join("capabilities { blobs: true }");
    std::vector<std::string> inputs;
    for (; !worker.held.empty(); Succeed(worker)) {
      const Held& held = worker.held.front();
      inputs.push_back(held.task.input().data() + held.batch.shared().data());
    }
    Disconnect(worker);
    return inputs;
  }

  v1::BlobRef WriteBlob(const std::string& name) {
    v1::BlobRef blob = simulation::BlobNamed(name);
    store_.blobs[blob.sha256()] = blob;
    core_->OnBlobWritten(blob);
    return blob;
  }
};

TEST_F(Resuming, RevivesWhatHadFailedWithTheNewContentAndOnlyOnce) {
  ASSERT_OK(Call(Keyed("abc", 1, "shared { data: '-old' } options { title: 'old' }")));
  FakeWorker& worker = Join();
  Succeed(worker);
  Fail(worker);
  const std::string resume = StartOver();
  Disconnect(worker);
  const v1::Call again = Keyed("cdbab", 2, resume + "shared { data: '-new' }");
  EXPECT_THAT(Call(again)->submit().indices(), ElementsAre(2, 3, 1, 0, 1));
  EXPECT_THAT(Finished("g"), SizeIs(1));
  EXPECT_EQ(Info("g").titles().at("old").total(), 1);
  Restart();
  FakeWorker& next = Join();
  EXPECT_EQ(next.held.at(0).task.input().data() + next.held.at(0).batch.shared().data(), "b2-new");
  Fail(next);
  ASSERT_OK(Call(again));
  Succeed(next, 1);
  Succeed(next, 1);
  EXPECT_THAT(next.held, IsEmpty());
  EXPECT_EQ(Info("g").counts().failed(), 1);
}

TEST_F(Resuming, DependantsWaitForWhatIsRevivedAndBlameNoOldFailure) {
  ASSERT_OK(Call(Keyed("abc", 1, "edges { counts: [0, 1, 1] keys: ['a', 'b'] }")));
  FakeWorker& worker = Join();
  Fail(worker);
  Disconnect(worker);
  const std::string resume = StartOver();
  ASSERT_OK(Call(Keyed("dab", 2, resume + "edges { counts: [1, 0, 1] keys: ['b', 'a'] }")));
  ASSERT_OK(Call(Keyed("ce", 2, resume + "edges { counts: [1, 2] keys: ['b', 'c', 'd'] }")));
  Restart();
  EXPECT_THAT(RunEverything(), ElementsAre("a2", "b2", "c2", "d2", "e2"));
}

TEST_F(Resuming, BadRequestsChangeNothing) {
  ASSERT_OK(Call(Keyed("a", 1)));
  const std::string resume = StartOver();
  EXPECT_THAT(Call(Keyed("ab", 2, resume + "edges { counts: [0, 1] keys: 'z' }")),
              FailsWith(kNotFound, "the key `z`"));
  EXPECT_THAT(Call(Keyed("abc", 2, resume + "edges { counts: [0, 1, 0] keys: 'c' }")),
              FailsWith(kInvalidArgument, "not an earlier one"));
  v1::Call other = Keyed("a", 2, resume);
  other.mutable_submit()->set_handler("other");
  EXPECT_THAT(Call(other), FailsWith(kAlreadyExists, "another handler"));
  other.mutable_submit()->clear_keys();
  EXPECT_THAT(Call(other), FailsWith(kInvalidArgument, "needs `keys`"));
  EXPECT_EQ(Info("g").counts().ShortDebugString(), "total: 1 cancelled: 1");
}

TEST_F(Resuming, AWaitCanBeginAtThePosition) {
  ASSERT_OK(Call(Keyed("ab", 1)));
  FakeWorker& worker = Join();
  Succeed(worker);
  const std::string resume = StartOver();
  Disconnect(worker);
  const v1::GroupInfo info = Info("g");
  const uint64_t wait = Send(absl::StrCat(
      "wait_all { group { name: 'g' } order: ORDER_COMPLETION follow: true cursor { group_id: ",
      info.id(), " position: ", info.position(), " } }"));
  ASSERT_OK(Call(Keyed("abc", 2, resume)));
  RunEverything();
  std::vector<std::string> outputs;
  for (const v1::Result& result : ResultsOf(wait)) outputs.push_back(result.output().data());
  EXPECT_THAT(outputs, ElementsAre("b2", "c2"));
}

TEST_F(Resuming, AWaitForAFewTasksFindsThemAmongMany) {
  Submit("g", 40);
  FakeWorker& worker = Join();
  for (int i = 0; i < 30; ++i) Succeed(worker);
  const uint64_t wait =
      Send("wait_all { group { name: 'g' } order: ORDER_COMPLETION indices: [35, 20, 3, 20] }");
  EXPECT_THAT(ResultsOf(wait), SizeIs(2));
  RunEverything();
  Disconnect(worker);
  std::vector<uint64_t> indices;
  for (const v1::Result& result : ResultsOf(wait)) indices.push_back(result.index());
  EXPECT_THAT(indices, ElementsAre(3, 20, 35));
  EXPECT_TRUE(replies_[wait].back().last());
}

TEST_F(Resuming, KeepsTheLatestBlobsAndDoesNotGrowTheStore) {
  const uint64_t group = Call(Keyed("abc", 0))->submit().group_id();
  for (int run = 1; run <= 10; ++run) {
    v1::Call call = Keyed("abc", run, StartOver() + "shared { data: 's' }");
    const v1::BlobRef blob = WriteBlob(absl::StrCat("module", run));
    *call.mutable_submit()->add_blobs() = blob;
    ASSERT_OK(Call(call));
    Restart();
    Advance(absl::Hours(1));
    EXPECT_THAT(store_.blobs, ElementsAre(::testing::Key(blob.sha256())));
    // The group, its chunk, two revisions and the histories.
    const auto is_of_group = [group](const auto& row) { return row.second.owner == group; };
    EXPECT_EQ(std::ranges::count_if(store_.rows, is_of_group), 5);
  }
  EXPECT_THAT(RunEverything(), ElementsAre("a10s", "b10s", "c10s"));
}

}  // namespace
}  // namespace towline::testing
