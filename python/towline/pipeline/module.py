"""A loop from input queues, through a step, to output queues."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Self, Unpack

from towline._base.waiting import NEVER, Signal, block, deadline_after, until, watching
from towline.codec import Packet
from towline.errors import FailedPreconditionError, NotFoundError, TowlineError
from towline.pipeline._module_run import ModuleRun
from towline.pipeline.options import ModuleOptions
from towline.pipeline.stats import ModuleStats
from towline.pipeline.step import NoOutput, Step
from towline.queues.store import ANSWER_SECONDS, Store
from towline.v1.queue_pb2 import CloseQueueRequest

# How long a module that ends early waits for its last exchange, whose queue may be full.
_LAST_OUTPUTS_SECONDS = 1.0


class _Order(enum.IntEnum):
    """What a module has been told. A later one overrides an earlier."""

    RUN = 0
    DRAIN = 1
    STOP = 2
    ABORT = 3


def close_queues(
    stores: Iterable[Store], deadline: float, writer: str = "", discard: bool = False
) -> None:
    for store in stores:
        with contextlib.suppress(NotFoundError):
            block(store.close(CloseQueueRequest(writer=writer, discard=discard), deadline))


class Module:
    """One thread at a time may spin it. The calls from `shutdown` to `stats` may come from any
    thread, and from the step and the callbacks.

    `name` is also its name as the consumer of its inputs and as a writer of its outputs. So a
    module that is started again takes over from the dead one, and modules that share a queue need
    different names. Over a coordinator's queues, a pass's inputs are acknowledged and its output is
    put in one exchange. So whichever process is killed, each output is put exactly once, though the
    step and the callbacks can see an input again.
    """

    def __init__(self, name: str, step: Step, **options: Unpack[ModuleOptions]) -> None:
        """Touches no queue."""
        self.name = name
        self._run = ModuleRun(name, step, options, self._drain)
        self.wiring = self._run.wiring
        self._initializer = options.get("initializer")
        self._spinning = threading.Lock()
        self._order = _Order.RUN
        self._ended = self._was_shut_down = False
        self._since: float | None = None  # When the time that `elapsed` lacks began.

    def on_output(self, callback: Callable[[Packet], object]) -> Self:
        """An output goes to every output queue and then to every callback, on the spinning thread.

        A queue that is closed, or a callback that raises, is counted and logged, and the others go
        on. If no sink is left, `spin` raises and the inputs stay in their queues.
        """
        self._run.output_callbacks.append(callback)
        return self

    def on_failure(self, callback: Callable[[NoOutput], object]) -> Self:
        """The callback hears of each pass that gives no output."""
        self._run.failure_callbacks.append(callback)
        return self

    def spin(self, *, sequential: bool = False) -> bool:
        """Makes passes until the module has ended, or with `sequential` at most one, without
        waiting. Returns False once it has ended. An error that ends it is raised; a failed pass is
        none. When all inputs have ended it finishes as a writer of its outputs."""
        with self.spinning():
            if sequential:
                self.turn()
            else:
                with watching(self.signals()) as pause:
                    while not self._ended:
                        if not self.turn():
                            with self.blocked():
                                pause()
            return not self._ended

    def shutdown(self, timeout: float | None = None) -> None:
        """Drains: closes the input queues, which wakes all who wait on them. `spin` handles what is
        queued and then ends. A second call only warns."""
        if self._was_shut_down:
            self._run.warnings.warn("it is shut down already")
        self._was_shut_down = True
        self._drain(deadline_after(timeout))

    def abort(self, timeout: float | None = None) -> None:
        """As `shutdown`, but what is queued or in hand is discarded."""
        self._tell(_Order.ABORT)
        close_queues(self.wiring.inputs.values(), deadline_after(timeout), discard=True)

    def stop(self) -> None:
        """Ends the module after its current pass, and closes nothing. The inputs whose outputs are
        not yet put stay in their queues, for a `restart` or a successor."""
        self._tell(_Order.STOP)

    def is_working(self) -> bool:
        """Whether a packet is in hand or input waits, counting those that other consumers of its
        inputs hold. It asks the queues."""
        for store in self.wiring.inputs.values():
            with contextlib.suppress(NotFoundError):
                info = block(store.info(NEVER))
                if info.waiting or info.leased:
                    return True
        return self._run.is_busy

    def stats(self) -> ModuleStats:
        stats, since = self._run.stats, self._since
        running = 0.0 if since is None else time.monotonic() - since
        return dataclasses.replace(stats, elapsed=stats.elapsed + running)

    def restart(self, timeout: float | None = None) -> None:
        """Reopens its input and output queues and makes it usable again. Not while it spins."""
        deadline = deadline_after(timeout)
        with self.spinning():
            if self._order is not _Order.RUN:
                self.end()
            for store in [*self.wiring.inputs.values(), *self.wiring.outputs]:
                block(store.reopen(deadline))
            if self._run.outlet:
                self._run.outlet.revive()
            self._order = _Order.RUN
            self._ended = self._was_shut_down = self._run.source_is_dry = False

    # The rest also serves Pipeline.

    @property
    def has_ended(self) -> bool:
        return self._ended

    @property
    def has_output_callbacks(self) -> bool:
        return bool(self._run.output_callbacks)

    @contextlib.contextmanager
    def spinning(self) -> Iterator[None]:
        """Whatever is raised inside ends the module."""
        if not self._spinning.acquire(blocking=False):
            raise FailedPreconditionError(f"module `{self.name}` is spinning")
        try:
            yield
        except BaseException:
            self.end()
            raise
        finally:
            self._spinning.release()

    def signals(self) -> list[Signal]:
        """What is notified when a turn may get further."""
        if self._since is None and not self._ended:
            if self._initializer and self._order < _Order.STOP:
                self._initializer()
                self._initializer = None
            self._since = time.monotonic()
        return [] if self._ended else self._run.open()

    def turn(self) -> bool:
        """Does what can be done now, and returns whether that was anything."""
        run = self._run
        if self._ended:
            return False
        if run.intake is None:
            self.signals()
        if self._order < _Order.STOP:
            if run.turn():
                return True
            if not run.is_drained():
                return False
        finishes = self._order is not _Order.STOP
        self.end()
        if finishes:
            close_queues(self.wiring.outputs, NEVER, writer=self.name)
        return True

    @contextlib.contextmanager
    def blocked(self) -> Iterator[None]:
        """Counts a wait for a turn that gets further."""
        run, start = self._run, time.monotonic()
        yield
        if run.lacks_room:
            run.stats.blocked_on_output += time.monotonic() - start
        elif run.lacks_input:
            run.stats.blocked_on_input += time.monotonic() - start

    def end(self) -> None:
        """Lets go of its inputs, and closes nothing."""
        run = self._run
        self._ended = True
        if self._since is not None:
            run.stats.elapsed, self._since = self.stats().elapsed, None
        intake, outlet = run.intake, run.outlet
        if intake and outlet and self._order is not _Order.ABORT:
            block(until(outlet.is_sent, outlet.signals, deadline_after(_LAST_OUTPUTS_SECONDS)))
        run.release(discard=self._order is _Order.ABORT)
        deadline = deadline_after(ANSWER_SECONDS)
        for reader in intake.readers if intake else ():
            with contextlib.suppress(TowlineError):  # Its lease does the rest.
                block(until(reader.is_settled, [reader.changed], deadline))

    def _tell(self, order: _Order) -> None:
        self._order = max(self._order, order)
        self._run.changed.notify()

    def _drain(self, deadline: float = NEVER) -> None:
        self._run.source_is_dry = True
        self._tell(_Order.DRAIN)
        close_queues(self.wiring.inputs.values(), deadline)
