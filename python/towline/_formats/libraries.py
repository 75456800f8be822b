"""Finds the format of a type, and imports its module only then."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from towline._formats.encoded import ARROW_TYPE, FORM, FRAME, NPY_TYPE, SCALAR, Encoded
from towline.errors import InvalidArgumentError
from towline.v1.packet_pb2 import Packet

# A library, a class of it, and the module of this folder that has its `write` and `read`.
_CLASSES = (
    ("numpy", "ndarray", "npy"),
    ("numpy", "generic", "npy"),
    ("pyarrow", "Table", "tables"),
    ("pandas", "DataFrame", "frames"),
)

# A library and a class of it, by a packet's type and form.
_LABELS = {
    (NPY_TYPE, ""): ("numpy", "ndarray"),
    (NPY_TYPE, SCALAR): ("numpy", "generic"),
    (ARROW_TYPE, ""): ("pyarrow", "Table"),
    (ARROW_TYPE, FRAME): ("pandas", "DataFrame"),
}


def _format_of(kind: type) -> str:
    """If a library has not been imported, nobody has a class of it."""
    for library, name, module in _CLASSES:
        base = getattr(sys.modules.get(library), name, None)
        if isinstance(base, type) and issubclass(kind, base):
            return module
    return ""


def _load(module: str, refusal: type[Exception]) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise refusal(f"this value needs a library that cannot be imported: {error}") from None


def owns(kind: type) -> bool:
    return bool(_format_of(kind))


def write(value: object) -> Encoded:
    """For a type that this `owns`. Raises TypeError if the value would not come back equal."""
    encoded: Encoded = _load(f"{__package__}.{_format_of(type(value))}", TypeError).write(value)
    return encoded


def read(kind: type, data: bytes) -> Any:
    """For a type that this `owns`, or for int, float or bool in .npy.

    Raises InvalidArgumentError if `data` holds no `kind`.
    """
    module = _load(f"{__package__}.{_format_of(kind) or 'npy'}", InvalidArgumentError)
    return module.read(kind, data)


def read_as_labelled(packet: Packet) -> Any:
    """The value of the class that it was written from. Raises InvalidArgumentError."""
    label = packet.type, packet.metadata.get(FORM, "")
    if label not in _LABELS:
        raise InvalidArgumentError(f"expected an array or a table, not {' '.join(label).strip()!r}")
    library, name = _LABELS[label]
    return read(getattr(_load(library, InvalidArgumentError), name), packet.data)
