"""Where the caller's globals arrive. pickling.py tells how they travel."""

from __future__ import annotations

import builtins
import collections
import contextlib
import logging
import pickle
import sys
import types
from collections.abc import Callable

from towline.executor import pickling, places
from towline.executor.loader import Loader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Bytes, or the address of a stored object that has them.
Stowed = bytes | tuple[int, bytes, int]

# `data` is a global's pickle, which is empty if it was deleted. `keys` is the pickled keys of its
# parts. Both are stowed. `version` is new whenever the global has changed, and `binding` whenever
# its name was bound to another object.
Definition = collections.namedtuple("Definition", ["binding", "version", "data", "keys"])

# The binding of an object that a module's import has made.
IMPORTED = 0


class MainModule(types.ModuleType):
    """The `__main__` of a process that runs tasks. It loads a global when a pickle asks for it.

    It also sets the places in the user's modules that the caller has changed.
    """

    __slots__ = ("_adapted", "_fetch", "_loaded", "_loader", "_originals", "_own", "_wanted")

    def __init__(self, fetch: Callable[[int, bytes, int], bytes]) -> None:
        super().__init__("__main__")
        vars(self)["__builtins__"] = builtins  # C code that imports looks for it in its caller.
        self._fetch = fetch
        self._loader = Loader()
        self._loaded: dict[str, int] = {}  # The version of each.
        self._wanted: dict[str, Definition] = {}
        self._originals: dict[str, object] = {}  # What each place had before it was set.
        self._own: set[str] = set()  # What the initializer has assigned to.
        # The binding of each that it has changed in place, and whether the user was told.
        self._adapted: dict[str, tuple[int, bool]] = {}

    def define(
        self, definitions: dict[str, Definition], optional: set[str], changed_places: list[str]
    ) -> None:
        """Sets the globals that the sender has changed. The others keep what tasks did to them."""
        for name in self._originals.keys() - changed_places:  # A later task has overtaken this one.
            if name not in self._own and name not in self._adapted:
                self._forget(name)
        changed = {
            name: definition
            for name, definition in definitions.items()
            if self._loaded.get(name) != definition.version and not self._keeps(name, definition)
        }
        for name in changed:
            self._forget(name)
            if places.is_place(name) and not changed[name].data:
                with contextlib.suppress(Exception):  # Its module may be missing here.
                    self._set(name, places.UNBOUND)
        self._wanted = {name: definition for name, definition in changed.items() if definition.data}
        self._loaded |= {name: changed[name].version for name in changed.keys() - self._wanted}
        try:
            # The last were found as the needs of the first.
            for name in reversed(list(self._wanted)):
                try:
                    if name not in self._loaded:
                        self._load(name)
                except Exception as error:
                    if name not in optional:
                        raise
                    if places.is_place(name):
                        self._loaded[name] = changed[name].version
                        logging.getLogger("towline").warning(
                            "calls keep their own `%s`, since the caller's cannot be unpickled: %r",
                            name.replace(":", "."),
                            error,
                        )
        finally:
            self._wanted = {}

    def initialize(self, definitions: bytes, call: bytes, unchanged: list[str]) -> None:
        """Runs the initializer. What that does to globals is not undone by later versions.

        `unchanged` has the places that it uses, and that are not among the definitions.
        """
        defined, optional, changed_places = pickle.loads(definitions)
        self.define(defined, optional, changed_places)
        initializer: Callable[[], object] = pickle.loads(call)
        bindings = dict.fromkeys(unchanged, IMPORTED) | {n: d.binding for n, d in defined.items()}
        before = self._values([*unchanged, *changed_places])
        hashes = {name: _hash(name, before[name]) for name in bindings if name in before}
        initializer()
        after = self._values([*unchanged, *changed_places])
        self._own = {name for name, now in after.items() if before.get(name, self) is not now}
        self._adapted = {
            name: (bindings[name], False)
            for name in hashes.keys() - self._own
            if _hash(name, before[name]) != hashes[name]
        }

    def __getattr__(self, name: str) -> object:
        if name not in self._wanted:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return self._load(name)

    def _values(self, wanted_places: list[str]) -> dict[str, object]:
        """Returns those of all globals, and of these places."""
        values = vars(self).copy()
        for place in wanted_places:
            with contextlib.suppress(Exception):  # Its module may be missing here.
                values[place] = places.find(place)
        return values

    def _keeps(self, name: str, definition: Definition) -> bool:
        binding, told = self._adapted.get(name, (None, False))
        if binding != definition.binding:
            return name in self._own
        if not told:
            self._adapted[name] = definition.binding, True
            logging.getLogger("towline").warning(
                "both the initializer and the caller have changed the global `%s` in place, and "
                "calls keep the initializer's; to replace it, bind the name to another object",
                name.replace(":", "."),
            )
        return True

    def _load(self, name: str) -> object:
        definition = self._wanted[name]
        try:
            keys = pickle.loads(self._read(definition.keys))
            value = self._loader.load(name, self._read(definition.data), keys)
            self._set(name, value)
        except BaseException as error:
            self._forget(name)
            error.add_note(f"while unpickling the global `{name}` of __main__")
            raise
        self._loaded[name] = definition.version
        return value

    def _read(self, stowed: Stowed) -> bytes:
        return stowed if isinstance(stowed, bytes) else self._fetch(*stowed)

    def _set(self, name: str, value: object) -> None:
        if places.is_place(name):
            original = places.find(name)
            places.assign(name, value)
            self._originals[name] = original
            if isinstance(value, pickling.CachedFunction):
                value.cache_clear()
        else:
            vars(self)[name] = value

    def _forget(self, name: str) -> None:
        if name in self._originals:  # The next version may refer to it by its name.
            with contextlib.suppress(Exception):  # A task has replaced its holder.
                places.assign(name, self._originals.pop(name))
        vars(self).pop(name, None)
        self._loaded.pop(name, None)
        self._adapted.pop(name, None)
        self._loader.forget(name)


class _HashingPickler(pickling.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if "numpy" in sys.modules:
            from towline.executor import mapped

            if mapped.mapping_of(value) is not None:  # It may be huge, and is not ours alone.
                return tuple, ()
        return super().reducer_override(value)


def _hash(name: str, value: object) -> int | None:
    if type(value) in pickling.ATOMS or isinstance(value, types.ModuleType):
        return None
    try:
        return hash(_HashingPickler().dumps(value, name))
    except Exception:
        return None
