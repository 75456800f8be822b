"""`python -m towline.worker`: starts worker processes, replaces the dead, and leads a drain."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import logging
import math
import queue
import signal
import time
from collections.abc import Callable

from towline._base import processes
from towline._base.binary import find_binary
from towline._net.endpoint import Endpoint, EndpointOptions
from towline.errors import TowlineError
from towline.executor import wire
from towline.worker import launch
from towline.worker.flags import make_parser, parse_flags
from towline.worker.options import WorkerOptions, default_name

_log = logging.getLogger("towline")

# As those of the `towline` program.
_EXIT_USAGE = 2
_EXIT_REFUSED = 3


# The pause before a replacement doubles between these, until a process has lived long enough.
_SHORTEST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 2.0
_HEALTHY_SECONDS = 5.0

# How long past the grace of a drain a process may take to leave, before it is killed.
_LEAVING_SECONDS = 4.0

# Signals this close count as one, since `timeout` and the like send theirs twice.
_SAME_SIGNAL_SECONDS = 0.02


@dataclasses.dataclass
class _Seat:
    """A worker's name, and the process that has it."""

    name: str
    start: Callable[[], processes.Child]
    is_host: bool = False
    child: processes.Child | None = None
    start_time: float = 0.0  # Of `child`, or of the next.
    pause: float = 0.0
    replaced: bool = False


def _host_arguments(flags: argparse.Namespace, name: str, slots: int) -> list[str]:
    given = {"name": name, "slots": slots} | {
        key: getattr(flags, key, None) for key in ("address", *EndpointOptions.__annotations__)
    }
    times = {"grace": flags.grace, "adoption-grace": flags.adoption_grace}
    return wire.host_arguments(
        *(f"--{key.replace('_', '-')}={value}" for key, value in given.items() if value),
        *(f"--{key}={max(time, 1e-9):.9f}" for key, time in times.items() if time is not None),
        *(f"--label={key}={value}" for key, value in flags.label),
        *(f"--resource={key}={units}" for key, units in flags.resource),
    )


def _plan(flags: argparse.Namespace) -> list[_Seat]:
    """Raises TowlineError for flags that no worker would accept."""
    given = {
        name: getattr(flags, name) for name in EndpointOptions.__annotations__ if name != "token"
    }
    # Resolved here, since the processes do not inherit the variables that are secret.
    endpoint = dataclasses.asdict(Endpoint.resolve(flags.address, **given))
    count = flags.processes or processes.usable_cpus()
    name = flags.name or default_name()
    resources = dict(flags.resource)
    common = {
        "labels": dict(flags.label),
        "drain_grace": flags.grace,
        "adoption_grace": flags.adoption_grace,
    }
    WorkerOptions(f"{name}-pickle", flags.slots or 1, resources=resources, **common)

    seats = []
    for number in range(count if flags.modules else 0):
        share = {key: (units + count - 1 - number) // count for key, units in resources.items()}
        options = {
            **common,
            "name": f"{name}-{number}" if count > 1 else name,
            "slots": flags.slots,
            "resources": {key: units for key, units in share.items() if units},
        }
        settings = {"endpoint": endpoint, "options": options, "modules": flags.modules}
        start = functools.partial(launch.start, settings, {"TOWLINE_PROCESS": str(number)})
        seats.append(_Seat(str(options["name"]), start))
    if flags.pickle:
        name = f"{name}-pickle" if seats else name
        command = [find_binary(), *_host_arguments(flags, name, count)]
        env = processes.python_environment()
        start = functools.partial(processes.Child, command, env=env, start_new_session=True)
        seats.append(_Seat(name, start, is_host=True))
    return seats


class _Supervisor:
    def __init__(self, seats: list[_Seat], grace: float) -> None:
        self._seats = seats
        self._grace = grace
        self._signals: queue.SimpleQueue[tuple[int, float]] = queue.SimpleQueue()
        self._signal_time = -math.inf
        self._kill_time = math.inf  # Set once it is leaving.
        self._status = 0

    def run(self) -> int:
        for number in signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, lambda n, _: self._signals.put((n, time.monotonic())))
        while self._tend():
            due = [seat.start_time for seat in self._seats if seat.child is None]
            wait = min([self._kill_time, *due]) - time.monotonic()
            with contextlib.suppress(queue.Empty):
                self._on_signal(*self._signals.get(timeout=min(max(wait, 0), 1)))
        return self._status

    def _on_signal(self, number: int, now: float) -> None:
        if number == signal.SIGCHLD or now < self._signal_time + _SAME_SIGNAL_SECONDS:
            return
        self._signal_time = now
        if self._kill_time == math.inf:
            _log.info("draining for up to %gs; a second signal stops at once", self._grace)
            self._leave(launch.DRAIN, self._grace)
        else:
            _log.info("stopping")
            self._leave(launch.STOP, 0)

    def _leave(self, number: int, grace: float) -> None:
        self._kill_time = min(self._kill_time, time.monotonic() + grace + _LEAVING_SECONDS)
        for seat in self._seats:
            if seat.child:
                seat.child.process.send_signal(number)

    def _tend(self) -> bool:
        """Returns whether any seat is still in use."""
        for seat in list(self._seats):
            now = time.monotonic()
            if seat.child and (seat.child.process.poll() is not None or now >= self._kill_time):
                child, seat.child = seat.child, None
                child.close()
                if not self._replaces(seat, child, now):
                    self._seats.remove(seat)
            elif seat.child is None and self._kill_time == math.inf and now >= seat.start_time:
                self._start(seat, now)
        if self._kill_time != math.inf:
            self._seats = [seat for seat in self._seats if seat.child]
        return bool(self._seats)

    def _start(self, seat: _Seat, now: float) -> None:
        seat.start_time = now
        try:
            seat.child = seat.start()
        except OSError as error:
            _log.warning("cannot start worker %s yet: %s", seat.name, error)
            seat.start_time += _LONGEST_PAUSE_SECONDS

    def _replaces(self, seat: _Seat, child: processes.Child, now: float) -> bool:
        status = child.process.returncode
        if seat.is_host:
            statuses = {0: launch.LEFT, 2: launch.MISCONFIGURED, 3: launch.REFUSED}
            status = statuses.get(status, status)
        if status == launch.LEFT or self._kill_time != math.inf:
            return False
        if status == launch.REFUSED or (status == launch.MISCONFIGURED and not seat.replaced):
            self._status = _EXIT_REFUSED if status == launch.REFUSED else _EXIT_USAGE
            self._leave(launch.DRAIN, self._grace)
            return False
        _log.warning("worker %s %s, and is replaced", seat.name, child.describe_end())
        longer = min(max(2 * seat.pause, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        seat.pause = longer if now - seat.start_time < _HEALTHY_SECONDS else 0.0
        seat.start_time = now + seat.pause
        seat.replaced = True
        return True


def main() -> int:
    parser = make_parser()
    flags = parse_flags(parser)
    try:
        seats = _plan(flags)
    except (TowlineError, FileNotFoundError) as error:
        parser.error(str(error))
    launch.configure_logging()
    grace = launch.SIGNAL_GRACE_SECONDS if flags.grace is None else flags.grace
    return _Supervisor(seats, grace).run()
