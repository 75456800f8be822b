#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "tests/server/core/queue_rig.h"

namespace towline::testing {
namespace {

using enum absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::SizeIs;

using Queues = QueueRig;

TEST_F(Queues, AnItemIsSeenAndAcknowledgedOnlyOnceItIsDurable) {
  Open("q");
  const uint64_t get = Ask("q", "");
  StallStore();
  const uint64_t put = Put("q", "ab");
  EXPECT_FALSE(Answered(put) || Answered(get));
  ResumeStore();
  EXPECT_TRUE(Answered(put));
  EXPECT_EQ(ItemsOf(get), "ab");

  StallStore();
  EXPECT_FALSE(Answered(Send("ack { queue: 'q' items " + Range("q", 0, 2) + " }")));
  Restart();
  EXPECT_EQ(Get("q"), "ab");
  Ack("q", 0, 1);
  Restart();
  EXPECT_EQ(Get("q"), "b");
}

TEST_F(Queues, ALapsedLeaseRedeliversAheadOfLaterItems) {
  Open("q");
  Put("q", "ab");
  EXPECT_EQ(Get("q"), "ab");
  Put("q", "c");
  Ack("q", 0, 1);
  Lapse();
  const uint64_t get = Ask("q", "");
  EXPECT_EQ(ItemsOf(get), "bc");
  EXPECT_EQ(replies_[get][0].get().batches(0).losses(), 1);
}

TEST_F(Queues, HoldKeepsALeaseClaimsItemsAndTakesOver) {
  Open("q");
  Put("q", "abc");
  const uint64_t first = Hold("q", Who("c"));
  EXPECT_EQ(Get("q", Who("c")), "abc");
  Advance(absl::Hours(1));
  EXPECT_EQ(Get("q"), "");
  EXPECT_THAT(Ending(Ask("q", Who("c", 2))), FailsWith(kAborted, "another process"));

  const uint64_t open_get = Ask("q", Who("c"));
  Hold("q", Who("c") + "items " + Range("q", 1, 1));
  EXPECT_THAT(Ending(first), FailsWith(kAborted, "another Hold"));
  EXPECT_EQ(ItemsOf(open_get), "");
  EXPECT_EQ(Get("q", Who("c")), "ac");

  Restart();
  const uint64_t second = Hold("q", Who("c") + "items " + Range("q", 0, 2));
  EXPECT_EQ(Get("q", Who("c")), "c");
  Hold("q", Who("c", 2));
  EXPECT_THAT(Ending(second), FailsWith(kAborted, "another process"));
  EXPECT_THAT(Ending(Hold("q", Who("c"))), FailsWith(kAborted, "another process"));
  EXPECT_EQ(Get("q", Who("c", 2)), "abc");
}

TEST_F(Queues, ReturnedItemsCostNoLoss) {
  Open("q", "max_losses: 1");
  Put("q", "a");
  for (int i = 0; i < 3; ++i) {
    EXPECT_EQ(Get("q", Who("c")), "a");
    EXPECT_OK(Call("ack { queue: 'q' " + Who("c") + " returned " + Range("q", 0, 1) + " }"));
  }
  EXPECT_EQ(Describe("q").dead(), 0);
  EXPECT_EQ(Describe("q").consumers(), 0);
}

TEST_F(Queues, AFullQueueKeepsProducersWaitingInTurn) {
  Open("q", "max_items: 3");
  EXPECT_EQ(replies_[Put("q", "ab")][0].put().room_items(), 1);
  const uint64_t large = Put("q", "cd");
  const uint64_t small = Put("q", "e");
  const uint64_t impatient = Put("q", "x", "wait { seconds: 1 }");
  Advance(absl::Seconds(1));
  EXPECT_THAT(Ending(impatient), FailsWith(kDeadlineExceeded, "queue `q` is full"));
  EXPECT_FALSE(Answered(large) || Answered(small));
  EXPECT_EQ(Describe("q").blocked_puts(), 2);
  EXPECT_EQ(Get("q"), "ab");
  EXPECT_TRUE(Answered(large) && Answered(small));
  EXPECT_EQ(Get("q"), "cde");
  EXPECT_THAT(Ending(Put("q", "wxyz")), FailsWith(kResourceExhausted, "over the limit of 3"));
}

TEST_F(Queues, BytesBoundAQueueButOneItemAlwaysFits) {
  Open("q", "max_bytes: 2");
  EXPECT_TRUE(Answered(Put("q", "a")));
  const uint64_t second = Put("q", "b");
  EXPECT_FALSE(Answered(second));
  EXPECT_EQ(Get("q"), "a");
  EXPECT_TRUE(Answered(second));
}

TEST_F(Queues, DropOldestSparesWhatIsLeased) {
  Open("q", "max_items: 2 drop_oldest: true");
  Put("q", "a");
  EXPECT_EQ(Get("q"), "a");
  Put("q", "bcde");
  Restart();
  EXPECT_EQ(Get("q"), "ade");
  EXPECT_EQ(Describe("q").dropped(), 2);
}

TEST_F(Queues, ARepeatedPutAddsNothingEvenAfterARestart) {
  Open("q");
  Put("q", "ab", "producer: 'p' first_sequence: 1");
  Get("q");
  Ack("q", 0, 2);
  Restart();
  Advance(absl::Hours(1));
  EXPECT_EQ(replies_[Put("q", "bc", "producer: 'p' first_sequence: 2")][0].put().repeats(), 1);
  EXPECT_EQ(Get("q"), "c");
  EXPECT_EQ(Describe("q").put(), 3);
}

TEST_F(Queues, OnlyTheLatestProducersAreRememberedForLong) {
  Open("q");
  const size_t rows = store_.rows.size();
  for (int i = 0; i < 100; ++i)
    Put("q", "a", absl::StrCat("first_sequence: 1 producer: '", i, "'"));
  Ack("q", 0, 100);
  EXPECT_EQ(store_.rows.size(), rows + 100);
  Advance(absl::Minutes(11));
  EXPECT_EQ(store_.rows.size(), rows + 64);
}

TEST_F(Queues, AnExchangeIsAllOrNothingAndOnlyTheFirstCounts) {
  Open("in");
  Open("out", "max_items: 1");
  Open("side");
  Put("in", "a");
  Put("out", "z");
  const auto exchange = [&](const std::string& producer) {
    const std::string sequence = "first_sequence: 1 producer: '" + producer + "'";
    return Send("exchange { acks { queue: 'in' items " + Range("in", 0, 1) + " } puts " +
                PutOf("side", "A", sequence) + " puts " + PutOf("out", "A", sequence) + " }");
  };
  const uint64_t first = exchange("one");
  const uint64_t rival = exchange("two");
  EXPECT_TRUE(Answered(Put("side", "s")));
  EXPECT_EQ(Describe("in").waiting(), 1);
  EXPECT_EQ(Get("out"), "z");
  EXPECT_TRUE(replies_[first].at(0).has_exchange());
  EXPECT_EQ(Get("out"), "A");
  EXPECT_THAT(Ending(rival), FailsWith(kAborted, "queue `in` is gone already"));
  Restart();
  EXPECT_EQ(replies_[exchange("one")].at(0).exchange().acks(0).stale(), 1);
  EXPECT_EQ(Get("in") + Get("side") + Get("out"), "sAzA");
}

TEST_F(Queues, AnItemThatKillsItsConsumersIsIsolatedAndThenBuried) {
  options_.cache_bytes = 0;
  Restart();
  Open("q", "max_losses: 3");
  Put("q", "aXb");
  for (int i = 0; i < 2; ++i, Lapse()) EXPECT_EQ(Get("q"), "aXb");
  Restart();
  EXPECT_EQ(Get("q"), "a");
  Ack("q", 0, 1);
  EXPECT_EQ(Get("q"), "X");
  Lapse();
  EXPECT_EQ(Get("q.dead"), "X");
  EXPECT_EQ(Get("q"), "b");
  EXPECT_EQ(Describe("q").dead(), 1);
}

TEST_F(Queues, NothingOvertakesADeadLetterThatACrashCouldBringBack) {
  Open("q", "max_losses: 1");
  Put("q", "Xb");
  EXPECT_EQ(Get("q"), "X");
  StallStore();
  Lapse();
  const uint64_t get = Ask("q", "");
  EXPECT_FALSE(Answered(get));
  ResumeStore();
  EXPECT_EQ(ItemsOf(get), "b");
}

TEST_F(Queues, NorWhatADeadConsumerHasAcknowledged) {
  Open("q");
  Put("q", "abc");
  Hold("q", Who("c") + "items " + Range("q", 0, 1));
  for (int place = 0; place < 2; ++place) {
    StallStore();
    Send("ack { queue: 'q' items " + Range("q", place, 1) + " }");
    Hold("q", Who("c", 2));
    const uint64_t get = Ask("q", Who("c", 2));
    EXPECT_FALSE(Answered(get));
    ResumeStore();
    EXPECT_EQ(ItemsOf(get), place == 0 ? "bc" : "c");
    Hold("q", Who("c", 2));
  }
}

TEST_F(Queues, AnItemStaysWhileTheDeadLetterQueueIsFull) {
  Open("grave", "max_items: 1");
  Open("q", "max_losses: 1 dead_letter_queue: 'grave'");
  Put("grave", "g");
  Put("q", "X");
  EXPECT_EQ(Get("q"), "X");
  Lapse();
  EXPECT_EQ(Get("grave") + Get("q"), "gX");
  Ack("grave", 0, 1);
  Lapse();
  EXPECT_EQ(Get("grave") + Get("q"), "X");
}

TEST_F(Queues, AClosedQueueDrainsAndEndsOnlyWhenNothingCanComeBack) {
  Open("q", "writers: 2 max_items: 1");
  Put("q", "a");
  const uint64_t blocked = Put("q", "b");
  Close("q", "writer: 'one' failure { message: 'broken' }");
  Close("q", "writer: 'one' failure { message: 'broken' }");
  Restart();
  EXPECT_FALSE(Describe("q").closed() || Answered(blocked));
  const uint64_t late = Put("q", "c");
  Close("q", "writer: 'two'");
  EXPECT_THAT(Ending(late), FailsWith(kFailedPrecondition, "is closed"));

  EXPECT_EQ(Get("q", Who("holder")), "a!");
  const v1::GetResponse holder = replies_[Ask("q", Who("holder"))].at(0).get();
  EXPECT_TRUE(holder.closed() && !holder.ended());
  const uint64_t other = Ask("q", "");
  EXPECT_FALSE(Answered(other));
  Ack("q", 0, 2);
  EXPECT_TRUE(replies_[other].at(0).get().ended());

  EXPECT_OK(Call("open_queue { queue: 'q' reopen: true }"));
  Put("q", "d");
  Close("q", "discard: true");
  EXPECT_TRUE(replies_[Ask("q", "")].at(0).get().ended());
}

TEST_F(Queues, ARepeatedDiscardSparesWhatCameSince) {
  Open("q", "writers: 2");
  for (const std::string writer : {"one", "two"}) {
    const std::string close = "discard: true failure {} writer: '" + writer + "'";
    Put("q", "a");
    Close("q", close);
    Put("q", "b");
    Close("q", close);
    EXPECT_EQ(Get("q"), writer == "one" ? "!b" : "!");
  }
}

TEST_F(Queues, EachOfManyWaitingGetsIsServedInTurn) {
  Open("q");
  std::vector<uint64_t> gets(4);
  for (uint64_t& get : gets) get = Send("get { queue: 'q' }");
  Put("q", "abc");
  EXPECT_EQ(ItemsOf(gets[0]) + ItemsOf(gets[1]) + ItemsOf(gets[2]) + ItemsOf(gets[3]),
            "abc(waits)");
}

TEST_F(Queues, DeletionAndExpiryEndCallsAndGiveBackRowsAndBlobs) {
  const size_t rows = store_.rows.size();
  Open("q", "max_items: 1 keep { seconds: 3600 }");
  auto put = Parse<v1::Call>("put { queue: 'q' producer: 'p' first_sequence: 1 }");
  const v1::BlobRef blob = simulation::BlobNamed("large");
  *put.mutable_put()->add_items()->mutable_blob() = store_.blobs[blob.sha256()] = blob;
  core_->OnBlobWritten(blob);
  Put("q", "a");
  put.mutable_put()->mutable_wait()->set_seconds(1200);
  Send(put);
  Advance(absl::Minutes(21));
  const uint64_t blocked = Send(put);
  Advance(absl::Minutes(10));
  EXPECT_EQ(Get("q"), "a");
  EXPECT_TRUE(replies_[blocked].at(0).has_put());
  const uint64_t hold = Hold("q", Who("c"));
  Advance(absl::Hours(5));
  EXPECT_THAT(store_.blobs, SizeIs(1));
  Send(absl::StrCat("id: ", hold, " hang_up {}"));
  Advance(absl::Hours(1));
  EXPECT_THAT(Ending(Put("q", "b")), FailsWith(kNotFound, "no queue `q`"));
  EXPECT_EQ(store_.rows.size(), rows);
  EXPECT_THAT(store_.blobs, IsEmpty());

  const uint64_t old_id = first_["q"];
  Open("q");
  const uint64_t get = Ask("q", "");
  EXPECT_THAT(Call(absl::StrCat("delete_queue { queue: 'q' id: ", old_id, " }")),
              FailsWith(kNotFound, "another id"));
  EXPECT_OK(Call("delete_queue { queue: 'q' }"));
  EXPECT_THAT(Ending(get), FailsWith(kNotFound, "was deleted"));
}

TEST_F(Queues, OneThatIsNotDurableNeedsNoDisk) {
  Open("q", "durable: false");
  StallStore();
  Put("q", "a");
  EXPECT_EQ(Get("q"), "a");
  Restart();
  EXPECT_THAT(Call("list_queues {}").value().list_queues().queues(), IsEmpty());
}

TEST_F(Queues, ADamagedPageNamesItsItemsAndCanBePassedOver) {
  Open("q");
  Put("q", "ab");
  store_.rows.rbegin()->second.page = std::make_shared<const std::string>("junk");
  Put("q", "c");
  Restart();
  EXPECT_THAT(Ending(Ask("q", "")), FailsWith(kDataLoss, absl::StrCat("items ", first_["q"])));
  Ack("q", 0, 2);
  EXPECT_EQ(Get("q"), "c");
}

TEST_F(Queues, RefusesBadInputAndWhatIsOverALimit) {
  EXPECT_THAT(Call("open_queue { queue: 'a b' }"), FailsWith(kInvalidArgument, "only ASCII"));
  EXPECT_THAT(Call("open_queue { queue: 'q' options { dead_letter_queue: 'q' } }"),
              FailsWith(kInvalidArgument, "its own"));
  Open("q", "max_items: 100000");
  EXPECT_THAT(Ending(Put("q", "a", "first_sequence: 1")),
              FailsWith(kInvalidArgument, "`producer`"));
  EXPECT_THAT(Ending(Hold("q", "")), FailsWith(kInvalidArgument, "`consumer.name`"));
  EXPECT_THAT(Call("ack { queue: 'q' items { count: 65537 } }"),
              FailsWith(kResourceExhausted, "limit of 65536"));
  EXPECT_THAT(Call("exchange { puts { queue: 'q' } puts { queue: 'q' } }"),
              FailsWith(kInvalidArgument, "twice"));

  auto put = Parse<v1::Call>("put { queue: 'q' }");
  for (size_t i = 0; i < kMaxLeasedItems; ++i) put.mutable_put()->add_items();
  EXPECT_OK(Call(put));
  Put("q", "a");
  Hold("q", Who("c") + "items " + Range("q", 0, kMaxLeasedItems));
  EXPECT_THAT(Ending(Ask("q", Who("c"))), FailsWith(kResourceExhausted, "acknowledge some"));

  options_.max_queues = 1;
  Restart();
  EXPECT_THAT(Call("open_queue { queue: 'r' }"), FailsWith(kResourceExhausted, "queues"));
}

}  // namespace
}  // namespace towline::testing
