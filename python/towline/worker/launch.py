"""A process that is one worker, as `towline supervise` starts it.

Its supervisor drains it with the signal DRAIN, and with STOP ends it at once, which leaves its
tasks to other workers. SIGTERM, SIGHUP and SIGINT drain it too, but come from somebody else.
"""

from __future__ import annotations

import argparse
import importlib
import json
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from towline._base import processes
from towline.errors import TowlineError
from towline.worker import gpus

if TYPE_CHECKING:
    from towline.worker.worker import Worker

# The descriptor of a file, shared with the other processes: the flags and the endpoint, in JSON.
_SETTINGS = 3

DRAIN = signal.SIGRTMIN
STOP = signal.SIGUSR2

# Exit statuses: those of `towline` plus 180, which a handler is unlikely to choose.
LEFT = 180  # It was drained.
MISCONFIGURED = 182  # It could not import its modules or make its instances.
REFUSED = 183  # By the coordinator.

# Less than the 30 s after which Kubernetes and Slurm follow SIGTERM with SIGKILL.
SIGNAL_GRACE_SECONDS = 25.0

# The sizes of libraries' thread pools. Those of the second kind go by OpenMP's if they are unset.
_OPENMP_THREADS = "OMP_NUM_THREADS"
_OWN_THREADS = "NUMBA_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"
_DERIVED_THREADS = (
    "BLIS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
)


def options_of(flags: argparse.Namespace, number: int) -> dict[str, Any]:
    """The arguments of Worker for the process that has the number."""
    count = flags.processes
    share = {key: (units + count - 1 - number) // count for key, units in flags.resource}
    return {
        "name": f"{flags.name}-{number}" if count > 1 else flags.name,
        "slots": flags.slots,
        "labels": dict(flags.label),
        "resources": {key: units for key, units in share.items() if units},
        "drain_grace": flags.grace,
        "adoption_grace": flags.adoption_grace,
    }


def _share_cores(count: int) -> None:
    """Keeps `count` processes from each starting a thread for every core."""
    derived = () if _OPENMP_THREADS in os.environ else _DERIVED_THREADS
    threads = max(1, processes.usable_cpus() // count)
    for name in _OPENMP_THREADS, *_OWN_THREADS, *derived:
        os.environ.setdefault(name, str(threads))


def _configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("towline: %(message)s"))
    log = logging.getLogger("towline")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False


def _import(module: str) -> None:
    if module.endswith(".py") or os.sep in module:
        folder, file = os.path.split(os.path.abspath(module))
        sys.path.insert(0, folder)
        module = file.removesuffix(".py")
    importlib.import_module(module)


def _make_worker(flags: argparse.Namespace, number: int) -> Worker:
    # Libraries read their variables once, so these come before every import.
    _share_cores(flags.processes)
    share = gpus.Gpus(*flags.handler_gpus).deal(number, flags.processes)

    from towline.worker.worker import Worker

    processes.print_whole_lines()
    for module in flags.modules:
        _import(module)
    return Worker(**flags.endpoint, **options_of(flags, number), replaceable=True, gpus=share)


def _complain(name: str, error: BaseException) -> None:
    frames = traceback.extract_tb(error.__traceback__)
    ours = (
        os.path.dirname(os.path.dirname(__file__)),
        os.path.dirname(importlib.__file__),
        "<frozen",
    )
    if isinstance(error, SyntaxError) or not all(f.filename.startswith(ours) for f in frames):
        traceback.print_exception(error)
    kind = "" if isinstance(error, TowlineError) else f"{type(error).__name__}: "
    print(f"towline: worker {name}: {kind}{error}", file=sys.stderr)


def _serve(flags: argparse.Namespace, on_interrupt: list[Callable[[], None]]) -> int:
    number = int(os.environ["TOWLINE_PROCESS"])
    name = options_of(flags, number)["name"]
    _configure_logging()
    try:
        worker = _make_worker(flags, number)
    except (Exception, SystemExit) as error:
        _complain(name, error)
        return MISCONFIGURED

    grace = SIGNAL_GRACE_SECONDS if flags.grace is None else flags.grace
    signal.signal(DRAIN, lambda *_: worker.drain(grace))
    signal.signal(STOP, lambda *_: worker.drain(0))
    signal.signal(signal.SIGTERM, lambda *_: worker.drain_for_signal(grace))
    on_interrupt.append(lambda: worker.drain_for_signal(grace))
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: worker.drain_for_signal(grace))
    try:
        worker.run()
    except TowlineError as error:
        _complain(name, error)
        return REFUSED
    return 1 if worker.stuck else LEFT


def main(_arguments: list[str]) -> None:
    flags = argparse.Namespace(**json.loads(os.pread(_SETTINGS, os.fstat(_SETTINGS).st_size, 0)))
    os.close(_SETTINGS)
    on_interrupt: list[Callable[[], None]] = []
    processes.handle_interrupts(lambda *_: [call() for call in on_interrupt])
    sys.exit(_serve(flags, on_interrupt))
