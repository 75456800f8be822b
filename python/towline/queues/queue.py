"""Queues, producers, consumers and exchanges, over either kind of store.

A `timeout` bounds the wait for room or for an item, so 0 means "only if it can be done now". A
coordinator gets five seconds more to answer.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterable
from typing import Any, Generic, Self, Unpack

from towline._base.failures import make_failure
from towline._base.interrupts import finalize
from towline._base.values import random_id, several
from towline._base.waiting import NEVER, deadline_after
from towline.codec import Packet, Payload, V, reader, to_payload
from towline.errors import ClosedError, DeadlineExceededError, InvalidArgumentError, TowlineError
from towline.options import Seconds
from towline.queues.memory import MemoryStore
from towline.queues.store import (
    ANSWER_SECONDS,
    Author,
    Item,
    QueueOptions,
    Reader,
    Store,
    Supply,
    Transaction,
    Writer,
    to_queue_options,
)
from towline.v1 import queue_pb2, task_pb2


async def _upload(
    store: Store, writer: Writer, transaction: Transaction, deadline: float, what: str
) -> None:
    while not await writer.try_upload(transaction):
        await store.wait(writer.is_flushed, writer.signals, deadline, what)


async def _add(
    store: Store, writer: Writer, transaction: Transaction, deadline: float, what: str
) -> None:
    if await writer.check(transaction):
        await _upload(store, writer, transaction, deadline, what)
    elif not writer.try_add(transaction):
        await store.wait(lambda: writer.try_add(transaction), writer.signals, deadline, what)


async def _commit(transaction: Transaction, timeout: float | None) -> None:
    outputs = list(dict.fromkeys(store for store, _ in transaction.puts))
    stores = outputs + [source.store for source, _ in transaction.acks]
    if not stores:
        return
    first, deadline = stores[0], deadline_after(timeout)
    if any(store.home is not first.home for store in stores):
        raise InvalidArgumentError("an exchange's queues must all be in memory, or of one client")
    what = f'room in queue "{first.name}"'
    writer = first.new_writer(outputs, Author(), deadline)
    try:
        await _add(first, writer, transaction, deadline, what)
        await first.wait(writer.is_flushed, writer.signals, deadline + first.answer_seconds, what)
    except BaseException as error:
        writer.close(error)
        raise
    writer.close()


class AsyncQueue:
    """First in, first out, and each item goes to one consumer. Any thread or loop may use it.

    Make one with `in_memory`, or with a client's `open_queue`. Every call raises NotFoundError once
    it is deleted. A Packet is not copied, so do not change one after putting it.
    """

    def __init__(self, store: Store) -> None:
        self.store = store

    @classmethod
    def in_memory(cls, name: str = "queue", **options: Unpack[QueueOptions]) -> Self:
        """A queue of this process. Bytes and packets go through it without a copy."""
        return cls(MemoryStore(name, to_queue_options(options)))

    @property
    def name(self) -> str:
        return self.store.name

    async def put(self, value: object, timeout: float | None = None) -> None:
        """Returns once the queue has the item: on disk, if it is durable. A producer is faster."""
        await self.put_batch([value], timeout)

    async def put_batch(self, values: Iterable[object], timeout: float | None = None) -> None:
        """Adds all or none. Raises FailedPreconditionError if the queue is closed."""
        puts = [(self.store, to_payload(value)) for value in several(values)]
        await _commit(Transaction((), puts), timeout)

    def producer(
        self, name: str = "", *, task: task_pb2.TaskRef | None = None, first_sequence: int = 1
    ) -> AsyncProducer:
        """A producer that is run again under its `name`, or its generator's `task`, and puts the
        same items, repeats none."""
        return AsyncProducer(self.store, Author(name, task, first_sequence))

    def consumer(
        self, name: str = "", *, returns: type[V] | None = None, lease: Seconds | None = None
    ) -> AsyncConsumer[V]:
        """A new consumer takes over the items of an earlier one of its `name`. `lease` is how long
        a coordinator keeps those of a consumer whose process is gone: 30 s by default."""
        read = None if returns in (None, bytes) else reader(returns)
        return AsyncConsumer(self.store.new_reader(name, lease), read)

    async def close(
        self,
        *,
        writer: str = "",
        failure: BaseException | None = None,
        discard: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Refuses further items. Consumers get what is there, any `failure`, and then the end.

        With `writer`, only that one has finished. `discard` drops every item, held or not.
        """
        request = queue_pb2.CloseQueueRequest(writer=writer, discard=discard)
        if failure is not None:
            message = "".join(traceback.format_exception_only(failure)).strip()
            trace = "".join(traceback.format_exception(failure))
            request.failure.CopyFrom(make_failure(message, trace))
        await self.store.close(request, deadline_after(timeout))

    async def reopen(self, timeout: float | None = None) -> None:
        """Opens a closed queue again, and forgets which writers have finished."""
        await self.store.reopen(deadline_after(timeout))

    async def delete(self, timeout: float | None = None) -> None:
        await self.store.delete(deadline_after(timeout))

    async def info(self, timeout: float | None = None) -> queue_pb2.QueueInfo:
        return await self.store.info(deadline_after(timeout))

    async def dead_letters(self, timeout: float | None = None) -> AsyncQueue:
        """Where items go that keep killing their consumers."""
        return AsyncQueue(await self.store.dead_letters(deadline_after(timeout)))


