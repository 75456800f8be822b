"""Items that workers produce ahead of their consumer, within a bound."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, Protocol, Self, Unpack, cast

from towline import _limits as limits
from towline._backend import Backend, random_id
from towline._lane import UNNAMED
from towline._map import several
from towline._waiting import NEVER, Signal, block, blocking, deadline_after
from towline.async_client import AsyncClient
from towline.client import Client
from towline.codec import Packet, V, reader
from towline.errors import (
    ClosedError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    TowlineError,
)
from towline.futures import AsyncFuture, FutureTracker
from towline.options import Recipe, SubmitOptions, TaskOptions, check_names, make_recipe
from towline.queues import AsyncConsumer, AsyncQueue, Item
from towline.results import Result
from towline.v1 import coordinator_pb2 as pb
from towline.v1 import queue_pb2, task_pb2

_MAX_WORKERS = 16384
_MAX_QUEUE_SIZE = 1 << 24

# How long the queue outlives a client that has vanished, on top of the client's patience.
_QUEUE_KEEP_SECONDS = 60
_LONGEST_QUEUE_KEEP_SECONDS = 24 * 3600


class StartOptions(TaskOptions, total=False):
    """For the producers' tasks."""

    # A generator yields the same items in every attempt. Then one whose worker is lost runs again,
    # and no item comes twice. Otherwise it ends with an error.
    deterministic: bool

    shared: object
    durable: bool | None  # It holds for the items too.
    max_queue_bytes: int  # The producers also pause while this much waits. Default: 64 MiB.


class _Bounds(NamedTuple):
    workers: int | None
    items: int
    size: int


class _Production(Protocol[V]):
    """The producers of one start."""

    async def take(self, timeout: float | None) -> Result[V] | None: ...

    async def is_running(self) -> bool: ...

    def cancel(self) -> None: ...


class _Generators(Generic[V]):
    """Generators, and a queue on the coordinator that is theirs alone."""

    def __init__(self, queue: AsyncQueue, backend: Backend, read: Callable[[Packet], V]) -> None:
        self._queue = queue
        self._backend = backend
        self._read = read
        self._tracker = FutureTracker(backend, None, Signal())
        self._consumer: AsyncConsumer[bytes] | None = None
        self._items: collections.deque[Item[bytes]] = collections.deque()
        self._max_batch = 1
        self._taken = 0
        self._ended = False
        with backend.lock:
            backend.finalizers[self] = self.cancel

    async def start(self, recipe: Recipe, inputs: list[object], max_batch: int) -> None:
        self._consumer, self._max_batch = self._queue.consumer(), max_batch
        payloads = await self._backend.prepare_all(inputs, NEVER)
        with self._backend.lock:
            futures = self._tracker.submit(recipe, payloads, UNNAMED, self._read)
        for future in futures:
            await future.accepted()

    async def take(self, timeout: float | None) -> Result[V] | None:
        assert self._consumer is not None
        if not self._items and not self._ended:
            try:
                items = await self._consumer.get_batch(self._max_batch, timeout)
            except NotFoundError:
                self._ended = True
                raise
            self._items += items
            self._ended = not items
            await self._consumer.ack(*items)  # Nobody else could take them over.
        if not self._items:
            return None
        item = self._items.popleft()
        message = task_pb2.Result(failure=item.failure)
        self._taken += 1
        return Result(message, 0, 0, self._taken - 1, self._read, item.packet)

    async def is_running(self) -> bool:
        assert self._consumer is not None
        if self._items or self._ended:
            return bool(self._items)
        try:
            await self._consumer.flush()  # So that what was taken counts as gone.
            info = await self._queue.info()
        except NotFoundError:
            return True  # `take` has an error to tell.
        return not info.closed or info.waiting + info.leased + len(self._items) > 0

    def cancel(self) -> None:
        with self._backend.lock:
            self._backend.finalizers.pop(self, None)
            if self._consumer:
                self._consumer.cancel()
            self._tracker.close()
            request = queue_pb2.DeleteQueueRequest(queue=self._queue.name)
            self._backend.session.post(pb.Call(delete_queue=request))


