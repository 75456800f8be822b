"""Pickles the objects of `typing` that would travel by a name which the receiver does not have."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any

from towline.executor.pickling.classes import MAIN_NAMES

_STARS = {"TypeVar": "", "TypeVarTuple": "*", "ParamSpec": "**"}


def reduce(value: Any) -> tuple[Any, ...] | None:
    """Returns None for what is pickled well enough as it is."""
    kind: Any = type(value)
    if kind.__module__ == "annotationlib" and kind.__name__ == "ForwardRef":
        # It holds all the globals of its module.
        module = value.__forward_module__ or getattr(value.__owner__, "__module__", None)
        return functools.partial(kind, module=module), (value.__forward_arg__,)
    if kind.__name__ not in ("NewType", "ParamSpec", "TypeVarTuple", "TypeAliasType"):
        return None
    module, name = value.__module__, value.__name__
    if module not in MAIN_NAMES and getattr(sys.modules.get(module), name, None) is value:
        return None
    if kind.__name__ == "NewType":
        return _make_named, (module, kind, name, value.__supertype__)
    if kind.__name__ != "TypeAliasType":
        return _make_named, (module, kind, name)

    # An alias may refer to itself, so it gets its value only once it is made.
    parameters = [_STARS[type(p).__name__] + p.__name__ for p in value.__type_params__]
    scope, later = {"__name__": module}, {}
    with contextlib.suppress(NameError):  # It names what only type checkers import.
        later["_value"] = value.__value__
    return _make_alias, (name, parameters, scope), (scope, later), None, None, _fill_alias


def _make_named(module: str, kind: Any, *arguments: object) -> object:
    value = kind(*arguments)
    value.__module__ = module
    return value


def _make_alias(name: str, parameters: list[str], scope: dict[str, object]) -> object:
    """Only the statement, and not the constructor, makes one that is evaluated late."""
    brackets = f"[{', '.join(parameters)}]" if parameters else ""
    exec(f"type {name}{brackets} = _value", scope)
    return scope[name]


def _fill_alias(_: object, state: tuple[dict[str, object], dict[str, object]]) -> None:
    state[0].update(state[1])