class AsyncProducer:
    """Puts a stream of items, in order and each once, without waiting for each to be stored.

    Leaving its `with` block flushes it. Thread-safe.
    """

    def __init__(self, store: Store, author: Author) -> None:
        self._store = store
        self._name = author.name
        self._writer = store.new_writer([store], author)
        self._what = f'room in queue "{store.name}"'
        self._cancelled = False

    async def put(self, value: object, timeout: float | None = None) -> None:
        """Waits while the queue is full. After a TimeoutError the item is not put.

        To a coordinator it sends in the background, and keeps no more than the queue had room for,
        or else one item. If the queue refuses those, this and all later calls raise that error.
        """
        transaction = Transaction((), [(self._store, to_payload(value))])
        if await self._writer.check(transaction):
            deadline = deadline_after(timeout)
            await _upload(self._store, self._writer, transaction, deadline, self._what)
            return

        def added() -> bool:
            if self._cancelled:
                raise ClosedError("the producer was cancelled")
            return self._writer.try_add(transaction)

        if not added():
            await self._store.wait(added, self._writer.signals, deadline_after(timeout), self._what)

    async def flush(self, timeout: float | None = None) -> None:
        """Waits until the queue has all that was put."""
        writer = self._writer
        await self._store.wait(
            writer.is_flushed, writer.signals, deadline_after(timeout), self._what
        )

    async def finish(self, timeout: float | None = None) -> None:
        """Flushes, and tells the queue that this writer has finished. Not for a generator."""
        deadline = deadline_after(timeout)
        await self.flush(timeout)
        self._name = self._name or random_id()
        await self._store.close(queue_pb2.CloseQueueRequest(writer=self._name), deadline)

    def cancel(self) -> None:
        """Makes blocked and later calls raise ClosedError. What was not flushed may be put."""
        self._cancelled = True
        self._writer.close()
        for signal in self._writer.signals:
            signal.notify()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None and not self._cancelled:
                await self.flush()
            elif kind is not None and issubclass(kind, Exception):
                with contextlib.suppress(TowlineError):  # The first error is the one to see.
                    await self.flush(ANSWER_SECONDS)
        finally:
            self.cancel()


