"""The values of contexts and events, as middleware.proto encodes them.

There a number, a text and a boolean are all just bytes, and the reader says which it expects. So
that one Python process need not tell another, the packet's metadata names the type too. A type
with a registered codec has its full name there, and is only looked up, never imported.
"""

import copy
import enum
import json
import math
import numbers
import typing
from typing import Any, TypeVar

from google.protobuf import symbol_database

from towline._formats import libraries, nested
from towline._formats.encoded import ARROW_TYPE, FORM, NESTED_TYPE, NPY_TYPE
from towline.codec import (
    ARGUMENTS_TYPE,
    JSON_TYPE,
    Packet,
    from_packet,
    registered_name,
    registered_type,
    to_packet,
)
from towline.errors import InvalidArgumentError
from towline.v1.packet_pb2 import Arguments

T = TypeVar("T")

_HINT = "python"
_SCALARS: dict[str, Any] = {kind.__name__: kind for kind in (bool, int, float, str, type(None))}


def encode(value: object, what: str) -> Packet:
    """Raises TypeError, which names `what`, if the value has no encoding."""
    try:
        return _encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"{what} cannot leave this process: {error}") from None


def _with_hint(packet: Packet, hint: str) -> Packet:
    """A copy, since the packet may be the user's. An empty hint removes it."""
    packet = copy.deepcopy(packet)
    packet.metadata.pop(_HINT, "")
    if hint:
        packet.metadata[_HINT] = hint
    return packet


def _encode(value: object) -> Packet:
    if name := registered_name(value):
        return _with_hint(to_packet(value), name)
    if isinstance(value, Packet):
        # One that has a hint is passed on for a codec that this process lacks.
        return value if _HINT in value.metadata else _with_hint(value, "Packet")
    if isinstance(value, enum.Enum):
        raise TypeError(f"{value!r} would lose its type; use its value, or register a codec")
    if isinstance(value, list | tuple):
        packet = to_packet(Arguments(positional=map(_encode, value)))
        if isinstance(value, tuple):
            packet.metadata[_HINT] = "tuple"
        return packet
    if isinstance(value, numbers.Integral) and not hasattr(value, "__index__"):  # A timedelta64.
        return to_packet(value)
    if isinstance(value, bool):
        text, kind = json.dumps(value), "bool"
    elif isinstance(value, numbers.Integral):
        text, kind = str(int(value)), "int"
    elif isinstance(value, numbers.Real):
        real = float(value)
        if real != value and not math.isnan(real):
            raise TypeError(f"{value!r} would be rounded; use a float, or register a codec")
        text, kind = repr(real), "float"
    elif isinstance(value, str):
        text, kind = value, "str"
    elif value is None:
        text, kind = "", "NoneType"
    else:
        return to_packet(value)
    return Packet(data=text.encode(), metadata={_HINT: kind})


def decode(packet: Packet) -> Any:
    """The value, as far as the packet tells its type: else its bytes, or the packet itself."""
    hint = packet.metadata.get(_HINT, "")
    if hint == "Packet":
        return _with_hint(packet, "")
    if "." in hint:
        kind = registered_type(hint)
        return packet if kind is None else from_packet(_with_hint(packet, ""), kind)
    if packet.HasField("timestamp") or packet.HasField("blob"):
        return packet
    if packet.type in (NPY_TYPE, ARROW_TYPE, NESTED_TYPE) and {FORM}.issuperset(packet.metadata):
        return _decode_arrays(packet)
    if len(packet.metadata) > bool(hint):
        return packet
    if not packet.type:
        return from_packet(packet, _SCALARS.get(hint, bytes))
    if packet.type == JSON_TYPE:
        return json.loads(packet.data)
    if packet.type == ARGUMENTS_TYPE:
        arguments = from_packet(packet, Arguments)
        if arguments.named:
            return arguments
        return (tuple if hint == "tuple" else list)(map(decode, arguments.positional))
    try:
        message = symbol_database.Default().GetSymbol(packet.type.rpartition("/")[2])
    except KeyError:
        return packet
    return from_packet(packet, message)


def _decode_arrays(packet: Packet) -> Any:
    """One that this process cannot read, as without its library, fails only where it is used."""
    try:
        if packet.type == NESTED_TYPE:
            return nested.read(packet.data)
        return libraries.read_as_labelled(packet)
    except InvalidArgumentError:
        return packet


def convert(value: object, kind: type[T], what: str) -> T:
    """Raises InvalidArgumentError, which names `what`, if the value is no `kind`."""
    try:
        return typing.cast(T, _convert(value, kind))
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{what}: {error}") from None


def _convert(value: object, kind: Any) -> object:
    origin, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin not in (list, tuple):
        return value if isinstance(value, origin) else from_packet(_encode(value), kind)
    if not isinstance(value, list | tuple):
        raise InvalidArgumentError(f"expected a {origin.__name__}, but it is {value!r:.40}")
    if origin is list or not parts or parts[-1] is Ellipsis:
        parts = (parts[:1] or (object,)) * len(value)
    if len(parts) != len(value):
        raise InvalidArgumentError(f"expected {len(parts)} items, but there are {len(value)}")
    return origin(map(_convert, value, parts))
