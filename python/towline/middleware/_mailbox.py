"""Hands a node's events to its listeners and waiters."""

import dataclasses
import fnmatch
import functools
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, TypeVar

from towline.middleware._context import Context
from towline.middleware._values import convert

T = TypeVar("T")

# A node tells its own listeners of this when another has died. The event's `node_id` is the dead
# node's, and its payload is the reason.
NODE_LOST = "towline.node_lost"

MAX_NAME_BYTES = 256

# How much is kept for waiters to come. The latest event stays whatever its size.
MAX_KEPT_EVENTS = 1024
MAX_KEPT_BYTES = 64 << 20


@dataclasses.dataclass(eq=False)
class Event:
    """What a node has emitted, with that node's id and its step at the time."""

    name: str
    node_id: int
    total_step: int
    _load: Callable[[], Any] = dataclasses.field(repr=False)
    _size_bytes: int = dataclasses.field(default=0, repr=False)

    @functools.cached_property
    def payload(self) -> Any:
        """The very object on the emitting node, and a copy on the others."""
        return self._load()

    def read(self, kind: type[T]) -> T:
        """Returns the payload as a `kind`, such as `list[float]`, whichever language sent it."""
        return convert(self.payload, kind, f"the payload of the event `{self.name}`")


Listener = Callable[[Event], object]


def check_event_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"an event's name is a str, but this is {name!r}")
    encoded = name.encode(errors="replace")
    if not 0 < len(encoded) <= MAX_NAME_BYTES or encoded.decode() != name or {*name} & {*"*?[\0"}:
        raise ValueError(
            f"{name[:MAX_NAME_BYTES]!r} is no event name: that is 1 to {MAX_NAME_BYTES} bytes of "
            "UTF-8 without NUL, `*`, `?` or `[`"
        )


def matches(glob: str, text: str) -> bool:
    return glob == text or fnmatch.fnmatchcase(text, glob)


@dataclasses.dataclass(eq=False)
class _Subscription:
    glob: str
    listener: Listener
    once: bool


@dataclasses.dataclass(eq=False)
class _Waiter:
    name: str
    event: Event | None = None


class _Kept:
    """Events for waiters to come: by name, then by the last step in which a waiter gets them."""

    def __init__(self) -> None:
        self._names: dict[str, dict[int, Event]] = {}
        self._count = 0
        self._bytes = 0

    def add(self, step: int, event: Event) -> None:
        if step in self._names.get(event.name, ()):
            self._drop(event.name, step)
        while self._names and (
            self._count >= MAX_KEPT_EVENTS or self._bytes + event._size_bytes > MAX_KEPT_BYTES
        ):
            # A name that floods pays with its own oldest event.
            name = event.name if event.name in self._names else next(iter(self._names))
            self._drop(name, min(self._names[name]))
        self._names.setdefault(event.name, {})[step] = event
        self._count += 1
        self._bytes += event._size_bytes

    def use(self, name: str, step: int) -> Event | None:
        """Returns the event of this step or else of the next that has one, which moves here."""
        first = min((kept for kept in self._names.get(name, ()) if kept >= step), default=None)
        if first is None:
            return None
        event = self._drop(name, first)
        self.add(step, event)
        return event

    def forget_before(self, step: float) -> None:
        for name, steps in list(self._names.items()):
            while steps and (first := min(steps)) < step:
                self._drop(name, first)

    def _drop(self, name: str, step: int) -> Event:
        event = self._names[name].pop(step)
        if not self._names[name]:
            del self._names[name]
        self._count -= 1
        self._bytes -= event._size_bytes
        return event


class Mailbox:
    """Thread-safe. Listeners run with no lock held, and `report` gets their exceptions."""

    def __init__(self, context: Context, report: Callable[[Exception], None]) -> None:
        self._context = context
        self._report = report
        self._changed = threading.Condition()
        self._subscriptions: list[_Subscription] = []
        self._waiters: list[_Waiter] = []
        self._kept = _Kept()
        self._waits_ended = False

    def add(self, glob: str, listener: Listener, *, once: bool) -> None:
        if not isinstance(glob, str) or not callable(listener):
            raise TypeError("give a glob of event names, and a function of an event")
        with self._changed:
            self._subscriptions.append(_Subscription(glob, listener, once))

    def remove(self, glob: str) -> int:
        with self._changed:
            before = self._subscriptions
            self._subscriptions = [each for each in before if not matches(glob, each.glob)]
            return len(before) - len(self._subscriptions)

    def deliver(self, event: Event) -> None:
        with self._changed:
            called = [each for each in self._subscriptions if matches(each.glob, event.name)]
            for each in called:
                if each.once:
                    self._subscriptions.remove(each)
        for each in called:
            try:
                each.listener(event)
            except Exception as error:
                error.add_note(f"in a listener for the event `{event.name}`")
                self._report(error)

        with self._changed:
            step = max(self._context.total_step, event.total_step)
            for waiter in self._waiters:
                if waiter.event is None and waiter.name == event.name:
                    waiter.event = event
                    step = self._context.total_step  # It is used up, whichever step it was for.
                    self._changed.notify_all()
            self._kept.add(step, event)

    def wait(self, name: str, timeout: float | None) -> Event | None:
        """Returns this step's event of that name, or else the next; None after `end_waits`."""
        waiter = _Waiter(name)
        failures: list[BaseException | None] = []

        def give_up() -> None:
            with self._changed:
                failures.append(self._context.failure)
                self._changed.notify_all()

        with self._context.on_failure(give_up), self._changed:
            if event := self._kept.use(name, self._context.total_step):
                return event
            self._waiters.append(waiter)
            try:
                self._changed.wait_for(
                    lambda: waiter.event or self._waits_ended or failures,
                    None if timeout is None else min(timeout, threading.TIMEOUT_MAX),
                )
            finally:
                self._waiters.remove(waiter)
            if waiter.event or self._waits_ended:
                return waiter.event
        if failures:
            raise CancelledError(f"the wait for `{name}` has ended: {failures[0]!r}")
        raise TimeoutError(f"no event `{name}` came within {timeout} s")

    def end_waits(self) -> None:
        with self._changed:
            self._waits_ended = True
            self._changed.notify_all()

    def forget_before(self, step: float) -> None:
        with self._changed:
            self._kept.forget_before(step)
