"""Keeps Executors between calls of `joblib.Parallel`, as their processes are slow to start."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from towline._base.interrupts import finalize
from towline.executor.executor import Executor

# An Executor that nobody has used for so long ends. It is the default of joblib's own backend.
IDLE_SECONDS = 300.0

# With any of these, an Executor serves one block only: its processes have read something that may
# have changed since, or it has counted the repeats of calls.
_PRIVATE_SETTINGS = ("group", "initializer", "py_modules")

_lock = threading.RLock()  # The garbage collector may close a generator of results under it.
_kept: list[Kept] = []


@dataclasses.dataclass(eq=False)
class Kept:
    """An Executor, and what it is good for.

    Attributes:
        purpose: Its settings, or a marker of the one Lender that may have it.
        conditions: What else it was started with.
    """

    executor: Executor
    purpose: object
    conditions: tuple[object, ...]
    users: int = 0
    timer: threading.Timer | None = None

    def end(self, kill: bool) -> None:
        with _lock:  # Until it has ended, since the next may need its data folder.
            if self in _kept:
                _kept.remove(self)
                if self.timer:
                    self.timer.cancel()
                if kill:
                    self.executor.kill_workers()
                else:
                    self.executor.shutdown()


class _Hold:
    pass


class Lender:
    """Has the settings of one `parallel_config` block. Thread-safe.

    Calls of `Parallel` that overlap get an Executor each, so that one's failure, which kills its
    Executor, does not harm the other. With a group they must share one.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        if "max_workers" in settings:
            raise TypeError("with joblib, n_jobs takes the place of max_workers")
        Executor(**settings)  # It checks them, and starts nothing.
        self.settings = settings
        self.resumes = settings.get("group") is not None
        self.is_cluster = any(settings.get(name) is not None for name in ("address", "join"))
        self._repeats: dict[bytes, int] = {}
        self._is_private = any(settings.get(name) for name in _PRIVATE_SETTINGS)
        self._purpose = object() if self._is_private else settings
        self._hold: Callable[[], _Hold | None] = lambda: None

    def hold(self) -> object:
        """An Executor that serves one block only ends once nobody has what this returns."""
        with _lock:
            if (hold := self._hold()) is None:
                self._hold = weakref.ref(hold := _Hold())
                if self._is_private:
                    end = functools.partial(_end_idle, self._purpose)
                    weakref.finalize(hold, finalize, end).atexit = False  # type: ignore[misc]
            return hold

    def count_repeats_of(self, kept: Kept) -> None:
        """Or else a repeat on a block's second Executor would get the result from its first."""
        if resumption := kept.executor._life.pool().sender.resumption:
            resumption.repeats = self._repeats

    def borrow(self, max_workers: int | None) -> Kept:
        """Give it back, or kill it."""
        # The processes of an embedded Executor have the folder and environment of their start.
        conditions = (
            (max_workers,) if self.is_cluster else (max_workers, os.getcwd(), {**os.environ})
        )
        with _lock:
            for kept in _kept.copy():
                suits = self.resumes if kept.users else kept.conditions == conditions
                if kept.purpose == self._purpose and suits:
                    break
            else:
                _end_idle()
                executor = Executor(max_workers, **self.settings)
                kept = Kept(executor, self._purpose, conditions)
                _kept.append(kept)
            kept.users += 1
            if kept.timer:
                kept.timer.cancel()
            return kept

    def give_back(self, kept: Kept) -> None:
        with _lock:
            kept.users -= 1
            if not kept.users and kept in _kept:
                kept.timer = threading.Timer(IDLE_SECONDS, _end_idle, [kept.purpose])
                kept.timer.daemon = True
                with contextlib.suppress(RuntimeError):  # The program is ending.
                    kept.timer.start()


def _end_idle(purpose: object = None) -> None:
    """Ends the Executors that nobody uses: all, or those of a purpose."""
    with _lock:
        for kept in _kept.copy():
            if not kept.users and purpose in (None, kept.purpose):
                kept.end(kill=False)


def _forget_all() -> None:
    global _lock
    _lock = threading.RLock()
    _kept.clear()


os.register_at_fork(after_in_child=_forget_all)
