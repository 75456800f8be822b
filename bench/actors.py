#!/usr/bin/python3
"""Measures the actors of one system of systems.py, and prints one JSON object.

actor_call_us   the median of 3,000 calls that add to a counter, each made and awaited alone
"""

import statistics
import sys
import time

from isolation import measure_one
from systems import WITH_ACTORS

CALLS = 3000
WARM_UP_CALLS = 500


def measure(name: str, size: float) -> dict[str, float]:
    warm_up, samples = round(WARM_UP_CALLS * size), []
    with WITH_ACTORS[name]() as system:
        assert system.counter is not None
        add = system.counter()
        for count in range(1, 1 + warm_up + round(CALLS * size)):
            start = time.perf_counter()
            total = add(1)
            samples.append(time.perf_counter() - start)
            if total != count:
                sys.exit("the actor has miscounted")
    return {"actor_call_us": 1e6 * statistics.median(samples[warm_up:])}


if __name__ == "__main__":
    measure_one(__doc__, WITH_ACTORS, measure)
