"""What comes from an Executor's processes through the coordinator: notes, and what they print."""

from __future__ import annotations

import codecs
import contextlib
import io
import logging
import sys
from collections.abc import Callable
from typing import Any

from towline._base.limits import MIB
from towline._session.backend import Backend
from towline._session.inbox import Inbox
from towline.codec import Packet
from towline.executor import logs, notes, shared_blocks, wire
from towline.v1 import coordinator_pb2 as pb
from towline.v1 import event_pb2

_log = logging.getLogger("towline")

# What the coordinator keeps of it, for an Executor that is slow to print it.
_KEPT_BYTES = 256 * MIB

# The type of the event after which no more is waited for.
_END_TYPE = "application/x-towline-end"


class Output:
    """For one thread at a time.

    Attributes:
        is_open: More may come.
    """

    def __init__(
        self,
        backend: Backend,
        group_id: int,
        on_change: Callable[[], None],
        *,
        is_local: bool,
        is_resumed: bool,
    ) -> None:
        """Subscribes. Call `show` once for each call of `on_change`, which must not block."""
        self.is_open = True
        self._backend = backend
        self._topic = wire.topic(group_id, wire.OUTPUT)
        self._is_local = is_local
        self._notes = notes.Reader()
        self._next_event = 0
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2)]
        start = event_pb2.START_NOW if is_resumed else event_pb2.START_EARLIEST
        request = event_pb2.SubscribeRequest(topics=[self._topic], start=start, allow_gaps=True)
        self._inbox = Inbox(backend, request, on_change)
        self._publish(
            event_pb2.PublishRequest(options=event_pb2.TopicOptions(max_bytes=_KEPT_BYTES))
        )
        backend.open(self._inbox)

    def end(self) -> None:
        """`is_open` becomes false once all that was printed before has been shown."""
        self._publish(event_pb2.PublishRequest(events=[Packet(type=_END_TYPE)]))

    def show(self) -> None:
        response = self._inbox.take()
        for batch in response.batches if response else ():
            if 0 < self._next_event < batch.first_number:
                _log.warning(
                    "the calls print or log faster than it can be shown, and some is left out"
                )
            self._next_event = batch.first_number + len(batch.events)
            for event in batch.events:
                self.is_open &= event.type != _END_TYPE
                if event.type == wire.NOTES_TYPE:
                    self._take_notes(event.data)
                elif event.data:
                    self._print(event.data, is_error=event.type == wire.STDERR_TYPE)

    def _take_notes(self, data: bytes) -> None:
        for kind, *arguments in self._notes.feed(data):
            if kind == notes.LOG_RECORD:
                logs.handle(*arguments)
            elif self._is_local:
                shared_blocks.track(*arguments)

    def _print(self, data: bytes, is_error: bool) -> None:
        with contextlib.suppress(Exception):  # It may be closed, or any object of the program's.
            stream: Any = sys.stderr if is_error else sys.stdout
            # A wrapper may pass `buffer` on from the real stream, but wants to see the text.
            if getattr(type(stream), "write", None) is io.TextIOWrapper.write:
                stream.flush()
                stream.buffer.write(data)
            else:
                stream.write(self._decoders[is_error].decode(data))
            stream.flush()

    def _publish(self, request: event_pb2.PublishRequest) -> None:
        request.topic = self._topic
        self._backend.post(pb.Call(publish=request))
