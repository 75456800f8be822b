"""Gives calls the keys by which later runs find them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any

from towline._session.keyed_group import KeyedGroup
from towline.executor import recipes
from towline.executor.future import Call, Future
from towline.executor.identity import Identity, Unidentifiable, copies, terms, title_of
from towline.executor.identity.identifier import Identifier
from towline.executor.identity.leads import digest_of
from towline.executor.options import CallOptions, Settings
from towline.executor.pickling import pickler, receiver
from towline.executor.pickling.packer import Ref
from towline.executor.pickling.pickler import Namespace
from towline.executor.resume.history import History
from towline.executor.resume.report import Report

# How a call's arguments are digested. A map's item is the same call as a `submit` of it.
_ONE, _SEVERAL, _WITH_KEYWORDS = b"1", b"*", b"k"

# The parts of the code that a `version` stands for, or why they are unknown.
_Pinned = dict[str, bytes] | Unidentifiable


class Namer:
    """For one thread at a time.

    Attributes:
        repeats: How often each call has been made.
        pinned_arguments: While a call with a `version` is identified, it gathers the pinned code of
            the Futures that the call takes. Otherwise it is None.
    """

    def __init__(
        self, group: KeyedGroup, settings: Settings, history: History, report: Report
    ) -> None:
        self.group, self.history, self.report = group, history, report
        self.repeats: dict[bytes, int] = {}
        self.pinned_arguments: list[_Pinned] | None = None
        self._settings = settings
        self._pinned: weakref.WeakKeyDictionary[Call, _Pinned] = weakref.WeakKeyDictionary()
        self._latest = threading.local()  # `pinned` is that of the call which has no Call yet.
        self._globals_then: weakref.WeakKeyDictionary[object, tuple[dict[str, Namespace], bytes]]
        self._globals_then = weakref.WeakKeyDictionary()
        self._digesting: set[str] = set()
        self.restart()

    def restart(self) -> None:
        """Takes the initializer and the modules as they are now."""
        kinds = receiver.Keepsake, Future
        self.identifier = Identifier(self._stand_in, kinds, self._settings.py_modules)
        self.pinned_arguments = None
        self._setup: Identity | Unidentifiable = Identity(b"", (), {})
        if initializer := self._settings.initializer:
            try:
                self._setup = self.identifier.function(
                    functools.partial(initializer, *self._settings.initargs)
                )
            except Unidentifiable as error:
                self._setup = Unidentifiable(f"the initializer: {error}")

    def identify_stored(self, ref: Ref[Any], value: object) -> None:
        self.pinned_arguments = None
        try:
            ref._identity = self.identifier.value(value)
        except Unidentifiable as error:
            ref._identity = Unidentifiable(*error.args)
        self.note_globals(ref, ref._needs)

    def note_globals(self, maker: Ref[Any] | Call, needs: dict[str, Namespace]) -> None:
        """For what later calls can take. A Call is the one that this thread has last identified."""
        if isinstance(maker, Call) and self._latest.pinned:
            self._pinned[maker] = self._latest.pinned
        if needs:
            self._globals_then[maker] = needs, self._digest_globals(needs)

    def identify_call(
        self, options: CallOptions, call: tuple[Any, ...]
    ) -> tuple[bytes, object, bytes] | None:
        """Returns its key, what to pickle, and fields for its request; or None to run it anew."""
        function, args, kwargs = call
        form = _WITH_KEYWORDS if kwargs else _ONE if len(args) == 1 else _SEVERAL
        if not (calls := self._identify(options, function, form)):
            return None
        arguments = (args, kwargs) if kwargs else args[0] if form == _ONE else args
        key, sent = calls.name(self.identifier.items([arguments], calls.function)[0], call)
        self._latest.pinned = None
        if key and self.pinned_arguments is not None:
            self._latest.pinned = self._pinned_code(function, self.pinned_arguments)
        return (key, calls.checked(sent), calls.title) if key else None

    def identify_map(self, options: CallOptions, function: object, starred: bool) -> Calls | None:
        return self._identify(options, function, _SEVERAL if starred else _ONE)

    def _identify(self, options: CallOptions, function: object, form: bytes) -> Calls | None:
        title, version = title_of(function), options.get("version")
        self.pinned_arguments = None if version is None else []
        try:
            if isinstance(setup := self._setup, Unidentifiable):
                raise Unidentifiable(*setup.args)
            known = self.identifier.function(function, None if version is None else str(version))
        except Unidentifiable as error:
            self.report.unidentified(title, error)
            return None
        self.history.note_parts(setup.parts)
        self.history.note_parts(known.parts)
        whole = known._replace(
            digest=b"p" + hashlib.sha256(form + known.digest + setup.digest).digest()[:20],
            paths=(*setup.paths, *known.paths),
            claims=(*setup.claims, *known.claims),
        )
        return Calls(self, title, whole, is_pinned=version is not None)

    def _pinned_code(self, function: object, arguments: list[_Pinned]) -> _Pinned:
        """The call's value may hold any of that, such as a class, but hardly the function."""
        title = title_of(function)
        try:
            parts = dict(self.identifier.function(function).parts)
        except Unidentifiable as error:
            return Unidentifiable(f"it has the Future of a call of {title}, and {error}")
        if isinstance(inner := terms.without_partials(function), types.FunctionType):
            for name in title, f"{inner.__module__}.{title}":
                parts.pop(name, None)
        for pinned in arguments:
            if isinstance(pinned, Unidentifiable):
                return pinned
            parts |= pinned
        return parts

    def _stand_in(self, value: object) -> Identity:
        if isinstance(value, Ref) and isinstance(value._identity, Identity):
            return self._with_changes(value._identity, value)
        if isinstance(value, Ref):
            raise Unidentifiable(
                f"an object of `put`: {value._identity or 'it is of another Executor'}"
            )
        if not isinstance(value, Future):
            raise Unidentifiable("it has the handle of an actor, whose state is not kept")
        if not (value._call and value._call.group is self.group):
            raise Unidentifiable("it has the Future of a call that is not resumed")
        pinned = self._pinned.get(value._call, {})
        if self.pinned_arguments is not None:
            self.pinned_arguments.append(pinned)
            pinned = {}
        if isinstance(pinned, Unidentifiable):
            raise Unidentifiable(*pinned.args)
        known = Identity(digest_of(value._call.key, sorted(pinned.items())), (), pinned)
        return self._with_changes(known, value._call)

    def _with_changes(self, known: Identity, maker: Ref[Any] | Call) -> Identity:
        """A value's methods see the globals as they are now, not as they were when it was made."""
        needs, then = self._globals_then.get(maker, ({}, b""))
        if not needs or (now := self._digest_globals(needs)) == then:
            return known
        return known._replace(digest=hashlib.sha256(known.digest + now).digest())

    def _digest_globals(self, needs: dict[str, Namespace]) -> bytes:
        digest = hashlib.sha256()
        for name in sorted(needs.keys() - self._digesting):
            self._digesting.add(name)  # It may hold the very Ref or Future.
            try:
                with contextlib.suppress(KeyError, Unidentifiable):
                    digest.update(self.identifier.function(needs[name][name]).digest)
            finally:
                self._digesting.discard(name)
        return digest.digest()


