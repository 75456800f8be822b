"""A Session with an embedded coordinator, on a socket without gRPC. server/rpc/plain_sessions.h has
the format."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import threading
import weakref
from collections.abc import Iterator

from towline.errors import UnavailableError, from_status

_HEADER = struct.Struct("=II")

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_all() -> None:
    for inherited in _sockets:
        if inherited.fileno() >= 0:
            os.close(inherited.detach())


# With a forked copy, the coordinator would not notice the end of a connection.
os.register_at_fork(after_in_child=_close_all)


def close_with(owner: object, own: socket.socket) -> None:
    """Closes a socket once no thread can be using it, and in a forked copy of this process."""
    own.settimeout(None)  # Whatever the program's default is.
    _sockets.add(own)
    weakref.finalize(owner, own.close).atexit = False  # type: ignore[misc]


def write_frame(target: socket.socket, payload: bytes, code: int = 0) -> None:
    target.sendall(_HEADER.pack(len(payload), code) + payload, socket.MSG_NOSIGNAL)


def read_frames(source: socket.socket) -> Iterator[tuple[int, bytes]]:
    """Yields each code and payload, until the socket ends or breaks."""
    with contextlib.suppress(OSError), source.makefile("rb", 1 << 16) as stream:
        while len(header := stream.read(_HEADER.size)) == _HEADER.size:
            size, code = _HEADER.unpack(header)
            if len(payload := stream.read(size)) < size:
                break
            yield code, payload


def hang_up(*sockets: socket.socket) -> None:
    """Wakes every thread that uses them, at both ends."""
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


class PlainDuplex:
    """As channel.Duplex."""

    def __init__(self, path: str, requests: Iterator[bytes]) -> None:
        self._path = path
        self._socket = socket.socket(socket.AF_UNIX)
        self._rest = b""  # Of the frame that `write_now` began.
        close_with(self, self._socket)
        try:
            self._socket.connect(path)
        except OSError as error:
            raise UnavailableError(f"no coordinator at {path}: {error.strerror}") from None
        threading.Thread(
            target=self._write, args=[requests], name="towline-writer", daemon=True
        ).start()

    def __iter__(self) -> Iterator[bytes]:
        for code, payload in read_frames(self._socket):
            if code:
                raise from_status(
                    code, f"coordinator at {self._path}: {payload.decode(errors='replace')}"
                )
            yield payload

    def write_now(self, data: bytes) -> bool:
        """Begins a message without waiting, while no other is being written. If it returns False,
        the rest leaves with the next of the requests."""
        frame = _HEADER.pack(len(data), 0) + data
        try:
            self._rest = frame[
                self._socket.send(frame, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL) :
            ]
        except OSError:
            self._rest = frame
        return not self._rest

    def cancel(self) -> None:
        hang_up(self._socket)

    def _write(self, requests: Iterator[bytes]) -> None:
        try:
            with contextlib.suppress(OSError):
                for data in requests:
                    rest, self._rest = self._rest, b""
                    self._socket.sendall(
                        rest + _HEADER.pack(len(data), 0) + data, socket.MSG_NOSIGNAL
                    )
        finally:
            self.cancel()
