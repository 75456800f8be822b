"""Pickles an Executor's calls, and whatever else it sends to its processes."""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, NoReturn, Protocol, TypeVar

from towline._base.limits import LARGE_VALUE_BYTES
from towline.codec import Lease
from towline.executor.pickling import generators, mapped, receiver
from towline.executor.pickling.main_module import Stowed
from towline.executor.pickling.pickler import ATOMS, Namespace, Path, Pickler, Recipe, import_name
from towline.executor.pickling.receiver import Keepsake
from towline.executor.pickling.sharing import NO_PARTS, Memo, Parts
from towline.executor.pickling.values import Value, as_value, has_buffers

T = TypeVar("T")

# A larger function or global is stored once.
LARGE_BYTES = 64 * 1024

_NUMBERS = frozenset({int, float})


class Owner(Protocol):
    """Whose calls are pickled."""

    frees: bool  # It tells processes of the stored objects that it drops, so they can keep others.

    @property
    def sorts_futures(self) -> bool:
        """Whether a call is to have its Futures in one order in every run, even those in a set."""

    def store(self, value: Value) -> Ref[Any]: ...

    def next_index(self) -> int:
        """The number that `ask_attempt` will give the next task, or a negative one."""

    def task_of(self, future: Future[Any]) -> Any:
        """Returns its task, with `key`, `needs` and `handles`, or raises why no call can use it."""


class Ref(Keepsake, Generic[T]):
    """Stands for an object that `Executor.put` has stored. A task gets the object in its place.

    The object is dropped when this is garbage, and no unfinished task has it.
    """

    def __init__(self, owner: Owner, number: int, lease: Lease) -> None:
        self._owner = owner
        self._lease = lease
        self._address = (number, lease.blob.sha256, lease.blob.size_bytes)
        self._needs: dict[str, Namespace] = {}
        self._refs: tuple[Keepsake, ...] = ()
        self._identity: Any = None  # For an Executor that resumes.
        self._is_checked = True
        self._first_index: int | None = None  # Of the first task that has it.

    def __repr__(self) -> str:
        return f"<towline.Ref {self._address[0]}, of {self._address[2]} bytes>"

    def __reduce__(self) -> NoReturn:
        raise pickle.PicklingError("what Executor.put returns is only for that Executor's tasks")


def with_contents(refs: Iterable[Keepsake]) -> list[Keepsake]:
    """Adds what the stored objects among them hold."""
    found = list(dict.fromkeys(refs))
    seen = set(found)
    for ref in found:
        if isinstance(ref, Ref):
            found += (new := [inner for inner in ref._refs if inner not in seen])
            seen.update(new)
    return found


def leases_of(refs: Iterable[Keepsake]) -> tuple[Lease, ...]:
    return tuple(ref._lease for ref in with_contents(refs) if isinstance(ref, Ref))


class Packed(NamedTuple):
    """A pickle, the stored objects and actors that it names, and the Pickler's notes of it."""

    data: bytes
    needs: dict[str, Namespace]
    refs: tuple[Keepsake, ...]
    held: Mapping[Path, object] = types.MappingProxyType({})
    copied: tuple[Any, ...] = ()
    after: tuple[Any, ...] = ()  # The tasks of its Futures.


class PackedCall(NamedTuple):
    """A task's input, if it is large or names stored objects or Futures."""

    value: Value
    refs: tuple[Keepsake, ...]
    after: tuple[Any, ...]


