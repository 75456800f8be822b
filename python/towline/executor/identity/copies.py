"""Makes sure that a worker's copy of the user's modules says what a call's key takes it to say.

A *claim* is a module's name, the names of the globals that the call reaches, and the digest of
their statements. So comments do not count, and neither does an edit of anything else in the file.
"""

from __future__ import annotations

import marshal
import os
import sys
from collections.abc import Iterable

from towline.executor.identity.files import look_at
from towline.executor.identity.leads import digest_of, pack
from towline.executor.identity.origins import Origins
from towline.executor.identity.sources import Source, Sources

_DIGEST_BYTES = 8

_upheld: set[bytes] = set()  # Claims about modules that this process has imported.
_copies: dict[str, tuple[Source, object]] = {}  # By module, with a look at its file.


def is_text(source: Source) -> bool:
    """What is compiled differs from build to build."""
    return source.path.endswith(".py") and os.path.isfile(source.path)


def claim(source: Source, names: Iterable[str]) -> bytes:
    digest = digest_of(*map(source.binding, names := sorted(names)))
    return pack(source.module, " ".join(names), digest[:_DIGEST_BYTES])


def check(claims: tuple[bytes, ...], item: object) -> object:
    """Is called in the worker, as `item` is unpickled. Returns that, or raises RuntimeError."""
    for made in claims:
        if made in _upheld:
            continue
        module, names, _ = marshal.loads(made)
        source = _copy_of(module)
        if source and claim(source, names.split(" ")) != made:
            raise RuntimeError(
                f"the worker has another version of the module `{module}` than the caller, in "
                f"{source.path}, so its result could not be resumed. After an edit, call "
                "`restart()` or run the script again; on a cluster, name the module in `py_modules`"
            )
        if not source or module in sys.modules:
            _upheld.add(made)
    return item


class _AllOwn(Origins):
    """A worker may have installed what is the user's own code in the caller."""

    def is_library_file(self, path: str) -> bool:
        return False


def _copy_of(module: str) -> Source | None:
    """Returns the file as it was last seen before the import, or else as it was first seen."""
    source, look = _copies.get(module, (None, None))
    if source and (module in sys.modules or look_at(source.path) == look):
        return source
    if not ((source := Sources(_AllOwn(())).get(module)) and is_text(source)):
        return None
    _copies[module] = source, look_at(source.path)
    return source
