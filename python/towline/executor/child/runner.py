"""The process that runs one Executor's calls. It has no threads and no gRPC, so tasks may fork,
unless they make calls of their own."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable

from towline._base import current, processes
from towline.executor import logs, notes, shared_blocks, wire
from towline.executor.child import call
from towline.executor.child.host import Host
from towline.executor.pickling import pickler, receiver, values
from towline.executor.pickling.classes import MAIN_NAMES
from towline.executor.pickling.main_module import MainModule
from towline.executor.pickling.stored import StoredObjects
from towline.worker import clues

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from towline.executor.child.event_loop import EventLoop


class Runner:
    """Runs the tasks that come through the pipes that wire.py describes.

    Attributes:
        hints: Notes that may explain a later exception, each with the types that it is added to.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.hints: dict[str, type | tuple[type, ...]] = {}
        self._actor: object = None  # The object that lives here, if any.
        self._host = Host()
        self.surroundings = call.Surroundings(self._host, _start_calls)
        self._pickler = pickler.Pickler()
        self._objects = StoredObjects(self._host.read_blob)
        self._main = MainModule(self._objects)
        self._dependencies: list[bytes] = []
        self._context = wire.Context()
        self._imported: set[str] = set()
        self._levels: logs.Levels = ()
        self._function: Callable[..., object] | None = None
        self._loop: EventLoop | None = None
        self._record_files: Callable[[], bytes] | None = None  # For the call that is running.
        self._prepared = False  # For `_context`.
        self._initialized = False
        self._mark = clues.mark()
        for name in MAIN_NAMES:
            sys.modules[name] = self._main

    def serve(self) -> None:
        signal.set_wakeup_fd(wire.SIGNALS, warn_on_full_buffer=False)
        shared_blocks.protect(self._tell_of_block)
        current.task.set(call.CallContext(self._host.facts))
        with logs.forwarding(functools.partial(notes.write, wire.NOTES, notes.LOG_RECORD)):
            self._serve()

    def _serve(self) -> None:
        while frame := self._host.read_frame():
            kind, number, payload = frame
            if kind == wire.RUN:
                inputs = list(map(self._host.read, memoryview(payload).cast("Q")))
                self._host.is_open = True
                if not self._initialized and not self._initialize():
                    return
                self._run(inputs)
                del inputs
                self._dependencies.clear()
            elif kind == wire.DEPENDENCY:
                self._dependencies.append(payload)
            elif kind == wire.CONTEXT:
                self._enter(wire.Context.decode(payload))
            elif kind == wire.FREE:
                self._forget(self._objects.free(int.from_bytes(payload)))
            elif self._loop and kind == wire.CANCEL:
                self._loop.cancel(number)
            elif self._loop and kind == wire.FINISH:
                self._finish(*self._loop.take(number))

    def on_interrupt(self, *_: object) -> None:
        host = self._host
        if not host.interruptible:
            host.missed_interrupt = True
        elif self._context.role == wire.CALL or host.facts().cancelled:
            host.interruptible = False
            raise KeyboardInterrupt

    # These serve pickles. See receiver.py.

    def fetch(self, number: int, digest: bytes, size: int, keep: bool, check: bool) -> object:
        # An actor may hold on to what it is given, and change that at any time.
        keep &= self._context.role == wire.CALL or not check
        return self._objects.get(number, digest, size, keep, check)

    def dependency(self, position: int) -> object:
        try:
            return self._load(self._dependencies[position])
        except Exception as error:
            error.add_note("while unpickling the value of a Future")
            raise

    def ask_attempt(self) -> tuple[int, int]:
        facts = self._host.facts()
        return (self._context.lane << 64) + facts.index, facts.attempt - 1

    def settle(self, with_pending: bool) -> object:
        if self._loop:
            return self._loop.aside(lambda: self.surroundings.settle(), with_pending)
        return self.surroundings.settle()

    def watch_files(self, key: bytes, revision: bytes, paths: tuple[str, ...]) -> None:
        from towline.executor.identity import files

        self._record_files = functools.partial(files.record, key, revision, files.observe(paths))

    def _load(self, data: bytes) -> Any:
        if data[0] != 1:
            return values.load(data)
        _, size, digest = wire.ADDRESS.unpack(data)
        return values.load(self._host.read_blob(digest, size))

    def _tell_of_block(self, name: str, exists: bool) -> bool:
        if is_local := bool(self.surroundings.context.path):
            notes.write(wire.NOTES, notes.SHARED_BLOCK, name, exists)
        return is_local

    def _enter(self, context: wire.Context) -> None:
        if context.path and context.path != self._context.path:
            added = [entry for entry in sys.path if entry not in self._context.path]
            sys.path[:] = [*context.path, *(entry for entry in added if entry not in context.path)]
        if context.function != self._context.function:
            self._objects.drop_function()
        if context.role != wire.METHOD:
            self.surroundings.context = context
        self._context = context
        self._prepared = False

    def _forget(self, numbers: set[int]) -> None:
        """Lets go of stored objects that have been dropped."""
        if numbers:
            self._main.forget_users(numbers)
            self._function, self._prepared = None, False

    def _initialize(self) -> bool:
        try:
            for step in pickle.loads(self._context.setup):
                step()
        except BaseException as error:
            self._report_error(wire.BROKEN, error, 0)
            return False
        self._initialized = True
        self.surroundings.own_globals = self._main.own_names()
        return True

    def run_initializer(self, definitions: bytes, call: bytes) -> None:
        self._catch_up()
        self._main.initialize(definitions, call)

    def _catch_up(self) -> None:
        """Imports what the script has, and takes its levels of logging."""
        for name in self._context.imports:
            if name not in self._imported:
                self._imported.add(name)
                try:
                    importlib.import_module(name)
                except (Exception, SystemExit) as error:  # Most calls do without it.
                    hint = f"the script imports {name}, which failed in the worker: {error!r}"
                    self.hints[hint] = (AttributeError, LookupError)
        if self._context.levels != self._levels:
            logs.change_levels(self._levels, self._context.levels)
            self._levels = self._context.levels

    def _prepare(self) -> None:
        context = self._context
        self._catch_up()
        self._main.define(*pickle.loads(context.definitions))
        self._objects.hold(self._main.held_objects())
        self._function = None
        if context.function and not context.has_futures:
            self._function = self._objects.load_function(lambda: pickle.loads(context.function))
        self._prepared = True

    def _run(self, inputs: list[bytes]) -> None:
        """A task's time includes the previous one's report, so that the times add up."""
        clock, read, report = time.perf_counter_ns, os.read, wire.report
        self._mark = clues.mark()
        start = clock()
        for data in inputs:
            try:
                read(wire.TOKENS, 1)
            except BlockingIOError:
                self._host.close()
                report(wire.STOPPED)
                return
            try:
                output = self._call(data)
            except BaseException as error:
                self._end_call(succeeded=False)
                self._report_error(wire.RAISED, error, (end := clock()) - start)
            else:
                if output is None:
                    return
                _flush()
                if (end := clock()) - start >= clues.SUBPROCESS_NANOS:
                    self._report_clue()
                report(wire.RETURNED, output, end - start)
            start = end

    def _call(self, data: bytes) -> bytes | None:
        """Returns what to report, or None if the call is pending."""
        context, host = self._context, self._host
        host.is_open = True
        if self._objects.needs_check:
            self._forget(self._objects.drop_changed())
        try:
            if not self._prepared:
                self._prepare()
            function = pickle.loads(context.function) if context.has_futures else self._function
            item = pickle.loads(data) if data[0] > 1 else self._load(data)
        except Exception as error:
            error.add_note("while unpickling the call in the worker")
            raise
        if context.role == wire.METHOD and type(item[0]) is str:
            item = _invoke, (self._actor, *item), {}
        if self._objects.holds_any:
            self._objects.lend_held()
        if self._loop:
            self._begin_in_loop(self._loop, item)
            return None
        if context.timeout:
            wire.report(wire.STARTED)
        if context.role in (wire.LIFE, wire.OVERLAPPING_LIFE):
            function = self._construct
        host.interruptible = True
        if host.missed_interrupt:
            host.missed_interrupt = False
            if context.role == wire.METHOD:  # Only this keeps a killed one from running.
                self.on_interrupt()
        if function is None:
            result = item[0](*item[1], **item[2])
        elif not context.chunked:
            result = function(*item) if context.starred else function(item)
        elif context.starred:
            result = [function(*arguments) for arguments in item]
        else:
            result = [function(argument) for argument in item]
        host.interruptible = host.is_open = False
        if host.was_used or self._record_files:
            self._end_call(succeeded=True)
        value = self._pickler.dump_result(result)
        return value if isinstance(value, bytes) else host.write_result(value)

    def _end_call(self, succeeded: bool) -> None:
        host, record, self._record_files = self._host, self._record_files, None
        host.interruptible, host.is_open = False, True
        try:
            self.surroundings.end_call(succeeded)
        finally:
            host.close()
            if self.surroundings.slot:
                self.surroundings.slot.reset()
        if record and succeeded:
            wire.report(wire.RECORD, record())

    def _construct(self, item: Any) -> None:
        self.surroundings.become_actor()
        self._main.become_actors()
        signal.signal(signal.SIGINT, self.on_interrupt)  # Even if the script ignores it.
        make = functools.partial(item[0], *item[1], **item[2])
        if self._context.role == wire.LIFE:
            self._actor = make()
            return
        from towline.executor.child.event_loop import EventLoop

        loop = EventLoop()
        self.surroundings.is_in_method = loop.is_in_method
        self._actor = loop.construct(make, self._host.facts())
        self._loop = loop

    def _begin_in_loop(self, loop: EventLoop, item: Any) -> None:
        facts = self._host.facts()
        self._host.close()
        invoke = functools.partial(item[0], *item[1], **item[2])
        wire.report(wire.PENDING, number=loop.begin(invoke, facts, self._context.timeout))

    def _finish(self, outcome: values.Value | BaseException, nanos: int) -> None:
        try:
            if isinstance(outcome, BaseException):
                raise outcome
            output = outcome if isinstance(outcome, bytes) else self._host.write_result(outcome)
        except BaseException as error:
            self._report_error(wire.RAISED, error, nanos)
        else:
            _flush()
            wire.report(wire.RETURNED, output, nanos)

    def _report_clue(self, known: clues.Clue | None = None) -> None:
        if clue := known or clues.from_children(self._mark):
            self._mark = clues.mark()
            wire.report(wire.CLUE, number=clue)

    def _report_error(self, kind: int, error: BaseException, nanos: int) -> None:
        import traceback

        from towline.executor.pickling import exceptions

        if isinstance(error, ModuleNotFoundError) and not self.surroundings.context.path:
            error.add_note("install it on the workers, or name it in Executor(py_modules=...)")
        for hint, kinds in self.hints.items():
            if isinstance(error, kinds) and type(error).__module__ == "builtins":
                error.add_note(hint)
        self._report_clue(clues.from_error(error))
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
            frames = frames.tb_next
        summary = traceback.TracebackException(type(error), error, frames)
        message = "".join(summary.format_exception_only()).strip()
        pickled = exceptions.dumps(error, self._pickler.dumps)
        _flush()
        wire.report(wire.MESSAGE, message.encode(errors="backslashreplace"))
        wire.report(wire.TRACEBACK, "".join(summary.format()).encode(errors="backslashreplace"))
        wire.report(kind, pickled, nanos)


def _invoke(actor: object, name: str, args: Any, kwargs: Any) -> object:
    return getattr(actor, name)(*args, **kwargs)


def _flush() -> None:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except Exception:  # The task has closed or replaced one, or nobody reads it.
        pass


def _start_calls() -> None:
    from towline.executor import lives

    lives.nested().pool()


def main(arguments: list[str]) -> None:
    for fd in wire.PIPES:
        os.set_inheritable(fd, False)
    # A copy that a task forks must not answer in this process's place. It may write notes.
    os.register_at_fork(after_in_child=_detach)
    processes.print_whole_lines()
    processes.reuse_large_blocks()
    runner = receiver.current = Runner(*arguments)
    call.surroundings = runner.surroundings
    processes.handle_interrupts(runner.on_interrupt)
    with contextlib.suppress(BrokenPipeError):
        runner.serve()


def _detach() -> None:
    call.surroundings = None
    with open(os.devnull, "rb") as nothing:
        for fd in wire.ORDERS, wire.REPORTS, wire.TOKENS:
            os.dup2(nothing.fileno(), fd, inheritable=False)
