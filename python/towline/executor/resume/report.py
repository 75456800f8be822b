"""What a run says about resuming, on the logger `towline`."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Collection

from towline.executor.identity import Unidentifiable
from towline.executor.options import Settings
from towline.executor.resume.history import History

_log = logging.getLogger("towline")

_MOST_NAMED = 5
_MOST_INDICES = 32
_MOST_WARNINGS = 100


class Report:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._warned: set[tuple[str, str]] = set()

    def unidentified(self, title: str, reason: Unidentifiable) -> None:
        if len(self._warned) < _MOST_WARNINGS and (title, str(reason)) not in self._warned:
            self._warned.add((title, str(reason)))
            _log.warning("towline: a call of %s runs again in every run: %s", title, reason)

    def summary(self, reused: int, calls: int, history: History, is_last: bool) -> None:
        self._say(
            f"{reused} of {calls} calls{'' if is_last else ' so far'} are reused"
            + _listed("changed", history.changed)
            + _listed("reused without the file", history.ledger.gone)
        )

    def strays(self, indices: list[int]) -> None:
        command = ["towline", "cancel", str(self._settings.group)]
        for name in "address", "join":
            if value := self._settings.endpoint[name]:
                command += f"--{name}", str(value)
        if len(indices) <= _MOST_INDICES:
            command += [f"--index={index}" for index in indices]
        self._say(
            f"still running, but not asked for so far: {len(indices)} of an earlier run's calls; "
            f"to free their slots: {shlex.join(command)}"
        )

    def _say(self, text: str) -> None:
        _log.warning("towline: group %s: %s", self._settings.group, text)


def _listed(title: str, things: Collection[str]) -> str:
    names = list(things)
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return f"; {title}: {', '.join(names[:_MOST_NAMED])}{more}" if names else ""
