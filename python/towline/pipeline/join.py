"""Join policies: which packets of a module's inputs make a pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from towline.codec import Packet
from towline.errors import InvalidArgumentError, OutOfRangeError
from towline.options import Seconds, to_duration
from towline.queues import Item


class Front(Protocol):
    """What a policy sees of one input."""

    @property
    def name(self) -> str: ...

    @property
    def item(self) -> Item[Any] | None:
        """The first that has come. It is never a failure."""

    @property
    def ended(self) -> bool:
        """Whether it has no item, and its queue is closed."""

    def take(self) -> None:
        """Adds the item to the pass. At most once for each pass."""

    def drop(self) -> None:
        """Discards the item, and counts it."""


class JoinPolicy(Protocol):
    """It keeps no state, so that a module's successor, given the same items, makes the same passes.
    It is asked only while some input has an item."""

    def ready(self, fronts: Sequence[Front]) -> bool:
        """Whether a pass can be made. It may drop, but not take. It must drop or say yes when every
        input has an item or has ended."""

    def take(self, fronts: Sequence[Front]) -> None:
        """Takes at least one item. If it then raises, the pass fails without calling the step."""


class JoinAny:
    """At most one packet from each input, as soon as any has one."""

    def ready(self, fronts: Sequence[Front]) -> bool:
        return True

    def take(self, fronts: Sequence[Front]) -> None:
        present = [front for front in fronts if front.item]
        # Whatever shared a pass with a suspect would share its blame.
        suspects = [front for front in present if front.item and front.item.suspect]
        for front in suspects[:1] or present:
            front.take()


class JoinZip:
    """One packet from each input. Those left over when an input has ended make failed passes."""

    def ready(self, fronts: Sequence[Front]) -> bool:
        return all(front.item or front.ended for front in fronts)

    def take(self, fronts: Sequence[Front]) -> None:
        ended = [front.name for front in fronts if not front.item]
        for front in fronts:
            if front.item:
                front.take()
        if ended:
            raise OutOfRangeError(f'input "{ended[0]}" has ended, so a packet has no partner')


class JoinByTimestamp:
    """A pass for each packet of the first input, the lead.

    Of every other input, older packets are dropped, an equal one is taken, and a newer one stays,
    which leaves that input out of the pass. Times are equal if they differ by no more than
    `tolerance`. It waits for each input to catch up or end, so the passes do not depend on timing.
    A packet without a timestamp makes a failed pass.
    """

    def __init__(self, tolerance: Seconds = 0) -> None:
        duration = to_duration(tolerance)
        self._tolerance_ns = float("inf") if duration is None else duration.ToNanoseconds()

    def ready(self, fronts: Sequence[Front]) -> bool:
        if any(map(_is_undated, fronts)):
            return True
        lead, *others = fronts
        lead_ns = _time_ns(lead)
        if lead_ns is None and not lead.ended:
            return False
        for front in others:
            while (time_ns := _time_ns(front)) is not None and (
                lead_ns is None or time_ns < lead_ns - self._tolerance_ns
            ):
                front.drop()
        if any(map(_is_undated, others)):  # One has come to the front.
            return True
        return lead_ns is not None and all(front.item or front.ended for front in others)

    def take(self, fronts: Sequence[Front]) -> None:
        for front in fronts:
            if _is_undated(front):
                front.take()
                raise InvalidArgumentError(f'a packet of input "{front.name}" has no timestamp')
        lead_ns = _time_ns(fronts[0]) or 0
        for front in fronts:
            if (time_ns := _time_ns(front)) is not None and time_ns <= lead_ns + self._tolerance_ns:
                front.take()


def _is_undated(front: Front) -> bool:
    return front.item is not None and _time_ns(front) is None


def _time_ns(front: Front) -> int | None:
    packet = front.item.payload if front.item else None
    if not isinstance(packet, Packet) or not packet.HasField("timestamp"):
        return None
    return packet.timestamp.seconds * 1_000_000_000 + packet.timestamp.nanos
