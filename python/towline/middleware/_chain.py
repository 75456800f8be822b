"""A loop of middlewares, alone or as one node of a team."""

import itertools
import logging
import math
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import CancelledError
from typing import Any, Protocol, Self

from towline.middleware._context import Context
from towline.middleware._halves import Middleware, check_middleware
from towline.middleware._lock import Lock
from towline.middleware._mailbox import Event, Listener, Mailbox, check_event_name, matches
from towline.middleware._steps import Stepper

_log = logging.getLogger("towline")

# Returns a middleware that does something around the given one, usually by `wrap`.
Wrapper = Callable[[Middleware], Middleware]


class Link(Protocol):
    """All that a chain needs of the network. Thread-safe."""

    node_id: int
    team_size: int
    role: str

    def listen(
        self,
        on_event: Callable[[Event], None],
        on_finish: Callable[[], None],
        on_failure: Callable[[BaseException], None],
    ) -> None:
        """Begins to deliver the others' events, one at a time, from the team's first.

        `on_finish` comes after the events that were sent before the finish, perhaps repeatedly.
        `on_failure` says that this node can no longer take part.
        """

    def send(self, event: Event) -> None: ...

    def barrier(self, timeout: float | None, context: Context) -> None: ...

    def finish(self) -> None: ...

    def leave(self, failure: BaseException | None) -> None: ...


