"""A dict or list that holds arrays, tables or frames.

It is an encoded `Arguments`. The first positional packet is the value in JSON, with null for each
such *part*. The others are the parts, and the metadata "path" of each is the JSON Pointer to its
place. The type is not that of `Arguments`, which would stand for several arguments.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError

from towline._formats import libraries
from towline._formats.encoded import NESTED_TYPE, Encoded
from towline.errors import InvalidArgumentError
from towline.v1.packet_pb2 import Arguments, Packet

_PATH = "path"

# No library parses a longer message.
_MAX_BYTES = (1 << 31) - 1

_JSON_SCALARS = str, int, float, type(None)

_Keys = tuple[str | int, ...]


def is_part(value: object) -> bool:
    """numpy's float64 and str_ are none, since JSON has them."""
    return not isinstance(value, _JSON_SCALARS) and libraries.owns(type(value))


def write(value: object, outline: Encoded) -> Encoded:
    """`outline` is the JSON. Raises TypeError, which names a part that is refused."""
    pieces = _positional(outline.label(), outline.data)
    for keys, part in _find_parts(value, ()):
        try:
            encoded = libraries.write(part)
        except TypeError as error:
            raise TypeError(f"value{''.join(f'[{key!r:.40}]' for key in keys)}: {error}") from None
        label = encoded.label()
        steps = (str(key).replace("~", "~0").replace("/", "~1") for key in keys)
        label.metadata[_PATH] = "".join(f"/{step}" for step in steps)
        pieces += _positional(label, encoded.data)
    if sum(map(len, pieces)) > _MAX_BYTES:
        raise TypeError("a dict or list holds under 2 GiB; send larger arrays each by itself")
    return Encoded(NESTED_TYPE, b"".join(pieces))


def read(data: bytes) -> Any:
    """Raises InvalidArgumentError."""
    try:
        outline, *parts = Arguments.FromString(data).positional
        del data
        value = json.loads(outline.data)
        places = [_find_place(value, part.metadata.get(_PATH, "")) for part in parts]
    except (DecodeError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise InvalidArgumentError(f"the packet is no valid {NESTED_TYPE}: {error!r}") from None
    for (container, key), part in zip(places, parts, strict=True):
        container[key] = libraries.read_as_labelled(part)
    return value


def _find_parts(value: Any, keys: _Keys) -> Iterator[tuple[_Keys, object]]:
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(member, dict | list):
            yield from _find_parts(member, (*keys, key))
        elif is_part(member):
            yield (*keys, key), member


def _find_place(value: Any, path: str) -> tuple[Any, str | int]:
    root, *steps = path.split("/")
    for step in steps:
        container = value
        is_index = isinstance(container, list) and step.isdecimal()
        key = int(step) if is_index else step.replace("~1", "/").replace("~0", "~")
        value = container[key]
    if root or not steps or value is not None:
        raise ValueError(f"the path {path!r} leads to no null")
    return container, key


def _positional(label: Packet, data: bytes) -> list[bytes]:
    """One positional packet, in pieces. Protobuf would copy its data three times, and does not
    give the same bytes each time, which a repeated Submit needs."""
    head = label.SerializeToString(deterministic=True) + _first_field(len(data))
    return [_first_field(len(head) + len(data)), head, data]


def _first_field(size: int) -> bytes:
    """What comes before the bytes of `Arguments.positional` or of `Packet.data`."""
    head = bytearray(b"\x0a")
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size])
