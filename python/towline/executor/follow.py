"""The streams that an Executor reads."""

from __future__ import annotations

from collections.abc import Callable

from towline._session.backend import Backend
from towline._session.feed import ACKNOWLEDGE_BYTES
from towline._session.session import Call
from towline.errors import TowlineError
from towline.v1 import coordinator_pb2 as pb
from towline.v1 import event_pb2

# What arrives, in the order in which it does. An error is the end of the group.
News = pb.WaitAllResponse | event_pb2.SubscribeResponse | TowlineError


class Follow(Call):
    """A WaitAll or Subscribe that resumes from its cursor. It does nothing for each result."""

    is_stream = True

    def __init__(self, backend: Backend, message: pb.Call, tell: Callable[[News], None]) -> None:
        """`tell` must not block."""
        super().__init__(message)
        self._kind = str(message.WhichOneof("request"))
        self._tell = tell
        self._backend = backend
        self._unacknowledged_bytes = 0

    def on_reply(self, reply: pb.Reply) -> bool:
        response = getattr(reply, self._kind)
        self._tell(response)
        getattr(self.message, self._kind).cursor.CopyFrom(response.cursor)
        return True

    def on_error(self, error: TowlineError) -> None:
        self._tell(error)

    def consume(self, position: int, weight_bytes: int) -> None:
        """For one thread at a time."""
        self._unacknowledged_bytes += weight_bytes
        if self._unacknowledged_bytes >= ACKNOWLEDGE_BYTES:
            self._unacknowledged_bytes = 0
            with self._backend.lock:
                self._backend.session.acknowledge(self, position)
