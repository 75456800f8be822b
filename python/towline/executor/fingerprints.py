"""Describes the value in a place, so that it can be compared with another process's."""

from __future__ import annotations

import copyreg
import enum
import functools
import hashlib
import logging
import pickle
import re
import sys
import types
from typing import Any, NamedTuple

from towline.executor import mapped, pickling, places
from towline.executor.classes import MAIN_NAMES

# Nothing that is compared changes in these while they stay in their place.
_FIXED = (
    *pickling.NAMED,
    types.ModuleType,
    types.MemberDescriptorType,
    classmethod,
    staticmethod,
    property,
    functools.cached_property,
    enum.Enum,
    logging.Logger,
    re.Pattern,
)

# What stands for an object that `pickle` refuses, or would not look into.
_CONTENTS: dict[type, Any] = {
    classmethod: lambda method: method.__func__,
    staticmethod: lambda method: method.__func__,
    property: lambda member: (member.fget, member.fset, member.fdel),
    functools.cached_property: lambda member: member.func,
    types.MappingProxyType: dict,
}

# By id: the first place that has a marker, the digest of its Scan, and the marker itself.
Markers = dict[int, tuple[str, bytes, object]]


class Fingerprint(NamedTuple):
    label: str  # The name of a function, class or module. Of anything else, that of its type.
    digest: bytes  # Empty if the value is not compared as a whole, but by its members or its label.


# A copy of what `from library import name` gave would not be the one that the library uses.
_OF_LIBRARY = Fingerprint("a library's", b"")


class _Hash:
    def __init__(self) -> None:
        self.state = hashlib.sha256()
        self.size = 0

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self.state.update(view)
        self.size += len(view)


class Scan(pickle.Pickler):
    """Hashes a value, as a pickle that nobody could load. It can be compared within a process.

    Attributes:
        size: The bytes that it has hashed.
        uses: What the code in the value uses.
        is_opaque: Some of the value cannot be pickled, and counts only by its type.
    """

    def __init__(self, value: object) -> None:
        super().__init__(hashed := _Hash(), pickle.HIGHEST_PROTOCOL)
        self.uses: list[str] = []
        self.is_opaque = False
        try:
            self.dump(value)
        except Exception:
            self.is_opaque = True
        self.memo = {}
        self.digest, self.size = hashed.state.digest(), hashed.size

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        contents: object = None
        if value is str:
            return NotImplemented
        if issubclass(kind, types.ModuleType):
            self.uses.append(f"{value.__name__}:")
        elif issubclass(kind, pickling.NAMED):
            if is_own_code(value):
                self.uses += uses_in(value)
                contents = None if _home_of(value) else places.members(value)
        elif hasattr(kind, "_func_flags_"):  # A library of `ctypes`, whose handle is an address.
            self.is_opaque = True
        elif kind in _CONTENTS:
            contents = _CONTENTS[kind](value)
        elif mapped.mapping_of(value) is None:  # Otherwise it may be huge, and is shared anyway.
            try:
                reduce: Any = copyreg.dispatch_table.get(kind)
                reduced = reduce(value) if reduce else value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
                if isinstance(reduced, str):
                    return str, (reduced,), [kind, getattr(value, "__wrapped__", None)]
                # As state, since `pickle` has rules for what it is to call.
                return str, (), reduced[:3], *reduced[3:5]
            except Exception:
                self.is_opaque, contents = True, kind
        return str, (_label(value),), contents


class _PortableScan(Scan):
    """Is the same in every process. It is slow, as it sees every object."""

    def __init__(self, value: object, place: str, markers: Markers) -> None:
        self._place, self._markers = place, markers
        super().__init__(value)

    def persistent_id(self, value: Any) -> object:
        kind = type(value)
        if kind in pickling.ATOMS:
            return None
        if kind is set or kind is frozenset:  # Their order varies.
            return sorted(
                repr(item)
                if type(item) in pickling.ATOMS
                else _PortableScan(item, self._place, self._markers).digest.hex()
                for item in value
            )
        marker = self._markers.get(id(value))
        if marker and marker[0] != self._place and Scan(value).digest == marker[1]:
            return marker[0]
        return None


