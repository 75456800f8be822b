"""Makes a file's content writable memory of this process's own, without a copy where that is safe.

It calls the C library, since each of Python's own mappings holds a file descriptor.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import io
import mmap
import os
import resource
import threading
import weakref
from collections.abc import Iterator

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_MADV_POPULATE_READ = 22
_POPULATE_BYTES = 8 << 20
_ANY_LAYOUT = 0x11C  # PyBUF_FULL_RO

# Linux allows a process 65,530.
_MAX_MAPPINGS = 16384

# ext4, XFS, Btrfs, ZFS, F2FS, tmpfs and overlayfs. On a shared filesystem another machine could
# delete the file, and the next access would be a SIGBUS.
_LOCAL_FILESYSTEMS = frozenset(
    {0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0xF2F52010, 0x01021994, 0x794C7630}
)

# The last byte of a page's entry in /proc/self/pagemap has the bits "present", "swapped" and "of a
# file". These are the values of a page that has not been written to.
_UNWRITTEN = bytes(bits for bits in range(256) if bits & 0x20 or not bits & 0xC0)


class _Mapping:
    """Lives as long as any view of its memory."""

    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size
        self._unmap = _libc.munmap  # The module may be gone by then.

    def __del__(self) -> None:
        self._unmap(self.address, self.size)


_mappings: weakref.WeakSet[_Mapping] = weakref.WeakSet()


def _is_local(fd: int) -> bool:
    status = (ctypes.c_ulong * 512)()
    return _libc.fstatfs(fd, status) == 0 and status[0] in _LOCAL_FILESYSTEMS


def _map(fd: int, size: int) -> memoryview | None:
    if not size or len(_mappings) >= _MAX_MAPPINGS or not _is_local(fd):
        return None
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, fd, 0)
    if address == -1:
        return None
    memory = (ctypes.c_ubyte * size).from_address(address)
    _mappings.add(mapping := _Mapping(address, size))
    vars(memory)["mapping"] = mapping
    return memoryview(memory).cast("B")


def lock(fd: int, path: str | bytes) -> None:
    """Takes a shared lock, which a mapping keeps. It stops the file's reuse."""
    if _is_local(fd):  # Others have no spare files, and may have no locks.
        fcntl.flock(fd, fcntl.LOCK_SH)
        os.stat(path)  # It may have become a spare one meanwhile.


def open_locked(path: str | bytes) -> io.FileIO:
    file = io.FileIO(path)
    try:
        lock(file.fileno(), path)
    except BaseException:
        file.close()
        raise
    return file


def load(fd: int, *, may_map: bool = True) -> memoryview:
    """The file's content. It stays valid whatever becomes of `fd` and the file's name."""
    size = os.fstat(fd).st_size
    if may_map and (view := _map(fd, size)):
        return view
    view = memoryview(bytearray(size))
    with open(fd, "rb", closefd=False) as file:
        file.seek(0)
        return view[: file.readinto(view)]


class Pages:
    """Tells whether anything has written to a mapped file's pages."""

    def __init__(self, mapping: _Mapping) -> None:
        self._mapping = mapping
        self._faults = -1
        # So that reading it causes no page fault, which is the sign to look for a write.
        _libc.madvise(mapping.address, mapping.size, _MADV_POPULATE_READ)

    @classmethod
    def of(cls, view: memoryview) -> Pages | None:
        """For what `load` has returned. None if it is a copy, or the kernel does not tell."""
        mapping = getattr(view.obj, "mapping", None)
        return cls(mapping) if mapping and os.access("/proc/self/pagemap", os.R_OK) else None

    def place_of(self, buffer: object) -> tuple[int, int] | None:
        """A buffer's offset and size, if it lies in these pages."""
        fields = (ctypes.c_size_t * 16)()  # A Py_buffer begins with address, owner and size.
        ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(buffer), fields, _ANY_LAYOUT)
        offset, size = fields[0] - self._mapping.address, fields[2]
        ctypes.pythonapi.PyBuffer_Release(fields)
        return (offset, size) if 0 <= offset <= self._mapping.size - size else None

    def is_written(self) -> bool:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        before, self._faults = self._faults, usage.ru_minflt + usage.ru_majflt
        if self._faults == before:
            return False
        count = -(-self._mapping.size // mmap.PAGESIZE)
        try:
            with open("/proc/self/pagemap", "rb") as entries:
                entries.seek(8 * (self._mapping.address // mmap.PAGESIZE))
                return bool(entries.read(8 * count)[7::8].translate(None, _UNWRITTEN))
        except OSError:  # The process has changed its user since.
            return True


@contextlib.contextmanager
def filling_from_the_end(fd: int, size: int) -> Iterator[None]:
    """While a new file is written from its start, another core gets memory for its end.

    That halves the time where memory is slow to touch at first, as in most virtual machines.
    """
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, fd, 0)
    is_written = threading.Event()

    def populate() -> None:
        for offset in reversed(range(0, size, _POPULATE_BYTES)):
            if is_written.is_set() or offset <= os.lseek(fd, 0, os.SEEK_CUR):
                break
            _libc.madvise(
                address + offset, min(_POPULATE_BYTES, size - offset), _MADV_POPULATE_READ
            )

    with contextlib.ExitStack() as undo:
        if address != -1:
            undo.callback(_libc.munmap, address, size)
        if address != -1 and _is_local(fd):
            helper = threading.Thread(target=populate, name="towline-populate", daemon=True)
            with contextlib.suppress(RuntimeError):  # The program is ending, or has too many.
                helper.start()
                undo.callback(helper.join)
                undo.callback(is_written.set)
        yield


def start_writeback(fd: int) -> None:
    """So that a later fsync has less to wait for."""
    _libc.sync_file_range(fd, ctypes.c_long(0), ctypes.c_long(0), 2)


def allocate(fd: int, size: int) -> None:
    """Halves the time of writing a new file. Unlike os.posix_fallocate it is never emulated."""
    _libc.fallocate(fd, 0, ctypes.c_long(0), ctypes.c_long(size))
