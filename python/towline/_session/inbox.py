"""A Subscribe that resumes from its cursor, and whose responses wait for a reader."""

from __future__ import annotations

import collections
from collections.abc import Callable

from towline._base.limits import MIB
from towline._session.backend import Backend
from towline._session.feed import ACKNOWLEDGE_BYTES
from towline._session.session import Call
from towline.errors import ClosedError, InternalError, TowlineError, fresh
from towline.v1 import coordinator_pb2 as pb
from towline.v1 import event_pb2

_WINDOW_BYTES = 8 * MIB


class Inbox(Call):
    """`Backend.open` starts it. Thread-safe."""

    is_stream = True

    def __init__(
        self,
        backend: Backend,
        request: event_pb2.SubscribeRequest,
        on_change: Callable[[], None],
        skips: bool = False,
    ) -> None:
        """`on_change` is called for each response, and at the end. It must not block."""
        super().__init__(pb.Call(subscribe=request))
        self._backend = backend
        self._on_change = on_change
        self._skips = skips
        self._parcels = collections.deque[tuple[event_pb2.SubscribeResponse, int]]()
        self._taken: event_pb2.EventCursor | None = None
        self._unacknowledged_bytes = 0
        self._latest: dict[str, int] = {}  # By topic: the position of its last unread event.
        self._error: TowlineError | None = None

    def take(self) -> event_pb2.SubscribeResponse | None:
        """The next response, if it has come. After the last, raises why there are no more."""
        with self._backend.lock:
            if not self._parcels:
                if self._error:
                    raise fresh(self._error)
                return None
            response, size = self._parcels.popleft()
            self._taken = response.cursor
            self._unacknowledged_bytes += size
            if self._unacknowledged_bytes >= ACKNOWLEDGE_BYTES:
                self._unacknowledged_bytes = 0
                self._backend.session.acknowledge(self, response.cursor.position)
            return response

    def is_overtaken(self, topic: str, position: int) -> bool:
        """With `skips`: whether a later event of the topic has arrived. Ask in their order."""
        with self._backend.lock:
            if self._latest.get(topic, 0) > position:
                return True
            self._latest.pop(topic, None)
            return False

    def rewind(self, cursor: event_pb2.EventCursor) -> None:
        """Begins again there, unless it is closed."""
        with self._backend.lock:
            if isinstance(self._error, ClosedError):
                self._parcels.clear()
                return
            self._drop(None)
            self._taken = cursor
            self._backend.open(self)

    def close(self) -> None:
        with self._backend.lock:
            self._drop(ClosedError("the subscription is closed"))
        self._on_change()

    def _drop(self, error: TowlineError | None) -> None:
        self._backend.abandon(self)
        self._parcels.clear()
        self._latest.clear()
        self._error = error

    def on_send(self) -> int:
        # Each connection has a window of its own. So that these do not add up behind a stalled
        # reader, what is beyond the first is asked for again.
        waiting_bytes = sum(size for _, size in self._parcels)
        while waiting_bytes > _WINDOW_BYTES and len(self._parcels) > 1:
            waiting_bytes -= self._parcels.pop()[1]
        if cursor := self._parcels[-1][0].cursor if self._parcels else self._taken:
            self.message.subscribe.cursor.CopyFrom(cursor)
        return super().on_send()

    def on_reply(self, reply: pb.Reply) -> bool:
        # A copy, since a response that lay in its message would keep all of that in memory.
        response = event_pb2.SubscribeResponse()
        response.CopyFrom(reply.subscribe)
        self._parcels.append((response, response.ByteSize()))
        for batch in response.batches if self._skips else ():
            self._latest[batch.topic] = batch.first_position + len(batch.events) - 1
        if reply.last:
            self._error = InternalError("the coordinator ended the subscription")
        self._on_change()
        return bool(response.batches)

    def on_error(self, error: TowlineError) -> None:
        self._error = error
        self._on_change()
