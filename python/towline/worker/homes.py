"""Threads that objects are made on and then used on, as a database connection or a GPU needs."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Home:
    """A thread that does jobs in turn. It starts with the first, and keeps no program alive."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="towline-home", daemon=True)

    def post(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)
        if self._thread.ident is None:
            self._thread.start()

    def call(self, function: Callable[[], T]) -> T:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()

        def job() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        self.post(job)
        return future.result()

    def close(self) -> None:
        """The thread ends after the jobs that it has."""
        self._jobs.put(None)

    def _run(self) -> None:
        for job in iter(self._jobs.get, None):
            job()


class LoopHome(Home):
    """The thread of the event loop. `call` is for the time before `call_soon` makes that run."""

    def __init__(self) -> None:
        super().__init__()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._running = False
        self._stopped = False

    def post(self, job: Callable[[], object]) -> None:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
        super().post(job)

    def call_soon(self, function: Callable[..., object], *arguments: Any) -> None:
        if not self._running:
            self._running = True
            self.post(self._run_loop)
        assert self._loop
        self._loop.call_soon_threadsafe(function, *arguments)

    def close(self) -> None:
        if self._running and self._loop:
            self._running = False
            self._loop.call_soon_threadsafe(self._stop_loop)
        super().close()

    def _run_loop(self) -> None:
        """A handler's `loop.stop()`, or `sys.exit()` in a task of its own, must not end it."""
        assert self._loop
        while not self._stopped:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()

    def _stop_loop(self) -> None:
        self._stopped = True
        asyncio.get_running_loop().stop()

    def _run(self) -> None:
        loop = self._loop
        assert loop
        asyncio.set_event_loop(loop)
        with asyncio.Runner(loop_factory=lambda: loop):  # At its end it cancels what is left.
            super()._run()
