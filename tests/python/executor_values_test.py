"""Large values and graphs in an Executor, by each way that the bytes can take."""

import concurrent.futures
import fcntl
import functools
import gc
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from concurrent.futures import CancelledError
from pathlib import Path
from unittest import mock

import executor_tasks as tasks
import numpy as np
import pandas as pd
from executor_tasks import filled
from fixture import TIMEOUT_SECONDS
from postgres import Postgres
from support import PythonTest

import towline
from towline._base import limits
from towline.blobs import AsyncBlobs
from towline.executor.pickling import values

MIB = 1 << 20


def blobs_in(folder):
    return [path for path in Path(folder).glob("**/blobs/*") if len(path.name) == 64]


class Contract:
    """The tests of a class share one Executor, which has two processes."""

    @classmethod
    def setUpClass(cls):
        cls.rig = rig = PythonTest()
        rig.setUp()
        cls.addClassCleanup(rig.doCleanups)
        cls.enterClassContext(mock.patch("tempfile.tempdir", os.environ["TMPDIR"]))
        cls.start(rig)
        cls.pool = cls.new_pool()
        cls.addClassCleanup(cls.pool.kill_workers)

    def setUp(self):
        self.home = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.addCleanup(self.go)

    def value_of(self, *call, **keywords):
        return self.pool.submit(*call, **keywords).result(TIMEOUT_SECONDS)

    def test_values_of_every_size_and_layout_come_back_equal_and_writable(self):
        self.assertEqual(values.LARGE_BYTES, limits.LARGE_VALUE_BYTES)
        for size in 8, 65528, 65536, 262144 - 200, 262144, 3 * MIB - 200, 3 * MIB, 9 * MIB:
            array = np.arange(size // 8, dtype=float)
            grid = np.arange(size // 8 * 2).reshape(2, -1)
            sent = [
                array,
                array[::2],
                np.asfortranarray(grid),
                grid.T,
                array.astype("datetime64[s]"),
            ]
            for got in self.value_of(lambda x: x, sent), list(self.pool.map(lambda x: x, sent)):
                for before, after in zip(sent, got, strict=True):
                    np.testing.assert_array_equal(after, before)
                    self.assertTrue(after.flags.writeable and after.flags.aligned)
            for plain in os.urandom(size), bytearray(size), "é" * size, 1 << 8 * size:
                self.assertTrue(self.value_of(lambda x: x, plain) == plain)
                self.assertTrue(list(self.pool.map(lambda x: x, [plain, 1])) == [plain, 1])
        frame = pd.DataFrame({"a": np.arange(100_000), "b": ["x", "y"] * 50_000})
        pd.testing.assert_frame_equal(self.value_of(lambda x: x, frame), frame)

    def test_an_argument_is_as_it_was_at_submit(self):
        array, gate = filled(1), self.pool.submit(tasks.hold, self.home)
        future = self.pool.submit(lambda a, _: a.sum(), array, gate)
        array[:] = 0
        self.go()
        self.assertEqual(future.result(TIMEOUT_SECONDS), len(array))

    def test_no_call_sees_what_another_has_done_to_an_array(self):
        def double(array):
            array *= 2
            return array[-1]

        for size in 80, 4 * MIB:
            made = self.pool.submit(filled, 1, size)
            made.result(TIMEOUT_SECONDS)[-1] = 7
            stored = self.pool.put(filled(1, size))
            nested = self.pool.put({"inner": stored})
            for array in made, stored:
                self.assertEqual([self.value_of(double, array) for _ in range(4)], [2] * 4)
                self.assertEqual(list(self.pool.map(double, [array] * 50)), [2] * 50)
            in_closure = self.pool.map(lambda _, outer=nested: double(outer["inner"]), range(50))
            self.assertEqual(list(in_closure), [2] * 50)
            for array in made, filled(1, size):
                in_function = self.pool.map(lambda _, array=array: double(array), range(9))
                self.assertEqual(list(in_function), [2] * 9)

    def test_a_future_that_is_dropped_as_it_is_asked_still_gives_its_value(self):
        lazy = self.pool.options(fetch=False)
        futures = [lazy.submit(filled, number) for number in range(12)]
        self.assertEqual([futures.pop(0).result()[-1] for _ in range(12)], list(range(12)))

    def test_no_call_sees_what_another_has_done_to_a_stored_object_or_a_function(self):
        def add_column(frame):
            frame[len(frame.columns)] = 0
            return len(frame.columns)

        def double(array):
            array *= 2
            return array[-1]

        def count(holder):
            holder.data += 1
            return holder.data

        for change, value in [
            (lambda items: items.append(0) or len(items), [0]),
            (lambda table: table["a"][0].add(len(table["a"][0])) or len(*table["a"]), {"a": [{0}]}),
            (count, tasks.Counted(1)),
            (add_column, pd.DataFrame({"a": range(100_000)})),
            (double, filled(1)[::2]),
            (double, np.ones(4)[::2]),
            (double, np.ones(4, dtype=object)),
            (lambda masked: double(masked).item(), np.ma.ones(4)),
        ]:
            with self.subTest(value=type(value)):
                stored = self.pool.put(value)
                self.assertEqual([self.value_of(change, stored) for _ in range(3)], [2] * 3)
                self.assertEqual(list(self.pool.map(change, [stored] * 20)), [2] * 20)
                for held in value, stored:
                    function = functools.partial(lambda f, x, _: f(x), change, held)
                    self.assertEqual(list(self.pool.map(function, range(20))), [2] * 20)

    def test_a_functions_own_state_is_made_anew_too(self):
        class Forgetful:
            def __getstate__(self):
                return True

            def __setstate__(self, _):
                self.seen = []

            def __call__(self, item):
                self.seen.append(item)
                return len(self.seen)

        def by_cell(_):
            nonlocal count
            count += 1
            return count

        def by_attribute(_):
            by_attribute.seen.append(0)
            return len(by_attribute.seen)

        count, by_attribute.seen = 0, []
        for function in by_cell, by_attribute, Forgetful():
            self.assertEqual(list(self.pool.map(function, range(20))), [1] * 20)

    def test_a_rare_change_to_a_large_object_is_never_seen(self):
        def look(table, n):
            first = table[0]
            if n == 19_990:
                table[0] = "changed"
            return first

        def seen(pool, count):
            stored = pool.put([str(n) for n in range(5000)])
            return set(pool.map(look, [stored] * count, range(20_000 - count, 20_000)))

        self.assertEqual(seen(self.pool.options(retries=1), 1000), {"0"})
        self.assertEqual(seen(self.pool, 20_000), {"0"})

    def test_slow_checks_name_their_remedy(self):
        class Slow:
            def __reduce__(self):
                time.sleep(0.4)
                return Slow, ()

        stored = self.pool.put(Slow())
        with self.assertLogs("towline") as logs:
            self.until(lambda: self.value_of(id, stored) and logs.output)
        self.assertIn("check=False", logs.output[0])

    def test_an_unchecked_object_is_shared(self):
        stored = self.pool.put([], check=False)
        self.assertGreater(
            max(self.pool.map(lambda _: stored.append(0) or len(stored), range(20))), 1
        )

    def test_a_stored_object_that_is_only_read_is_unpickled_once(self):
        def read(holder):
            array, frame, generator = holder.data
            os.urandom(8 * MIB)  # With page faults.
            return os.getpid(), tasks.loads, array.sum(), frame.a.loc["y"], generator.random() < 1

        frame = pd.DataFrame({"a": [1, 2]}, index=["x", "y"])
        stored = self.pool.put(tasks.Counted([filled(1), frame, np.random.default_rng(1)]))
        seen = {self.value_of(read, stored) for _ in range(8)}
        self.assertEqual(len(seen), len({pid for pid, *_ in seen}))

    def test_an_idle_process_lets_go_of_an_object_that_is_dropped(self):
        def maps_it():
            files = Path(f"/proc/{pid}/maps").read_text()
            return any(line.split()[4] == inode for line in files.splitlines())

        def find(array, _):
            for line in Path("/proc/self/maps").read_text().splitlines():
                low, high = (int(bound, 16) for bound in line.split()[0].split("-"))
                if low <= array.ctypes.data < high:
                    return os.getpid(), line.split()[4]
            return None

        stored = self.pool.put(filled(31))
        [(pid, inode)] = self.pool.map(functools.partial(find, stored), [0])
        self.assertTrue(maps_it())
        del stored
        self.until(lambda: not maps_it())

    def test_a_result_keeps_its_content_while_files_are_used_again(self):
        kept = list(self.pool.map(filled, range(8)))
        for value in range(100, 140):
            self.assertEqual(self.value_of(lambda a: a + 1, filled(value))[-1], value + 1)
        self.assertEqual([set(np.unique(array)) for array in kept], [{n} for n in range(8)])

    def test_a_future_stands_for_its_value_anywhere_in_a_call(self):
        gate = self.pool.submit(tasks.hold, self.home)
        small = self.pool.submit(lambda _: 3, gate)
        large = self.pool.submit(lambda _: filled(2), gate)
        futures = [
            self.pool.submit(lambda a, b: a * b[0], small, b=large),
            self.pool.submit(lambda d: d["x"][0] * d["y"][0][0], {"x": (small,), "y": [large]}),
            self.pool.submit(lambda: small * large[0]),
        ]
        each = self.pool.map(lambda a: np.max(a), [small, 5, large, small])
        shared = self.pool.map(functools.partial(pow, small), [0, 1, small], chunksize=2)
        self.assertFalse(any(future.done() for future in futures))
        self.go()
        self.assertEqual([future.result(TIMEOUT_SECONDS) for future in futures], [6] * 3)
        self.assertEqual((list(each), list(shared)), ([3, 5, 2, 3], [1, 3, 27]))
        self.assertEqual(self.value_of(lambda a, b: a is b, large, large), True)

    def test_thousands_of_quick_calls_each_get_their_own_values(self):
        row = [self.pool.submit(int, n) for n in range(8)]
        expected = list(range(8))
        for _ in range(300):
            row = [
                self.pool.submit(lambda a, b: (a + 2 * b) % 1009, row[i - 1], row[i])
                for i in range(8)
            ]
            expected = [(expected[i - 1] + 2 * expected[i]) % 1009 for i in range(8)]
            self.pool.submit(int)
        self.assertEqual(self.value_of(list, row), expected)

    def test_values_too_large_for_one_message_reach_a_dependant(self):
        parts = [self.pool.submit(bytes, 200_000 + n) for n in range(30)]
        self.assertEqual(
            self.value_of(lambda p: list(map(len, p)), parts), list(range(200_000, 200_030))
        )
        self.assertEqual(len(parts[-1].result(TIMEOUT_SECONDS)), 200_029)

    def test_a_failure_reaches_every_dependant_with_its_cause(self):
        gate = self.pool.submit(tasks.hold, self.home)
        link = self.pool.submit(lambda _: int("x"), gate)
        for _ in range(200):
            link = self.pool.submit(tasks.note, self.home / "ran", link)
        self.go()
        late = self.pool.submit(abs, link) if link.exception(TIMEOUT_SECONDS) else None
        for error in link.exception(), late.exception(TIMEOUT_SECONDS):
            self.assertIsInstance(error, ValueError)
            self.assertIn("invalid literal", str(error.__cause__))
            self.assertEqual(len(error.__notes__), 1)
        self.assertRaisesRegex(ValueError, "invalid literal", list, self.pool.map(abs, [1, link]))
        unpicklable = self.pool.submit(abs, (n for n in "x"))
        self.assertIsInstance(self.pool.submit(abs, unpicklable).exception(), TypeError)
        self.assertEqual(self.words("ran"), [])

    def test_a_cancellation_reaches_every_dependant(self):
        waiting = self.pool.submit(abs, self.pool.submit(tasks.hold, self.home))
        last = self.pool.submit(abs, self.pool.submit(abs, waiting))
        self.assertTrue(waiting.cancel())
        self.assertRaises(CancelledError, last.result, TIMEOUT_SECONDS)
        self.assertTrue(last.cancelled())

    def test_a_future_that_cannot_be_passed_says_why(self):
        own = self.pool.submit(int)
        error = self.pool.submit(abs, concurrent.futures.Future()).exception()
        self.assertIn("its own Executor", str(error))
        self.assertRaisesRegex(pickle.PicklingError, "as an argument", self.pool.put, [own])
        many = [self.pool.submit(int) for _ in range(limits.MAX_DEPENDENCIES + 1)]
        self.assertIn("over the limit of 16384", str(self.pool.submit(sum, many).exception()))
        self.assertEqual(self.value_of(sum, many[1:]), 0)

    def test_a_value_that_nobody_asks_for_is_not_fetched(self):
        with mock.patch.object(
            AsyncBlobs, "view", autospec=True, side_effect=AsyncBlobs.view
        ) as view:
            gate = self.pool.submit(tasks.hold, self.home)
            left = self.pool.options(fetch=False).submit(filled, 3)
            dropped = self.pool.submit(lambda a, _: a * a, left, gate)
            total = self.pool.submit(np.sum, dropped)
            del dropped
            self.go()
            self.assertEqual(total.result(TIMEOUT_SECONDS), 9 * len(filled(0)))
            self.assertEqual((left.done(), left.exception(), view.call_count), (True, None, 0))
            self.assertIs(left.result(), left.result())
            self.assertEqual((left.result()[-1], view.call_count), (3, 1))

    def test_the_callbacks_of_a_dropped_future_still_run(self):
        seen = []
        self.pool.submit(tasks.hold, self.home).add_done_callback(lambda f: seen.append(f.result()))
        gc.collect()
        self.go()
        self.until(lambda: seen)

    def test_results_stay_valid_after_shutdown(self):
        with self.new_pool() as pool:
            future, mapped = pool.submit(filled, 1), pool.map(filled, [2, 3])
            left = pool.options(fetch=False).submit(filled, 4)
        self.assertEqual([array[-1] for array in (future.result(), *mapped)], [1, 2, 3])
        self.check_left_behind(left)

    def check_left_behind(self, future):
        self.assertRaisesRegex(RuntimeError, "before the shutdown", future.result)


class InFolder(Contract):
    def test_nothing_stays_on_disk_that_nobody_needs(self):
        def count():
            gc.collect()
            return len(blobs_in(self.rig.home))

        self.until(lambda: not count())
        future = self.pool.submit(lambda a: a + 1, self.pool.submit(lambda a: a, filled(1)))
        self.assertEqual(future.result(TIMEOUT_SECONDS)[0], 2)
        self.assertEqual(len(list(self.pool.map(np.negative, [filled(5)] * 3))), 3)
        stored = self.pool.put(filled(7))
        self.assertEqual(self.value_of(np.max, stored), 7)
        self.until(lambda: count() == 2)
        del future, stored
        self.until(lambda: not count())


class EmbeddedTest(InFolder, PythonTest):
    start = staticmethod(lambda rig: None)
    new_pool = staticmethod(lambda: towline.Executor(2))

    def check_left_behind(self, future):
        self.assertEqual(future.result()[-1], 4)


class OnCluster:
    @classmethod
    def host(cls, rig):
        flags = ["--address", rig.address, "--processes", 2]
        return rig.spawn([sys.executable, "-m", "towline.worker", "--pickle", *flags])

    @classmethod
    def new_pool(cls):
        return towline.Executor(address=cls.rig.address)


class ClusterTest(OnCluster, InFolder, PythonTest):
    @classmethod
    def start(cls, rig):
        rig.serve("--blob-grace", "1ms")
        cls.host(rig)

    def test_a_damaged_value_is_noticed_and_sending_it_again_mends_it(self):
        before = set(blobs_in(self.rig.home))
        stored = self.pool.put(filled(11))
        [path] = set(blobs_in(self.rig.home)) - before
        with path.open("r+b") as file:
            file.seek(MIB)
            file.write(b"damage")
        error = self.pool.submit(np.sum, stored).exception(TIMEOUT_SECONDS)
        self.assertIn("does not match its digest", str(error))
        self.assertEqual(self.value_of(np.max, self.pool.put(filled(11))), 11)
        self.assertEqual(self.value_of(np.min, stored), 11)


class StreamingTest(OnCluster, Contract, PythonTest):
    """A store without a folder."""

    @classmethod
    def start(cls, rig):
        url = cls.enterClassContext(Postgres()).url
        flags = ["--listen", rig.address, "--store", url, "--blob-grace", "1ms"]
        server = rig.start("serve", *flags, local=True)
        rig.until(lambda: server.out.endswith("\n"), server)
        cls.host(rig)

    def test_the_cache_can_be_deleted_at_any_time(self):
        removed, chain = 0, self.pool.submit(filled, 0)
        for _ in range(12):
            chain = self.pool.submit(lambda a: a + 1, chain)
        while not chain.done():
            for path in (self.rig.home / "tmp").glob("towline-cache-*/*"):
                path.unlink(missing_ok=True)
                removed += 1
        self.assertEqual(set(np.unique(chain.result())), {12})
        self.assertGreater(removed, 0)

    def test_a_value_that_is_too_large_for_the_cache_is_read_all_the_same(self):
        with mock.patch.dict(self.rig.env, TOWLINE_CACHE_MIB="1"):
            flags = ["--address", self.rig.address, "--namespace", "small", "--processes", 1]
            self.rig.spawn([sys.executable, "-m", "towline.worker", "--pickle", *flags])
        with towline.Executor(address=self.rig.address, namespace="small") as pool:
            self.assertEqual(pool.submit(np.max, filled(21)).result(TIMEOUT_SECONDS), 21)

    def test_a_download_that_has_stalled_elsewhere_is_not_waited_for(self):
        self.value_of(np.max, filled(22))
        [cache] = (self.rig.home / "tmp").glob("towline-cache-*")
        stored = self.pool.put(filled(23))
        with open(cache / f"{stored._lease.blob.sha256.hex()}.part", "wb") as part:
            fcntl.flock(part, fcntl.LOCK_EX)
            os.utime(part.fileno(), (0, 0))
            self.assertEqual(self.value_of(np.max, stored), 23)

    def test_a_download_holds_up_no_other_result(self):
        view, began, go = AsyncBlobs.view, threading.Event(), threading.Event()
        self.addCleanup(go.set)

        def stalled(*arguments, **options):
            began.set()
            go.wait()
            return view(*arguments, **options)

        with mock.patch.object(AsyncBlobs, "view", stalled):
            large = self.pool.submit(filled, 1)
            self.until(began.is_set)
            self.assertEqual(self.value_of(abs, -1), 1)
            go.set()
            self.assertEqual(large.result(TIMEOUT_SECONDS)[-1], 1)


class RestartTest(OnCluster, PythonTest):
    def test_a_graph_and_what_it_holds_survive_restarts_and_leave_nothing(self):
        self.serve("--blob-grace", "2s")
        self.host(self)
        with towline.Executor(address=self.address) as pool:
            step = pool.put(filled(1))
            chain = first = pool.options(fetch=False).submit(filled, 0)
            for link in range(30):
                chain = pool.submit(np.add, chain, step)
                if link % 10 == 5:
                    chain.result(TIMEOUT_SECONDS)
                    pool.submit(np.sum, filled(link + 100))
                    self.server.destroy()
                    self.serve("--blob-grace", "2s")
            self.assertEqual(set(np.unique(chain.result(TIMEOUT_SECONDS))), {30})
            del chain
            self.until(lambda: len(blobs_in(self.home)) == 2)
            self.assertEqual(pool.submit(np.add, first, step).result(TIMEOUT_SECONDS)[-1], 1)

    def test_a_value_that_was_fetched_before_a_restart_goes_with_its_future(self):
        self.serve()
        self.host(self)
        with towline.Executor(address=self.address) as pool:
            future = pool.submit(filled, 1)
            future.result(TIMEOUT_SECONDS)
            self.server.destroy()
            self.serve("--blob-grace", "2s")
            del future
            self.until(lambda: not blobs_in(self.home))


class ScriptTest(PythonTest):
    def output_on(self, filesystem, source):
        """Runs a script with that mounted on $TMPDIR."""
        script = f'mount {filesystem} tmp && exec "$@"'
        wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
        if subprocess.run([*wrapper, "true"], cwd=self.home, check=False).returncode:
            self.skipTest("needs unshare and user namespaces")
        return self.finish(self.spawn([*wrapper, sys.executable, "-c", source])).out

    def test_a_global_gets_a_stored_array_afresh_after_a_write(self):
        program = self.python("""
            import numpy, towline

            def double():
                table["a"] *= 2
                return table["a"][0]

            with towline.Executor(1) as pool:
                table = pool.put({"a": numpy.ones(4)})
                print(*(pool.submit(double).result() for _ in range(3)))
            """)
        self.assertEqual(self.finish(program).out, "2.0 2.0 2.0\n")

    def test_the_value_of_a_future_brings_the_globals_that_it_needs(self):
        program = self.python("""
            import dataclasses, functools, towline

            @dataclasses.dataclass
            class Record:
                n: int

                def scaled(self):
                    return self.n * FACTOR

            def scale(record, _=None):
                return record.scaled()

            FACTOR = 1
            for limit in 1, None:  # With the first, each call has a new process.
                with towline.Executor(1, max_tasks_per_child=limit) as pool:
                    passed_on = pool.submit(lambda x: x, pool.submit(lambda: Record(3)))
                    passed_on.result()
                    FACTOR *= 10
                    print(pool.submit(scale, passed_on).result(), *pool.map(scale, [passed_on]),
                          *pool.map(functools.partial(scale, passed_on), [0]))
            """)
        self.assertEqual(self.finish(program).out, "30 30 30\n300 300 300\n")

    def test_a_filesystem_that_tells_no_size_has_room_and_is_left_empty(self):
        source = """if True:
            import numpy, os, towline

            with towline.Executor(1, patience=5) as pool:
                print(pool.submit(numpy.negative, numpy.ones(1 << 20)).result()[-1])
            print(os.listdir("tmp"))
            """
        self.assertEqual(self.output_on("-t ramfs ramfs", source), "-1.0\n[]\n")

    def test_a_value_that_two_threads_write_arrives_whole(self):
        program = self.python("""
            import numpy, towline

            with towline.Executor(1) as pool:
                count = (70 << 20) // 8
                whole = pool.submit(lambda a: (a == numpy.arange(count)).all(), numpy.arange(count))
                print(whole.result())
            """)
        self.assertEqual(self.finish(program).out, "True\n")

    def test_more_results_than_open_files(self):
        program = self.python("""
            import numpy, resource, towline

            resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
            with towline.Executor(1) as pool:
                parts = [pool.submit(numpy.full, 40_000, n) for n in range(300)]
                total = pool.submit(lambda parts: sum(part[-1] for part in parts), parts)
                print(total.result(), sum(part.result()[0] for part in parts))
            """)
        self.assertEqual(self.finish(program).out, "44850 44850\n")

    def test_results_keep_their_content_on_an_overlay(self):
        for name in "lower", "upper", "work":
            (self.home / name).mkdir()
        source = """if True:
            import numpy, towline

            with towline.Executor(1) as pool:
                kept = [pool.submit(numpy.full, 40_000, n).result() for n in range(100)]
                print(all((array == n).all() for n, array in enumerate(kept)))
            """
        mount = "-t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay"
        self.assertEqual(self.output_on(mount, source), "True\n")

    @unittest.skipUnless(os.geteuid() == 0, "needs root")
    def test_a_process_that_has_changed_its_user_gets_and_gives_large_values(self):
        program = self.python("""
            import os, towline

            with towline.Executor(1) as pool:
                for user in 0, 65534:  # The second may not be able to import anything.
                    pool.submit(os.setuid, user).result()
                    data = os.urandom(4 << 20)
                    print(pool.submit(bytes.__add__, data, pool.put(b"!")).result() == data + b"!")
            """)
        self.assertEqual(self.finish(program).out, "True\nTrue\n")
