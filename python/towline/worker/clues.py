"""Signs that a shutdown's signal may have reached an attempt, which shutdown.py weighs.

The processes that run an Executor's calls use this too, so it imports little.
"""

from __future__ import annotations

import enum
import os
import resource
import signal

SIGNALS = frozenset([signal.SIGHUP, signal.SIGINT, signal.SIGTERM])

# The return codes of a process that one of those has ended, and of its shell.
SIGNALLED_CODES = frozenset(code for number in SIGNALS for code in (-number, 128 + number))

# A quicker attempt has not run a subprocess.
SUBPROCESS_NANOS = 500_000


class Clue(enum.IntEnum):
    """Of several, the greatest says the most."""

    CHILD_LIVES = enum.auto()
    CHILD_ENDED = enum.auto()  # Nobody can tell whether a signal ended one of its own children.
    SIGNAL = enum.auto()


def mark() -> int:
    """A number that grows with each child that this process waits for: their page faults."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt


def from_children(since: int) -> Clue | None:
    """None if this process has had no child since that `mark`."""
    try:
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        clue = Clue.CHILD_ENDED if ended else Clue.CHILD_LIVES
    except ChildProcessError:
        clue = None
    # In this order, a child that another thread waits for meanwhile is not missed.
    return clue if mark() == since else Clue.CHILD_ENDED


def from_error(error: BaseException) -> Clue | None:
    """Looks for a process that one of SIGNALS has ended, in an exception and its causes."""
    chain = [error]
    for link in chain:
        status = link.code if isinstance(link, SystemExit) else vars(link).get("returncode")
        if type(status) is int and status in SIGNALLED_CODES:
            return Clue.SIGNAL
        if any(kind.__name__ == "BrokenProcessPool" for kind in type(link).__mro__):
            return Clue.SIGNAL
        inner = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
        for cause in link.__cause__, link.__context__, *inner:
            if cause is not None and not any(cause is known for known in chain):
                chain.append(cause)
    return None
