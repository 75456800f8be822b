"""Makes tasks of an Executor's calls, on the callers' threads."""

from __future__ import annotations

import concurrent.futures
import functools
import hashlib
import itertools
import os
import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from towline._base import limits
from towline._base.pieces import Pieces
from towline._base.waiting import block
from towline._session.batch import Input, Linked
from towline._session.fixed_group import FixedGroup
from towline._session.keyed_group import KeyedGroup
from towline._session.recipe import Recipe
from towline.codec import Packet, Prepared, Stored
from towline.executor import recipes, wire
from towline.executor.actors import handle
from towline.executor.future import Call, Future
from towline.executor.groups import Groups
from towline.executor.nesting import Nesting
from towline.executor.options import CallOptions, Settings
from towline.executor.pickling.definitions import Definitions, Snapshot
from towline.executor.pickling.effects import Effects
from towline.executor.pickling.packer import PackedCall, Packer, Ref, leases_of, with_contents
from towline.executor.pickling.values import Value
from towline.executor.recipes import MAX_REFS, Recipes, Shape
from towline.v1 import coordinator_pb2 as pb
from towline.v1 import event_pb2

if TYPE_CHECKING:
    from towline.executor.resume import Resumption

T = TypeVar("T")

_MAX_INLINE_BYTES = limits.MAX_PACKET_BYTES - 8


