"""Signals the processes that a test has started, as a shutdown does."""

import contextlib
import os
from pathlib import Path

from fixture import is_alive

# Shell text for tasks that a signal ends in different ways. Each notes its process in the file
# `started`, and prints "first second" only if the file `go` lets it finish.
_WORK = "printf 'first '; echo $$ >> started; until [ -e go ]; do sleep 0.02; done; printf second"
VICTIMS = {
    "dies": _WORK,
    "exits with 143": f"trap 'exit 143' TERM INT HUP; {_WORK}",
    "exits with 1": f"trap 'exit 1' TERM INT HUP; {_WORK}",
    "exits with 0": f"trap 'exit 0' TERM INT HUP; {_WORK}",
    "loses its child": f"trap : TERM INT HUP; ({_WORK}); true",
}


def descendants(root):
    """Parents come before their children."""
    children = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parent = int(stat.read_text().rpartition(") ")[2].split()[1])
            children.setdefault(parent, []).append(int(stat.parent.name))
    found = [root]
    for pid in found:
        found += children.get(pid, [])
    return found[1:]


def send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def shut_down(test, process, number, *, root_first):
    """Signals `process` and all below it. Its turn is first, or after the VICTIMS have ended."""
    below = descendants(process.pid)
    victims = [int(pid) for pid in test.words("started") if int(pid) in below]
    if root_first:
        send([process.pid, *below], number)
    else:
        send(below, number)
        test.until(lambda: not any(map(is_alive, victims)))
        send([process.pid], number)
