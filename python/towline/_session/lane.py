"""Gathers tasks into Submit calls that are safe to repeat."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Protocol, cast

from towline._base import limits
from towline._base.outcome import Reach
from towline._base.packs import add_packets, count_packable, write_pack
from towline._base.values import names_blob, random_id
from towline._session.backend import Backend
from towline._session.batch import Batch, Input, Linked
from towline._session.keeping import Hold, Holds
from towline._session.recipe import Recipe
from towline.codec import Packet, Prepared
from towline.errors import (
    ClosedError,
    InternalError,
    NotFoundError,
    OutOfRangeError,
    TowlineError,
    fresh,
)
from towline.v1 import coordinator_pb2 as pb
from towline.v1.group_pb2 import GroupRef


class Listener(Protocol):
    """Hears the answers to its tasks, with the lock held. It numbers them by their *places*."""

    def on_accepted(self, places: Sequence[int], group_id: int, indices: Sequence[int]) -> None: ...

    def on_refused(self, places: Sequence[int], error: TowlineError) -> None: ...


@dataclasses.dataclass(frozen=True)
class Naming:
    """How the tasks of one call find those that their group already has, and whether it is the
    last call."""

    keys: Sequence[bytes] | None = None
    first_index: int | None = None
    seal: bool = False


UNNAMED = Naming()


class _Submit(Batch):
    def __init__(self, lane: Lane, listener: Listener, recipe: Recipe, first_place: int) -> None:
        message = pb.Call()
        self.request = message.submit
        self.request.MergeFromString(recipe.header)
        super().__init__(lane.backend, message)
        self.lane = lane
        self.listener = listener
        self.recipe = recipe
        self.first_place = first_place
        self._remaining: list[int] | None = None  # Its places, once a task has been removed.

    @property
    def places(self) -> Sequence[int]:
        if self._remaining is not None:
            return self._remaining
        return range(self.first_place, self.first_place + len(self.payloads))

    def remove(self, places: Sequence[int]) -> list[int]:
        """Takes out those of `places`, which ascend, that it has. Returns them."""
        own, request = self.places, self.request
        if not (own and places):
            return []
        near = places[bisect.bisect_left(places, own[0]) : bisect.bisect_right(places, own[-1])]
        found = [place for place in near if own[bisect.bisect_left(own, place)] == place]
        # The tasks that stay would not get the indices that their caller has chosen.
        is_numbered = request.HasField("first_index") and not self.lane.anonymous
        if not found or (is_numbered and len(found) < len(own)):
            return []
        self.exclusive = True
        remaining = self._remaining = self._remaining or list(own)
        for place in reversed(found):
            position = bisect.bisect_left(remaining, place)
            del remaining[position], self.payloads[position]
            if request.keys:
                del request.keys[position]
            if self.recipe.pins > 1:
                del request.workers[position]
        return found

    def refuse(self, error: TowlineError) -> None:
        self.lane.settle(self)
        self.listener.on_refused(self.places, self.explain(fresh(error)))

    def on_send(self) -> int:
        # A repeat must not make a new group where the one that it may have reached is gone.
        if self.transmissions and self.lane.group_id and not self.lane.anonymous:
            self.request.group.id = self.lane.group_id
        return super().on_send()

    def write(self, call: pb.Call) -> None:
        super().write(call)
        payloads = cast("list[Prepared]", self.payloads)
        if Linked in map(type, payloads):
            payloads = self._write_links(call.submit)
        if count := count_packable(payloads):
            write_pack(call.submit.packed_inputs, cast("list[bytes]", payloads[:count]))
        if count < len(payloads):
            add_packets(call.submit.inputs.add, payloads[count:])

    def _write_links(self, request: pb.SubmitRequest) -> list[Prepared]:
        """Only now, since the numbers of unsent tasks can change. Returns the bare payloads."""
        linked = [task if isinstance(task, Linked) else Linked(task) for task in self.payloads]
        if holds := [hold for task in linked for hold in task.after]:
            request.edges.counts.extend([len(task.after) for task in linked])
            if request.keys:
                request.edges.keys.extend([hold.key for hold in holds])
            else:
                request.edges.indices.extend(
                    cast("list[int]", list(map(self.lane.index_of, holds)))
                )
        request.blobs.extend(lease.blob for lease in {b for task in linked for b in task.blobs})
        return [task.payload for task in linked]

    def orphans(self) -> list[int]:
        """The places of the tasks that depend on one which was refused."""
        return [
            place
            for place, task in zip(self.places, self.payloads, strict=True)
            if isinstance(task, Linked) and None in map(self.lane.index_of, task.after)
        ]

    def on_reply(self, reply: pb.Reply) -> bool:
        receipt = reply.submit
        if not reply.HasField("submit") or len(receipt.indices) != len(self.request.keys):
            self.on_error(InternalError("the coordinator's answer does not match the Submit"))
            return True
        self.lane.settle(self)
        self.lane.group_id = receipt.group_id
        first = receipt.first_index
        self.lane.accepted_until = max(self.lane.accepted_until, first + len(self.payloads))
        self.lane.input_bytes = max(self.lane.input_bytes, self.mean_bytes)
        indices = list(receipt.indices) or range(first, first + len(self.payloads))
        self.listener.on_accepted(self.places, receipt.group_id, indices)
        return True

    def on_error(self, error: TowlineError) -> None:
        self.lane.on_error(self, error)


class Lane:
    """One line of batches into one group. The backend's lock guards it.

    With no `group` it makes an anonymous one, which `close` releases. The children of a task get
    keys that count them, so that another attempt of their parent finds them.

    Attributes:
        common: Fields for each of its requests. With `match_keys_only` no key is refused, so the
            tasks of several calls can share a batch.
    """

    def __init__(self, backend: Backend, group: GroupRef | None, holds_all: bool = False) -> None:
        """With `holds_all` every task of an anonymous group is to get a Hold."""
        self.backend = backend
        self.anonymous = group is None
        self.group = GroupRef(token=random_id()) if group is None else group
        self.group_id = 0  # Once it is known.
        self.accepted_until = 0  # The index after the last task that was accepted.
        self.broken: TowlineError | None = None  # An anonymous group that can take no more.
        self.reach = Reach.REFUSED  # The furthest that any of its ended batches has got.
        self.input_bytes = 0  # The most that the tasks of one batch have had on average.
        self.common = pb.SubmitRequest()
        self._holds_all = holds_all
        self._holds: Holds | None = None
        self._counts_children = self.group.HasField("parent")
        self._children = 0
        self._used = False
        self._unanswered: dict[_Submit, None] = {}  # Oldest first.

    @property
    def is_idle(self) -> bool:
        return not self._unanswered

    @property
    def next_index(self) -> int:
        """In an anonymous group. It is counted from the requests, so that it is right even after a
        signal handler has raised."""
        last = next(reversed(self._unanswered), None)
        return max(
            self.accepted_until, last.request.first_index + len(last.payloads) if last else 0
        )

    @property
    def holds(self) -> Holds:
        """Of an anonymous group that is not broken."""
        self._holds = self._holds or Holds(self.backend.session, self.group)
        return self._holds

    def index_of(self, hold: Hold) -> int | None:
        """As things stand. None if the task was refused, or is of another lane."""
        if hold.holds is not self._holds:
            return None
        if hold.index is not None:
            return hold.index
        for batch in reversed(self._unanswered):
            places = batch.places
            position = bisect.bisect_left(places, hold.place)
            if position < len(places) and places[position] == hold.place:
                return batch.request.first_index + position
        return None

    def unanswered(self, listener: Listener) -> Iterator[int]:
        """The places of a listener's tasks that are neither accepted nor refused, ascending."""
        for batch in self._unanswered:
            if batch.listener is listener:
                yield from batch.places

    def growing(self, listener: Listener, recipe: Recipe) -> _Submit | None:
        """The newest batch, if more such tasks can go into it."""
        batch = next(reversed(self._unanswered), None)
        suits = batch and batch.listener is listener and batch.recipe == recipe and batch.may_grow()
        return batch if suits else None

    def add(
        self,
        listener: Listener,
        first_place: int,
        recipe: Recipe,
        payloads: Sequence[Input],
        naming: Naming = UNNAMED,
    ) -> None:
        """Adds tasks, to the newest batch as far as they suit it. No `payloads` make one batch."""
        # Tasks that could be refused for their own sake must not take other calls' with them.
        has_blobs = Packet in map(type, payloads) and any(
            isinstance(payload, Packet) and names_blob(payload) for payload in payloads
        )
        may_clash = naming is not UNNAMED and not self.common.match_keys_only
        exclusive = may_clash or recipe.pins > 1 or has_blobs
        keys = naming.keys
        # Pinned tasks can have no keys, so another attempt makes its calls on instances anew.
        if self._counts_children and naming.first_index is None and not (keys or recipe.pins):
            keys = [b"\0%d" % n for n in range(self._children, self._children + len(payloads))]
            self._children += len(payloads)
        max_bytes = math.inf if recipe.pins > 1 else limits.BATCH_BYTES
        start = 0
        while True:
            if exclusive or not (batch := self.growing(listener, recipe)):
                batch = _Submit(self, listener, recipe, first_place + start)
                batch.exclusive = exclusive
                index = None if naming.first_index is None else naming.first_index + start
                self._address(batch.request, index, keyed=bool(keys))
            end = batch.fill(payloads, start, max_bytes)
            if keys:
                batch.request.keys.extend(keys[start:end])
                batch.charge(sum(map(len, keys[start:end])))
            if naming.seal and end == len(payloads):
                batch.request.seal = True
            try:
                self._send(batch)
            except BaseException:  # From a signal handler. Later batches would wait for this one.
                if not batch.transmissions:
                    self.backend.session.abandon(batch)
                    self._send(batch)
                raise
            if end == len(payloads):
                return
            start = end

    def withdraw(self, listener: Listener, places: Sequence[int]) -> list[int]:
        """Takes out those of a listener's tasks that are unsent, and returns their places.

        `places` must ascend. The listener hears no more of those tasks.
        """
        unsent = itertools.takewhile(lambda b: b.reach is Reach.UNSENT, reversed(self._unanswered))
        withdrawn: list[int] = []
        for batch in list(unsent)[::-1]:
            if self.anonymous:
                batch.request.first_index -= len(withdrawn)
            if batch.listener is listener and (removed := batch.remove(places)):
                withdrawn += removed
                if not batch.payloads:
                    self.backend.session.abandon(batch)
                    self.settle(batch)
        return withdrawn

    def give_up(self, error: TowlineError) -> None:
        """Refuses every unanswered batch, so that none is sent any more."""
        for batch in list(self._unanswered):
            self.backend.session.abandon(batch)
            batch.refuse(error)

    def close(self, error: TowlineError) -> None:
        """Ends an anonymous group: refuses what is unanswered, and releases the rest."""
        if not self.anonymous or self.broken:
            return
        self.broken = error
        self.give_up(error)
        if self._holds:
            self._holds.close()
        if self._used or self.group_id:
            self.backend.session.post(pb.Call(release=pb.ReleaseRequest(group=self.group)))

    def settle(self, batch: _Submit) -> None:
        del self._unanswered[batch]
        self.reach = max(self.reach, batch.reach)
        batch.settle()

    def on_error(self, batch: _Submit, error: TowlineError) -> None:
        if self.anonymous:
            if isinstance(error, OutOfRangeError):
                if batch is not next(iter(self._unanswered)):
                    self.backend.open(batch)  # It is behind a refusal that is still on its way.
                    return
                self.close(NotFoundError("the coordinator has lost the tasks' anonymous group"))
                return
            if isinstance(error, ClosedError) or error is self.backend.session.outage:
                self.close(error)  # Nobody knows whether the batch was accepted.
                return
            self._close_gap(batch, error)
        else:
            batch.refuse(error)

    def _send(self, batch: _Submit) -> None:
        if batch.is_open:
            self.backend.session.flush()
        else:
            self._unanswered[batch] = None
            self.backend.open(batch)

    def _address(self, request: pb.SubmitRequest, first_index: int | None, keyed: bool) -> None:
        self._used = True
        request.MergeFrom(self.common)
        request.group.CopyFrom(self.group)
        if self.anonymous:
            request.first_index = self.next_index
            request.hold |= self._holds_all
            request.group_options.keep.FromSeconds(self.backend.orphan_seconds)
        elif first_index is not None:
            request.first_index = first_index
        elif not keyed:
            request.request_id = random_id()

    def _close_gap(self, refused: _Submit, error: TowlineError) -> None:
        """The batches after a refused one would leave a gap, so they go again, renumbered, and
        without the tasks that depend on it."""
        batches = list(self._unanswered)
        later = batches[batches.index(refused) + 1 :]
        for batch in later:
            self.backend.session.abandon(batch)
        gap = len(refused.payloads)
        refused.refuse(error)
        for batch in later:
            batch.request.first_index -= gap
            while orphans := batch.remove(batch.orphans()):
                gap += len(orphans)
                batch.listener.on_refused(orphans, fresh(error, "a dependency was refused"))
            self.backend.open(batch)
