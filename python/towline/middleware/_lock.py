"""A lock that is granted in the order of a chain."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator


class Lock:
    """Keeps the halves of some middlewares from overlapping.

    They get it in the order in which a chain schedules them: fronts as they were added, and backs
    in reverse.
    """

    def __init__(self) -> None:
        self._advanced = threading.Condition()
        self._line: deque[object] = deque()

    @contextlib.contextmanager
    def _hold(self, ticket: object) -> Iterator[None]:
        try:
            with self._advanced:
                self._advanced.wait_for(lambda: self._line[0] is ticket)
            yield
        finally:
            with self._advanced:
                self._line.remove(ticket)
                self._advanced.notify_all()


Turn = contextlib.AbstractContextManager[None]


def take_turn(lock: Lock | None) -> Turn:
    """Takes a place in the line for a lock. It must be used once, or the line stalls."""
    if lock is None:
        return contextlib.nullcontext()
    ticket = object()
    with lock._advanced:
        lock._line.append(ticket)
    return lock._hold(ticket)
