"""The blocking client. docs/python.md is its manual, and AsyncClient documents each call."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self, Unpack

from towline._base.waiting import block, blocking, forwarded
from towline._session.futures import Future
from towline.async_client import AsyncClient
from towline.blobs import Blobs
from towline.codec import V
from towline.events import Subscription
from towline.options import (
    BlockHook,
    CallOptions,
    ClientOptions,
    Group,
    RunOptions,
    SubmitOptions,
    SubscribeOptions,
)
from towline.queues import Queue, QueueOptions
from towline.v1.task_pb2 import TaskRef


class Client:
    """A connection to the coordinator at `address`, or else at $TOWLINE_ADDRESS or 127.0.0.1:7420.

    It has the calls of AsyncClient, and `aio` is that client on the same connection. Thread-safe.
    Ctrl-C interrupts every wait.
    """

    def __init__(self, address: str | None = None, **options: Unpack[ClientOptions]) -> None:
        """Raises at once if nobody listens, or the token is refused."""
        self.aio = block(AsyncClient(address, **options).__aenter__())

    @classmethod
    def over(cls, aio: AsyncClient) -> Self:
        """The blocking form of a client."""
        client = object.__new__(cls)
        client.aio = aio
        return client

    def for_task(self, task: TaskRef, on_block: BlockHook | None = None) -> Self:
        return self.over(self.aio.for_task(task, on_block))

    @property
    def groups(self) -> list[str]:
        return self.aio.groups

    @property
    def publisher_id(self) -> str:
        return self.aio.publisher_id

    @property
    def blobs(self) -> Blobs:
        return Blobs(self.aio.blobs)

    def launch(
        self,
        handler: str,
        value: object = None,
        *,
        returns: type[V] | None = None,
        **options: Unpack[CallOptions],
    ) -> V:
        """Runs one task and returns its value, or raises TaskError. Giving up cancels the task."""
        return block(self.aio.launch(handler, value, returns=returns, **options))

    map = blocking(AsyncClient.map)
    imap = forwarded(AsyncClient.imap)
    enqueue = blocking(AsyncClient.enqueue)
    results = forwarded(AsyncClient.results)
    wait_all = blocking(AsyncClient.wait_all)
    wait_groups = blocking(AsyncClient.wait_groups)
    drain = blocking(AsyncClient.drain)
    get_group = blocking(AsyncClient.get_group)
    get_tasks = blocking(AsyncClient.get_tasks)
    cancel = blocking(AsyncClient.cancel)
    retry = blocking(AsyncClient.retry)
    release = blocking(AsyncClient.release)
    list_groups = blocking(AsyncClient.list_groups)
    list_workers = blocking(AsyncClient.list_workers)
    drain_worker = blocking(AsyncClient.drain_worker)
    publish = blocking(AsyncClient.publish)
    flush = blocking(AsyncClient.flush)
    configure_topic = blocking(AsyncClient.configure_topic)
    delete_topic = blocking(AsyncClient.delete_topic)
    list_topics = blocking(AsyncClient.list_topics)
    list_queues = blocking(AsyncClient.list_queues)
    close = blocking(AsyncClient.close)
    interrupt = forwarded(AsyncClient.interrupt)

    # These return what has a blocking form of its own.

    def submit(
        self,
        group: Group | None,
        handler: str,
        value: object = None,
        *,
        returns: type[V] | None = None,
        key: bytes | str | None = None,
        timeout: float | None = None,
        **options: Unpack[SubmitOptions],
    ) -> Future[V]:
        """Adds a task to a group, without waiting for the coordinator. See AsyncClient.submit."""
        call = self.aio.submit(
            group, handler, value, returns=returns, key=key, timeout=timeout, **options
        )
        return Future(block(call))

    def submit_many(
        self,
        group: Group | None,
        handler: str,
        inputs: Iterable[object],
        *,
        returns: type[V] | None = None,
        **options: Unpack[RunOptions],
    ) -> list[Future[V]]:
        """`submit` for each input. See AsyncClient.submit_many."""
        futures = block(self.aio.submit_many(group, handler, inputs, returns=returns, **options))
        return [Future(future) for future in futures]

    def subscribe(
        self, *globs: str, returns: type[V] | None = None, **options: Unpack[SubscribeOptions]
    ) -> Subscription[V]:
        """Listens to the topics that match any glob. See AsyncClient.subscribe."""
        return Subscription(block(self.aio.subscribe(*globs, returns=returns, **options)))

    def open_queue(self, name: str, **options: Unpack[QueueOptions]) -> Queue:
        """Creates a queue if there is none. If there is, the options are ignored."""
        return Queue(block(self.aio.open_queue(name, **options)))

    def attach_queue(self, name: str) -> Queue:
        """A queue that should exist. If it does not, its calls raise NotFoundError."""
        return Queue(self.aio.attach_queue(name))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        block(self.aio.__aexit__(kind))
