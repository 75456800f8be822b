"""The worker's side of towline/v1/worker.proto, apart from how tasks are run."""

from __future__ import annotations

import collections
import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Set
from typing import Protocol

from towline._net.channel import Channel
from towline._net.link import Link
from towline.codec import Packet
from towline.errors import AbortedError, InternalError, InvalidArgumentError, TowlineError
from towline.v1 import worker_pb2
from towline.worker.options import WorkerOptions
from towline.worker.outbox import Outbox
from towline.worker.tasks import Delivery, Origins, Outcome, Task

_log = logging.getLogger("towline")

# How long a leaving worker waits: for acknowledgements after a whole drain and after one that was
# cut short, and for the answer to its goodbye.
_ACK_PATIENCE_SECONDS = 10.0
_HURRIED_ACK_PATIENCE_SECONDS = 2.0
_GOODBYE_PATIENCE_SECONDS = 1.0


class Engine(Protocol):
    """Takes tasks from the stream's backlog, and runs them. Called with the stream's lock held."""

    def on_work(self) -> None:
        """There may be a task to take."""

    def cancel(self, attempt_ids: Set[int] | None) -> None:
        """Stops those attempts, or all, if it can."""

    def tend(self, now: float) -> float:
        """Does what is due, and returns when to be called again. Also called after `stir`."""

    @property
    def busy(self) -> bool:
        """Whether an attempt runs that a drain should wait for."""


