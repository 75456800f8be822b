"""Tells the user's own code, which counts by what it says, from libraries, which count by name."""

from __future__ import annotations

import os
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

from towline.executor.identity.leads import MAIN
from towline.executor.pickling.classes import MAIN_NAMES

_TOWLINE = os.path.abspath(os.path.join(__file__, "../../.."))
_LIBRARY_FOLDERS = (os.path.dirname(os.__file__) + "/", _TOWLINE + "/")


def is_installed(path: str) -> bool:
    path += "/"
    return (
        path.startswith(_LIBRARY_FOLDERS) or "/site-packages/" in path or "/dist-packages/" in path
    )


def namespace_of(module: str | None) -> dict[str, Any]:
    """Is empty if that is not imported."""
    return getattr(sys.modules.get(module or ""), "__dict__", {})


def module_of(namespace: Mapping[str, Any]) -> str | None:
    """Returns None for globals that no imported module has, such as those given to `exec`."""
    name = namespace.get("__name__")
    name = MAIN if name in MAIN_NAMES else name
    return name if isinstance(name, str) and namespace_of(name) is namespace else None


class Origins:
    """`own` are files and folders that are the user's, even among installed packages."""

    def __init__(self, own: Iterable[str]) -> None:
        self.own = tuple(map(os.path.abspath, own))
        self._verdicts = dict.fromkeys(MAIN_NAMES, False)
        self._names: dict[int, tuple[object, str]] = {}  # By id, with the object that has it.

    def is_library_file(self, path: str) -> bool:
        path = os.path.abspath(path)
        return is_installed(path) and not any(f"{path}/".startswith(f"{o}/") for o in self.own)

    def is_library(self, module: str | None) -> bool:
        """False for a module that is not imported."""
        if (verdict := self._verdicts.get(module or "")) is not None:
            return verdict
        if not module or not (namespace := namespace_of(module)):
            return False
        if path := namespace.get("__file__") or next(iter(namespace.get("__path__", ())), None):
            verdict = self.is_library_file(path)
        else:
            parent = module.rpartition(".")[0]
            built_in = module in sys.builtin_module_names or module in sys.stdlib_module_names
            verdict = built_in or self.is_library(parent)
        self._verdicts[module] = verdict
        return verdict

    def library_name(self, thing: object, name: str, search: bool = False) -> str | None:
        """Returns its full name, if a library has it as `name`. Any library, with `search`."""
        if known := self._names.get(id(thing)):
            return known[1]
        modules = [getattr(thing, "__module__", None)]
        if search:
            modules += sorted(sys.modules.copy(), key=lambda other: (str(other).count("."), other))
        first, *rest = name.split(".")
        for module in modules:
            if isinstance(module, str) and first in (namespace := namespace_of(module)):
                found = namespace[first]
                for attribute in rest:
                    found = getattr(found, attribute, None)
                if type(found) is types.MethodType and found is not thing:  # A class method.
                    found = found.__func__
                if found is thing and self.is_library(module):
                    self._names[id(thing)] = thing, f"{module}:{name}"
                    return f"{module}:{name}"
        return None

    def marker_name(self, marker: object) -> str | None:
        """What `object()` has made is known only by the global or class attribute that holds it."""
        if known := self._names.get(id(marker)):
            return known[1]
        for module in sorted(sys.modules.copy(), key=lambda name: (self.is_library(name), name)):
            holders: dict[str, Mapping[str, object]] = {module: namespace_of(module).copy()}
            if not self.is_library(module):
                kinds = {k: v for k, v in holders[module].items() if issubclass(type(v), type)}
                holders |= {f"{module}.{name}": vars(kind) for name, kind in kinds.items()}
            for title, holder in holders.items():
                # The first name is where it was made. A later one may be a loop's variable.
                if name := next((key for key, held in holder.items() if held is marker), None):
                    self._names[id(marker)] = marker, f"{title}:{name}"
                    return f"{title}:{name}"
        return None
