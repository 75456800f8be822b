// What a task's next generation supersedes leaves the store.

#include <algorithm>
#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"
#include "tests/server/core/rig.h"

namespace towline::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Key;
using ::testing::SizeIs;

class Generations : public CoreRig {
 protected:
  v1::Packet Blob(const std::string& name) {
    v1::Packet packet;
    *packet.mutable_blob() = simulation::BlobNamed(name);
    store_.blobs[packet.blob().sha256()] = packet.blob();
    core_->OnBlobWritten(packet.blob());
    return packet;
  }

  static std::string Digest(const std::string& name) {
    return simulation::BlobNamed(name).sha256();
  }

  static v1::Call Rerun(const std::string& fields) {
    return Parse<v1::Call>("retry { group { name: 'g' } even_if_succeeded: true " + fields + " }");
  }

  // Each task returns its input.
  void RunAll(size_t tasks) {
    FakeWorker& worker = Join("slots: 8 capabilities { blobs: true }");
    Succeed(worker, tasks);
    Report(worker, Parse<v1::WorkRequest>("goodbye: true"));
  }
};

TEST_F(Generations, RowsDoNotPileUp) {
  const uint64_t group = Submit("g", 3);
  const auto count_rows = [&] {
    return std::ranges::count_if(store_.rows, [&](auto& row) { return row.second.owner == group; });
  };
  RunAll(3);
  int64_t rows = 0;
  for (int round = 1; round <= 6; ++round) {
    ASSERT_OK(Call(Rerun(absl::StrCat("indices: 1 inputs { data: 'v", round, "' } shared {} ",
                                      "options { secrets { key: 'A' value: 'v", round, "' } }"))));
    if (round % 2 == 0) Restart();
    RunAll(1);
    if (round % 3 == 0) Restart();
    if (round == 1) rows = count_rows();
    EXPECT_EQ(count_rows(), rows) << round;
    const std::vector<v1::Result> results = Finished("g");
    ASSERT_THAT(results, SizeIs(3));
    EXPECT_EQ(results[1].output().data(), absl::StrCat("v", round));
    EXPECT_EQ(results[1].generation(), round);
    EXPECT_EQ(Info("g").counts().succeeded(), 3);
  }
}

TEST_F(Generations, ABlobGoesThoughItsRowStays) {
  auto submit = Parse<v1::Call>("submit { group { name: 'g' } handler: 'work' }");
  *submit.mutable_submit()->mutable_shared() = Blob("shared");
  for (const char* name : {"a1", "b1"}) *submit.mutable_submit()->add_inputs() = Blob(name);
  ASSERT_OK(Call(submit));
  RunAll(2);
  Advance(absl::Hours(1));

  v1::Call rerun = Rerun("indices: 0 shared {}");
  *rerun.mutable_retry()->add_inputs() = Blob("a2");
  StallStore();
  Send(rerun);
  EXPECT_THAT(store_.blobs, SizeIs(4)) << "a crash could still undo the retry";
  ResumeStore();
  Restart();
  Advance(absl::Hours(1));
  EXPECT_THAT(store_.blobs,
              ElementsAre(Key(Digest("a2")), Key(Digest("b1")), Key(Digest("shared"))));

  ASSERT_OK(Call(Rerun("indices: 1 shared {} inputs {}")));
  EXPECT_THAT(store_.blobs, ElementsAre(Key(Digest("a2"))));
}

TEST_F(Generations, ACorrectionStaysWhileAPartOfItHolds) {
  Submit("g", 1);
  for (const char* fields : {"shared { data: 's' } options { secrets { key: 'A' value: 'a' } }",
                             "options { secrets { key: 'B' value: 'b' } }",
                             "shared { data: 't' } options { secrets { key: 'B' value: 'c' } }"}) {
    RunAll(1);
    ASSERT_OK(Call(Rerun(absl::StrCat("indices: 0 ", fields))));
  }
  Restart();
  const v1::Batch& batch = Join().held.at(0).batch;
  EXPECT_EQ(batch.shared().data(), "t");
  EXPECT_EQ(batch.secrets().at("A") + batch.secrets().at("B"), "ac");
}

TEST_F(Generations, WithoutEarlierClientsAnUnusedBlobGetsNoGrace) {
  Blob("unused");
  Restart();
  EXPECT_THAT(store_.blobs, SizeIs(1));
  options_.had_clients = false;
  Restart();
  EXPECT_THAT(store_.blobs, IsEmpty());
}

}  // namespace
}  // namespace towline::testing
