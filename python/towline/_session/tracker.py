"""Submits tasks and fetches their results, a batch at a time."""

from __future__ import annotations

import abc
import collections
import dataclasses
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from towline._base.limits import MAX_TASKS_PER_CALL
from towline._base.outcome import Reach
from towline._base.values import random_id
from towline._base.waiting import NEVER, Signal
from towline._session.backend import Backend
from towline._session.batch import Input
from towline._session.feed import Chunk, Feed
from towline._session.lane import UNNAMED, Lane, Naming
from towline._session.recipe import Recipe
from towline.errors import ClosedError, InternalError, TowlineError
from towline.results import Ending
from towline.v1 import coordinator_pb2 as pb

# In place of a place: the result is of another client's task, or of a later generation.
_FOREIGN = -1

# A coordinator has room for only so many open calls. With this many lists of tasks, a tracker joins
# the shorter half of them.
_MAX_LISTS = 32


class Delivery(NamedTuple):
    """Some tasks, by their places, with a result each, or else the error that they share: they
    were refused, or the coordinator was lost."""

    places: Sequence[int]
    indices: Sequence[int] = ()
    results: Sequence[Ending] = ()
    error: TowlineError | None = None
    group_id: int = 0
    has_blobs: bool = False  # Some outputs are blobs.


@dataclasses.dataclass
class _Watch:
    group_id: int
    places: dict[int, int] = dataclasses.field(default_factory=dict)  # By index.
    horizon: int = 0  # No result from this index on has come yet.
    # The further places of tasks that were submitted more than once, by index.
    repeats: dict[int, list[int]] = dataclasses.field(default_factory=dict)

    def add(self, index: int, place: int) -> bool:
        """Returns whether the index is new."""
        if is_new := index not in self.places:
            self.places[index] = place
        else:
            self.repeats.setdefault(index, []).append(place)
        return is_new

    def tasks(self) -> list[tuple[int, int]]:
        """Each index and place."""
        repeats = [(index, place) for index, places in self.repeats.items() for place in places]
        return [*self.places.items(), *repeats]


