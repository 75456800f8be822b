"""gRPC for a process that was forked from one which had used it.

Such a process has gRPC's state without its threads, and shares its sockets with the parent. gRPC's
own support for fork gives up if a thread is inside gRPC at that moment, as one that reads a stream
is. So the process leaves gRPC alone, and a new interpreter, the *relay*, makes its calls.
relay_process.py is that side.

To open a channel or a call is to hand the relay two sockets. The first begins with the arguments.
A channel's second socket is where its calls are handed over. A call's responses come on its first
socket, and its requests leave on the second.

The relay sends a byte when it is ready, and for each request that it has written. A socket that
closes ends what it stands for.
"""

from __future__ import annotations

import array
import contextlib
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Protocol

from towline._base import processes
from towline._net.plain import close_with, hang_up, read_frames, write_frame
from towline.errors import FailedPreconditionError, UnavailableError

Options = tuple[tuple[str, int | str], ...]
Metadata = tuple[tuple[str, str], ...]
Pems = tuple[str, str, str]  # The roots, the key and the chain.

# The code of a frame that ends requests or responses well. A failure has that of its status.
END = 1 << 16

_RELAY = "the process that makes the calls of this forked one"


class Call(Protocol):
    """Iterating gives its encoded responses."""

    def __iter__(self) -> Iterator[bytes]: ...

    def __next__(self) -> bytes: ...

    def cancel(self) -> object:
        """Any thread may call it."""


class StatusError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


_grpc_pid: int | None = None
_OTHER_PROCESS = -1
_PF_FORKNOEXEC = 0x40  # Among a process's flags: it was forked, and has run no program since.


def claim_grpc() -> bool:
    """Whether this process may use gRPC itself. If so, those that it forks from now on may not."""
    global _grpc_pid
    _grpc_pid = _grpc_pid or (_OTHER_PROCESS if _may_have_inherited_grpc() else os.getpid())
    return _grpc_pid == os.getpid()


def _may_have_inherited_grpc() -> bool:
    """From a parent that has used it through another library. gRPC imports these for its first
    channel or server."""
    if sys.modules.keys().isdisjoint({"grpc._channel", "grpc._server"}):
        return False
    with open("/proc/self/stat", "rb") as stat:
        return bool(int(stat.read().rpartition(b")")[2].split()[6]) & _PF_FORKNOEXEC)


def _open(
    owner: object, way: socket.socket, *arguments: object
) -> tuple[socket.socket, socket.socket]:
    """Returns this side of the two sockets. Raises OSError."""
    (first, far_first), (second, far_second) = socket.socketpair(), socket.socketpair()
    close_with(owner, first)
    close_with(owner, second)
    with far_first, far_second:
        files = array.array("i", [far_first.fileno(), far_second.fileno()])
        way.sendmsg([b"\0"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, files)], socket.MSG_NOSIGNAL)
    write_frame(first, pickle.dumps(arguments))
    return first, second


class _Relay:
    """The process. It ends with this one."""

    def __init__(self) -> None:
        """Raises OSError in a shortage."""
        self.folder = os.getcwd()
        self.socket, far = socket.socketpair()
        close_with(self, self.socket)
        try:
            with far:
                self.process = subprocess.Popen(
                    processes.python_command("towline._net.relay_process"),
                    env=processes.python_environment(),
                    stdin=far.fileno(),
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,  # Out of the reach of Ctrl-C.
                )
        except (FileNotFoundError, PermissionError) as error:
            raise self._cannot_start(str(error)) from None
        if not self.socket.recv(1):
            if (status := self.process.wait()) < 0:
                raise OSError(f"it was ended by signal {-status}")
            raise self._cannot_start(f"it exited with {status}")

    @staticmethod
    def _cannot_start(cause: str) -> FailedPreconditionError:
        return FailedPreconditionError(
            "this process was forked after its parent had connected, so it needs sys.executable to "
            f"make its calls, but {cause}; let the parent make no Client or Executor before it "
            "forks, or use the start method `spawn`"
        )


# By the id of the process that uses them, so that a forked copy begins anew.
_locks: dict[int, threading.Lock] = {}
_relays: dict[int, _Relay] = {}


def _relay() -> _Relay:
    pid = os.getpid()
    with _locks.setdefault(pid, threading.Lock()):
        if pid not in _relays or _relays[pid].process.poll() is not None:
            _relays[pid] = _Relay()
        return _relays[pid]


class Relayed:
    """As channel.Direct. A failure is a StatusError."""

    def __init__(self, target: str, options: Options, pems: Pems | None) -> None:
        try:
            relay = _relay()
            if target.startswith("unix:") and not target.startswith("unix:/"):
                target = "unix:" + os.path.relpath(target.removeprefix("unix:"), relay.folder)
            _, self._calls = _open(self, relay.socket, target, options, pems)
        except OSError as error:
            raise UnavailableError(f"cannot reach {_RELAY}: {error}") from None

    def begin(
        self,
        path: str,
        requests: bytes | Iterator[bytes],
        timeout: float | None,
        metadata: Metadata,
    ) -> Call:
        return _RelayedCall(self._calls, path, requests, timeout, metadata)

    def close(self) -> None:
        hang_up(self._calls)


class _RelayedCall:
    def __init__(
        self, way: socket.socket, path: str, requests: bytes | Iterator[bytes], *rest: object
    ) -> None:
        request = requests if isinstance(requests, bytes) else None
        try:
            self._sockets = _open(self, way, path, request, *rest)
        except OSError as error:
            raise StatusError(UnavailableError.code, f"cannot reach {_RELAY}: {error}") from None
        self._frames = read_frames(self._sockets[0])
        if not isinstance(requests, bytes):
            threading.Thread(
                target=self._write, args=[requests], name="towline-writer", daemon=True
            ).start()

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        if (frame := next(self._frames, None)) is None:
            raise StatusError(UnavailableError.code, f"{_RELAY} has ended")
        code, payload = frame
        if code == END:
            raise StopIteration
        if code:
            raise StatusError(code, payload.decode())
        return payload

    def cancel(self) -> None:
        hang_up(*self._sockets)

    def _write(self, requests: Iterator[bytes]) -> None:
        target = self._sockets[1]
        try:
            for data in requests:
                with contextlib.suppress(OSError):
                    write_frame(target, data)
                    if target.recv(1):
                        continue
                return  # The call has ended, and its reader hears why.
        except BaseException:
            self.cancel()
            raise
        with contextlib.suppress(OSError):
            write_frame(target, b"", END)
