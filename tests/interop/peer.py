"""The Python side of the tests across languages. peer.cc has the same parts, and explains them."""

import sys

import towline
from towline import middleware


def shout(text: str) -> str:
    if not text:
        raise ValueError("there is nothing to shout")
    return text.upper()


def scale(context):
    factor = context.read("factor", float)
    yield
    context["weights"] = [weight * factor for weight in context.read("weights", list[float])]
    context.keep("weights")
    del context["factor"]
    context["by"] = "Python"


def worker():
    with towline.Client() as client:
        client.publish("shout.ready", "Python")
    towline.Worker(shout, middleware.serve("scale", scale)).run()


def client():
    with towline.Client() as client:
        with client.subscribe("shout.ready", returns=str, from_start=True) as greetings:
            print("the first worker is in", next(greetings).value, file=sys.stderr)
        results = client.map("shout", sys.stdin.read().splitlines(), returns=str)
    for index, result in enumerate(results):
        if result.failure:
            print(f"task {index} failed: {result.failure.message}", file=sys.stderr)
        else:
            print(result.value)
    return any(result.failure for result in results)


def node():
    def hear(event):
        step, half, odd, language = event.read(tuple[int, float, bool, str])
        heard.append(f"{step} {half:g} {'odd' if odd else 'even'} {language}, ")

    def greet(context):
        step = context.total_step
        chain.emit("greeting", (step, step / 2, step % 2 == 1, "Python"), only_remote=True)

    def keep_in_step(context):
        chain.barrier()
        if chain.has_role("finisher") and context.total_step == 2:
            chain.finish()
        chain.barrier()

    heard = []
    with middleware.Node.join() as node:
        chain = node.chain
        chain.on("greeting", hear)
        chain.start({"weights": [1, 0.5], "factor": 2})
        chain.use(greet)
        chain.use(middleware.remote(node.client, "scale"))
        chain.use(keep_in_step)
        chain.run(100)

    assert "factor" not in chain.context
    first, second = chain.context.read("weights", list[float])
    print(f"{''.join(heard)}weights {first:g} {second:g} by {chain.context.read('by', str)}")


if __name__ == "__main__":
    sys.exit({"client": client, "worker": worker, "node": node}[sys.argv[1]]())
