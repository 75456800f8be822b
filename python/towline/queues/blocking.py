"""The blocking forms of the classes in queue.py, which documents each call."""

from __future__ import annotations

from typing import Any, Generic, Self, Unpack

from towline._base.waiting import block, blocking, forwarded
from towline.codec import V
from towline.options import Seconds
from towline.queues.queue import AsyncConsumer, AsyncExchange, AsyncProducer, AsyncQueue
from towline.queues.store import Item, QueueOptions
from towline.v1.task_pb2 import TaskRef


class Queue:
    """First in, first out, and each item goes to one consumer. `aio` is the same queue."""

    def __init__(self, aio: AsyncQueue) -> None:
        self.aio = aio

    @classmethod
    def in_memory(cls, name: str = "queue", **options: Unpack[QueueOptions]) -> Self:
        return cls(AsyncQueue.in_memory(name, **options))

    @property
    def name(self) -> str:
        return self.aio.name

    def producer(
        self, name: str = "", *, task: TaskRef | None = None, first_sequence: int = 1
    ) -> Producer:
        return Producer(self.aio.producer(name, task=task, first_sequence=first_sequence))

    def consumer(
        self, name: str = "", *, returns: type[V] | None = None, lease: Seconds | None = None
    ) -> Consumer[V]:
        return Consumer(self.aio.consumer(name, returns=returns, lease=lease))

    def dead_letters(self, timeout: float | None = None) -> Queue:
        return Queue(block(self.aio.dead_letters(timeout)))

    put = blocking(AsyncQueue.put)
    put_batch = blocking(AsyncQueue.put_batch)
    close = blocking(AsyncQueue.close)
    reopen = blocking(AsyncQueue.reopen)
    delete = blocking(AsyncQueue.delete)
    info = blocking(AsyncQueue.info)


class Producer:
    """Puts a stream of items, in order and each once, without waiting for each to be stored."""

    def __init__(self, aio: AsyncProducer) -> None:
        self.aio = aio

    put = blocking(AsyncProducer.put)
    flush = blocking(AsyncProducer.flush)
    finish = blocking(AsyncProducer.finish)
    cancel = forwarded(AsyncProducer.cancel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        block(self.aio.__aexit__(kind))


class Consumer(Generic[V]):
    """Gets items, and holds them until it acknowledges them or gives them back."""

    def __init__(self, aio: AsyncConsumer[V]) -> None:
        self.aio = aio

    def get(self, timeout: float | None = None) -> Item[V] | None:
        return block(self.aio.get(timeout))

    def get_batch(self, max_items: int, timeout: float | None = None) -> list[Item[V]]:
        return block(self.aio.get_batch(max_items, timeout))

    ack = blocking(AsyncConsumer.ack)
    flush = blocking(AsyncConsumer.flush)
    give_back = blocking(AsyncConsumer.give_back)
    close = blocking(AsyncConsumer.close)
    cancel = forwarded(AsyncConsumer.cancel)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item[V]:
        if (item := self.get()) is None:
            raise StopIteration
        return item

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Exchange:
    """Acknowledges inputs and puts outputs, all or none, even across a crash."""

    def __init__(self) -> None:
        self.aio = AsyncExchange()

    def ack(self, consumer: Consumer[Any], item: Item[Any]) -> Self:
        self.aio.ack(consumer.aio, item)
        return self

    def put(self, queue: Queue, value: object) -> Self:
        self.aio.put(queue.aio, value)
        return self

    commit = blocking(AsyncExchange.commit)
