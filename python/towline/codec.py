"""Conversion between Python values and packets, for clients and handlers alike.

These agree with the C++ library:

    bytes, str     the bytes, or UTF-8, with no type
    int            decimal text
    a message      its encoding, with its type URL
    tuple          the positional packets of one `Arguments`
    Packet         itself

None is the empty packet. A dict, list, float or bool is JSON, of type "application/json", and
is refused if JSON would change it. towline/_formats/ has arrays, tables and frames, and the dicts
and lists that hold some.
"""

from __future__ import annotations

import enum
import functools
import json
import typing
from collections.abc import Callable
from typing import Any, TypeVar, cast

from google.protobuf.message import DecodeError, Message

from towline._formats import libraries, nested
from towline._formats.encoded import NESTED_TYPE, NPY_TYPE, Encoded
from towline.errors import InvalidArgumentError
from towline.v1.packet_pb2 import Arguments, BlobRef
from towline.v1.packet_pb2 import Packet as Packet

T = TypeVar("T")
M = TypeVar("M", bound=Message)

# The type that a call is told to read. Untold, it reads bytes.
if typing.TYPE_CHECKING:
    import typing_extensions

    V = typing_extensions.TypeVar("V", default=bytes)
else:
    V = TypeVar("V")

# A packet, or just the data of one that has nothing else, which is much cheaper to make.
Payload = bytes | Packet


class Lease:
    """The coordinator keeps the blob for as long as this lives."""

    __slots__ = ("_on_death", "blob")

    def __init__(self, blob: BlobRef, on_death: Callable[[BlobRef], None]) -> None:
        self.blob = blob
        self._on_death = on_death

    def __del__(self) -> None:
        self._on_death(self.blob)


class Stored:
    """A packet whose data this client has moved into a blob. Keep it until its call is answered."""

    __slots__ = ("lease", "packet")

    def __init__(self, packet: Packet, lease: Lease) -> None:
        self.packet = packet
        self.lease = lease

    def ByteSize(self) -> int:
        return self.packet.ByteSize()


# A payload that is ready to be sent.
Prepared = Payload | Stored

TYPE_URL_PREFIX = "type.googleapis.com/"
ARGUMENTS_TYPE = TYPE_URL_PREFIX + "towline.v1.Arguments"
JSON_TYPE = "application/json"

_SHOWN_BYTES = 40

_JSON_SCALARS = frozenset({str, int, float, bool, type(None)})


def _write_message(message: Message) -> Packet:
    url = TYPE_URL_PREFIX + message.DESCRIPTOR.full_name
    return Packet(data=message.SerializePartialToString(), type=url)


def _write_json(value: object) -> Packet | Encoded:
    parts: list[object] = []

    def leave_out(part: object) -> None:
        if not libraries.owns(type(part)):
            hint = "; send a Series as `series.to_frame()`" * hasattr(part, "to_frame")
            raise TypeError(f"Object of type {type(part).__name__} is not JSON serializable{hint}")
        parts.append(part)

    # First, since it refuses cycles.
    text = json.dumps(value, separators=(",", ":"), default=leave_out)
    if isinstance(value, dict | list) and (change := _change_by_json(value)):
        raise TypeError(f"JSON would change this {type(value).__name__}: value{change}")
    if parts:
        return nested.write(value, Encoded(JSON_TYPE, text.encode()))
    return Packet(data=text.encode(), type=JSON_TYPE)


def _change_by_json(container: dict[Any, Any] | list[Any]) -> str:
    """The way to the first part that would arrive as something else, and the remedy. Or ""."""
    if isinstance(container, dict) and not {str}.issuperset(map(type, container)):
        for key in container:
            if not isinstance(key, str) or isinstance(key, enum.Enum):
                return f" has the key {key!r:.40}; use str keys, or a list of [key, value] lists"
    parts = container.values() if isinstance(container, dict) else container
    if _JSON_SCALARS.issuperset(map(type, parts)):
        return ""
    for key, part in container.items() if isinstance(container, dict) else enumerate(container):
        kind = type(part)
        if kind in _JSON_SCALARS:
            continue
        if kind is not dict and kind is not list:
            if isinstance(part, tuple):
                return f"[{key!r:.40}] is a {kind.__name__}; use a list"
            if isinstance(part, enum.Enum) or (registered_name(part) and not nested.is_part(part)):
                return f"[{key!r:.40}] is a {kind.__name__}; use its plain value"
        if isinstance(part, dict | list) and (change := _change_by_json(part)):
            return f"[{key!r:.40}]{change}"
    return ""


def read_bytes(packet: Packet) -> bytes:
    data = packet.data
    if not data and packet.HasField("blob"):
        raise InvalidArgumentError(
            "the packet's bytes are in a blob; take it as a Packet and read the blob"
        )
    return data


def _unexpected(what: str, packet: Packet) -> InvalidArgumentError:
    shown = packet.data[:_SHOWN_BYTES]
    return InvalidArgumentError(f"expected {what}, but the packet holds {shown!r}")


def _read_text(what: str, parse: Callable[[bytes], T], packet: Packet) -> T:
    data = read_bytes(packet)
    try:
        return parse(data)
    except (ValueError, RecursionError):
        raise _unexpected(what, packet) from None


def _read_json(kind: type[T], packet: Packet) -> T:
    what = f"a {kind.__name__} in JSON"
    if packet.type == NESTED_TYPE:
        value = nested.read(read_bytes(packet))
    else:
        value = _read_text(what, json.loads, packet)
    if not isinstance(value, kind):
        raise _unexpected(what, packet)
    return value


def _or_scalar(kind: type[T], read: Callable[[Packet], T]) -> Callable[[Packet], T]:
    """`read`, for one of Python's numbers, which a numpy scalar can stand for."""
    return lambda packet: (
        libraries.read(kind, read_bytes(packet)) if packet.type == NPY_TYPE else read(packet)
    )


