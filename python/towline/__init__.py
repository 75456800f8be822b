"""Towline runs functions on many machines and does not lose them. docs/python.md is the manual."""

from __future__ import annotations

import importlib

# A name's module is imported when the name is first used, because gRPC is slow to import. Each
# public name is here twice: once for type checkers, and once in _MODULES.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from towline._base.current import current_task as current_task
    from towline._session.futures import AsyncFuture as AsyncFuture
    from towline._session.futures import Future as Future
    from towline.async_client import AsyncClient as AsyncClient
    from towline.client import Client as Client
    from towline.codec import Packet as Packet
    from towline.codec import from_packet as from_packet
    from towline.codec import pack_arguments as pack_arguments
    from towline.codec import register_codec as register_codec
    from towline.codec import to_packet as to_packet
    from towline.dropins.pool import Pool as Pool
    from towline.enqueuer import AsyncEnqueuer as AsyncEnqueuer
    from towline.enqueuer import AsyncOrderedEnqueuer as AsyncOrderedEnqueuer
    from towline.enqueuer import Enqueuer as Enqueuer
    from towline.enqueuer import OrderedEnqueuer as OrderedEnqueuer
    from towline.errors import TaskError as TaskError
    from towline.errors import TowlineError as TowlineError
    from towline.events import AsyncSubscription as AsyncSubscription
    from towline.events import Event as Event
    from towline.events import Subscription as Subscription
    from towline.executor.actors.handle import ActorHandle as ActorHandle
    from towline.executor.executor import Executor as Executor
    from towline.executor.executor import current_executor as current_executor
    from towline.executor.failures import ActorLostError as ActorLostError
    from towline.executor.failures import TaskCrashedError as TaskCrashedError
    from towline.executor.failures import TaskTimeoutError as TaskTimeoutError
    from towline.executor.pickling.packer import Ref as Ref
    from towline.instances import AsyncInstance as AsyncInstance
    from towline.instances import AsyncInstanceSet as AsyncInstanceSet
    from towline.instances import Instance as Instance
    from towline.instances import InstanceSet as InstanceSet
    from towline.queues import AsyncExchange as AsyncExchange
    from towline.queues import AsyncQueue as AsyncQueue
    from towline.queues import Exchange as Exchange
    from towline.queues import Item as Item
    from towline.queues import Queue as Queue
    from towline.results import Result as Result
    from towline.team import AsyncTeam as AsyncTeam
    from towline.team import Team as Team
    from towline.worker.context import AsyncTaskContext as AsyncTaskContext
    from towline.worker.context import TaskContext as TaskContext
    from towline.worker.handlers import handler as handler
    from towline.worker.worker import Worker as Worker

_MODULES = {
    "ActorHandle": "executor.actors.handle",
    "ActorLostError": "executor.failures",
    "AsyncClient": "async_client",
    "AsyncEnqueuer": "enqueuer",
    "AsyncExchange": "queues",
    "AsyncFuture": "_session.futures",
    "AsyncInstance": "instances",
    "AsyncInstanceSet": "instances",
    "AsyncOrderedEnqueuer": "enqueuer",
    "AsyncQueue": "queues",
    "AsyncSubscription": "events",
    "AsyncTaskContext": "worker.context",
    "AsyncTeam": "team",
    "Client": "client",
    "Enqueuer": "enqueuer",
    "Event": "events",
    "Exchange": "queues",
    "Executor": "executor.executor",
    "Future": "_session.futures",
    "Instance": "instances",
    "InstanceSet": "instances",
    "Item": "queues",
    "OrderedEnqueuer": "enqueuer",
    "Packet": "codec",
    "Pool": "dropins.pool",
    "Queue": "queues",
    "Ref": "executor.pickling.packer",
    "Result": "results",
    "Subscription": "events",
    "TaskContext": "worker.context",
    "TaskCrashedError": "executor.failures",
    "TaskError": "errors",
    "TaskTimeoutError": "executor.failures",
    "Team": "team",
    "TowlineError": "errors",
    "Worker": "worker.worker",
    "current_executor": "executor.executor",
    "current_task": "_base.current",
    "from_packet": "codec",
    "handler": "worker.handlers",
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
        from towline._base.interrupts import Uninterrupted

        with Uninterrupted():  # gRPC's import can swallow Ctrl-C.
            value = getattr(importlib.import_module(f"towline.{_MODULES[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})
