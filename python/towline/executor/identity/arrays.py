"""Says what the objects of numpy, pandas, scipy and PyTorch hold, whatever their layout."""

from __future__ import annotations

import hashlib
import os
import sys
from typing import Any

from towline.executor.pickling import mapped

# An array that is not contiguous is copied in pieces of this size.
_PIECE_BYTES = 1024 * 1024


def number_types() -> frozenset[type]:
    """Those of numpy's scalars that are nothing but their bytes."""
    numpy = sys.modules.get("numpy")
    return frozenset(numpy.dtype(code).type for code in "?bBhHiIlLefdFD") if numpy else frozenset()


def contents_of(value: Any) -> tuple[object, ...] | None:
    """Returns None for what its pickle describes well enough."""
    if (numpy := sys.modules.get("numpy")) is None:
        return None
    kind = type(value)
    if kind in (numpy.ndarray, numpy.memmap, numpy.matrix, numpy.recarray):
        elements = _elements(value.view(numpy.ndarray))
        return b"array", kind, value.dtype, value.shape, elements, _last_write(value)
    if kind is getattr(sys.modules.get("numpy.ma"), "MaskedArray", None):
        mask = numpy.ma.getmaskarray(value)
        return b"masked", value.data, mask, value.fill_value, value.hardmask
    if kind is numpy.str_:
        return b"scalar", kind, str(value)
    if issubclass(kind, numpy.dtype) and value.kind in "biufcmMOSU" and not value.metadata:
        return b"dtype", value.str.encode()
    if kind.__module__.startswith("scipy.sparse.") and hasattr(value, "nnz"):
        if value.format in ("csr", "csc", "bsr"):
            return b"sparse", kind, value.shape, value.data, value.indices, value.indptr
        return None
    torch = sys.modules.get("torch")
    if hasattr(torch, "nn") and issubclass(kind, getattr(torch, "Tensor", ())):
        return _contents_of_tensor(value, torch)
    pandas = sys.modules.get("pandas")
    return _contents_in_pandas(value, pandas, numpy) if hasattr(pandas, "api") else None


def _elements(array: Any) -> object:
    if array.dtype.names:  # Between the fields there may be padding, which holds anything.
        return [_elements(array[name]) for name in array.dtype.names]
    if array.dtype.hasobject or array.dtype.kind == "U":
        return array.ravel().tolist()
    digest = hashlib.sha256()
    if array.nbytes:
        _feed(digest, array)
    return digest.digest()


def _feed(digest: Any, array: Any) -> None:
    if array.flags.c_contiguous:
        digest.update(array.reshape(-1).view("u1"))
    elif array.nbytes <= _PIECE_BYTES or array.size == 1:
        _feed(digest, array.copy("C"))
    elif len(array) == 1:
        _feed(digest, array[0])
    else:
        rows = max(1, _PIECE_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            _feed(digest, array[start : start + rows])


def _last_write(array: Any) -> int | None:
    """A call may be there to fill a mapped file. If that is made anew, the call must run again."""
    if not array.flags.writeable or (mapping := mapped.mapping_of(array)) is None:
        return None
    reduced = mapped.reduce(array, mapping, is_local=True)
    path = None if reduced is NotImplemented else getattr(reduced[1][0], "path", None)
    return os.stat(path).st_mtime_ns if path else None


def _contents_of_tensor(tensor: Any, torch: Any) -> tuple[object, ...] | None:
    """Its pickle has the address of its memory."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if not is_plain or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        return None
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous().reshape(-1)
    data = flat.as_strided(flat.shape, [1]).view(torch.uint8).numpy()
    form = f"{tensor.dtype} {tensor.device} {tensor.requires_grad}".encode()
    return b"tensor", type(tensor), form, tuple(tensor.shape), _elements(data), vars(tensor)


def _contents_in_pandas(value: Any, pandas: Any, numpy: Any) -> tuple[object, ...] | None:
    kind, extensions = type(value), pandas.api.extensions
    if issubclass(kind, pandas.DataFrame | pandas.Series):
        is_frame = issubclass(kind, pandas.DataFrame)
        columns = [value.iloc[:, n] for n in range(value.shape[1])] if is_frame else [value]
        arrays = [c.to_numpy() if isinstance(c.dtype, numpy.dtype) else c.array for c in columns]
        extras = [getattr(value, name, None) for name in value._metadata]
        settings = value.attrs, value.flags.allows_duplicate_labels
        return b"frame", kind, value.axes, arrays, extras, settings
    if not kind.__module__.startswith("pandas"):
        return None
    if issubclass(kind, extensions.ExtensionDtype):
        fields = [getattr(value, name) for name in value._metadata]
        fields = [f.encode() if type(f) is str else f for f in fields]  # They name no files.
        return b"dtype", kind, str(value).encode(), fields
    if not issubclass(kind, extensions.ExtensionArray):
        return None
    if kind is pandas.Categorical:
        return b"column", kind, value.dtype, value.codes
    if hasattr(value, "asi8"):
        return b"column", kind, value.dtype, value.asi8, value.freq
    if isinstance(value.dtype, pandas.StringDtype):
        return b"column", kind, value.dtype, value.to_numpy(object, na_value=None)
    if kind in (
        pandas.arrays.IntegerArray,
        pandas.arrays.FloatingArray,
        pandas.arrays.BooleanArray,
    ):
        plain = value.dtype.numpy_dtype
        return b"column", kind, value.isna(), value.to_numpy(plain, na_value=plain.type(0))
    return None
