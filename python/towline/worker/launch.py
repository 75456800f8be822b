"""A process that is one worker, as a supervisor or an embedded Executor starts it.

Its supervisor drains it with the signal DRAIN, and with STOP ends it at once, which leaves its
tasks to other workers. SIGTERM, SIGHUP and SIGINT drain it too, but come from somebody else. The
host of an embedded Executor passes SIGINT on to its calls instead.
"""

from __future__ import annotations

import gc
import importlib
import json
import os
import resource
import signal
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

from towline._base import processes

if TYPE_CHECKING:
    from towline.executor.host import Host
    from towline.worker.worker import Worker

DRAIN = signal.SIGRTMIN
STOP = signal.SIGUSR2

# Exit statuses that a handler is unlikely to choose. With any other, the process has died.
LEFT = 180  # It was drained.
MISCONFIGURED = 181  # It could not import its modules or make its instances.
REFUSED = 182  # By the coordinator.

# Less than the 30 s after which Kubernetes and Slurm follow SIGTERM with SIGKILL.
SIGNAL_GRACE_SECONDS = 25.0

# A host makes many tuples and few cycles, so it seldom looks for garbage.
_HOST_GC_THRESHOLD = 100_000

# Not an argument, which other users could read the token from.
_SETTINGS_VARIABLE = "TOWLINE_WORKER_SETTINGS"


def start(settings: Mapping[str, Any], env: Mapping[str, str] | None = None) -> processes.Child:
    """Starts a worker.

    Args:
        settings: `endpoint` and `options` hold arguments of Worker. Then either `modules` names
            what to import, or `pickle` asks for a Host, with `captures` and `embedded`.
        env: Variables to add.
    """
    return processes.Child.python(
        __name__,
        [settings["options"]["name"]],
        {**(env or {}), _SETTINGS_VARIABLE: json.dumps(settings)},
        start_new_session=not settings.get("embedded"),
    )


def configure_logging(quiet: bool = False) -> None:
    import logging

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("towline: %(message)s"))
    log = logging.getLogger("towline")
    log.addHandler(handler)
    log.setLevel(logging.ERROR if quiet else logging.INFO)
    log.propagate = False


def _import(module: str) -> None:
    if module.endswith(".py") or os.sep in module:
        folder, file = os.path.split(os.path.abspath(module))
        sys.path.insert(0, folder)
        module = file.removesuffix(".py")
    importlib.import_module(module)


def _make_host(settings: Mapping[str, Any]) -> Host:
    gc.set_threshold(_HOST_GC_THRESHOLD)
    processes.reuse_large_blocks()
    # A slot has up to two processes, of nine pipes each, and a machine can have hundreds of CPUs.
    files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE,
        (min(max(files, 256 + 20 * settings["options"]["slots"]), most), most),
    )

    from towline.executor.process import TaskProcess

    # It starts up while gRPC is imported here.
    spare = TaskProcess(settings["captures"]) if settings.get("embedded") else None

    from towline._net.endpoint import Endpoint
    from towline.executor.host import Host
    from towline.worker.options import WorkerOptions

    endpoint = Endpoint.resolve(**settings["endpoint"])
    return Host(endpoint, WorkerOptions(**settings["options"]), settings["captures"], spare)


def _make_worker(settings: Mapping[str, Any]) -> Worker:
    from towline.worker.worker import Worker

    processes.print_whole_lines()
    for module in settings["modules"]:
        _import(module)
    return Worker(**settings["endpoint"], **settings["options"], replaceable=True)


def _complain(name: str, error: BaseException) -> None:
    import traceback

    from towline.errors import TowlineError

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


def _serve(settings: Mapping[str, Any], on_interrupt: list[Callable[[], None]]) -> int:
    name = settings["options"]["name"]
    configure_logging(quiet=bool(settings.get("embedded")))
    try:
        worker = _make_host(settings) if settings.get("pickle") else _make_worker(settings)
    except (Exception, SystemExit) as error:
        _complain(name, error)
        return MISCONFIGURED

    from towline.errors import TowlineError

    grace = settings["options"].get("drain_grace")
    grace = SIGNAL_GRACE_SECONDS if grace is None else grace
    signal.signal(DRAIN, lambda *_: worker.drain(grace))
    signal.signal(STOP, lambda *_: worker.drain(0))
    signal.signal(signal.SIGTERM, lambda *_: worker.drain_for_signal(grace))
    if settings.get("embedded"):
        on_interrupt.append(cast("Host", worker).interrupt)
    else:
        on_interrupt.append(lambda: worker.drain_for_signal(grace))
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
            signal.signal(signal.SIGHUP, lambda *_: worker.drain_for_signal(grace))
    try:
        worker.run()
    except TowlineError as error:
        _complain(name, error)
        return REFUSED
    return 1 if getattr(worker, "stuck", False) else LEFT


def main(_: list[str]) -> None:
    processes.hold_lifeline()
    settings = json.loads(os.environ.pop(_SETTINGS_VARIABLE))
    on_interrupt: list[Callable[[], None]] = []
    processes.handle_interrupts(lambda *_: [call() for call in on_interrupt])
    status = _serve(settings, on_interrupt)
    if settings.get("pickle"):
        os._exit(status)  # It has run nobody's code, and tidying up gRPC takes a while.
    sys.exit(status)
