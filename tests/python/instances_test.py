"""Instances, broadcasts and enqueuers, on Python workers; and the manual."""

import asyncio
import re
import sys

from support import PACKAGE_PATH, ClientTest

import towline
from towline import Enqueuer, Instance, InstanceSet, OrderedEnqueuer, errors
from towline.v1 import task_pb2


class WorkersTest(ClientTest):
    def host(self, name, *flags):
        flags = ["--name", name, "--processes", 1, "--address", self.address, *flags]
        return self.spawn([sys.executable, "-m", "towline.worker", "stateful", *flags])


class InstancesTest(WorkersTest):
    def test_broadcasts_run_in_one_order_with_a_result_per_rank(self):
        for name in "ba":
            self.host(name, "--label", "role=log")
        logs = InstanceSet.find(self.client, labels={"role": "log"}, count=2)
        self.assertEqual([instance.name for instance in logs], ["a", "b"])
        logs.scatter("log.add", ["for a", "for b"])
        with towline.Client(self.address) as other:
            twin = InstanceSet(other, logs.refs)
            futures = [
                members.submit_broadcast("log.add", f"{name}{number}")
                for number in range(20)
                for name, members in [("x", logs), ("y", twin)]
            ]
            self.assertTrue(all(future.wait().ok for pair in futures for future in pair))
        a, b = logs.broadcast("log.read", returns=list)
        self.assertEqual([(r.index, r.value[0]) for r in (a, b)], [(0, "for a"), (1, "for b")])
        self.assertEqual((len(a.value), a.value[1:]), (41, b.value[1:]))
        self.assertEqual(logs[1].call("log.add", "x" * (5 << 20), returns=int), 42)
        self.assertRaisesRegex(towline.TaskError, "log.erase", logs[0].call, "log.erase")
        self.assertRaisesRegex(ValueError, "1 inputs for 2 instances", logs.scatter, "log.add", [1])
        with self.assertRaisesRegex(errors.FailedPreconditionError, "more than 1"):
            InstanceSet.find(self.client, labels={"role": "log"}, count=1)

    def test_a_handle_never_reaches_a_successor(self):
        worker = self.worker("w")
        instance = Instance.find(self.client, "w")
        self.assertEqual(instance.submit("echo", "x").result(), b"x")
        worker.terminate()
        self.finish(worker)
        self.worker("w")
        with self.assertRaises(towline.TaskError) as raised:
            instance.call("echo")
        self.assertEqual(raised.exception.failure.reason, task_pb2.FAILURE_REASON_STATE_LOST)

        async def successor():
            members = await towline.AsyncInstanceSet.find(self.client.aio, names=["w"])
            return [result.value for result in await members.broadcast("echo", "y")]

        self.assertEqual(asyncio.run(successor()), [b"y"])

    def test_a_search_says_what_is_missing(self):
        find = InstanceSet.find
        self.assertRaisesRegex(TimeoutError, "`w` to connect", Instance.find, self.client, "w", 0)
        self.assertRaisesRegex(
            TimeoutError, "0 of 1", find, self.client, labels={"a": ""}, timeout=0
        )
        self.assertRaisesRegex(ValueError, "names or labels", find, self.client)
        self.assertRaisesRegex(ValueError, "named twice", find, self.client, names=["a", "a"])


class EnqueuerTest(WorkersTest):
    def test_each_producer_keeps_its_order_and_fails_alone(self):
        self.host("w", "--slots", 2)
        with Enqueuer(self.client, "numbers", [(0, 50), (100, 3, "raise")], returns=int) as loader:
            loader.start(workers=2, max_queue_size=4)
            items = []
            while loader.is_running() and (item := loader.get()):
                items.append(item)
            self.assertIsNone(loader.get())
            self.assertFalse(loader.is_running())
        values = [item.value for item in items if item.ok]
        self.assertEqual(sorted(values, key=lambda v: v >= 100), [*range(50), 100, 101, 102])
        [failure] = [item.failure for item in items if not item.ok]
        self.assertRegex(failure.stack_trace, "(?s)in numbers.*the disk is gone")

        # A producer that is killed is not taken for alive, or for finished.
        with Enqueuer(self.client, "numbers", [(0, 0, "die")]) as loader:
            loader.start()
            [item] = loader
            self.assertEqual(item.failure.reason, task_pb2.FAILURE_REASON_WORKER_LOST)

    def test_a_full_queue_pauses_the_producer_and_stop_ends_it(self):
        self.host("w")
        loader = Enqueuer(self.client, "numbers", [(0, -1)], returns=int)
        loader.stop()
        for _ in range(2):
            loader.start(max_queue_size=3)
            self.assertRaisesRegex(errors.FailedPreconditionError, "started already", loader.start)
            [queue] = self.until(lambda: [q for q in self.client.list_queues() if q.blocked_puts])
            self.assertEqual(queue.put, 3)
            self.assertEqual([loader.get().value for _ in range(9)], list(range(9)))
            loader.stop()
            self.assertEqual((self.client.list_queues(), self.client.list_groups()), ([], []))
            self.assertFalse(loader.is_running())
        self.until(lambda: self.client.list_workers()[0].held == 0)

    def test_stop_wakes_the_consumer_and_a_failed_start_leaves_nothing(self):
        for loader in Enqueuer(self.client, "missing"), OrderedEnqueuer(self.client, "missing", 3):
            self.assertRaisesRegex(errors.FailedPreconditionError, "not started", loader.get)
            self.assertRaises(ValueError, loader.start, retries=1, at_most_once=True)
            self.assertEqual((self.client.list_queues(), self.client.list_groups()), ([], []))
            loader.start()
            self.assertRaises(TimeoutError, loader.get, 0)
            get = self.in_thread(loader.get)
            loader.stop()
            self.assertRaisesRegex(
                errors.FailedPreconditionError, "stopped|not started", get.result
            )
        with self.assertRaisesRegex(ValueError, "3 workers for 1 generators"):
            Enqueuer(self.client, "numbers").start(3)

    def test_ordered_items_are_made_ahead_within_the_bound(self):
        self.host("w", "--slots", 3)
        with OrderedEnqueuer(self.client, "square", 20, returns=int) as loader:
            loader.start(workers=3, max_queue_size=4)
            self.until(lambda: [g for g in self.client.list_groups() if g.counts.succeeded == 5])
            self.await_started(7)
            self.assertEqual(self.client.list_groups()[0].counts.total, 7)
            self.go()
            items = [(item.index, item.value if item.ok else None) for item in loader]
            self.assertEqual(items, [(n, None if n == 5 else n * n) for n in range(20)])
            self.assertFalse(loader.is_running())


class ManualTest(ClientTest):
    def test_its_examples_run(self):
        page = (PACKAGE_PATH.parent / "docs/python.md").read_text()
        handlers, *examples = re.findall(r"(?s)```python\n(.*?)```", page)
        (self.home / "work.py").write_text(handlers)
        [command] = re.findall(r"(?m)^python (-m towline.worker .*) &$", page)
        self.spawn([sys.executable, *command.split(), "--address", self.address])
        script = self.finish(self.python("\n".join(examples)))
        self.assertRegex(script.out, r"(?s)0 b'9'\n1 .*decimal integer.*2 b'done'\n.*bottleneck")
        self.assertEqual(script.err, "")
