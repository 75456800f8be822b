"""Values that a call could tell apart have different identities, and equal ones have the same."""

import argparse
import array
import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import operator
import os
import pathlib
import pickle
import random
import re
import sys
import tempfile
import tracemalloc
import unittest
import weakref

import numpy
import pandas

from towline.executor.identity import Identity, Unidentifiable, title_of
from towline.executor.identity.identifier import Identifier


@dataclasses.dataclass(frozen=True)
class Pair:
    left: object
    right: object


class Node:
    def __init__(self, label):
        self.label = label
        self.next = []

    def visit(self):
        return self.label


class Color(enum.Flag):
    RED = 1
    BLUE = 2


class Tags(set):
    pass


class Handle:
    def __init__(self, identity):
        self.identity = identity


Point = collections.namedtuple("Point", "x y")
FIRST, SECOND = object(), object()
handle = None


def use_handle():
    return handle


def stand_in(value):
    if isinstance(value.identity, str):
        raise Unidentifiable(value.identity)
    return value.identity


class IdentityTest(unittest.TestCase):
    def setUp(self):
        self.identifier = Identifier(stand_in, (Handle,), [])

    def digest(self, value):
        return self.identifier.value(value).digest

    def keys(self, items):
        return [getattr(key, "digest", key) for key in self.identifier.items(items)]

    def assert_all_differ(self, *values):
        for keys in [*map(self.digest, values)], self.keys([*values]):
            first = {}
            for index, key in enumerate(keys):
                self.assertIsInstance(key, bytes)
                self.assertLessEqual(len(key), 200)
                other = first.setdefault(key, index)
                self.assertEqual(other, index, (values[other], values[index]))

    def assert_all_agree(self, *values):
        self.assertEqual(len({*map(self.digest, values)}), 1, values)
        self.assertEqual(len({*self.keys([*values])}), 1, values)


# Few, and easily confused, so that near misses are common.
ATOMS = [0, 1, -1, 2**70, 0.0, -0.0, 1.0, True, False, None, "", "1", "flat", b"", b"1", 1j]
ATOMS += ["tuple", "x" * 300, b"x" * 300]
BUILDERS = {
    "tuple": tuple,
    "list": list,
    "deque": collections.deque,
    "pair": lambda items: Pair(tuple(items[:1]), tuple(items[1:])),
}


def draw(rng, depth, hashable=False):
    """Returns a plan for a value. Two plans are equal only if their values are."""
    if depth == 0 or rng.random() < 0.3:
        return "atom", rng.randrange(len(ATOMS))
    kinds = ["tuple", "pair", "frozenset"] + ([] if hashable else ["list", "deque", "set", "dict"])
    kind, size = rng.choice(kinds), rng.choice([0, 1, 1, 2, 2, 3, 33, 65] if depth == 1 else [1, 2])
    if kind in BUILDERS:
        return kind, tuple(draw(rng, depth - 1, hashable) for _ in range(size))
    keys = [draw(rng, depth - 1, True) for _ in range(size)]
    keys = list({build(key, rng, {}): key for key in keys}.values())  # 1 and 1.0 are one key.
    if kind == "dict":
        return kind, tuple((key, draw(rng, depth - 1)) for key in keys)
    return kind, frozenset(keys)


def build(plan, rng, made):
    """Shares objects, interns strings and fills sets at random."""
    if plan in made and rng.random() < 0.5:
        return made[plan]
    kind, parts = plan
    if kind == "atom":
        value = pickle.loads(pickle.dumps(ATOMS[parts]))
        value = sys.intern(value) if type(value) is str and rng.random() < 0.5 else value
    elif kind == "dict":
        value = {build(key, rng, made): build(item, rng, made) for key, item in parts}
    elif kind in BUILDERS:
        value = BUILDERS[kind]([build(part, rng, made) for part in parts])
    else:
        members = [build(part, rng, made) for part in sorted(parts, key=repr)]
        rng.shuffle(members)
        value = set(members) if kind == "set" else frozenset(members)
    made[plan] = value
    return value


def unfold(edges, start, depth):
    """What a walk of that depth sees in a graph of (label, targets)."""
    label, targets = edges[start]
    return label, tuple(unfold(edges, target, depth - 1) for target in targets) if depth else ()


def graph_of(edges):
    nodes = [Node(label) for label, _ in edges]
    for node, (_, targets) in zip(nodes, edges, strict=True):
        node.next += [nodes[target] for target in targets]
    return nodes


