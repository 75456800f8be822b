"""Modules that run together."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable
from typing import Unpack

from towline._base.waiting import NEVER, Signal, block, deadline_after, until, watching
from towline.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    TowlineError,
)
from towline.pipeline.module import Module, close_queues
from towline.pipeline.options import ModuleOptions
from towline.pipeline.stats import ModuleStats
from towline.pipeline.step import Step
from towline.queues.store import ANSWER_SECONDS, Store

# How long Ctrl-C waits for the steps that are running.
_INTERRUPTED_SECONDS = 1.0


class Pipeline:
    """Add modules first, from one thread. While one thread is in `run`, any other, and the steps
    and callbacks, may make the calls from `shutdown` to `stats`."""

    def __init__(self) -> None:
        self.modules: dict[str, Module] = {}
        self._cut_off_before: set[Module] = set()  # As by an earlier run. They keep their error.

    def add(self, name: str, step: Step, **options: Unpack[ModuleOptions]) -> Module:
        if name in self.modules:
            raise InvalidArgumentError(f"two modules are called `{name}`")
        module = self.modules[name] = Module(name, step, **options)
        return module

    def run(self, *, sequential: bool = False) -> None:
        """Spins every module until it has ended: each on a thread of its own, or with `sequential`
        in turn on this one. If one raises, the others are stopped and that is raised.

        It is no error that later modules have shut down and left one no sink: it ends, as do those
        before it in turn, and their inputs stay queued.
        """
        self._prepare()
        if sequential:
            self._run_in_turn()
        else:
            self._run_on_threads()

    def run_only(self, name: str) -> None:
        """Spins one module, on this thread, and leaves the others to other processes."""
        if name not in self.modules:
            raise NotFoundError(f"there is no module `{name}`, only {', '.join(self.modules)}")
        self._prepare()
        self._drive(self.modules[name], Module.spin)

    def shutdown(self, timeout: float | None = None) -> None:
        """Drains: shuts down the sources, and closes the queues that no module writes to. `run`
        returns when all that was queued has gone through."""
        written = {store for module in self.modules.values() for store in module.wiring.sinks}
        deadline = deadline_after(timeout)
        for module in self.modules.values():
            if not module.wiring.inputs:
                module.shutdown()
            close_queues(set(module.wiring.inputs.values()) - written, deadline)

    def abort(self, timeout: float | None = None) -> None:
        self.stop()  # So that none takes the closing of its output for an error.
        for module in self.modules.values():
            module.abort(timeout)
        for module in self.modules.values():
            close_queues(module.wiring.outputs, deadline_after(timeout), writer=module.name)

    def stop(self) -> None:
        for module in self.modules.values():
            module.stop()

    def is_working(self) -> bool:
        # A packet can move from a module that is still to be asked to one that has been.
        before = [stats.passes for stats in self.stats()]
        working = any(module.is_working() for module in self.modules.values())
        return working or before != [stats.passes for stats in self.stats()]

    def stats(self) -> list[ModuleStats]:
        return [module.stats() for module in self.modules.values()]

    def restart(self, timeout: float | None = None) -> None:
        for module in self.modules.values():
            module.restart(timeout)

    def _prepare(self) -> None:
        writers = collections.Counter(s for m in self.modules.values() for s in m.wiring.outputs)
        for store, count in writers.items():
            if count > 1 and block(store.info(NEVER)).options.writers < count:
                raise InvalidArgumentError(
                    f'{count} modules write to queue "{store.name}", and the first to end would '
                    f"close it; make it with writers={count}"
                )
        self._cut_off_before = set(filter(self._is_cut_off, self.modules.values()))

    def _readers(self, store: Store) -> list[Module]:
        return [m for m in self.modules.values() if store in m.wiring.inputs.values()]

    def _is_cut_off(self, module: Module) -> bool:
        """Whether it has no sinks but closed queues that other modules read."""
        outputs = module.wiring.outputs
        if not outputs or module.has_output_callbacks or not all(map(self._readers, outputs)):
            return False
        try:
            return all(block(s.info(deadline_after(ANSWER_SECONDS))).closed for s in outputs)
        except TowlineError:
            return False

    def _drive(self, module: Module, action: Callable[[Module], bool]) -> bool:
        """Returns what the action does, or True if that ends the module by cutting it off."""
        try:
            return action(module)
        except FailedPreconditionError:
            if module in self._cut_off_before or not self._is_cut_off(module):
                raise
        module.end()
        written = {store for other in self.modules.values() for store in other.wiring.outputs}
        inputs = written.intersection(module.wiring.inputs.values())
        close_queues([s for s in inputs if all(map(self._is_cut_off, self._readers(s)))], NEVER)
        return True

    def _run_on_threads(self) -> None:
        errors: list[BaseException] = []
        running = set(self.modules)
        ended = Signal()

        def spin(module: Module) -> None:
            try:
                self._drive(module, Module.spin)
            except BaseException as error:
                errors.append(error)
                self.stop()
            finally:
                running.discard(module.name)
                ended.notify()

        try:
            for name, module in self.modules.items():
                threading.Thread(target=spin, args=[module], name=name, daemon=True).start()
            block(until(lambda: not running, [ended]))
        except BaseException:
            self.stop()
            block(until(lambda: not running, [ended], deadline_after(_INTERRUPTED_SECONDS)))
            raise
        if errors:
            raise errors[0]

    def _run_in_turn(self) -> None:
        with contextlib.ExitStack() as spins:
            for module in self.modules.values():
                spins.enter_context(module.spinning())
            while live := [module for module in self.modules.values() if not module.has_ended]:
                if sum(self._drive(module, Module.turn) for module in live):
                    continue
                with watching(signal for module in live for signal in module.signals()) as pause:
                    if not any(self._drive(module, Module.turn) for module in live):
                        with contextlib.ExitStack() as waits:
                            for module in live:
                                waits.enter_context(module.blocked())
                            pause()