class _Indices(Generic[V]):
    """A task for each index. The next starts as soon as one ends, even while nobody takes."""

    def __init__(
        self,
        backend: Backend,
        recipe: Recipe,
        count: int,
        bounds: _Bounds,
        read: Callable[[Packet], V],
    ) -> None:
        self._recipe = recipe
        self._count = count
        self._workers = bounds.workers or 1
        self._bounds = bounds
        self._read = read
        self._tracker = FutureTracker(backend, None, Signal(), self._on_settled)
        self._ahead: collections.deque[AsyncFuture[V]] = collections.deque()
        self._started = self._running = self._size = 0
        self._broken = False

    async def start(self) -> None:
        with self._tracker.lock:
            self._top_up()
        if self._ahead:
            await self._ahead[0].accepted()

    async def take(self, timeout: float | None) -> Result[V] | None:
        if not self._ahead:
            if self._started < self._count and not self._broken:
                raise ClosedError("the client was closed")
            return None
        try:
            result = await self._ahead[0].wait(timeout)
        except TowlineError:
            if self._ahead and self._ahead[0].done() and self._broken:
                self._ahead.clear()
            raise
        with self._tracker.lock:
            result.index = self._started - len(self._ahead)
            self._ahead.popleft()
            self._size -= result.packet.ByteSize()
            self._top_up()
        return result

    async def is_running(self) -> bool:
        with self._tracker.lock:
            return bool(self._ahead)

    def cancel(self) -> None:
        self._tracker.close()

    def _on_settled(self, outcome: Result[Any] | TowlineError) -> None:
        self._running -= 1
        if isinstance(outcome, TowlineError):
            self._broken = True
        else:
            self._size += outcome.packet.ByteSize()
            self._top_up()

    def _top_up(self) -> None:
        if self._broken or self._tracker.closed or self._tracker.backend.closing:
            return
        if self._size >= self._bounds.size:
            return
        more = min(
            self._count - self._started,
            self._workers - self._running,
            self._bounds.items + self._workers - len(self._ahead),
        )
        if more > 0:
            indices: list[Any] = [b"%d" % n for n in range(self._started, self._started + more)]
            self._started += more
            self._running += more
            self._ahead += self._tracker.submit(self._recipe, indices, UNNAMED, self._read)


