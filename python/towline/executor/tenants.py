"""What a host keeps for each Executor that it serves, and for how long."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
import time
from typing import IO

from towline._base.waiting import block
from towline._session.backend import Backend
from towline.codec import Packet
from towline.errors import NotFoundError, TowlineError
from towline.executor import wire
from towline.executor.process import Printed, TaskProcess
from towline.v1.coordinator_pb2 import Call
from towline.v1.event_pb2 import PublishRequest
from towline.v1.packet_pb2 import BlobRef

# An idle tenant's Executor is looked for after a quarter of the idle time, within these bounds.
_SHORTEST_PROBE_SECONDS = 0.25
_LONGEST_PROBE_SECONDS = 30.0

# How often it looks for what the threads of idle processes have printed or logged.
_RELAY_SECONDS = 0.1


class Tenant:
    """One Executor, which is one group of tasks. Thread-safe.

    Attributes:
        stillborn: How many of its processes in a row have died before their first task.
        publish_lock: While one thread holds it, no other can `forward`.
    """

    def __init__(self, group_id: int, backend: Backend) -> None:
        self.stillborn = 0
        self._topic = wire.output_topic(group_id)
        self._backend = backend
        self._files: dict[int, IO[bytes]] = {}
        self._files_lock = threading.Lock()
        self._freed = 0
        self._publisher = os.urandom(16).hex()
        self._published = 0
        self.publish_lock = threading.RLock()

        # Guarded by the lock of Tenants.
        self.idle: list[TaskProcess] = []
        self.users = 0
        self.used_time = self.probe_time = 0.0

    def send_object(self, process: TaskProcess, number: int, digest: bytes, size: int) -> None:
        """Answers a FETCH. The object is downloaded once, to a file without a name."""
        try:
            with self._files_lock, contextlib.ExitStack() as unfinished:
                if number not in self._files:
                    file = unfinished.enter_context(tempfile.TemporaryFile())
                    block(
                        self._backend.blobs.read(
                            BlobRef(sha256=digest, size_bytes=size), file.write
                        )
                    )
                    file.flush()
                    self._files[number] = file
                    unfinished.pop_all()
                fd = os.dup(self._files[number].fileno())
        except (TowlineError, OSError) as error:
            process.send(wire.MISSING, str(error).encode(errors="replace"))
            return
        try:
            process.send_file(wire.OBJECT, fd, size)
        finally:
            os.close(fd)

    def free(self, freed: int) -> None:
        """Drops the objects whose bits are set."""
        if freed != self._freed:
            with self._files_lock:
                self._freed = freed
                for number in [number for number in self._files if freed >> number & 1]:
                    self._files.pop(number).close()

    def forward(self, printed: list[Printed]) -> None:
        """Returns once the text is durable, so it reaches the Executor before the task's result."""
        if printed:
            self._publish([Packet(data=data, type=kind) for kind, data in printed])

    def is_gone(self) -> bool:
        # GetGroup would count as use, and keep the group of an Executor that has vanished.
        return not self._publish([])

    def _publish(self, events: list[Packet]) -> bool:
        with self.publish_lock:
            request = PublishRequest(topic=self._topic, events=events)
            if events:
                request.publisher, request.first_sequence = self._publisher, self._published + 1
                self._published += len(events)
            try:
                block(self._backend.invoke(Call(publish=request)))
            except TowlineError as error:
                return not isinstance(error, NotFoundError)
            return True

    def dismiss(self, processes: list[TaskProcess]) -> None:
        since = time.monotonic()
        for process in processes:
            process.ask_to_exit()
        for process in processes:
            self.forward(process.close(since))


class Tenants:
    """Lends processes. Beside those that are lent, it keeps `max_idle` at most. Thread-safe."""

    def __init__(
        self, backend: Backend, max_idle: int, captures: bool, spare: TaskProcess | None
    ) -> None:
        self._backend = backend
        self._max_idle = max_idle
        self._captures = captures
        self._spares = [spare] if spare else []
        self._lock = threading.Lock()
        self._tenants: dict[int, Tenant] = {}

    def borrow(self, group_id: int) -> tuple[Tenant, TaskProcess]:
        """Raises OSError if a process is needed and cannot be started."""
        with self._lock:
            if group_id not in self._tenants:
                self._tenants[group_id] = Tenant(group_id, self._backend)
            tenant = self._tenants[group_id]
            tenant.users += 1
            if ready := tenant.idle or self._spares:
                return tenant, ready.pop()
            idle = [(process, owner) for owner in self._tenants.values() for process in owner.idle]
            idle.sort(key=lambda entry: entry[0].idle_since, reverse=True)
            for process, owner in idle[self._max_idle :]:
                owner.idle.remove(process)
        try:
            for process, owner in idle[self._max_idle :]:
                owner.dismiss([process])
            return tenant, TaskProcess(self._captures)
        except BaseException:
            self.give_back(tenant, None)
            raise

    def give_back(self, tenant: Tenant, process: TaskProcess | None) -> None:
        now = time.monotonic()
        with self._lock:
            tenant.users -= 1
            tenant.used_time = now
            tenant.probe_time = now + _SHORTEST_PROBE_SECONDS
            if process:
                process.idle_since = now
                tenant.idle.append(process)

    def sweep(self, stopped: threading.Event) -> None:
        """Until stopped, ends the processes of the Executors that have ended."""
        while not stopped.wait(_SHORTEST_PROBE_SECONDS):
            now = time.monotonic()
            with self._lock:
                due = {
                    g: t for g, t in self._tenants.items() if not t.users and now >= t.probe_time
                }
                for tenant in due.values():
                    tenant.probe_time = now + min(
                        (now - tenant.used_time) / 4, _LONGEST_PROBE_SECONDS
                    )
            for group_id, tenant in due.items():
                if tenant.is_gone():
                    self._evict(group_id)

    def relay(self, stopped: threading.Event) -> None:
        """Until stopped, forwards what idle processes print or log. A full pipe would halt them."""
        pause = _RELAY_SECONDS
        while not stopped.wait(pause):
            pause = _RELAY_SECONDS
            with self._lock:
                tenants = [(group_id, t) for group_id, t in self._tenants.items() if t.idle]
            for group_id, tenant in tenants:
                with tenant.publish_lock:  # A slot may borrow the process, and must not overtake.
                    with self._lock:
                        idle = tenant.idle if self._tenants.get(group_id) is tenant else []
                        printed = [entry for process in idle for entry in process.read_printed()]
                    tenant.forward(printed)
                if printed:
                    pause = 0

    def close(self) -> None:
        with self._lock:
            idle = [process for tenant in self._tenants.values() for process in tenant.idle]
            idle += self._spares
            self._tenants.clear()
        since = time.monotonic()
        for process in idle:
            process.ask_to_exit()
        for process in idle:
            process.close(since)

    def _evict(self, group_id: int) -> None:
        with self._lock:
            tenant = self._tenants.get(group_id)
            if tenant is None or tenant.users:
                return
            del self._tenants[group_id]
        tenant.dismiss(tenant.idle)
        tenant.free(-1)
