"""Writes and reads blobs by the quickest way that there is."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
from collections.abc import AsyncIterator, Callable
from typing import Protocol

from towline._base import limits, mapping
from towline._base.pieces import FilePieces, Pieces
from towline._base.waiting import NEVER, blocking, deadline_after, in_thread
from towline._formats.encoded import Encoded
from towline._net.channel import Channel
from towline.blobs._cache import Cache
from towline.blobs._folder import Folder, has_digest, is_content, name_of, random_name
from towline.blobs._service import Service
from towline.codec import Lease, Packet, Payload, Prepared, Stored
from towline.errors import DataLossError, FailedPreconditionError, UnavailableError
from towline.v1 import blob_pb2
from towline.v1.packet_pb2 import BlobRef

# The most that data gains in a packet.
_FRAMING_BYTES = 8


class Lessor(Protocol):
    def lease(self, blob: BlobRef) -> Lease:
        """It begins ahead of every later call and acknowledgement."""

    async def is_present(self, lease: Lease, deadline: float) -> bool: ...


class AsyncBlobs:
    """Rides through an outage, or a full disk, for up to `patience` seconds.

    A blob that nothing names is deleted after some minutes. Thread-safe.
    """

    def __init__(self, channel: Channel, lessor: Lessor, patience: float) -> None:
        self.lease = lessor.lease
        self._lessor = lessor
        self._service = Service(channel, patience)
        self._cache: Cache | None = None

    async def put(self, data: bytes, timeout: float | None = None) -> BlobRef:
        """Stores data, unless the coordinator has it already."""
        return await self._put(Pieces([data]), deadline_after(timeout))

    async def put_file(self, path: str | os.PathLike[str], timeout: float | None = None) -> BlobRef:
        """Stores a file's content, unless the coordinator has it already."""
        with open(path, "rb") as file:
            return await self._put(FilePieces(file.fileno()), deadline_after(timeout))

    async def get(self, blob: BlobRef, timeout: float | None = None) -> bytes:
        """A blob's content."""
        return await self._get(blob, deadline_after(timeout))

    async def read(
        self, blob: BlobRef, write: Callable[[bytes], object], timeout: float | None = None
    ) -> None:
        """Gives the pieces to `write`. Raises DataLossError after them if the digest is wrong."""
        deadline = deadline_after(timeout)
        async with self._file(blob, deadline) as fd:
            if fd is None:
                return await self._download(blob, write, deadline)
            pieces = FilePieces(fd).cut(limits.BLOB_PIECE_BYTES)
            check = _Check(write)
            while piece := await in_thread(next, pieces, b""):
                check.write(bytes(piece))
        return await self._conclude(blob, check.matches(blob), deadline)

    async def keep(self, blob: BlobRef, timeout: float | None = None) -> None:
        """Starts a blob's grace period anew. Raises NotFoundError if it is gone."""
        await self._keep(blob, deadline_after(timeout))

    # The rest is for this package.

    def use_cache(self) -> None:
        """For a worker: what it fetches or makes stays on this machine for a while."""
        self._cache = Cache()

    async def folder(self, deadline: float = NEVER) -> Folder | None:
        return await self._service.folder(deadline)

    async def store(self, content: Pieces, deadline: float = NEVER) -> Lease:
        limits.check_limit("a blob", len(content), limits.MAX_BLOB_BYTES, "bytes")

        async def write() -> Lease:
            try:
                folder = await self.folder(deadline)
                if folder is None:
                    return await self._upload(content, deadline)
                if not folder.is_scratch:
                    return await self._install(folder, content, deadline)
                lease = self.lease(random_name(len(content)))
                await in_thread(folder.write_scratch, lease.blob, content)
                return lease
            except FailedPreconditionError as error:
                if type(error) is not FailedPreconditionError:
                    raise
                self._service.forget_store()  # The coordinator has restarted.
                raise UnavailableError(str(error)) from error

        return await self._service.persist(write, deadline)

    async def view(
        self, blob: BlobRef, deadline: float = NEVER, *, store_ends: bool = False
    ) -> memoryview:
        """A blob's content as writable memory of the caller's own, which outlasts the blob."""
        async with self._file(blob, deadline) as fd:
            if fd is not None:
                # A mapping keeps the room on the disk, which the store may need.
                disk = os.fstatvfs(fd)
                has_room = 4 * disk.f_bavail >= min(disk.f_blocks, (64 << 30) // disk.f_frsize)
                view = mapping.load(fd, may_map=has_room or store_ends)
                await self._conclude(blob, is_content(Pieces([view]), blob), deadline)
                return view
        data = io.BytesIO()
        await self._download(blob, data.write, deadline)
        return data.getbuffer()

    async def deflate(
        self,
        payload: Prepared | Encoded,
        max_bytes: int,
        deadline: float = NEVER,
        *,
        stand_in: bool = False,
    ) -> Prepared:
        """`payload`, or if it is over `max_bytes` a copy whose data is in a blob.

        With `stand_in` that also goes for any large one, if the store's folder is at hand.
        """
        size = len(payload) + _FRAMING_BYTES if isinstance(payload, bytes) else payload.ByteSize()
        fits = size <= max_bytes
        if fits and not (stand_in and await self.stands_in(size, deadline)):
            return payload.packet() if isinstance(payload, Encoded) else payload
        if isinstance(payload, bytes):
            packet, data = Packet(), payload
        elif isinstance(payload, Encoded):
            packet, data = payload.label(), payload.data
        elif isinstance(payload, Stored) or payload.HasField("blob"):
            return payload
        else:
            packet, data = _without_content(payload), payload.data
        lease = await self.store(Pieces([data]), deadline)
        packet.blob.CopyFrom(lease.blob)
        packet.blob.stands_in = size + _FRAMING_BYTES <= max_bytes
        return Stored(packet, lease)

    async def stands_in(self, size: int, deadline: float = NEVER) -> bool:
        return size >= limits.LARGE_VALUE_BYTES and await self.folder(deadline) is not None

    async def load(self, packet: Packet, deadline: float = NEVER) -> Payload:
        """`packet`, or if it names a blob a copy with the data."""
        if not packet.HasField("blob"):
            return packet
        whole, data = _without_content(packet), await self._get(packet.blob, deadline)
        if not whole.ByteSize():
            return data
        whole.data = data
        return whole

    async def leaves(self, packet: Packet, leave_blobs: bool, deadline: float = NEVER) -> bool:
        """Whether the caller gets the packet's blob as a reference, and a grace period to read it.
        A stand-in is fetched in any case: it would have been data."""
        if not (leave_blobs and packet.HasField("blob")) or packet.blob.stands_in:
            return False
        await self._keep(packet.blob, deadline)
        return True

    async def inflate(self, packet: Packet, deadline: float = NEVER) -> Packet:
        """As `load`."""
        whole = await self.load(packet, deadline)
        return Packet(data=whole) if isinstance(whole, bytes) else whole

    def close(self) -> None:
        self._service.close()

    async def _put(self, content: Pieces, deadline: float) -> BlobRef:
        lease = await self.store(content, deadline)
        await self._keep(lease.blob, deadline)
        return lease.blob

    async def _keep(self, blob: BlobRef, deadline: float) -> None:
        request = blob_pb2.KeepBlobRequest(blob=blob)
        await self._service.call("KeepBlob", request, blob_pb2.KeepBlobResponse, deadline)

    async def _install(self, folder: Folder, content: Pieces, deadline: float) -> Lease:
        draft, blob = await in_thread(folder.write_draft, content)
        with contextlib.closing(draft):
            lease = self.lease(blob)
            if not await self._lessor.is_present(lease, deadline):
                await in_thread(folder.sync, draft)
                await self._service.install(blob, draft.name, deadline)
        return lease

    async def _upload(self, content: Pieces, deadline: float) -> Lease:
        lease = self.lease(await in_thread(name_of, content))
        if not await self._lessor.is_present(lease, deadline):
            await self._service.send(lease.blob, content, deadline)
        if self._cache:
            await in_thread(self._cache.add, lease.blob, content)
        return lease

    async def _get(self, blob: BlobRef, deadline: float) -> bytes:
        async with self._file(blob, deadline) as fd:
            if fd is not None:
                data = await in_thread(_read_all, fd)
                await self._conclude(
                    blob, await in_thread(is_content, Pieces([data]), blob), deadline
                )
                return data
        whole = io.BytesIO()
        await self._download(blob, whole.write, deadline)
        return whole.getvalue()

    @contextlib.asynccontextmanager
    async def _file(self, blob: BlobRef, deadline: float) -> AsyncIterator[int | None]:
        """Gives the blob's file in the store's folder or in the cache, or else None."""
        file = None
        if folder := await self.folder(deadline):
            with contextlib.suppress(OSError):  # The coordinator will say what is wrong.
                file = folder.open(blob)
        elif self._cache:
            file = await self._cache.open(blob, lambda write: self._download(blob, write, deadline))
        with file or contextlib.nullcontext():
            yield file.fileno() if file else None

    async def _download(
        self, blob: BlobRef, write: Callable[[bytes], object], deadline: float
    ) -> None:
        check = _Check(write)
        await self._service.receive(blob, check.write, deadline)
        await self._conclude(blob, check.matches(blob), deadline)

    async def _conclude(self, blob: BlobRef, matches: bool, deadline: float) -> None:
        if matches:
            return
        request = blob_pb2.CheckBlobRequest(blob=blob)
        await self._service.call("CheckBlob", request, blob_pb2.CheckBlobResponse, deadline)
        raise DataLossError(
            f"blob {blob.sha256.hex()} does not match its digest; send its data again"
        )


class Blobs:
    """AsyncBlobs, blocking."""

    def __init__(self, aio: AsyncBlobs) -> None:
        self.aio = aio

    put = blocking(AsyncBlobs.put)
    put_file = blocking(AsyncBlobs.put_file)
    get = blocking(AsyncBlobs.get)
    read = blocking(AsyncBlobs.read)
    keep = blocking(AsyncBlobs.keep)


class _Check:
    """Hashes what passes through it."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self._digest = hashlib.sha256()
        self._size = 0

    def write(self, piece: bytes) -> None:
        self._digest.update(piece)
        self._size += len(piece)
        self._write(piece)

    def matches(self, blob: BlobRef) -> bool:
        is_same = self._digest.digest() == blob.sha256 or not has_digest(blob)
        return is_same and self._size == blob.size_bytes


def _read_all(fd: int) -> bytes:
    with open(fd, "rb", buffering=0, closefd=False) as file:
        file.seek(0)
        return file.readall()


def _without_content(packet: Packet) -> Packet:
    copy = Packet(type=packet.type, metadata=packet.metadata)
    if packet.HasField("timestamp"):
        copy.timestamp.CopyFrom(packet.timestamp)
    return copy
