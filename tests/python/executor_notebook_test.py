"""An Executor in a real Jupyter kernel."""

import os
import unittest

import executor_rig as rig
from fixture import TIMEOUT_SECONDS, is_alive

try:
    from jupyter_client.manager import start_new_kernel
except ImportError:
    start_new_kernel = None


@unittest.skipUnless(start_new_kernel, "needs ipykernel")
class NotebookTest(rig.Embedded):
    def setUp(self):
        super().setUp()
        env = os.environ | {"PYDEVD_DISABLE_FILE_VALIDATION": "1"}
        self.manager, self.client = start_new_kernel(cwd=self.home, env=env)
        self.addCleanup(self.manager.shutdown_kernel, now=True)
        self.addCleanup(self.client.stop_channels)
        self.cell("import towline, executor_tasks as tasks; pool = towline.Executor(2)")

    def reply(self):
        while True:  # A kernel that is slow to start has been asked several times whether it has.
            message = self.client.get_shell_msg(timeout=TIMEOUT_SECONDS)
            if message["msg_type"] == "execute_reply":
                return message["content"]

    def cell(self, source):
        self.client.execute(source)
        reply = self.reply()
        self.assertEqual(reply["status"], "ok", reply)

    def interrupt(self, source, is_under_way):
        self.client.execute(source, stop_on_error=False)
        self.until(is_under_way)
        self.manager.interrupt_kernel()
        reply = self.reply()
        self.assertEqual(reply.get("ename"), "KeyboardInterrupt", reply)

    def test_an_interrupt_stops_the_cells_calls_and_no_others(self):
        self.cell("background = pool.submit(tasks.hold, '.')")
        self.await_started(1)
        self.interrupt("tasks.note('idle', 1); tasks.wait_for('never')", lambda: self.words("idle"))
        source = "own = [pool.submit(tasks.hold, '.') for _ in range(9)]\n"
        source += "tasks.note('sent', 1); own[0].result()"
        self.interrupt(source, lambda: self.words("sent") and len(self.words("started")) == 2)
        self.until(lambda: not is_alive(self.words("started")[1]))
        self.go()
        self.cell(
            "assert background.result(); pool.shutdown(); assert all(f.cancelled() for f in own)"
        )
        self.assertEqual(len(self.words("started")), 2)

    def test_an_interrupt_spares_what_the_thread_of_an_earlier_cell_submits(self):
        self.cell("""
import threading
def later():
    tasks.wait_for("idle")
    values.append(pool.submit(tasks.hold, ".").result())
values, thread = [pool.submit(int).result()], threading.Thread(target=later)
thread.start()""")
        self.interrupt(
            "tasks.note('idle', 1); tasks.wait_for('never')", lambda: self.words("started")
        )
        self.go()
        self.cell("thread.join(); assert len(values) == 2")

    def test_an_interrupted_wait_stops_the_calls_of_the_cell_that_it_waits_for(self):
        self.cell("earlier = [pool.submit(tasks.hold, '.') for _ in range(9)]")
        self.await_started(2)
        source = """
import sys, threading
def tell():
    while not earlier[0]._settled or not earlier[0]._settled.waiters: pass
    tasks.note("waiting", 1)
threading.Thread(target=tell).start()
earlier[0].result()"""
        self.interrupt(source, lambda: self.words("waiting"))
        self.cell("pool.shutdown(); assert all(f.cancelled() for f in earlier)")
        self.assertEqual(len(self.words("started")), 2)

    def test_a_traceback_has_the_cells_source(self):
        self.cell("def divide(n):\n    return 1 / n  # Here.")
        self.cell("assert '1 / n  # Here.' in str(pool.submit(divide, 0).exception().__cause__)")
