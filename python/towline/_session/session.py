"""Many calls on one CoordinatorService.Session stream. Nothing here knows what the calls mean."""

from __future__ import annotations

import collections
import enum
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Protocol

from towline._base.limits import BATCH_BYTES
from towline._base.outcome import E, Reach, explain, how_to_repeat
from towline._base.waiting import NEVER, Signal, until
from towline._net.channel import Channel
from towline._net.link import Link
from towline.errors import (
    ClosedError,
    DeadlineExceededError,
    InternalError,
    TowlineError,
    UnavailableError,
    fresh,
    from_status,
)
from towline.v1 import coordinator_pb2 as pb

_log = logging.getLogger("towline")

# A batch that can still grow is held back while this many are unanswered. That is all the batching
# policy there is: an idle session sends a lone task at once, and a busy one sends thousands.
_MAX_UNANSWERED_BATCHES = 4

_locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()


def _free_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # type: ignore[attr-defined]


# Otherwise a call on an inherited client might wait for a thread that is gone, and not be refused.
os.register_at_fork(after_in_child=_free_locks)


class _State(enum.Enum):
    """Of a call, on the current connection."""

    ENDED = enum.auto()
    QUEUED = enum.auto()
    SENT = enum.auto()
    ANSWERED = enum.auto()


class Call:
    """One call, which must be safe to repeat: it is sent on each connection until it ends.

    The session's lock guards it and is held in every method, so none may block or run user code.
    """

    is_stream = False  # It has any number of replies.
    is_batch = False  # Its owner may add to it while Session.may_amend.

    def __init__(self, message: pb.Call) -> None:
        self.message = message
        self.owner: object = None
        self.transmissions = 0  # On how many connections it has been sent.
        self.reach = Reach.UNSENT
        self._state = _State.ENDED
        self._patience = 0.0
        self._troubled_since = NEVER

    @property
    def is_open(self) -> bool:
        return self._state is not _State.ENDED

    def explain(self, error: E) -> E:
        """Adds to `error` what has become of this call, which has ended."""
        return explain(error, self.reach, how_to_repeat(self.message))

    def is_growing(self) -> bool:
        """Whether waiting could make this batch larger."""
        return False

    def on_send(self) -> int:
        """The last moment to change `message`. Returns about how large it is."""
        return self.message.ByteSize()

    def write(self, call: pb.Call) -> None:
        """Fills in its place in the outgoing message."""
        call.CopyFrom(self.message)

    def on_reply(self, reply: pb.Reply) -> bool:
        """A reply that is no refusal. Returns whether it told anything new."""
        return True

    def on_error(self, error: TowlineError) -> None:
        """The call has ended: it was refused, outlasted its patience, or the session was closed."""


class Unary(Call):
    """A call that keeps its answer."""

    def __init__(self, message: pb.Call) -> None:
        super().__init__(message)
        self.ended = Signal()
        self.answer: pb.Reply | TowlineError | None = None

    def reply(self) -> pb.Reply:
        """The answer, once there is one. Raises it if it is an error."""
        assert self.answer is not None
        if isinstance(self.answer, TowlineError):
            raise fresh(self.answer)
        return self.answer

    def on_reply(self, reply: pb.Reply) -> bool:
        self.answer = reply
        self.ended.notify()
        return True

    def on_error(self, error: TowlineError) -> None:
        self.answer = error
        self.ended.notify()


class Errand(Protocol):
    """Adds calls to the front of the session's messages. Nobody hears their answers."""

    def on_connect(self) -> None:
        """What it sent before may have been lost."""

    def take_calls(self) -> Iterable[pb.Call]: ...


