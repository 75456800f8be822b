"""Chains in teams, and remote middlewares, on a real coordinator."""

import asyncio
import re
import sys
import textwrap
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

from chains import Broken, Gate, fails
from google.protobuf.wrappers_pb2 import StringValue
from support import PACKAGE_PATH, PythonTest

import towline
from towline import errors
from towline.middleware import NODE_LOST, Chain, Node, parallel, remote, serve
from towline.v1.team_pb2 import NODE_STATE_DEAD, NODE_STATE_LEFT

EXAMPLE = PACKAGE_PATH.parent / "examples/python/bandit.py"
MANUAL = PACKAGE_PATH.parent / "docs/python-middleware.md"

NODE = """
import os, signal
from towline.middleware import Node

with Node.join({options}) as node:
    chain = node.chain
    context = chain.context
    barrier = lambda _: chain.barrier()
{body}
"""


class TeamTest(PythonTest):
    def setUp(self):
        super().setUp()
        self.serve()
        self.pool = ThreadPoolExecutor()
        self.addCleanup(self.pool.shutdown)

    def nodes(self, size, body, *flags, options=""):
        """Starts `towline run`, with a process for each node."""
        source = NODE.format(options=options, body=textwrap.indent(textwrap.dedent(body), "    "))
        team = ["--team", "team", "--size", size]
        return self.start("run", *team, *flags, "--", sys.executable, "-c", source)

    def join(self, size, node_id, **options):
        """A node in this process."""
        node = Node.join("team", size, node_id=node_id, address=self.address, **options)
        return self.enterContext(node)


class Scenario(TeamTest):
    def test_parallel_pipeline(self):
        body = """
            counted = []
            chain.on("count", counted.append)
            chain.use(lambda _: chain.emit("count", only_remote=True))
            chain.use(barrier)
            chain.run(10)
            assert len(counted) == 10, counted
        """
        self.finish(self.nodes(2, body))

    def test_emit_remote(self):
        body = """
            heard = []
            chain.on("greeting", lambda event: heard.append(event.payload))
            if chain.node_id == 1:
                chain.use(lambda _: chain.emit("greeting", "Hi", only_remote=True))
            chain.use(barrier)
            chain.run(10)
            assert heard == ["Hi"] * (10 if chain.node_id == 0 else 0), heard
        """
        self.finish(self.nodes(2, body))

    def test_early_stop(self):
        body = """
            chain.use(barrier)
            chain.run(10 if chain.node_id == 0 else 2)
            assert 1 <= context.total_step < 3, context
        """
        self.finish(self.nodes(2, body))

    def test_broadcast_finish(self):
        body = """
            chain.use(lambda _: chain.node_id == context.total_step == 1 and chain.finish())
            chain.use(barrier)
            chain.run(20)
            assert context.total_step <= 1, context
        """
        first = self.nodes(3, body, "--count", 1)
        self.finish(self.nodes(3, body, "--first-id", 1))
        self.finish(first)


class Processes(TeamTest):
    def test_nodes_have_ids_roles_and_labels(self):
        body = """
            assert chain.team_size == 2
            assert chain.has_role("learner") == (chain.node_id == 1)
            assert chain.has_role("collector") == (chain.node_id == 0)
            assert chain.labels == ("node." + os.environ["TOWLINE_NODE_ID"], "distributed", "gpu")
            assert node.team.info.nodes[chain.node_id].labels == ["gpu"]
            chain.barrier()
        """
        roles = ["--role", "collector", "--role", "1=learner"]
        self.finish(self.nodes(2, body, *roles, options="labels=['gpu']"))

    def test_a_barrier_names_a_node_that_was_killed(self):
        body = """
            chain.barrier()
            signal.raise_signal(signal.SIGKILL)
        """
        runner = self.nodes(2, body, "--first-id", 1, options="grace=0.001")
        chain, lost = self.join(2, 0).chain, []
        chain.on(NODE_LOST, lambda event: lost.append(event.node_id))
        chain.use(lambda _: chain.barrier())
        self.assertRaisesRegex(errors.AbortedError, "node 1", chain.run)
        self.assertEqual(chain.context.total_step, 1)
        self.assertEqual(self.until(lambda: lost), [1])
        self.finish(runner, status=1, says="node 1 was killed by signal 9")

    def test_a_node_that_is_recovering_does_not_finish_the_team(self):
        body = """
            restarts = int(os.environ["TOWLINE_RESTARTS"])
            def trouble(_):
                if chain.node_id == context.total_step == 1:
                    if restarts == 0:
                        signal.raise_signal(signal.SIGKILL)
                    assert restarts == 2
            chain.use(trouble)
            chain.use(barrier)
            chain.run(6)
            assert chain.node_id == 1 or (restarts, context.total_step) == (0, 5), context
        """
        runner = self.nodes(2, body, "--auto-recover", "--max-restarts", 2)
        self.finish(runner, says="node 1 exited with 1; restart 2 of 2")

    def test_waits_keep_two_nodes_in_step_without_a_barrier(self):
        body = """
            def exchange(_):
                chain.emit("step", context.total_step, only_remote=True)
                assert chain.wait_for("step").payload == context.total_step
            chain.use(exchange)
            chain.run(30)
        """
        self.finish(self.nodes(2, body))

    def test_the_example_learns_alone_and_as_a_team(self):
        command = [sys.executable, EXAMPLE]
        roles = ["--role", "0=collector", "--role", "1=learner", "--role", "2=evaluator"]
        for team in ["--size", 1], ["--size", 3, *roles]:
            runner = self.towline("run", *team, "--", *command, local=True)
            self.assertEqual(runner.out, "at first: 0.45 a game\nlearnt: arm 2\n")

    def test_the_manuals_programs_run(self):
        blocks = dict(re.findall(r"^## (.*)\n\n```python\n((?s:.*?))```", MANUAL.read_text(), re.M))
        output = self.finish(self.python(blocks["A first chain"])).out
        self.assertIn(f"```text\n{output}```", MANUAL.read_text())
        runner = self.towline(
            "run", "--size", 2, "--", sys.executable, "-c", blocks["Teams"], local=True
        )
        self.assertEqual(sorted(runner.out.splitlines()), ["heard node 0", "heard node 1"])


