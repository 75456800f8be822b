"""A started Executor: the thread that delivers its results, and its end."""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable

from towline._base.waiting import Signal, block, deadline_after, until
from towline._session.settler import Chore
from towline.async_client import AsyncClient
from towline.errors import TowlineError
from towline.executor.embedded import Embedded
from towline.executor.future import RETRACTION_POLL_SECONDS, RETRACTION_SECONDS
from towline.executor.group import Group
from towline.executor.options import Settings
from towline.executor.output import Output
from towline.executor.sender import Sender

_log = logging.getLogger("towline")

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
        self,
        settings: Settings,
        embedded: Embedded | None,
        on_end: Callable[[], None],
    ) -> None:
        """Connects. Unless it raises, it has taken over `embedded`."""
        self._embedded = embedded
        self._on_end = on_end
        self._inbox: queue.SimpleQueue[Chore] = queue.SimpleQueue()
        self._has_ended = False
        self._ended = Signal()
        self._aborted = False
        # Tasks to cancel, or None for all, and until when those that workers hold may come back.
        self._unwanted: list[tuple[list[int] | None, float]] = []
        self._told: set[str] = set()

        is_local = embedded is not None
        if embedded:
            embedded.await_ready(
                lambda why: self._inbox.put(lambda: self.group.lose(TowlineError(why)))
            )
        client = AsyncClient(**settings.endpoint, patience=settings.patience)
        with contextlib.ExitStack() as undo:
            undo.callback(lambda: block(client.close(timeout=1)))
            if embedded:
                client.backend.use_plain_socket(embedded.plain_socket)
            else:
                block(client.connect())
            self.group = Group(client, self._inbox.put, is_local)
            self._output = Output(client.backend, self.group.id, is_local, self._hear_output)
            self.sender = Sender(self.group, settings, is_local, self._inbox.put)
            self._thread = threading.Thread(target=self._run, name="towline-executor", daemon=True)
            self._thread.start()
            undo.pop_all()

    def shutdown(self, wait: bool, cancel_futures: bool, abort: bool) -> None:
        self.group.refuse(_shut_down)
        try:
            if abort:
                self._abort()
            elif cancel_futures and self.group.owners:
                self.cancel_soon(None)
                with contextlib.suppress(TowlineError):
                    self.group.cancel_unstarted(None)
            self.shutdown_soon()
            if wait and threading.current_thread() is not self._thread:
                self._await_end(_ABORT_SECONDS if abort else None)
        except KeyboardInterrupt:
            if not abort:
                self.shutdown(wait, cancel_futures, abort=True)
            raise

    def await_calls(self) -> None:
        """Waits for the calls that were made so far, and for their callbacks."""
        for index in list(self.group.owners):
            while index in self.group.owners and not self._await_end(_POLL_SECONDS):
                pass
        settled = threading.Event()
        self.group.defer(settled.set)
        while not (self._has_ended or settled.wait(_POLL_SECONDS)):
            pass

    # These two only post, so the garbage collector may call them.

    def shutdown_soon(self) -> None:
        self._inbox.put(lambda: self.group.refuse(_shut_down))

    def cancel_soon(self, indices: list[int] | None) -> None:
        self._inbox.put(
            lambda: self._unwanted.append((indices, time.monotonic() + RETRACTION_SECONDS))
        )

    def _await_end(self, timeout: float | None) -> bool:
        """Not with an Event, which can sleep through Ctrl-C, or be left locked by it."""
        return bool(block(until(lambda: self._has_ended, [self._ended], deadline_after(timeout))))

    def _abort(self) -> None:
        self._aborted = True
        self._inbox.put(
            lambda: self.group.break_("the Executor was stopped before the call ended", None)
        )

    def _hear_output(self) -> None:
        self.group.output_arrivals += 1
        self._inbox.put(self._show_output)

    # The pool's thread.

    def _run(self) -> None:
        group = self.group
        try:
            retry_time = 0.0
            while not (group.refusal and group.is_idle):
                self._handle_next(RETRACTION_POLL_SECONDS if self._unwanted else _STALL_SECONDS)
                if self._unwanted and time.monotonic() >= retry_time:
                    began = time.monotonic()
                    self._cancel_unwanted()
                    retry_time = began + 4 * (time.monotonic() - began) + RETRACTION_POLL_SECONDS
            if not (group.broken or self._aborted):
                self._output.end()
                while self._output.is_open and not group.broken:
                    if not self._handle_next(_PARTING_SECONDS):
                        break
        finally:
            self._end()

    def _handle_next(self, timeout: float) -> bool:
        """Returns whether there was anything."""
        try:
            chore = self._inbox.get(timeout=timeout)
        except queue.Empty:
            if self.group.owners and not self._unwanted:
                self._explain_stall()
            return False
        try:
            chore()
        except TowlineError as error:
            self.group.lose(error)
        except BaseException as error:  # Such as SystemExit from a callback. Nothing may hang.
            self.group.break_(
                f"the Executor is broken: {error!r} while it delivered results", error
            )
        return True

    def _show_output(self) -> None:
        self._output.show()
        self.group.output_showings += 1

    def _cancel_unwanted(self) -> None:
        owners, now = self.group.owners, time.monotonic()
        wishes, self._unwanted = self._unwanted, []
        for indices, deadline in wishes:
            left = None if indices is None else [index for index in indices if index in owners]
            if owners and left != []:
                with contextlib.suppress(TowlineError):  # The feed tells of it.
                    self.group.cancel_unstarted(left)
                if now < deadline:
                    self._unwanted.append((left, deadline))

    def _explain_stall(self) -> None:
        with contextlib.suppress(TowlineError):
            info = block(self.group.client.get_group(self.group.id, timeout=1))
            reasons = "; ".join(info.waiting_reasons)
            if info.stalled and not self._embedded and reasons not in self._told:
                self._told.add(reasons)
                _log.warning(
                    "an Executor's calls wait for `python -m towline.worker --pickle`: %s", reasons
                )

    def _mark_ended(self) -> None:
        self._has_ended = True
        self._ended.notify()

    def _end(self) -> None:
        with contextlib.ExitStack() as steps:  # The last first, and all whatever happens.
            steps.callback(self._mark_ended)
            steps.callback(self._on_end)
            if self._embedded:
                steps.callback(self._embedded.close)
            if self._embedded and not self._aborted:  # A mapping costs nothing, and outlasts it.
                for value in list(self.group.unfetched):
                    with contextlib.suppress(TowlineError):
                        value.fetch(deadline_after(_PARTING_SECONDS), store_ends=True)
            self.group.close()  # If its release does not get through, the group expires.
            timeout = 0 if self._embedded else 1 if self._aborted else _PARTING_SECONDS
            with contextlib.suppress(TowlineError):
                block(self.group.client.close(timeout=timeout))