class Sender:
    """Thread-safe.

    Attributes:
        lock: Guards the attributes that pickle. It is not held while a caller's iterable runs.
        target: The group of what is being pickled.
    """

    def __init__(
        self,
        groups: Groups,
        settings: Settings,
        base: wire.Context,
        resumption: Resumption | None,
        nesting: Nesting | None,
    ) -> None:
        """`base` is as for Recipes."""
        self.groups, self.resumption, self._nesting = groups, resumption, nesting
        self.lock = threading.Lock()
        self.target: FixedGroup = groups.own
        self.frees = nesting is None
        self.packer = Packer(self, is_local=bool(base.plain_socket))
        effects = Effects()
        self.definitions = Definitions(self.packer, effects, nesting.own_globals if nesting else ())
        self.recipes = Recipes(settings, base, self.packer, effects)
        self._stored = self._freed = self._told_freed = 0
        self._keys = (os.urandom(8) + b"%d" % number for number in itertools.count())
        if not nesting:
            self.recipes.set_up(self.definitions)

    def submit(self, options: CallOptions, call: tuple[Any, ...]) -> Future[Any]:
        return self._submit(options, call, self.enter(), wire.CALL)

    def submit_life(
        self, options: CallOptions, call: tuple[Any, ...], role: int, fields: bytes
    ) -> Future[Any]:
        return self._submit(options, call, self.enter(as_child=False), role, fields)

    def submit_method(
        self, call: tuple[Any, ...], actor: handle.ActorHandle, life: Call | None
    ) -> Future[Any]:
        address, group = actor._towline_address, self.enter(as_child=False)
        return self._submit(address.options, call, group, wire.METHOD, address.pin(), actor, life)

    def put(self, value: T, check: bool) -> Ref[T]:
        self.groups.check_open()
        with self.lock:
            ref = self.packer.put(value)
            ref._is_checked = check
            if self.resumption:
                self.resumption.identify_stored(ref, value)
            return ref

    def restart(self) -> None:
        self.groups.check_open()
        with self.lock:
            self.recipes.set_up(self.definitions)
            if self.resumption:
                self.resumption.restart()

    def drop_unbound(self) -> None:
        """As `Definitions.drop_unbound`, unless a call is being pickled."""
        if self.definitions.keeps_any and self.lock.acquire(blocking=False):
            try:
                self.definitions.drop_unbound()
            finally:
                self.lock.release()

    def enter(self, *, as_child: bool = True) -> FixedGroup:
        """Returns the group for calls that are not resumed."""
        self.groups.check_open()
        return self._nesting.enter(as_child=as_child) if self._nesting else self.groups.own

    def lane_of(self, group: FixedGroup) -> int:
        """See `wire.Context.lane`. Without nesting it is the same in every run."""
        return group.id if self._nesting else int(group is not self.groups.own)

    def new_keys(self, group: FixedGroup, count: int) -> list[bytes]:
        """For tasks that nobody is to find again. Needs the lock."""
        return list(itertools.islice(self._keys, count)) if isinstance(group, KeyedGroup) else []

    def key_with_futures(self, key: bytes, payload: Input) -> bytes:
        """A task that runs again keeps its dependencies, which its new input names by position."""
        if not (isinstance(payload, Linked) and (payload.after or payload.foreign)):
            return key
        parts = [key, *(task.key or os.urandom(16) for task in (*payload.after, *payload.foreign))]
        return (
            b"f"
            + hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()
        )

    def link(self, call: PackedCall, recipe: Recipe, group: FixedGroup) -> tuple[Recipe, Input]:
        """Stores its value if that is large. It may wait until its dependencies are accepted."""
        after: Sequence[Call] = call.after
        blobs = leases_of(call.refs)
        limits.check_limit("one call", len(after), limits.MAX_DEPENDENCIES, "Futures")
        limits.check_limit("one call", len(blobs), MAX_REFS, "objects of `put`")
        payload = self._payload(call.value, group)
        if any(task.group is not group for task in after):
            request = pb.SubmitRequest(dependencies=[task.group.task_of(task) for task in after])
            recipe = Recipe(recipe.header + request.SerializeToString())
            return recipe, Linked(payload, blobs=blobs, foreign=call.after)
        if after or blobs:
            return recipe, Linked(payload, call.after, blobs, len(recipe.header))
        return recipe, payload

    def _submit(
        self,
        options: CallOptions,
        call: tuple[Any, ...],
        group: FixedGroup,
        role: int,
        fields: bytes = b"",
        actor: handle.ActorHandle | None = None,
        life: Call | None = None,
    ) -> Future[Any]:
        future: Future[Any] = Future(self.groups)
        key = b""
        try:
            with self.lock:
                sent: object = call
                if role == wire.CALL and self.resumption:
                    if known := self.resumption.identify_call(options, call):
                        group, (key, sent, fields) = self.resumption.group, known
                elif group is not self.groups.own:
                    [key] = self.new_keys(group, 1)
                self.target = group
                (value, packed), snapshot = self.packer.pack_call(sent), Snapshot()
                self.definitions.add(snapshot, packed.needs, (*call[1], *call[2].values()))
                definitions = self.definitions.pack(snapshot)
                if group is self.groups.own:
                    fields += recipes.HELD
                shape = Shape(role, self.lane_of(group), request=fields)
                recipe = self.recipes.make(options, definitions, shape, ())
            payload: Input
            if type(value) is bytes and not (packed.refs or packed.after):
                payload = value
            else:
                whole = PackedCall(value, packed.refs, packed.after[::-1])
                recipe, payload = self.link(whole, recipe, group)
                key = key and self.key_with_futures(key, payload)
        except Exception as error:
            self.groups.check_open()
            future.set_exception(error)
            return future
        keeps: tuple[object, ...] = (packed.refs, definitions, actor)
        if role in (wire.LIFE, wire.OVERLAPPING_LIFE):  # Its Keeper has the handles.
            keeps = tuple(ref for ref in (*packed.refs, *definitions.refs) if isinstance(ref, Ref))
        task = Call(future, group, keeps, options.get("fetch", True))
        task.needs = packed.needs
        if actor is not None:
            task.actor, task.life = actor._towline_address, life
        if key and self.resumption:
            with self.lock:
                self.resumption.note_globals(task, packed.needs)
        if packed.refs or definitions.refs:
            task.handles = handle.among(with_contents((*packed.refs, *definitions.refs)))
            handle.acquaint(task.handles)
        group.add_held(recipe, payload, task, key)
        if self.groups.on_added:
            self.groups.on_added(group, range(task.place, task.place + 1))
        return future

    def _payload(self, value: Value, group: FixedGroup) -> Prepared:
        if isinstance(value, bytes):
            return value
        blobs = self.groups.backend.blobs
        if len(value) < _MAX_INLINE_BYTES and not block(blobs.folder()):
            return bytes(value)
        group.await_disk(len(value))
        lease = block(blobs.store(value))
        return Stored(Packet(blob=lease.blob), lease)

    # These serve the Packer.

    @property
    def sorts_futures(self) -> bool:
        return self.resumption is not None and self.target is self.resumption.group

    def next_index(self) -> int:
        group = self.target
        if isinstance(group, KeyedGroup) and group.earlier:
            return -(1 << 64)  # An earlier run has made the first call.
        return (self.lane_of(group) << 64) + group.next_place()

    def store(self, value: Value) -> Ref[Any]:
        number = self._stored
        self._stored += 1
        content = Pieces([value]) if isinstance(value, bytes) else value
        ref: Ref[Any] = Ref(self, number, block(self.groups.backend.blobs.store(content)))
        if self.frees:
            weakref.finalize(ref, self.groups.later, functools.partial(self._free, number))
        return ref

    def task_of(self, future: concurrent.futures.Future[Any]) -> Call:
        if not isinstance(future, Future) or future._groups is not self.groups:
            raise TypeError("a Future can only be passed to the calls of its own Executor")
        if future._call is None:
            raise future.exception() or AssertionError
        if future._call.group.closed:
            raise TypeError("the Future of a nested call ends with the call that has made it")
        return future._call

    def _free(self, number: int) -> None:
        self._freed |= 1 << number
        self.groups.later(self._tell_freed)  # After any others that are waiting.

    def _tell_freed(self) -> None:
        if (bits := self._freed) is self._told_freed:
            return
        self._told_freed = bits
        request = event_pb2.PublishRequest(
            topic=wire.topic(self.groups.own.id, wire.FREED),
            events=[Packet(data=bits.to_bytes(-(-bits.bit_length() // 8)))],
            options=event_pb2.TopicOptions(keep_latest=True),
        )
        self.groups.backend.post(pb.Call(publish=request))
