"""Finds out whether a call has changed a value that the next call would get too.

Arrays that lie in a mapped file are watched by the kernel. The rest has changed if it pickles
differently, so what a library only caches does not count.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import hashlib
import logging
import math
import pickle
import sys
import time
import types
from collections.abc import Sequence
from typing import Any

from towline._base.mapping import Pages
from towline.executor.pickling import generators, mapped
from towline.executor.pickling.pickler import ATOMS, NAMED, with_inner_code

# The user is told of checks that have taken this long in all, and a third of the time.
_SLOW_SECONDS = 1.0


class Watch:
    def __init__(self, value: object, pages: Pages | None, others: Sequence[object]) -> None:
        """Begins with a value that has just been unpickled.

        Args:
            pages: Where its arrays are.
            others: Its parts that have watches of their own.
        """
        self._value = value
        self._pages = pages
        self._others = others
        self._digest = self._pickle()
        self._start_time, self._checking_seconds = time.monotonic(), 0.0

    def has_changed(self) -> bool:
        if self._pages and self._pages.is_written():
            return True
        start = time.monotonic()
        is_changed = self._pickle() != self._digest
        self._checking_seconds += (seconds := time.monotonic() - start)
        if self._checking_seconds > max(_SLOW_SECONDS, (start + seconds - self._start_time) / 3):
            self._checking_seconds = -math.inf
            logging.getLogger("towline").warning(
                "it takes %.1f ms to check that a call has not changed the %s that the calls "
                "share; if no call does, store it with `put(value, check=False)`",
                1000 * seconds,
                type(self._value).__name__,
            )
        return is_changed

    def _pickle(self) -> bytes:
        return _Digester(self._pages).digest(self._value, self._others)


def is_constant(value: Any, others: Sequence[object] = (), depth: int = 4) -> bool:
    """True only if it has nothing to watch but `others`."""
    kind = type(value)
    if kind in ATOMS or isinstance(value, type | types.ModuleType):
        return True
    if any(value is other for other in others):
        return True
    if kind is types.FunctionType:
        parts = _parts_of(value)
        if parts and _rebinds_cells(value.__code__):
            return False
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
    return [*parts, vars(function)] if vars(function) else parts


def _rebinds_cells(code: types.CodeType) -> bool:
    """Whether it, or code in it, assigns to a `nonlocal` name."""
    import dis

    return any(
        step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars
        for inner in with_inner_code(code)
        for step in dis.get_instructions(inner)
    )


@functools.lru_cache(maxsize=1024)
def _may_hide_state(kind: type) -> bool:
    """Whether the user's own code decides what its pickle has. Libraries leave out caches."""
    return any(
        not {"__getstate__", "__reduce__", "__reduce_ex__"}.isdisjoint(vars(base))
        and base.__module__.partition(".")[0] not in sys.stdlib_module_names
        and "-packages/" not in (getattr(sys.modules.get(base.__module__), "__file__", "") or "")
        for base in kind.__mro__
    )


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
        kind: type = type(value)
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
                if isinstance(reduced, str):
                    return str, (reduced,)
                if not _may_hide_state(kind):
                    return reduced
                state = reduced[2:3], object.__getstate__(value)
                return *reduced[:2], state, *reduced[3:]
        return str, (kind.__name__,)
