"""Runs a class of tests on an embedded Executor, and again on a cluster with a worker's token."""

import os
import sys
from unittest import mock

from support import PythonTest

import towline


class Embedded(PythonTest):
    def setUp(self):
        super().setUp()
        self.enterContext(mock.patch("tempfile.tempdir", os.environ["TMPDIR"]))
        self.addCleanup(self.go)

    def pool(self, slots=1, gpus=0, **options):
        pool = towline.Executor(slots, capacity={"gpu": gpus} if gpus else {}, **options)
        self.addCleanup(pool.kill_workers)
        return pool


class OnCluster(Embedded):
    def setUp(self):
        super().setUp()
        (self.home / "tokens").write_text(f"worker {64 * 'a'}\n")
        (self.home / "worker").write_text(64 * "a")
        self.start_coordinator()

    def start_coordinator(self):
        self.serve("--role-tokens", self.home / "tokens")

    def host(self, slots, *flags):
        flags += ("--address", self.address, "--token-file", "worker", "--processes", slots)
        return self.spawn([sys.executable, "-m", "towline.worker", "--pickle", *flags])

    def pool(self, slots=1, gpus=0, **options):
        if slots:
            self.worker_process = self.host(slots, *([f"--resource=gpu={gpus}"] if gpus else []))
        pool = towline.Executor(address=self.address, **options)
        self.addCleanup(pool.kill_workers)
        return pool
