"""The coordinator's folder of blobs, where this machine can see it. See BlobStore in blob.proto."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import io
import os
import sys
import weakref
from collections.abc import Iterator

from towline._base import mapping
from towline._base.limits import MIB
from towline._base.pieces import FilePieces, Pieces, write_all
from towline._base.values import random_id
from towline.errors import (
    DataLossError,
    FailedPreconditionError,
    ResourceExhaustedError,
    UnavailableError,
)
from towline.v1 import blob_pb2
from towline.v1.packet_pb2 import BlobRef

_RANDOM_NAME_ZEROS = bytes(16)
_STEP_BYTES = 8 * MIB
_HELPED_BYTES = 64 * MIB
_HASH_STEP_BYTES = MIB // 4  # It stays in the processor's cache.


def has_digest(blob: BlobRef) -> bool:
    return not blob.sha256.startswith(_RANDOM_NAME_ZEROS)


def random_name(size: int) -> BlobRef:
    return BlobRef(sha256=_RANDOM_NAME_ZEROS + os.urandom(16), size_bytes=size)


def name_of(content: Pieces) -> BlobRef:
    digest = hashlib.sha256()
    for piece in content.cut(_HASH_STEP_BYTES):
        digest.update(piece)
    return BlobRef(sha256=digest.digest(), size_bytes=len(content))


def is_content(content: Pieces, blob: BlobRef) -> bool:
    if len(content) != blob.size_bytes:
        return False
    return not has_digest(blob) or name_of(content).sha256 == blob.sha256


class Draft:
    """A file that is to become a blob. `close` removes it unless it has."""

    def __init__(self, path: bytes, fd: int) -> None:
        self.name = os.path.basename(path).decode()
        self.fd = fd
        self.close = weakref.finalize(self, _discard, path, fd)


def _discard(path: bytes, fd: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    os.close(fd)


class Folder:
    """Thread-safe. A shortage of room is an UnavailableError."""

    def __init__(self, store: blob_pb2.BlobStore) -> None:
        self.is_scratch = bool(store.spares)
        self._store = store
        # Whoever may read the folder must be able to read its files, and the coordinator above all.
        folder = os.stat(store.folder)
        self._mode = 0o644 if folder.st_uid != os.geteuid() or folder.st_mode & 0o044 else 0o600
        self._spares: dict[int, list[bytes]] = {}  # By the bit length of their sizes.

    def open(self, blob: BlobRef) -> io.FileIO:
        path = self._path(blob)
        return mapping.open_locked(path) if self.is_scratch else io.FileIO(path)

    def room_bytes(self) -> int:
        status = os.statvfs(self._store.folder)
        if not status.f_blocks:  # It does not tell, and so has room until a write fails.
            return sys.maxsize
        return status.f_bavail * status.f_frsize - self._store.reserved_bytes

    def write_scratch(self, blob: BlobRef, content: Pieces) -> None:
        path = self._path(blob)
        with self._explaining(len(content)):
            is_spare = self._take_spare(len(content), path)
            fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                mapping.lock(fd, path)
                if not is_spare or os.fstat(fd).st_size != len(content):
                    self._allocate(fd, len(content))
                self._fill(fd, content, is_new=not is_spare)
            except BaseException:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
                raise
            finally:
                os.close(fd)

    def write_draft(self, content: Pieces) -> tuple[Draft, BlobRef]:
        """Names the blob by what was written, which nobody can change any more."""
        path = os.path.join(self._store.drafts, random_id().encode())
        with self._explaining(len(content)):
            draft = Draft(path, os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))
            try:
                with contextlib.suppress(OSError):  # Some shared filesystems have no locks.
                    fcntl.flock(draft.fd, fcntl.LOCK_SH)
                with contextlib.suppress(OSError):  # Or no modes.
                    os.fchmod(draft.fd, self._mode)
                self._allocate(draft.fd, len(content))
                self._fill(draft.fd, content, is_new=True)
                return draft, name_of(FilePieces(draft.fd))
            except BaseException:
                draft.close()
                raise

    def sync(self, draft: Draft) -> None:
        with self._explaining(0):
            if self._store.syncs:
                os.fsync(draft.fd)

    def _path(self, blob: BlobRef) -> bytes:
        return self._store.folder + b"/" + blob.sha256.hex().encode()

    def _take_spare(self, size: int, path: bytes) -> bool:
        for looks_again in False, True:
            if looks_again:
                self._list_spares()
            with contextlib.suppress(KeyError, IndexError):  # There are no more of about this size.
                while True:
                    spare = self._store.spares + b"/" + self._spares[size.bit_length()].pop()
                    with contextlib.suppress(FileNotFoundError):  # Another was quicker.
                        os.rename(spare, path)
                        return True
        return False

    def _list_spares(self) -> None:
        spares: dict[int, list[bytes]] = {}
        with contextlib.suppress(FileNotFoundError):  # The coordinator is starting again.
            for name in os.listdir(self._store.spares):
                spares.setdefault(int(name.partition(b".")[0]).bit_length(), []).append(name)
        self._spares = spares

    def _drop_spares(self) -> None:
        for name in os.listdir(self._store.spares) if self.is_scratch else []:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._store.spares + b"/" + name)

    def _allocate(self, fd: int, size: int) -> None:
        more_bytes = size - os.fstat(fd).st_size
        if more_bytes > self.room_bytes():
            self._drop_spares()
            if more_bytes > self.room_bytes():
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.ftruncate(fd, size)
        mapping.allocate(fd, size)

    def _fill(self, fd: int, content: Pieces, is_new: bool) -> None:
        written = 0
        with contextlib.ExitStack() as helping:
            if is_new and len(content) >= _HELPED_BYTES:
                helping.enter_context(mapping.filling_from_the_end(fd, len(content)))
            for piece in content.cut(_STEP_BYTES):
                write_all(fd, piece)
                written += len(piece)
                if self._store.syncs and (len(piece) >= MIB or written == len(content)):
                    mapping.start_writeback(fd)
        if written != len(content):
            raise DataLossError("the content shrank while it was being stored")

    @contextlib.contextmanager
    def _explaining(self, size: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = os.fsdecode(self._store.folder)
            if error.errno in (errno.ENOENT, errno.ESTALE):
                raise FailedPreconditionError(f"the coordinator has left {where}") from error
            message = f"cannot store {size} bytes in {where}: {error.strerror}"
            status = os.statvfs(self._store.folder)
            if size + self._store.reserved_bytes > status.f_blocks * status.f_frsize > 0:
                raise ResourceExhaustedError(f"{message}, and they would never fit") from error
            raise UnavailableError(message) from error
