"""An Executor's actors."""

import asyncio
import concurrent.futures
import gc
import os
import signal
import sys
import threading
import time
from unittest import mock

import executor_rig as rig
import executor_tasks as tasks
import numpy as np
from fixture import TIMEOUT_SECONDS, is_alive

import towline


def get(future):
    return future.result(TIMEOUT_SECONDS)


def classes():
    """They travel by value."""

    class Log:
        def __init__(self, *items):
            self.items = list(items)

        def add(self, item):
            self.items.append(item)
            return len(self.items)

        def all(self):
            return self.items

        def run(self, function, *arguments):
            return function(*arguments)

        def with_items(self, function, *arguments):
            return function(self.items, *arguments)

        def forward(self, item):
            self.items[0].add(item)

        def __call__(self):
            return os.getpid()

    class Gate:
        def __init__(self):
            self.opened, self.seen = asyncio.Event(), []
            self.loop = asyncio.get_running_loop()

        async def pass_(self, item):
            self.seen.append(item)
            try:
                await self.opened.wait()
            except asyncio.CancelledError:
                self.seen.append("cancelled")
                raise
            return item

        def open(self):
            self.opened.set()

        def all(self):
            return self.seen

        async def run(self, function, *arguments):
            return function(*arguments)

    return Log, Gate


Log, Gate = classes()


