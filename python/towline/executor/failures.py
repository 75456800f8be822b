"""The exceptions that an Executor's futures have."""

from __future__ import annotations

import contextlib
import copy
import functools
import linecache
import pickle
import re
from collections.abc import Callable
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from towline.errors import TaskError
from towline.executor import wire
from towline.executor.pickling import values
from towline.v1 import task_pb2

# Makes the exception of a call, anew for each future that has it.
Failed = Callable[[], BaseException]

_BARE_FRAME = re.compile(
    r'^  File "(?P<file>.+)", line (?P<line>\d+), in .+\n(?!    )', re.MULTILINE
)

# How the coordinator and the host speak of an actor, whose class they do not know.
_LOSS = re.compile(r"(worker `actor-[\d-]+` is gone, and its state is lost|the actor is lost): ")
_ACTORS_WORKER = re.compile(r"the worker `actor-[\d-]+` in it")


class TaskCrashedError(TaskError, BrokenProcessPool):
    """The process that ran a call died. The Executor goes on, despite the base class."""


class TaskTimeoutError(TaskError, TimeoutError):
    """A call ran for longer than its option `timeout`, and its process was killed."""

    def __init__(self, failure: task_pb2.Failure) -> None:
        TimeoutError.__init__(self, failure)
        self.failure = failure


class ActorLostError(TaskError):
    """The actor of a call has died or ended, and its state with it."""


class RemoteTracebackError(Exception):
    """The `__cause__` of an exception from a worker. Its text is the traceback there."""

    def __init__(self, failure: task_pb2.Failure) -> None:
        super().__init__(
            f'on worker {failure.worker}\n"""\n{_with_sources(failure.stack_trace)}"""'
        )


def _with_sources(trace: str) -> str:
    """Adds the lines that only the caller has, such as those of a notebook's cells."""

    def complete(frame: re.Match[str]) -> str:
        source = linecache.getline(frame["file"], int(frame["line"])).strip()
        return f"{frame[0]}    {source}\n" if source else frame[0]

    return _BARE_FRAME.sub(complete, trace)


def broken(message: str, cause: BaseException | None = None) -> BrokenProcessPool:
    error = BrokenProcessPool(message)
    error.__cause__ = cause
    return error


def load_result(data: bytes | memoryview) -> Any:
    try:
        return values.load(data)
    except Exception as error:
        error.add_note("while unpickling the result of a call")
        raise


def prepare(failure: task_pb2.Failure, output_type: str, output: bytes) -> Failed:
    failure = task_pb2.Failure.FromString(failure.SerializeToString())  # Free of its message.
    return functools.partial(_load_failure, failure, output_type, output)


def inherit(failed: Failed) -> Failed:
    """For a call that depends on one which has failed so."""
    return failed if isinstance(failed, _Inherited) else _Inherited(failed)


def blame(failed: Failed, actor: str, life: Failed | None) -> Failed:
    """For a call of an actor, whose life may have ended so."""

    def make() -> BaseException:
        error = failed()
        if not isinstance(error, ActorLostError):
            return error
        failure = copy.copy(error.failure)
        why = _ACTORS_WORKER.sub("its worker", _LOSS.sub("", failure.message))
        if why == "cancelled":
            why = "its Executor, or the process that made it, has ended"
        failure.message = f"the actor {actor} is lost: {why}"
        error, cause = ActorLostError(failure), life() if life else None
        error.__cause__ = None if isinstance(cause, ActorLostError) else cause
        return error

    return make


class _Inherited:
    def __init__(self, origin: Failed) -> None:
        self._origin = origin

    def __call__(self) -> BaseException:
        error = self._origin()
        with contextlib.suppress(Exception):  # Such as a frozen dataclass.
            error.add_note("this call never ran: that is the error of a Future that it depends on")
        return error


def _load_failure(failure: task_pb2.Failure, output_type: str, output: bytes) -> BaseException:
    if failure.reason == task_pb2.FAILURE_REASON_CANCELLED:
        return CancelledError()
    if failure.reason == task_pb2.FAILURE_REASON_TIMED_OUT:
        return TaskTimeoutError(failure)
    if failure.reason == task_pb2.FAILURE_REASON_WORKER_LOST or output_type == wire.CRASHED_TYPE:
        return TaskCrashedError(failure)
    if failure.reason == task_pb2.FAILURE_REASON_STATE_LOST or output_type == wire.LOST_TYPE:
        return ActorLostError(failure)
    if output_type == wire.BROKEN_TYPE:
        return broken(
            failure.message, RemoteTracebackError(failure) if failure.stack_trace else None
        )
    if not output:
        return TaskError(failure)
    try:
        error: BaseException = pickle.loads(output)
    except Exception as cause:
        error = TaskError(failure)
        error.add_note(f"the exception itself cannot be unpickled here: {cause!r}")
        return error
    # Not by assignment, which a frozen dataclass refuses.
    BaseException.__setattr__(error, "__cause__", RemoteTracebackError(failure))
    return error
