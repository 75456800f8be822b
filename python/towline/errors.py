"""What Towline raises. A call that fails raises the class of its gRPC status code."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from towline.v1.task_pb2 import Failure


class TowlineError(Exception):
    """The base of all of these. `code` is the number of the gRPC status."""

    code: ClassVar[int] = 2


class InvalidArgumentError(TowlineError, ValueError):
    """A request or a packet is malformed."""

    code = 3


class DeadlineExceededError(TowlineError, TimeoutError):
    """A wait outlasted its timeout."""

    code = 4


class NotFoundError(TowlineError, LookupError):
    """There is no such group, queue, topic, worker or blob."""

    code = 5


class AlreadyExistsError(TowlineError):
    """An index or a key was used before, with other content."""

    code = 6


class PermissionDeniedError(TowlineError):
    """The role of the token does not allow the call."""

    code = 7


class ResourceExhaustedError(TowlineError):
    """Something is over a limit, which the message names."""

    code = 8


class FailedPreconditionError(TowlineError):
    """The call does not suit the state of things, as a task for a sealed group."""

    code = 9


class ClosedError(FailedPreconditionError, RuntimeError):
    """The client, or whatever else was called, has been closed."""


class AbortedError(TowlineError):
    """Another consumer or node has taken over."""

    code = 10


class OutOfRangeError(TowlineError):
    """An index is not in the group, or events were dropped before they were read."""

    code = 11


class InternalError(TowlineError):
    """The coordinator broke the protocol."""

    code = 13


class UnavailableError(TowlineError, ConnectionError):
    """The coordinator could not be reached for longer than the client's patience."""

    code = 14


class DataLossError(TowlineError):
    """Stored data is damaged."""

    code = 15


class UnauthenticatedError(TowlineError):
    """The token is missing or wrong, or one side does not trust the certificate of the other."""

    code = 16


class TaskError(TowlineError):
    """A task or a producer failed. `failure` has its reason, stack trace, worker and attempts."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure

    def __str__(self) -> str:
        failure = self.failure
        where = f" (on worker {failure.worker})" if failure.worker else ""
        trace = f"\n\n{failure.stack_trace.rstrip()}" if failure.stack_trace else ""
        return f"{failure.message}{where}{trace}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.failure.message!r})"


_BY_CODE = {kind.code: kind for kind in TowlineError.__subclasses__() if kind is not TaskError}


def fresh(error: TowlineError, context: str = "") -> TowlineError:
    """A copy to raise, so that an error that many calls share gathers no tracebacks."""
    copy = type(error)(f"{context}: {error}") if context else type(error)(*error.args)
    copy.__cause__ = error.__cause__
    return copy


def from_status(code: int, message: str) -> TowlineError:
    """The error that stands for a gRPC status."""
    return _BY_CODE.get(code, TowlineError)(message)
