"""Hands the end of each task to its owner: a future of the Client or the Executor, or a map."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Protocol

from towline._base.waiting import Signal
from towline._session.backend import Backend
from towline._session.feed import Chunk
from towline._session.lane import Lane
from towline._session.tracker import Delivery, Tracker
from towline.errors import TowlineError
from towline.results import Ending

# What the connection's thread must not do, since it may block or run the user's code.
Chore = Callable[[], object]


class Owner(Protocol):
    def _settle(self, place: int, end: Ending | TowlineError) -> Chore | None:
        """Called once for each task, with the lock held. Returns any work that is left."""


class Settler(Tracker):
    """The coordinator keeps a result, and its blob, until the owner's chore is done."""

    def __init__(
        self, backend: Backend, lane: Lane | None, settled: Signal, later: Callable[[Chore], None]
    ) -> None:
        """`later` has chores done in order, on another thread. `settled` follows each delivery."""
        self.owners: dict[int, Owner] = {}  # Of the tasks that have not ended, by place.
        self._settled = settled
        self._later = later
        self._backlog = 0  # Deliveries whose chores are not done.
        super().__init__(backend, lane)

    @property
    def is_idle(self) -> bool:
        with self.lock:
            return not self.owners and not self._backlog

    def _deliver(self, delivery: Delivery, chunk: Chunk | None) -> None:
        ends = itertools.repeat(delivery.error) if delivery.error else delivery.results
        take, has_chores = self.owners.pop, False
        for place, end in zip(delivery.places, ends, strict=False):
            # An owner is missing only if a signal handler raised while its task was pushed.
            if (owner := take(place, None)) and (chore := owner._settle(place, end)):
                self._later(chore)
                has_chores = True
        self._backlog += 1
        if has_chores:
            self._later(functools.partial(self._finish, chunk))
        else:
            self._finish(chunk)

    def _finish(self, chunk: Chunk | None) -> None:
        with self.lock:
            self._backlog -= 1
            if chunk:
                chunk.consume()
        self._settled.notify()
