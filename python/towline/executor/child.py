"""The process that runs one Executor's calls. It has no threads and no gRPC, so tasks may fork."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import os
import pickle
import signal
import struct
import sys
import time
from collections.abc import Callable

from towline._base import processes
from towline._base.pieces import Pieces, write_all
from towline.executor import logs, notes, shared_blocks, wire
from towline.executor.pickling import pickler, receiver, values
from towline.executor.pickling.classes import MAIN_NAMES
from towline.executor.pickling.main_module import MainModule
from towline.executor.pickling.stored import StoredObjects
from towline.worker import clues

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Runner:
    """Runs the tasks that come through the pipes that wire.py describes.

    Attributes:
        hints: Notes that may explain a later exception, each with the types that it is added to.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.hints: dict[str, type | tuple[type, ...]] = {}
        self._orders = open(wire.ORDERS, "rb")  # noqa: SIM115
        self._pickler = pickler.Pickler()
        self.objects = StoredObjects(self._read_blob)
        self.fetch = self.objects.get
        self._main = MainModule(self.objects)
        self._dependencies: dict[int, bytes] = {}  # By index.
        self._context = wire.Context()
        self._imported: set[str] = set()
        self._levels: logs.Levels = ()
        self._function: Callable[..., object] | None = None
        self._prepared = False  # For `_context`.
        self._initialized = False
        self._interruptible = False
        self._mark = clues.mark()
        for name in MAIN_NAMES:
            sys.modules[name] = self._main

    def serve(self) -> None:
        signal.set_wakeup_fd(wire.SIGNALS, warn_on_full_buffer=False)
        shared_blocks.protect(self._tell_of_block)
        with logs.forwarding(functools.partial(notes.write, wire.NOTES, notes.LOG_RECORD)):
            self._serve()

    def _serve(self) -> None:
        while frame := self._read_frame():
            kind, number, payload = frame
            if kind == wire.DEPENDENCY:
                self._dependencies[number] = payload
                continue
            if kind == wire.CONTEXT:
                self._enter(wire.Context.decode(payload))
                continue
            if kind == wire.FREE:
                self._forget(self.objects.free(int.from_bytes(payload)))
                continue
            inputs = list(map(self._orders.read, memoryview(payload).cast("Q")))
            if not self._initialized and not self._initialize():
                return
            self._run(inputs)
            del inputs
            self._dependencies.clear()

    def on_interrupt(self, *_: object) -> None:
        if self._interruptible:
            self._interruptible = False
            raise KeyboardInterrupt

    def dependency(self, index: int) -> object:
        try:
            return self._load(self._dependencies[index])
        except Exception as error:
            error.add_note("while unpickling the value of a Future")
            raise

    def ask_attempt(self) -> Any:
        """Returns the index of the running task, and how many attempts it had before."""
        return struct.unpack("=QQ", self._ask(wire.WHICH)[1])

    def _load(self, data: bytes) -> Any:
        if data[0] != 1:
            return values.load(data)
        _, size, digest = wire.ADDRESS.unpack(data)
        return values.load(self._read_blob(digest, size))

    def _read_blob(self, digest: bytes, size: int) -> memoryview:
        from towline._base import mapping

        path = self._ask_for_file(wire.FETCH, wire.ADDRESS.pack(1, size, digest), size, "fetch")
        try:
            with mapping.open_locked(path) as file:
                return mapping.load(file.fileno())
        except PermissionError:  # The process has changed its user.
            return memoryview(bytearray(self._ask(wire.CONTENT)[1]))

    def _write_result(self, value: Pieces) -> bytes:
        """Returns what to report."""
        if not (path := self._ask_for_file(wire.DRAFT, b"", len(value), "store")):
            return bytes(value)
        try:
            with open(path, "r+b", buffering=0) as file:
                for piece in value.cut(len(value)):
                    write_all(file.fileno(), piece)
        except PermissionError:
            return bytes(value)
        return b""

    def _ask_for_file(self, kind: int, question: bytes, size: int, purpose: str) -> bytes:
        kind, answer = self._ask(kind, question, size)
        if kind != wire.FILE:
            raise OSError(f"cannot {purpose} a value of {size} bytes: {answer.decode()}")
        return answer

    def _ask(self, kind: int, question: bytes = b"", number: int = 0) -> tuple[int, bytes]:
        # Half an exchange would leave the pipes out of step.
        interruptible, self._interruptible = self._interruptible, False
        wire.report(kind, question, number)
        kind, _, answer = self._read_frame() or (wire.MISSING, 0, b"the host has ended")
        self._interruptible = interruptible
        return kind, answer

    def _tell_of_block(self, name: str, exists: bool) -> bool:
        if is_local := bool(self._context.path):
            notes.write(wire.NOTES, notes.SHARED_BLOCK, name, exists)
        return is_local

    def _read_frame(self) -> tuple[int, int, bytes] | None:
        header = self._orders.read(wire.HEADER.size)
        if not header:
            return None
        kind, number, size = wire.HEADER.unpack(header)
        return kind, number, self._orders.read(size)

    def _enter(self, context: wire.Context) -> None:
        if context.path and context.path != self._context.path:
            added = [entry for entry in sys.path if entry not in self._context.path]
            sys.path[:] = [*context.path, *(entry for entry in added if entry not in context.path)]
        if context.function != self._context.function:
            self.objects.drop_function()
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
        self._function = None
        if context.function and not context.has_futures:
            self._function = self.objects.load_function(lambda: pickle.loads(context.function))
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
                report(wire.STOPPED)
                return
            try:
                output = self._call(data)
            except BaseException as error:
                self._interruptible = False
                self._report_error(wire.RAISED, error, (end := clock()) - start)
            else:
                _flush()
                if (end := clock()) - start >= clues.SUBPROCESS_NANOS:
                    self._report_clue()
                report(wire.RETURNED, output, end - start)
            start = end

    def _report_clue(self, known: clues.Clue | None = None) -> None:
        if clue := known or clues.from_children(self._mark):
            self._mark = clues.mark()
            wire.report(wire.CLUE, number=clue)

    def _call(self, data: bytes) -> bytes:
        context = self._context
        if self.objects.needs_check:
            changed, seen_too_late = self.objects.drop_changed(self._main.held_objects())
            self._forget(changed)
            if seen_too_late:
                raise seen_too_late
        try:
            if not self._prepared:
                self._prepare()
            function = pickle.loads(context.function) if context.has_futures else self._function
            item = pickle.loads(data) if data[0] > 1 else self._load(data)
        except Exception as error:
            error.add_note("while unpickling the call in the worker")
            raise
        if context.timeout:
            wire.report(wire.STARTED)

        self._interruptible = True
        if function is None:
            result = item[0](*item[1], **item[2])
        elif not context.chunked:
            result = function(*item) if context.starred else function(item)
        elif context.starred:
            result = [function(*arguments) for arguments in item]
        else:
            result = [function(argument) for argument in item]
        self._interruptible = False

        try:
            value = self._pickler.dump_value(result)
        except Exception as error:
            error.add_note("while pickling the result in the worker")
            raise
        return value if isinstance(value, bytes) else self._write_result(value)

    def _report_error(self, kind: int, error: BaseException, nanos: int) -> None:
        import traceback

        from towline.executor.pickling import exceptions

        if isinstance(error, ModuleNotFoundError) and not self._context.path:
            error.add_note("install it on the workers, or name it in Executor(py_modules=...)")
        for hint, kinds in self.hints.items():
            if isinstance(error, kinds) and type(error).__module__ == "builtins":
                error.add_note(hint)
        self._report_clue(clues.from_error(error))
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        summary = traceback.TracebackException(type(error), error, frames)
        message = "".join(summary.format_exception_only()).strip()
        pickled = exceptions.dumps(error, self._pickler.dumps)
        _flush()
        wire.report(wire.MESSAGE, message.encode(errors="backslashreplace"))
        wire.report(wire.TRACEBACK, "".join(summary.format()).encode(errors="backslashreplace"))
        wire.report(kind, pickled, nanos)


