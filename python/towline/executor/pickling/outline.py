"""Tells that a function or class is unchanged, in a fraction of the time that pickling it takes."""

from __future__ import annotations

import abc
import enum
import functools
import operator
import types
from collections.abc import Iterable, Mapping
from typing import Any

from towline.executor.pickling import classes, pickler

_FUNCTION_PARTS = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__", "__dict__")

# These do not change in place, or the pickler lists them, or the functions in them, by themselves.
_FIXED = (
    *pickler.NAMED,
    types.ModuleType,
    types.BuiltinFunctionType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    classmethod,
    staticmethod,
    property,
    functools.cached_property,
)

# What Python itself keeps in a class, and is slow or impossible to pickle alone.
_BOOKKEEPING = frozenset(
    {"__annotations__", "__dataclass_fields__", "__dataclass_params__", "__orig_bases__"}
    | {"__parameters__", "_abc_impl", *classes.ENUM_TABLES}
)


class Outline:
    """Remembers which objects some functions and classes consist of.

    Attributes:
        data: Those that may change in place, which only their pickle shows.
    """

    def __init__(self, copied: Iterable[Any]) -> None:
        """`copied` is that of the Pickler."""
        self._functions: list[types.FunctionType] = []
        self._namespaces: list[Mapping[Any, object]] = []
        self._cells: list[types.CellType] = []
        parts: list[object] = []
        members: set[int] = set()
        for thing in copied:
            if isinstance(thing, types.FunctionType):
                self._functions.append(thing)
                self._namespaces += [vars(thing), thing.__kwdefaults__ or {}]
                self._cells += thing.__closure__ or ()
                parts += thing.__defaults__ or ()
            else:
                self._namespaces.append(vars(thing) if isinstance(thing, type) else thing)
            if isinstance(thing, enum.EnumType):
                member: enum.Enum
                for member in thing.__members__.values():
                    members.add(id(member))
                    self._namespaces.append(vars(member))
        parts += map(_contents_of, self._cells)
        for namespace in self._namespaces:
            parts += [part for name, part in namespace.items() if name not in _BOOKKEEPING]
        self.data = [
            part
            for part in parts
            if not (type(part) in pickler.ATOMS or isinstance(part, _FIXED) or id(part) in members)
        ]
        self._has_abstract = any(isinstance(thing, abc.ABCMeta) for thing in copied)
        self._abc_token = abc.get_cache_token()
        self._parts = self._list_parts()

    def is_current(self) -> bool:
        if self._has_abstract and self._abc_token != abc.get_cache_token():  # After `register`.
            return False
        parts = self._list_parts()
        return len(parts) == len(self._parts) and all(map(operator.is_, parts, self._parts))

    def _list_parts(self) -> list[object]:
        parts: list[object] = []
        for function in self._functions:
            parts += _FUNCTION_PARTS(function)
        for namespace in filter(None, self._namespaces):
            parts += (namespace, *namespace, *namespace.values())
        if self._cells:
            parts += map(_contents_of, self._cells)
        return parts


def _contents_of(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # It is empty.
        return types.CellType
