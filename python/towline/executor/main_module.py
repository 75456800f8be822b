"""Where the globals of the caller's `__main__` arrive. pickling.py tells how they travel."""

from __future__ import annotations

import builtins
import pickle
import types
from collections.abc import Callable


class MainModule(types.ModuleType):
    """The `__main__` of a process that runs tasks. It loads a global when a pickle asks for it."""

    __slots__ = ("_loaded", "_own", "_wanted")

    def __init__(self) -> None:
        super().__init__("__main__")
        vars(self)["__builtins__"] = builtins  # C code that imports looks for it in its caller.
        self._loaded: dict[str, bytes] = {}
        self._wanted: dict[str, bytes] = {}
        self._own: set[str] = set()

    def define(self, definitions: dict[str, bytes]) -> None:
        """Sets the globals that the sender has changed. The others keep what tasks did to them."""
        self._wanted = {
            name: data
            for name, data in definitions.items()
            if self._loaded.get(name) != data and name not in self._own
        }
        for name in self._wanted:
            self._forget(name)
        try:
            # The last were found as the needs of the first.
            for name in reversed(list(self._wanted)):
                if name not in self._loaded:
                    self._load(name)
        finally:
            self._wanted = {}

    def initialize(self, initializer: Callable[[], object]) -> None:
        """Calls `initializer`. The globals that it sets are never replaced."""
        before = vars(self).copy()
        initializer()
        self._own = {name for name, now in vars(self).items() if before.get(name, self) is not now}

    def __getattr__(self, name: str) -> object:
        if name not in self._wanted:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return self._load(name)

    def _load(self, name: str) -> object:
        data = self._wanted[name]
        try:
            value = vars(self)[name] = pickle.loads(data)
        except BaseException as error:
            self._forget(name)
            error.add_note(f"while unpickling the global `{name}` of __main__")
            raise
        self._loaded[name] = data
        return value

    def _forget(self, name: str) -> None:
        vars(self).pop(name, None)
        self._loaded.pop(name, None)
