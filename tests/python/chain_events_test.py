"""Events, waits, labels and stopping, on one node."""

from concurrent.futures import CancelledError, ThreadPoolExecutor
from unittest import mock

from chains import Broken, ChainTest, Gate, brackets, fails, log, logs
from google.protobuf.wrappers_pb2 import StringValue as Greeting

from towline.errors import UnavailableError
from towline.middleware import NODE_LOST, Chain, Event
from towline.middleware._mailbox import MAX_KEPT_BYTES, MAX_KEPT_EVENTS


def peek(chain, name):
    """The payload of the event that a waiter gets without waiting."""
    event = chain.wait_for(name, timeout=0)
    return event and event.payload


class Scenario(ChainTest):
    def test_emit(self):
        heard = []
        chain = self.chain(lambda _: chain.emit("greeting", Greeting(value="Hi")))
        chain.on("greeting", lambda event: heard.append(event.payload.value))
        chain.run(10)
        self.assertEqual(heard, ["Hi"] * 10)

    def test_wait_for(self):
        def waiter(context):
            event = chain.wait_for("greeting")
            log(context, (event.total_step, event.payload))

        chain = self.chain(
            waiter, lambda _: chain.emit("greeting", "Hi"), async_mode=True, pool_size=2
        )
        chain.context.keep("log")
        chain.run(10)
        self.assert_log(chain, [(step, "Hi") for step in range(10)])

    def test_wait_for_timeout(self):
        chain = self.chain(async_mode=True, pool_size=2)
        chain.use(lambda _: chain.wait_for("greeting", timeout=0.3, ignore_timeout=False))
        self.assertRaisesRegex(TimeoutError, "`greeting` came within 0.3 s", chain.run, 1)

    def test_async_exception(self):
        waiting = Gate()

        def waits(context):
            waiting.open()
            self.assertRaisesRegex(CancelledError, "broken", chain.wait_for, "never")
            log(context, "woken")

        chain = self.chain(waits, lambda c: fails(waiting.wait()), async_mode=True, pool_size=2)
        self.assertRaises(Broken, chain.run, 2)
        self.assertEqual(chain.context.total_step, 0)
        self.assert_log(chain, ["woken"])


