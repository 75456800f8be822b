"""Finds the best number of neighbours for a classifier, on this machine or on a cluster.

python sweep.py [HOST:PORT]
"""

import math
import random
import sys
from concurrent.futures import as_completed

import towline

Sample = tuple[tuple[float, float], bool]


def make_samples(count: int, seed: int) -> list[Sample]:
    """Points that are labelled by whether they lie in a circle, one in five of them wrongly."""
    dice = random.Random(seed)
    points = [(dice.uniform(-1, 1), dice.uniform(-1, 1)) for _ in range(count)]
    return [(point, (math.hypot(*point) < 0.8) != (dice.random() < 0.2)) for point in points]


def accuracy(neighbours: int, training: list[Sample], held_out: list[Sample]) -> float:
    right = 0
    for point, label in held_out:
        nearest = sorted(training, key=lambda sample: math.dist(sample[0], point))[:neighbours]
        right += label == (2 * sum(vote for _, vote in nearest) > neighbours)
    return right / len(held_out)


address = sys.argv[1] if len(sys.argv) > 1 else None
with towline.Executor(address=address, retries=1, timeout=600) as pool:
    # Each worker gets the data once, however many trials it runs.
    data = pool.put(make_samples(600, seed=1)), pool.put(make_samples(200, seed=2))
    trials = {
        pool.submit(accuracy, neighbours, *data): neighbours for neighbours in (1, 5, 25, 599)
    }
    for trial in as_completed(trials):
        print(f"{trials[trial]:3} neighbours: {trial.result():.0%}")
    print("best:", trials[max(trials, key=lambda trial: trial.result())])
