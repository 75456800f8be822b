"""Carries a generator's items into its queue."""

from __future__ import annotations

import contextlib
import copy
import time

from towline._base.waiting import NEVER, sleep
from towline._session.queue_store import RemoteStore
from towline.codec import Packet, Payload
from towline.errors import DeadlineExceededError, TowlineError, fresh
from towline.queues.store import Author, Transaction
from towline.worker.context import AsyncTaskContext

# A wait that is longer than a round trip means a full queue, and is spent without a slot.
_LONGEST_WAIT_WITH_SLOT_SECONDS = 0.02

# Endless generators whose queue is never full would keep all others from starting. So after each
# turn a generator does without its slot for a round trip and a gap, in which another can take it.
_TURN_SECONDS = 0.5
_GAP_SECONDS = 0.002


class Yielder:
    """Puts in the background, and gives up the task's slot for a long wait.

    The generator runs ahead only as far as the queue had room at the last answer, and by about
    1 MiB at most. It ends with its task's client.
    """

    def __init__(self, context: AsyncTaskContext, queue: str) -> None:
        self._context = context
        self._store = RemoteStore(context.client.backend, queue)
        self._writer = self._store.new_writer([self._store], Author(task=context.task))
        self._turn_end = time.monotonic() + _TURN_SECONDS

    async def put(self, item: Payload) -> None:
        if isinstance(item, Packet):
            item = copy.deepcopy(item)  # The generator may go on to change its own.
        writer, transaction = self._writer, Transaction((), [(self._store, item)])
        try:
            is_large = await writer.check(transaction)
            while not (
                await writer.try_upload(transaction) if is_large else writer.try_add(transaction)
            ):
                await self._flush()
            if time.monotonic() >= self._turn_end:
                await self._wait_without_slot()
            elif not writer.is_within_room():
                await self._flush()
        except TowlineError as error:
            raise self._explain(error) from None

    async def flush(self) -> None:
        """Waits until the queue has accepted every item."""
        try:
            await self._flush()
        except TowlineError as error:
            raise self._explain(error) from None

    def _explain(self, error: TowlineError) -> TowlineError:
        return fresh(error, f"cannot yield to the queue `{self._store.name}`")

    async def _flush(self) -> None:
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
        [changed] = self._writer.signals
        await self._store.home.wait(self._writer.is_flushed, changed, deadline, "room")
