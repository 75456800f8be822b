"""Finds the places that calls use, and that the caller has changed since their import.

A process imports the user's modules by itself, so only those places need to be sent. `Definitions`
sends them as it does the globals of `__main__`. places.py explains the terms.
"""

from __future__ import annotations

import dataclasses
import enum
import logging
import sys
import time
import types
from collections.abc import Iterable
from typing import Any

from towline.executor import fingerprints, places, witness
from towline.executor.classes import MAIN_NAMES
from towline.executor.effects import Effects
from towline.executor.fingerprints import Markers, Scan
from towline.executor.pickling import CachedFunction, Namespace
from towline.executor.places import UNBOUND

_log = logging.getLogger("towline")

# A loop of `submit` does not scan a larger value each time, for as long as it is as imported. It
# does in its first rounds, and then for that share of its time.
_LARGE_BYTES = 16 * 1024
_FIRST_ROUNDS = 2
_SCAN_SHARE = 0.05

_MAX_REMEMBERED = 1024


class Occasion(enum.Enum):
    MAP = enum.auto()  # It scans every value.
    SUBMIT = enum.auto()
    SUBMIT_AFTER_RESULT = enum.auto()  # An outer loop may have begun another round.


@dataclasses.dataclass
class _Place:
    """A place, as it was last seen."""

    path: str
    holder: object
    name: str
    value: Any
    uses: list[str] = dataclasses.field(default_factory=list)
    has_places: bool = False
    scan: Scan | None = None  # Only of what is as imported, and can change in place.

    # For a large value.
    length: int | None = None
    next_scan_time: float = 0.0
    skipped: int = 0
    # How often each point of the program has come to it, and the code whose ids name the point.
    rounds: dict[object, tuple[int, object]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class _Reach:
    """All that some uses lead to. It holds until a place is rebound or a holder changes in size."""

    places: dict[str, _Place] = dataclasses.field(default_factory=dict)
    sizes: dict[str, tuple[Any, int]] = dataclasses.field(default_factory=dict)
    missing: set[str] = dataclasses.field(default_factory=set)  # Modules not imported yet.
    caches: list[_Place] = dataclasses.field(default_factory=list)  # Under `functools.cache`.


class Watch:
    """For one thread at a time.

    Attributes:
        changed: The places that have been found changed, each with a namespace that has its value.
            They stay here, since a process may hold what they were changed to.
    """

    def __init__(self, effects: Effects, markers: Markers) -> None:
        """It adds the markers of the user's modules to `markers`."""
        self.changed: dict[str, Namespace] = {}
        self._effects = effects
        self._markers = markers
        self._testimony: witness.Testimony = {}
        self._asked: set[str] = set()
        self._places: dict[str, _Place] = {}
        self._imported: dict[str, object] = {}  # What each place held when it was last unchanged.
        self._reaches: dict[tuple[str, ...], _Reach] = {}

    def changes(self, uses: tuple[str, ...], occasion: Occasion) -> dict[str, Namespace]:
        """Returns those of `changed` that the uses lead to."""
        reach, changed = self._reach(uses, occasion), self.changed
        if not changed:
            return {}
        for cache in reach.caches:  # It is sent, by its name, so that it is emptied.
            if cache.path not in changed:
                own = self._reach((places.use_of(cache.path),), occasion)
                if not changed.keys().isdisjoint(own.places.keys()):
                    changed[cache.path] = {cache.path: cache.value}
        return {path: value for path, value in changed.items() if path in reach.places}

    def unchanged(self) -> list[str]:
        """Returns the other places that any uses have led to."""
        return [path for path in self._imported if path not in self.changed]

    def is_imported(self, path: str, value: object) -> bool:
        """Whether that is known to be the object which the import has put there."""
        return self._imported.get(path, self) is value

    def _reach(self, uses: tuple[str, ...], occasion: Occasion) -> _Reach:
        reach = self._reaches.get(uses)
        if reach is None or not self._holds(reach, occasion):
            if len(self._reaches) >= _MAX_REMEMBERED:
                self._reaches.clear()
            reach = self._reaches[uses] = self._explore(uses, occasion)
        return reach

    def _holds(self, reach: _Reach, occasion: Occasion) -> bool:
        for path, place in reach.places.items():
            if (
                places.member(place.holder, place.name) is not place.value
                or self._places.get(path) is not place
                or (place.scan and not self._is_as_scanned(place, place.scan, occasion))
            ):
                return False
        for table, size in reach.sizes.values():
            if len(table) != size:
                return False
        return not (reach.missing and any(map(sys.modules.__contains__, reach.missing)))

    def _explore(self, uses: Iterable[str], occasion: Occasion) -> _Reach:
        reach, wanted, seen = _Reach(), list(uses), set()

        def visit(path: str, holder: object, name: str) -> Any:
            if (key := f"{path}:{name}") not in reach.places:
                reach.places[key] = self._look(key, holder, name, occasion)
            return reach.places[key].value

        def take(path: str, holders: list[object]) -> None:
            """Adds all that the last of `holders` has, which is at `path` and within the others."""
            table = places.table_of(holders[-1])
            reach.sizes[path] = table, len(table)
            names = [*places.members(holders[-1]), *self._testimony.get(path, ())]
            names += [p.rpartition(":")[2] for p in self.changed if p.rpartition(":")[0] == path]
            for name in dict.fromkeys(names):
                follow(path, holders, name)

        def follow(path: str, holders: list[object], name: str) -> None:
            value = visit(path, holders[-1], name)
            place = reach.places[f"{path}:{name}"]
            wanted.extend(place.uses)
            is_new = place.path not in reach.sizes and id(value) not in map(id, holders)
            if place.has_places and is_new:
                take(place.path, [*holders, value])

        for use in wanted:
            if use in seen:
                continue
            seen.add(use)
            path, _, names = use.partition(":")
            name, _, rest = names.partition(".")
            if (module := sys.modules.get(path)) is None:
                reach.missing.add(path)
            elif places.is_own(path) or (path in MAIN_NAMES and name):
                self._hear_of(path)
                if not name:
                    take(path, [module])
                elif places.is_pythons(name, vars(module).get(name)):
                    continue
                elif issubclass(type(value := visit(path, module, name)), types.ModuleType):
                    wanted.append(f"{value.__name__}:{rest}")
                else:
                    follow(path, [module], name)
                    if value is UNBOUND and "__getattr__" in vars(module):
                        wanted.append(f"{path}:__getattr__")
        reach.caches = [
            p for p in reach.places.values() if p.has_places and type(p.value) is CachedFunction
        ]
        return reach

    def _hear_of(self, module: str) -> None:
        """Gets the testimony on a module, and on those that come with it."""
        if module in self._testimony or module in self._asked or module in MAIN_NAMES:
            return
        self._effects.require(module)  # Its import may change others, which the witness will see.
        testimony = witness.ask(list(filter(places.is_own, self._effects.imports)))
        self._asked.add(module)
        news = sorted(filter(places.is_own, testimony.keys() - self._testimony))
        self._testimony = testimony | self._testimony
        for path in news:
            for name, value in places.members(sys.modules[path]).items():
                if fingerprints.is_marker(value) and self._is_as_imported(f"{path}:{name}", value):
                    fingerprints.add_marker(value, f"{path}:{name}", self._markers)

    def _is_as_imported(self, place: str, value: object) -> bool:
        path, _, name = place.rpartition(":")
        original = self._testimony[path].get(name)
        return fingerprints.fingerprint(value, place, self._markers) == original

    def _look(self, path: str, holder: object, name: str, occasion: Occasion) -> _Place:
        value, old = places.member(holder, name), self._places.get(path)
        if (
            old
            and old.holder is holder
            and old.value is value
            and (not old.scan or self._is_as_scanned(old, old.scan, occasion))
        ):
            return old
        place = _Place(path, holder, name, value)
        if not self.is_imported(path, value):
            self._imported.pop(path, None)
        if path.partition(":")[0] not in MAIN_NAMES:  # There it only leads to a module.
            if not self._compare(place) or path in self.changed:
                place.scan = None
                self.changed[path] = {} if value is UNBOUND else {path: value}
            else:
                self._imported[path] = value
        self._places[path] = place
        return place

    def _compare(self, place: _Place) -> bool:
        """Fills in the rest of `place`. Returns whether a process's own value will do for it."""
        value = place.value
        marks = self._testimony.get(place.path.rpartition(":")[0])
        original = marks and marks.get(place.name)
        if value is UNBOUND:
            return not original
        mark = fingerprints.fingerprint(value, place.path, self._markers)
        if fingerprints.is_own_code(value):
            place.uses = fingerprints.uses_in(value)
        if not mark.digest:
            # Without testimony, all data counts as changed, and no code.
            is_same = original.label == mark.label if original else marks is None
            place.has_places = is_same and fingerprints.has_places(value, place.path, mark)
            place.uses += Scan(type(value) if place.has_places else value).uses
            return is_same
        if mark != original:
            return False
        scan = self._scan(place)
        place.uses, place.scan = scan.uses, None if fingerprints.is_fixed(value) else scan
        return True

    def _scan(self, place: _Place) -> Scan:
        began = time.monotonic()
        scan = Scan(place.value)
        place.next_scan_time = began + (time.monotonic() - began) / _SCAN_SHARE
        place.length = _length_of(place.value)
        return scan

    def _is_as_scanned(self, place: _Place, scan: Scan, occasion: Occasion) -> bool:
        if scan.size > _LARGE_BYTES and occasion is not Occasion.MAP and _may_skip(place, occasion):
            place.skipped += 1
            return True
        if self._scan(place).digest == scan.digest:
            place.skipped = 0
            return True
        if place.skipped and occasion is Occasion.SUBMIT:
            _log.warning(
                "the large `%s` was changed in place during a loop of submit, which up to %d of "
                "its calls may have missed; from now on every submit checks it",
                place.path.replace(":", "."),
                place.skipped,
            )
        del self._places[place.path]
        return False


def _may_skip(place: _Place, occasion: Occasion) -> bool:
    """Only a loop comes to the same point of the program again."""
    codes, point = [], [occasion.value]
    frame: types.FrameType | None = sys._getframe()
    while frame:
        codes.append(code := frame.f_code)
        point += id(code), frame.f_lasti
        frame = frame.f_back
    rounds, _ = place.rounds.get(key := tuple(point), (0, None))
    if rounds >= _FIRST_ROUNDS:
        return place.length == _length_of(place.value) and time.monotonic() < place.next_scan_time
    if len(place.rounds) >= _MAX_REMEMBERED:
        place.rounds.clear()
    place.rounds[key] = rounds + 1, codes
    return False


def _length_of(value: Any) -> int | None:
    return len(value) if issubclass(type(value), dict | list | set) else None
