"""Starts an Executor's pool at its first call, and ends it with the Executor or the program.

This module is quick to import: gRPC is left until then.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
from typing import TYPE_CHECKING

from towline._base import processes
from towline._base.interrupts import Uninterrupted, ends_by_ctrl_c
from towline.executor.child import call
from towline.executor.embedded import Embedded
from towline.executor.options import Settings
from towline.executor.pickling import receiver

if TYPE_CHECKING:
    from towline.executor.pool import Pool


class Life:
    """Starts a pool at the first call, and ends it. It can outlive its Executor."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._lock = threading.Lock()
        self._pool: Pool | None = None
        self._closed = False
        self._inherited = False

    def pool(self) -> Pool:
        if self._inherited:
            raise RuntimeError("an Executor that has been used cannot be used in a forked process")
        if self._pool is None:
            with self._lock:
                if self._closed:
                    raise RuntimeError("cannot schedule new futures after shutdown")
                if self._pool is None:
                    self._pool = self._start()
                    _started.add(self)
                    # Anew, so that it runs before the pool's client is closed.
                    atexit.unregister(_finish_all)
                    atexit.register(_finish_all)
                    _await_calls_at_exit()
        return self._pool

    def _start(self) -> Pool:
        if receiver.is_importing():
            raise RuntimeError(
                "a module that a task needs uses an Executor while it is imported, which would "
                'never end; put that under `if __name__ == "__main__":`'
            )
        processes.fill_standard_files()
        settings, embedded = self.settings, None
        shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        if settings.is_embedded:
            # In a notebook, what goes to the inherited files would not be seen.
            captures = sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__
            captures |= settings.group is not None  # For `towline logs`.
            with contextlib.suppress(Exception):  # It may be closed, or any kind of object.
                sys.stdout.flush()
            embedded = Embedded(settings, captures=captures, hears_ctrl_c=not shell)
        try:
            with Uninterrupted():  # gRPC's import can swallow Ctrl-C.
                from towline.executor.pool import Pool  # While those processes start.

            return Pool(settings, embedded, shell, lambda: _started.discard(self))
        except BaseException:
            if embedded:
                embedded.close()
            raise

    def shutdown(self, wait: bool, cancel_futures: bool = False, abort: bool = False) -> None:
        with self._lock:
            self._closed = True
        if self._pool and not self._inherited:
            self._pool.shutdown(wait, cancel_futures, abort)

    @property
    def is_usable(self) -> bool:
        return not (self._pool and self._pool.groups.own.refusal)

    @property
    def is_an_actors(self) -> bool:
        """Then what is left at the process's end was begun in the background, and is cancelled."""
        return self.settings.is_nested and bool(call.surroundings and call.surroundings.life)

    def await_calls(self) -> None:
        if self._pool and not (self._inherited or self.is_an_actors):
            self._pool.await_calls()

    def abandon(self) -> None:
        """The Executor is garbage. This may run on any thread, under any lock."""
        if self._pool and not self._inherited:
            self._pool.shutdown_soon()

    def disown(self) -> None:
        self._inherited = True
        self._lock = threading.Lock()


_started: set[Life] = set()

_nested: Life | None = None
_nested_lock = threading.Lock()


def nested() -> Life:
    """That of the calls which this process makes for the Executor that it serves."""
    global _nested
    if not (surroundings := call.surroundings):
        raise RuntimeError("current_executor() was called outside a call of an Executor")
    with _nested_lock:
        if not (_nested and _nested.is_usable):
            settings = Settings(
                endpoint=surroundings.endpoint(),
                patience=surroundings.context.patience,
                is_nested=True,
            )
            _nested = Life(settings)
        return _nested


def _finish_all() -> None:
    """As with the standard Executors, a program ends only when its calls have."""
    for life in _started.copy():
        if not life.is_an_actors:
            life.shutdown(wait=True, abort=ends_by_ctrl_c())


def _await_all() -> None:
    """Shuts nothing down, since other threads may go on to make calls."""
    if ends_by_ctrl_c():
        return _finish_all()
    try:
        for life in _started.copy():
            life.await_calls()
    except KeyboardInterrupt:
        for life in _started.copy():
            life.shutdown(wait=True, abort=True)
        raise


@functools.cache
def _await_calls_at_exit() -> None:
    """The standard Executors' hook. It precedes `atexit` functions, which may remove what the calls
    need, and unlike those it also runs in a child of `multiprocessing`."""
    # The program is ending already, or this Python has no such hook and `_finish_all` must do.
    with contextlib.suppress(RuntimeError, AttributeError):
        threading._register_atexit(_await_all)  # type: ignore[attr-defined]


def _disown_all() -> None:
    for life in _started:
        life.disown()


os.register_at_fork(after_in_child=_disown_all)
