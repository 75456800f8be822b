"""`towline.Executor`. This module is quick to import: gRPC is left until the first call."""

from __future__ import annotations

import concurrent.futures
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack

from towline._base import processes
from towline.executor import lives, modules
from towline.executor.options import (
    CallOptions,
    Settings,
    check_count,
    check_gpus,
    check_standard,
    merge,
)

if TYPE_CHECKING:
    from towline.executor.actors.handle import ActorHandle
    from towline.executor.future import Future
    from towline.executor.pickling.packer import Ref

T = TypeVar("T")

_MAX_WORKERS = 4096
_DEFAULT_DATA = ".towline"


class Executor(concurrent.futures.Executor):
    """Takes the place of ProcessPoolExecutor, on this machine or on a cluster.

    Nothing starts until the first call. It is thread-safe. docs/executor.md is the manual.

    Args:
        max_workers: How many calls run at once: by default one for each usable CPU, or on a
            cluster as many as its workers take.
        mp_context: Ignored. Processes are always new interpreters.
        initializer: Called with `initargs` in each process, before its first call.
        max_tasks_per_child: A process is replaced after this many calls.
        group: A name under which calls are kept. A later run with that name reuses their results.
        data: The folder that keeps an embedded Executor's group. Default: `.towline`.
        address: A coordinator that `python -m towline.worker --pickle` serves. Without it or
            `join`, the Executor has a coordinator and processes of its own.
        py_modules: Modules or packages, or their names or paths, to send to the workers.
        capacity: The resources of this machine, for the option `resources`, if it is embedded.
        namespace, token, token_file, join, tls_ca, tls_name, tls_cert, tls_key: As for Client.
        patience: The seconds without a coordinator after which the Executor is broken.
        **options: The defaults for `options`.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        group: str | None = None,
        data: str | os.PathLike[str] | None = None,
        address: str | None = None,
        py_modules: Iterable[modules.ModuleLike] = (),
        capacity: Mapping[str, int] | None = None,
        namespace: str | None = None,
        token: str | None = None,
        token_file: str | os.PathLike[str] | None = None,
        join: str | os.PathLike[str] | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        tls_name: str | None = None,
        tls_cert: str | os.PathLike[str] | None = None,
        tls_key: str | os.PathLike[str] | None = None,
        patience: float = 60.0,
        **options: Unpack[CallOptions],
    ) -> None:
        if isinstance(max_workers, str):
            raise TypeError(
                f"max_workers must be an integer; did you mean address={max_workers!r}?"
            )
        if max_workers is not None:
            check_standard("max_workers", max_workers, "greater than 0", _MAX_WORKERS)
        if max_tasks_per_child is not None:
            check_standard("max_tasks_per_child", max_tasks_per_child, ">= 1")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        for name, units in (capacity or {}).items():
            check_count(f"the capacity of {name!r}", units, 0)
        settings = Settings(
            max_workers=max_workers and int(max_workers),
            capacity={name: int(units) for name, units in (capacity or {}).items()},
            endpoint={
                "address": address,
                "namespace": namespace,
                "token": token,
                "token_file": token_file,
                "join": join,
                "tls_ca": tls_ca,
                "tls_name": tls_name,
                "tls_cert": tls_cert,
                "tls_key": tls_key,
            },
            patience=patience,
            initializer=initializer,
            initargs=tuple(initargs),
            py_modules=tuple(modules.locate(py_modules)),
            max_tasks=int(max_tasks_per_child or 0),
            group=group,
        )
        if group is not None and not (
            isinstance(group, str) and group.isprintable() and 0 < len(group.encode()) <= 256
        ):
            raise ValueError(f"group must be printable text of 1 to 256 bytes, not {group!r}")
        if data is not None and (group is None or not settings.is_embedded):
            raise ValueError(
                "`data` is where an embedded Executor keeps its `group`; it needs that, and "
                "excludes `address` and `join`"
            )
        if settings.is_embedded:
            check_gpus(settings.capacity)
            if group is not None:
                settings = settings._replace(data=os.path.abspath(data or _DEFAULT_DATA))
        self._capacity = settings.capacity if settings.is_embedded else None
        self._options = merge({}, options, self._capacity)
        self._life = lives.Life(settings)
        self._origin: Executor | None = None
        weakref.finalize(self, self._life.abandon).atexit = False  # type: ignore[misc]

    @property
    def _max_workers(self) -> int:
        """Libraries such as Dask read it, to know how many calls to keep under way."""
        settings = self._life.settings
        slots = settings.max_workers or (
            0 if settings.is_embedded else self._life.pool().count_slots()
        )
        return slots or processes.usable_cpus()

    # With Any, a type checker lets what `as_completed` yields be a key beside these.
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T] | Any:
        """Schedules `fn(*args, **kwargs)`. What cannot be pickled fails the future.

        A Future of this Executor, anywhere in the arguments, stands for its value: the call runs
        once that has succeeded, and otherwise fails or is cancelled likewise.
        """
        return self._life.pool().sender.submit(self._options, (fn, args, kwargs))

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Like the built-in `map`, but the calls are scheduled at once, and run in parallel.

        Args:
            timeout: The iterator raises TimeoutError if it has to wait past this many seconds from
                now. For a limit on each call, see `options`.
            chunksize: How many items make one task. It pays for calls of a few microseconds. With
                `group` each item is a task all the same.
            buffersize: Read the iterables lazily, this many tasks ahead of the iterator.
        """
        check_standard("chunksize", chunksize, ">= 1.")
        if buffersize is not None:
            check_standard("buffersize", buffersize, "None or > 0")
        pool = self._life.pool()

        from towline.executor.maps import Map

        if self._life.settings.group is not None:
            chunksize, buffersize = 1, buffersize and buffersize * chunksize
        items = Map(pool.sender, self._options, fn, iterables, chunksize, pool.cancel_soon)
        return items.start(timeout, buffersize and min(buffersize, sys.maxsize), keep=self)

    def actor(self, cls: type, /, *args: Any, **kwargs: Any) -> ActorHandle:
        """Makes `cls(*args, **kwargs)` in a process of its own, and returns its handle at once.

        `handle.method(x)` returns a Future. Calls begin in their order, and only those of
        `async def` methods overlap. The actor holds the `resources` of its options until it ends,
        with the Executor or its last handle.
        """
        return self._life.pool().actors.make(self._options, cls, args, kwargs)

    def restart(self) -> None:
        """Has later calls run in new processes, which import modules anew. Actors stay."""
        self._life.pool().sender.restart()

    def put(self, value: T, *, check: bool = True) -> Ref[T]:
        """Stores a large object, which each machine then fetches and each process unpickles once.

        Pass the result in the object's place: as an argument, in one, or in a closure.

        Args:
            check: With False, nothing looks whether a call has changed it, so none may.
        """
        return self._life.pool().sender.put(value, check)

    def options(self, **options: Unpack[CallOptions]) -> Executor:
        """Returns this same Executor, with other options for the calls that are made through it.

        Example:
            pool.options(retries=2, timeout=60, resources={"gpu": 1}).submit(train, config)
        """
        view = object.__new__(type(self))
        vars(view).update(vars(self))
        view._options = merge(self._options, options, self._capacity)
        view._origin = self
        return view

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuses further calls, and frees everything once the scheduled ones have ended.

        Args:
            wait: Return only then. Ctrl-C during the wait kills the calls.
            cancel_futures: Cancel the calls that have not started.
        """
        self._life.shutdown(wait, cancel_futures)

    def kill_workers(self) -> None:
        """Shuts down at once. Running calls are killed, and unfinished futures fail."""
        self._life.shutdown(wait=True, abort=True)

    terminate_workers = kill_workers

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> Literal[False]:
        if isinstance(error, KeyboardInterrupt):
            self.kill_workers()
        else:
            self.shutdown(wait=True)
        return False

    def __reduce__(self) -> str:
        raise TypeError("an Executor cannot be pickled; a task can make one of its own")


class _NestedExecutor(Executor):
    """Its end is only that of the running call's calls."""

    def __init__(self, life: lives.Life) -> None:
        self._capacity = None
        self._options = merge({}, {}, None)
        self._life = life
        self._origin = None

    def restart(self) -> None:
        raise RuntimeError("a call cannot restart the Executor that runs it")

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if nesting := self._life.pool().nesting:
            if cancel_futures:
                nesting.cancel_children(only_unstarted=True)
            if wait:
                nesting.await_children()

    def kill_workers(self) -> None:
        if nesting := self._life.pool().nesting:
            nesting.cancel_children(only_unstarted=False)

    terminate_workers = kill_workers


def current_executor() -> Executor:
    """In a call or an actor, returns an Executor for calls that run beside it.

    A call gives up its slot while it waits for those, and ends only when they have.
    """
    return _NestedExecutor(lives.nested())
