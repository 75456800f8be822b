"""Decides, in the caller, whether the files of a finished call have changed since."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from typing import NamedTuple

from towline.executor.identity import files
from towline.executor.identity.files import Look, Seen, State

# A revision is a link in a chain, and then the digest of the changes that it was made for.
_HALF_BYTES = 12


class _Record(NamedTuple):
    revision: bytes
    machine: str
    began_ns: int
    files: dict[str, Seen]


class Ledger:
    """The records of earlier runs. For one thread at a time.

    Attributes:
        calls: Those that have a record.
        gone: The inputs that `revision` has missed. As in `towline map`, that is no change.
    """

    def __init__(self) -> None:
        self.gone: dict[str, None] = {}
        self._records: dict[bytes, list[_Record]] = {}
        self.calls = self._records.keys()
        # By a file's name: some of the calls that it has changed under, and of the changes.
        self._writes: dict[str, tuple[set[bytes], set[str]]] = {}

    def add(self, record: bytes) -> None:
        """Takes all records, oldest first, before the first `revision`. Raises ValueError."""
        import json

        try:
            number, call, revision, machine, began_ns, listed = json.loads(record)
            seen = {name: Seen(*fields) for name, fields in listed.items()}
            call, revision = bytes.fromhex(call), bytes.fromhex(revision)
        except (ValueError, TypeError, AttributeError):
            number = None
        if number != files.FORMAT:
            raise ValueError("a record of a call's files is damaged, or from a later Towline")
        self._records.setdefault(call, []).append(_Record(revision, machine, began_ns, seen))
        for name, file in seen.items():
            if file.write and not self._has_several_writers(name):
                calls, writes = self._writes.setdefault(name, (set(), set()))
                calls.add(call)
                writes.add(file.write)

    def revision(
        self, call: bytes, paths: Iterable[str], looks: dict[str, Look | None] | None = None
    ) -> tuple[bytes, str | None]:
        """Returns what goes into the task's key, and the name of a changed file if that is new.

        Give the same `looks`, at first empty, for calls that are submitted at one moment. Then a
        folder that they share is read only once.
        """
        if not (records := self._records.get(call)):
            return b"", None
        latest, looks = records[-1], {} if looks is None else looks
        changes, present = {}, set()
        for name, path in files.by_name(paths).items():
            # A string that named no file at the time is in no record, and is not watched.
            seen = latest.files.get(name) or latest.files.get(files.name_of(path))
            if not seen or seen.state == files.OUTPUT:
                continue
            if seen.write and self._has_several_writers(name):
                continue
            if path not in looks:
                looks[path] = files.look_at(path)
            if now := looks[path]:
                present |= {name, files.name_of(path)}
                if _differs(path, seen, now, latest):
                    changes[name] = now.state
        if not changes:
            for name, seen in latest.files.items():
                if seen.state and not (seen.write or name in present or os.path.exists(name)):
                    self.gone[name] = None
            return latest.revision, None
        cause = _digest(ascii(sorted(changes.items())).encode())
        if latest.revision[_HALF_BYTES:] == cause and _has_other_files(records, changes):
            return latest.revision, None
        revision = latest.revision
        while any(revision == earlier.revision for earlier in records):
            revision = _digest(revision + cause) + cause
        return revision, files.name_of(min(changes))

    def _has_several_writers(self, name: str) -> bool:
        calls, writes = self._writes.get(name, ((), ()))
        return len(calls) > 1 and len(writes) > 1


def _differs(path: str, seen: Seen, now: Look, record: _Record) -> bool:
    if seen.state is None:
        # If it was here already, then that worker cannot see it.
        return record.machine == files.machine() or _changed_ns(path) >= record.began_ns
    if seen.outputs and now.entries is not None:
        return seen.state != files.folder_state(path, now.entries, seen.outputs)
    return seen.state != now.state and not _is_copy(seen.state, now.state)


def _is_copy(before: State, now: State) -> bool:
    """Whether it is another large file, with the same size and time of modification."""
    return before[0] == "large" and before[:3] == now[:3] and before[3] != now[3]


def _changed_ns(path: str) -> int:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return 0


def _has_other_files(records: list[_Record], names: Iterable[str]) -> bool:
    """Whether a worker elsewhere ran the call again for those changes, and did not see them."""
    if len(records) < 2 or records[-1].machine == files.machine():
        return False
    before, after = records[-2].files, records[-1].files
    other_worker = records[-2].machine != records[-1].machine
    return other_worker or all(before.get(name) == after.get(name) for name in names)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:_HALF_BYTES]
