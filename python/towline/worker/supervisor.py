"""`python -m towline.worker`: checks the flags, and becomes `towline supervise`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
from typing import Any

from towline._base import processes
from towline._base.binary import find_binary
from towline._net.endpoint import Endpoint, EndpointOptions
from towline.errors import TowlineError
from towline.executor import wire
from towline.worker import gpus, launch
from towline.worker.flags import make_parser, parse_flags
from towline.worker.options import WorkerOptions, default_name


def _time_flag(name: str, seconds: float | None) -> list[str]:
    """`towline` takes no time of zero."""
    return [] if seconds is None else [f"--{name}={max(seconds, 1e-9):.9f}"]


def _endpoint_flags(flags: argparse.Namespace) -> dict[str, Any]:
    names = "address", *EndpointOptions.__annotations__
    return {name: getattr(flags, name) for name in names if name != "token"}


def _host_arguments(flags: argparse.Namespace, name: str) -> list[str]:
    given = {"name": name, "slots": flags.processes, "gpus": flags.gpus, **_endpoint_flags(flags)}
    return wire.host_arguments(
        *(f"--{key.replace('_', '-')}={value}" for key, value in given.items() if value),
        *(f"--label={key}={value}" for key, value in flags.label),
        *(f"--resource={key}={units}" for key, units in flags.resource),
        *_time_flag("grace", flags.grace),
        *_time_flag("adoption-grace", flags.adoption_grace),
    )


def _choose_gpus(flags: argparse.Namespace) -> gpus.Gpus:
    """Those for handlers, which it also declares as their resource. A host chooses its own."""
    declared = dict(flags.resource).get(gpus.RESOURCE)
    if not flags.modules or (flags.pickle and declared is None):
        return gpus.Gpus()
    chosen = gpus.choose(flags.gpus, declared)
    if flags.pickle:
        print(
            "towline: a handler and an Executor's call can get the same GPU; to keep them apart, "
            "start a worker for each, with different --gpus",
            file=sys.stderr,
            flush=True,
        )
    if chosen.ids and declared is None:
        flags.resource.append((gpus.RESOURCE, len(chosen.ids)))
    return chosen


def main() -> None:
    parser = make_parser()
    flags = parse_flags(parser)
    flags.name = flags.name or default_name()
    try:
        flags.handler_gpus = chosen = _choose_gpus(flags)
        listed = len(chosen.ids) if chosen.listed else 0
        flags.processes = flags.processes or listed or processes.usable_cpus()
        endpoint = Endpoint.resolve(**_endpoint_flags(flags))
        WorkerOptions(**launch.options_of(flags, 0) | {"slots": flags.slots or 1})
        binary = find_binary()
    except (TowlineError, FileNotFoundError) as error:
        parser.error(str(error))

    count = flags.processes if flags.modules else 0
    names = [launch.options_of(flags, number)["name"] for number in range(count)]
    host = []
    if flags.pickle:
        names.append(f"{flags.name}-pickle" if names else flags.name)
        host = [binary, *_host_arguments(flags, names[-1])]
    settings = json.dumps(vars(flags) | {"endpoint": dataclasses.asdict(endpoint)})
    os.execve(
        binary,
        [
            binary,
            "supervise",
            *(f"--name={name}" for name in names),
            *_time_flag("grace", flags.grace),
            "--",
            *processes.python_command(launch.__name__),
            ";",
            *host,
        ],
        processes.python_environment() | {"TOWLINE_SETTINGS": settings},
    )
