"""Finds the calls of an Executor with a `group` among those of its earlier runs.

The group's topic RUNS has what the keys do not: the states of the files that calls have named, and
the digests of the code, so that a run can say what has changed.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import logging
import os
import weakref
from collections.abc import Iterator
from typing import Any

from towline._base.waiting import block
from towline.codec import Packet
from towline.executor import identity, recipes, wire
from towline.executor.future import Call, Future
from towline.executor.groups import Groups
from towline.executor.identity import Identity, Unidentifiable
from towline.executor.identity.identifier import Identifier
from towline.executor.options import CallOptions, Settings
from towline.executor.pickling import pickler, receiver
from towline.executor.pickling.packer import Ref
from towline.executor.pickling.pickler import Namespace
from towline.v1 import group_pb2

_log = logging.getLogger("towline")

# Tells its groups from those of other programs.
_NOTE = b"towline.Executor"

# The types of events. Without one it is a record for the Ledger.
_PARTS_TYPE = "application/x-towline-parts"
_MARK_TYPE = "application/x-towline-mark"

# No record may be dropped, or a changed file would go unnoticed.
_KEPT_BYTES = 1 << 62

# How a call's arguments are digested. A map's item is the same call as a `submit` of it.
_ONE, _SEVERAL, _WITH_KEYWORDS = b"1", b"*", b"k"

_MOST_NAMED = 5


class Resumption:
    """Its Sender's lock guards it, but `tell` is for the thread that does the chores."""

    def __init__(self, groups: Groups, settings: Settings) -> None:
        """Opens the group, and cancels what an earlier run has left that is of no use."""
        self._groups, self._settings, client = groups, settings, groups.client
        self.group = groups.open(group_pb2.GroupRef(name=settings.group), _NOTE)
        info = block(client.get_group(self.group.id))
        if info.note != _NOTE:
            groups.close(self.group, RuntimeError)
            raise ValueError(
                f"the group {settings.group!r} is not an Executor's; choose another name"
            )
        if info.counts.waiting or info.counts.running:
            block(client.cancel(self.group.id, only_unstarted=not settings.is_embedded))
            info = block(client.get_group(self.group.id))
        self.group.begin(info)

        self._topic = wire.topic(self.group.id, wire.RUNS)
        self._ledger = identity.Ledger()
        self._earlier_parts: dict[str, bytes] = {}
        self._parts: dict[str, bytes] = {}
        self._changed: dict[str, None] = {}
        self.repeats: dict[bytes, int] = {}  # How often each call has been made.
        self._warned: set[tuple[str, str]] = set()
        self._globals_then: weakref.WeakKeyDictionary[object, tuple[dict[str, Namespace], bytes]]
        self._globals_then = weakref.WeakKeyDictionary()
        self._digesting: set[str] = set()
        self._is_resumed = bool(info.counts.total)
        self._told: tuple[int, int] | None = None
        self._calls_seen = 0
        block(client.configure_topic(self._topic, max_bytes=_KEPT_BYTES))
        if self._is_resumed:
            block(self._read_runs())
        self.restart()

    def restart(self) -> None:
        """Takes the initializer and the modules as they are now."""
        kinds = receiver.Keepsake, Future
        self.identifier = Identifier(self._stand_in, kinds, self._settings.py_modules)
        self._setup: Identity | Unidentifiable = Identity(b"", (), {})
        if initializer := self._settings.initializer:
            try:
                self._setup = self.identifier.function(
                    functools.partial(initializer, *self._settings.initargs)
                )
            except Unidentifiable as error:
                self._setup = Unidentifiable(f"the initializer: {error}")

    def identify_stored(self, ref: Ref[Any], value: object) -> None:
        try:
            ref._identity = self.identifier.value(value)
        except Unidentifiable as error:
            ref._identity = Unidentifiable(*error.args)
        self.note_globals(ref, ref._needs)

    def note_globals(self, maker: Ref[Any] | Call, needs: dict[str, Namespace]) -> None:
        """For what later calls can take."""
        if needs:
            self._globals_then[maker] = needs, self._digest_globals(needs)

    def identify_call(
        self, options: CallOptions, call: tuple[Any, ...]
    ) -> tuple[bytes, object, bytes] | None:
        """Returns its key, what to pickle, and fields for its request; or None if it is to run anew."""
        function, args, kwargs = call
        form = _WITH_KEYWORDS if kwargs else _ONE if len(args) == 1 else _SEVERAL
        if not (calls := self._identify(options, function, form)):
            return None
        arguments = (args, kwargs) if kwargs else args[0] if form == _ONE else args
        key, sent = calls.name(self.identifier.items([arguments])[0], call)
        return (key, sent, calls.title) if key else None

    def identify_map(self, options: CallOptions, function: object, starred: bool) -> Calls | None:
        return self._identify(options, function, _SEVERAL if starred else _ONE)

    def tell(self, *, is_last: bool) -> None:
        """Call it now and then. It says what is reused: at the first pause, and at last if that is news."""
        group = self.group
        calls, calls_before = group.next_place(), self._calls_seen
        self._calls_seen = calls
        news = group.reused, len(self._changed)
        is_pause = calls == calls_before and not group.is_looking and self._told is None
        if self._is_resumed and calls and news != self._told and (is_last or is_pause):
            self._told, changed = news, list(self._changed)
            names = ", ".join(changed[:_MOST_NAMED])
            more = f" and {len(changed) - _MOST_NAMED} more" if len(changed) > _MOST_NAMED else ""
            _log.warning(
                "towline: group %s: %d of %d calls are reused%s",
                self._settings.group,
                group.reused,
                calls,
                f"; changed: {names}{more}" if changed else "",
            )

    def _identify(self, options: CallOptions, function: object, form: bytes) -> Calls | None:
        title, version = identity.title_of(function), options.get("version")
        try:
            if isinstance(setup := self._setup, Unidentifiable):
                raise Unidentifiable(*setup.args)
            known = self.identifier.function(function, None if version is None else str(version))
        except Unidentifiable as error:
            self.warn(title, error)
            return None
        self.note_parts(setup)
        self.note_parts(known)
        prefix = b"p" + hashlib.sha256(form + known.digest + setup.digest).digest()[:20]
        return Calls(self, title, prefix, (*setup.paths, *known.paths))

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
        return self._with_changes(
            Identity(hashlib.sha256(value._call.key).digest(), (), {}), value._call
        )

    def _with_changes(self, known: Identity, maker: Ref[Any] | Call) -> Identity:
        """A value's methods see the globals as they are now, and not as they were when it was made."""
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

    async def _read_runs(self) -> None:
        client, mark = self._groups.client, os.urandom(16)
        subscription = await client.subscribe(self._topic, from_start=True)
        try:
            await client.publish(self._topic, Packet(type=_MARK_TYPE, data=mark))
            while (packet := (await subscription.get()).packet).data != mark:
                if packet.type == _PARTS_TYPE:
                    self._earlier_parts |= {
                        n: bytes.fromhex(d) for n, d in json.loads(packet.data).items()
                    }
                elif not packet.type:
                    self._ledger.add(packet.data)
        finally:
            subscription.close()

    # These serve Calls.

    def note_parts(self, known: Identity) -> None:
        if known.parts.keys() <= self._parts.keys():
            return
        new = {name: digest for name, digest in known.parts.items() if name not in self._parts}
        self._parts |= new
        self._changed |= dict.fromkeys(identity.what_changed(self._earlier_parts, new))
        if news := {n: d.hex() for n, d in new.items() if self._earlier_parts.get(n) != d}:
            event = Packet(type=_PARTS_TYPE, data=json.dumps(news).encode())
            block(self._groups.client.publish(self._topic, event))

    def revise(self, key: bytes, paths: tuple[str, ...], looks: dict[str, Any]) -> bytes:
        revision, changed_file = self._ledger.revision(key, paths, looks)
        if changed_file:
            self._changed[changed_file] = None
        return revision

    def warn(self, title: str, reason: Unidentifiable) -> None:
        if len(self._warned) < 100 and (title, str(reason)) not in self._warned:
            self._warned.add((title, str(reason)))
            _log.warning("towline: a call of %s runs again in every run: %s", title, reason)


