"""Handlers and their context, in a worker in this process."""

import asyncio
import contextlib
import functools
import itertools
import os
import sqlite3
import threading

from fixture import TIMEOUT_SECONDS
from support import ClientTest

import towline
from towline import AsyncTaskContext, TaskContext, TaskError, errors
from towline.v1 import task_pb2


class WorkerCase(ClientTest):
    def setUp(self):
        super().setUp()
        self.gate = threading.Event()
        self.seen = []

    def work(self, *handlers, name="w", **options):
        worker = towline.Worker(*handlers, address=self.address, name=name, **options)
        stack = self.enterContext(contextlib.ExitStack())
        stack.enter_context(worker)
        stack.callback(worker.drain, 0)
        stack.callback(self.gate.set)
        self.until(lambda: name in [info.name for info in self.client.list_workers()])
        return worker

    def launch(self, handler, value=None, **options):
        return self.client.launch(handler, value, timeout=TIMEOUT_SECONDS, **options)

    def failure(self, handler, value=None, **options):
        with self.assertRaises(TaskError) as caught:
            self.launch(handler, value, **options)
        return caught.exception.failure

    def hold(self, data):
        """A handler that waits for the gate, if its input is not empty."""
        if data:
            self.seen.append(data)
            self.gate.wait(TIMEOUT_SECONDS)
        return data


