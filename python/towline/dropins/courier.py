"""A thread for the callbacks of another library's interface."""

from __future__ import annotations

import functools
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_log = logging.getLogger("towline")

# A wait without an end could sleep through Ctrl-C.
_JOIN_POLL_SECONDS = 0.1


class Courier:
    """Runs functions in order, on one thread. Thread-safe.

    A Future's own callbacks would not do. They run on the caller's thread if it is done already,
    and otherwise on the Executor's, which delivers no other result while they wait for one.
    """

    def __init__(self) -> None:
        self._chores: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="towline-callbacks", daemon=True)
        self._thread.start()

    def post(self, chore: Callable[[], object]) -> None:
        self._chores.put(chore)

    def deliver(self, future: Future[Any], receive: Callable[[Future[Any]], object]) -> None:
        """Calls `receive` once the future is done."""
        future.add_done_callback(lambda done: self.post(functools.partial(receive, done)))

    def stop(self) -> None:
        """Ends the thread after what has been posted. The garbage collector may call this."""
        self._chores.put(None)

    def join(self) -> None:
        while self._thread.is_alive():
            self._thread.join(_JOIN_POLL_SECONDS)

    def _run(self) -> None:
        while chore := self._chores.get():
            try:
                chore()
            except BaseException:
                _log.exception("a callback has raised an exception")
            del chore  # It may be all that keeps a Pool, or a result.
