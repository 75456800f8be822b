"""The Future of one call."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import math
import time
import weakref
from collections.abc import Callable
from concurrent.futures._base import CANCELLED, PENDING, RUNNING
from typing import Any, NoReturn, TypeVar, cast

from towline._base.waiting import Signal, deadline_after
from towline._session.fixed_group import End, FixedGroup, Orphaned
from towline._session.keeping import Hold
from towline._session.settler import Chore
from towline.errors import TowlineError
from towline.executor import failures
from towline.executor.actors.handle import ActorHandle, Address
from towline.executor.failures import Failed, load_result
from towline.executor.groups import Groups, Unfetched
from towline.executor.pickling import values
from towline.executor.pickling.pickler import Namespace
from towline.v1 import task_pb2

# A task that a worker has prefetched soon starts or is given back. This bounds the wait for that.
RETRACTION_SECONDS = 2.0
RETRACTION_POLL_SECONDS = 0.01

T = TypeVar("T")

_UNDONE = (PENDING, RUNNING)
_NO_NEEDS: dict[str, Namespace] = {}


class Future(concurrent.futures.Future[T]):
    """Only the coordinator knows whether a call has started, so `cancel` and `running` ask it."""

    _settled: Signal | None = None  # Most futures are never waited for.

    def __init__(self, groups: Groups) -> None:
        super().__init__()
        self._groups = groups
        self._call: Call | None = None  # Unless it has failed before it became a task.

    def result(self, timeout: float | None = None) -> T:
        deadline = deadline_after(timeout)
        self._wait(timeout)
        try:
            value: Any = super().result(0)
            return cast("T", value.value(deadline) if type(value) is Unfetched else value)
        finally:
            self = None  # type: ignore[assignment]  # The exception that it holds would hold it.

    def add_done_callback(self, fn: Callable[[concurrent.futures.Future[Any]], object]) -> None:
        with self._condition:
            if self._call and self._state in _UNDONE:
                self._call.wanted = self
        super().add_done_callback(fn)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception(0)

    def cancel(self) -> bool:
        """Returns True only if the call never runs."""
        deadline = time.monotonic() + RETRACTION_SECONDS
        with contextlib.suppress(TowlineError):  # The Executor has ended, or is about to.
            while self._state == PENDING and (call := self._call):
                if self._groups.cancel(call.group, [call.place], only_unstarted=True):
                    self._mark_cancelled()
                    break
                state, queued = self._look(call)
                if state == task_pb2.TASK_STATE_CANCELLED:
                    self._mark_cancelled()
                elif (
                    not ((queued and not call.actor) or state == task_pb2.TASK_STATE_WAITING)
                    or time.monotonic() > deadline
                ):
                    break
                else:
                    time.sleep(RETRACTION_POLL_SECONDS)
        return self.cancelled()

    def kill(self) -> bool:
        """Cancels the call even if it is running. Returns False if it has ended otherwise.

        Its process is killed. A method of an actor is interrupted instead, as by Ctrl-C.
        """
        if self._state in _UNDONE and (call := self._call):
            with contextlib.suppress(TowlineError):
                if self._groups.cancel(call.group, [call.place], only_unstarted=False):
                    self._mark_cancelled()
        return self.cancelled()

    def running(self) -> bool:
        with contextlib.suppress(TowlineError):
            if self._state == PENDING and self._call:
                state, queued = self._look(self._call)
                started = state not in (task_pb2.TASK_STATE_WAITING, task_pb2.TASK_STATE_CANCELLED)
                with self._condition:
                    if started and not queued and self._state == PENDING:
                        self.set_running_or_notify_cancel()
        return super().running()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Future can only be passed to the calls of its own Executor")

    def _look(self, call: Call) -> tuple[task_pb2.TaskState, bool]:
        slots = call.actor and (math.inf if call.actor.overlaps else 1)
        return self._groups.look(call.group, call.group.task_of(call).index, slots)

    def _resolve(self, outcome: bytes | memoryview | Unfetched | Failed) -> None:
        if callable(outcome):
            error = outcome()
            if isinstance(error, concurrent.futures.CancelledError) and error.__cause__ is None:
                self._mark_cancelled()
            elif not self.cancelled():
                self.set_exception(error)
            return
        try:
            value: Any = outcome if isinstance(outcome, Unfetched) else load_result(outcome)
        except BaseException as error:
            self.set_exception(error)
        else:
            self.set_result(value)

    def _finish_quietly(self, data: bytes) -> bool:
        """Sets the result, unless that would run callbacks."""
        with self._condition:
            if is_quiet := not self._done_callbacks:  # type: ignore[attr-defined]
                self.set_result(values.load(data))
            return is_quiet

    def _wait(self, timeout: float | None) -> None:
        """The base class's wait can sleep through Ctrl-C."""
        if self._state in _UNDONE:
            settled = vars(self).setdefault("_settled", Signal())
            task = (self._call.group, self._call.place) if self._call else None
            self._groups.wait(
                lambda: self._state not in _UNDONE, settled, deadline_after(timeout), task
            )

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


