"""Calls that gather packets until they are sent."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from towline._base import limits
from towline._base.values import size_of
from towline._session.backend import Backend
from towline._session.keeping import Hold
from towline._session.session import Call
from towline.codec import Lease, Packet, Prepared
from towline.v1 import coordinator_pb2 as pb

# What a batch and each of its packets take in memory beside their data.
_BATCH_OVERHEAD_BYTES = 2 * limits.KIB
_PACKET_OVERHEAD_BYTES = 128


# What each dependency or further blob of a task counts. A batch has well under the limit of blobs.
_LINK_BYTES = 256


@dataclasses.dataclass(frozen=True, slots=True)
class Linked:
    """The input of a task that depends on others of its lane, or reads further blobs."""

    payload: Prepared
    after: tuple[Hold, ...] = ()
    blobs: tuple[Lease, ...] = ()
    header_bytes: int = 0  # The coordinator stores the recipe again for each such task.
    foreign: tuple[Hold, ...] = ()  # The dependencies that its recipe names, in place of `after`.

    def ByteSize(self) -> int:
        links = len(self.after) + len(self.blobs)
        return (
            size_of(self.payload) + links * _LINK_BYTES + (self.header_bytes if self.after else 0)
        )


Input = Prepared | Linked
T = TypeVar("T")


def copy_of(payload: T) -> T:
    """The caller may change a packet of its own."""
    return copy.deepcopy(payload) if isinstance(payload, Packet) else payload


class Batch(Call):
    """It counts as unaccepted until `settle`. A subclass's `write` adds `payloads` to the call."""

    is_batch = True

    def __init__(self, backend: Backend, message: pb.Call) -> None:
        super().__init__(message)
        self.backend = backend
        self.payloads: list[Input] = []
        self.exclusive = False  # No later call may add to it.
        self._load_bytes = 0
        self._memory_bytes = _BATCH_OVERHEAD_BYTES + message.ByteSize()
        backend.unaccepted_bytes += self._memory_bytes

    def is_growing(self) -> bool:
        return not self.exclusive and self._load_bytes < limits.BATCH_BYTES

    def may_grow(self) -> bool:
        return self.is_growing() and self.backend.session.may_amend(self)

    def fill(self, payloads: Sequence[Input], start: int, max_bytes: float) -> int:
        """Adds payloads from `start` until the batch is full. Returns where it stopped."""
        load, end, item_bytes = self._load_bytes, start, limits.BATCH_ITEM_BYTES
        added: list[Input] = []
        while end < len(payloads) and load < max_bytes:
            payload = payloads[end]
            if isinstance(payload, bytes):
                load += len(payload) + item_bytes
            else:
                payload = copy_of(payload)
                load += payload.ByteSize() + item_bytes
            added.append(payload)
            end += 1
        self.payloads += added
        self.charge(load - self._load_bytes, len(added) * (item_bytes - _PACKET_OVERHEAD_BYTES))
        return end

    def charge(self, load_bytes: int, slack_bytes: int = 0) -> None:
        """Counts towards the batch's size, and but for the slack towards the client's memory."""
        self._load_bytes += load_bytes
        self._memory_bytes += load_bytes - slack_bytes
        self.backend.unaccepted_bytes += load_bytes - slack_bytes

    @property
    def mean_bytes(self) -> int:
        return self._load_bytes // max(len(self.payloads), 1) - limits.BATCH_ITEM_BYTES

    def on_send(self) -> int:
        return max(self._load_bytes, self._memory_bytes)

    def settle(self) -> None:
        self.backend.unaccepted_bytes -= self._memory_bytes
        self._memory_bytes = 0
        self.backend.answered.notify()
