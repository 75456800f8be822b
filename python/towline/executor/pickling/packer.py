"""Pickles an Executor's calls, and whatever else it sends to its processes."""

from __future__ import annotations

import contextlib
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from towline.executor.pickling import generators, mapped, receiver
from towline.executor.pickling.main_module import Stowed
from towline.executor.pickling.pickler import ATOMS, Namespace, Path, Pickler, Recipe, import_name
from towline.executor.pickling.sharing import NO_PARTS, Memo, Parts

T = TypeVar("T")

# A larger function or global is stored once.
LARGE_BYTES = 64 * 1024


class Ref(Generic[T]):
    """Stands for an object that `Executor.put` has stored. A task gets the object in its place.

    The object is dropped when this is garbage, and no unfinished task has it.
    """

    def __init__(self, owner: object, number: int, digest: bytes, size: int) -> None:
        self._owner = owner
        self._address = (number, digest, size)
        self._needs: dict[str, Namespace] = {}
        self._refs: tuple[Ref[Any], ...] = ()
        self._first_index: int | None = None  # Of the first task that has it.

    def __repr__(self) -> str:
        return f"<towline.Ref {self._address[0]}, of {self._address[2]} bytes>"

    def __reduce__(self) -> NoReturn:
        raise pickle.PicklingError("what Executor.put returns is only for that Executor's tasks")


class Packed(NamedTuple):
    """A pickle, the stored objects that it names, and what the Pickler has noted of it."""

    data: bytes
    needs: dict[str, Namespace]
    refs: tuple[Ref[Any], ...]
    held: Mapping[Path, object] = types.MappingProxyType({})
    copied: tuple[Any, ...] = ()


class _Pickler(Pickler):
    """For what goes from the caller to the processes.

    Attributes:
        lasting: It pickles what many calls share, and not the arguments of one.
        shared_generators: How many random generators it has met that calls share.
    """

    def __init__(self, owner: object, is_local: bool, streams: generators.Streams) -> None:
        super().__init__()
        self.lasting = False
        self.shared_generators = 0
        self._owner = owner
        self._is_local = is_local
        self._streams = streams
        self._refs: list[Ref[Any]] = []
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
            self._refs.append(value)
            self.needs.update(value._needs)
            if value._first_index is None:
                value._first_index = self._streams.next_index()
            return generators.fetch, (value._first_index, *value._address, True)
        elif generators.is_generator(kind):
            reduced = super().reducer_override(value)
            if reduced is NotImplemented and (self.lasting or id(value) in self._captured):
                self.shared_generators += 1
                return self._streams.reduce(value)
            return reduced
        elif (mapping := mapped.mapping_of(value)) is not None:
            return mapped.reduce(value, mapping, self._is_local)
        return super().reducer_override(value)

    def take(self, data: bytes) -> Packed:
        packed = Packed(data, self.needs, tuple(self._refs), self.held, tuple(self.copied))
        self.needs, self.held = {}, {}
        self.copied.clear()
        self._refs.clear()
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

    def __init__(
        self,
        owner: object,
        is_local: bool,
        store: Callable[[bytes], Ref[Any]],
        next_index: Callable[[], int],
    ) -> None:
        """`store` returns a Ref of `owner`, and `next_index` the index of the next task."""
        self._unsent: Sized = ()  # Tasks that are pickled, and have no index yet.
        self._streams = generators.Streams(lambda: next_index() + len(self._unsent))
        self.pickler = _Pickler(owner, is_local, self._streams)
        self._spotter = _ListSpotter(owner, is_local, self._streams)
        self._store = store

    def pack(self, value: object, defining: str | None = None, like: bytes | None = None) -> Packed:
        """Pickles what many calls share. The other arguments are those of `Pickler.dumps`."""
        pickler, seen = self.pickler, self._streams.generators_seen
        pickler.lasting = True
        try:
            data = pickler.dumps(value, defining, like)
            if pickler.shared_generators > 1 and self._streams.generators_seen > seen:
                self._spotter.take(self._spotter.dumps(value, defining))
                data = pickler.dumps(value, defining, like)
            return pickler.take(data)
        except BaseException:
            pickler.take(b"")
            raise
        finally:
            pickler.lasting = False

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

    def pack_call(self, call: object) -> Packed:
        try:
            return self.pickler.take(self.pickler.dumps(call))
        except BaseException:
            self.pickler.take(b"")
            raise

    def pack_each(
        self, values: Iterable[object], max_bytes: int
    ) -> tuple[list[bytes | Exception], Packed]:
        """Pickles values until they take `max_bytes`. The second part has the needs of them all."""
        pickles: list[bytes | Exception] = []
        dumps, atoms, protocol = self.pickler.dumps, ATOMS, pickle.HIGHEST_PROTOCOL
        self._unsent = pickles
        try:
            for value in values:
                data = pickle.dumps(value, protocol) if type(value) in atoms else dumps(value)
                pickles.append(data)
                max_bytes -= len(data)
                if max_bytes <= 0:
                    break
        except Exception as error:
            pickles.append(error)
        finally:
            self._unsent = ()
        return pickles, self.pickler.take(b"")

    def put(self, value: T) -> Ref[T]:
        self._streams.is_putting = True
        try:
            packed = self.pack(value)
        finally:
            self._streams.is_putting = False
        ref = self._store(packed.data)
        ref._needs, ref._refs = packed.needs, packed.refs
        return ref

    def stow(self, data: bytes, max_bytes: int) -> tuple[Stowed, tuple[Ref[Any], ...]]:
        """Stores `data` if it is larger. The second part must be kept while the first is in use."""
        if len(data) <= max_bytes:
            return data, ()
        ref = self._store(data)
        return ref._address, (ref,)

    def shrink(self, packed: Packed) -> Packed:
        """Returns a small pickle of the same value."""
        if len(packed.data) <= LARGE_BYTES:
            return packed
        ref = self._store(packed.data)
        data = pickle.dumps(Recipe(receiver.fetch, *ref._address, False))
        return Packed(data, packed.needs, (*packed.refs, ref))
