"""Runs an actor that has `async def` methods."""

from __future__ import annotations

import asyncio
import concurrent.futures
import inspect
import itertools
import os
import struct
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from towline._base import current
from towline._base.pieces import Pieces
from towline.executor import wire
from towline.executor.child.call import CallContext
from towline.executor.child.host import Facts
from towline.executor.pickling import pickler, values

T = TypeVar("T")


class _Call:
    def __init__(self) -> None:
        self.began = time.perf_counter_ns()
        self.task: asyncio.Task[None] | None = None
        self.outcome: values.Value | BaseException = asyncio.CancelledError()


class EventLoop:
    """All of the actor's code runs on its one thread, so the actor needs no locks. Its methods are
    for the process's main thread."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._pickler = pickler.Pickler()
        self._numbers = itertools.count(1)
        self._calls: dict[int, _Call] = {}
        self._tasks: set[asyncio.Task[Any]] = set()  # Those of the calls.
        self._thread = threading.Thread(target=self._run, name="towline-actor", daemon=True)
        self._thread.start()

    def construct(self, make: Callable[[], object], facts: Facts) -> object:
        made: concurrent.futures.Future[object] = concurrent.futures.Future()

        def run() -> None:
            current.task.set(CallContext(lambda: facts))
            try:
                made.set_result(make())
            except BaseException as error:
                made.set_exception(error)

        self._loop.call_soon_threadsafe(run)
        return made.result()

    def begin(self, invoke: Callable[[], Any], facts: Facts, timeout: float) -> int:
        """Calls begin in this order. Returns the number that the pipe READY gets at the end."""
        number = next(self._numbers)
        call = self._calls[number] = _Call()

        def start() -> None:
            current.task.set(CallContext(lambda: facts))
            call.task = self._loop.create_task(self._perform(call, invoke, timeout))
            self._tasks.add(call.task)
            call.task.add_done_callback(self._tasks.discard)
            call.task.add_done_callback(lambda _: os.write(wire.READY, struct.pack("=Q", number)))

        self._loop.call_soon_threadsafe(start)
        return number

    def cancel(self, number: int) -> None:
        call = self._calls[number]
        self._loop.call_soon_threadsafe(lambda: call.task and call.task.cancel())

    def take(self, number: int) -> tuple[values.Value | BaseException, int]:
        """Returns a call's pickled value or its error, and the nanoseconds since it began."""
        call = self._calls.pop(number)
        return call.outcome, time.perf_counter_ns() - call.began

    def is_in_method(self) -> bool:
        """For any thread."""
        if threading.current_thread() is not self._thread:
            return False
        task = asyncio.current_task()
        return task is None or task in self._tasks

    async def aside(self, function: Callable[[], T], after_others: bool) -> T:
        """For a call. Runs `function` on another thread, if asked after all the other calls."""
        if after_others and (others := self._tasks - {asyncio.current_task()}):
            await asyncio.wait(others)
        return await asyncio.to_thread(function)

    def _run(self) -> None:
        asyncio.set_event_loop(self._loop)
        try:
            self._loop.run_forever()
        except BaseException:  # Such as SystemExit, from a task that a method has left.
            traceback.print_exc()
        finally:
            os._exit(1)  # The actor is lost.

    async def _perform(self, call: _Call, invoke: Callable[[], Any], timeout: float) -> None:
        limit = asyncio.timeout(timeout or None)
        try:
            async with limit:
                result = invoke()
                if inspect.iscoroutine(result):
                    result = await result

            # It may be a part of the actor, which the next call may change.
            value = self._pickler.dump_result(result)
            call.outcome = value if isinstance(value, bytes) else Pieces([bytes(value)])
        except BaseException as error:
            if limit.expired() and isinstance(error, TimeoutError):
                error.args = (f"the call timed out after {timeout:g} s",)
            call.outcome = error
