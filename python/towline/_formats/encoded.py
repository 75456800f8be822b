"""The media types, and a value that has become bytes."""

from __future__ import annotations

from typing import NamedTuple

from towline.v1.packet_pb2 import Packet

NPY_TYPE = "application/x-npy"
ARROW_TYPE = "application/vnd.apache.arrow.stream"
NESTED_TYPE = "application/vnd.towline.nested"

# The key of the metadata that tells a scalar from an array, and a frame from a table.
FORM = "form"
SCALAR = "scalar"
FRAME = "frame"

# The most that data gains in a packet.
_FRAMING_BYTES = 8


class Encoded(NamedTuple):
    """What a packet would hold. Each way into or out of one is a copy, which a blob can spare."""

    type: str
    data: bytes
    form: str = ""

    def label(self) -> Packet:
        """Its packet, without the data."""
        return Packet(type=self.type, metadata={FORM: self.form} if self.form else None)

    def packet(self) -> Packet:
        packet = self.label()
        packet.data = self.data
        return packet

    def ByteSize(self) -> int:
        """Of its packet, or a little more."""
        return self.label().ByteSize() + len(self.data) + _FRAMING_BYTES
