"""Starts processes that cannot outlive this one.

A child holds the reading end of a pipe, its *lifeline*, whose writing end only its parent has. It
asks the kernel for SIGKILL when that end closes. So it dies however its parent did, and whatever it
is doing. Nothing here forks without exec, which a process that has used gRPC must not.

Children import this first of all, so it imports little.
"""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import select
import signal
import sys
from collections.abc import Mapping, Sequence

TYPE_CHECKING = False
if TYPE_CHECKING:
    import subprocess
    from typing import Any

_PATH_VARIABLE = "TOWLINE_PYTHON_PATH"

# Towline's credentials, or the way to them, which no task inherits. As in common/endpoint.cc.
_SECRET_VARIABLES = frozenset(
    f"TOWLINE_{name}" for name in ("TOKEN", "TOKEN_FILE", "JOIN", "STORE", "TLS_CERT", "TLS_KEY")
)

# Binds no name in the child's `__main__`.
_BOOT = (
    "(lambda os, sys: (sys.path.__setitem__(slice(None), "
    f"os.environ.pop('{_PATH_VARIABLE}').split('\\x1f')), "
    "__import__(sys.argv[1], fromlist=['main']).main(sys.argv[2:])))"
    "(__import__('os'), __import__('sys'))"
)

_lifelines: set[int] = set()


def _drop_lifelines() -> None:
    while _lifelines:
        os.close(_lifelines.pop())


# A forked copy of the parent would keep the children alive.
os.register_at_fork(after_in_child=_drop_lifelines)


def import_path() -> list[str]:
    """Returns `sys.path` in a form that means the same in any folder."""
    return [
        os.path.abspath(entry) if not entry or os.path.exists(entry) else entry
        for entry in sys.path
        if isinstance(entry, str)
    ]


def python_command(module: str) -> list[str]:
    """Calls `main(arguments)` of a module in a new interpreter that is set up like this one.

    It needs `python_environment`.
    """
    import subprocess

    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [sys.executable, *flags, "-u", "-c", _BOOT, module]


def python_environment() -> dict[str, str]:
    # An import hook may have found this package, or the path may have changed since.
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    return {**os.environ, _PATH_VARIABLE: "\x1f".join([*import_path(), home])}


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name not in _SECRET_VARIABLES}


def fill_standard_files() -> None:
    """Opens the null device for a closed stdin, stdout or stderr, lest a pipe take its number."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


class Child:
    """A process whose stdin is its lifeline. Call `close` when done with it."""

    def __init__(self, command: Sequence[str], **popen_options: Any) -> None:
        import subprocess

        reading, self._lifeline = os.pipe()
        _lifelines.add(self._lifeline)
        # Until the child has its own handler, Ctrl-C would make it print a traceback.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self.process: subprocess.Popen[bytes] = subprocess.Popen(
                command, stdin=reading, **popen_options
            )
        except BaseException:
            self._let_go()
            raise
        finally:
            os.close(reading)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._leads_group = bool(popen_options.get("start_new_session"))

    def signal(self, number: int) -> None:
        """Signals the process, and its group if it has its own. Does nothing after `close`."""
        if not self._leads_group:
            self.process.send_signal(number)
        elif self._lifeline >= 0:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, number)

    def close(self) -> None:
        """Kills what is left of the process and its own group, and waits for the process."""
        self.signal(signal.SIGKILL)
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


def hold_lifeline() -> None:
    """Has this process, and the group that it leads, killed when its parent dies.

    Its stdin is empty from here on. SIGINT stays blocked until `handle_interrupts`.
    """
    lifeline = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    pid = os.getpid()
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -pid if os.getpgrp() == pid else pid)
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([lifeline], [], [], 0)[0]:
        os._exit(1)  # The parent was gone already.


def print_whole_lines() -> None:
    """So that lines are neither mixed with another process's nor lost in a crash.

    What C code prints is not buffered at all, by the interpreter's flag -u.
    """
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)


def reuse_large_blocks() -> None:
    """Spares a process that passes large messages on a page fault for every 4 KiB of them.

    glibc maps and unmaps each large block until one is freed. From then on it recycles those up
    to that size, and keeps up to twice as much. This one is never touched, so it costs nothing.
    """
    bytes(16 * 1024 * 1024)


def handle_interrupts(handler: Any) -> None:
    """Installs a handler for SIGINT, unless the parent ignores that, and unblocks it."""
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


def usable_cpus() -> int:
    """Counts the CPUs that this process may use, by its affinity and its cgroups' quotas."""
    count = len(os.sched_getaffinity(0))
    limits = [["/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"]]
    for line in _read("/proc/self/cgroup").splitlines():
        if line.startswith("0::"):
            parts = line[3:].split("/")
            for depth in range(1, len(parts) + 1):
                limits.append([f"/sys/fs/cgroup{'/'.join(parts[:depth])}/cpu.max"])
    for files in limits:
        with contextlib.suppress(ValueError):  # No such file, or no limit.
            quota, period = map(int, " ".join(map(_read, files)).split())
            if quota > 0:
                count = min(count, -(-quota // period))
    return count


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""
