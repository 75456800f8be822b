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
    """All that it takes to call an actor. `group_id` and `index` are those of its life."""

    tenant: int
    group_id: int
    index: int
    title: str
    methods: frozenset[str]
    options: CallOptions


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
        self.lives: list[Life] = []
        self._merged: Company | None = None

    def whole(self) -> Company:
        company = self
        while company._merged:
            company = company._merged
        return company

    def merge(self, other: Company) -> None:
        small, large = sorted((self.whole(), other.whole()), key=lambda each: len(each.lives))
        if small is not large:
            for life in small.lives:
                life.company = weakref.ref(large)
            large.lives += small.lives
            small.lives, small._merged = [], large


class Life:
    """An actor that this process has made. It ends when this is garbage.

    Attributes:
        given: The actors whose handles it has been given.
        made: What its Executor knows of it. That hears when a handle leaves this process.
    """

    def __init__(self, address: Address, company: Company, made: Any) -> None:
        self.company = weakref.ref(company)
        self.given: Company | None = None
        self.made = made
        company.lives.append(self)
        _lives[address.group_id, address.index] = self


_lives: weakref.WeakValueDictionary[tuple[int, int], Life] = weakref.WeakValueDictionary()


class ActorHandle(Keepsake):
    """What `Executor.actor` returns. It has the actor's methods, which return Futures.

    It can be passed to the Executor's calls and actors, and be returned by them.
    """

    __slots__ = ("__weakref__", "_towline_address", "_towline_company", "_towline_life")

    def __init__(self, address: Address) -> None:
        self._towline_address = address
        self._towline_life = life = _lives.get((address.group_id, address.index))
        self._towline_company = life.company() if life else None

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
        return f"<towline.ActorHandle of {self._towline_address.title}, {worker_of(self._towline_address)}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        if life := self._towline_life:
            life.made.share(kept=self)
        return ActorHandle, (self._towline_address,)

    def _reduce_for_task(self) -> tuple[object, ...]:
        if life := self._towline_life:
            life.made.share(kept=None)
        return ActorHandle, (self._towline_address,)


def worker_of(address: Address) -> str:
    return f"{wire.ACTOR_PREFIX}{address.group_id}-{address.index}"


def among(things: Iterable[Keepsake]) -> tuple[ActorHandle, ...]:
    return tuple(thing for thing in things if type(thing) is ActorHandle)


def acquaint(given: Iterable[ActorHandle], taker: Life | None = None) -> None:
    """Notes that one call, or that actor, has got these."""
    companies = [
        handle._towline_company
        for handle in given
        if handle._towline_company and handle._towline_life is not taker
    ]
    if taker and companies:
        taker.given = taker.given or companies[0]
        companies.append(taker.given)
    for company in companies[1:]:
        companies[0].merge(company)


def _name_of(handle: ActorHandle) -> tuple[int, int]:
    return handle._towline_address.group_id, handle._towline_address.index


def _call_method(handle: ActorHandle, name: str, /, *args: Any, **kwargs: Any) -> Future[Any]:
    address = handle._towline_address
    if call.surroundings and call.surroundings.context.tenant == address.tenant:
        call.surroundings.start_calls()
    if (caller := callers.get(address.tenant)) is None:
        raise RuntimeError(
            f"the actor {address.title} belongs to an Executor that has ended, or to another program"
        )
    return caller.call(handle, name, args, kwargs)
