"""Whole programs with an embedded Executor: start, shutdown, signals and deaths."""

import concurrent.futures
import contextlib
import gc
import os
import resource
import signal
import sys
import tempfile
import traceback
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from unittest import mock

import executor_tasks as tasks
from fixture import TIMEOUT_SECONDS, is_alive
from support import PythonTest

import towline

# A program that has two running calls, and many that wait. One of the two ignores Ctrl-C, has a
# child, and holds the GIL.
BUSY = """
import ctypes, os, signal, subprocess, time
import executor_tasks as tasks, towline

def stubborn():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "600"])
    tasks.note("started", child.pid)
    ctypes.PyDLL(None).sleep(600)

def fill(pool):
    return [pool.submit(stubborn)] + [pool.submit(tasks.hold, ".") for _ in range(50)]

"""


class LifeTest(PythonTest):
    def setUp(self):
        super().setUp()
        self.enterContext(mock.patch("tempfile.tempdir", os.environ["TMPDIR"]))

    def processes(self):
        """Those that have this test's home, by their command lines."""
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                ours = f"HOME={self.home}\0".encode() in (entry / "environ").read_bytes()
                if ours and is_alive(entry.name):
                    found[int(entry.name)] = (entry / "cmdline").read_text()
        return found

    def find(self, word):
        return [pid for pid, command in self.processes().items() if word in command]

    def assert_nothing_is_left(self):
        self.until(lambda: not self.processes() and not os.listdir(self.home / "tmp"))

    def pool(self, *arguments, **options):
        pool = towline.Executor(*arguments, **options)
        self.addCleanup(pool.kill_workers)
        return pool

    def test_an_inner_initializer_and_lambda_share_their_module(self):
        (self.home / "lib").mkdir()
        (self.home / "lib/lately_added.py").write_text(
            "value = 0\n"
            "def pair():\n"
            "    def start():\n"
            "        global value\n"
            "        value = 7\n"
            "    return start, lambda: value\n"
        )
        (self.home / "later").mkdir()
        (self.home / "later/added_later.py").write_text("def answer(): return 42")
        self.enterContext(mock.patch.dict(sys.modules))
        self.enterContext(mock.patch("sys.path", [*sys.path, str(self.home / "lib")]))
        start, look = __import__("lately_added").pair()
        pool = self.pool(1, None, start)
        self.assertEqual(pool.submit(look).result(), 7)
        sys.path.append(str(self.home / "later"))
        self.assertEqual(pool.submit(__import__("added_later").answer).result(), 42)

    def test_a_failing_initializer_breaks_the_executor(self):
        cases = {
            "initializer failed: ZeroDivisionError": lambda: 1 / 0,
            "exited with status 4 while it started or ran the initializer": lambda: os._exit(4),
        }
        for cause, initializer in cases.items():
            pool = self.pool(1, initializer=initializer)
            with self.assertRaisesRegex(BrokenProcessPool, cause) as caught:
                list(pool.map(abs, range(50)))
            self.assertRaisesRegex(BrokenProcessPool, cause, pool.submit, int)
            if "Zero" in cause:
                self.assertIn("1 / 0", "".join(traceback.format_exception(caught.exception)))
        with self.assertRaisesRegex(TypeError, "generator") as caught:
            self.pool(initializer=print, initargs=[(n for n in "a")]).submit(int)
        self.assertIn("initializer", caught.exception.__notes__[-1])
        self.assert_nothing_is_left()

    def test_a_callback_that_exits_breaks_the_executor(self):
        pool = self.pool(2)
        first, other = pool.submit(tasks.hold, self.home), pool.submit(signal.pause)
        first.add_done_callback(sys.exit)
        (self.home / "go").touch()
        self.assertIsInstance(other.exception(TIMEOUT_SECONDS), BrokenProcessPool)
        self.assertIsInstance(other.exception().__cause__, SystemExit)
        self.assertIsNone(first.exception())
        self.assertRaises(BrokenProcessPool, pool.submit, int)
        self.assert_nothing_is_left()

    def test_bad_arguments_are_refused_at_once(self):
        cases = [
            (ValueError, "max_workers", {"max_workers": 0}),
            (TypeError, "address='head:7420'", {"max_workers": "head:7420"}),
            (TypeError, "callable", {"initializer": 3}),
            (ValueError, "max_tasks_per_child", {"max_tasks_per_child": 0}),
            (TypeError, "no option 'retry'", {"retry": 1}),
            (ValueError, "timeout", {"timeout": 0}),
            (ValueError, "capacity", {"resources": {"gpu": 1}}),
            (ModuleNotFoundError, "no_such_module", {"py_modules": ["no_such_module"]}),
            (FileNotFoundError, "no/such.py", {"py_modules": ["no/such.py"]}),
        ]
        for kind, cause, arguments in cases:
            self.assertRaisesRegex(kind, cause, towline.Executor, **arguments)
        with towline.Executor():
            self.assertEqual(self.processes(), {})
        for program, cause in ("/no/such", "TOWLINE_BINARY"), ("false", "exited with status 1"):
            with mock.patch.dict(os.environ, TOWLINE_BINARY=program):
                self.assertRaisesRegex(OSError, cause, self.pool().submit, int)
        self.assert_nothing_is_left()

    def test_shutdown_waits_and_then_refuses(self):
        tempfile.tempdir = str(self.home / ("long" * 30))  # Too long for a socket.
        os.mkdir(tempfile.tempdir)
        with self.pool(1, max_tasks_per_child=3) as pool:
            future = pool.submit(os.getpid)
            results = pool.map(lambda n: (os.getpid(), bytes(n)), [0] * 4 + [4 << 20])
        self.assertEqual(self.processes(), {})
        pids, data = zip(*results, strict=True)
        self.assertEqual(pids, (future.result(0),) * 2 + pids[-1:] * 3)
        self.assertNotEqual(pids[0], pids[-1])
        self.assertEqual(len(data[-1]), 4 << 20)
        pool.shutdown()
        for call in (pool.submit, int), (pool.map, abs, []), (pool.put, 1):
            self.assertRaisesRegex(RuntimeError, "after shutdown", *call)

    def test_a_process_starts_only_when_the_one_that_it_replaces_has_exited(self):
        source = """
            import atexit, os, time, executor_tasks as tasks, towline

            def leave():
                tasks.note("leaving", 0)
                time.sleep(1)  # Time for the next to start too early.
                tasks.note("left", 0)

            with towline.Executor(1, max_tasks_per_child=1) as pool:
                pool.submit(lambda: atexit.register(leave) and None).result()
                tasks.wait_for("leaving")
                time.sleep(0.2)  # So that the host is waiting for it already.
                print(pool.submit(os.path.exists, "left").result())
            """
        self.assertEqual(self.finish(self.python(source)).out, "True\n")

    def test_shutdown_without_waiting_can_cancel_what_has_not_started(self):
        pool = self.pool(1)
        list(pool.map(abs, range(200)))  # So that the next are prefetched.
        running = pool.submit(tasks.hold, self.home)
        waiting = [pool.submit(tasks.note, self.home / "ran", n) for n in range(100)]
        self.await_started(1)
        pool.shutdown(wait=False, cancel_futures=True)
        self.until(lambda: all(future.cancelled() for future in waiting))
        self.assertFalse(concurrent.futures.wait(waiting, 0).not_done)
        self.go()
        self.assertEqual([str(running.result())], self.words("started"))
        self.assert_nothing_is_left()
        self.assertEqual(self.words("ran"), [])

    def test_an_executor_that_is_garbage_finishes_and_ends(self):
        future = towline.Executor(1).options(retries=1).submit(pow, 2, 5)
        gc.collect()
        self.assertEqual(future.result(), 32)
        self.until(lambda: not self.processes())

    def test_exit_without_shutdown_finishes_the_calls_and_loses_no_print(self):
        program = self.python("""
            import atexit, ctypes, multiprocessing, sys, towline

            def task(n, shared):
                print(n, end=" ")
                print("error", n, file=sys.stderr)
                shared.append(n)

            def last():
                ctypes.CDLL(None).printf(b"from-C ")
                atexit.register(print, "at-exit", end=" ")

            print("first", end=" ")
            shared = multiprocessing.get_context("fork").Manager().list()
            pool = towline.Executor(1)
            pool.submit(task, 0, shared).result()
            assert list(shared) == [0]
            pool.map(task, [1, 2], [[], []])
            pool.submit(last).add_done_callback(lambda _: print("callback", file=sys.stderr))
            """)
        self.finish(program)
        self.assertEqual(program.out.split()[:4], ["first", "0", "1", "2"])
        self.assertCountEqual(program.out.split()[4:], ["from-C", "at-exit"])
        self.assertEqual(program.err, "error 0\nerror 1\nerror 2\ncallback\n")
        self.assertEqual((self.processes(), os.listdir(self.home / "tmp")), ({}, []))

    def test_calls_end_before_atexit_functions_and_before_a_child_process_does(self):
        program = self.python("""
            import atexit, multiprocessing, threading, towline

            def begin(word):
                pool = towline.Executor(1)
                pool.submit(str, word).add_done_callback(lambda f: print(f.result(), flush=True))
                return pool

            child = multiprocessing.get_context("fork").Process(target=begin, args=["child"])
            child.start()
            child.join()
            pool = begin("parent")
            atexit.register(print, "at-exit")

            def late():
                threading.main_thread().join()
                print(pool.submit(str, "thread").result())

            threading.Thread(target=late).start()
            """)
        self.assertEqual(self.finish(program).out.split(), ["child", "parent", "thread", "at-exit"])
        self.assert_nothing_is_left()

    def test_a_full_disk_breaks_it_and_is_named(self):
        pool = self.pool(1, patience=0.5)
        pool.submit(int).result()
        resource.prlimit(*self.find("--scratch"), resource.RLIMIT_FSIZE, (0, 0))
        error = pool.submit(int).exception(TIMEOUT_SECONDS)
        self.assertIsInstance(error, BrokenProcessPool)
        self.assertIn("cannot use its store", str(error))

    def test_ctrl_c_ends_the_program_with_one_traceback(self):
        endings = [
            "with towline.Executor(2) as pool: fill(pool)[-1].result()",
            "with towline.Executor(2) as pool: fill(pool)",
            "pool = towline.Executor(2); fill(pool)[-1].result()",
        ]
        for ending in endings:
            (self.home / "started").unlink(missing_ok=True)
            program = self.python(BUSY + ending, preexec_fn=allow_ctrl_c)
            self.await_started(2)
            os.killpg(program.pid, signal.SIGINT)
            self.finish(program, -signal.SIGINT, "KeyboardInterrupt")
            self.assertEqual(program.err.count("Traceback"), 1, program.err)
            self.assert_nothing_is_left()

    def test_ctrl_c_that_another_thread_takes_ends_every_wait(self):
        source = """
            import signal, sys, threading, executor_tasks as tasks, towline

            def strike():
                tasks.wait_for("started")
                signal.pthread_kill(threading.get_ident(), signal.SIGINT)

            threading.Thread(target=strike).start()
            with towline.Executor(1) as pool:
                eval(sys.argv[1])
            """
        submit = "pool.submit(tasks.hold, '.')"
        waits = f"{submit}.result()", f"{submit}.exception()", "[*pool.map(tasks.hold, '.')]"
        for wait in *waits, submit:
            (self.home / "started").unlink(missing_ok=True)
            program = self.python(source, wait, preexec_fn=allow_ctrl_c)
            self.finish(program, -signal.SIGINT, "KeyboardInterrupt")
        self.assert_nothing_is_left()

    def test_ctrl_c_while_a_call_is_queued_holds_up_no_later_call(self):
        source = """
            import itertools, sys, towline
            from towline._session.lane import Lane
            from towline._session.session import Session

            def strike(frame, event, _):
                global lines
                if frame.f_code not in (Lane._send.__code__, Session.open.__code__):
                    return None
                if event == "line" and (lines := lines - 1) < 0:
                    raise KeyboardInterrupt
                return strike

            with towline.Executor(1) as pool:
                for step in itertools.count():
                    assert pool.submit(abs, -step).result(60) == step
                    lines = step
                    sys.settrace(strike)
                    try:
                        pool.submit(int)
                        break
                    except KeyboardInterrupt:
                        pass
                    finally:
                        sys.settrace(None)
            print(step > 10)
            """
        self.assertEqual(self.finish(self.python(source)).out, "True\n")

    def test_ctrl_c_is_not_lost_in_the_import_of_grpc(self):
        source = """
            import contextlib, signal, sys, towline

            def strike(event, arguments):
                if event == "import" and arguments[0] == "grpc":
                    with contextlib.suppress(KeyboardInterrupt):  # As its Cython code does.
                        signal.raise_signal(signal.SIGINT)

            sys.addaudithook(strike)
            """
        for use in "towline.Executor(1).submit(int)", "towline.Client":
            program = self.python(source + use, preexec_fn=allow_ctrl_c)
            self.finish(program, -signal.SIGINT, "KeyboardInterrupt")
        self.assert_nothing_is_left()

    def test_ctrl_c_that_is_caught_interrupts_only_the_running_calls(self):
        program = self.python(
            """
            import signal, executor_tasks as tasks, towline

            signal.signal(signal.SIGINT, lambda *_: None)
            with towline.Executor(2) as pool:
                print(repr(pool.submit(tasks.hold, ".").exception()), pool.submit(abs, -1).result())
            """,
            preexec_fn=allow_ctrl_c,
        )
        self.await_started(1)
        os.killpg(program.pid, signal.SIGINT)
        self.assertEqual(self.finish(program).out, "KeyboardInterrupt() 1\n")

    def test_nothing_outlives_a_killed_parent(self):
        for kill in os.kill, os.killpg:
            (self.home / "started").unlink(missing_ok=True)
            program = self.python(BUSY + "pool = towline.Executor(2); fill(pool); time.sleep(600)")
            self.await_started(2)
            self.assertEqual(len(self.processes()), 8)
            kill(program.pid, signal.SIGKILL)
            self.assert_nothing_is_left()

    def test_its_coordinator_and_its_host_are_replaced(self):
        pool = self.pool(1)
        futures = [pool.submit(tasks.hold, self.home), pool.submit(pow, 2, 5)]
        self.await_started(1)
        self.assertFalse(futures[1].running())
        os.kill(*self.find("--scratch"), signal.SIGKILL)
        self.go()
        self.assertEqual([str(futures[0].result())], self.words("started"))
        self.assertEqual(futures[1].result(), 32)
        os.kill(*self.find("--embedded"), signal.SIGKILL)
        self.assertEqual(pool.submit(pow, 2, 6).result(), 64)

    def test_a_module_that_uses_an_executor_as_it_is_imported(self):
        (self.home / "eager.py").write_text(
            "import threading, towline\n"
            "def double(x): return 2 * x\n"
            "pool = towline.Executor(1)\n"
            "if 'use' in __import__('sys').argv: pool.submit(double, 1).result()\n"
        )
        source = "import eager; print(eager.pool.submit(eager.double, 4).result())"
        self.assertEqual(self.finish(self.python(source)).out, "8\n")
        self.finish(self.python(source, "use"), 1, 'under `if __name__ == "__main__":`')


def allow_ctrl_c():
    """A test that runs in the background inherits that SIGINT is ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
