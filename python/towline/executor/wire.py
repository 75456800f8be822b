"""What an Executor, a host and the host's processes send each other.

The host is `towline host`, whose side of this is worker/python/wire.h. A task's input is a value of
pickling/values.py, and its shared packet is a `Context`. The host hands both to a process that
serves that Executor alone, through pipes that are the process's descriptors 3 to 9:

    orders    host to process   Frames: tasks, news and answers. At their end it exits.
    reports   process to host   Frames: one RETURNED, RAISED or BROKEN for each task, in order.
    tokens    host to process   A byte for each task of a RUN.
    notes     process to host   For the Executor, as notes.py describes.
    signals   process to host   A byte for each signal that it has handled: the signal's number.
    ready     process to host   From an actor: the number of each PENDING call that has ended.
    will      process to host   A group and an index for each task that is to end with the process.

A process takes a token before it starts a task. The host takes tasks back by taking the tokens, so
that needs no answer from a process that is busy, and leaves no doubt about what has started.

No large value passes through a pipe. The host gives the *address* of one that is a blob: a byte 1,
its size and its digest. It answers FETCH and DRAFT with the path of a file that it has open, which
is good until the process's next frame.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import struct
import sys

from towline._base.processes import python_command

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HANDLER = "towline.python"

# The shared packet's type. Functions travel as byte code, which belongs to one version of Python.
PYTHON = f"{sys.implementation.name}-{sys.version_info.major}.{sys.version_info.minor}"
CONTEXT_TYPE = "application/x-towline-context-4;python="

# The types of a failed task's output. Without one it is the pickled exception, or empty.
CRASHED_TYPE = "application/x-towline-crashed"
BROKEN_TYPE = "application/x-towline-broken"
LOST_TYPE = "application/x-towline-lost"  # The actor is gone.

# The types of the events on the output topic. Without one it is stdout.
STDERR_TYPE = "application/x-towline-stderr"
NOTES_TYPE = "application/x-towline-notes"

PIPES = ORDERS, REPORTS, TOKENS, NOTES, SIGNALS, READY, WILL = range(3, 10)

# A frame's kind, a number, and the size of the payload that follows. Sizes and the like in a
# payload have eight bytes too.
HEADER = struct.Struct("=QQQ")

# A pipe takes a frame with this much whole or not at all.
_WHOLE_BYTES = 2048

CONTEXT = 0  # The encoded context of the tasks from here on.
RUN = 1  # The sizes of the inputs, which follow the frame.
FILE = 2  # The answer to FETCH or DRAFT.
MISSING = 3  # Why there is none.
RETURNED = 4  # The result, unless it is in a draft. The number is the nanoseconds that it took.
RAISED = 5  # Likewise the pickled exception.
BROKEN = 6  # The initializer has failed.
MESSAGE = 7  # In UTF-8, that of the next RAISED or BROKEN.
TRACEBACK = 8  # Likewise.
CLUE = 9  # The number is the worker.clues.Clue of the task that is reported next.
STARTED = 10  # The clock of a task with a time-out runs from here.
STOPPED = 11  # There was no token for the next task.
FETCH = 12  # An address.
WHICH = (
    13  # Empty. The answer is TASK, the worker's name, and NUL and NAME=UNITS for each resource.
)
DRAFT = 14  # For a result of as many bytes as the number. With an empty FILE, report it as usual.
DEPENDENCY = 15  # The output of the next dependency, for the tasks of the next RUN.
CONTENT = 16  # Empty. The answer has the bytes of the last FETCH.
FREE = 17  # The latest event of the topic FREED.
ENDPOINT = (
    18  # Empty. The answer has the host's variables such as TOWLINE_ADDRESS=..., between NULs.
)
PARK = 19  # The running task gives up its slot.
UNPARK = 20  # It wants one again. The host reads on only when it has one.
RECORD = 21  # An event for the topic RUNS, which is to be durable before the task's result.
PENDING = 22  # The task goes on in an actor's event loop, under the frame's number.
FINISH = 23  # Report the task that has the number.
CANCEL = 24  # Cancel it.

# A task's group, index, attempt and generation, and whether it is cancelled.
TASK = struct.Struct("=5Q")

# What a task is. The life of an actor is a call of its class, which goes on until STOP.
CALL, LIFE, METHOD, OVERLAPPING_LIFE, STOP = range(5)

LIFE_TITLE = "actor "  # The class's name follows.
ACTOR_PREFIX = "actor-"  # Of the name of its worker, which goes on with its life's group and index.

# The topics of a group. The event of FREED is a big-endian number, whose bit N is set if stored
# object N is needed no more.
OUTPUT, FREED, RUNS = "output", "freed", "runs"

ADDRESS = struct.Struct("=BQ32s")

# What the host reads of a context.
_HEADER_FIELDS = "timeout", "patience", "max_tasks", "tenant", "output_group", "epoch", "role"
_CONTEXT_HEADER = struct.Struct("<ddQQQII")


class Context:
    """All that the tasks of a batch have in common.

    Attributes:
        setup: Pickled: how to prepare a new process.
        path: The `sys.path` for it, if it is on the caller's machine.
        imports: The modules that the script has imported.
        levels: The caller's levels of logging.
        definitions: Pickled: the globals of `__main__` that the tasks need, for `MainModule`.
        function: Pickled: what a map calls. If empty, an input is (function, args, kwargs), or
            has the name of a method for its function.
        has_futures: That holds Futures, whose values each call gets afresh.
        starred: An item of the map is a tuple of arguments.
        chunked: An input is a list of items.
        timeout: The seconds that a call may take, or 0.
        patience: The seconds for which a result waits for room on the worker's disk.
        max_tasks: How many tasks a process runs before it is replaced, or 0.
        tenant: The id of the Executor's anonymous group. Its calls share processes.
        output_group: The id of the group whose topic gets what they print.
        epoch: How often the Executor has restarted. Calls of two epochs share no process.
        role: What the tasks are, such as CALL.
        lane: Differs between groups whose tasks may share processes. With an index it names a task.
        nesting: Encoded fields of a SubmitRequest, which nested calls are to have too.
        plain_socket: That of an embedded coordinator.
    """

    setup = b""
    path: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    levels: tuple[tuple[str | None, int], ...] = ()
    definitions = b""
    function = b""
    has_futures = False
    starred = False
    chunked = False
    timeout = 0.0
    patience = 0.0
    max_tasks = 0
    tenant = 0
    output_group = 0
    epoch = 0
    role = CALL
    lane = 0
    nesting = b""
    plain_socket = ""

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def for_nested_calls(self) -> Context:
        """Has only what is the same for all calls of an Executor."""
        names = "setup", "imports", "patience", "max_tasks", "tenant", "output_group", "epoch"
        return Context(
            **{name: getattr(self, name) for name in (*names, "nesting", "plain_socket")}
        )

    def encode(self) -> bytes:
        rest = {name: value for name, value in vars(self).items() if name not in _HEADER_FIELDS}
        header = _CONTEXT_HEADER.pack(*(getattr(self, name) for name in _HEADER_FIELDS))
        return header + marshal.dumps(rest, 2)  # Later versions vary with reference counts.

    @classmethod
    def decode(cls, data: bytes) -> Context:
        header = dict(zip(_HEADER_FIELDS, _CONTEXT_HEADER.unpack_from(data), strict=True))
        return cls(**header, **marshal.loads(memoryview(data)[_CONTEXT_HEADER.size :]))


def host_arguments(*flags: str) -> list[str]:
    """For `towline`, to start a host of processes like this one. It needs `python_environment`."""
    return [
        "host",
        f"--python={PYTHON}",
        *flags,
        "--",
        *python_command("towline.executor.child.runner"),
    ]


def topic(group_id: int, name: str) -> str:
    return f"towline.group.{group_id}.{name}"


def report(kind: int, payload: bytes = b"", number: int = 0) -> None:
    header = HEADER.pack(kind, number, len(payload))
    if len(payload) <= _WHOLE_BYTES:
        os.write(REPORTS, header + payload)
    else:
        _write_all(REPORTS, header, payload)


def bequeath(group_id: int, index: int = (1 << 64) - 1) -> None:
    """Has the host cancel a task when this process has ended, or by default all of its group."""
    with contextlib.suppress(BlockingIOError):  # After thousands, the group's expiry must do.
        os.write(WILL, struct.pack("=QQ", group_id, index))


def _write_all(fd: int, *parts: bytes) -> None:
    written = os.writev(fd, parts)  # All, unless a signal comes.
    for part in parts:
        rest = memoryview(part)[written:]
        written = max(written - len(part), 0)
        while rest:
            rest = rest[os.write(fd, rest) :]
