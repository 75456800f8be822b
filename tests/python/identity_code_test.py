"""What changes a function's identity from one run of a script to the next, and what does not."""

import importlib.util
import itertools
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import unittest
from pathlib import Path

import towline
from towline.executor.identity import what_changed

# Ends each script. It reports on what the script has listed in `CASES`.
REPORT = """
def report():
    import json
    from towline.executor.identity import Unidentifiable
    from towline.executor.identity.identifier import Identifier

    identifier, found = Identifier(lambda _: None, (), globals().get("OWN", ())), {}
    for name, case in CASES.items():
        try:
            digest, paths, parts = identifier.function(case, globals().get("VERSION"))[:3]
            assert identifier.function(case, globals().get("VERSION")).digest == digest
            found[name] = digest.hex(), paths, {key: part.hex() for key, part in parts.items()}
        except Unidentifiable as error:
            found[name] = str(error)
    print(json.dumps(found))

report()
"""

PROJECT = {
    "main.py": '''
        import contextlib, dataclasses, enum, functools, logging, random, threading, time, typing
        from pathlib import Path
        from random import gauss

        import helpers, package.inner
        from helpers import score

        HERE = Path(__file__).resolve().parent
        TABLE = HERE / "table.csv"
        LR = 0.1
        WORDS = {"ant", "bee", "cat", "dog", "eel"}
        LIMIT = 3
        started = time.time()
        log, lock = logging.getLogger("package"), threading.Lock()
        T = typing.TypeVar("T")

        def twice(function):
            @functools.wraps(function)
            def wrapper(*args):
                return 2 * function(*args)
            return wrapper

        def even(n):
            return n == 0 or odd(n - 1)

        def odd(n):
            return n != 0 and even(n - 1)

        @functools.cache
        def cached(n):
            return n + 10

        @twice
        def decorated(n):
            """Adds."""
            return n + 20

        @contextlib.contextmanager
        def managed():
            yield 30

        @functools.singledispatch
        def dispatched(value):
            return 0

        @dispatched.register
        def _(value: int):
            return 40

        class Mode(enum.Enum):
            FAST = 50

        class Base(typing.Generic[T]):
            """A base."""

            @property
            def size(self):
                return 60

        @dataclasses.dataclass
        class Model(Base[int]):
            depth: int = 70
            tags: typing.Optional["set"] = dataclasses.field(default_factory=set)

            def fit(self):
                return super().size

        class Row(typing.NamedTuple):
            width: int = 80

        def trial(x):
            """Tries."""
            with lock:
                log.info("at %s", time.time() + random.random() + gauss(0, 1))
            try:
                return score(x) * LR if x in WORDS or x in {"fox", "gnu", "hen"} else even(x)
            except KeyError:
                class Local:
                    pass

        def lazy(x):
            import late
            return late.used(x)

        def lazy_from(x):
            from late import other
            return other(x)

        def read():
            return TABLE.read_text() + (Path(__file__).parent / "notes.txt").read_text()

        def tool():
            """Looks up the weather."""

        def make(offset):
            return lambda x: x + offset and HERE

        CASES = {
            "trial": trial,
            "attribute": lambda: helpers.unrelated(),
            "any attribute": lambda name: getattr(helpers, name),
            "package": lambda: package.inner.deep(),
            "cached": cached,
            "decorated": decorated,
            "managed": lambda: managed(),
            "dispatched": dispatched,
            "enum": lambda: Mode.FAST,
            "method": Model(tags=WORDS).fit,
            "class": Model,
            "row": lambda: Row(),
            "lazy": lazy,
            "lazy from": lazy_from,
            "read": read,
            "query": lambda frame: frame.query("a < @LIMIT"),
            "tools": lambda chat: chat(tools=[tool]),
            "closure": make(90),
            "partial": functools.partial(max, 100),
        }
        ''',
    "helpers.py": """
        import sqlite3

        SCALE = 2
        db = sqlite3.connect(":memory:", timeout=5)

        def score(x):
            return db and x * SCALE

        def unrelated():
            return 110
        """,
    "late.py": """
        from package.inner import deep

        BIAS = 120
        raise SystemExit("the caller has imported it")

        def used(x):
            return x + BIAS

        def other(x):
            return deep() + 130
        """,
    "package/__init__.py": "",
    "package/inner.py": """
        def deep():
            from .deeper import DEPTH
            return DEPTH
        """,
    "package/deeper.py": "DEPTH = 140",
    "table.csv": "1",
    "notes.txt": "2",
}


class ScriptTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.seeds = itertools.count(1)

    def run_project(self, files, *edits, script="main.py", ending=REPORT):
        """Each run has another checkout and hash seed. `edits` are pairs of old and new text."""
        seed = str(next(self.seeds))
        files = {name: textwrap.dedent(text) for name, text in files.items()}
        for old, new in edits:
            self.assertIn(old, "".join(files.values()))
            files = {name: text.replace(old, new) for name, text in files.items()}
        files[script] = files.pop("main.py") + ending
        for name, text in files.items():
            (self.folder / seed / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / seed / name).write_text(text)
        path = str(Path(towline.__file__).parents[1])
        done = subprocess.run(
            [sys.executable, "-B", script],
            cwd=self.folder / seed,
            env=os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": path},
            capture_output=True,
            text=True,
            timeout=100,
        )
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        return json.loads(done.stdout or "null")

    def changes(self, before, after):
        """What has changed in each case whose digest has."""
        self.assertEqual([f for f in (*before.values(), *after.values()) if type(f) is str], [])
        return {
            name: what_changed(before[name][2], after[name][2])
            for name in before
            if before[name][0] != after[name][0]
        }


class EditTest(ScriptTest):
    def test_places_comments_docstrings_and_unused_code_change_nothing(self):
        before = self.run_project(PROJECT)
        after = self.run_project(
            PROJECT,
            ("\ndef ", "\n\n# A comment.\ndef "),
            ("    return ", "    \\\n return "),
            ("import sqlite3", '"""Helps."""\nimport sqlite3'),
            ('"""Tries."""', ""),
            ("Adds.", "Adds more."),
            ("A base.", "The base."),
            ("def even(n):", 'def even(n):\n    """Is new."""'),
            ("def unrelated():", 'def unrelated():\n    """Is new."""'),
            ("LR = 0.1", "LR = 1 / 10\nUNUSED = 5"),
            ("BIAS = 120", "BIAS = (\n120)\ndef unused(): pass"),
            ('"ant", "bee"', '"bee", "ant"'),
            script="renamed.py",
        )
        self.assertEqual(self.changes(before, after), {})
        watched = {name: found[1] for name, found in after.items() if found[1]}
        paths = [f"{self.folder}/2/./{name}" for name in ("notes.txt", "table.csv")]
        self.assertEqual(watched, {"read": paths})

    def test_an_edit_changes_what_reaches_it_and_is_named(self):
        def each(name, *cases):
            return {case: [name] for case in cases}

        before = self.run_project(PROJECT)
        edits = {
            ("LR = 0.1", "LR = 0.2"): each("LR", "trial"),
            ('"gnu"', '"yak"'): each("trial", "trial"),
            ("except KeyError", "except OSError"): each("trial", "trial"),
            ("n != 0", "n > 0"): each("odd", "trial"),
            ("SCALE = 2", "SCALE = 2.0"): each("helpers.SCALE", "trial", "any attribute"),
            ("timeout=5", "timeout=6"): {
                case: ["helpers", "helpers.db"] for case in ("trial", "any attribute")
            },
            ("110", "111"): each("helpers.unrelated", "attribute", "any attribute"),
            ("n + 10", "n + 11"): each("cached", "cached"),
            ("n + 20", "n + 21"): each("decorated", "decorated"),
            ("2 * function", "3 * function"): each("decorated", "decorated"),
            ("yield 30", "yield 31"): each("managed", "managed"),
            ("return 40", "return 41"): each("_", "dispatched"),
            ("FAST = 50", "FAST = 51"): each("Mode", "enum"),
            ("return 60", "return 61"): each("Base", "method", "class"),
            ("= 70", "= 71"): each("Model", "method", "class"),
            ("= 80", "= 81"): each("Row", "row"),
            ("make(90)", "make(91)"): {"closure": []},
            ("x + offset", "x - offset"): each("<lambda>", "closure"),
            ("max, 100", "max, 101"): {"partial": []},
            ("BIAS = 120", "BIAS = 121"): each("late.BIAS", "lazy"),
            ("+ 130", "+ 131"): each("late.other", "lazy from"),
            ("= 140", "= 141"): each("package.deeper.DEPTH", "package", "lazy from"),
            ("LIMIT = 3", "LIMIT = 4"): each("LIMIT", "query"),
            ("the weather", "the time"): {"tools": []},
        }
        for edit, expected in edits.items():
            with self.subTest(edit):
                self.assertEqual(self.changes(before, self.run_project(PROJECT, edit)), expected)

    def test_a_version_replaces_code_and_globals_but_not_bound_data(self):
        first, second = (("LIMIT = 3", f"LIMIT = 3\nVERSION = '{n}'") for n in (1, 2))
        before = self.run_project(PROJECT, first)
        self.assertEqual(len({found[0] for found in before.values()}), len(before))
        code = [("LR = 0.1", "LR = 1"), ('"gnu"', '"yak"'), ("n + ", "n - "), ("60", "61")]
        data = [("make(90)", "make(91)"), ("tags=WORDS", "tags=None"), ("100", "101")]
        after = self.run_project(PROJECT, first, *code, *data, ("trial(x)", "trial(x=1)"))
        self.assertEqual({*self.changes(before, after)}, {"closure", "method", "partial", "trial"})
        changes = self.changes(before, self.run_project(PROJECT, first, *code))
        self.assertEqual(changes, {})
        changes = self.changes(before, self.run_project(PROJECT, second))
        self.assertEqual(changes, {name: ["version"] for name in before})

    def test_a_module_counts_as_a_worker_would_import_it(self):
        files = {
            "main.py": """
                import sys, settings
                settings.RATE = 5
                if False: import late

                def lazy():
                    import late
                    return late.SIZE

                CASES = {"eager": lambda: settings.RATE + settings.LOADED, "lazy": lazy}
                """,
            "settings.py": "import random\nRATE = 1\nLOADED = open('a').read()\nrandom.seed(7)",
            "late.py": "SIZE = 3",
            "a": "first",
        }
        before = self.run_project(files)
        for edit, expected in {
            ("if False", "if True"): {},
            ("RATE = 1", "RATE = 2"): {"eager": ["settings.RATE"]},
            ("first", "second"): {"eager": ["settings.LOADED"]},
            ("seed(7)", "seed(8)"): {"eager": ["settings"], "lazy": ["settings"]},
        }.items():
            self.assertEqual(self.changes(before, self.run_project(files, edit)), expected)

    def test_what_imports_do_counts_and_the_rest_of_their_modules_does_not(self):
        files = {
            "main.py": "import prepare, plots\nCASES = {'abs': abs}",
            "prepare.py": """
                import random, settings, deeper
                from more import *

                def seed():
                    random.seed(settings.SEED + OFFSET)

                for _ in range(2):
                    seed()
                """,
            "settings.py": "SEED = 10\nOTHER = 20",
            "more.py": "OFFSET = 30\nUNUSED = 40",
            "deeper.py": "import decimal\ndecimal.DefaultContext.prec = 50",
            "plots.py": "import enum\nCOLORS = dict(a=60)\nclass Style(enum.Enum): WIDE = 70",
        }
        before = self.run_project(files)
        for edit, name in {
            ("10", "11"): "settings.SEED",
            ("30", "31"): "more.OFFSET",
            ("50", "51"): "deeper",
            ("SEED + ", "SEED - "): "prepare.seed",
        }.items():
            self.assertEqual(self.changes(before, self.run_project(files, edit)), {"abs": [name]})
        edits = ("20", "21"), ("40", "41"), ("60", "61"), ("70", "71"), (", plots", "")
        self.assertEqual(self.changes(before, self.run_project(files, *edits)), {})

    def test_code_that_is_found_at_run_time_counts(self):
        files = {
            "main.py": """
                import functools, pydoc, pandas, models

                @pandas.api.extensions.register_series_accessor("own")
                class Own:
                    size = 10

                CASES = {
                    "subclass": lambda: models.Base.__subclasses__(),
                    "in code": lambda: pydoc.locate("models.Net"),
                    "in data": functools.partial(print, {"target": "late:Net"}),
                    "neither": lambda: (models.Base, "models.csv"),
                }
                """,
            "models.py": "class Base: pass\nclass Net(Base): depth = 20",
            "late.py": "class Net: depth = 30",
        }
        before = self.run_project(files)
        after = self.run_project(files, ("20", "21"), ("30", "31"))
        changes = {case: names[-1] for case, names in self.changes(before, after).items()}
        expected = {"subclass": "models.Net", "in code": "models.Net", "in data": "late.Net"}
        self.assertEqual(changes, expected)
        after = self.run_project(files, ("10", "11"))
        self.assertEqual(self.changes(before, after), {case: ["Own"] for case in before})

    def test_an_installed_package_counts_by_name_unless_it_is_sent(self):
        files = {
            "main.py": """
                import sys
                sys.path.append("site-packages")
                import library
                OWN = []
                CASES = {"call": lambda: library.f()}
                """,
            "site-packages/library.py": "def f(): return 1",
        }
        edit, own = ("return 1", "return 2"), ("[]", "['site-packages/library.py']")
        self.assertEqual(self.changes(self.run_project(files), self.run_project(files, edit)), {})
        before, after = self.run_project(files, own), self.run_project(files, own, edit)
        self.assertEqual(self.changes(before, after), {"call": ["library.f"]})

    def test_code_that_reads_docstrings_or_names_in_text_depends_on_them(self):
        files = {
            "main.py": """
                import importlib
                rate_a, offset = 1, 2

                class Task:
                    "Be brief."
                    def prompt(self):
                        return self.__doc__

                CASES = {
                    "doc": Task().prompt,
                    "computed": lambda kind: globals()["rate_" + kind],
                    "eval": lambda: eval("offset + 1"),
                    "import": lambda: importlib.import_module("late").SIZE,
                }
                """,
            "late.py": "SIZE = 3",
        }
        before = self.run_project(files)
        self.assertEqual(self.changes(before, self.run_project(files)), {})
        for edit, case, name in (
            (("brief", "long"), "doc", "Task"),
            (("1, 2", "0, 2"), "computed", "rate_a"),
            (("1, 2", "1, 3"), "eval", "offset"),
            (("SIZE = 3", "SIZE = 4"), "import", "late.SIZE"),
        ):
            self.assertEqual(self.changes(before, self.run_project(files, edit))[case], [name])

    def test_what_is_out_of_sight_has_a_reason(self):
        found = self.run_project({
            "main.py": """
                import importlib, sqlite3, sys
                import loader
                db = sqlite3.connect(":memory:")

                def elsewhere():
                    sys.path.append("plugins")
                    import plugin

                CASES = {
                    "the global `db`: a `Connection` cannot be read": lambda: db,
                    "`<lambda>` imports a module": lambda name: importlib.import_module(name),
                    "`elsewhere` imports a module": elsewhere,
                    "`loader` imports a module": loader.load,
                }
                """,
            "loader.py": "import sys\ndef load():\n sys.path.append('plugins')\n import plugin",
        })  # fmt: skip
        for reason, message in found.items():
            self.assertIn(reason, message)


