"""Learns what the user's modules hold after their import, from a process that only imports them.

The caller itself cannot tell: it may have imported and changed them before it imported Towline. The
process runs on the caller's machine, so a path or a host name comes out as it did in the caller.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import subprocess
import sys
from typing import Any

from towline import _processes
from towline.executor import child, fingerprints, places
from towline.executor.fingerprints import Fingerprint, Markers

# By the place of each module and other holder, the fingerprints of its members.
Testimony = dict[str, dict[str, Fingerprint]]

# How long the process has for the `atexit` functions of the modules.
_EXIT_PATIENCE_SECONDS = 3.0


def ask(imports: list[str]) -> Testimony:
    """It covers every module of the user's that those bring, but none whose import fails."""
    reading, writing = os.pipe()
    with open(reading, "rb") as answer:
        with open(writing, "wb"), open(os.memfd_create("question"), "w+b") as question:
            pickle.dump((sys.argv, imports), question)
            question.seek(0)
            process = _processes.Child.python(
                __name__,
                [str(question.fileno()), str(writing)],
                {},
                pass_fds=(question.fileno(), writing),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        with contextlib.closing(process):
            try:
                testimony: Testimony = pickle.load(answer)
            except (EOFError, pickle.UnpicklingError):  # An import has killed it.
                return {}
            process.wait(_EXIT_PATIENCE_SECONDS)
            return testimony


def main(arguments: list[str]) -> None:
    _processes.hold_lifeline()
    child.is_witness = True
    with open(int(arguments[0]), "rb") as question, open(int(arguments[1]), "wb") as answer:
        os.set_inheritable(answer.fileno(), False)
        sys.argv[:], imports = pickle.load(question)
        for name in imports:
            with contextlib.suppress(Exception, SystemExit):
                importlib.import_module(name)
        modules = sorted(filter(places.is_own, list(sys.modules)))
        markers: Markers = {}
        for module in modules:
            for name, value in places.members(sys.modules[module]).items():
                if fingerprints.is_marker(value):
                    fingerprints.add_marker(value, f"{module}:{name}", markers)
        testimony: Testimony = {}
        for module in modules:
            _describe([sys.modules[module]], module, markers, testimony)
        pickle.dump(testimony, answer)


def _describe(holders: list[Any], path: str, markers: Markers, testimony: Testimony) -> None:
    """Adds the members of the last of `holders`, which is at `path` and within the others."""
    marks = testimony[path] = {}
    for name, value in places.members(holders[-1]).items():
        place = f"{path}:{name}"
        mark = marks[name] = fingerprints.fingerprint(value, place, markers)
        if fingerprints.has_places(value, place, mark) and id(value) not in map(id, holders):
            _describe([*holders, value], place, markers, testimony)
