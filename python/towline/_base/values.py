"""Checks and measures what callers pass, and makes up the names that they do not."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import TypeVar

from towline._base import limits
from towline._formats import libraries
from towline.codec import Packet, Prepared
from towline.errors import InvalidArgumentError

T = TypeVar("T")

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")


def random_id() -> str:
    return os.urandom(16).hex()


def size_of(payload: Prepared) -> int:
    return len(payload) if isinstance(payload, bytes) else payload.ByteSize()


def check_text(what: str, text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a str, not {text!r}")
    limits.check_limit(what, len(text.encode(errors="replace")), limits.MAX_NAME_BYTES, "bytes")
    if _CONTROL_CHARACTER.search(text):
        raise InvalidArgumentError(f"{what} must have no control characters")
    return text


def names_blob(payload: Prepared) -> bool:
    """Without a lease. It gets a batch of its own, so that a missing blob has no others refused."""
    return isinstance(payload, Packet) and payload.HasField("blob")


def several(values: T) -> T:
    """Refuses text where a list belongs, which would be taken apart."""
    if isinstance(values, str | bytes | bytearray):
        raise TypeError("expected several values, but got one str or bytes; put it in a list")
    if hasattr(values, "columns") and libraries.owns(type(values)):  # It would give its columns.
        raise TypeError("expected several values, but got one table or frame; put it in a list")
    return values


def listed(values: Iterable[T] | None) -> list[T]:
    """Not by its truth, which for an array is that of its content."""
    return [] if values is None else list(values)
