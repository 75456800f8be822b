"""A network namespace that has only loopback, since peers contact outside hosts by default."""

import fcntl
import os
import socket
import struct
import sys

_ENTERING = "TOWLINE_BENCH_ENTERING"
_SIOCGIFFLAGS = 0x8913
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1
_IFREQ = struct.Struct("16sH22x")


def _flags(request: int, interface: str, flags: int = 0) -> int:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        answer = fcntl.ioctl(control, request, _IFREQ.pack(interface.encode(), flags))
    return int(_IFREQ.unpack(answer)[1])


def isolate() -> None:
    """Starts this program again in a new namespace, and returns only there. Call it first.

    A user other than root keeps their id, and may make further namespaces inside.
    """
    if os.environ.pop(_ENTERING, None) is None:
        as_user = ["--map-current-user", "--keep-caps"] if os.geteuid() != 0 else []
        command = ["unshare", "--net", *as_user, sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, os.environ | {_ENTERING: "1"})
    if up := [name for _, name in socket.if_nameindex() if _flags(_SIOCGIFFLAGS, name) & _IFF_UP]:
        sys.exit(f"this network namespace is not new: it has {', '.join(up)}; unset ${_ENTERING}")
    _flags(_SIOCSIFFLAGS, "lo", _IFF_UP)
