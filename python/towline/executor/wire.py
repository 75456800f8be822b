"""What an Executor, a host and the host's processes send each other.

A task's input is a pickle, and its shared packet is a `Context`. The host unpickles neither. It
hands them to a process that serves that Executor alone, through these pipes:

    orders    host to process   Frames: RUN, EXIT, and the answers to FETCH and WHICH.
    reports   process to host   Frames: one RETURNED, RAISED or BROKEN for each task, in order.
    tokens    host to process   A byte for each task of a RUN.
    notes     process to host   For the Executor, as notes.py describes.
    signals   process to host   A byte for each signal that it has handled: the signal's number.

A process takes a token before it starts a task. The host takes tasks back by taking the tokens, so
that needs no answer from a process that is busy, and leaves no doubt about what has started.
"""

from __future__ import annotations

import marshal
import os
import struct
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HANDLER = "towline.python"

# The shared packet's type. Functions travel as byte code, which belongs to one version of Python.
PYTHON = f"{sys.implementation.name}-{sys.version_info.major}.{sys.version_info.minor}"
CONTEXT_TYPE = "application/x-towline-context-2;python="

# The types of a failed task's output. Without one it is the pickled exception, or empty.
CRASHED_TYPE = "application/x-towline-crashed"
BROKEN_TYPE = "application/x-towline-broken"

# The types of the events on the output topic.
STDOUT_TYPE = ""
STDERR_TYPE = "application/x-towline-stderr"
NOTES_TYPE = "application/x-towline-notes"

# A frame's kind, the nanoseconds that its task took, and the size of what follows.
HEADER = struct.Struct("=BQQ")

# A pipe takes a frame with this much whole or not at all.
_WHOLE_BYTES = 2048

RUN = 0  # Marshalled: the context, or None for the same again, and the sizes of inputs that follow.
OBJECT = 1  # What FETCH asked for.
MISSING = 2  # Why that cannot be had.
RETURNED = 3  # The pickled result.
RAISED = 4  # Marshalled: message, traceback, pickled exception.
BROKEN = 5  # The same, of the initializer.
STARTED = 6  # The clock of a task with a time-out runs from here.
STOPPED = 7  # There was no token for the next task.
FETCH = 8  # Marshalled: the number, digest and size of a stored object.
EXIT = 9
WHICH = 10  # Empty. The answer is marshalled: the running task's index, and its earlier attempts.
CLUE = 11  # A byte, the worker.clues.Clue of the task that is reported next.


class Context:
    """All that the tasks of a batch have in common.

    Attributes:
        setup: Pickled: how to prepare a new process.
        path: The `sys.path` for it, if it is on the caller's machine.
        imports: The modules that the script has imported.
        levels: The caller's levels of logging.
        definitions: Pickled: the globals of `__main__` that the tasks need, for `MainModule`.
        function: Pickled: what a map calls. If empty, an input is (function, args, kwargs).
        starred: An item of the map is a tuple of arguments.
        chunked: An input is a list of items.
        timeout: The seconds that a call may take, or 0.
        max_tasks: How many tasks a process runs before it is replaced, or 0.
        freed: Bit N is set if stored object N is needed no more.
    """

    setup = b""
    path: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    levels: tuple[tuple[str | None, int], ...] = ()
    definitions = b""
    function = b""
    starred = False
    chunked = False
    timeout = 0.0
    max_tasks = 0
    freed = 0

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def encode(self) -> bytes:
        return marshal.dumps(vars(self), 2)  # Later versions vary with reference counts.

    @classmethod
    def decode(cls, data: bytes) -> Context:
        return cls(**marshal.loads(data))


def output_topic(group_id: int) -> str:
    return f"towline.group.{group_id}.output"


def write_frame(
    fd: int, kind: int, payload: bytes = b"", nanos: int = 0, trailer: bytes = b""
) -> None:
    """The trailer follows the frame, and is not counted in its header."""
    header = HEADER.pack(kind, nanos, len(payload))
    if len(payload) + len(trailer) <= _WHOLE_BYTES:
        os.write(fd, header + payload + trailer)
    else:
        write_all(fd, header, payload, trailer)


def write_all(fd: int, *parts: bytes) -> None:
    written = os.writev(fd, parts)  # All, unless a signal comes.
    for part in parts:
        rest = memoryview(part)[written:]
        written = max(written - len(part), 0)
        while rest:
            rest = rest[os.write(fd, rest) :]