def _flush() -> None:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except Exception:  # The task has closed or replaced one, or nobody reads it.
        pass


# The steps of `Context.setup`.


def resemble_caller(argv: list[str], package: str | None) -> None:
    sys.argv[:] = argv
    sys.modules["__main__"].__package__ = package


def trust_managers(key: bytes) -> None:
    """Lets the proxies of the caller's `multiprocessing.Manager` connect."""
    import multiprocessing

    multiprocessing.current_process().authkey = key


def unpack_modules(archive: bytes) -> None:
    import zipfile

    folder = receiver.running().folder
    os.mkdir(folder, 0o700)
    zipfile.ZipFile(io.BytesIO(pickle.loads(archive))).extractall(folder)
    sys.path.insert(0, folder)


def main(arguments: list[str]) -> None:
    for fd in wire.PIPES:
        os.set_inheritable(fd, False)
    # A copy that a task forks must not answer in this process's place. It may write notes.
    os.register_at_fork(after_in_child=_detach)
    processes.print_whole_lines()
    processes.reuse_large_blocks()
    runner = receiver.current = Runner(*arguments)
    processes.handle_interrupts(runner.on_interrupt)
    with contextlib.suppress(BrokenPipeError):
        runner.serve()


def _detach() -> None:
    with open(os.devnull, "rb") as nothing:
        for fd in wire.ORDERS, wire.REPORTS, wire.TOKENS:
            os.dup2(nothing.fileno(), fd, inheritable=False)
