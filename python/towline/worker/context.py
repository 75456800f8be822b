"""What a handler knows about its task, and can do from inside it."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Unpack

from towline._base.waiting import Signal, block, blocking, deadline_after, until
from towline._session.futures import AsyncFuture, Future
from towline.async_client import AsyncClient
from towline.client import Client
from towline.codec import Packet, V, reader, to_packet
from towline.options import SubmitOptions
from towline.results import Result
from towline.v1 import task_pb2, worker_pb2
from towline.v1.packet_pb2 import BlobRef
from towline.worker.gpus import Share
from towline.worker.tasks import Task

# How many shared packets that came as blobs are kept.
_CACHED_SHARED_PACKETS = 2


class Services:
    """What the attempts of one worker share. Thread-safe."""

    def __init__(self, name: str, client: AsyncClient, gpus: Share) -> None:
        self.name = name
        self.gpus = gpus
        self.client = client
        self.blobs = client.blobs
        self.blobs.use_cache()
        self.lock = threading.RLock()
        self._shared: dict[bytes, bytes] = {}  # By digest, the latest last.
        self._loading: set[bytes] = set()
        self._loaded = Signal()

    async def shared_data(self, blob: BlobRef) -> bytes:
        """Downloads a blob once, however many attempts want it."""
        digest = blob.sha256

        def claim() -> bool:
            with self.lock:
                free = digest not in self._loading
                self._loading.add(digest)
                return free

        await until(claim, [self._loaded])
        try:
            with self.lock:
                data = self._shared.pop(digest, None)
            data = data or await self.blobs.get(blob)
            with self.lock:
                self._shared[digest] = data
                while len(self._shared) > _CACHED_SHARED_PACKETS:
                    del self._shared[next(iter(self._shared))]
            return data
        finally:
            self._loading.discard(digest)
            self._loaded.notify()


class _Facts:
    """What can be told without waiting."""

    aio: AsyncTaskContext

    @property
    def _claim(self) -> worker_pb2.Claim:
        return self.aio._delivery.origins.claim(self.aio._attempt_id)

    @property
    def task(self) -> task_pb2.TaskRef:
        """The same in every attempt, so it suits making side effects repeatable."""
        return task_pb2.TaskRef(group_id=self.aio._delivery.group_id, index=self.index)

    @property
    def index(self) -> int:
        return self._claim.index

    @property
    def attempt(self) -> int:
        """From 1, and from 1 again in each generation that `retry` begins."""
        return self._claim.earlier_attempts + 1

    @property
    def generation(self) -> int:
        return self._claim.generation

    @property
    def worker(self) -> str:
        """The name of this worker."""
        return self.aio._services.name

    @property
    def resources(self) -> Mapping[str, int]:
        """The units of the worker's resources that this task holds."""
        return dict(self.aio._delivery.batch.resources)

    @property
    def input(self) -> Packet:
        """The input as it came, with its type and metadata."""
        return self.aio._input

    @property
    def cancelled(self) -> bool:
        """Whether to return now: the task was cancelled, has timed out, or has outlasted a drain.

        Whatever the handler returns then, the attempt does not count as a success.
        """
        return self.aio._stopped

    def shared(self, returns: type[V] | None = None) -> V:
        """The packet that all tasks of the call were given, as bytes by default."""
        packet = self.aio._shared
        value: V = reader(returns or bytes)(Packet() if packet is None else packet)
        return value