class _Pickler(Pickler):
    """For what goes from the caller to the processes.

    Attributes:
        lasting: It pickles what many calls share, and not the arguments of one.
        takes_futures: What it pickles is for tasks that are about to be submitted.
        shared_generators: How many random generators it has met that calls share.
    """

    def __init__(self, owner: Owner, is_local: bool, streams: generators.Streams) -> None:
        super().__init__()
        self.lasting = False
        self.takes_futures = True
        self.shared_generators = 0
        self._owner = owner
        self._is_local = is_local
        self._streams = streams
        self.refs: list[Keepsake] = []
        self.after: list[Any] = []
        self._positions: dict[Any, int] = {}
        self._captured: set[int] = set()  # The ids of what closures hold.

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # It is empty.
                    self._captured.add(id(cell.cell_contents))
        elif kind is object:  # A marker stays the one that the script compares it with.
            main = vars(sys.modules["__main__"])
            name = next((name for name, known in main.copy().items() if known is value), None)
            if name and name != self._defining:
                self.needs[name] = main
                self.held[name,] = value
                return import_name, ("__main__", name)
        elif kind is Ref and value._owner is self._owner:
            self.refs.append(value)
            self.needs.update(value._needs)
            if value._first_index is None:
                value._first_index = self._streams.next_index()
            keeping = self._owner.frees, value._is_checked
            return generators.fetch, (value._first_index, *value._address, *keeping)
        elif kind is not Ref and isinstance(value, Keepsake):
            self.refs.append(value)
            return value._reduce_for_task()
        elif isinstance(value, Future):
            if not self.takes_futures:
                raise pickle.PicklingError(
                    "a Future cannot be in a global, in `initargs` or in what `put` stores; "
                    "pass it to the call as an argument"
                )
            self.after.append(task := self._owner.task_of(value))
            self.needs.update(task.needs)  # Its value may hold a class or function of the script.
            self.refs += task.handles
            position = self._positions.get(task, len(self.after) - 1)
            # A task depends on those of its map's function, and then on its own in reverse.
            return receiver.dependency, (position if self.lasting else ~position,)
        elif generators.is_generator(kind):
            reduced = super().reducer_override(value)
            if reduced is NotImplemented and (self.lasting or id(value) in self._captured):
                self.shared_generators += 1
                return self._streams.reduce(value)
            return reduced
        elif (mapping := mapped.mapping_of(value)) is not None:
            return mapped.reduce(value, mapping, self._is_local)
        return super().reducer_override(value)

    def in_order(self, data: T, dump: Callable[[], T]) -> T:
        """Takes what `dump` has just returned, and repeats that if its Futures are to be sorted."""
        if len(self.after) < 2 or not self._owner.sorts_futures:
            return data
        ordered = sorted(self.after, key=lambda task: task.key)
        self._positions = {task: position for position, task in enumerate(ordered)}
        try:
            return dump()
        finally:
            self._positions, self.after[:] = {}, ordered

    def take(self, data: bytes) -> Packed:
        packed = Packed(
            data, self.needs, tuple(self.refs), self.held, tuple(self.copied), tuple(self.after)
        )
        self.needs, self.held = {}, {}
        self.copied.clear()
        self.refs.clear()
        self.after.clear()
        self._captured.clear()
        self.shared_generators = 0
        return packed


class _ListSpotter(_Pickler):
    """Has the generators copied exactly that are in a list. It is slow, as it sees every object."""

    def persistent_id(self, value: object) -> None:
        for generator in generators.listed_in(value):
            self._streams.copy_exactly(generator)


