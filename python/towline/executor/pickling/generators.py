"""Keeps the copies of a random generator from giving the same numbers in every process.

A *stream* is a generator in the state in which the caller has it. The first task that is submitted
with a stream continues it exactly. A process that meets it in any other task seeds its copy anew,
from the state and that task's index. So nothing depends on chance but which process runs what.
"""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any

from towline.executor.pickling import receiver

_NUMPY_KINDS = {("numpy.random._generator", "Generator"), ("numpy.random.mtrand", "RandomState")}

# A table of streams is searched for garbage when it has doubled, and has this many.
_LEAST_SWEPT = 256


def is_generator(kind: type) -> bool:
    if issubclass(kind, random.Random):
        return not issubclass(kind, random.SystemRandom)
    return (kind.__module__, kind.__name__) in _NUMPY_KINDS


def listed_in(value: object) -> list[Any]:
    """Returns the generators of a list whose items have one each, and so are meant for a call each.

    A dict counts as a list, unless its keys are names.
    """
    if type(value) is dict and not all(isinstance(key, str) for key in value):
        value = list(value.values())
    if type(value) is not list:
        return []
    parts = ([item, *getattr(item, "__dict__", {}).values()] for item in value)
    found = [own for part in parts if (own := [p for p in part if is_generator(type(p))])]
    return list(itertools.chain(*found)) if len(found) > 1 else []


@dataclasses.dataclass
class _Stream:
    generator: Any
    state: bytes = b""
    number: int = 0
    first_index: int | None = None
    exact: bool = False


class _Table(dict[int, _Stream]):
    """Forgets the generators that nothing else holds. Those of numpy allow no weak reference."""

    _limit = _LEAST_SWEPT

    def add(self, key: int, stream: _Stream) -> None:
        if len(self) >= self._limit:
            unused = _Stream(object())
            for old in list(self):
                if sys.getrefcount(self[old].generator) <= sys.getrefcount(unused.generator):
                    del self[old]
            self._limit = max(2 * len(self), _LEAST_SWEPT)
        self[key] = stream


class Streams:
    """The streams that an Executor has sent. For one thread at a time.

    Attributes:
        generators_seen: How many different generators there have been.
        is_putting: What is pickled is for `put`, so its first task is not known yet.
    """

    def __init__(self, next_index: Callable[[], int]) -> None:
        """`next_index` returns the index of the next task."""
        self.generators_seen = 0
        self.is_putting = False
        self.next_index = next_index
        self._numbers = receiver.count_apart()
        self._streams = _Table()  # By the generator's id.

    def reduce(self, generator: Any) -> Any:
        if (stream := self._streams.get(id(generator))) is None:
            self._streams.add(id(generator), stream := _Stream(generator))
            self.generators_seen += 1
        if stream.exact:
            return NotImplemented
        if (state := _state_of(generator)) != stream.state:
            stream.state, stream.number, stream.first_index = state, next(self._numbers), None
        if stream.first_index is None and not self.is_putting:
            stream.first_index = self.next_index()
        return _adopt, (stream.number, stream.first_index, _Copy(generator))

    def copy_exactly(self, generator: object) -> None:
        if stream := self._streams.get(id(generator)):
            stream.exact = True


class _Copy:
    """Is unpickled as a plain copy of the generator."""

    def __init__(self, generator: object) -> None:
        self._generator = generator

    def __reduce__(self) -> Any:
        if isinstance(self._generator, random.Random):
            return self._generator.__reduce__()
        # In a pickle of its own, or it would share its bit generator with the stream, and reset it.
        return pickle.loads, (pickle.dumps(self._generator),)


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    return pickle.dumps(generator)


_adopted = _Table()  # In a process that runs calls, by the stream's number.


# The first task of each object of `put` that is being unpickled. One may hold another.
_first_indices: list[int] = []


def fetch(first_index: int, *address: Any) -> object:
    """Returns an object of `put`, which was first sent with that task."""
    _first_indices.append(first_index)
    try:
        return receiver.fetch(*address)
    finally:
        _first_indices.pop()


def _adopt(number: int, first_index: int | None, copy: Any) -> Any:
    """A stream that comes again, in another global or a later version of one, goes on."""
    if number not in _adopted:
        attempt = receiver.running().ask_attempt()
        if attempt != (_first_indices[0] if first_index is None else first_index, 0):
            digest = hashlib.sha256(_state_of(copy) + repr(attempt).encode()).digest()
            copy = _seed(copy, int.from_bytes(digest))
        _adopted.add(number, _Stream(copy))
    return _adopted[number].generator


def _seed(generator: Any, seed: int) -> Any:
    if isinstance(generator, random.Random):
        generator.seed(seed)
        return generator
    return type(generator)(type(generator._bit_generator)(seed))
