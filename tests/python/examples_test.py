"""The examples of resuming, of graphs with pandas and of actors."""

import collections
import random
import re
import sys

from support import PACKAGE_PATH, PythonTest

EXAMPLES = PACKAGE_PATH.parent / "examples/python"


class ExamplesTest(PythonTest):
    def example(self, name, *arguments):
        return self.spawn([sys.executable, EXAMPLES / name, *arguments])

    def test_a_sweep_is_killed_and_resumed(self):
        first = self.example("resumed_sweep.py")
        self.until(lambda: first.out.count("error at") >= 3, first)
        first.destroy()
        second = self.finish(self.example("resumed_sweep.py")).out
        for rate, momentum, error in re.findall(r"error at \((\S+), (\S+)\): (\S+)\n", first.out):
            self.assertNotIn(f"training with rate {rate} and momentum {momentum}\n", second)
            self.assertIn(f"error at ({rate}, {momentum}): {error}\n", second)
        self.assertEqual(second.count("error at"), 12)
        self.assertIn("best: (0.01, 0.5)", second)
        self.assertNotIn("training", self.finish(self.example("resumed_sweep.py")).out)

    def test_stages_with_pandas(self):
        dice, revenue = random.Random(0), collections.Counter()
        for name in "abc":
            lines = ["shop,customer,price,quantity", "s0,c0,,1"]
            for _ in range(20_000):
                shop, customer = f"s{dice.randrange(9)}", f"c{dice.randrange(50)}"
                price, quantity = dice.randrange(1000), dice.randrange(9)
                lines.append(f"{shop},{customer},{price},{quantity}")
                revenue[shop, customer] += price * quantity
            (self.home / name).write_text("\n".join(lines))
        best = {shop: (customer, total) for (shop, customer), total in revenue.most_common()[::-1]}
        self.assertEqual(
            self.finish(self.example("pandas_stages.py", *"abc")).out.split(),
            ["shop,customer,revenue"]
            + [f"{shop},{customer},{total}.00" for shop, (customer, total) in sorted(best.items())],
        )

    def test_batch_inference_with_an_actor(self):
        printed = self.finish(self.example("batch_inference.py")).out
        self.assertEqual(printed, "loading the model\n10000 rows:" + " 1000" * 10 + "\n")
