"""The handle of an actor. A process that only passes one on needs no more than this module."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol, Self

from towline.executor import wire
from towline.executor.child import call
from towline.executor.options import CallOptions
from towline.executor.pickling.receiver import Keepsake


class Address(NamedTuple):
    """All that it takes to call an actor. `group_id` and `place` are those of its life."""

    tenant: int
    group_id: int
    place: int
    title: str
    methods: frozenset[str]
    overlaps: bool
    options: CallOptions

    def pin(self) -> bytes:
        """The fields of a SubmitRequest that send its tasks to the actor."""
        return _pin(self.group_id, self.place)


class Caller(Protocol):
    def call(self, handle: ActorHandle, name: str, args: Any, kwargs: Any) -> Future[Any]: ...


# What makes the calls of each Executor in this process, by its tenant.
callers: weakref.WeakValueDictionary[int, Caller] = weakref.WeakValueDictionary()


class Company:
    """Actors that end together, when nothing has a handle of any of them.

    Only an actor's maker counts its handles. Whoever is given two can pass one to the other
    unnoticed, so those join one company. A company that has been merged keeps the larger one.
    """

    def __init__(self) -> None:
        self.keepers: list[Keeper] = []
        self._merged: Company | None = None

    def whole(self) -> Company:
        company = self
        while company._merged:
            company = company._merged
        return company

    def merge(self, other: Company) -> None:
        small, large = sorted((self.whole(), other.whole()), key=lambda each: len(each.keepers))
        if small is not large:
            for keeper in small.keepers:
                keeper.company = weakref.ref(large)
            large.keepers += small.keepers
            small.keepers, small._merged = [], large


class Keeper:
    """Keeps an actor that this process has made, which ends when this is garbage.

    Attributes:
        given: The actors whose handles it has been given.
        share: Hears when a handle leaves this process, and gets it if it cannot be counted there.
    """

    def __init__(
        self, address: Address, company: Company, share: Callable[[ActorHandle | None], None]
    ) -> None:
        self.company = weakref.ref(company)
        self.given: Company | None = None
        self.share = share
        company.keepers.append(self)
        _keepers[address.group_id, address.place] = self


_keepers: weakref.WeakValueDictionary[tuple[int, int], Keeper] = weakref.WeakValueDictionary()


class ActorHandle(Keepsake):
    """What `Executor.actor` returns. It has the actor's methods, which return Futures.

    It can be passed to the Executor's calls and actors, and be returned by them.
    """

    __slots__ = ("__weakref__", "_towline_address", "_towline_company", "_towline_keeper")

    def __init__(self, address: Address) -> None:
        self._towline_address = address
        self._towline_keeper = keeper = _keepers.get((address.group_id, address.place))
        self._towline_company = keeper.company() if keeper else None

    def __getattr__(self, name: str) -> Callable[..., Future[Any]]:
        address = self._towline_address
        if name not in address.methods:
            raise AttributeError(f"the actor {address.title} has no method {name!r}")
        return functools.partial(_call_method, self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        if "__call__" not in self._towline_address.methods:
            raise TypeError(f"the actor {self._towline_address.title} is not callable")
        return _call_method(self, "__call__", *args, **kwargs)

    def __dir__(self) -> list[str]:
        return sorted(self._towline_address.methods)

    def __eq__(self, other: object) -> bool:
        return type(other) is ActorHandle and _name_of(other) == _name_of(self)

    def __hash__(self) -> int:
        return hash(_name_of(self))

    def __repr__(self) -> str:
        address = self._towline_address
        return f"<towline.ActorHandle of {address.title}, task {address.group_id}:{address.place}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        if keeper := self._towline_keeper:
            keeper.share(self)
        return ActorHandle, (self._towline_address,)

    def _reduce_for_task(self) -> tuple[object, ...]:
        if keeper := self._towline_keeper:
            keeper.share(None)
        return ActorHandle, (self._towline_address,)


@functools.lru_cache(maxsize=4096)
def _pin(group_id: int, index: int) -> bytes:
    from towline.v1 import coordinator_pb2 as pb

    request = pb.SubmitRequest()
    ref = request.workers.add(name=f"{wire.ACTOR_PREFIX}{group_id}-{index}", incarnation=1)
    ref.host.group_id, ref.host.index = group_id, index
    return request.SerializeToString()


def among(things: Iterable[Keepsake]) -> tuple[ActorHandle, ...]:
    return tuple(thing for thing in things if type(thing) is ActorHandle)


def acquaint(given: Iterable[ActorHandle], taker: Keeper | None = None) -> None:
    """Notes that one call, or that actor, has got these."""
    companies = [
        handle._towline_company
        for handle in given
        if handle._towline_company and handle._towline_keeper is not taker
    ]
    if taker and companies:
        taker.given = taker.given or companies[0]
        companies.append(taker.given)
    for company in companies[1:]:
        companies[0].merge(company)


def _name_of(handle: ActorHandle) -> tuple[int, int]:
    return handle._towline_address.group_id, handle._towline_address.place


def _call_method(handle: ActorHandle, name: str, /, *args: Any, **kwargs: Any) -> Future[Any]:
    address = handle._towline_address
    if call.surroundings and call.surroundings.context.tenant == address.tenant:
        call.surroundings.start_calls()
    if (caller := callers.get(address.tenant)) is None:
        raise RuntimeError(
            f"the actor {address.title} belongs to another program, or its Executor has ended"
        )
    return caller.call(handle, name, args, kwargs)