class OneRunTest(ScriptTest):
    def test_no_change_between_two_submits_is_missed(self):
        script = """
            import dataclasses, functools, pathlib, numpy
            import helpers
            from towline.executor.identity.identifier import Identifier

            RATE, table, weights = 1, {"a": [1]}, numpy.zeros(3)

            def make():
                count, seen = 0, []
                def counted(default=[], *, option=1):
                    return count, seen
                def bump():
                    nonlocal count
                    count += 1
                return counted, bump, seen

            counted, bump, seen = make()
            hidden = {}

            def helper(get=hidden.get, items=[], *, option=1):
                return RATE

            @dataclasses.dataclass
            class Model:
                layers = [1]
                def fit(self):
                    return 1

            @functools.singledispatch
            def show(value):
                return 1

            def trial(frame, text):
                frame.query(text), open("input.txt")
                return helper(), table, weights, counted(), Model, show(1), helpers.f(), later, abs

            LIMIT = 1
            identifier, known = Identifier(lambda _: None, (), []), []
            for change in [
                "pass",
                "RATE = 1.0",
                "table['a'].append(2)",
                "weights[1] = 1",
                "bump()",
                "seen.append(1)",
                "hidden[1] = 2",
                "helper.__defaults__[1].append(1)",
                "helper.__kwdefaults__['option'] = 2",
                "helper.note = 1",
                "helper.__code__ = (lambda get, items, *, option: 2).__code__",
                "Model.layers.append(2)",
                "Model.fit = lambda self: 2",
                "Model.fit.__defaults__ = (1,)",
                "show.register(int, abs)",
                "later = None",
                "abs = len",
                "helpers.SCALE = 3",
                "pathlib.Path('input.txt').touch()",
                "LIMIT = 2",
                "del later",
            ]:
                exec(change)
                now = identifier.function(trial)[:2], identifier.value(("a < @LIMIT",))[:2]
                assert now not in known, change
                assert now[0] == identifier.function(trial)[:2], change
                known.append(now)
            """
        helpers = "SCALE = 2\ndef f(): return SCALE"
        self.run_project({"main.py": script, "helpers.py": helpers}, ending="")