class Membership(TeamTest):
    def test_each_listener_hears_once_what_was_sent_before_its_node_started(self):
        early, late, problems = [], [], []
        first = self.join(2, 0)
        first.chain.on("*", lambda event: early.append(event.name))
        first.chain.emit("all")
        first.chain.emit("local", only_local=True)
        first.chain.emit("remote", bytes(5 << 20), only_remote=True)
        first.client.publish(first.team.topic, "no event")
        first.client.flush()

        second = self.join(2, 1, on_listener_error=problems.append).chain
        second.on("*", fails)
        for _ in range(2):
            second.on("*", lambda event: late.append((event.name, len(event.payload))))
        arrival = self.pool.submit(first.chain.barrier)
        second.barrier()
        arrival.result()
        self.assertEqual(early, ["all", "local"])
        self.assertEqual(late, [("all", 0)] * 2 + [("remote", 5 << 20)] * 2)
        self.assertEqual(len(problems), 2)

    def test_payloads_keep_their_types_between_python_nodes(self):
        sender, receiver = self.join(2, 0).chain, self.join(2, 1).chain
        payload = [
            -12,
            0.1,
            True,
            "é",
            b"\xff",
            None,
            (1, [2.0]),
            {"a": [1]},
            StringValue(value="x"),
        ]
        sender.emit("e", payload)
        self.assertEqual(repr(receiver.wait_for("e").payload), repr(payload))
        with self.assertRaisesRegex(TypeError, "payload of the event `e`.*set has no codec"):
            sender.emit("e", [{1}])

    def test_stop_and_scope_exit_only_leave(self):
        stays, stops = self.join(3, 0), self.join(3, 1).chain
        self.join(3, 2).close()
        stops.on("stop", lambda _: stops.stop())  # Even a listener can stop its own chain.
        stays.chain.emit("stop")
        self.assertRaisesRegex(CancelledError, "stopped", stops.wait_for, "never")
        stays.chain.use(lambda _: stays.chain.barrier())
        stays.chain.run(3)
        self.assertEqual(stays.chain.context.total_step, 2)
        stays.team.wait(lambda team: [n.state for n in team.nodes[1:]] == [NODE_STATE_LEFT] * 2)

    def test_an_exception_that_ends_the_scope_is_a_death(self):
        team = self.join(2, 0).team
        with self.assertRaises(Broken), self.join(2, 1):
            fails(None)
        info = team.wait(lambda info: info.nodes[1].state == NODE_STATE_DEAD)
        self.assertIn("broken", info.nodes[1].failure)

    def test_finish_opens_barriers_and_ends_waits_after_earlier_events(self):
        finishes, at_barrier, waits = (self.join(4, number).chain for number in range(3))
        arrival = self.pool.submit(at_barrier.barrier)
        finishes.emit("result")
        finishes.finish()
        arrival.result()
        self.assertTrue(at_barrier.finished)
        self.assertIsNone(waits.wait_for("never"))
        self.assertIsNotNone(waits.wait_for("result"))

    def test_a_barrier_names_a_missing_node_and_can_be_repeated(self):
        first = self.join(2, 0).chain
        self.assertRaisesRegex(TimeoutError, "node 1", first.barrier, timeout=0.01)
        arrival = self.pool.submit(self.join(2, 1).chain.barrier)
        first.barrier()
        arrival.result()

    def test_a_failed_run_leaves_its_barrier_and_counts_as_a_death(self):
        other, chain = self.join(2, 0).chain, self.join(2, 1).chain
        chain.use(parallel(lambda _: chain.barrier(), fails))
        self.assertRaises(Broken, chain.run)
        chain.stop()
        other.use(lambda _: other.barrier())
        self.assertRaisesRegex(errors.AbortedError, "broken", other.run)
        self.assertFalse(other.finished)

    def test_a_team_rides_through_a_restart_of_the_coordinator(self):
        first, second = self.join(2, 0).chain, self.join(2, 1).chain
        heard = []
        first.on("e", lambda event: heard.append(event.payload))
        second.emit("e", 1)
        arrival = self.pool.submit(first.barrier)
        self.until(lambda: heard)
        self.restart()
        second.emit("e", 2)
        second.barrier()
        arrival.result()
        self.assertEqual(heard, [1, 2])
        first.close()  # While the new coordinator is there.
        second.close()

    def test_a_lost_coordinator_fails_the_run(self):
        chain = self.join(2, 0, patience=1).chain
        chain.use(lambda _: self.server.destroy())
        chain.use(lambda _: chain.wait_for("never"))
        self.assertRaises(errors.UnavailableError, chain.run)

    def test_a_bad_join_is_refused_and_disturbs_nobody(self):
        chain, threads = self.join(1, 0).chain, threading.active_count()
        self.assertRaisesRegex(errors.AlreadyExistsError, "node 0", self.join, 1, 0)
        self.assertRaisesRegex(errors.FailedPreconditionError, "team", self.join, 2, 1)
        self.assertRaisesRegex(TypeError, "unknown option `rank`", self.join, 1, 0, rank=0)
        self.assertRaisesRegex(errors.FailedPreconditionError, "`towline run`", Node.join)
        self.until(lambda: threading.active_count() <= threads)
        chain.barrier()

    def test_teams_without_a_chain_in_asyncio(self):
        async def node(client):
            async with await towline.AsyncTeam.join(client, "team", 3) as team:
                self.assertFalse((await team.barrier()).finished)
                if team.node_id == 2:
                    await team.finish()
                await team.wait(lambda info: info.finished)
            with self.assertRaisesRegex(errors.ClosedError, "left"):
                await team.barrier()
            return team.node_id

        async def nodes():
            async with towline.AsyncClient(self.address) as client:
                return await asyncio.gather(*(node(client) for _ in range(3)))

        self.assertEqual(asyncio.run(nodes()), [0, 1, 2])


