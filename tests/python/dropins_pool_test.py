"""`towline.Pool`. What the standard Pool promises too is checked on both."""

import functools
import gc
import itertools
import multiprocessing.pool
import operator
import os
import pickle
import queue
import signal
import sys
import threading
import time
from concurrent.futures.process import BrokenProcessPool
from unittest import mock

import executor_tasks as tasks
from fixture import is_alive
from support import PythonTest

import towline

inverse = functools.partial(operator.truediv, 1)


class Contract:
    """Has `make`, the class of the Pool."""

    def pool(self, *arguments, **settings):
        return self.enterContext(self.make(*arguments, **settings))

    def test_calls_and_maps(self):
        pool = self.pool(2)
        self.assertEqual(pool.apply(int, ["ff"], {"base": 16}), 255)
        self.assertEqual(pool.apply(func=dict, kwds={"function": 1}), {"function": 1})
        expected = list(range(50))
        for size in None, 1, 7, 100:
            self.assertEqual(pool.map(abs, (-n for n in expected), size), expected)
            self.assertEqual(pool.starmap(max, ([n, 0] for n in expected), size), expected)
        for size in 1, 7:
            self.assertEqual(list(pool.imap(abs, expected, size)), expected)
            self.assertCountEqual(pool.imap_unordered(abs, expected, size), expected)
        self.assertEqual(pool.map(list, ["ab"]), [["a", "b"]])
        self.assertEqual(pool.apply(ValueError, ["returned"]).args, ("returned",))
        self.assertEqual([pool.map(abs, []), list(pool.imap(abs, []))], [[], []])
        self.assertRaises(ZeroDivisionError, pool.map, inverse, [1, 0, 2])
        self.assertRaises(TypeError, pool.starmap_async(max, [1]).get)
        for wrong in (5,), ((), 5), ((), {1: 2}):
            self.assertRaises(TypeError, pool.apply_async(dict, *wrong).get)
        self.assertIsInstance(pool.apply_async(dict), multiprocessing.pool.AsyncResult)

    def test_a_result_that_is_not_ready(self):
        result = self.pool(1).apply_async(tasks.hold, [self.home])
        result.wait(0.01)
        self.assertFalse(result.ready())
        self.assertRaisesRegex(ValueError, "not ready", result.successful)
        self.assertRaises(multiprocessing.TimeoutError, result.get, 0.01)
        self.go()
        self.assertEqual([str(result.get())], self.words("started"))
        self.assertTrue(result.ready() and result.successful())

    def test_callbacks_run_on_one_thread_before_the_result_is_ready(self):
        pool, heard, threads = self.pool(2), [], set()

        def hear(value):
            threads.add(threading.current_thread())
            heard.append(type(value) if isinstance(value, Exception) else value)

        both = {"callback": hear, "error_callback": hear}
        pool.apply_async(abs, [-1], **both).wait()
        pool.map_async(abs, [-1, -2], **both).wait()
        pool.starmap_async(pow, [(2, 3)], **both).wait()
        (failed := pool.map_async(inverse, [0, 1, 0], **both)).wait()
        self.assertEqual(heard, [1, [1, 2], [8], ZeroDivisionError])
        self.assertFalse(failed.successful())
        self.assertEqual(len(threads - {threading.current_thread()}), 1)

    def test_a_map_fails_only_once_all_its_calls_have_ended(self):
        result = self.pool(2).map_async(tasks.wait_for, [None, self.home / "go"], 1)
        self.assertRaises(multiprocessing.TimeoutError, result.get, 0.5)
        self.go()
        self.assertRaises(TypeError, result.get)

    def test_imap_times_out_and_imap_unordered_overtakes(self):
        pool, paths = self.pool(3), [self.home / "go", self.home]
        ordered = pool.imap(tasks.wait_for, paths)
        unordered = pool.imap_unordered(tasks.wait_for, paths)
        self.assertIsNone(unordered.next())
        for results in ordered, unordered:
            self.assertRaises(multiprocessing.TimeoutError, results.next, timeout=0.01)
        self.go()
        self.assertEqual([len(list(ordered)), len(list(unordered))], [2, 1])

    def test_imap_goes_on_after_an_item_fails_but_not_after_a_chunk_or_its_iterable(self):
        pool = self.pool(2)
        results = pool.imap(inverse, [1, 0, 2])
        self.assertEqual(next(results), 1)
        self.assertRaises(ZeroDivisionError, next, results)
        self.assertEqual(list(results), [0.5])

        results = pool.imap(inverse, [1, 0, 2, 4], 2)
        self.assertRaises(ZeroDivisionError, next, results)
        self.assertEqual(list(results), [])

        results = pool.imap(abs, (int(text) for text in "1x2"))
        self.assertEqual(next(results), 1)
        self.assertRaises(ValueError, next, results)
        self.assertEqual(list(results), [])

    def test_imap_reads_an_iterable_that_waits_for_its_results(self):
        inputs = queue.SimpleQueue()
        results = self.pool(1).imap(functools.partial(operator.mul, 2), iter(inputs.get, 16))
        inputs.put(1)
        seen = [inputs.put(result) or result for result in results]
        self.assertEqual(seen, [2, 4, 8, 16])

    def test_close_and_join_wait_for_calls_callbacks_and_processes(self):
        pool, heard = self.pool(1), []
        self.assertRaisesRegex(ValueError, "^Pool is still running$", pool.join)
        pool.apply_async(tasks.hold, [self.home], callback=heard.append)
        results = pool.imap(abs, range(500))
        pool.close()
        for method in pool.apply_async, pool.map, pool.starmap, pool.imap, pool.imap_unordered:
            self.assertRaisesRegex(ValueError, "^Pool not running$", method, abs, [1])
        self.assertRaisesRegex(ValueError, "^Pool not running$", pool.__enter__)
        self.go()
        pool.join()
        self.assertFalse(is_alive(heard[0]))
        self.assertEqual(list(results), list(range(500)))

    def test_the_end_of_a_with_block_kills_the_calls(self):
        with self.make(1) as pool:
            pool.apply_async(tasks.hold, [self.home])
            self.await_started(1)
        pool.join()
        self.assertFalse(is_alive(self.words("started")[0]))

    def test_initializer_and_maxtasksperchild(self):
        pool = self.pool(1, tasks.configure, ["set"], 2)
        pids = [pool.apply(os.getpid) for _ in range(4)]
        self.assertEqual([pids.count(pid) for pid in pids], [2] * 4)
        self.assertEqual(pool.apply(tasks.get_setting), "set")

    def test_wrong_arguments(self):
        for kind, message, settings in [
            (ValueError, "Number of processes must be at least 1", {"processes": 0}),
            (
                ValueError,
                "maxtasksperchild must be a positive int or None",
                {"maxtasksperchild": 0},
            ),
            (TypeError, "initializer must be a callable", {"initializer": 1}),
        ]:
            self.assertRaisesRegex(kind, f"^{message}$", self.make, **settings)
        pool = self.pool(1)
        self.assertRaisesRegex(ValueError, r"^Chunksize must be 1\+, not 0$", pool.imap, abs, [], 0)
        self.assertRaisesRegex(NotImplementedError, "cannot be passed", pickle.dumps, pool)
        self.assertRaises(TypeError, pool.apply_async(id, [(n for n in [])]).get)


