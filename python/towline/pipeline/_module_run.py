"""Makes a module's passes. Nothing here waits: `turn` does what can be done now."""

from __future__ import annotations

import collections
import concurrent.futures
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from towline._base.failures import valid_text
from towline._base.limits import KIB, MAX_METADATA_BYTES
from towline._base.waiting import NEVER, Signal, block
from towline.codec import Packet, Payload, to_packet, to_payload
from towline.errors import InvalidArgumentError, ResourceExhaustedError, TowlineError
from towline.pipeline._intake import Acks, Intake
from towline.pipeline._outlet import Outlet, OvertakenError
from towline.pipeline.join import JoinAny
from towline.pipeline.options import ModuleOptions, Wiring
from towline.pipeline.stats import ModuleStats, Warnings
from towline.pipeline.step import END, Inputs, NoOutput, Step
from towline.queues.store import Author, Store, weight_of

T = TypeVar("T")

ERROR_KEY = "towline.error"

_PREFETCH_SECONDS = 0.005  # How much work it takes from an input at once.
_CHARACTERS_OF_ERROR = 4096
_NO_INPUTS = Inputs({}, ())


@dataclasses.dataclass(slots=True, eq=False)
class _Pass:
    inputs: Inputs | None  # None if it only acknowledges what the join policy dropped.
    acks: Acks
    output: Payload | None = None
    error: BaseException | None = None
    future: concurrent.futures.Future[object] | None = None
    is_end: bool = False


