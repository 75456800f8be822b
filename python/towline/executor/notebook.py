"""Stops the calls of a notebook's cell that is interrupted, and no others."""

from __future__ import annotations

import bisect
import contextlib
import threading
import weakref
from typing import Any

from towline._session.fixed_group import FixedGroup
from towline.errors import TowlineError
from towline.executor.groups import Groups

_MOST_STALE = 64


class Cells:
    """A cell's calls are those that it has made, and those of the cell whose call it waits for.

    What the threads of earlier cells make meanwhile belongs to none.
    """

    def __init__(self, shell: Any, groups: Groups) -> None:
        self._groups = groups
        self._starts = {group: [0] for group in groups.all}  # The first place of each cell.
        self._old_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._strays: set[tuple[FixedGroup, int]] = set()
        groups.on_added = self._note
        self._events = shell.events
        self._hooks = {"pre_run_cell": self._begin, "post_run_cell": self._end}
        for event, hook in self._hooks.items():
            self._events.register(event, hook)

    def close(self) -> None:
        for event, hook in self._hooks.items():
            self._events.unregister(event, hook)

    def _begin(self, *_: object) -> None:
        if not self._groups.has_calls():
            self._starts = {group: [] for group in self._starts}
            self._strays = set()
        self._groups.interrupted = None
        self._old_threads = weakref.WeakSet({*threading.enumerate()} - {threading.current_thread()})
        for group, starts in self._starts.items():
            starts.append(group.next_place())

    def _note(self, group: FixedGroup, places: range) -> None:
        if threading.current_thread() in self._old_threads:
            strays = self._strays
            if len(strays) > _MOST_STALE + 2 * sum(len(each.owners) for each in self._starts):
                strays -= {task for task in strays.copy() if task[1] not in task[0].owners}
            strays.update((group, place) for place in places)

    def _end(self, result: Any) -> None:
        if not isinstance(getattr(result, "error_in_exec", None), KeyboardInterrupt):
            return
        cells = {len(self._starts[self._groups.own])}
        if self._groups.interrupted:
            cells.add(self._cell_of(*self._groups.interrupted))
        for group in self._starts:
            places = [
                place
                for place in group.calls()
                if self._cell_of(group, place) in cells and (group, place) not in self._strays
            ]
            with contextlib.suppress(TowlineError):
                self._groups.cancel(group, places, only_unstarted=False)

    def _cell_of(self, group: FixedGroup, place: int) -> int:
        return bisect.bisect_right(self._starts[group], place)
