"""What pickles ask of the process that loads them. child.py has the Runner that answers."""

from __future__ import annotations

import pickle
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Protocol

    class Receiver(Protocol):
        folder: str
        hints: dict[str, type | tuple[type, ...]]

        def fetch(self, number: int, digest: bytes, size: int, keep: bool) -> object: ...

        def dependency(self, index: int) -> object: ...

        def ask_attempt(self) -> Any: ...

        def run_initializer(self, definitions: bytes, call: bytes) -> None: ...


# The one of this process, if it runs tasks.
current: Receiver | None = None


def running() -> Receiver:
    if current is None:
        raise pickle.UnpicklingError("what Executor.put returns can only be passed to its tasks")
    return current


def fetch(number: int, digest: bytes, size: int, keep: bool) -> object:
    return running().fetch(number, digest, size, keep)


def dependency(index: int) -> object:
    return running().dependency(index)


def run_initializer(definitions: bytes, call: bytes) -> None:
    running().run_initializer(definitions, call)


def is_importing() -> bool:
    """Whether this is a process that runs tasks, and its caller is the top level of a module."""
    frame: Any = sys._getframe() if current is not None else None
    while frame is not None and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    return frame is not None
