"""What a script has imported or registered for its effect, which no function of it need name."""

from __future__ import annotations

import copyreg
import dis
import functools
import importlib
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from towline.executor.pickling.classes import MAIN_NAMES
from towline.executor.pickling.pickler import NAMED, Recipe, is_dispatcher

# Importing these changes nothing that a call could miss.
_INERT = sys.stdlib_module_names | {*MAIN_NAMES, "towline"}

# The classes of pandas that take accessors.
_PANDAS_KINDS = ("DataFrame", "Series", "Index")


class Effects:
    """For one thread at a time. `look` brings it up to date, and is quick if nothing has changed.

    Attributes:
        imports: The modules that the script has imported.
        registrations: Recipes that register the script's classes and functions with libraries.
    """

    def __init__(self) -> None:
        self.imports: tuple[str, ...] = ()
        self.registrations: tuple[Recipe, ...] = ()
        self._sizes = (0, 0)
        self._statements = _import_statements()
        self._dispatchers: list[Any] = []
        self._pandas_kinds: list[Any] = []
        self._tables: list[dict[Any, Any]] = []

    def look(self) -> None:
        main = vars(sys.modules["__main__"])
        if (sizes := (len(sys.modules), len(main))) != self._sizes:
            self._sizes = sizes
            self._find_imports(main.copy())
        tables: list[Any] = [copyreg.dispatch_table]
        for dispatcher in self._dispatchers:
            tables.append(dispatcher.registry)
        for kind in self._pandas_kinds:
            tables.append({name: getattr(kind, name, None) for name in kind._accessors})
        if tables != self._tables:
            self._tables = [table.copy() for table in tables]
            registrars: list[Callable[..., object]] = [
                copyreg.pickle,
                *(functools.partial(_add_case, dispatcher) for dispatcher in self._dispatchers),
                *(functools.partial(_add_accessor, kind.__name__) for kind in self._pandas_kinds),
            ]
            self.registrations = tuple(
                Recipe(register, key, value)
                for register, table in zip(registrars, self._tables, strict=True)
                for key, value in table.items()
                if getattr(value, "__module__", None) in MAIN_NAMES
            )

    def _find_imports(self, main: dict[str, Any]) -> None:
        modules = sys.modules.copy()
        names = dict.fromkeys([*self._statements, *_origins(main, modules)])
        self.imports = tuple(
            name for name in names if name in modules and name.partition(".")[0] not in _INERT
        )
        namespaces = [main, *(getattr(modules[name], "__dict__", {}) for name in self.imports)]
        dispatchers = {
            value: None
            for namespace in namespaces
            for value in list(namespace.values())
            if is_dispatcher(value) and value.__module__ not in MAIN_NAMES
        }
        self._dispatchers = list(dispatchers)
        kinds = [getattr(modules.get("pandas"), name, None) for name in _PANDAS_KINDS]
        self._pandas_kinds = [kind for kind in kinds if hasattr(kind, "_accessors")]


def _import_statements() -> list[str]:
    """Returns what the top level of the running script imports, in its order."""
    main = vars(sys.modules["__main__"])
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and not (frame.f_globals is main and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    instructions = dis.get_instructions(frame.f_code) if frame else ()
    return [step.argval for step in instructions if step.opname == "IMPORT_NAME"]


def _origins(main: dict[str, Any], modules: dict[str, Any]) -> Iterator[str]:
    """Yields the modules that globals come from. A notebook has no other trace of its imports."""
    for value in main.values():
        if issubclass(type(value), types.ModuleType):
            yield value.__name__
            if "__file__" not in main:  # `import a.b` binds only `a`.
                yield from (name for name in modules if name.rpartition(".")[0] == value.__name__)
        elif issubclass(type(value), NAMED):
            yield value.__module__


def _add_case(dispatcher: Any, kind: type, function: Callable[..., object]) -> None:
    dispatcher.register(kind, function)


def _add_accessor(title: str, name: str, accessor: type) -> None:
    extensions = importlib.import_module("pandas.api.extensions")
    with warnings.catch_warnings(action="ignore"):  # It may replace an earlier version.
        getattr(extensions, f"register_{title.lower()}_accessor")(name)(accessor)
