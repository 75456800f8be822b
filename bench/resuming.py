#!/usr/bin/python3
"""Measures an embedded Executor with a `group`, or a plain one, and prints one JSON object.

Each figure is one `map` on a new Executor that has started: it has answered one other call. Every
result is checked.

    trivial_s   100,000 calls that return their argument
    resumed_s   the same calls again, in the same group: none of them runs
    short_s     4,000 calls that compute for 1 ms
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from isolation import measure_one
from systems import SLOTS

import towline


def same(number: int) -> int:
    return number


def same_after_1_ms(number: int) -> int:
    end = time.thread_time() + 1e-3
    while time.thread_time() < end:
        pass
    return number


def seconds_for(function: Callable[[int], int], count: int, is_grouped: bool) -> float:
    data = Path.home() / function.__name__
    settings: dict[str, Any] = {"group": "bench", "data": data} if is_grouped else {}
    with towline.Executor(SLOTS, **settings) as pool:
        pool.submit(abs, time.time_ns()).result()
        start = time.perf_counter()
        results = list(pool.map(function, range(count)))
        seconds = time.perf_counter() - start
    if results != list(range(count)):
        sys.exit("the results are not the items")
    return seconds


def measure(name: str, size: float) -> dict[str, float]:
    is_grouped, many = name == "group", round(100_000 * size)
    figures = {"trivial_s": seconds_for(same, many, is_grouped)}
    if is_grouped:
        figures["resumed_s"] = seconds_for(same, many, is_grouped)
    return figures | {"short_s": seconds_for(same_after_1_ms, round(4000 * size), is_grouped)}


if __name__ == "__main__":
    measure_one(__doc__, ["plain", "group"], measure)