class HandlerTest(WorkerCase):
    def test_annotations_decode_the_input(self):
        @towline.handler("text.upper")
        def upper(text: str) -> str:
            return text.upper()

        def raw(data):
            return data[::-1]

        async def scale(
            task: AsyncTaskContext, x: int, by: "float | None" = 2.0, *, unit: str = ""
        ):
            return f"{x * by}{unit} at {task.index}"

        def total(*numbers: int, **named: int):
            return {"sum": sum(numbers), **named}

        def message(ref: task_pb2.TaskRef):
            return task_pb2.TaskRef(index=ref.index + 1)

        def optional(n: int = 5):
            return n

        self.work(upper, raw, scale, total, message, optional)
        self.assertEqual(self.launch("text.upper", "é", returns=str), "É")
        self.assertEqual(self.launch("scale", 3), b"6.0 at 1")
        self.assertEqual(
            self.launch("scale", towline.pack_arguments(3, 0.5, unit="m")), b"1.5m at 2"
        )
        packed = towline.pack_arguments(1, 2, k=3)
        self.assertEqual(self.launch("total", packed, returns=dict), {"sum": 3, "k": 3})
        self.assertEqual(
            self.launch("message", task_pb2.TaskRef(index=1), returns=task_pb2.TaskRef).index, 2
        )
        self.assertEqual([self.launch("optional"), self.launch("optional", 6)], [b"5", b"6"])
        large = os.urandom(5 << 20)
        self.assertEqual(
            [self.launch("raw", large), self.launch("echo", large)], [large[::-1], large]
        )
        self.assertIn(
            "bad input: expected a decimal integer", self.failure("scale", "three").message
        )
        self.assertIn("too many positional arguments", self.failure("raw", (1, 2)).message)

    def test_a_failure_has_its_traceback_and_the_worker_goes_on(self):
        def divide(n: int):
            return 6 // n

        def leave():
            raise SystemExit("\udcff" * 100_000)

        self.work(divide, leave, towline.handler("odd")(lambda: object()))
        failure = self.failure("divide", 0, retries=1, retry_backoff=0.001)
        self.assertEqual((failure.attempts, failure.worker), (2, "w"))
        self.assertRegex(failure.message, "^ZeroDivisionError: ")
        self.assertRegex(failure.stack_trace, r"^Traceback.*\n.*worker_test.py.*\n +return 6 // n")
        self.assertIn("SystemExit", self.failure("leave").message)
        failure = self.failure("odd")
        self.assertEqual(failure.reason, task_pb2.FAILURE_REASON_INVALID_OUTPUT)
        self.assertIn("object has no codec", failure.message)
        self.assertEqual(self.launch("divide", 2), b"3")

    def test_what_cannot_be_a_handler_is_refused(self):
        def unreadable(thing: threading.Thread):
            pass

        cases = [
            (TypeError, "`thing` of the handler `unreadable`.*no codec", [unreadable], {}),
            (ValueError, "two handlers `hold`", [self.hold, self.hold], {}),
            (ValueError, "reserved", [towline.handler("towline.mine")(lambda: 1)], {}),
            (ValueError, "slots", [self.hold], {"slots": 0}),
        ]
        for kind, cause, handlers, options in cases:
            self.assertRaisesRegex(kind, cause, towline.Worker, *handlers, **options)
        self.assertRaisesRegex(RuntimeError, "outside a handler", towline.current_task)

    def test_async_handlers_share_a_thread_up_to_the_slots(self):
        barrier = asyncio.Barrier(5)
        running = set()

        def traced(function):
            return functools.wraps(function)(lambda *args: function(*args))

        @traced
        async def meet(n: int):
            running.add(n)
            self.seen.append(len(running))
            await barrier.wait()
            running.remove(n)
            return threading.get_ident()

        self.work(meet, slots=5)
        self.assertEqual(len({result.value for result in self.client.map("meet", range(20))}), 1)
        self.assertEqual(max(self.seen), 5)

    def test_a_handler_cannot_end_the_event_loop(self):
        async def leave():
            raise SystemExit(7)

        async def delegate():
            await asyncio.create_task(leave())

        async def halt():
            asyncio.get_running_loop().stop()
            await asyncio.sleep(0)
            return "went on"

        self.work(delegate, halt)
        self.assertEqual(self.failure("delegate").message, "SystemExit: 7")
        self.assertEqual(self.launch("halt"), b"went on")

    def test_cancellation_and_time_outs_reach_the_handler(self):
        def plain(task: TaskContext):
            self.seen.append("began")
            self.seen.append((task.wait_for_cancellation(TIMEOUT_SECONDS), task.cancelled))

        async def awaiting():
            self.seen.append("began")
            try:
                await asyncio.sleep(TIMEOUT_SECONDS)
            except asyncio.CancelledError:
                self.seen.append((True, towline.current_task().cancelled))
                raise

        self.work(plain, awaiting)
        for name in "plain", "awaiting":
            self.seen.clear()
            future = self.client.submit(None, name)
            self.until(lambda: self.seen)
            self.assertTrue(future.cancel())
            failure = self.failure(name, task_timeout=1)
            self.assertEqual(failure.reason, task_pb2.FAILURE_REASON_TIMED_OUT)
            self.until(lambda: self.seen == ["began", (True, True)] * 2)

    def test_nested_tasks_give_up_the_one_slot(self):
        def fibonacci(n: int, task: TaskContext):
            return (
                n
                if n < 2
                else sum(r.value for r in task.map("fibonacci", [n - 1, n - 2], returns=int))
            )

        async def both(n: int, task: AsyncTaskContext):
            child = await task.submit("fibonacci", n, returns=int)
            return sum(
                await asyncio.gather(child.result(), task.launch("fibonacci", n + 1, returns=int))
            )

        self.work(fibonacci, both, slots=1)
        self.assertEqual(self.launch("both", 6, returns=int), 21)

    def test_wait_says_why_a_parent_waits(self):
        def parent(task: TaskContext):
            return task.launch("resize", "x")

        self.work(parent)
        self.client.submit("g", "parent", "x")
        wait = self.start("wait", "g")
        self.until(lambda: "1 task waiting: no worker has handler `resize`" in wait.err, wait)

    def test_a_retried_parent_finds_its_children(self):
        def parent(task: TaskContext):
            value = task.submit("child", "x").result()
            if task.attempt == 1:
                raise OSError("once")
            return value

        self.work(parent, towline.handler("child")(lambda data: self.seen.append(data) or data))
        self.assertEqual((self.launch("parent", retries=1), self.seen), (b"x", [b"x"]))

    def test_the_context_has_the_shared_packet_dependencies_and_events(self):
        def sizes(task: TaskContext):
            task.publish("progress", task.index)
            return [len(task.shared()), *map(len, task.dependencies()), task.resources]

        self.work(sizes, resources={"gpu": 2}, labels={"zone": "a"})
        events = self.client.subscribe("progress")
        for size in 3, 700_000, 4 << 20:
            needed = self.client.submit_many("first", "echo", [bytes(size), b"x", bytes(size)])
            options = {"shared": bytes(size), "dependencies": needed, "resources": {"gpu": 1}}
            results = self.client.map(
                "sizes", [None] * 2, returns=list, required_labels={"zone": "a"}, **options
            )
            self.assertEqual([r.value for r in results], [[size, size, 1, size, {"gpu": 1}]] * 2)
            self.assertEqual({events.get(TIMEOUT_SECONDS).value for _ in range(2)}, {b"0", b"1"})


