"""The joblib backend. `make test` has Debian's old joblib, and `make test-conda` a new one."""

import functools
import multiprocessing
import os
import random
import signal
import sys
import unittest
import warnings
import weakref
from unittest import mock

import executor_tasks as tasks
import joblib
import numpy
from fixture import is_alive
from joblib import Parallel, delayed
from support import PythonTest

import towline.joblib
from towline.dropins import joblib_executors

IS_CURRENT = hasattr(joblib, "parallel_config")
config = functools.partial(getattr(joblib, "parallel_config", joblib.parallel_backend), "towline")
current_only = unittest.skipUnless(IS_CURRENT, "it needs joblib 1.3")

PRELUDE = """
import sys, executor_tasks, joblib, towline.joblib
from joblib import Parallel, delayed
config = getattr(joblib, "parallel_config", joblib.parallel_backend)
"""

SEARCH = """
import numpy
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV

class Noting(Ridge):
    def fit(self, X, y):
        if len(X) < 6000:  # Not the last fit, on all the data.
            print(self.alpha)
            if self.alpha == 300:
                executor_tasks.hold(".")
        return super().fit(X, y)

X = numpy.random.default_rng(0).normal(size=(6000, 10))
y = X.sum(axis=1)
grid = {"alpha": [int(word) for word in sys.argv[1:]]}
towline.joblib.TowlineBackend.compute_batch_size = lambda _: 1  # So that each fit is reported.
Parallel.print_progress = lambda self: print("done", self.n_completed_tasks, file=sys.stderr)
with config("towline", n_jobs=2, group="search"):
    search = GridSearchCV(Noting(), grid, cv=3).fit(X, y)
expected = GridSearchCV(Ridge(), grid, cv=3).fit(X, y)
assert numpy.allclose(*(each.cv_results_["mean_test_score"] for each in (search, expected)))
"""


class JoblibTest(PythonTest):
    def setUp(self):
        super().setUp()
        self.enterContext(mock.patch("tempfile.tempdir", self.env["TMPDIR"]))
        self.addCleanup(joblib_executors._end_idle)

    def pids(self, count, **options):
        """Those of so many calls that run at once."""
        (self.home / "met").unlink(missing_ok=True)
        return set(Parallel(**options)(delayed(tasks.meet)(self.home, count) for _ in range(count)))

    def host(self, processes):
        self.serve()
        flags = ["--pickle", "--address", self.address, "--processes", processes]
        self.spawn([sys.executable, "-m", "towline.worker", *flags])
        self.until(self.workers)

    def script(self, source, *arguments):
        return self.python(PRELUDE + source, *arguments)


