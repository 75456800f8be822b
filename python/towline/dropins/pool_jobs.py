"""What the methods of `towline.Pool` return."""

from __future__ import annotations

import abc
import collections
import itertools
import multiprocessing.pool
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from towline._base.waiting import Signal, block, deadline_after, until

T = TypeVar("T")

Callback = Callable[[T], object] | None

# The values of a chunk of items, or else why there are none.
Outcome = list[Any] | BaseException


def outcome_of(future: Future[Any], is_chunk: bool) -> Outcome:
    try:
        return list(future.result()) if is_chunk else [future.result()]
    except BaseException as error:
        return error


class Job(abc.ABC):
    """Collects the outcomes of chunks, which are numbered from 0. Thread-safe."""

    def __init__(self, on_end: Callable[[Job], None]) -> None:
        self._lock = threading.Lock()
        self._changed = Signal()
        self._on_end: Callable[[Job], None] | None = on_end

    @abc.abstractmethod
    def _take(self, place: int, outcome: Outcome) -> None:
        """For one thread at a time."""

    @abc.abstractmethod
    def _abandon(self, error: BaseException) -> None:
        """Ends with that error in the place of what is missing, and without callbacks."""

    def _end(self) -> None:
        with self._lock:
            on_end, self._on_end = self._on_end, None
        self._changed.notify()
        if on_end:
            on_end(self)

    def _has_ended(self) -> bool:
        return self._on_end is None

    def _await(self, condition: Callable[[], Any], timeout: float | None = None) -> Any:
        return block(until(condition, [self._changed], deadline_after(timeout)))


class AsyncResult(Job, multiprocessing.pool.AsyncResult[T]):
    """As `multiprocessing.pool.AsyncResult`. It is ready once its callback has returned."""

    def __init__(
        self,
        on_end: Callable[[Job], None],
        chunks: int,
        is_list: bool,
        callback: Callback[T],
        error_callback: Callback[BaseException],
    ) -> None:
        super().__init__(on_end)
        self._missing = chunks
        self._chunks: list[list[Any]] = [[]] * chunks
        self._is_list = is_list
        self._callback = callback
        self._error_callback = error_callback
        self._value: Any = []
        self._error: BaseException | None = None

    def ready(self) -> bool:
        return self._has_ended()

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError(f"{self!r} not ready")
        return self._error is None

    def wait(self, timeout: float | None = None) -> None:
        self._await(self.ready, timeout)

    def get(self, timeout: float | None = None) -> T:
        """Raises the call's exception, or `multiprocessing.TimeoutError`."""
        if not self._await(self.ready, timeout):
            raise multiprocessing.TimeoutError
        if self._error is not None:
            raise self._error
        value: T = self._value
        return value

    def _take(self, place: int, outcome: Outcome) -> None:
        with self._lock:
            if not self._missing:
                return
            if not isinstance(outcome, BaseException):
                self._chunks[place] = outcome
            elif self._error is None:
                self._error = outcome
            self._missing -= 1
            if self._missing:
                return
            values, self._chunks = list(itertools.chain.from_iterable(self._chunks)), []
            if self._error is None:
                self._value = values if self._is_list else values[0]
        try:
            if self._error is None and self._callback:
                self._callback(self._value)
            elif self._error is not None and self._error_callback:
                self._error_callback(self._error)
        finally:
            self._end()

    def _abandon(self, error: BaseException) -> None:
        with self._lock:
            if not self._missing:  # Its callback is running.
                return
            self._missing, self._chunks = 0, []
            if self._error is None:
                self._error = error
        self._end()


class IMapIterator(Job, Generic[T]):
    """The results of `imap` or `imap_unordered`.

    It goes on after an item's exception. After that of a longer chunk it ends, as the standard one
    does, since the chunk's other items have no results.
    """

    def __init__(self, on_end: Callable[[Job], None], is_ordered: bool, is_chunked: bool) -> None:
        super().__init__(on_end)
        self._is_ordered = is_ordered
        self._is_chunked = is_chunked
        self._length: int | None = None  # In chunks, once the iterable has ended.
        self._arrived = 0
        self._released = 0
        self._early: dict[int, Outcome] = {}
        self._ready: collections.deque[tuple[bool, Any]] = collections.deque()  # Success, value.
        self._is_complete = False  # Nothing more is added to `_ready`.

    def __iter__(self) -> IMapIterator[T]:
        return self

    def next(self, timeout: float | None = None) -> T:
        """Raises `multiprocessing.TimeoutError` if no result comes within so many seconds."""
        if not (entry := self._pop() or self._await(self._pop, timeout)):
            raise multiprocessing.TimeoutError
        succeeded, value = entry
        if not succeeded:
            raise value
        result: T = value
        return result

    __next__ = next

    def _pop(self) -> tuple[bool, Any] | None:
        with self._lock:
            if self._ready:
                return self._ready.popleft()
            return (False, StopIteration()) if self._is_complete else None

    def _await_room(self, place: int, window: int) -> bool:
        """Waits until fewer than `window` chunks are out. Returns whether `place` is wanted."""
        if place - self._arrived >= window:
            self._await(lambda: self._is_complete or place - self._arrived <= window // 2)
        return not self._is_complete

    def _take(self, place: int, outcome: Outcome) -> None:
        with self._lock:
            self._early[place if self._is_ordered else self._arrived] = outcome
            self._arrived += 1
            while self._released in self._early:
                self._release(self._early.pop(self._released))
                self._released += 1
        self._settle()

    def _set_length(self, length: int) -> None:
        self._length = length
        self._settle()

    def _abandon(self, error: BaseException) -> None:
        with self._lock:
            self._release(error)
            self._is_complete = True
        self._end()

    def _release(self, outcome: Outcome) -> None:
        if self._is_complete:
            return
        if not isinstance(outcome, BaseException):
            self._ready.extend((True, value) for value in outcome)
            return
        if isinstance(outcome, StopIteration):  # It would pass for the end.
            cause, outcome = outcome, RuntimeError("the function raised StopIteration")
            outcome.__cause__ = cause
        self._ready.append((False, outcome))
        self._is_complete = self._is_chunked

    def _settle(self) -> None:
        if self._arrived == self._length:
            self._is_complete = True
            self._end()
        else:
            self._changed.notify()