class Packer:
    """For one thread at a time."""

    def __init__(self, owner: Owner, is_local: bool) -> None:
        self._unsent: Sized = ()  # Tasks that are pickled, and have no index yet.
        self._streams = generators.Streams(lambda: owner.next_index() + len(self._unsent))
        self.pickler = _Pickler(owner, is_local, self._streams)
        self._spotter = _ListSpotter(owner, is_local, self._streams)
        self._owner, self._store = owner, owner.store

    def pack(self, value: object, defining: str | None = None, like: bytes | None = None) -> Packed:
        """Pickles what many calls share. The other arguments are those of `Pickler.dumps`."""
        with self._lasting(takes_futures=False):
            return self.pickler.take(
                self._dump(value, defining, lambda: self.pickler.dumps(value, defining, like))
            )

    def pack_function(self, function: object) -> Packed:
        """That of a map. All its calls depend on the Futures in it."""
        with self._lasting(takes_futures=True):
            dump = functools.partial(self.pickler.dump_value, function, 0)
            value = self.pickler.in_order(self._dump(function, None, dump), dump)
            packed = self.pickler.take(b"")
        if isinstance(value, bytes) and not has_buffers(value):
            return self.shrink(packed._replace(data=value))
        # As with `put`, its arrays are mapped.
        return self._replace_with_stored(packed, value, keep=self._owner.frees and not packed.after)

    @contextlib.contextmanager
    def _lasting(self, takes_futures: bool) -> Iterator[None]:
        pickler = self.pickler
        pickler.lasting, pickler.takes_futures = True, takes_futures
        try:
            yield
        except BaseException:
            pickler.take(b"")
            raise
        finally:
            pickler.lasting, pickler.takes_futures = False, True

    def _dump(self, value: object, defining: str | None, dump: Callable[[], T]) -> T:
        seen = self._streams.generators_seen
        data = dump()
        if self.pickler.shared_generators > 1 and self._streams.generators_seen > seen:
            self._spotter.take(self._spotter.dumps(value, defining))
            data = dump()
        return data

    def pack_global(
        self, value: object, name: str, like: bytes | None, before: Parts | None
    ) -> tuple[Packed, Parts]:
        """Also returns its parts: `before` itself, if those and the pickle are the same."""
        if type(value) in ATOMS:
            return self.pack(value, name, like), NO_PARTS
        pickler = self.pickler
        memo: Memo = {}
        has_moved = False

        def inspect(data: bytes) -> None:
            nonlocal memo, has_moved
            if before is None or data is not like:
                memo = pickler.memo.copy()  # It takes much longer than the pickle.
            elif len(before.indices) > (id(value) in before.indices):
                has_moved = not pickler.goes_on_with(before.objects(), before.references)

        pickler.after_dump = inspect
        try:
            packed = self.pack(value, name, like)
        finally:
            pickler.after_dump = None
        if has_moved:  # The pickler has then met objects that the global holds no more.
            return self.pack_global(value, name, like, None)
        return packed, before if before and packed.data is like else Parts(memo, packed.copied)

    def pack_call(self, call: object) -> tuple[Value, Packed]:
        """The second part has all but the data."""
        try:
            value = self.pickler.dump_value(call)
            if self.pickler.after:
                value = self.pickler.in_order(value, lambda: self.pickler.dump_value(call))
            return value, self.pickler.take(b"")
        except BaseException:
            self.pickler.take(b"")
            raise

    def pack_each(
        self, items: Iterable[object], max_bytes: int
    ) -> tuple[list[bytes | PackedCall | Exception], Packed]:
        """Pickles items until they take `max_bytes`, or one is large. The second part has the needs
        of them all."""
        pickles: list[bytes | PackedCall | Exception] = []
        pickler, protocol = self.pickler, pickle.HIGHEST_PROTOCOL
        dump, refs, after = pickler.dump_value, pickler.refs, pickler.after
        self._unsent = pickles
        try:
            for item in items:
                data = pickle.dumps(item, protocol) if type(item) in _NUMBERS else dump(item)
                if (size := len(data)) < LARGE_VALUE_BYTES and not (refs or after):
                    pickles.append(data)  # type: ignore[arg-type]
                else:
                    data = as_value(pickler.in_order(data, functools.partial(dump, item)))
                    pickles.append(PackedCall(data, tuple(refs), tuple(after)))
                    refs.clear()
                    after.clear()
                max_bytes -= size
                if max_bytes <= 0 or size >= LARGE_VALUE_BYTES:
                    break
        except Exception as error:
            pickles.append(error)
        finally:
            self._unsent = ()
        return pickles, pickler.take(b"")

    def put(self, value: T) -> Ref[T]:
        self._streams.is_putting = True
        try:
            # Every array lies in the mapped file, where a write to it can be noticed.
            with self._lasting(takes_futures=False):
                data = self._dump(value, None, lambda: self.pickler.dump_value(value, 0))
                packed = self.pickler.take(b"")
        finally:
            self._streams.is_putting = False
        ref = self._store(data)
        ref._needs, ref._refs = packed.needs, packed.refs
        return ref

    def stow(self, data: bytes, max_bytes: int) -> tuple[Stowed, tuple[Keepsake, ...]]:
        """Stores `data` if it is larger. The second part must be kept while the first is in use."""
        if len(data) <= max_bytes:
            return data, ()
        ref = self._store(data)
        return ref._address, (ref,)

    def shrink(self, packed: Packed) -> Packed:
        """Returns a small pickle of the same value."""
        if len(packed.data) <= LARGE_BYTES:
            return packed
        return self._replace_with_stored(packed, packed.data, keep=False)

    def _replace_with_stored(self, packed: Packed, value: Value, keep: bool) -> Packed:
        ref = self._store(value)
        data = pickle.dumps(Recipe(receiver.fetch, *ref._address, keep))
        return Packed(data, packed.needs, (*packed.refs, ref), after=packed.after)