class BackendTest(JoblibTest):
    def test_results_come_in_order(self):
        with config(n_jobs=2):
            for options in {}, {"batch_size": 7}, {"pre_dispatch": "all"}:
                items = (delayed(lambda a, *, b: a * b)(n, b=n) for n in range(500))
                self.assertEqual(Parallel(**options)(items), [n * n for n in range(500)])
            self.assertEqual(Parallel()([]), [])

    def test_n_jobs(self):
        with config():
            self.assertEqual(joblib.effective_n_jobs(None), joblib.cpu_count())
            self.assertEqual(len(self.pids(3, n_jobs=3)), 3)
            self.assertEqual(self.pids(1, n_jobs=1), {os.getpid()})
            self.assertRaisesRegex(ValueError, "n_jobs == 0", self.pids, 1, n_jobs=0)

    def test_wrong_settings_are_refused_at_once(self):
        self.assertRaisesRegex(TypeError, "no option 'adress'", config, adress="x")
        self.assertRaisesRegex(TypeError, "n_jobs", config, max_workers=2)

    def test_processes_are_reused_while_folder_and_environment_stay(self):
        with config(n_jobs=2):
            first = self.pids(2)
        self.assertEqual(self.pids(2, n_jobs=2, backend="towline"), first)
        os.environ["COLOUR"] = "red"
        with config(n_jobs=2), mock.patch.object(joblib_executors, "IDLE_SECONDS", 0.01):
            self.assertEqual(Parallel()([delayed(os.getenv)("COLOUR")]), ["red"])
            self.assertFalse(any(map(is_alive, first)))
            idle = self.pids(2)
        self.until(lambda: not any(map(is_alive, idle)))

    def test_an_initializer_is_for_its_own_block(self):
        for value in "first", "second":
            with config(n_jobs=2, initializer=tasks.configure, initargs=[value]):
                self.assertEqual(Parallel()([delayed(tasks.get_setting)()]), [value])
                pids = self.pids(2)
        self.until(lambda: not any(map(is_alive, pids)))

    def test_a_nested_parallel_uses_threads(self):
        def nested():
            return os.getpid(), Parallel(2)(delayed(os.getpid)() for _ in range(3))

        with config(n_jobs=2):
            [(outer, inner)] = Parallel()([delayed(nested)()])
        self.assertEqual(inner, [outer] * 3)

    def test_an_error_kills_the_other_items_and_the_next_call_works(self):
        def fail_once_started():
            tasks.wait_for(f"{home}/started")
            raise KeyError("missing")

        home = self.home
        with config(n_jobs=2), Parallel() as parallel:
            with self.assertRaisesRegex(KeyError, "missing") as caught:
                parallel([delayed(fail_once_started)(), delayed(tasks.hold)(home)])
            self.assertIn("in fail_once_started", str(caught.exception.__cause__))
            self.assertFalse(any(map(is_alive, self.words("started"))))
            self.assertEqual(parallel([delayed(abs)(-1)]), [1])

    def test_what_goes_wrong_late_is_raised(self):
        def after_many(last):
            yield from (delayed(abs)(n) for n in range(50))
            yield last()

        with config(n_jobs=2):
            for kind, last in [
                (ZeroDivisionError, lambda: 1 / 0),
                (TypeError, lambda: delayed(id)(n for n in [])),
                (towline.TaskCrashedError, lambda: delayed(os._exit)(3)),
            ]:
                self.assertRaises(kind, Parallel(), after_many(last))

    def test_an_unreachable_coordinator_is_an_error(self):
        with config(n_jobs=2, address=self.address, patience=0.2):
            items = [delayed(abs)(1)]
            self.assertRaisesRegex(towline.TowlineError, self.address, Parallel(), items)

    def test_a_timeout_kills_the_items(self):
        with config(n_jobs=2):
            pids = self.pids(2)
            with self.assertRaises(multiprocessing.TimeoutError):
                Parallel(timeout=0.1)([delayed(tasks.hold)(self.home)])
        self.assertFalse(any(map(is_alive, pids)))

    def test_ctrl_c_kills_the_items_and_the_next_call_works(self):
        script = self.script("""
with config("towline", n_jobs=2):
    try:
        Parallel()(delayed(executor_tasks.hold)(".") for _ in range(20))
    except KeyboardInterrupt:
        print(Parallel()([delayed(abs)(-1)]))
""")
        self.await_started(2)
        os.killpg(script.pid, signal.SIGINT)
        self.assertEqual((self.finish(script).out, script.err), ("[1]\n", ""))
        self.assertFalse(any(map(is_alive, self.words("started"))))

    @current_only
    def test_generators(self):
        with config(n_jobs=2):
            numbers = Parallel(return_as="generator")(delayed(abs)(-n) for n in range(200))
            self.assertEqual(Parallel()(delayed(abs)(n) for n in numbers), list(range(200)))

            items = [delayed(tasks.hold)(self.home), delayed(abs)(-1)]
            overtaking = Parallel(return_as="generator_unordered")(items)
            other = Parallel(return_as="generator")(delayed(abs)(n) for n in range(200))
            self.assertEqual(next(overtaking), 1)
            self.await_started(1)
            with warnings.catch_warnings(action="ignore"):
                overtaking.close()
            self.assertFalse(is_alive(self.words("started")[0]))
            self.assertEqual(list(other), list(range(200)))

    @current_only
    def test_settings_can_be_given_to_parallel(self):
        parallel = Parallel(2, "towline", initializer=tasks.configure, initargs=["given"])
        self.assertEqual(parallel([delayed(tasks.get_setting)()]), ["given"])


