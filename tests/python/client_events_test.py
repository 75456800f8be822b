"""Events through the client."""

import asyncio
import datetime
import os

from support import ClientTest

import towline
from towline import errors
from towline._base.limits import MIB


def take(subscription, count):
    return [subscription.get().value for _ in range(count)]


class EventsTest(ClientTest):
    def test_events_come_in_order_across_topics(self):
        events = self.client.subscribe("a.*", "b", returns=int)
        for number in range(600):
            self.client.publish(["a.x", "b", "other"][number // 7 % 3], number)
        expected = [number for number in range(600) if number // 7 % 3 != 2]
        first = events.get()
        self.assertEqual([first.value, *take(events, len(expected) - 1)], expected)
        self.assertEqual((first.topic, first.number), ("a.x", 1))
        self.assertEqual(first.publisher, self.client.publisher_id)
        self.assertLessEqual(first.publish_time, datetime.datetime.now(datetime.UTC))
        self.assertRaises(TimeoutError, events.get, 0)

    def test_a_cursor_goes_on_in_the_middle_of_a_batch(self):
        for number in range(9):
            self.client.publish("t", number)
        with self.client.subscribe("t", from_start=True, returns=int) as events:
            self.assertEqual(take(events, 4), [0, 1, 2, 3])
            rest = self.client.subscribe("t", cursor=events.cursor, returns=int)
        self.assertEqual(take(rest, 5), [4, 5, 6, 7, 8])
        self.assertEqual(list(events), [])

    def test_own_events_can_be_left_out(self):
        events = self.client.subscribe("t", exclude_own=True)
        self.client.publish("t", "mine")
        self.client.flush()
        self.towline("emit", "t", "theirs")
        self.assertEqual(take(events, 1), [b"theirs"])

    def test_large_events_and_more_than_a_window(self):
        events = self.client.subscribe("t")
        values = [os.urandom(4 * MIB), *[os.urandom(MIB)] * 12]
        for value in values:
            self.client.publish("t", value)
        self.assertTrue(take(events, len(values)) == values)

    def test_a_slow_reader_can_skip_to_the_latest_of_each_topic(self):
        events = self.client.subscribe("*", skip_to_latest=True)
        witness = self.client.subscribe("*")
        for topic, value in ("a", "a1"), ("a", "a2"), ("b", "b1"), ("a", "a3"):
            self.client.publish(topic, value)
            self.client.flush()
        take(witness, 4)
        self.client.list_topics()  # Its answer follows those events.
        self.assertEqual(take(events, 2), [b"b1", b"a3"])
        self.client.publish("b", "b2")
        self.assertEqual(take(events, 1), [b"b2"])

    def test_a_blob_can_be_left_where_it_is(self):
        events = self.client.subscribe("t", leave_blobs=True)
        self.client.publish("t", bytes(4 * MIB))
        self.assertEqual(len(self.client.blobs.get(events.get().packet.blob)), 4 * MIB)

    def test_a_restart_loses_and_repeats_nothing(self):
        events = self.client.subscribe("t", returns=int)
        for number in range(3000):
            self.client.publish("t", number)
            if number == 1500:
                self.restart()
        self.client.publish("t", -1)
        self.assertEqual(take(events, 3001), [*range(3000), -1])

    def test_a_reader_that_was_left_behind_is_told(self):
        self.client.configure_topic("t", max_events=1)
        with self.client.subscribe("t") as events:
            cursor = events.cursor
        for number in range(3):
            self.client.publish("t", number)
            self.client.flush()
        with self.assertRaises(errors.OutOfRangeError):
            self.client.subscribe("t", cursor=cursor).get()
        self.assertEqual(
            take(self.client.subscribe("t", cursor=cursor, allow_gaps=True), 1), [b"2"]
        )
        self.client.delete_topic("t")
        self.assertNotIn("t", [topic.name for topic in self.client.list_topics()])

    def test_refusals(self):
        self.assertRaisesRegex(ValueError, "ASCII letters", self.client.publish, "a b")
        self.assertRaisesRegex(ValueError, "coordinator's own", self.client.publish, "towline.x")
        self.client.publish("towline.group.99.log", "x")
        self.assertRaisesRegex(errors.NotFoundError, "cannot publish to", self.client.flush)
        self.client.flush()

    def test_asyncio(self):
        async def main():
            async with towline.AsyncClient(self.address) as client:
                events = await client.subscribe("t", returns=dict)
                await client.publish("t", {"loss": 0.5})
                return [events.close() or event.value async for event in events]

        self.assertEqual(asyncio.run(main()), [{"loss": 0.5}])
