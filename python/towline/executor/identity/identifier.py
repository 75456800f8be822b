"""Gives functions and values their identities."""

from __future__ import annotations

import hashlib
import marshal
import os
import types
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from towline.executor.identity import arrays, bytecode
from towline.executor.identity.definitions import Encoder
from towline.executor.identity.leads import MAX_ENCODING_BYTES, Kind, Lead, digest_of, pack, shorten
from towline.executor.identity.origins import Origins, namespace_of
from towline.executor.identity.places import MAX_PATHS, Places
from towline.executor.identity.reach import (
    EFFECTS,
    PART_BYTES,
    Follower,
    Reach,
    mentioned,
    reason_of,
)
from towline.executor.identity.sources import Sources
from towline.executor.identity.terms import Identity, Unidentifiable, title_of, without_partials
from towline.executor.identity.values import SCALARS, Context

_MAX_DEPTH = 3  # How many names are joined to a folder.
_NO_PARTS: types.MappingProxyType[str, bytes] = types.MappingProxyType({})


class _Moment:
    """What is looked up only once for a function, a value, or all items of a list.

    Attributes:
        texts, folders: Those of the function that gets the items.
    """

    def __init__(self, places: Places, lookups: int = 0, function: Identity | None = None) -> None:
        self.reaches: dict[frozenset[Lead], tuple[Reach, list[str]]] = {}
        self.texts = function.texts if function else ()
        self.folders = [*filter(os.path.isdir, function.paths)] if function else []
        self.inside: dict[str, list[str]] = {}  # What `texts` name, by folder.
        self._places = places
        self._lookups = lookups
        self._names: Container[str] | None = None

    def first_names(self) -> Container[str]:
        if self._names is None:
            self._names = self._places.first_names(self._lookups)
        return self._names


