"""The groups that an Executor's tasks are in, and what those have in common."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from towline._base.waiting import NEVER, Signal, block, until
from towline._session.fixed_group import AnonymousGroup, End, FixedGroup, Orphaned
from towline._session.keyed_group import KeyedGroup
from towline._session.settler import Chore
from towline.async_client import AsyncClient
from towline.errors import TowlineError, fresh
from towline.executor import failures, wire
from towline.executor.child.call import Slot
from towline.executor.failures import Failed
from towline.v1 import group_pb2, task_pb2
from towline.v1.packet_pb2 import BlobRef

T = TypeVar("T")

# How long its own group outlives a vanished or suspended Executor, beyond its patience.
_KEEP_SECONDS = 600
_LONGEST_KEEP_SECONDS = 365 * 86400


class Unfetched:
    """The value of a call that was made with `fetch=False`. Its future keeps the blob."""

    def __init__(self, groups: Groups, blob: BlobRef) -> None:
        self._groups = groups
        self._blob = BlobRef(sha256=blob.sha256, size_bytes=blob.size_bytes)
        self._lock = threading.RLock()
        self._view: memoryview | None = None
        self._value: list[Any] = []
        groups.unfetched.add(self)

    def fetch(self, deadline: float = NEVER, *, store_ends: bool = False) -> None:
        with self._lock:
            if self._view is None and not self._value:
                blobs = self._groups.backend.blobs
                self._view = block(blobs.view(self._blob, deadline, store_ends=store_ends))

    def value(self, deadline: float) -> Any:
        with self._lock:
            if not self._value:
                if self._view is None and self._groups.own.closed:
                    raise RuntimeError(
                        "the Executor has ended, and the call's value was left on the cluster by "
                        "`fetch=False`; call `result()` before the shutdown"
                    )
                self.fetch(deadline)
                assert self._view is not None
                self._value.append(failures.load_result(self._view))
                self._view = None
            return self._value[0]


class Groups:
    """Thread-safe, but `break_` and `load` are for the thread that does the chores.

    Attributes:
        own: The anonymous group, which has every task that is not resumed or nested.
        all: That, and the others that are open.
        broken: Makes the error of all unsettled calls, once the Executor is broken.
        unfetched: The values that futures have left where they are.
        slot: That of the call in which the Executor is used, if it should give that up to wait.
        on_added: Hears of the places of new calls, on the thread that makes them.
        interrupted: The task that Ctrl-C has last found the program waiting for.
    """

    def __init__(
        self, client: AsyncClient, later: Callable[[Chore], None], is_local: bool, durable: bool
    ) -> None:
        """`later` has chores done in order. The garbage collector may call it."""
        self.client, self.backend, self.later = client, client.backend, later
        self.is_local = is_local
        self.broken: Callable[[], Exception] | None = None
        self.unfetched: weakref.WeakSet[Unfetched] = weakref.WeakSet()
        self.slot: Slot | None = None
        self.on_added: Callable[[FixedGroup, range], None] | None = None
        self.interrupted: tuple[FixedGroup, int] | None = None
        self.all: tuple[FixedGroup, ...] = ()
        # How often output has arrived, and has been shown. Each has one writer at a time.
        self.output_arrivals = self.output_showings = 0
        self._slots: dict[str, int] = {}  # By worker.
        self._arguments = later, self.lose, not is_local
        options = group_pb2.GroupOptions(durable=durable)
        options.keep.FromSeconds(
            int(min(_KEEP_SECONDS + self.backend.patience, _LONGEST_KEEP_SECONDS))
        )
        self.own = AnonymousGroup(self.backend, options, *self._arguments)
        self.all = (self.own,)

    @property
    def needs_chores(self) -> bool:
        """Otherwise a result may be taken on the connection's thread, which saves a switch. It must
        not overtake what its task printed, and a shutdown awaits the last among the chores."""
        return self.output_arrivals > self.output_showings or self.own.refusal is not None

    def has_calls(self, *, even_dropped: bool = True) -> bool:
        return any(group.has_calls(even_dropped=even_dropped) for group in self.all)

    def open(self, ref: group_pb2.GroupRef, note: bytes = b"") -> KeyedGroup:
        """For one thread at a time, as is `close`."""
        group = KeyedGroup(self.backend, ref, group_pb2.GroupOptions(note=note), *self._arguments)
        self.all += (group,)
        if self.own.refusal:
            group.refuse(self.own.refusal)
        return group

    def close(self, group: KeyedGroup, refusal: Callable[[], Exception]) -> None:
        self.all = tuple(other for other in self.all if other is not group)
        group.refuse(refusal)
        group.close()

    def check_open(self) -> None:
        if self.own.refusal:
            raise self.own.refusal()

    def refuse(self, refusal: Callable[[], Exception]) -> None:
        for group in self.all:
            group.refuse(refusal)

    def break_(self, message: str, cause: BaseException | None) -> None:
        """Fails all unsettled and later calls, and releases the anonymous group."""
        if not self.broken:
            self.broken = functools.partial(failures.broken, message, cause)
            self.refuse(self.broken)
            for group in self.all:
                group.close()

    def lose(self, error: TowlineError) -> None:
        """As `break_`, from any thread."""
        message = f"the Executor is broken: {error}"
        self.later(functools.partial(self.break_, message, error))
        self.refuse(functools.partial(failures.broken, message, error))

    def wait(
        self,
        look: Callable[[], T | None],
        signal: Signal,
        deadline: float,
        task: tuple[FixedGroup, int] | None = None,
    ) -> T | None:
        """As `until`, for a wait of the user's for calls. `task` is a group and a place."""
        parks = self.slot and deadline > time.monotonic() and not look()
        try:
            with self.slot.given_up() if self.slot and parks else contextlib.nullcontext():
                return block(until(look, [signal], deadline))
        except KeyboardInterrupt:
            self.interrupted = task
            raise

    def load(self, end: End) -> bytes | memoryview | Failed:
        """Returns the value of a call, yet to be unpickled, or else why there is none."""
        if self.broken:
            return self.broken
        if isinstance(end, bytes | memoryview):
            return end
        if isinstance(end, TowlineError):
            return functools.partial(fresh, end)
        if isinstance(end, Orphaned):
            for call in end.after:
                if failed := getattr(call, "failed", None):
                    return failures.inherit(failed)
            end = end.result
        try:
            if not end.HasField("failure"):
                is_large = end.output.HasField("blob")
                return (
                    block(self.backend.blobs.view(end.output.blob)) if is_large else end.output.data
                )
            output = block(self.backend.blobs.inflate(end.output))
        except TowlineError as error:
            return functools.partial(fresh, error, "cannot download the result of a call")
        except MemoryError:
            return functools.partial(MemoryError, "cannot download the result of a call")
        failed = failures.prepare(end.failure, output.type, output.data)
        if output.type == wire.BROKEN_TYPE:
            self.break_(str(exception := failed()), exception.__cause__)
        return failed

    def cancel(self, group: FixedGroup, places: Iterable[int], *, only_unstarted: bool) -> int:
        """Returns how many it has cancelled."""
        indices = group.indices_of(places)
        return block(self.client.cancel(group.id, indices, only_unstarted=only_unstarted))

    def look(
        self, group: FixedGroup, index: int, slots: float | None
    ) -> tuple[task_pb2.TaskState, bool]:
        """Returns a task's state, and whether its worker holds it in a queue. An actor's worker is
        in no list, and has `slots`."""
        [task] = block(self.client.get_tasks(group.id, [index]))
        if task.state != task_pb2.TASK_STATE_RUNNING:
            return task.state, False
        if not slots and task.worker not in self._slots:
            self._slots = {w.name: w.slots for w in block(self.client.list_workers())}
        held = block(self.client.get_tasks(group.id))
        ahead = sum(
            o.worker == task.worker and o.index < index and not o.title.startswith(wire.LIFE_TITLE)
            for o in held
        )
        known: float = self._slots.get(task.worker, math.inf)
        return task.state, ahead >= (slots or known)