class ModuleRun:
    """For the thread that spins the module, but for `is_busy`."""

    def __init__(
        self, name: str, step: Step, options: ModuleOptions, on_end: Callable[[], None]
    ) -> None:
        self.wiring = Wiring(name, options)
        self.stats = ModuleStats(name, options.get("max_in_flight", 1))
        self.warnings = Warnings(name)
        self.output_callbacks: list[Callable[[Packet], object]] = []
        self.failure_callbacks: list[Callable[[NoOutput], object]] = []
        self.changed = Signal()
        self.source_is_dry = False
        self.intake: Intake | None = None
        self.outlet: Outlet | None = None
        self._name = name
        self._step = step
        self._on_end = on_end
        self._join = options.get("join") or JoinAny()
        self._author = Author(name if options.get("deterministic") else "")
        self._ordered = options.get("ordered", True)
        self._reorder_window = options.get("reorder_window", 0)
        self._profile = options.get("profile", False)
        self._slow_seconds = options.get("slow_callback", 0.1)
        self._max_prefetch = options.get("max_prefetch", 1024)
        self._seconds_per_pass = _PREFETCH_SECONDS
        self._flight: collections.deque[_Pass] = collections.deque()
        self._running: set[_Pass] = set()  # Those of them whose future is open.
        self._leaving: _Pass | None = None  # Its output needs room.
        self._in_turn = False
        self._is_flushed = True  # As of the last turn that could have begun a pass.

    @property
    def is_busy(self) -> bool:
        """Whether a packet is in hand."""
        outlet = self.outlet
        in_hand = self._in_turn or self._flight or self._leaving
        return bool(in_hand or (outlet and not outlet.is_sent()))

    @property
    def lacks_room(self) -> bool:
        return self._leaving is not None

    @property
    def lacks_input(self) -> bool:
        return bool(self.wiring.inputs) and self._has_place()

    def open(self) -> list[Signal]:
        """Takes hold of the queues. Returns what is notified when a turn may get further."""
        if self.intake is None:
            self.intake = Intake(self._name, self.wiring.inputs, self._join)
            self.outlet = self.outlet or Outlet(self.wiring, self._author, self._on_miss)
        assert self.outlet is not None
        return [self.changed, *self.outlet.signals, *(r.changed for r in self.intake.readers)]

    def release(self, discard: bool = False) -> None:
        """Lets go of the inputs. Outputs that no successor could make again are kept."""
        inputs = self.wiring.inputs.values()
        if inputs or discard:
            self._drop_passes()
        if self.outlet and (discard or any(store.home for store in inputs)):
            self.outlet.close()
            self.outlet = None
        elif self.outlet and inputs:
            self.outlet.forget()
        if self.intake:
            self.intake.close()
            self.intake = None

    def turn(self) -> bool:
        """Begins at most one pass, and ends what it can. Returns whether anything has changed."""
        try:
            moved = self._deliver()
            if self._has_place() and self._begin():
                self._deliver()
                return True
            return moved
        except OvertakenError:
            assert self.intake is not None and self.outlet is not None
            self._drop_passes()
            self.outlet.reset()
            self.intake.rewind()
            return True
        finally:
            self._in_turn = False

    def is_drained(self) -> bool:
        """Whether the inputs have ended, and the outputs have all that came of them."""
        assert self.intake is not None
        ended = self.intake.has_ended if self.wiring.inputs else self.source_is_dry
        return ended and not self._flight and not self._leaving and self._is_flushed

    def _has_place(self) -> bool:
        most = self.stats.max_in_flight
        has_window = len(self._flight) < most + self._reorder_window
        return not self._leaving and has_window and len(self._running) < most

    def _drop_passes(self) -> None:
        for unfinished in self._flight:
            if unfinished.future:
                unfinished.future.cancel()
        self._flight.clear()
        self._running.clear()
        self._leaving = None

    def _begin(self) -> bool:
        intake, outlet = self.intake, self.outlet
        assert intake is not None and outlet is not None
        inputs, error = _NO_INPUTS, None
        self._is_flushed = outlet.flush()
        if self.wiring.inputs:
            prefetch = min(_PREFETCH_SECONDS / self._seconds_per_pass, self._max_prefetch)
            intake.is_settled = not self._flight and self._is_flushed
            found = intake.next_pass(max(int(prefetch), 1))
            self.stats.dropped += intake.dropped
            intake.dropped = 0
            if found is None:
                if intake.acks:
                    self._flight.append(_Pass(None, intake.take_acks()))
                    return True
                return False
            inputs, error = found
        elif self.source_is_dry:
            return False
        self._in_turn = True
        current = _Pass(inputs, intake.take_acks(), error=error)
        if error is None:
            self._run(current, inputs)
        self._flight.append(current)
        return True

    def _run(self, current: _Pass, inputs: Inputs) -> None:
        start = time.perf_counter()

        def on_done(_: object = None) -> None:
            seconds = time.perf_counter() - start
            share = seconds / self.stats.max_in_flight + 1e-7
            # It believes a slow pass at once, and quick ones by degrees.
            self._seconds_per_pass = max(share, (self._seconds_per_pass + share) / 2)
            if self._profile:
                self.stats.busy += seconds

        try:
            value = self._step(inputs)
            if isinstance(value, concurrent.futures.Future):
                current.future = value
                self._running.add(current)
                value.add_done_callback(on_done)
                value.add_done_callback(lambda _: self._running.discard(current))
                value.add_done_callback(lambda _: self.changed.notify())
                return
            self._accept(current, value)
        except Exception as error:
            current.error = error
        on_done()

    def _accept(self, current: _Pass, value: object) -> None:
        assert current.inputs is not None
        if value is END:
            current.is_end = True
            self._on_end()
        elif value is not None:
            current.output = _stamped(to_payload(value), current.inputs)

    def _deliver(self) -> bool:
        outlet = self.outlet
        assert outlet is not None
        moved = False
        while self._leaving or self._flight:
            if self._leaving is None:
                if (finished := self._pick()) is None:
                    break
                self._leaving = finished
                self._flight.remove(finished)
                self._send(outlet, finished)
                moved = True
            if not outlet.advance():
                break
            self._in_turn = moved = True
            finished, self._leaving = self._leaving, None
            self._announce(finished)
        return moved

    def _pick(self) -> _Pass | None:
        for candidate in self._flight:
            if future := candidate.future:
                if not future.done():
                    if self._ordered:
                        return None
                    continue
                try:
                    self._accept(candidate, future.result())
                except Exception as error:
                    candidate.error = error
            return candidate
        return None

    def _send(self, outlet: Outlet, finished: _Pass) -> None:
        if (output := finished.output) is not None:
            try:
                outlet.begin(finished.acks, [(store, output) for store in self.wiring.outputs])
                return
            except (InvalidArgumentError, ResourceExhaustedError) as error:
                outlet.forget()
                finished.output, finished.error = None, error
        puts: list[tuple[Store, Payload]] = []
        if finished.error and finished.inputs and (store := self.wiring.failed_inputs):
            payloads = [payload for payload in finished.inputs.payloads if payload is not None]
            puts = [(store, _with_error(payload, finished.error)) for payload in payloads]
            if not _fit_together(store, [payload for _, payload in puts]):
                while puts:
                    outlet.begin([], [puts.pop(0)])
        outlet.begin(finished.acks, puts)

    def _announce(self, finished: _Pass) -> None:
        stats = self.stats
        if finished.inputs is None or finished.is_end:
            return
        if finished.output is not None:
            stats.outputs += 1
            if self.output_callbacks:
                self._call(self.output_callbacks, to_packet(finished.output))
            return
        if error := finished.error:
            stats.failed += 1
            if not self.failure_callbacks:
                self.warnings.warn("a pass failed", error=error)
        else:
            stats.skipped += 1
        why = NoOutput("failed" if error else "skipped", error, finished.inputs)
        self._call(self.failure_callbacks, why)

    def _call(self, callbacks: Sequence[Callable[[T], object]], argument: T) -> None:
        for callback in callbacks:
            start = time.perf_counter()
            try:
                callback(argument)
            except Exception as error:
                self._count_sink_errors(error, 1)
            if (seconds := time.perf_counter() - start) > self._slow_seconds:
                self.warnings.warn("the callback %r took %.3f s", callback, seconds)

    def _on_miss(self, error: TowlineError, count: int) -> None:
        assert self.outlet is not None
        outputs = self.wiring.outputs
        if outputs and not self.output_callbacks and not any(map(self.outlet.is_alive, outputs)):
            raise error
        self._count_sink_errors(error, count)

    def _count_sink_errors(self, error: Exception, count: int) -> None:
        self.stats.sink_errors += count
        self.stats.last_sink_error = error
        self.warnings.warn("a sink failed", error=error)


