"""A signal to all processes of a Python worker costs its tasks nothing, and spoils no result."""

import itertools
import os
import signal
import subprocess
import sys
import time

from fixture import TIMEOUT_SECONDS
from process_tree import VICTIMS, descendants, send, shut_down
from support import ClientTest

import towline

SIGNALS = [signal.SIGTERM, signal.SIGHUP, signal.SIGINT]

HANDLERS = """
import asyncio, os, pathlib, subprocess, time, towline

subprocess.run(["true"])

@towline.handler
def pure() -> str:
    with open("started", "a") as started:
        print(os.getpid(), file=started)
    while not pathlib.Path("go").exists():
        time.sleep(0.02)
    return "done"

@towline.handler
def checked(script: str) -> bytes:
    return subprocess.check_output(["sh", "-c", script])

@towline.handler
async def unchecked(script: str) -> bytes:
    process = await asyncio.create_subprocess_exec("sh", "-c", script, stdout=subprocess.PIPE)
    return (await process.communicate())[0]
"""


class DrainingTest(ClientTest):
    def await_draining(self):
        self.until(lambda: all(w["state"] == "draining" for w in self.workers().values()))


class HandlersTest(DrainingTest):
    def setUp(self):
        super().setUp()
        (self.home / "shell.py").write_text(HANDLERS)

    def supervise(self):
        flags = ["--address", self.address, "--processes", 1, "--slots", 2 * len(VICTIMS)]
        return self.spawn([sys.executable, "-m", "towline.worker", "shell.py", *flags])

    def submit(self, handler, scripts):
        return self.client.submit_many(handler, handler, list(scripts), loss_retries=0)

    def test_the_tasks_go_back_to_waiting(self):
        futures = [f for h in ("checked", "unchecked") for f in self.submit(h, VICTIMS.values())]
        ways = itertools.product(SIGNALS, [True, False])
        for rounds, (number, root_first) in enumerate(ways, 1):
            supervisor = self.supervise()
            self.await_started(rounds * len(futures))
            shut_down(self, supervisor, number, root_first=root_first)
            self.finish(supervisor)
            for group in "checked", "unchecked":
                counts = self.client.get_group(group).counts
                self.assertEqual(counts.waiting, len(VICTIMS), (number, root_first, group, counts))
        self.go()
        self.supervise()
        self.assertEqual({f.result(TIMEOUT_SECONDS) for f in futures}, {b"first second"})

    def test_a_task_without_a_subprocess_finishes_whatever_ran_before(self):
        supervisor = self.supervise()
        self.client.launch("checked", "true", timeout=TIMEOUT_SECONDS)
        futures = [self.client.submit("g", "pure", at_most_once=once) for once in (True, False)]
        self.await_started(2)
        shut_down(self, supervisor, signal.SIGTERM, root_first=True)
        self.await_draining()
        self.go()
        self.finish(supervisor)
        self.assertEqual(self.client.get_group("g").counts.succeeded, 2)
        self.assertEqual([future.result() for future in futures], [b"done"] * 2)

    def test_a_subprocess_that_alone_is_killed_fails_its_task(self):
        [future] = self.submit("checked", [VICTIMS["dies"]])
        self.supervise()
        self.await_started(1)
        send(map(int, self.words("started")), signal.SIGTERM)
        self.assertIn("SIGTERM", future.wait(TIMEOUT_SECONDS).failure.message)

    def test_a_drain_keeps_successes_and_failures(self):
        good, bad = self.submit("checked", [VICTIMS["dies"], f"{VICTIMS['dies']}; exit 1"])
        supervisor = self.supervise()
        self.await_started(2)
        supervisor.terminate()
        self.await_draining()
        self.go()
        self.finish(supervisor)
        self.assertEqual(good.result(TIMEOUT_SECONDS), b"first second")
        self.assertIn("exit status 1", bad.wait(TIMEOUT_SECONDS).failure.message)

    def test_a_worker_in_a_program_that_drains_on_a_signal(self):
        self.submit("checked", [VICTIMS["dies"]])
        for rounds, root_first in enumerate([True, False], 1):
            program = self.python("""
                import shell, signal, towline
                worker = towline.Worker(shell.checked)
                signal.signal(signal.SIGTERM, lambda *_: worker.drain())
                worker.run()
                """)
            self.await_started(rounds)
            shut_down(self, program, signal.SIGTERM, root_first=root_first)
            self.finish(program)
            self.assertEqual(self.client.get_group("checked").counts.waiting, 1)


