"""The examples of docs/drop-ins.md, and Dask on an Executor."""

import re
import sys
from unittest import mock

import dask
import executor_tasks as tasks
from support import PACKAGE_PATH, PythonTest

import towline

PAGE = (PACKAGE_PATH.parent / "docs/drop-ins.md").read_text()

# Debian's joblib is older than `parallel_config`.
OLD_JOBLIB = 'import joblib; vars(joblib).setdefault("parallel_config", joblib.parallel_backend)\n'


class ManualTest(PythonTest):
    def run_example(self, heading):
        code = re.search(rf"^## {heading}\n.*?```python\n(.*?)```", PAGE, re.M | re.S)[1]
        return self.finish(self.python(OLD_JOBLIB + code)).out

    def test_joblib(self):
        self.assertEqual(self.run_example("joblib and scikit-learn"), "{'C': 1}\n")

    def test_pool(self):
        self.assertEqual(self.run_example("multiprocessing.Pool"), "[0, 1, 4, 9]\n1024\n")

    def test_dask(self):
        self.assertEqual(self.run_example("Dask"), "(285,)\n")


class DaskTest(PythonTest):
    def setUp(self):
        super().setUp()
        self.enterContext(mock.patch("tempfile.tempdir", self.env["TMPDIR"]))

    def test_an_error_is_raised(self):
        with towline.Executor(1) as pool, self.assertRaises(ZeroDivisionError):
            dask.compute(dask.delayed(divmod)(1, 0), scheduler=pool)

    def test_all_the_slots_of_a_cluster_are_used(self):
        slots = towline.Executor()._max_workers + 1  # More than this machine would give.
        self.serve()
        flags = ["--pickle", "--address", self.address, "--processes", slots]
        self.spawn([sys.executable, "-m", "towline.worker", *flags])
        self.until(self.workers)
        calls = [dask.delayed(tasks.meet)(str(self.home), slots) for _ in range(slots)]
        with towline.Executor(address=self.address, timeout=50) as pool:
            self.assertEqual(len(set(dask.compute(*calls, scheduler=pool))), slots)
