"""A queue in memory. It does what queue.proto says of a coordinator's, but a lease lapses only when
another consumer takes over its name."""

from __future__ import annotations

import collections
import heapq
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from towline._base.limits import MIB
from towline._base.waiting import Signal, until
from towline.codec import Payload
from towline.errors import (
    AbortedError,
    DeadlineExceededError,
    FailedPreconditionError,
    NotFoundError,
    ResourceExhaustedError,
)
from towline.options import Seconds
from towline.queues.store import Author, Item, Store, Supply, Transaction, weight_of
from towline.v1 import queue_pb2
from towline.v1.task_pb2 import Failure

_DEFAULT_ITEMS = 65536
_DEFAULT_BYTES = 64 * MIB
_DEFAULT_LOSSES = 5
_SUSPECT_LOSSES = 2  # From here on an item is delivered alone.
_MAX_LEASED_ITEMS = 65536
_MAX_LEASED_BYTES = 256 * MIB

# One lock for all of them makes a transaction over several atomic. The interpreter has one anyway.
_LOCK = threading.RLock()

# An item's number, weight, losses, payload and failure.
_Entry = tuple[int, int, int, Payload, Failure | None]


class MemoryStore:
    home = None
    answer_seconds = 0.0

    def __init__(self, name: str, options: queue_pb2.QueueOptions) -> None:
        self.name = name
        self._max_items = options.max_items = options.max_items or _DEFAULT_ITEMS
        self._max_bytes = options.max_bytes = options.max_bytes or _DEFAULT_BYTES
        self._drop_oldest = options.drop_oldest
        options.max_losses = options.max_losses or _DEFAULT_LOSSES
        options.dead_letter_queue = options.dead_letter_queue or f"{name}.dead"
        options.durable = False
        self._options = options
        self._suspect_losses = min(_SUSPECT_LOSSES, options.max_losses - 1)
        self.supplied = Signal()
        self.vacated = Signal()
        self.sequences: dict[str, int] = {}  # The highest from each named producer.
        self._waiting: collections.deque[_Entry] = collections.deque()
        self._waiting_bytes = 0
        self._holders: dict[int, _Reader] = {}  # By the numbers of the leased items.
        self._readers: set[_Reader] = set()
        self._finished_writers: set[str] = set()
        self._dead_letters: MemoryStore | None = None
        self._put = self._dropped = self._dead = 0
        self._closed = self._deleted = False

    def new_reader(self, name: str, lease: Seconds | None) -> _Reader:
        with _LOCK:
            for earlier in [reader for reader in self._readers if name and reader.name == name]:
                earlier.replaced = True
                self.leave(earlier, lost=True)
            self._readers.add(reader := _Reader(self, name))
            return reader

    def new_writer(
        self, outputs: Sequence[Store], author: Author, single_until: float | None = None
    ) -> _Writer:
        return _Writer([store for store in outputs if isinstance(store, MemoryStore)], author)

    async def wait(
        self, look: Callable[[], object], signals: Sequence[Signal], deadline: float, what: str
    ) -> None:
        if not await until(look, signals, deadline):
            raise DeadlineExceededError(f"the timeout passed while waiting for {what}")

    async def close(self, request: queue_pb2.CloseQueueRequest, deadline: float) -> None:
        with _LOCK:
            self._check_exists()
            if not self._closed and request.writer not in self._finished_writers:
                if request.HasField("failure"):
                    self.push(b"", 0, request.failure)
                if request.writer:
                    self._finished_writers.add(request.writer)
                finished = len(self._finished_writers)
                self._closed = not request.writer or finished >= self._options.writers
            if request.discard:
                self._dropped += len(self._waiting) + len(self._holders)
                self._waiting.clear()
                self._waiting_bytes = 0
                for number in list(self._holders):
                    self.remove(number)
            self.supplied.notify()
            self.vacated.notify()

    async def reopen(self, deadline: float) -> None:
        with _LOCK:
            self._check_exists()
            if self._closed:
                self._closed = False
                self._finished_writers.clear()

    async def delete(self, deadline: float) -> None:
        with _LOCK:  # `close` does not suspend.
            await self.close(queue_pb2.CloseQueueRequest(discard=True), deadline)
            self._deleted = True

    async def info(self, deadline: float) -> queue_pb2.QueueInfo:
        with _LOCK:
            self._check_exists()
            return queue_pb2.QueueInfo(
                name=self.name,
                options=self._options,
                closed=self._closed,
                finished_writers=len(self._finished_writers),
                waiting=len(self._waiting),
                waiting_bytes=self._waiting_bytes,
                leased=len(self._holders),
                put=self._put,
                dropped=self._dropped,
                dead=self._dead,
                consumers=len(self._readers),
                blocked_puts=len(self.vacated.waiters),
            )

    async def dead_letters(self, deadline: float) -> MemoryStore:
        with _LOCK:
            self._check_exists()
            return self._graveyard()

    # The rest needs the lock.

    def has_room(self, items: int, size: int) -> bool:
        if self._closed:
            self._check_exists()
            raise FailedPreconditionError(f'queue "{self.name}" is closed')
        if self._fits(items, size):
            return True
        if items > self._max_items or (items > 1 and size > self._max_bytes):
            raise ResourceExhaustedError(
                f'queue "{self.name}" holds at most {self._max_items} items and '
                f"{self._max_bytes} bytes; put fewer at a time"
            )
        return self._drop_oldest

    def push(self, payload: Payload, size: int, failure: Failure | None = None) -> None:
        while self._drop_oldest and failure is None and not self._fits(1, size):
            self._waiting_bytes -= self._waiting.popleft()[1]
            self._dropped += 1
        self._put += 1
        self._waiting.append((self._put, size, 0, payload, failure))
        self._waiting_bytes += size
        self.supplied.notify()

    def lease(self, reader: _Reader, max_items: int) -> list[Item[Any]] | Supply | None:
        self._check_exists()
        if reader.replaced:
            raise AbortedError(
                f'another consumer of queue "{self.name}" has taken over the name "{reader.name}"'
            )
        waiting = self._waiting
        if not waiting:
            if self._closed and not self._holders:
                return Supply.ENDED
            return Supply.CLOSED if self._closed and reader.held else None
        alone = waiting[0][2] >= self._suspect_losses
        most = min(1 if alone else max_items, _MAX_LEASED_ITEMS - len(reader.held))
        items: list[Item[Any]] = []
        while waiting and len(items) < most and reader.held_bytes < _MAX_LEASED_BYTES:
            number, size, losses, payload, failure = waiting[0]
            if items and losses >= self._suspect_losses:
                break
            reader.held[number] = waiting.popleft()
            reader.held_bytes += size
            self._waiting_bytes -= size
            self._holders[number] = reader
            items.append(Item(number, payload, failure, losses, alone))
        if not items:
            raise ResourceExhaustedError(
                f'a consumer of queue "{self.name}" may hold {_MAX_LEASED_ITEMS} items or '
                f"{_MAX_LEASED_BYTES} bytes; acknowledge some"
            )
        self.vacated.notify()
        return items

    def has(self, number: int) -> bool:
        return number in self._holders or self._find_returned(number) is not None

    def remove(self, number: int) -> None:
        if number in self._holders:
            self._unlease(number)
        elif (place := self._find_returned(number)) is not None:
            self._waiting_bytes -= self._waiting[place][1]
            del self._waiting[place]
            self.vacated.notify()
        if self._closed and not self._holders:
            self.supplied.notify()

    def give_back(self, reader: _Reader, numbers: Iterable[int], lost: bool = False) -> None:
        returned = []
        for number in sorted(reader.held.keys() & numbers):
            _, size, losses, payload, failure = self._unlease(number)
            losses += lost
            if lost and losses >= self._options.max_losses and self._bury(payload, size, failure):
                continue
            returned.append((number, size, losses, payload, failure))
            self._waiting_bytes += size
        # Only items that came back earlier can belong among these.
        earlier = []
        while returned and self._waiting and self._waiting[0][0] < returned[-1][0]:
            earlier.append(self._waiting.popleft())
        self._waiting.extendleft(reversed(list(heapq.merge(earlier, returned))))
        self.supplied.notify()

    def leave(self, reader: _Reader, lost: bool = False) -> None:
        self.give_back(reader, list(reader.held), lost)
        self._readers.discard(reader)

    def _check_exists(self) -> None:
        if self._deleted:
            raise NotFoundError(f'queue "{self.name}" was deleted')

    def _fits(self, items: int, size: int) -> bool:
        return (items == 1 and not self._waiting) or (
            len(self._waiting) + items <= self._max_items
            and self._waiting_bytes + size <= self._max_bytes
        )

    def _unlease(self, number: int) -> _Entry:
        reader = self._holders.pop(number)
        entry = reader.held.pop(number)
        reader.held_bytes -= entry[1]
        return entry

    def _find_returned(self, number: int) -> int | None:
        for place, entry in enumerate(self._waiting):
            if entry[0] >= number:
                return place if entry[0] == number else None
        return None

    def _graveyard(self) -> MemoryStore:
        if self._dead_letters is None or self._dead_letters._deleted:
            name = self._options.dead_letter_queue
            self._dead_letters = MemoryStore(name, queue_pb2.QueueOptions())
        return self._dead_letters

    def _bury(self, payload: Payload, size: int, failure: Failure | None) -> bool:
        graveyard = self._graveyard()
        if graveyard._closed or not graveyard._fits(1, size):
            return False
        graveyard.push(payload, size, failure)
        self._dead += 1
        return True


