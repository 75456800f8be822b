"""What the Python package's tests share, on top of tests/e2e/fixture.py."""

import concurrent.futures
import os
import sys
import textwrap
import threading
from pathlib import Path
from unittest import mock

from fixture import TowlineTest

import towline

PACKAGE_PATH = Path(towline.__file__).parents[1]


class PythonTest(TowlineTest):
    """This process and its children have a private home, and find the test's token there.

    `serve` starts a coordinator at `self.address`, and `restart` kills and replaces it.
    """

    def setUp(self):
        super().setUp()
        self.env["PYTHONPATH"] = f"{PACKAGE_PATH}:{Path(__file__).parent}"
        self.env["PYTHONDONTWRITEBYTECODE"] = "1"
        self.enterContext(mock.patch.dict(os.environ, self.env, clear=True))

    def python(self, source, *arguments, **options):
        """Starts a script, which finds this test's coordinator by $TOWLINE_ADDRESS."""
        script = next(self.logs).with_suffix(".py")
        script.write_text(textwrap.dedent(source))
        env = {"TOWLINE_ADDRESS": self.address} | options.pop("env", {})
        return self.spawn([sys.executable, script, *arguments], env=env, **options)

    def in_thread(self, function, *arguments):
        """Calls a function on a new thread, and returns its future."""
        future = concurrent.futures.Future()

        def run():
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future


class ClientTest(PythonTest):
    """Each test has a coordinator, and `self.client`."""

    def setUp(self):
        super().setUp()
        self.serve()
        self.client = self.enterContext(towline.Client(self.address))
