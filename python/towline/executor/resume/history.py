"""The group's topic RUNS, which has what the keys do not: the states of the files that calls have
named, and the digests of the code, so that a run can say what has changed."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from towline._base.waiting import block
from towline.async_client import AsyncClient
from towline.codec import Packet
from towline.executor import identity, wire

# The types of events. Without one it is a record for the Ledger.
_PARTS_TYPE = "application/x-towline-parts"
_MARK_TYPE = "application/x-towline-mark"

# No record may be dropped, or a changed file would go unnoticed.
_KEPT_BYTES = 1 << 62


class History:
    """For one thread at a time.

    Attributes:
        changed: The globals and files that this run has found changed, in that order.
    """

    def __init__(self, client: AsyncClient, group_id: int, is_resumed: bool) -> None:
        self.ledger = identity.Ledger()
        self.changed: dict[str, None] = {}
        self._client, self._topic = client, wire.topic(group_id, wire.RUNS)
        self._earlier_parts: dict[str, bytes] = {}
        self._parts: set[str] = set()
        block(client.configure_topic(self._topic, max_bytes=_KEPT_BYTES))
        if is_resumed:
            block(self._read())

    def note_parts(self, parts: Mapping[str, bytes]) -> None:
        if parts.keys() <= self._parts:
            return
        new = {name: digest for name, digest in parts.items() if name not in self._parts}
        self._parts.update(new)
        self.changed |= dict.fromkeys(identity.what_changed(self._earlier_parts, new))
        if news := {n: d.hex() for n, d in new.items() if self._earlier_parts.get(n) != d}:
            event = Packet(type=_PARTS_TYPE, data=json.dumps(news).encode())
            block(self._client.publish(self._topic, event))

    def revise(self, key: bytes, paths: tuple[str, ...], looks: dict[str, Any]) -> bytes:
        revision, changed_file = self.ledger.revision(key, paths, looks)
        if changed_file:
            self.changed[changed_file] = None
        return revision

    async def _read(self) -> None:
        client, mark = self._client, os.urandom(16)
        subscription = await client.subscribe(self._topic, from_start=True)
        try:
            await client.publish(self._topic, Packet(type=_MARK_TYPE, data=mark))
            while (packet := (await subscription.get()).packet).data != mark:
                if packet.type == _PARTS_TYPE:
                    self._earlier_parts |= {
                        n: bytes.fromhex(d) for n, d in json.loads(packet.data).items()
                    }
                elif not packet.type:
                    self.ledger.add(packet.data)
        finally:
            subscription.close()
