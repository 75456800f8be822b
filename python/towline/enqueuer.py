"""Items that workers produce ahead of their consumer, within a bound."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, Self, Unpack, cast

from towline._base import limits
from towline._base.values import random_id, several
from towline._base.waiting import block, blocking, deadline_after
from towline._session.productions import Bounds, Generators, Indices, Production
from towline._session.recipe import make_recipe
from towline.async_client import AsyncClient
from towline.client import Client
from towline.codec import Packet, V, reader
from towline.errors import (
    ClosedError,
    FailedPreconditionError,
    InvalidArgumentError,
    TowlineError,
)
from towline.options import SubmitOptions, TaskOptions, check_names
from towline.results import Result

_MAX_WORKERS = 16384
_MAX_QUEUE_SIZE = 1 << 24


class StartOptions(TaskOptions, total=False):
    """For the producers' tasks."""

    # A generator yields the same items in every attempt. Then one whose worker is lost runs again,
    # and no item comes twice. Otherwise it ends with an error.
    deterministic: bool

    shared: object
    durable: bool | None  # It holds for the items too.
    max_queue_bytes: int  # The producers also pause while this much waits. Default: 64 MiB.


@contextlib.contextmanager
def _undone_on_error(production: Production[V]) -> Iterator[None]:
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
        self._stopping = threading.Lock()
        self._production: Production[V] | None = None

    async def start(
        self, workers: int | None = None, max_queue_size: int = 16, **options: Unpack[StartOptions]
    ) -> None:
        """Starts the producers, which pause while `max_queue_size` items wait. `workers`, if given,
        must be the number of inputs. After an error nothing is left of them."""
        check_names(options, StartOptions.__annotations__)
        bounds = Bounds(workers, max_queue_size, options.pop("max_queue_bytes", 64 * limits.MIB))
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
        with self._stopping:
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

    async def _launch(self, bounds: Bounds, options: SubmitOptions) -> Production[V]:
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
        generators = Generators(self._client.attach_queue(name), backend, self._read)
        with _undone_on_error(generators):
            await self._client.open_queue(
                name,
                max_items=bounds.items,
                max_bytes=bounds.size,
                writers=count,
                durable=recipe.durable,
                keep=backend.orphan_seconds,
            )
            await generators.start(recipe, self._inputs, bounds.items)
        return generators

    async def _confirm(self, timeout: float | None) -> None:
        with contextlib.suppress(ClosedError):
            await self._client.backend.probe(deadline_after(timeout))


class AsyncOrderedEnqueuer(AsyncEnqueuer[V]):
    """Delivers the items of an indexed source in the order of their indices, however many `workers`
    make them (1 by default). `handler` is a plain one, from an index to its item. It is called for
    0 to `count` - 1, and a failure takes the place of its item."""

    def __init__(
        self, client: AsyncClient, handler: str, count: int, *, returns: type[V] | None = None
    ) -> None:
        super().__init__(client, handler, returns=returns)
        self._count = count

    async def _launch(self, bounds: Bounds, options: SubmitOptions) -> Production[V]:
        backend = self._client.backend
        recipe = await make_recipe(backend, self._handler, options)
        indices = Indices(backend, recipe, self._count, bounds, self._read)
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
