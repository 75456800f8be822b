"""What identifying a call gives, and how to tell the user of it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_MAX_TITLE_BYTES = 200


class Unidentifiable(Exception):
    """Its message is the reason, for the user."""


class Identity(NamedTuple):
    """A function or a value, as another run would know it again.

    Attributes:
        digest: 32 bytes. The states of the files are not in it.
        paths: The absolute paths of what it may read. Do not normalize them: what follows a `/./`
            is the name that stays when the checkout moves.
        parts: A short digest of each global that it reaches, without what that reaches in turn.
        claims: What it takes the user's modules to say, for `copies.check`.
        texts: Of a function, the strings that may name files in a folder among its arguments.
    """

    digest: bytes
    paths: tuple[str, ...]
    parts: Mapping[str, bytes]
    claims: tuple[bytes, ...] = ()
    texts: Sequence[str] = ()


def without_partials(function: object) -> object:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def title_of(function: object) -> str:
    """Returns a printable name, such as "trial" or "Model.fit"."""
    function = without_partials(function)
    title = type(function).__qualname__
    for attribute in "__name__", "__qualname__":
        try:
            name = getattr(function, attribute)
        except Exception:  # A proxy may raise anything.
            continue
        if isinstance(name, str) and name:
            title = name
    title = title.rpartition("<locals>.")[2]
    if not title.isprintable():
        title = "".join(c if c.isprintable() else "?" for c in title)
    return title.encode()[:_MAX_TITLE_BYTES].decode(errors="ignore")


def what_changed(before: Mapping[str, bytes], now: Mapping[str, bytes]) -> list[str]:
    """Names the parts that differ. One that has come or gone did so by an edit of another."""
    return sorted(name for name, digest in now.items() if before.get(name, digest) != digest)
