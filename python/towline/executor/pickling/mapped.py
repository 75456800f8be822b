"""Pickles numpy arrays whose memory is a mapped file, so that no write to one is lost.

That covers `numpy.memmap`, an array over a `SharedMemory` block, and any view of those. The kernel
knows which file is behind an address, whoever has mapped it.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import weakref
from typing import Any, NamedTuple

from towline.executor.pickling import receiver

_READ_ONLY_NOTE = (
    "an array over a mapped file or shared memory is read-only in this call, since writes could "
    "not reach the caller: the worker is on a cluster, the file has no name, or the array is of a "
    "subclass. Return the values, open the file in the call, or pass a copy made by numpy.array()"
)


class _Region(NamedTuple):
    """The part of a file that is mapped. Without `identity`, the file cannot be opened again."""

    path: bytes
    identity: tuple[int, int] | None
    offset: int
    size: int
    writable: bool


# In the caller, by mapping: its address and size, and its region unless it is private.
_regions: weakref.WeakKeyDictionary[mmap.mmap, tuple[tuple[int, int], _Region | None]]
_regions = weakref.WeakKeyDictionary()

# In a process that runs calls. Each mapping takes a file descriptor, so arrays share them.
_mappings: weakref.WeakValueDictionary[_Region, mmap.mmap] = weakref.WeakValueDictionary()


def mapping_of(value: Any) -> mmap.mmap | None:
    """Returns None unless `value` is such an array."""
    ndarray: Any = getattr(sys.modules.get("numpy"), "ndarray", ())
    if not isinstance(value, ndarray):
        return None
    owner = value.base
    while owner is not None and not isinstance(owner, mmap.mmap):
        if isinstance(owner, memoryview):
            owner = owner.obj
        elif block := getattr(owner, "_wrapper", None):  # Of `multiprocessing.RawArray`.
            owner = block.create_memoryview()
        else:
            owner = getattr(owner, "base", None)
    return owner


def reduce(array: Any, mapping: mmap.mmap, is_local: bool) -> Any:
    """Returns NotImplemented if an ordinary copy will do."""
    numpy = sys.modules["numpy"]
    start = numpy.frombuffer(mapping, "u1").ctypes.data
    extent = (start, len(mapping))
    if mapping not in _regions or _regions[mapping][0] != extent:
        _regions[mapping] = extent, _find_region(*extent)
    region = _regions[mapping][1]
    if region is None or not array.size or array.dtype.hasobject:
        return NotImplemented
    plain = type(array) in (numpy.ndarray, numpy.memmap, numpy.recarray, numpy.matrix)
    if is_local and plain and region.identity and _identity_of(region.path) == region.identity:
        layout = (array.shape, array.dtype, array.ctypes.data - start, array.strides)
        fields = {k: v for k, v in getattr(array, "__dict__", {}).items() if k != "_mmap"}
        return _map_again, (region, type(array), layout, array.flags.writeable, fields)
    if array.flags.writeable:
        return _read_only, (numpy.array(array, subok=True),)
    return NotImplemented


def _find_region(address: int, size: int) -> _Region | None:
    with open("/proc/self/maps", "rb") as lines:
        for line in lines:
            span, access, offset, _device, _inode, *rest = line.rstrip(b"\n").split(maxsplit=5)
            low, high = (int(bound, 16) for bound in span.split(b"-"))
            if low <= address < high and access.endswith(b"s"):
                path, start = b"".join(rest), int(offset, 16) + address - low
                return _Region(path, _identity_of(path), start, size, b"w" in access)
    return None


def _identity_of(file: bytes | int) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(file)
        return status.st_dev, status.st_ino
    return None


def _map_again(
    region: _Region, kind: type, layout: tuple[Any, ...], writable: bool, fields: dict[str, Any]
) -> Any:
    import numpy

    if (mapping := _mappings.get(region)) is None:
        with open(region.path, "r+b" if region.writable else "rb") as file:
            if _identity_of(file.fileno()) != region.identity:
                raise OSError(f"{os.fsdecode(region.path)} was replaced since the caller mapped it")
            access = mmap.ACCESS_WRITE if region.writable else mmap.ACCESS_READ
            mapping = mmap.mmap(file.fileno(), region.size, access=access, offset=region.offset)
        _mappings[region] = mapping
    shape, dtype, offset, strides = layout
    array: Any = numpy.ndarray.__new__(kind, shape, dtype, mapping, offset, strides)
    array.flags.writeable = writable
    if kind is numpy.memmap:
        vars(array).update(fields, _mmap=mapping)
    return array


def _read_only(array: Any) -> Any:
    receiver.running().hints[_READ_ONLY_NOTE] = ValueError
    array.flags.writeable = False
    return array
