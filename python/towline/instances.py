"""Calls on workers that keep state: on one, or on each of a set."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Self, TypedDict, Unpack

from towline._base.limits import check_limit
from towline._base.outcome import GAVE_UP, explain_unsent
from towline._base.values import several
from towline._base.waiting import block, blocking, deadline_after, sleep
from towline._net.link import SHORTEST_PAUSE_SECONDS
from towline._session.futures import AsyncFuture, Future, given_up_on_error
from towline._session.submitter import broadcast_input_bytes
from towline.async_client import AsyncClient
from towline.client import Client
from towline.codec import V
from towline.errors import DeadlineExceededError, FailedPreconditionError, InvalidArgumentError
from towline.options import CallOptions, check_names
from towline.results import Result
from towline.v1 import coordinator_pb2 as pb
from towline.v1.task_pb2 import WorkerRef

_MAX_MEMBERS = 4096
_LONGEST_PAUSE_SECONDS = 0.25  # Between two looks at the list of workers.
_SHORTEST_LOOK_SECONDS = 5.0  # A timeout that has passed still gets one look.
_MAX_NAMES_IN_ERROR = 8


class InstanceQuery(TypedDict, total=False):
    """Which workers make a set: give `names` or `labels`."""

    names: Sequence[str]  # Ranked in this order.
    labels: Mapping[str, str]  # The workers that have all of these, ranked by name.
    count: int  # With `labels`: how many there must be. Default: those that are there.
    timeout: float | None


class AsyncInstance:
    """One run of one worker. Once that is over, calls fail with FAILURE_REASON_STATE_LOST, even if
    a successor has the name. Calls start in the order in which they were made."""

    def __init__(self, client: AsyncClient, ref: WorkerRef) -> None:
        """For the `ref` of an instance that was found before, in any process."""
        self._client = client
        self.ref = ref

    @classmethod
    async def find(cls, client: AsyncClient, name: str, timeout: float | None = None) -> Self:
        """Waits until a worker of this name is connected, and not draining."""
        return cls(client, (await _find(client, {"names": [name], "timeout": timeout}))[0])

    @property
    def name(self) -> str:
        return self.ref.name

    async def call(
        self,
        method: str,
        value: object = None,
        *,
        returns: type[V] | None = None,
        **options: Unpack[CallOptions],
    ) -> V:
        """Calls a method and returns its value, or raises TaskError."""
        options["workers"] = [self.ref]
        return await self._client.launch(method, value, returns=returns, **options)

    async def submit(
        self,
        method: str,
        value: object = None,
        *,
        returns: type[V] | None = None,
        **options: Unpack[CallOptions],
    ) -> AsyncFuture[V]:
        """Calls a method without waiting."""
        options["workers"] = [self.ref]
        return await self._client.submit(None, method, value, returns=returns, **options)


class AsyncInstanceSet:
    """From 1 to 4,096 instances, with ranks from 0 that never change.

    A call on the set is accepted for all members or for none, so all start such calls in the same
    order, from however many clients. A member that is lost has a failure as its result.
    """

    def __init__(self, client: AsyncClient, refs: Iterable[WorkerRef]) -> None:
        self._client = client
        self.refs = list(refs)

    @classmethod
    async def find(cls, client: AsyncClient, **query: Unpack[InstanceQuery]) -> Self:
        """Waits until the members are connected. A TimeoutError says which are missing."""
        return cls(client, await _find(client, query))

    def __len__(self) -> int:
        return len(self.refs)

    def __getitem__(self, rank: int) -> AsyncInstance:
        return AsyncInstance(self._client, self.refs[rank])

    async def broadcast(
        self,
        method: str,
        value: object = None,
        *,
        returns: type[V] | None = None,
        **options: Unpack[CallOptions],
    ) -> list[Result[V]]:
        """Calls a method on every member with one input, and returns the result of each rank."""
        inputs = await self._repeat(value, options.get("timeout"))
        return await self.scatter(method, inputs, returns=returns, **options)

    async def scatter(
        self,
        method: str,
        inputs: Iterable[object],
        *,
        returns: type[V] | None = None,
        **options: Unpack[CallOptions],
    ) -> list[Result[V]]:
        """`broadcast` with an input for each rank. Giving up cancels what is left."""
        deadline = deadline_after(options.get("timeout"))
        futures = await self._submit(method, list(several(inputs)), returns, options)
        with given_up_on_error(futures):
            results = [await future.wait(deadline - time.monotonic()) for future in futures]
        for rank, result in enumerate(results):
            result.index = rank
        return results

    async def submit_broadcast(
        self,
        method: str,
        value: object = None,
        *,
        returns: type[V] | None = None,
        **options: Unpack[CallOptions],
    ) -> list[AsyncFuture[V]]:
        """`broadcast` without waiting: a future for each rank."""
        inputs = await self._repeat(value, options.get("timeout"))
        return await self._submit(method, inputs, returns, options)

    async def _submit(
        self, method: str, inputs: list[object], returns: type[V] | None, options: CallOptions
    ) -> list[AsyncFuture[V]]:
        if len(inputs) != len(self):
            raise InvalidArgumentError(
                f"there are {len(inputs)} inputs for {len(self)} instances; give one for each"
            )
        options["workers"] = self.refs
        return await self._client.submit_many(None, method, inputs, returns=returns, **options)

    async def _repeat(self, value: object, timeout: float | None) -> list[object]:
        """A value that is too large to be copied so often is uploaded once."""
        most = broadcast_input_bytes(len(self))
        try:
            payload = await self._client.backend.prepare(value, deadline_after(timeout), most)
        except GAVE_UP as error:
            explain_unsent(error)
            raise
        return [payload] * len(self)


class Instance:
    """AsyncInstance, blocking."""

    def __init__(self, client: Client, ref: WorkerRef) -> None:
        self.aio = AsyncInstance(client.aio, ref)
        self.ref = ref
        self.name = ref.name

    @classmethod
    def find(cls, client: Client, name: str, timeout: float | None = None) -> Self:
        return cls(client, block(AsyncInstance.find(client.aio, name, timeout)).ref)

    def call(
        self,
        method: str,
        value: object = None,
        *,
        returns: type[V] | None = None,
        **options: Unpack[CallOptions],
    ) -> V:
        return block(self.aio.call(method, value, returns=returns, **options))

    def submit(
        self,
        method: str,
        value: object = None,
        *,
        returns: type[V] | None = None,
        **options: Unpack[CallOptions],
    ) -> Future[V]:
        return Future(block(self.aio.submit(method, value, returns=returns, **options)))


class InstanceSet:
    """AsyncInstanceSet, blocking."""

    def __init__(self, client: Client, refs: Iterable[WorkerRef]) -> None:
        self._client = client
        self.aio = AsyncInstanceSet(client.aio, refs)
        self.refs = self.aio.refs

    @classmethod
    def find(cls, client: Client, **query: Unpack[InstanceQuery]) -> Self:
        return cls(client, block(_find(client.aio, query)))

    def __len__(self) -> int:
        return len(self.refs)

    def __getitem__(self, rank: int) -> Instance:
        return Instance(self._client, self.refs[rank])

    broadcast = blocking(AsyncInstanceSet.broadcast)
    scatter = blocking(AsyncInstanceSet.scatter)

    def submit_broadcast(
        self,
        method: str,
        value: object = None,
        *,
        returns: type[V] | None = None,
        **options: Unpack[CallOptions],
    ) -> list[Future[V]]:
        call = self.aio.submit_broadcast(method, value, returns=returns, **options)
        return [Future(future) for future in block(call)]


async def _find(client: AsyncClient, query: InstanceQuery) -> list[WorkerRef]:
    check_names(query, InstanceQuery.__annotations__)
    names, labels = several(query.get("names", ())), query.get("labels", {})
    count = query.get("count", 0)
    if bool(names) == bool(labels):
        raise InvalidArgumentError("a set of instances needs either names or labels")
    if names and count not in (0, len(names)):
        raise InvalidArgumentError(f"there are {len(names)} names for a count of {count}")
    if len(set(names)) < len(names):
        raise InvalidArgumentError("a worker is named twice")
    check_limit("a set of instances", max(len(names), count), _MAX_MEMBERS, "workers")
    deadline, pause = deadline_after(query.get("timeout")), SHORTEST_PAUSE_SECONDS
    while True:
        look_seconds = max(deadline - time.monotonic(), _SHORTEST_LOOK_SECONDS)
        workers = await client.list_workers(timeout=look_seconds)
        found = _by_name(workers, names) if names else _by_label(workers, labels, count)
        if isinstance(found, list):
            return [WorkerRef(name=w.name, incarnation=w.incarnation) for w in found]
        left = deadline - time.monotonic()
        if left <= 0:
            raise DeadlineExceededError(f"the timeout passed while waiting for {found}")
        await sleep(min(pause, left))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _takes_calls(worker: pb.WorkerInfo) -> bool:
    """One that is disconnected may be dead, and its successor about to come."""
    return worker.state in (pb.WORKER_STATE_ACTIVE, pb.WORKER_STATE_PAUSED)


def _list_names(names: list[str]) -> str:
    others = len(names) - _MAX_NAMES_IN_ERROR
    shown = ", ".join(f"`{name}`" for name in names[:_MAX_NAMES_IN_ERROR])
    return f"{shown} and {others} more" if others > 0 else shown


def _by_name(workers: list[pb.WorkerInfo], names: Sequence[str]) -> list[pb.WorkerInfo] | str:
    """The members, or else what is missing."""
    present = {worker.name: worker for worker in workers if _takes_calls(worker)}
    absent = [name for name in names if name not in present]
    return f"{_list_names(absent)} to connect" if absent else [present[name] for name in names]


def _by_label(
    workers: list[pb.WorkerInfo], labels: Mapping[str, str], count: int
) -> list[pb.WorkerInfo] | str:
    matches = [w for w in workers if all(w.labels.get(k) == v for k, v in labels.items())]
    members = sorted(filter(_takes_calls, matches), key=lambda worker: worker.name)
    away = [worker.name for worker in matches if worker.state == pb.WORKER_STATE_DISCONNECTED]
    wanted = ",".join(f"{key}={value}" for key, value in labels.items())
    if len(members) > (most := count or _MAX_MEMBERS):
        raise FailedPreconditionError(
            f"{len(members)} workers have {wanted}, which is more than {most}; "
            "name the members, or add a label"
        )
    if len(members) < (least := count or 1):
        return f"workers with {wanted}: {len(members)} of {least} are connected"
    return f"{_list_names(away)} to connect again" if away and not count else members
