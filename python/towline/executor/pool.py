"""A started Executor: the thread that delivers its results, and its end."""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from towline._base.waiting import Signal, block, deadline_after, until
from towline._session.fixed_group import FixedGroup
from towline._session.settler import Chore
from towline.async_client import AsyncClient
from towline.errors import TowlineError
from towline.executor import wire
from towline.executor.actors.making import Actors
from towline.executor.child import call
from towline.executor.embedded import Embedded
from towline.executor.future import RETRACTION_POLL_SECONDS, RETRACTION_SECONDS
from towline.executor.groups import Groups
from towline.executor.nesting import Nesting
from towline.executor.notebook import Cells
from towline.executor.options import Settings
from towline.executor.output import Output
from towline.executor.sender import Sender
from towline.v1 import coordinator_pb2 as pb
from towline.v1 import task_pb2

if TYPE_CHECKING:
    from towline.executor.resume import Resumption

_log = logging.getLogger("towline")

# How often its thread looks after things; and after the slot of the call that it is used in.
_TENDING_SECONDS = 0.25
_SLOT_SECONDS = 0.02

# After this long without a result, the pool finds out whether anybody can run its tasks.
_STALL_SECONDS = 5.0

# How long its end waits for the tasks' last output, and then for the group's release.
_PARTING_SECONDS = 5.0

# How long Ctrl-C waits for that end. What is left dies with the process, or expires.
_ABORT_SECONDS = 5.0

# How often a program that is ending looks whether its calls have.
_POLL_SECONDS = 0.01


def _shut_down() -> Exception:
    return RuntimeError("cannot schedule new futures after shutdown")


