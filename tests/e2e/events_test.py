"""`emit` and `listen`, with real processes."""

import json
import os
import signal
import subprocess

from fixture import TowlineTest, lines


class Events(TowlineTest):
    def setUp(self):
        super().setUp()
        self.serve()

    def listen(self, *arguments, **options):
        listener = self.start("listen", *arguments, **options)
        self.until(lambda: "listening" in listener.err or listener.poll() is not None, listener)
        return listener

    def kept(self, glob, count, *arguments):
        return self.towline("listen", glob, "--from-start", "--count", count, *arguments)


class Delivery(Events):
    def test_a_listener_gets_what_matches_and_comes_after_it(self):
        self.towline("emit", "jobs.a", "early")
        listener = self.listen("jobs.*", "--count", 3, "x", "--tag")
        for topic, data in [("jobs.a", "[1,2]"), ("other", "no"), ("x", "-5"), ("jobs.b", "é \t")]:
            self.towline("emit", topic, data)
        self.assertEqual(self.finish(listener).out, "jobs.a\t[1,2]\nx\t-5\njobs.b\té \t\n")

    def test_lines_flow_while_stdin_is_open(self):
        listener = self.listen("t")
        emitter = self.start("emit", "t", stdin=subprocess.PIPE, bufsize=0)
        emitter.stdin.write(b"\xef\xbb\xbfone\r\n\r\n")
        self.until(lambda: listener.out == "one\n", listener)
        emitter.stdin.write(b"two")
        emitter.stdin.close()
        self.finish(emitter)
        self.until(lambda: listener.out == "one\ntwo\n", listener)
        listener.send_signal(signal.SIGINT)
        self.finish(listener, 130)

    def test_json_has_a_cursor_to_go_on_from(self):
        self.towline("emit", "t", "-0", "--type", "text/plain", stdin=b"a\nb\0\xff\0c\0")
        first, second = self.kept("t", 2, "--json").objects
        self.assertEqual(
            [first[name] for name in ["topic", "number", "data", "type"]],
            ["t", 1, "a\nb", "text/plain"],
        )
        self.assertEqual(second["data_base64"], "/w==")
        self.restart()
        rest = self.towline("listen", "t", "--cursor", second["cursor"], "--count", 1, "-0")
        self.assertEqual(rest.out, "c\0")

    def test_from_start_tells_of_events_that_were_dropped(self):
        self.towline("emit", "t.cut", "--max-events", 2, stdin=lines(range(1, 6)))
        self.towline("emit", "other", "--max-events", 1, stdin="a\nb\n")
        self.towline("emit", "t.latest", "--keep-latest", stdin="a\nb\n")
        self.towline("emit", "t.whole", "c")
        run = self.kept("t.*", 4)
        self.assertEqual(run.out, lines("45bc"))
        told = "towline: `t.cut` is kept from event 4 on; earlier events were dropped"
        self.assertEqual(run.err.splitlines(), [told, "towline: listening to t.*"])

        self.towline("emit", "aged", "gone", "--max-age", "1ms")
        self.until(lambda: "`aged` is kept from event 2 on" in self.kept("aged", 0).err)

    def test_keep_latest_serves_a_file_of_any_size(self):
        for size in [0, 1000, 9_000_000]:
            data = os.urandom(size)
            (self.home / "model").write_bytes(data)
            self.towline("emit", "weights", "--keep-latest", "--file", "model")
            self.restart()
            output = self.kept("weights", 1, "--raw").out
            self.assertTrue(output.encode(errors="surrogateescape") == data, size)

    def test_the_coordinator_tells_of_workers_and_groups(self):
        listener = self.listen("towline.*", "--count", 3)
        worker = self.worker("w")
        self.towline("map", "--group", "g", "true", stdin="a\n")
        worker.terminate()
        self.assertEqual(
            [(event["topic"], event["name"]) for event in self.finish(listener).objects],
            [
                ("towline.worker.joined", "w"),
                ("towline.group.finished", "g"),
                ("towline.worker.left", "w"),
            ],
        )

    def test_a_closed_pipe_ends_an_idle_listener(self):
        listener = self.listen("t", stdout=subprocess.PIPE)
        self.towline("emit", "t", "only")
        self.assertEqual(listener.stdout.readline(), b"only\n")
        listener.stdout.close()
        self.finish(listener, 141)


class CoordinatorDies(Events):
    def test_emitted_events_survive_unless_their_topic_is_not_durable(self):
        self.towline("emit", "t.fleeting", "--no-durable", "lost")
        self.towline("emit", "t.kept", stdin=lines(range(1000)))
        self.restart()
        self.assertEqual(self.kept("t.*", 1000).out, lines(range(1000)))

    def test_a_stream_has_no_gap_and_no_repeat(self):
        rounds, each = 5, 40_000
        listener = self.listen("t", "--count", rounds * each + 1)
        emitter = self.start("emit", "t", stdin=subprocess.PIPE)
        for first in range(0, rounds * each, each):
            emitter.stdin.write(lines(range(first, first + each)).encode())
            emitter.stdin.flush()
            self.restart()
        emitter.stdin.close()
        self.finish(emitter)
        self.towline("emit", "t", "end")
        self.assertTrue(self.finish(listener).out == lines([*range(rounds * each), "end"]))

    def test_both_give_up_in_the_end(self):
        listener = self.listen("t", "--patience", "200ms")
        emitter = self.start("emit", "t", "--patience", "200ms", stdin=subprocess.PIPE, bufsize=0)
        emitter.stdin.write(b"heard\n")
        self.until(lambda: listener.out, listener)
        self.server.destroy()
        emitter.stdin.write(b"unheard\n")
        emitter.stdin.close()
        self.finish(emitter, 3, says="cannot publish to `t`")
        self.finish(listener, 3, says=self.address)


class BadInput(Events):
    def test_each_gets_a_clear_error_and_nobody_is_disturbed(self):
        listener = self.listen("*", "--count", 3)
        for arguments, says in [
            (["emit", "two words"], "`two words` is invalid"),
            (["emit", "towline.worker.left", "x"], "the coordinator's own"),
            (["emit", "t", "x", "--keep-latest", "--max-events", 2], "keep_latest"),
            (["emit", "t", "--file", "absent"], "absent: No such file"),
            (["emit", "t", "--file", "."], "is a folder"),
            (["listen"], "give a topic or a glob"),
            (["listen", "[ab]"], "glob"),
            (["listen", "t", "--form-start"], "there is no flag --form-start"),
            (["listen", "t", "--cursor", "soon"], "`soon` is no cursor"),
        ]:
            with self.subTest(arguments):
                self.towline(*arguments, status=2, says=says)
        oversized = f"a\nb\n{'x' * (17 << 20)}\nc\n"
        self.towline("emit", "t", stdin=oversized, status=2, says="line 3 of the input is over")
        self.towline("emit", "t", "d")
        self.assertEqual(self.finish(listener).out, "a\nb\nd\n")

    def test_a_lapsed_cursor_is_refused_unless_gaps_are_allowed(self):
        self.towline("emit", "t", "1", "--max-events", 1)
        cursor = json.loads(self.kept("t", 1, "--json").out)["cursor"]
        for data in "23":
            self.towline("emit", "t", data)
        resume = ["listen", "t", "--cursor", cursor, "--count", 1]
        self.towline(*resume, status=3, says="--allow-gaps")
        self.assertEqual(self.towline(*resume, "--allow-gaps").out, "3\n")
