"""Says when two calls in different runs of a script are the same call.

`Identifier` digests a call's function and arguments. The files that they name are apart from that:
a worker records their states, and the `Ledger` of a later run compares them with the present ones.

Taking one call for another gives a wrong answer, while missing a match only costs a rerun. So what
is in doubt counts, and what cannot be read is `Unidentifiable`.
"""

from __future__ import annotations

from towline.executor.identity.files import observe, record
from towline.executor.identity.ledger import Ledger
from towline.executor.identity.terms import Identity, Unidentifiable, title_of, what_changed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from towline.executor.identity.identifier import Identifier

__all__ = [
    "Identifier",
    "Identity",
    "Ledger",
    "Unidentifiable",
    "observe",
    "record",
    "title_of",
    "what_changed",
]


def __getattr__(name: str) -> object:
    """`Identifier` is slow to import, and a worker does without it."""
    if name != "Identifier":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from towline.executor.identity.identifier import Identifier

    return Identifier