class Calls:
    """Names the calls of one function. `title` is for their request."""

    def __init__(self, run: Resumption, title: str, prefix: bytes, paths: tuple[str, ...]) -> None:
        self.title = recipes.titled(title)
        self._run, self._name, self._prefix, self._paths = run, title, prefix, paths
        self._looks: dict[str, Any] = {}  # The files as they were for the items at hand.

    def split(self, items: list[Any]) -> Iterator[tuple[list[bytes], list[Any]]]:
        """Yields runs of keys and what to pickle. Items that are to run anew have no keys."""
        found, self._looks = self._run.identifier.items(items), {}
        if not self._paths and {bytes} == set(map(type, found)):
            keys = list(map(self._prefix.__add__, found))  # type: ignore[arg-type]
            fresh = dict.fromkeys(keys, 1)
            if len(fresh) == len(keys) and self._run.repeats.keys().isdisjoint(fresh):
                self._run.repeats |= fresh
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
        run, paths = self._run, self._paths
        if isinstance(arguments, Unidentifiable):
            run.warn(self._name, arguments)
            return b"", item
        if isinstance(arguments, bytes):
            key = self._prefix + arguments
        else:
            run.note_parts(arguments)
            key, paths = self._prefix + arguments.digest, (*paths, *arguments.paths)
        repeat = run.repeats.get(key, 0)
        run.repeats[key] = repeat + 1
        if repeat:
            key = _derive(key, b"%d" % repeat)
        if not paths:
            return key, item
        paths = tuple(dict.fromkeys(paths))
        revision = run.revise(key, paths, self._looks)
        sent = pickler.Recipe(receiver.watch_files, key, revision, paths, item)
        return _derive(key, b"r" + revision) if revision else key, sent


def _derive(key: bytes, more: bytes) -> bytes:
    return b"h" + hashlib.sha256(hashlib.sha256(key).digest() + more).digest()
