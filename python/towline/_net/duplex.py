"""A gRPC call that streams both ways, with as few threads in its way as can be.

grpcio's own streams pass each message through two or three threads, which is a third of the time of
a round trip. The layer below them needs none, but is not public. So there is a fall-back.
"""

from __future__ import annotations

import operator
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import grpc

Metadata = tuple[tuple[str, str], ...]

# Does not block. Any thread may call it, once.
Write = Callable[[bytes], None]

# What _Direct needs of that layer once its call has begun, when it is too late to fall back.
_LATER_PARTS = operator.attrgetter(
    "SegregatedCall.next_event",
    "SegregatedCall.operate",
    "SegregatedCall.cancel",
    "BatchOperationEvent.tag",
    "BatchOperationEvent.success",
    "BatchOperationEvent.batch_operations",
    "ReceiveMessageOperation.message",
    "ReceiveStatusOnClientOperation.code",
    "ReceiveStatusOnClientOperation.details",
)


class RawDuplex(Protocol):
    def __iter__(self) -> Iterator[bytes]:
        """The encoded responses. Raises grpc.RpcError, or ValueError if the channel was closed."""

    def cancel(self) -> None:
        """Any thread may call it."""


def open_duplex(
    channel: Any, method: str, metadata: Metadata, on_writable: Callable[[Write], None]
) -> RawDuplex:
    """`on_writable` is called at first and after each write, maybe by the thread that iterates."""
    try:
        return _Direct(channel, method, metadata, on_writable)
    except (ImportError, AttributeError, TypeError):
        return _Public(channel, method, metadata, on_writable)


class _Public:
    def __init__(
        self, channel: Any, method: str, metadata: Metadata, on_writable: Callable[[Write], None]
    ) -> None:
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

        def requests() -> Iterator[bytes]:
            on_writable(self._requests.put)
            for data in iter(self._requests.get, None):
                yield data
                on_writable(self._requests.put)

        self._call = channel.stream_stream(method)(requests(), metadata=metadata)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._call)

    def cancel(self) -> None:
        self._call.cancel()
        self._requests.put(None)


class _StatusError(grpc.RpcError):  # type: ignore[misc]
    def __init__(self, status: Any) -> None:
        self._status = status

    def code(self) -> Any:
        known = (code for code in grpc.StatusCode if code.value[0] == self._status.code())
        return next(known, grpc.StatusCode.UNKNOWN)

    def details(self) -> str:
        return str(self._status.details())


class _Direct:
    def __init__(
        self, channel: Any, method: str, metadata: Metadata, on_writable: Callable[[Write], None]
    ) -> None:
        from grpc._cython import cygrpc

        _LATER_PARTS(cygrpc)
        self._on_writable = on_writable
        self._send = cygrpc.SendMessageOperation
        self._receive = cygrpc.ReceiveMessageOperation
        self._cancelled = cygrpc.StatusCode.cancelled
        # Each operation ends with an event that has its tag.
        operations = (
            ((cygrpc.SendInitialMetadataOperation(metadata, 0),), "write"),
            ((cygrpc.ReceiveInitialMetadataOperation(0),), "begin"),
            ((cygrpc.ReceiveStatusOnClientOperation(0),), "end"),
            ((self._receive(0),), "read"),
        )
        self._lock = threading.Lock()
        self._due = len(operations)
        flags = cygrpc.PropagationConstants.GRPC_PROPAGATE_DEFAULTS
        self._call = channel._channel.segregated_call(
            flags, method.encode(), None, None, metadata, None, operations
        )

    def __iter__(self) -> Iterator[bytes]:
        status = None
        try:
            while self._due:
                event = self._next_event()
                if event.tag == "read":
                    if (data := event.batch_operations[0].message()) is not None:
                        self._operate(self._receive(0), "read")
                        yield data
                elif event.tag == "end":
                    status = event.batch_operations[0]
                elif event.tag == "write" and event.success and status is None:
                    self._on_writable(self._write)
        finally:
            self.cancel()
            while self._due:  # Only its last event frees the call.
                self._next_event()
        if status is not None and status.code():
            raise _StatusError(status)

    def cancel(self) -> None:
        self._call.cancel(self._cancelled, "cancelled")

    def _write(self, data: bytes) -> None:
        self._operate(self._send(data, 0), "write")

    def _operate(self, operation: Any, tag: str) -> None:
        with self._lock:
            self._due += self._call.operate((operation,), tag)  # False once the call is over.

    def _next_event(self) -> Any:
        event = self._call.next_event()
        with self._lock:
            self._due -= 1
        return event
