"""A group that keeps its results, and whose tasks have keys: a named one, or a task's children."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from towline._base.limits import MAX_TASKS_PER_CALL
from towline._base.waiting import NEVER, block
from towline._session.backend import Backend
from towline._session.feed import Chunk, Feed
from towline._session.fixed_group import FixedGroup
from towline._session.keeping import Hold
from towline._session.lane import Lane
from towline.errors import ClosedError, TowlineError
from towline.v1 import coordinator_pb2 as pb
from towline.v1 import group_pb2, task_pb2


class KeyedGroup(FixedGroup):
    """No key may be added twice. Call `begin` before adding any.

    One WaitAll follows the results that come from then on. Those of tasks that it has found are
    asked for by their indices, and either may be the first to tell.

    Attributes:
        earlier: The index of the first task that was not there at the beginning.
        reused: How many of its tasks had succeeded when they were added.
    """

    def __init__(
        self, backend: Backend, ref: group_pb2.GroupRef, options: group_pb2.GroupOptions, *more: Any
    ) -> None:
        """The other arguments are those of the base class."""
        self.earlier = self.reused = 0
        self._places: dict[int, int] = {}  # By index, from acceptance to delivery.
        self._unaccepted: dict[int, Hold] = {}  # By place.
        self._unclaimed: set[int] = (
            set()
        )  # The indices of results that had no place when they came.
        self._unlisted: list[int] = []
        self._listing: Feed | None = None
        self._news: Feed | None = None
        super().__init__(Lane(backend, ref), options, *more)
        self.lane.common.match_keys_only = True
        if ref.HasField("name"):  # A name that is released must not make another group.
            self.lane.group = group_pb2.GroupRef(id=self.id)

    @property
    def is_looking(self) -> bool:
        """Whether `reused` may grow without further tasks."""
        with self.lock:
            return not self.lane.is_idle or self._listing is not None

    def begin(self, info: group_pb2.GroupInfo | None) -> None:
        """`info` is None for a new group. Tasks that have failed by then are to run again."""
        request = pb.WaitAllRequest(order=pb.ORDER_COMPLETION, follow=True)
        if info:
            self.earlier = info.first_index + info.counts.total
            self.lane.common.retry_before = info.position
            request.cursor.group_id, request.cursor.position = self.id, info.position
        with self.lock:
            self._news = self._wait_all(request)

    def next_place(self) -> int:
        return self._next_place

    def indices_of(self, places: Iterable[int]) -> list[int]:
        self.await_acceptance()
        with self.lock:
            return [self._indices[place] for place in places if place in self._indices]

    def task_of(self, hold: Hold) -> task_pb2.TaskRef:
        backend, what = self.backend, "a task to be accepted"
        block(
            backend.wait(lambda: hold.place not in self._unaccepted, backend.answered, NEVER, what)
        )
        if self.refusal and hold.index is None:
            raise self.refusal()
        return task_pb2.TaskRef(group_id=self.id, index=hold.index)

    def close(self) -> None:
        """The group's tasks go on."""
        with self.lock:
            self.closed = True
            self.lane.give_up(ClosedError("the client was closed"))
            for feed in filter(None, (self._news, self._listing)):
                self.backend.abandon(feed)
            super().close()

    def on_accepted(self, places: Sequence[int], group_id: int, indices: Sequence[int]) -> None:
        self._indices.update(zip(places, indices, strict=True))
        self._places.update(zip(indices, places, strict=True))
        for place, index in zip(places, indices, strict=True) if self._unaccepted else ():
            if hold := self._unaccepted.pop(place, None):
                hold.begin(index)
        if self.earlier or self._unclaimed:
            earlier, unclaimed = self.earlier, self._unclaimed
            self._unlisted += [index for index in indices if index < earlier or index in unclaimed]
            self._list_found()

    def _begin(self, hold: Hold, place: int, key: bytes) -> None:
        hold.place, hold.key = place, key
        self._unaccepted[place] = hold

    def _wait_all(self, request: pb.WaitAllRequest) -> Feed:
        request.group.id = self.id
        feed = Feed(self.backend.session, request, self._on_chunk, self._on_feed_error)
        self.backend.open(feed)
        return feed

    def _list_found(self) -> None:
        if self._unlisted and not self._listing:
            some = self._unlisted[:MAX_TASKS_PER_CALL]
            del self._unlisted[:MAX_TASKS_PER_CALL]
            self._listing = self._wait_all(pb.WaitAllRequest(indices=some, only_finished=True))

    def _on_chunk(self, chunk: Chunk) -> None:
        found = list(map(self._places.pop, chunk.indices, itertools.repeat(None)))
        ends = chunk.results
        if None in found:
            if chunk.feed is self._news:
                self._unclaimed.update(
                    i for i, p in zip(chunk.indices, found, strict=True) if p is None
                )
            ends = [end for end, place in zip(ends, found, strict=True) if place is not None]
        places = [place for place in found if place is not None]
        for place in places:
            del self._indices[place]
        if chunk.feed is self._listing:
            self.reused += sum(
                isinstance(end, bytes) or not end.HasField("failure") for end in ends
            )
            if not chunk.feed.is_open:
                self._listing = None
                self._list_found()
        self._take_ends(places, ends, chunk)

    def _on_feed_error(self, feed: Feed, error: TowlineError) -> None:
        self._fail((), error)

    def _fail(self, places: Sequence[int], error: TowlineError) -> None:
        self._unaccepted.clear()
        self._places.clear()
        self._listing = None
        super()._fail(places, error)
        self._indices.clear()
        self.backend.answered.notify()
