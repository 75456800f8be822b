"""Encodes data, so that equal values get equal bytes however they were built, and no others do."""

from __future__ import annotations

import abc
import hashlib
import marshal
import os
import pathlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from towline.executor.identity import objects
from towline.executor.identity.leads import Found, Kind, Lead, pack, shorten
from towline.executor.identity.origins import Origins
from towline.executor.identity.places import Places
from towline.executor.identity.sources import Sources
from towline.executor.identity.terms import Identity, Unidentifiable

SCALARS = frozenset({int, float, bool, complex, type(None)})
_FLAT = SCALARS | {str}

# A longer sequence is a mass of data. Only those of its strings that name files are of interest.
_FEW = 64

# How many objects may be encoded again because sets hold them in cycles.
_MAX_REPEATS = 200_000


class Context(NamedTuple):
    """What all encoders of an Identifier share."""

    stand_in: Callable[[object], Identity | None]
    kinds: tuple[type, ...]
    origins: Origins
    places: Places
    sources: Sources


class ValueEncoder(abc.ABC):
    """Is for one moment: it assumes that nothing changes between its calls.

    A shared object is encoded like a copy. Only within a cycle does an encoding refer to another,
    by how many objects were opened after that. As in Tarjan's algorithm for strongly connected
    components, an object stays *open* until all of its cycle is encoded.

    Attributes:
        found: What the encodings so far refer to.
    """

    def __init__(self, context: Context) -> None:
        self.found: list[Found] = []
        self._context = context
        # These two are by id, and hold the object so that no other gets that.
        self._done: dict[int, tuple[object, bytes, Collection[Found]]] = {}
        self._open: dict[int, tuple[object, int]] = {}
        self._lowest = 0  # The first open object that the present one refers to.
        self._sets = 0  # How many are being encoded.
        self._repeats = 0
        self._met_cycle = False

    def restart(self) -> None:
        """Prepares for another value, whose encoding must not depend on the earlier ones."""
        self.found = []
        if self._met_cycle or self._open:
            self._done.clear()
            self._open.clear()
            self._met_cycle, self._lowest, self._sets, self._repeats = False, 0, 0, 0

    def encode(self, value: Any) -> bytes:
        kind = type(value)
        if kind in SCALARS:
            return shorten(marshal.dumps(value, 2))
        if kind is str:
            self.found.append(value)
            return shorten(marshal.dumps(self._context.places.relocate(value), 2))
        if kind is bytes and len(value) <= _FEW:
            return marshal.dumps(value, 2)
        if (kind is tuple or kind is list or kind is dict) and len(value) <= _FEW // 2:
            items = [*value, *value.values()] if kind is dict else value
            if data := self._flat(kind.__name__, items):
                return data
        if done := self._done.get(key := id(value)):
            self.found += done[2]
            return done[1]
        if opened := self._open.get(key):
            self._lowest = min(self._lowest, opened[1])
            return pack("back", len(self._open) - opened[1])

        index, start, lowest = len(self._open), len(self.found), self._lowest
        self._open[key], self._lowest = (value, index), index
        data = shorten(self._take_apart(value))
        if self._lowest < index:
            self._lowest = min(self._lowest, lowest)
            return data
        self._lowest = lowest
        found = self.found[start:] = set(self.found[start:])
        if len(self._open) > index + 1:
            self._close_cycle(index + 1, data, found)
        self._open.popitem()
        self._done[key] = value, data, found
        return data

    def sequence(self, tag: str, items: Sequence[object]) -> bytes:
        return self._flat(tag, items) or pack(tag, *map(self.encode, items))

    @abc.abstractmethod
    def _code(self, value: Any) -> bytes | None:
        """Encodes a function, class or module, or what wraps one. Returns None for data."""

    @abc.abstractmethod
    def _named(self, value: Any, name: str) -> bytes:
        """Encodes an object that pickle would send by its name."""

    def _flat(self, tag: str, items: Sequence[Any]) -> bytes | None:
        """Returns None unless there are only numbers and strings, which go all at once."""
        kinds = set(map(type, items))
        if not kinds <= _FLAT:
            return None
        data = marshal.dumps(("flat", tag, *items), 2)
        if str in kinds:
            places = self._context.places
            texts = [item for item in items if type(item) is str]
            self.found += texts if len(items) <= _FEW else places.naming_files(texts)
            if places.may_be_in(data):
                data = pack(
                    "flat", tag, *(places.relocate(i) if type(i) is str else i for i in items)
                )
        return shorten(data)

    def _take_apart(self, value: Any) -> bytes:
        kind, context = type(value), self._context
        if kind is tuple or kind is list:
            return self.sequence(kind.__name__, value)
        if kind is dict:
            return pack("dict", self.sequence("", [*value]), self.sequence("", [*value.values()]))
        if kind is set or kind is frozenset:
            return pack(kind.__name__, *self._members(value))
        if kind is bytes:
            return pack("bytes", hashlib.sha256(value).digest())
        if issubclass(kind, context.kinds) and (other := context.stand_in(value)):
            if other.paths or other.parts:
                what = other.paths, (*other.parts.items(),), other.claims
                self.found.append(Lead(Kind.STAND_IN, "", what))
            return pack("stand-in", other.digest)
        if data := self._code(value):
            return data
        if kind is object:
            if name := context.origins.marker_name(value):
                return pack("marker", name)
            raise Unidentifiable("an `object()` that no global holds is like any other")
        if issubclass(kind, os.PathLike):
            self.found.append(Lead(Kind.PATH, "", path := os.fsdecode(value)))
            if issubclass(kind, pathlib.PurePath) and kind.__module__.startswith("pathlib"):
                return pack("path", kind.__name__, context.places.relocate(path))
        contents = objects.contents_of(value)
        if isinstance(contents, str):
            return self._named(value, contents)
        return pack("object", *map(self.encode, contents))

    def _members(self, members: Collection[object]) -> list[bytes]:
        """Encodes each as if it came first."""
        if len(members) > _FEW and set(map(type, members)) == {str}:
            places, texts = self._context.places, list(map(str, members))
            self.found += places.naming_files(texts)
            return sorted(marshal.dumps(places.relocate(text), 2) for text in texts)
        encodings, size = [], len(self._open)
        self._sets += 1
        for member in members:
            encodings.append(self.encode(member))
            self._forget_after(size)
        self._sets -= 1
        return sorted(encodings)

    def _close_cycle(self, size: int, whole: bytes, found: Collection[Found]) -> None:
        """The others in a cycle are known from now on by their places in it."""
        self._met_cycle = True
        if self._sets:  # Then those places depend on the order of the set.
            self._forget_after(size)
        while len(self._open) > size:
            key, (value, index) = self._open.popitem()
            self._done[key] = value, shorten(pack("within", whole, index - size)), found

    def _forget_after(self, size: int) -> None:
        while len(self._open) > size:
            self._open.popitem()
            self._repeats += 1
        if self._repeats > _MAX_REPEATS:
            raise Unidentifiable("its sets hold too many objects that refer to each other")