class Tracker(abc.ABC):
    """Gives each task that is pushed a *place*, counting from 0, and delivers its result once.

    With no `lane` the tasks are in an anonymous group of their own, and if that is lost, later ones
    go into a new one. With `ordered`, results come in the order of their places. Methods that are
    not coroutines take the backend's lock, or have it already if they are callbacks.
    """

    holds_results = False  # It gives each task of an anonymous group a Hold.

    def __init__(
        self,
        backend: Backend,
        lane: Lane | None = None,
        *,
        ordered: bool = False,
        with_execution: bool = False,
    ) -> None:
        self.backend = backend
        self.lock = backend.lock
        self.lane = lane or Lane(backend, None, self.holds_results)
        self.closed = False
        self._ordered = ordered
        self._with_execution = with_execution
        self._next_place = 0
        self._indices: dict[int, int] = {}  # By place, from acceptance to delivery.
        self._watches: dict[Feed, _Watch] = {}
        self._follower: Feed | None = None
        self._latest_list: Feed | None = None  # Of tasks that the follower has passed.
        self._next_listed = 0  # The first place that no ordered list has asked for.
        with self.lock:
            backend.check_open()
            backend.finalizers[self] = self.close

    @abc.abstractmethod
    def _deliver(self, delivery: Delivery, chunk: Chunk | None) -> None:
        """Must consume the chunk, sooner or later."""

    def push(self, recipe: Recipe, payloads: Sequence[Input], naming: Naming = UNNAMED) -> range:
        """Adds tasks without waiting, and returns their places.

        Payloads come from Backend.prepare, and Backend.room bounds what is unaccepted. Nothing is
        delivered while the caller holds `lock`.
        """
        with self.lock:
            self.backend.check_open()
            if self.closed:
                raise ClosedError("the stream of tasks is closed")
            if error := self.lane.broken:
                self._end_watches(error)
                self.lane = Lane(self.backend, None, self.holds_results)
            places = range(self._next_place, self._next_place + len(payloads))
            self._next_place = places.stop
            self.lane.add(self, places.start, recipe, payloads, naming)
            return places

    async def cancel(
        self, places: Collection[int], *, only_unstarted: bool = False, deadline: float = NEVER
    ) -> int:
        """Returns how many tasks this call cancelled. Their results say so, as any other's."""
        wanted = set(places)
        await self.backend.wait(
            lambda: wanted.isdisjoint(self.lane.unanswered(self)),
            self.backend.answered,
            deadline,
            "a task to be accepted",
        )
        with self.lock:
            indices = [self._indices[place] for place in places if place in self._indices]
            group_id = self.lane.group_id
        cancelled = 0
        for start in range(0, len(indices), MAX_TASKS_PER_CALL):
            call = _cancellation(group_id, indices[start : start + MAX_TASKS_PER_CALL])
            call.cancel.only_unstarted = only_unstarted
            call.cancel.request_id = random_id()
            cancelled += (await self.backend.invoke(call, deadline)).cancel.cancelled
        return cancelled

    def withdraw(self, places: Collection[int]) -> Reach:
        """Takes back those tasks that are unsent. Returns how far the furthest has got."""
        with self.lock:
            withdrawn = self.lane.withdraw(self, sorted(places))
            self._fail(withdrawn, ClosedError("the task was withdrawn before it was sent"))
            return Reach.UNSENT if len(withdrawn) == len(places) else Reach.SENT

    def discard(self, place: int) -> None:
        """Cancels an accepted task, without waiting."""
        with self.lock:
            if place in self._indices:
                self.backend.post(_cancellation(self.lane.group_id, [self._indices[place]]))

    def close(self) -> None:
        """Delivers ClosedError for what is pending. An anonymous group is released."""
        with self.lock:
            self.closed = True
            self.backend.finalizers.pop(self, None)
            error = ClosedError("the client was closed")
            self.lane.close(error)
            self._end_watches(error)
            self._fail(sorted(self._indices), error)

    def on_accepted(self, places: Sequence[int], group_id: int, indices: Sequence[int]) -> None:
        if self.closed:
            self.on_refused(places, ClosedError("the client was closed"))
            return
        self._indices.update(zip(places, indices, strict=True))
        if self._ordered and not self.lane.anonymous:
            self._list_next()
        elif places:
            self._follow(group_id, places, indices)

    def on_refused(self, places: Sequence[int], error: TowlineError) -> None:
        self._fail(places, error)
        if self.lane.broken:
            self._end_watches(error)

    def _follow(self, group_id: int, places: Sequence[int], indices: Sequence[int]) -> None:
        follower = self._follower
        # The follower of an earlier group of this name ends by itself, since that group is gone.
        if follower not in self._watches or self._watches[follower].group_id != group_id:
            first = 0 if self.lane.anonymous else indices[0]
            follower = self._follower = self._open(
                _Watch(group_id, horizon=first), follow=True, first_index=first
            )
        follower.input_bytes = self.lane.input_bytes
        watch = self._watches[follower]
        if self.lane.anonymous:
            watch.places.update(zip(indices, places, strict=True))
            return
        # Tasks that the group had before may be behind the follower, and are asked for by name.
        for place, index in zip(places, indices, strict=True):
            if index >= watch.horizon and index not in watch.places:
                watch.places[index] = place
            else:
                self._ask_for(group_id, index, place)

    def _ask_for(self, group_id: int, index: int, place: int) -> None:
        """Adds a task to the list that is still unsent, or else begins another."""
        feed = self._latest_list
        if feed in self._watches and not feed.transmissions:
            watch = self._watches[feed]
            if watch.group_id == group_id and len(watch.places) < MAX_TASKS_PER_CALL:
                if watch.add(index, place):
                    feed.request.indices.append(index)
                return
        watch = _Watch(group_id, {index: place})
        self._take_over_lists(watch)
        self._latest_list = self._open(watch, indices=watch.places)

    def _take_over_lists(self, watch: _Watch) -> None:
        lists = [
            feed
            for feed, other in self._watches.items()
            if not feed.request.follow and other.group_id == watch.group_id
        ]
        if len(lists) < _MAX_LISTS:
            return
        lists.sort(key=lambda feed: len(self._watches[feed].places))
        for feed in lists[: _MAX_LISTS // 2]:
            if len(watch.places) + len(self._watches[feed].places) <= MAX_TASKS_PER_CALL:
                self.backend.session.abandon(feed)
                for index, place in self._watches.pop(feed).tasks():
                    watch.add(index, place)

    def _list_next(self) -> None:
        """In a group that others add to, asks for the next stretch of this tracker's own tasks."""
        if self._watches or self._is_backed_up():
            return
        listed: dict[int, int] = {}
        answered_until = next(self.lane.unanswered(self), self._next_place)
        while len(listed) < MAX_TASKS_PER_CALL and self._next_listed < answered_until:
            index = self._indices.get(self._next_listed)
            if index in listed:
                break
            if index is not None:
                listed[index] = self._next_listed
            self._next_listed += 1
        if listed:
            self._open(_Watch(self.lane.group_id, listed), indices=listed)

    def _is_backed_up(self) -> bool:
        return False

    def _open(
        self, watch: _Watch, follow: bool = False, first_index: int = 0, indices: Iterable[int] = ()
    ) -> Feed:
        request = pb.WaitAllRequest(
            order=pb.ORDER_INDEX if self._ordered else pb.ORDER_COMPLETION,
            follow=follow,
            first_index=first_index,
            indices=indices,
            with_execution=self._with_execution,
        )
        request.group.id = watch.group_id
        feed = Feed(self.backend.session, request, self._on_chunk, self._on_feed_error)
        self._watches[feed] = watch
        self.backend.open(feed)
        return feed

    def _on_chunk(self, chunk: Chunk) -> None:
        feed = chunk.feed
        watch = self._watches[feed]
        indices, results = chunk.indices, chunk.results
        watch.horizon = max(watch.horizon, max(indices, default=-1) + 1)
        places = list(map(watch.places.pop, indices, itertools.repeat(_FOREIGN)))
        if _FOREIGN in places:
            own = [place != _FOREIGN for place in places]
            places = list(itertools.compress(places, own))
            indices = list(itertools.compress(indices, own))
            results = list(itertools.compress(results, own))
        if watch.repeats:
            for index, result in list(zip(indices, results, strict=True)):
                for place in watch.repeats.pop(index, ()):
                    places.append(place)
                    indices.append(index)
                    results.append(result)
        for place in places:
            del self._indices[place]
        if places:
            delivery = Delivery(places, indices, results, None, watch.group_id, chunk.has_blobs)
            self._deliver(delivery, chunk)
        else:
            chunk.consume()
        if not feed.is_open and feed in self._watches:
            self._end_watch(feed, InternalError("the coordinator left out results"))
            if self._ordered and not self.lane.anonymous:
                self._list_next()

    def _on_feed_error(self, feed: Feed, error: TowlineError) -> None:
        self._end_watch(feed, error)
        self.lane.close(error)

    def _end_watch(self, feed: Feed, error: TowlineError) -> None:
        self.backend.session.abandon(feed)
        if watch := self._watches.pop(feed, None):
            self._fail([place for _, place in watch.tasks()], error)

    def _end_watches(self, error: TowlineError) -> None:
        for feed in list(self._watches):
            self._end_watch(feed, error)

    def _fail(self, places: Sequence[int], error: TowlineError) -> None:
        for place in places:
            self._indices.pop(place, None)
        if places:
            self._deliver(Delivery(places, error=error), None)


class TaskStream(Tracker):
    """A tracker whose deliveries one reader takes, on its own thread or loop.

    recipe = await make_recipe(backend, "resize", {"retries": 2})
    places = stream.push(recipe, await backend.prepare_all(values, deadline))
    delivery = await stream.take()
    """

    def __init__(self, backend: Backend, lane: Lane | None = None, **options: bool) -> None:
        self._deliveries: collections.deque[tuple[Delivery, Chunk | None]] = collections.deque()
        self._in_hand: Chunk | None = None
        self.reach = Reach.UNSENT  # The furthest that any task has got, once it has given up.
        self.changed = Signal()
        super().__init__(backend, lane, **options)

    @property
    def is_ready(self) -> bool:
        """Whether `take` has a delivery at hand."""
        return bool(self._deliveries)

    async def take(self, deadline: float = NEVER) -> Delivery:
        """Waits for the next delivery. Raises ClosedError after the last, once closed.

        The coordinator may forget the previous one now, so fetch its blobs first.
        """
        with self.lock:
            if self._in_hand:
                self._in_hand.consume()
                self._in_hand = None
            if self._ordered and not self.lane.anonymous and not self.closed:
                self._list_next()
        return await self.backend.wait(self._pop, self.changed, deadline, "a result", parks=True)

    def close(self) -> None:
        super().close()
        self.changed.notify()

    def give_up(self) -> None:
        """Closes, and sends no more tasks, whatever their group."""
        with self.lock:
            self.reach = max(self.reach, self.withdraw(list(self.lane.unanswered(self))))
            self.close()

    def on_accepted(self, places: Sequence[int], group_id: int, indices: Sequence[int]) -> None:
        self.reach = Reach.SENT
        super().on_accepted(places, group_id, indices)

    def on_refused(self, places: Sequence[int], error: TowlineError) -> None:
        self.reach = max(self.reach, self.lane.reach)
        super().on_refused(places, error)

    def _pop(self) -> Delivery | None:
        if self._deliveries:
            delivery, self._in_hand = self._deliveries.popleft()
            return delivery
        if self.closed:
            raise ClosedError("the stream of tasks is closed")
        return None

    def _deliver(self, delivery: Delivery, chunk: Chunk | None) -> None:
        self._deliveries.append((delivery, chunk))
        self.changed.notify()

    def _is_backed_up(self) -> bool:
        return bool(self._deliveries)


def _cancellation(group_id: int, indices: Sequence[int]) -> pb.Call:
    call = pb.Call(cancel=pb.CancelRequest(indices=indices))
    call.cancel.group.id = group_id
    return call
