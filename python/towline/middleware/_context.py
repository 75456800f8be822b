"""What the middlewares of a step share."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, TypeVar

from towline.middleware._values import convert

T = TypeVar("T")


class Context(MutableMapping[str, Any]):
    """Named values of any type. Thread-safe, and every call is atomic.

    After each step the fields return to their defaults, but for those named to `keep`.
    """

    def __init__(
        self, fields: Mapping[str, Any] | None = None, *, keep: Iterable[str] = ()
    ) -> None:
        self._lock = threading.RLock()
        self._fields = dict(fields or {})
        self._defaults: dict[str, Any] = {}
        self._kept = {keep} if isinstance(keep, str) else set(keep)
        self._total_step = 0
        self._failure: BaseException | None = None
        self._on_failure: list[Callable[[], object]] = []

    @property
    def total_step(self) -> int:
        """The step's number, from 0."""
        return self._total_step

    @property
    def kept(self) -> frozenset[str]:
        with self._lock:
            return frozenset(self._kept)

    def keep(self, *names: str) -> None:
        """From now on these fields carry over from step to step. They need not exist yet."""
        with self._lock:
            self._kept.update(names)

    def atomic(self) -> contextlib.AbstractContextManager[object]:
        """Keeps other threads out: `with context.atomic(): context["games"] += 1`."""
        return self._lock

    def read(self, name: str, kind: type[T]) -> T:
        """Returns a field as a `kind`, such as `list[float]`, whichever language has set it."""
        return convert(self[name], kind, f"the context's field `{name}`")

    def __getitem__(self, name: str) -> Any:
        with self._lock:
            if name not in self._fields:
                raise KeyError(
                    f"the context has no field `{name}`; "
                    "set it earlier in the step, or give it a default"
                )
            return self._fields[name]

    def __setitem__(self, name: str, value: Any) -> None:
        with self._lock:
            self._fields[name] = value

    def __delitem__(self, name: str) -> None:
        with self._lock:
            del self._fields[name]

    def __iter__(self) -> Iterator[str]:
        with self._lock:
            return iter(list(self._fields))

    def __len__(self) -> int:
        with self._lock:
            return len(self._fields)

    def __repr__(self) -> str:
        return f"<Context of step {self._total_step}: {self.snapshot()!r}>"

    def snapshot(self) -> dict[str, Any]:
        """All fields as they are at one moment. The values are not copied."""
        with self._lock:
            return dict(self._fields)

    def update(self, *other: Any, **fields: Any) -> None:
        with self._lock:
            self._fields.update(*other, **fields)

    def setdefault(self, name: str, default: Any = None) -> Any:
        with self._lock:
            return self._fields.setdefault(name, default)

    def pop(self, name: str, *default: Any) -> Any:
        with self._lock:
            return self._fields.pop(name, *default)

    def clear(self) -> None:
        with self._lock:
            self._fields.clear()

    @property
    def failure(self) -> BaseException | None:
        """Why the step has failed or the chain has stopped. A long middleware should heed it."""
        return self._failure

    def fail(self, error: BaseException) -> None:
        """Fails the step, as an exception from a middleware does. The first error stays."""
        with self._lock:
            if self._failure is not None:
                return
            self._failure = error
            callbacks = list(self._on_failure)
        for callback in callbacks:
            callback()

    @contextlib.contextmanager
    def on_failure(self, callback: Callable[[], object]) -> Iterator[None]:
        """Calls `callback` if the step has failed, or fails during the block. It must not block."""
        with self._lock:
            self._on_failure.append(callback)
            failed = self._failure is not None
        try:
            if failed:
                callback()
            yield
        finally:
            with self._lock:
                self._on_failure.remove(callback)

    def _raise_failure(self) -> None:
        if (failure := self._failure) is not None:
            raise failure

    def _reset(self, defaults: "Context") -> None:
        fields, kept = defaults.snapshot(), defaults.kept
        fresh = _copy({name: value for name, value in fields.items() if name not in kept})
        with self._lock:
            self._defaults = {name: fields[name] for name in fresh}
            self._fields = fields | fresh
            self._kept = set(kept)
            self._total_step = 0

    def _renew(self) -> None:
        with self._lock:
            kept = {name: self._fields[name] for name in self._kept if name in self._fields}
            others = {n: value for n, value in self._defaults.items() if n not in self._kept}
            self._fields = _copy(others) | kept
            self._total_step += 1


def _copy(defaults: dict[str, Any]) -> dict[str, Any]:
    """A step that appends to a default list must not change the default."""
    copies = {}
    for name, value in defaults.items():
        try:
            copies[name] = copy.deepcopy(value)
        except Exception as error:
            raise TypeError(
                f"the default of `{name}` cannot be copied for each step ({error}); keep the field"
            ) from error
    return copies
