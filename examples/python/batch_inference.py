"""Batch inference: ordinary calls prepare the batches, and one actor holds the model.

python batch_inference.py [HOST:PORT]

For a model on a GPU, make the actor by `pool.options(resources={"gpu": 1}).actor(...)`.
"""

import collections
import sys
from concurrent.futures import Future
from typing import Any

import numpy

import towline

CLASSES = 10
FEATURES = 256
BATCHES = 20
BATCH_ROWS = 500
BATCHES_AHEAD = 4


def load_weights() -> Any:
    return numpy.random.default_rng(0).normal(size=(CLASSES, FEATURES))


def prepare(number: int) -> Any:
    """Stands for reading and decoding a file. Row n is a noisy copy of class n % CLASSES."""
    noise = numpy.random.default_rng(number + 1).normal(size=(BATCH_ROWS, FEATURES))
    return load_weights()[numpy.arange(BATCH_ROWS) % CLASSES] + noise


class Model:
    def __init__(self) -> None:
        print("loading the model")  # Once, however many batches follow.
        self.weights = load_weights()
        self.rows = 0

    def predict(self, batch: Any) -> Any:
        self.rows += len(batch)
        return (batch @ self.weights.T).argmax(axis=1)

    def rows_seen(self) -> int:
        return self.rows


address = sys.argv[1] if len(sys.argv) > 1 else None
with towline.Executor(address=address) as pool:
    model = pool.actor(Model)
    counts: collections.Counter[int] = collections.Counter()
    pending: collections.deque[Future[Any]] = collections.deque()
    for number in range(BATCHES):
        # A batch goes from the call that prepares it to the actor, and not through this process.
        pending.append(model.predict(pool.options(fetch=False).submit(prepare, number)))
        if len(pending) > BATCHES_AHEAD:  # So that few batches wait for a slow model.
            counts.update(pending.popleft().result().tolist())
    for labels in pending:
        counts.update(labels.result().tolist())
    print(f"{model.rows_seen().result()} rows:", *(counts[label] for label in range(CLASSES)))