class Chain:
    """Runs middlewares over a context, step after step. `Node.join` makes one that is in a team.

    One thread drives a chain: it makes the calls from `start` to `close`, never from a middleware
    or a listener. All the others are thread-safe.

    An exception in a half fails the step. Fronts that have not begun are then skipped and waits end
    with CancelledError, but every stacked back half still runs.

    With `async_mode`, halves run on `pool_size` threads. `on_listener_error` gets the exceptions of
    listeners, which are otherwise logged.
    """

    def __init__(
        self,
        *,
        async_mode: bool = False,
        pool_size: int = 3,
        labels: Iterable[str] = (),
        on_listener_error: Callable[[Exception], object] | None = None,
        _link: Link | None = None,
    ) -> None:
        if pool_size < 1:
            raise ValueError(f"pool_size must be at least 1, but is {pool_size}")
        self.context = Context()
        self.lock = Lock()
        self.node_id = _link.node_id if _link else 0
        self.team_size = _link.team_size if _link else 1
        self.role = _link.role if _link else ""
        self.labels = (
            f"node.{self.node_id}",
            "distributed" if _link else "standalone",
            *(["async"] if async_mode else []),
            *([labels] if isinstance(labels, str) else labels),
        )
        self._link = _link
        self._on_listener_error = on_listener_error
        self._listener_errors = itertools.count(1)
        self._mailbox = Mailbox(self.context, self._report)
        self._stepper = Stepper(self.context, pool_size if async_mode else None)
        self._entries: list[tuple[Middleware, Lock | None]] = []
        self._wrappers: list[Wrapper] = []
        self._has_run = False
        self._finished = False

        self._state = threading.Lock()  # Guards the three below.
        self._listening = False
        self._stopped = False
        self._ended: BaseException | None = None

    def start(self, defaults: Mapping[str, Any] | None = None, *, keep: Iterable[str] = ()) -> None:
        """Goes to step 0. Every step begins with deep copies of the `defaults` that are not kept.

        A chain that stands alone is no longer finished.
        """
        initial = Context(defaults, keep=keep)
        if isinstance(defaults, Context):
            initial.keep(*defaults.kept)
        self._stepper.complete()
        self.context._reset(initial)
        self._clear_failure()
        self._stepper.fronts = 0
        self._has_run = False
        if self._link is None:
            self._mailbox.forget_before(math.inf)
            self._finished = False

    def use(self, middleware: Middleware, lock: Lock | bool = False) -> None:
        """Adds a middleware to every step. Each half holds `lock`; True is the chain's own."""
        self._entries.append((self._decorate(middleware), self._lock_for(lock)))

    def use_wrapper(self, wrapper: Wrapper) -> None:
        """Decorates every middleware, added before or after. A later wrapper is further out."""
        self._entries = [(check_middleware(wrapper(each)), lock) for each, lock in self._entries]
        self._wrappers.append(wrapper)

    def run(self, max_step: int | None = None) -> None:
        """Runs steps until the chain is finished or has made `max_step`, which finishes it.

        Raises the first error, once nothing is running any more; that does not finish the team.
        `stop` ends it without an error. Another run needs a `start` first.
        """
        if max_step is not None and max_step < 0:
            raise ValueError(f"max_step must not be negative, but is {max_step}")
        if self._has_run:
            raise RuntimeError("the chain has run; call start() to run it again")
        steps = itertools.count(1) if max_step is None else range(1, max_step + 1)
        self._has_run = True
        self._listen()
        try:
            for step in steps:
                for middleware, lock in self._entries:
                    self._stepper.forward(middleware, lock)
                self._stepper.complete()
                if step == max_step or self.context.failure is not None or self._finished:
                    break
                self._next_step()
        except BaseException as error:  # Ctrl-C, usually.
            self.context.fail(error)
            self._stepper.complete()
            raise
        try:
            self.context._raise_failure()
            self.finish()
        except CancelledError:
            if not self._stopped:
                raise

    def forward(self, middleware: Middleware, lock: Lock | bool = False) -> None:
        """Runs a front and stacks its back. An async chain only schedules it.

        This, `backward` and `sync` raise the step's first error so far.
        """
        self._listen()
        self._stepper.forward(self._decorate(middleware), self._lock_for(lock))
        self.context._raise_failure()

    def backward(self) -> None:
        """Runs the stack, last in first out. An async chain only schedules it."""
        self._stepper.backward()
        self.context._raise_failure()

    def sync(self) -> None:
        """Waits for all that is scheduled, or for the first error."""
        self._stepper.sync()
        self.context._raise_failure()

    def renew(self) -> None:
        """Completes this step and begins the next. Then it raises this one's first error."""
        self._stepper.complete()
        failure = self.context.failure
        self._clear_failure()
        self._next_step()
        if failure is not None:
            raise failure

    def close(self) -> None:
        """Stops, waits for the halves that are running, and runs the stacked ones."""
        self.stop()
        self._stepper.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self.context.fail(error)
        self.close()

    @property
    def stacked(self) -> int:
        """How many back halves `backward` would run. In an async chain, how many there can be."""
        return len(self._stepper.stack)

    def on(self, glob: str, listener: Listener) -> None:
        """Calls `listener` with each Event whose name matches the glob.

        Events of this node come on the emitting thread. Those of other nodes come in order on one
        thread, which must not wait for an event or a barrier. They are held until the first `run`,
        `forward`, `wait_for` or `barrier`, so a listener from before then misses none.
        """
        self._mailbox.add(glob, listener, once=False)

    def once(self, glob: str, listener: Listener) -> None:
        """As `on`, for the first such event only."""
        self._mailbox.add(glob, listener, once=True)

    def off(self, glob: str) -> int:
        """Removes the listeners whose name matches the glob, and returns how many."""
        return self._mailbox.remove(glob)

    def emit(
        self, name: str, payload: Any = b"", *, only_local: bool = False, only_remote: bool = False
    ) -> None:
        """Sends an event to the other nodes, and calls this node's listeners."""
        check_event_name(name)
        if name.startswith("towline."):
            raise ValueError("event names that begin with `towline.` are reserved")
        if only_local and only_remote:
            raise ValueError("set only_local or only_remote, not both")
        self._raise_if_ended()
        event = Event(name, self.node_id, self.context.total_step, lambda: payload)
        if self._link and not only_local:
            self._link.send(event)
        if not only_remote:
            self._mailbox.deliver(event)

    def wait_for(
        self, name: str, timeout: float | None = None, *, ignore_timeout: bool = True
    ) -> Event | None:
        """Returns this step's latest event of that name, or else waits for the next.

        Gives None once the team is finished, and after `timeout` seconds, which raises TimeoutError
        unless it is ignored. Raises CancelledError if the step fails or the chain stops.
        """
        check_event_name(name)
        self._listen()
        try:
            return self._mailbox.wait(name, timeout)
        except TimeoutError:
            if ignore_timeout:
                return None
            raise

    def barrier(self, timeout: float | None = None) -> None:
        """Waits until every node that has not left has made as many calls, or the team is finished.

        All that they emitted before has been delivered by then. An error names a node that has
        died, or those that are missing after `timeout` seconds. A chain alone does not wait.
        """
        self._raise_if_ended()
        if self._link:
            self._listen()
            self._link.barrier(timeout, self.context)

    def finish(self) -> None:
        """Makes the present step the last, on every node of the team."""
        self._raise_if_ended()
        self._finished = True
        if self._link:
            self._link.finish()

    @property
    def finished(self) -> bool:
        return self._finished

    def stop(self) -> None:
        """Ends this chain for good and leaves the team, which goes on. It waits for no half.

        After a failed step the others take this node for dead. A second call does nothing.
        """
        with self._state:
            if self._stopped:
                return
            self._stopped = True
        failure = self.context.failure
        self._end(CancelledError("the chain has stopped"))
        if self._link:
            self._link.leave(failure)

    def has_role(self, role: str) -> bool:
        """A node without a role has them all, so that one program also runs alone."""
        return self.role in ("", role)

    def match_labels(self, *globs: str) -> bool:
        """Whether any label matches any of the globs."""
        return any(matches(glob, label) for glob in globs for label in self.labels)

    def _decorate(self, middleware: Middleware) -> Middleware:
        check_middleware(middleware)
        for wrapper in self._wrappers:
            middleware = check_middleware(wrapper(middleware))
        return middleware

    def _lock_for(self, lock: Lock | bool) -> Lock | None:
        if isinstance(lock, bool):
            return self.lock if lock else None
        if not isinstance(lock, Lock):
            raise TypeError(f"lock must be True or a towline.middleware.Lock, but is {lock!r}")
        return lock

    def _next_step(self) -> None:
        self.context._renew()
        self._mailbox.forget_before(self.context.total_step)
        self._stepper.fronts = 0

    def _clear_failure(self) -> None:
        with self._state:
            self.context._failure = self._ended

    def _listen(self) -> None:
        with self._state:
            if self._link and not self._listening and not self._stopped:
                self._listening = True
                self._link.listen(self._mailbox.deliver, self._hear_finish, self._end)

    def _hear_finish(self) -> None:
        self._finished = True
        self._mailbox.end_waits()  # Their emitters may have made their last step.

    def _end(self, reason: BaseException) -> None:
        """Fails this step and all later ones."""
        with self._state:
            if self._ended is None:
                self._ended = reason
        self.context.fail(reason)

    def _raise_if_ended(self) -> None:
        if self._ended is not None:
            raise self._ended

    def _report(self, error: Exception) -> None:
        try:
            if self._on_listener_error is None:
                raise error
            self._on_listener_error(error)
        except Exception:
            # A listener can fail on every event, so each error is logged only at first.
            number = next(self._listener_errors)
            if number <= 10 or number % 1000 == 0:
                _log.warning("listener error %d", number, exc_info=True)
