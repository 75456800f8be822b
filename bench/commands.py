#!/usr/bin/python3
"""Measures `towline map` beside xargs and GNU parallel: runs of /bin/true, two at a time.

The three take turns, so that a change in the machine's load meets them alike. Towline's group is
resumable, so each of its results is on the disk before it is printed. This prints one JSON object.
"""

import argparse
import ctypes
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ITEMS = 1000
ROUNDS = 3
START_UPS_PER_ROUND = 5
PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(argv: list[str], items: int, folder: Path) -> tuple[Cost, str]:
    """Runs a program on a list of numbers, and returns its cost and its output."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    lines = "".join(f"{number}\n" for number in range(items))
    cpu_before, start = children_cpu_seconds(), time.perf_counter()
    done = subprocess.run(
        argv, input=lines, capture_output=True, text=True, env=environment, check=False
    )
    seconds = time.perf_counter() - start
    if done.returncode != 0:
        sys.exit(f"{argv[0]} ended with status {done.returncode}: {done.stderr}")
    try:
        while True:
            os.wait()
    except ChildProcessError:
        return Cost(seconds, children_cpu_seconds() - cpu_before), done.stdout


def run_towline(towline: str, items: int, folder: Path) -> Cost:
    data = ["--data", tempfile.mkdtemp(dir=folder)]
    cost, _ = run([towline, "map", "-j2", *data, "--group", "g", "/bin/true"], items, folder)
    _, status = run([towline, "status", *data, "g", "--json"], 0, folder)
    if json.loads(status)["succeeded"] != items:
        sys.exit(f"the group does not have all its results: {status}")
    return cost


def median(costs: list[Cost]) -> Cost:
    return Cost(
        statistics.median(cost.seconds for cost in costs),
        statistics.median(cost.cpu_seconds for cost in costs),
    )


def measure(towline: str, items: int, rounds: int, folder: Path) -> dict[str, Cost]:
    peers = {"xargs": ["xargs", "-P2", "-n1", "/bin/true"]}
    if shutil.which("parallel"):
        peers["parallel"] = ["parallel", "-j2", "/bin/true"]
    else:
        print("GNU parallel is not installed, and is left out.", file=sys.stderr)
    costs: dict[str, list[Cost]] = {name: [] for name in ["towline", "one_item", *peers]}
    for _ in range(rounds):
        costs["towline"].append(run_towline(towline, items, folder))
        for name, argv in peers.items():
            costs[name].append(run(argv, items, folder)[0])
        for _ in range(START_UPS_PER_ROUND):
            costs["one_item"].append(run([towline, "map", "/bin/true"], 1, folder)[0])
    return {name: median(each) for name, each in costs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("towline", help="the program to measure")
    parser.add_argument("--quick", action="store_true", help="a hundredth of the runs, once")
    parser.add_argument("--data", default="/var/tmp", help="a folder on the disk to measure")
    arguments = parser.parse_args()
    items, rounds = (ITEMS // 100, 1) if arguments.quick else (ITEMS, ROUNDS)

    # A process that nobody waits for becomes ours, so that its CPU time counts too.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with tempfile.TemporaryDirectory(dir=arguments.data) as folder:
        costs = measure(arguments.towline, items, rounds, Path(folder))

    figures = {"one_command_ms": 1e3 * costs.pop("one_item").seconds}
    for name, cost in costs.items():
        figures[f"{name}_runs_per_s"] = items / cost.seconds
        figures[f"{name}_cpu_us_per_run"] = 1e6 * cost.cpu_seconds / items
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
