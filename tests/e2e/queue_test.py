"""`towline queue`, with real processes."""

import os
import signal
import subprocess

from fixture import TowlineTest, lines


class Queues(TowlineTest):
    def setUp(self):
        super().setUp()
        self.serve()

    def queue(self, *arguments, **options):
        return self.towline("queue", *arguments, **options)

    def info(self, name):
        return self.queue("list", name, "--json").objects[0]


class Items(Queues):
    def test_lines_go_in_and_come_out_across_a_restart(self):
        self.queue("put", "q", stdin=b"\xef\xbb\xbfone\r\n\r\ntwo\nthree")
        self.queue("put", "q", "--", "-4")
        self.assertEqual(self.queue("get", "q", "--count", 1).out, "one\n")
        self.restart()
        self.assertEqual(self.queue("get", "q", "--peek").out, "two\nthree\n-4\n")
        self.queue("close", "q")
        self.queue("put", "q", "late", status=3, says="closed")
        self.assertEqual(self.queue("get", "q").out, "two\nthree\n-4\n")
        self.queue("reopen", "q")
        self.queue("put", "q", "again")
        self.assertEqual(self.queue("get", "q", "--no-wait").out, "again\n")
        self.assertEqual(self.queue("get", "q", "--timeout", "50ms").out, "")
        self.queue("delete", "q")
        self.assertEqual(self.queue("list", "--json").objects, [])

    def test_bytes_stay_as_they_are(self):
        large = os.urandom(5 << 20).replace(b"\0", b"x")
        self.queue("put", "q", "-0", "--type", "a/b", stdin=b"a\nb\0\xff\0" + large)
        first, second = self.queue("get", "q", "--count", 2, "--json").objects
        self.assertEqual(
            [first["data"], first["type"], second["data_base64"]], ["a\nb", "a/b", "/w=="]
        )
        output = self.queue("get", "q", "--count", 1, "--raw").out
        self.assertTrue(output.encode(errors="surrogateescape") == large)

    def test_consumers_share_the_items_while_the_coordinator_dies(self):
        self.queue("create", "q", "--max-items", 500, "--writers", 2)
        consumers = [self.start("queue", "get", "q") for _ in range(2)]
        self.until(lambda: self.info("q")["consumers"] == 2)
        self.queue("put", "q", "0", "--writer", "a")
        producer = self.start("queue", "put", "q", "--writer", "b", stdin=lines(range(1, 20_000)))
        self.until(lambda: sum(len(consumer.out) for consumer in consumers) > 1000)
        self.restart()
        self.finish(producer)
        one, other = ([int(n) for n in self.finish(each).out.split()] for each in consumers)
        self.assertTrue({*one, *other} == set(range(20_000)))
        self.assertEqual([len(one), len(other)], [len(set(one)), len(set(other))])
        # Both can get an item that one held at the restart, and the queue had at most so many.
        self.assertLessEqual(len(set(one) & set(other)), 500)

    def test_a_full_queue_holds_the_producer_up_or_drops_the_oldest(self):
        producer = self.start("queue", "put", "q", "--max-items", 2, "--close", stdin="a\nb\nc\n")
        self.until(lambda: "`q` is full" in producer.err, producer)
        self.assertEqual(self.info("q")["state"], "full")
        self.queue("put", "q", "d", "--timeout", "100ms", status=3, says="no room")
        self.assertEqual(self.queue("get", "q").out, "a\nb\nc\n")
        self.finish(producer)

        self.queue("put", "live", "--max-items", 2, "--drop-oldest", stdin="a\nb\nc\n")
        self.assertRegex(self.queue("list").out, r"\nlive +open +2 +2 +0 +3 +1 +0 +0\n")
        self.assertEqual(self.queue("get", "live", "--no-wait").out, "b\nc\n")

    def test_head_takes_only_what_it_shows(self):
        self.queue("put", "q", stdin=lines(range(3000)))
        script = f"towline queue get q --address {self.address} | head -n $0"
        shown = [self.finish(self.spawn(["sh", "-c", script, n])).out for n in [1, 2, 2000]]
        rest = self.queue("get", "q", "--no-wait").out
        self.assertEqual("".join(shown) + rest, lines(range(3000)))

    def test_what_was_not_written_stays(self):
        consumer = self.start("queue", "get", "q", stdout=subprocess.PIPE)
        self.until(lambda: "there was no queue" in consumer.err, consumer)
        self.queue("put", "q", "read")
        self.assertEqual(consumer.stdout.readline(), b"read\n")
        consumer.stdout.close()
        self.queue("put", "q", "unread")
        self.finish(consumer, 141)
        with open("/dev/full", "wb") as full:
            self.queue("get", "q", stdout=full, status=3, says="No space")
        consumer = self.start("queue", "get", "q")
        self.until(lambda: consumer.out == "unread\n", consumer)
        consumer.send_signal(signal.SIGINT)
        self.finish(consumer, 130)


class BadInput(Queues):
    def test_each_gets_a_clear_error(self):
        self.queue("create", "q", "--max-items", 5)
        for arguments, status, says in [
            ([], 2, "give one of: put, get"),
            (["take", "q"], 2, "give one of: put, get"),
            (["put"], 2, "towline queue put --help"),
            (["put", "two words"], 2, "two words"),
            (["put", "q", "--count", 1], 2, "--count"),
            (["put", "q", "noon", "--timestamped"], 2, "`noon` does not begin with a timestamp"),
            (["create", "r", "--max-items", 0], 2, "above 0"),
            (["create", "q", "--max-items", 6], 3, "exists with other options"),
            (["get", "q", "--json", "--raw"], 2, "only one of"),
            (["get", "absent", "--no-wait"], 3, "absent"),
            (["close", "absent"], 3, "absent"),
        ]:
            with self.subTest(arguments):
                self.queue(*arguments, status=status, says=says)
        self.queue("put", "q", "--close", stdin=b"a\nb\0\n", status=2, says="line 2")
        self.assertEqual([self.info("q")[name] for name in ["state", "waiting"]], ["open", 1])

    def test_every_action_has_help_with_an_example(self):
        for subcommand in ["queue", "pipeline"]:
            refusal = self.towline(subcommand, status=2).err
            for action in refusal.partition("one of: ")[2].partition(" (")[0].split(", "):
                example = self.towline(subcommand, action, "--help").out.partition("Example:")[2]
                self.assertIn(f"towline {subcommand} {action}", example)
