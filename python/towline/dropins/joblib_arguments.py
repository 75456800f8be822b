"""Stores the large arguments of a call of `joblib.Parallel` once, however many items have them."""

from __future__ import annotations

import collections
import operator
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from towline.executor.pickling.generators import is_generator
from towline.executor.pickling.values import LARGE_BYTES

# A function, its arguments and its keyword arguments.
Item = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]

_SMALL_TYPES = frozenset(
    {type(None), bool, int, float, type, types.FunctionType, types.BuiltinFunctionType}
)

# A short tuple, list or dict is often made for one item, around a large object that all share.
_SHORT_ITEMS = 32
_SHORT_DEPTH = 3

_MAX_REMEMBERED = 256


class _Scale:
    """A file that only counts."""

    size = 0

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes


class _Weigher(pickle.Pickler):
    """Finds roughly the size of a pickle, without reading arrays."""

    def __init__(self) -> None:
        self.scale = _Scale()
        self.has_generator = False
        super().__init__(self.scale, pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, value: Any) -> Any:
        numpy = sys.modules.get("numpy")
        if value is int:
            return NotImplemented
        if numpy and isinstance(value, numpy.ndarray) and not value.dtype.hasobject:
            self.scale.size += value.nbytes
        elif is_generator(type(value)):
            self.has_generator = True
        elif not isinstance(value, type | types.FunctionType | types.ModuleType):
            return NotImplemented
        return int, ()  # Anything will do, as nobody loads it.


class _Large(NamedTuple):
    value: object  # While it lives, no other object has its id.
    ref: object | None


class LargeArguments:
    """Knows objects by their identity, so it must not outlast a call of `Parallel`: its caller may
    then change them. For one thread at a time."""

    def __init__(self, put: Callable[[Any], object]) -> None:
        self._put = put
        self._known: collections.OrderedDict[int, _Large] = collections.OrderedDict()

    def replace_in(self, item: Item) -> Item:
        """Returns the same call, with a Ref for each large object."""
        function, args, kwargs = item
        replace = self._replace
        return (
            replace(function),
            tuple(map(replace, args)),
            {name: replace(value) for name, value in kwargs.items()},
        )

    def _replace(self, value: Any, depth: int = _SHORT_DEPTH) -> Any:
        kind = type(value)
        if kind in _SMALL_TYPES or (kind in (str, bytes) and len(value) < LARGE_BYTES):
            return value
        if id(value) not in self._known:
            if depth and kind in (tuple, list, dict) and len(value) <= _SHORT_ITEMS:
                old = value.values() if kind is dict else value
                new = [self._replace(part, depth - 1) for part in old]
                if any(map(operator.is_not, old, new)):
                    return dict(zip(value, new, strict=True)) if kind is dict else kind(new)
            if not self._remember_if_large(value):
                return value
        self._known.move_to_end(id(value))
        return self._known[id(value)].ref or value

    def _remember_if_large(self, value: object) -> bool:
        weigher = _Weigher()
        try:
            weigher.dump(value)
        except Exception:  # The Executor can pickle more, and explains what it cannot.
            return False
        if weigher.scale.size < LARGE_BYTES:
            return False
        # An argument's random generator arrives as an exact copy. A stored one would not.
        ref = None if weigher.has_generator else self._put(value)
        self._forget_some()
        self._known[id(value)] = _Large(value, ref)
        return True

    def _forget_some(self) -> None:
        """Lets go of what the caller has dropped. Lists and bytes have no weak references."""
        for key, large in list(self._known.items()):
            if sys.getrefcount(large.value) <= 2:  # That entry, and this argument.
                del self._known[key]
        if len(self._known) >= _MAX_REMEMBERED:
            self._known.popitem(last=False)
