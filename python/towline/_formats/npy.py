"""numpy's arrays and scalars, as .npy files."""

from __future__ import annotations

import functools
import io
import tokenize
from typing import Any

import numpy as np
from numpy.lib import format as npy

from towline._formats.encoded import NPY_TYPE, SCALAR, Encoded
from towline.errors import InvalidArgumentError

# numpy's own limit would refuse a dtype of some hundred fields.
_MAX_HEADER_BYTES = 1 << 20

# The kinds of dtype that one of Python's numbers can be read from.
_KINDS: dict[type, str] = {bool: "b", int: "iu", float: "iuf"}


def write(value: Any) -> Encoded:
    is_scalar = isinstance(value, np.generic)
    if not is_scalar and type(value) not in (np.ndarray, np.memmap):
        raise TypeError(
            f"a {type(value).__name__} would arrive as a plain array, without what it adds, such "
            "as a mask; send its parts as plain arrays, or call towline.register_codec"
        )
    if value.dtype.hasobject:
        raise TypeError(
            f"an array of dtype {value.dtype} holds Python objects, which .npy can only pickle; "
            "give it another dtype, or use a list"
        )
    if _has_metadata(value.dtype) or not _has_description(value.dtype):
        raise TypeError(f".npy cannot describe all of the dtype {value.dtype}; give it another")
    if isinstance(value, bytes) and value.endswith(b"\0"):
        raise TypeError(
            ".npy would drop the zeros at the end of this bytes_; use an array of uint8"
        )
    file = io.BytesIO()
    npy.write_array(file, np.asarray(value), allow_pickle=False)
    return Encoded(NPY_TYPE, file.getvalue(), SCALAR if is_scalar else "")


def _has_metadata(dtype: Any) -> bool:
    fields = (dtype.base.fields or {}).values()
    return bool(dtype.base.metadata) or any(_has_metadata(field[0]) for field in fields)


@functools.lru_cache(256)
def _has_description(dtype: Any) -> bool:
    """Not if its fields overlap, or if another library defines it, as for bfloat16."""
    try:
        return bool(npy.descr_to_dtype(dtype.descr if dtype.names else dtype.str) == dtype)
    except (TypeError, ValueError):
        return False


def read(kind: Any, data: bytes) -> Any:
    """An array is writable, and has memory of its own."""
    if kind in (np.float64, np.str_, np.bytes_) and not data.startswith(npy.MAGIC_PREFIX):
        return _read_plain(kind, data)
    if not data.startswith(npy.MAGIC_PREFIX):
        raise InvalidArgumentError(f"expected an array in .npy, but the packet holds {data[:40]!r}")
    try:
        array = npy.read_array(
            io.BytesIO(data), allow_pickle=False, max_header_size=_MAX_HEADER_BYTES
        )
    except (ValueError, TypeError, SyntaxError, OverflowError, tokenize.TokenError) as error:
        raise InvalidArgumentError(f"expected an array in .npy: {error}") from None
    if kind is np.ndarray:
        return array
    if not array.shape and kind in _KINDS and array.dtype.kind in _KINDS[kind]:
        return kind(array.item())
    if not array.shape and isinstance(array[()], kind):
        return array[()]
    raise InvalidArgumentError(
        f"expected a {kind.__name__}, but the packet holds an array of dtype {array.dtype} and "
        f"shape {array.shape}"
    )


def _read_plain(kind: Any, data: bytes) -> Any:
    """These are also Python's float, str and bytes, and travel as those do."""
    try:
        return kind(data if kind is np.bytes_ else data.decode())
    except ValueError:
        raise InvalidArgumentError(
            f"expected a {kind.__name__}, but the packet holds {data[:40]!r}"
        ) from None
