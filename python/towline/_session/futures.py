"""The tasks that a client has submitted one by one."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Generic, Self

from towline._base.helpers import Helpers
from towline._base.outcome import REPEAT_OWN_TASKS, Reach, explain
from towline._base.waiting import Signal, block, blocking, deadline_after
from towline._session.backend import Backend
from towline._session.batch import Input, Linked, copy_of
from towline._session.keeping import Hold
from towline._session.lane import Lane, Naming
from towline._session.onlookers import Onlookers
from towline._session.recipe import Recipe
from towline._session.settler import Chore, Settler
from towline.codec import Packet, Payload, Prepared, V
from towline.errors import (
    DeadlineExceededError,
    NotFoundError,
    TaskError,
    TowlineError,
    UnavailableError,
    fresh,
)
from towline.results import Ending, Result
from towline.v1 import task_pb2

# Not a client's lock, since `concurrent.futures` asks while it holds the locks of other futures.
_FIRST_LOOK = threading.Lock()


class AsyncFuture(Generic[V]):
    """A submitted task. Awaiting it gives its value. Dropping it leaves the task running.

    While it lives, later tasks can depend on it.
    """

    __slots__ = (
        "__weakref__",
        "_changed",
        "_hold",
        "_onlookers",
        "_outcome",
        "_place",
        "_read",
        "_task",
        "_tracker",
    )

    def __init__(self, tracker: FutureTracker, place: int, read: Callable[[Packet], V]) -> None:
        self._tracker = tracker
        self._place = place
        self._read = read
        self._hold: Hold | None = None  # In an anonymous group.
        self._task: tuple[int, int] | None = None
        self._outcome: Result[V] | TowlineError | None = None
        self._changed: Signal | None = None  # Made when somebody waits.
        self._onlookers: Onlookers | None = None  # Likewise.

    @property
    def aio(self) -> Self:
        return self

    def done(self) -> bool:
        return self._outcome is not None

    def cancelled(self) -> bool:
        """Whether the task has ended by a cancellation, whoever asked for it."""
        failure = self._outcome.failure if isinstance(self._outcome, Result) else None
        return failure is not None and failure.reason == task_pb2.FAILURE_REASON_CANCELLED

    async def result(self, timeout: float | None = None) -> V:
        """The task's value. Raises TaskError if it failed. After a TimeoutError it goes on."""
        return (await self.wait(timeout)).value

    async def wait(self, timeout: float | None = None) -> Result[V]:
        """The task's result. Raises only if there is none, as when the task was refused."""
        if self._outcome is None:
            await self._tracker.backend.wait(
                self.done, self._signal(), deadline_after(timeout), "a result", parks=True
            )
        outcome = self._outcome
        assert outcome is not None
        if isinstance(outcome, TowlineError):
            raise self._tracker.tell(outcome)
        return outcome

    async def exception(self, timeout: float | None = None) -> TowlineError | None:
        """Waits, and returns the TaskError of a failure, or why the task has no result."""
        try:
            failure = (await self.wait(timeout)).failure
        except DeadlineExceededError:
            raise
        except TowlineError as error:
            return error
        return None if failure is None else TaskError(failure)

    async def accepted(self, timeout: float | None = None) -> task_pb2.TaskRef:
        """Waits until the coordinator has the task, durably if its group is."""
        return await self._accepted(deadline_after(timeout))

    async def cancel(self, *, only_unstarted: bool = False, timeout: float | None = None) -> bool:
        """Cancels the task, and returns whether this call did: not if it had finished."""
        deadline = deadline_after(timeout)
        places = [self._place]
        return bool(
            await self._tracker.cancel(places, only_unstarted=only_unstarted, deadline=deadline)
        )

    async def as_dependency(self, deadline: float) -> task_pb2.TaskRef:
        return await self._accepted(deadline)

    def __await__(self) -> Generator[Any, None, V]:
        return self.result().__await__()

    async def _accepted(self, deadline: float) -> task_pb2.TaskRef:
        await self._tracker.backend.wait(
            lambda: self._task or self._outcome, self._signal(), deadline, "a task to be accepted"
        )
        if self._task is None:
            assert isinstance(self._outcome, TowlineError)
            raise self._tracker.tell(self._outcome)
        return task_pb2.TaskRef(group_id=self._task[0], index=self._task[1])

    def _signal(self) -> Signal:
        with self._tracker.lock:
            self._changed = self._changed or Signal()
            return self._changed

    def _settle(self, place: int, end: Ending | TowlineError) -> Chore | None:
        if self._hold and not isinstance(end, TowlineError):
            self._hold.weigh(end)
        if isinstance(end, TowlineError):
            self._resolve(end)
        elif isinstance(end, bytes) or not end.output.HasField("blob"):
            self._resolve(self._result(end))
        else:
            return functools.partial(_download, weakref.ref(self), end)
        return None

    def _result(self, end: Ending, output: Payload | None = None) -> Result[V]:
        assert self._task is not None
        group_id, index = self._task
        return Result(end, group_id, index, index, self._read, output)

    def _resolve(self, outcome: Result[V] | TowlineError) -> None:
        self._outcome = outcome
        if self._tracker.on_settled:
            self._tracker.on_settled(outcome)
        if self._changed:
            self._changed.notify()
        self._tell_onlookers()

    def _tell_onlookers(self) -> None:
        outcome = self._outcome
        if self._onlookers is not None and outcome is not None:
            ok = isinstance(outcome, Result) and outcome.ok
            self._onlookers.finish(ok=ok, cancelled=self.cancelled())


