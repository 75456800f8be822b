"""Opens an Executor's named group, and deals with what earlier runs have left in it."""

from __future__ import annotations

import contextlib
import time

from towline._base.waiting import block
from towline.errors import TowlineError
from towline.executor.groups import Groups
from towline.executor.options import Settings
from towline.executor.resume.history import History
from towline.executor.resume.naming import Namer
from towline.executor.resume.report import Report
from towline.v1 import group_pb2, task_pb2

# Tells its groups from those of other programs.
_NOTE = b"towline.Executor"

# A shorter run says what is reused only at its end.
_QUIET_SECONDS = 2.0


class Resumption(Namer):
    """Its Sender's lock guards it, but `tell` is for the thread that does the chores."""

    def __init__(self, groups: Groups, settings: Settings) -> None:
        """Opens the group, and cancels what an earlier run has left that is of no use."""
        self._groups, client = groups, groups.client
        group = groups.open(group_pb2.GroupRef(name=settings.group), _NOTE)
        info = block(client.get_group(group.id))
        if info.note != _NOTE:
            groups.close(group, RuntimeError)
            raise ValueError(
                f"the group {settings.group!r} is not an Executor's; choose another name"
            )
        if info.counts.waiting or info.counts.running:
            block(client.cancel(group.id, only_unstarted=not settings.is_embedded))
            info = block(client.get_group(group.id))
        group.begin(info)

        # The indices of the calls that have gone on without their script.
        self._left = (
            [t.index for t in block(client.get_tasks(group.id))] if info.counts.running else []
        )
        self._is_resumed = bool(info.counts.total)
        self._quiet_until = time.monotonic() + _QUIET_SECONDS
        self._has_told = False
        self._calls_seen = 0
        super().__init__(
            group, settings, History(client, group.id, self._is_resumed), Report(settings)
        )

    def tell(self, *, is_last: bool) -> None:
        """Call it now and then. It says what is reused at the first pause, and at last, when it
        also ends what earlier runs have left running."""
        group = self.group
        calls, calls_before = group.next_place(), self._calls_seen
        self._calls_seen = calls
        is_due = not self._has_told and time.monotonic() >= self._quiet_until
        is_pause = is_due and calls == calls_before and not group.is_looking
        if not (self._is_resumed and calls and (is_last or is_pause)):
            return
        self._has_told = True
        self.report.summary(group.reused, calls, self.history, is_last)
        if self._left and not self._groups.broken:
            with contextlib.suppress(TowlineError):  # The feed tells of it.
                if is_last:  # Those that it has adopted have ended.
                    block(self._groups.client.cancel(group.id, self._left))
                elif strays := self._strays():
                    self.report.strays(strays)

    def _strays(self) -> list[int]:
        adopted = self.group.indices_of(self.group.calls())
        others = sorted(set(self._left).difference(adopted))
        tasks = block(self._groups.client.get_tasks(self.group.id, others)) if others else []
        return [task.index for task in tasks if task.state == task_pb2.TASK_STATE_RUNNING]
