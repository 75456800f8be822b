"""Notes: what a process tells its Executor beside results, such as a log record.

Any thread may write one, and so may a forked copy of the process. So a note is cut into pieces that
a pipe takes whole. The host passes the bytes on unread, and the Executor joins the pieces.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import select
import struct
from collections.abc import Iterator

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# A note is a tuple that begins with one of these.
LOG_RECORD = 0  # The rest are the arguments of `logs.handle`.
SHARED_BLOCK = 1  # The rest are those of `shared_blocks.track`.

# A random name for the note, its size, and the size of this piece.
_HEADER = struct.Struct("!8sQH")
_PIECE_BYTES = select.PIPE_BUF - _HEADER.size


def write(fd: int, *note: Any) -> None:
    data, name = marshal.dumps(note), os.urandom(8)
    with contextlib.suppress(BrokenPipeError):  # A forked copy has outlived the process.
        for start in range(0, len(data), _PIECE_BYTES):
            piece = data[start : start + _PIECE_BYTES]
            os.write(fd, _HEADER.pack(name, len(data), len(piece)) + piece)


class Reader:
    def __init__(self) -> None:
        self._unfinished: dict[bytes, bytearray] = {}

    def feed(self, data: bytes) -> Iterator[tuple[Any, ...]]:
        """Takes whole pieces, and yields the notes that they complete."""
        end = 0
        while end < len(data):
            name, note_bytes, piece_bytes = _HEADER.unpack_from(data, end)
            end += _HEADER.size + piece_bytes
            note = self._unfinished.setdefault(name, bytearray())
            note += data[end - piece_bytes : end]
            if len(note) == note_bytes:
                yield marshal.loads(self._unfinished.pop(name))
