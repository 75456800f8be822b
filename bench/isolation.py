"""A network namespace that has only loopback, since peers contact outside hosts by default, and a
home folder for each run of a system."""

import argparse
import atexit
import fcntl
import json
import os
import shutil
import socket
import struct
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

BENCH = Path(__file__).absolute().parent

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


def measure_one(
    description: str | None,
    systems: Iterable[str],
    measure: Callable[[str, float], Mapping[str, float | str]],
) -> None:
    """The body of a script that calls `measure` with a system's name and the share of the work."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("system", choices=list(systems))
    parser.add_argument("--data", default="/var/tmp", help="a folder on the disk to measure")
    parser.add_argument("--quick", action="store_true", help="a hundredth of each workload")
    flags = parser.parse_args()
    isolate()

    # The name is short, since Ray's sockets are deep inside and their paths are limited.
    home = tempfile.mkdtemp(prefix="", dir=os.path.abspath(flags.data))
    atexit.register(shutil.rmtree, home)  # joblib's backends keep their processes until then.
    os.environ["HOME"] = os.environ["TMPDIR"] = home
    for variable, folder in ("PATH", Path(sys.executable).parent), ("PYTHONPATH", BENCH):
        os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.getenv(variable)]))
    figures = measure(flags.system, 0.01 if flags.quick else 1)
    print(json.dumps({f"{flags.system}_{key}": value for key, value in figures.items()}))
