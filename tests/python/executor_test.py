"""What an Executor does alike on this machine and on a cluster."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import functools
import io
import itertools
import multiprocessing
import operator
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from unittest import mock

import executor_tasks as tasks
from fixture import TIMEOUT_SECONDS, is_alive
from support import PythonTest

import towline
from towline.executor.pickling.pickler import Recipe


class Contract:
    """The tests of a class share one Executor, which has two processes."""

    @classmethod
    def setUpClass(cls):
        rig = PythonTest()
        rig.setUp()
        cls.addClassCleanup(rig.doCleanups)
        cls.enterClassContext(mock.patch("tempfile.tempdir", os.environ["TMPDIR"]))
        # With sys.stdout replaced, an embedded one passes output on as a remote one does.
        with contextlib.redirect_stdout(io.StringIO()):
            cls.pool = cls.make_pool(rig)
            cls.addClassCleanup(cls.pool.kill_workers)
            cls.pool.submit(int).result(TIMEOUT_SECONDS)

    def setUp(self):
        self.home = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.held = []
        self.addCleanup(self.release)

    def occupy(self, count=2):
        self.held += [self.pool.submit(tasks.hold, self.home) for _ in range(count)]
        self.await_started(len(self.held))
        return self.held

    def release(self):
        self.go()
        concurrent.futures.wait(self.held, TIMEOUT_SECONDS)

    def error_of(self, *call):
        return self.pool.submit(*call).exception(TIMEOUT_SECONDS)

    def test_futures_are_the_standard_ones(self):
        self.assertIsInstance(self.pool, concurrent.futures.Executor)
        future = self.pool.submit(dict, fn=1, self=2)
        self.assertIsInstance(future, concurrent.futures.Future)
        self.assertEqual(future.result(), {"fn": 1, "self": 2})
        self.assertEqual((future.done(), future.running(), future.cancel()), (True, False, False))
        self.assertIsNone(future.exception())
        self.assertNotEqual(self.pool.submit(os.getpid).result(), os.getpid())

    def test_wait_and_as_completed(self):
        [slow] = self.occupy(1)
        quick, failing = self.pool.submit(pow, 2, 10), self.pool.submit(int, "x")
        done, rest = concurrent.futures.wait([slow, quick], return_when="FIRST_COMPLETED")
        self.assertEqual((done, rest), ({quick}, {slow}))
        done, rest = concurrent.futures.wait([slow, failing], return_when="FIRST_EXCEPTION")
        self.assertEqual((done, rest), ({failing}, {slow}))
        order = concurrent.futures.as_completed([slow, quick])
        self.assertIs(next(order), quick)
        self.go()
        self.assertIs(next(order), slow)

    def test_waits_time_out_and_the_call_goes_on(self):
        [future] = self.occupy(1)
        self.assertRaises(TimeoutError, future.result, 0.01)
        self.assertRaises(TimeoutError, future.exception, 0)
        self.assertRaises(TimeoutError, next, self.pool.map(tasks.hold, [self.home], timeout=0.01))
        self.go()
        self.assertEqual(str(future.result()), self.words("started")[0])

    def test_a_cancelled_call_never_runs(self):
        list(self.pool.map(abs, range(500)))  # So that the next are prefetched.
        self.held = [self.pool.submit(tasks.hold, self.home) for _ in range(2)]
        waiting = [self.pool.submit(tasks.note, self.home / "ran", n) for n in range(6)]
        self.await_started(2)
        called = []
        waiting[0].add_done_callback(called.append)
        self.until(lambda: not any(future.running() for future in waiting))
        self.assertEqual([future.cancel() for future in waiting[:5]], [True] * 5)
        self.assertEqual([(f.running(), f.cancel()) for f in self.held], [(True, False)] * 2)
        self.assertRaises(CancelledError, waiting[0].result)
        self.assertEqual(concurrent.futures.wait(waiting[:5], 0).done, set(waiting[:5]))
        self.go()
        waiting[5].result()
        self.assertEqual((self.words("ran"), called), (["5"], waiting[:1]))

    def test_cancel_tells_the_truth_in_a_race(self):
        futures = [self.pool.submit(tasks.note, self.home / "ran", n) for n in range(300)]
        cancelled = {n for n in range(299, 0, -7) if futures[n].cancel()}
        concurrent.futures.wait(futures)
        self.assertEqual(sorted(map(int, self.words("ran"))), sorted({*range(300)} - cancelled))

    def test_a_callback_can_submit_and_cancel(self):
        first, _ = self.occupy()
        outcome = concurrent.futures.Future()

        def callback(future):
            outcome.set_result(
                (future.cancel(), self.pool.submit(pow, 2, 3), self.pool.submit(int).cancel())
            )

        first.add_done_callback(callback)
        self.go()
        self.assertEqual(outcome.result(TIMEOUT_SECONDS)[1].result(), 8)

    def test_callbacks_and_unpickling_never_run_on_the_connections_thread(self):
        self.assertEqual(
            self.pool.submit(Recipe, tasks.name_of_thread).result(), "towline-executor"
        )
        [future], names = self.occupy(1), []
        future.add_done_callback(lambda _: names.append(tasks.name_of_thread()))
        self.go()
        self.assertEqual(self.until(lambda: names), ["towline-executor"])

    def test_map_gives_what_the_builtin_does(self):
        for chunksize in 1, 7, 10**6:
            for iterables in [range(2500)], [range(50), itertools.repeat(3)], [[]], [[(1, 2)]]:
                expected = list(map(lambda *row: row, *iterables))
                results = self.pool.map(lambda *row: row, *iterables, chunksize=chunksize)
                self.assertEqual(list(results), expected)
        self.assertEqual(list(self.pool.map(abs)), [])
        self.assertEqual(
            list(self.pool.map(abs, self.pool.map(operator.neg, range(9)))), [*range(9)]
        )
        self.assertRaisesRegex(ValueError, "chunksize", self.pool.map, abs, [1], chunksize=0)

    def test_map_runs_without_being_read(self):
        self.pool.map(functools.partial(tasks.note, self.home / "ran"), range(20))
        self.until(lambda: len(self.words("ran")) == 20)

    def test_map_raises_at_the_failed_item(self):
        results = self.pool.map(lambda x: 6 // x, [1, 2, 0, 3])
        self.assertEqual([next(results), next(results)], [6, 3])
        self.assertRaises(ZeroDivisionError, next, results)
        self.assertEqual(list(results), [])

    def test_a_closed_map_cancels_the_rest(self):
        results = self.pool.map(lambda n, home=self.home: n and tasks.hold(home), range(50))
        self.assertEqual(next(results), 0)
        self.await_started(2)
        results.close()
        group = self.pool._life.pool().groups.own
        self.until(lambda: len(group.owners) == 2)
        self.go()
        self.until(lambda: not group.owners)
        self.assertEqual(len(self.words("started")), 2)

    def test_buffersize_reads_lazily(self):
        source = itertools.count()
        results = self.pool.map(str, source, buffersize=4)
        self.assertEqual(list(itertools.islice(results, 10)), list(map(str, range(10))))
        self.assertEqual(next(source), 14)

    def test_no_call_waits_behind_a_long_one(self):
        list(self.pool.map(abs, range(500)))
        # One call holds its process until all the later ones, which look alike, have run.
        work = lambda n, home=self.home: tasks.note(home / "ran", n) if n else tasks.hold(home)  # noqa: E731
        results = self.pool.map(work, range(300))
        self.until(lambda: len(self.words("ran")) == 299)
        self.go()
        self.assertEqual(len(list(results)), 300)

    def test_run_in_executor(self):
        async def main():
            loop = asyncio.get_running_loop()
            powers = await asyncio.gather(
                *(loop.run_in_executor(self.pool, pow, 2, n) for n in range(5))
            )
            self.occupy()
            with self.assertRaises(TimeoutError):
                await asyncio.wait_for(
                    loop.run_in_executor(self.pool, tasks.note, self.home / "ran", 1), 0.01
                )
            return powers

        self.assertEqual(asyncio.run(main()), [1, 2, 4, 8, 16])
        self.release()
        self.pool.submit(int).result()
        self.assertEqual(self.words("ran"), [])

    def test_many_threads_share_it(self):
        def use(n):
            return sum(self.pool.map(abs, range(n * 100))) + self.pool.submit(abs, n).result()

        with concurrent.futures.ThreadPoolExecutor(6) as threads:
            self.assertEqual(
                list(threads.map(use, range(12))), [sum(range(n * 100)) + n for n in range(12)]
            )

    def test_lambdas_and_closures_travel_both_ways(self):
        futures = [self.pool.submit(lambda n=n: lambda x: x + n) for n in range(3)]
        self.assertEqual([future.result()(10) for future in futures], [10, 11, 12])

    def test_an_exception_has_its_type_and_the_remote_traceback(self):
        error = self.error_of(tasks.wait_for, object)
        self.assertIs(type(error), TypeError)
        text = "".join(traceback.format_exception(error))
        self.assertRegex(text, r"executor_tasks.py\", line \d+, in wait_for\n +while not os.path")
        self.assertNotIn("child.py", text)
        missing = self.error_of(open, "/no/such/file")
        self.assertEqual((type(missing), missing.filename), (FileNotFoundError, "/no/such/file"))
        self.assertEqual(self.error_of(sys.exit, 3).code, 3)
        self.assertIs(type(self.error_of(tasks.fail, CancelledError())), CancelledError)

    def test_exceptions_that_pickle_gets_wrong(self):
        odd = self.error_of(lambda: tasks.fail(tasks.OddError(7, "home")))
        self.assertEqual((type(odd), str(odd), odd.code), (tasks.OddError, "code 7 at home", 7))
        self.assertEqual(str(self.error_of(lambda: tasks.fail(tasks.PrefixedError(7)))), "code 7")
        locked = self.error_of(lambda: tasks.fail(KeyError("key", threading.Lock())))
        self.assertEqual((type(locked), locked.args[0]), (KeyError, "key"))
        huge = self.error_of(lambda: tasks.fail(ValueError("\udcff" * 2_000_000)))
        self.assertEqual(huge.args, ("\udcff" * 2_000_000,))

    def test_such_exceptions_travel_wherever_they_are(self):
        odd = tasks.OddError(7, "home")
        self.assertEqual(str(self.pool.submit(lambda error: error, odd).result()), str(odd))
        group = self.error_of(
            lambda: tasks.fail(ExceptionGroup("both", [odd, KeyError(threading.Lock())]))
        )
        self.assertEqual([*map(type, group.exceptions)], [tasks.OddError, KeyError])
        self.assertEqual((group.message, group.exceptions[0].code), ("both", 7))
        slotted = self.error_of(lambda: tasks.fail(tasks.SlottedError("a.txt")))
        self.assertEqual((slotted.errno, slotted.filename, slotted.size), (2, "a.txt", 5))
        self.assertEqual(str(slotted), "[Errno 2] gone: 'a.txt'")

    def test_what_cannot_be_pickled_names_the_cause(self):
        cases = {
            "cannot pickle '_thread.lock'": (id, threading.Lock()),
            "(?s)cannot pickle '_thread.lock'.*pickling the result": (threading.Lock,),
            "(?s)cannot be loaded.*unpickling the call": (id, tasks.Unloadable()),
            "(?s)cannot be loaded.*unpickling the result": (tasks.Unloadable,),
            "an Executor cannot be pickled": (id, self.pool),
        }
        for cause, call in cases.items():
            self.assertRegex("".join(traceback.format_exception_only(self.error_of(*call))), cause)
        results = self.pool.map(bool, [1, threading.Lock(), 1])
        self.assertTrue(next(results))
        self.assertRaisesRegex(TypeError, "_thread.lock", next, results)
        self.assertRaisesRegex(
            TypeError, "_thread.lock", list, self.pool.map(threading.Lock().acquire, [1])
        )

    def test_a_crash_fails_only_the_guilty_call(self):
        list(self.pool.map(abs, range(500)))
        futures = [self.pool.submit(tasks.crash_on, 70, n, self.home / "ran") for n in range(200)]
        error = futures.pop(70).exception()
        self.assertIsInstance(error, towline.TaskCrashedError)
        self.assertIsInstance(error, BrokenProcessPool)
        self.assertIn("was killed by SIGKILL", str(error))
        self.assertRegex(repr(error), r"^TaskCrashedError\('.*SIGKILL.*'\)$")
        self.assertEqual([future.result() for future in futures], [*range(70), *range(71, 200)])
        self.assertEqual(sorted(map(int, self.words("ran"))), list(range(200)))
        self.assertIn("exited with status 0", str(self.error_of(os._exit, 0)))
        self.assertEqual(len(set(self.pool.map(tasks.meet, [self.home] * 2, [2] * 2))), 2)

    def test_the_death_of_an_idle_process_fails_nothing(self):
        for pid in list(self.pool.map(tasks.meet, [self.home] * 2, [2] * 2)):
            os.kill(pid, 9)
        self.assertEqual(list(self.pool.map(abs, range(20))), list(range(20)))

    def test_retries_cover_exceptions_and_crashes(self):
        for name, otherwise in ("a", lambda: 1 / 0), ("b", lambda: os._exit(1)):
            future = self.pool.options(retries=1).submit(
                tasks.succeed_at, 2, self.home / name, otherwise
            )
            self.assertEqual(future.result(), 2)
        future = self.pool.options(retries=1).submit(
            tasks.succeed_at, 3, self.home / "c", lambda: 1 / 0
        )
        self.assertIsInstance(future.exception(), ZeroDivisionError)
        self.assertEqual(len(self.words("c")), 2)

    def test_a_timeout_kills_the_call_and_what_it_started(self):
        script = f"echo $$ >> {self.home}/started; exec sleep 600"
        future = self.pool.options(timeout=0.5).submit(os.system, script)
        self.assertIsInstance(future.exception(), towline.TaskTimeoutError)
        self.assertRaisesRegex(TimeoutError, "timed out after 0.5 s", future.result)
        self.until(lambda: not any(map(is_alive, self.words("started"))))
        self.assertEqual(self.pool.options(timeout=TIMEOUT_SECONDS).submit(abs, -1).result(), 1)

    def test_what_has_left_the_process_group_ends_with_the_process(self):
        def leave_a_daemon():
            daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
            return os.getpid(), daemon.pid

        pid, daemon = self.pool.submit(leave_a_daemon).result()
        self.assertTrue(is_alive(daemon))
        os.kill(pid, 9)
        self.until(lambda: not is_alive(daemon))

    def test_resources_keep_calls_apart(self):
        with_gpu = self.pool.options(resources={"gpu": 1})
        self.held = [with_gpu.submit(tasks.hold, self.home) for _ in range(2)]
        self.await_started(1)
        self.assertEqual(self.pool.submit(abs, -1).result(), 1)
        self.assertEqual([future.running() for future in self.held], [True, False])

    def test_a_higher_priority_goes_first(self):
        with_gpu = self.pool.options(resources={"gpu": 1})
        self.held = [with_gpu.submit(tasks.hold, self.home)]
        self.await_started(1)
        futures = [
            with_gpu.options(priority=n).submit(tasks.note, self.home / "ran", n) for n in (1, 3, 2)
        ]
        self.assertFalse(futures[-1].running())
        self.go()
        concurrent.futures.wait(futures)
        self.assertEqual(self.words("ran"), ["3", "2", "1"])

    def test_put_is_unpickled_once_in_each_process(self):
        table = self.pool.put(tasks.Counted(os.urandom(4 << 20)))

        def look(_, nested):
            return os.getpid(), tasks.loads, len(nested["table"].data), nested["table"] is table

        seen = set(self.pool.map(look, range(100), itertools.repeat({"table": table})))
        self.assertEqual({row[1:] for row in seen}, {(1, 4 << 20, True)})
        self.assertRaisesRegex(pickle.PicklingError, "only for that Executor", pickle.dumps, table)

    def test_a_put_object_is_dropped_with_its_last_use(self):
        def count():
            import gc

            return sum(type(thing) is tasks.Unloadable for thing in gc.get_objects())

        self.occupy()
        ref = self.pool.put(Recipe(tasks.Unloadable))
        future = self.pool.submit(lambda _: count(), ref)
        del ref
        self.release()
        self.assertEqual(future.result(), 1)
        names = (self.home / str(number) for number in itertools.count())

        def counts():
            (folder := next(names)).mkdir()
            return list(self.pool.map(lambda f: tasks.meet(f, 2) and count(), [folder] * 2))

        self.until(lambda: counts() == [0, 0])

    def test_large_arguments_results_and_functions(self):
        data = os.urandom(5 << 20)
        self.assertEqual(list(self.pool.map(bytes, [b"a", data, b"b"])), [b"a", data, b"b"])
        self.assertEqual(self.pool.submit(bytes, data).result(), data)
        self.assertEqual(list(self.pool.map(lambda n: data[n], range(9))), list(data[:9]))

    def test_prints_come_before_the_result(self):
        def chatter():
            print("é" * 200_000, end="")
            os.system("echo ' and a child'")
            print("trouble", file=sys.stderr)
            sys.stdout.flush()
            ctypes.CDLL(None).printf(b"!")

        with (
            contextlib.redirect_stdout(io.StringIO()) as out,
            contextlib.redirect_stderr(io.StringIO()) as err,
        ):
            self.pool.submit(chatter).result()
            self.assertEqual(
                out.getvalue().replace(" and a child\n", "", 1).strip("!"), "é" * 200_000
            )
            self.assertIn("!", out.getvalue())
            self.assertIn(" and a child\n", out.getvalue())
            self.error_of(lambda: (print("last words", file=sys.stderr), os._exit(1)))
            self.assertEqual(err.getvalue(), "trouble\nlast words\n")
            self.held = [
                self.pool.submit(lambda home: (print("alive"), tasks.hold(home)), self.home)
            ]
            self.until(lambda: out.getvalue().endswith("alive\n"))

    def test_a_call_may_fork(self):
        def nested():
            with multiprocessing.get_context("fork").Pool(2) as inner:
                return inner.map(abs, [-1, -2])

        self.assertEqual(self.pool.submit(nested).result(), [1, 2])


class EmbeddedTest(Contract, PythonTest):
    @staticmethod
    def make_pool(rig):
        return towline.Executor(2, capacity={"gpu": 1}, required_labels={"only": "on a cluster"})


class ClusterTest(Contract, PythonTest):
    @staticmethod
    def make_pool(rig):
        rig.serve()
        flags = ["--address", rig.address, "--processes", 2, "--resource", "gpu=1"]
        rig.spawn([sys.executable, "-m", "towline.worker", "--pickle", *flags])
        return towline.Executor(address=rig.address)
