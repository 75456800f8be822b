"""What the code of a running call can know and do, beside returning."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from towline.executor import wire
from towline.executor.child.host import Facts, Host

TYPE_CHECKING = False
if TYPE_CHECKING:
    from towline.v1 import task_pb2


_LEAST_SAMPLE_SECONDS = 0.015


class CallContext:
    """What `towline.current_task()` returns in a call. It has attributes of a TaskContext."""

    def __init__(self, facts: Callable[[], Facts]) -> None:
        self._facts = facts

    @property
    def task(self) -> task_pb2.TaskRef:
        from towline.v1 import task_pb2

        facts = self._facts()
        return task_pb2.TaskRef(group_id=facts.group_id, index=facts.index)

    @property
    def index(self) -> int:
        return int(self._facts().index)

    @property
    def attempt(self) -> int:
        return int(self._facts().attempt)

    @property
    def generation(self) -> int:
        return int(self._facts().generation)

    @property
    def worker(self) -> str:
        return str(self._facts().worker)

    @property
    def resources(self) -> Mapping[str, int]:
        return dict(self._facts().resources)

    @property
    def cancelled(self) -> bool:
        return bool(self._facts().cancelled)


class Slot:
    """That of the running call, which gives it up while it waits for other calls. Thread-safe."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._lock = threading.RLock()
        self._is_parked = False
        self._is_waiting = False
        self._expectant: set[int] = set()  # The ids of Executors with unfinished calls.
        self._clock = time.pthread_getcpuclockid(threading.get_ident())
        self._thread = threading.get_ident()
        self._sample: tuple[float, float] | None = None  # The time, and the thread's CPU time.

    @contextlib.contextmanager
    def given_up(self) -> Iterator[None]:
        """On another thread it does nothing, since the call's own may be at work."""
        if threading.get_ident() != self._thread or self._is_waiting or not self._host.is_open:
            yield
            return
        self._is_waiting = True
        try:
            self._set_parked(True)
            yield
        finally:
            self._is_waiting = False
            self._set_parked(False)
            self._host.facts()  # The answer comes once there is a slot.

    def review(self, executor: object, expects_results: bool) -> None:
        """Call it now and then. It notices a call that waits in another way, such as `wait`."""
        with self._lock:
            (self._expectant.add if expects_results else self._expectant.discard)(id(executor))
            now, cpu = time.monotonic(), time.clock_gettime(self._clock)
            if self._is_waiting or not self._expectant:
                self._sample = None
                self._set_parked(self._is_waiting)
            elif not self._sample:
                self._sample = now, cpu
            elif (seconds := now - self._sample[0]) >= _LEAST_SAMPLE_SECONDS:
                self._set_parked(cpu - self._sample[1] < seconds / 4)
                self._sample = now, cpu

    def reset(self) -> None:
        """The host has taken a slot again for the call's end."""
        with self._lock:
            self._is_parked, self._sample = False, None

    def _set_parked(self, parked: bool) -> None:
        with self._lock:
            if parked != self._is_parked and self._host.tell(wire.PARK if parked else wire.UNPARK):
                self._is_parked = parked


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Surroundings:
    """What an Executor needs that is used inside a call.

    Attributes:
        start_calls: Starts the Executor of `current_executor`, unless that is running.
        context: That of the running call, or of an actor's life.
        own_globals: Those of `__main__` that the initializer has made.
        life: In an actor, the task that lasts as long as the process does.
        slot: None in an actor, which has none.
        is_in_method: In an actor, whether its caller is a method or the constructor.
        settle: As that of a Receiver.
        at_end: Each is called once when the running call has ended, with whether it has succeeded.
    """

    def __init__(self, host: Host, start_calls: Callable[[], None]) -> None:
        self.host = host
        self.start_calls = start_calls
        self.context = wire.Context()
        self.own_globals: frozenset[str] = frozenset()
        self.life: Facts | None = None
        self.slot: Slot | None = Slot(host)
        self.is_in_method: Callable[[], bool] = _is_main_thread
        self.settle: Callable[[], int] = lambda: 0
        self.at_end: list[Callable[[bool], None]] = []
        self._endpoint: dict[str, str] | None = None

    def endpoint(self) -> dict[str, str]:
        self._endpoint = self._endpoint or self.host.endpoint()
        return self._endpoint

    def become_actor(self) -> None:
        """Its threads may make calls at any time, when the host could not be asked."""
        self.life, self.slot = self.host.facts(), None
        self.endpoint()

    def end_call(self, succeeded: bool) -> None:
        while self.at_end:
            self.at_end.pop()(succeeded)


# Those of this process, if it runs calls.
surroundings: Surroundings | None = None