class Calls:
    """Names the calls of one function.

    Attributes:
        title: Is for their request.
        function: With the initializer. Its digest is how the keys begin.
    """

    def __init__(self, namer: Namer, title: str, function: Identity, is_pinned: bool) -> None:
        self.title, self.function = recipes.titled(title), function
        self._namer, self._name, self._is_pinned = namer, title, is_pinned
        self._looks: dict[str, Any] = {}  # The files as they were for the items at hand.

    def checked(self, sent: object) -> object:
        """Returns what to pickle, so that the worker compares its copy of the function's code."""
        return _checked(self.function.claims, sent)

    def split(self, items: list[Any]) -> Iterator[tuple[list[bytes], list[Any]]]:
        """Yields runs of keys and what to pickle. Items that are to run anew have no keys."""
        namer, function = self._namer, self.function
        namer.pinned_arguments = [] if self._is_pinned else None
        found, self._looks = namer.identifier.items(items, function), {}
        if not function.paths and {bytes} == set(map(type, found)):
            keys = list(map(function.digest.__add__, found))  # type: ignore[arg-type]
            fresh = dict.fromkeys(keys, 1)
            is_plain = len(fresh) == len(keys) and namer.history.ledger.calls.isdisjoint(fresh)
            if is_plain and namer.repeats.keys().isdisjoint(fresh):
                namer.repeats |= fresh
                yield keys, items
                return
        for has_keys, run in itertools.groupby(
            map(self.name, found, items), lambda pair: bool(pair[0])
        ):
            pairs = list(run)
            yield [key for key, _ in pairs if has_keys], [sent for _, sent in pairs]

    def name(
        self, arguments: bytes | Identity | Unidentifiable, item: object
    ) -> tuple[bytes, object]:
        """Returns a call's key, which is empty if it is to run anew, and what to pickle."""
        namer, key, paths = self._namer, self.function.digest, self.function.paths
        if isinstance(arguments, Unidentifiable):
            namer.report.unidentified(self._name, arguments)
            return b"", item
        if isinstance(arguments, bytes):
            key += arguments
        else:
            namer.history.note_parts(arguments.parts)
            key, paths = key + arguments.digest, (*paths, *arguments.paths)
            item = _checked(arguments.claims, item)
        repeat = namer.repeats.get(key, 0)
        namer.repeats[key] = repeat + 1
        if repeat:
            key = _derive(key, b"%d" % repeat)
        if not (paths or key in namer.history.ledger.calls):  # Its files may all be gone.
            return key, item
        paths = tuple(dict.fromkeys(paths))
        revision = namer.history.revise(key, paths, self._looks)
        sent = pickler.Recipe(receiver.watch_files, key, revision, paths, item)
        return _derive(key, b"r" + revision) if revision else key, sent


def _checked(claims: tuple[bytes, ...], item: object) -> object:
    return pickler.Recipe(copies.check, claims, item) if claims else item


def _derive(key: bytes, more: bytes) -> bytes:
    return b"h" + hashlib.sha256(hashlib.sha256(key).digest() + more).digest()
