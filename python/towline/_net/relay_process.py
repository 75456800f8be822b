"""The process that makes the calls of a forked one. relay.py says why, and has the protocol."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

from towline._net.channel import FAILURES, Direct, status_of
from towline._net.plain import close_with, hang_up, read_frames, write_frame
from towline._net.relay import END


class _Opening:
    """The two sockets of a channel or a call."""

    def __init__(self, files: list[int]) -> None:
        self.first, self.second = (socket.socket(fileno=fd) for fd in files)
        close_with(self, self.first)
        close_with(self, self.second)

    def serve(self, serve: Callable[..., None]) -> None:
        try:
            if frame := next(read_frames(self.first), None):
                serve(self, *pickle.loads(frame[1]))
        finally:
            hang_up(self.first, self.second)

    def await_hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self.first.recv(1)


def _accept(way: socket.socket, serve: Callable[..., None]) -> None:
    """Calls `serve` on a thread for each opening, with that and its arguments."""
    with contextlib.suppress(ConnectionError):
        while (message := socket.recv_fds(way, 1, 2))[0]:
            threading.Thread(target=_Opening(message[1]).serve, args=[serve], daemon=True).start()


def _serve_channel(opening: _Opening, *arguments: Any) -> None:
    with contextlib.closing(Direct(*arguments)) as channel:
        _accept(opening.second, functools.partial(_serve_call, channel))


def _serve_call(
    channel: Direct, opening: _Opening, path: str, request: bytes | None, *rest: Any
) -> None:
    cancelled = threading.Event()

    def requests() -> Iterator[bytes]:
        for code, data in read_frames(opening.second):
            if code == END:
                return
            yield data
            with contextlib.suppress(OSError):
                opening.second.send(b"\0")
        cancelled.wait()  # The coordinator must not take a break for the end of the requests.

    def watch() -> None:
        opening.await_hang_up()
        call.cancel()
        cancelled.set()

    with contextlib.suppress(OSError):
        try:
            call = channel.begin(path, requests() if request is None else request, *rest)
            threading.Thread(target=watch, daemon=True).start()
            for response in call:
                write_frame(opening.first, response)
            write_frame(opening.first, b"", END)
        except FAILURES as failure:
            code, message = status_of(failure)
            write_frame(opening.first, message.encode(errors="replace"), code)


def main(_arguments: list[str]) -> None:
    way = socket.socket(fileno=0)
    way.setblocking(True)
    with contextlib.suppress(ConnectionError):
        way.send(b"\0")
    _accept(way, _serve_channel)
    os._exit(0)
