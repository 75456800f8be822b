"""Puts the text of errors into messages."""

from __future__ import annotations

from towline._base import limits
from towline.v1 import task_pb2


def valid_text(text: str) -> str:
    """Without the lone surrogates that a file's name can bring, and that protobuf refuses."""
    return text.encode(errors="replace").decode()


def make_failure(
    message: str,
    stack_trace: str = "",
    reason: task_pb2.FailureReason = task_pb2.FAILURE_REASON_ERROR,
) -> task_pb2.Failure:
    """Cuts the texts to size, and makes them UTF-8. The end of a traceback says the most."""
    head = message.encode(errors="backslashreplace")[: limits.MAX_FAILURE_MESSAGE_BYTES]
    tail = stack_trace.encode(errors="backslashreplace")[-limits.MAX_STACK_TRACE_BYTES :]
    return task_pb2.Failure(
        reason=reason,
        message=head.decode(errors="ignore"),
        stack_trace=tail.decode(errors="ignore"),
    )
