"""The blobs that this machine's workers have lately fetched or made. docs/cpp.md has its rules,
which the C++ worker follows too."""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import stat
import tempfile
import time
from collections.abc import Awaitable, Callable

from towline._base import mapping
from towline._base.limits import MIB
from towline._base.pieces import Buffer, FilePieces, Pieces, write_all
from towline._base.waiting import in_thread
from towline.blobs._folder import is_content
from towline.errors import TowlineError
from towline.v1.packet_pb2 import BlobRef

_MAX_DEFAULT_BYTES = 10 * 1024 * MIB
_KEEP_SECONDS = 3600
_POLL_SECONDS = 0.005
_STALL_SECONDS = 10

# It gives the checked content to the function that it is called with.
Fetch = Callable[[Callable[[Buffer], object]], Awaitable[None]]


class Cache:
    """Whatever goes wrong with it only makes it miss. Thread-safe."""

    def __init__(self) -> None:
        default = os.path.join(tempfile.gettempdir(), f"towline-cache-{os.geteuid()}")
        self._folder = os.environ.get("TOWLINE_CACHE") or default
        mib = os.environ.get("TOWLINE_CACHE_MIB", "")
        if mib and not mib.isdecimal():
            raise ValueError(f"$TOWLINE_CACHE_MIB must be a whole number, not {mib!r}")
        self._max_bytes = int(mib) * MIB if mib else None

    async def open(self, blob: BlobRef, fetch: Fetch) -> io.FileIO | None:
        """Returns a file with the content, which only one process of the machine fetches."""
        try:
            if file := await in_thread(self._find, blob):
                return file
            with contextlib.closing(await in_thread(self._claim, blob)) as part:
                if file := await in_thread(self._find, blob):
                    return file
                await in_thread(self._make_room, part, blob.size_bytes)
                await fetch(part.write)
                return part.finish()
        except TowlineError:
            raise
        except OSError:
            return None

    def add(self, blob: BlobRef, content: Pieces) -> None:
        with contextlib.suppress(OSError), contextlib.closing(self._claim(blob)) as part:
            self._make_room(part, blob.size_bytes)
            for piece in content.cut(8 * MIB):
                part.write(piece)
            part.finish().close()

    def _path(self, blob: BlobRef) -> str:
        with contextlib.suppress(FileExistsError):
            os.makedirs(self._folder, 0o700)
        status = os.lstat(self._folder)
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError(f"{self._folder} is not this user's alone")
        return os.path.join(self._folder, blob.sha256.hex())

    def _find(self, blob: BlobRef) -> io.FileIO | None:
        try:
            file = mapping.open_locked(self._path(blob))
        except FileNotFoundError:
            return None
        os.utime(file.fileno())
        if is_content(FilePieces(file.fileno()), blob):
            return file
        file.close()
        return None

    def _claim(self, blob: BlobRef) -> _Part:
        while not (part := _Part(self._path(blob))).lock():
            part.close()
        return part

    def _make_room(self, part: _Part, size: int) -> None:
        disk = os.statvfs(self._folder)
        most = self._max_bytes
        if most is None:
            most = min(disk.f_blocks * disk.f_frsize // 10, _MAX_DEFAULT_BYTES)
        files = []
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    if len(entry.name.partition(".")[0]) == 64:
                        files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        total = size + sum(file[1] for file in files)
        for used, file_size, path in sorted(files):
            if (total > most >= size or time.time() - used > _KEEP_SECONDS) and _evict(path):
                total -= file_size
        if total > most:
            raise OSError("the cache is full")
        os.ftruncate(part.fd, size)  # So that others count it.


class _Part:
    """A file that is being written, by whoever has its lock."""

    def __init__(self, final_path: str) -> None:
        self._final_path, self._path = final_path, f"{final_path}.part"
        self._is_ours = False
        self.fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        self._file = io.FileIO(self.fd, "r+")

    def lock(self) -> bool:
        """False if the last holder has taken the file away."""
        with contextlib.suppress(FileNotFoundError):
            while os.path.samestat(os.fstat(self.fd), os.stat(self._path)):
                try:  # It cannot wait for the lock, which stays for as long as the blob is read.
                    fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    if time.time() - os.fstat(self.fd).st_mtime > _STALL_SECONDS:
                        self.close()
                        raise  # Its writer may be frozen.
                    time.sleep(_POLL_SECONDS)
                else:
                    self._is_ours = os.path.samestat(os.fstat(self.fd), os.stat(self._path))
                    break
        return self._is_ours

    def write(self, piece: Buffer) -> None:
        write_all(self.fd, piece)

    def finish(self) -> io.FileIO:
        self._is_ours = False
        with contextlib.suppress(FileNotFoundError):  # Somebody has deleted the cache.
            os.rename(self._path, self._final_path)
        fcntl.flock(self.fd, fcntl.LOCK_SH)
        return io.FileIO(os.dup(self.fd))

    def close(self) -> None:
        if self._is_ours:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path)
        self._file.close()


def _evict(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.unlink(path)
    except (BlockingIOError, FileNotFoundError):
        return False
    return True
