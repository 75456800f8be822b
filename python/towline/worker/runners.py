"""The threads and the event loop that run handlers, and the slots that they take turns with."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import math
import threading
import time
from collections.abc import Iterator, Mapping, Set

from towline._base.waiting import Signal, block, until
from towline.v1 import task_pb2
from towline.worker.attempt import Attempt
from towline.worker.context import Services
from towline.worker.handlers import Handler
from towline.worker.homes import Home, LoopHome
from towline.worker.shutdown import Shutdown
from towline.worker.stream import WorkStream
from towline.worker.tasks import Outcome

_log = logging.getLogger("towline")

# A pinned call starts once the one before has ended, awaits something, or has run for this long.
_HEAD_START_SECONDS = 0.01

# How long a thread stays though every slot has an idle one already.
_SURPLUS_THREAD_SECONDS = 10.0

# The outcome of a quicker handler is not worth the wait for its message to leave.
_QUICK_NANOS = 2_000_000

# A handler that runs on for this long after its time-out or its cancellation is stuck.
_STUCK_SECONDS = 3.0
_STUCK_POLL_SECONDS = 0.1


class _Crew:
    """The threads for some of the handlers: an instance's home, or as many as are needed."""

    def __init__(self, lock: threading.RLock, home: Home | None) -> None:
        self.home = home
        self.wanted = threading.Condition(lock)
        self.idle = 0
        self.waking = False  # A thread is about to look at the backlog.
        self.started = False


