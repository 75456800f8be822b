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
from collections.abc import Callable
from typing import Any

from towline._base import processes
from towline._base.binary import find_binary
from towline.executor import wire
from towline.executor.options import Settings

# A Unix socket's path has at most 107 bytes, and gRPC reads it as UTF-8, as a URI and as a list.
_MAX_TEMP_BYTES = 70
_UNSAFE_IN_ADDRESS = frozenset("%?#,")

# A program that dies this often in a row, each time this soon, is not started again.
_MAX_QUICK_DEATHS = 4
_QUICK_SECONDS = 5.0

_STOP_PATIENCE_SECONDS = 10.0

# Nobody reads it: only its owner can enter the socket's folder. It keeps the user's own unread.
_TOKEN = "embedded"

# The user's credentials for a cluster, which the host must not use.
_SECRET_VARIABLES = [
    f"TOWLINE_{name}" for name in ("TOKEN", "TOKEN_FILE", "JOIN", "STORE", "TLS_CERT", "TLS_KEY")
]


_lifelines: set[int] = set()


def _drop_lifelines() -> None:
    while _lifelines:
        os.close(_lifelines.pop())


# A forked copy of this process would keep the children alive.
os.register_at_fork(after_in_child=_drop_lifelines)


class _Child:
    """A `towline` that ends with its stdin, a pipe whose other end only this process has."""

    def __init__(self, command: list[str], **popen_options: Any) -> None:
        reading, self._lifeline = os.pipe()
        _lifelines.add(self._lifeline)
        # Until the host handles Ctrl-C, that would kill it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self.process = subprocess.Popen(command, stdin=reading, **popen_options)
        except BaseException:
            self._let_go()
            raise
        finally:
            os.close(reading)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def close(self) -> None:
        self.process.kill()
        self._let_go()
        self.process.wait()

    def describe_end(self) -> str:
        """Returns a phrase such as "was killed by SIGSEGV". The process must have ended."""
        status = self.process.returncode
        if status >= 0:
            return f"exited with status {status}"
        name = {known.value: known.name for known in signal.Signals}.get(
            -status, f"signal {-status}"
        )
        return f"was killed by {name}" + " (out of memory?)" * (-status == signal.SIGKILL)

    def _let_go(self) -> None:
        lifeline, self._lifeline = self._lifeline, -1
        if lifeline in _lifelines:
            _lifelines.remove(lifeline)
            os.close(lifeline)


class _Kept:
    """A program that is started again when it dies."""

    def __init__(self, what: str, start: Callable[[], _Child]) -> None:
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
            self.child.process.send_signal(number)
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
    """Starts both at once. Call `await_ready` before connecting, and `close` at last.

    Attributes:
        labels: What its tasks must require. A folder that is kept can have those of other runs.
    """

    def __init__(self, settings: Settings, *, captures: bool, hears_ctrl_c: bool) -> None:
        binary = find_binary()
        temp = tempfile.gettempdir()
        self._programs: list[_Kept] = []
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._folder = tempfile.mkdtemp(
            prefix="towline-", dir=temp if _suits_socket(temp) else "/tmp"
        )
        self.endpoint: dict[str, Any] = {
            "address": f"unix:{self._folder}/socket",
            "namespace": "default",
            "token": _TOKEN,
        }
        self.labels = {"towline.run": os.urandom(8).hex()} if settings.data else {}
        self.plain_socket = f"{self._folder}/plain"
        arguments = wire.host_arguments(
            "--embedded",
            f"--address={self.endpoint['address']}",
            "--namespace=default",
            "--name=host",
            f"--slots={settings.max_workers or processes.usable_cpus()}",
            *(f"--resource={name}={units}" for name, units in settings.capacity.items()),
            *(f"--label={name}={value}" for name, value in self.labels.items()),
            # A coordinator on the same machine is never cut off, though it may be stopped.
            "--adoption-grace=1h",
            *([] if captures else ["--no-capture"]),
        )
        env = processes.python_environment() | dict.fromkeys(_SECRET_VARIABLES, "")
        env["TOWLINE_TOKEN"] = _TOKEN
        reading, writing = os.pipe()
        self._ready = open(reading, "rb")  # noqa: SIM115
        first_stdout = [writing]

        def host() -> _Child:
            # In our process group, it passes Ctrl-C on to the running tasks.
            return _Child([binary, *arguments], env=env, start_new_session=not hears_ctrl_c)

        def serve() -> _Child:
            command = [binary, "serve", "--scratch", self._folder, "--no-auth"]
            if (
                settings.data
            ):  # No run may last for the usual grace, and what a crash left would stay.
                command += [f"--data={settings.data}", "--blob-grace=30s"]
            stdout = first_stdout.pop() if first_stdout else subprocess.DEVNULL
            return _Child(command, stdout=stdout, stderr=self._log, start_new_session=True)

        try:
            self._programs.append(_Kept("the host process", host))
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
        signals = signal.SIGUSR2, signal.SIGTERM if self.labels else signal.SIGKILL
        for program, number in zip(self._programs, signals, strict=False):
            program.stop(number)
        self._ready.close()
        self._log.close()
        shutil.rmtree(self._folder, ignore_errors=True)
