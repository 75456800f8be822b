"""Reads the user's modules from their files, and imports nothing.

A worker imports a module for itself, so its file counts beside what the caller has in memory, which
may be older: `Source.outline`. Of a module that a function imports in its body only the file
counts, since the caller may never import it, or only in some runs: `Source.follow`.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.machinery
import importlib.util
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from towline.executor.identity.bytecode import IMPORTERS, Import, with_parents
from towline.executor.identity.leads import EVERYTHING, MAIN, TOP_LEVEL, Kind, Lead, digest_of
from towline.executor.identity.origins import Origins, is_installed, namespace_of
from towline.executor.identity.terms import Unidentifiable

HIDDEN_IMPORT = "imports a module whose name or folder it computes"

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_MAIN_GUARD = ast.dump(ast.parse("__name__ == '__main__'", mode="eval").body)
_EVALUATORS = frozenset({"eval", "exec", "globals", "__getattr__"})


def leads_of(imports: Iterable[Import], package: str) -> Iterator[Lead]:
    for level, module, names in imports:
        try:
            module = importlib.util.resolve_name("." * level + module, package)
        except ImportError:  # The call will say so.
            continue
        if module == MAIN:
            yield from (Lead(Kind.GLOBAL, MAIN, name) for name in names)
        else:
            yield from (Lead(Kind.SOURCE, parent, TOP_LEVEL) for parent in with_parents(module))
            yield from (Lead(Kind.SOURCE, module, name) for name in names)


class _Statement:
    """One at the top level of a module."""

    def __init__(self, node: ast.stmt) -> None:
        self.node = node
        self.binds = set(_bound_by(node))
        self.is_import = isinstance(node, _IMPORTS)
        self.is_inert = _is_inert(node)  # It matters only to code that uses its names.
        self.has_effect = not self.binds or any(map(_is_effect, _run_by_import(node)))

    @functools.cached_property
    def chains(self) -> set[str]:
        """The names that it uses, each with the attributes that follow it, as "a.b"."""
        return set(_chains_in(self.node))

    @functools.cached_property
    def imports(self) -> list[ast.Import | ast.ImportFrom]:
        """At any depth."""
        return [node for node in ast.walk(self.node) if isinstance(node, _IMPORTS)]

    @functools.cached_property
    def digest(self) -> bytes:
        return digest_of(_outline(self.node, docstrings=True))

    @functools.cached_property
    def bare_digest(self) -> bytes:
        return digest_of(_outline(self.node, docstrings=False))


class Source:
    """A module's file, as it was when it was first read."""

    def __init__(self, module: str, path: str) -> None:
        self.path = path
        self.module = module
        is_package = os.path.basename(path).startswith("__init__.")
        self._package = module if is_package else module.rpartition(".")[0]
        self._statements = _parse(path)
        self._binders: dict[str, list[_Statement]] = {}
        for statement in self._statements:
            for name in *statement.binds, *[TOP_LEVEL] * statement.has_effect:
                self._binders.setdefault(name, []).append(statement)

    @functools.cached_property
    def changes_path(self) -> bool:
        """Whether it may add to `sys.path`."""
        nodes = (node for statement in self._statements for node in ast.walk(statement.node))
        return any(isinstance(n, ast.Attribute) and ast.unparse(n) == "sys.path" for n in nodes)

    def defines(self, name: str) -> bool:
        """Whether that may be a function or class."""
        kinds = *_DEFINITIONS, ast.ImportFrom
        return any(isinstance(s.node, kinds) for s in self._binders.get(name, ()))

    def binding(self, name: str) -> bytes:
        """Digests the statements that bind a global, or with TOP_LEVEL those with an effect."""
        statements = self._binders_of(name)
        return digest_of([s.bare_digest for s in statements]) if statements else b""

    def outline(self, chain: str) -> tuple[bytes, set[Lead]]:
        """As `follow`, but only for statements, and for no more of a module than `chain` names."""
        name, statements = chain.partition(".")[0], self._binders_of(chain.partition(".")[0])
        chains, leads = {TOP_LEVEL}, set[Lead]()
        if name == EVERYTHING:
            chains |= self._binders.keys()
        elif name == TOP_LEVEL:
            nodes = (node for s in self._statements for node in _run_by_import(s.node))
            imports = [i._replace(names=()) for node in nodes for i in _imports_of(node)]
            sought = leads_of(imports, self._package)
            leads |= {lead._replace(kind=Kind.MODULE) for lead in sought}
        for statement in statements:
            chains |= {c for c in statement.chains if self._binders_of(c.partition(".")[0])}
            for node in statement.imports:
                leads.update(self._through(node, {chain, *statement.chains} - {TOP_LEVEL}))
        return self.binding(name), leads | {Lead(Kind.MODULE, self.module, c) for c in chains}

    def _binders_of(self, name: str) -> list[_Statement]:
        stars = self._binders.get(EVERYTHING, []) if name != TOP_LEVEL else []
        return self._binders.get(name, stars)

    def _through(self, node: ast.Import | ast.ImportFrom, chains: Iterable[str]) -> Iterator[Lead]:
        """Yields what those chains are in the modules that it imports."""
        for alias, chain in itertools.product(node.names, chains):
            name, dot, rest = chain.partition(".")
            if alias.name != EVERYTHING and name not in _bound_by(alias):
                continue
            if isinstance(node, ast.Import):
                yield Lead(Kind.MODULE, alias.name if alias.asname else name, rest or EVERYTHING)
                continue
            there = chain if alias.name == EVERYTHING else alias.name + dot + rest
            with contextlib.suppress(ImportError):  # The call will say so.
                module = "." * node.level + (node.module or "")
                yield Lead(Kind.MODULE, importlib.util.resolve_name(module, self._package), there)

    def follow(self, name: str) -> tuple[bytes, set[Lead]]:
        """Returns the digest of what makes that global, if anything does, and what that uses."""
        module, names = self.module, {bound for s in self._statements for bound in s.binds}
        leads = {Lead(Kind.MODULE, module, name), Lead(Kind.SOURCE, module, TOP_LEVEL)}
        if name in (EVERYTHING, "__dict__"):
            return b"", leads | {Lead(Kind.SOURCE, module, bound) for bound in names}
        if name == TOP_LEVEL:
            chosen = [s for s in self._statements if not s.is_inert]
            imports = [i for s in self._statements if s.is_import for i in _imports_of(s.node)]
            leads.update(leads_of([i._replace(names=()) for i in imports], self._package))
        else:
            chosen = [s for s in self._statements if name in s.binds]
        nodes = [node for statement in chosen for node in ast.walk(statement.node)]
        texts = frozenset(
            node.value
            for node in nodes
            if isinstance(node, ast.Constant) and type(node.value) is str
        )
        used = {node.id for node in nodes if isinstance(node, ast.Name)}
        words = used | {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        if _EVALUATORS & (used | names) or "modules" in words:
            used = names
        elif marked := [text for text in texts if "@" in text or "~" in text]:
            used |= {bound for bound in names if any(bound in text for text in marked)}
        leads.update(Lead(Kind.SOURCE, module, bound) for bound in used & names)
        leads.update(leads_of([i for node in nodes for i in _imports_of(node)], self._package))
        if any(map(_hides_import, nodes)):
            raise Unidentifiable(f"the module `{module}` {HIDDEN_IMPORT}")
        leads.add(Lead(Kind.CONSTANTS, "", texts))
        if "__file__" in words:
            leads.add(Lead(Kind.PATH, "", os.path.dirname(self.path)))
        settings = []
        if name == TOP_LEVEL and words & {"environ", "getenv"}:
            settings = sorted(item for item in os.environ.items() if item[0] in texts)
        return digest_of([s.digest for s in chosen], settings) if chosen else b"", leads


class _Location(NamedTuple):
    file: str | None
    folders: tuple[str, ...]  # Those of a package.


_NOT_OWN = _Location(None, ())


class Sources:
    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._locations: dict[str, _Location] = {}
        self._sources: dict[str, Source] = {}

    def get(self, module: str) -> Source | None:
        """Returns None for a library, and for a module without a file."""
        if module not in self._sources and (location := self.locate(module)) and location.file:
            self._sources[module] = Source(module, location.file)
        return self._sources.get(module)

    def locate(self, module: str) -> _Location | None:
        """Returns None if nothing has that name, as yet."""
        if module not in self._locations and (location := self._search(module)):
            paths = [location.file] if location.file else location.folders
            is_library = all(map(self._origins.is_library_file, paths))
            self._locations[module] = _NOT_OWN if is_library else location
        return self._locations.get(module)

    def named_by(self, texts: Iterable[str]) -> Iterator[Lead]:
        """For strings such as "models.Net" and "models:Net", which a library may import."""
        for text in texts:
            top, dot, rest = text.replace(":", ".").partition(".")
            if dot and top != MAIN and (top in sys.modules or top in self._top_names):
                module = top
                for name in itertools.takewhile(str.isidentifier, rest.split(".")):
                    if (source := self.get(module)) and source.defines(name):
                        yield from leads_of([Import(0, module, (name,))], "")
                    module += f".{name}"

    @functools.cached_property
    def _top_names(self) -> set[str]:
        """Has those of all the user's top-level modules."""
        files = list(map(os.path.basename, self._origins.own))
        for folder in sys.path:
            with contextlib.suppress(OSError, TypeError):
                files += [] if is_installed(folder) else os.listdir(folder or ".")
        return set(filter(str.isidentifier, (file.removesuffix(".py") for file in files)))

    def _search(self, module: str) -> _Location | None:
        if module in sys.modules:
            namespace = namespace_of(module)
            return _Location(namespace.get("__file__"), tuple(namespace.get("__path__", ())))
        parent, _, name = module.rpartition(".")
        if parent:
            above = self.locate(parent)
            return above and (_find_in(above.folders, name) or _NOT_OWN)
        with contextlib.suppress(ImportError, ValueError):
            if spec := importlib.util.find_spec(name):
                file = spec.origin if spec.has_location else None
                return _Location(file, tuple(spec.submodule_search_locations or ()))
        sent = [p for p in self._origins.own if os.path.basename(p).partition(".")[0] == name]
        return _find_in(map(os.path.dirname, sent), name)


def _find_in(folders: Iterable[str], name: str) -> _Location | None:
    paths = [os.path.join(folder, name) for folder in folders]
    for path in paths:
        for stem, inner in (f"{path}/__init__", (path,)), (path, ()):
            for suffix in importlib.machinery.all_suffixes():
                if os.path.isfile(stem + suffix):
                    return _Location(stem + suffix, inner)
    portions = tuple(filter(os.path.isdir, paths))  # Those of a package without `__init__`.
    return _Location(None, portions) if portions else None


def _parse(path: str) -> list[_Statement]:
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError:
        if (archive := _archive_of(path)) is None:  # It is gone, and a worker will say so.
            return []
        return _parse(archive)
    try:
        tree = ast.parse(data, path)
    except (SyntaxError, ValueError):  # Such as a compiled extension. It counts as a whole.
        return [_Statement(ast.Expr(ast.Constant(digest_of(data))))]
    nodes: list[ast.stmt] = []
    for node in tree.body:
        if isinstance(node, ast.Import):
            nodes += [ast.Import([alias]) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            nodes += [ast.ImportFrom(node.module, [alias], node.level) for alias in node.names]
        elif isinstance(node, ast.If) and ast.dump(node.test) == _MAIN_GUARD:
            nodes += node.orelse
        elif not _is_docstring(node):
            nodes.append(node)
    if docstring := ast.get_docstring(tree, clean=False):
        nodes.append(ast.Assign([ast.Name("__doc__", ast.Store())], ast.Constant(docstring)))
    return [_Statement(node) for node in nodes]


def _archive_of(path: str) -> str | None:
    """Returns the zip file that a module is imported from."""
    while (parent := os.path.dirname(path)) != path:
        if os.path.isfile(path := parent):
            return path
    return None


def _is_docstring(node: object) -> bool:
    return (
        isinstance(node, ast.Expr)
        and isinstance(node.value, ast.Constant)
        and isinstance(node.value.value, str)
    )


def _outline(node: Any, docstrings: bool) -> object:
    """Returns a syntax tree as plain values, without its positions."""
    if isinstance(node, list):
        return [
            _outline(item, docstrings) for item in node if docstrings or not _is_docstring(item)
        ]
    if isinstance(node, ast.AST):
        fields = [_outline(getattr(node, name, None), docstrings) for name in node._fields]
        return type(node).__name__, *fields
    return node


def _bound_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    else:
        for child in ast.iter_child_nodes(node):
            yield from _bound_by(child)


def _chains_in(node: ast.AST) -> Iterator[str]:
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
        yield ".".join([node.id, *attributes])
    for child in ast.iter_child_nodes(node):
        yield from _chains_in(child)


def _run_by_import(node: ast.AST) -> Iterator[ast.AST]:
    """Yields it and its parts, but not those of functions and classes."""
    yield node
    if not isinstance(node, _DEFINITIONS):
        for child in ast.iter_child_nodes(node):
            yield from _run_by_import(child)


def _is_effect(node: ast.AST) -> bool:
    """Whether it is there to change something else than the module's names."""
    if isinstance(node, _DEFINITIONS):
        return any("register" in ast.unparse(decorator) for decorator in node.decorator_list)
    if isinstance(node, ast.Attribute | ast.Subscript):
        return not isinstance(node.ctx, ast.Load)
    return isinstance(node, ast.Expr) and not _is_docstring(node)


def _is_inert(node: ast.AST) -> bool:
    """Whether running it does no more than bind names."""
    if isinstance(node, ast.ImportFrom):
        return node.names[0].name != "*" and node.module != "__future__"
    if isinstance(node, _FUNCTIONS):
        return not node.decorator_list and _calls_nothing(node.args)
    if isinstance(node, ast.ClassDef):
        plain = not (node.decorator_list or node.bases or node.keywords)
        return plain and all(_is_docstring(inner) or _is_inert(inner) for inner in node.body)
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        return all(isinstance(target, ast.Name) for target in targets) and _calls_nothing(node)
    return isinstance(node, ast.Import | ast.Pass)


def _calls_nothing(node: ast.AST) -> bool:
    return not any(isinstance(inner, ast.Call | ast.Subscript) for inner in ast.walk(node))


def _imports_of(node: ast.AST) -> Iterator[Import]:
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield from (Import(0, name, (EVERYTHING,)) for name in with_parents(alias.name))
    elif isinstance(node, ast.ImportFrom):
        module = node.module or ""
        for alias in node.names:
            yield Import(node.level, module, (alias.name,))
            yield Import(node.level, f"{module}.{alias.name}".lstrip("."), (EVERYTHING,))
    elif name := _imported_by_call(node):
        yield Import(0, name, (EVERYTHING,))


def _imported_by_call(node: ast.AST) -> str | None:
    """Returns None unless it calls an importer, and "" if the name is computed."""
    if not isinstance(node, ast.Call):
        return None
    if getattr(node.func, "attr", getattr(node.func, "id", None)) not in IMPORTERS:
        return None
    first = node.args[0] if node.args else None
    name = first.value if isinstance(first, ast.Constant) else None
    return name if isinstance(name, str) and name[:1] != "." else ""


def _hides_import(node: ast.AST) -> bool:
    return _imported_by_call(node) == ""
