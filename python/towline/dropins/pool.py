"""`towline.Pool`."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NoReturn, Self, TypeVar

from towline.dropins.courier import Courier
from towline.dropins.pool_jobs import AsyncResult, Callback, IMapIterator, Job, outcome_of
from towline.executor.executor import Executor

T = TypeVar("T")
J = TypeVar("J", bound=Job)

# How many chunks a `map` makes for each process, unless told their size, as in the standard Pool.
_CHUNKS_PER_PROCESS = 4

# How many unfinished chunks an `imap` has for each process.
_WINDOW_PER_PROCESS = 64


def _are_names(keys: Iterable[object]) -> bool:
    return all(isinstance(key, str) for key in keys)


def _apply(function: Callable[..., T], args: Iterable[Any], kwds: Mapping[str, Any]) -> T:
    return function(*args, **kwds)


def _call_each(function: Callable[..., T], calls: list[Iterable[Any]]) -> list[T]:
    return [function(*arguments) for arguments in calls]


def _call_with_each(function: Callable[[Any], T], *items: Any) -> list[T]:
    return [function(item) for item in items]


def _chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while chunk := list(itertools.islice(rest, size)):
        yield chunk


class Pool:
    """Takes the place of `multiprocessing.Pool`. Thread-safe. docs/drop-ins.md is the manual.

    Args:
        processes, initializer, initargs, maxtasksperchild: As for `multiprocessing.Pool`.
        context: Ignored. Processes are always new interpreters.
        **settings: Any other arguments of `towline.Executor`, such as `address` or `retries`.
    """

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: object = None,
        **settings: Any,
    ) -> None:
        if processes is not None and processes < 1:
            raise ValueError("Number of processes must be at least 1")
        if maxtasksperchild is not None and (
            not isinstance(maxtasksperchild, int) or maxtasksperchild < 1
        ):
            raise ValueError("maxtasksperchild must be a positive int or None")
        self._executor = Executor(
            processes, None, initializer, initargs, max_tasks_per_child=maxtasksperchild, **settings
        )
        self._resumes = settings.get("group") is not None
        self._lock = threading.RLock()  # A signal's handler may call `terminate`.
        self._is_running = True
        self._jobs: set[Job] = set()
        self._courier = Courier()
        weakref.finalize(self, self._courier.stop).atexit = False  # type: ignore[misc]

    @property
    def _processes(self) -> int:
        """Programs read this of the standard Pool."""
        return self._executor._max_workers

    def apply(
        self, func: Callable[..., T], args: Iterable[Any] = (), kwds: Mapping[str, Any] = {}
    ) -> T:
        return self.apply_async(func, args, kwds).get()

    def apply_async(
        self,
        func: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] = {},
        callback: Callback[T] = None,
        error_callback: Callback[BaseException] = None,
    ) -> AsyncResult[T]:
        job = self._open(AsyncResult(self._forget, 1, False, callback, error_callback))
        try:
            if isinstance(args, Iterable) and isinstance(kwds, Mapping) and _are_names(kwds):
                self._submit(job, 0, False, func, *args, **kwds)
            else:  # The result says what is wrong with them.
                self._submit(job, 0, False, _apply, func, args, kwds)
        except BaseException as error:
            job._abandon(error)
            raise
        return job

    def map(
        self, func: Callable[[Any], T], iterable: Iterable[Any], chunksize: int | None = None
    ) -> list[T]:
        return self.map_async(func, iterable, chunksize).get()

    def map_async(
        self,
        func: Callable[[Any], T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback[list[T]] = None,
        error_callback: Callback[BaseException] = None,
    ) -> AsyncResult[list[T]]:
        return self._map(func, iterable, False, chunksize, callback, error_callback)

    def starmap(
        self,
        func: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
    ) -> list[T]:
        return self.starmap_async(func, iterable, chunksize).get()

    def starmap_async(
        self,
        func: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        callback: Callback[list[T]] = None,
        error_callback: Callback[BaseException] = None,
    ) -> AsyncResult[list[T]]:
        return self._map(func, iterable, True, chunksize, callback, error_callback)

    def imap(
        self, func: Callable[[Any], T], iterable: Iterable[Any], chunksize: int = 1
    ) -> IMapIterator[T]:
        return self._imap(func, iterable, chunksize, is_ordered=True)

    def imap_unordered(
        self, func: Callable[[Any], T], iterable: Iterable[Any], chunksize: int = 1
    ) -> IMapIterator[T]:
        return self._imap(func, iterable, chunksize, is_ordered=False)

    def close(self) -> None:
        """Refuses further calls. The processes end once the earlier ones have."""
        with self._lock:
            self._is_running = False
            self._end_if_done()

    def terminate(self) -> None:
        """Kills the processes. Unfinished results raise BrokenProcessPool, without callbacks."""
        with self._lock:
            self._is_running = False
            jobs = list(self._jobs)
        for job in jobs:
            job._abandon(BrokenProcessPool("the Pool was terminated before the call ended"))
        self._executor.kill_workers()
        self.close()

    def join(self) -> None:
        """Waits for the calls, their callbacks and the processes to end."""
        if self._is_running:
            raise ValueError("Pool is still running")
        self._courier.join()

    def __enter__(self) -> Self:
        self._check_running()
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("pool objects cannot be passed between processes or pickled")

    def _check_running(self) -> None:
        if not self._is_running:
            raise ValueError("Pool not running")

    def _open(self, job: J) -> J:
        with self._lock:
            self._check_running()
            self._jobs.add(job)
        return job

    def _forget(self, job: Job) -> None:
        with self._lock:
            self._jobs.discard(job)
            self._end_if_done()

    def _end_if_done(self) -> None:
        if not (self._is_running or self._jobs):
            self._courier.post(self._executor.shutdown)
            self._courier.stop()

    def _chunk_size(self, asked: int) -> int:
        if asked < 1:
            raise ValueError(f"Chunksize must be 1+, not {asked!r}")
        return 1 if self._resumes else asked  # A later run may cut its chunks elsewhere.

    def _map(
        self,
        function: Callable[..., T],
        iterable: Iterable[Any],
        is_starred: bool,
        chunksize: int | None,
        callback: Callback[list[T]],
        error_callback: Callback[BaseException],
    ) -> AsyncResult[list[T]]:
        self._check_running()
        items = list(iterable)
        if chunksize is None:
            chunksize = -(-len(items) // (_CHUNKS_PER_PROCESS * self._processes))
        chunks = list(_chunks(items, self._chunk_size(chunksize))) if items else []
        job = self._open(AsyncResult(self._forget, len(chunks), True, callback, error_callback))
        try:
            for place, chunk in enumerate(chunks):
                self._submit_chunk(job, place, function, chunk, is_starred)
        except BaseException as error:
            job._abandon(error)
            raise
        if not chunks:
            job._end()
        return job

    def _imap(
        self,
        function: Callable[[Any], T],
        iterable: Iterable[Any],
        chunksize: int,
        is_ordered: bool,
    ) -> IMapIterator[T]:
        self._check_running()
        size, window = self._chunk_size(chunksize), _WINDOW_PER_PROCESS * self._processes
        job: IMapIterator[T] = self._open(IMapIterator(self._forget, is_ordered, size > 1))

        def feed() -> None:
            sent = 0
            try:
                for chunk in _chunks(iterable, size):
                    if not job._await_room(sent, window):
                        break
                    self._submit_chunk(job, sent, function, chunk, False)
                    sent += 1
            except BaseException as error:
                self._courier.post(functools.partial(job._take, sent, error))
                sent += 1
            self._courier.post(functools.partial(job._set_length, sent))

        # The iterable may be endless, or wait for this very iterator's results.
        try:
            threading.Thread(target=feed, name="towline-imap", daemon=True).start()
        except BaseException as error:
            job._abandon(error)
            raise
        return job

    def _submit_chunk(
        self, job: Job, place: int, function: Callable[..., Any], chunk: list[Any], is_starred: bool
    ) -> None:
        if len(chunk) == 1 and (not is_starred or isinstance(chunk[0], Iterable)):
            self._submit(job, place, False, function, *(chunk[0] if is_starred else chunk))
        elif is_starred:
            self._submit(job, place, True, _call_each, function, chunk)
        else:
            self._submit(job, place, True, _call_with_each, function, *chunk)

    def _submit(
        self,
        job: Job,
        place: int,
        is_chunk: bool,
        function: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        future = self._executor.submit(function, *args, **kwargs)
        self._courier.deliver(future, lambda done: job._take(place, outcome_of(done, is_chunk)))
