"""What lets `concurrent.futures.wait` and `as_completed` wait for a future of the Client.

They take each future's lock, read its state, and add a *waiter* to its list, which is then to be
told once that the future has ended.
"""

from __future__ import annotations

import threading
import weakref
from concurrent.futures._base import FINISHED, PENDING
from typing import Any

from towline._base.waiting import Signal, block, deadline_after, until
from towline._session.backend import Backend
from towline.options import BlockHook


class _Event(threading.Event):
    """While a handler waits for this, it gives up its slot, which its children may need."""

    def __init__(self, hook: BlockHook) -> None:
        super().__init__()
        self._hook = hook
        self._was_set = Signal()

    def set(self) -> None:
        super().set()
        self._was_set.notify()

    def wait(self, timeout: float | None = None) -> bool:
        return self.is_set() or (timeout != 0 and block(self._park(deadline_after(timeout))))

    async def _park(self, deadline: float) -> bool:
        if pause := self._hook(True):
            await pause
        try:
            return bool(await until(self.is_set, [self._was_set], deadline))
        finally:
            if pause := self._hook(False):
                await pause


class Onlookers(list[Any]):
    """The waiters of one future. `lock` guards them and `state`."""

    def __init__(self, future: object, backend: Backend) -> None:
        self.lock = threading.RLock()
        self.state = PENDING
        self._future = weakref.ref(future)  # Whoever waits keeps it.
        self._hook = backend.on_block

    def append(self, waiter: Any) -> None:
        """The waiter is new, and nobody can tell it anything yet."""
        if self._hook and not isinstance(waiter.event, _Event):
            waiter.event = _Event(self._hook)
        super().append(waiter)

    def finish(self, *, ok: bool, cancelled: bool) -> None:
        """Only the first call counts."""
        with self.lock:
            if self.state == FINISHED:
                return
            self.state, future = FINISHED, self._future()
            for waiter in self:
                if cancelled:
                    waiter.add_cancelled(future)
                elif ok:
                    waiter.add_result(future)
                else:
                    waiter.add_exception(future)
