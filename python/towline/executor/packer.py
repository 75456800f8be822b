"""Turns an Executor's calls into inputs, and into the context that they need."""

from __future__ import annotations

import functools
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from towline.executor import child, pickling
from towline.executor.classes import MAIN_NAMES
from towline.executor.pickling import Namespace, Recipe

T = TypeVar("T")

# A larger function or global is stored once. A global of this size is also not pickled again to
# see whether it has changed.
LARGE_BYTES = 64 * 1024

# What is sent again only when its name is bound to something else.
_CODE = (*pickling.NAMED, types.ModuleType)

_UNBOUND = object()


class Ref(Generic[T]):
    """Stands for an object that `Executor.put` has stored. A task gets the object in its place.

    The object is dropped when this is garbage, and no unfinished task has it.
    """

    def __init__(self, owner: object, number: int, digest: bytes, size: int) -> None:
        self._owner = owner
        self._address = (number, digest, size)
        self._needs: dict[str, Namespace] = {}
        self._refs: tuple[Ref[Any], ...] = ()

    def __repr__(self) -> str:
        return f"<towline.Ref {self._address[0]}, of {self._address[2]} bytes>"

    def __reduce__(self) -> NoReturn:
        raise pickle.PicklingError("what Executor.put returns is only for that Executor's tasks")


class Packed(NamedTuple):
    """A pickle, the globals of `__main__` that it needs, and the stored objects that it names."""

    data: bytes
    needs: dict[str, Namespace]
    refs: tuple[Ref[Any], ...]


class _Pickler(pickling.Pickler):
    def __init__(self, owner: object) -> None:
        super().__init__()
        self.refs: list[Ref[Any]] = []
        self._owner = owner

    def reducer_override(self, value: Any) -> Any:
        if type(value) is object:  # A marker stays the one that the script compares it with.
            main = vars(sys.modules["__main__"])
            name = next((name for name, known in main.copy().items() if known is value), None)
            if name and name != self._defining:
                self.needs[name] = main
                return pickling.import_name, ("__main__", name)
        if type(value) is not Ref or value._owner is not self._owner:
            return super().reducer_override(value)
        self.refs.append(value)
        self.needs.update(value._needs)
        return child.fetch, (*value._address, True)

    def take(self, data: bytes) -> Packed:
        packed = Packed(data, self.needs, tuple(self.refs))
        self.needs = {}
        self.refs.clear()
        return packed


def _home_of(name: str, value: object) -> str | None:
    for module_name, module in sys.modules.copy().items():
        if module_name not in MAIN_NAMES and getattr(module, "__dict__", {}).get(name) is value:
            return module_name
    return None


class Packer:
    """Remembers the globals that it has pickled. For one thread at a time."""

    def __init__(self, owner: object, store: Callable[[bytes], Ref[Any]]) -> None:
        """`store` returns a Ref of `owner`."""
        self._pickler = _Pickler(owner)
        self._store = store
        # By name: the value, whether it may change in place, and its pickle.
        self._globals: dict[str, tuple[object, bool, Packed]] = {}
        self._initializers: set[str] = set()  # The globals that are the initializer's.
        self._latest: tuple[dict[str, bytes], Packed] = ({}, Packed(pickle.dumps({}), {}, ()))

    def pack(self, value: object, defining: str | None = None) -> Packed:
        try:
            return self._pickler.take(self._pickler.dumps(value, defining))
        except BaseException:
            self._pickler.take(b"")
            raise

    def pack_each(
        self, values: Iterable[object], max_bytes: int
    ) -> tuple[list[bytes | Exception], Packed]:
        """Pickles values until they take `max_bytes`. The second part has the needs of them all."""
        pickles: list[bytes | Exception] = []
        dumps, atoms, protocol = self._pickler.dumps, pickling.ATOMS, pickle.HIGHEST_PROTOCOL
        for value in values:
            try:
                data = pickle.dumps(value, protocol) if type(value) in atoms else dumps(value)
            except Exception as error:
                pickles.append(error)
                break
            pickles.append(data)
            max_bytes -= len(data)
            if max_bytes <= 0:
                break
        return pickles, self._pickler.take(b"")

    def put(self, value: T) -> Ref[T]:
        packed = self.pack(value)
        ref = self._store(packed.data)
        ref._needs, ref._refs = packed.needs, packed.refs
        return ref

    def shrink(self, packed: Packed) -> Packed:
        """Returns a small pickle of the same value."""
        if len(packed.data) <= LARGE_BYTES:
            return packed
        ref = self._store(packed.data)
        data = pickle.dumps(Recipe(child.fetch, *ref._address, False))
        return Packed(data, packed.needs, (*packed.refs, ref))

    def define(self, needs: dict[str, Namespace]) -> Packed:
        """Pickles a dict of the pickles of those globals, and of all that they need in turn."""
        definitions: dict[str, bytes] = {}
        refs: list[Ref[Any]] = []
        wanted = list(needs.items())
        for name, namespace in wanted:
            if name in definitions or name in self._initializers:
                continue
            if packed := self._pack_global(name, namespace.get(name, _UNBOUND)):
                definitions[name] = packed.data
                refs += packed.refs
                wanted += packed.needs.items()
        if definitions != self._latest[0]:
            packed = Packed(pickle.dumps(definitions), {}, tuple(refs))
            self._latest = definitions, self.shrink(packed)
        return self._latest[1]

    def _pack_global(self, name: str, value: object) -> Packed | None:
        if value is _UNBOUND:  # A builtin, or one that a task or the initializer makes.
            return None
        known = self._globals.get(name)
        if known and known[0] is value and not known[1]:
            return known[2]
        try:
            packed = self._pack_or_import(name, value)
        except Exception as error:
            if name in self._pickler.assigned:  # Then the worker makes its own.
                return None
            error.add_note(
                f"while pickling the global `{name}` of __main__; "
                "an initializer can make it in each worker instead"
            )
            raise
        fixed = (
            type(value) in pickling.ATOMS
            or type(value) is object
            or isinstance(value, (*_CODE, Ref))
        )
        mutable = not fixed and len(packed.data) <= LARGE_BYTES
        packed = self.shrink(packed)
        self._globals[name] = value, mutable, packed
        return packed

    def _pack_or_import(self, name: str, value: object) -> Packed:
        """What `from module import name` gave is imported again, if a copy will not do."""
        try:
            packed = self.pack(value, defining=name)
        except Exception:
            if home := _home_of(name, value):
                return self.pack(Recipe(pickling.import_name, home, name))
            raise
        if type(value) is object and (home := _home_of(name, value)):  # A marker, to compare with.
            return self.pack(Recipe(pickling.import_name, home, name))
        return packed

    def pack_initializer(
        self, function: Callable[..., object], arguments: tuple[Any, ...]
    ) -> Packed:
        """Returns a step of the setup. The globals that it sets are never sent after this."""
        if isinstance(function, types.FunctionType):
            module = sys.modules.get(function.__module__)
            assigns = pickling.global_names(function.__code__)[1]
            if module and vars(module) is function.__globals__ and assigns:
                self._pickler.initialized = function.__globals__
        call = self.shrink(self.pack(functools.partial(function, *arguments)))
        definitions = self.define(call.needs)
        # It may change these in place, which a change in place here must not undo.
        self._globals = {name: (known[0], False, known[2]) for name, known in self._globals.items()}
        self._initializers = set(self._pickler.assigned)
        step = functools.partial(child.run_initializer, definitions.data, call.data)
        return Packed(pickle.dumps(step), {}, call.refs + definitions.refs)
