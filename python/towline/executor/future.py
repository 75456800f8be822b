"""The Future of one call."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import time
from concurrent.futures._base import CANCELLED, PENDING, RUNNING
from typing import Any

from towline._base.waiting import Signal, block, deadline_after, until
from towline._session.settler import Chore
from towline.errors import TowlineError
from towline.executor.failures import load_result
from towline.executor.group import Group
from towline.results import Ending
from towline.v1 import task_pb2

# A task that a worker has prefetched soon starts or is given back. This bounds the wait for that.
RETRACTION_SECONDS = 2.0
RETRACTION_POLL_SECONDS = 0.01

_UNDONE = (PENDING, RUNNING)


class Future(concurrent.futures.Future[Any]):
    """Only the coordinator knows whether a call has started, so `cancel` and `running` ask it."""

    index: int
    _settled: Signal | None = None  # Most futures are never waited for.

    def __init__(self, group: Group, keeps: object) -> None:
        """`keeps` has the stored objects that the call needs."""
        super().__init__()
        self._group = group
        self._keeps = keeps

    def result(self, timeout: float | None = None) -> Any:
        self._wait(timeout)
        try:
            return super().result(0)
        finally:
            del self  # The exception that it holds would hold it in turn.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception(0)

    def cancel(self) -> bool:
        """Returns True only if the call never runs."""
        deadline = time.monotonic() + RETRACTION_SECONDS
        with contextlib.suppress(TowlineError):  # The Executor has ended, or is about to.
            while self._state == PENDING:
                if self._group.cancel_unstarted([self.index]):
                    self._mark_cancelled()
                    break
                state, queued = self._group.look(self.index)
                if state == task_pb2.TASK_STATE_CANCELLED:
                    self._mark_cancelled()
                elif (
                    not (queued or state == task_pb2.TASK_STATE_WAITING)
                    or time.monotonic() > deadline
                ):
                    break
                else:
                    time.sleep(RETRACTION_POLL_SECONDS)
        return self.cancelled()

    def running(self) -> bool:
        with contextlib.suppress(TowlineError):
            if self._state == PENDING:
                state, queued = self._group.look(self.index)
                started = state not in (task_pb2.TASK_STATE_WAITING, task_pb2.TASK_STATE_CANCELLED)
                with self._condition:
                    if started and not queued and self._state == PENDING:
                        self.set_running_or_notify_cancel()
        return super().running()

    def _settle(self, place: int, end: Ending | TowlineError) -> Chore:
        # Unpickling and callbacks are the user's code.
        return functools.partial(self._resolve, end)

    def _resolve(self, end: Ending | TowlineError) -> None:
        result = self._group.load(end)
        self._keeps = None
        if isinstance(result, bytes):
            try:
                value = load_result(result)
            except BaseException as error:
                self.set_exception(error)
            else:
                self.set_result(value)
        elif isinstance(result, concurrent.futures.CancelledError) and result.__cause__ is None:
            self._mark_cancelled()
        elif not self.cancelled():
            self.set_exception(result)

    def _wait(self, timeout: float | None) -> None:
        """The base class's wait can sleep through Ctrl-C."""
        if self._state in _UNDONE:
            settled = vars(self).setdefault("_settled", Signal())
            block(until(lambda: self._state not in _UNDONE, [settled], deadline_after(timeout)))

    def _invoke_callbacks(self) -> None:
        if self._settled:
            self._settled.notify()
        super()._invoke_callbacks()  # type: ignore[misc]

    def _mark_cancelled(self) -> None:
        with self._condition:
            if self.done():
                return
            self._state = CANCELLED
            self._condition.notify_all()
            self.set_running_or_notify_cancel()  # For `wait` and `as_completed`.
        self._invoke_callbacks()
