"""What a call can do and what it gets: nested calls, its task, GPUs and threads; and its end."""

import asyncio
import concurrent.futures
import os
from concurrent.futures import CancelledError

import executor_rig as rig
import executor_tasks as tasks
import numpy as np
from fixture import TIMEOUT_SECONDS, is_alive

import towline


def get(future):
    return future.result(TIMEOUT_SECONDS)


def fib():
    def fib(n):
        if n < 2:
            return n
        pool = towline.current_executor()
        return pool.submit(int.__add__, pool.submit(fib, n - 1), pool.submit(fib, n - 2)).result()

    return fib


class Contract:
    def test_recursion_works_on_one_slot(self):
        self.assertEqual(get(self.pool().submit(fib(), 7)), 13)

    def test_every_way_to_wait_gives_up_the_slot(self):
        def parent(way):
            pool = towline.current_executor()
            if way == "map":
                return min(pool.map(np.max, [np.ones(1 << 16), pool.put(np.ones(1 << 16))]))
            future = pool.submit(abs, -1)
            if way == "wait":
                concurrent.futures.wait([future])
            elif way == "asyncio":
                asyncio.run(wrapped(future))
            elif way == "with":
                with pool:
                    pass
            return future.result(0)

        async def wrapped(future):
            await asyncio.wrap_future(future)

        ways = ["map", "wait", "asyncio", "with"]
        results = self.pool().map(parent, ways, timeout=TIMEOUT_SECONDS)
        self.assertEqual(list(results), [1] * 4)

    def test_a_call_ends_after_its_nested_calls_and_they_with_it(self):
        def parent(home, fails):
            towline.current_executor().submit(tasks.hold, home)
            tasks.wait_for(home / "started")
            if fails:
                raise KeyError

        pool = self.pool(2)
        self.assertRaises(KeyError, get, pool.submit(parent, self.home, True))
        self.until(lambda: not is_alive(self.words("started")[0]))
        future = pool.submit(parent, self.home, False)
        self.await_started(2)
        self.assertFalse(future.done())
        self.go()
        get(future)

    def test_a_nested_error_and_a_second_attempt(self):
        def parent():
            pool, attempt = towline.current_executor(), towline.current_task().attempt
            return pool.submit(divmod, 4, attempt - 1).result()

        pool = self.pool()
        self.assertRaises(ZeroDivisionError, get, pool.submit(parent))
        self.assertEqual(get(pool.options(retries=1).submit(parent)), (4, 0))

    def test_nested_calls_have_the_initializer_and_their_own_random_numbers(self):
        def parent(_):
            generator = np.random.default_rng(1)
            pool = towline.current_executor()
            return list(pool.map(lambda _: (tasks.setting, generator.random()), range(4)))

        pool = self.pool(2, initializer=tasks.configure, initargs=["set"])
        [seen] = pool.map(parent, [0], timeout=TIMEOUT_SECONDS)
        self.assertEqual(({setting for setting, _ in seen}, len(set(seen))), ({"set"}, 4))

    def test_a_call_knows_its_task(self):
        def look():
            task = towline.current_task()
            return task.index, task.task.index, task.attempt, task.resources, task.cancelled

        pool = self.pool(gpus=1)
        get(pool.submit(int))
        seen = get(pool.options(resources={"gpu": 1}).submit(look))
        self.assertEqual(seen, (1, 1, 1, {"gpu": 1}, False))
        self.assertRaisesRegex(RuntimeError, "outside a call", towline.current_executor)

    def test_kill_stops_one_call(self):
        pool = self.pool(2)
        first = pool.submit(tasks.hold, self.home)
        self.await_started(1)
        second, dependant = pool.submit(tasks.hold, self.home), pool.submit(abs, first)
        self.await_started(2)
        self.assertTrue(first.kill())
        self.until(lambda: not is_alive(self.words("started")[0]))
        self.assertRaises(CancelledError, get, dependant)
        self.go()
        self.assertEqual((get(second), second.kill()), (int(self.words("started")[1]), False))

    def test_restart_picks_up_an_edited_module(self):
        (module := self.home / "edited.py").write_text("value = 1\n")
        pool = self.pool(py_modules=[module])
        stored = pool.put(10)
        read = lambda more: __import__("edited").value + more  # noqa: E731
        self.assertEqual(get(pool.submit(read, stored)), 11)
        old = get(pool.submit(os.getpid))
        module.write_text("value = 22\n")
        pool.restart()
        self.assertEqual(get(pool.submit(read, stored)), 32)
        self.until(lambda: not is_alive(old))

    def test_each_call_has_a_gpu_of_its_own_that_no_other_process_has(self):
        def look(home):
            return tasks.meet(home, 2), os.environ["CUDA_VISIBLE_DEVICES"]

        pool = self.pool(2, gpus=2)
        seen = dict(pool.options(resources={"gpu": 1}).map(look, [self.home] * 2))
        self.assertEqual(sorted(seen.values()), ["0", "1"])
        self.assertEqual(get(pool.submit(os.getenv, "CUDA_VISIBLE_DEVICES")), "")
        self.assertIn(get(pool.options(resources={"gpu": 1}).submit(os.getpid)), seen)

        def look_for(pids):
            return os.environ["CUDA_VISIBLE_DEVICES"], [os.path.exists(f"/proc/{p}") for p in pids]

        both = pool.options(resources={"gpu": 2}).submit(look_for, list(seen))
        self.assertEqual(get(both), ("0,1", [False, False]))

    def test_numerical_libraries_get_their_share_of_the_cores(self):
        share = str(max(len(os.sched_getaffinity(0)) // 64, 1))
        self.env["MKL_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "7"
        names = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"]
        self.assertEqual(
            get(self.pool(64).submit(lambda: [*map(os.getenv, names)])), [share, share, "7"]
        )


class EmbeddedTest(Contract, rig.Embedded):
    def test_it_has_the_first_visible_gpus(self):
        os.environ["CUDA_VISIBLE_DEVICES"] = "5,3,4"
        on_gpus = self.pool(gpus=2).options(resources={"gpu": 2})
        self.assertEqual(get(on_gpus.submit(os.getenv, "CUDA_VISIBLE_DEVICES")), "5,3")
        self.assertRaisesRegex(ValueError, "has 3", towline.Executor, capacity={"gpu": 4})

    def test_a_scripts_function_recurses_with_its_globals(self):
        program = self.python("""
            import towline

            BASE = 1

            def fib(n):
                pool = towline.current_executor()
                return n * BASE if n < 2 else sum(pool.map(fib, [n - 1, n - 2]))

            with towline.Executor(1) as pool:
                for BASE in 1, 100, 1:
                    print(pool.submit(fib, 5).result())
            """)
        self.assertEqual(self.finish(program).out, "5\n500\n5\n")


class ClusterTest(Contract, rig.OnCluster):
    def test_calls_that_open_an_executor_of_their_own_do_not_deadlock(self):
        def parent(address):
            with towline.Executor(address=address) as pool:
                return pool.submit(abs, -1).result()

        results = self.pool(2).map(parent, [self.address] * 2, timeout=TIMEOUT_SECONDS)
        self.assertEqual(list(results), [1, 1])

    def test_max_workers_caps_the_calls_on_all_workers(self):
        def count_company(_, home=self.home / "running"):
            os.mkdir(own := home / str(os.getpid()))
            tasks.meet(home.parent, 2)
            company = len(os.listdir(home))
            os.rmdir(own)
            return company

        (self.home / "running").mkdir()
        self.host(3)
        pool = self.pool(3, max_workers=2)
        self.assertEqual(max(pool.map(count_company, range(300), timeout=TIMEOUT_SECONDS)), 2)
        self.assertEqual(get(pool.submit(fib(), 5)), 5)

    def test_dask_is_told_of_all_slots(self):
        self.host(3)
        pool = self.pool(4)
        self.until(lambda: pool._max_workers == 7)

    def test_a_list_of_gpus_is_in_the_order_of_the_bus(self):
        self.host(1, "--gpus", "2")
        on_gpu = self.pool(0).options(resources={"gpu": 1})
        names = ["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"]
        self.assertEqual(list(on_gpu.map(os.getenv, names)), ["2", "PCI_BUS_ID"])
