"""An Executor's one group of tasks, and the objects that are stored for it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Protocol

from towline._base import limits
from towline._base.interrupts import Uninterrupted
from towline._base.values import random_id
from towline._base.waiting import block, deadline_after
from towline._session.batch import SubmitBatch
from towline.async_client import AsyncClient
from towline.codec import Packet, Payload
from towline.errors import TowlineError
from towline.executor import wire
from towline.executor.follow import Follow, News
from towline.v1 import coordinator_pb2 as pb
from towline.v1 import event_pb2, task_pb2
from towline.v1.group_pb2 import GroupRef
from towline.v1.packet_pb2 import BlobRef

# How long the group outlives an Executor that has vanished or is suspended, beyond its patience.
_KEEP_SECONDS = 600
_LONGEST_KEEP_SECONDS = 365 * 86400

# What a result counts towards an acknowledgement beside its size, for what the coordinator keeps.
_RESULT_BYTES = 256


class Owner(Protocol):
    """Is told a task's result."""

    def settle(self, index: int, result: bytes | BaseException) -> None: ...

    def try_settle(self, indices: list[int], outputs: list[bytes]) -> bool:
        """Takes all or none of these successes, without blocking or running the user's code."""


class _Submit(SubmitBatch):
    def __init__(self, group: Group, header: bytes, first_index: int) -> None:
        super().__init__(group.backend, header)
        self.header = header
        self.request.first_index = self.first_index = first_index
        self._tell = group.tell

    def on_reply(self, reply: pb.Reply) -> bool:
        self.settle()
        return True

    def on_error(self, error: TowlineError) -> None:
        self.settle()
        self._tell(error)


class Group:
    """Thread-safe.

    Attributes:
        owners: Of the unfinished tasks, by index. Entries are added with the backend's lock held.
        closed: Why no more tasks are taken, if so.
    """

    def __init__(self, client: AsyncClient, tell: Callable[[News], None]) -> None:
        """Creates the group. `tell` must not block."""
        self.client = client
        self.backend = backend = client.backend
        self.tell = tell
        self.owners: dict[int, Owner] = {}
        self.closed: Callable[[], Exception] | None = None
        self._latest: _Submit | None = None
        self._slots: dict[str, int] = {}  # By worker.

        create = pb.SubmitRequest(group=GroupRef(token=random_id()), handler=wire.HANDLER)
        keep = min(_KEEP_SECONDS + backend.session.patience, _LONGEST_KEEP_SECONDS)
        create.group_options.keep.FromSeconds(int(keep))
        self.id = block(backend.invoke(pb.Call(submit=create))).submit.group_id
        follow = pb.WaitAllRequest(
            group=GroupRef(id=self.id), order=pb.ORDER_COMPLETION, follow=True, accept_packed=True
        )
        self._results = Follow(backend, pb.Call(wait_all=follow), tell)
        with backend.lock:
            backend.open(self._results)

    def try_settle(self, indices: list[int], outputs: list[bytes]) -> bool:
        """As Owner.try_settle, if the tasks all have one owner."""
        owners = self.owners
        owner = owners.get(indices[0]) if indices else None
        if owner is None or any(owners.get(index) is not owner for index in indices):
            return False
        if not owner.try_settle(indices, outputs):
            return False
        for index in indices:
            del owners[index]
        return True

    def consume(self, response: pb.WaitAllResponse, blob_bytes: int) -> None:
        """Lets the coordinator forget those results, and send more."""
        count = len(response.results) + len(response.packed_results.indices)
        weight = response.ByteSize() + blob_bytes + count * _RESULT_BYTES
        self._results.consume(response.cursor.position, weight)

    def next_index(self) -> int:
        """Counted from the request, so that it is right even after a signal handler has raised."""
        batch = self._latest
        return batch.first_index + len(batch.payloads) if batch else 0

    def add_one(self, header: bytes, payload: Payload, owner: Owner) -> int:
        """As `add`, but quicker when a batch is waiting to be sent, as in a loop of `submit`."""
        with self.backend.lock:
            batch = self._latest
            if batch and batch.header is header and batch.may_grow() and not self.closed:
                index = batch.first_index + len(batch.payloads)
                batch.fill([payload], 0, limits.BATCH_BYTES)
                self.owners[index] = owner
                if not batch.is_growing():
                    self.backend.session.flush()
                return index
        return self.add(header, [payload], owner).start

    def add(self, header: bytes, inputs: list[Payload], owner: Owner) -> range:
        """Submits tasks, and returns their indices. `header` is the rest of the SubmitRequest."""
        backend = self.backend
        if backend.unaccepted_bytes > limits.MAX_REQUEST_BYTES and not self.closed:
            with contextlib.suppress(TowlineError):  # Then `closed` says more.
                block(backend.room())
        with backend.lock, Uninterrupted():
            if self.closed:
                raise self.closed()
            batch, first = self._latest, self.next_index()
            done = 0
            while done < len(inputs):
                if not (batch and batch.header is header and batch.may_grow()):
                    batch = self._latest = _Submit(self, header, first + done)
                    backend.open(batch)
                done = batch.fill(inputs, done, limits.BATCH_BYTES)
            indices = range(first, first + done)
            self.owners.update(dict.fromkeys(indices, owner))
            backend.session.flush()
        return indices

    def cancel(self, indices: list[int] | None) -> int:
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
        with self.backend.lock:
            self.backend.session.post(
                pb.Call(delete_topic=event_pb2.DeleteTopicRequest(topic=self._pin_topic(number)))
            )

    def _pin_topic(self, number: int) -> str:
        return f"towline.group.{self.id}.object.{number}"

    def release(self, timeout: float) -> None:
        """Ends the group's tasks. If this fails, the group expires."""
        request = pb.ReleaseRequest(group=GroupRef(id=self.id))
        with contextlib.suppress(TowlineError):
            block(
                self.backend.invoke(pb.Call(release=request), deadline_after(timeout), patience=0)
            )
