"""`python -m towline.worker`."""

import os
import signal
import sys
from unittest import mock

from fixture import TIMEOUT_SECONDS, is_alive
from process_tree import descendants
from support import ClientTest

import towline
from towline._base.processes import usable_cpus
from towline.v1 import task_pb2
from towline.worker import gpus

VISIBLE = "CUDA_VISIBLE_DEVICES"


class SupervisorCase(ClientTest):
    def supervise(self, *flags, **env):
        command = [sys.executable, "-m", "towline.worker", "--address", self.address]
        return self.spawn([*command, "--name", "w", *flags], env=env)

    def infos(self, count):
        self.until(lambda: len(self.client.list_workers()) == count)
        return {info.name: info for info in self.client.list_workers()}


class SupervisorTest(SupervisorCase):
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

    def test_a_process_whose_handler_ignores_its_cancellation_is_replaced(self):
        supervisor = self.supervise("worker_handlers", "--processes", 1)
        future = self.client.submit(None, "nap", 600.0)
        self.await_started(1)
        self.assertTrue(future.cancel())
        self.client.launch("whoami", timeout=TIMEOUT_SECONDS)
        self.assertFalse(is_alive(self.words("started")[0]))
        self.assertIn("`nap` ignores its cancellation", supervisor.err)

    def test_a_parked_parent_gets_the_slot_of_its_stuck_child(self):
        self.supervise("worker_handlers", "--processes", 1)
        parent = self.client.submit(None, "await_nap", returns=str)
        self.await_started(1)
        self.client.cancel(int(self.words("group")[0]))
        self.assertIn("cancelled", parent.result(TIMEOUT_SECONDS))

    def test_a_stuck_handler_keeps_no_parent_from_its_later_children(self):
        self.supervise("worker_handlers", "--processes", 1)
        parent = self.client.submit(None, "abandon_nap")
        self.await_started(1)
        self.client.cancel(int(self.words("group")[0]))
        self.assertEqual(parent.result(TIMEOUT_SECONDS), b"1")
        self.until(lambda: not is_alive(self.words("started")[0]))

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
            "are not distinct numbers": ["worker_handlers", "--gpus", "0,0"],
            "gpu=3 does not match the 2": ["worker_handlers", "--gpus=0,1", "--resource=gpu=3"],
            "start a worker for each": ["worker_handlers", "--pickle", "--gpus", "0"],
            "neither HOST:PORT": ["--pickle", "--address", "head"],
        }
        for cause, flags in cases.items():
            self.finish(self.supervise(*flags, "--processes", 1), 2, cause)


class ResourcesTest(SupervisorCase):
    def variables(self, worker, *names):
        return self.client.launch(
            "variables", list(names), workers=[worker], returns=list, timeout=TIMEOUT_SECONDS
        )

    def hold_gpus(self, count):
        return self.client.submit_many(
            None, "hold_gpus", [None] * count, resources={"gpu": 1}, returns=str
        )

    def test_each_listed_gpu_has_a_process_of_its_own(self):
        self.supervise("worker_handlers", "--gpus", "0,2,1", **{VISIBLE: "4,5,6,7"})
        futures = self.hold_gpus(3)
        self.await_started(3)
        self.go()
        self.assertEqual(sorted(future.result() for future in futures), ["4", "5", "6"])
        self.assertEqual(len(self.infos(3)), 3)
        self.assertEqual(self.variables("w-1", VISIBLE, "CUDA_DEVICE_ORDER"), ["6", None])

    def test_a_list_of_gpus_is_in_the_order_of_the_bus(self):
        self.supervise("worker_handlers", "--gpus", "2,1")
        self.infos(2)
        self.assertEqual(self.variables("w-0", VISIBLE, "CUDA_DEVICE_ORDER"), ["2", "PCI_BUS_ID"])

    def test_a_process_without_a_gpu_sees_none(self):
        flags = "--gpus", "3", "--processes", 2
        self.supervise("worker_handlers", *flags, CUDA_DEVICE_ORDER="FASTEST_FIRST")
        self.assertEqual(dict(self.infos(2)["w-1"].resources), {})
        self.assertEqual(self.variables("w-1", VISIBLE, "CUDA_DEVICE_ORDER"), ["", "FASTEST_FIRST"])

    def test_inherited_gpus_are_all_seen_until_a_task_asks_for_one(self):
        self.supervise("worker_handlers", "--processes", 2, **{VISIBLE: "4,5"})
        self.infos(2)
        self.assertEqual(self.variables("w-1", VISIBLE, "CUDA_DEVICE_ORDER"), ["4,5", None])
        futures = self.hold_gpus(2)
        self.await_started(2)
        self.go()
        self.assertEqual(sorted(future.result() for future in futures), ["4", "5"])

    def test_the_tasks_of_a_process_with_several_gpus_take_turns(self):
        self.supervise("worker_handlers", "--resource", "gpu=2", "--processes", 1, "--slots", 4)
        first, second = self.hold_gpus(2)
        self.await_started(1)
        self.assertTrue(second.cancel())
        self.assertEqual(self.variables("w", VISIBLE), ["0,1"])  # It was behind the second.
        self.go()
        self.assertEqual((first.result(), len(self.words("started"))), ("0,1", 1))

    def test_a_process_that_has_used_all_gpus_cannot_give_a_task_its_own(self):
        os.environ[VISIBLE] = "0,1"
        share = gpus.choose(None, None).deal(1, 2)
        with mock.patch("ctypes.CDLL") as driver:
            driver().cuDeviceGetCount.return_value = 0
            self.assertIn("start the worker with --gpus 0,1", share.claim())
            driver().cuDeviceGetCount.return_value = 3  # It is loaded, but has not started.
            self.assertEqual((share.claim(), os.environ[VISIBLE]), ("", "1"))

    def test_gpus_are_chosen_as_for_commands(self):
        self.assertEqual(gpus.choose(None, None).ids, [])
        self.assertEqual(gpus.choose("GPU-a, 01", None).ids, ["GPU-a", "1"])
        os.environ[VISIBLE] = "4,5,-1,6"
        self.assertEqual(gpus.choose(None, None).ids, ["4", "5"])
        self.assertEqual(gpus.choose(None, 1).ids, ["4"])
        self.assertEqual(gpus.choose("5", None).ids, ["5"])
        self.assertRaisesRegex(ValueError, "7 are not among", gpus.choose, "7", None)
        self.assertRaisesRegex(ValueError, f"match the 2 in {VISIBLE}", gpus.choose, None, 3)

    def test_threads_are_a_share_of_the_cores_unless_they_are_set(self):
        names = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"
        for name in names:
            self.env.pop(name, None)
        self.supervise("worker_handlers", "--processes", 2, MKL_NUM_THREADS="7")
        self.supervise("worker_handlers", "--processes", 1, "--name", "v", OMP_NUM_THREADS="5")
        self.infos(3)
        half = str(max(1, usable_cpus() // 2))
        self.assertEqual(self.variables("w-0", *names), [half, half, "7", half])
        self.assertEqual(self.variables("v", *names), ["5", None, None, str(usable_cpus())])
