"""The exceptions that an Executor's futures have."""

from __future__ import annotations

import pickle
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from towline.errors import TaskError
from towline.executor import wire
from towline.v1 import task_pb2


class TaskCrashedError(TaskError, BrokenProcessPool):
    """The process that ran a call died. The Executor goes on, despite the base class."""


class TaskTimeoutError(TaskError, TimeoutError):
    """A call ran for longer than its option `timeout`, and its process was killed."""

    def __init__(self, failure: task_pb2.Failure) -> None:
        TimeoutError.__init__(self, failure)
        self.failure = failure


class RemoteTracebackError(Exception):
    """The `__cause__` of an exception from a worker. Its text is the traceback there."""

    def __init__(self, failure: task_pb2.Failure) -> None:
        super().__init__(f'on worker {failure.worker}\n"""\n{failure.stack_trace}"""')


def broken(message: str, cause: BaseException | None = None) -> BrokenProcessPool:
    error = BrokenProcessPool(message)
    error.__cause__ = cause
    return error


def load_result(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        error.add_note("while unpickling the result of a call")
        raise


def load_failure(failure: task_pb2.Failure, output_type: str, output: bytes) -> BaseException:
    failure = task_pb2.Failure.FromString(failure.SerializeToString())  # Free of its message.
    if failure.reason == task_pb2.FAILURE_REASON_CANCELLED:
        return CancelledError()
    if failure.reason == task_pb2.FAILURE_REASON_TIMED_OUT:
        return TaskTimeoutError(failure)
    if failure.reason == task_pb2.FAILURE_REASON_WORKER_LOST or output_type == wire.CRASHED_TYPE:
        return TaskCrashedError(failure)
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
