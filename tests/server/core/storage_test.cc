// What the core stores, when it says so, what it gives back, and what it refuses.

#include <string>

#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "server/core/base/records.pb.h"
#include "tests/server/core/rig.h"

namespace towline::testing {
namespace {

using enum absl::StatusCode;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

constexpr char kSubmitOne[] = "submit { group { name: 'g' } handler: 'work' inputs { data: 'a' } ";
constexpr char kGetGroup[] = "get_group { group { name: 'g' } }";
constexpr char kRelease[] = "release { group { name: 'g' } }";

class Storage : public CoreRig {
 protected:
  // All rows but those that every store has, and those of the coordinator's own events.
  std::vector<core::Row*> RowsOfTasks() {
    std::vector<core::Row*> rows;
    for (auto& [id, row] : store_.rows) {
      records::Record record;
      EXPECT_TRUE(record.ParseFromString(row.record));
      const bool is_of_events = record.has_horizon() || record.has_topic() || record.has_events();
      if (!is_of_events && !record.has_id_reservation()) rows.push_back(&row);
    }
    return rows;
  }

  // Cuts the page of the newest of these that has one.
  void DamageLastPage() {
    std::vector<core::Row*> rows = RowsOfTasks();
    while (rows.back()->page == nullptr) rows.pop_back();
    rows.back()->page = std::make_shared<std::string>(rows.back()->page->substr(1));
  }
};

TEST_F(Storage, NothingIsToldOrRunBeforeItIsDurable) {
  FakeWorker& worker = Join();
  StallStore();
  const uint64_t submit = Send(absl::StrCat(kSubmitOne, "}"));
  const uint64_t wait = Send("wait_all { group { name: 'g' } }");
  const uint64_t status = Send(kGetGroup);
  for (const uint64_t call : {submit, wait, status}) EXPECT_THAT(replies_[call], IsEmpty());
  EXPECT_THAT(worker.held, IsEmpty());
  ResumeStore();
  for (const uint64_t call : {submit, wait, status}) EXPECT_THAT(replies_[call], SizeIs(1));

  StallStore();
  Succeed(worker);
  EXPECT_THAT(ResultsOf(wait), IsEmpty());
  ResumeStore();
  EXPECT_THAT(ResultsOf(wait), SizeIs(1));
}

TEST_F(Storage, AGroupThatIsNotDurableWaitsForNoCommitAndDiesWithTheCore) {
  FakeWorker& worker = Join();
  StallStore();
  Send("submit { group { name: 'other' } }");
  const uint64_t id = Submit("g", 1, "group_options { durable: false }");
  Succeed(worker);
  EXPECT_THAT(Finished("g"), SizeIs(1));
  Restart();
  EXPECT_THAT(Call(absl::StrCat("get_group { group { id: ", id, " } }")),
              FailsWith(kNotFound, "not durable"));
  EXPECT_GT(Submit("g", 1), id);
}

TEST_F(Storage, TheReplyToALoneAnonymousTaskRidesWithItsResultOrFollowsAtOnce) {
  constexpr char kSubmit[] = "submit { group { token: 't' } handler: 'work' inputs {} }";
  FakeWorker& worker = Join();
  ASSERT_OK(Call("submit { group { token: 't' } }"));
  Send("wait_all { group { token: 't' } follow: true }");
  const uint64_t quick = Send(kSubmit);
  EXPECT_THAT(replies_[quick], IsEmpty());
  Succeed(worker);
  EXPECT_THAT(replies_[quick], SizeIs(1));

  const uint64_t slow = Send(kSubmit);
  Advance(absl::Milliseconds(1));
  EXPECT_THAT(replies_[slow], SizeIs(1));
}

TEST_F(Storage, TasksInBulkTakeAFewRows) {
  Submit("g", 50'000);
  FakeWorker& worker = Join("slots: 10000");
  while (!worker.held.empty()) Succeed(worker, worker.held.size());
  EXPECT_EQ(Info("g").counts().succeeded(), 50'000);
  EXPECT_LT(store_.rows.size(), 30);
}

TEST_F(Storage, PagesLeaveMemoryAndComeBackWhetherDurableOrNot) {
  options_.cache_bytes = 0;
  for (const char* durable : {"true", "false"}) {
    Restart();
    loads_ = 0;
    Submit(durable, 3,
           absl::StrCat("shared { data: 'all' } group_options { durable: ", durable, " }"));
    FakeWorker& worker = Join("slots: 3");
    EXPECT_EQ(worker.held.at(2).batch.shared().data(), "all");
    Succeed(worker, 3);
    EXPECT_EQ(Finished(durable).at(2).output().data(), absl::StrCat(durable, 2));
    EXPECT_GE(loads_, 2);
    ASSERT_OK(Call(absl::StrCat("release { group { name: '", durable, "' } }")));
    EXPECT_THAT(RowsOfTasks(), IsEmpty());
  }
}

TEST_F(Storage, ADamagedInputFailsItsTasksAndADamagedResultItsWait) {
  Submit("g", 1);
  DamageLastPage();
  Submit("g", 1);
  Restart();
  Succeed(Join());
  EXPECT_EQ(Finished("g").at(0).failure().reason(), v1::FAILURE_REASON_DATA_LOSS);
  EXPECT_THAT(Finished("g").at(0).failure().message(), HasSubstr("restore a backup"));
  EXPECT_EQ(Finished("g").at(1).output().data(), "g0");

  DamageLastPage();
  Restart();
  const uint64_t wait = Send("wait_all { group { name: 'g' } first_index: 1 }");
  EXPECT_EQ(replies_[wait].back().refusal().code(), static_cast<int>(kDataLoss));
}

TEST_F(Storage, RefusesToRecoverFromAStoreWithARowMissing) {
  Submit("g", 1);
  const core::RowId first_chunk = store_.rows.rbegin()->first;
  Submit("g", 1);
  store_.rows.erase(first_chunk);
  EXPECT_THAT(store_.Recover(options_, absl::UnixEpoch()), FailsWith(kDataLoss, "does not fit"));
}

TEST_F(Storage, ANamedGroupIsKeptForAWeekAfterItsLastResult) {
  Submit("g", 1);
  Advance(absl::Hours(30 * 24));
  Succeed(Join());
  Advance(absl::Hours(6 * 24));
  Restart();
  Advance(absl::Hours(23));
  EXPECT_OK(Call(kGetGroup));
  Advance(absl::Hours(1));
  EXPECT_THAT(Call(kGetGroup), FailsWith(kNotFound, "`g` expired"));
  EXPECT_EQ(RowsOfTasks().size(), 1);  // The name.
}

TEST_F(Storage, AnAnonymousGroupShedsAroundASlowTaskAndEndsWithItsClient) {
  constexpr char kAnonymous[] = "group { token: 't' } ";
  FakeWorker& slow = Join();
  Submit("slow", 1, kAnonymous);
  FakeWorker& quick = Join("slots: 10");
  const uint64_t wait =
      Send(absl::StrCat("wait_all { ", kAnonymous, "order: ORDER_COMPLETION follow: true }"));
  const size_t rows = RowsOfTasks().size();
  for (int round = 0; round < 20; ++round) {
    Submit("quick", 10, kAnonymous);
    Succeed(quick, 10);
    Send(absl::StrCat("id: ", wait, " acknowledge { position: ",
                      replies_[wait].back().wait_all().cursor().position(), " }"));
    EXPECT_THAT(RowsOfTasks(), SizeIs(rows));
  }
  EXPECT_THAT(ResultsOf(wait), SizeIs(200));

  Advance(absl::Hours(1));
  Send(absl::StrCat("id: ", wait, " hang_up {}"));
  Advance(absl::Minutes(9));
  EXPECT_THAT(slow.cancelled, IsEmpty());
  Advance(absl::Minutes(1));
  EXPECT_THAT(slow.cancelled, SizeIs(1));
  EXPECT_THAT(RowsOfTasks(), IsEmpty());
}

TEST_F(Storage, AWaitThatIsNotAcknowledgedPausesAlone) {
  FakeWorker& worker = Join("slots: 12");
  auto submit = Parse<v1::Call>(absl::StrCat(kSubmitOne, "}"));
  submit.mutable_submit()->mutable_inputs(0)->set_data(std::string(kMiB, 'x'));
  for (int i = 0; i < 12; ++i) ASSERT_OK(Call(submit));
  Succeed(worker, 12);
  const uint64_t wait = Send("wait_all { group { name: 'g' } }");
  EXPECT_THAT(ResultsOf(wait), SizeIs(kWaitWindowBytes / kMiB));
  EXPECT_THAT(ResultsOf(Send("wait_all { group { name: 'g' } indices: 11 }")), SizeIs(1));
  Send(absl::StrCat("id: ", wait, " acknowledge { position: 4 }"));
  EXPECT_THAT(ResultsOf(wait), SizeIs(12));
}

TEST_F(Storage, ARequestIdOutlivesItsGroupByTenMinutes) {
  const std::string submit = absl::StrCat(kSubmitOne, "request_id: 'r' }");
  ASSERT_OK(Call(submit));
  ASSERT_OK(Call(submit));
  EXPECT_EQ(Info("g").counts().total(), 1);
  EXPECT_THAT(Call(absl::StrCat(kSubmitOne, "request_id: 'r' shared {} }")),
              FailsWith(kAlreadyExists, "`r`"));
  ASSERT_OK(Call(kRelease));
  Restart();
  Advance(absl::Minutes(9));
  EXPECT_THAT(Call(submit), FailsWith(kNotFound, "released"));
  Advance(absl::Minutes(1));
  EXPECT_THAT(RowsOfTasks(), IsEmpty());
}

TEST_F(Storage, ABlobGoesWhenNothingHasNamedItForItsGrace) {
  const v1::BlobRef blob = simulation::BlobNamed("weights");
  auto submit = Parse<v1::Call>(absl::StrCat(kSubmitOne, "}"));
  *submit.mutable_submit()->mutable_shared()->mutable_blob() = blob;
  EXPECT_THAT(Call(submit), FailsWith(kFailedPrecondition, "write it first"));
  store_.blobs[blob.sha256()] = blob;
  core_->OnBlobWritten(blob);
  ASSERT_OK(Call(submit));
  Restart();
  Advance(absl::Hours(1));
  StallStore();
  Send(kRelease);
  EXPECT_THAT(store_.blobs, SizeIs(1)) << "a crash could still undo the release";
  ResumeStore();
  EXPECT_THAT(store_.blobs, IsEmpty());
}

TEST_F(Storage, InputsThatAlternateWithBlobsDoNotMultiplyTheSharedPacket) {
  const v1::BlobRef blob = simulation::BlobNamed("b");
  core_->OnBlobWritten(blob);
  auto call = Parse<v1::Call>(absl::StrCat(kSubmitOne, "}"));
  call.mutable_submit()->mutable_shared()->set_data(std::string(kMaxSharedBytes / 2, 'x'));
  for (int i = 0; i < 500; ++i) {
    *call.mutable_submit()->add_inputs()->mutable_blob() = blob;
    call.mutable_submit()->add_inputs();
  }
  ASSERT_OK(Call(call));
  size_t bytes = 0;
  for (const auto& [id, row] : store_.rows) bytes += row.page == nullptr ? 0 : row.page->size();
  EXPECT_LT(bytes, 2 * kMaxRequestBytes);
}

TEST_F(Storage, EachLimitOfASubmitIsNamedAndLeavesNothingBehind) {
  const auto refusal = [this](auto change) {
    auto call = Parse<v1::Call>(absl::StrCat(kSubmitOne, "}"));
    change(*call.mutable_submit());
    return Call(call).status();
  };
  const auto over = [](size_t limit) {
    return FailsWith(kResourceExhausted, absl::StrCat("limit of ", limit));
  };
  const auto text = [](size_t bytes) { return std::string(bytes + 1, 'x'); };
  EXPECT_THAT(refusal([&](auto& r) { r.add_inputs()->set_data(text(kMaxPacketBytes)); }),
              over(kMaxPacketBytes));
  EXPECT_THAT(refusal([&](auto& r) { r.mutable_shared()->set_data(text(kMaxSharedBytes)); }),
              over(kMaxSharedBytes));
  EXPECT_THAT(refusal([&](auto& r) { r.set_handler(text(kMaxNameBytes)); }), over(kMaxNameBytes));
  EXPECT_THAT(refusal([&](auto& r) { r.add_keys(text(kMaxKeyBytes)); }), over(kMaxKeyBytes));
  EXPECT_THAT(refusal([&](auto& r) {
                (*r.add_inputs()->mutable_metadata())["k"] = text(kMaxMetadataBytes);
              }),
              over(kMaxMetadataBytes));
  EXPECT_THAT(refusal([](auto& r) {
                for (size_t i = 0; i < kMaxTasksPerCall; ++i) r.add_inputs();
              }),
              over(kMaxTasksPerCall));
  EXPECT_THAT(refusal([](auto& r) {
                for (size_t i = 0; i <= kMaxDependencies; ++i) r.add_dependencies();
              }),
              over(kMaxDependencies));
  EXPECT_THAT(refusal([](auto& r) {
                for (size_t i = 0; i <= kMaxLabels; ++i)
                  (*r.mutable_options()->mutable_resources())[absl::StrCat(i)];
              }),
              over(kMaxLabels));
  EXPECT_THAT(Call(kGetGroup), FailsWith(kNotFound, ""));
}

TEST_F(Storage, TheBacklogIsBoundedUntilSomethingIsReleased) {
  options_.max_tasks = 10;
  options_.max_groups = 1;
  Restart();
  Submit("g", 10);
  EXPECT_THAT(Call(absl::StrCat(kSubmitOne, "}")), FailsWith(kResourceExhausted, "--max-tasks"));
  EXPECT_THAT(Call("submit { group { name: 'h' } }"),
              FailsWith(kResourceExhausted, "--max-groups"));
  ASSERT_OK(Call(kRelease));
  EXPECT_OK(Call(absl::StrCat(kSubmitOne, "}")));
}

TEST_F(Storage, AChainOfFailuresOfAnyLengthNamesItsFirstCause) {
  constexpr int kLength = 2000;
  const uint64_t id = Submit("g", 1, "group_options { durable: false }");
  for (int i = 0; i < kLength; ++i) {
    Submit("g", 1, absl::StrCat("dependencies { group_id: ", id, " index: ", i, " }"));
  }
  Fail(Join());
  const v1::Failure last = Finished("g").at(kLength).failure();
  EXPECT_EQ(last.reason(), v1::FAILURE_REASON_DEPENDENCY_FAILED);
  EXPECT_EQ(last.cause().index(), 0);
  EXPECT_EQ(last.message(), "it depends on task 0 of group `g`, which failed");
}

}  // namespace
}  // namespace towline::testing