class Contract:
    def test_calls_keep_their_order_and_the_state(self):
        pool = self.pool()
        log, gate = pool.actor(Log, "first"), pool.submit(tasks.hold, self.home)
        counts = [log.add(gate if n == 5 else n) for n in range(2000)]
        self.assertEqual(get(counts[4]), 6)
        self.go()
        self.assertEqual(list(map(get, counts)), list(range(2, 2002)))
        self.assertEqual(get(log.all()), ["first", *range(5), get(gate), *range(6, 2000)])

    def test_later_calls_wait_for_a_retry(self):
        def add(log, item):
            if item % 250 == 249 and towline.current_task().attempt == 1:
                raise KeyError
            log.append(item)

        log = self.pool().options(retries=1).actor(Log)
        for n in range(600):
            log.with_items(add, n)
        self.assertEqual(get(log.all()), list(range(600)))

    def test_a_call_that_waits_its_turn_is_not_running(self):
        log = self.pool().actor(Log)
        list(map(get, [log.add(n) for n in range(300)]))
        held, later = log.run(tasks.hold, self.home), log.all()
        self.await_started(1)
        self.assertEqual((held.running(), later.running()), (True, False))

    def test_a_method_that_is_killed_before_it_begins_does_not_run(self):
        class Slow:
            def __reduce__(self, home=self.home):
                return tasks.hold, (home,)

        log = self.pool().actor(Log)
        added = log.with_items(lambda items, _: time.sleep(600), Slow())
        self.await_started(1)
        self.assertTrue(added.kill())
        self.go()
        self.assertEqual(get(log.all()), [])

    def test_a_shutdown_waits_for_what_methods_have_set_going(self):
        def hand_on(home):
            towline.current_executor().submit(
                lambda: time.sleep(0.1) or tasks.note(home / "nested", 1)
            )

        def listen(gate):
            threading.Thread(target=lambda: gate.pass_(0).result(), daemon=True).start()

        home = self.home

        class Sink:
            async def forward(self, item):
                tasks.note(home / "sunk", item)

        class Relay:
            def __init__(self, target):
                self.target = target

            def forward(self, item):
                time.sleep(0.01)
                self.target.forward(item)

        with self.pool() as pool:
            first = pool.actor(Relay, pool.actor(Relay, pool.actor(Relay, pool.actor(Sink))))
            for n in range(10):
                first.forward(n)
            other = pool.actor(Log)
            other.run(listen, pool.actor(Gate))
            other.run(hand_on, home)
        self.assertEqual((self.words("sunk"), self.words("nested")), (list("0123456789"), ["1"]))

    def test_actors_that_only_keep_each_other_end(self):
        pool = self.pool()
        first = pool.actor(Log)
        second = pool.actor(Log, first)
        pids = get(pool.submit(lambda *both: [each().result() for each in both], first, second))
        del first, second
        self.until(lambda: gc.collect() < 0 or not any(map(is_alive, pids)))

    def test_what_a_killed_process_has_made_ends_with_it(self):
        def make(home):
            kept = towline.current_executor().actor(Log)
            kept.run(tasks.hold, home)
            time.sleep(600)

        pool = self.pool()
        maker = pool.submit(make, self.home)
        self.await_started(1)
        maker.kill()
        self.until(lambda: not is_alive(self.words("started")[0]))

        log = pool.actor(Log)
        get(
            log.run(
                lambda home: towline.current_executor().submit(tasks.hold, home) and 0, self.home
            )
        )
        self.await_started(2)
        pool.kill_workers()
        self.until(lambda: not is_alive(self.words("started")[1]))

    def test_calls_that_wait_for_it_do_not_all_get_a_process(self):
        pool = self.pool()
        log = pool.actor(Log)
        waits = lambda _: log.run(time.sleep, 0.3).result() or os.getpid()  # noqa: E731
        self.assertLessEqual(len(set(pool.map(waits, range(6)))), 2)

    def test_a_call_that_needs_its_gpu_is_warned_of(self):
        on_gpu = self.pool(gpus=1).options(resources={"gpu": 1})
        with (
            mock.patch("towline.executor.pool._STALL_SECONDS", 0.1),
            self.assertLogs("towline") as logs,
        ):
            log = on_gpu.actor(Log)
            get(log())
            waiting = on_gpu.submit(int)
            self.until(lambda: any("keep theirs" in line for line in logs.output))
        del log
        self.assertEqual(get(waiting), 0)

    def test_an_error_fails_one_call(self):
        pool = self.pool()
        log = pool.actor(Log)
        self.assertRaises(ZeroDivisionError, get, log.run(divmod, 1, 0))
        self.assertRaises(ValueError, get, log.add(pool.submit(int, "x")))
        self.assertIsInstance(log.add(n for n in "a").exception(), TypeError)
        self.assertRaisesRegex(AttributeError, "Log has no method 'ad'", getattr, log, "ad")
        self.assertRaisesRegex(TypeError, "made of a class", pool.actor, len)
        self.assertEqual(get(log.add(1)), 1)

    def test_it_needs_no_slot_and_takes_none(self):
        pool = self.pool()
        held = pool.submit(tasks.hold, self.home)
        self.await_started(1)
        logs = [pool.actor(Log) for _ in range(3)]
        self.assertEqual(len({get(log()) for log in logs}), 3)
        self.go()
        self.assertEqual(get(pool.submit(os.getpid)), get(held))

    def test_large_values_and_futures_go_in_and_out(self):
        pool = self.pool()
        stored = pool.put(np.ones(1 << 18))
        log = pool.actor(Log, pool.submit(np.zeros, 1 << 18), stored)
        total = pool.submit(lambda items: [a.sum() for a in items], log.all())
        self.assertEqual(get(total), [0, 1 << 18])
        gate = pool.actor(Gate)
        self.assertEqual(get(gate.run(np.negative, stored))[-1], -1)

    def test_async_methods_overlap_and_begin_in_order(self):
        gate = self.pool().actor(Gate)
        waiting = [gate.pass_(n) for n in range(300)]
        self.assertEqual(get(gate.all()), list(range(300)))
        self.assertTrue(waiting[7].kill())
        self.until(lambda: get(gate.all())[-1] == "cancelled")
        self.assertFalse(any(future.done() for future in waiting[:7]))
        gate.open()
        self.assertEqual(list(map(get, waiting[8:])), list(range(8, 300)))
        self.assertRaises(ZeroDivisionError, get, gate.run(divmod, 1, 0))
        self.assertEqual(get(gate.run(lambda: towline.current_task().attempt)), 1)

    def test_kill_interrupts_a_method_and_keeps_the_state(self):
        log = self.pool().actor(Log, 1)
        held, later = log.run(tasks.hold, self.home), log.all()
        self.await_started(1)
        self.assertTrue(held.kill())
        self.assertEqual(get(later), [1])

    def test_a_handle_works_in_calls_and_in_other_actors(self):
        pool = self.pool()
        log = pool.actor(Log)
        relay = pool.actor(Log, log)
        self.assertEqual(get(pool.submit(lambda h: h.add("a").result(), log)), 1)
        list(pool.map(lambda item: log.add(item) and None, "bc"))
        get(relay.forward("d"))
        self.assertEqual(get(log.all()), ["a", "b", "c", "d"])
        self.assertEqual(get(pool.submit(lambda: log)), log)

        # The only slot is given up, or the actor's own call would have none.
        nested = lambda: towline.current_executor().submit(abs, -3).result()  # noqa: E731
        self.assertEqual(get(pool.submit(lambda: log.run(nested).result())), 3)

    def test_an_actor_that_a_call_has_made_can_be_returned(self):
        pool = self.pool()
        log = get(pool.submit(lambda: towline.current_executor().actor(Log, 1)))
        self.assertEqual(get(log.add(2)), 2)
        pid = get(log())
        pool.shutdown()
        self.until(lambda: not is_alive(pid))

    def test_it_ends_with_its_last_handle_after_its_calls(self):
        pool = self.pool()
        log = pool.actor(Log)
        pid, relay = get(log()), pool.actor(Log)
        get(relay.add(log))
        returned = pool.submit(lambda h: h, log)
        del log
        gc.collect()
        get(relay.forward(1))
        del relay
        last = get(returned).all()
        del returned
        self.assertEqual(get(last), [1])
        self.until(lambda: not is_alive(pid))

    def test_a_shutdown_runs_its_calls_and_ends_it(self):
        with self.pool() as pool:
            log, gate = pool.actor(Log), pool.actor(Gate)
            pid, slow = log(), log.run(time.sleep, 0.1)
            passing = gate.pass_(1)
            gate.open()
            pool.actor(Log)
        self.assertEqual((slow.result(0), passing.result(0)), (None, 1))
        self.assertFalse(is_alive(pid.result(0)))
        self.assertRaisesRegex(RuntimeError, "after shutdown|has ended", log.all)

    def test_a_lost_one_fails_its_calls_with_the_cause(self):
        pool = self.pool()
        crashing, idle, slow = (
            pool.actor(Log),
            pool.actor(Log),
            pool.options(timeout=0.2).actor(Log),
        )
        gate = pool.actor(Gate)
        crash, later = crashing.run(os._exit, 7), crashing.all()
        self.assertRaisesRegex(towline.TaskCrashedError, "status 7", get, crash)
        self.assertRaises(towline.TaskTimeoutError, get, slow.run(time.sleep, 600))
        os.kill(get(idle()), signal.SIGKILL)
        passing = gate.pass_(1)
        os.kill(get(gate.run(os.getpid)), signal.SIGSEGV)
        self.assertRaisesRegex(towline.ActorLostError, "Log is lost: its process .* 7", get, later)
        exiting = pool.actor(Gate)
        exiting.run(lambda: asyncio.get_running_loop().call_soon(sys.exit) and None)
        self.assertRaisesRegex(towline.TaskError, "status 1", get, exiting.pass_(1))
        self.assertRaisesRegex(towline.ActorLostError, "SIGSEGV", get, passing)
        for actor, cause in (crashing, "status 7"), (slow, "timed out"), (idle, "SIGKILL"):
            for _ in range(3):
                self.assertRaisesRegex(towline.TaskError, cause, get, actor.all())

    def test_a_constructor_that_raises_fails_the_calls(self):
        error = self.pool().actor(Gate, "too many").open().exception(TIMEOUT_SECONDS)
        self.assertIsInstance(error, towline.ActorLostError)
        self.assertIn("positional argument", str(error))
        self.assertIsInstance(error.__cause__, TypeError)

    def test_it_holds_its_gpu_while_it_lives(self):
        on_gpu = self.pool(gpus=1).options(resources={"gpu": 1})
        first, second = on_gpu.actor(Log), on_gpu.actor(Log)
        pid, seen = get(first()), second.run(os.getenv, "CUDA_VISIBLE_DEVICES")
        self.assertFalse(concurrent.futures.wait([seen], 0.2).done)
        del first
        self.assertEqual((get(seen), is_alive(pid)), ("0", False))