class CallsTest(DrainingTest):
    """Of an Executor. They are nested functions, so that they travel by value."""

    def setUp(self):
        super().setUp()
        self.pool = towline.Executor(address=self.address)
        self.addCleanup(self.pool.kill_workers)

    def host(self, processes):
        flags = ["--pickle", "--address", self.address, "--processes", processes]
        return self.spawn([sys.executable, "-m", "towline.worker", *flags])

    def submit_shell(self, scripts):
        def run(script):
            return subprocess.run(["sh", "-c", script], stdout=subprocess.PIPE).stdout

        return [self.pool.submit(run, script) for script in scripts]

    def submit_trapping(self, actions):
        def trap(action):
            caught = []
            for number in SIGNALS:
                signal.signal(number, action or (lambda *_: caught.append(True)))
            with open("started", "a") as started:
                print(os.getpid(), file=started)
            while not (caught or os.path.exists("go")):
                time.sleep(0.02)
            return b"first" if caught else b"first second"

        return [self.pool.submit(trap, action) for action in actions]

    def test_they_go_back_to_waiting(self):
        futures = self.submit_shell([VICTIMS["dies"], VICTIMS["loses its child"]])
        futures += self.submit_trapping([signal.SIG_DFL, None, lambda *_: sys.exit(143)])
        ways = itertools.product(SIGNALS, [True, False])
        for rounds, (number, root_first) in enumerate(ways, 1):
            supervisor = self.host(len(futures))
            self.await_started(rounds * len(futures))
            _, host, *below = descendants(supervisor.pid)
            order = [supervisor.pid, host, *below] if root_first else [*below, host, supervisor.pid]
            send(order, number)
            self.finish(supervisor)
            [group] = self.client.list_groups()
            self.assertEqual(group.counts.waiting, len(futures), (number, root_first, group.counts))
        self.go()
        self.host(1)
        self.assertEqual({f.result(TIMEOUT_SECONDS) for f in futures}, {b"first second"})

    def test_a_call_that_returns_after_losing_its_subprocess_goes_back_too(self):
        [future] = self.submit_shell([VICTIMS["loses its child"]])
        supervisor = self.host(1)
        self.await_started(1)
        _, host, guardian, _, *shells = descendants(supervisor.pid)
        # So that the host finds the result and its own signal together, however slow this is.
        send([host], signal.SIGSTOP)
        send(shells, signal.SIGTERM)
        self.until(lambda: not os.path.exists(f"/proc/{shells[0]}"))  # The call has waited for it.
        send([guardian, host, supervisor.pid], signal.SIGTERM)
        send([host], signal.SIGCONT)
        self.finish(supervisor)
        self.go()
        self.host(1)
        self.assertEqual(future.result(TIMEOUT_SECONDS), b"first second")

    def test_a_call_that_ignores_the_signal_finishes_whatever_ran_before(self):
        supervisor = self.host(1)
        self.submit_shell(["true"])[0].result(TIMEOUT_SECONDS)
        [future] = self.submit_trapping([signal.SIG_IGN])
        self.await_started(1)
        shut_down(self, supervisor, signal.SIGTERM, root_first=True)
        self.await_draining()
        self.go()
        self.finish(supervisor)
        self.assertEqual(future.result(TIMEOUT_SECONDS), b"first second")

    def test_a_drain_keeps_their_results(self):
        futures = self.submit_shell([VICTIMS["dies"]]) + self.submit_trapping([None])
        supervisor = self.host(2)
        self.await_started(2)
        supervisor.terminate()
        self.await_draining()
        self.go()
        self.finish(supervisor)
        self.assertEqual({f.result(TIMEOUT_SECONDS) for f in futures}, {b"first second"})
