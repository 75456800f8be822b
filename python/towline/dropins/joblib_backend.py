"""The backend "towline", for joblib 1.2 and later."""

from __future__ import annotations

import copy
import multiprocessing
import threading
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import joblib
from joblib.parallel import (
    AutoBatchingMixin,
    BatchedCalls,
    FallbackToBackend,
    ParallelBackendBase,
    SequentialBackend,
)

from towline._base.waiting import Signal, block, deadline_after, until
from towline.dropins.courier import Courier
from towline.dropins.joblib_arguments import LargeArguments
from towline.dropins.joblib_executors import Kept, Lender
from towline.dropins.scikit_learn import without_unused_arguments
from towline.executor.identity import title_of

# What `Parallel` gives every backend. The rest of its keywords are the user's, for the Executor.
_JOBLIB_SETTINGS = {
    "context",
    "max_nbytes",
    "mmap_mode",
    "prefer",
    "require",
    "temp_folder",
    "verbose",
}


class _OneItem:
    """The function of an item that is a call of its own. It has that function's name."""

    def __init__(self, function: Any, name: str, nested: object) -> None:
        self.function = function
        self.__name__ = self.__qualname__ = name
        self.nested = nested

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        results: list[Any] = BatchedCalls([(self.function, args, kwargs)], self.nested)()
        return results


class _Batch:
    """The calls that one of joblib's batches has become. Each returns a list of results."""

    def __init__(
        self, futures: list[Future[list[Any]]], callback: Callable[[_Batch], None]
    ) -> None:
        self._futures = futures
        self._missing = len(futures)
        self._callback: Callable[[_Batch], None] | None = callback
        self._results: list[Any] = []
        self._error: BaseException | None = None
        self._is_delivered = False
        self._delivered = Signal()

    def take(self, future: Future[list[Any]]) -> None:
        """For one thread. Calls back once the last call has ended, or the first has failed."""
        if not self._callback:
            return
        self._missing -= 1
        try:
            future.result()
            if self._missing:
                return
            self._results = [result for each in self._futures for result in each.result()]
        except BaseException as error:
            self._error = error
        # Both refer to this batch, and a cycle would keep its results.
        callback, self._callback, self._futures = self._callback, None, []
        try:
            callback(self)
        except BaseException as error:  # It reads the user's iterable, unguarded in joblib 1.2.
            self._error = error
        self._is_delivered = True
        self._delivered.notify()

    def results(self) -> list[Any]:
        if self._error is not None:
            raise self._error
        return self._results

    def get(self, timeout: float | None = None) -> list[Any]:
        """How joblib 1.2 waits."""
        if not block(until(lambda: self._is_delivered, [self._delivered], deadline_after(timeout))):
            raise multiprocessing.TimeoutError
        return self.results()


class _Run:
    """One call of a `Parallel`. It takes an Executor at its first batch. Thread-safe."""

    def __init__(self, lender: Lender, max_workers: int | None, nested: object) -> None:
        self._lender = lender
        self._max_workers = max_workers
        self._nested = nested
        self._lock = threading.RLock()
        self._started: tuple[Kept, LargeArguments, Courier] | None = None
        self._unfinished: set[Future[Any]] = set()
        self._has_ended = False

    def submit(self, calls: BatchedCalls, callback: Callable[[_Batch], None]) -> _Batch:
        with self._lock:
            if self._has_ended:
                raise RuntimeError("this call of Parallel has ended")
            if not self._started:
                kept = self._lender.borrow(self._max_workers)
                self._started = kept, LargeArguments(kept.executor.put), Courier()
            kept, arguments, courier = self._started
        try:
            futures = self._submit(kept, arguments, calls)
        except Exception as error:  # joblib would wait for ever if a callback raised it.
            futures = [Future()]
            futures[0].set_exception(error)
        batch = _Batch(futures, callback)
        self._unfinished.update(futures)

        def receive(future: Future[Any]) -> None:
            self._unfinished.discard(future)
            if not self._has_ended:
                batch.take(future)

        for future in futures:
            courier.deliver(future, receive)
        return batch

    def end(self, kill: bool) -> None:
        with self._lock:
            self._has_ended = True
            started, self._started = self._started, None
        if started:
            kept, _, courier = started
            courier.stop()
            if kill or self._unfinished:
                kept.end(kill=True)
            else:
                self._lender.give_back(kept)

    def _submit(
        self, kept: Kept, arguments: LargeArguments, calls: BatchedCalls
    ) -> list[Future[list[Any]]]:
        items = [arguments.replace_in(without_unused_arguments(item)) for item in calls.items]
        if not self._lender.resumes:
            return [kept.executor.submit(BatchedCalls(items, self._nested))]
        self._lender.count_repeats_of(kept)
        # joblib sizes its batches by the clock, so no batch would be found again.
        futures: list[Future[list[Any]]] = []
        for (original, _, _), (function, args, kwargs) in zip(calls.items, items, strict=True):
            call = _OneItem(function, title_of(original), self._nested)
            futures.append(kept.executor.submit(call, *args, **kwargs))
        return futures


class TowlineBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Runs the items of `joblib.Parallel` on an Executor.

    Args:
        **settings: The arguments of `towline.Executor`, but for `max_workers`, which is `n_jobs`.
    """

    default_n_jobs = -1
    supports_retrieve_callback = True
    supports_timeout = True

    def __init__(self, nesting_level: int | None = None, **settings: Any) -> None:
        super().__init__(nesting_level=nesting_level)
        self._lender = Lender(settings)
        self._hold: object = self._lender.hold()  # joblib drops this backend with its block.
        self._is_private = False
        self._max_workers: int | None = None
        self._run: _Run | None = None

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        if (count := self._max_workers_for(n_jobs or self.default_n_jobs)) is None:
            kept = self._lender.borrow(None)
            try:
                count = kept.executor._max_workers
            finally:
                self._lender.give_back(kept)
        # With 1, joblib would run the items itself: not on the cluster, and not in the group.
        return max(count, 2) if self._lender.is_cluster or self._lender.resumes else count

    def configure(self, n_jobs: int = 1, parallel: Any = None, **settings: Any) -> int:
        if not self._is_private:
            # All the Parallels of a block get one backend, which the methods below could not tell
            # apart. So each is sent on to a copy.
            private = copy.copy(self)
            private._is_private = True
            if more := {name: settings[name] for name in settings.keys() - _JOBLIB_SETTINGS}:
                private._lender = Lender(self._lender.settings | more)
            raise FallbackToBackend(private)
        if (count := self.effective_n_jobs(n_jobs)) == 1:
            if self._lender.resumes:
                message = "with n_jobs=1, joblib runs the items itself, so they cannot be resumed"
                warnings.warn(message, stacklevel=1)
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        self._hold = self._lender.hold()
        self.parallel = weakref.proxy(parallel)  # A cycle would keep the block's Executor.
        self._max_workers = self._max_workers_for(n_jobs)
        return count

    def start_call(self) -> None:
        self._run = _Run(self._lender, self._max_workers, self.get_nested_backend())

    def submit(self, func: BatchedCalls, callback: Callable[[_Batch], None]) -> _Batch:
        assert self._run
        return self._run.submit(func, callback)

    apply_async = submit  # Its name before joblib 1.5.

    def retrieve_result_callback(self, out: _Batch) -> list[Any]:
        return out.results()

    def stop_call(self) -> None:
        if self._run:
            self._run.end(kill=False)

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if self._run:
            self._run.end(kill=True)

    def terminate(self) -> None:
        self.reset_batch_stats()
        self._hold = None  # The Parallel may outlive the block.

    def _max_workers_for(self, n_jobs: int) -> int | None:
        """None is all the slots of a cluster."""
        if n_jobs > 0:
            return n_jobs
        return None if self._lender.is_cluster else max(int(joblib.cpu_count()) + 1 + n_jobs, 1)
