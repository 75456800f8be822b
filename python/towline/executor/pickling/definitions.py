"""Finds the globals of `__main__` that calls need, as they are now.

Python does not tell when an object changes. So each is pickled again, and compared with its last
pickle. One that differs gets a new version, and a process loads only versions that it lacks.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import logging
import pickle
import re
import sys
import time
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from towline.executor.pickling import pickler, receiver
from towline.executor.pickling.classes import MAIN_NAMES
from towline.executor.pickling.effects import Effects
from towline.executor.pickling.main_module import Definition
from towline.executor.pickling.outline import Outline
from towline.executor.pickling.packer import LARGE_BYTES, Packed, Packer, Ref
from towline.executor.pickling.pickler import Namespace, Recipe
from towline.executor.pickling.sharing import NO_PARTS, Parts, Sharing

_log = logging.getLogger("towline")

# A global over this size that stays the same while others change is stored, and not sent with them.
_RESENT_BYTES = 4 * 1024

# The user is told of a global whose checks have taken this long in all, and on average.
_SLOW_SECONDS = 1.0
_SLOW_CHECK_SECONDS = 0.0002

# The name under which `Effects.registrations` travels, like a global.
_REGISTRATIONS = "__registrations__"

_UNBOUND = object()
_NOTHING = Packed(b"", {}, ())
NO_DEFINITIONS = Packed(pickle.dumps(({}, set())), {}, ())

# A definition, and the stored objects that it names.
_Sent = tuple[Definition, tuple[receiver.Keepsake, ...]]


@dataclasses.dataclass
class _Global:
    """What is known of a global since its name was last bound."""

    namespace: Namespace
    value: object
    packed: Packed
    sent: _Sent
    fixed: bool = False  # It cannot change in place.
    outline: Outline | None = None
    outline_data: bytes = b""
    checks: int = 0
    check_seconds: float = 0.0


class _Look(NamedTuple):
    """A global as it is now."""

    packed: Packed
    parts: Parts
    imported: bool = False


class Snapshot:
    """The globals for one `submit` or `map`. What is in it stays as it was when it was added."""

    def __init__(self) -> None:
        self.sent: dict[str, _Sent] = {}
        self.optional: set[str] = set()  # No code names these, so calls may do without them.
        self.seen: set[str] = set()
        self.lookup: re.Pattern[str] | None = None  # How the code may name globals in text.


class Definitions:
    """For one thread at a time."""

    def __init__(self, packer: Packer, effects: Effects, made_there: Iterable[str] = ()) -> None:
        """`made_there` are globals that each process has of its own."""
        self._packer = packer
        self._effects = effects
        self._globals: dict[str, _Global] = {}
        self._sharing = Sharing()
        self._current: set[str] = set()  # Those pickled since `add` began.
        self._versions = receiver.count_apart()
        self._initializers = set(made_there)  # The globals that the initializer assigns to.
        # What the initializer has made may use these, unknown to us.
        self._initializer_needs: dict[str, Namespace] = {}
        self._named_slow: set[str] = set()
        self._keepers: set[str] = set()
        self._latest = Snapshot(), NO_DEFINITIONS

    def add(
        self, snapshot: Snapshot, needs: dict[str, Namespace], values: Iterable[object]
    ) -> bool:
        """Adds those globals, and all that they need in turn. Returns whether any was new.

        `values` are the calls' arguments. They are read only if the code may evaluate text.
        """
        count = len(snapshot.sent)
        try:
            found = self._find(snapshot, needs, values)
        finally:
            self._current.clear()
        for name in found:  # Only now, since one that has changed renews those that hold it.
            snapshot.sent[name] = self._globals[name].sent
        return len(snapshot.sent) > count

    def pack(self, snapshot: Snapshot) -> Packed:
        """Pickles the arguments of `MainModule.define`."""
        latest = self._latest[0]
        if snapshot.sent != latest.sent or snapshot.optional != latest.optional:
            for name, sent in snapshot.sent.items():
                size = max(len(sent[0].data), len(sent[0].keys))
                if size > _RESENT_BYTES and latest.sent.get(name) is sent:
                    snapshot.sent[name] = self._store(self._globals[name], sent)
            latest = Snapshot()
            latest.sent, latest.optional = snapshot.sent.copy(), snapshot.optional.copy()
            definitions = {name: sent[0] for name, sent in latest.sent.items()}
            refs = tuple(ref for sent in latest.sent.values() for ref in sent[1])
            packed = Packed(pickle.dumps((definitions, latest.optional)), {}, refs)
            self._latest = latest, self._packer.shrink(packed)
        return self._latest[1]

    def pack_initializer(
        self, function: Callable[..., object], arguments: tuple[Any, ...]
    ) -> Packed:
        """Returns a step of the setup. The globals that it assigns to are never sent after this."""
        if isinstance(function, types.FunctionType):
            module = sys.modules.get(function.__module__)
            assigns = pickler.global_names(function.__code__)[1]
            if module and vars(module) is function.__globals__ and assigns:
                self._packer.pickler.initialized = function.__globals__
        call = self._packer.shrink(self._packer.pack(functools.partial(function, *arguments)))
        self.add(snapshot := Snapshot(), call.needs, arguments)
        definitions = self.pack(snapshot)
        self._initializers = set(self._packer.pickler.assigned)
        self._initializer_needs = call.needs
        step = functools.partial(receiver.run_initializer, definitions.data, call.data)
        return Packed(pickle.dumps(step), {}, call.refs + definitions.refs)

    @property
    def keeps_any(self) -> bool:
        """Whether it may have a stored object or an actor for the sake of a global."""
        return bool(self._keepers)

    def drop_unbound(self) -> None:
        """Lets go of those that belong to globals which have been deleted or bound anew."""
        for name in list(self._keepers):
            known = self._globals[name]
            if known.namespace.get(name, _UNBOUND) is not known.value:
                self._renew(name, known.namespace, _UNBOUND, _Look(_NOTHING, NO_PARTS))
                self._latest = Snapshot(), NO_DEFINITIONS

    def _find(
        self, snapshot: Snapshot, needs: dict[str, Namespace], values: Iterable[object]
    ) -> list[str]:
        is_first = not snapshot.seen
        hopes: dict[str, Namespace] = {}
        found = self._gather(snapshot, needs, hopes)
        if is_first:
            self._effects.look()
            hopes |= self._initializer_needs
            if registrations := self._effects.registrations:
                hopes[_REGISTRATIONS] = {_REGISTRATIONS: registrations}
        if snapshot.lookup:
            main = vars(sys.modules["__main__"])
            # A name can be put together in any way, and a process must not find an old value.
            names = [*self._globals] if is_first else []
            for text in itertools.chain(values, (self._globals[name].value for name in found)):
                names += snapshot.lookup.findall(text) if isinstance(text, str) else ()
            hopes = {name: main for name in names if name in main or name in self._globals} | hopes
        while hopes:
            with contextlib.suppress(Exception):
                more = self._gather(snapshot, dict([hopes.popitem()]), hopes)
                snapshot.optional.update(more)
                found += more
        return found

    def _gather(
        self, snapshot: Snapshot, needs: dict[str, Namespace], hopes: dict[str, Namespace]
    ) -> list[str]:
        """Returns the names of the globals that it has checked. It puts off what is optional."""
        found, seen = [], set()
        wanted = list(needs.items())
        for name, namespace in wanted:
            if name in seen or name in snapshot.seen or name in self._initializers:
                continue
            seen.add(name)
            if name in pickler.LOOKUPS:
                if name == pickler.ANY_NAME or not snapshot.lookup:
                    snapshot.lookup = pickler.LOOKUPS[name]
            elif name.startswith(pickler.MENTIONED):
                hopes[name.removeprefix(pickler.MENTIONED)] = namespace
            elif known := self._check(name, namespace):
                found.append(name)
                wanted += known.packed.needs.items()
        snapshot.seen |= seen
        return found

    def _check(self, name: str, namespace: Namespace) -> _Global | None:
        known, value = self._globals.get(name), namespace.get(name, _UNBOUND)
        if known is None and value is _UNBOUND:  # A builtin, or one that a task makes.
            return None
        if (
            known
            and known.value is value
            and (known.fixed or name in self._current or self._has_outline(name, known))
        ):
            return known
        began = time.perf_counter()
        try:
            look = self._look_at(name, value, known)
        except Exception as error:
            if name in self._packer.pickler.assigned:  # Then the worker makes its own.
                return None
            error.add_note(
                f"while pickling the global `{name}` of __main__; "
                "an initializer can make it in each worker instead"
            )
            raise
        is_atom = type(value) in pickler.ATOMS
        if known and (known.value is value or is_atom) and self._is_as_sent(name, known, look):
            known.value, known.packed = value, look.packed
            self._count_check(name, known, time.perf_counter() - began)
        else:
            known = self._renew(name, namespace, value, look)
        self._current.add(name)
        known.fixed = look.imported or is_atom or type(value) in (object, Ref, types.ModuleType)
        if is_atom and len(look.packed.data) > LARGE_BYTES:  # Its copy would only take memory.
            known.packed = _NOTHING
        elif isinstance(value, pickler.NAMED):
            self._draw_outline(name, known)
        return known

    def _look_at(self, name: str, value: object, known: _Global | None) -> _Look:
        """What `from module import name` gave is imported again, if a copy will not do."""
        if value is _UNBOUND:  # It was deleted.
            return _Look(_NOTHING, NO_PARTS)
        try:
            look = self._pack_copy(name, value, known)
        except Exception:
            if not (home := _home_of(name, value)):
                raise
        else:
            # A marker is there to be compared with.
            if type(value) is not object or not (home := _home_of(name, value)):
                return look
        return _Look(self._packer.pack(Recipe(pickler.import_name, home, name)), NO_PARTS, True)

    def _pack_copy(self, name: str, value: object, known: _Global | None) -> _Look:
        like = known.packed.data if known else None
        before = self._sharing.parts_of(name) if known and known.value is value else None
        return _Look(*self._packer.pack_global(value, name, like, before))

    def _is_as_sent(self, name: str, known: _Global, look: _Look) -> bool:
        sharing = self._sharing
        return (
            look.packed.data is known.packed.data
            and _are_held(known.packed)
            and (look.parts is sharing.parts_of(name) or sharing.replace(name, look.parts))
        )

    def _renew(self, name: str, namespace: Namespace, value: object, look: _Look) -> _Global:
        old, version = self._globals.get(name), next(self._versions)
        if old and look.packed.data and look.packed.data is old.packed.data:
            definition, refs = old.sent
        else:
            data, refs = self._packer.stow(look.packed.data, LARGE_BYTES)
            definition, refs = Definition(0, 0, data, b""), refs + look.packed.refs
        in_place = old is not None and old.value is value
        binding = old.sent[0].binding if old and in_place else version
        definition = definition._replace(binding=binding, version=version)
        self._outdate(name)
        for holder in self._sharing.holders(look.parts.indices):
            if holder not in self._current:
                self._outdate_if_changed(holder)
        sent = self._with_keys(name, look.parts, (definition, refs))
        known = self._globals[name] = _Global(namespace, value, look.packed, sent)
        (self._keepers.add if look.packed.refs else self._keepers.discard)(name)
        if old:
            self._renew_holders(name, version, in_place)
            self._renew_caches(name, version)
        return known

    def _outdate(self, name: str) -> None:
        """Its parts lose their keys, and its next check will renew it."""
        if name in self._globals:
            known = self._globals[name]
            known.packed, known.outline, known.fixed = _NOTHING, None, False
        self._sharing.remove(name)

    def _outdate_if_changed(self, name: str) -> None:
        known, began = self._globals[name], time.perf_counter()
        if known.namespace.get(name, _UNBOUND) is known.value:
            with contextlib.suppress(Exception):  # This call may not need it.
                look = self._pack_copy(name, known.value, known)
                if self._is_as_sent(name, known, look):
                    self._current.add(name)
                    self._count_check(name, known, time.perf_counter() - began)
                    return
        self._outdate(name)

    def _with_keys(self, name: str, parts: Parts, sent: _Sent) -> _Sent:
        keys, refs = self._packer.stow(pickle.dumps(self._sharing.add(name, parts)), LARGE_BYTES)
        refs += tuple(ref for ref in sent[1] if getattr(ref, "_address", None) != sent[0].keys)
        return sent[0]._replace(keys=keys), refs

    def _renew_holders(self, name: str, version: int, in_place: bool) -> None:
        """A process updates a class in place. Anything else it replaces, and so what holds that."""
        changed = [] if in_place and isinstance(self._globals[name].value, type) else [name]
        renewed: dict[str, Parts] = {}
        for held in changed:
            if not isinstance(self._globals[held].value, pickler.NAMED):
                continue
            for holder, known in self._globals.items():
                definition, refs = known.sent
                if definition.version != version and any(p[0] == held for p in known.packed.held):
                    known.sent = definition._replace(version=version), refs
                    renewed[holder] = self._sharing.remove(holder)
                    if not isinstance(known.value, type):
                        changed.append(holder)
        for holder, parts in renewed.items():
            known = self._globals[holder]
            known.sent = self._with_keys(holder, parts, known.sent)

    def _renew_caches(self, changed: str, version: int) -> None:
        """A function under `functools.cache` must not answer from what a global was."""
        for name, known in self._globals.items():
            if isinstance(known.value, pickler.CachedFunction) and self._uses(name, changed):
                known.sent = known.sent[0]._replace(version=version), known.sent[1]
                self._renew_holders(name, version, in_place=True)

    def _uses(self, user: str, name: str) -> bool:
        reached = [user]
        for step in reached:
            if known := self._globals.get(step):
                reached += known.packed.needs.keys() - reached
        return name in reached[1:]

    def _store(self, known: _Global, sent: _Sent) -> _Sent:
        definition, refs = sent
        for field in "data", "keys":
            stowed, more = self._packer.stow(getattr(definition, field), _RESENT_BYTES)
            definition, refs = definition._replace(**{field: stowed}), refs + more
        stored = definition, refs
        if known.sent is sent:
            known.sent = stored
        return stored

    def _draw_outline(self, name: str, known: _Global) -> None:
        known.outline = None
        if len(known.packed.data) <= LARGE_BYTES:
            outline = Outline(known.packed.copied)
            with contextlib.suppress(Exception):  # Then the whole is pickled each time.
                known.outline_data = self._packer.pack(outline.data, name).data
                known.outline = outline

    def _has_outline(self, name: str, known: _Global) -> bool:
        outline, data = known.outline, known.outline_data
        if not (outline and outline.is_current() and _are_held(known.packed)):
            return False
        try:
            return not outline.data or self._packer.pack(outline.data, name, data).data is data
        except Exception:
            return False

    def _count_check(self, name: str, known: _Global, seconds: float) -> None:
        known.checks += 1
        known.check_seconds += seconds
        slow = known.check_seconds > max(_SLOW_SECONDS, known.checks * _SLOW_CHECK_SECONDS)
        if slow and name not in self._named_slow:
            self._named_slow.add(name)
            _log.warning(
                "each submit or map takes %.1f ms to check that the global `%s` is unchanged; to "
                "save that, replace many submits by one map, or store its data with Executor.put "
                "and let the calls use the result",
                1000 * known.check_seconds / known.checks,
                name,
            )


def _are_held(packed: Packed) -> bool:
    """Whether the names by which a pickle refers to things still mean those."""
    return not packed.held or all(
        pickler.find_in_main(path) is thing for path, thing in packed.held.items()
    )


def _home_of(name: str, value: object) -> str | None:
    for module_name, module in sys.modules.copy().items():
        if module_name not in MAIN_NAMES and getattr(module, "__dict__", {}).get(name) is value:
            return module_name
    return None
