"""Pickles as cloudpickle does, but keeps `__main__` one namespace.

cloudpickle gives each function of `__main__` its own copy of the globals that it uses, so a task
would not see what an initializer has set. Here such a function belongs to the receiver's
`__main__`, and a pickle only *needs* names in it. `Definitions` sends their values, and
`MainModule` takes them in.
"""

from __future__ import annotations

import _thread
import contextlib
import copyreg
import functools
import importlib
import marshal
import pickle
import re
import sys
import types
import weakref
from collections.abc import Callable

from towline.executor.pickling import classes, values
from towline.executor.pickling.classes import MAIN_NAMES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

Namespace = dict[str, "Any"]
Path = tuple[str, ...]  # A qualified name, in its parts.

# Among the needs, these stand for code that evaluates text, and so may use a global that it does
# not name. Each has the pattern of such a name. pandas puts "@" before one.
ANY_NAME, MARKED_NAME = "*", "@"
LOOKUPS = {ANY_NAME: re.compile(r"\w+"), MARKED_NAME: re.compile(r"@(\w+)")}

# Among the needs, it is put before a name that stands only in a string, and may mean no global.
MENTIONED = "?"

# Libraries of statistics evaluate a string such as "y ~ f(x)" in their caller's globals.
_FORMULA = re.compile(r"[\w)](~| ~ )[\w(]")

ATOMS = frozenset({bytes, str, int, float, bool, type(None)})

CachedFunction = type(functools.cache(len))

# What is pickled by its name.
NAMED = (type, types.FunctionType, CachedFunction)

# In a global, these are made anew: each process would have its own if it had imported the script.
_PER_PROCESS: dict[type, Callable[[], object]] = {
    _thread.LockType: _thread.allocate_lock,
    _thread.RLock: _thread.RLock,
    _thread._local: _thread._local,
}

_WEAK_COLLECTIONS = (weakref.WeakValueDictionary, weakref.WeakKeyDictionary, weakref.WeakSet)

# The generators behind `from random import random`. Copies would all give the same numbers.
_GENERATORS = {"random": "_inst", "numpy.random.mtrand": "_rand"}

_FUNCTION_FIELDS = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__dict__",
    "__annotations__",
)


