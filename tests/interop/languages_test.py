"""Every language's client against every language's worker. `make test-interop` runs it."""

from fixture import lines
from peers import COMMANDS, ROOT, PeerTest

RESULTS = 10_000
RESULT_BYTES = 1024
FAILING_INDEX = 5_000

EXAMPLES = {
    "Go": "examples/go/{}/main.go",
    "Node.js": "examples/node/{}.js",
}


class Languages(PeerTest):
    def check_pair(self, client, worker):
        """The results are over 4 MiB together, which a default channel refuses in one message."""
        texts = [f"line {number} ".ljust(RESULT_BYTES, "x") for number in range(RESULTS)]
        inputs = [*texts[:FAILING_INDEX], "", *texts[FAILING_INDEX:]]
        process = self.peer(client, "client", stdin=lines(inputs))
        peer = self.peer(worker, "worker")
        self.until(lambda: process.poll() is not None or peer.poll() is not None, process)
        self.assertIsNone(peer.poll(), peer.err)
        self.finish(process, status=1, says=f"the first worker is in {worker}\n")
        self.assertRegex(process.err, rf"task {FAILING_INDEX} failed: .*there is nothing to shout")
        self.assertEqual(process.err.count(" failed: "), 1)
        self.assertTrue(process.out == lines(texts).upper(), "the outputs differ")

    def check_worker(self, language):
        worker = self.peer(language, "worker")
        shout = ["map", "--handler", "shout"]
        self.assertEqual(self.towline(*shout, stdin="before\n").out, "BEFORE\n")
        self.restart()
        self.assertEqual(self.towline(*shout, stdin="after\n").out, "AFTER\n")
        [name] = [name for name, each in self.workers().items() if each["state"] == "active"]
        self.towline("drain", name)
        self.finish(worker)

    def check_refusal(self, language):
        for part in "client", "worker":
            process = self.peer(language, part, env={"TOWLINE_TOKEN": "wrong"})
            self.finish(process, status=1, says="token")

    def test_the_examples_are_under_80_lines(self):
        for path in EXAMPLES.values():
            for part in "client", "worker":
                self.assertLess((ROOT / path.format(part)).read_text().count("\n"), 80, path)


def add(name, check, *languages):
    slugs = [each.lower().replace("c++", "cpp").removesuffix(".js") for each in languages]
    setattr(Languages, f"test_{name.format(*slugs)}", lambda self: check(self, *languages))


for first in COMMANDS:
    for second in COMMANDS:
        add("{}_client_with_{}_worker", Languages.check_pair, first, second)
for example in EXAMPLES:
    add("{}_worker_survives_a_restart_and_drains", Languages.check_worker, example)
    add("{}_names_a_wrong_token", Languages.check_refusal, example)
