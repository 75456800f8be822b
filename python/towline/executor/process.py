"""The host's end of a process that runs calls. wire.py describes the pipes between them."""

from __future__ import annotations

import contextlib
import fcntl
import marshal
import os
import select
import shutil
import signal
import tempfile
import time

from towline._base.processes import Child
from towline.executor import wire
from towline.worker import clues

# As many tokens as any pipe takes in one write.
MAX_DEAL = select.PIPE_BUF

_PIPE_BYTES = 256 * 1024

# What a pipe holds by default. A read that empties it cuts no piece of a note in two.
_PRINTED_BYTES = 16 * os.sysconf("SC_PAGE_SIZE")

# The reports of this many quick tasks or more are left to gather, for this long at most. Each read
# becomes a message and a commit, which cost as much as a hundred such tasks.
_LEAST_GATHERED = 8
_GATHER_SECONDS = 0.002

# How long a process has for its `atexit` functions and its threads.
_EXIT_PATIENCE_SECONDS = 3.0

Frame = tuple[int, int, bytes]  # Its kind, nanoseconds and payload.
Printed = tuple[str, bytes]  # The type and data of an event for the output topic.


class _FrameReader:
    """Cuts a stream into frames. It copies a payload once, in however many pieces that comes."""

    def __init__(self) -> None:
        self._header = b""  # Of an unfinished frame, or as much of it as has come.
        self._pieces: list[bytes] = []  # Of its payload.
        self._missing_bytes = 0

    def feed(self, data: bytes) -> list[Frame]:
        unpack, header_bytes = wire.HEADER.unpack_from, wire.HEADER.size
        frames = []
        start = self._missing_bytes
        if start:
            self._pieces.append(data[:start])
            self._missing_bytes = max(start - len(data), 0)
            if self._missing_bytes:
                return []
            kind, nanos, _ = unpack(self._header)
            frames.append((kind, nanos, b"".join(self._pieces)))
            self._pieces.clear()
        else:
            data = self._header + data
        length = len(data)
        while (begin := start + header_bytes) <= length:
            kind, nanos, size = unpack(data, start)
            if begin + size > length:
                self._pieces.append(data[begin:])
                self._missing_bytes = begin + size - length
                break
            start = begin + size
            frames.append((kind, nanos, data[begin:start]))
        self._header = data[start:begin]
        return frames


