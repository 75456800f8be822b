"""Makes an Executor's actors, and calls them."""

from __future__ import annotations

import functools
import inspect
import weakref
from typing import Any

from towline.executor import recipes, wire
from towline.executor.actors import handle
from towline.executor.actors.ending import Endings, Made
from towline.executor.actors.handle import ActorHandle, Address, Company, Keeper
from towline.executor.future import Future
from towline.executor.groups import Groups
from towline.executor.options import CallOptions
from towline.executor.sender import Sender


class Actors:
    """Thread-safe, but `end_idle` is for the thread that does the chores.

    Attributes:
        lives: By their places in the anonymous group.
    """

    def __init__(
        self, groups: Groups, sender: Sender, tenant: int, ends_with_process: bool
    ) -> None:
        """With `ends_with_process`, the host is told to end them if this process dies."""
        self.lives: dict[int, Made] = {}
        self._made: weakref.WeakKeyDictionary[Keeper, Made] = weakref.WeakKeyDictionary()
        self._endings = Endings(groups, sender)
        self._ends_with_process = ends_with_process
        self._groups = groups
        self._sender = sender
        self._tenant = tenant
        handle.callers[tenant] = self

    def make(self, options: CallOptions, kind: type, args: Any, kwargs: Any) -> ActorHandle:
        methods = _methods_of(kind)
        overlaps = any(map(inspect.iscoroutinefunction, methods.values()))
        role = wire.OVERLAPPING_LIFE if overlaps else wire.LIFE
        title = "".join(filter(str.isprintable, kind.__qualname__))[-50:]
        fields = recipes.titled(wire.LIFE_TITLE + title)
        future = self._sender.submit_life(
            options | {"timeout": None}, (kind, args, kwargs), role, fields
        )
        if not (life := future._call):
            raise future.exception() or AssertionError
        own = self._groups.own
        address = Address(
            self._tenant, own.id, life.place, title, frozenset(methods), overlaps, options
        )
        made = self.lives[life.place] = Made(address, life)
        own.lasting.add(life.place)
        future.add_done_callback(functools.partial(self._on_end, life.place))
        if self._ends_with_process:
            wire.bequeath(own.id, life.place)

        company = Company()
        keeper = Keeper(address, company, made.share)
        self._made[keeper] = made
        handle.acquaint(life.handles, keeper)
        life.handles = ()  # Actors that only keep each other are to be garbage.
        end = functools.partial(self._end, life.place)
        weakref.finalize(keeper, self._groups.later, end).atexit = False  # type: ignore[misc]
        return ActorHandle(address)

    def call(self, target: ActorHandle, name: str, args: Any, kwargs: Any) -> Future[Any]:
        keeper = target._towline_keeper
        made = self._made.get(keeper) if keeper else None
        if made:
            made.was_called = True
        future = self._sender.submit_method(
            (name, args, kwargs), target, made.life if made else None
        )
        if future._call and future._call.handles:
            handle.acquaint(future._call.handles, keeper)
        return future

    def end_idle(self) -> None:
        """For a shutdown. One that other processes can call lasts until all calls have ended."""
        for made in list(self.lives.values()):
            if not (made.is_ending or (made.is_shared and self._groups.has_calls())):
                self._endings.begin(made)

    def _end(self, place: int) -> None:
        if made := self.lives.get(place):
            self._endings.begin(made)

    def _on_end(self, place: int, _future: object) -> None:
        self.lives.pop(place).kept = None
        self._groups.own.lasting.discard(place)


def _methods_of(kind: type) -> dict[str, object]:
    if not isinstance(kind, type):
        raise TypeError(f"an actor is made of a class, not of {kind!r}")
    found = {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}
    return {
        name: getattr(value, "__func__", value)
        for name, value in found.items()
        if (callable(value) or isinstance(value, classmethod | functools.partialmethod))
        and (name == "__call__" or not name.startswith("__"))
    }
