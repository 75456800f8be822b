"""`@towline.handler`, and how a packet becomes a handler's arguments."""

from __future__ import annotations

import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, overload

from towline import codec
from towline.codec import Packet
from towline.errors import InvalidArgumentError
from towline.v1.packet_pb2 import Arguments
from towline.worker.context import AsyncTaskContext, TaskContext
from towline.worker.homes import Home
from towline.worker.options import check_name

F = TypeVar("F", bound=Callable[..., Any])

_Parameter = inspect.Parameter


@dataclasses.dataclass(frozen=True)
class _Declaration:
    name: str | None
    target: Callable[..., Any]
    methods: tuple[str, ...] | None


# By module, qualified name and handler name, so that a reloaded module replaces its own.
_declarations: dict[tuple[str, str, str | None], _Declaration] = {}


@overload
def handler(
    name: str | None = None, /, *, methods: Iterable[str] | None = None
) -> Callable[[F], F]: ...
@overload
def handler(target: F, /) -> F: ...
def handler(name: Any = None, /, *, methods: Iterable[str] | None = None) -> Any:
    """Makes a function a handler, or each public method of a class. It returns what it is given.

    The annotations of the parameters say how the input is decoded, and the default is bytes. One
    that is a TaskContext gets the task's. A function may be `async def`, and may be a generator.
    Each worker makes one instance of a class, without arguments.

    Args:
        name: The function's own by default. For a class it is a prefix: "NAME.METHOD".
        methods: The only methods of a class to expose.
    """

    def declare(target: F) -> F:
        if methods is not None and not isinstance(target, type):
            raise TypeError("`methods` is for a class")
        key = (getattr(target, "__module__", ""), getattr(target, "__qualname__", ""), name)
        _declarations[key] = _Declaration(name, target, None if methods is None else tuple(methods))
        return target

    if callable(name):
        target, name = name, None
        return declare(target)
    return declare


