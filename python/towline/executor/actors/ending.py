"""Ends actors, once nothing that they have set going is left to do."""

from __future__ import annotations

import functools
import logging
import pickle
from collections.abc import Callable

from towline._base.waiting import block
from towline._session.fixed_group import End
from towline._session.settler import Chore
from towline.executor import wire
from towline.executor.actors.handle import ActorHandle, Address
from towline.executor.future import Call
from towline.executor.groups import Groups
from towline.executor.pickling import receiver
from towline.executor.sender import Sender
from towline.v1 import task_pb2

_log = logging.getLogger("towline")

# A round follows calls from one actor to the next. There is one for each actor, and this many more.
_SPARE_ROUNDS = 100


class Made:
    """An actor that this Executor has made, and has not seen the end of.

    Attributes:
        is_shared: Other processes may call it.
        kept: A handle, once nobody can tell who has one.
        calls_made: By its methods, when it was last asked.
    """

    def __init__(self, address: Address, life: Call) -> None:
        self.address, self.life = address, life
        self.was_called = self.is_shared = self.is_ending = False
        self.kept: ActorHandle | None = None
        self.calls_made = 0

    def share(self, kept: ActorHandle | None) -> None:
        self.is_shared, self.kept = True, kept or self.kept


class _Errand:
    """The owner of a task on an actor that is no call of the user's."""

    def __init__(self, lasting: set[int], on_end: Callable[[End], None] | None) -> None:
        self._lasting, self._on_end = lasting, on_end

    def _wants_output(self) -> bool:
        return False

    def _settle(self, place: int, end: End) -> Chore | None:
        self._lasting.discard(place)
        return self._on_end and functools.partial(self._on_end, end)


class Endings:
    """For the thread that does the chores.

    Actors may still be calling each other. So each is asked to wait for the calls that its methods
    have made, and to count those. That is repeated until a whole round brings no new count.
    """

    def __init__(self, groups: Groups, sender: Sender) -> None:
        self._groups, self._sender = groups, sender
        self._shared: list[Made] = []  # They stop together.
        self._unanswered = self._rounds = 0
        self._is_quiet = False

    def begin(self, made: Made) -> None:
        """It gets no more calls from this process."""
        groups = self._groups
        if made.is_ending or groups.own.closed:
            return
        made.is_ending = True
        if made.is_shared:
            self._shared.append(made)
            self._is_quiet, self._rounds = False, 0
            self._advance()
        elif made.was_called or not groups.cancel(
            groups.own, [made.address.place], only_unstarted=True
        ):
            self._ask(made)
            self._send(made, wire.STOP, b"")

    def _advance(self) -> None:
        while self._shared and not (self._unanswered or self._groups.own.closed):
            if not self._is_quiet and self._rounds < len(self._shared) + _SPARE_ROUNDS:
                self._is_quiet, self._rounds = True, self._rounds + 1
                for made in self._shared:
                    self._ask(made)
                continue
            if not self._is_quiet:
                titles = ", ".join(sorted({made.address.title for made in self._shared}))
                _log.warning(
                    "actors keep calling each other, and are ended all the same: %s", titles
                )
            for made in self._shared:
                self._send(made, wire.STOP, b"")
            self._shared.clear()

    def _ask(self, made: Made) -> None:
        # What another process has asked of an async actor may never end while that process lives.
        question = pickle.dumps((receiver.settle, (not made.is_shared,), {}))
        if self._lacks_resources(made):  # It may get those only when the others have ended.
            self._send(made, wire.METHOD, question)
        else:
            self._unanswered += 1
            self._send(made, wire.METHOD, question, functools.partial(self._hear, made))

    def _hear(self, made: Made, end: End) -> None:
        self._unanswered -= 1
        if isinstance(end, bytes) and (count := pickle.loads(end)) != made.calls_made:
            made.calls_made, self._is_quiet = count, False
        self._advance()

    def _lacks_resources(self, made: Made) -> bool:
        address = made.address
        if not address.options["resources"]:
            return False
        [life] = block(self._groups.client.get_tasks(address.group_id, [address.place]))
        return life.state == task_pb2.TASK_STATE_WAITING

    def _send(
        self, made: Made, role: int, payload: bytes, on_end: Callable[[End], None] | None = None
    ) -> None:
        own, recipe = self._groups.own, self._sender.recipes.plain(role, made.address.pin())
        own.add_last(recipe, payload, _Errand(own.lasting, on_end))
