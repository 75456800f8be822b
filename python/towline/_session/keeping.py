"""Has the coordinator keep blobs and results for as long as an object of this process lives.

Such an object can die on any thread, under any lock. So it only leaves a note, which the session
takes along with its next message.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator

from towline._base.limits import LARGE_VALUE_BYTES, MAX_TASKS_PER_CALL
from towline._base.waiting import until
from towline._session.session import Session, Unary
from towline.codec import Lease
from towline.results import Ending
from towline.v1 import coordinator_pb2 as pb
from towline.v1.group_pb2 import GroupRef
from towline.v1.packet_pb2 import BlobRef
from towline.v1.task_pb2 import Result

# Results are forgotten once they add up to a large value, and each counts this much more.
_TASK_BYTES = 1024


class Leases:
    """Those of one session. Thread-safe."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._counts: dict[tuple[bytes, int], int] = {}  # By digest and size.
        self._begun: set[tuple[bytes, int]] = set()
        self._dead: collections.deque[BlobRef] = collections.deque()
        session.errands.append(self)

    def lease(self, blob: BlobRef) -> Lease:
        key = blob.sha256, blob.size_bytes
        own = BlobRef(sha256=key[0], size_bytes=key[1])
        with self._session.lock:
            self._counts[key] = self._counts.get(key, 0) + 1
            self._begun.add(key)
            return Lease(own, self._on_death)

    async def is_present(self, lease: Lease, deadline: float) -> bool:
        call = Unary(pb.Call())
        call.message.lease_blobs.begin.append(lease.blob)
        session = self._session
        try:
            with session.lock:
                session.open(call)
            if not await until(lambda: call.answer, [call.ended], deadline):
                raise session.timed_out("a blob to be leased")
            return call.reply().lease_blobs.present[0]
        finally:
            with session.lock:
                session.abandon(call)

    def end_all(self) -> None:
        """After the calls that are open. Otherwise each would turn into a grace period."""
        with self._session.lock:
            for call in _lease_calls("end", self._counts):
                self._session.post(call)
            self._session.errands.remove(self)

    def _on_death(self, blob: BlobRef) -> None:
        self._dead.append(blob)
        self._session.link.ring()

    def on_connect(self) -> None:
        self._begun = set(self._counts)

    def take_calls(self) -> Iterable[pb.Call]:
        if not (self._begun or self._dead):
            return ()
        ended = []
        while self._dead:
            blob = self._dead.popleft()
            key = blob.sha256, blob.size_bytes
            self._counts[key] -= 1
            if not self._counts[key]:
                del self._counts[key]
                ended.append(key)
        # One that has begun and ended since the last message is told too: its file may exist.
        begun, self._begun = self._begun, set()
        return [*_lease_calls("begin", begun), *_lease_calls("end", ended)]


def _lease_calls(field: str, keys: Iterable[tuple[bytes, int]]) -> Iterator[pb.Call]:
    rest = iter(keys)
    while some := list(itertools.islice(rest, MAX_TASKS_PER_CALL)):
        call = pb.Call()
        for digest, size in some:
            getattr(call.lease_blobs, field).add(sha256=digest, size_bytes=size)
        yield call


class Hold:
    """Keeps the result of an anonymous task, so that later tasks can depend on it.

    Attributes:
        index: The task's, once it is certain.
        key: The task's, in a group that has keys and keeps all results. There `holds` is None.
    """

    __slots__ = ("_bytes", "holds", "index", "key", "place")

    def __init__(self, holds: Holds | None, place: int = -1) -> None:
        """Without a `place`, it must begin as its task is added."""
        self.holds, self.place, self.key = holds, place, b""
        self.index: int | None = None
        self._bytes = 0

    def begin(self, index: int) -> None:
        """Needs the session's lock."""
        self.index = index
        if self.holds:
            self.holds.live.add(index)
            self.holds.end_index = max(self.holds.end_index, index + 1)

    def weigh(self, end: Ending | memoryview) -> None:
        """Notes how large its result is."""
        self._bytes = (
            end.ByteSize() + end.output.blob.size_bytes if isinstance(end, Result) else len(end)
        )

    def __del__(self) -> None:
        if self.holds and self.index is not None:
            self.holds.on_death(self.index, self._bytes)


class Holds:
    """Those of one anonymous group. A task before the last of them is held only if it has one."""

    def __init__(self, session: Session, group: GroupRef) -> None:
        """Needs the session's lock, as does `close`."""
        self.live: set[int] = set()
        self.end_index = 0
        self._session = session
        self._group = group
        self._dead: collections.deque[int] = collections.deque()
        self._dead_bytes = 0
        self._is_due = self._is_reconnected = False
        session.errands.append(self)

    def close(self) -> None:
        self._session.errands.remove(self)

    def on_death(self, index: int, result_bytes: int) -> None:
        self._dead.append(index)
        self._dead_bytes += result_bytes + _TASK_BYTES
        if not self._is_due and self._dead_bytes >= LARGE_VALUE_BYTES:
            self._is_due = True
            self._session.link.ring()

    def on_connect(self) -> None:
        self._is_due = self._is_reconnected = True

    def take_calls(self) -> Iterable[pb.Call]:
        if not self._is_due:
            return ()
        self._is_due, self._dead_bytes = False, 0
        dead = sorted(self._dead.popleft() for _ in range(len(self._dead)))
        self.live.difference_update(dead)
        if self._is_reconnected:
            self._is_reconnected = False
            bounds = [0, *_bounds(sorted(self.live)), self.end_index] if self.end_index else []
        else:
            bounds = _bounds(dead)
        step = 2 * MAX_TASKS_PER_CALL
        return [
            pb.Call(forget=pb.ForgetRequest(group=self._group, ranges=bounds[at : at + step]))
            for at in range(0, len(bounds), step)
        ]


def _bounds(indices: list[int]) -> list[int]:
    """The first and the one after the last of each run."""
    bounds: list[int] = []
    for index in indices:
        if bounds and bounds[-1] == index:
            bounds[-1] += 1
        else:
            bounds += index, index + 1
    return bounds