class TaskProcess:
    """For one thread at a time, but any may call `take_tokens` and `child.signal`.

    Attributes:
        tasks_run: How many tasks it has ended.
        idle_since: When it ended the last, by time.monotonic().
    """

    def __init__(self, captures: bool) -> None:
        """With `captures`, its stdout and stderr go to `read` instead of to ours."""
        fill_standard_files()
        self.tasks_run = 0
        self.idle_since = 0.0
        self._context: bytes | None = None
        self._reader = _FrameReader()
        self._pace = (0, 0)  # The nanoseconds and bytes of the last report, unless it printed.
        self._folder = os.path.join(tempfile.gettempdir(), f"towline-modules-{os.urandom(8).hex()}")
        self._poll = select.poll()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            orders, self._orders = _pipe(theirs, ours)
            self._reports, reports = _pipe(ours, theirs)
            self._tokens, self._mint = _pipe(ours, ours)
            self._signals, signals = _pipe(ours, theirs)
            kinds = [wire.NOTES_TYPE, *[wire.STDOUT_TYPE, wire.STDERR_TYPE] * captures]
            printing = {kind: _pipe(ours, theirs) for kind in kinds}
            self._printing = {reading: kind for kind, (reading, _) in printing.items()}
            for fd in (self._orders, self._reports):
                with contextlib.suppress(OSError):  # The user's allowance is used up.
                    fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            for fd in (self._tokens, self._reports, self._signals, signals, *self._printing):
                os.set_blocking(fd, False)
            for fd in (self._reports, *self._printing):
                self._poll.register(fd, select.POLLIN)
            passed = (orders, reports, self._tokens, printing[wire.NOTES_TYPE][1], signals)
            self.child = Child.python(
                "towline.executor.child",
                [*map(str, passed), self._folder],
                {},
                pass_fds=passed,
                stdout=printing[wire.STDOUT_TYPE][1] if captures else None,
                stderr=printing[wire.STDERR_TYPE][1] if captures else None,
                start_new_session=True,
            )
            self._fds = ours.pop_all()

    def give_tokens(self, count: int) -> None:
        os.write(self._mint, bytes(count))

    def take_tokens(self, count: int) -> int:
        """Takes up to `count`, and returns how many there were."""
        try:
            return len(os.read(self._tokens, count))
        except BlockingIOError:
            return 0

    def send_tasks(self, context: bytes, inputs: list[bytes]) -> None:
        known, self._context = context == self._context, context
        order = marshal.dumps((None if known else context, list(map(len, inputs))))
        self.send(wire.RUN, order, b"".join(inputs))

    def send(self, kind: int, payload: bytes, trailer: bytes = b"") -> None:
        with contextlib.suppress(BrokenPipeError):  # `read` tells of the death.
            wire.write_frame(self._orders, kind, payload, trailer=trailer)

    def send_file(self, kind: int, fd: int, size: int) -> None:
        with contextlib.suppress(BrokenPipeError):
            wire.write_all(self._orders, wire.HEADER.pack(kind, 0, size))
            for offset in range(0, size, _PIPE_BYTES):
                wire.write_all(self._orders, os.pread(fd, _PIPE_BYTES, offset))

    def tasks_within(self, seconds: float) -> int:
        """How many tasks like its last it would end, and have room to report. 0 if unknown."""
        nanos, size = self._pace
        return nanos and min(
            int(seconds * 1e9 / nanos), _PIPE_BYTES // 2 // (size + wire.HEADER.size)
        )

    def let_gather(self, tasks: int) -> None:
        """Sleeps while the process is likely to run that many."""
        tasks = min(tasks, self.tasks_within(_GATHER_SECONDS))
        if tasks >= _LEAST_GATHERED:
            time.sleep(tasks * self._pace[0] / 1e9)

    def read(self, deadline: float) -> tuple[list[Frame] | None, list[Printed]]:
        """Waits for reports, or for a second at most. They are None once the process is dead.

        What a task has printed comes no later than its report.
        """
        ready = self._poll.poll(1000 * min(max(deadline - time.monotonic(), 0), 1))
        # What the process has forked can keep its pipes open.
        dead = not ready and self.child.process.poll() is not None
        try:
            data = os.read(self._reports, _PIPE_BYTES)
        except BlockingIOError:
            self._pace = (0, 0)
            return None if dead else [], self.read_printed()
        frames, printed = self._reader.feed(data) if data else None, self.read_printed()
        self._pace = (frames[-1][1], len(frames[-1][2])) if frames and not printed else (0, 0)
        return frames, printed

    def read_printed(self) -> list[Printed]:
        printed = []
        for fd, kind in self._printing.items():
            with contextlib.suppress(BlockingIOError, KeyError):
                if data := os.read(fd, _PRINTED_BYTES):
                    printed.append((kind, data))
                else:
                    self._poll.unregister(fd)
        return printed

    def met_signal(self) -> bool:
        """Whether a shutdown's signal has ended it, or has reached it since the last time."""
        if self.child.process.returncode in clues.SIGNALLED_CODES:
            return True
        try:
            return not clues.SIGNALS.isdisjoint(os.read(self._signals, select.PIPE_BUF))
        except BlockingIOError:
            return False

    def ask_to_exit(self) -> None:
        self.send(wire.EXIT, b"")

    def kill(self) -> None:
        self.child.signal(signal.SIGKILL)

    def close(self, since: float | None = None) -> list[Printed]:
        """Gives the process a moment from `since` to exit, and returns the last that it printed."""
        left = _EXIT_PATIENCE_SECONDS - (0 if since is None else time.monotonic() - since)
        self.child.wait(max(left, 0))
        self.child.close()
        printed = self.read_printed()
        self._fds.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        return printed


def fill_standard_files() -> None:
    """Opens the null device for a closed stdin, stdout or stderr, lest a pipe take its number."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _pipe(reader: contextlib.ExitStack, writer: contextlib.ExitStack) -> tuple[int, int]:
    """Makes a pipe, whose ends those two will close."""
    reading, writing = os.pipe()
    reader.callback(os.close, reading)
    writer.callback(os.close, writing)
    return reading, writing
