#!/usr/bin/python3
"""Takes the figures of docs/performance.md, and prints them as Markdown. `make bench` runs this.

A part is `python`, `commands`, `arrays`, `stencil`, `batches`, `actors`, `resuming`, `search`, or a
workload of `towline bench --list`. Everything runs in a network namespace that has only loopback.
If a part fails the others still run, and the exit status is 1.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import chart
import report
from isolation import isolate
from report import Figures
from systems import CONTENDERS, WITH_ACTORS, WITH_GRAPHS

ROOT = Path(__file__).absolute().parents[1]
SCRIPTED_PARTS = [
    "python",
    "commands",
    "arrays",
    "stencil",
    "batches",
    "actors",
    "resuming",
    "search",
]
PYTHON_ROUNDS = 3
PART_TIMEOUT_SECONDS = 600


class PartError(Exception):
    pass


def figures_of(*command: str | Path, environment: dict[str, str] | None = None) -> Figures:
    """Runs a program that prints a JSON object, and ends whatever it leaves behind."""
    # Only a locale and Python's own settings pass: a variable of Towline or of a peer could point
    # to another cluster, or change a default.
    kept = {k: v for k, v in os.environ.items() if k.startswith(("PATH", "LANG", "PYTHON"))}
    with subprocess.Popen(
        command,
        env=kept | (environment or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as process:
        try:
            output, errors = process.communicate(timeout=PART_TIMEOUT_SECONDS)
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            os.killpg(process.pid, signal.SIGINT)  # It has a folder to remove.
            process.communicate(timeout=PART_TIMEOUT_SECONDS)
            raise
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode != 0:
        raise PartError(f"status {process.returncode}: {errors[-4000:].strip()}")
    figures: Figures = json.loads(output.splitlines()[-1])
    return figures


@contextlib.contextmanager
def postgres(parent: str) -> Iterator[str]:
    """Yields the URL of a new server with PostgreSQL's default settings, which sync each commit."""
    command = [sys.executable, str(ROOT / "tests/e2e/postgres.py"), parent]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        if not (url := server.stdout.readline().strip()):
            raise PartError("PostgreSQL did not start")
        yield url


def part_names(towline: str) -> list[str]:
    listed = subprocess.check_output([towline, "bench", "--list"], text=True)
    workloads = [line.split()[0] for line in listed.splitlines()]
    return [*SCRIPTED_PARTS, *workloads]


class Parts:
    def __init__(self, flags: argparse.Namespace, towline: str) -> None:
        self._flags = flags
        self._towline = towline
        self._common = ["--data", flags.data, *(["--quick"] if flags.quick else [])]

    def measure(self, name: str) -> Figures:
        chosen = self._flags.systems
        if name == "python":
            return self._in_turns("executors.py", chosen, PYTHON_ROUNDS)
        chosen = [*chosen, "durable"] if "towline" in chosen else chosen
        if name in ("arrays", "stencil"):
            return self._in_turns(f"{name}.py", [x for x in WITH_GRAPHS if x in chosen], rounds=1)
        if name == "batches":
            return self._in_turns("batches.py", ["towline", "durable", "queue"], PYTHON_ROUNDS)
        if name == "actors":
            systems = [system for system in WITH_ACTORS if system in chosen]
            return self._in_turns("actors.py", systems, PYTHON_ROUNDS)
        if name == "resuming":
            return self._in_turns("resuming.py", ["plain", "group"], PYTHON_ROUNDS)
        if name == "search":
            return self._in_turns("search.py", ["towline", "loky"], PYTHON_ROUNDS)
        if name == "commands":
            script = ROOT / "bench/commands.py"
            return self._run(sys.executable, script, self._towline)
        workload = [self._towline, "bench", "--json", "--only", name]
        if name != "postgres":
            return self._run(*workload)
        with postgres(self._flags.data) as url:
            return self._run(*workload, "--postgres", url)

    def _run(self, *command: str | Path) -> Figures:
        if not self._flags.quick:
            os.sync()  # What came before must not be written during this one's commits.
        environment = {"TOWLINE_BINARY": self._towline, "PYTHONPATH": str(ROOT / "python")}
        return figures_of(*command, *self._common, environment=environment)

    def _in_turns(self, script: str, systems: list[str], rounds: int) -> Figures:
        # Only one system is up at a time, since the idle processes of some take much CPU time.
        samples: dict[str, list[float | str]] = {}
        for _ in range(1 if self._flags.quick else rounds):
            for system in systems:
                figures = self._run(self._flags.python, ROOT / "bench" / script, system)
                for key, value in figures.items():
                    samples.setdefault(key, []).append(value)
        return {
            key: values[0] if isinstance(values[0], str) else statistics.median(map(float, values))
            for key, values in samples.items()
        }


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="what to run (all)")
    add("--towline", default=ROOT / "bazel-bin/cli/towline", help="the program to measure")
    add("--python", default=sys.executable, help="the interpreter that has the peers")
    add(
        "--systems",
        type=lambda text: text.split(","),
        default=list(CONTENDERS),
        help=f"those of `python`, `arrays`, `stencil` and `actors` ({','.join(CONTENDERS)})",
    )
    add("--data", default="/var/tmp", help="a folder on the disk to measure (/var/tmp)")
    add("--quick", action="store_true", help="a hundredth of the work: a check, not a measurement")
    add("--chart", type=Path, metavar="FILE", help="draw the peers, if all were measured, as SVG")
    add(
        "--figures",
        type=Path,
        metavar="FILE",
        help="keep the figures in this JSON file, and print its earlier ones with the new",
    )
    return parser


def measure_all(flags: argparse.Namespace, names: list[str], figures: Figures) -> bool:
    """Adds to `figures`, and returns whether every part succeeded."""
    succeeded = True
    with tempfile.TemporaryDirectory() as folder:
        # A copy, so that a build meanwhile does not change what is measured.
        parts = Parts(flags, shutil.copy(flags.towline, f"{folder}/towline"))
        for name in names:
            print(f"{name:<16}", end="", file=sys.stderr, flush=True)
            start = time.monotonic()
            try:
                figures |= parts.measure(name)
                print(f"{time.monotonic() - start:4.0f} s", file=sys.stderr)
            except (PartError, OSError, subprocess.TimeoutExpired) as error:
                print(f"failed: {error}", file=sys.stderr)
                succeeded = False
            if flags.figures:
                flags.figures.write_text(json.dumps(figures, indent=1))
    return succeeded


def main() -> int:
    parser = make_parser()
    flags = parser.parse_intermixed_args()
    if not os.access(flags.towline, os.X_OK):
        parser.error(f"there is no program {flags.towline}: run `make`, or give --towline")
    names = part_names(os.path.abspath(flags.towline))
    for given, known in (flags.parts, names), (flags.systems, list(CONTENDERS)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"`{unknown[0]}` is not one of {', '.join(known)}")
    figures: Figures = {}
    if flags.figures and flags.figures.exists():
        try:
            figures = dict(json.loads(flags.figures.read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            parser.error(f"{flags.figures} does not have the figures of an earlier run: {error}")
    isolate()

    succeeded = measure_all(flags, flags.parts or names, figures)
    print(report.markdown(figures))
    if flags.chart and not flags.quick and chart.can_draw(figures):
        flags.chart.write_text(chart.svg(figures))
        print(f"The chart is in {flags.chart}.", file=sys.stderr)
    return 0 if succeeded else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
