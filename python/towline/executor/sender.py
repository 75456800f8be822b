"""Makes tasks of an Executor's calls, on the callers' threads."""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
import multiprocessing
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from towline._base import limits, processes
from towline._base.pieces import Pieces
from towline._base.waiting import block
from towline._session.batch import Input, Linked
from towline._session.fixed_group import Owner
from towline._session.recipe import Recipe
from towline.codec import Packet, Prepared, Stored
from towline.executor import child, logs, modules, wire
from towline.executor.future import Call, Future
from towline.executor.group import Group
from towline.executor.options import CallOptions, Settings
from towline.executor.pickling import pickler
from towline.executor.pickling.definitions import Definitions, Snapshot
from towline.executor.pickling.effects import Effects
from towline.executor.pickling.packer import Packed, PackedCall, Packer, Ref, leases_of
from towline.executor.pickling.values import Value
from towline.v1 import coordinator_pb2 as pb
from towline.v1 import event_pb2

T = TypeVar("T")


class _Shape(NamedTuple):
    """Fields of a `wire.Context`."""

    function: bytes = b""
    has_futures: bool = False
    starred: bool = False
    chunked: bool = False


_SINGLE = _Shape()

_NO_RECIPE = Recipe(b"")

_MAX_INLINE_BYTES = limits.MAX_PACKET_BYTES - 8

# Those of a recipe, of a batch and of its last task stay within the coordinator's limit together.
_MAX_REFS = 6000


