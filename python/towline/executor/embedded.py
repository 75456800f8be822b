"""A coordinator and a host of this process's own, which cannot outlive it."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping

from towline._base.binary import find_binary
from towline._base.processes import Child, python_environment, without_secrets
from towline.executor import wire

# A Unix socket's path has at most 107 bytes, and gRPC reads it as UTF-8, as a URI and as a list.
_MAX_TEMP_BYTES = 70
_UNSAFE_IN_ADDRESS = frozenset("%?#,")

# A program that dies this often in a row, each time this soon, is not started again.
_MAX_QUICK_DEATHS = 4
_QUICK_SECONDS = 5.0

_STOP_PATIENCE_SECONDS = 10.0

# Nobody reads it: only its owner can enter the socket's folder. It keeps the user's own unread.
TOKEN = "embedded"


class _Kept:
    """A program that is started again when it dies."""

    def __init__(self, what: str, start: Callable[[], Child]) -> None:
        self._what = what
        self._start = start
        self._lock = threading.Lock()
        self._stopping = False
        self.child = start()
        self._thread: threading.Thread | None = None

    def keep(self, give_up: Callable[[str], None]) -> None:
        self._thread = threading.Thread(
            target=self._keep, args=[give_up], name="towline-keeper", daemon=True
        )
        self._thread.start()

    def _keep(self, give_up: Callable[[str], None]) -> None:
        quick_deaths = 0
        while True:
            began = time.monotonic()
            self.child.process.wait()
            quick_deaths = quick_deaths + 1 if time.monotonic() - began < _QUICK_SECONDS else 0
            with self._lock:
                if self._stopping:
                    return None
                self.child.close()
                why = f"{self._what} keeps ending: it {self.child.describe_end()}"
                if quick_deaths < _MAX_QUICK_DEATHS:
                    try:
                        self.child = self._start()
                        continue
                    except OSError as error:
                        why = f"{self._what} cannot be started again: {error}"
            return give_up(why)

    def stop(self, number: int) -> None:
        with self._lock:
            self._stopping = True
            self.child.signal(number)
        if self._thread:
            self._thread.join(_STOP_PATIENCE_SECONDS)
        with self._lock:
            self.child.close()


def _suits_socket(folder: str) -> bool:
    path = os.fsencode(folder)
    return (
        len(path) <= _MAX_TEMP_BYTES
        and path == folder.encode(errors="replace")
        and _UNSAFE_IN_ADDRESS.isdisjoint(folder)
    )


class Embedded:
    """Starts both at once. Call `await_ready` before connecting, and `close` at last."""

    def __init__(self, slots: int, resources: Mapping[str, int], captures: bool) -> None:
        binary = find_binary()
        temp = tempfile.gettempdir()
        self._programs: list[_Kept] = []
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._folder = tempfile.mkdtemp(
            prefix="towline-", dir=temp if _suits_socket(temp) else "/tmp"
        )
        self.address = f"unix:{self._folder}/socket"
        host = wire.host_arguments(
            "--embedded",
            f"--address={self.address}",
            "--namespace=default",
            "--name=host",
            f"--slots={slots}",
            *(f"--resource={name}={units}" for name, units in resources.items()),
            # A coordinator on the same machine is never cut off, though it may be stopped.
            "--adoption-grace=1h",
            *([] if captures else ["--no-capture"]),
        )
        env = without_secrets(python_environment()) | {"TOWLINE_TOKEN": TOKEN}
        reading, writing = os.pipe()
        self._ready = open(reading, "rb")  # noqa: SIM115
        first_stdout = [writing]

        def serve() -> Child:
            command = [binary, "serve", "--scratch", self._folder, "--no-auth"]
            stdout = first_stdout.pop() if first_stdout else subprocess.DEVNULL
            return Child(command, stdout=stdout, stderr=self._log, start_new_session=True)

        try:
            # It stays in our process group, to pass Ctrl-C on to the running tasks.
            self._programs.append(_Kept("the host process", lambda: Child([binary, *host], env=env)))
            self._programs.append(_Kept("`towline serve`", serve))
        except BaseException:
            self.close()
            raise
        finally:
            os.close(writing)

    def await_ready(self, give_up: Callable[[str], None]) -> None:
        """From here on what dies is replaced. If that is no use, `give_up` is told why."""
        host, server = self._programs
        if not self._ready.readline():
            server.child.process.wait()
            raise OSError(f"`towline serve` {server.child.describe_end()}{self._said()}")
        host.keep(give_up)
        server.keep(lambda why: give_up(why + self._said()))

    def _said(self) -> str:
        with contextlib.suppress(ValueError):  # Closed meanwhile.
            size = os.fstat(self._log.fileno()).st_size
            tail = os.pread(self._log.fileno(), 2000, max(size - 2000, 0))
            return f", and said: {tail.decode(errors='replace').strip()}" if tail else ""
        return ""

    def close(self) -> None:
        """Kills running tasks, and lets idle processes exit. Safe to repeat."""
        for program, number in zip(self._programs, (signal.SIGUSR2, signal.SIGKILL), strict=False):
            program.stop(number)
        self._ready.close()
        self._log.close()
        shutil.rmtree(self._folder, ignore_errors=True)
