"""The worker that serves Executors.

It runs none of their code itself. Each of its slots is a thread that deals tasks to a process of
the task's Executor. So the stream is answered whatever a task does, a crash is known to be the
fault of one task, and a time-out can be enforced.
"""

from __future__ import annotations

import marshal
import math
import signal
import threading
import time
from collections.abc import Set

from towline._base import limits
from towline._base.failures import make_failure
from towline._base.waiting import block
from towline._net.channel import Channel
from towline._net.endpoint import Endpoint
from towline._session.backend import Backend, Connection
from towline.blobs import Blobs
from towline.codec import Packet, Payload
from towline.executor import wire
from towline.executor.process import MAX_DEAL, TaskProcess
from towline.executor.tenants import Tenant, Tenants
from towline.v1 import task_pb2
from towline.worker.clues import Clue
from towline.worker.options import WorkerOptions
from towline.worker.shutdown import CUT_SHORT, Shutdown
from towline.worker.stream import WorkStream
from towline.worker.tasks import Outcome, Task

# An idle slot takes the tasks that have waited this long in another.
_STEAL_SECONDS = 0.002

# A slot takes more than its share of quick tasks, up to this much work, or the last of a map would
# go in ever smaller deals.
_LEAST_DEAL_SECONDS = 0.001

# A host keeps an idle process for each slot, and at least this many, for Executors that alternate.
_LEAST_IDLE = 4

# An Executor is broken if this many of its processes in a row die before their first task.
_MAX_STILLBORN = 3

_CANCELLED = make_failure("cancelled", reason=task_pb2.FAILURE_REASON_CANCELLED)


class _Slot:
    """One deal of tasks. Guarded by the stream's lock."""

    def __init__(self, first: Task) -> None:
        self.tasks = [first]
        self.reported = 0
        self.process: TaskProcess | None = None
        self.steal_time = math.inf  # Finite while the tasks after the first can be taken back.
        self.shortened = False  # Some were, so the process is going to say STOPPED.
        self.verdict: task_pb2.Failure | None = None  # Why the process is killed.
        self.interrupted = False  # The host has passed Ctrl-C on, which is no shutdown.
        self.clue: Clue | None = None  # About its next outcome. Only its own thread uses this.