class WorkStream:
    """Holds tasks from their arrival until their outcomes are acknowledged, over any outage.

    `run` is for one thread, `drain` and `stir` for any thread or a signal handler. All else needs
    `lock`.
    """

    def __init__(self, channel: Channel, options: WorkerOptions, handlers: Iterable[str]) -> None:
        self.lock = threading.RLock()
        self.backlog: collections.deque[Task] = collections.deque()
        self.draining = False
        self._options = options
        self._link = Link(channel, "WorkerService/Work", self)
        self._engine: Engine
        self._requests: queue.SimpleQueue[float | None] = queue.SimpleQueue()
        self._hello = worker_pb2.Hello(
            name=options.name,
            handlers=sorted(handlers),
            slots=options.slots,
            labels=options.labels,
            resources=options.resources,
            incarnation=int.from_bytes(os.urandom(8)) or 1,
            capabilities=worker_pb2.Capabilities(
                prefetch=True, blobs=True, shared_cache=True, packed_tasks=True
            ),
        )
        self._hello.capabilities.adoption_grace.FromNanoseconds(int(options.adoption_grace * 1e9))

        self._claims: dict[int, Origins] = {}  # By attempt.
        self._parked: set[int] = set()
        self._outbox = Outbox()
        self._abandoned = False
        self._leaving = False
        self._ended = False
        self._refusal: TowlineError | None = None
        self._complaint: str | None = ""  # None once the log says that the worker is connected.
        self._forget_stream()

    def _forget_stream(self) -> None:
        self._outbox.rewind()
        self._returned: list[int] = []
        self._told_parked: set[int] = set()
        self._shared: Packet | None = None
        self._said_hello = self._accepted = self._said_draining = self._said_goodbye = False

    def run(self, engine: Engine) -> None:
        """Works until a drain has ended. Raises the error with which the worker was refused."""
        self._engine = engine
        self._link.start()
        try:
            self._leave(self._work())
        except KeyboardInterrupt:
            self.drain(0)
            self._leave(self._work())
            raise
        finally:
            self._link.stop()
        if self._refusal:
            raise self._refusal

    def drain(self, grace: float = math.inf) -> None:
        """Takes nothing new. What runs past `grace` seconds is left to other workers."""
        self._requests.put(time.monotonic() + grace)

    def stir(self) -> None:
        """Has `run` look at the engine again."""
        self._requests.put(None)

    @property
    def has_work(self) -> bool:
        return bool(self.backlog) and not self._outbox.is_full

    def report(self, outcomes: list[Outcome], now: bool = False) -> None:
        """With `now`, it lets them leave before it returns, and gives up the lock meanwhile."""
        if not self._abandoned:
            self._outbox.add(outcomes)
            if now:
                self._link.flush_now()
            else:
                self._link.flush()
        if self.draining:
            self.stir()

    def set_parked(self, attempt_id: int, parked: bool) -> None:
        if parked:
            self._parked.add(attempt_id)
            self._give_back(lambda task: not task[1].pinned)
        else:
            self._parked.discard(attempt_id)
        self._link.flush()

    def _give_back(self, chosen: Callable[[Task], bool]) -> None:
        tasks = list(self.backlog)
        self.backlog.clear()
        for task in tasks:
            if chosen(task):
                self._returned.append(task[0])
                del self._claims[task[0]]
            else:
                self.backlog.append(task)
        self._link.flush()

    # The thread that runs.

    def _work(self) -> bool:
        """Returns whether all attempts have ended within the grace."""
        deadline = math.inf
        while True:
            with self.lock:
                now = time.monotonic()
                wake = self._engine.tend(now)
                if self.draining and (now >= deadline or not self._engine.busy):
                    in_time = now < deadline
                    self._abandoned = True
                    self._engine.cancel(None)
                    return in_time
            if (asked := self._next_request(min(wake, deadline))) is not None:
                deadline = min(deadline, asked)
                with self.lock:
                    self.draining = True
                    self._give_back(lambda _: True)

    def _leave(self, in_time: bool) -> None:
        patience = _ACK_PATIENCE_SECONDS if in_time else _HURRIED_ACK_PATIENCE_SECONDS
        # The goodbye lets interrupted tasks run elsewhere, so they get a moment to end here first.
        self._await(
            lambda: self._ended or (self._outbox.is_empty and not self._engine.busy), patience
        )
        with self.lock:
            self._leaving = True
            self._link.flush()
        self._await(lambda: self._ended or not self._said_hello, _GOODBYE_PATIENCE_SECONDS)

    def _await(self, done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with self.lock:
                if done():
                    return
            if (asked := self._next_request(deadline)) is not None:
                deadline = min(deadline, asked + _HURRIED_ACK_PATIENCE_SECONDS)

    def _next_request(self, deadline: float) -> float | None:
        try:
            # The bound is for a signal that another thread has received.
            return self._requests.get(timeout=min(max(deadline - time.monotonic(), 0), 1.0))
        except queue.Empty:
            return None

    # The link's threads.

    def on_connect(self) -> None:
        self._forget_stream()

    def on_disconnect(self, error: TowlineError) -> bool:
        # Without a hello the error is of this side, such as a token file that is being written.
        if self._said_hello and isinstance(error, AbortedError | InvalidArgumentError):
            self._refusal = error
            self.drain(0)
        self._ended = self._leaving or self._refusal is not None
        if not self._ended and str(error) != self._complaint:
            self._complaint = str(error)
            _log.warning("worker %s keeps trying to connect: %s", self._options.name, error)
        self._forget_stream()
        self.stir()
        return not self._ended

    def on_message(self, data: bytes) -> None:
        response = worker_pb2.WorkResponse.FromString(data)
        if not self._accepted:
            self._accepted = True
            self._link.flush()
        for batch in response.batches:
            self._receive(batch)
        if self.draining:
            self._give_back(lambda _: True)
        if response.retract or response.cancel:
            self._withdraw(set(response.retract), set(response.cancel))
        if response.acknowledged:
            self._acknowledge(response.acknowledged)
        if self._complaint is not None and not self._link.stalled:
            self._complaint = None
            _log.info("worker %s is connected", self._options.name)
        if response.drain:
            grace = self._options.drain_grace
            self.drain(math.inf if grace is None else grace)
        if self.backlog:
            self._engine.on_work()

    def _withdraw(self, retracted: set[int], cancelled: set[int]) -> None:
        withdrawn = retracted | cancelled
        self._give_back(lambda task: task[0] in withdrawn)
        self._engine.cancel(cancelled)

    def _receive(self, batch: worker_pb2.Batch) -> None:
        shares = batch.same_shared
        if batch.HasField("shared"):
            shares = True
            self._shared = Packet()  # A copy, which does not keep the whole message alive.
            self._shared.CopyFrom(batch.shared)
        if shares and self._shared is None:
            raise InternalError("the coordinator referred to a shared packet that it never sent")
        delivery = Delivery(batch, self._shared if shares else None)
        tasks = delivery.unpack()
        self._claims.update(dict.fromkeys([task[0] for task in tasks], delivery.origins))
        if batch.overtakes:
            self.backlog.extendleft(tasks)
        else:
            self.backlog += tasks

    def _acknowledge(self, count: int) -> None:
        attempt_ids = self._outbox.acknowledge(count)
        for attempt_id in attempt_ids:
            del self._claims[attempt_id]
        # New tasks are no progress: they also come while one outcome breaks every stream.
        if attempt_ids:
            self._link.note_progress()
        if self.draining:
            self.stir()

    def next_message(self) -> bytes | None:
        if not self._said_hello:
            return self._greet()
        tells_draining = self.draining and not self._said_draining
        news = self._outbox.has_unsent or self._returned or self._parked != self._told_parked
        if (
            not self._accepted
            or self._said_goodbye
            or not (news or tells_draining or self._leaving)
        ):
            return None
        request = worker_pb2.WorkRequest()
        if self._parked != self._told_parked:
            request.parked.extend(self._parked - self._told_parked)
            request.resumed.extend(self._told_parked - self._parked)
            self._told_parked = set(self._parked)
        if self._returned:
            request.returned.extend(self._returned)
            self._returned = []
        if self._outbox.has_unsent:
            self._outbox.write(request)
        if self.draining:
            request.draining = self._said_draining = True
            request.goodbye = self._said_goodbye = self._leaving and not self._outbox.has_unsent
        return request.SerializeToString()

    def _greet(self) -> bytes:
        if self._parked:
            self._give_back(lambda task: not task[1].pinned)
        self._returned = []  # To be left out of the claims is to be returned.
        self._said_hello = True
        self._said_draining = self.draining
        request = worker_pb2.WorkRequest(hello=self._hello, draining=self.draining)
        self._hello.earlier_streams += 1
        request.hello.claims.extend([origins.claim(key) for key, origins in self._claims.items()])
        return request.SerializeToString()