class _Reader:
    def __init__(self, store: MemoryStore, name: str) -> None:
        self.store = store
        self.changed = store.supplied
        self.name = name
        self.held: dict[int, _Entry] = {}
        self.held_bytes = 0
        self.replaced = False

    @property
    def holds(self) -> bool:
        return bool(self.held)

    def poll(self, max_items: int, deadline: float) -> list[Item[Any]] | Supply | None:
        with _LOCK:
            return self.store.lease(self, max_items)

    async def download(self, items: Iterable[Item[Any]]) -> None:
        pass

    def give_back(self, numbers: Iterable[int] | None) -> None:
        with _LOCK:
            self.store.give_back(self, self.held if numbers is None else numbers)

    def close(self) -> None:
        with _LOCK:
            self.store.leave(self)

    def is_settled(self) -> bool:
        return True


class _Writer:
    def __init__(self, outputs: Sequence[MemoryStore], author: Author) -> None:
        self.signals = [store.vacated for store in outputs]
        self._author = author
        self._sequences: dict[Store, int] = dict.fromkeys(outputs, author.first_sequence)

    async def check(self, transaction: Transaction) -> bool:
        return False

    async def try_upload(self, transaction: Transaction) -> bool:
        return self.try_add(transaction)

    def try_add(self, transaction: Transaction) -> bool:
        acks: Sequence[tuple[Any, int]] = transaction.acks
        puts: Sequence[tuple[Any, Payload]] = transaction.puts
        name = self._author.name
        with _LOCK:
            loads: dict[MemoryStore, list[tuple[Payload, int]]] = {}
            sequences = self._sequences.copy() if name else self._sequences
            for store, payload in puts:
                if name:
                    sequences[store] += 1
                    if sequences[store] - 1 <= store.sequences.get(name, 0):
                        continue  # A repeat.
                loads.setdefault(store, []).append((payload, weight_of(payload)))
            for reader, number in acks if loads else ():
                if not reader.store.has(number):
                    raise AbortedError(f'item {number} of queue "{reader.store.name}" is gone')
            for store, load in loads.items():
                if not store.has_room(len(load), sum(size for _, size in load)):
                    return False
            for store, load in loads.items():
                for payload, size in load:
                    store.push(payload, size)
                if name:
                    store.sequences[name] = sequences[store] - 1
            self._sequences = sequences
            for reader, number in acks:
                reader.store.remove(number)
            return True

    def is_flushed(self) -> bool:
        return True

    def drop_outputs(self, outputs: Collection[Store]) -> int:
        return 0

    def close(self, cause: BaseException | None = None) -> None:
        pass
