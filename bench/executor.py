#!/usr/bin/python3
"""Measures towline.Executor, and prints one line of JSON.

Python is at both ends, there are two slots, every task and result is synced to disk, and every
result is checked. The function returns its argument. Rates are medians of `--repeats` runs.

    startup_s            from `import towline`, with nothing running, to the first result
    rtt_p50_us           one call, submitted and awaited alone
    tasks_per_s          `map` over 3,000 items of 16 bytes, each a task of its own
    long_tasks_per_s     the same over 200,000 items
    submit_per_s         `submit` for each of 3,000 items, and then all the results
    chunked_per_s        200,000 items as lists of 1,000, each list a task
    chunksize_per_s      the same items with chunksize=1000
    mib_per_s            100 items of 1 MiB

The disk is that of $TMPDIR.
"""

import argparse
import importlib
import json
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

SLOTS = 2
FEW = 3_000
MANY = 200_000
CHUNK = 1_000
ROUND_TRIPS = 300
LARGE_ITEMS = 100


def identity(value: T) -> T:
    return value


def time_once(run: Callable[[Sequence[T]], list[T]], items: Sequence[T]) -> float:
    began = time.perf_counter()
    results = run(items)
    took = time.perf_counter() - began
    if results != list(items):
        raise SystemExit("the results are not the items")
    return took


def measure(repeats: int, scale: float) -> dict[str, object]:
    def rate(run: Callable[[Sequence[T]], list[T]], items: Sequence[T], units: int) -> int:
        return round(units / statistics.median(time_once(run, items) for _ in range(repeats)))

    began = time.perf_counter()
    with importlib.import_module("towline").Executor(SLOTS) as pool:

        def mapped(items: Sequence[T]) -> list[T]:
            return list(pool.map(identity, items))

        def in_chunks(items: Sequence[T]) -> list[T]:
            return list(pool.map(identity, items, chunksize=CHUNK))

        def submitted(items: Sequence[T]) -> list[T]:
            futures = [pool.submit(identity, item) for item in items]
            return [future.result() for future in futures]

        time_once(submitted, [bytes(16)])
        startup = time.perf_counter() - began

        many = [number.to_bytes(16) for number in range(round(MANY * scale))]
        few = many[: round(FEW * scale)]
        lists = [many[start : start + CHUNK] for start in range(0, len(many), CHUNK)]
        large = [os.urandom(1 << 20) for _ in range(round(LARGE_ITEMS * scale))]
        # The second process starts when there is work for it.
        list(pool.map(time.sleep, [0.2] * SLOTS))
        time_once(mapped, few[:200])
        trips = [time_once(submitted, [item]) for item in many[: round(ROUND_TRIPS * scale)]]
        return {
            "system": "towline",
            "startup_s": round(startup, 3),
            "rtt_p50_us": round(1e6 * statistics.median(trips)),
            "tasks_per_s": rate(mapped, few, len(few)),
            "long_tasks_per_s": rate(mapped, many, len(many)),
            "submit_per_s": rate(submitted, few, len(few)),
            "chunked_per_s": rate(mapped, lists, len(many)),
            "chunksize_per_s": rate(in_chunks, many, len(many)),
            "mib_per_s": rate(mapped, large, len(large)),
        }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--repeats", type=int, default=3, help="runs of each workload (3)")
    parser.add_argument("--quick", action="store_true", help="a fiftieth of each workload")
    flags = parser.parse_args()
    if flags.repeats < 1:
        parser.error("--repeats must be at least 1")
    print(json.dumps(measure(flags.repeats, 0.02 if flags.quick else 1.0)))


if __name__ == "__main__":
    main()
