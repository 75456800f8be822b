"""Records, in the worker, the states in which a call has left the files that it names.

A record is JSON: a list of the format's number, the call and its revision in hex, the machine, the
time at which the call began, and a `Seen` for each file by its lasting name.
"""

from __future__ import annotations

import collections
import contextlib
import fnmatch
import functools
import glob
import hashlib
import itertools
import os
import stat
import time
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

FORMAT = 1

# In a path, what follows this is the file's lasting name, which a move of the checkout keeps.
MARK = "/./"

# The state of a file that the call has made, and of a folder that there was no time to read.
OUTPUT, UNKNOWN = ["output"], ["unknown"]

_MAX_COMPARED_BYTES = 4 * 1024 * 1024  # Of a file, or of all files in a folder.
_MAX_COMPARED_FILES = 256
_MAX_ENTRIES = 10_000
_MAX_CACHED = 65_536

# A folder that takes longer to read, and that many calls name, is read for a twentieth of the time.
_SLOW_SECONDS = 0.001
_REST_FACTOR = 20
_READS_BEFORE_REST = 4

Signature = tuple[int, ...]

# ["content", size, digest], ["large", size, mtime, inode, ctime] or ["folder", digest].
State = list[Any]


class Look(NamedTuple):
    """A file or folder at one moment. Any write changes `signature`, as far as clocks tell."""

    state: State
    signature: object
    entries: dict[str, os.stat_result] | None = None


class Seen(NamedTuple):
    """What a record has of a file.

    Attributes:
        state: After the call, or None if there was no such file.
        write: Is empty unless it changed during the call. Calls that have merely seen the same edit
            have the same.
        outputs: What the call has made in a folder. `state` is of the rest.
    """

    state: State | None
    write: str
    outputs: list[str]


class Observation(NamedTuple):
    time_ns: int
    looks: dict[str, Look | None]  # By path.


_digests: dict[Signature, str] = {}

# By path: how often it was read, its own signature and look at the last time, and until when.
_slow_folders: dict[str, tuple[int, Signature, Look, float]] = {}


def observe(paths: Iterable[str]) -> Observation:
    """Is called before the call."""
    return Observation(time.time_ns(), {path: _look_sparingly(path) for path in paths})


def record(call: bytes, revision: bytes, before: Observation) -> bytes:
    """Is called after the call has succeeded. Returns what `Ledger.add` takes."""
    import json

    files = {
        name: _compare(call, path, before.looks[path], _look_sparingly(path))
        for name, path in by_name(before.looks).items()
    }
    fields = [FORMAT, call.hex(), revision.hex(), machine(), before.time_ns, files]
    return json.dumps(fields, separators=(",", ":")).encode()


def name_of(path: str) -> str:
    _, mark, name = path.partition(MARK)
    return os.path.normpath(name if mark else path)


def by_name(paths: Iterable[str]) -> dict[str, str]:
    """Of several files with one name, all but the first go by their whole paths."""
    named: dict[str, str] = {}
    for path in sorted(paths):
        first = named.setdefault(name_of(path), path)
        if first != path and os.path.normpath(first) != os.path.normpath(path):
            named[path] = path
    return named


@functools.cache
def machine() -> str:
    """Is the same for processes that certainly see the same files."""
    try:
        return f"{os.uname().nodename} {os.readlink('/proc/self/ns/mnt')}"
    except OSError:
        return os.uname().nodename


def signature_of(status: os.stat_result) -> Signature:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_settled(status: os.stat_result) -> bool:
    """Whether the next write will change its times. One in the same tick of the clock would not."""
    tick_ns = 50_000_000 if status.st_ctime_ns % 10**9 else 2 * 10**9
    return time.time_ns() - status.st_ctime_ns > tick_ns


def look_at(path: str) -> Look | None:
    """Returns None unless there is a regular file or a folder. A wildcard is like a folder."""
    folder, wildcard = _split(path)
    try:
        status = os.stat(folder)
    except (OSError, ValueError):
        return None
    if stat.S_ISREG(status.st_mode) and not wildcard:
        return Look(_file_state(path, status), signature_of(status))
    if not stat.S_ISDIR(status.st_mode):
        return None
    entries = dict(matches(path)) if wildcard else _list(path)
    signatures = [signature_of(entry) for entry in entries.values() if stat.S_ISREG(entry.st_mode)]
    return Look(folder_state(path, entries), hash(tuple(signatures)), entries)


