"""A signal to a Python worker and to its handlers' subprocesses costs their tasks nothing."""

import itertools
import signal
import sys

from fixture import TIMEOUT_SECONDS
from process_tree import VICTIMS, send, shut_down
from support import ClientTest

HANDLERS = """
import asyncio, subprocess, towline

@towline.handler
def checked(script: str) -> bytes:
    return subprocess.check_output(["sh", "-c", script])

@towline.handler
async def unchecked(script: str) -> bytes:
    process = await asyncio.create_subprocess_exec("sh", "-c", script, stdout=subprocess.PIPE)
    return (await process.communicate())[0]
"""


class ShutdownTest(ClientTest):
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
        ways = itertools.product([signal.SIGTERM, signal.SIGHUP, signal.SIGINT], [True, False])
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
        self.until(lambda: all(w["state"] == "draining" for w in self.workers().values()))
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