def _download(reference: weakref.ref[AsyncFuture[Any]], end: task_pb2.Result) -> None:
    """Unless the future has been dropped."""
    if (future := reference()) is None:
        return
    outcome: Result[Any] | TowlineError
    try:
        outcome = future._result(end, block(future._tracker.backend.blobs.load(end.output)))
    except TowlineError as error:
        outcome = fresh(error, "cannot download a result")
    except MemoryError:
        outcome = TowlineError("there is not enough memory to download a result")
    with future._tracker.lock:
        future._resolve(outcome)


def withdraw(futures: Sequence[AsyncFuture[V]]) -> Reach:
    """Takes back the unsent tasks of one call. Returns how far the furthest has got."""
    return futures[-1]._tracker.withdraw([future._place for future in futures])


@contextlib.contextmanager
def given_up_on_error(futures: Sequence[AsyncFuture[V]]) -> Iterator[None]:
    """If the block raises, the unfinished tasks of one call are withdrawn, or else cancelled."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, UnavailableError) and futures[0]._task:
            explain(error, Reach.SENT, REPEAT_OWN_TASKS)
        elif not all(future.done() for future in futures):
            explain(error, withdraw(futures), REPEAT_OWN_TASKS)
            for future in futures:
                future._tracker.discard(future._place)
        raise


class Future(Generic[V]):
    """AsyncFuture, blocking. `concurrent.futures.wait` and `as_completed` take it."""

    __slots__ = ("__weakref__", "aio")

    def __init__(self, aio: AsyncFuture[V]) -> None:
        self.aio = aio

    def done(self) -> bool:
        return self.aio.done()

    def cancelled(self) -> bool:
        return self.aio.cancelled()

    def result(self, timeout: float | None = None) -> V:
        """The task's value. Raises TaskError if it failed. After a TimeoutError it goes on."""
        return self.wait(timeout).value

    def wait(self, timeout: float | None = None) -> Result[V]:
        """The task's result. Raises only if there is none, as when the task was refused."""
        return block(self.aio.wait(timeout))

    async def as_dependency(self, deadline: float) -> task_pb2.TaskRef:
        return await self.aio.as_dependency(deadline)

    accepted = blocking(AsyncFuture.accepted)
    cancel = blocking(AsyncFuture.cancel)
    exception = blocking(AsyncFuture.exception)

    # The rest is what `concurrent.futures` uses of a future of its own.

    @property
    def _waiters(self) -> Onlookers:
        aio = self.aio
        if not aio.done():
            aio._tracker.backend.session.channel.check_process()
        if aio._onlookers is None:
            with _FIRST_LOOK:
                if aio._onlookers is None:
                    aio._onlookers = Onlookers(self, aio._tracker.backend)
            aio._tell_onlookers()
        return aio._onlookers

    @property
    def _condition(self) -> threading.RLock:
        return self._waiters.lock

    @property
    def _state(self) -> str:
        return self._waiters.state