class LargeArgumentTest(JoblibTest):
    def setUp(self):
        super().setUp()
        self.enterContext(config(n_jobs=2))
        self.stored, put = [], towline.Executor.put

        def noting_put(pool, value):
            self.stored.append(id(value))
            return put(pool, value)

        self.enterContext(mock.patch.object(towline.Executor, "put", noting_put))

    def test_it_is_stored_once_for_each_call_of_parallel(self):
        def look(n, array, *, more):
            array[n] += 1  # No other batch may see it.
            return array.sum() + len(more["words"][n])

        array, words = numpy.zeros(100_000), [str(n) * 10 for n in range(20_000)]
        with Parallel(batch_size=1) as parallel:
            for change in 0, 5:
                array[0] = change
                items = (delayed(look)(n, array, more={"words": words}) for n in range(10))
                self.assertEqual(parallel(items), [11 + change] * 10)
        self.assertEqual(self.stored, [id(array), id(words)] * 2)

    def test_a_stream_of_them_is_neither_confused_nor_kept(self):
        alive, most = weakref.WeakValueDictionary(), []

        def arrays():
            for n in range(40):
                alive[n] = array = numpy.full(50_000, n)
                most.append(len(alive))
                yield array

        items = (delayed(numpy.max)(array) for array in arrays())
        self.assertEqual(Parallel(batch_size=1)(items), list(range(40)))
        self.assertLess(max(most), 10)

    def test_a_random_generator_in_it_arrives_as_an_exact_copy(self):
        def draw(model):
            tasks.meet(home, 2)
            return model[-1].random()

        home, model = self.home, [*range(100_000), random.Random(1)]
        drawn = Parallel()(delayed(draw)(model) for _ in range(2))
        self.assertEqual(drawn, [model[-1].random()] * 2)

    def test_writes_to_a_memmap_reach_the_caller(self):
        shared = numpy.memmap(self.home / "array", float, "w+", shape=100_000)
        Parallel()(delayed(numpy.put)(shared, n, n) for n in range(10))
        self.assertEqual(list(shared[:10]), list(range(10)))


class ClusterTest(JoblibTest):
    def test_items_run_on_the_workers(self):
        self.host(2)
        with config(address=self.address, n_jobs=2):
            self.assertEqual(len(self.pids(2)), 2)
            self.assertEqual(Parallel()([delayed(os.getcwd)()]), [str(self.home)])

    def test_all_the_slots_are_used(self):
        self.host(3)
        with mock.patch("joblib.cpu_count", return_value=1), config(address=self.address):
            self.assertEqual(joblib.effective_n_jobs(-1), 3)
            self.assertEqual(len(self.pids(3)), 3)


class ResumeTest(JoblibTest):
    def test_a_grid_search_survives_kill_9(self):
        def fitted(*alphas):
            return self.finish(self.script(SEARCH, *alphas)).out.split()

        script = self.script(SEARCH, 1, 10, 100, 300)
        self.until(lambda: "done 9" in script.err, script)
        self.await_started(2)
        script.destroy()
        self.until(lambda: not any(map(is_alive, self.words("started"))))
        self.go()
        self.assertEqual(fitted(1, 10, 100, 300), ["300"] * 3)
        self.assertEqual(fitted(2, 1, 10, 100, 300), ["2"] * 3)

    def test_items_are_matched_whatever_their_batches(self):
        source = """
def square(n):
    print(n)
    return n * n

count, batch_size = map(int, sys.argv[1:])
with config("towline", n_jobs=2, group="squares"):
    squares = Parallel(batch_size=batch_size)(delayed(square)(n) for n in range(count))
assert squares == [n * n for n in range(count)]
"""
        for count, batch_size, ran in (20, 3, range(20)), (30, 7, range(20, 30)):
            printed = self.finish(self.script(source, count, batch_size)).out
            self.assertCountEqual(map(int, printed.split()), ran)

    def test_a_repeat_in_one_block_runs_again_even_after_a_failure(self):
        def draws():
            with config(n_jobs=2, group="draws", data=self.home / "kept"):
                first = Parallel()([delayed(os.urandom)(8)])
                second = Parallel()([delayed(os.urandom)(8)])
                self.assertRaises(ValueError, Parallel(), [delayed(int)("x")])
                return first + second + Parallel()([delayed(os.urandom)(8)])

        self.assertEqual(len(set(drawn := draws())), 3)
        self.assertEqual(draws(), drawn)

    def test_an_earlier_call_in_the_block_changes_nothing(self):
        def draw(*earlier):
            with config(n_jobs=2, group="draws", data=self.home / "kept"):
                for n_jobs in earlier:
                    Parallel(n_jobs)([delayed(abs)(1)])
                return Parallel(2)([delayed(os.urandom)(8)])

        self.assertEqual(draw(), draw(3))

    def test_the_folder_is_free_after_the_block_though_its_parallel_lives(self):
        with config(n_jobs=2, group="first", data=self.home / "kept"):
            parallel = Parallel()
            first = parallel([delayed(os.urandom)(8)])
        for _ in range(2):
            with towline.Executor(1, group="second", data=self.home / "kept") as pool:
                self.assertEqual(pool.submit(abs, -1).result(), 1)
            self.assertNotEqual(parallel([delayed(os.urandom)(8)]), first)

    def test_one_job_warns(self):
        with config(n_jobs=1, group="none"), self.assertWarnsRegex(UserWarning, "n_jobs=1"):
            self.assertEqual(self.pids(1), {os.getpid()})
