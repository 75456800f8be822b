"""Carries a generator's items into its queue."""

from __future__ import annotations

import collections
import contextlib
import time

from towline import _limits
from towline._backend import size_of
from towline._session import Call
from towline._waiting import NEVER, Signal, sleep
from towline.codec import Packet, Payload, to_packet
from towline.errors import DeadlineExceededError, ResourceExhaustedError, TowlineError, fresh
from towline.v1 import coordinator_pb2 as pb
from towline.v1.queue_pb2 import PutRequest
from towline.worker.context import AsyncTaskContext

# A wait that is longer than a round trip means a full queue, and is spent without a slot.
_LONGEST_WAIT_WITH_SLOT_SECONDS = 0.02

# Endless generators whose queue is never full would keep all others from starting. So after each
# turn a generator does without its slot for a round trip and a gap, in which another can take it.
_TURN_SECONDS = 0.5
_GAP_SECONDS = 0.002

# Between tries, while the coordinator has too many calls that wait for room.
_CONGESTION_SECONDS = 0.1


class Yielder(Call):
    """One Put is open at a time, and what is yielded meanwhile travels in the next.

    The generator runs ahead only as far as the queue had room at the last answer, and by about
    1 MiB at most. It ends with its task's client.
    """

    def __init__(self, context: AsyncTaskContext, queue: str) -> None:
        super().__init__(pb.Call(put=PutRequest(queue=queue, task=context.ref)))
        self._context = context
        self._backend = context.client.backend
        self._turn_end = time.monotonic() + _TURN_SECONDS
        self._answered = Signal()

        # The session's lock guards these.
        self._unaccepted: collections.deque[tuple[Packet, int]] = collections.deque()
        self._unaccepted_bytes = 0
        self._accepted = 0
        self._room = (0, 0)  # In items and bytes.
        self._error: TowlineError | None = None

    async def put(self, item: Payload) -> None:
        # A blob lasts only while the coordinator has a call that names it, so none may wait here.
        if size_of(item) > _limits.MAX_PLAIN_BYTES:
            await self.flush()
        packet = Packet()  # A copy, since the generator may go on to change its own.
        packet.CopyFrom(to_packet(await self._backend.prepare(item, NEVER)))
        size = packet.ByteSize() + packet.blob.size_bytes
        with self._backend.lock:
            self._unaccepted.append((packet, size))
            self._unaccepted_bytes += size
            self._send()
            fits = not self._error and self._fits(len(self._unaccepted), self._unaccepted_bytes)
        if time.monotonic() >= self._turn_end:
            await self._wait_without_slot()
        elif not fits or packet.HasField("blob"):
            await self.flush()

    async def flush(self) -> None:
        """Waits until the queue has accepted every item."""
        with contextlib.suppress(DeadlineExceededError):
            await self._wait(time.monotonic() + _LONGEST_WAIT_WITH_SLOT_SECONDS)
            return
        await self._wait_without_slot()

    async def _wait_without_slot(self) -> None:
        self._context._on_block(True)
        try:
            await self._wait(NEVER)
            if time.monotonic() >= self._turn_end:
                await sleep(_GAP_SECONDS)
        finally:
            if resuming := self._context._on_block(False):
                await resuming
        self._turn_end = time.monotonic() + _TURN_SECONDS

    async def _wait(self, deadline: float) -> None:
        while True:
            await self._backend.wait(lambda: not self.is_open, self._answered, deadline, "room")
            if self._error:
                raise fresh(self._error, f"cannot yield to the queue `{self.message.put.queue}`")
            if not self._unaccepted:
                return
            await sleep(_CONGESTION_SECONDS)
            if (first := self._unaccepted[0][0]).HasField("blob"):
                await self._backend.blobs.keep(first.blob)
            with self._backend.lock:
                self._send()

    def _fits(self, items: int, size: int) -> bool:
        in_message = size + items * _limits.BATCH_ITEM_BYTES <= _limits.BATCH_BYTES
        return in_message and items <= self._room[0] and size <= self._room[1]

    def _send(self) -> None:
        """Puts what there was room for, or else one item."""
        if self.is_open or self._error or not self._unaccepted:
            return
        request = self.message.put
        request.first_sequence = self._accepted + 1
        del request.items[:]
        total = 0
        for count, (packet, size) in enumerate(self._unaccepted, 1):
            total += size
            if count > 1 and not self._fits(count, total):
                break
            request.items.append(packet)
        self._backend.open(self)

    def on_reply(self, reply: pb.Reply) -> bool:
        for _ in self.message.put.items:
            self._unaccepted_bytes -= self._unaccepted.popleft()[1]
            self._accepted += 1
        self._room = reply.put.room_items, reply.put.room_bytes
        # A new message, since some implementations free nothing of one until it is all garbage.
        self.message = pb.Call(put=PutRequest(queue=self.message.put.queue, task=self._context.ref))
        self._send()
        self._answered.notify()
        return True

    def on_error(self, error: TowlineError) -> None:
        self._room = (0, 0)  # One item always fits in the end.
        if not isinstance(error, ResourceExhaustedError):
            self._error = error
        self._answered.notify()
