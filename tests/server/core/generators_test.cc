// Tasks that yield into a queue.

#include <string>

#include "absl/strings/str_cat.h"
#include "tests/server/core/queue_rig.h"

namespace towline::testing {
namespace {

using enum absl::StatusCode;
using ::testing::ElementsAre;

class Generators : public QueueRig {
 protected:
  uint64_t Yield(uint64_t group, int index, const std::string& items) {
    return Put("q", items,
               absl::StrCat("first_sequence: 1 task { group_id: ", group, " index: ", index, " }"));
  }
};

TEST_F(Generators, EachEndsOnlyItselfAndALostOneEndsWithAnError) {
  Open("q", "writers: 2");
  const uint64_t group = Submit("g", 2, "options { yield_to { queue: 'q' } }");
  FakeWorker& lost = Join();
  FakeWorker& sound = Join();
  EXPECT_EQ(lost.held.at(0).batch.yield_to().queue(), "q");
  Yield(group, 0, "a");
  Disconnect(lost);
  EXPECT_THAT(Ending(Yield(group, 0, "ab")), FailsWith(kFailedPrecondition, "has ended"));
  Yield(group, 1, "c");
  EXPECT_FALSE(Describe("q").closed());
  Succeed(sound);
  Restart();
  const uint64_t get = Ask("q", "");
  EXPECT_EQ(ItemsOf(get), "a!c");
  EXPECT_TRUE(replies_[get][0].get().closed());
  EXPECT_THAT(replies_[get][0].get().batches(1).failure().message(),
              ::testing::HasSubstr("not deterministic"));
}

TEST_F(Generators, ADeterministicOneRunsAgainAndRepeatsNothing) {
  Open("q", "writers: 1");
  const uint64_t group = Submit("g", 1, "options { yield_to { queue: 'q' deterministic: true } }");
  FakeWorker& lost = Join();
  Yield(group, 0, "ab");
  Disconnect(lost);
  Restart();
  Advance(absl::Hours(24));
  FakeWorker& next = Join();
  Yield(group, 0, "abc");
  Succeed(next);
  EXPECT_EQ(Get("q"), "abc");
  EXPECT_TRUE(Describe("q").closed());
}

TEST_F(Generators, ReleasingTheirGroupEndsTheStreamWithAnError) {
  Open("q", "writers: 1");
  Submit("g", 1, "options { yield_to { queue: 'q' } }");
  const uint64_t get = Ask("q", "");
  EXPECT_OK(Call("release { group { name: 'g' } }"));
  EXPECT_EQ(ItemsOf(get), "!");
}

TEST_F(Generators, ThoseCancelledTogetherMakeOneItemAndCannotBeRetried) {
  Open("q");
  Submit("g", 100, "options { yield_to { queue: 'q' } }");
  EXPECT_OK(Call("cancel { group { name: 'g' } }"));
  EXPECT_EQ(Get("q"), "!");
  EXPECT_THAT(Call("retry { group { name: 'g' } }"), FailsWith(kFailedPrecondition, "a generator"));
}

TEST_F(Generators, LeaveALaterQueueOfTheSameNameAlone) {
  Open("q", "writers: 1");
  const uint64_t group = Submit("g", 1, "options { yield_to { queue: 'q' } }");
  EXPECT_OK(Call("delete_queue { queue: 'q' }"));
  Open("q", "writers: 1");
  EXPECT_THAT(Ending(Yield(group, 0, "a")), FailsWith(kFailedPrecondition, "does not yield"));
  EXPECT_OK(Call("release { group { name: 'g' } }"));
  EXPECT_EQ(Get("q"), "");
  EXPECT_FALSE(Describe("q").closed());
}

TEST_F(Generators, NeedAQueueThatCannotOutliveThem) {
  const std::string submit =
      "submit { group { name: 'g' } handler: 'work' inputs {} options { yield_to { queue: 'q' } ";
  EXPECT_THAT(Call(submit + "} }"), FailsWith(kNotFound, "no queue `q`"));
  Open("q");
  EXPECT_THAT(Call(submit + "} group_options { durable: false } }"),
              FailsWith(kFailedPrecondition, "must be durable too"));
  EXPECT_THAT(Call(submit + "retries: 1 } }"), FailsWith(kInvalidArgument, "`deterministic`"));
  EXPECT_THAT(Ending(Yield(Submit("plain", 1), 0, "a")),
              FailsWith(kFailedPrecondition, "does not yield"));
  EXPECT_THAT(Call("list_groups {}").value().list_groups().groups(), ElementsAre(::testing::_));
}

}  // namespace
}  // namespace towline::testing
