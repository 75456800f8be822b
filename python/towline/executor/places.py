"""Names the places where the user's own modules keep data, and finds those that code uses.

A *place* is a global of such a module, or a member of a class, function or object in a place. Its
name is the path to it: "settings:Config:rate". A *use* is what code says: "helper:settings.DEBUG"
for `settings.DEBUG` in a function of `helper`, or "settings:" for all of that module.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import types
from collections.abc import Iterator

from towline.executor.classes import ENUM_TABLES, MAIN_NAMES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

UNBOUND = object()

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = frozenset({"site-packages", "dist-packages"})
_BOOKKEEPING = frozenset({"_abc_impl", *ENUM_TABLES})

# Code that has one of these may use any module that a string in it names, or all of its own.
_IMPORTERS = {"__import__", "import_module", "importlib.import_module", "modules", "sys.modules"}
_EVALUATORS = {"eval", "exec", "globals", "sys.modules"}

# It is put before a variable of a closure.
_CELL = "^"


def is_place(name: str) -> bool:
    """Otherwise it names a global of `__main__`."""
    return ":" in name


def use_of(place: str) -> str:
    """Returns the use of the global that is that place, or holds it."""
    return ":".join(place.split(":")[:2])


def is_own(module_name: Any) -> bool:
    """Whether that is an imported module of the user's, and neither standard nor installed."""
    module = sys.modules.get(module_name)
    if module is None or module_name in MAIN_NAMES:
        return False
    namespace = getattr(module, "__dict__", {})
    path = namespace.get("__file__") or next(iter(namespace.get("__path__", ())), None)
    return isinstance(path, str) and _is_own_path(module_name, path)


@functools.cache
def _is_own_path(module_name: str, path: str) -> bool:
    return (
        module_name.partition(".")[0] != "towline"
        and os.path.isabs(path)
        and not path.startswith(_STANDARD_LIBRARY)
        and not path.endswith(".so")
        and _INSTALLED.isdisjoint(path.split(os.sep))
    )


def table_of(holder: Any) -> Any:
    """Returns the dictionary in which a holder keeps its members, apart from a function's own."""
    return holder if issubclass(type(holder), dict) else vars(holder)


def is_pythons(name: str, value: object) -> bool:
    """Whether Python itself keeps that member, such as `__file__`. It has no place."""
    is_special = name.startswith("__") and name.endswith("__")
    return name in _BOOKKEEPING or (is_special and not callable(value))


def members(holder: Any) -> dict[str, object]:
    found = {
        name: value
        for name, value in list(table_of(holder).items())
        if isinstance(name, str) and not is_place(name) and not is_pythons(name, value)
    }
    if issubclass(type(holder), types.FunctionType) and is_own(holder.__globals__.get("__name__")):
        for name in "__defaults__", "__kwdefaults__", *map(_CELL.__add__, _cells_of(holder)):
            if (value := member(holder, name)) is not None or name.startswith(_CELL):
                found[name] = value
    return found


def member(holder: Any, name: str) -> object:
    if type(holder) is types.ModuleType:  # Each `submit` comes here.
        return holder.__dict__.get(name, UNBOUND)
    if type(holder) is types.FunctionType:
        if name in ("__defaults__", "__kwdefaults__"):
            return getattr(holder, name)
        if name.startswith(_CELL):
            with contextlib.suppress(ValueError):  # It is empty.
                return _cells_of(holder)[name[1:]].cell_contents
    return table_of(holder).get(name, UNBOUND)


def find(place: str) -> Any:
    """Imports its module, if need be."""
    module, *path = place.split(":")
    found: object = importlib.import_module(module)
    return functools.reduce(member, path, found)


def assign(place: str, value: object) -> None:
    """With UNBOUND it deletes what is there."""
    path, _, name = place.rpartition(":")
    holder = find(path)
    if issubclass(type(holder), types.FunctionType) and name.startswith(_CELL):
        holder, name = _cells_of(holder)[name[1:]], "cell_contents"
    if not issubclass(type(holder), type | types.FunctionType | types.CellType):
        table = table_of(holder)
        if value is UNBOUND:
            table.pop(name, None)
        else:
            table[name] = value
    elif value is UNBOUND:
        with contextlib.suppress(AttributeError):
            delattr(holder, name)
    else:
        setattr(holder, name, value)


def _cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def uses_of(function: types.FunctionType) -> tuple[str, ...]:
    """Returns what its code reads through its globals, and through its own imports."""
    namespace = function.__globals__
    return _uses(function.__code__, namespace.get("__name__"), namespace.get("__package__"))


@functools.lru_cache(maxsize=4096)
def _uses(code: types.CodeType, module: str | None, package: str | None) -> tuple[str, ...]:
    paths = _paths_read(code, f"{module}:", package or "", {})
    uses = [path.partition("__dict__.")[0].removesuffix(".") for path in paths]
    names = {use.partition(":")[2] for use in uses}
    if names & _IMPORTERS:
        uses += [f"{text}:" for text in code.co_consts if isinstance(text, str)]
    if names & _EVALUATORS:
        uses.append(f"{module}:")
    return tuple(dict.fromkeys(uses))


def _paths_read(
    code: types.CodeType, module: str, package: str, imported: dict[str, str]
) -> Iterator[str]:
    """Each name in a path ends with a dot. `imported` has the path of variables that import set."""
    import dis

    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    path = source = found = ""
    for index, step in enumerate(steps):
        action, operand = step.opname, step.argval
        if path and action in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            path += f"{operand}."
            continue
        if path:
            yield path
            path = ""
        if action == "IMPORT_NAME":
            level, names = steps[index - 2].argval, steps[index - 1].argval
            if level:
                operand = f"{package.rsplit('.', level - 1)[0]}.{operand}".removesuffix(".")
            top, *rest = operand.split(".")
            source = f"{operand}:" if names else f"{top}:" + "".join(f"{p}." for p in rest[:-1])
            found = f"{top}:"
        elif action == "IMPORT_FROM":
            found = f"{source}{operand}."
        elif action.startswith(("LOAD_", "STORE_")) and "CONST" not in action:
            # From Python 3.13 one step may store or load two variables.
            *others, name = operand if isinstance(operand, tuple) else [operand]
            if steps[index - 1].opname in ("IMPORT_NAME", "IMPORT_FROM") and "STORE" in action:
                imported[others[0] if others else name] = found
            elif others and others[0] in imported:
                yield imported[others[0]]
            if "LOAD_" in action and "ATTR" not in action and name in imported:
                path = imported[name]
            elif action in ("LOAD_GLOBAL", "LOAD_NAME"):
                path = f"{module}{name}."
            elif action == "STORE_GLOBAL":
                yield f"{module}{name}."
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _paths_read(inner, module, package, imported)
