"""`python -m towline.worker`."""

import os
import signal
import sys

from fixture import TIMEOUT_SECONDS, is_alive
from process_tree import descendants
from support import ClientTest

import towline
from towline.v1 import task_pb2


class SupervisorTest(ClientTest):
    def supervise(self, *flags):
        command = [sys.executable, "-m", "towline.worker", "--address", self.address]
        return self.spawn([*command, "--name", "w", *flags])

    def infos(self, count):
        self.until(lambda: len(self.client.list_workers()) == count)
        return {info.name: info for info in self.client.list_workers()}

    def test_processes_share_the_resources_and_die_with_their_supervisor(self):
        flags = ["--processes", 2, "--label", "zone=a", "--resource", "gpu=3", "--slots", 4]
        supervisor = self.supervise("worker_handlers", "--pickle", *flags)
        found = {
            name: (info.slots, info.resources["gpu"], info.labels["zone"])
            for name, info in self.infos(3).items()
        }
        self.assertEqual(found, {"w-0": (4, 2, "a"), "w-1": (4, 1, "a"), "w-pickle": (2, 3, "a")})
        name, number, pid = self.client.launch("whoami", workers=["w-1"], returns=list)
        self.assertEqual((name, number), ("w-1", "1"))
        self.client.submit(None, "hold_gil", 600, workers=["w-1"])
        self.await_started(1)
        os.kill(supervisor.pid, signal.SIGKILL)
        self.until(lambda: not is_alive(pid))

    def test_a_dead_process_is_replaced_and_only_the_guilty_task_fails(self):
        # With this grace, only the replacement's hello can free the tasks in time.
        supervisor = self.supervise("worker_handlers", "--processes", 1, "--adoption-grace", "1h")
        results = self.client.map("crash_on", range(12), loss_retries=0, timeout=TIMEOUT_SECONDS)
        self.assertEqual(results.pop(7).failure.reason, task_pb2.FAILURE_REASON_WORKER_LOST)
        self.assertTrue(all(result.ok for result in results))
        self.assertIn("worker w was killed by SIGKILL", supervisor.err)

    def test_its_processes_ignore_a_hang_up_under_nohup(self):
        command = ["nohup", sys.executable, "-m", "towline.worker", "--address", self.address]
        self.spawn([*command, "--pickle", "--processes", 1])
        with towline.Executor(address=self.address) as pool:
            handler = pool.submit(signal.getsignal, signal.SIGHUP).result(TIMEOUT_SECONDS)
        self.assertIs(handler, signal.SIG_IGN)

    def test_a_dead_host_is_replaced_and_takes_its_processes_along(self):
        supervisor = self.supervise("--pickle", "--processes", 1, "--adoption-grace", "1h")
        with towline.Executor(address=self.address) as pool:
            pid = pool.submit(os.getpid).result(TIMEOUT_SECONDS)
            _, host, *_ = descendants(supervisor.pid)
            os.kill(host, signal.SIGKILL)
            self.until(lambda: not is_alive(pid))
            self.assertNotEqual(pool.submit(os.getpid).result(TIMEOUT_SECONDS), pid)
        self.assertIn("worker w was killed by SIGKILL", supervisor.err)

    def test_a_worker_whose_name_is_taken_ends_the_others(self):
        first = self.supervise("worker_handlers", "--pickle", "--processes", 1)
        self.infos(2)
        self.supervise("--pickle", "--processes", 1, "--name", "w-pickle")
        self.finish(first, 3, "w-pickle")

    def test_a_process_whose_handler_ignores_its_time_out_is_replaced(self):
        supervisor = self.supervise("worker_handlers", "--processes", 1)
        failure = self.client.submit(None, "nap", 600.0, task_timeout=0.1).wait().failure
        self.assertEqual(failure.reason, task_pb2.FAILURE_REASON_TIMED_OUT)
        self.client.launch("whoami", timeout=TIMEOUT_SECONDS)
        self.assertFalse(is_alive(self.words("started")[0]))
        self.assertIn("`nap` ignores its time-out", supervisor.err)

    def test_sigterm_drains_and_a_second_signal_stops(self):
        futures = self.client.submit_many("g", "hold", [None] * 2, loss_retries=0)
        for count, finishes in (1, False), (2, True):
            supervisor = self.supervise("worker_handlers", "--processes", 1)
            self.await_started(count)
            supervisor.terminate()
            self.until(lambda: self.workers()["w"]["state"] == "draining")
            if finishes:
                self.go()
            else:
                self.until(lambda s=supervisor: s.terminate() or "stopping" in s.err)
            self.assertEqual(self.finish(supervisor).out, "holding\n")
            self.assertEqual(self.client.list_workers(), [])
        self.assertEqual(futures[0].result().decode(), self.words("started")[1])
        self.assertEqual(self.client.get_group("g").counts.waiting, 1)

    def test_it_waits_for_its_coordinator_and_leaves_when_drained(self):
        (self.home / "mine.py").write_text(
            "import towline\n@towline.handler\nasync def one(): return 1"
        )
        self.server.destroy()
        supervisor = self.supervise("./mine.py", "--processes", 1)
        self.until(lambda: "keeps trying to connect" in supervisor.err)
        self.serve()
        self.assertEqual((self.client.launch("one"), self.infos(1)["w"].slots), (b"1", 64))
        self.client.drain_worker("w")
        self.finish(supervisor)

    def test_mistakes_are_named_and_not_retried(self):
        (self.home / "faulty.py").write_text("1 / 0")
        cases = {
            "name a module": [],
            "No module named 'no_such'": ["no_such"],
            "there is no file no_such.py": ["no_such.py"],
            'faulty.py", line 1': ["faulty"],
            "there are no handlers": ["json"],
            "expected NAME=VALUE": ["--pickle", "--label", "gpu"],
            "expected a time": ["--pickle", "--grace", "soon"],
            "neither HOST:PORT": ["--pickle", "--address", "head"],
        }
        for cause, flags in cases.items():
            self.finish(self.supervise(*flags, "--processes", 1), 2, cause)