class Pool:
    """One thread unpickles the results of futures, and runs their callbacks. Thread-safe."""

    def __init__(
        self, settings: Settings, embedded: Embedded | None, shell: Any, on_end: Callable[[], None]
    ) -> None:
        """Connects. Unless it raises, it takes over `embedded`. `shell` is IPython's, if any."""
        self._embedded = embedded
        self._on_end = on_end
        self._inbox: queue.SimpleQueue[Chore] = queue.SimpleQueue()
        self._has_ended = False
        self._ended = Signal()
        self._aborted = False
        # Tasks to cancel, and until when those that workers hold may come back.
        self._unwanted: list[tuple[FixedGroup, list[int], float]] = []
        self._told: set[str] = set()
        self._surroundings = None if embedded else call.surroundings
        self._resumption: Resumption | None = None
        self._output: Output | None = None
        self.nesting: Nesting | None = None
        if embedded:
            embedded.await_ready(
                lambda why: self._inbox.put(lambda: self.groups.lose(TowlineError(why)))
            )
        client = AsyncClient(
            **(embedded.endpoint if embedded else settings.endpoint), patience=settings.patience
        )
        with contextlib.ExitStack() as undo:
            undo.callback(lambda: block(client.close(timeout=1)))
            base = self._open(client, settings)
            self.sender = Sender(self.groups, settings, base, self._resumption, self.nesting)
            is_in_call = bool(self.nesting and self.groups.slot)
            self.actors = Actors(self.groups, self.sender, base.tenant, is_in_call)
            self._cells = Cells(shell, self.groups) if shell else None
            self._thread = threading.Thread(target=self._run, name="towline-executor", daemon=True)
            self._thread.start()
            undo.pop_all()

    def _open(self, client: AsyncClient, settings: Settings) -> wire.Context:
        """Returns what all of its calls' contexts have."""
        embedded, outer = self._embedded, self._surroundings if settings.is_nested else None
        socket = embedded.plain_socket if embedded else outer.context.plain_socket if outer else ""
        if socket:
            client.backend.use_plain_socket(socket)
        else:
            block(client.connect())

        # A folder that is kept must not keep what nobody can resume.
        durable = not (embedded and settings.group)
        self.groups = groups = Groups(client, self._inbox.put, bool(socket), durable)
        groups.slot = self._surroundings.slot if self._surroundings else None
        if outer:
            self.nesting = Nesting(groups, outer)
            return outer.context.for_nested_calls()
        if settings.group is not None:
            from towline.executor.resume import Resumption

            self._resumption = Resumption(groups, settings)
        shown = groups.all[-1]
        self._output = Output(
            client.backend,
            shown.id,
            self._hear_output,
            is_local=bool(embedded),
            is_resumed=shown is not groups.own,
        )
        options = task_pb2.TaskOptions(required_labels=embedded.labels if embedded else {})
        if settings.max_workers and not embedded:
            options.cap.key, options.cap.running = f"executor-{shown.id}", settings.max_workers
        return wire.Context(
            patience=client.backend.patience,
            max_tasks=settings.max_tasks,
            tenant=groups.own.id,
            output_group=shown.id,
            nesting=pb.SubmitRequest(options=options).SerializeToString(),
            plain_socket=socket,
        )

    def count_slots(self) -> int:
        """Of the workers that serve Executors now."""
        workers = block(self.groups.client.list_workers())
        return sum(worker.slots for worker in workers if wire.HANDLER in worker.handlers)

    def shutdown(self, wait: bool, cancel_futures: bool, abort: bool) -> None:
        self.groups.refuse(_shut_down)
        try:
            if abort:
                self._abort()
            for group in self.groups.all if cancel_futures and not abort else ():
                self.cancel_soon(group, places := group.calls())
                with contextlib.suppress(TowlineError):
                    self.groups.cancel(group, places, only_unstarted=True)
            self.shutdown_soon()
            if wait and threading.current_thread() is not self._thread:
                deadline = deadline_after(_ABORT_SECONDS if abort else None)
                self.groups.wait(lambda: self._has_ended, self._ended, deadline)
        except KeyboardInterrupt:
            if not abort:
                self.shutdown(wait, cancel_futures, abort=True)
            raise

    def await_calls(self) -> None:
        """Waits for the calls that were made so far, and for their callbacks."""
        for group, places in [(group, group.calls()) for group in self.groups.all]:
            for place in places:
                while place in group.owners and not self._await_end(_POLL_SECONDS):
                    pass
        settled = threading.Event()
        self.groups.own.defer(settled.set)
        while not (self._has_ended or settled.wait(_POLL_SECONDS)):
            pass

    # These two only post, so the garbage collector may call them.

    def shutdown_soon(self) -> None:
        self._inbox.put(lambda: self.groups.refuse(_shut_down))

    def cancel_soon(self, group: FixedGroup, places: list[int]) -> None:
        self._inbox.put(
            lambda: self._unwanted.append((group, places, time.monotonic() + RETRACTION_SECONDS))
        )

    def _await_end(self, timeout: float | None) -> bool:
        """Not with an Event, which can sleep through Ctrl-C, or be left locked by it."""
        return bool(block(until(lambda: self._has_ended, [self._ended], deadline_after(timeout))))

    def _abort(self) -> None:
        def stop() -> None:
            self.groups.break_("the Executor was stopped before the call ended", None)
            if self._resumption:  # Its group is not released.
                request = pb.CancelRequest()
                request.group.id = self._resumption.group.id
                self.groups.backend.post(pb.Call(cancel=request))

        self._aborted = True
        self._inbox.put(stop)

    def _hear_output(self) -> None:
        self.groups.output_arrivals += 1
        self._inbox.put(self._show_output)

    # The pool's thread.

    def _run(self) -> None:
        groups = self.groups
        try:
            retry_time = tending_time = 0.0
            stall_time = time.monotonic() + _STALL_SECONDS
            while not (groups.own.refusal and all(group.is_idle for group in groups.all)):
                was_busy = self._handle_next(self._pause())
                now = time.monotonic()
                if self._unwanted and now >= retry_time:
                    self._cancel_unwanted()
                    retry_time = now + 4 * (time.monotonic() - now) + RETRACTION_POLL_SECONDS
                if groups.own.refusal and self.actors.lives:
                    self._do(self.actors.end_idle)
                if groups.slot:
                    groups.slot.review(self, groups.has_calls(even_dropped=False))
                if now >= tending_time:
                    tending_time = now + _TENDING_SECONDS
                    self._do(self._tend)
                if was_busy or now >= stall_time:
                    stall_time = now + _STALL_SECONDS
                    if not (was_busy or self._unwanted):
                        self._explain_stall()
            self._part()
        finally:
            self._end()

    def _pause(self) -> float:
        if self._unwanted:
            return RETRACTION_POLL_SECONDS
        is_in_call = self.groups.slot and self._surroundings and self._surroundings.host.is_open
        return min(_SLOT_SECONDS if is_in_call else _TENDING_SECONDS, _STALL_SECONDS)

    def _handle_next(self, timeout: float) -> bool:
        """Returns whether there was anything."""
        try:
            chore = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return False
        self._do(chore)
        return True

    def _do(self, chore: Chore) -> None:
        try:
            chore()
        except TowlineError as error:
            self.groups.lose(error)
        except BaseException as error:  # Such as SystemExit from a callback. Nothing may hang.
            message = f"the Executor is broken: {error!r} while it delivered results"
            self.groups.break_(message, error)

    def _tend(self) -> None:
        self.sender.drop_unbound()
        if self._resumption:
            self._resumption.tell(is_last=False)

    def _show_output(self) -> None:
        if self._output:
            self._output.show()
        self.groups.output_showings += 1

    def _cancel_unwanted(self) -> None:
        wishes, self._unwanted, now = self._unwanted, [], time.monotonic()
        for group, places, deadline in wishes:
            if left := [place for place in places if place in group.owners]:
                with contextlib.suppress(TowlineError):  # The feed tells of it.
                    self.groups.cancel(group, left, only_unstarted=True)
                if now < deadline:
                    self._unwanted.append((group, left, deadline))

    def _explain_stall(self) -> None:
        for group in self.groups.all:
            with contextlib.suppress(TowlineError):
                if not group.has_calls():
                    continue
                info = block(self.groups.client.get_group(group.id, timeout=1))
                reasons = "; ".join(info.waiting_reasons)
                lives = list(self.actors.lives) if group is self.groups.own else []
                states = (
                    block(self.groups.client.get_tasks(group.id, lives, timeout=1)) if lives else []
                )
                if any(task.state == task_pb2.TASK_STATE_WAITING for task in states):
                    self._warn_once(f"an Executor's actor cannot start yet: {reasons}")
                elif info.stalled and not self.groups.is_local:
                    wanted = "`python -m towline.worker --pickle`"
                    self._warn_once(f"an Executor's calls wait for {wanted}: {reasons}")
                elif "resource" in reasons and info.counts.running <= len(lives):
                    holders = "actors, and calls that wait for others, keep theirs"
                    self._warn_once(f"an Executor's calls cannot start: {reasons}; {holders}")

    def _warn_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            _log.warning("%s", message)

    def _part(self) -> None:
        while self._aborted and self._handle_next(0):
            pass
        if self._resumption:
            self._resumption.tell(is_last=True)
        if self._output and not (self.groups.broken or self._aborted):
            self._output.end()
            while self._output.is_open and not self.groups.broken:
                if not self._handle_next(_PARTING_SECONDS):
                    break

    def _mark_ended(self) -> None:
        self._has_ended = True
        self._ended.notify()

    def _end(self) -> None:
        groups = self.groups
        with contextlib.ExitStack() as steps:  # The last first, and all whatever happens.
            steps.callback(self._mark_ended)
            steps.callback(self._on_end)
            if self._embedded:
                steps.callback(self._embedded.close)
            if self._cells:
                steps.callback(self._cells.close)
            if self._embedded and not self._aborted:  # A mapping costs nothing, and outlasts it.
                for value in list(groups.unfetched):
                    with contextlib.suppress(TowlineError):
                        value.fetch(deadline_after(_PARTING_SECONDS), store_ends=True)
            groups.own.close()  # If its release does not get through, the group expires.
            is_lost = self._embedded and not self._resumption
            timeout = 0 if is_lost else 1 if self._aborted else _PARTING_SECONDS
            with contextlib.suppress(TowlineError):
                block(groups.client.close(timeout=timeout))
