"""A sweep that survives `kill -9`. Kill it at any moment and start it again: only the rest runs.

python resumed_sweep.py [HOST:PORT]

The results are kept in the folder .towline, or on that coordinator. Widen the grid, and only the
new trials run. Change `train` or STEPS, and all run again.
"""

import itertools
import random
import sys

import towline

STEPS = 300_000
RATES = [0.1, 0.01, 0.001, 0.0001]
MOMENTA = [0.0, 0.5, 0.9]


def train(rate: float, momentum: float) -> float:
    """Learns the slope of a noisy line by gradient descent, and returns the mean squared error."""
    print(f"training with rate {rate} and momentum {momentum}")
    dice = random.Random(0)
    slope = velocity = error = 0.0
    for _ in range(STEPS):
        x = dice.uniform(-1, 1)
        residual = slope * x - (3 * x + dice.gauss(0, 0.5))
        velocity = momentum * velocity - rate * residual * x
        slope += velocity
        error += residual**2 / STEPS
    return error


grid = list(itertools.product(RATES, MOMENTA))
address = sys.argv[1] if len(sys.argv) > 1 else None
with towline.Executor(address=address, group="sweep") as pool:
    trials = {point: pool.submit(train, *point) for point in grid}
    for point, trial in trials.items():
        print(f"error at {point}: {trial.result():.4f}", flush=True)
    print("best:", min(grid, key=lambda point: trials[point].result()))