class StandardPoolTest(Contract, PythonTest):
    make = staticmethod(multiprocessing.get_context("spawn").Pool)

    def setUp(self):
        super().setUp()
        # Its processes would run the test runner again.
        main = vars(sys.modules["__main__"])
        self.addCleanup(main.__setitem__, "__file__", main.pop("__file__"))


class PoolTest(Contract, PythonTest):
    make = towline.Pool

    def setUp(self):
        super().setUp()
        self.enterContext(mock.patch("tempfile.tempdir", self.env["TMPDIR"]))

    def test_a_killed_process_fails_only_its_own_call(self):
        pool = self.pool(2)
        crash = functools.partial(tasks.crash_on, 1, log=self.home / "log")
        self.assertRaisesRegex(towline.TaskCrashedError, "SIGKILL", pool.map, crash, range(3))
        results = pool.imap(crash, range(3))
        self.assertEqual(next(results), 0)
        self.assertRaises(towline.TaskCrashedError, next, results)
        self.assertEqual(list(results), [2])
        pool.close()
        pool.join()

    def test_the_executors_arguments_pass_through(self):
        self.serve()
        self.spawn([sys.executable, "-m", "towline.worker", "--pickle", "--address", self.address])
        pool = self.pool(address=self.address, retries=1)
        result = pool.apply_async(tasks.hold, [self.home])
        self.await_started(1)
        os.kill(int(self.words("started")[0]), signal.SIGKILL)
        self.go()
        self.assertEqual(str(result.get()), self.words("started")[1])
        self.assertRaisesRegex(TypeError, "no option 'adress'", towline.Pool, adress="")

    def test_terminate_leaves_nobody_waiting(self):
        pool, heard, inputs = self.pool(1), [], queue.SimpleQueue()
        self.addCleanup(inputs.put, None)
        result = pool.apply_async(tasks.hold, [self.home], error_callback=heard.append)
        results = pool.imap(abs, iter(inputs.get, None))
        pool.terminate()
        pool.join()
        self.assertRaisesRegex(BrokenProcessPool, "terminated", result.get)
        self.assertRaisesRegex(BrokenProcessPool, "terminated", next, results)
        self.assertEqual(heard, [])

    def test_a_callback_may_raise_submit_or_terminate(self):
        pool, later = self.pool(2), []
        with self.assertLogs("towline") as logs:
            self.assertEqual(pool.apply_async(abs, [0], callback=inverse).get(), 0)
            first = pool.apply_async(
                abs, [-2], callback=lambda n: later.append(pool.apply_async(inverse, [n]))
            )
            first.wait()
        self.assertIn("ZeroDivisionError", logs.output[0])
        self.assertEqual(later[0].get(), 0.5)
        pool.apply_async(time.sleep, [600])
        self.assertEqual(pool.apply_async(abs, [-3], callback=lambda _: pool.terminate()).get(), 3)
        pool.join()

    def test_imap_reads_only_so_far_ahead(self):
        pool, read = self.pool(1), []
        results = pool.imap(tasks.hold, (read.append(n) or self.home for n in itertools.count()))
        self.await_started(1)
        self.assertRaises(multiprocessing.TimeoutError, results.next, 0.1)
        self.assertLess(len(read), 100)
        self.go()
        self.assertEqual(len(list(itertools.islice(results, 300))), 300)

    def test_stop_iteration_does_not_pass_for_the_end(self):
        results = self.pool(1).imap(tasks.fail, [StopIteration()])
        self.assertRaisesRegex(RuntimeError, "StopIteration", list, results)

    def test_a_failing_initializer_fails_the_calls(self):
        pool = self.pool(1, tasks.fail, [KeyError("no model")])
        for call in pool.map, lambda *arguments: list(pool.imap(*arguments)), pool.apply:
            self.assertRaisesRegex(BrokenProcessPool, "no model", call, abs, [1])
        pool.close()
        pool.join()

    def test_a_dropped_pool_ends_after_its_calls(self):
        before = set(threading.enumerate())
        result = towline.Pool(1).apply_async(tasks.hold, [self.home])
        gc.collect()
        self.go()
        pid = result.get()
        self.until(lambda: not is_alive(pid))
        self.until(
            lambda: all(t.name != "towline-callbacks" for t in {*threading.enumerate()} - before)
        )

    def test_ctrl_c_ends_a_script_and_its_calls(self):
        script = self.python("""
            import executor_tasks, towline
            with towline.Pool(2) as pool:
                pool.map(lambda _: executor_tasks.hold("."), range(20))
        """)
        self.await_started(2)
        script.send_signal(signal.SIGINT)
        self.finish(script, -signal.SIGINT, says="KeyboardInterrupt")
        self.assertFalse(any(map(is_alive, self.words("started"))))

    def test_a_group_resumes_item_by_item(self):
        source = """
            import sys, towline

            def square(n):
                print(n)
                return n * n

            numbers = range(int(sys.argv[1]))
            with towline.Pool(2, group="squares") as pool:
                assert pool.map(square, numbers) == [n * n for n in numbers]
        """
        for count, ran in (20, range(20)), (30, range(20, 30)):
            printed = self.finish(self.python(source, count)).out
            self.assertCountEqual(map(int, printed.split()), ran)