class Host:
    def __init__(
        self, endpoint: Endpoint, options: WorkerOptions, captures: bool, spare: TaskProcess | None
    ) -> None:
        """With `captures`, what tasks print goes to their Executor.

        An embedded host, which has one Executor for life, is given a new process as `spare`.
        """
        channel = Channel(endpoint)
        self._options = options
        self._stream = WorkStream(channel, options, [wire.HANDLER])
        backend = Backend(Connection(channel, math.inf))  # A worker outlasts any outage.
        self._blobs = Blobs(backend.blobs)
        self._sweeps = spare is None
        self._tenants = Tenants(backend, max(options.slots, _LEAST_IDLE), captures, spare)
        self._wanted = threading.Condition(self._stream.lock)
        self._slots: list[_Slot] = []
        self._stopped = threading.Event()
        self._decoded = (b"", wire.Context())
        self._shutdown = Shutdown(self._stream, supervised=spare is None)
        self.drain = self._shutdown.drain
        self.drain_for_signal = self._shutdown.drain_for_signal

    def run(self) -> None:
        """Works until it is drained. Raises the error with which the coordinator refused it."""
        if self._sweeps:
            threading.Thread(target=self._tenants.sweep, args=[self._stopped], daemon=True).start()
        threading.Thread(target=self._tenants.relay, args=[self._stopped], daemon=True).start()
        threads = [
            threading.Thread(target=self._serve, daemon=True) for _ in range(self._options.slots)
        ]
        for thread in threads:
            thread.start()
        try:
            self._stream.run(self)
        finally:
            with self._wanted:
                self._stopped.set()
                self._wanted.notify_all()
            deadline = time.monotonic() + 1
            for thread in threads:
                thread.join(max(deadline - time.monotonic(), 0))
            self._tenants.close()

    def interrupt(self) -> None:
        """Raises KeyboardInterrupt in the running calls. A signal handler may call it."""
        for slot in self._slots.copy():
            if process := slot.process:
                slot.interrupted = True
                process.child.signal(signal.SIGINT)

    # As the stream's engine.

    @property
    def busy(self) -> bool:
        return bool(self._slots)

    def tend(self, now: float) -> float:
        self._shutdown.on_turn()
        return math.inf

    def on_work(self) -> None:
        self._wanted.notify()

    def reclaim(self) -> None:
        for slot in reversed(self._slots):
            self._take_back(slot)

    def cancel(self, attempt_ids: Set[int] | None) -> None:
        # After `reclaim`, only the last task of a slot can be running.
        for slot in self._slots:
            running = slot.tasks[max(slot.reported, len(slot.tasks) - 1) :]
            if running and (attempt_ids is None or running[0][0] in attempt_ids):
                slot.verdict = _CANCELLED
                if slot.process:
                    slot.process.kill()

    def _take_back(self, slot: _Slot) -> None:
        if slot.process and slot.steal_time != math.inf:
            slot.steal_time = math.inf
            if count := slot.process.take_tokens(len(slot.tasks) - 1):
                slot.shortened = True
                self._stream.put_back(slot.tasks[-count:])
                del slot.tasks[-count:]

    # The slots' threads.

    def _serve(self) -> None:
        while slot := self._take():
            try:
                self._run(slot)
            except Exception as error:  # The tasks must not hang, nor the slot be lost.
                self._fail(slot, make_failure(f"the worker cannot run the call: {error}"))
            with self._wanted:
                self._slots.remove(slot)
                if self._stream.draining:
                    self._stream.stir()

    def _take(self) -> _Slot | None:
        with self._wanted:
            while not self._stream.has_work:
                if self._stopped.is_set():
                    return None
                victim = min(self._slots, key=lambda slot: slot.steal_time, default=None)
                wait = victim.steal_time - time.monotonic() if victim else math.inf
                if victim and wait <= 0:
                    self._take_back(victim)
                else:
                    self._wanted.wait(None if wait == math.inf else wait)
            slot = _Slot(self._stream.backlog.popleft())
            self._slots.append(slot)
            if self._stream.backlog:
                self._wanted.notify()
            return slot

    def _run(self, slot: _Slot) -> None:
        _, delivery, first = slot.tasks[0]
        encoded, context = self._context_of(delivery.shared)
        if not isinstance(first, bytes):
            first = first.data or self._blobs.inflate(first).data
        tenant, process = self._tenants.borrow(delivery.group_id)
        reusable = False
        try:
            tenant.free(context.freed)
            with self._wanted:
                if slot.verdict:
                    reusable = True
                    self._fail(slot, slot.verdict)
                    return
                slot.process = process
                inputs = [first, *self._deal_more(slot, process, context)]
                process.give_tokens(len(inputs))
            process.send_tasks(encoded, inputs)
            reusable = self._collect(slot, process, tenant, context)
        finally:
            with self._wanted:
                slot.process = None
                slot.steal_time = math.inf
            worn = 0 < context.max_tasks <= process.tasks_run
            if not reusable:
                process.kill()
            if worn or not reusable:
                tenant.dismiss([process])
            self._tenants.give_back(tenant, process if reusable and not worn else None)

    def _context_of(self, shared: Packet | None) -> tuple[bytes, wire.Context]:
        if shared is None or not shared.type.startswith(wire.CONTEXT_TYPE):
            raise ValueError("it is not from a towline.Executor of this version")
        if (python := shared.type.removeprefix(wire.CONTEXT_TYPE)) != wire.PYTHON:
            raise ValueError(
                f"the caller's Python is {python} and the worker's is {wire.PYTHON}, "
                "but they must be the same version"
            )
        decoded, data = self._decoded, shared.data
        if data != decoded[0]:
            decoded = self._decoded = data, wire.Context.decode(data)
        return decoded

    def _deal_more(self, slot: _Slot, process: TaskProcess, context: wire.Context) -> list[bytes]:
        """Adds the slot's share of the next tasks like its first, and returns their inputs."""
        backlog, like = self._stream.backlog, slot.tasks[0][1]
        share = max(len(backlog) // self._options.slots, process.tasks_within(_LEAST_DEAL_SECONDS))
        # To kill a process for one task's time-out must harm no other.
        count = 0 if context.timeout else min(share, len(backlog), MAX_DEAL - 1)
        if context.max_tasks:
            count = min(count, context.max_tasks - process.tasks_run - 1)
        # The very next tasks are left to the idle slots, so that all start in order.
        idle = self._options.slots - len(self._slots)
        left = [backlog.popleft() for _ in range(min(idle, len(backlog)))] if count else []
        inputs = []
        for _ in range(min(count, len(backlog))):
            _, delivery, data = backlog[0]
            if delivery is not like and (
                delivery.shared is not like.shared or delivery.group_id != like.group_id
            ):
                break
            if not isinstance(data, bytes) and not (data := data.data):  # It is a blob.
                break
            inputs.append(data)
            slot.tasks.append(backlog.popleft())
        backlog.extendleft(reversed(left))
        if inputs:
            slot.steal_time = time.monotonic() + _STEAL_SECONDS
            self._wanted.notify()
        return inputs

    def _collect(
        self, slot: _Slot, process: TaskProcess, tenant: Tenant, context: wire.Context
    ) -> bool:
        """Reports the slot's tasks as they end. Returns whether the process can run more."""
        deadline = math.inf
        stopped = False
        ahead = len(slot.tasks)
        call_time = time.monotonic()
        while True:
            process.let_gather(ahead)
            frames, printed = process.read(deadline)
            tenant.forward(printed)
            if process.met_signal():
                slot.clue = Clue.SIGNAL
            if frames is None:
                self._bury(slot, process, tenant, int((time.monotonic() - call_time) * 1e9))
                return False
            outcomes: list[Outcome] = []
            position = slot.reported
            for kind, nanos, payload in frames:
                is_plain = kind == wire.RETURNED and len(payload) <= limits.MAX_PLAIN_BYTES
                if is_plain and not slot.clue:
                    outcomes.append((slot.tasks[position][0], payload, None, nanos))
                    position += 1
                elif kind in (wire.RETURNED, wire.RAISED):
                    outcome = (slot.tasks[position][0], *self._unpack(kind, payload), nanos)
                    outcomes.append(self._review(slot, outcome))
                    position += 1
                elif kind == wire.CLUE:
                    slot.clue = Clue(max(payload[0], slot.clue or 0))
                elif kind == wire.STOPPED:
                    stopped = True
                elif kind == wire.FETCH:
                    tenant.send_object(process, *marshal.loads(payload))
                elif kind == wire.WHICH:
                    attempt_id, delivery, _ = slot.tasks[position]
                    claim = delivery.origins.claim(attempt_id)
                    process.send(kind, marshal.dumps((claim.index, claim.earlier_attempts)))
                elif kind == wire.STARTED:
                    deadline = time.monotonic() + context.timeout
                else:
                    message, trace, _ = marshal.loads(payload)
                    failure = make_failure(f"the initializer failed: {message}", trace)
                    if not self._leaves(slot, process, failure, nanos):
                        self._fail(slot, failure, Packet(type=wire.BROKEN_TYPE))
                    return False

            with self._wanted:
                if outcomes:
                    call_time = time.monotonic()
                    slot.reported = position
                    process.tasks_run += len(outcomes)
                    tenant.stillborn = 0
                    self._stream.report(outcomes)
                ahead = len(slot.tasks) - position
                if not (ahead or slot.verdict) and (stopped or not slot.shortened):
                    return True
                if not frames and time.monotonic() >= deadline:
                    deadline = math.inf
                    slot.verdict = make_failure(
                        f"the call timed out after {context.timeout:g} s",
                        reason=task_pb2.FAILURE_REASON_TIMED_OUT,
                    )
                    process.kill()

    def _unpack(self, kind: int, output: bytes) -> tuple[Payload, task_pb2.Failure | None]:
        failure = None
        if kind == wire.RAISED:
            message, trace, output = marshal.loads(output)
            failure = make_failure(message, trace)
        return self._blobs.deflate(output, limits.MAX_PACKET_BYTES), failure

    def _bury(self, slot: _Slot, process: TaskProcess, tenant: Tenant, nanos: int) -> None:
        """Fails the task that a dead process was running, and puts back those that it was not."""
        process.child.close()
        end = process.child.describe_end()
        crash = make_failure(f"the process that ran the call {end}")
        slot.clue = Clue.SIGNAL if process.met_signal() else slot.clue or Clue.CHILD_ENDED
        if self._leaves(slot, process, crash, nanos):
            return
        with self._wanted:
            slot.steal_time = math.inf
            if slot.verdict:
                self._fail(slot, slot.verdict)
                return
            unstarted = process.take_tokens(MAX_DEAL)
            if unstarted == len(slot.tasks) and not process.tasks_run:
                tenant.stillborn += 1
                if tenant.stillborn >= _MAX_STILLBORN:
                    failure = make_failure(
                        f"a process {end} while it started or ran the initializer"
                    )
                    self._fail(slot, failure, Packet(type=wire.BROKEN_TYPE))
                    return
            self._put_back(slot, unstarted)
            self._fail(slot, crash, Packet(type=wire.CRASHED_TYPE))

    def _review(self, slot: _Slot, outcome: Outcome) -> Outcome:
        """Uses up the slot's clue, and returns what to report. It may wait."""
        clue, slot.clue = slot.clue, None
        if not clue or slot.verdict or slot.interrupted:
            return outcome
        outcome = block(self._shutdown.review(clue, outcome))
        if clue is Clue.SIGNAL and outcome[2] is CUT_SHORT:
            slot.clue = clue  # The process may have begun its next call before the signal came.
        return outcome

    def _leaves(
        self, slot: _Slot, process: TaskProcess, failure: task_pb2.Failure, nanos: int
    ) -> bool:
        """If a shutdown explains a process's failure, gives up its tasks at no cost to them."""
        if self._review(slot, (0, b"", failure, nanos))[2] is not CUT_SHORT:
            return False
        with self._wanted:
            self._put_back(slot, process.take_tokens(MAX_DEAL))
            self._fail(slot, slot.verdict or CUT_SHORT)
        return True

    def _put_back(self, slot: _Slot, unstarted: int) -> None:
        started = len(slot.tasks) - unstarted
        self._stream.put_back(slot.tasks[started:])
        del slot.tasks[started:]
        self._wanted.notify()

    def _fail(self, slot: _Slot, failure: task_pb2.Failure, output: Payload = b"") -> None:
        with self._wanted:
            slot.steal_time = math.inf
            self._stream.report(
                [(task[0], output, failure, 0) for task in slot.tasks[slot.reported :]]
            )
            slot.reported = len(slot.tasks)
