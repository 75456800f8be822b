"""The steps of `Context.setup`, which prepare a new process."""

from __future__ import annotations

import io
import os
import pickle
import sys

from towline.executor.pickling import receiver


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
