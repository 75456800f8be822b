"""Where the globals of the caller's `__main__` arrive. pickler.py tells how they travel."""

from __future__ import annotations

import builtins
import collections
import logging
import pickle
import sys
import types
from collections.abc import Callable, Collection

from towline.executor.pickling import pickler, receiver
from towline.executor.pickling.loader import Loader
from towline.executor.pickling.stored import StoredObjects

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Bytes, or the address of a stored object that has them.
Stowed = bytes | tuple[int, bytes, int]

# `data` is a global's pickle, which is empty if it was deleted. `keys` is the pickled keys of its
# parts. Both are stowed. `version` is new whenever the global has changed, and `binding` whenever
# its name was bound to another object.
Definition = collections.namedtuple("Definition", ["binding", "version", "data", "keys"])


class MainModule(types.ModuleType):
    """The `__main__` of a process that runs tasks. It loads a global when a pickle asks for it."""

    __slots__ = (
        "_adapted",
        "_code",
        "_holders",
        "_is_actors",
        "_loaded",
        "_loader",
        "_needed",
        "_objects",
        "_own",
        "_wanted",
    )

    def __init__(self, objects: StoredObjects) -> None:
        super().__init__("__main__")
        vars(self)["__builtins__"] = builtins  # C code that imports looks for it in its caller.
        self._objects = objects
        self._holders: dict[str, set[int]] = {}  # The globals that hold stored objects, and which.
        self._loader = Loader()
        self._loaded: dict[str, int] = {}  # The version of each.
        self._wanted: dict[str, Definition] = {}
        self._needed: Collection[str] = ()
        self._is_actors = False
        self._code: dict[str, tuple[object, int]] = {}  # Functions and the like, and their hashes.
        self._own: set[str] = set()  # What the initializer has assigned to.
        # The binding of each that it has changed in place, and whether the user was told.
        self._adapted: dict[str, tuple[int, bool]] = {}

    def define(self, definitions: dict[str, Definition], optional: set[str]) -> None:
        """Sets the globals that the sender has changed. The others keep what tasks did to them."""
        self._needed = definitions.keys()
        changed = {
            name: definition
            for name, definition in definitions.items()
            if self._loaded.get(name) != definition.version and not self._keeps(name, definition)
        }
        for name in changed:
            self._forget(name)
        self._wanted = {name: definition for name, definition in changed.items() if definition.data}
        self._loaded |= {name: changed[name].version for name in changed.keys() - self._wanted}
        try:
            # The last were found as the needs of the first.
            for name in reversed(list(self._wanted)):
                try:
                    if name not in self._loaded:
                        self._load(name)
                except Exception:
                    if name not in optional:
                        raise
        finally:
            self._wanted = {}

    def initialize(self, definitions: bytes, call: bytes) -> None:
        """Runs the initializer. What that does to globals is not undone by later versions."""
        defined, optional = pickle.loads(definitions)
        self.define(defined, optional)
        initializer: Callable[[], object] = pickle.loads(call)
        before = vars(self).copy()
        hashes = {name: _hash(name, before[name]) for name in defined if name in before}
        initializer()
        self._own = {name for name, now in vars(self).items() if before.get(name, self) is not now}
        self._adapted = {
            name: (defined[name].binding, False)
            for name in hashes.keys() - self._own
            if _hash(name, before[name]) != hashes[name]
        }

    def own_names(self) -> frozenset[str]:
        return frozenset(self._own)

    def become_actors(self) -> None:
        """The globals are an actor's state, which other callers than their sender must not undo."""
        self._is_actors = True

    def held_objects(self) -> set[int]:
        """The numbers of the stored objects that the calls of the last `define` can reach."""
        names = self._holders.keys() & {*self._needed, *self._own, *self._adapted}
        return set().union(*(self._holders[name] for name in names))

    def forget_users(self, numbers: set[int]) -> None:
        """The next `define` loads again the globals that hold any of these stored objects."""
        for name in self._holders.keys() - self._own - self._adapted.keys():
            if not numbers.isdisjoint(self._holders[name]):
                self._forget(name)

    def __getattr__(self, name: str) -> object:
        if name not in self._wanted:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return self._load(name)

    def _keeps(self, name: str, definition: Definition) -> bool:
        if self._is_actors and name in vars(self) and not self._is_from_sender(name, definition):
            value, data_hash = self._code.get(name, (self, 0))
            if vars(self)[name] is not value or hash(definition.data) == data_hash:
                return True
        binding, told = self._adapted.get(name, (None, False))
        if binding != definition.binding:
            return name in self._own
        if not told:
            self._adapted[name] = definition.binding, True
            logging.getLogger("towline").warning(
                "both the initializer and the caller have changed the global `%s` in place, and "
                "calls keep the initializer's; to replace it, bind the name to another object",
                name,
            )
        return True

    def _is_from_sender(self, name: str, definition: Definition) -> bool:
        loaded = self._loaded.get(name, -1)
        return receiver.counter_of(loaded) == receiver.counter_of(definition.version)

    def _load(self, name: str) -> object:
        definition = self._wanted[name]
        try:
            keys = pickle.loads(self._read(definition.keys))
            with self._objects.noting_uses() as uses:
                value = self._loader.load(name, self._read(definition.data), keys)
            vars(self)[name] = value
            if isinstance(value, pickler.NAMED) or type(value) in pickler.ATOMS:
                self._code[name] = value, hash(definition.data)
            if uses:
                self._holders[name] = uses
        except BaseException as error:
            self._forget(name)
            error.add_note(f"while unpickling the global `{name}` of __main__")
            raise
        self._loaded[name] = definition.version
        return value

    def _read(self, stowed: Stowed) -> bytes | memoryview:
        return stowed if isinstance(stowed, bytes) else self._objects.read(*stowed[1:])

    def _forget(self, name: str) -> None:
        vars(self).pop(name, None)
        self._loaded.pop(name, None)
        self._adapted.pop(name, None)
        self._holders.pop(name, None)
        self._code.pop(name, None)
        self._loader.forget(name)


class _HashingPickler(pickler.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if "numpy" in sys.modules:
            from towline.executor.pickling import mapped

            if mapped.mapping_of(value) is not None:  # It may be huge, and is not ours alone.
                return tuple, ()
        return super().reducer_override(value)


def _hash(name: str, value: object) -> int | None:
    if type(value) in pickler.ATOMS or isinstance(value, types.ModuleType):
        return None
    try:
        return hash(_HashingPickler().dumps(value, name))
    except Exception:
        return None