class Remote(TeamTest):
    def setUp(self):
        super().setUp()
        self.client = self.enterContext(towline.Client(self.address))

    def work(self, **middlewares):
        handlers = [serve(name, middleware) for name, middleware in middlewares.items()]
        self.enterContext(towline.Worker(*handlers, address=self.address))

    def test_returns_only_what_it_changed(self):
        has_context, changed_here = Gate(), Gate()

        def train(context):
            has_context.open()
            changed_here.wait()
            yield
            context["y"] = context["x"] * context.total_step
            context.keep("y")
            context["losses"].append(0.5)
            del context["scratch"]

        self.work(train=train)
        chain = self.enterContext(Chain(async_mode=True))
        context = chain.context
        chain.renew()
        chain.renew()
        context.update(x=21, scratch="", losses=[1.0])
        chain.forward(remote(self.client, "train"))
        has_context.wait()
        context["x"] = 0
        changed_here.open()
        chain.sync()
        self.assertEqual(context, {"x": 0, "y": 42, "losses": [1.0, 0.5]})
        chain.renew()
        self.assertEqual(context, {"y": 42})

    def test_a_field_that_cannot_travel_is_named_and_can_be_left_out(self):
        self.work(count=lambda context: context.update(count=len(context)))
        chain = self.enterContext(Chain())
        chain.context.update(model=object(), x=1)
        chain.forward(remote(self.client, "count", fields=["x"]))
        self.assertEqual(chain.context["count"], 1)
        with self.assertRaisesRegex(TypeError, "field `model`.*object has no codec"):
            chain.forward(remote(self.client, "count"))

    def test_an_error_fails_the_step_and_cancels_other_tasks(self):
        self.work(fails=fails)
        chain = self.enterContext(Chain(async_mode=True))
        chain.use(remote(self.client, "nobody has this"))
        chain.use(remote(self.client, "fails"))
        self.assertRaisesRegex(towline.TaskError, "broken", chain.run)
        self.until(lambda: not any(group.counts.waiting for group in self.client.list_groups()))