class EmbeddedTest(Contract, rig.Embedded):
    def test_a_global_that_is_deleted_lets_go_of_its_actor(self):
        program = self.python("""
            import os, time, towline

            class Own:
                def pid(self):
                    return os.getpid()

            with towline.Executor(1) as pool:
                actor = pool.actor(Own)
                pid = pool.submit(lambda: actor.pid().result()).result()
                del actor
                while os.path.exists(f"/proc/{pid}"):
                    time.sleep(0.01)
            """)
        self.finish(program)

    def test_an_argument_brings_its_globals_as_they_are_now_and_leaves_the_actors_own(self):
        program = self.python("""
            import towline

            SCALE, seen = 1, []

            def loss():
                return SCALE

            class Trainer:
                def run(self, function):
                    seen.append(loss())
                    return function()

            with towline.Executor(1) as pool:
                trainer = pool.actor(Trainer)
                for SCALE in 2, 3:
                    print(trainer.run(lambda: SCALE).result())

                def loss():
                    return -SCALE

                print(trainer.run(loss).result())
                print(pool.submit(lambda: trainer.run(lambda: len(seen)).result()).result())
            """)
        self.assertEqual(self.finish(program).out.split(), ["2", "3", "-3", "4"])

    def test_a_program_that_ends_without_a_shutdown_runs_the_calls(self):
        program = self.python("""
            import towline

            class Printer:
                def say(self, text):
                    print(text)

            printer = towline.Executor(1).actor(Printer)
            printer.say("hello")
            """)
        self.assertEqual(self.finish(program).out, "hello\n")


class ClusterTest(Contract, rig.OnCluster):
    def test_a_restart_of_the_coordinator_repeats_and_reorders_nothing(self):
        log = self.pool().actor(Log)
        for n in range(300):
            future = log.add(n)
            if n % 100 == 50:
                get(future)
                log.run(time.sleep, 0.05)
                self.server.destroy()
                self.start_coordinator()
        self.assertEqual(get(log.all()), list(range(300)))

    def test_it_is_not_replaced_when_its_worker_is(self):
        self.host(1, "--name", "w")
        log = self.pool(0).actor(Log)
        pid = get(log())
        self.host(1, "--name", "w")
        self.until(lambda: not is_alive(pid))
        self.assertRaises(towline.ActorLostError, get, log.all())