class AsyncConsumer(Generic[V]):
    """Gets items, and holds them until it acknowledges them or gives them back: at most 65,536 or
    256 MiB. It sees no item twice that it has not given back, even if the coordinator restarts.

    One thread or task at a time may get, and any may make the other calls.
    """

    def __init__(self, source: Reader, read: Callable[[Packet], V] | None) -> None:
        self._closed = False
        self.source = source
        self._store = source.store
        self._read = read
        self._acks = self._store.new_writer([], Author())

    async def get(self, timeout: float | None = None) -> Item[V] | None:
        """The next item, or None at the end: the queue is closed and every item is gone. A consumer
        that itself holds items is told so as soon as no more are waiting."""
        items = await self.get_batch(1, timeout)
        return items[0] if items else None

    async def get_batch(self, max_items: int, timeout: float | None = None) -> list[Item[V]]:
        """As `get`, but takes all that is waiting, up to `max_items`. Empty only at the end."""
        if max_items < 1:
            raise InvalidArgumentError("max_items must be at least 1")
        deadline = deadline_after(timeout)
        what = f'an item of queue "{self._store.name}"'
        found: list[Item[V]] | Supply | None = None

        def look() -> bool:
            nonlocal found
            if self._closed:
                raise ClosedError("the consumer is closed")
            found = self.source.poll(max_items, deadline)
            return found is not None

        try:
            limit = deadline + self._store.answer_seconds
            await self._store.wait(look, [self.source.changed], limit, what)
            while found is Supply.CLOSED and not self.source.holds:
                await self._flush(limit)  # Then it waits, as one that holds nothing.
                await self._store.wait(look, [self.source.changed], limit, what)
            if isinstance(found, list):
                await self.source.download(found)
        except BaseException:
            self.source.give_back(
                [item.number for item in found] if isinstance(found, list) else []
            )
            raise
        if found is Supply.TIMED_OUT:
            raise DeadlineExceededError(f"the timeout passed while waiting for {what}")
        if not isinstance(found, list):
            return []
        for item in found:
            item.read = self._read
        return found

    async def ack(self, *items: Item[Any]) -> None:
        """Removes items for good. A coordinator is told in the background. Safe to repeat."""
        acks = [(self.source, item.number) for item in items]
        await _add(self._store, self._acks, Transaction(acks, ()), NEVER, "acknowledgements")

    async def flush(self, timeout: float | None = None) -> None:
        """Waits until the queue has every acknowledgement so far."""
        await self._flush(deadline_after(timeout))

    async def give_back(self, *items: Item[Any], timeout: float | None = None) -> None:
        """Lets items wait again, in their old places, and counts no loss against them."""
        self.source.give_back(item.number for item in items)
        await self._settle(deadline_after(timeout))

    async def close(self) -> None:
        """Flushes, gives back what it holds, and makes blocked and later gets raise ClosedError. It
        waits up to five seconds for a coordinator, whose lease does the rest."""
        self.cancel()
        deadline = deadline_after(ANSWER_SECONDS)
        with contextlib.suppress(TowlineError):
            await self._flush(deadline)
            await self._settle(deadline)

    def cancel(self) -> None:
        """`close` without waiting."""
        self._closed = True
        self.source.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item[V]:
        if (item := await self.get()) is None:
            raise StopAsyncIteration
        return item

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __del__(self) -> None:
        if not self._closed:
            finalize(self.source.close)

    async def _flush(self, deadline: float) -> None:
        what = "acknowledgements to arrive"
        await self._store.wait(self._acks.is_flushed, self._acks.signals, deadline, what)

    async def _settle(self, deadline: float) -> None:
        what = "items to be given back"
        await self._store.wait(self.source.is_settled, [self.source.changed], deadline, what)


class AsyncExchange:
    """Acknowledges inputs and puts outputs, all or none, even across a crash. The queues must all
    be in memory, or all of one client. Not thread-safe."""

    def __init__(self) -> None:
        self._acks: list[tuple[Reader, int]] = []
        self._puts: list[tuple[Store, Payload]] = []

    def ack(self, consumer: AsyncConsumer[Any], item: Item[Any]) -> Self:
        self._acks.append((consumer.source, item.number))
        return self

    def put(self, queue: AsyncQueue, value: object) -> Self:
        self._puts.append((queue.store, to_payload(value)))
        return self

    async def commit(self, timeout: float | None = None) -> None:
        """Waits until every queue has room. Raises AbortedError if an item is gone, because another
        consumer was first. The exchange is empty afterwards, whatever happens."""
        transaction = Transaction(self._acks, self._puts)
        self._acks, self._puts = [], []
        await _commit(transaction, timeout)