def fingerprint(value: object, place: str, markers: Markers) -> Fingerprint:
    if issubclass(type(value), (*pickling.NAMED, types.ModuleType)):
        return Fingerprint(_label(value), b"")
    if not is_fixed(value) and _is_of_library(value, place.rpartition(":")[2]):
        return _OF_LIBRARY
    scan = _PortableScan(value, place, markers)
    return Fingerprint(_label(value), b"" if scan.is_opaque and _is_record(value) else scan.digest)


def has_places(value: Any, place: str, mark: Fingerprint) -> bool:
    """Whether the members of that value have places under its own."""
    if issubclass(type(value), pickling.NAMED):
        return is_own_code(value) and _home_of(value) in (None, place)
    return not mark.digest and mark != _OF_LIBRARY and _is_record(value)


def uses_in(code: Any) -> list[str]:
    """Returns what a function or class of the user's needs, apart from its members."""
    uses = [places.use_of(home)] if (home := _home_of(code)) else []
    if isinstance(code, type):
        for ancestor in type(code), *code.__bases__:
            uses += uses_in(ancestor) if is_own_code(ancestor) else ()
    elif isinstance(code, types.FunctionType):
        uses += places.uses_of(code)
    return uses


def is_own_code(value: Any) -> bool:
    """Whether it is a function or class of the user's modules, or a library's wrapper of one."""
    return issubclass(type(value), pickling.NAMED) and (
        places.is_own(getattr(value, "__module__", None))
        or places.is_own(getattr(value, "__globals__", {}).get("__name__"))
    )


def is_fixed(value: Any) -> bool:
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return all(map(is_fixed, value))
    return kind in pickling.ATOMS or kind is object or issubclass(kind, _FIXED)


def add_marker(value: object, place: str, markers: Markers) -> None:
    markers.setdefault(id(value), (place, Scan(value).digest, value))


def is_marker(value: object) -> bool:
    """Whether it is an object such as `MISSING`, which may be there only to be compared with."""
    kind: Any = type(value)
    if kind is object or not places.is_own(kind.__module__) or issubclass(kind, _FIXED):
        return kind is object and value is not places.UNBOUND
    return pickling.ATOMS.issuperset(map(type, getattr(value, "__dict__", {}).values())) and (
        kind.__eq__ is object.__eq__ or not getattr(value, "__dict__", True)
    )


def _is_of_library(value: object, name: str) -> bool:
    return any(
        getattr(module, "__dict__", {}).get(name, places.UNBOUND) is value
        and not (key in MAIN_NAMES or places.is_own(key))
        for key, module in sys.modules.copy().items()
    )


def _is_record(value: Any) -> bool:
    """Whether its members have names, so that they can be sent where the whole cannot."""
    kind = type(value)
    if issubclass(kind, dict):
        return all(isinstance(key, str) and not places.is_place(key) for key in value)
    return kind.__dictoffset__ != 0 and (
        kind.__name__ in ("Namespace", "SimpleNamespace") or places.is_own(kind.__module__)
    )


def _home_of(code: Any) -> str | None:
    """Returns the place that the name of a function or class gives, if it is there."""
    module, path = getattr(code, "__module__", ""), getattr(code, "__qualname__", "").split(".")
    found: object = sys.modules.get(module) if places.is_own(module) else None
    for name in path:
        found = getattr(found, "__dict__", {}).get(name)
    return ":".join([module, *path]) if found is code else None


def _label(value: Any) -> str:
    if issubclass(type(value), types.ModuleType):
        return str(value.__name__)
    if not issubclass(type(value), pickling.NAMED):
        return f"a {_label(type(value))}"
    label = f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"
    if isinstance(value, types.FunctionType):  # Lambdas and wrappers share their names.
        label += f" {value.__code__.co_qualname}:{value.__code__.co_firstlineno}"
    return label
