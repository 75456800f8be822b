#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/limits.h"
#include "tests/server/core/rig.h"
#include "tests/support/parse.h"

namespace towline::testing {
namespace {

using enum absl::StatusCode;
using ::testing::IsEmpty;
using ::testing::SizeIs;

constexpr absl::Duration kDay = absl::Hours(24);
constexpr char kEarliest[] = "start: START_EARLIEST ";
constexpr char kKeepLatest[] = "options { keep_latest: true }";

class Topics : public CoreRig {
 protected:
  // An event for each of `words`. `fields` are further ones of the request.
  static v1::Call PublishCall(const std::string& topic, const std::string& words,
                              const std::string& fields = "") {
    auto call = Parse<v1::Call>("publish { topic: '" + topic + "' " + fields + " }");
    for (const absl::string_view word : absl::StrSplit(words, ' ', absl::SkipEmpty())) {
      call.mutable_publish()->add_events()->set_data(std::string(word));
    }
    return call;
  }

  v1::PublishResponse Publish(const std::string& topic, const std::string& words,
                              const std::string& fields = "") {
    const absl::StatusOr<v1::Reply> reply = Call(PublishCall(topic, words, fields));
    EXPECT_OK(reply);
    return reply.value_or(v1::Reply()).publish();
  }

  uint64_t Subscribe(const std::string& glob, const std::string& fields = "") {
    return Send("subscribe { topics: '" + glob + "' " + fields + " }");
  }

  // Hangs up, and returns the field with which to go on.
  std::string Pause(uint64_t call) {
    Send(absl::StrCat("id: ", call, " hang_up {}"));
    return "cursor { " + Spell(replies_[call].back().subscribe().cursor()) + " }";
  }

  // The first bytes of each event, with spaces between them.
  std::string Heard(uint64_t call) {
    std::vector<std::string> words;
    for (const v1::Reply& reply : replies_[call]) {
      for (const v1::EventBatch& batch : reply.subscribe().batches()) {
        for (const v1::Packet& event : batch.events()) words.push_back(event.data().substr(0, 99));
      }
    }
    return absl::StrJoin(words, " ");
  }

  std::string Kept(const std::string& glob) {
    const uint64_t call = Subscribe(glob, kEarliest);
    Pause(call);
    return Heard(call);
  }

  // Fills the window of those who read the topic and do not acknowledge.
  void Flood(const std::string& topic) {
    for (int i = 0; i < 4; ++i) Publish(topic, std::string(2 * kMiB, 'x'));
  }

  void AcknowledgeAll(uint64_t call) {
    Send(absl::StrCat("id: ", call, " acknowledge { position: ",
                      replies_[call].back().subscribe().cursor().position(), " }"));
  }

