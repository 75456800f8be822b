"""What this package needs to start `towline`, and what the interpreters that it starts need.

Those import this first of all, so it imports little.
"""

from __future__ import annotations

import contextlib
import io
import os
import signal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PATH_VARIABLE = "TOWLINE_PYTHON_PATH"

# Binds no name in the child's `__main__`.
_BOOT = (
    "(lambda os, sys: (sys.path.__setitem__(slice(None), "
    f"os.environ.pop('{_PATH_VARIABLE}').split('\\x1f')), "
    "__import__(sys.argv[1], fromlist=['main']).main(sys.argv[2:])))"
    "(__import__('os'), __import__('sys'))"
)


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


def fill_standard_files() -> None:
    """Opens the null device for a closed stdin, stdout or stderr, lest a pipe take its number."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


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
