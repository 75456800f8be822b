"""Pickles a class of `__main__`, with the private parts that cloudpickle has for that.

cloudpickle calls the metaclass with an empty body, and then sets the attributes. But the script's
own hooks may need the body or the class's keywords, and what they did the first time is copied
anyway. Of an enum it keeps only the names and values of the members.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import sys
import types
import weakref
from collections.abc import Callable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# multiprocessing calls its children's main module by the second.
MAIN_NAMES = ("__main__", "__mp_main__")

# The name of an enum's member, the arguments of its data type's `__new__`, and its value.
_Member = tuple[str, tuple[object, ...], object]

# What the metaclass of an enum fills in.
ENUM_TABLES = (
    "_member_names_",
    "_member_map_",
    "_member_type_",
    "_value2member_map_",
    "_generate_next_value_",
)

# The classes that have left or reached this process, by cloudpickle's name for each.
_known: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()

# Those that have reached it, with the names of the attributes that they last came with.
_received: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()


def reduce(kind: type, pickler: Any) -> Any:
    """Returns a reduction of `kind` by value. `pickler` is cloudpickle's."""
    cloud: Any = sys.modules[type(pickler).__module__]
    meta, name, bases, body, *tracking = cloud._class_getnewargs(kind)
    late: dict[str, object] = {}
    if sys.version_info >= (3, 14):  # Annotations are made on demand, by what does not travel.
        with contextlib.suppress(NameError, AttributeError):
            late["__annotations__"] = kind.__annotations__
    fill, state = cloud._class_setstate, cloud._class_getstate(kind)
    state[0].update(late)
    state[0].pop("__slotnames__", None)  # It appears when an instance is first pickled.
    if issubclass(kind, tuple) and any(isinstance(base, types.FunctionType) for base in bases):
        bases = kind.__bases__  # `NamedTuple` would make another class.
    if "__slots__" in vars(kind):
        body = {**body, "__slots__": vars(kind)["__slots__"]}
    attributes = list(state[0])
    if isinstance(kind, enum.EnumType):
        members: dict[str, Any] = dict(kind.__members__)
        for key in *members, *ENUM_TABLES:
            state[0].pop(key, None)
        listed = [(key, _contents_of(member), member._value_) for key, member in members.items()]
        meta = functools.partial(_make_enum, meta, listed)
        fields = {key: vars(member) for key, member in members.items()}
        fill, state = _fill_enum, (fill, state, fields)
    elif any(ancestor.__module__ in MAIN_NAMES for ancestor in (meta, *kind.__mro__[1:])):
        meta = functools.partial(_make_class, meta)
    _known[tracking[0]] = kind
    skeleton = (cloud._make_skeleton_class, (meta, name, bases, body, *tracking))
    return _find_or_make, (tracking[0], *skeleton), (fill, state, attributes), None, None, _update


def _find_or_make(key: str, make: Callable[..., type], arguments: tuple[object, ...]) -> type:
    """A class that comes again stays the same object, and no library's hook runs for it twice."""
    if (kind := _known.get(key)) is None:
        kind = _known[key] = make(*arguments)
        _received[kind] = set()
    return kind


def _update(kind: type, parts: tuple[Callable[..., object], object, list[str]]) -> None:
    """A copy that comes back, as with a result, must not undo what has since been done here."""
    fill, state, attributes = parts
    if kind in _received:
        for name in _received[kind].difference(attributes) & vars(kind).keys():
            delattr(kind, name)
        _received[kind] = set(attributes)
        fill(kind, state)


def _make_class(meta: Any, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> Any:
    """Runs the metaclasses and `__init_subclass__` of libraries, but not those of the script."""
    library = next(m for m in meta.__mro__ if m.__module__ not in MAIN_NAMES)
    with contextlib.ExitStack() as undo:
        for ancestor in {ancestor for base in bases for ancestor in base.__mro__}:
            hook = vars(ancestor).get("__init_subclass__")
            if hook and ancestor.__module__ in MAIN_NAMES:
                type.__delattr__(ancestor, "__init_subclass__")
                undo.callback(type.__setattr__, ancestor, "__init_subclass__", hook)
        kind = library.__new__(meta, name, bases, body)
        library.__init__(kind, name, bases, body)
    return kind


def _contents_of(member: Any) -> Any:
    data = type(member)._member_type_
    if hasattr(data, "__getnewargs__"):
        return data.__getnewargs__(member)
    if data.__new__ is object.__new__:
        return ()
    if data.__reduce__ is not object.__reduce__:
        return data.__reduce__(member)[1]
    return (member._value_,)


def _make_enum(
    meta: Any, members: list[_Member], name: str, bases: tuple[type, ...], _: object
) -> object:
    """Makes the members without the enum's own constructor, whose arguments nobody has kept."""
    waiting = iter(members)

    def new(kind: Any, *_: object) -> object:
        _name, contents, value = next(waiting)
        member = kind._member_type_.__new__(kind, *contents)
        if isinstance(member, list | dict | set):  # Their `__new__` leaves them empty.
            kind._member_type_.__init__(member, *contents)
        member._value_ = value
        return member

    body = enum.EnumType.__prepare__(name, bases)
    body["__new__"], body["__init__"] = new, lambda *_: None
    for key, _contents, _value in members:
        body[key] = key
    kind = _make_class(meta, name, bases, body)
    del kind.__init__, kind.__new_member__
    return kind


def _fill_enum(kind: Any, state: tuple[Callable[..., object], object, dict[str, Any]]) -> None:
    fill, attributes, fields = state
    fill(kind, attributes)
    for key, member in kind.__members__.items():
        vars(member).update(fields[key])
