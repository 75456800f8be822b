"""Makes what the tasks of a batch have in common: their context and their options."""

from __future__ import annotations

import functools
import multiprocessing
import os
import pickle
import sys
from typing import NamedTuple

from towline._base import limits, processes
from towline._session.recipe import Recipe
from towline.codec import Packet
from towline.executor import logs, modules, setup, wire
from towline.executor.options import CallOptions, Settings
from towline.executor.pickling import pickler
from towline.executor.pickling.definitions import NO_DEFINITIONS, Definitions
from towline.executor.pickling.effects import Effects
from towline.executor.pickling.packer import Packed, Packer, leases_of
from towline.executor.pickling.receiver import Keepsake
from towline.v1 import coordinator_pb2 as pb

# Those of a recipe, of a batch and of its last task stay within the coordinator's limit together.
MAX_REFS = 6000


class Shape(NamedTuple):
    """All but the last are fields of a `wire.Context`."""

    role: int = wire.CALL
    lane: int = 0
    function: bytes = b""
    has_futures: bool = False
    starred: bool = False
    chunked: bool = False
    request: bytes = b""  # Further fields of the SubmitRequest, encoded.


# In an anonymous group, the result stays while its Future does.
HELD = pb.SubmitRequest(hold=True).SerializeToString()


@functools.lru_cache(maxsize=256)
def titled(title: str) -> bytes:
    request = pb.SubmitRequest()
    request.options.title = title
    return request.SerializeToString()


class Recipes:
    """For one thread at a time."""

    def __init__(
        self, settings: Settings, base: wire.Context, packer: Packer, effects: Effects
    ) -> None:
        """`base` has the fields that are the same for all of the Executor's calls."""
        self.base = base
        self._settings = settings
        self._packer = packer
        self._effects = effects
        self._keeps: tuple[Keepsake, ...] = ()  # For the setup.
        self._path: tuple[list[str], tuple[str, ...]] = ([], ())
        self._latest: dict[int, tuple[object, Recipe]] = {}  # By role.

    def set_up(self, definitions: Definitions) -> None:
        """Has later calls run in new processes, with `py_modules` and the initializer anew."""
        settings, packer = self._settings, self._packer
        package = getattr(sys.modules["__main__"], "__package__", None)
        steps: list[object] = [functools.partial(setup.resemble_caller, sys.argv, package)]
        parts: list[Packed] = []
        if settings.is_embedded and "multiprocessing.managers" in sys.modules:
            key = bytes(multiprocessing.current_process().authkey)
            steps.append(functools.partial(setup.trust_managers, key))
        if not settings.is_embedded and settings.py_modules:
            parts.append(
                archive := packer.shrink(packer.pack(modules.archive(settings.py_modules)))
            )
            steps.append(functools.partial(setup.unpack_modules, archive.data))
        if settings.initializer:
            try:
                step = definitions.pack_initializer(settings.initializer, settings.initargs)
            except Exception as error:
                error.add_note("while pickling the Executor's initializer and initargs")
                raise
            parts.append(step)
            steps.append(pickler.Recipe(pickle.loads, step.data))
        parts.append(packer.shrink(Packed(pickle.dumps(steps), {}, ())))

        # Calls that were made before may still need the earlier ones.
        self._keeps += tuple(ref for part in parts for ref in part.refs)
        self.base.setup = parts[-1].data
        self.base.epoch += 1
        self._latest.clear()

    def make(
        self, options: CallOptions, definitions: Packed, shape: Shape, refs: tuple[Keepsake, ...]
    ) -> Recipe:
        """Returns the very same object as before if it can, which is quick to compare. `refs` are
        those of the function in `shape`."""
        if self.base.plain_socket and sys.path != self._path[0]:
            homes = map(os.path.dirname, self._settings.py_modules)
            self._path = list(sys.path), (*homes, *processes.import_path())
        imports, levels = self._effects.imports, logs.levels()
        key = (options, definitions.data, shape, self._path, imports, levels)
        latest = self._latest.get(shape.role)
        if not latest or key != latest[0]:
            context = wire.Context(**vars(self.base) | shape._asdict())
            del vars(context)["request"]
            context.path, context.levels = self._path[1], levels
            context.imports = tuple(dict.fromkeys((*self.base.imports, *imports)))
            context.definitions = definitions.data
            context.timeout = float(options.get("timeout") or 0)
            leases = leases_of((*refs, *self._keeps, *definitions.refs))
            limits.check_limit(
                "a function and its globals", len(leases), MAX_REFS, "stored objects"
            )
            request = self._request(options, context)
            request.MergeFromString(shape.request)
            request.blobs.extend(lease.blob for lease in leases)
            latest = self._latest[shape.role] = key, Recipe(request.SerializeToString())
        return latest[1]

    def plain(self, role: int, fields: bytes) -> Recipe:
        """For a task on an actor that needs nothing of the script. Any thread may call it."""
        context = wire.Context(role=role, definitions=NO_DEFINITIONS.data)
        request = pb.SubmitRequest(handler=wire.HANDLER, shared=_packet_of(context))
        return Recipe(request.SerializeToString() + fields)

    def _request(self, options: CallOptions, context: wire.Context) -> pb.SubmitRequest:
        request = pb.SubmitRequest(handler=wire.HANDLER)
        is_life = context.role in (wire.LIFE, wire.OVERLAPPING_LIFE)
        if is_life or context.role == wire.CALL:
            request.MergeFromString(context.nesting)
            request.options.priority = options.get("priority", 0)
            request.options.resources.update(options["resources"])
            request.options.required_labels.update(options["required_labels"])
        else:  # The actor has what its life has brought.
            context.setup, context.path, context.max_tasks = b"", (), 0
        if is_life:
            request.options.ClearField("cap")
            request.options.at_most_once = request.options.without_slot = True
        else:
            request.options.retries = options.get("retries", 0)
        request.shared.CopyFrom(_packet_of(context))
        return request


def _packet_of(context: wire.Context) -> Packet:
    return Packet(data=context.encode(), type=wire.CONTEXT_TYPE + wire.PYTHON)
