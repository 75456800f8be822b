"""The connection to a coordinator. Only this module imports gRPC."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import threading
import time
from collections.abc import AsyncGenerator, Iterator
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from towline._base.limits import MAX_REQUEST_BYTES
from towline._base.waiting import NEVER, in_thread
from towline._net import relay
from towline._net.endpoint import Endpoint, default_token_file
from towline._net.route import Route
from towline.errors import (
    ClosedError,
    DeadlineExceededError,
    InternalError,
    PermissionDeniedError,
    TowlineError,
    UnauthenticatedError,
    UnavailableError,
    from_status,
)

M = TypeVar("M", bound=Message)

# gRPC raises ValueError for a channel that another thread has just dropped.
FAILURES = grpc.RpcError, relay.StatusError, ValueError


def _keepalive(*, has_standbys: bool) -> tuple[tuple[str, int], ...]:
    """Notices a frozen coordinator within 15 s, or within 7 s if there is another to turn to."""
    # An answer can lie unread for the 5 s of gRPC's backup poller.
    period_ms, timeout_ms = (1_000, 6_000) if has_standbys else (5_000, 10_000)
    return (
        ("grpc.keepalive_time_ms", period_ms),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
    )


_CONNECT_SECONDS = 5
_CLOCK_SLACK_SECONDS = 0.005

_FORK_VARIABLE = "GRPC_ENABLE_FORK_SUPPORT"
_starting = threading.Lock()
_started = threading.Event()

_OPTIONS = (
    ("grpc.http2.max_pings_without_data", 0),
    # Despite its name, this is how long an attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", _CONNECT_SECONDS * 1000),
    # Otherwise a lookup that gets no answer lasts two minutes. A second name server takes 5 s.
    ("grpc.dns_ares_query_timeout", 6_000),
    # Otherwise a new channel would inherit the failed connection of an old one, and its backoff.
    ("grpc.use_local_subchannel_pool", 1),
    # Otherwise $http_proxy applies even to loopback.
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
)

# CANCELLED, UNKNOWN, DEADLINE_EXCEEDED, INTERNAL and UNAVAILABLE. From gRPC itself, as opposed to a
# refusal inside a session, these mean that trying again may help.
_OUTAGES = frozenset({1, 2, 4, 13, 14})

# After these, the next call connects afresh, with the files read again.
_RECONNECT = frozenset(
    {UnavailableError.code, UnauthenticatedError.code, PermissionDeniedError.code}
)

_PROXY_HINT = (
    " (if there is a proxy, see its log: it must not limit the size or the time of a request)"
)


class CutOffError(UnavailableError):
    """Somebody was there, and broke the call off: most likely a proxy."""


@dataclasses.dataclass(frozen=True)
class _Connection:
    transport: Direct | relay.Relayed
    route: Route
    address: str
    start_time: float = dataclasses.field(default_factory=time.monotonic)

    def begin(self, method: str, requests: bytes | Iterator[bytes], deadline: float) -> relay.Call:
        timeout = None if deadline == NEVER else deadline - time.monotonic()
        metadata = self.route.metadata(self.address)
        return self.transport.begin(f"/towline.v1.{method}", requests, timeout, metadata)

    def may_blame_tls(self, message: str) -> bool:
        """Not if nobody answered: a look at the handshake would delay the turn to a standby."""
        # gRPC's message does not tell a handshake that has timed out.
        return not (
            self.address.startswith("unix:")
            or time.monotonic() - self.start_time > 0.9 * _CONNECT_SECONDS
            or re.search("refused|unreachable|no route", message, re.IGNORECASE)
        )


def _token_withheld() -> str:
    path = default_token_file()
    return (
        f"it wants a token, and the one in {path} leaves this machine only under TLS; give `join` "
        f"or `tls_ca`, or to send it unencrypted, name it: token_file={path!r}, or in "
        "TOWLINE_TOKEN_FILE"
    )


@contextlib.contextmanager
def _without_fork_handlers() -> Iterator[None]:
    """For the first channel, with which gRPC starts. A user's own choice stands.

    In some builds they are on by default. They close the parent's sockets in a child and start its
    timers again, which then write pings into whatever file has taken a socket's number.
    """
    with _starting:
        if is_ours := not _started.is_set() and _FORK_VARIABLE not in os.environ:
            os.environ[_FORK_VARIABLE] = "0"
        try:
            yield
        finally:
            _started.set()
            if is_ours:
                del os.environ[_FORK_VARIABLE]


class Direct:
    """A channel of gRPC's in this process. relay.Relayed is the same in another."""

    def __init__(self, target: str, options: relay.Options, pems: relay.Pems | None) -> None:
        with _without_fork_handlers():
            if pems is None:
                self._channel = grpc.insecure_channel(target, options)
            else:
                credentials = grpc.ssl_channel_credentials(*(pem.encode() or None for pem in pems))
                self._channel = grpc.secure_channel(target, credentials, options)

    def begin(
        self,
        path: str,
        requests: bytes | Iterator[bytes],
        timeout: float | None,
        metadata: relay.Metadata,
    ) -> relay.Call:
        """It, and iterating over the call, raise one of FAILURES."""
        channel = self._channel
        kind = channel.unary_stream if isinstance(requests, bytes) else channel.stream_stream
        call: relay.Call = kind(path)(requests, timeout, metadata)
        return call

    def close(self) -> None:
        self._channel.close()


