"""A process's end of the pipes that wire.py describes."""

from __future__ import annotations

import _thread
import collections

from towline._base.pieces import Pieces, write_all
from towline.executor import wire

Frame = tuple[int, int, bytes]  # Its kind, number and payload.

# What the host knows of the task that is running.
Facts = collections.namedtuple(
    "Facts", ["group_id", "index", "attempt", "generation", "cancelled", "worker", "resources"]
)


class Host:
    """For the main thread, but while a call runs any thread may use `facts`, `endpoint` and `tell`.

    Attributes:
        is_open: Other threads may use it now.
        was_used: Some have. Then call `close` before the call is reported.
        interruptible: Ctrl-C is to raise KeyboardInterrupt now.
        missed_interrupt: It has come while it was not.
    """

    def __init__(self) -> None:
        self.is_open = self.was_used = self.interruptible = self.missed_interrupt = False
        self.read = open(wire.ORDERS, "rb").read  # noqa: SIM115
        self._lock = _thread.RLock()
        self._main_thread = _thread.get_ident()

    def read_frame(self) -> Frame | None:
        if not (header := self.read(wire.HEADER.size)):
            return None
        kind, number, size = wire.HEADER.unpack(header)
        return kind, number, self.read(size)

    def close(self) -> None:
        """Waits for the threads that are using it."""
        with self._lock:
            self.is_open = self.was_used = False

    def facts(self) -> Facts:
        answer = self._ask_in_call(wire.WHICH)
        worker, *held = answer[wire.TASK.size :].decode().split("\0")
        resources = {name: int(units) for name, _, units in (text.rpartition("=") for text in held)}
        return Facts._make((*wire.TASK.unpack_from(answer), worker, resources))

    def endpoint(self) -> dict[str, str]:
        """The arguments with which a client reaches the host's coordinator."""
        pairs = (
            text.split("=", 1) for text in self._ask_in_call(wire.ENDPOINT).decode().split("\0")
        )
        return {name.removeprefix("TOWLINE_").lower(): value for name, value in pairs}

    def tell(self, kind: int) -> bool:
        """Returns False if no call is running."""
        with self._lock:
            self.was_used = True
            if is_heard := self.is_open:
                wire.report(kind)
            return is_heard

    def read_blob(self, digest: bytes, size: int) -> memoryview:
        from towline._base import mapping

        path = self._ask_for_file(wire.FETCH, wire.ADDRESS.pack(1, size, digest), size, "fetch")
        try:
            with mapping.open_locked(path) as file:
                return mapping.load(file.fileno())
        except PermissionError:  # The process has changed its user.
            return memoryview(bytearray(self._ask(wire.CONTENT)[1]))

    def write_result(self, value: Pieces) -> bytes:
        """Returns what to report."""
        if not (path := self._ask_for_file(wire.DRAFT, b"", len(value), "store")):
            return bytes(value)
        try:
            with open(path, "r+b", buffering=0) as file:
                for piece in value.cut(len(value)):
                    write_all(file.fileno(), piece)
        except PermissionError:
            return bytes(value)
        return b""

    def _ask_in_call(self, kind: int) -> bytes:
        with self._lock:
            self.was_used = True
            if not self.is_open:
                raise RuntimeError("the call that this belongs to has ended")
            return self._ask(kind)[1]

    def _ask_for_file(self, kind: int, question: bytes, size: int, purpose: str) -> bytes:
        kind, answer = self._ask(kind, question, size)
        if kind != wire.FILE:
            raise OSError(f"cannot {purpose} a value of {size} bytes: {answer.decode()}")
        return answer

    def _ask(self, kind: int, question: bytes = b"", number: int = 0) -> tuple[int, bytes]:
        # Half an exchange would leave the pipes out of step.
        shields = self.interruptible and _thread.get_ident() == self._main_thread
        with self._lock:
            self.interruptible &= not shields
            wire.report(kind, question, number)
            kind, _, answer = self.read_frame() or (wire.MISSING, 0, b"the host has ended")
            self.interruptible |= shields
        if shields and self.missed_interrupt:
            self.missed_interrupt = False
            _thread.interrupt_main()
        return kind, answer