def matches(path: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yields the first entries that a wildcard stands for."""
    folder, wildcard = _split(path)
    if "**" in wildcard:  # glob would search without a limit.
        entries = _list(folder)
        yield from ((n, entries[n]) for n in fnmatch.filter(entries, wildcard.replace("**/", "*")))
    else:
        for name in itertools.islice(glob.iglob(wildcard, root_dir=folder), _MAX_ENTRIES):
            with contextlib.suppress(OSError):
                yield name, os.stat(f"{folder}/{name}")


def _split(path: str) -> tuple[str, str]:
    """Returns what comes before a wildcard, and that or else ""."""
    if "*" not in path or os.path.lexists(path):
        return path, ""
    end = path.rfind("/", 0, path.index("*")) + 1
    return path[:end], path[end:]


def folder_state(
    path: str, entries: dict[str, os.stat_result], without: Collection[str] = ()
) -> State:
    path, names = _split(path)[0], sorted(entries.keys() - without)
    files = {name: entries[name] for name in names if stat.S_ISREG(entries[name].st_mode)}
    size = sum(status.st_size for status in files.values())
    if len(files) <= _MAX_COMPARED_FILES and size <= _MAX_COMPARED_BYTES:
        states = [_file_state(f"{path}/{name}", status)[:3] for name, status in files.items()]
    else:
        states = [[status.st_size, status.st_mtime_ns] for status in files.values()]
    return ["folder", _digest(ascii((names, [*files], states)).encode())]


def _file_state(path: str, status: os.stat_result) -> State:
    if status.st_size <= _MAX_COMPARED_BYTES:
        if digest := _digests.get(signature := signature_of(status)):
            return ["content", status.st_size, digest]
        settled = is_settled(status)
        if digest := _digest_file(path, _MAX_COMPARED_BYTES):
            if len(_digests) >= _MAX_CACHED:
                _digests.clear()
            if settled:
                _digests[signature] = digest
            return ["content", status.st_size, digest]
    return ["large", status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns]


def _digest_file(path: str, size: int) -> str | None:
    try:
        with open(path, "rb") as file:
            return _digest(file.read(min(size, os.fstat(file.fileno()).st_size)))
    except OSError:
        return None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _list(path: str) -> dict[str, os.stat_result]:
    """Returns the first entries at any depth, always in the same order."""
    entries: dict[str, os.stat_result] = {}
    waiting, visited = collections.deque([""]), set()
    while waiting and len(entries) < _MAX_ENTRIES:
        folder = waiting.popleft()
        try:
            names = sorted(os.listdir(f"{path}/{folder}"))
        except OSError:
            continue
        for name in names:
            if name.startswith(".") or name == "__pycache__":
                continue
            try:
                status = entries[folder + name] = os.stat(f"{path}/{folder}{name}")
            except OSError:
                continue
            if stat.S_ISDIR(status.st_mode) and (status.st_dev, status.st_ino) not in visited:
                visited.add((status.st_dev, status.st_ino))
                waiting.append(f"{folder}{name}/")
            if len(entries) >= _MAX_ENTRIES:
                break
    return entries


def _look_sparingly(path: str) -> Look | None:
    """A look that is out of date makes the call seem older than it is, and at worst run again."""
    try:
        status = os.stat(_split(path)[0])
    except (OSError, ValueError):
        return None
    if not stat.S_ISDIR(status.st_mode):
        return look_at(path)
    began, own, reads = time.monotonic(), signature_of(status), 0
    if known := _slow_folders.pop(path, None):
        reads, signature, last, until = known
        if reads >= _READS_BEFORE_REST and began < until:
            _slow_folders[path] = known
            return last if signature == own else Look(UNKNOWN, own)
    look = look_at(path)
    if look and (seconds := time.monotonic() - began) > _SLOW_SECONDS:
        if len(_slow_folders) >= 16:
            del _slow_folders[next(iter(_slow_folders))]
        _slow_folders[path] = reads + 1, own, look, began + seconds * _REST_FACTOR
    return look


def _compare(call: bytes, path: str, before: Look | None, after: Look | None) -> Seen:
    if after is None:
        return Seen(None, "", [])
    own = _digest(call)[:12]
    if before is None:
        return Seen(OUTPUT, own, [])
    if before[:2] == after[:2]:
        return Seen(after.state, "", [])
    write = _digest(ascii((before[:2], after[:2])).encode())[:12]
    if before.entries is not None and after.entries is not None:
        outputs = sorted(after.entries.keys() - before.entries.keys())
        if 0 < len(outputs) <= _MAX_COMPARED_FILES:
            return Seen(folder_state(path, after.entries, outputs), write, outputs)
    elif before.state[0] == after.state[0] == "content" and before.state[1] < after.state[1]:
        if _digest_file(path, before.state[1]) == before.state[2]:  # It is appended to, as a log.
            return Seen(after.state, own, [])
    return Seen(after.state, write, [])
