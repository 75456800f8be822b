"""Keeps a process that runs calls from destroying blocks of `multiprocessing.shared_memory`.

Python has a tracker unlink each block that a process has opened, once that process has ended. The
children of `multiprocessing` use their parent's tracker. Ours would each start one.
"""

from __future__ import annotations

import contextvars
import functools
import os
import sys
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MODULE = "multiprocessing.shared_memory"
_KIND = "shared_memory"

# Takes the arguments of `track`. Returns False if the caller may be on another machine.
TellCaller = Callable[[str, bool], bool]


def track(name: str, exists: bool) -> None:
    """In the caller: a call has made a block, which lasts as long as we do, or unlinked one."""
    from multiprocessing import resource_tracker

    resource_tracker.register(name, _KIND)  # The tracker complains of a name that it lacks.
    if not exists:
        resource_tracker.unregister(name, _KIND)


def protect(tell_caller: TellCaller) -> None:
    if _MODULE in sys.modules:
        _adapt(sys.modules[_MODULE], tell_caller)
    else:  # It is slow to import, and few calls need it.
        sys.meta_path.insert(0, _Finder(tell_caller))


class _Finder:
    def __init__(self, tell_caller: TellCaller) -> None:
        self._tell_caller = tell_caller

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _MODULE or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_adapt(module: types.ModuleType) -> None:
            execute(module)
            _adapt(module, self._tell_caller)

        loader.exec_module = execute_and_adapt
        return spec


def _adapt(module: Any, tell_caller: TellCaller) -> None:
    """A block that is only attached to is not tracked. The caller tracks a new one, if it can."""
    tracker, construct = module.resource_tracker, module.SharedMemory.__init__
    register, unregister = tracker.register, tracker.unregister
    creating = contextvars.ContextVar("creating", default=True)
    created: set[str] = set()

    @functools.wraps(construct)
    def open_block(
        self: Any, name: Any = None, create: Any = False, *more: Any, **named: Any
    ) -> None:
        token = creating.set(create)
        try:
            construct(self, name, create, *more, **named)
        finally:
            creating.reset(token)

    def register_if_created(name: str, kind: str) -> None:
        if kind != _KIND:
            register(name, kind)
        elif creating.get():
            created.add(name)
            if not tell_caller(name, True):
                register(name, kind)

    def unregister_if_tracked(name: str, kind: str) -> None:
        if kind != _KIND:
            unregister(name, kind)
        elif name in created:
            created.remove(name)
            if not tell_caller(name, False):
                unregister(name, kind)
        elif not os.path.exists(f"/dev/shm/{name}"):
            tell_caller(name, False)

    module.SharedMemory.__init__ = open_block
    tracker.register, tracker.unregister = register_if_created, unregister_if_tracked
