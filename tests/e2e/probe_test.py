"""`towline probe`, and the socket of a worker that it asks."""

import signal

from fixture import TowlineTest


class ProbeTest(TowlineTest):
    def probe(self, *arguments, **options):
        return self.towline("probe", "probe.sock", *arguments, local=True, **options).out

    def probed_worker(self):
        worker = self.start("worker", "--probe-socket", "probe.sock")
        self.until(lambda: " has " in worker.err, worker)
        return worker

    def test_follows_the_life_of_a_worker(self):
        self.probe(status=1, says="probe.sock")
        worker = self.probed_worker()
        self.assertIn("alive, but the worker is not connected", self.probe())
        self.probe("--ready", status=1)
        self.serve()
        self.until(lambda: self.probe() == "ready\n")
        self.probe("--ready")
        self.server.destroy()
        self.until(lambda: self.probe() != "ready\n")
        worker.terminate()
        self.finish(worker)
        self.assertFalse((self.home / "probe.sock").exists())

    def test_a_frozen_worker_fails(self):
        self.probed_worker().send_signal(signal.SIGSTOP)
        self.until(lambda: self.start("probe", "probe.sock", "--timeout=50ms", local=True).wait())
        self.probe("--timeout=50ms", status=1, says="did not answer")

    def test_replaces_only_the_socket_of_a_dead_worker(self):
        first = self.probed_worker()
        self.towline("worker", "--probe-socket", "probe.sock", status=3, says="already in use")
        first.destroy()
        self.probe(status=1, says="no worker listens")
        self.probed_worker()
        self.probe()

        (self.home / "notes").write_text("mine")
        self.towline("worker", "--probe-socket", "notes", status=3, says="notes")
        self.assertEqual((self.home / "notes").read_text(), "mine")
        self.towline("worker", "--probe-socket", "x" * 200, status=2, says="at most 107 bytes")