@contextlib.contextmanager
def _undone_on_error(production: _Production[V]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        production.cancel()
        raise


class AsyncEnqueuer(Generic[V]):
    """Runs the generator `handler` once for each input, all into one bounded queue. The items of
    each come in its order. One that ends or fails stops only itself.

    Thread-safe, but one thread or task at a time may get. Leaving its `with` block stops it.
    """

    def __init__(
        self,
        client: AsyncClient,
        handler: str,
        inputs: Iterable[object] = (None,),
        *,
        returns: type[V] | None = None,
    ) -> None:
        self._client = client
        self._handler = handler
        self._inputs = list(several(inputs))
        self._read: Callable[[Packet], V] = reader(returns or bytes)
        self._started = threading.Lock()  # Held from `start` to `stop`.
        self._production: _Production[V] | None = None

    async def start(
        self, workers: int | None = None, max_queue_size: int = 16, **options: Unpack[StartOptions]
    ) -> None:
        """Starts the producers, which pause while `max_queue_size` items wait. `workers`, if given,
        must be the number of inputs. After an error nothing is left of them."""
        check_names(options, StartOptions.__annotations__)
        bounds = _Bounds(workers, max_queue_size, options.pop("max_queue_bytes", 64 * limits.MIB))
        if workers is not None and not 1 <= workers <= _MAX_WORKERS:
            raise InvalidArgumentError(f"workers must be from 1 to {_MAX_WORKERS}")
        if not 1 <= max_queue_size <= _MAX_QUEUE_SIZE or bounds.size < 1:
            raise InvalidArgumentError(
                f"max_queue_size must be from 1 to {_MAX_QUEUE_SIZE}, and max_queue_bytes 1 or more"
            )
        if not self._started.acquire(blocking=False):
            raise FailedPreconditionError("the enqueuer is started already; stop it first")
        try:
            self._production = await self._launch(bounds, cast(SubmitOptions, options))
        except BaseException:
            self._started.release()
            raise

    async def get(self, timeout: float | None = None) -> Result[V] | None:
        """The next item, or None after the last. A producer's failure is an item, whose `value`
        raises. It can be called again after a TimeoutError."""
        if (production := self._production) is None:
            raise FailedPreconditionError("the enqueuer is not started")
        try:
            return await production.take(timeout)
        except TowlineError:
            if self._production is not production:
                raise ClosedError("the enqueuer was stopped") from None
            raise

    async def is_running(self) -> bool:
        """Whether a producer lives, or `get` has an item or an error left."""
        return (production := self._production) is not None and await production.is_running()

    async def stop(self, timeout: float | None = 10.0) -> None:
        """Cancels the producers, which frees their slots, and drops the unread items. A blocked
        `get` raises ClosedError. It waits for the coordinator, never for a producer, and whatever
        it raises the enqueuer can be started again. Does nothing unless it was started."""
        with self._client.backend.lock:
            production, self._production = self._production, None
        if production is not None:
            production.cancel()
            self._started.release()
            await self._confirm(timeout)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result[V]:
        if (item := await self.get()) is None:
            raise StopAsyncIteration
        return item

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def _launch(self, bounds: _Bounds, options: SubmitOptions) -> _Production[V]:
        count, backend = len(self._inputs), self._client.backend
        if not 1 <= count <= _MAX_WORKERS:
            raise InvalidArgumentError(f"an enqueuer needs 1 to {_MAX_WORKERS} inputs, not {count}")
        if bounds.workers not in (None, count):
            raise InvalidArgumentError(
                f"there are {bounds.workers} workers for {count} generators; "
                "give one input for each worker"
            )
        name = options["yield_to"] = f"enqueuer/{random_id()}"
        recipe = await make_recipe(backend, self._handler, options)
        generators = _Generators(self._client.attach_queue(name), backend, self._read)
        with _undone_on_error(generators):
            await self._client.open_queue(
                name,
                max_items=bounds.items,
                max_bytes=bounds.size,
                writers=count,
                durable=recipe.durable,
                keep=min(
                    _QUEUE_KEEP_SECONDS + backend.session.patience, _LONGEST_QUEUE_KEEP_SECONDS
                ),
            )
            await generators.start(recipe, self._inputs, bounds.items)
        return generators

    async def _confirm(self, timeout: float | None) -> None:
        """Calls take effect in order, so the answer to any shows that the earlier ones have."""
        with contextlib.suppress(ClosedError):
            probe = pb.Call(list_workers=pb.ListWorkersRequest(page_size=1))
            await self._client.backend.invoke(probe, deadline_after(timeout))


class AsyncOrderedEnqueuer(AsyncEnqueuer[V]):
    """Delivers the items of an indexed source in the order of their indices, however many `workers`
    make them (1 by default). `handler` is a plain one, from an index to its item. It is called for
    0 to `count` - 1, and a failure takes the place of its item."""

    def __init__(
        self, client: AsyncClient, handler: str, count: int, *, returns: type[V] | None = None
    ) -> None:
        super().__init__(client, handler, returns=returns)
        self._count = count

    async def _launch(self, bounds: _Bounds, options: SubmitOptions) -> _Production[V]:
        backend = self._client.backend
        recipe = await make_recipe(backend, self._handler, options)
        indices = _Indices(backend, recipe, self._count, bounds, self._read)
        with _undone_on_error(indices):
            await indices.start()
        return indices


class Enqueuer(Generic[V]):
    """AsyncEnqueuer, blocking."""

    def __init__(
        self,
        client: Client,
        handler: str,
        inputs: Iterable[object] = (None,),
        *,
        returns: type[V] | None = None,
    ) -> None:
        self.aio = AsyncEnqueuer(client.aio, handler, inputs, returns=returns)

    start = blocking(AsyncEnqueuer.start)
    is_running = blocking(AsyncEnqueuer.is_running)
    stop = blocking(AsyncEnqueuer.stop)

    def get(self, timeout: float | None = None) -> Result[V] | None:
        return block(self.aio.get(timeout))

    def __iter__(self) -> Iterator[Result[V]]:
        return iter(self.get, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class OrderedEnqueuer(Enqueuer[V]):
    """AsyncOrderedEnqueuer, blocking."""

    def __init__(
        self, client: Client, handler: str, count: int, *, returns: type[V] | None = None
    ) -> None:
        self.aio = AsyncOrderedEnqueuer(client.aio, handler, count, returns=returns)