class StreamTest(WorkerCase):
    def test_prefetched_tasks_leave_a_worker_whose_task_computes(self):
        def spin(data):
            self.seen.append(towline.current_task().worker)
            while data and not self.gate.is_set():
                pass

        self.work(spin, name="busy")
        self.client.enqueue("g", "spin", [b""] * 300)
        self.client.wait_all("g")
        futures = self.client.submit_many("g", "spin", [b"long", *[b""] * 50])
        self.until(lambda: len(self.seen) == 301)
        self.work(spin, name="idle")
        for future in futures[1:]:
            future.result(TIMEOUT_SECONDS)
        self.assertEqual(self.seen[300:], ["busy"] + ["idle"] * 50)

    def test_a_restart_of_the_coordinator_reruns_nothing(self):
        def parent(task: TaskContext):
            self.seen.append("parent")
            return task.launch("hold", "child")

        self.work(parent, self.hold, slots=2)
        futures = [self.client.submit("g", "hold", "alone"), self.client.submit("g", "parent")]
        self.until(lambda: len(self.seen) == 3)
        self.restart()
        self.until(lambda: [info.held for info in self.client.list_workers()] == [3])
        self.server.destroy()
        self.gate.set()
        self.serve()
        self.assertEqual(
            [future.result(TIMEOUT_SECONDS) for future in futures], [b"alone", b"child"]
        )
        self.assertEqual(len(self.seen), 3)

    def test_a_drain_finishes_what_runs_and_takes_nothing_new(self):
        self.work(self.hold)
        futures = self.client.submit_many("g", "hold", ["a", "b"])
        self.until(lambda: self.seen)
        self.client.drain_worker("w")
        self.gate.set()
        self.until(lambda: not self.client.list_workers())
        self.assertEqual((futures[0].result(), futures[1].done(), self.seen), (b"a", False, [b"a"]))

    def test_a_worker_whose_name_is_taken_leaves(self):
        first = towline.Worker(self.hold, address=self.address, name="w")
        ended = self.in_thread(first.run)
        self.until(self.client.list_workers)
        self.work(self.hold)
        self.assertIsInstance(ended.exception(TIMEOUT_SECONDS), errors.AbortedError)


