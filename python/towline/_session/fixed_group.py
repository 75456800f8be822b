"""A group that is made before its first task, and is not replaced if it is lost."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, cast

from towline._base.helpers import Helpers
from towline._base.interrupts import Uninterrupted
from towline._base.limits import BATCH_BYTES
from towline._base.waiting import NEVER, Signal, block, deadline_after, until
from towline._session.backend import Backend
from towline._session.batch import Input, Linked
from towline._session.feed import Chunk
from towline._session.keeping import Hold, Holds
from towline._session.lane import UNNAMED, Lane, Naming
from towline._session.recipe import Recipe
from towline._session.settler import Chore, Settler
from towline._session.tracker import Delivery
from towline.codec import Lease, Stored
from towline.errors import TowlineError, fresh
from towline.results import Ending
from towline.v1 import coordinator_pb2 as pb
from towline.v1 import group_pb2, task_pb2

_DOWNLOADS_AT_ONCE = 4

# A file is deleted a moment after its task has ended, and others free room unannounced.
_ROOM_POLL_SECONDS = 0.01


class Orphaned(NamedTuple):
    """The end of a task that never started, since one of `after` has failed."""

    result: task_pb2.Result
    after: tuple[Hold, ...]


# A memoryview is the output of a success, downloaded.
End = Ending | TowlineError | Orphaned | memoryview


class Owner(Protocol):
    def _settle(self, place: int, end: End) -> Chore | None:
        """As for a Settler."""

    def _wants_output(self) -> bool:
        """Whether to download it first, if it is a blob."""


class FixedGroup(Settler):
    """Its tasks are known by their places. Thread-safe, and its methods block.

    Attributes:
        refusal: Makes the error of `add`, once no more tasks are taken.
        holds: Those of an anonymous group.
        lasting: The places of tasks that are no calls, and that only the end of the group cancels.
    """

    def __init__(
        self,
        lane: Lane,
        options: group_pb2.GroupOptions,
        later: Callable[[Chore], None],
        on_loss: Callable[[TowlineError], None],
        downloads: bool,
    ) -> None:
        """Makes the group, unless it is there.

        Args:
            on_loss: Hears that it is gone or has refused a task. It must `refuse`, and not block.
            downloads: Large outputs are fetched aside, so that they hold up no other result.
        """
        self.refusal: Callable[[], Exception] | None = None
        self.holds: Holds | None = None
        self.lasting: set[int] = set()
        self._on_loss = on_loss
        self._downloads = Helpers("towline-download", _DOWNLOADS_AT_ONCE) if downloads else None
        # Of the unfinished tasks that have any: the dependencies, and the size of the input's blob.
        self._extras: dict[int, tuple[tuple[Hold, ...], int]] = {}
        self._input_bytes = 0
        create = pb.SubmitRequest(group=lane.group, group_options=options)
        self.id = lane.group_id = block(lane.backend.invoke(pb.Call(submit=create))).submit.group_id
        self.settled = Signal()
        super().__init__(lane.backend, lane, self.settled, later)

    @abc.abstractmethod
    def next_place(self) -> int: ...

    @abc.abstractmethod
    def indices_of(self, places: Iterable[int]) -> list[int]:
        """Of those tasks that are unfinished. It may wait until they are accepted."""

    @abc.abstractmethod
    def task_of(self, hold: Hold) -> task_pb2.TaskRef:
        """For a call that is made after this returns. It may wait until the task is accepted."""

    @abc.abstractmethod
    def _begin(self, hold: Hold, place: int, key: bytes) -> None: ...

    def calls(self) -> list[int]:
        """The places of the unfinished tasks that are not lasting."""
        with self.lock:
            return [place for place in self.owners if place not in self.lasting]

    def has_calls(self, *, even_dropped: bool = True) -> bool:
        """An owner that `is_dropped` has nobody who could wait for it."""
        with self.lock:
            return any(
                place not in self.lasting
                and (even_dropped or not getattr(owner, "is_dropped", False))
                for place, owner in self.owners.items()
            )

    def await_acceptance(self) -> None:
        what = "tasks to be accepted"
        block(self.backend.wait(lambda: self.lane.is_idle, self.backend.answered, NEVER, what))

    def await_disk(self, size: int) -> None:
        """Waits until another input would leave as much room as the unfinished ones take. Inputs
        that filled the disk would leave none for the outputs that free them."""
        if self._input_bytes and (folder := block(self.backend.blobs.folder())):

            def has_room() -> bool:
                pending = 0 if self.refusal else self._input_bytes
                return not pending or folder.room_bytes() >= size + pending

            while not block(until(has_room, [], deadline_after(_ROOM_POLL_SECONDS))):
                pass

    def add(
        self, recipe: Recipe, payloads: Sequence[Input], owner: Owner, keys: Sequence[bytes] = ()
    ) -> range:
        """Submits tasks, and returns their places. Only a group that has keys takes `keys`."""
        self._await_room()
        with self.lock, Uninterrupted():
            self._check_open()
            return self._add(recipe, payloads, owner, keys)

    def add_last(self, recipe: Recipe, payload: Input, owner: Owner) -> None:
        """As `add`, in spite of a refusal. The task is among the `lasting` ones."""
        with self.lock:
            self.lasting.update(self._add(recipe, [payload], owner, ()))

    def add_held(self, recipe: Recipe, payload: Input, owner: Hold, key: bytes = b"") -> None:
        """As `add`, for a task that others can depend on. Its Hold is its Owner. It is quicker when
        a batch is waiting to be sent, as in a loop of `submit`."""
        with self.lock:
            batch = None if key else self.lane.growing(self, recipe)
            if batch and not self.refusal:
                self._begin(owner, place := batch.first_place + len(batch.payloads), key)
                if not isinstance(payload, bytes):
                    self._note_extras(place, payload)
                batch.fill([payload], 0, BATCH_BYTES)
                self.owners[place] = cast("Owner", owner)
                if not batch.is_growing():
                    self.backend.session.flush()
                return
        self._await_room()
        with self.lock, Uninterrupted():
            self._check_open()
            self._begin(owner, self.next_place(), key)

            # Only a lone task is in a hurry. Others gather while the link's thread wakes.
            link = self.backend.session.link
            writes = len(self.owners) <= len(self.lasting) and link.hold_back()
            try:
                self._add(recipe, [payload], cast("Owner", owner), [key] if key else ())
            finally:
                if writes:
                    link.write_here()
                    self.backend.session.flush()

    def refuse(self, refusal: Callable[[], Exception]) -> None:
        """Takes no more tasks. The first refusal counts."""
        with self.lock:
            self.refusal = self.refusal or refusal

    def defer(self, chore: Chore) -> None:
        """Has it done after the chores of all tasks that have left `owners`."""
        with self.lock:
            self._later(chore)

    def _await_room(self) -> None:
        if self.backend.is_full and not self.refusal:
            with contextlib.suppress(TowlineError):  # Then `refusal` says more.
                block(self.backend.room())

    def _check_open(self) -> None:
        if self.refusal:
            raise self.refusal()

    def _add(
        self, recipe: Recipe, payloads: Sequence[Input], owner: Owner, keys: Sequence[bytes]
    ) -> range:
        self._next_place = self.next_place()
        places = (
            self.push(recipe, payloads, Naming(keys) if keys else UNNAMED) if payloads else range(0)
        )
        self.owners.update(dict.fromkeys(places, owner))
        if {bytes} != set(map(type, payloads)):
            for place, payload in zip(places, payloads, strict=True):
                self._note_extras(place, payload)
        return places

    def _note_extras(self, place: int, task: Input) -> None:
        payload, after = task, cast("tuple[Hold, ...]", ())
        if isinstance(task, Linked):
            payload, after = task.payload, task.after or task.foreign
        size = payload.lease.blob.size_bytes if isinstance(payload, Stored) else 0
        if after or size:
            self._extras[place] = after, size
            self._input_bytes += size

    def _take_ends(self, places: list[int], ends: list[Any], chunk: Chunk) -> None:
        if self._extras or chunk.has_blobs:
            routed = {p: self._route(p, end) for p, end in zip(places, ends, strict=True)}
            places = [place for place in places if routed[place] is not None]
            ends = [routed[place] for place in places]
        self._deliver(Delivery(places, places, ends), chunk)

    def _route(self, place: int, end: Ending) -> End | None:
        """Returns None if the end is to be delivered later."""
        after, size = self._extras.pop(place, ((), 0))
        self._input_bytes -= size
        if isinstance(end, bytes):
            return end
        if end.failure.reason == task_pb2.FAILURE_REASON_DEPENDENCY_FAILED:
            return Orphaned(end, after)
        if self._downloads and end.output.HasField("blob") and not end.HasField("failure"):
            owner = cast("Owner | None", self.owners.get(place))
            if owner and owner._wants_output():
                lease = self.backend.blobs.lease(end.output.blob)
                self._downloads.run(functools.partial(self._download, place, lease))
                return None
        return end

    def _download(self, place: int, lease: Lease) -> None:
        end: Any
        try:
            end = block(self.backend.blobs.view(lease.blob))
        except TowlineError as error:
            end = fresh(error, "cannot download the result of a call")
        except Exception as error:
            end = TowlineError(f"cannot download the result of a call: {error!r}")
        with self.lock:
            self._deliver(Delivery([place], [place], [end]), None)

    def _fail(self, places: Sequence[int], error: TowlineError) -> None:
        if not self.closed:
            self._on_loss(self.lane.broken or error)
        self._extras.clear()
        super()._fail(list(self.owners), error)


class AnonymousGroup(FixedGroup):
    """All results are its own and places are indices, so it saves the tracker's tables of tasks."""

    def __init__(self, backend: Backend, options: group_pb2.GroupOptions, *more: Any) -> None:
        """The other arguments are those of the base class."""
        super().__init__(Lane(backend, None), options, *more)
        with self.lock:
            self._follow(self.id, (), ())
            self.holds = self.lane.holds

    def next_place(self) -> int:
        with self.lock:
            return self.lane.next_index

    def indices_of(self, places: Iterable[int]) -> list[int]:
        return [place for place in places if place in self.owners]

    def task_of(self, hold: Hold) -> task_pb2.TaskRef:
        return task_pb2.TaskRef(group_id=self.id, index=hold.place)

    def on_accepted(self, places: Sequence[int], group_id: int, indices: Sequence[int]) -> None:
        if self._follower:
            self._follower.input_bytes = self.lane.input_bytes

    def _begin(self, hold: Hold, place: int, key: bytes) -> None:
        hold.place = place
        hold.begin(place)

    def _on_chunk(self, chunk: Chunk) -> None:
        self._take_ends(chunk.indices, chunk.results, chunk)
