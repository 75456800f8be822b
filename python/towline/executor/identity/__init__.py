"""Says when two calls in different runs of a script are the same call.

identifier.py digests a call's function and arguments. The files that they name are apart from that:
a worker records their states, and the `Ledger` of a later run compares them with the present ones.

Taking one call for another gives a wrong answer, while missing a match only costs a rerun. So what
is in doubt counts, and what cannot be read is `Unidentifiable`.
"""

from __future__ import annotations

from towline.executor.identity.files import observe, record
from towline.executor.identity.ledger import Ledger
from towline.executor.identity.terms import Identity, Unidentifiable, title_of, what_changed

__all__ = ["Identity", "Ledger", "Unidentifiable", "observe", "record", "title_of", "what_changed"]
