"""What a worker is told, whatever it runs."""

from __future__ import annotations

import dataclasses
import os
import socket
from collections.abc import Mapping

from towline._base import limits
from towline.errors import InvalidArgumentError

_MAX_SLOTS = 16384
_MAX_ADOPTION_GRACE_SECONDS = 3600

# Of the machine's own PID namespace.
_MACHINE_INODE = 0xEFFFFFFC


def _container_mark() -> str:
    """Containers on the host's network share its name, and their processes' numbers repeat."""
    try:
        inode = os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return ""
    return "" if inode == _MACHINE_INODE else f"-c{inode & 0xFFFFFFF}"


def default_name() -> str:
    return f"{socket.gethostname()}{_container_mark()}-{os.getpid()}"


def check_name(what: str, name: str) -> None:
    if not (name.isprintable() and 0 < len(name.encode()) <= limits.MAX_NAME_BYTES):
        raise InvalidArgumentError(
            f"{what} {name[:80]!r} must be 1 to {limits.MAX_NAME_BYTES} bytes of printable text"
        )


@dataclasses.dataclass(frozen=True)
class WorkerOptions:
    """The fields are the arguments of `Worker`, with the defaults filled in."""

    name: str
    slots: int = 1
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)
    resources: Mapping[str, int] = dataclasses.field(default_factory=dict)
    drain_grace: float | None = None
    adoption_grace: float = 10.0

    def __post_init__(self) -> None:
        check_name("the worker name", self.name)
        for name in (*self.labels, *self.resources):
            check_name("the label or resource", name)
        if not 0 < self.slots <= _MAX_SLOTS:
            raise InvalidArgumentError(f"a worker has 1 to {_MAX_SLOTS} slots, not {self.slots}")
        if not all(0 <= units < 1 << 32 for units in self.resources.values()):
            raise InvalidArgumentError("a worker has 0 to 4294967295 units of a resource")
        if not 0 < self.adoption_grace <= _MAX_ADOPTION_GRACE_SECONDS:
            raise InvalidArgumentError("the adoption grace must be over 0, and at most an hour")
