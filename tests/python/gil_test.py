"""A minute of waiting, and next to no work: a target of its own, which runs beside the others."""

import ctypes
import sys

from support import ClientTest

import towline

SECONDS = 62


class GilTest(ClientTest):
    def test_holding_the_gil_for_a_minute_is_not_death(self):
        command = [sys.executable, "-m", "towline.worker", "worker_handlers", "--pickle"]
        # Any break of the stream would lose the task.
        flags = ["--address", self.address, "--processes", 1, "--adoption-grace", "1ms"]
        worker = self.spawn([*command, *flags])
        handled = self.client.submit(None, "hold_gil", SECONDS, at_most_once=True, returns=int)
        with towline.Executor(address=self.address) as pool:
            called = pool.submit(lambda: ctypes.PyDLL(None).sleep(SECONDS))
            self.assertEqual((handled.result(3 * SECONDS), called.result(3 * SECONDS)), (0, 0))
        self.assertEqual(len(self.words("started")), 1)
        self.assertNotIn("keeps trying", worker.err)