class GeneratorTest(WorkerCase):
    def items(self, name):
        """All of a queue's, and then the message of its failure, if there is one."""
        found = []
        try:
            for item in (consumer := self.client.attach_queue(name).consumer(returns=int)):
                consumer.ack(item)
                found.append(item.value)
        except TaskError as error:
            found.append(error.failure.message)
        return found

    def test_items_arrive_in_order_and_an_error_after_them(self):
        def plain(count: int):
            yield from range(count)
            return "done"

        async def failing(count: int):
            for number in range(count):
                yield number
            raise OSError("worn out")

        self.work(plain, failing)
        for name, last in ("plain", []), ("failing", ["OSError: worn out"]):
            self.client.open_queue(name, max_items=100, writers=1)
            future = self.client.submit(None, name, 1000, yield_to=name)
            self.assertEqual(self.items(name), [*range(1000), *last])
            self.assertEqual(future.wait().packet.data, b"" if last else b"done")
        self.assertIn("need a queue to yield to", self.failure("plain", 1).message)

    def test_a_full_queue_pauses_the_generator_and_frees_its_slot(self):
        def endless():
            try:
                for number in itertools.count():
                    self.seen.append(number)
                    yield number
            finally:
                self.seen.append("closed")

        self.work(endless, slots=1)
        self.client.open_queue("q", max_items=4)
        future = self.client.submit(None, "endless", yield_to="q")
        self.until(lambda: [queue.blocked_puts for queue in self.client.list_queues()] == [1])
        self.assertEqual(self.launch("echo", "free"), b"free")
        self.assertEqual(self.seen, [0, 1, 2, 3, 4])
        future.cancel()
        self.until(lambda: self.seen[-1] == "closed")

    def test_a_deterministic_generator_repeats_no_item(self):
        def flaky(task: TaskContext):
            yield from range(3 * task.attempt)
            assert task.attempt == 2

        self.work(flaky)
        self.client.open_queue("q", writers=1)
        self.client.submit(None, "flaky", yield_to="q", deterministic=True, retries=1)
        self.assertEqual(self.items("q"), list(range(6)))


class InstanceTest(WorkerCase):
    def call(self, method, value=None):
        return self.client.submit(None, method, value, workers=["w"])

    def test_sync_mode_keeps_state_and_runs_one_call_at_a_time(self):
        @towline.handler
        class Log(threading.Thread):
            def __init__(self):
                self.entries = []
                self.db = sqlite3.connect(":memory:")  # Of use only on this thread.

            def add(self, entry: int, task: TaskContext):
                before = list(self.entries)
                if entry % 50 == 0:
                    task.launch("echo")
                self.entries = [*before, entry]

            def read(self):
                self.db.close()
                return self.entries

            def _secret(self):
                return "secret"

        self.work(Log, slots=4)
        self.work(self.hold, name="helper")
        for number in range(200):
            self.call("add", number)
        self.assertIn("bad input", self.call("add", "x").wait().failure.message)
        self.assertEqual(self.launch("read", workers=["w"], returns=list), list(range(200)))
        for hidden in "_secret", "start", "__init__":
            self.assertIn(hidden, self.call(hidden).wait().failure.message)

    def test_async_mode_starts_in_order_and_answers_each_call_when_it_ends(self):
        test = self

        @towline.handler("model", methods=["slow", "note", "block"])
        class Model:
            def __init__(self):
                self.released = asyncio.get_event_loop().create_future()

            async def slow(self):
                await self.released

            async def note(self, entry):
                test.seen.append(len(entry))
                if not entry:
                    self.released.set_result(None)

            def block(self):
                test.gate.wait(TIMEOUT_SECONDS)

            def unlisted(self):
                pass

        self.work(Model)
        slow, blocked = self.call("model.slow"), self.call("model.block")
        sizes = [4 << 20, *range(1, 100)]
        for future in [self.call("model.note", bytes(size)) for size in sizes]:
            future.result(TIMEOUT_SECONDS)
        self.assertEqual((self.seen, slow.done(), blocked.done()), (sizes, False, False))
        self.call("model.note")
        slow.result(TIMEOUT_SECONDS)
        self.assertFalse(self.call("model.unlisted").wait().ok)

    def test_pinned_calls_keep_their_order_past_one_that_parks(self):
        def note(entry: int, task: TaskContext):
            self.seen.append(entry)
            if entry % 20 == 0:
                task.launch("echo")

        self.work(note)
        for future in [self.call("note", number) for number in range(200)]:
            future.result(TIMEOUT_SECONDS)
        self.assertEqual(self.seen, list(range(200)))