def status_of(failure: Any) -> tuple[int, str]:
    """The code and the message in one of FAILURES."""
    if isinstance(failure, grpc.RpcError):
        return failure.code().value[0], failure.details() or ""
    return getattr(failure, "code", UnavailableError.code), str(failure)


def _open(route: Route, address: str) -> Direct | relay.Relayed:
    # With the scheme spelled out, a host called "xds" or "ipv4" is not taken for one.
    target = address if address.startswith("unix:") else f"dns:///{address}"
    options: relay.Options = _OPTIONS + _keepalive(has_standbys=len(route.addresses) > 1)
    pems = None
    if route.uses_tls(address):
        from towline._net import handshake  # It imports `ssl`, which takes a while.

        handshake.make_context(route)
        pems = route.roots_pem, route.key_pem, route.chain_pem
        if route.tls_name:
            options += (("grpc.ssl_target_name_override", route.tls_name),)
    return (Direct if relay.claim_grpc() else relay.Relayed)(target, options, pems)


class Channel:
    """Connects when it is used, and after a failure to the next address. Thread-safe.

    Its calls raise UnavailableError for whatever is worth trying again.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._connection: _Connection | None = None
        self._attempts = 0
        self._closed = False
        self._ever_connected = False
        # By address, so that a standby that is down does not hide what is wrong with the other.
        self._tls_problems: dict[str, str] = {}

    @property
    def is_inherited(self) -> bool:
        return self._pid != os.getpid()

    async def call(
        self,
        method: str,
        request: Message | Iterator[Message],
        response_type: type[M],
        deadline: float = NEVER,
    ) -> M:
        """Makes a call with one response, such as "BlobService/KeepBlob". Another thread takes a
        stream of requests."""
        with self._calling(method, request, deadline) as call:
            responses = await in_thread(list, call)
        if len(responses) != 1:
            raise InternalError(f"the coordinator answered {method} {len(responses)} times")
        self._ever_connected = True
        return response_type.FromString(responses[0])

    async def read(
        self, method: str, request: Message, deadline: float
    ) -> AsyncGenerator[bytes, None]:
        """Makes a call with a stream of responses, and yields them encoded."""
        with self._calling(method, request, deadline) as call:
            while (response := await in_thread(next, call, None)) is not None:
                yield response

    def stream(self, method: str, requests: Iterator[bytes]) -> Duplex:
        """Begins a call that streams both ways. Another thread takes the first request at once, and
        each other when the one before has been written."""
        connection = self._connect()
        try:
            return Duplex(self, connection, connection.begin(method, requests, NEVER))
        except FAILURES as error:
            raise self._report(connection, error) from None

    def close(self) -> None:
        """Ends open calls, and later ones, with ClosedError."""
        with self._lock:
            self._closed = True
            connection, self._connection = self._connection, None
        if connection:
            connection.transport.close()

    def check_process(self) -> None:
        """Raises in a forked copy of the process that made this."""
        if self.is_inherited:
            raise ClosedError("a client does not survive fork; make a new one in this process")

    @contextlib.contextmanager
    def _calling(
        self, method: str, request: Message | Iterator[Message], deadline: float
    ) -> Iterator[relay.Call]:
        connection = self._connect()
        requests: bytes | Iterator[bytes]
        if isinstance(request, Message):
            requests = request.SerializeToString()
        else:
            requests = (message.SerializeToString() for message in request)
        try:
            call = connection.begin(method, requests, deadline)
            try:
                yield call
            finally:
                call.cancel()
        except FAILURES as error:
            # gRPC keeps time in whole milliseconds, by another clock.
            if time.monotonic() >= deadline - _CLOCK_SLACK_SECONDS:
                raise DeadlineExceededError(
                    f"the timeout passed while waiting for {method}"
                ) from None
            raise self._report(connection, error) from None

    def _connect(self) -> _Connection:
        self.check_process()
        with self._lock:
            if self._closed:
                raise ClosedError("the client is closed")
            if self._connection is None:
                route = Route.load(self.endpoint)
                address = route.addresses[self._attempts % len(route.addresses)]
                self._attempts += 1
                # gRPC would print a line for every attempt, which no library can turn off.
                if address in self._tls_problems and self._diagnose(route, address):
                    raise self._unreachable(route, "")
                self._connection = _Connection(_open(route, address), route, address)
            return self._connection

    def _report(self, connection: _Connection, cause: Any) -> TowlineError:
        """Explains the end of a call, and drops a connection that is no good."""
        if self._closed:
            return ClosedError("the client was closed")
        code, message = status_of(cause)
        connected = not message.startswith("failed to connect")
        self._ever_connected |= connected
        route, address = connection.route, connection.address
        if code == UnauthenticatedError.code and route.withholds_token(address):
            message = _token_withheld()
        if code in _RECONNECT:
            with self._lock:
                if current := self._connection is connection:
                    self._connection = None
            if current:
                connection.transport.close()
                if not connected and connection.may_blame_tls(message):
                    self._diagnose(route, address)
        elif code not in _OUTAGES:
            return from_status(code, message)
        if not connected:
            # gRPC wraps the cause, such as "Connection refused", in layers that tell nothing.
            return self._unreachable(route, message.rpartition(": ")[2])
        message = f"coordinator at {','.join(route.addresses)}: {message}"
        if code in (TowlineError.code, InternalError.code):
            # The coordinator ends calls with a status, not with a reset or an error of HTTP.
            hint = _PROXY_HINT if re.search("RST_STREAM|http2 header", message) else ""
            return CutOffError(message + hint)
        return from_status(UnavailableError.code if code in _OUTAGES else code, message)

    def _diagnose(self, route: Route, address: str) -> bool:
        """Returns whether TLS is why the address does not work. It can take seconds."""
        from towline._net import handshake

        self._tls_problems.pop(address, None)
        if problem := handshake.explain(route, address):
            self._tls_problems[address] = f"coordinator at {address}: {problem}"
        return bool(problem)

    def _unreachable(self, route: Route, cause: str) -> TowlineError:
        if not (problems := "; ".join(filter(None, map(self._tls_problems.get, route.addresses)))):
            return UnavailableError(f"no coordinator at {','.join(route.addresses)}: {cause}")
        # If the only address has never worked, trying again is unlikely to help.
        may_pass = self._ever_connected or len(route.addresses) > 1
        return UnavailableError(problems) if may_pass else UnauthenticatedError(problems)


class Duplex:
    """An open call that streams both ways. Iterating gives its encoded responses."""

    def __init__(self, channel: Channel, connection: _Connection, call: relay.Call) -> None:
        self._channel = channel
        self._connection = connection
        self._call = call

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._call
        except FAILURES as error:
            raise self._channel._report(self._connection, error) from None

    def cancel(self) -> None:
        """Any thread may call it."""
        self._call.cancel()
