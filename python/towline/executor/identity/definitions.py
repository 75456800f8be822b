"""Encodes functions, classes and modules.

One that the user's module has under its own name is encoded as that name, and so is each global
that a function uses. `found` then has a lead to it. That ends recursion, and lets each global have
a digest of its own. Any other, such as a lambda or a method, is encoded in place.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import sys
import types
from collections.abc import Mapping
from typing import Any

from towline.executor.identity import bytecode, sources
from towline.executor.identity.leads import EVERYTHING, MAIN, Kind, Lead, pack, shorten
from towline.executor.identity.origins import module_of, namespace_of
from towline.executor.identity.terms import Unidentifiable
from towline.executor.identity.values import Context, ValueEncoder
from towline.executor.pickling.classes import MAIN_NAMES
from towline.executor.pickling.pickler import NAMED, CachedFunction, is_dispatcher

UNBOUND = object()

_HEAP_TYPE = 1 << 9  # A flag of the classes that are made at run time.
_FUNCTIONS = (types.FunctionType, CachedFunction)
_SLOTS = (types.GetSetDescriptorType, types.MemberDescriptorType)

# Attributes of a class that tell where it stands, are caches, or are encoded in another form.
_IGNORED = frozenset(
    {"__module__", "__doc__", "__firstlineno__", "__static_attributes__", "__slotnames__"}
    | {"__annotations__", "__annotate__", "__annotate_func__", "__annotations_cache__", "_abc_impl"}
    | {"__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__"}
    | {"__pydantic_parent_namespace__", "__pydantic_setattr_handlers__", "__signature__"}
    | {"__classdictcell__"}
)


class Encoder(ValueEncoder):
    """With `by_name`, the user's functions and classes count without their code and globals.

    A docstring counts where a function is passed on as a value, since a library may read it then.

    Attributes:
        copied: The functions and classes whose insides it has read, for an `Outline`.
        bindings: The globals that it has relied on without a lead: namespace, name and value.
        data: What else it has read that may change in place, and an `Outline` does not list.
    """

    def __init__(self, context: Context, by_name: bool = False) -> None:
        super().__init__(context)
        self._by_name = by_name
        self._definitions: dict[object, _Definition] = {}
        self.copied: list[object] = []
        self.bindings: list[tuple[Mapping[str, Any], str, object]] = []
        self.data: list[object] = []

    def encode_global(self, module: str, name: str, value: Any) -> bytes:
        if name == "__file__" and isinstance(value, str):  # Only its folder is of interest.
            folder = value.rpartition("/")[0]
            self.found.append(Lead(Kind.PATH, "", folder))
            return pack("file in", self._context.places.relocate(folder))
        if issubclass(type(value), NAMED) and _home_of(value) == (module, name):
            return shorten(self._define(value))
        return self.callee(value)

    def callee(self, value: Any) -> bytes:
        """Encodes what is there to be called."""
        if type(value) not in _FUNCTIONS:
            return self.encode(value)
        if data := self._refer(value):
            return data
        return self.encode(self._definitions.setdefault(value, _Definition(value)))

    def _code(self, value: Any) -> bytes | None:
        kind = type(value)
        if kind is _Definition:
            return self._define(value.thing)
        if kind in _FUNCTIONS:
            docstring = None if self._by_name or self._library_name(value) else value.__doc__
            return pack("passed", self.callee(value), str(docstring))
        if issubclass(kind, type):
            return self._refer(value) or self._define(value)
        if issubclass(kind, types.ModuleType):
            return self._module(value)
        if kind is types.MethodType:
            return pack("method", self.callee(value.__func__), self.encode(value.__self__))
        if kind is types.BuiltinFunctionType:
            return self._builtin(value)
        if kind is functools.partial:
            bound = self.sequence("", [*value.args, *value.keywords.values()])
            extras = self._attributes(vars(value))
            return pack("partial", self.callee(value.func), [*value.keywords], bound, extras)
        if kind is types.CodeType:
            self.found += value.co_names  # `eval` may run it.
            return pack("code", bytecode.read(value).digest)
        if functions := _held_by_descriptor(value):
            self.data += [f for f in functions if f is not None and type(f) not in _FUNCTIONS]
            extras = self._attributes(getattr(value, "__dict__", {}), "lock", "func")
            return pack("descriptor", self.encode(kind), extras, *map(self.callee, functions))
        return None

    def _named(self, value: Any, name: str) -> bytes:
        kind, origins = type(value), self._context.origins
        if full_name := origins.library_name(value, name, search=kind.__module__ != "typing"):
            return pack("library", full_name)
        attributes = dict(getattr(value, "__dict__", {}))
        if kind.__module__ == "typing":
            for key in "__bound__", "__constraints__", "__value__":
                with contextlib.suppress(AttributeError, NameError):
                    attributes[key] = getattr(value, key)
        elif wrapped := getattr(value, "__wrapped__", None):
            attributes["__wrapped__"] = wrapped
        elif origins.is_library(kind.__module__) or kind.__module__ not in sys.modules:
            return self._compiled(value, name)
        return pack("named", name, self.encode(kind), self._attributes(attributes))

    def _refer(self, thing: Any) -> bytes | None:
        """Returns None unless a name is enough."""
        if (home := _home_of(thing)) and not self._context.origins.is_library(home[0]):
            if self._by_name:
                return pack("global", *home) if isinstance(thing, type) else None
            self.bindings.append((namespace_of(home[0]), home[1], thing))
            self.found.append(Lead(Kind.GLOBAL, *home))
            return pack("global", *home)
        if not (name := self._library_name(thing)):
            return None
        if is_dispatcher(thing):  # The user may have added cases.
            self.copied.append(thing.registry)
            own = {kind: case for kind, case in thing.registry.items() if self._is_own(case)}
            return pack("library", name, self.encode(own))
        return pack("library", name)

    def _library_name(self, thing: Any) -> str | None:
        if self._is_own(thing):  # Even if it has taken the place of a library's function.
            return None
        return self._context.origins.library_name(thing, getattr(thing, "__qualname__", ""))

    def _is_own(self, function: object) -> bool:
        return type(function) is types.FunctionType and not self._context.origins.is_library(
            module_of(function.__globals__) or function.__module__
        )

    def _define(self, thing: Any) -> bytes:
        module = _module_name(thing)
        if not (self._by_name or module == MAIN or self._context.origins.is_library(module)):
            self.found.append(Lead(Kind.MODULE, module, thing.__qualname__))
        if isinstance(thing, type):
            return self._class(thing)
        self._leave_out(thing.__doc__)
        if type(thing) is CachedFunction:
            parameters = thing.cache_parameters()
            return pack("cached", parameters["typed"], self.callee(thing.__wrapped__))
        if is_dispatcher(thing):
            self.copied.append(cases := thing.registry)
            return pack("cases", *((self.encode(k), self.callee(f)) for k, f in cases.items()))
        return self._function(thing)

    def _function(self, function: types.FunctionType) -> bytes:
        self.copied.append(function)
        code, namespace = bytecode.read(function.__code__), function.__globals__
        module = module_of(namespace)
        fields: list[object] = [module, function.__qualname__]
        if function.__defaults__:
            fields += "defaults", self.sequence("", function.__defaults__)
        if function.__kwdefaults__:
            fields += "keywords", self._attributes(function.__kwdefaults__)
        if attributes := vars(function):
            fields += "attributes", self._attributes(attributes)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                held = cell.cell_contents
            except ValueError:  # It is empty.
                continue
            fields.append((name, self.callee(held)))
        if self._context.origins.is_library(module):
            fields.append(code.digest)
        elif not self._by_name:
            fields += code.digest, self._annotations(function), self._follow(function, code, module)
        elif function.__code__.co_name == "<lambda>":  # It has no name to tell it from another.
            fields.append(code.digest)
        return pack("function", *fields)

    def _follow(self, function: Any, code: bytecode.Code, module: str | None) -> list[object]:
        """Notes what a function's code uses, and returns whatever has no lead."""
        namespace, found = function.__globals__, self.found
        if code.imports or code.hides_imports:
            leads = list(sources.leads_of(code.imports, namespace.get("__package__") or ""))
            locate = self._context.sources.locate
            if code.hides_imports or (code.changes_path and not all(locate(i[1]) for i in leads)):
                raise Unidentifiable(f"`{function.__qualname__}` {sources.HIDDEN_IMPORT}")
            found += leads
        if code.texts:
            found.append(Lead(Kind.CONSTANTS, "", code.texts))
        if code.reads_docstrings:
            found.append(Lead(Kind.READS_DOCSTRINGS, "", ""))
        if code.reads_subclasses:
            found.append(Lead(Kind.READS_SUBCLASSES, "", ""))
        if code.lookups:
            if not module and EVERYTHING in code.lookups:
                raise Unidentifiable(f"`{function.__qualname__}` evaluates text, and has no module")
            found += [Lead(Kind.LOOKUP, module or MAIN, lookup) for lookup in code.lookups]
        reads = code.reads
        if code.mentions:
            reads = {(name,): True for name in code.mentions} | reads
        return [
            (chain, fields)
            for chain, is_called in reads.items()
            if (fields := self._read(namespace, module, chain, is_called))
        ]

    def _read(
        self, namespace: Mapping[str, Any], module: str | None, chain: tuple[str, ...], called: bool
    ) -> list[object]:
        """Goes through the user's modules, so that of `helpers.f` only `f` counts."""
        name, fields = chain[0], list[object]()
        value = namespace.get(name, UNBOUND)
        if type(value) is types.ModuleType and chain[1:] and chain[1] != "__dict__":
            inner = module_of(vars(value))
            if not self._context.origins.is_library(inner):
                self.bindings.append((namespace, name, value))
                if inner and module and module != MAIN:
                    self.found.append(Lead(Kind.MODULE, module, ""))
                if chain[1] not in vars(value):
                    fields += self._read(vars(value), inner, ("__getattr__",), True)
                return [inner, *fields, *self._read(vars(value), inner, chain[1:], called)]
        if not called and type(value) in _FUNCTIONS and self._library_name(value) is None:
            self.bindings.append((namespace, name, value))
            fields.append(str(value.__doc__))
        if module:
            self.found.append(Lead(Kind.GLOBAL, module, name))
        else:
            self.bindings.append((namespace, name, value))
            if value is not UNBOUND:
                self.data.append(value)
                fields.append(self.callee(value))
        return fields

    def _class(self, kind: type) -> bytes:
        if not kind.__flags__ & _HEAP_TYPE:
            return self._compiled(kind, kind.__qualname__)
        self.copied.append(kind)
        members = {
            k: v for k, v in vars(kind).items() if k not in _IGNORED and type(v) not in _SLOTS
        }
        if isinstance(kind, enum.EnumType):
            members = _without_enum_tables(members)
            listed: Mapping[str, enum.Enum] = kind.__members__
            for name, member in listed.items():
                members[name] = (member, _without_enum_tables(vars(member)))
                self.data.append(member)
        # The order of the methods means nothing. That of the rest can, as in an enum.
        methods = sorted(name for name, member in members.items() if type(member) in _FUNCTIONS)
        members |= {name: members.pop(name) for name in methods}
        docstring = vars(kind).get("__doc__")
        if not any(self._reads_docstrings(base) for base in (type(kind), *kind.__mro__[1:])):
            self._leave_out(docstring)
            docstring = None
        ancestry = self.sequence("", [type(kind), *kind.__bases__])
        fields = ancestry, self._annotations(kind), self._attributes(members), str(docstring)
        return pack("class", _module_name(kind), kind.__qualname__, *fields)

    def _reads_docstrings(self, base: type) -> bool:
        """A library may make a schema or a prompt of its subclasses' docstrings."""
        is_standard = base.__module__.partition(".")[0] in sys.stdlib_module_names
        return not is_standard and self._context.origins.is_library(base.__module__)

    def _module(self, value: types.ModuleType) -> bytes:
        origins, name = self._context.origins, value.__name__
        if origins.is_library(name):
            return pack("module", name)
        if module := module_of(vars(value)):
            if not self._by_name:
                self.found.append(Lead(Kind.GLOBAL, module, EVERYTHING))
            return pack("module", module)
        self.data.append(value)
        own = {key: held for key, held in vars(value).items() if not key.startswith("__")}
        return pack("loose module", name, self._attributes(own))

    def _builtin(self, function: types.BuiltinFunctionType) -> bytes:
        owner = function.__self__
        if owner is None or isinstance(owner, types.ModuleType):
            return self._compiled(function, function.__qualname__)
        if not isinstance(owner, type):
            self.data.append(owner)
        return pack("builtin method", self.encode(owner), function.__qualname__)

    def _compiled(self, thing: Any, name: str) -> bytes:
        """For what is written in C. The user's own counts by its module's file."""
        module = _module_name(thing)
        if str(namespace_of(module).get("__file__")).endswith(".so"):
            self.found.append(Lead(Kind.MODULE, module, ""))
        elif not isinstance(thing, type | types.BuiltinFunctionType):
            raise Unidentifiable(f"the code of `{name}`, a `{type(thing).__name__}`, is unreadable")
        return pack("compiled", module, name)

    def _attributes(self, attributes: Mapping[str, object], *ignored: str) -> list[object]:
        """What `functools.wraps` has copied is known from the function that it is of."""
        ignored += ("__doc__", "__module__")
        return [(str(k), self.callee(v)) for k, v in attributes.items() if k not in ignored]

    def _annotations(self, thing: Any) -> list[object]:
        if isinstance(thing, type) and sys.version_info < (3, 14):
            return self._attributes(vars(thing).get("__annotations__", {}))
        try:
            annotations = thing.__annotations__
        except NameError:  # From Python 3.14, they are evaluated now.
            return [bytecode.read(thing.__annotate__.__code__).digest]
        return self._attributes(annotations) if annotations else []

    def _leave_out(self, docstring: object) -> None:
        if isinstance(docstring, str):
            self.found.append(Lead(Kind.DOCSTRING, "", docstring))


class _Definition:
    """Stands for a function's insides, which are the same whether it is called or passed on."""

    def __init__(self, thing: object) -> None:
        self.thing = thing


def _module_name(thing: Any) -> str:
    module = getattr(thing, "__module__", None)
    return MAIN if module in MAIN_NAMES else str(module)


def _home_of(thing: Any) -> tuple[str, str] | None:
    """Returns the module and the global that its own name stands for, if that is what it is."""
    module, name = _module_name(thing), getattr(thing, "__qualname__", "")
    return (module, name) if namespace_of(module).get(name) is thing else None


def _held_by_descriptor(value: Any) -> tuple[object, ...]:
    kind = type(value)
    if issubclass(kind, property):
        return value.fget, value.fset, value.fdel
    if issubclass(kind, classmethod | staticmethod):
        return (value.__func__,)
    return (value.func,) if issubclass(kind, functools.cached_property) else ()


def _without_enum_tables(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """`enum` keeps its tables and caches under names like `_this_`."""
    return {
        name: value
        for name, value in attributes.items()
        if not (name[0] == name[-1] == "_" and name[1:2] != "_")
        or isinstance(value, types.FunctionType | classmethod | staticmethod | enum.FlagBoundary)
    }