def _copy(payload: Payload) -> Packet:
    packet = Packet()
    packet.CopyFrom(to_packet(payload))
    return packet


def _with_error(payload: Payload, error: BaseException) -> Packet:
    """Adds as much of the error as the metadata has room for."""
    packet = _copy(payload)
    packet.metadata[ERROR_KEY] = ""
    room = MAX_METADATA_BYTES - sum(len((k + v).encode()) for k, v in packet.metadata.items())
    if room > 0:
        text = valid_text(f"{type(error).__name__}: {error}")[:_CHARACTERS_OF_ERROR]
        packet.metadata[ERROR_KEY] = text.encode()[:room].decode(errors="ignore")
    else:
        del packet.metadata[ERROR_KEY]
    return packet


def _fit_together(store: Store, payloads: Sequence[Payload]) -> bool:
    if len(payloads) < 2:
        return True
    options = block(store.info(NEVER)).options
    size = sum(weight_of(payload) + KIB for payload in payloads)  # Some may become blobs.
    return len(payloads) <= options.max_items and size <= options.max_bytes


def _stamped(output: Payload, inputs: Inputs) -> Payload:
    """An output without a timestamp gets that of the first input with one."""
    for source in inputs.payloads:
        if isinstance(source, Packet) and source.HasField("timestamp"):
            if isinstance(output, Packet) and output.HasField("timestamp"):
                break
            packet = Packet(data=output) if isinstance(output, bytes) else _copy(output)
            packet.timestamp.CopyFrom(source.timestamp)
            return packet
    return output
