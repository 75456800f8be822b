"""A module's inputs: what it has taken from them, and which of that makes the next pass."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

from towline._base.waiting import NEVER, block
from towline.codec import Payload
from towline.errors import InternalError, TaskError
from towline.pipeline.join import JoinPolicy
from towline.pipeline.step import Inputs
from towline.queues.store import Item, Reader, Store, Supply

Acks = list[tuple[Reader, int]]


class _Input:
    """A Front."""

    def __init__(self, intake: Intake, name: str, reader: Reader) -> None:
        self.name = name
        self.reader = reader
        self.items: collections.deque[Item[Any]] = collections.deque()
        self.supply: Supply | None = None  # Why there are no items, if it is known.
        self.taken: Payload | None = None
        self._intake = intake

    @property
    def item(self) -> Item[Any] | None:
        items = self.items
        return items[0] if items and items[0].failure is None else None

    @property
    def ended(self) -> bool:
        return not self.items and self.supply is not None

    def take(self) -> None:
        self.taken = self.pop().payload

    def drop(self) -> None:
        self.pop()
        self._intake.dropped += 1

    def pop(self) -> Item[Any]:
        item = self.items.popleft()
        self._intake.acks.append((self.reader, item.number))
        self._intake.is_cautious |= item.suspect
        return item

    def refill(self, max_items: int) -> None:
        # One that holds items would be told at once, again and again, that the queue is closed.
        if self.supply is Supply.ENDED or (self.supply and not self._intake.is_settled):
            return
        found = self.reader.poll(max_items, NEVER)
        if found is Supply.CLOSED and self._intake.is_settled:
            # That answer is older than the acknowledgements, and nothing else will wake the module.
            found = self.reader.poll(max_items, NEVER)
        if isinstance(found, list):
            if self.reader.store.home:
                block(self.reader.download(found))
            self.items += found
            self.supply = None
        elif found:
            self.supply = found


class Intake:
    """For the thread that spins the module.

    Attributes:
        acks: What was taken or dropped, for the module to take away.
        is_settled: The module says that all of that is acknowledged.
        is_cautious: A suspect item is in a pass, so no more are got until the module is settled.
    """

    def __init__(self, name: str, stores: Mapping[str, Store], join: JoinPolicy) -> None:
        self._inputs = [_Input(self, key, s.new_reader(name, None)) for key, s in stores.items()]
        self._places = {key: place for place, key in enumerate(stores)}
        self._join = join
        self.readers = [source.reader for source in self._inputs]
        self.acks: Acks = []
        self.dropped = 0
        self.is_settled = True
        self.is_cautious = False

    @property
    def has_ended(self) -> bool:
        return all(source.supply is Supply.ENDED for source in self._inputs)

    def next_pass(self, max_items: int) -> tuple[Inputs, Exception | None] | None:
        """The inputs of a pass, and the error that fails it already, or None if none is ready."""
        self.is_cautious &= not self.is_settled
        if self.is_cautious:
            return None
        inputs = self._inputs
        has_item = False
        for source in inputs:
            if not source.items:
                source.refill(max_items)
            if source.items:
                has_item = True
                # Items that are still unacknowledged would share the blame for a crash.
                if source.items[0].suspect and not self.is_settled:
                    return None
                if (failure := source.items[0].failure) is not None:
                    source.pop()
                    return Inputs(self._places, [None] * len(inputs)), TaskError(failure)
        if not has_item or not self._join.ready(inputs):
            return None
        error = None
        try:
            self._join.take(inputs)
        except Exception as raised:
            error = raised
        payloads = []
        for source in inputs:
            payloads.append(source.taken)
            source.taken = None
        if payloads.count(None) == len(payloads):
            raise InternalError("the join policy was ready, but took nothing") from error
        return Inputs(self._places, payloads), error

    def take_acks(self) -> Acks:
        acks, self.acks = self.acks, []
        return acks

    def rewind(self) -> None:
        """Gives back all that it holds, to get it again."""
        self.acks.clear()
        for source in self._inputs:
            source.items.clear()
            source.supply = None
            source.reader.give_back(None)

    def close(self) -> None:
        for reader in self.readers:
            reader.close()
