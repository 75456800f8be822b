"""Takes an object apart: as pickle does, unless that fails or varies from run to run."""

from __future__ import annotations

import _thread
import contextvars
import copyreg
import enum
import hashlib
import logging
import pickle
import random
import struct
import types
import weakref
from collections.abc import Callable
from typing import Any

from towline.executor.identity import arrays
from towline.executor.identity.leads import pack
from towline.executor.identity.origins import namespace_of
from towline.executor.identity.terms import Unidentifiable

# The first says how to read the others. A name is bytes there, so that it is not taken for a path.
Contents = tuple[object, ...]

# Each process has its own of these, so their state here means nothing.
_PER_PROCESS = (_thread.LockType, _thread.RLock, _thread._local, random.SystemRandom)
_SINGLETONS = {
    "random": [("random", "_inst")],
    "numpy.random.mtrand": [("numpy.random.mtrand", "_rand")],
    "_io": [("sys", name) for name in ("__stdin__", "__stdout__", "__stderr__")],
}

# By package and class: attributes that differ in every run, and that no result depends on.
_INCIDENTAL = {("pydantic", "Decorator"): {"cls_ref"}}


def _memory(value: Any) -> Contents:
    view = memoryview(value)
    digest = hashlib.sha256(view if view.c_contiguous else view.tobytes()).digest()
    return b"memory", type(value), view.format.encode(), view.shape, digest


def _context_variable(variable: contextvars.ContextVar[object]) -> Contents:
    try:
        return b"variable", variable.name.encode(), contextvars.Context().run(variable.get)
    except LookupError:
        return b"variable", variable.name.encode()


def _view(value: Any) -> Contents:
    return b"view", type(value), list(value)


def _mapping(value: Any) -> Contents:
    return b"mapping", type(value), dict(value)


_BY_TYPE: dict[type, Callable[[Any], Contents]] = {
    bytearray: _memory,
    memoryview: _memory,
    pickle.PickleBuffer: _memory,
    contextvars.ContextVar: _context_variable,
    type({}.keys()): _view,
    type({}.values()): _view,
    type({}.items()): _view,
    types.MappingProxyType: _mapping,
    weakref.WeakKeyDictionary: _mapping,
    weakref.WeakValueDictionary: _mapping,
    weakref.WeakSet: lambda value: (b"weak set", set(value)),
    weakref.ref: lambda value: (b"weak", value()),
    struct.Struct: lambda value: (b"struct", value.format.encode()),
}


def contents_of(value: Any) -> Contents | str:
    """Returns a name for what is pickled by that."""
    kind = type(value)
    if describe := _BY_TYPE.get(kind):
        return describe(value)
    if kind in _PER_PROCESS:
        return b"per process", kind
    for module, name in _SINGLETONS.get(kind.__module__, ()):
        if namespace_of(module).get(name) is value:
            return b"singleton", pack(module, name)
    if issubclass(kind, enum.Enum):
        return b"member", kind, pack(value._name_), value._value_
    if issubclass(kind, logging.Logger):
        return b"logger", pack(value.name)
    if kind.__name__ == "ForwardRef" and kind.__module__ in ("typing", "annotationlib"):
        return b"forward", pack(value.__forward_arg__)
    if incidental := _INCIDENTAL.get((kind.__module__.partition(".")[0], kind.__name__)):
        held = {*getattr(value, "__dict__", ()), *getattr(kind, "__slots__", ())}
        names = sorted(held - incidental)
        return b"attributes", kind, pack(*names), [getattr(value, name) for name in names]
    return arrays.contents_of(value) or _reduce(value)


def _reduce(value: Any) -> Contents | str:
    kind = type(value)
    reducer: Any = copyreg.dispatch_table.get(kind)
    try:
        reduced = reducer(value) if reducer else value.__reduce_ex__(5)
    except (RecursionError, MemoryError):
        raise
    except Exception as error:
        raise Unidentifiable(f"a `{kind.__qualname__}` cannot be read ({error})") from error
    if isinstance(reduced, str):
        return reduced
    make, arguments, state, items, pairs, setter = (*reduced, None, None, None, None)[:6]
    if issubclass(kind, set | frozenset) and arguments == (list(value),):
        arguments = (set(value),)
    names = None
    if type(state) is dict and all(type(key) is str and key.isidentifier() for key in state):
        names, state = pack(*state), list(state.values())
    # pickle drops the attributes of some exceptions, but the Executor does not.
    extra = vars(value) if issubclass(kind, BaseException) else None
    items, pairs = (None if part is None else list(part) for part in (items, pairs))
    return b"object", kind, make, arguments, names, state, items, pairs, setter, extra
