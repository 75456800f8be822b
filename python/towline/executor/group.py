"""An Executor's one group of tasks, and the objects that are stored for it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from towline._base.waiting import block
from towline._session.fixed_group import FixedGroup
from towline._session.settler import Chore
from towline.async_client import AsyncClient
from towline.codec import Packet
from towline.errors import TowlineError
from towline.executor import failures, wire
from towline.results import Ending
from towline.v1 import coordinator_pb2 as pb
from towline.v1 import event_pb2, task_pb2
from towline.v1.packet_pb2 import BlobRef

# How long the group outlives an Executor that has vanished or is suspended, beyond its patience.
_KEEP_SECONDS = 600
_LONGEST_KEEP_SECONDS = 365 * 86400


class Group(FixedGroup):
    """Thread-safe, but `break_` and `load` are for the thread that does the chores.

    Attributes:
        broken: Makes the error of all unsettled calls, once the Executor is broken.
    """

    def __init__(self, client: AsyncClient, later: Callable[[Chore], None]) -> None:
        self.client = client
        self.broken: Callable[[], Exception] | None = None
        self._slots: dict[str, int] = {}  # By worker.
        keep = min(_KEEP_SECONDS + client.backend.patience, _LONGEST_KEEP_SECONDS)
        super().__init__(client.backend, wire.HANDLER, keep, later)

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

    def load(self, end: Ending | TowlineError) -> bytes | BaseException:
        """Returns the pickled result of a call, or else its exception."""
        if self.broken:
            return self.broken()
        if isinstance(end, (bytes, TowlineError)):
            return end
        try:
            output = block(self.backend.blobs.inflate(end.output))
        except (TowlineError, MemoryError) as error:
            error.add_note("while downloading the result of a call")
            return error
        if not end.HasField("failure"):
            return output.data
        exception = failures.load_failure(end.failure, output.type, output.data)
        if output.type == wire.BROKEN_TYPE:
            self.break_(str(exception), exception.__cause__)
        return exception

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

    def pin(self, number: int, blob: BlobRef) -> None:
        """Has a blob kept until `unpin`, or for the life of the group."""
        request = event_pb2.PublishRequest(
            topic=self._pin_topic(number),
            events=[Packet(blob=blob)],
            options=event_pb2.TopicOptions(keep_latest=True),
        )
        block(self.backend.invoke(pb.Call(publish=request)))

    def unpin(self, number: int) -> None:
        request = event_pb2.DeleteTopicRequest(topic=self._pin_topic(number))
        self.backend.post(pb.Call(delete_topic=request))

    def _pin_topic(self, number: int) -> str:
        return f"towline.group.{self.id}.object.{number}"