class PropertyTest(IdentityTest):
    def test_different_values_never_collide_and_equal_ones_agree(self):
        rng = random.Random(17)
        plans = list({draw(rng, rng.randrange(1, 5)): None for _ in range(4000)})
        self.assertGreater(len(plans), 2000)
        one, other = ([build(plan, rng, {}) for plan in plans] for _ in range(2))
        self.assert_all_differ(*one)
        self.assertEqual([*map(self.digest, one)], [*map(self.digest, other)])
        self.assertEqual(self.keys(one), self.keys(other[::-1])[::-1])

    def test_graphs_with_one_identity_look_alike_from_inside(self):
        rng, seen = random.Random(17), {}
        for _ in range(600):
            size = rng.randrange(1, 5)
            edges = [
                (rng.randrange(2), [rng.randrange(size) for _ in range(rng.randrange(3))])
                for _ in range(size)
            ]
            keys = self.keys(graph_of(edges))
            self.assertEqual(keys, self.keys(graph_of(edges)[::-1])[::-1])
            for start, key in enumerate(keys):
                view = unfold(edges, start, 6)
                self.assertEqual(seen.setdefault(key, view), view, edges)
        self.assertGreater(len(seen), 300)


class PlainTest(IdentityTest):
    def test_what_a_call_can_tell_apart_differs(self):
        noon = datetime.datetime(2020, 1, 1, 12)
        self.assert_all_differ(
            *(1, 1.0, True, "1", b"1", bytearray(b"1"), memoryview(b"1"), array.array("b", b"1")),
            *(numpy.int64(1), numpy.int32(1), numpy.uint64(1), numpy.float64(1), numpy.str_("1")),
            *(decimal.Decimal(1), decimal.Decimal("1.0"), fractions.Fraction(1), 0.0, -0.0),
            *([1, 2], (1, 2), {1, 2}, frozenset({1, 2}), Tags({1, 2}), Point(1, 2), range(1, 3)),
            *({"a": 1, "b": 2}, {"b": 2, "a": 1}, collections.OrderedDict(a=1, b=2)),
            *(collections.defaultdict(int), collections.defaultdict(list), {}, ..., None),
            *(argparse.Namespace(a=1), argparse.Namespace(a=2), argparse.Namespace(b=1)),
            *(Color.RED, Color.BLUE, Color.RED | Color.BLUE, Color, FIRST, SECOND),
            *(re.compile("a"), re.compile("a", re.I), pathlib.Path("a"), "a", ValueError("a")),
            *(noon, noon.replace(fold=1), noon.replace(tzinfo=datetime.UTC)),
            *(random.Random(1), random.Random(2), *map(numpy.random.default_rng, (1, 2))),
            *(abs, len, numpy.sin, numpy.cos, str.upper, str.lower, "a".join, "b".join),
            *(operator.itemgetter(0), operator.itemgetter(1), Node(1).visit, Node(2).visit),
            *(functools.partial(pow, 2), functools.partial(pow, 3), functools.partial(pow, exp=2)),
            *(lambda x: x + 1, lambda x: x + 1.0, lambda x: x - 1, lambda x=1: x, lambda x=2: x),
            *(list[int], list[str], int | None, type(None), {1: 2}.keys(), {1: 2}.values()),
        )

    def test_a_generator_counts_by_its_state(self):
        for make in random.Random, numpy.random.default_rng, numpy.random.RandomState:
            used = make(1)
            self.assert_all_agree(used, make(1))
            used.random()
            self.assert_all_differ(used, make(1))

    def test_sharing_does_not_blow_up(self):
        shared = [1]
        for _ in range(100):
            shared = [shared, shared]
        self.assert_all_agree(shared, copy.deepcopy(shared))
        dense = [(label, range(40)) for label in range(40)]
        self.assert_all_agree(graph_of(dense), graph_of(dense))

    def test_a_set_in_a_cycle_has_no_order(self):
        def family():
            parent = Node(0)
            parent.next = {Node(label) for label in range(20)}
            for child in parent.next:
                child.next = parent
            return parent

        self.assert_all_agree(*(family() for _ in range(5)))

    def test_what_cannot_be_read_has_a_reason_and_harms_no_other_item(self):
        class Broken:
            def __reduce__(self):
                raise KeyError("no state")

        deep = []
        for _ in range(5000):
            deep = [deep]
        tangle = graph_of([(label, range(14)) for label in range(14)])
        for node in tangle:
            node.next = set(node.next)
        cases = {
            "`generator` cannot be read": (n for n in range(3)),
            "no state": Broken(),
            "nested too deeply": deep,
            "is like any other": object(),
            "is unreadable": numpy.frompyfunc(abs, 1, 1),
            "refer to each other": tangle,
        }
        good = [Pair(1, [2])]
        for reason, value in cases.items():
            error, after = self.keys([[good, value], good])
            self.assertIsInstance(error, Unidentifiable)
            self.assertIn(reason, str(error))
            self.assertEqual([after], self.keys([good]))
        with self.assertRaisesRegex(Unidentifiable, "no state"):
            self.identifier.value({"key": Broken()})

    def test_a_stand_in_counts_wherever_it_is_and_is_not_kept_alive(self):
        global handle
        one, two = (Identity(bytes([n]) * 32, ("/a",), {"LR": bytes([n])}) for n in (1, 2))
        self.assert_all_agree([Handle(one)], [Handle(one)])
        self.assert_all_differ([Handle(one)], [Handle(two)], [Handle(None)], [one.digest])
        digests = set()
        for identity in one, two:
            handle = Handle(identity)
            found = self.identifier.function(use_handle)
            self.assertEqual((found.paths, found.parts["LR"]), (("/a",), identity.parts["LR"]))
            digests.add(found.digest)
        self.assertEqual(len(digests), 2)
        self.identifier.function(lambda held=handle: held)
        watch, handle = weakref.ref(handle), None
        self.assertIsNone(watch())
        with self.assertRaisesRegex(Unidentifiable, "an actor"):
            self.identifier.value(Pair(1, Handle("an actor")))

    def test_titles(self):
        def odd():
            pass

        self.assertEqual(title_of(odd), "odd")
        self.assertEqual(title_of(functools.partial(Node(1).visit)), "Node.visit")
        self.assertEqual(title_of(operator.itemgetter(1)), "itemgetter")
        self.assertEqual([*map(title_of, (numpy.sin, Node, len))], ["sin", "Node", "len"])
        odd.__qualname__ = "\x1b\ud800x" + "é" * 200
        self.assertEqual(title_of(odd), "??x" + "é" * 98)


