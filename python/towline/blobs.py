"""Data that is too large for a packet. The client moves it by itself; these are for doing so by
hand, as for a file that should not be in memory all at once."""

from __future__ import annotations

import hashlib
import io
import os
import time
from collections.abc import Callable
from typing import TypeVar

from google.protobuf.message import Message

from towline._base.limits import BLOB_PIECE_BYTES, MAX_BLOB_BYTES, check_limit
from towline._base.waiting import NEVER, blocking, deadline_after, sleep
from towline._net.channel import Channel
from towline._net.link import LONGEST_PAUSE_SECONDS, SHORTEST_PAUSE_SECONDS
from towline.codec import Packet, Payload
from towline.errors import DataLossError, FailedPreconditionError, NotFoundError, UnavailableError
from towline.v1 import blob_pb2
from towline.v1.packet_pb2 import BlobRef

M = TypeVar("M", bound=Message)

# How often an upload begins again because the coordinator restarted and forgot it.
_MAX_UPLOAD_ATTEMPTS = 8


class AsyncBlobs:
    """Moves blobs 2 MiB at a time, and rides through an outage of up to `patience` seconds.

    A blob that nothing names is deleted after some minutes. Thread-safe.
    """

    def __init__(self, channel: Channel, patience: float = 60.0) -> None:
        self._channel = channel
        self._patience = patience

    async def put(self, data: bytes, timeout: float | None = None) -> BlobRef:
        """Stores data, unless the coordinator has it already."""
        return await self._put_data(data, deadline_after(timeout))

    async def put_file(self, path: str | os.PathLike[str], timeout: float | None = None) -> BlobRef:
        """Stores a file's content, unless the coordinator has it already."""
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            return await self._put(
                lambda offset: os.pread(file.fileno(), BLOB_PIECE_BYTES, offset),
                size,
                deadline_after(timeout),
            )

    async def get(self, blob: BlobRef, timeout: float | None = None) -> bytes:
        """A blob's content."""
        return await self._get_data(blob, deadline_after(timeout))

    async def read(
        self, blob: BlobRef, write: Callable[[bytes], object], timeout: float | None = None
    ) -> None:
        """Gives the pieces to `write`. Raises DataLossError after them if the digest is wrong."""
        await self._read(blob, write, deadline_after(timeout))

    async def keep(self, blob: BlobRef, timeout: float | None = None) -> None:
        """Starts a blob's grace period anew. Raises NotFoundError if it is gone."""
        await self._keep(blob, deadline_after(timeout))

    async def deflate(self, payload: Payload, max_bytes: int, deadline: float = NEVER) -> Payload:
        """`payload`, or if it is over `max_bytes` a copy whose data is in a blob."""
        if isinstance(payload, bytes):
            if len(payload) + 8 <= max_bytes:
                return payload
            return Packet(blob=await self._put_data(payload, deadline))
        if payload.ByteSize() <= max_bytes or payload.HasField("blob"):
            return payload
        packet = _without_content(payload)
        packet.blob.CopyFrom(await self._put_data(payload.data, deadline))
        return packet

    async def inflate(self, packet: Packet, deadline: float = NEVER) -> Packet:
        """`packet`, or if it names a blob a copy with the data."""
        if not packet.HasField("blob"):
            return packet
        whole = _without_content(packet)
        whole.data = await self._get_data(packet.blob, deadline)
        return whole

    async def _put_data(self, data: bytes, deadline: float) -> BlobRef:
        return await self._put(lambda at: data[at : at + BLOB_PIECE_BYTES], len(data), deadline)

    async def _put(self, piece_at: Callable[[int], bytes], size: int, deadline: float) -> BlobRef:
        check_limit("a blob", size, MAX_BLOB_BYTES, "bytes")
        digest = hashlib.sha256()
        for offset in range(0, size, BLOB_PIECE_BYTES):
            digest.update(piece_at(offset))
            await sleep(0)
        blob = BlobRef(sha256=digest.digest(), size_bytes=size)
        for _ in range(_MAX_UPLOAD_ATTEMPTS):
            try:
                await self._upload(blob, piece_at, deadline)
            except FailedPreconditionError as error:
                if type(error) is not FailedPreconditionError:
                    raise
            else:
                return blob
        raise UnavailableError("the coordinator kept restarting during the upload of a blob")

    async def _upload(
        self, blob: BlobRef, piece_at: Callable[[int], bytes], deadline: float
    ) -> None:
        try:
            # This also finds an upload that was finished just before its answer was lost.
            return await self._keep(blob, deadline)
        except NotFoundError:
            request = blob_pb2.WriteBlobRequest(upload_id=os.urandom(16).hex())
        for offset in range(0, max(blob.size_bytes, 1), BLOB_PIECE_BYTES):
            request.offset = offset
            request.data = piece_at(offset)
            if offset + BLOB_PIECE_BYTES >= blob.size_bytes:
                request.finish.CopyFrom(blob)
            await self._call("WriteBlob", request, blob_pb2.WriteBlobResponse, deadline)
        return None

    async def _keep(self, blob: BlobRef, deadline: float) -> None:
        request = blob_pb2.KeepBlobRequest(blob=blob)
        await self._call("KeepBlob", request, blob_pb2.KeepBlobResponse, deadline)

    async def _get_data(self, blob: BlobRef, deadline: float) -> bytes:
        data = io.BytesIO()
        await self._read(blob, data.write, deadline)
        return data.getvalue()

    async def _read(self, blob: BlobRef, write: Callable[[bytes], object], deadline: float) -> None:
        request = blob_pb2.ReadBlobRequest(blob=blob)
        digest = hashlib.sha256()
        while request.offset < blob.size_bytes:
            response = await self._call("ReadBlob", request, blob_pb2.ReadBlobResponse, deadline)
            if not (piece := response.data):
                break
            digest.update(piece)
            write(piece)
            request.offset += len(piece)
        if request.offset != blob.size_bytes or digest.digest() != blob.sha256:
            raise DataLossError(
                f"blob {blob.sha256.hex()} does not match its digest; send its data again"
            )

    async def _call(self, method: str, request: Message, response: type[M], deadline: float) -> M:
        give_up = NEVER
        pause = SHORTEST_PAUSE_SECONDS
        while True:
            try:
                return await self._channel.call(
                    f"BlobService/{method}", request, response, deadline
                )
            except UnavailableError:
                now = time.monotonic()
                give_up = min(give_up, now + self._patience, deadline)
                if now >= give_up:
                    raise
            await sleep(min(pause, give_up - now))
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


class Blobs:
    """AsyncBlobs, blocking."""

    def __init__(self, aio: AsyncBlobs) -> None:
        self.aio = aio

    put = blocking(AsyncBlobs.put)
    put_file = blocking(AsyncBlobs.put_file)
    get = blocking(AsyncBlobs.get)
    read = blocking(AsyncBlobs.read)
    keep = blocking(AsyncBlobs.keep)
    deflate = blocking(AsyncBlobs.deflate)
    inflate = blocking(AsyncBlobs.inflate)


def _without_content(packet: Packet) -> Packet:
    copy = Packet(type=packet.type, metadata=packet.metadata)
    if packet.HasField("timestamp"):
        copy.timestamp.CopyFrom(packet.timestamp)
    return copy