def needs(*modules):
    return unittest.skipUnless(all(map(importlib.util.find_spec, modules)), f"needs {modules}")


class LibraryTest(ScriptTest):
    @needs("torch")
    def test_tensors_and_networks_are_stable(self):
        script = """
            import functools, torch
            torch.manual_seed(1)

            class Net(torch.nn.Module):
                def __init__(self):
                    super().__init__()
                    self.layer = torch.nn.Linear(2, 2)
                def forward(self, x):
                    return torch.relu(self.layer(x)) + 1

            ones = torch.ones(2, 3)
            tensors = ones, ones.T, ones.bfloat16(), ones[0, 0], ones[:0], ones[:1, 0], ones > 0
            CASES = {n: functools.partial(print, tensor) for n, tensor in enumerate(tensors)}
            CASES["net"] = Net()
            """
        files = {"main.py": script}
        before = self.run_project(files)
        self.assertEqual(len({found[0] for found in before.values()}), len(before))
        for edit, expected in {
            ("ones(2, 3)", "ones(3, 2).T"): {},
            ("seed(1)", "seed(2)"): {"net": []},
            ("+ 1", "+ 2"): {"net": ["Net"]},
        }.items():
            self.assertEqual(self.changes(before, self.run_project(files, edit)), expected)

    @needs("pydantic", "attrs")
    def test_classes_that_libraries_build_are_stable(self):
        script = """
            import functools, attrs, pydantic

            class Inner(pydantic.BaseModel):
                "For the schema."
                size: int = pydantic.Field(1, gt=0)

                @pydantic.field_validator("size")
                @classmethod
                def check(cls, size):
                    return size + 2

            class Outer(pydantic.BaseModel):
                inner: Inner | None = None
                name: str = "a"

            @attrs.define
            class Config:
                depth: int = attrs.field(default=3, converter=lambda n: n + 4)

            values = {"pydantic": Outer(name="b"), "attrs": Config()}
            CASES = {name: functools.partial(print, value) for name, value in values.items()}
            """
        files = {"main.py": script}
        before = self.run_project(files)
        for edit, expected in {
            ("\nclass", "\n\nclass"): {},
            ("gt=0", "gt=-1"): {"pydantic": ["Inner"]},
            ("+ 2", "+ 3"): {"pydantic": ["Inner"]},
            ("the schema", "a prompt"): {"pydantic": ["Inner"]},
            ('"b"', '"c"'): {"pydantic": []},
            ("n + 4", "4 + n"): {"attrs": ["Config"]},
        }.items():
            self.assertEqual(self.changes(before, self.run_project(files, edit)), expected)

    @needs("sklearn")
    def test_the_objects_of_a_grid_search_are_stable(self):
        script = """
            import argparse, copy, functools, re
            import joblib, numpy, pandas, scipy.sparse, scipy.special, scipy.stats
            from sklearn import base, ensemble, linear_model, model_selection, pipeline
            from sklearn import preprocessing
            from towline.dropins.scikit_learn import without_unused_arguments

            X = pandas.DataFrame(numpy.random.default_rng(1).random((20, 2)), columns=["a", "b"])
            y = numpy.arange(20) % 2

            class Shift(base.TransformerMixin, base.BaseEstimator):
                def fit(self, X, y):
                    return self
                def transform(self, X):
                    return X + 1

            def note(batch):
                items = map(without_unused_arguments, batch.items)
                values[f"fit {len(values)}"] = copy.deepcopy(list(items))

            class Recording(joblib.parallel.ThreadingBackend):
                def apply_async(self, batch, callback=None):
                    note(batch)
                    return super().apply_async(batch, callback)
                if hasattr(joblib.parallel.ThreadingBackend, "submit"):
                    def submit(self, batch, callback=None):
                        note(batch)
                        return super().submit(batch, callback)

            values = {}
            steps = Shift(), preprocessing.StandardScaler(), linear_model.RidgeClassifier()
            folds = model_selection.StratifiedKFold(2, shuffle=True, random_state=3)
            grid = {"ridgeclassifier__alpha": [0.5, 2]}
            search = model_selection.GridSearchCV(pipeline.make_pipeline(*steps), grid, cv=folds)
            with joblib.parallel_backend(Recording(), n_jobs=2):
                base.clone(search).fit(X, y)
            assert len(values) == 4
            values |= {
                "search": search,
                "forest": ensemble.RandomForestClassifier(2, random_state=4).fit(X, y),
                "csr": scipy.sparse.csr_matrix(X.to_numpy()),
                "coo": scipy.sparse.coo_matrix(X.to_numpy()),
                "others": (re.compile("a+"), argparse.Namespace(a={"b", "c"}), numpy.random.rand),
                "ufunc": scipy.special.log1p,
                "other ufunc": numpy.log1p,
                "distribution": scipy.stats.uniform(0, 5),
            }
            CASES = {name: functools.partial(print, value) for name, value in values.items()}
            """
        files, fits = {"main.py": script}, {f"fit {n}" for n in range(4)}
        before = self.run_project(files)
        self.assertEqual(self.changes(before, self.run_project(files)), {})
        self.assertEqual(len({found[0] for found in before.values()}), len(before))
        after = self.run_project(files, ("[0.5, 2]", "[0.5, 3]"), ("(0, 5)", "(0, 6)"))
        changed = self.changes(before, after).keys() - {"fit 0", "fit 1"}  # They may hold the grid.
        self.assertEqual(changed, {"search", "fit 2", "fit 3", "distribution"})
        after = self.run_project(files, ("X + 1", "X + 2"))
        self.assertEqual(self.changes(before, after), {n: ["Shift"] for n in {"search", *fits}})
