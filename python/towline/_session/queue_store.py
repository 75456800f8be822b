"""A queue on a coordinator."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from towline._base.waiting import Signal
from towline._session.backend import Backend
from towline._session.queue_reader import RemoteReader
from towline._session.queue_writer import RemoteWriter
from towline.errors import NotFoundError
from towline.options import Seconds
from towline.queues.store import ANSWER_SECONDS, Author, Store
from towline.v1 import coordinator_pb2 as pb
from towline.v1 import queue_pb2


@dataclasses.dataclass(frozen=True)
class RemoteStore:
    """Only a name, so two are equal if they are of one client and queue."""

    home: Backend
    name: str

    @property
    def answer_seconds(self) -> float:
        return ANSWER_SECONDS

    def new_reader(self, name: str, lease: Seconds | None) -> RemoteReader:
        return RemoteReader(self.home, self, name, lease)

    def new_writer(
        self, outputs: Sequence[Store], author: Author, single_until: float | None = None
    ) -> RemoteWriter:
        return RemoteWriter(self.home, outputs, author, single_until)

    async def wait(
        self, look: Callable[[], object], signals: Sequence[Signal], deadline: float, what: str
    ) -> None:
        [signal] = signals
        await self.home.wait(look, signal, deadline, what, parks=True)

    async def open(self, options: queue_pb2.QueueOptions, deadline: float) -> None:
        if not options.HasField("durable"):
            options.durable = self.home.durable
        request = queue_pb2.OpenQueueRequest(queue=self.name, options=options)
        await self.home.invoke(pb.Call(open_queue=request), deadline)

    async def close(self, request: queue_pb2.CloseQueueRequest, deadline: float) -> None:
        request.queue = self.name
        await self.home.invoke(pb.Call(close_queue=request), deadline)

    async def reopen(self, deadline: float) -> None:
        options = (await self.info(deadline)).options  # OpenQueue alone would create it.
        request = queue_pb2.OpenQueueRequest(queue=self.name, options=options, reopen=True)
        await self.home.invoke(pb.Call(open_queue=request), deadline)

    async def delete(self, deadline: float) -> None:
        request = queue_pb2.DeleteQueueRequest(queue=self.name, id=(await self.info(deadline)).id)
        try:
            await self.home.invoke(pb.Call(delete_queue=request), deadline)
        except NotFoundError:
            return  # It was there a moment ago, so this may be the answer to a repeat.

    async def info(self, deadline: float) -> queue_pb2.QueueInfo:
        call = pb.Call(get_queue=queue_pb2.GetQueueRequest(queue=self.name))
        return (await self.home.invoke(call, deadline)).get_queue.queue

    async def dead_letters(self, deadline: float) -> RemoteStore:
        options = (await self.info(deadline)).options
        store = RemoteStore(self.home, options.dead_letter_queue)
        await store.open(queue_pb2.QueueOptions(durable=options.durable), deadline)
        return store