class AsyncTaskContext(_Facts):
    """For an `async def` handler. It is valid until the handler returns.

    `launch`, `map` and `submit` are the client's, for children of this task: a later attempt finds
    them again, and they are cancelled when this task ends. While the task waits for a result, an
    event or an item through `client`, it gives up its slot.
    """

    def __init__(
        self,
        task: Task,
        services: Services,
        park: Callable[[], None],
        unpark: Callable[[], Awaitable[None]],
    ) -> None:
        self._attempt_id, self._delivery, payload = task
        self._input = to_packet(payload)
        self._shared = self._delivery.shared
        self._services = services
        self._park = park
        self._unpark = unpark
        self._client: AsyncClient | None = None
        self._stopped = self._closed = self._has_waited = False
        self._stopping = Signal()
        self._waits = 0

    @property
    def aio(self) -> AsyncTaskContext:  # type: ignore[override]
        return self

    @property
    def client(self) -> AsyncClient:
        """A client for this attempt. Its waits raise ClosedError once the task is `cancelled`."""
        with self._services.lock:
            if self._client is None:
                self._client = self._services.client.for_task(self.task, self._on_block)
                if self._stopped or self._closed:
                    self._client.interrupt()
            return self._client

    async def launch(
        self,
        /,
        handler: str,
        value: object = None,
        *,
        returns: type[V] | None = None,
        timeout: float | None = None,
        **options: Unpack[SubmitOptions],
    ) -> V:
        """Runs a child, and returns its value or raises TaskError."""
        return await self.client.launch(handler, value, returns=returns, timeout=timeout, **options)

    async def map(
        self,
        /,
        handler: str,
        *inputs: Iterable[object],
        returns: type[V] | None = None,
        timeout: float | None = None,
        **options: Unpack[SubmitOptions],
    ) -> list[Result[V]]:
        """Runs a child for each input, and returns their results in order."""
        return await self.client.map(handler, *inputs, returns=returns, timeout=timeout, **options)

    async def submit(
        self,
        handler: str,
        value: object = None,
        *,
        returns: type[V] | None = None,
        key: bytes | str | None = None,
        **options: Unpack[SubmitOptions],
    ) -> AsyncFuture[V]:
        """Starts a child. A later attempt finds it by its `key`, or else by its place in order."""
        return await self.client.submit(None, handler, value, returns=returns, key=key, **options)

    async def publish(self, topic: str, value: object = None) -> None:
        """The event is durable before the task's result. Each attempt publishes anew."""
        await self.client.publish(topic, value)

    async def dependencies(self, returns: type[V] | None = None) -> list[V]:
        """The outputs of the tasks that this one depends on, in the order given."""
        client, read = self._services.client, reader(returns or bytes)
        dependencies = self._delivery.batch.dependencies
        missing: dict[int, list[int]] = {}
        for dependency in dependencies:
            if not dependency.HasField("output"):
                missing.setdefault(dependency.task.group_id, []).append(dependency.task.index)
        fetched = {
            (group_id, result.index): result.packet
            for group_id, indices in missing.items()
            for result in await client.wait_all(group_id, indices=sorted(set(indices)))
        }
        packets = (fetched.get((d.task.group_id, d.task.index), d.output) for d in dependencies)
        return [read(await client.blobs.inflate(packet)) for packet in packets]

    async def wait_for_cancellation(self, timeout: float | None = None) -> bool:
        """Sleeps until `cancelled`, which it returns, or for `timeout`. The task keeps its slot."""
        return bool(await until(lambda: self._stopped, [self._stopping], deadline_after(timeout)))

    # The rest is for the worker.

    def _on_block(self, blocked: bool) -> Awaitable[None] | None:
        with self._services.lock:
            self._waits += 1 if blocked else -1
            self._has_waited = True
            waits = self._waits
        if blocked and waits == 1:
            self._park()
        return None if waits else self._unpark()

    async def _load_shared(self) -> None:
        if (shared := self._shared) is not None and shared.HasField("blob"):
            self._shared = Packet()
            self._shared.CopyFrom(shared)
            self._shared.ClearField("blob")
            self._shared.data = await self._services.shared_data(shared.blob)

    def _stop(self) -> None:
        self._stopped = True
        self._stopping.notify()
        self._close()

    async def _settle(self) -> None:
        """Waits until what the handler has submitted and published is accepted."""
        if self._client and not self._stopped:
            await self._client.close()

    def _close(self) -> None:
        with self._services.lock:
            self._closed = True
            if self._client:
                self._client.interrupt()


class TaskContext(_Facts):
    """AsyncTaskContext, blocking: for a plain handler."""

    def __init__(self, aio: AsyncTaskContext) -> None:
        self.aio = aio

    @property
    def client(self) -> Client:
        return Client.over(self.aio.client)

    def submit(
        self,
        handler: str,
        value: object = None,
        *,
        returns: type[V] | None = None,
        key: bytes | str | None = None,
        **options: Unpack[SubmitOptions],
    ) -> Future[V]:
        return self.client.submit(None, handler, value, returns=returns, key=key, **options)

    def dependencies(self, returns: type[V] | None = None) -> list[V]:
        """The outputs of the tasks that this one depends on, in the order given."""
        return block(self.aio.dependencies(returns))

    launch = blocking(AsyncTaskContext.launch)
    map = blocking(AsyncTaskContext.map)
    publish = blocking(AsyncTaskContext.publish)
    wait_for_cancellation = blocking(AsyncTaskContext.wait_for_cancellation)
