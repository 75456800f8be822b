"""Three processes learn which arm of a slot machine pays best:

    towline run --size 3 --role 0=collector --role 1=learner --role 2=evaluator -- python bandit.py

The collector plays and emits what happened. The learner improves the weights by policy gradient,
and emits them. The evaluator finishes the team once they are good enough. With `--size 1` and no
roles, one process does all three.
"""

import math
import random
from collections.abc import Iterator

from towline.middleware import Context, Node

# Only the machine knows how often each arm pays.
PAYOUTS = [0.2, 0.5, 0.8, 0.3]
ARMS = range(len(PAYOUTS))


def policy(context: Context) -> list[float]:
    """The probability of playing each arm."""
    odds = [math.exp(weight) for weight in context["weights"]]
    return [each / sum(odds) for each in odds]


def collect(context: Context) -> None:
    arms = random.choices(ARMS, policy(context), k=64)
    chain.emit("batch", [(arm, random.random() < PAYOUTS[arm]) for arm in arms])


def share(context: Context) -> Iterator[None]:
    yield  # The rest runs after the later middlewares, and so sees what was learnt.
    chain.emit("weights", context["weights"], only_remote=True)


def learn(context: Context) -> None:
    batch = chain.wait_for("batch")  # None once the team is finished.
    chances = policy(context)
    for played, paid in batch.payload if batch else []:
        for arm in ARMS:
            context["weights"][arm] += (0.02 if paid else -0.02) * ((arm == played) - chances[arm])


def evaluate(context: Context) -> None:
    chances = policy(context)
    payout = sum(chances[arm] * PAYOUTS[arm] for arm in ARMS)
    if context.total_step == 0:
        print(f"at first: {payout:.2f} a game")
    if payout > 0.75:
        print(f"learnt: arm {chances.index(max(chances))}")
        chain.finish()


random.seed(1)
with Node.join() as node:
    chain = node.chain
    chain.start({"weights": [0.0 for _ in ARMS]}, keep=["weights"])
    chain.on("weights", lambda event: chain.context.update(weights=event.payload))
    if chain.has_role("evaluator"):
        chain.use(evaluate)
    if chain.has_role("collector"):
        chain.use(collect)
    if chain.has_role("learner"):
        chain.use(share)
        chain.use(learn)
    chain.use(lambda _: chain.barrier())
    chain.run(1000)
