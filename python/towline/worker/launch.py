"""A process that is one worker, as a supervisor starts it.

Its supervisor drains it with the signal DRAIN, and with STOP ends it at once, which leaves its
tasks to other workers. SIGTERM, SIGHUP and SIGINT drain it too, but come from somebody else.
"""

from __future__ import annotations

import importlib
import json
import os
import signal
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from towline._base import processes

if TYPE_CHECKING:
    from towline.worker.worker import Worker

DRAIN = signal.SIGRTMIN
STOP = signal.SIGUSR2

# Exit statuses that a handler is unlikely to choose. With any other, the process has died.
LEFT = 180  # It was drained.
MISCONFIGURED = 181  # It could not import its modules or make its instances.
REFUSED = 182  # By the coordinator.

# Less than the 30 s after which Kubernetes and Slurm follow SIGTERM with SIGKILL.
SIGNAL_GRACE_SECONDS = 25.0

# Not an argument, which other users could read the token from.
_SETTINGS_VARIABLE = "TOWLINE_WORKER_SETTINGS"


def start(settings: Mapping[str, Any], env: Mapping[str, str]) -> processes.Child:
    """`settings` has `modules` to import, and Worker's arguments as `endpoint` and `options`."""
    inherited = processes.without_secrets(processes.python_environment())
    return processes.Child(
        [*processes.python_command(__name__), settings["options"]["name"]],
        env={**inherited, **env, _SETTINGS_VARIABLE: json.dumps(settings)},
        start_new_session=True,
    )


def configure_logging() -> None:
    import logging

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
    configure_logging()
    try:
        worker = _make_worker(settings)
    except (Exception, SystemExit) as error:
        _complain(name, error)
        return MISCONFIGURED

    from towline.errors import TowlineError

    grace = settings["options"].get("drain_grace")
    grace = SIGNAL_GRACE_SECONDS if grace is None else grace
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


def main(_: list[str]) -> None:
    processes.hold_lifeline()
    settings = json.loads(os.environ.pop(_SETTINGS_VARIABLE))
    on_interrupt: list[Callable[[], None]] = []
    processes.handle_interrupts(lambda *_: [call() for call in on_interrupt])
    sys.exit(_serve(settings, on_interrupt))