def _read_library_value(kind: type, packet: Packet) -> Any:
    return libraries.read(kind, read_bytes(packet))


def _read_message(kind: type[M], packet: Packet) -> M:
    name = kind.DESCRIPTOR.full_name
    # A packet without a type is taken on trust, and a type URL can have any host.
    if packet.type and packet.type.rpartition("/")[2] != name:
        raise InvalidArgumentError(f"expected a {name}, but the packet's type is {packet.type}")
    try:
        return kind.FromString(read_bytes(packet))
    except DecodeError:
        raise InvalidArgumentError(f"the packet's bytes are not a valid {name}") from None


def _read_tuple(kinds: tuple[Any, ...], packet: Packet) -> tuple[Any, ...]:
    parts = _read_message(Arguments, packet).positional
    if len(kinds) == 2 and kinds[1] is Ellipsis:
        kinds = kinds[:1] * len(parts)
    if len(parts) != len(kinds):
        raise InvalidArgumentError(f"expected {len(kinds)} arguments, but got {len(parts)}")
    return tuple(map(from_packet, parts, kinds))


_WRITERS: dict[type, Callable[[Any], Payload | Encoded]] = {
    bytes: bytes,
    bytearray: bytes,
    memoryview: bytes,
    str: str.encode,
    int: lambda value: b"%d" % value,
    type(None): lambda _: b"",
    Packet: lambda packet: packet,
    Stored: lambda stored: stored.packet,
    Message: _write_message,
    tuple: lambda values: pack_arguments(*values),
    **dict.fromkeys([dict, list, float, bool], _write_json),
}

_READERS: dict[object, Callable[[Packet], Any]] = {
    bytes: read_bytes,
    bytearray: lambda packet: bytearray(read_bytes(packet)),
    str: functools.partial(_read_text, "UTF-8 text", bytes.decode),
    int: _or_scalar(int, functools.partial(_read_text, "a decimal integer", int)),
    float: _or_scalar(float, functools.partial(_read_text, "a number", float)),
    bool: _or_scalar(bool, functools.partial(_read_json, bool)),
    None: lambda _: None,
    type(None): lambda _: None,
    Packet: lambda packet: packet,
    **{kind: functools.partial(_read_json, kind) for kind in (dict, list)},
}

# The types that were given to register_codec, and their full names.
_REGISTERED: dict[type, str] = {}


def register_codec(
    kind: type[T], write: Callable[[T], bytes | Packet], read: Callable[[Packet], T]
) -> None:
    """Says how values of your own type travel. `write` also serves its subclasses."""
    _WRITERS[kind] = write
    _READERS[kind] = read
    _REGISTERED[kind] = f"{kind.__module__}.{kind.__qualname__}"


def registered_name(value: object) -> str:
    """The full name of the type whose codec writes `value`, if that was registered. Or ""."""
    writer = next((kind for kind in type(value).__mro__ if kind in _WRITERS), object)
    return _REGISTERED.get(writer, "")


def registered_type(name: str) -> type | None:
    """The latest type of that full name that this process has registered."""
    return next((kind for kind in reversed(_REGISTERED) if _REGISTERED[kind] == name), None)


def to_content(value: object) -> Payload | Encoded:
    """As to_payload, for what may go into a blob: an array's bytes are not copied into a packet."""
    if type(value) is bytes:
        return value
    for kind in type(value).__mro__:
        if write := _WRITERS.get(kind):
            return write(value)
    if libraries.owns(type(value)):
        return libraries.write(value)
    raise TypeError(_no_codec(type(value)))


def to_payload(value: object) -> Payload:
    """As to_packet, but plain data stays bytes."""
    content = to_content(value)
    return content.packet() if isinstance(content, Encoded) else content


def to_packet(value: object) -> Packet:
    """The packet for a value. Raises TypeError if its type has no codec."""
    payload = to_payload(value)
    return Packet(data=payload) if isinstance(payload, bytes) else payload


def reader(kind: object) -> Callable[[Packet], Any]:
    """What from_packet does for `kind`, which may be any annotation. Raises TypeError."""
    origin = typing.get_origin(kind) or kind
    if type(origin).__name__ == "TypeAliasType":  # As numpy.typing.NDArray may be.
        return reader(cast(Any, origin).__value__)
    if origin is tuple:
        kinds = typing.get_args(kind) or (bytes, ...)
        for part in kinds:
            if part is not Ellipsis:
                reader(part)
        return functools.partial(_read_tuple, kinds)
    if read := _READERS.get(origin):
        return read
    if isinstance(origin, type) and issubclass(origin, Message):
        return functools.partial(_read_message, origin)
    if isinstance(origin, type) and libraries.owns(origin):
        return functools.partial(_read_library_value, origin)
    raise TypeError(_no_codec(kind))


def from_packet(packet: Packet, kind: type[T]) -> T:
    """The value in a packet. Raises InvalidArgumentError if it holds no `kind`."""
    return cast(T, reader(kind)(packet))


def pack_arguments(*positional: object, **named: object) -> Packet:
    """One packet of several arguments."""
    arguments = Arguments(positional=map(to_packet, positional))
    for name, value in named.items():
        arguments.named[name].CopyFrom(to_packet(value))
    return _write_message(arguments)


def _no_codec(kind: object) -> str:
    return (
        f"{getattr(kind, '__qualname__', kind)} has no codec: use bytes, str, a number, a dict, a "
        "list, a tuple, a protobuf message, a numpy array, an Arrow Table or a pandas DataFrame, "
        "or call towline.register_codec"
        + "; send a Series as `series.to_frame()`"
        * hasattr(kind, "to_frame")
    )
