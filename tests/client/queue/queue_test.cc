// What holds for every queue.

#include <algorithm>
#include <random>
#include <thread>

#include "tests/client/queue/homes.h"

namespace towline::testing {
namespace {

using Queues = HomeTest;
TOWLINE_TEST_IN_BOTH_HOMES(Queues);

Item Next(Consumer& consumer) { return consumer.Get().value().value(); }

TEST_P(Queues, PutGetAck) {
  const Queue queue = Open("q");
  Packet packet = ToPacket("hello");
  packet.set_type("text/plain");
  (*packet.mutable_metadata())["from"] = "test";
  packet.mutable_timestamp()->set_seconds(7);
  ASSERT_OK(queue.Put(packet));

  Consumer consumer = queue.NewConsumer();
  const Item item = Next(consumer);
  EXPECT_EQ(item.packet->SerializeAsString(), packet.SerializeAsString());
  EXPECT_EQ(item.As<std::string>().value(), "hello");
  EXPECT_THAT(item.As<int>(), FailsWith(Code::kInvalidArgument, "integer"));
  EXPECT_EQ(InfoOf(queue).leased(), 1);
  ASSERT_OK(consumer.Ack(item));
  ASSERT_OK(consumer.Ack(item));
  ASSERT_OK(consumer.Flush());
  EXPECT_EQ(InfoOf(queue).leased() + InfoOf(queue).waiting(), 0);
}

TEST_P(Queues, BadArgumentsAreRefused) {
  const Queue queue = Open("q");
  EXPECT_THAT(queue.Put({}), FailsWith(Code::kInvalidArgument, "no packet"));
  EXPECT_THAT(queue.NewConsumer().GetBatch(0), FailsWith(Code::kInvalidArgument, "max_items"));
  EXPECT_THAT(queue.NewProducer({.first_sequence = 0}).Put(1),
              FailsWith(Code::kInvalidArgument, "first_sequence"));
  EXPECT_THAT(queue.PutBatch(std::vector<SharedPacket>(kMaxItemsPerCall + 1, 1)),
              FailsWith(Code::kResourceExhausted, "65536"));
  EXPECT_EQ(InfoOf(queue).put(), 0);
}

TEST_P(Queues, AFullQueueBlocksUntilAnItemIsTaken) {
  const Queue queue = Open("q", {.max_items = 2});
  Fill(queue, {0, 1});
  EXPECT_THAT(queue.Put(9, Soon()), FailsWith(Code::kDeadlineExceeded, "`q`"));
  EXPECT_THAT(queue.Put(9, absl::InfinitePast()), FailsWith(Code::kDeadlineExceeded, "`q`"));
  auto put = InBackground([&] { return queue.Put(2); });
  ASSERT_TRUE(EventuallyBlocksAPut(queue));
  {
    Consumer consumer = queue.NewConsumer();
    Next(consumer);
    EXPECT_OK(put.get());
  }
  EXPECT_EQ(CloseAndDrain(queue), (Ints{0, 1, 2}));
}

TEST_P(Queues, BytesAreBoundedButOneItemAlwaysFits) {
  const Queue queue = Open("q", {.max_bytes = 100});
  ASSERT_OK(queue.Put(std::string(500, 'x')));
  EXPECT_THAT(queue.Put("x", Soon()), FailsWith(Code::kDeadlineExceeded, ""));
  Consumer consumer = queue.NewConsumer();
  Next(consumer);
  ASSERT_OK(queue.PutBatch({std::string(48, 'x'), std::string(48, 'x')}));
  EXPECT_EQ(InfoOf(queue).waiting_bytes(), 100);
  EXPECT_THAT(queue.Put("x", Soon()), FailsWith(Code::kDeadlineExceeded, ""));
}

TEST_P(Queues, ABatchIsPutWholeOrNotAtAll) {
  const Queue queue = Open("q", {.max_items = 3});
  EXPECT_THAT(queue.PutBatch({1, 2, 3, 4}), FailsWith(Code::kResourceExhausted, "3"));
  Fill(queue, {0, 1});
  EXPECT_THAT(queue.PutBatch({8, 9}, Soon()), FailsWith(Code::kDeadlineExceeded, ""));
  EXPECT_OK(queue.PutBatch({}));
  EXPECT_EQ(CloseAndDrain(queue), (Ints{0, 1}));
}

TEST_P(Queues, DropOldestNeverBlocks) {
  const Queue queue = Open("q", {.max_items = 3, .drop_oldest = true});
  Producer producer = queue.NewProducer();
  for (int i = 0; i < 10; ++i) ASSERT_OK(producer.Put(i));
  ASSERT_OK(producer.Flush());
  Fill(queue, {10, 11, 12, 13});
  EXPECT_EQ(InfoOf(queue).dropped(), 11);
  EXPECT_EQ(CloseAndDrain(queue), (Ints{11, 12, 13}));
}

TEST_P(Queues, AProducerRunsAtMostOneItemAheadOfAFullQueue) {
  const Queue queue = Open("q", {.max_items = 5});
  Producer producer = queue.NewProducer();
  std::atomic<int> put = 0;
  auto producing = InBackground([&] {
    for (; put < 100; ++put) TOWLINE_RETURN_IF_ERROR(producer.Put(put.load()));
    return producer.Finish();
  });
  ASSERT_TRUE(Eventually([&] { return put >= 5 && InfoOf(queue).blocked_puts() > 0; }));
  EXPECT_EQ(InfoOf(queue).waiting(), 5);
  EXPECT_LE(put, 6);
  EXPECT_EQ(Drain(queue), Numbers(100));
  EXPECT_OK(producing.get());
}

TEST_P(Queues, AProducerThatIsRunAgainRepeatsNothing) {
  const Queue queue = Open("q");
  for (const int count : {3, 2, 6}) {
    Producer producer = queue.NewProducer({.name = "again"});
    for (int i = 0; i < count; ++i) ASSERT_OK(producer.Put(i));
  }  // Its destructor flushes.
  EXPECT_EQ(CloseAndDrain(queue), Numbers(6));
}

TEST_P(Queues, GetHonoursItsDeadlineAndThenHoardsNothing) {
  const Queue queue = Open("q");
  Consumer first = queue.NewConsumer();
  EXPECT_THAT(first.Get(Soon()), FailsWith(Code::kDeadlineExceeded, "no item of queue `q`"));
  Fill(queue, {0, 1});
  Consumer second = queue.NewConsumer();
  EXPECT_EQ(Next(second).As<int>().value(), 0);
  EXPECT_EQ(first.Get(absl::InfinitePast()).value()->As<int>().value(), 1);
}

TEST_P(Queues, CancelEndsBlockedCalls) {
  const Queue full = Open("full", {.max_items = 1});
  const Queue empty = Open("empty");
  Fill(full, {0});
  Producer producer = full.NewProducer();
  Consumer consumer = empty.NewConsumer();
  auto get = InBackground([&] { return consumer.Get().status(); });
  auto put =
      InBackground([&] { return producer.Put(1).ok() ? producer.Put(2) : producer.Flush(); });
  ASSERT_TRUE(EventuallyBlocksAPut(full));
  producer.Cancel();
  consumer.Cancel();
  EXPECT_THAT(put.get(), FailsWith(Code::kCancelled, "full"));
  EXPECT_THAT(get.get(), FailsWith(Code::kCancelled, "empty"));
  Fill(empty, {5});
  EXPECT_THAT(consumer.Get(), FailsWith(Code::kCancelled, ""));
  EXPECT_EQ(CloseAndDrain(empty), Ints{5});
}

TEST_P(Queues, ItemsThatAreGivenBackKeepTheirPlaces) {
  const Queue queue = Open("q");
  Fill(queue, Numbers(6));
  {
    Consumer consumer = queue.NewConsumer();
    const std::vector<Item> items = consumer.GetBatch(4).value();
    ASSERT_EQ(ValuesOf(items), Numbers(4));
    ASSERT_OK(consumer.GiveBack(items[2]));
    ASSERT_OK(consumer.GiveBack(items[0]));
    ASSERT_OK(consumer.Ack(items[1]));
    const Item again = Next(consumer);
    EXPECT_EQ(again.number, items[0].number);
    EXPECT_EQ(again.losses, 0);
  }  // Its destructor gives back 0 and 3.
  EXPECT_EQ(CloseAndDrain(queue), (Ints{0, 2, 3, 4, 5}));
}

TEST_P(Queues, AClosedQueueDrainsAndThenEnds) {
  const Queue queue = Open("q", {.max_items = 2});
  Fill(queue, {0, 1});
  auto put = InBackground([&] { return queue.Put(2); });
  ASSERT_TRUE(EventuallyBlocksAPut(queue));
  ASSERT_OK(queue.Close());
  ASSERT_OK(queue.Close());
  EXPECT_THAT(put.get(), FailsWith(Code::kFailedPrecondition, "closed"));
  Producer producer = queue.NewProducer();
  absl::Status refusal = producer.Put(3);
  refusal.Update(producer.Flush());
  EXPECT_THAT(refusal, FailsWith(Code::kFailedPrecondition, "closed"));

  // The holder is told at once. Another waits, since what is held can still come back.
  Consumer holder = queue.NewConsumer();
  const std::vector<Item> items = holder.GetBatch(5).value();
  EXPECT_FALSE(holder.Get().value().has_value());
  EXPECT_THAT(queue.NewConsumer().Get(Soon()), FailsWith(Code::kDeadlineExceeded, "no item"));
  auto other = InBackground([&] { return Drain(queue); });
  ASSERT_OK(holder.GiveBack(items[1]));
  ASSERT_OK(holder.Ack(items[0]));
  EXPECT_EQ(other.get(), Ints{1});

  ASSERT_OK(queue.Reopen());
  Fill(queue, {7});
  EXPECT_EQ(Next(holder).As<int>().value(), 7);
}

TEST_P(Queues, ItClosesWhenItsWritersHaveFinishedAndTellsOfFailures) {
  const Queue queue = Open("q", {.max_items = 1, .writers = 2});
  Producer first = queue.NewProducer();
  ASSERT_OK(first.Put(1));
  ASSERT_OK(first.Finish());
  ASSERT_OK(first.Finish());
  EXPECT_FALSE(InfoOf(queue).closed());
  v1::Failure failure;
  failure.set_message("the disk is gone");
  failure.set_stack_trace("at Read");
  ASSERT_OK(queue.Close({.writer = "second", .failure = failure}));

  const std::vector<Item> items = DrainItems(queue);
  ASSERT_EQ(items.size(), 2);
  EXPECT_THAT(items[1].As<int>(), FailsWith(Code::kUnknown, "the disk is gone"));
  EXPECT_EQ(items[1].failure->stack_trace(), "at Read");
  ASSERT_OK(queue.Reopen());
  EXPECT_EQ(InfoOf(queue).finished_writers(), 0);
}

TEST_P(Queues, DiscardAndDeleteDropEverything) {
  const Queue queue = Open("q");
  Fill(queue, Numbers(3));
  Consumer consumer = queue.NewConsumer();
  Next(consumer);
  ASSERT_OK(queue.Close({.discard = true}));
  EXPECT_EQ(InfoOf(queue).dropped(), 3);
  EXPECT_FALSE(consumer.Get().value().has_value());

  ASSERT_OK(queue.Reopen());
  auto get = InBackground([&] { return consumer.Get().status(); });
  ASSERT_OK(queue.Delete());
  for (const absl::Status& status :
       {get.get(), queue.Put(1), queue.Close(), queue.Reopen(), queue.Info().status()}) {
    EXPECT_THAT(status, FailsWith(Code::kNotFound, "`q`"));
  }
}

TEST_P(Queues, AnExchangeIsAllOrNone) {
  const Queue in = Open("in");
  const Queue roomy = Open("roomy");
  const Queue full = Open("full", {.max_items = 1});
  Fill(in, {1});
  Fill(full, {0});
  Consumer consumer = in.NewConsumer();
  const Item item = Next(consumer);
  const auto exchange = [&](absl::Time deadline) {
    return Exchange().Ack(consumer, item).Put(roomy, 2).Put(full, 3).Commit(deadline);
  };
  EXPECT_THAT(exchange(Soon()), FailsWith(Code::kDeadlineExceeded, ""));
  EXPECT_EQ(InfoOf(in).leased(), 1);
  EXPECT_EQ(InfoOf(roomy).put(), 0);

  auto waiting = InBackground([&] { return exchange(absl::InfiniteFuture()); });
  ASSERT_TRUE(EventuallyBlocksAPut(full));
  Consumer other = full.NewConsumer();
  ASSERT_OK(other.Ack(Next(other)));
  EXPECT_OK(waiting.get());
  EXPECT_EQ(InfoOf(in).leased(), 0);
  EXPECT_EQ(Next(other).As<int>().value(), 3);

  EXPECT_THAT(exchange(Soon()), FailsWith(Code::kAborted, "gone"));
  EXPECT_EQ(CloseAndDrain(roomy), Ints{2});
}

TEST_P(Queues, CancelEndsAnExchange) {
  const Queue queue = Open("q", {.max_items = 1});
  Consumer consumer = queue.NewConsumer();
  Fill(queue, {0});
  const Item item = Next(consumer);
  Fill(queue, {1});
  auto commit = InBackground([&] { return Exchange().Ack(consumer, item).Put(queue, 2).Commit(); });
  ASSERT_TRUE(EventuallyBlocksAPut(queue));
  consumer.Cancel();
  EXPECT_THAT(commit.get(), FailsWith(Code::kCancelled, ""));
  EXPECT_TRUE(Eventually([&] { return InfoOf(queue).blocked_puts() == 0; }));
}

TEST_P(Queues, ASuccessorTakesOverAndAKillerEndsAloneInTheDeadLetters) {
  const Queue queue = Open("q", {.max_losses = 4});
  Fill(queue, Numbers(5));
  ASSERT_OK(queue.Close());
  std::vector<Consumer> dead;  // A consumer that is destroyed would give its items back.
  Ints done;
  for (bool ended = false; !ended;) {
    Consumer& consumer = dead.emplace_back(queue.NewConsumer({.name = "stage"}));
    while (!ended) {
      const std::vector<Item> items = consumer.GetBatch(10).value();
      const Ints values = ValuesOf(items);
      ended = items.empty();
      for (const Item& item : items) EXPECT_EQ(item.suspect, item.losses >= 2);
      if (std::ranges::count(values, 2) > 0) break;
      done.insert(done.end(), values.begin(), values.end());
      ASSERT_OK(consumer.Ack(items));
    }
  }
  EXPECT_EQ(dead.size(), 5);
  EXPECT_THAT(dead[0].Get(), FailsWith(Code::kAborted, "stage"));
  EXPECT_EQ(done, (Ints{0, 1, 3, 4}));
  EXPECT_EQ(InfoOf(queue).dead(), 1);
  const Queue letters = queue.DeadLetters().value();
  EXPECT_EQ(letters.name(), "q.dead");
  EXPECT_EQ(CloseAndDrain(letters), Ints{2});
}

TEST_P(Queues, AConsumerCannotHoldWithoutBound) {
  const Queue queue = Open("q", {.max_items = 2 * kMaxLeasedItems});
  ASSERT_OK(queue.PutBatch(std::vector<SharedPacket>(kMaxLeasedItems, "")));
  ASSERT_OK(queue.Put("last"));
  Consumer consumer = queue.NewConsumer();
  const Item first = Next(consumer);
  for (size_t held = 1; held < kMaxLeasedItems;) {
    held += consumer.GetBatch(kMaxLeasedItems - held).value().size();
  }
  EXPECT_THAT(consumer.Get(), FailsWith(Code::kResourceExhausted, "65536"));
  ASSERT_OK(consumer.Ack(first));
  EXPECT_EQ(Next(consumer).packet->data(), "last");
}

TEST_P(Queues, ItemsOfAnySizePass) {
  const Queue queue = Open("q");
  Packet large = ToPacket(std::string(5 * kMiB, 'x'));
  large.set_type("image/raw");
  ASSERT_OK(queue.Put(large));
  ASSERT_OK(queue.PutBatch(std::vector<SharedPacket>(9, std::string(2 * kMiB, 'y'))));
  ASSERT_OK(queue.Close());
  const std::vector<Item> items = DrainItems(queue);
  ASSERT_EQ(items.size(), 10);
  EXPECT_TRUE(items[0].packet->SerializeAsString() == large.SerializeAsString());
  EXPECT_TRUE(items[9].packet->data() == std::string(2 * kMiB, 'y'));
}

// Three producers, and three consumers that acknowledge and give back at random.
TEST_P(Queues, EachItemGoesToOneConsumer) {
  constexpr int kEach = 1000;
  const Queue queue = Open("q", {.max_items = 50, .writers = 3});
  std::vector<std::jthread> producers;
  std::vector<std::future<Ints>> consumers;
  for (int seed = 0; seed < 3; ++seed) {
    producers.emplace_back([&queue, seed] {
      Producer producer = queue.NewProducer();
      for (int i = 0; i < kEach; ++i) EXPECT_OK(producer.Put(seed * kEach + i));
      EXPECT_OK(producer.Finish());
    });
    consumers.push_back(InBackground([&queue, seed] {
      std::mt19937 random(seed);
      Consumer consumer = queue.NewConsumer();
      Ints done;
      for (std::vector<Item> items;
           !(items = consumer.GetBatch(1 + random() % 40).value()).empty();) {
        std::ranges::shuffle(items, random);
        for (const Item& item : items) {
          const bool keeps = random() % 20 > 0;
          if (keeps) done.push_back(item.As<int64_t>().value());
          EXPECT_OK(keeps ? consumer.Ack(item) : consumer.GiveBack(item));
        }
      }
      return done;
    }));
  }
  Ints all;
  for (auto& consumer : consumers) std::ranges::copy(consumer.get(), std::back_inserter(all));
  std::ranges::sort(all);
  EXPECT_EQ(all, Numbers(3 * kEach));
}

}  // namespace
}  // namespace towline::testing
