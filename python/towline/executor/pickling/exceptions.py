"""Pickles exceptions so that they keep their type, message and fields.

The usual way calls the class with `error.args`, which many constructors do not take or mistake.
"""

from __future__ import annotations

import contextlib
import pickle
import types
from collections.abc import Callable
from typing import Any, NamedTuple

# The object that lacked an attribute, which may be huge, and what a group is made from.
_LEFT_OUT = (
    vars(AttributeError)["obj"],
    *map(vars(BaseExceptionGroup).get, ["message", "exceptions"]),
)


class _Parts(NamedTuple):
    """What an exception is made again from. It is unpickled as that exception."""

    kind: type
    group: object  # The arguments of BaseExceptionGroup, if it is one.
    args: object
    fields: dict[str, object]

    def __reduce__(self) -> tuple[Any, ...]:
        return _make, self[:3], self.fields, None, None, _fill


def has_own_constructor(kind: Any) -> bool:
    """Whether an exception's class has one in Python, and has not said how to be pickled."""
    builtin = _builtin_of(kind)
    hooks = ("__reduce__", "__reduce_ex__", "__setstate__")
    own_new = isinstance(kind.__new__, types.FunctionType)
    own_init = isinstance(kind.__init__, types.FunctionType) and kind.__new__ is builtin.__new__
    return (own_new or own_init) and all(getattr(kind, h) is getattr(builtin, h) for h in hooks)


def reduce(error: BaseException) -> tuple[Any, ...]:
    """Returns a reduction that does without the constructor."""
    return _parts_of(error).__reduce__()


def dumps(error: BaseException, pickled: Callable[[object], bytes]) -> bytes:
    """What cannot travel in the exception becomes its `repr`. Empty if nothing will do."""

    def portable(value: object, outer: tuple[int, ...] = ()) -> object:
        with contextlib.suppress(Exception):
            copy = pickle.loads(pickled(value))
            if not isinstance(value, BaseException) or _describe(copy) == _describe(value):
                return value
        if id(value) not in outer:
            outer = (*outer, id(value))
            if type(value) is list or type(value) is tuple:
                return type(value)([portable(item, outer) for item in value])
            if isinstance(value, BaseException):
                kind, group, args, fields = _parts_of(value)
                fields = {name: portable(field, outer) for name, field in fields.items()}
                return _Parts(kind, portable(group, outer), portable(args, outer), fields)
        return repr(value)

    with contextlib.suppress(Exception):
        return pickled(portable(error))
    return b""


def _describe(error: BaseException) -> tuple[type, str | None]:
    with contextlib.suppress(Exception):
        return type(error), str(error)
    return type(error), None


def _builtin_of(kind: type) -> Any:
    """Returns the built-in exception whose layout it has."""
    while kind.__module__ != "builtins":
        kind = kind.__base__ or object
    return kind


def _parts_of(error: BaseException) -> _Parts:
    fields = {}
    for base in type(error).__mro__:
        for name, slot in vars(base).items():
            if isinstance(slot, types.MemberDescriptorType) and slot not in _LEFT_OUT:
                with contextlib.suppress(AttributeError):  # It is empty.
                    value = slot.__get__(error)
                    if value is not None or base.__module__ != "builtins":  # Theirs is empty too.
                        fields[name] = value
    group = (error.message, [*error.exceptions]) if isinstance(error, BaseExceptionGroup) else ()
    return _Parts(type(error), group, error.args, fields | vars(error))


def _make(kind: type, group: tuple[object, ...], args: tuple[object, ...]) -> object:
    error = _builtin_of(kind).__new__(kind, *group)
    BaseException.__init__(error, *args)
    return error


def _fill(error: BaseException, fields: dict[str, object]) -> None:
    """Not by assignment, which a frozen dataclass or a property may refuse."""
    for name, value in fields.items():
        slot = getattr(type(error), name, None)
        if isinstance(slot, types.MemberDescriptorType):
            slot.__set__(error, value)
        else:
            vars(error)[name] = value
