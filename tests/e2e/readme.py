"""Runs the README's examples from its own text."""

import contextlib
import os
import re
import signal
from pathlib import Path

from fixture import TowlineTest


def example(heading):
    """Returns the code blocks under a heading, by their languages."""
    section = Path("README.md").read_text().partition(f"\n## {heading}\n")[2].split("\n## ")[0]
    return dict(re.findall(r"^```(\w+)\n(.*?)^```$", section, re.MULTILINE | re.DOTALL))


class ReadmeTest(TowlineTest):
    def run_example(self, heading):
        """Returns the output of a section's shell block, run with this test's address."""
        script = example(heading)["sh"].replace("127.0.0.1:7420", self.address)
        shell = self.spawn(["bash", "-euo", "pipefail", "-c", script])
        self.addCleanup(self.end_background_jobs, shell)
        return self.finish(shell).out

    @staticmethod
    def end_background_jobs(shell):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
