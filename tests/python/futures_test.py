"""The Client's futures in `concurrent.futures`, and those of tasks that a group has already."""

import concurrent.futures
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, as_completed, wait

from fixture import TIMEOUT_SECONDS
from support import ClientTest

import towline
from towline import TaskError, errors


def invert(n: int) -> float:
    return 1 / n


def total(count: int, task: towline.TaskContext) -> int:
    first = [task.submit("echo", n, returns=int) for n in range(count)]
    assert not wait(first).not_done
    second = [task.submit("echo", n, returns=int) for n in range(count)]
    return sum(future.result() for future in as_completed(first + second))


class WaitTest(ClientTest):
    def setUp(self):
        super().setUp()
        self.enterContext(towline.Worker(invert, total, address=self.address))

    def test_each_future_is_given_once_whenever_it_ends(self):
        futures = self.client.submit_many(None, "echo", range(3000), returns=int)
        futures[0].result()
        with towline.Client(self.address) as other:
            futures.append(other.submit(None, "echo", bytes(4 << 20)))
            with concurrent.futures.ThreadPoolExecutor() as threads:
                futures.append(threads.submit(int))
            self.assertCountEqual(as_completed(futures, TIMEOUT_SECONDS), futures)
        self.assertTrue(all(future.done() for future in futures))

    def test_wait_returns_as_it_is_told(self):
        never = self.client.submit(None, "absent")
        self.assertEqual(wait([never], timeout=0.01), (set(), {never}))
        self.assertRaises(TimeoutError, list, as_completed([never], timeout=0.01))
        self.assertRaises(TimeoutError, never.exception, 0)
        good = self.client.submit(None, "invert", 2)
        self.assertEqual(wait([never, good], return_when=FIRST_COMPLETED).done, {good})
        bad = self.client.submit(None, "invert", 0)
        for _ in "while it runs", "once it has failed":
            self.assertEqual(wait([never, good, bad], None, FIRST_EXCEPTION).done, {good, bad})
        self.assertIsNone(good.exception())
        self.assertIsInstance(bad.exception(), TaskError)

    def test_a_cancellation_a_refusal_and_closing_end_a_wait(self):
        cancelled, closed = self.client.submit_many(None, "absent", [1, 2])
        self.client.enqueue("sealed", "echo", [1], seal=True)
        refused = self.client.submit("sealed", "echo")
        waiting = self.in_thread(wait, [cancelled, closed, refused])
        self.assertIsInstance(refused.exception(), errors.FailedPreconditionError)
        cancelled.cancel()
        cancelled.wait()
        self.client.close()
        self.assertEqual(waiting.result(TIMEOUT_SECONDS).not_done, set())
        self.assertEqual([f.cancelled() for f in (cancelled, closed)], [True, False])

    def test_a_handler_that_waits_gives_its_only_slot_to_its_children(self):
        self.assertEqual(self.client.launch("total", 4, returns=int, timeout=TIMEOUT_SECONDS), 12)


class KnownTasksTest(ClientTest):
    """A session has room for 16,384 open waits."""

    def test_a_script_that_submits_one_by_one_runs_again(self):
        count = 17_000
        keys = [str(n) for n in range(count)]
        self.client.enqueue("g", "invert", range(1, count + 1), keys=keys)
        self.worker("w")
        self.client.submit("g", "echo").result()
        futures = [
            self.client.submit("g", "invert", n + 1, key=keys[n], returns=float)
            for n in [*range(count), 0, 0]
        ]
        futures[-1].accepted()
        with towline.Worker(invert, address=self.address):
            values = [future.result(TIMEOUT_SECONDS) for future in futures]
        self.assertEqual(values, [1 / n for n in [*range(1, count + 1), 1, 1]])

    def test_the_waits_for_tasks_that_trickle_in_are_joined(self):
        self.client.enqueue("g", "invert", range(1, 101), keys=[str(n) for n in range(1, 101)])
        self.worker("w")
        self.client.submit("g", "echo").result()
        futures = []
        for n in 2 * [*range(1, 101)]:
            futures.append(self.client.submit("g", "invert", n, key=str(n), returns=float))
            futures[-1].accepted()
        self.assertLess(len(futures[0].aio._tracker._watches), 40)
        with towline.Worker(invert, address=self.address):
            values = [future.result(TIMEOUT_SECONDS) for future in futures]
        self.assertEqual(values, 2 * [1 / n for n in range(1, 101)])
