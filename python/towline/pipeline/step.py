"""The logic of a module: a function from inputs to an optional output."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, cast

from towline.codec import Packet, Payload, V, from_packet, to_packet


class _End(enum.Enum):
    END = enum.auto()


# What a step returns to shut its module down. This is how a module without inputs ends.
END = _End.END


class Inputs:
    """The packets of one pass: one or none from each input, by its place or its name.

    They may be shared with other modules, so do not change them.
    """

    __slots__ = ("_places", "payloads")

    def __init__(self, places: Mapping[str, int], payloads: Sequence[Payload | None]) -> None:
        self._places = places
        self.payloads = payloads

    def __len__(self) -> int:
        return len(self.payloads)

    def __contains__(self, key: int | str) -> bool:
        """Whether this pass has a packet from that input."""
        return self._payload(key) is not None

    def __getitem__(self, key: int | str) -> Packet | None:
        payload = self._payload(key)
        return None if payload is None else to_packet(payload)

    def value(self, key: int | str = 0, kind: type[V] | None = None) -> V:
        """Reads a packet, as bytes by default. Raises LookupError if this pass has none."""
        payload = self._payload(key)
        if payload is None:
            raise LookupError(f"this pass has no packet from input {key!r}")
        if kind in (None, bytes) and isinstance(payload, bytes):
            return cast(V, payload)
        return cast(V, from_packet(to_packet(payload), kind or bytes))

    def _payload(self, key: int | str) -> Payload | None:
        return self.payloads[self._places[key] if isinstance(key, str) else key]


@dataclasses.dataclass(frozen=True)
class NoOutput:
    """Why a pass gave no output. `error` is None if it was skipped."""

    reason: Literal["skipped", "failed"]
    error: BaseException | None
    inputs: Inputs


# One pass, on the thread that spins the module. It returns a value that has a codec, None to skip,
# END, or a concurrent.futures.Future of one of these. An exception fails the pass, and only that.
Step = Callable[[Inputs], object]