class Session:
    """Sends calls in order, routes their replies, and sends them again after a broken connection.

    `lock` guards the session, its calls and whatever they update, so that a message with thousands
    of results takes it once. Methods that are not coroutines need it held. The session connects
    when the first call is opened, and a call rides through an outage of up to `patience` seconds.
    """

    def __init__(self, channel: Channel, patience: float) -> None:
        self.lock = threading.RLock()
        _locks.add(self.lock)
        self.channel = channel
        self.patience = patience
        self.link = Link(channel, "CoordinatorService/Session", self)
        self.errands: list[Errand] = []
        self._closed = False
        self._last_id = 0
        self._calls: dict[int, Call] = {}  # In the order of their ids.
        self._quiet = Signal()  # No call is open, or the connection broke.
        self.outage: TowlineError | None = None  # Until the coordinator is heard again.
        self._was_stalled = False  # When the last connection ended.

        # These belong to the current connection.
        self._queue: collections.deque[Call] = collections.deque()
        self._notes: list[pb.Call] = []  # Acknowledge and HangUp, which pass the queue.
        self._unanswered_batches = 0
        self._has_written = False

    def open(self, call: Call, patience: float | None = None) -> None:
        """Queues a call that is not open."""
        if self._closed:
            raise ClosedError("the client is closed")
        self.channel.check_process()
        self._last_id += 1
        call.message.id = self._last_id
        call.transmissions = 0
        call.reach = Reach.UNSENT
        call._state = _State.QUEUED
        call._patience = self.patience if patience is None else patience
        call._troubled_since = NEVER
        self._calls[self._last_id] = call
        self._queue.append(call)
        self.link.start()
        self.flush()

    def post(self, message: pb.Call) -> None:
        """Opens a unary call whose answer nobody waits for, unless the session is closed."""
        if not self._closed and not self.channel.is_inherited:
            self.open(Call(message))

    def may_amend(self, batch: Call) -> bool:
        """Whether adding to a batch is still like making a new call."""
        return not batch.transmissions and self._calls.get(self._last_id) is batch

    def flush(self) -> None:
        """Sends what is ready. Call it after a batch has stopped growing."""
        if self._notes or self._may_send_next():
            self.link.flush()

    def acknowledge(self, stream: Call, position: int) -> None:
        """Says that a stream's replies up to `position` are consumed."""
        if stream._state in (_State.SENT, _State.ANSWERED):
            note = pb.Acknowledge(position=position)
            self._notes.append(pb.Call(id=stream.message.id, acknowledge=note))
            self.flush()

    def abandon(self, call: Call) -> None:
        """Ends a call, if it is open, without telling it."""
        if call._state is _State.QUEUED:
            if call in self._queue:
                self._queue.remove(call)
        elif call.is_open and not call.is_batch:
            self._notes.append(pb.Call(id=call.message.id, hang_up=pb.HangUp()))
        if call.is_open:
            self._forget(call)
            self.flush()

    def fail_if(self, condition: Callable[[Call], bool], error: TowlineError) -> None:
        for call in [call for call in self._calls.values() if condition(call)]:
            if call.is_open:  # The end of an earlier one can make its owner abandon it.
                self.abandon(call)
                call.on_error(error)

    def timed_out(self, what: str) -> DeadlineExceededError:
        """The error of a wait for `what`. It tells of an outage. Needs no lock."""
        cause = f": {outage}" if (outage := self.outage) else ""
        return DeadlineExceededError(f"the timeout passed while waiting for {what}{cause}")

    async def close(self, deadline: float) -> None:
        """Waits for the open calls, but only while connected. Ends the rest, and disconnects."""
        try:
            await until(lambda: not self._calls or self.outage, [self._quiet], deadline)
        finally:
            with self.lock:
                self._closed = True
                self.fail_if(lambda _: True, ClosedError("the client was closed"))
            self.link.stop()
            self.channel.close()

    # The rest serves the link.

    def on_connect(self) -> None:
        self._has_written = False
        for errand in self.errands:
            errand.on_connect()
        # Streams resume after the calls that may have taken effect, so that what those did is
        # answered before a stream tells of it.
        self._queue = collections.deque(
            sorted(self._calls.values(), key=lambda c: c.is_stream if c.transmissions else 2)
        )

    def next_message(self) -> bytes | None:
        # gRPC takes the first message before it has connected. With that one empty, calls count as
        # sent only if somebody was there.
        if not self._has_written:
            self._has_written = True
            return b""
        notes = [call for errand in self.errands for call in errand.take_calls()] + self._notes
        if not (notes or self._may_send_next()):
            return None
        request = pb.SessionRequest()
        request.calls.extend(notes)
        self._notes = []
        size = 0
        while size < BATCH_BYTES and self._may_send_next():
            call = self._queue.popleft()
            size += call.on_send()
            call._state = _State.SENT
            call.reach = Reach.SENT
            call.transmissions += 1
            self._unanswered_batches += call.is_batch
            call.write(request.calls.add())
        return request.SerializeToString()

    def on_message(self, data: bytes) -> None:
        self.outage = None
        for reply in pb.SessionResponse.FromString(data).replies:
            if call := self._calls.get(reply.id):  # Otherwise it was abandoned.
                self._route(call, reply)
        self.flush()

    def on_disconnect(self, error: TowlineError) -> bool:
        now = time.monotonic()
        healthy, lasted = self.link.progressed, self.link.served_seconds
        final = not isinstance(error, UnavailableError)
        # A stream that was refused at its start, as for its token, has done nothing.
        turned_away = final and not self.link.was_heard
        if self.link.stalled and not self._was_stalled and self._calls:
            _log.warning("the client keeps trying to connect: %s", error)
        self._was_stalled = self.link.stalled
        self._queue.clear()
        self._notes.clear()
        self._unanswered_batches = 0
        self.outage = error
        self._quiet.notify()
        # Each call has its own clock, so a connection that serves others but never this one, as
        # when the coordinator's disk is full, does not keep it waiting for ever.
        for call in self._calls.values():
            # One that waits by design is unanswered too, and must not add up outages far apart.
            served = healthy and (call._state is not _State.SENT or lasted >= call._patience)
            call._troubled_since = now if served else min(call._troubled_since, now)
            on_this_stream = 0 if call._state is _State.QUEUED else 1
            if turned_away and call.transmissions == on_this_stream:
                call.reach = Reach.REFUSED
            call._state = _State.QUEUED
        self.fail_if(lambda call: final or now - call._troubled_since >= call._patience, error)
        return True

    def _may_send_next(self) -> bool:
        if not self._queue:
            return False
        busy = self._unanswered_batches >= _MAX_UNANSWERED_BATCHES
        return not (busy and self._queue[0].is_growing() and self.may_amend(self._queue[0]))

    def _route(self, call: Call, reply: pb.Reply) -> None:
        if call._state is _State.QUEUED:
            raise InternalError("the coordinator answered a call that was not made")
        if reply.HasField("refusal"):
            error = from_status(reply.refusal.code, reply.refusal.message)
            # It may have taken effect. Ending the stream repeats it, and those after it, in order.
            if isinstance(error, UnavailableError):
                raise error
            call.reach = Reach.REFUSED
            self._forget(call)
            call.on_error(error)
            return
        call._state = _State.ANSWERED
        if reply.last or not call.is_stream:
            self._forget(call)
        if call.on_reply(reply):
            self.link.note_progress()

    def _forget(self, call: Call) -> None:
        if call._state is not _State.QUEUED:
            self._unanswered_batches -= call.is_batch
        call._state = _State.ENDED
        self._calls.pop(call.message.id, None)
        if not self._calls:
            self._quiet.notify()