class _Buffers:
    """Takes the large ones out of a pickle."""

    def __init__(self) -> None:
        self.least_bytes = sys.maxsize
        self.taken: list[pickle.PickleBuffer] = []

    def would_take_copy_of(self, value: Any) -> bool:
        """Whether it is a large array that numpy, as it is not contiguous, leaves in the pickle."""
        return type(value).__name__ == "ndarray" and not (
            value.nbytes < self.least_bytes or value.flags.forc or value.dtype.hasobject
        )

    def stays_in(self, buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < self.least_bytes:
            return True
        self.taken.append(buffer)
        return False


class Pickler(pickle.Pickler):
    """Reusable, by one thread at a time.

    Attributes:
        needs: The globals of `__main__` that the pickles so far rely on, each with the namespace
            that has it. The caller empties it, and the next two.
        held: What the pickles refer to by its name in `__main__`.
        copied: The functions and classes that they hold a copy of, and the cases of dispatchers.
        assigned: The globals that a function assigns to.
        initialized: The globals of another module whose lambdas and inner functions are to use the
            receiver's copy of that module, because an initializer sets it up.
        after_dump: Is called with a pickle while `memo` still has its objects.
    """

    def __init__(self) -> None:
        self._pieces: list[Any] = []
        self._buffers = _Buffers()
        file = types.SimpleNamespace(write=self._pieces.append)
        super().__init__(file, pickle.HIGHEST_PROTOCOL, buffer_callback=self._buffers.stays_in)
        self.needs: dict[str, Namespace] = {}
        self.held: dict[Path, object] = {}
        self.copied: list[Any] = []
        self.assigned: set[str] = set()
        self.initialized: Namespace | None = None
        self.after_dump: Callable[[bytes], None] | None = None
        self._defining: str | None = None
        self._cloud: Any = None

    def dumps(self, value: object, defining: str | None = None, like: bytes | None = None) -> bytes:
        """Pickles `value`. With `defining` it is that global, and so cannot refer to it.

        If the pickle is equal to `like`, it returns that very object, and has copied no array.
        """
        if type(value) in ATOMS:
            data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
            return like if like and data == like else data
        self._defining = defining
        try:
            self.dump(value)
            data = like if like and _make_up(self._pieces, like) else b"".join(self._pieces)
            if self.after_dump:
                self.after_dump(data)
            return data
        finally:  # Ctrl-C strikes after a call, so the one call comes last.
            self.memo = {}  # clear_memo() takes as long as the largest memo that there has been.
            self._cloud = None
            self._pieces.clear()

    def dump_value(
        self, value: object, least_buffer_bytes: int = values.LEAST_BUFFER_BYTES
    ) -> values.Value:
        """Pickles `value`, and copies no buffer of that size or more. See values.py."""
        kind = type(value)
        if kind in ATOMS and (kind not in (bytes, str) or len(value) < values.LEAST_BUFFER_BYTES):  # type: ignore[arg-type]
            return values.as_value(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        pieces, buffers = self._pieces, self._buffers
        self._defining, buffers.least_bytes = None, least_buffer_bytes
        try:
            self.dump(value)
            if len(pieces) == 1 and not buffers.taken and len(pieces[0]) < values.LARGE_BYTES:
                return pieces[0]  # type: ignore[no-any-return]
            return values.assemble(pieces, buffers.taken)
        finally:
            self.memo, self._cloud = {}, None
            buffers.least_bytes, buffers.taken = sys.maxsize, []
            pieces.clear()

    def dump_result(self, value: object) -> values.Value:
        try:
            return self.dump_value(value)
        except Exception as error:
            error.add_note("while pickling the result in the worker")
            raise

    def goes_on_with(self, value: object, expected: bytes) -> bool:
        """For `after_dump`: whether that is what it writes if it pickles `value` next."""
        self._pieces.clear()
        try:
            self.dump(value)
        except Exception:
            return False
        return _make_up(self._pieces, expected)

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, NAMED):
            return self._reduce_instance(value)
        module = getattr(value, "__module__", None)
        if module == __name__:
            return NotImplemented
        if module not in MAIN_NAMES:
            return self._reduce_named(value)

        path = tuple(getattr(value, "__qualname__", "").split("."))
        found = find_in_main(path)
        if found is value and path[0] != self._defining:
            self.needs[path[0]] = vars(sys.modules["__main__"])
            self.held[path] = value
            return NotImplemented
        if isinstance(value, CachedFunction):
            return _make_cached, (value.__wrapped__, value.cache_parameters())
        if is_dispatcher(value):
            self.copied.append(cases := vars(value)["registry"])
            return _make_dispatcher, (dict(cases),)
        if isinstance(value, type):
            self.copied.append(value)
            reduced = classes.reduce(value, self._cloudpickler())
        else:
            reduced = self._reduce_named(value)
        if reduced is NotImplemented:
            return reduced
        names = (module, value.__qualname__, found is value and len(path) == 1)
        return _make_in_main, (*names, *reduced[:2]), *reduced[2:]

    def _cloudpickler(self) -> Any:
        if self._cloud is None:
            import cloudpickle  # Slow to import, and plain data does without it.

            main = sys.modules.get("__mp_main__")
            if main and main.__name__ != "__main__":  # cloudpickle takes it for importable.
                cloudpickle.register_pickle_by_value(main)
            self._cloud = cloudpickle.CloudPickler(types.SimpleNamespace(write=len))
        return self._cloud

    def _reduce_instance(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, BaseException) and kind not in copyreg.dispatch_table:
            from towline.executor.pickling import exceptions

            if exceptions.has_own_constructor(kind):
                return exceptions.reduce(value)
        if kind.__module__ == "numpy" and self._buffers.would_take_copy_of(value):
            return value.copy("K").__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if kind.__module__ == "dataclasses":
            # Its markers are compared by identity, which older cloudpickles lose.
            for key, marker in vars(sys.modules["dataclasses"]).items():
                if marker is value:
                    return import_name, ("dataclasses", key)
        if (name := _GENERATORS.get(kind.__module__)) and value is vars(
            sys.modules[kind.__module__]
        ).get(name):
            return import_name, (kind.__module__, name)
        if kind is functools.cached_property:  # Before Python 3.12 it has a lock.
            return kind, (value.func,), {"attrname": value.attrname}
        if kind in _WEAK_COLLECTIONS:
            contents = list(value if kind is weakref.WeakSet else value.items())
            return kind, (), contents, None, None, _fill_weak
        if kind in _PER_PROCESS and self._defining:
            return _make_per_process, (list(_PER_PROCESS).index(kind),)
        if kind.__module__ == "_contextvars" and kind.__name__ == "ContextVar" and self._defining:
            return _reduce_context_variable(value)
        if kind.__module__ in ("typing", "annotationlib"):
            from towline.executor.pickling import hints

            if reduced := hints.reduce(value):
                return reduced
            self._cloudpickler()  # For what that registers.
        reducer = _cloud_reducers().get(kind)
        return NotImplemented if reducer is None else reducer(value)

    def _reduce_named(self, value: Any) -> Any:
        is_function = isinstance(value, types.FunctionType)
        if is_function and value.__globals__.get("__name__") in MAIN_NAMES:
            used, assigned = global_names(value.__code__)
            self.needs.update(dict.fromkeys(used, value.__globals__))
            self.needs.update(dict.fromkeys(needs_of_text(value.__code__), value.__globals__))
            self.assigned.update(assigned)
            self.copied.append(value)
            return _reduce_function(value, "__main__")
        reduced = self._cloudpickler().reducer_override(value)
        if is_function and reduced is not NotImplemented:
            self.copied.append(value)
            if value.__globals__ is self.initialized:
                return _reduce_function(value, value.__module__)
        return reduced


def find_in_main(path: Path) -> object:
    found: object = sys.modules["__main__"]
    for name in path:
        found = getattr(found, name, None)
    return found


def is_dispatcher(value: object) -> bool:
    """Whether `functools.singledispatch` has made it."""
    return (
        type(value) is types.FunctionType
        and value.__globals__ is vars(functools)
        and hasattr(value, "registry")
    )


def _make_up(pieces: list[Any], whole: bytes) -> bool:
    offset = 0
    for piece in pieces:
        if not whole.startswith(piece, offset):
            return False
        offset += memoryview(piece).nbytes
    return offset == len(whole)


def _fill_weak(collection: Any, contents: list[object]) -> None:
    """The copy keeps its contents alive, since what does so at the sender may not come along."""
    collection.update(contents)
    collection._towline_contents = contents


def _make_per_process(position: int) -> object:
    return list(_PER_PROCESS.values())[position]()


def _reduce_context_variable(variable: Any) -> tuple[object, ...]:
    import contextvars

    try:
        options = {"default": contextvars.Context().run(variable.get)}
    except LookupError:
        options = {}
    return functools.partial(contextvars.ContextVar, **options), (variable.name,)


@functools.cache
def _cloud_reducers() -> dict[type, Any]:
    """Returns what cloudpickle adds to `copyreg`, which the base class consults by itself."""
    import cloudpickle

    table = cloudpickle.CloudPickler.dispatch_table
    return {kind: table[kind] for kind in table if kind not in copyreg.dispatch_table}


@functools.lru_cache(maxsize=1024)
def global_names(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the globals that `code` and the code in it use, and those that they assign to."""
    import dis

    used, assigned = [], []
    for inner in with_inner_code(code):
        for instruction in dis.get_instructions(inner):
            if instruction.opname.endswith("_GLOBAL") or instruction.opname == "LOAD_NAME":
                used.append(instruction.argval)
            if instruction.opname == "STORE_GLOBAL":
                assigned.append(instruction.argval)
    return tuple(dict.fromkeys(used)), tuple(assigned)


@functools.lru_cache(maxsize=1024)
def needs_of_text(code: types.CodeType) -> tuple[str, ...]:
    """Returns the needs that come of `code`'s strings, and of what may evaluate them."""
    codes = with_inner_code(code)
    names = {name for inner in codes for name in inner.co_names}
    needs = []
    if {"eval", "exec", "globals"} & {*global_names(code)[0]}:
        needs.append(ANY_NAME)
    elif {"eval", "query"} & names:
        needs.append(MARKED_NAME)
    constants = [constant for inner in codes for constant in inner.co_consts]
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            constants.extend(constant)
        elif isinstance(constant, str):
            is_code = ANY_NAME in needs or _FORMULA.search(constant)
            lookup = LOOKUPS[ANY_NAME if is_code else MARKED_NAME]
            needs += [MENTIONED + name for name in lookup.findall(constant)]
    return tuple(needs)


@functools.lru_cache(maxsize=1024)
def _marshal(code: types.CodeType, _file: str) -> bytes:
    """Is remembered because the bytes vary with reference counts. Equal code may differ in file."""
    return marshal.dumps(code)


def with_inner_code(code: types.CodeType) -> list[types.CodeType]:
    found = [code]
    for outer in found:
        found.extend(c for c in outer.co_consts if isinstance(c, types.CodeType))
    return found


def _reduce_function(function: types.FunctionType, module: str) -> tuple[object, ...]:
    code = function.__code__
    cells = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is empty.
            cells[name] = cell.cell_contents
    fields = {}
    for name in _FUNCTION_FIELDS:
        with contextlib.suppress(NameError):  # From Python 3.14, annotations are evaluated now.
            fields[name] = getattr(function, name)

    # `import a.b` binds only `a`, and importing that need not bring `a.b`.
    used = [*map(function.__globals__.get, global_names(code)[0]), *cells.values()]
    modules = [value.__name__ for value in used if isinstance(value, types.ModuleType)]
    direct = len(modules)
    if modules:
        attributes = {name for inner in with_inner_code(code) for name in inner.co_names}
        for parent in modules:
            modules.extend(m for a in sorted(attributes) if (m := f"{parent}.{a}") in sys.modules)

    arguments = (_marshal(code, code.co_filename), module, modules[direct:])
    return _make_function, arguments, (fields, cells), None, None, _fill_function


def _make_function(marshalled: bytes, module: str, submodules: list[str]) -> types.FunctionType:
    for name in submodules:
        with contextlib.suppress(ImportError):  # If it matters, the function will say so.
            importlib.import_module(name)
    code = marshal.loads(marshalled)
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=cells)


def _fill_function(function: types.FunctionType, state: tuple[Namespace, Namespace]) -> None:
    fields, cells = state
    for name, value in fields.items():
        setattr(function, name, value)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name in cells:
            cell.cell_contents = cells[name]


def import_name(module: str, name: str) -> object:
    return getattr(importlib.import_module(module), name)


def _make_dispatcher(registry: dict[type, Callable[..., object]]) -> object:
    dispatcher = functools.singledispatch(registry[object])
    for kind, function in registry.items():
        dispatcher.register(kind, function)
    return dispatcher


def _make_cached(function: Callable[..., object], parameters: Namespace) -> object:
    return functools.lru_cache(**parameters)(function)


def _make_in_main(
    module: str, name: str, binds: bool, make: Callable[..., Any], arguments: tuple[object, ...]
) -> object:
    """Names a class or function before it is filled in, since what it holds may refer to it."""
    value = make(*arguments)
    value.__module__, value.__qualname__ = module, name  # cloudpickle can lose both.
    if binds:
        setattr(sys.modules["__main__"], name, value)
    return value


class Recipe:
    """Is unpickled as `function(*arguments)`."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = (function, arguments)

    def __reduce__(self) -> tuple[object, ...]:
        return self._reduced