class Sender:
    """Thread-safe."""

    def __init__(
        self,
        group: Group,
        settings: Settings,
        is_local: bool,
        later: Callable[[Callable[[], None]], None],
    ) -> None:
        """`later` runs a function on another thread, and may be called by the garbage collector."""
        self._group = group
        self.next_index = group.next_index
        self._max_tasks = settings.max_tasks
        self._later = later
        self._lock = threading.Lock()  # Not held while a caller's iterable runs.
        self._packer = Packer(self, is_local)
        self._effects = Effects()
        self._definitions = Definitions(self._packer, self._effects)
        self._stored = 0
        self._freed = self._told_freed = 0
        self._homes = [os.path.dirname(path) for path in settings.py_modules] if is_local else None
        self._latest: tuple[object, Recipe] = (None, _NO_RECIPE)
        self._path: tuple[list[str], tuple[str, ...]] = ([], ())

        package = getattr(sys.modules["__main__"], "__package__", None)
        steps: list[object] = [functools.partial(child.resemble_caller, sys.argv, package)]
        self._keeps: list[Packed] = []
        if is_local and "multiprocessing.managers" in sys.modules:
            key = bytes(multiprocessing.current_process().authkey)
            steps.append(functools.partial(child.trust_managers, key))
        if not is_local and settings.py_modules:
            archive = self._packer.shrink(self._packer.pack(modules.archive(settings.py_modules)))
            self._keeps.append(archive)
            steps.append(functools.partial(child.unpack_modules, archive.data))
        if settings.initializer:
            try:
                step = self._definitions.pack_initializer(settings.initializer, settings.initargs)
            except Exception as error:
                error.add_note("while pickling the Executor's initializer and initargs")
                raise
            self._keeps.append(step)
            steps.append(pickler.Recipe(pickle.loads, step.data))
        self._setup = self._packer.shrink(Packed(pickle.dumps(steps), {}, ()))
        self._keeps.append(self._setup)

    def submit(self, options: CallOptions, call: tuple[Any, ...]) -> Future:
        self._check_open()
        future = Future(self._group)
        try:
            with self._lock:
                (value, packed), snapshot = self._packer.pack_call(call), Snapshot()
                self._definitions.add(snapshot, packed.needs, (*call[1], *call[2].values()))
                definitions = self._definitions.pack(snapshot)
                recipe = self._recipe(options, definitions, _SINGLE, ())
            payload: Input
            if type(value) is bytes and not (packed.refs or packed.after):
                payload = value
            else:
                payload = self._input(PackedCall(value, packed.refs, packed.after), recipe)
        except Exception as error:
            self._check_open()
            future.set_exception(error)
            return future
        task = Call(future, (packed.refs, definitions), packed.needs, options.get("fetch", True))
        self._group.add_held(recipe, payload, task)
        return future

    def put(self, value: T) -> Ref[T]:
        self._check_open()
        with self._lock:
            return self._packer.put(value)

    def for_map(
        self, options: CallOptions, function: object, starred: bool, chunked: bool
    ) -> Callable[[Owner, list[Any]], Iterator[range | Exception]]:
        """Returns what sends a map's items. It yields their indices, and at last any error. The
        stored objects that they need last as long as it does."""
        self._check_open()
        snapshot = Snapshot()
        keeps: set[object] = set()
        packed: Packed | None = None
        recipe = _NO_RECIPE

        def pack(items: Iterator[Any], block: list[Any]) -> list[bytes | PackedCall | Exception]:
            nonlocal packed, recipe
            pickles, common = self._packer.pack_each(items, limits.BATCH_BYTES)
            packed = packed or self._packer.pack_function(function)
            if recipe is _NO_RECIPE or common.needs or snapshot.lookup:
                arguments: Iterable[Any] = block
                for _ in range(starred + chunked):
                    arguments = itertools.chain.from_iterable(arguments)
                needs = packed.needs | common.needs
                if self._definitions.add(snapshot, needs, arguments) or recipe is _NO_RECIPE:
                    definitions = self._definitions.pack(snapshot)
                    keeps.update(packed.refs, definitions.refs)
                    shape = _Shape(packed.data, bool(packed.after), starred, chunked)
                    recipe = self._recipe(options, definitions, shape, packed.refs)
            return pickles

        def prepare(pickles: list[Any]) -> None:
            """Turns them into inputs. An error takes the place of the rest."""
            shared = packed.after if packed else ()
            if not shared and {bytes} == set(map(type, pickles)):
                return
            for place, item in enumerate(pickles):
                try:
                    if isinstance(item, PackedCall):
                        keeps.update(item.refs)
                        pickles[place] = self._input(
                            item._replace(after=shared + item.after), recipe
                        )
                    elif shared and isinstance(item, bytes):
                        pickles[place] = self._input(PackedCall(item, (), shared), recipe)
                except Exception as error:
                    pickles[place:] = [error]

        def send(owner: Owner, block: list[Any]) -> Iterator[range | Exception]:
            items, left = iter(block), len(block)
            while left:
                try:
                    with self._lock:
                        pickles: list[Any] = pack(items, block)
                    left -= len(pickles)
                    prepare(pickles)
                    error = pickles.pop() if isinstance(pickles[-1], Exception) else None
                except Exception as cause:
                    pickles, error = [], cause
                yield self._group.add(recipe, pickles, owner)
                if error:
                    yield error
                    return

        return send

    def _check_open(self) -> None:
        if self._group.refusal:
            raise self._group.refusal()

    def _input(self, call: PackedCall, recipe: Recipe) -> Input:
        after, blobs = tuple(dict.fromkeys(call.after)), leases_of(call.refs)
        limits.check_limit("one call", len(after), limits.MAX_DEPENDENCIES, "Futures")
        limits.check_limit("one call", len(blobs), _MAX_REFS, "objects of `put`")
        payload = self._payload(call.value)
        return Linked(payload, after, blobs, len(recipe.header)) if after or blobs else payload

    def _payload(self, value: Value) -> Prepared:
        if isinstance(value, bytes):
            return value
        blobs = self._group.backend.blobs
        if len(value) < _MAX_INLINE_BYTES and not block(blobs.folder()):
            return bytes(value)
        self._group.await_disk(len(value))
        lease = block(blobs.store(value))
        return Stored(Packet(blob=lease.blob), lease)

    def _recipe(
        self, options: CallOptions, definitions: Packed, shape: _Shape, refs: tuple[Ref[Any], ...]
    ) -> Recipe:
        """Returns the very same object as before if it can, which is quick to compare. `refs` are
        those of the function in `shape`."""
        if self._homes is not None and sys.path != self._path[0]:
            self._path = list(sys.path), (*self._homes, *processes.import_path())
        imports, levels = self._effects.imports, logs.levels()
        key = (options, definitions.data, shape, self._path, imports, levels)
        if key != self._latest[0]:
            context = wire.Context(
                setup=self._setup.data,
                path=self._path[1],
                imports=imports,
                levels=levels,
                definitions=definitions.data,
                timeout=float(options.get("timeout") or 0),
                patience=self._group.backend.patience,
                max_tasks=self._max_tasks,
                **shape._asdict(),
            )
            request = pb.SubmitRequest(
                handler=wire.HANDLER,
                shared=Packet(data=context.encode(), type=wire.CONTEXT_TYPE + wire.PYTHON),
                hold=shape is _SINGLE,
            )
            lasting = (ref for packed in (*self._keeps, definitions) for ref in packed.refs)
            leases = leases_of((*refs, *lasting))
            limits.check_limit(
                "a function and its globals", len(leases), _MAX_REFS, "stored objects"
            )
            request.blobs.extend(lease.blob for lease in leases)
            request.options.retries = options.get("retries", 0)
            request.options.priority = options.get("priority", 0)
            request.options.resources.update(options["resources"])
            request.options.required_labels.update(options["required_labels"])
            self._latest = key, Recipe(request.SerializeToString())
        return self._latest[1]

    # These serve the Packer.

    def store(self, value: Value) -> Ref[Any]:
        number = self._stored
        self._stored += 1
        content = Pieces([value]) if isinstance(value, bytes) else value
        ref: Ref[Any] = Ref(self, number, block(self._group.backend.blobs.store(content)))
        weakref.finalize(ref, self._later, functools.partial(self._free, number))
        return ref

    def task_of(self, future: concurrent.futures.Future[Any]) -> Call:
        if not isinstance(future, Future) or future._group is not self._group:
            raise TypeError("a Future can only be passed to the calls of its own Executor")
        if future._call is None:
            raise future.exception() or AssertionError
        return future._call

    def _free(self, number: int) -> None:
        self._freed |= 1 << number
        self._later(self._tell_freed)  # After any others that are waiting.

    def _tell_freed(self) -> None:
        if (bits := self._freed) is self._told_freed:
            return
        self._told_freed = bits
        request = event_pb2.PublishRequest(
            topic=wire.freed_topic(self._group.id),
            events=[Packet(data=bits.to_bytes(-(-bits.bit_length() // 8)))],
            options=event_pb2.TopicOptions(keep_latest=True),
        )
        self._group.backend.post(pb.Call(publish=request))
