"""Follows leads to all the globals and source that a function or value reaches.

Python does not tell when something changes, so each use checks all of it again. That is quick for
constants, functions and classes, which are compared by identity. Other data is encoded anew, and
is not kept alive.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from towline.executor.identity import copies
from towline.executor.identity.bytecode import with_parents
from towline.executor.identity.definitions import UNBOUND, Encoder
from towline.executor.identity.leads import (
    EVERYTHING,
    MAIN,
    TOP_LEVEL,
    Found,
    Kind,
    Lead,
    digest_of,
)
from towline.executor.identity.origins import namespace_of
from towline.executor.identity.places import MAX_PATH_CHARACTERS
from towline.executor.identity.sources import HIDDEN_IMPORT, Sources
from towline.executor.identity.terms import Unidentifiable
from towline.executor.identity.values import Context
from towline.executor.pickling import pickler
from towline.executor.pickling.effects import Effects
from towline.executor.pickling.outline import Outline

PART_BYTES = 8
EFFECTS = Lead(Kind.EFFECTS, MAIN, "what the script registers")

_MAX_REACHES = 256
_FOLLOWED = (Kind.GLOBAL, Kind.SOURCE, Kind.MODULE, Kind.EFFECTS, Kind.SUBCLASSES)


class Part:
    """What one lead stands for.

    Attributes:
        data: Its encoding, or nothing if there is no such thing.
        is_current: True only if it is certainly unchanged.
    """

    def __init__(self, data: bytes, found: Iterable[Found]) -> None:
        self.data = data
        self.found = frozenset(found)
        self.is_current: Callable[[], bool] = lambda: False

    def equals(self, other: Part) -> bool:
        return self.data == other.data and self.found == other.found


class Reach:
    """All that some leads lead to.

    Attributes:
        digest: Is empty if that is nothing.
        names: As `Identity.parts`.
        texts: The strings in its code and data that may name files.
        paths: What is known to be a path.
        stand_ins: The paths of the identities that stand for things in it.
        code: The files of its modules.
        claims: As `Identity.claims`.
    """

    def __init__(self, parts: dict[Lead, Part], found: set[Found], sources: Sources) -> None:
        self.parts = parts
        modules: dict[str, set[str]] = {}
        for lead in parts:
            if lead.kind is Kind.MODULE and lead.module != MAIN:
                modules.setdefault(lead.module, set()).add(lead.what.partition(".")[0])
        own = [source for source in map(sources.get, sorted(modules)) if source]
        self.code = [source.path for source in own]
        self.claims = tuple(copies.claim(s, modules[s.module]) for s in own if copies.is_text(s))
        leads = [lead for lead in found if isinstance(lead, Lead)]
        self.texts = [
            t for t in _texts_in(found) if len(t) <= MAX_PATH_CHARACTERS and t.strip("./")
        ]
        self.paths = [lead.what for lead in leads if lead.kind is Kind.PATH]
        self.lookups = {lead for lead in leads if lead.kind is Kind.LOOKUP}
        reads_docstrings = any(lead.kind is Kind.READS_DOCSTRINGS for lead in leads)
        self.stand_ins: list[str] = []
        names: dict[str, bytes] = {}
        for paths, items, claims in sorted(
            lead.what for lead in leads if lead.kind is Kind.STAND_IN
        ):
            self.stand_ins += paths
            self.claims += claims
            names.update(items)
        entries: dict[str, list[object]] = {}
        for lead, part in sorted(parts.items()):
            if part.data:
                docstrings = _docstrings_in(part.found) if reads_docstrings else []
                entry = (int(lead.kind), lead.module, part.data, docstrings)
                if entry not in (listed := entries.setdefault(_title_of(lead), [])):
                    listed.append(entry)
        docstrings = _docstrings_in(found) if reads_docstrings else []
        self.digest = digest_of(entries, docstrings) if entries or docstrings else b""
        names |= {title: digest_of(entry)[:PART_BYTES] for title, entry in entries.items()}
        self.names = types.MappingProxyType(names)


class Follower:
    """For one thread at a time."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._effects = Effects()
        self._parts: dict[Lead, Part] = {}
        self._reaches: dict[frozenset[Lead], Reach] = {}

    def follow(self, leads: frozenset[Lead]) -> Reach:
        checked: dict[Lead, Part] = {}
        if reach := self._reaches.get(leads):
            for lead, part in reach.parts.items():
                if not part.is_current() and checked.setdefault(lead, self._look(lead)) is not part:
                    break
            else:
                return reach
        if len(self._reaches) >= _MAX_REACHES:
            self._reaches.clear()
        reach = self._reaches[leads] = self._explore(leads, checked)
        return reach

    def _explore(self, leads: Iterable[Lead], checked: dict[Lead, Part]) -> Reach:
        parts: dict[Lead, Part] = {}
        found: set[Found] = set()
        fresh: set[Found] = set(leads)
        while fresh:
            found |= fresh
            step = sorted(i for i in fresh if isinstance(i, Lead) and i.kind in _FOLLOWED)
            parts |= {lead: checked.get(lead) or self._look(lead) for lead in step}
            fresh = {item for lead in step for item in parts[lead].found} - found
            fresh = fresh or self._found_at_run_time(found) - found
        return Reach(parts, found, self._context.sources)

    def _found_at_run_time(self, found: set[Found]) -> set[Found]:
        leads = _looked_up(found) | {*self._context.sources.named_by(_texts_in(found))}
        if Lead(Kind.READS_SUBCLASSES, "", "") in found:
            named = (i for i in found if isinstance(i, Lead) and i.kind is Kind.GLOBAL)
            leads |= {lead._replace(kind=Kind.SUBCLASSES) for lead in named}
        return leads

    def _look(self, lead: Lead) -> Part:
        """Returns the same object as before if nothing has changed."""
        old = self._parts.get(lead)
        if old and old.is_current():
            return old
        read: dict[Kind, Callable[[str, str], Part]] = {
            Kind.GLOBAL: self._global,
            Kind.SOURCE: self._source,
            Kind.MODULE: self._module,
            Kind.EFFECTS: self._script_effects,
            Kind.SUBCLASSES: self._subclasses,
        }
        new = read[lead.kind](lead.module, lead.what)
        if old and old.equals(new):
            old.is_current = new.is_current
            return old
        if old:
            old.is_current = lambda: False
        self._parts[lead] = new
        return new

    def _global(self, module: str, name: str) -> Part:
        namespace = namespace_of(module)
        if name.endswith(EVERYTHING):
            if start := name.removesuffix(EVERYTHING):
                names = [key for key in namespace.copy() if key.startswith(start)]
            else:
                names = [
                    key for key, held in namespace.copy().items() if _is_open(module, key, held)
                ]
            return Part(b"", [Lead(Kind.GLOBAL, module, key) for key in names])
        value, encoder = namespace.get(name, UNBOUND), Encoder(self._context)
        try:
            data = b"" if value is UNBOUND else encoder.encode_global(module, name, value)
        except Exception as error:
            if module != MAIN and self._context.sources.get(module):  # A worker makes its own.
                return Part(b"made by import", [Lead(Kind.SOURCE, module, name)])
            title = _title_of(Lead(Kind.GLOBAL, module, name))
            raise Unidentifiable(f"it uses the global `{title}`: {reason_of(error)}") from error
        if module != MAIN:
            encoder.found.append(Lead(Kind.MODULE, module, name))
        part = Part(data, encoder.found)
        if value is UNBOUND or type(value) in pickler.ATOMS:
            part.is_current = lambda: namespace_of(module).get(name, UNBOUND) is value
        elif issubclass(type(value), (*pickler.NAMED, types.ModuleType)):
            with contextlib.suppress(Exception):  # Then it is encoded each time.
                part.is_current = self._guard(module, name, value, encoder)
        return part

    def _guard(self, module: str, name: str, value: object, encoder: Encoder) -> Callable[[], bool]:
        outline = Outline(encoder.copied) if encoder.copied else None
        bindings = encoder.bindings
        data = encoder.data + (outline.data if outline else [])
        before = self._encode_all(data)

        def is_current() -> bool:
            if namespace_of(module).get(name) is not value:
                return False
            for namespace, key, held in bindings:
                if namespace.get(key, UNBOUND) is not held:
                    return False
            if outline and not outline.is_current():
                return False
            try:
                return not data or self._encode_all(data) == before
            except Exception:
                return False

        return is_current

    def _encode_all(self, data: list[object]) -> object:
        encoder = Encoder(self._context)
        return encoder.sequence("", data), set(encoder.found)

    def _source(self, module: str, name: str) -> Part:
        sources = self._context.sources
        source = sources.get(module)
        data, leads = source.follow(name) if source else (b"", set())
        imported = (lead.module for lead in leads if lead.kind is Kind.SOURCE)
        if source and source.changes_path and not all(map(sources.locate, imported)):
            raise Unidentifiable(f"the module `{module}` {HIDDEN_IMPORT}")
        location = sources.locate(module)
        if not data and name not in (TOP_LEVEL, EVERYTHING) and location and location.folders:
            leads.add(Lead(Kind.SOURCE, f"{module}.{name}", EVERYTHING))
        part = Part(data, leads)
        part.is_current = lambda: location is not None
        return part

    def _module(self, module: str, chain: str) -> Part:
        sources = self._context.sources
        source = sources.get(module) if module != MAIN else None
        data, leads = source.outline(chain) if source else (b"", set())
        location, (name, _, rest) = sources.locate(module), chain.partition(".")
        if name.isidentifier() and location and location.folders:
            leads.add(Lead(Kind.MODULE, f"{module}.{name}", rest or EVERYTHING))
        part = Part(data, leads)
        part.is_current = lambda: location is not None or module not in sys.modules
        return part

    def _script_effects(self, *_: str) -> Part:
        effects, encoder = self._effects, Encoder(self._context)
        effects.look()
        imports, recipes = effects.imports, effects.registrations
        data = encoder.encode({recipe.__reduce__()[1] for recipe in recipes}) if recipes else b""
        modules = filter(self._context.sources.get, {p for m in imports for p in with_parents(m)})
        part = Part(data, [*encoder.found, *(Lead(Kind.MODULE, m, TOP_LEVEL) for m in modules)])

        def is_current() -> bool:
            effects.look()
            return effects.imports is imports and effects.registrations is recipes

        part.is_current = is_current
        return part

    def _subclasses(self, module: str, name: str) -> Part:
        value, encoder = namespace_of(module).get(name), Encoder(self._context)
        kinds: list[Any] = type.__subclasses__(value) if isinstance(value, type) else []
        own = [kind for kind in kinds if not self._context.origins.is_library(kind.__module__)]
        return Part(encoder.encode(own) if own else b"", encoder.found)


