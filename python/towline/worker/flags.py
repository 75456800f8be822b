"""The flags of `python -m towline.worker`."""

from __future__ import annotations

import argparse
import os
import re

_MAX_PROCESSES = 4096

_UNITS = {"ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400, "": 1}


def _duration(text: str) -> float:
    part = r"(\d+(?:\.\d+)?)(ms|s|m|h|d|$)"
    if not re.fullmatch(f"(?:{part})+", text):
        raise argparse.ArgumentTypeError(f"expected a time such as 90, 30s or 1m30s, not {text!r}")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(part, text))


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def _label(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return name, value


def _resource(text: str) -> tuple[str, int]:
    name, units = _label(text)
    return name, _count(units)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m towline.worker",
        description="Runs the handlers of Python modules, or the functions of remote Executors. "
        "SIGTERM or Ctrl-C drains it, and a second signal stops it at once.",
        epilog="Example: python -m towline.worker my_module --processes 8",
    )
    add = parser.add_argument
    add("modules", nargs="*", metavar="MODULE", help="a module or .py file with handlers")
    add(
        "--pickle",
        action="store_true",
        help="serve Executors: any client can then run anything as this user",
    )
    add(
        "--processes",
        type=_count,
        metavar="N",
        help="how many (the usable CPUs, or one for each of --gpus)",
    )
    add(
        "--slots",
        type=_count,
        metavar="N",
        help="handlers at once in each (1, or 64 if all are async)",
    )
    add("--name", help="the processes are NAME-0, NAME-1 and so on, or NAME if alone (HOST-PID)")
    add(
        "--label",
        type=_label,
        action="append",
        default=[],
        metavar="LABEL=VALUE",
        help="what tasks can require; repeatable",
    )
    add(
        "--resource",
        type=_resource,
        action="append",
        default=[],
        metavar="NAME=N",
        help="units for tasks to hold, in all; repeatable",
    )
    add("--gpus", metavar="LIST", help="GPUs for tasks, as in 0,1 ($CUDA_VISIBLE_DEVICES)")
    add(
        "--grace",
        type=_duration,
        metavar="TIME",
        help="how long a drain lets tasks finish (signal: 25s, else no limit)",
    )
    add(
        "--adoption-grace",
        type=_duration,
        default=10.0,
        metavar="TIME",
        help="how long its tasks stay its own when it is cut off (10s)",
    )
    add("--address", help="the coordinator ($TOWLINE_ADDRESS, or 127.0.0.1:7420)")
    add("--namespace", help="($TOWLINE_NAMESPACE, or default)")
    add("--token-file", metavar="PATH", help="($TOWLINE_TOKEN_FILE, or the one that `serve` made)")
    add("--join", metavar="PATH", help="address, trust and token in one file ($TOWLINE_JOIN)")
    add("--tls-ca", metavar="PATH", help="use TLS, trusting this or `system` ($TOWLINE_TLS_CA)")
    add("--tls-name", metavar="NAME", help="if not the coordinator's host ($TOWLINE_TLS_NAME)")
    add("--tls-cert", metavar="PATH", help="a client certificate ($TOWLINE_TLS_CERT)")
    add("--tls-key", metavar="PATH", help="its key ($TOWLINE_TLS_KEY)")
    return parser


def parse_flags(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Exits with the usage if they are wrong."""
    flags = parser.parse_intermixed_args()
    if not flags.modules and not flags.pickle:
        parser.error("name a module with handlers, or give --pickle")
    if flags.slots and not flags.modules:
        parser.error(
            "--slots is for handlers; --processes says how many calls --pickle runs at once"
        )
    if flags.gpus is not None and flags.modules and flags.pickle:
        parser.error(
            "handlers and --pickle would both hand out the same --gpus; start a worker for each, "
            "with different lists"
        )
    if (flags.processes or 0) > _MAX_PROCESSES:
        parser.error(f"--processes is at most {_MAX_PROCESSES}")
    for module in flags.modules:
        if module.endswith(".py") and not os.path.isfile(module):
            parser.error(f"there is no file {module}")
    return flags
