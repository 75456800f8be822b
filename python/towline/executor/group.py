"""An Executor's one group of tasks."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

from towline._base.waiting import NEVER, block
from towline._session.fixed_group import End, FixedGroup, Orphaned
from towline._session.settler import Chore
from towline.async_client import AsyncClient
from towline.errors import TowlineError, fresh
from towline.executor import failures, wire
from towline.executor.failures import Failed
from towline.v1 import task_pb2
from towline.v1.packet_pb2 import BlobRef

# How long the group outlives an Executor that has vanished or is suspended, beyond its patience.
_KEEP_SECONDS = 600
_LONGEST_KEEP_SECONDS = 365 * 86400


class Unfetched:
    """The value of a call that was made with `fetch=False`. Its future keeps the blob."""

    def __init__(self, group: Group, blob: BlobRef) -> None:
        self._group = group
        self._blob = BlobRef(sha256=blob.sha256, size_bytes=blob.size_bytes)
        self._lock = threading.RLock()
        self._view: memoryview | None = None
        self._value: list[Any] = []
        group.unfetched.add(self)

    def fetch(self, deadline: float = NEVER, *, store_ends: bool = False) -> None:
        with self._lock:
            if self._view is None and not self._value:
                blobs = self._group.backend.blobs
                self._view = block(blobs.view(self._blob, deadline, store_ends=store_ends))

    def value(self, deadline: float) -> Any:
        with self._lock:
            if not self._value:
                if self._view is None and self._group.closed:
                    raise RuntimeError(
                        "the Executor has ended, and the call's value was left on the cluster by "
                        "`fetch=False`; call `result()` before the shutdown"
                    )
                self.fetch(deadline)
                assert self._view is not None
                self._value.append(failures.load_result(self._view))
                self._view = None
            return self._value[0]


class Group(FixedGroup):
    """Thread-safe, but `break_` and `load` are for the thread that does the chores.

    Attributes:
        broken: Makes the error of all unsettled calls, once the Executor is broken.
        unfetched: The values that futures have left where they are.
    """

    def __init__(self, client: AsyncClient, later: Callable[[Chore], None], is_local: bool) -> None:
        self.client = client
        self.broken: Callable[[], Exception] | None = None
        self.unfetched: weakref.WeakSet[Unfetched] = weakref.WeakSet()
        # How often output has arrived, and has been shown. Each has one writer at a time.
        self.output_arrivals = self.output_showings = 0
        self._slots: dict[str, int] = {}  # By worker.
        keep = min(_KEEP_SECONDS + client.backend.patience, _LONGEST_KEEP_SECONDS)
        super().__init__(client.backend, wire.HANDLER, keep, later, downloads=not is_local)

    @property
    def needs_chores(self) -> bool:
        """Otherwise a result may be taken on the connection's thread, which saves a switch. It must
        not overtake what its task printed, and a shutdown awaits the last among the chores."""
        return self.output_arrivals > self.output_showings or self.refusal is not None

    def break_(self, message: str, cause: BaseException | None) -> None:
        """Fails all unsettled and later calls, and releases the group."""
        if not self.broken:
            self.broken = functools.partial(failures.broken, message, cause)
            self.refuse(self.broken)
            self.close()

    def lose(self, error: TowlineError) -> None:
        """As `break_`, from any thread."""
        message = f"the Executor is broken: {error}"
        self._later(functools.partial(self.break_, message, error))
        self.refuse(functools.partial(failures.broken, message, error))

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

    def cancel_unstarted(self, indices: list[int] | None) -> int:
        """Cancels those of some or all tasks that no worker holds. Returns how many."""
        return block(self.client.cancel(self.id, indices, only_unstarted=True))

    def look(self, index: int) -> tuple[task_pb2.TaskState, bool]:
        """Returns a task's state, and whether its worker holds it in a queue."""
        [task] = block(self.client.get_tasks(self.id, [index]))
        if task.state != task_pb2.TASK_STATE_RUNNING:
            return task.state, False
        if task.worker not in self._slots:
            self._slots = {w.name: w.slots for w in block(self.client.list_workers())}
        held = block(self.client.get_tasks(self.id))
        ahead = sum(other.worker == task.worker and other.index < index for other in held)
        return task.state, ahead >= self._slots.get(task.worker, math.inf)
