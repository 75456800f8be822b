"""Python runs finalizers and raises KeyboardInterrupt between any two steps of other code. These
keep both from finding or leaving a client's state half changed."""

from __future__ import annotations

import _thread
import contextlib
import importlib
import signal
import sys
import threading
from collections.abc import Callable

# What `signal` wraps. The wrappers' conversions would cost more than submitting a task.
_signal = importlib.import_module("_signal")
_SIGINT = int(signal.SIGINT)


class Uninterrupted:
    """Holds Ctrl-C back until its block ends, so the block must not wait for long."""

    __slots__ = ("_holding", "_struck")

    def __enter__(self) -> None:
        self._struck = False
        self._holding = (
            threading.get_ident() == threading.main_thread().ident
            and _signal.getsignal(_SIGINT) is signal.default_int_handler
        )
        if self._holding:
            _signal.signal(_SIGINT, self._strike)

    def __exit__(self, *_: object) -> None:
        if self._holding:
            _signal.signal(_SIGINT, signal.default_int_handler)
            if self._struck:
                raise KeyboardInterrupt

    def _strike(self, *_: object) -> None:
        self._struck = True


def ends_by_ctrl_c() -> bool:
    """For what runs at exit. At an interactive prompt, the last error has ended nothing."""
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    return isinstance(error, KeyboardInterrupt)


def finalize(action: Callable[[], None]) -> None:
    """For `__del__`, whose thread may hold any lock: runs the action on a thread of its own."""
    if not sys.is_finalizing():
        with contextlib.suppress(RuntimeError):  # No thread can be started. Leases do the rest.
            _thread.start_new_thread(action, ())