class ArrayTest(IdentityTest):
    def test_layout_does_not_count(self):
        for shape in (3, 4), (700, 500), (1, 2, 200_000):
            plain = numpy.arange(numpy.prod(shape), dtype="f8").reshape(shape)
            strided = numpy.repeat(plain, 2, axis=-1)[..., ::2]
            unpickled = pickle.loads(pickle.dumps(plain))
            self.assert_all_agree(plain, numpy.asfortranarray(plain), strided, unpickled)
            strided[..., -1] += 1
            self.assert_all_differ(plain, strided)
        padded = numpy.dtype([("a", "u1"), ("b", "f8")], align=True)
        clean, dirty = numpy.zeros(2, padded), numpy.full(32, 255, "u1").view(padded)
        dirty["a"] = dirty["b"] = 0
        self.assert_all_agree(clean, dirty)

    def test_dtype_shape_and_mask_count(self):
        self.assert_all_differ(
            *(numpy.zeros(4, dtype) for dtype in ("i8", "u8", ">i8", "f8", "M8[s]", "M8[ms]", "O")),
            *(numpy.zeros(shape) for shape in ((), 1, (2, 2), (4, 1), 0, (0, 2))),
            *(numpy.zeros(4, [(name, "f8")]) for name in "ab"),
            *(numpy.array(items, object) for items in ([1], [1.0], ["a"])),
            *(numpy.array([text]) for text in "ab"),
            *(numpy.ma.array([1, 2], mask=mask) for mask in ([0, 1], [1, 0])),
        )

    def test_a_large_array_is_not_copied(self):
        large = numpy.ones((2000, 1000))
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        self.digest([large, large.T, pandas.Series(large.ravel(), copy=False)])
        self.assertLess(tracemalloc.get_traced_memory()[1], large.nbytes / 4)

    def test_a_mapped_file_that_calls_may_fill_is_new_when_it_is_made_anew(self):
        path = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()), "array")

        def digests(time_ns):
            os.utime(path, ns=(time_ns, time_ns))
            return [self.digest(numpy.memmap(path, mode=mode)) for mode in ("r", "r+")]

        path.write_bytes(bytes(8))
        first = digests(1)
        self.assertEqual(digests(1), first)
        self.assertEqual([*map(operator.eq, digests(2), first)], [True, False])
        path.write_bytes(bytes(7) + b"1")
        self.assertEqual([*map(operator.eq, digests(1), first)], [False, False])

    def test_a_frame_counts_by_what_it_shows(self):
        columns = {
            "int": [1, 2],
            "float": [0.5, None],
            "text": ["a", None],
            "more": [3, 4],
            "nullable": pandas.array([1, None], "Int64"),
            "string": pandas.array(["a", None], "string"),
            "category": pandas.Categorical(["a", "b"]),
            "time": pandas.date_range("2020", periods=2, tz="UTC"),
            "interval": pandas.interval_range(0, 2),
        }
        frame, grown = pandas.DataFrame(columns), pandas.DataFrame(index=range(2))
        for name, column in columns.items():
            grown[name] = column
        repr(grown), grown.describe(), grown["time"].dt.year  # These fill caches.
        self.assert_all_agree(frame, grown, pickle.loads(pickle.dumps(frame)))
        noted = frame.copy()
        noted.attrs["unit"] = "m"
        self.assert_all_differ(
            *(frame, noted, frame[::-1], frame.iloc[:, ::-1], frame.rename(columns={"int": "n"})),
            *(frame.set_axis([1, 2]), frame.rename_axis("row"), frame.set_index(["int", "text"])),
            *(frame.astype({"int": dtype}) for dtype in ("int32", "Int64", "category", object)),
            *(frame.assign(**{name: frame[name].array[::-1]}) for name in columns),
            frame.assign(time=frame["time"].dt.tz_convert("Asia/Tokyo")),
            frame.assign(category=frame["category"].cat.as_ordered()),
            frame.assign(nullable=pandas.array([1, 0], "Int64")),
            *(frame["int"], frame["int"].rename("n"), frame[["int"]], frame["int"].to_numpy()),
        )
