"""An anonymous group that is made before its first task, and is not replaced if it is lost."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Sequence

from towline._base.interrupts import Uninterrupted
from towline._base.limits import BATCH_BYTES
from towline._base.waiting import Signal, block
from towline._session.backend import Backend
from towline._session.feed import Chunk
from towline._session.recipe import Recipe
from towline._session.settler import Chore, Owner, Settler
from towline._session.tracker import Delivery
from towline.codec import Payload
from towline.errors import TowlineError
from towline.v1 import coordinator_pb2 as pb


class FixedGroup(Settler):
    """A task's place is its index. Thread-safe, and its methods block.

    Attributes:
        refusal: Makes the error of `add`, once no more tasks are taken.
    """

    def __init__(
        self, backend: Backend, handler: str, keep_seconds: float, later: Callable[[Chore], None]
    ) -> None:
        self.refusal: Callable[[], Exception] | None = None
        super().__init__(backend, None, Signal(), later)
        create = pb.SubmitRequest(group=self.lane.group, handler=handler)
        create.group_options.keep.FromSeconds(int(keep_seconds))
        self.id = self.lane.group_id = block(backend.invoke(pb.Call(submit=create))).submit.group_id
        with self.lock:
            self._follow(self.id, (), ())

    @abc.abstractmethod
    def lose(self, error: TowlineError) -> None:
        """The group is gone or closed, or has refused a task. It must `refuse`, and not block."""

    def next_index(self) -> int:
        with self.lock:
            return self.lane.next_index

    def add(self, recipe: Recipe, payloads: list[Payload], owner: Owner) -> range:
        """Submits tasks, and returns their indices."""
        if self.backend.is_full and not self.refusal:
            with contextlib.suppress(TowlineError):  # Then `refusal` says more.
                block(self.backend.room())
        with self.lock, Uninterrupted():
            if self.refusal:
                raise self.refusal()
            self._next_place = self.lane.next_index
            indices = self.push(recipe, payloads) if payloads else range(0)
            self.owners.update(dict.fromkeys(indices, owner))
            return indices

    def add_one(self, recipe: Recipe, payload: Payload, owner: Owner) -> int:
        """As `add`, but quicker when a batch is waiting to be sent, as in a loop of `submit`."""
        with self.lock:
            batch = self.lane.growing(self, recipe)
            if batch and isinstance(payload, bytes) and not self.refusal:
                index = batch.first_place + len(batch.payloads)
                batch.fill([payload], 0, BATCH_BYTES)
                self.owners[index] = owner
                if not batch.is_growing():
                    self.backend.session.flush()
                return index
        return self.add(recipe, [payload], owner).start

    def refuse(self, refusal: Callable[[], Exception]) -> None:
        """Takes no more tasks. The first refusal counts."""
        with self.lock:
            self.refusal = self.refusal or refusal

    def defer(self, chore: Chore) -> None:
        """Has it done after the chores of all tasks that have left `owners`."""
        with self.lock:
            self._later(chore)

    # All results are its own and places are indices, so it saves the tracker's tables of tasks.

    def on_accepted(self, places: Sequence[int], group_id: int, indices: Sequence[int]) -> None:
        pass

    def _on_chunk(self, chunk: Chunk) -> None:
        self._deliver(Delivery(chunk.indices, chunk.indices, chunk.results), chunk)

    def _fail(self, places: Sequence[int], error: TowlineError) -> None:
        self.lose(self.lane.broken or error)
        super()._fail(list(self.owners), error)
