"""An Executor's one group of tasks, and the topics that belong to it."""

from __future__ import annotations

import codecs
import contextlib
import logging
import math
import sys
from collections.abc import Callable
from typing import Protocol

from towline import _limits
from towline._backend import Batch, random_id
from towline._feed import ACKNOWLEDGE_BYTES
from towline._interrupts import Uninterrupted
from towline._session import Call
from towline._waiting import block, deadline_after
from towline.async_client import AsyncClient
from towline.codec import Packet, Payload
from towline.errors import TowlineError
from towline.executor import wire
from towline.v1 import coordinator_pb2 as pb
from towline.v1 import event_pb2, task_pb2
from towline.v1.group_pb2 import GroupRef
from towline.v1.packet_pb2 import BlobRef

_log = logging.getLogger("towline")

# How long the group outlives an Executor that has vanished or is suspended, beyond its patience.
_KEEP_SECONDS = 600
_LONGEST_KEEP_SECONDS = 365 * 86400

# What the coordinator keeps of the tasks' output, for an Executor that is slow to print it.
_OUTPUT_BYTES = 256 * _limits.MIB

# What a result counts towards an acknowledgement beside its size, for what the coordinator keeps.
_RESULT_BYTES = 256

# The type of the event after which no more output is waited for.
_END_TYPE = "application/x-towline-end"


class Owner(Protocol):
    """Is told a task's result."""

    def settle(self, index: int, result: bytes | BaseException) -> None: ...


# What arrives, in the order in which it does. An error is the end of the group.
News = pb.WaitAllResponse | event_pb2.SubscribeResponse | TowlineError


class _Submit(Batch):
    def __init__(self, group: Group, header: bytes, first_index: int) -> None:
        message = pb.Call()
        message.submit.MergeFromString(header)
        message.submit.first_index = first_index
        super().__init__(group.backend, message)
        self.header = header
        self.first_index = first_index
        self.inputs = message.submit.inputs
        self._tell = group.tell

    def on_reply(self, reply: pb.Reply) -> bool:
        self.settle()
        return True

    def on_error(self, error: TowlineError) -> None:
        self.settle()
        self._tell(error)


