"""Connects a chain to its team."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from functools import partial

from towline._base.waiting import block
from towline._session.publisher import Publisher
from towline.client import Client
from towline.codec import Packet, from_packet
from towline.errors import InvalidArgumentError, TowlineError
from towline.middleware._context import Context
from towline.middleware._mailbox import NODE_LOST, Event
from towline.middleware._values import decode, encode
from towline.team import Team
from towline.v1 import team_pb2
from towline.v1.middleware_pb2 import ChainEvent

_log = logging.getLogger("towline")

_LOST = (team_pb2.NODE_STATE_DEAD, team_pb2.NODE_STATE_RECOVERING)


def _lost_nodes(team: team_pb2.TeamInfo) -> set[int]:
    return {node.id for node in team.nodes if node.state in _LOST}


class CoordinatorLink:
    """The Link of _chain.py. One thread reads the team's topic, and another watches its state."""

    def __init__(self, client: Client, team: Team, timeout: float | None) -> None:
        self.node_id = team.node_id
        self.team_size = len(team.info.nodes)
        self.role = team.info.nodes[team.node_id].role
        self._team = team
        self._publisher = Publisher(client.aio.backend)
        self._subscription = client.subscribe(
            team.topic, returns=Packet, from_start=True, exclude_own=True, timeout=timeout
        )
        self._threads: list[threading.Thread] = []
        self._telling = threading.Lock()  # So that the chain is told one thing at a time.

        self._changed = threading.Condition()  # Guards all below.
        self._leaving = False
        self._position = 0  # The chain has had the events before it.
        self._in_barrier = False
        self._opened: team_pb2.BarrierResponse | None = None  # Its events are being delivered.

    def listen(
        self,
        on_event: Callable[[Event], None],
        on_finish: Callable[[], None],
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._on_event = on_event
        self._on_finish = on_finish

        def run(loop: Callable[[], None]) -> None:
            try:
                loop()
            except BaseException as error:
                self._tell(partial(on_failure, error))

        for loop in self._read, self._watch:
            thread = threading.Thread(target=run, args=[loop], name="towline-team", daemon=True)
            thread.start()
            self._threads.append(thread)

    def send(self, event: Event) -> None:
        message = ChainEvent(
            name=event.name,
            payload=encode(event.payload, f"the payload of the event `{event.name}`"),
            node_id=event.node_id,
            total_step=event.total_step,
        )
        block(self._publisher.publish(self._team.topic, message))

    def barrier(self, timeout: float | None, context: Context) -> None:
        def check() -> None:
            if context.failure is not None:
                raise CancelledError(f"the barrier was left: {context.failure!r}")

        with context.on_failure(self._wake), self._alone(check):
            # A call that was interrupted may have left an open barrier to this one.
            if self._opened is None:
                block(self._publisher.flush())
                self._opened = self._team.barrier(timeout, check=check)
            opened = self._opened
            self._await(lambda: self._position >= opened.position, check)
            self._opened = None
        if opened.finished:
            self._tell(self._on_finish)

    def finish(self) -> None:
        block(self._publisher.flush())
        self._team.finish()

    def leave(self, failure: BaseException | None) -> None:
        self._leaving = True
        self._wake()
        self._subscription.close()
        try:
            self._team.leave("" if failure is None else repr(failure))
        except TowlineError as error:
            if failure is None:
                _log.warning("leaving the team: %s", error)

    def join_threads(self) -> None:
        """After `leave`: waits for a listener that is running."""
        for thread in self._threads:
            thread.join()

    def _wake(self) -> None:
        self._team.aio.changed.notify()
        with self._changed:
            self._changed.notify_all()

    def _await(self, condition: Callable[[], bool], check: Callable[[], None]) -> None:
        with self._changed:
            while not condition():
                check()
                self._changed.wait()

    @contextlib.contextmanager
    def _alone(self, check: Callable[[], None]) -> Iterator[None]:
        with self._changed:
            self._await(lambda: not self._in_barrier, check)
            self._in_barrier = True
        try:
            yield
        finally:
            self._in_barrier = False
            self._wake()

    def _tell(self, call: Callable[[], None]) -> None:
        with self._telling:
            if not self._leaving:
                call()

    # These two end only with an exception, as they do after `leave`.

    def _read(self) -> None:
        while True:
            received = self._subscription.poll()
            if received and (event := self._parse(received.packet)):
                self._tell(partial(self._on_event, event))
            with self._changed:
                self._position = self._subscription.cursor.position
                self._changed.notify_all()

    def _watch(self) -> None:
        finished = False
        lost: set[int] = set()

        def has_news(team: team_pb2.TeamInfo) -> bool:
            return team.finished != finished or _lost_nodes(team) != lost

        while True:
            team = self._team.wait(has_news)
            known, lost = lost, _lost_nodes(team)
            for number in sorted(lost - known):
                reason = partial(str, team.nodes[number].failure)
                self._tell(partial(self._on_event, Event(NODE_LOST, number, 0, reason)))
            if team.finished and not finished:
                finished = True
                with self._changed:
                    while self._position < team.position and not self._leaving:
                        self._changed.wait()
                self._tell(self._on_finish)

    def _parse(self, packet: Packet) -> Event | None:
        """None for what is no event of another node."""
        try:
            message = from_packet(packet, ChainEvent)
        except InvalidArgumentError:
            return None
        name, node_id, payload = message.name, message.node_id, message.payload
        if not packet.type or node_id == self.node_id or name.startswith("towline."):
            return None
        return Event(name, node_id, message.total_step, partial(decode, payload), len(packet.data))
