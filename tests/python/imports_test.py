"""The package's imports point one way. Those in functions and for type checkers count too."""

import ast
import graphlib
import re
import unittest
from pathlib import Path

import towline

ROOT = Path(towline.__file__).parent

# Folders and top-level modules, lowest first. None imports from a later line.
LAYERS = [
    ["errors", "_formats", "codec"],
    ["_base"],
    ["_net"],
    ["blobs", "options", "results"],
    ["queues"],
    ["_session"],
    ["events", "async_client", "client", "team", "instances", "enqueuer"],
    ["pipeline"],
    ["executor.pickling"],
    ["executor.identity"],
    ["executor", "worker"],
    ["middleware"],
    ["dropins", "joblib"],
    ["__init__"],
]


def read_modules():
    """The source of each module, by its name without `towline.`."""
    sources = {}
    for path in ROOT.rglob("*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        if name.partition(".")[0] != "v1":
            sources[name] = path.read_text()
    return sources


def imports_of(source, modules):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would go unnoticed"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    own = [name.partition(".")[2] for name in names if name.partition(".")[0] == "towline"]
    found = {name if name in modules else name.rpartition(".")[0] or "__init__" for name in own}
    return found & modules.keys()


def layer_of(module):
    assert module, "LAYERS lacks a folder or a top-level module"
    for height, layer in enumerate(LAYERS):
        if module in layer:
            return height
    return layer_of(module.rpartition(".")[0])


class ImportsTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.sources = read_modules()
        cls.graph = {name: imports_of(source, cls.sources) for name, source in cls.sources.items()}

    def modules_with(self, pattern):
        return {name for name, source in self.sources.items() if re.search(pattern, source)}

    def test_there_is_no_circle(self):
        self.assertIn("executor.pool", self.graph["executor.lives"])  # In a function.
        graphlib.TopologicalSorter(self.graph).prepare()

    def test_nothing_imports_from_a_higher_layer(self):
        pairs = [(name, other) for name, others in self.graph.items() for other in others]
        self.assertEqual([(a, b) for a, b in pairs if layer_of(a) < layer_of(b)], [])

    def test_the_session_and_its_lock_are_private_to_their_folder(self):
        users = self.modules_with(
            r"(backend|group|tracker)\.(lock|session|connection)\b|_session\.session"
        )
        self.assertEqual({name.partition(".")[0] for name in users}, {"_session"})

    def test_one_module_imports_grpc_and_only_its_public_part(self):
        self.assertEqual(self.modules_with(r"(import|from) grpc\b"), {"_net.channel"})
        self.assertEqual(self.modules_with(r"\bgrpc\._|cygrpc"), {"_net.relay"})  # Only by name.
