"""Towline runs functions on many machines and does not lose them. docs/python.md is the manual."""

from __future__ import annotations

import importlib

# A name's module is imported when the name is first used, because gRPC is slow to import. Each
# public name is here twice: once for type checkers, and once in _MODULES.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from towline.async_client import AsyncClient as AsyncClient
    from towline.client import Client as Client
    from towline.codec import Packet as Packet
    from towline.codec import from_packet as from_packet
    from towline.codec import pack_arguments as pack_arguments
    from towline.codec import register_codec as register_codec
    from towline.codec import to_packet as to_packet
    from towline.errors import TaskError as TaskError
    from towline.errors import TowlineError as TowlineError
    from towline.events import AsyncSubscription as AsyncSubscription
    from towline.events import Event as Event
    from towline.events import Subscription as Subscription
    from towline.futures import AsyncFuture as AsyncFuture
    from towline.futures import Future as Future
    from towline.results import Result as Result

_MODULES = {
    "AsyncClient": "async_client",
    "AsyncFuture": "futures",
    "AsyncSubscription": "events",
    "Client": "client",
    "Event": "events",
    "Future": "futures",
    "Result": "results",
    "Subscription": "events",
    "Packet": "codec",
    "TaskError": "errors",
    "TowlineError": "errors",
    "from_packet": "codec",
    "pack_arguments": "codec",
    "register_codec": "codec",
    "to_packet": "codec",
}

if not TYPE_CHECKING:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> Any:
        if name == "errors":
            return importlib.import_module("towline.errors")
        if name not in _MODULES:
            raise AttributeError(f"module 'towline' has no attribute {name!r}")
        value = getattr(importlib.import_module(f"towline.{_MODULES[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})
