"""Tells the attempts that a shutdown has cut short from those that ended by themselves.

A shutdown signals every process of a worker, one by one and in any order. What a handler makes of
the end of its subprocess is then no result, so its task goes back to waiting. The times are those
of worker/attempt.cc, which explains them.
"""

from __future__ import annotations

import os
import resource
import time
from collections.abc import Callable

from towline import _waiting
from towline._failures import make_failure
from towline.v1 import task_pb2
from towline.worker.attempt import Attempt
from towline.worker.stream import WorkStream
from towline.worker.tasks import Outcome

_WAIT_AFTER_SIGNAL_SECONDS = 0.5
_RUN_TIME_PER_WAIT = 50
_LONGEST_WAIT_SECONDS = 0.1
_WAIT_IN_DRAIN_SECONDS = 0.2

# A quicker handler has not run a subprocess.
_SUBPROCESS_NANOS = 500_000


class Shutdown:
    """The attributes are plain, so that a signal handler can set them.

    Attributes:
        drained: The worker's program or its supervisor has asked for a drain.
        signalled: Whether the process has had a signal of its own, beside its supervisor's. None if
            there is no supervisor, and so no way to tell a shutdown from a drain.
    """

    def __init__(self, stream: WorkStream) -> None:
        self.drained = False
        self.signalled: bool | None = None
        self._stream = stream
        self._earlier_faults = _faults_of_children()
        self._turns = 0
        self._turned = _waiting.Signal()

    def on_turn(self) -> None:
        """The worker's own thread has woken. As the main thread, it has handled signals."""
        self._turns += 1
        self._turned.notify()

    def may_explain(self, attempt: Attempt, outcome: Outcome) -> bool:
        """Whether the outcome needs `review`. It is quick."""
        _, _, failure, nanos = outcome
        if failure is None:
            if self.signalled is None:
                return False
        elif failure.reason != task_pb2.FAILURE_REASON_ERROR:
            return False
        elif attempt.subprocess_was_signalled:
            return True
        elif self.signalled is None and attempt.pinned:
            return False
        return (self._was_told() or nanos >= _SUBPROCESS_NANOS) and self._has_had_children()

    async def review(self, attempt: Attempt, outcome: Outcome) -> Outcome:
        """Waits a moment for a shutdown to show, and returns what to report."""
        attempt_id, _, _, nanos = outcome
        wait = min(nanos / 1e9 / _RUN_TIME_PER_WAIT, _LONGEST_WAIT_SECONDS)
        if attempt.subprocess_was_signalled:
            cut_short = await self._within(
                _WAIT_AFTER_SIGNAL_SECONDS, lambda: self._was_told() and self._stream.draining
            )
        elif await self._within(wait, self._was_told):
            cut_short = await self._within(
                _WAIT_AFTER_SIGNAL_SECONDS if self.signalled else _WAIT_IN_DRAIN_SECONDS,
                lambda: self.drained and self.signalled is not False and self._stream.draining,
            )
        else:
            cut_short = False
        if not cut_short:
            return outcome
        failure = make_failure(
            "its worker was shut down", reason=task_pb2.FAILURE_REASON_WORKER_LOST
        )
        return attempt_id, b"", failure, nanos

    def _was_told(self) -> bool:
        return self.drained or bool(self.signalled)

    async def _within(self, seconds: float, condition: Callable[[], bool]) -> bool:
        if await _waiting.until(condition, [self._turned], time.monotonic() + seconds):
            return True
        # A signal may have come, and wait for the main thread to get the GIL.
        turns = self._turns
        self._stream.stir()
        deadline = time.monotonic() + _WAIT_AFTER_SIGNAL_SECONDS
        await _waiting.until(lambda: self._turns > turns, [self._turned], deadline)
        return condition()

    def _has_had_children(self) -> bool:
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return _faults_of_children() != self._earlier_faults
        return True


def _faults_of_children() -> int:
    """A number that grows with each child that is waited for."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