class Call(Hold):
    """The task behind a Future. The coordinator keeps its value for as long as this lives, which
    is while its Future does, or a call that depends on it is unfinished.

    Attributes:
        failed: Why it has no value, once that is known.
        needs: The globals that it needs, as `Pickler.needs`.
        handles: The actors that it was given, and may return.
        actor: The one whose method it calls.
        life: The task of that, if this process has made it.
        wanted: Its Future, while that has callbacks to run. A Future that is garbage gets no value.
    """

    __slots__ = (
        "__weakref__",
        "_fetches",
        "_future",
        "_groups",
        "_keeps",
        "actor",
        "failed",
        "group",
        "handles",
        "life",
        "needs",
        "wanted",
    )

    def __init__(
        self, future: Future[Any], group: FixedGroup, keeps: object, fetches: bool
    ) -> None:
        """`keeps` has what it needs until it has ended."""
        super().__init__(group.holds)
        self.group = group
        self.failed: Failed | None = None
        self.needs: dict[str, Namespace] = _NO_NEEDS
        self.handles: tuple[ActorHandle, ...] = ()
        self.actor: Address | None = None
        self.life: Call | None = None
        self.wanted: Future[Any] | None = None
        self._future = weakref.ref(future)
        self._groups = future._groups
        self._keeps = keeps
        self._fetches = fetches
        future._call = self

    @property
    def is_dropped(self) -> bool:
        return self._future() is None

    def _wants_output(self) -> bool:
        return self._fetches and self._future() is not None

    def _settle(self, place: int, end: End) -> Chore | None:
        # Callbacks are the user's code, and unpickling may be.
        if isinstance(end, bytes) and not self._groups.needs_chores:
            future = self._future()
            if future is None or (values.is_plain(end) and future._finish_quietly(end)):
                self._let_go(end)
                return None
        return functools.partial(self._resolve, end)

    def _resolve(self, end: End) -> None:
        future = self._future()
        outcome: bytes | memoryview | Unfetched | Failed
        if (
            not (future and self._fetches)
            and isinstance(end, task_pb2.Result)
            and end.output.HasField("blob")
            and not end.HasField("failure")
        ):
            outcome = Unfetched(self._groups, end.output.blob)
        elif callable(outcome := self._groups.load(end)):
            if self.actor:
                life = self.life.failed if self.life else None
                outcome = failures.blame(outcome, self.actor.title, life)
            self.failed = outcome
        if future:
            future._resolve(outcome)
        self._let_go(end)
        self.wanted = None

    def _let_go(self, end: End) -> None:
        self._keeps = None
        if not isinstance(end, TowlineError | Orphaned):
            self.weigh(end)
        if self.handles and (self.failed or (type(end) is bytes and b"ActorHandle" not in end)):
            self.handles = ()
