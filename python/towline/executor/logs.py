"""Brings the log records of calls to the caller's handlers.

A process may have handlers of its own, from the initializer or from a module that it imports. They
get its records too, and the caller then leaves out those of its handlers that write to the same
place.
"""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator

from towline.executor.pickling.pickler import ATOMS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Each with its logger's name. With None is the level that `logging.disable` was given.
Levels = tuple[tuple[str | None, int], ...]

# Whenever a level changes, `logging` empties each logger's cache. It has no other way to tell.
_PROBE: Any = logging.getLogger("towline.executor.levels")
_levels: Levels | None = None


def levels() -> Levels:
    """Returns the levels that are set in this process. It is quick if none has changed."""
    global _levels
    if not _PROBE._cache or (known := _levels) is None:
        _levels = None  # Until they are found, another thread must look for itself.
        _PROBE._cache[logging.NOTSET] = False
        manager = logging.root.manager
        found = {None: int(manager.disable), "root": int(logging.root.level)}
        for name, logger in manager.loggerDict.copy().items():
            if isinstance(logger, logging.Logger) and logger.level:
                found[str(name)] = int(logger.level)
        known = _levels = tuple(found.items())
    return known


def change_levels(old: Levels, new: Levels) -> None:
    """Sets only those that differ, so that the initializer's last."""
    unset = [(name, logging.NOTSET) for name in dict(old).keys() - dict(new).keys()]
    for name, level in {*new, *unset}.difference(old):
        if name is None:
            logging.disable(level)
        else:
            logging.getLogger(name).setLevel(level)


@contextlib.contextmanager
def forwarding(send: Callable[..., None]) -> Iterator[None]:
    """Meanwhile each record of this process also goes to `send`, as the arguments of `handle`.

    A handler on the root would not do: `basicConfig` would take it for the user's own, and a logger
    that does not propagate would pass it by.
    """
    call_handlers, configure = logging.Logger.callHandlers, logging.basicConfig

    def call_and_send(logger: logging.Logger, record: logging.LogRecord) -> None:
        handlers = [h for h in _handlers_of(logger) if type(h) is not logging.NullHandler]
        if handlers:
            call_handlers(logger, record)
        # With a queue, the program collects its records by itself.
        if not any(hasattr(handler, "enqueue") for handler in handlers):
            try:
                served = [_place_of(h) for h in handlers if record.levelno >= h.level]
                send(*_flatten(record), served)
            except Exception:
                logging.Handler().handleError(record)

    def configure_if_asked(**options: Any) -> None:
        # `logging.info` and the like call it when the root has no handler.
        if sys._getframe(1).f_globals is not vars(logging):
            configure(**options)

    module: Any = logging
    module.Logger.callHandlers, module.basicConfig = call_and_send, configure_if_asked
    try:
        yield
    finally:
        module.Logger.callHandlers, module.basicConfig = call_handlers, configure


def handle(plain: dict[str, Any], pickled: dict[str, tuple[bytes, str]], served: list[str]) -> None:
    """Takes a record's fields, and the places to which its process has written it."""
    for name, (data, text) in pickled.items():
        try:
            plain[name] = pickle.loads(data)
        except Exception:
            plain[name] = text
    record = logging.makeLogRecord(plain)
    if record.levelname == f"Level {record.levelno}":  # Only the script has a name for it.
        record.levelname = logging.getLevelName(record.levelno)
    logger = logging.getLogger(record.name)
    try:
        if not served:
            logger.handle(record)
        elif not logger.disabled and logger.filter(record):
            for handler in _handlers_of(logger):
                if record.levelno >= handler.level and _place_of(handler) not in served:
                    handler.handle(record)
    except Exception:  # A faulty handler or filter must not break the Executor.
        traceback.print_exc()


def _flatten(record: logging.LogRecord) -> tuple[dict[str, Any], dict[str, tuple[bytes, str]]]:
    """Returns the fields that are plain, and the pickle and the `repr` of each other."""
    fields = vars(record) | {"args": None, "exc_info": None}
    if record.args or not isinstance(record.msg, dict):  # Some formatters make JSON of a dict.
        fields["msg"] = record.getMessage()
    if record.exc_info and not record.exc_text:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    plain, pickled = {}, {}
    for name, value in fields.items():
        if type(value) in ATOMS:
            plain[name] = value
        else:
            try:
                pickled[name] = pickle.dumps(value), repr(value)
            except Exception:
                plain[name] = repr(value)
    return plain, pickled


def _handlers_of(logger: logging.Logger | None) -> Iterator[logging.Handler]:
    while logger:
        yield from logger.handlers
        logger = logger.parent if logger.propagate else None


def _place_of(handler: logging.Handler) -> str:
    """Returns what is equal, in any process, for handlers that write to the same place."""
    if isinstance(handler, logging.FileHandler):
        with contextlib.suppress(OSError):  # Another machine may have another file of that name.
            return f"{os.stat(handler.baseFilename).st_ino} {handler.baseFilename}"
    if isinstance(handler, logging.StreamHandler):
        for name in "stdout", "stderr":
            if handler.stream in (getattr(sys, name), getattr(sys, f"__{name}__")):
                return name
    return f"{type(handler).__module__}.{type(handler).__qualname__}"