class FutureTracker(Settler):
    """Settles the futures of one lane."""

    holds_results = True

    def __init__(
        self,
        backend: Backend,
        lane: Lane | None,
        settled: Signal,
        on_settled: Callable[[Result[Any] | TowlineError], None] | None = None,
    ) -> None:
        """`settled` is notified when futures are done, and `on_settled` hears of each."""
        self.on_settled = on_settled
        self.untold: TowlineError | None = None  # The first refusal that no future has raised.
        self.released = False  # By this client, so that losing its tasks is no news.
        self._discarded: set[int] = set()
        super().__init__(backend, lane, settled, Helpers("towline-download", 1).run)

    def submit(
        self,
        recipe: Recipe,
        payloads: Sequence[Prepared],
        naming: Naming,
        read: Callable[[Packet], V],
        after: tuple[Hold, ...] = (),
    ) -> list[AsyncFuture[V]]:
        """Needs the lock. The tasks depend on `after`, which is from `holds_of`."""
        self.released = False
        inputs: Sequence[Input] = payloads
        if after:
            if self.lane.broken or None in map(self.lane.index_of, after):
                raise NotFoundError("a dependency was refused, or lost with its anonymous group")
            inputs = [Linked(copy_of(p), after, (), len(recipe.header)) for p in payloads]
        futures = []
        places = self.push(recipe, inputs, naming)
        holds = self.lane.holds if self.lane.anonymous else None
        for place in places:
            futures.append(future := AsyncFuture(self, place, read))
            future._hold = Hold(holds, place) if holds else None
            self.owners[place] = future
        return futures

    def holds_of(self, dependencies: Sequence[object]) -> tuple[Hold, ...]:
        """Empty unless all are futures of this tracker."""
        futures: list[Any] = [getattr(dependency, "aio", None) for dependency in dependencies]
        are_own = all(isinstance(f, AsyncFuture) and f._tracker is self for f in futures)
        return tuple(future._hold for future in futures) if are_own else ()

    def tell(self, error: TowlineError) -> TowlineError:
        if self.untold is error:
            self.untold = None
        return fresh(error)

    def discard(self, place: int) -> None:
        with self.lock:
            if place in self.owners and place not in self._indices:
                self._discarded.add(place)
            super().discard(place)

    def on_accepted(self, places: Sequence[int], group_id: int, indices: Sequence[int]) -> None:
        for place, index in zip(places, indices, strict=True):
            if isinstance(future := self.owners.get(place), AsyncFuture):
                future._task = (group_id, index)
                if future._hold:
                    future._hold.begin(index)
                if future._changed:
                    future._changed.notify()
        super().on_accepted(places, group_id, indices)
        if self._discarded:
            for place in self._discarded.intersection(places):
                self._discarded.remove(place)
                super().discard(place)

    def on_refused(self, places: Sequence[int], error: TowlineError) -> None:
        if not self.closed:
            self.untold = self.untold or error
        self._discarded.difference_update(places)
        super().on_refused(places, error)

    def _fail(self, places: Sequence[int], error: TowlineError) -> None:
        # A wait that merely ended has lost no task.
        if places and isinstance(error, NotFoundError) and not self.released:
            self.untold = self.untold or error
        super()._fail(places, error)
