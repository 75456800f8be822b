"""A middleware, and the ways to make one out of others."""

import inspect
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import TypeAlias

from towline.middleware._context import Context

# A function of the context. If it is a generator, its one `yield` ends its front half.
Middleware: TypeAlias = Callable[[Context], object]

_END = object()


class _Running(threading.local):
    back: "Back | None" = None  # That of the middleware which this thread is in.


_running = _Running()


class Back:
    """The back half of a middleware, which a call runs. False if there is none, or it has run."""

    def __init__(self) -> None:
        self._generator: Generator[object, None, object] | None = None
        self._children: list[Back] = []

    def __bool__(self) -> bool:
        return self._generator is not None

    def __call__(self) -> None:
        if self._generator is not None:
            self._run(partial(_run_back, self._generator))

    def _run(self, half: Callable[[], Generator[object, None, object] | None]) -> None:
        """Runs a half. If the middleware ends with it, so do those that it has wrapped."""
        self._generator = None
        outer, _running.back = _running.back, self
        errors: list[BaseException] = []
        try:
            self._generator = half()
        except BaseException as error:
            errors.append(error)
        _running.back = outer
        while self._generator is None and self._children:
            try:
                self._children.pop()()
            except BaseException as error:
                errors.append(error)
        if errors:
            raise errors[0]


def _run_front(middleware: Middleware, context: Context) -> Generator[object, None, object] | None:
    result = middleware(context)
    if isinstance(result, Generator):
        return None if next(result, _END) is _END else result
    if inspect.iscoroutine(result) or inspect.isasyncgen(result):
        if inspect.iscoroutine(result):
            result.close()
        raise TypeError("a middleware is a function or a generator, not `async def`")
    return None


def _run_back(generator: Generator[object, None, object]) -> None:
    if next(generator, _END) is not _END:
        generator.close()
        raise RuntimeError("it yielded twice, but a middleware has two halves")


def begin(middleware: Middleware, context: Context) -> Back:
    """Runs a front half. The caller must run the back."""
    back = Back()
    back._run(partial(_run_front, middleware, context))
    return back


def check_middleware(middleware: Middleware) -> Middleware:
    if not callable(middleware):
        raise TypeError(f"a middleware is a function of the context, but this is {middleware!r}")
    return middleware


def name_of(middleware: Middleware) -> str:
    return getattr(middleware, "__name__", type(middleware).__name__)


def fail(context: Context, error: BaseException, place: str) -> None:
    """Fails the step, and notes on the error where it came from."""
    if error is not context.failure:
        error.add_note(f"in step {context.total_step}, {place}")
        context.fail(error)


def wrap(middleware: Middleware, context: Context) -> Back:
    """Runs the front half of `middleware` here and now, and returns its back half.

    If the calling middleware ends or fails without having run that, it runs then.
    """
    back = begin(middleware, context)
    if back and _running.back is not None:
        _running.back._children.append(back)
    return back


def serial(*middlewares: Middleware) -> Middleware:
    """One middleware that runs these in order, even in an async chain, and their backs in reverse.

    After an error in a front, the earlier backs run at once.
    """
    parts = [check_middleware(middleware) for middleware in middlewares]

    def serial(context: Context) -> Iterator[None]:
        backs = []
        for part in parts:
            context._raise_failure()
            backs.append(wrap(part, context))
        if any(backs):
            yield

    return serial


def parallel(*middlewares: Middleware) -> Middleware:
    """One middleware that runs these at once, each on a thread, and so their backs.

    An error fails the step at once, which ends the others' waits.
    """
    parts = [check_middleware(middleware) for middleware in middlewares]

    def parallel(context: Context) -> Iterator[None]:
        backs = [Back() for _ in parts]

        def front(index: int) -> None:
            backs[index] = begin(parts[index], context)

        well = _run_at_once(front, range(len(parts)), context)
        stacked = [index for index, back in enumerate(backs) if back]
        if well and stacked:
            yield
        if not (_run_at_once(lambda index: backs[index](), stacked, context) and well):
            context._raise_failure()

    return parallel


def _run_at_once(half: Callable[[int], None], indices: Sequence[int], context: Context) -> bool:
    """Waits for all, and returns whether all went well."""
    failed = []
    ended = threading.Semaphore(0)

    def run(index: int) -> None:
        try:
            half(index)
        except BaseException as error:
            failed.append(index)
            fail(context, error, f"parallel middleware {index}")
        ended.release()

    for index in indices:
        threading.Thread(target=run, args=[index], name="towline-parallel", daemon=True).start()
    for _ in indices:
        try:
            ended.acquire()
        except KeyboardInterrupt as interrupt:
            failed.append(-1)
            context.fail(interrupt)
            ended.acquire()
    return not failed
