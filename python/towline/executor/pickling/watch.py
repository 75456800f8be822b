"""Finds out whether a call has changed a value that the next call would get too.

Arrays that lie in a mapped file are watched by the kernel. The rest has changed if it pickles
differently, so what it only caches does not count.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import hashlib
import pickle
import sys
import time
import types
from collections.abc import Sequence
from typing import Any

from towline._base.mapping import Pages
from towline.executor.pickling import generators, mapped
from towline.executor.pickling.pickler import ATOMS, NAMED

# Before each call, this much pickling is always done.
_SECONDS_PER_CALL = 100e-6

# More is done for this share of the process's time, which can be saved up for this long.
_SHARE = 0.2
_MOST_SAVED_SECONDS = 0.25

# So that no watch is crowded out: it is due after this many times its cost, for each watch.
_LONGEST_PAUSE = 50

_SEEN_TOO_LATE = (
    "one of the last {} calls of this process has changed an object of `put`, or the function of a "
    "map, and the others may have seen the change. It is too large to check after each of such "
    "brief calls. Change a copy, or keep it in a global that the initializer makes"
)


class Allowance:
    """The time that the watches of a process may take."""

    def __init__(self) -> None:
        self._for_call = 0.0
        self._saved = _MOST_SAVED_SECONDS
        self._saved_time = time.monotonic()
        self._watches = 0

    def begin_call(self, watches: int) -> None:
        self._for_call, self._watches = _SECONDS_PER_CALL, watches

    def take(self, seconds: float, last_time: float) -> bool:
        """For a check that takes that long, and was last made then."""
        if seconds <= self._for_call:
            self._for_call -= seconds
            return True
        before, self._saved_time = self._saved_time, time.monotonic()
        self._saved = min(self._saved + _SHARE * (self._saved_time - before), _MOST_SAVED_SECONDS)
        is_due = self._saved_time - last_time > _LONGEST_PAUSE * seconds * self._watches
        if self._saved <= 0 and not is_due:
            return False
        self._saved -= seconds
        return True


class SeenTooLateError(RuntimeError):
    """Several calls have had the value since it was last found unchanged."""


class Watch:
    def __init__(
        self, value: object, pages: Pages | None, others: Sequence[object], is_suspect: bool
    ) -> None:
        """Begins with a value that has just been unpickled.

        Args:
            pages: Where its arrays are.
            others: Its parts that have watches of their own.
            is_suspect: Calls are known to change it, so no check is left out.
        """
        self._value = value
        self._pages = pages
        self._others = others
        self._is_suspect = is_suspect
        self._calls = 0  # That have had it since it was last pickled.
        self._seconds = float("inf")
        self._digest = self._pickle()
        self._is_new = True

    def has_changed(self, allowance: Allowance) -> bool:
        """Call it once after each call that has had the value. May raise SeenTooLateError."""
        if self._pages and self._pages.is_written():
            return True
        self._calls += 1
        if not (self._is_new or self._is_suspect or allowance.take(self._seconds, self._time)):
            return False
        calls, self._calls, self._is_new = self._calls, 0, False
        if self._pickle() == self._digest:
            return False
        if calls > 1:
            raise SeenTooLateError(_SEEN_TOO_LATE.format(calls))
        return True

    def _pickle(self) -> bytes:
        start = time.monotonic()
        digest = _Digester(self._pages).digest(self._value, self._others)
        self._time = time.monotonic()
        self._seconds = min(self._seconds, self._time - start)
        return digest


def is_constant(value: Any, others: Sequence[object] = (), depth: int = 4) -> bool:
    """True only if it has nothing to watch but `others`."""
    kind = type(value)
    if kind in ATOMS or isinstance(value, type | types.ModuleType):
        return True
    if any(value is other for other in others):
        return True
    if kind is types.FunctionType:
        parts = _parts_of(value)
    elif kind is types.BuiltinFunctionType:
        parts = [value.__self__]
    elif kind is functools.partial:
        parts = [value.func, *value.args, *value.keywords.values()]
    elif kind in (tuple, frozenset):
        parts = value
    else:
        return False
    return depth > 0 and all(is_constant(part, others, depth - 1) for part in parts)


def _parts_of(function: types.FunctionType) -> list[object]:
    """What travels with it. One that is found by its name has nothing of its own."""
    found: object = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    if found is function:
        return []
    parts = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is empty.
            parts.append(cell.cell_contents)
    return parts


class _Digester(pickle.Pickler):
    """Its pickle is only hashed, so a number or a name can stand for what has no state to watch."""

    def __init__(self, pages: Pages | None) -> None:
        self._hash = digest = hashlib.sha256()

        def take(buffer: pickle.PickleBuffer) -> None:
            place = pages.place_of(buffer) if pages else None
            digest.update(buffer.raw() if place is None else repr(place).encode())

        file = types.SimpleNamespace(write=digest.update)
        super().__init__(file, pickle.HIGHEST_PROTOCOL, buffer_callback=take)

    def digest(self, value: object, others: Sequence[object]) -> bytes:
        unique = {id(other): other for other in others}
        self.memo = {key: (index, other) for index, (key, other) in enumerate(unique.items())}
        with contextlib.suppress(Exception):  # It is then watched up to there.
            self.dump(value)
        return self._hash.digest()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is str:
            return NotImplemented
        if isinstance(value, NAMED):
            parts = _parts_of(value) if isinstance(value, types.FunctionType) else None
            return str, (getattr(value, "__qualname__", ""),), parts or None
        # Calls are meant to draw from a generator, and to write to a file that the caller maps.
        if not generators.is_generator(kind) and mapped.mapping_of(value) is None:
            with contextlib.suppress(Exception):  # Such as a lock that its unpickling has made.
                reduce = copyreg.dispatch_table.get(kind)
                reduced = reduce(value) if reduce else value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
                if not isinstance(reduced, str):
                    return reduced
        return str, (kind.__name__,)
