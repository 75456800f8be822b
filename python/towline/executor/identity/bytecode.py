"""Reads a code object: what it does, wherever it stands in whatever file, and what it names."""

from __future__ import annotations

import bisect
import collections
import dis
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from towline.executor.identity.leads import EVERYTHING, digest_of
from towline.executor.pickling import pickler

IMPORTERS = ("import_module", "__import__")

_MAX_CACHED = 4096
_HAS_DOCSTRING = 0x4000000  # A flag of Python 3.14.
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_PADDING = ("NOP", "EXTENDED_ARG")  # Where there are some depends on the lines.
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")

# A constant before one of these is a key or a name, and no path.
_TAKE_NAMES = ("BINARY_SUBSCR", "STORE_SUBSCR", "CALL_KW", "IMPORT_NAME")


class Import(NamedTuple):
    """`names` are what is taken from the module. `level` counts the dots of a relative import."""

    level: int
    module: str
    names: tuple[str, ...]


class Code:
    """Includes the functions and classes that the code defines.

    Attributes:
        reads: Each global with the attributes that follow it, and whether that is only called.
        mentions: The globals that its strings may name.
        lookups: How it may evaluate text, as keys of `pickler.LOOKUPS`.
        hides_imports: It computes the name of a module that it imports.
    """

    def __init__(self, code: types.CodeType) -> None:
        self.reads: dict[tuple[str, ...], bool] = {}
        self.hides_imports = False
        self._texts: set[str] = set()
        self._names: set[str] = set()
        self._attributes: dict[str, set[str]] = collections.defaultdict(set)  # By variable.
        self._bound: list[tuple[Import, str]] = []  # With the variable that gets the module.
        self.imports: list[Import] = []
        self.digest = self._read(code)
        self.imports += [
            module._replace(names=(*self._attributes[variable],) if variable else (EVERYTHING,))
            for module, variable in self._bound
        ]
        self.texts = frozenset(self._texts)
        self.reads_docstrings = not self._names.isdisjoint(("__doc__", "getdoc"))
        self.reads_subclasses = "__subclasses__" in self._names
        needs = pickler.needs_of_text(code)
        self.mentions = [need[1:] for need in needs if need.startswith(pickler.MENTIONED)]
        self.lookups = [need for need in needs if need in pickler.LOOKUPS]
        if any(chain[:2] == ("sys", "modules") for chain in self.reads):
            self.lookups.append(pickler.ANY_NAME)
        self.changes_path = "path" in self._attributes.get("sys", ())

    def _read(self, code: types.CodeType) -> bytes:
        steps = [step for step in dis.get_instructions(code) if step.opname not in _PADDING]
        offsets = [step.offset for step in steps]
        self._names.update(code.co_names)
        listing = []
        for index, step in enumerate(steps):
            argument: object = step.arg
            following = steps[min(index + 1, len(steps) - 1)]
            if following.opname == "STORE_NAME" and following.argval == "__firstlineno__":
                continue
            if step.opcode in dis.hasconst:  # A docstring is a constant that nothing loads.
                is_key = following.opname == "BINARY_OP" and following.argrepr == "[]"
                is_name = is_key or step.opname == "KW_NAMES" or following.opname in _TAKE_NAMES
                argument = self._constant(code.co_consts[step.arg or 0], is_name)
            elif step.opcode in _JUMPS:
                argument = bisect.bisect_left(offsets, step.argval)
            elif step.opname == "IMPORT_NAME":
                self._note_import(steps, index)
            elif "LOAD" in step.opname and isinstance(step.argval, str | tuple):
                self._note_load(steps, index)
            listing.append((step.opname, argument))
        handlers = [
            (*(bisect.bisect_left(offsets, at) for at in entry[:3]), *entry[3:])
            for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        ]
        return digest_of(
            sys.implementation.cache_tag,
            listing,
            handlers,
            (code.co_name, code.co_flags & ~_HAS_DOCSTRING),
            (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
            (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
        )

    def _constant(self, value: Any, is_name: bool) -> bytes:
        if isinstance(value, types.CodeType):
            return self._read(value)
        if isinstance(value, tuple | frozenset):
            items = [self._constant(item, is_name) for item in value]
            return digest_of(type(value).__name__, items if type(value) is tuple else sorted(items))
        if isinstance(value, slice):
            return digest_of("slice", repr(value))
        if isinstance(value, str) and not is_name:
            self._texts.add(value)
        return digest_of(value)

    def _note_load(self, steps: list[dis.Instruction], index: int) -> None:
        step, end = steps[index], index + 1
        if step.argval in IMPORTERS:
            self._note_importer([s for s in steps[end : end + 3] if s.opname != "PUSH_NULL"])
        if step.opname in _ATTRIBUTES:
            return
        while steps[end].opname in _ATTRIBUTES:
            end += 1
        attributes = [attribute.argval for attribute in steps[index + 1 : end]]
        *others, name = step.argval if isinstance(step.argval, tuple) else [step.argval]
        for other in others:  # One instruction can deal with two variables.
            self._attributes[other].add(EVERYTHING)
        self._attributes[name].add(attributes[0] if attributes else EVERYTHING)
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            chain = (name, *attributes)
            is_called = any(map(_prepares_call, steps[index:end])) or _is_null(steps, index, end)
            self.reads[chain] = is_called and self.reads.get(chain, True)

    def _note_importer(self, after: list[dis.Instruction]) -> None:
        name = after[0].argval if after[0].opname == "LOAD_CONST" else None
        if isinstance(name, str) and name[:1] != "." and after[1].opname in ("PRECALL", "CALL"):
            self.imports.append(Import(0, name, (EVERYTHING,)))
        else:
            self.hides_imports = True

    def _note_import(self, steps: list[dis.Instruction], index: int) -> None:
        level, names, module = (step.argval for step in steps[index - 2 : index + 1])
        if names:
            self.imports.append(Import(level, module, names))
            variables = _variables(steps[index + 2 : index + 2 + 2 * len(names) : 2])
            for name, variable in zip(names, variables, strict=False):  # Each may be a module.
                self._bound.append((Import(level, f"{module}.{name}".lstrip("."), ()), variable))
        elif "." in module:
            self.imports += [Import(0, name, (EVERYTHING,)) for name in with_parents(module)]
        else:
            self._bound.append((Import(0, module, ()), _variables([steps[index + 1]])[0]))


def with_parents(module: str) -> Iterator[str]:
    while module:
        yield module
        module = module.rpartition(".")[0]


def _variables(stores: list[dis.Instruction]) -> list[str]:
    """Has "" for one whose uses may be out of sight."""
    return [step.argval if step.opname in ("STORE_FAST", "STORE_DEREF") else "" for step in stores]


def _prepares_call(step: dis.Instruction) -> bool:
    if step.opname == "LOAD_GLOBAL" or (step.opname == "LOAD_ATTR" and sys.version_info >= (3, 12)):
        return bool((step.arg or 0) & 1)
    return step.opname == "LOAD_METHOD"


def _is_null(steps: list[dis.Instruction], start: int, end: int) -> bool:
    """Whether the value that those steps load gets the empty slot which a call needs."""
    return steps[end if sys.version_info >= (3, 13) else start - 1].opname == "PUSH_NULL"


_cache: dict[int, tuple[types.CodeType, Code]] = {}  # By id, since code is slow to hash.


def read(code: types.CodeType) -> Code:
    if (known := _cache.get(id(code))) is None:
        if len(_cache) >= _MAX_CACHED:
            _cache.clear()
        known = _cache[id(code)] = code, Code(code)
    return known[1]