class Identifier:
    """For one thread at a time.

    It reads each module's file once, as a worker does. So make a new one when they restart.

    Args:
        stand_in: Is asked for each instance of `kinds`, wherever that is. It returns the identity
            of what the object stands for, or None if it is only itself, or raises Unidentifiable.
        own: Files and folders that are the user's code, even among installed packages.
    """

    def __init__(
        self,
        stand_in: Callable[[object], Identity | None],
        kinds: tuple[type, ...],
        own: Iterable[str],
    ) -> None:
        origins, self._places = Origins(own), Places()
        self._context = Context(stand_in, kinds, origins, self._places, Sources(origins))
        self._follower = Follower(self._context)
        self._lookups: set[Lead] = set()  # How the functions so far evaluate text.

    def function(self, fn: object, version: str | None = None) -> Identity:
        """Identifies any callable. Do that before its arguments, whose text it may evaluate.

        With `version`, that and the names replace the code and globals. Bound data still counts,
        and so does the code of a lambda, which has no name.

        Raises:
            Unidentifiable: With the reason.
        """
        encoder = Encoder(self._context, by_name=version is not None)
        if version is None:
            encoder.found.append(EFFECTS)
        identity = self._identify(encoder, encoder.callee, fn, _Moment(self._places))
        inner: Any = without_partials(fn)
        if identity.paths and type(fn) is types.FunctionType:  # Its closure is like its globals.
            paths = [path for path in identity.paths if not self._places.is_common(path, ())]
            identity = identity._replace(paths=tuple(paths))
        if version is not None:
            parts = {**identity.parts, "version": digest_of(version)[:PART_BYTES]}
            return identity._replace(
                digest=digest_of("version", version, identity.digest), parts=parts
            )
        if type(inner) is types.FunctionType and "<" in inner.__qualname__:  # It is no global.
            code = bytecode.read(inner.__code__).digest[:PART_BYTES]
            return identity._replace(parts={title_of(fn): code, **identity.parts})
        return identity

    def value(self, obj: object) -> Identity:
        """Identifies arguments, or what `put` stores. Raises Unidentifiable."""
        encoder = Encoder(self._context)
        return self._identify(encoder, encoder.encode, obj, _Moment(self._places))

    def items(
        self, objs: list[Any], function: Identity | None = None
    ) -> list[bytes | Identity | Unidentifiable]:
        """Identifies each, whatever the others are. `function` may add to their paths.

        Bytes are the digest of an Identity without paths or parts, but may have any size up to 200.
        The two forms must give the same key: a string has a path only while its file exists.
        """
        encoder, moment = Encoder(self._context), _Moment(self._places, len(objs), function)
        results: list[bytes | Identity | Unidentifiable] = []
        numbers = arrays.number_types()
        for item in objs:
            kind = type(item)
            if kind in SCALARS or (kind is bytes and len(item) <= MAX_ENCODING_BYTES):
                results.append(shorten(marshal.dumps(item, 2)))
                continue
            if kind in numbers:
                results.append(pack("numpy", kind.__name__, item.tobytes()))
                continue
            encoder.restart()
            try:
                identity = self._identify(encoder, encoder.encode, item, moment)
                results.append(identity if identity.paths or identity.parts else identity.digest)
            except Unidentifiable as error:
                results.append(Unidentifiable(str(error)))  # Without the frames that it holds.
        return results

    def _identify(
        self, encoder: Encoder, encode: Callable[[object], bytes], thing: object, moment: _Moment
    ) -> Identity:
        try:
            data = encode(thing)
            if not encoder.found:
                return Identity(hashlib.sha256(data).digest(), (), _NO_PARTS)
            return self._complete(data, encoder, moment)
        except Unidentifiable:
            raise
        except Exception as error:  # The user's reducers and properties may raise anything.
            raise Unidentifiable(reason_of(error)) from error

    def _complete(self, data: bytes, encoder: Encoder, moment: _Moment) -> Identity:
        """Adds what the encoding refers to."""
        texts, leads, paths = [], [], []
        for item in encoder.found:
            if isinstance(item, str):
                texts.append(item)
            elif item.kind is Kind.PATH:
                paths += self._places.locate(item.what)
            else:
                leads.append(item)
        if texts:
            paths += self._places.find(texts, moment.first_names())
            leads += self._context.sources.named_by(texts)
        if leads:
            self._lookups |= self._follow(leads, moment)[0].lookups
        if texts and self._lookups:
            named = mentioned(self._lookups, texts)
            leads += [lead for lead in named if lead.what in namespace_of(lead.module)]
        parts, claims = _NO_PARTS, tuple[bytes, ...]()
        if moment.folders:
            paths += self._inside(moment.folders, texts)
        if leads:
            reach, more = self._follow(leads, moment)
            paths += more
            parts, claims = reach.names, reach.claims
            data += reach.digest
            texts += reach.texts
        for folder in [*filter(os.path.isdir, paths)] if paths else ():
            if folder not in moment.inside:
                moment.inside[folder] = self._inside([folder], moment.texts)
            paths += moment.inside[folder] + self._inside([folder], texts)
        if paths and len(paths := sorted(set(paths))) > MAX_PATHS:
            raise Unidentifiable(f"it names over {MAX_PATHS} files, too many to check for changes")
        return Identity(hashlib.sha256(data).digest(), tuple(paths), parts, claims, texts)

    def _inside(self, folders: list[str], texts: Sequence[str]) -> list[str]:
        """A folder that several calls write to is not watched, but the inputs named in it are."""
        names = [text for text in texts if not text.startswith(("/", "~", "."))]
        paths: list[str] = []
        for _ in range(_MAX_DEPTH if names else 0):
            paths += (found := self._places.find_in(folders, names))
            if not (folders := [*filter(os.path.isdir, found)]):
                break
        return paths

    def _follow(self, leads: list[Lead], moment: _Moment) -> tuple[Reach, list[str]]:
        if (known := moment.reaches.get(key := frozenset(leads))) is None:
            reach = self._follower.follow(key)
            known = moment.reaches[key] = reach, self._paths_of(reach, moment)
        return known

    def _paths_of(self, reach: Reach, moment: _Moment) -> list[str]:
        """A folder that holds code changes with every edit. Only what is named in it counts."""
        places = self._places
        named = places.find(reach.texts, moment.first_names()) if reach.texts else []
        for path in reach.paths:
            named += places.locate(path)
        paths = list(reach.stand_ins)
        for path in named:
            if not places.is_common(path, reach.code):
                paths.append(path)
            elif (folder := os.path.normpath(path)) not in places.bases():
                inner = places.find_in([folder], reach.texts)
                paths += [found for found in inner if not places.is_common(found, reach.code)]
        return paths