def _is_async(function: Any) -> bool:
    # A decorator may hide what kind of function it wraps.
    layers = (function, inspect.unwrap(function), type(function).__call__)
    tests = (inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    return any(test(layer) for layer in layers for test in tests)


class Instance:
    """The object behind some handlers. It is in async mode if any of them is asynchronous.

    Attributes:
        home: In sync mode, the thread that makes it and runs all its calls.
    """

    def __init__(self, serial: bool) -> None:
        self.home = Home() if serial else None


class Handler:
    """Raises TypeError if the function has a parameter that no packet can be decoded for."""

    def __init__(
        self, name: str, function: Callable[..., Any], instance: Instance | None = None
    ) -> None:
        check_name("the handler name", name)
        self.name = name
        self.function = function
        self.instance = instance
        self.home = instance.home if instance else None
        self.is_async = _is_async(function)

        self._contexts: dict[str, bool] = {}  # By parameter: whether it is asynchronous.
        self._readers: dict[str, Callable[[Packet], Any]] = {}
        self._whole = inspect.signature(function)
        kinds = {}
        for parameter in self._whole.parameters.values():
            try:
                kind = _kind_of(parameter, inspect.unwrap(function))
                if kind in (TaskContext, AsyncTaskContext):
                    self._contexts[parameter.name] = self.is_async or kind is AsyncTaskContext
                else:
                    kinds[parameter.name] = kind
                    self._readers[parameter.name] = codec.reader(kind)
            except (NameError, TypeError) as error:
                raise TypeError(
                    f"parameter `{parameter.name}` of the handler `{name}`: {error}"
                ) from None

        data = [self._whole.parameters[name] for name in kinds]
        self._signature = inspect.Signature(data)
        self._required = sum(p.default is p.empty and not _is_variadic(p) for p in data)
        # A lone tuple or Packet is the input as it is, even if that holds several arguments.
        lone = kinds[data[0].name] if len(data) == 1 and not _is_variadic(data[0]) else None
        self._takes_input_whole = (typing.get_origin(lone) or lone) in (tuple, Packet, Arguments)
        plain = lone is not None and self._required and not self._contexts
        self._read_only = (
            self._readers[data[0].name]
            if plain and data[0].kind < _Parameter.KEYWORD_ONLY
            else None
        )

    def bind(
        self, packet: Packet, context: AsyncTaskContext
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the arguments for an input. Raises InvalidArgumentError if it does not fit."""
        several = packet.type == codec.ARGUMENTS_TYPE and not self._takes_input_whole
        if self._read_only and not several:
            return (self._read_only(packet),), {}
        try:
            if several or self._required > 1:
                given = codec.from_packet(packet, Arguments)
                bound = self._signature.bind(*given.positional, **given.named)
            elif self._required or (self._readers and packet.ByteSize()):
                bound = self._signature.bind(packet)
            else:
                bound = self._signature.bind()
        except TypeError as error:
            raise InvalidArgumentError(f"{self.name}{self._signature}: {error}") from None

        values: dict[str, Any] = {
            name: context if is_async else TaskContext(context)
            for name, is_async in self._contexts.items()
        }
        for name, value in bound.arguments.items():
            read = self._readers[name]
            if isinstance(value, dict):
                values[name] = {key: read(part) for key, part in value.items()}
            else:
                values[name] = tuple(map(read, value)) if isinstance(value, tuple) else read(value)
        call = inspect.BoundArguments(self._whole, values)
        call.apply_defaults()
        return call.args, call.kwargs


def _is_variadic(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)


def _kind_of(parameter: inspect.Parameter, function: object) -> Any:
    if parameter.annotation is parameter.empty:
        return bytes
    # One by one, since the others may name what is imported only for type checkers.
    holder = types.SimpleNamespace(__annotations__={"kind": parameter.annotation})
    kind = typing.get_type_hints(holder, getattr(function, "__globals__", {}))["kind"]
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        others = [member for member in typing.get_args(kind) if member is not type(None)]
        return others[0] if len(others) == 1 else kind
    return kind


def _public_methods(kind: type) -> list[str]:
    """Leaves out what is inherited from another package, such as a framework's base class."""
    package = kind.__module__.partition(".")[0]
    own = [base for base in kind.__mro__ if base.__module__.partition(".")[0] == package]
    names = {name for base in own for name in vars(base) if not name.startswith("_")}
    return sorted(
        name
        for name in names
        if inspect.isroutine(getattr(kind, name)) and callable(getattr(kind, name))
    )


def _expand(declaration: _Declaration, owner: object, loop: Home) -> Iterator[Handler]:
    name, target = declaration.name, declaration.target
    if not isinstance(target, type):
        yield Handler(name or str(getattr(target, "__name__", "")), target)
        return
    methods = _public_methods(target) if declaration.methods is None else declaration.methods
    if not methods:
        raise TypeError(f"the class {target.__qualname__} has no public method to be a handler")
    instance = Instance(serial=not any(_is_async(getattr(target, method)) for method in methods))
    made = (instance.home or loop).call(target) if owner is target else owner
    for method in methods:
        yield Handler(f"{name}.{method}" if name else method, getattr(made, method), instance)


def collect(targets: Iterable[object], loop: Home) -> dict[str, Handler]:
    """Returns the handlers of functions, classes and objects, or of all that were declared.

    Instances in async mode are made on the thread `loop`.
    """
    known = list(_declarations.values())
    chosen: list[tuple[_Declaration, object]] = []
    for target in targets:
        is_object = not callable(target) or any(d.target is type(target) for d in known)
        subject: Any = type(target) if is_object else target
        found = [d for d in known if d.target is subject] or [_Declaration(None, subject, None)]
        chosen += [(declaration, target) for declaration in found]

    handlers: dict[str, Handler] = {}
    for declaration, owner in chosen or [(d, d.target) for d in known]:
        for entry in _expand(declaration, owner, loop):
            if entry.name.startswith("towline."):
                raise InvalidArgumentError(
                    f"the handler name `{entry.name}` begins with `towline.`, which is reserved"
                )
            if handlers.setdefault(entry.name, entry) is not entry:
                raise InvalidArgumentError(
                    f"there are two handlers `{entry.name}`; name one with @towline.handler(NAME)"
                )
    if not handlers:
        raise InvalidArgumentError("there are no handlers; mark some with @towline.handler")
    return handlers
