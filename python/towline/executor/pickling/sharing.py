"""Finds the objects that several globals hold, so that a process makes each only once.

Each global has a whole pickle of its own. Its *parts* are the mutable objects in that, and each has
a *key*. Globals that hold the same object give it the same key, and a process that has an object
under that key uses it again. A part keeps its key for as long as an unchanged global holds it.
"""

from __future__ import annotations

import enum
import io
import logging
import operator
import pickle
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from towline.executor.pickling import receiver

# By id, each object that a pickler has met, after the index by which the pickle refers to it.
Memo = dict[int, tuple[int, Any]]

# What these can hash by its value is immutable. A class of the user's may be either.
_TRUSTED = sys.stdlib_module_names | {"numpy", "pandas"}

# A process has one of each anyway.
_UNIQUE = (type, types.ModuleType, enum.Enum, logging.Logger)


class Parts:
    """The parts of one global. It holds them weakly where it can, so that they are free to end.

    Attributes:
        indices: The index of each, by its id. That of a part that has ended may be another's.
        references: What a pickler writes for `objects()` straight after the global, as long as that
            holds these very objects and not just equal ones.
    """

    def __init__(self, memo: Memo, copied: Iterable[object]) -> None:
        """Empties `memo`. `copied` is that of the Pickler."""
        kinds = set(filter(_is_mutable, set(map(type, _objects_of(memo)))))
        parts = _take_parts(memo, kinds, copied)
        self.indices = dict(zip(parts, map(operator.itemgetter(0), parts.values()), strict=True))
        # An array that has a weak reference can never be resized.
        weak = {kind for kind in kinds if kind.__weakrefoffset__ and _package_of(kind) != "numpy"}
        self._weak = [weakref.ref(part) for part in _objects_of(parts) if type(part) in weak]
        self._strong = [part for part in _objects_of(parts) if type(part) not in weak]
        pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.memo = parts
        pickler.dump(self.objects())
        self.references = file.getvalue()

    def objects(self) -> list[object]:
        return [*self._strong, *map(operator.call, self._weak)]


class Sharing:
    """The parts of the globals as they were last sent, and their keys. For one thread at a time."""

    def __init__(self) -> None:
        self._parts: dict[str, Parts] = {}
        self._keys: dict[str, dict[int, int]] = {}  # By the part's index.
        self._new_keys = receiver.count_apart()

    def parts_of(self, name: str) -> Parts:
        return self._parts.get(name, NO_PARTS)

    def holders(self, indices: dict[int, int]) -> list[str]:
        """Returns the globals that had a part with any of those ids."""
        ids = indices.keys()
        return [
            name
            for name, parts in (self._parts.items() if ids else ())
            if not ids.isdisjoint(parts.indices.keys())
        ]

    def add(self, name: str, parts: Parts) -> dict[int, int]:
        """Returns the key of each part, by its index. The other holders must be unchanged."""
        keys = dict(zip(parts.indices.values(), self._new_keys, strict=False))
        for holder in self.holders(parts.indices):
            theirs, their_keys = self._parts[holder], self._keys[holder]
            for part in parts.indices.keys() & map(id, theirs.objects()):
                keys[parts.indices[part]] = their_keys[theirs.indices[part]]
        if keys:
            self._keys[name], self._parts[name] = keys, parts
        return keys

    def remove(self, name: str) -> Parts:
        parts = self._parts.pop(name, NO_PARTS)
        self._keys.pop(name, None)
        return parts

    def replace(self, name: str, parts: Parts) -> bool:
        """Takes equal objects for a global's parts, unless that changes what it shares."""
        old = self.parts_of(name).indices
        moved = dict(parts.indices.items() ^ old.items())
        if set(self.holders(moved)) - {name} or set(parts.indices.values()) - set(old.values()):
            return False
        if old:
            self._parts[name] = parts
        return True


def _take_parts(memo: Memo, kinds: set[type], copied: Iterable[object]) -> Memo:
    parts = {key: entry for key, entry in memo.items() if type(entry[1]) in kinds}
    closures = [id(f) for f in copied if isinstance(f, types.FunctionType) and f.__closure__]
    parts |= {key: memo[key] for key in closures if key in memo}
    memo.clear()

    # An instance arrives with a `__dict__` of its own. All tables of pandas hold one `_metadata`.
    unwanted = [id(vars(part)) for part in _objects_of(parts) if type(part).__dictoffset__]
    unwanted += [id(getattr(k, "_metadata", None)) for k in kinds if _package_of(k) == "pandas"]
    while True:
        for key in unwanted:
            parts.pop(key, None)
        # Only `parts` and `map` hold what was made just to be pickled, once its holders are gone.
        counts = zip(parts, map(sys.getrefcount, _objects_of(parts)), strict=True)
        if not (unwanted := [key for key, count in counts if count <= 2]):
            return parts


def _objects_of(memo: Memo) -> Iterator[Any]:
    return map(operator.itemgetter(1), memo.values())


def _is_mutable(kind: type) -> bool:
    if kind in (object, types.FunctionType) or issubclass(kind, _UNIQUE):
        return False
    hashes: object = kind.__hash__
    return hashes is None or hashes is object.__hash__ or _package_of(kind) not in _TRUSTED


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


NO_PARTS = Parts({}, ())
