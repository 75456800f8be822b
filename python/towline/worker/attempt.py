"""One run of a handler, from its input to its outcome."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import inspect
import math
import os
import time
import traceback
from collections.abc import Callable
from typing import Any, Protocol

from towline._base import current, limits, waiting
from towline._base.failures import make_failure
from towline._base.waiting import block
from towline.codec import Packet, Payload, Prepared, to_content, to_payload
from towline.errors import InvalidArgumentError, TaskError
from towline.v1 import task_pb2
from towline.worker import clues
from towline.worker.context import AsyncTaskContext, Services, TaskContext
from towline.worker.handlers import Handler
from towline.worker.tasks import Outcome, Task
from towline.worker.yielder import Yielder

# The handler that every worker has. Its output is its input.
ECHO = "echo"

_OWN_FOLDER = os.path.dirname(__file__) + os.sep


class Seats(Protocol):
    def park(self, attempt: Attempt) -> None: ...

    async def unpark(self, attempt: Attempt) -> None: ...


class _RefusedError(Exception):
    """The attempt fails, and not in the handler's code."""

    def __init__(
        self, message: str, reason: task_pb2.FailureReason = task_pb2.FAILURE_REASON_ERROR
    ) -> None:
        self.failure = make_failure(message, reason=reason)


class Attempt:
    """`run` or `run_async` is called once. Any thread may interrupt it.

    Attributes:
        deadline: When it times out, by time.monotonic().
        stop_time: From when the handler is expected to return: its deadline, or its cancellation.
        has_waited: It has given up its slot to wait for other tasks.
        holds_gpus: It has the GPUs of this process.
        call_time: When the handler was called, if it has been.
        serial: It is a call on an instance in sync mode.
        pinned: It can run on no other worker.
        mark: What clues.mark returned as it began.
        clue: What its exception says of a shutdown.
    """

    def __init__(
        self, task: Task, handler: Handler | None, services: Services, seats: Seats, mark: int
    ) -> None:
        self.id, self._delivery, self._input = task
        self.name = self._delivery.handler
        self.handler = handler
        self.is_async = bool(handler and handler.is_async)
        self.serial = bool(handler and handler.home)
        self.pinned = self._delivery.pinned
        self.holds_gpus = self._delivery.holds_gpus and bool(services.gpus.ids)
        self.has_waited = False
        self.mark = mark
        self.clue: clues.Clue | None = None
        self.call_time: float | None = None
        self.asyncio_task: asyncio.Task[None] | None = None
        self.context = AsyncTaskContext(
            task, services, lambda: seats.park(self), lambda: seats.unpark(self)
        )
        self._services = services
        self._start_time = time.monotonic()
        self.deadline = self._start_time + (self._delivery.timeout or math.inf)
        self.stop_time = self.deadline
        self._interruption: task_pb2.FailureReason | None = None
        self._cancel: Callable[[], object] | None = None

    @property
    def was_cancelled(self) -> bool:
        return self._interruption == task_pb2.FAILURE_REASON_CANCELLED

    def interrupt(self, reason: task_pb2.FailureReason) -> None:
        if self._interruption is None:
            self._interruption = reason
            self.stop_time = min(self.deadline, time.monotonic())
            self.context._stop()
            if cancel := self._cancel:
                cancel()

    def run(self) -> Outcome:
        token = current.task.set(TaskContext(self.context))
        try:
            if self.handler is None:
                return self._outcome(self._echo())
            packet = self.context.input
            if packet.HasField("blob"):
                packet = block(self._services.blobs.inflate(packet))
            if self._delivery.shared is not None:
                block(self.context._load_shared())
            value = self._call(self.handler, packet)
            if inspect.isgenerator(value):
                value = self._drain(value)
            return self._outcome(block(self._conclude(value)))
        except BaseException as error:
            return self._outcome(b"", self._failure_of(error))
        finally:
            self.context._close()
            current.task.reset(token)

    async def run_async(self, on_call: Callable[[], None]) -> Outcome:
        assert self.handler and self.asyncio_task
        loop, task = asyncio.get_running_loop(), self.asyncio_task
        self._cancel = lambda: loop.call_soon_threadsafe(task.cancel)
        current.task.set(TaskContext(self.context))
        try:
            if self._interruption is not None:
                return self._outcome(b"")
            packet = await self._services.blobs.inflate(self.context.input)
            await self.context._load_shared()
            on_call()
            value = self._call(self.handler, packet)
            if inspect.isawaitable(value):
                value = await value
            if inspect.isasyncgen(value):
                await self._drain_async(value)
                value = None
            return self._outcome(await self._conclude(value))
        except BaseException as error:
            return self._outcome(b"", self._failure_of(error))
        finally:
            self._cancel = None
            self.context._close()

    def _echo(self) -> Payload:
        if self.name != ECHO:
            raise _RefusedError(f"this worker has no handler `{self.name}`")
        return copy.deepcopy(self._input)  # Which does not keep the whole message alive.

    def _call(self, handler: Handler, packet: Packet) -> Any:
        self.context._input = packet
        if self.holds_gpus and (problem := self._services.gpus.claim()):
            raise _RefusedError(problem)
        try:
            args, kwargs = handler.bind(packet, self.context)
        except InvalidArgumentError as error:
            raise _RefusedError(f"bad input: {error}") from None
        self.call_time = time.monotonic()
        return handler.function(*args, **kwargs)

    def _yielder(self) -> Yielder:
        queue = self._delivery.batch.yield_to.queue
        if not queue:
            raise _RefusedError(
                f"the handler `{self.name}` is a generator, so its tasks need a queue to yield to"
            )
        return Yielder(self.context, queue)

    def _drain(self, generator: Any) -> object:
        """Returns what the generator does. What it yielded before an error still arrives."""
        with contextlib.closing(generator):
            yielder = self._yielder()
            while True:
                try:
                    item = to_payload(next(generator))
                except BaseException as end:
                    block(yielder.flush())
                    if isinstance(end, StopIteration):
                        return end.value
                    raise
                block(yielder.put(item))

    async def _drain_async(self, generator: Any) -> None:
        async with contextlib.aclosing(generator):
            yielder = self._yielder()
            while True:
                try:
                    item = to_payload(await anext(generator))
                except Exception as end:
                    await yielder.flush()
                    if isinstance(end, StopAsyncIteration):
                        return
                    raise
                await yielder.put(item)
                await waiting.sleep(0)  # A generator that never awaits must not hold the loop.

    async def _conclude(self, value: object) -> Prepared:
        await self.context._settle()
        if self._interruption is not None:
            return b""
        if isinstance(value, Packet):
            value = copy.deepcopy(value)  # The handler may use it again before this is sent.
        try:
            payload, most = to_content(value), limits.MAX_PACKET_BYTES
            stand_in = not self._delivery.batch.transient
            return await self._services.blobs.deflate(payload, most, stand_in=stand_in)
        except Exception as error:
            raise _RefusedError(
                f"bad output: {error}", task_pb2.FAILURE_REASON_INVALID_OUTPUT
            ) from None

    def _failure_of(self, error: BaseException) -> task_pb2.Failure:
        if isinstance(error, _RefusedError):
            return error.failure
        self.clue = clues.from_error(error)
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename.startswith(_OWN_FOLDER):
            frames = frames.tb_next
        summary = traceback.TracebackException(type(error), error, frames)
        message = "".join(summary.format_exception_only()).strip()
        if isinstance(error, TaskError):  # Its text has the other task's whole traceback.
            message = f"a task that it waited for failed: {error.failure.message}"
        return make_failure(message, "".join(summary.format()))

    def _outcome(self, output: Prepared, failure: task_pb2.Failure | None = None) -> Outcome:
        """A handler that was told to stop may have done half its work, whatever it returned."""
        now = time.monotonic()
        trace = failure.stack_trace if failure else ""
        if self.was_cancelled:
            failure = make_failure("cancelled", reason=task_pb2.FAILURE_REASON_CANCELLED)
        elif now >= self.deadline:
            message = f"timed out after {self._delivery.timeout:g} s"
            failure = make_failure(message, trace, task_pb2.FAILURE_REASON_TIMED_OUT)
        return self.id, output, failure, int((now - self._start_time) * 1e9)