class Runners:
    """The engine of a Worker. There is a thread for each plain handler that runs or is parked.

    Attributes:
        stuck: A handler is stuck, so the worker drains, for its process to be replaced.
        shutdown: What is known of the signals that it has had.
    """

    def __init__(
        self,
        stream: WorkStream,
        handlers: Mapping[str, Handler],
        services: Services,
        loop: LoopHome,
        slots: int,
        replaceable: bool,
    ) -> None:
        self.stuck = False
        self.shutdown = Shutdown(stream, supervised=replaceable)
        self._stream = stream
        self._handlers = handlers
        self._services = services
        self._slots = slots
        # Instances would lose their state.
        self._replaceable = replaceable and not any(h.instance for h in handlers.values())
        self._loop = loop
        self._lock = stream.lock
        homes = {None, *(handler.home for handler in handlers.values())}
        self._crews = {home: _Crew(stream.lock, home) for home in homes}
        self._slot_freed = Signal()
        self._attempts: dict[int, Attempt] = {}
        self._seated: set[Attempt] = set()  # Those that have a slot.
        self._resuming: list[Attempt] = []  # Those that wait for a slot again.
        self._latest_pinned: Attempt | None = None  # While it has its head start.
        self._closed = False
        self._told_of_shortage = False

    def close(self) -> None:
        """Ends the threads, but for those whose handler goes on."""
        with self._lock:
            self._closed = True
            for crew in self._crews.values():
                crew.wanted.notify_all()
                if crew.home:
                    crew.home.close()
            self._stop_idle_loop()

    # As the stream's engine.

    @property
    def busy(self) -> bool:
        """One that parks only after a stuck handler has begun the drain is handed back."""
        live = self._live(time.monotonic())
        return any(
            not self.stuck or each in self._seated or each in self._resuming for each in live
        )

    def cancel(self, attempt_ids: Set[int] | None) -> None:
        for attempt_id, attempt in self._attempts.items():
            if attempt_ids is None or attempt_id in attempt_ids:
                attempt.interrupt(task_pb2.FAILURE_REASON_CANCELLED)
                self._stream.stir()

    def tend(self, now: float) -> float:
        self.shutdown.on_turn()
        wake = math.inf
        for attempt in self._attempts.values():
            if now < attempt.deadline:
                wake = min(wake, attempt.deadline)
            else:
                attempt.interrupt(task_pb2.FAILURE_REASON_TIMED_OUT)
            if now < (stuck_time := self._stuck_time(attempt)):
                wake = min(wake, stuck_time)
            elif self._stream.draining:
                self._unseat(attempt)  # The drain may wait for a parked attempt that needs a slot.
            elif self._replaceable and any(other.has_waited for other in self._live(now)):
                # A process that drains would take none of the tasks that those wait for.
                wake = min(wake, now + _STUCK_POLL_SECONDS)
                if attempt in self._seated:
                    self.park(attempt)
            elif self._replaceable and not self.stuck:
                what = "cancellation" if attempt.was_cancelled else "time-out"
                _log.warning(
                    "the handler `%s` ignores its %s, so its process ends", attempt.name, what
                )
                self.stuck = True
                self._stream.drain()
        self.on_work()  # In case the system had no thread to spare when one was needed.
        return wake

    def _live(self, now: float) -> Iterator[Attempt]:
        return (attempt for attempt in self._attempts.values() if now < self._stuck_time(attempt))

    def _stuck_time(self, attempt: Attempt) -> float:
        """A handler cannot return while it waits for a slot."""
        return math.inf if attempt in self._resuming else attempt.stop_time + _STUCK_SECONDS

    def on_work(self) -> None:
        """Wakes one thread, which wakes the next if it leaves work behind."""
        crew = self._next_crew()
        if crew is None or crew.waking:
            return
        if crew.idle:
            crew.waking = True
            crew.wanted.notify()
        elif not (crew.home and crew.started):
            serve = functools.partial(self._serve, crew)
            try:
                if crew.home:
                    crew.home.post(serve)
                else:
                    threading.Thread(target=serve, name="towline-handler", daemon=True).start()
                crew.waking = crew.started = True
            except RuntimeError as error:
                if not self._told_of_shortage:
                    _log.warning("tasks wait, because the worker %s (see `ulimit -u`)", error)
                self._told_of_shortage = True

    # For an attempt that waits for other tasks.

    def park(self, attempt: Attempt) -> None:
        with self._lock:
            if attempt.id in self._attempts and not attempt.serial:
                attempt.has_waited = True
                self._stream.set_parked(attempt.id, True)
                self._unseat(attempt)
                self.on_work()

    async def unpark(self, attempt: Attempt) -> None:
        def seat() -> bool:
            with self._lock:
                if not attempt.context._waits and attempt.id in self._attempts:
                    if attempt not in self._seated and not self._has_seat(attempt.holds_gpus):
                        return False
                    self._seated.add(attempt)
                return True

        with self._lock:
            self._stream.set_parked(attempt.id, False)
            self._resuming.append(attempt)
        try:
            await until(seat, [self._slot_freed])
        finally:
            with self._lock:
                self._resuming.remove(attempt)
                attempt.stop_time = max(attempt.stop_time, time.monotonic())
                self.on_work()

    def _has_seat(self, holds_gpus: bool, reserved: int = 0) -> bool:
        """The GPUs belong to the whole process, so the attempts that hold them take turns."""
        return len(self._seated) + reserved < self._slots and not (
            holds_gpus and any(attempt.holds_gpus for attempt in self._seated)
        )

    def _unseat(self, attempt: Attempt) -> None:
        self._seated.discard(attempt)
        self._slot_freed.notify()
        if self._latest_pinned is attempt:
            self._latest_pinned = None

    # The threads.

    def _next_crew(self) -> _Crew | None:
        """Whose task is next, if it can start. Attempts that resume come before it."""
        if not self._stream.has_work:
            return None
        delivery = self._stream.backlog[0][1]
        if not self._has_seat(delivery.holds_gpus, len(self._resuming)):
            return None
        handler = self._handlers.get(delivery.handler)
        return self._crews[handler.home if handler else None]

    def _serve(self, crew: _Crew) -> None:
        with self._lock:
            crew.waking = False
            attempt = self._await_attempt(crew)
        while attempt:
            outcome = attempt.run()
            if clue := self.shutdown.find_clue(attempt, outcome):
                outcome = block(self.shutdown.review(clue, outcome))
            with self._lock:
                self._finish(attempt, outcome)
                attempt = self._await_attempt(crew)

    def _await_attempt(self, crew: _Crew) -> Attempt | None:
        """Starts asynchronous attempts until there is a plain one, or the thread is to end."""
        while not self._closed:
            ready = self._next_crew() is crew
            wait = self._head_start_left() if ready else 0.0
            if ready and wait <= 0:
                attempt = self._begin()
                if not attempt.is_async:
                    self.on_work()
                    return attempt
                self._loop.call_soon(self._start_async, attempt)
                continue
            if not ready:
                self.on_work()
            surplus = not ready and crew.idle >= self._slots
            crew.idle += 1
            woken = crew.wanted.wait(wait or (_SURPLUS_THREAD_SECONDS if surplus else None))
            crew.idle -= 1
            crew.waking = False
            if surplus and not woken and self._next_crew() is not crew:
                break
        return None

    def _head_start_left(self) -> float:
        if self._latest_pinned is None or not self._stream.backlog[0][1].pinned:
            return 0.0
        called = self._latest_pinned.call_time
        return (
            _HEAD_START_SECONDS
            if called is None
            else called + _HEAD_START_SECONDS - time.monotonic()
        )

    def _begin(self) -> Attempt:
        task = self._stream.backlog.popleft()
        handler = self._handlers.get(task[1].handler)
        attempt = Attempt(task, handler, self._services, self, self.shutdown.mark())
        self._attempts[task[0]] = attempt
        self._seated.add(attempt)
        if task[1].pinned:
            self._latest_pinned = attempt
        if task[1].timeout:
            self._stream.stir()
        return attempt

    def _finish(self, attempt: Attempt, outcome: Outcome) -> None:
        del self._attempts[attempt.id]
        self._unseat(attempt)
        if attempt.context._has_waited:
            self._stream.set_parked(attempt.id, False)
        # The next handler may hold the GIL for long, and then no other thread could send this.
        self._stream.report([outcome], now=self._stream.has_work and outcome[3] > _QUICK_NANOS)

    # The event loop.

    def _stop_idle_loop(self) -> None:
        if self._closed and not any(attempt.is_async for attempt in self._attempts.values()):
            self._loop.close()

    def _start_async(self, attempt: Attempt) -> None:
        attempt.asyncio_task = asyncio.create_task(self._run_async(attempt))

    async def _run_async(self, attempt: Attempt) -> None:
        def on_call() -> None:
            if self._latest_pinned is attempt:
                asyncio.get_running_loop().call_soon(self._end_head_start, attempt)

        outcome = await attempt.run_async(on_call)
        if clue := self.shutdown.find_clue(attempt, outcome):
            with contextlib.suppress(asyncio.CancelledError):  # Meant for the handler, but late.
                outcome = await self.shutdown.review(clue, outcome)
        with self._lock:
            self._finish(attempt, outcome)
            self.on_work()
            self._stop_idle_loop()

    def _end_head_start(self, attempt: Attempt) -> None:
        with self._lock:
            if self._latest_pinned is attempt:
                self._latest_pinned = None
                self.on_work()
