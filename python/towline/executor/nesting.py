"""Where the calls go that a running call makes."""

from __future__ import annotations

import contextlib
import threading
import time

from towline._base.waiting import NEVER, block
from towline._session.fixed_group import FixedGroup
from towline._session.keyed_group import KeyedGroup
from towline.errors import TowlineError
from towline.executor import wire
from towline.executor.child.call import Surroundings
from towline.executor.child.host import Facts
from towline.executor.groups import Groups
from towline.v1 import group_pb2, task_pb2

_POLL_SECONDS = 0.002


def _has_ended() -> Exception:
    return RuntimeError("the call that has made these calls has ended")


class Nesting:
    """They are its children, so they go first and end with it. Those on actors, and all that an
    actor makes, must not hold it up, and are the process's own. Thread-safe.
    """

    def __init__(self, groups: Groups, surroundings: Surroundings) -> None:
        self.own_globals = surroundings.own_globals
        self._groups = groups
        self._surroundings = surroundings
        self._lock = threading.Lock()
        self._running: Facts | None = None  # Once it has made a call.
        self._children: KeyedGroup | None = None
        self._owed: list[int] = []  # Places of an actor's calls.
        self._calls_made = 0
        if life := surroundings.life:
            groups.own.lane.common.sponsor.CopyFrom(_task_of(life))
            groups.on_added, surroundings.settle = self._note, self._settle
            wire.bequeath(groups.own.id)

    def enter(self, *, as_child: bool) -> FixedGroup:
        """Returns the group for the next call."""
        surroundings, own = self._surroundings, self._groups.own
        with self._lock:
            if surroundings.life:
                if surroundings.host.is_open and not surroundings.at_end:
                    surroundings.host.was_used = True
                    surroundings.at_end.append(self._leave)
                return own
            if not self._running:
                self._running = surroundings.host.facts()
                surroundings.at_end.append(self._leave)
                own.lane.common.sponsor.CopyFrom(_task_of(self._running))
                self._groups.later(lambda: None)  # Its thread is to watch the slot.
            if not as_child:
                return own
            self._children = self._children or self._open(self._running)
            return self._children

    def await_children(self) -> None:
        if children := self._children:
            self._groups.wait(lambda: children.is_idle, children.settled, NEVER)

    def cancel_children(self, *, only_unstarted: bool) -> None:
        if children := self._children:
            self._groups.cancel(children, children.calls(), only_unstarted=only_unstarted)

    def _note(self, group: FixedGroup, places: range) -> None:
        """An actor's end waits for what its methods have begun, but not for its own threads."""
        if self._surroundings.is_in_method():
            with self._lock:
                self._calls_made += 1
                self._owed += places
                if len(self._owed) > 2 * len(group.owners):
                    self._owed = list(filter(group.owners.__contains__, self._owed))

    def _settle(self) -> int:
        with self._lock:
            count, owed, own = self._calls_made, self._owed.copy(), self._groups.own
        for place in owed:
            while place in own.owners:
                time.sleep(_POLL_SECONDS)
        return count

    def _open(self, parent: Facts) -> KeyedGroup:
        children = self._groups.open(group_pb2.GroupRef(parent=_task_of(parent)))
        children.lane.common.sponsor.CopyFrom(_task_of(parent))
        info = None
        if parent.attempt > 1:  # Nobody waits for those of an earlier attempt.
            block(self._groups.client.cancel(children.id))
            info = block(self._groups.client.get_group(children.id))
        children.begin(info)
        return children

    def _leave(self, succeeded: bool) -> None:
        try:
            if succeeded:
                self.await_children()
            with contextlib.suppress(TowlineError):  # Their futures tell of it.
                self._groups.own.await_acceptance()
        finally:
            with self._lock:
                if self._children:
                    self._groups.close(self._children, _has_ended)
                self._running = self._children = None


def _task_of(facts: Facts) -> task_pb2.TaskRef:
    return task_pb2.TaskRef(group_id=facts.group_id, index=facts.index)
