"""A started Executor: the thread that delivers its results, and its end."""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable

from towline._base.waiting import Signal, block, deadline_after, until
from towline._session.feed import read_packed
from towline.async_client import AsyncClient
from towline.errors import TowlineError
from towline.executor import failures, wire
from towline.executor.embedded import Embedded
from towline.executor.follow import News
from towline.executor.future import RETRACTION_POLL_SECONDS, RETRACTION_SECONDS
from towline.executor.group import Group
from towline.executor.options import Settings
from towline.executor.output import Output
from towline.executor.sender import Sender
from towline.v1 import task_pb2
from towline.v1.coordinator_pb2 import WaitAllResponse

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
        self._inbox: queue.SimpleQueue[News | Callable[[], object]] = queue.SimpleQueue()
        self._has_ended = False
        self._ended = Signal()
        self._aborted = False
        # Tasks to cancel, or None for all, and until when those that workers hold may come back.
        self._unwanted: list[tuple[list[int] | None, float]] = []
        self._told: set[str] = set()
        # Responses that were put into the inbox, and that have been handled. Each has one writer.
        self._posted = self._handled = 0

        is_local = embedded is not None
        if embedded:
            embedded.await_ready(lambda why: self._inbox.put(TowlineError(why)))
        client = AsyncClient(**settings.endpoint, patience=settings.patience)
        with contextlib.ExitStack() as undo:
            undo.callback(lambda: block(client.close(timeout=1)))
            if not embedded:
                block(client.connect())
            self._group = Group(client, self._hear)
            undo.callback(self._group.release, 1)
            self._output = Output(client.backend, self._group.id, is_local, self._hear)
            self.sender = Sender(self._group, settings, is_local, self._inbox.put)
            self._thread = threading.Thread(target=self._run, name="towline-executor", daemon=True)
            self._thread.start()
            undo.pop_all()

    def shutdown(self, wait: bool, cancel_futures: bool, abort: bool) -> None:
        self._refuse(_shut_down)
        try:
            if abort:
                self._abort()
            elif cancel_futures and self._group.owners:
                self.cancel_soon(None)
                with contextlib.suppress(TowlineError):
                    self._group.cancel(None)
            self.shutdown_soon()
            if wait and threading.current_thread() is not self._thread:
                self._await_end(_ABORT_SECONDS if abort else None)
        except KeyboardInterrupt:
            if not abort:
                self.shutdown(wait, cancel_futures, abort=True)
            raise

    def await_calls(self) -> None:
        """Waits for the calls that were made so far, and for their callbacks."""
        for index in list(self._group.owners):
            while index in self._group.owners and not self._await_end(_POLL_SECONDS):
                pass
        settled = threading.Event()
        self._inbox.put(settled.set)
        while not (self._has_ended or settled.wait(_POLL_SECONDS)):
            pass

    # These two only post, so the garbage collector may call them.

    def shutdown_soon(self) -> None:
        self._inbox.put(lambda: self._refuse(_shut_down))

    def cancel_soon(self, indices: list[int] | None) -> None:
        self._inbox.put(
            lambda: self._unwanted.append((indices, time.monotonic() + RETRACTION_SECONDS))
        )

    def _await_end(self, timeout: float | None) -> bool:
        """Not with an Event, which can sleep through Ctrl-C, or be left locked by it."""
        return bool(block(until(lambda: self._has_ended, [self._ended], deadline_after(timeout))))

    def _refuse(self, why: Callable[[], Exception]) -> None:
        with self._group.backend.lock:
            self._group.closed = self._group.closed or why

    def _abort(self) -> None:
        self._aborted = True
        self._inbox.put(lambda: self._break("the Executor was stopped before the call ended", None))

    def _hear(self, news: News) -> None:
        """On the connection's thread, which saves a switch by delivering what it safely can.

        It overtakes nothing, such as what the task printed. After a shutdown it delivers nothing.
        """
        if isinstance(news, TowlineError):
            self._inbox.put(news)
        elif (
            isinstance(news, WaitAllResponse)
            and news.packed_results.indices
            and not (news.results or self._posted > self._handled or self._group.closed)
            and self._group.try_settle(*read_packed(news))
        ):
            self._group.consume(news, 0)
        else:
            self._posted += 1
            self._inbox.put(news)

    # The pool's thread.

    def _run(self) -> None:
        group = self._group
        try:
            chore_time = 0.0
            while group.owners or not group.closed:
                self._handle_next(RETRACTION_POLL_SECONDS if self._unwanted else _STALL_SECONDS)
                if self._unwanted and time.monotonic() >= chore_time:
                    began = time.monotonic()
                    self._cancel_unwanted()
                    chore_time = began + 4 * (time.monotonic() - began) + RETRACTION_POLL_SECONDS
            if self._output.is_open and not self._aborted:
                self._output.end()
                while self._output.is_open and self._handle_next(_PARTING_SECONDS):
                    pass
        finally:
            self._end()

    def _handle_next(self, timeout: float) -> bool:
        """Returns whether there was anything."""
        try:
            news = self._inbox.get(timeout=timeout)
        except queue.Empty:
            if self._group.owners and not self._unwanted:
                self._explain_stall()
            return False
        try:
            if isinstance(news, WaitAllResponse):
                self._deliver(news)
                self._handled += 1
            elif isinstance(news, TowlineError):
                self._break(f"the Executor is broken: {news}", news)
            elif callable(news):
                news()
            else:
                self._output.show(news)
                self._handled += 1
        except BaseException as error:  # Such as SystemExit from a callback. Nothing may hang.
            self._break(f"the Executor is broken: {error!r} while it delivered results", error)
        return True

    def _deliver(self, response: WaitAllResponse) -> None:
        take = self._group.owners.pop
        indices, outputs = read_packed(response)
        if not self._group.try_settle(indices, outputs):
            for index, output in zip(indices, outputs, strict=True):
                if owner := take(index, None):
                    owner.settle(index, output)
        blob_bytes = 0
        for result in response.results:
            index = result.index
            outcome: bytes | BaseException = result.output.data
            if not outcome or result.HasField("failure"):
                blob_bytes += result.output.blob.size_bytes
                outcome = self._load(result) if index in self._group.owners else b""
            if owner := take(index, None):
                owner.settle(index, outcome)
        self._group.consume(response, blob_bytes)

    def _load(self, result: task_pb2.Result) -> bytes | BaseException:
        try:
            output = block(self._group.backend.blobs.inflate(result.output))
        except (TowlineError, MemoryError) as error:
            error.add_note("while downloading the result of a call")
            return error
        if not result.HasField("failure"):
            return output.data
        exception = failures.load_failure(result.failure, output.type, output.data)
        if output.type == wire.BROKEN_TYPE:
            self._break(str(exception), exception.__cause__)
        return exception

    def _break(self, message: str, cause: BaseException | None) -> None:
        def error() -> Exception:
            return failures.broken(message, cause)

        self._refuse(error)
        self._output.is_open = False
        owners = self._group.owners
        for index in list(owners):
            with contextlib.suppress(BaseException):  # A callback's.
                owners.pop(index).settle(index, error())

    def _cancel_unwanted(self) -> None:
        owners, now = self._group.owners, time.monotonic()
        wishes, self._unwanted = self._unwanted, []
        for indices, deadline in wishes:
            left = None if indices is None else [index for index in indices if index in owners]
            if owners and left != []:
                with contextlib.suppress(TowlineError):  # The feed tells of it.
                    self._group.cancel(left)
                if now < deadline:
                    self._unwanted.append((left, deadline))

    def _explain_stall(self) -> None:
        with contextlib.suppress(TowlineError):
            info = block(self._group.client.get_group(self._group.id, timeout=1))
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
            with contextlib.suppress(TowlineError):
                if not self._embedded:
                    self._group.release(1 if self._aborted else _PARTING_SECONDS)
                block(self._group.client.close(timeout=0))
