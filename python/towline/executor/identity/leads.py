"""What an encoding refers to without containing it."""

from __future__ import annotations

import enum
import hashlib
import marshal
from typing import Any, NamedTuple

MAIN = "__main__"

# As the name in a lead: all of the module, and what runs whenever it is imported.
EVERYTHING, TOP_LEVEL = "*", ""

MAX_ENCODING_BYTES = 200


class Kind(enum.IntEnum):
    GLOBAL = enum.auto()  # The present value of a module's global.
    SOURCE = enum.auto()  # The statements that would make a global, if the module were imported.
    MODULE = enum.auto()  # The same, bare, for a worker's copy. Attributes may follow the name.
    EFFECTS = enum.auto()  # What the script has imported or registered. Any call may depend on it.
    SUBCLASSES = enum.auto()  # Those of a global. They count only beside the next.
    READS_SUBCLASSES = enum.auto()
    LOOKUP = enum.auto()  # Text may name the module's globals. `what` is a key of pickler.LOOKUPS.
    DOCSTRING = enum.auto()  # `what` is one that was left out. It counts only beside the next.
    READS_DOCSTRINGS = enum.auto()
    CONSTANTS = enum.auto()  # `what` is a frozenset of the strings in some code.
    PATH = enum.auto()  # `what` is a path, whether or not a file has it.
    STAND_IN = enum.auto()  # `what` is the paths, parts' items and claims of another Identity.


class Lead(NamedTuple):
    kind: Kind
    module: str
    what: Any


# A plain string is one that the data holds. It may name a file or a global.
Found = Lead | str


def pack(*fields: Any) -> bytes:
    """Encodes plain values. This version of `marshal` ignores sharing and interning."""
    return marshal.dumps(fields, 2)


def digest_of(*fields: Any) -> bytes:
    return hashlib.sha256(marshal.dumps(fields, 2)).digest()


def shorten(data: bytes) -> bytes:
    """No other encoding starts with "#"."""
    return data if len(data) <= MAX_ENCODING_BYTES else b"#" + hashlib.sha256(data).digest()
