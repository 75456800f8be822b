"""`python -m towline.worker`: checks the flags, and becomes `towline supervise`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
from typing import Any

from towline._base import processes
from towline._base.binary import find_binary
from towline._net.endpoint import Endpoint, EndpointOptions
from towline.errors import TowlineError
from towline.executor import wire
from towline.worker import launch
from towline.worker.flags import make_parser, parse_flags
from towline.worker.options import WorkerOptions, default_name


def _time_flag(name: str, seconds: float | None) -> list[str]:
    """`towline` takes no time of zero."""
    return [] if seconds is None else [f"--{name}={max(seconds, 1e-9):.9f}"]


def _endpoint_flags(flags: argparse.Namespace) -> dict[str, Any]:
    names = "address", *EndpointOptions.__annotations__
    return {name: getattr(flags, name) for name in names if name != "token"}


def _host_arguments(flags: argparse.Namespace, name: str) -> list[str]:
    given = {"name": name, "slots": flags.processes, **_endpoint_flags(flags)}
    return wire.host_arguments(
        *(f"--{key.replace('_', '-')}={value}" for key, value in given.items() if value),
        *(f"--label={key}={value}" for key, value in flags.label),
        *(f"--resource={key}={units}" for key, units in flags.resource),
        *_time_flag("grace", flags.grace),
        *_time_flag("adoption-grace", flags.adoption_grace),
    )


def main() -> None:
    parser = make_parser()
    flags = parse_flags(parser)
    flags.processes = flags.processes or processes.usable_cpus()
    flags.name = flags.name or default_name()
    try:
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
