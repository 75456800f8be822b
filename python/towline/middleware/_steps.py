"""Runs the halves of a step, on the caller's thread or on a pool."""

import dataclasses
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from towline.middleware._context import Context
from towline.middleware._halves import Back, Middleware, begin, fail, name_of
from towline.middleware._lock import Lock, Turn, take_turn


@dataclasses.dataclass
class _Stacked:
    middleware: Middleware
    position: int
    lock: Lock | None
    back: "Back | Future[Back]"


class Stepper:
    """One thread drives it. A half's exception is not raised: it fails the context."""

    def __init__(self, context: Context, pool_size: int | None) -> None:
        self._context = context
        self.stack: list[_Stacked] = []
        self.fronts = 0  # In this step.

        # Jobs start in the order in which they were added, so one may wait for an earlier one.
        self._pool = ThreadPoolExecutor(pool_size, "towline-chain") if pool_size else None
        self._changed = threading.Condition()
        self._unfinished: set[object] = set()

    def forward(self, middleware: Middleware, lock: Lock | None) -> None:
        position = self.fronts
        self.fronts += 1
        if self._context.failure is not None:
            return
        front = partial(self._front, middleware, position, take_turn(lock))
        # In an async chain the back takes its place now, so that the stack's order does not depend
        # on the threads' pace.
        if back := self._submit(front) if self._pool else front():
            self.stack.append(_Stacked(middleware, position, lock, back))

    def backward(self) -> None:
        while self.stack:
            top = self.stack.pop()
            if isinstance(top.back, Back):
                self._back(top, take_turn(top.lock))
            elif not top.back.done() or top.back.result():
                self._submit(partial(self._back, top, take_turn(top.lock)))

    def sync(self) -> None:
        """Waits for all halves, or for the first error."""
        with self._context.on_failure(self._wake), self._changed:
            self._changed.wait_for(
                lambda: self._context.failure is not None or not self._unfinished
            )

    def complete(self) -> None:
        """Waits for the fronts, runs the backs, and waits for those."""
        self._await_idle()
        self.backward()
        self._await_idle()

    def close(self) -> None:
        self.complete()
        if self._pool:
            self._pool.shutdown()

    def _await_idle(self) -> None:
        if self._unfinished:
            with self._changed:
                self._changed.wait_for(lambda: not self._unfinished)

    def _submit(self, job: Callable[[], Back]) -> "Future[Back]":
        assert self._pool
        future = self._pool.submit(job)
        with self._changed:
            self._unfinished.add(future)
        future.add_done_callback(self._wake)
        return future

    def _wake(self, finished: object = None) -> None:
        with self._changed:
            self._unfinished.discard(finished)
            self._changed.notify_all()

    def _front(self, middleware: Middleware, position: int, turn: Turn) -> Back:
        with turn:
            try:
                if self._context.failure is None:
                    return begin(middleware, self._context)
            except BaseException as error:
                self._fail(error, "front", middleware, position)
        return Back()

    def _back(self, stacked: _Stacked, turn: Turn) -> Back:
        back = stacked.back if isinstance(stacked.back, Back) else stacked.back.result()
        with turn:
            try:
                back()
            except BaseException as error:
                self._fail(error, "back", stacked.middleware, stacked.position)
        return back

    def _fail(self, error: BaseException, half: str, middleware: Middleware, position: int) -> None:
        fail(self._context, error, f"{half} half of middleware {position} ({name_of(middleware)})")
