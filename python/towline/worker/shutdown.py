"""Tells the attempts that a shutdown has cut short from those that ended by themselves.

A shutdown signals every process of a worker, one by one and in any order. What a handler makes of
the end of its subprocess is then no result, so its task goes back to waiting.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from towline._base import waiting
from towline._base.failures import make_failure
from towline.v1 import task_pb2
from towline.worker import clues
from towline.worker.attempt import Attempt
from towline.worker.clues import Clue
from towline.worker.stream import WorkStream
from towline.worker.tasks import Outcome

# An outcome waits for the signal to reach the worker: for this long if it is known to have reached
# the attempt,
_WAIT_AFTER_SIGNAL_SECONDS = 1.0

# and otherwise, since a process can catch it and exit like any other, for a share of the run time.
_WAIT_SHARES = {Clue.CHILD_LIVES: 0.02, Clue.CHILD_ENDED: 0.1}
_LONGEST_WAIT_SECONDS = 0.1

# In the other order, it waits this long for a sign that the supervisor was not the only one.
_WAIT_IN_DRAIN_SECONDS = 0.2

# From a worker that drains, this costs a task none of its retries.
CUT_SHORT = make_failure("its worker was shut down", reason=task_pb2.FAILURE_REASON_WORKER_LOST)


class Shutdown:
    """Thread-safe, and a signal handler may call `drain` and `drain_for_signal`.

    Without a supervisor there is no way to tell a shutdown from a drain. Then a success counts,
    unless the signal is known to have reached it.
    """

    def __init__(self, stream: WorkStream, supervised: bool) -> None:
        self._stream = stream
        self._supervised = supervised
        self._drained = False
        self._signalled = False
        self._mark = 0
        self._mark_expiry = 0
        self._turns = 0
        self._turned = waiting.Signal()

    def drain(self, grace: float) -> None:
        """The worker's program or its supervisor asks for a drain."""
        self._drained = True
        self._stream.drain(grace)

    def drain_for_signal(self, grace: float) -> None:
        """The process has had a signal of its own, beside any from its supervisor."""
        self._signalled = True
        self._stream.drain(grace)

    def on_turn(self) -> None:
        """The worker's own thread has woken. As the main thread, it has handled signals."""
        self._turns += 1
        self._turned.notify()

    def mark(self) -> int:
        """For an attempt that begins. Quick ones share a system call. Needs the stream's lock."""
        if (now := time.monotonic_ns()) >= self._mark_expiry:
            self._mark, self._mark_expiry = clues.mark(), now + clues.SUBPROCESS_NANOS
        return self._mark

    def find_clue(self, attempt: Attempt, outcome: Outcome) -> Clue | None:
        """A reason to `review` the outcome of a handler. It is quick."""
        _, _, failure, nanos = outcome
        if failure is None:
            if not self._supervised:
                return None
        elif failure.reason != task_pb2.FAILURE_REASON_ERROR:
            return None
        elif attempt.clue:
            return attempt.clue
        elif attempt.pinned and not self._supervised:
            return None
        if nanos >= clues.SUBPROCESS_NANOS or self._was_told():
            return clues.from_children(attempt.mark)
        return None

    async def review(self, clue: Clue, outcome: Outcome) -> Outcome:
        """Waits a moment for a shutdown to show. Returns `outcome`, or one that is CUT_SHORT."""
        attempt_id, _, failure, nanos = outcome
        if clue is Clue.SIGNAL:
            cut_short = await self._within(
                _WAIT_AFTER_SIGNAL_SECONDS, lambda: self._was_told() and self._stream.draining
            )
        elif failure is None and not self._supervised:
            cut_short = False
        else:
            wait = min(nanos / 1e9 * _WAIT_SHARES[clue], _LONGEST_WAIT_SECONDS)
            cut_short = await self._within(wait, self._was_told) and await self._within(
                _WAIT_AFTER_SIGNAL_SECONDS if self._signalled else _WAIT_IN_DRAIN_SECONDS,
                self._has_reached_all,
            )
        return (attempt_id, b"", CUT_SHORT, nanos) if cut_short else outcome

    def _was_told(self) -> bool:
        return self._drained or self._signalled

    def _has_reached_all(self) -> bool:
        told = self._drained and self._signalled if self._supervised else self._was_told()
        return told and self._stream.draining

    async def _within(self, seconds: float, condition: Callable[[], bool]) -> bool:
        if await waiting.until(condition, [self._turned], time.monotonic() + seconds):
            return True
        # A signal may have come, and wait for the main thread to get the GIL.
        turns = self._turns
        self._stream.stir()
        deadline = time.monotonic() + _WAIT_AFTER_SIGNAL_SECONDS
        await waiting.until(lambda: self._turns > turns, [self._turned], deadline)
        return condition()