class Events(ChainTest):
    def test_on_once_and_off(self):
        heard = []
        chain = self.chain()
        chain.on("a.1", lambda _: heard.append("1"))
        chain.on("a.1", lambda _: heard.append("2"))
        chain.once("a.1", lambda _: heard.append("o"))
        chain.on("a.2", lambda _: heard.append("x"))
        chain.on("b*", lambda event: heard.append(event.name))

        def emit_all():
            heard.clear()
            for name in "a.1", "a.2", "bc":
                chain.emit(name)
            return "".join(heard)

        self.assertEqual(emit_all(), "12oxbc")
        self.assertEqual(emit_all(), "12xbc")
        self.assertEqual(chain.off("a.?"), 3)
        self.assertEqual(emit_all(), "bc")

    def test_a_listener_that_fails_is_reported_and_disturbs_nobody(self):
        errors, heard = [], []
        chain = self.chain(lambda _: chain.emit("e"), on_listener_error=errors.append)
        chain.on("e", fails)
        chain.on("e", heard.append)
        chain.run(1)
        self.assertEqual(len(heard), 1)
        self.assertEqual([e.__notes__ for e in errors], [["in a listener for the event `e`"]])

    def test_the_errors_of_listeners_do_not_flood_the_log(self):
        chain = self.chain(lambda _: chain.emit("e"))
        chain.on("e", fails)
        with self.assertLogs("towline") as captured:
            chain.run(100)
        self.assertEqual(len(captured.output), 10)
        self.assertIn("broken", captured.output[0])

    def test_a_listener_can_use_the_chain(self):
        chain = self.chain()
        chain.on("first", lambda _: chain.emit("second", chain.off("first")))
        chain.emit("first")
        self.assertEqual(peek(chain, "second"), 1)

    def test_bad_names_and_options_are_refused(self):
        chain = self.chain()
        for name in "", "a*", "\udcff", "é" * 129, "\0":
            self.assertRaisesRegex(ValueError, "no event name", chain.emit, name)
            self.assertRaisesRegex(ValueError, "no event name", chain.wait_for, name)
        self.assertRaisesRegex(ValueError, "reserved", chain.emit, NODE_LOST)
        with self.assertRaisesRegex(ValueError, "not both"):
            chain.emit("e", only_local=True, only_remote=True)

    def test_a_wait_gets_an_earlier_event_of_the_same_step_only(self):
        chain = self.chain()
        chain.emit("e", "old")
        chain.emit("e", "latest")
        chain.emit("e", "for the others", only_remote=True)
        self.assertEqual([peek(chain, "e"), peek(chain, "e")], ["latest", "latest"])
        chain.renew()
        self.assertIsNone(peek(chain, "e"))

    def test_a_wait_does_not_outlive_a_failed_run(self):
        chain = self.chain(fails)
        wait = self.enterContext(ThreadPoolExecutor()).submit(chain.wait_for, "never")
        self.assertRaises(Broken, chain.run)
        self.assertRegex(repr(wait.exception()), "CancelledError.*broken")

    def test_stop_ends_waits_and_the_run_but_runs_the_backs(self):
        running = Gate()
        chain = self.chain(brackets("a"), lambda _: (running.open(), chain.wait_for("never")))
        self.enterContext(ThreadPoolExecutor()).submit(lambda: (running.wait(), chain.stop()))
        chain.run()
        self.assert_log(chain, ["a(", ")a"])
        self.assertFalse(chain.finished)
        self.assertRaises(CancelledError, chain.renew)
        self.assertRaisesRegex(CancelledError, "stopped", chain.forward, logs("late"))
        self.assertRaisesRegex(CancelledError, "stopped", chain.emit, "late")

    def test_scope_exit_ends_a_wait(self):
        waiting = Gate()

        def waits(context):
            waiting.open()
            self.assertRaisesRegex(CancelledError, "stopped", chain.wait_for, "never")
            log(context, "woken")

        with Chain(async_mode=True) as chain:
            chain.forward(waits)
            waiting.wait()
        self.assert_log(chain, ["woken"])

    def test_labels_of_a_chain_that_stands_alone(self):
        chain = self.chain(async_mode=True, labels=["gpu.a100"])
        self.assertEqual(chain.labels, ("node.0", "standalone", "async", "gpu.a100"))
        self.assertTrue(chain.match_labels("distributed", "gpu.*"))
        self.assertTrue(chain.match_labels("node.[0-3]"))
        self.assertFalse(chain.match_labels("node.1", "gpu"))
        self.assertTrue(chain.has_role("any"))


class Peer(ChainTest):
    """A scripted link lets a test say exactly when another node's events come."""

    def setUp(self):
        link = mock.Mock(node_id=1, team_size=2, role="")
        self.node = self.chain(_link=link)
        self.node.barrier()
        self.on_event, self.on_finish, self.on_failure = link.listen.call_args.args

    def emit_at(self, step, name="ping", size_bytes=0):
        self.on_event(Event(name, 0, step, lambda: step, size_bytes))

    def test_that_is_ahead_loses_no_event_to_a_renew(self):
        for step in range(3):
            self.emit_at(step)
        for expected in 0, 1, 2, None:
            self.assertEqual(peek(self.node, "ping"), expected)
            self.node.renew()

    def test_that_is_far_ahead_costs_bounded_memory_and_no_other_event(self):
        self.emit_at(0, "other")
        for step in range(MAX_KEPT_EVENTS + 4):
            self.emit_at(step)
        self.assertEqual([peek(self.node, "ping"), peek(self.node, "other")], [5, 0])

    def test_whose_events_are_large_costs_bounded_memory(self):
        for step in range(5):
            self.emit_at(step, size_bytes=MAX_KEPT_BYTES // 2)
        self.assertEqual(peek(self.node, "ping"), 3)

    def test_that_finishes_ends_a_wait_but_not_the_step(self):
        pool = self.enterContext(ThreadPoolExecutor())
        self.node.use(lambda _: pool.submit(self.on_finish))
        self.node.use(lambda context: log(context, self.node.wait_for("never")))
        self.node.use(logs("rest"))
        self.node.run()
        self.assert_log(self.node, [None, "rest"])

    def test_a_lost_link_fails_the_run(self):
        self.node.use(lambda _: self.on_failure(UnavailableError("cut off")))
        self.assertRaisesRegex(UnavailableError, "cut off", self.node.run)
