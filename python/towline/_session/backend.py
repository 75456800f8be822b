"""What all parts of one client share: its session, its blobs, and the way that it waits."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from towline._base import limits
from towline._base.values import check_text, random_id
from towline._base.waiting import NEVER, Signal, until
from towline._net.channel import Channel
from towline._session.keeping import Leases
from towline._session.session import Call, Session, Unary
from towline.blobs import AsyncBlobs
from towline.codec import Packet, Prepared, Stored, to_content
from towline.errors import ClosedError, InvalidArgumentError
from towline.options import BlockHook
from towline.v1 import coordinator_pb2 as pb

T = TypeVar("T")

# Submitting and publishing wait while this much is not yet accepted.
_MAX_UNACCEPTED_BYTES = 16 * limits.MIB

# How long what is a client's alone outlives it if it vanishes, on top of its patience.
_ORPHAN_SECONDS = 60
_LONGEST_ORPHAN_SECONDS = 24 * 3600


class Connection:
    """What a client shares with the clients that it lends to tasks."""

    def __init__(self, channel: Channel, patience: float) -> None:
        self.session = Session(channel, patience)
        self.leases = Leases(self.session)
        self.blobs = AsyncBlobs(channel, self.leases, patience)
        self.publisher_id = random_id()
        self.next_event_sequence = 1
        self.idle_producers: list[tuple[str, int]] = []  # Names, and their next sequences.


class Backend:
    """Thread-safe. `lock` guards the attributes that change. It, `session` and `connection` are
    only for this folder."""

    def __init__(
        self, connection: Connection, *, durable: bool = True, on_block: BlockHook | None = None
    ) -> None:
        self.connection = connection
        self.session = connection.session
        self.blobs = connection.blobs
        self.lock = self.session.lock
        self.patience = self.session.patience
        self.endpoint = self.session.channel.endpoint
        self.publisher_id = connection.publisher_id
        self.durable = durable
        self.on_block = on_block
        self.unaccepted_bytes = 0
        self.unflushed: set[object] = set()  # The writers to queues that have a backlog.
        self.answered = Signal()  # One of those two has shrunk.
        self._close_called = self.closing = False
        self.closed = False
        self.ended = Signal()
        # What to do, with the lock held, when the client closes.
        self.finalizers: dict[object, Callable[[], None]] = {}

    @property
    def orphan_seconds(self) -> int:
        """The `keep` of a group or queue that nobody else knows."""
        return int(min(_ORPHAN_SECONDS + self.patience, _LONGEST_ORPHAN_SECONDS))

    @property
    def is_full(self) -> bool:
        return self.unaccepted_bytes > _MAX_UNACCEPTED_BYTES

    def lend(self, on_block: BlockHook | None) -> Backend:
        """Another on the same connection, which ends by itself."""
        return Backend(self.connection, durable=self.durable, on_block=on_block)

    def use_plain_socket(self, path: str) -> None:
        """Before the first call: the session is to go through that socket of `serve --scratch`."""
        self.session.link.plain_socket = path

    def check_open(self) -> None:
        if self.closing:
            raise ClosedError("the client is closed")
        self.session.channel.check_process()

    def open(self, call: Call, patience: float | None = None) -> None:
        """Opens a call, which ends with this client. If that is closed, it does so at once."""
        call.owner = self
        with self.lock:
            if self.closed:
                call.on_error(ClosedError("the client is closed"))
            else:
                self.session.open(call, patience)

    def abandon(self, call: Call) -> None:
        """Ends a call, if it is open, without telling it."""
        with self.lock:
            self.session.abandon(call)

    def post(self, message: pb.Call) -> None:
        """Makes a unary call whose answer nobody waits for, unless the connection is closed."""
        with self.lock:
            self.session.post(message)

    def begin_closing(self) -> bool:
        """Makes `check_open` raise. Returns False the second time, and in a forked process."""
        if self.session.channel.is_inherited:
            return False
        with self.lock:
            is_first = not self._close_called
            self._close_called = self.closing = True
            return is_first

    async def disconnect(self, deadline: float) -> None:
        self.connection.leases.end_all()
        self.blobs.close()
        await self.session.close(deadline)

    def end(self) -> None:
        """Ends every call and wait with ClosedError."""
        with self.lock:
            self.closing = True
            while self.finalizers:
                self.finalizers.popitem()[1]()
            self.closed = True
            error = ClosedError("the client was closed")
            self.session.fail_if(lambda call: call.owner is self, error)
        self.ended.notify()

    async def wait(
        self,
        look: Callable[[], T | None],
        signal: Signal,
        deadline: float,
        what: str,
        *,
        parks: bool = False,
    ) -> T:
        """Returns the first true value of `look`, which is called with the lock held.

        With `parks` the wait may be long, and the block hook hears of it.
        """

        def locked() -> T | None:
            with self.lock:
                value = look()
            if not value and self.closed:
                raise ClosedError("the client was closed")
            return value

        if value := locked():
            return value
        self.session.channel.check_process()
        hook = self.on_block if parks else None
        if hook and (pause := hook(True)):
            await pause
        try:
            value = await until(locked, (signal, self.ended), deadline)
        finally:
            if hook and (pause := hook(False)):
                await pause
        if not value:
            raise self.session.timed_out(what)
        return value

    async def invoke(
        self,
        message: pb.Call,
        deadline: float = NEVER,
        *,
        patience: float | None = None,
        parks: bool = False,
    ) -> pb.Reply:
        """Makes a unary call, which must be safe to repeat, and waits for it.

        One that gives up is not sent later, and its error says whether it may have taken effect.
        """
        call = Unary(message)
        try:
            self.open(call, patience)
            what = "the coordinator's answer"
            await self.wait(lambda: call.answer, call.ended, deadline, what, parks=parks)
            return call.reply()
        except BaseException as error:
            self.abandon(call)
            call.explain(error)
            raise

    async def probe(self, deadline: float, patience: float | None = None) -> None:
        """Waits for an answer, which also shows that earlier calls have taken effect."""
        call = pb.Call(list_workers=pb.ListWorkersRequest(page_size=1))
        await self.invoke(call, deadline, patience=patience)

    async def prepare(
        self,
        value: object,
        deadline: float,
        max_bytes: int = limits.MAX_PACKET_BYTES,
        *,
        stand_in: bool = False,
    ) -> Prepared:
        """Encodes and checks a value. The other arguments are those of `AsyncBlobs.deflate`."""
        if isinstance(value, Stored):
            return value
        payload = to_content(value)
        if isinstance(payload, Packet):
            # A bad packet must not get the others of its batch refused.
            check_text("a packet's type", payload.type)
            size = sum(len((key + text).encode()) for key, text in payload.metadata.items())
            limits.check_limit("a packet's metadata", size, limits.MAX_METADATA_BYTES, "bytes")
            if payload.HasField("blob") and payload.data:
                raise InvalidArgumentError("a packet has both data and a blob")
        return await self.blobs.deflate(payload, max_bytes, deadline, stand_in=stand_in)

    async def prepare_all(self, values: Iterable[object], deadline: float) -> list[Prepared]:
        return [
            value
            if type(value) is bytes and len(value) < limits.LARGE_VALUE_BYTES
            else await self.prepare(value, deadline)
            for value in values
        ]

    async def room(self, deadline: float = NEVER) -> None:
        """Waits until more may be submitted or published."""
        if self.is_full:
            what = "earlier tasks or events to be accepted"
            await self.wait(lambda: not self.is_full, self.answered, deadline, what)
        self.check_open()
