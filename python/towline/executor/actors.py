"""Makes an Executor's actors, calls them, and ends them."""

from __future__ import annotations

import functools
import inspect
import weakref
from typing import Any

from towline._session.fixed_group import End
from towline.executor import handle, recipes, wire
from towline.executor.future import Call, Future
from towline.executor.groups import Groups
from towline.executor.handle import ActorHandle, Address, Company, Life
from towline.executor.options import CallOptions
from towline.executor.pickling import pickler, receiver
from towline.executor.sender import Sender
from towline.v1 import coordinator_pb2 as pb


class _Made:
    """An actor that this Executor has made, and has not seen the end of."""

    def __init__(self, address: Address, life: Call) -> None:
        self.address, self.life = address, life
        self.was_called = self.is_shared = self.is_ending = False
        self.kept: ActorHandle | None = None  # Once nobody can tell who has a handle.

    def share(self, kept: ActorHandle | None) -> None:
        self.is_shared, self.kept = True, kept or self.kept


class _Stop:
    """The owner of the task that ends an actor after its earlier calls."""

    def __init__(self, lasting: set[int]) -> None:
        self._lasting = lasting

    def _wants_output(self) -> bool:
        return False

    def _settle(self, place: int, end: End) -> None:
        self._lasting.discard(place)


class Actors:
    """Thread-safe, but `end_idle` is for the thread that does the chores.

    Attributes:
        lives: By their places in the anonymous group.
    """

    def __init__(self, groups: Groups, sender: Sender, tenant: int) -> None:
        self.lives: dict[int, _Made] = {}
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
        future = self._sender.submit_to_actor(options, (kind, args, kwargs), role, fields)
        if not (life := future._call):
            raise future.exception() or AssertionError
        own = self._groups.own
        address = Address(self._tenant, own.id, life.place, title, frozenset(methods), options)
        made = self.lives[life.place] = _Made(address, life)
        own.lasting.add(life.place)
        future.add_done_callback(functools.partial(self._on_end, life.place))

        company = Company()
        token = Life(address, company, made)
        handle.acquaint(life.handles, token)
        weakref.finalize(
            token, self._groups.later, functools.partial(self._end, made)
        ).atexit = False  # type: ignore[misc]
        return ActorHandle(address)

    def call(self, target: ActorHandle, name: str, args: Any, kwargs: Any) -> Future[Any]:
        address, token = target._towline_address, target._towline_life
        call = pickler.Recipe(receiver.method, name), args, kwargs
        fields = _pinned(address.group_id, address.index, handle.worker_of(address))
        made = token and token.made
        if made:
            made.was_called = True
        life = made.life if made else None
        future = self._sender.submit_to_actor(
            address.options, call, wire.METHOD, fields, (target, life)
        )
        if future._call and future._call.handles:
            handle.acquaint(future._call.handles, token)
        return future

    def end_idle(self) -> None:
        """For a shutdown. One that other processes can call lasts until all calls have ended."""
        for made in list(self.lives.values()):
            if not (made.is_shared and self._groups.has_calls()):
                self._end(made)

    def _end(self, made: _Made) -> None:
        groups, address = self._groups, made.address
        if made.is_ending or groups.own.closed or address.index not in self.lives:
            return
        made.is_ending = True
        is_unused = not (made.was_called or made.is_shared)
        if not (is_unused and groups.cancel(groups.own, [address.index], only_unstarted=True)):
            fields = _pinned(address.group_id, address.index, handle.worker_of(address))
            groups.own.add_last(self._sender.recipe_of_stop(fields), b"", _Stop(groups.own.lasting))

    def _on_end(self, place: int, _future: object) -> None:
        made = self.lives.pop(place)
        made.kept, made.life.handles = None, ()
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


@functools.lru_cache(maxsize=4096)
def _pinned(group_id: int, index: int, worker: str) -> bytes:
    request = pb.SubmitRequest()
    ref = request.workers.add(name=worker, incarnation=1)
    ref.host.group_id, ref.host.index = group_id, index
    return request.SerializeToString()
