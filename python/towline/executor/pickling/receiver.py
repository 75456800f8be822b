"""What pickles ask of the process that loads them. child/runner.py has the Runner that answers."""

from __future__ import annotations

import itertools
import os
import pickle
import sys
from collections.abc import Iterator

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Protocol

    class Receiver(Protocol):
        folder: str
        hints: dict[str, type | tuple[type, ...]]

        def fetch(
            self, number: int, digest: bytes, size: int, keep: bool, check: bool
        ) -> object: ...

        def dependency(self, position: int) -> object: ...

        def ask_attempt(self) -> tuple[int, int]:
            """Returns a number for the running task, and how many attempts it had before."""

        def settle(self, with_pending: bool) -> object:
            """Waits for the calls that an actor's methods have made, and returns their number."""

        def watch_files(self, key: bytes, revision: bytes, paths: tuple[str, ...]) -> None: ...

        def run_initializer(self, definitions: bytes, call: bytes) -> None: ...


_COUNT_BITS = 48


class Keepsake:
    """Stands for what the caller keeps while tasks have it: a stored object or an actor."""

    __slots__ = ()

    def _reduce_for_task(self) -> Any:
        raise NotImplementedError


def count_apart() -> Iterator[int]:
    """Numbers that no other caller uses. One process can get the calls of several."""
    return itertools.count(1 if current is None else int.from_bytes(os.urandom(8)) << _COUNT_BITS)


def counter_of(number: int) -> int:
    """Differs between the numbers of two callers."""
    return number >> _COUNT_BITS


# The one of this process, if it runs tasks.
current: Receiver | None = None


def running() -> Receiver:
    if current is None:
        raise pickle.UnpicklingError("what Executor.put returns can only be passed to its tasks")
    return current


def fetch(number: int, digest: bytes, size: int, keep: bool, check: bool = True) -> object:
    return running().fetch(number, digest, size, keep, check)


def dependency(position: int) -> object:
    return running().dependency(position)


def settle(with_pending: bool) -> object:
    return running().settle(with_pending)


def watch_files(key: bytes, revision: bytes, paths: tuple[str, ...], item: object) -> object:
    running().watch_files(key, revision, paths)
    return item


def run_initializer(definitions: bytes, call: bytes) -> None:
    running().run_initializer(definitions, call)


def is_importing() -> bool:
    """Whether this is a process that runs tasks, and its caller is the top level of a module."""
    frame: Any = sys._getframe() if current is not None else None
    while frame is not None and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    return frame is not None