def reason_of(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    return str(error) if isinstance(error, Unidentifiable) else f"reading it raised {error!r}"


def mentioned(lookups: Iterable[Lead], texts: Iterable[str]) -> set[Lead]:
    """Returns the globals that code which evaluates text may find by those."""
    return {
        Lead(Kind.GLOBAL, lookup.module, name)
        for text in texts
        for lookup in lookups
        for name in pickler.LOOKUPS[lookup.what].findall(text)
    }


def _looked_up(found: set[Found]) -> set[Found]:
    lookups = [lead for lead in found if isinstance(lead, Lead) and lead.kind is Kind.LOOKUP]
    leads = mentioned(lookups, _texts_in(found))
    starts = {lead.what for lead in leads if lead.what.strip("_") and lead.what.endswith("_")}
    for lookup in lookups:
        if lookup.what == pickler.ANY_NAME:  # A name may be put together, as "rate_" + kind.
            leads |= {Lead(Kind.GLOBAL, lookup.module, s + EVERYTHING) for s in ("", *starts)}
    return {*leads}


def _texts_in(found: Iterable[Found]) -> Iterator[str]:
    for item in found:
        if isinstance(item, str):
            yield item
        elif item.kind is Kind.CONSTANTS:
            yield from item.what


def _docstrings_in(found: Iterable[Found]) -> list[str]:
    return sorted(i.what for i in found if isinstance(i, Lead) and i.kind is Kind.DOCSTRING)


def _is_open(module: str, name: str, value: object) -> bool:
    """Whether a global counts for code that may use any. A script's variables do not travel."""
    if name.startswith("__"):
        return name == "__getattr__"
    return module != MAIN or name.isupper() or issubclass(type(value), pickler.NAMED)


def _title_of(lead: Lead) -> str:
    name = lead.what.partition(".")[0]
    return ".".join(filter(None, ["" if lead.module == MAIN else lead.module, name]))
