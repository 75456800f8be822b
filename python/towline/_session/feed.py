"""A WaitAll that resumes from its cursor, and is acknowledged as its results are consumed."""

from __future__ import annotations

import collections
from collections.abc import Callable

from towline._base.limits import KIB
from towline._base.packs import read_pack
from towline._session.session import Call, Session
from towline.errors import InternalError, TowlineError
from towline.results import Ending
from towline.v1 import coordinator_pb2 as pb

# How much of a stream is consumed before that is worth a message.
ACKNOWLEDGE_BYTES = 256 * KIB
_ACKNOWLEDGE_RESULTS = 1024


def _read_packed(response: pb.WaitAllResponse) -> tuple[list[int], list[bytes]]:
    """The indices and outputs of the results that come before `response.results`."""
    if not response.HasField("packed_results"):
        return [], []
    packed = response.packed_results
    indices, outputs = packed.indices[:], read_pack(packed.outputs)
    if len(indices) != len(outputs):
        raise InternalError("the coordinator sent packed results without an index for each")
    return indices, outputs


class Chunk:
    """One response. Until it is consumed the coordinator keeps its blobs, and sends only 8 MiB."""

    def __init__(self, feed: Feed, response: pb.WaitAllResponse) -> None:
        self.feed = feed
        indices, outputs = _read_packed(response)
        messages = list(response.results)
        self.indices = indices + [message.index for message in messages]
        self.results: list[Ending] = [*outputs, *messages]
        self.group_id = response.cursor.group_id
        self.position = response.cursor.position
        self.consumed = False
        self.has_blobs = any(message.output.HasField("blob") for message in messages)
        share = len(self.results) * max(ACKNOWLEDGE_BYTES // _ACKNOWLEDGE_RESULTS, feed.input_bytes)
        self.weight_bytes = ACKNOWLEDGE_BYTES if self.has_blobs else share + response.ByteSize()

    def consume(self) -> None:
        """Needs the session's lock."""
        self.consumed = True
        self.indices, self.results = [], []
        self.feed.acknowledge()


class Feed(Call):
    """Gives each chunk, and the error that ends it if any, to callbacks that must not block."""

    is_stream = True

    def __init__(
        self,
        session: Session,
        request: pb.WaitAllRequest,
        on_chunk: Callable[[Chunk], None],
        on_error: Callable[[Feed, TowlineError], None],
    ) -> None:
        super().__init__(pb.Call(wait_all=request))
        self.request = self.message.wait_all
        self.request.accept_packed = True
        self.input_bytes = 0  # What the coordinator may keep of each task until it is acknowledged.
        self._session = session
        self._on_chunk = on_chunk
        self._on_error = on_error
        self._unconsumed: collections.deque[Chunk] = collections.deque()
        self._unacknowledged_bytes = 0

    def acknowledge(self) -> None:
        position = 0
        while self._unconsumed and self._unconsumed[0].consumed:
            chunk = self._unconsumed.popleft()
            self._unacknowledged_bytes += chunk.weight_bytes
            position = chunk.position
        if position and self._unacknowledged_bytes >= ACKNOWLEDGE_BYTES:
            self._unacknowledged_bytes = 0
            self._session.acknowledge(self, position)

    def on_send(self) -> int:
        if self.request.HasField("cursor"):  # A restart forgets what was acknowledged.
            self._unacknowledged_bytes = ACKNOWLEDGE_BYTES
        return super().on_send()

    def on_reply(self, reply: pb.Reply) -> bool:
        response = reply.wait_all
        if response.HasField("cursor"):
            self.request.group.id = response.cursor.group_id
            self.request.cursor.CopyFrom(response.cursor)
        chunk = Chunk(self, response)
        news = bool(chunk.results) or reply.last
        self._unconsumed.append(chunk)
        self._on_chunk(chunk)
        return news

    def on_error(self, error: TowlineError) -> None:
        self._on_error(self, error)