class _Follow(Call):
    """A WaitAll or Subscribe that resumes from its cursor. It does nothing for each result."""

    is_stream = True

    def __init__(self, group: Group, message: pb.Call) -> None:
        super().__init__(message)
        self._kind = str(message.WhichOneof("request"))
        self._tell = group.tell
        self._backend = group.backend
        self._unacknowledged_bytes = 0

    def on_reply(self, reply: pb.Reply) -> bool:
        response = getattr(reply, self._kind)
        getattr(self.message, self._kind).cursor.CopyFrom(response.cursor)
        self._tell(response)
        return True

    def on_error(self, error: TowlineError) -> None:
        self._tell(error)

    def consume(self, position: int, weight_bytes: int) -> None:
        self._unacknowledged_bytes += weight_bytes
        if self._unacknowledged_bytes >= ACKNOWLEDGE_BYTES:
            self._unacknowledged_bytes = 0
            with self._backend.lock:
                self._backend.session.acknowledge(self, position)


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
        self.printing = False
        self._latest: _Submit | None = None
        self._slots: dict[str, int] = {}  # By worker.
        self._output: _Follow | None = None
        self._next_event = 0
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2)]

        create = pb.SubmitRequest(group=GroupRef(token=random_id()), handler=wire.HANDLER)
        keep = min(_KEEP_SECONDS + backend.session.patience, _LONGEST_KEEP_SECONDS)
        create.group_options.keep.FromSeconds(int(keep))
        self.id = block(backend.invoke(pb.Call(submit=create))).submit.group_id
        follow = pb.WaitAllRequest(
            group=GroupRef(id=self.id), order=pb.ORDER_COMPLETION, follow=True
        )
        self._results = _Follow(self, pb.Call(wait_all=follow))
        with backend.lock:
            backend.open(self._results)

    def consume(self, response: pb.WaitAllResponse, blob_bytes: int) -> None:
        """Lets the coordinator forget those results, and send more."""
        weight = response.ByteSize() + blob_bytes + len(response.results) * _RESULT_BYTES
        self._results.consume(response.cursor.position, weight)

    def add_one(self, header: bytes, payload: Payload, owner: Owner) -> int:
        """As `add`, but quicker when a batch is waiting to be sent, as in a loop of `submit`."""
        with self.backend.lock:
            batch = self._latest
            if batch and batch.header is header and batch.may_grow() and not self.closed:
                index = batch.first_index + len(batch.inputs)
                batch.fill(batch.inputs.add, [payload], 0, _limits.BATCH_BYTES)
                self.owners[index] = owner
                if not batch.is_growing():
                    self.backend.session.flush()
                return index
        return self.add(header, [payload], owner).start

    def add(self, header: bytes, inputs: list[Payload], owner: Owner) -> range:
        """Submits tasks, and returns their indices. `header` is the rest of the SubmitRequest."""
        backend = self.backend
        if backend.unaccepted_bytes > _limits.MAX_REQUEST_BYTES and not self.closed:
            with contextlib.suppress(TowlineError):  # Then `closed` says more.
                block(backend.room())
        with backend.lock, Uninterrupted():
            if self.closed:
                raise self.closed()
            # Counted from the request, so that it is right even after a signal handler has raised.
            batch = self._latest
            first = batch.first_index + len(batch.inputs) if batch else 0
            done = 0
            try:
                backend.session.link.hold()
                while done < len(inputs):
                    if not (batch and batch.header is header and batch.may_grow()):
                        batch = self._latest = _Submit(self, header, first + done)
                        backend.open(batch)
                    done = batch.fill(batch.inputs.add, inputs, done, _limits.BATCH_BYTES)
                indices = range(first, first + done)
                self.owners.update(dict.fromkeys(indices, owner))
            finally:
                backend.session.link.flush_now()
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

    def listen(self) -> None:
        """Asks for what the tasks print. Give `show` what comes of it."""
        topic = wire.output_topic(self.id)
        options = event_pb2.TopicOptions(max_bytes=_OUTPUT_BYTES)
        request = event_pb2.SubscribeRequest(
            topics=[topic], start=event_pb2.START_EARLIEST, allow_gaps=True
        )
        self._output = _Follow(self, pb.Call(subscribe=request))
        self.printing = True
        with self.backend.lock:
            self.backend.session.post(
                pb.Call(publish=event_pb2.PublishRequest(topic=topic, options=options))
            )
            self.backend.open(self._output)

    def end_output(self) -> None:
        """`printing` becomes false once all that was printed before has been shown."""
        end = event_pb2.PublishRequest(
            topic=wire.output_topic(self.id), events=[Packet(type=_END_TYPE)]
        )
        with self.backend.lock:
            self.backend.session.post(pb.Call(publish=end))

    def show(self, response: event_pb2.SubscribeResponse) -> None:
        for batch in response.batches:
            if 0 < self._next_event < batch.first_number:
                _log.warning("the tasks print faster than it can be shown, and some is left out")
            self._next_event = batch.first_number + len(batch.events)
            for event in batch.events:
                self.printing &= event.type != _END_TYPE
                is_error = event.type == wire.STDERR_TYPE
                with contextlib.suppress(OSError, ValueError, AttributeError):  # It is closed.
                    stream = sys.stderr if is_error else sys.stdout
                    if hasattr(stream, "buffer"):
                        stream.flush()
                        stream.buffer.write(event.data)
                    else:
                        stream.write(self._decoders[is_error].decode(event.data))
                    stream.flush()
        if self._output:
            self._output.consume(response.cursor.position, response.ByteSize())

    def release(self, timeout: float) -> None:
        """Ends the group's tasks. If this fails, the group expires."""
        request = pb.ReleaseRequest(group=GroupRef(id=self.id))
        with contextlib.suppress(TowlineError):
            block(
                self.backend.invoke(pb.Call(release=request), deadline_after(timeout), patience=0)
            )
