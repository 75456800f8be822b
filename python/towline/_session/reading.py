"""Turns what a WaitAll brings into streams of Results."""

from __future__ import annotations

import collections
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence

from towline._base.waiting import Signal
from towline._session.backend import Backend
from towline._session.feed import Chunk, Feed
from towline.codec import Packet, V
from towline.errors import NotFoundError, TowlineError, fresh
from towline.results import Ending, Result, Stream
from towline.v1 import coordinator_pb2 as pb


async def wrap(
    backend: Backend,
    rows: Iterable[tuple[int, int, Ending]],
    group_id: int,
    read: Callable[[Packet], V],
    has_blobs: bool,
    leave_blobs: bool,
    deadline: float,
) -> AsyncGenerator[list[Result[V]], None]:
    """A row has `Result.index`, the task's index and its end. Blobs are fetched one at a time."""
    if not has_blobs:
        yield [Result(ending, group_id, task, index, read) for index, task, ending in rows]
        return

    async def leaves(packet: Packet) -> bool:
        try:
            return await backend.blobs.leaves(packet, leave_blobs, deadline)
        except NotFoundError:  # Whoever reads that one blob is told.
            return True

    for index, task, ending in rows:
        output = None
        if not (isinstance(ending, bytes) or await leaves(ending.output)):
            output = await backend.blobs.load(ending.output, deadline)
        yield [Result(ending, group_id, task, index, read, output)]


def read_group(
    backend: Backend,
    request: pb.WaitAllRequest,
    read: Callable[[Packet], V],
    leave_blobs: bool,
    deadline: float,
) -> Stream[Result[V]]:
    """Begins a WaitAll."""
    inbox: collections.deque[Chunk | TowlineError] = collections.deque()
    changed = Signal()

    def arrive(news: Chunk | TowlineError) -> None:
        inbox.append(news)
        changed.notify()

    feed = Feed(backend.session, request, arrive, lambda _, error: arrive(error))

    async def batches() -> AsyncGenerator[Sequence[Result[V]], None]:
        while True:
            await backend.wait(
                lambda: inbox or not feed.is_open, changed, deadline, "a result", parks=True
            )
            if not inbox:
                return
            if isinstance(chunk := inbox.popleft(), TowlineError):
                raise fresh(chunk)
            rows = zip(chunk.indices, chunk.indices, chunk.results, strict=True)
            async for batch in wrap(
                backend, rows, chunk.group_id, read, chunk.has_blobs, leave_blobs, deadline
            ):
                yield batch
            with backend.lock:
                chunk.consume()

    def end() -> None:
        backend.abandon(feed)
        changed.notify()

    with backend.lock:
        backend.check_open()
        backend.open(feed)
    return Stream(batches(), end)
