"""Finds the local code that `py_modules` names, and archives it for remote workers."""

from __future__ import annotations

import importlib.util
import io
import os
import sys
import types
from collections.abc import Iterable, Iterator
from typing import cast

ModuleLike = types.ModuleType | str | os.PathLike[str]

MAX_ARCHIVE_BYTES = 256 * 1024 * 1024


def locate(modules: ModuleLike | Iterable[ModuleLike]) -> list[str]:
    """Returns the files and folders of the top-level modules and packages that hold `modules`."""
    alone = isinstance(modules, types.ModuleType | str | os.PathLike)
    listed = cast(Iterable[ModuleLike], [modules] if alone else modules)
    return list(dict.fromkeys(os.path.abspath(p) for module in listed for p in _paths(module)))


def _paths(module: ModuleLike) -> list[str]:
    if isinstance(module, types.ModuleType):
        name = module.__name__
    else:
        name = os.fspath(module)
        if isinstance(module, os.PathLike) or os.sep in name or name.endswith(".py"):
            if not os.path.exists(name):
                raise FileNotFoundError(f"py_modules names {name}, which does not exist")
            return [name]
    top = name.partition(".")[0]
    if top == "__main__":  # What tasks need of it travels with them.
        return []
    spec = getattr(sys.modules.get(top), "__spec__", None) or importlib.util.find_spec(top)
    if spec and spec.submodule_search_locations:
        return list(spec.submodule_search_locations)
    if spec and spec.origin and os.path.isfile(spec.origin):
        return [spec.origin]
    raise ModuleNotFoundError(f"py_modules names `{name}`, but no file has that module", name=name)


def archive(paths: Iterable[str]) -> bytes:
    """Returns a zip file with each of `paths` at its top."""
    import zipfile

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as zipped:
        for path in paths:
            for file in _files(path):
                if buffer.tell() + os.path.getsize(file) > MAX_ARCHIVE_BYTES:
                    raise ValueError(
                        f"with {file}, py_modules is over the limit of {MAX_ARCHIVE_BYTES} bytes; "
                        "send data with Executor.put"
                    )
                zipped.write(file, os.path.relpath(file, os.path.dirname(path)))
    return buffer.getvalue()


def _files(path: str, outer: frozenset[str] = frozenset()) -> Iterator[str]:
    """Follows links, unless they lead in a circle, and leaves out caches and hidden files."""
    if os.path.isfile(path):
        yield path
    elif os.path.isdir(path) and (real := os.path.realpath(path)) not in outer:
        for name in sorted(os.listdir(path)):
            if name != "__pycache__" and not name.startswith("."):
                yield from _files(os.path.join(path, name), outer | {real})