  void PublishBlob(const std::string& topic, const std::string& name) {
    v1::Call call = PublishCall(topic, "");
    const v1::BlobRef blob = simulation::BlobNamed(name);
    *call.mutable_publish()->add_events()->mutable_blob() = blob;
    EXPECT_THAT(Call(call), FailsWith(kFailedPrecondition, "write it first"));
    store_.blobs[blob.sha256()] = blob;
    core_->OnBlobWritten(blob);
    EXPECT_OK(Call(call));
  }
};

TEST_F(Topics, SendsAPositionThenEventsInOrderAcrossOldAndNewTopics) {
  Publish("a.x", "before");
  const uint64_t now = Subscribe("a.*");
  ASSERT_THAT(replies_[now], SizeIs(1));
  EXPECT_EQ(Heard(now), "");
  StallStore();
  for (const char* topic : {"a.x", "a.y", "b", "a.x"}) Send(PublishCall(topic, topic));
  ResumeStore();
  EXPECT_EQ(Heard(now), "a.x a.y a.x");
  EXPECT_EQ(Kept("*"), "before a.x a.y b a.x");
  EXPECT_EQ(Publish("a.x", "4 5").last_number(), 5);
  EXPECT_EQ(replies_[now].back().subscribe().batches(0).first_number(), 4);
}

TEST_F(Topics, GlobsMatchWholeNamesAndDoNotBlowUp) {
  for (const char* topic : {"a", "ab", "a.b.c", "abc"}) Publish(topic, topic);
  EXPECT_EQ(Kept("a"), "a");
  EXPECT_EQ(Kept("a?"), "ab");
  EXPECT_EQ(Kept("*b*c"), "a.b.c abc");
  EXPECT_EQ(Kept("a**"), "a ab a.b.c abc");
  EXPECT_EQ(Heard(Subscribe("ab*", "topics: '*bc' start: START_EARLIEST")), "ab abc");
  Publish(std::string(kMaxNameBytes, 'z'), "long");
  std::string stars;
  for (int i = 0; i < 100; ++i) stars += "*z";
  EXPECT_EQ(Kept(stars + "y"), "");
  EXPECT_EQ(Kept(stars), "long");
}

TEST_F(Topics, NothingIsToldBeforeItIsDurableUnlessTheTopicOptsOut) {
  Publish("quick", "", "options { durable: false }");
  const uint64_t durable = Subscribe("safe");
  const uint64_t quick = Subscribe("quick");
  StallStore();
  EXPECT_THAT(replies_[Send(PublishCall("safe", "1"))], IsEmpty());
  Publish("quick", "2");
  EXPECT_EQ(Heard(durable), "");
  EXPECT_EQ(Heard(quick), "2");
  ResumeStore();
  EXPECT_EQ(Heard(durable), "1");
}

TEST_F(Topics, ManyCallsOfManyPublishersShareAFewRows) {
  Publish("t", "first");
  const size_t rows = store_.rows.size();
  StallStore();
  for (int i = 0; i < 500; ++i) {
    Send(PublishCall("t", "x", absl::StrCat("first_sequence: 1 publisher: 'p", i, "'")));
  }
  ResumeStore();
  EXPECT_EQ(store_.rows.size(), rows + 4);  // Two commits, each with a page and the marks.
}

TEST_F(Topics, ResumesAcrossARestartWithTopicsMadeMeanwhile) {
  options_.cache_bytes = 0;
  Publish("old", "0 1", "options { max_events: 1 }");
  const uint64_t first = Subscribe("*", kEarliest);
  const std::string cursor = Pause(first);
  Publish("new", "2");
  Publish("old", "3");
  Restart();
  EXPECT_EQ(Heard(first), "1");
  EXPECT_EQ(Heard(Subscribe("*", cursor)), "2 3");
  EXPECT_GT(loads_, 0);
}

TEST_F(Topics, RepeatsAreLeftOutEvenAfterTheirEventsAndARestart) {
  const std::string from = "publisher: 'p' first_sequence: ";
  Publish("t", "a b", from + "1 " + kKeepLatest);
  Publish("t", "other");
  Restart();
  const v1::PublishResponse repeat = Publish("t", "a b", from + "1");
  EXPECT_EQ(repeat.repeats(), 2);
  EXPECT_EQ(repeat.last_number(), 2);
  EXPECT_EQ(Kept("t"), "other");
  EXPECT_EQ(Publish("t", "b c", from + "2").last_number(), 4);
  EXPECT_EQ(Publish("u", "a", from + "1").repeats(), 0);
  Advance(absl::Minutes(11));
  EXPECT_EQ(Publish("t", "a", from + "1").repeats(), 0);
}

TEST_F(Topics, LeavesOutOnePublisherButMovesTheCursor) {
  const uint64_t call = Subscribe("t", "exclude_publisher: 'me'");
  Publish("t", "theirs", "publisher: 'you'");
  const uint64_t position = Publish("t", "mine", "publisher: 'me'").position();
  EXPECT_EQ(Heard(call), "theirs");
  EXPECT_GE(replies_[call].back().subscribe().cursor().position(), position);
}

TEST_F(Topics, RetainsByCountBytesAndAgeAndWhatIsDroppedStaysDropped) {
  Publish("t", "1 2 3 4 5", "options { max_events: 3 }");
  EXPECT_EQ(Kept("t"), "3 4 5");
  Publish("t", "6", "options { max_bytes: 600 }");
  Restart();
  EXPECT_EQ(Kept("t"), "3 4 5 6");
  Advance(absl::Hours(1));
  Publish("t", "7");
  EXPECT_EQ(Kept("t"), "6 7");
  Advance(absl::Hours(23));
  EXPECT_EQ(Kept("t"), "7");
  Publish("t", "8 9", "options { max_bytes: 1 }");
  EXPECT_EQ(Kept("t"), "8 9");
}

TEST_F(Topics, KeepsExactlyTheLatestEventAndItsBlob) {
  Publish("weights", "1 2 3", kKeepLatest);
  EXPECT_EQ(Kept("weights"), "3");
  PublishBlob("weights", "old");
  PublishBlob("weights", "new");
  Restart();
  Advance(100 * kDay);
  ASSERT_THAT(store_.blobs, SizeIs(1));
  EXPECT_EQ(store_.blobs.begin()->first, simulation::BlobNamed("new").sha256());

  Kept("weights");
  Publish("weights", "4");
  Advance(absl::Minutes(4));
  EXPECT_THAT(store_.blobs, SizeIs(1)) << "a subscriber may still be reading it";
  Advance(absl::Minutes(2));
  EXPECT_THAT(store_.blobs, IsEmpty());
}

TEST_F(Topics, AStalledSubscriberHoldsNobodyUpAndIsToldOfItsGap) {
  const uint64_t stalled = Subscribe("t");
  const uint64_t tolerant = Subscribe("t", "allow_gaps: true");
  Flood("t");
  const size_t sent = replies_[stalled].size();
  const uint64_t lively = Subscribe("t");
  for (const char* word : {"1", "2"}) Publish("t", word, "options { max_events: 1 }");
  EXPECT_EQ(Heard(lively), "1 2");
  EXPECT_THAT(replies_[stalled], SizeIs(sent));
  AcknowledgeAll(stalled);
  AcknowledgeAll(tolerant);
  EXPECT_THAT(Ending(stalled), FailsWith(kOutOfRange, "topic `t`"));
  EXPECT_THAT(Heard(tolerant), ::testing::EndsWith("x 2"));
}

TEST_F(Topics, AStalledSubscriberSkipsToTheLatest) {
  Publish("t", "", kKeepLatest);
  const uint64_t call = Subscribe("t");
  Flood("t");
  for (const char* word : {"1", "2", "3"}) Publish("t", word);
  AcknowledgeAll(call);
  EXPECT_THAT(Heard(call), ::testing::EndsWith("x 3"));
}

TEST_F(Topics, ARestartLosesAVolatileTopicButNotItsNumbers) {
  const uint64_t call = Subscribe("t");
  const uint64_t last = Publish("t", "1 2", "options { durable: false }").last_number();
  const std::string cursor = Pause(call);
  Restart();
  EXPECT_GT(Publish("t", "3").last_number(), last);
  EXPECT_THAT(Ending(Subscribe("t", cursor)), FailsWith(kOutOfRange, "topic `t`"));
  EXPECT_EQ(Kept("t"), "3");
}

TEST_F(Topics, DeletionDisturbsOnlyThoseWhoAreBehind) {
  const uint64_t abreast = Subscribe("t");
  const std::string behind = Pause(Subscribe("t"));
  Publish("t", "1 2");
  EXPECT_OK(Call("delete_topic { topic: 't' }"));
  EXPECT_THAT(Call("delete_topic { topic: 't' }"), FailsWith(kNotFound, "no topic `t`"));
  EXPECT_THAT(Call("list_topics {}").value().list_topics().topics(), IsEmpty());
  EXPECT_EQ(Publish("t", "3").last_number(), 3);
  EXPECT_EQ(Heard(abreast), "1 2 3");
  Restart();
  EXPECT_THAT(Ending(Subscribe("t", behind)), FailsWith(kOutOfRange, "topic `t`"));
}

TEST_F(Topics, AnUnusedTopicGoesAndOnlyOldCursorsLapse) {
  const size_t rows = store_.rows.size();
  const std::string old = Pause(Subscribe("*"));
  const uint64_t idle = Subscribe("quiet");
  Publish("t", "1 2", "publisher: 'p' first_sequence: 1");
  Advance(8 * kDay + absl::Minutes(1));
  EXPECT_THAT(store_.rows, SizeIs(rows));
  const std::string fresh = Pause(idle);
  Restart();
  EXPECT_THAT(Ending(Subscribe("*", old)), FailsWith(kOutOfRange, "lapsed"));
  EXPECT_OK(Ending(Subscribe("quiet", fresh)));
  EXPECT_EQ(Publish("t", "3").last_number(), 3);
}

TEST_F(Topics, ACursorOfAnotherStoreIsRefused) {
  const std::string cursor = Pause(Subscribe("t"));
  Advance(absl::Hours(2));
  store_ = {};
  Restart();
  Publish("t", "1");
  EXPECT_THAT(Ending(Subscribe("t", cursor)), FailsWith(kOutOfRange, "another coordinator"));
  EXPECT_THAT(Ending(Subscribe("t", "cursor { position: 9000000000000000000 }")),
              FailsWith(kOutOfRange, "another coordinator"));
}

TEST_F(Topics, TellsOfWorkersAndInTheCommitOfItsLastResultOfAGroup) {
  FakeWorker& worker = Join(R"(name: 'a"b')");
  const uint64_t id = Submit("g", 1);
  Succeed(worker);
  Restart();
  const std::string finished =
      absl::StrCat(R"({"name":"g","id":)", id, R"(,"succeeded":1,"failed":0,"cancelled":0})");
  EXPECT_EQ(Kept("towline.*"), R"({"name":"a\"b"} )" + finished);

  const uint64_t left = Subscribe("towline.worker.left");
  Disconnect(Join("name: 'w'"));
  Advance(absl::Seconds(1));
  EXPECT_EQ(Heard(left), R"({"name":"w"})");
}

TEST_F(Topics, ListsByPages) {
  Publish("a", "1 2 3", "options { max_events: 2 }");
  Publish("b", "");
  const v1::ListTopicsResponse first = Call("list_topics { page_size: 1 }").value().list_topics();
  ASSERT_THAT(first.topics(), SizeIs(1));
  EXPECT_EQ(first.topics(0).first_number(), 2);
  EXPECT_EQ(first.topics(0).next_number(), 4);
  const v1::Reply next =
      Call("list_topics { page_token: '" + first.next_page_token() + "' }").value();
  EXPECT_EQ(next.list_topics().topics(0).options().max_bytes(), 64 * kMiB);
}

TEST_F(Topics, DamageIsReportedAndAMissingPageStopsRecovery) {
  Publish("t", "1");
  const core::RowId page = store_.rows.rbegin()->first;
  Publish("t", "2");
  store_.rows.rbegin()->second.page = std::make_shared<std::string>("damaged");
  Restart();
  const uint64_t call = Subscribe("t", kEarliest);
  EXPECT_EQ(Heard(call), "1");
  EXPECT_THAT(Ending(call), FailsWith(kDataLoss, "delete its topic"));
  store_.rows.erase(page);
  EXPECT_THAT(store_.Recover(options_, absl::UnixEpoch()), FailsWith(kDataLoss, "does not fit"));
}

TEST_F(Topics, RefusesBadInputAndWhatIsOverALimit) {
  for (const auto& [call, cause] : std::vector<std::pair<std::string, std::string>>{
           {"publish {}", "the topic is empty"},
           {"publish { topic: 'a*' }", "`a*` may have only"},
           {"publish { topic: 'towline.x' }", "reserved"},
           {"delete_topic { topic: 'towline.worker.left' }", "reserved"},
           {"publish { topic: 't' first_sequence: 1 }", "needs `publisher`"},
           {"publish { topic: 't' options { max_age {} } }", "is zero"},
           {"publish { topic: 't' options { keep_latest: true max_events: 2 } }", "excludes"},
           {"subscribe {}", "`topics` is empty"},
           {"subscribe { topics: '[ab]' }", "the glob `[ab]`"},
           {"subscribe { topics: 't' start: 7 }", "`start`"}}) {
    EXPECT_THAT(Call(call), FailsWith(kInvalidArgument, cause)) << call;
  }
  EXPECT_THAT(Call(PublishCall("t", "ok " + std::string(kMaxPacketBytes, 'x'))),
              FailsWith(kResourceExhausted, "as a blob"));
  EXPECT_EQ(Kept("*"), "");

  options_.max_topics = options_.max_publishers = options_.max_watches = 1;
  Restart();
  Publish("t", "1", "publisher: 'p' first_sequence: 1");
  EXPECT_THAT(Call(PublishCall("u", "1")), FailsWith(kResourceExhausted, "2 topics"));
  EXPECT_THAT(Call(PublishCall("t", "1", "publisher: 'q' first_sequence: 1")),
              FailsWith(kResourceExhausted, "2 publishers"));
  EXPECT_OK(Ending(Subscribe("t")));
  EXPECT_THAT(Ending(Subscribe("t")), FailsWith(kResourceExhausted, "2 pairs"));
  EXPECT_OK(Call("delete_topic { topic: 't' }"));
  Publish("u", "1");
}

}  // namespace
}  // namespace towline::testing
