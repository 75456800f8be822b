"""The manuals of the Executor and the worker, and their examples."""

import re
import sys

from support import PACKAGE_PATH, PythonTest

ROOT = PACKAGE_PATH.parent


def code_of(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks
    return "\n".join(blocks)


class ManualTest(PythonTest):
    def test_the_executor_pages(self):
        for page in "executor.md", "actors.md":
            self.finish(self.python(code_of(page)))
        self.finish(self.python(code_of("resuming.md")), says="20 of 20 calls are reused")

    def test_the_readme(self):
        printed = self.finish(self.python(code_of("../README.md"))).out
        self.assertEqual(int(printed), sum(x * x for x in range(100_000)))

    def test_the_worker_page(self):
        self.serve()
        self.finish(self.python(code_of("python-workers.md")))

    def test_the_examples(self):
        self.serve()
        env = {"TOWLINE_ADDRESS": self.address}
        sweep, word_count = (
            ROOT / "examples/python/sweep.py",
            ROOT / "examples/python/word_count.py",
        )
        flags = [word_count, "--pickle", "--processes", 1]
        self.spawn([sys.executable, "-m", "towline.worker", *flags], env=env)
        self.assertIn(
            "best: 25", self.finish(self.spawn([sys.executable, sweep, self.address])).out
        )
        (self.home / "text").write_text("To be, to be\nor\n" * 1500)
        counted = self.finish(self.spawn([sys.executable, word_count, "text"], env=env))
        self.assertEqual(counted.out, "text [('to', 3000), ('be', 3000), ('or', 1500)]\n")
