"""A call sees the script's globals as they are when it is made."""

from support import PythonTest

PRELUDE = """
            import towline

            pool = towline.Executor(1)

            def call(*parts):
                return pool.submit(*parts).result()

            def check(function):
                there, here = call(function), function()
                assert there == here, (there, here)
"""


class GlobalsTest(PythonTest):
    def run_script(self, source):
        return self.finish(self.python(PRELUDE + source))

    def test_a_change_in_place_is_seen_at_every_size(self):
        self.run_script("""
            import numpy

            class Model:
                def fit(self, rows, weight):
                    self.weights, self.labels = numpy.full(rows, weight), [weight] * rows

            model = Model()
            predict = lambda _=0: (model.weights.sum(), model.labels[-1])
            for rows in 10, 1000, 100_000, 1_000_000:
                for weight in 1.0, 2.0:
                    model.fit(rows, weight)
                    check(predict)
                model.weights[rows // 2] += 1
                assert list(pool.map(predict, [0])) == [predict()]
            """)

    def test_classes_and_functions_that_change_in_place(self):
        self.run_script("""
            import abc, dataclasses, enum, functools

            class Base(abc.ABC):
                rate = 1

            @dataclasses.dataclass
            class Config(Base):
                tags = ["a"]
                table = list(range(50_000))
                rate = 2

                class Inner:
                    depth = 1

            class Color(enum.Enum):
                RED = 1

            def make():
                count, seen = 0, []
                def bump():
                    nonlocal count
                    count += 1
                return bump, seen, lambda: (count, seen)

            def scaled(x=1, extra=[], *, key=1):
                return x, extra, key, vars(scaled)

            @functools.singledispatch
            def describe(_):
                return "thing"

            bump, seen, read = make()
            config, steps = Config(), {"first": scaled}
            look = lambda: (
                (config.rate, Config.tags, Config.table[-1], Config.Inner.depth, read()),
                (steps["first"](), describe(1), isinstance(config, Config), isinstance(1, Base)),
                getattr(Color.RED, "label", None),
            )
            for change in '''
                Config.rate = 3; Config.tags.append("b"); Config.table[-1] = 0; del Config.rate
                Base.rate = 4; Config.Inner.depth = 2; bump(); seen.append(1); scaled.unit = "m"
                scaled.__defaults__ = (5, []); scaled.__defaults__[1].append(6); Base.register(int)
                scaled.__kwdefaults__["key"] = 7; describe.register(int, lambda _: "number")
                Color.RED.label = "red"; scaled.__code__ = (lambda *_, **__: 8).__code__
            '''.strip().replace("\\n", ";").split(";"):
                before = call(look)
                exec(change.strip())
                assert look() != before, change
                check(look)
            """)

    def test_what_holds_a_redefined_function_or_class_follows_the_caller(self):
        self.run_script("""
            def step(): return 1
            def run(action=step): return action()
            class Model:
                def predict(self): return 1

            steps, models = [step], [Model()]
            look = lambda: (step(), run(), steps[0](), models[0].predict())
            check(look)

            def step(): return 2
            class Model:
                def predict(self): return 2

            steps[0], models[0] = step, Model()
            assert call(look) == (2, 1, 2, 2)

            abs = lambda _: "shadowed"
            check(lambda: abs(-1))
            del abs
            check(lambda: abs(-1))
            """)

    def test_only_what_has_changed_is_sent_and_loaded(self):
        self.run_script("""
            import os, executor_tasks as tasks

            class Tally:
                calls = 0

            large, medium = tasks.Counted(os.urandom(1 << 20)), tasks.Counted(os.urandom(30_000))

            def look(_):
                Tally.calls += 1
                return tasks.loads, Tally.calls, turn, len(large.data + medium.data)

            sender = pool._life.pool().sender
            for turn in range(5):
                # Pickling its first instance adds an attribute to a class.
                assert call(look, turn and Tally())[:3] == (2, turn + 1, turn)
            assert sender._stored == 2 and len(sender.recipes._latest[0][1].header) < 10_000
            medium.data = b""
            assert call(look, 0)[:2] == (3, 6) and sender._stored == 2
            """)

    def test_a_cached_function_forgets_when_its_globals_change(self):
        self.run_script("""
            import functools

            def factor(): return settings["factor"]

            @functools.cache
            def scaled(x): return x * factor()

            settings, steps, turn = {"factor": 1}, [scaled], 0
            look = lambda: (turn, steps[0](2), scaled(2), scaled.cache_info().hits)
            assert call(look) == (0, 2, 2, 1)
            turn = 1
            assert call(look) == (1, 2, 2, 3)
            settings["factor"] = 5
            assert call(look) == (1, 10, 10, 1)
            """)

    def test_ctrl_c_just_after_pickling_spoils_no_later_call(self):
        self.run_script("""
            import sys

            def strike(frame, event, function):
                if event == "c_return" and (frame.f_code.co_name, function.__name__) == step:
                    raise KeyboardInterrupt

            table, step = [1], ("dump_value", "clear")
            check(lambda: table)
            sys.setprofile(strike)
            try:
                call(len, table)
                sys.exit("it was not interrupted")
            except KeyboardInterrupt:
                assert call(len, table) == 1
            """)

    def test_a_lazy_map_keeps_the_globals_of_its_start(self):
        self.run_script("""
            class Late: ...

            table = [0] * 100_000
            results = pool.map(lambda _: table[0], iter([0, 0, Late(), 0]), buffersize=1)
            table[0] = 1
            assert call(lambda: table[0]) == 1 and list(results) == [0] * 4
            """)

    def test_a_result_does_not_undo_a_change_to_its_class(self):
        self.run_script("""
            import executor_tasks as tasks

            def main():
                class Local:
                    rate = 1

                future = pool.submit(lambda: (tasks.wait_for("go"), Local())[1])
                Local.rate = 2
                open("go", "w").close()
                assert type(future.result()) is Local and Local.rate == 2

            main()
            """)

    def test_a_global_that_is_slow_to_check_is_named_once(self):
        program = self.run_script("""
            import time

            class Slow:
                def __getstate__(self):
                    time.sleep(0.3)

            heavy = Slow()
            for _ in range(7):
                call(lambda: bool(heavy))
            """)
        self.assertEqual(program.err.count("the global `heavy`"), 1, program.err)
        self.assertIn("Executor.put", program.err)

    def test_the_initializer_owns_only_what_it_changes(self):
        program = self.run_script("""
            class Model:
                bias = 0
                def predict(self): return scale + self.bias

            model, scale, settings, state = None, 1, {"mode": "a"}, {}

            def start():
                global model
                model = Model()
                state["mode"] = settings["mode"]

            pool = towline.Executor(1, initializer=start, max_tasks_per_child=2)
            look = lambda: (model.predict(), settings["mode"], state)
            assert call(look) == (1, "a", {"mode": "a"})
            model, scale, Model.bias, settings["mode"], state["more"] = "ours", 2, 10, "b", 1
            for _ in range(2):  # In the old process and in a new one.
                assert call(look) == (12, "b", {"mode": "a"})
            state = {}
            assert call(look) == (12, "b", {})
            """)
        self.assertIn("the initializer and the caller have changed the global `state`", program.err)

    def test_globals_that_are_named_only_in_text(self):
        self.run_script("""
            import pandas

            weight = lambda x: 3 * x
            LOW, HIGH, TOP, OTHER, SCALE = 10, 20, 30, 1, 2
            QUERY, stream = "price > @HIGH", (n for n in "ab")
            frame = pandas.DataFrame({"price": [5, 15, 25, 35]})
            count = lambda query: len(frame.query(query))

            check(lambda: len(frame.query("price > @LOW")))
            check(lambda: count(QUERY))
            assert list(pool.map(count, ["price > 0", "price > @TOP"], chunksize=2)) == [4, 1]
            assert call(lambda name: globals()[name], "OTHER") == 1
            check(lambda: eval("SCALE * 2"))
            check(lambda: "write to me@stream")
            check(lambda: ("y ~ weight(x)", __import__("__main__").weight(1)))
            LOW = 30
            check(lambda: count("price > @" + "low".upper()))
            """)

    def test_what_the_script_has_imported_or_registered_for_its_effect(self):
        (self.home / "plugins").mkdir()
        (self.home / "plugins/__init__.py").write_text(
            "import functools\nnames = []\nshow = functools.singledispatch(lambda _: 'thing')\n"
            "show.__qualname__ = 'show'\n"
        )
        for name in "csv", "late":
            (self.home / f"plugins/{name}.py").write_text(
                f"import plugins; plugins.names.append({name!r})"
            )
        (self.home / "only_here.py").write_text(
            "from towline.executor.pickling import receiver\nreceiver.current and 1/0"
        )
        self.run_script("""
            import copyreg, threading, pandas, only_here, plugins.csv

            class Guarded:
                def __init__(self):
                    self.lock = threading.Lock()

            copyreg.pickle(Guarded, lambda _: (Guarded, ()))
            plugins.show.register(int, lambda _: "number")
            check(lambda: (plugins.names, plugins.show(1)))
            assert type(call(Guarded)) is Guarded

            import plugins.late
            check(lambda: plugins.names)
            for factor in 1, 2:
                @pandas.api.extensions.register_series_accessor("money")
                class Money:
                    def __init__(self, series, factor=factor):
                        self.total = series.sum() * factor

                check(lambda: pandas.Series([1, 2]).money.total)
            assert "imports only_here" in pool.submit(lambda: {}[0]).exception().__notes__[0]
            """)

    def test_weak_collections_arrive_with_their_contents(self):
        self.run_script("""
            import gc, weakref

            class Unit:
                by_name, sizes = weakref.WeakValueDictionary(), weakref.WeakKeyDictionary()
                every = weakref.WeakSet()

                def __init__(self, name):
                    self.by_name[name], self.sizes[self] = self, len(name)
                    self.every.add(self)

            def look():
                Unit("passing")
                gc.collect()
                return {name: Unit.sizes[u] for name, u in Unit.by_name.items()}, len(Unit.every)

            metre = Unit("metre")
            assert call(look) == ({"metre": 5}, 1)
            del metre
            assert call(look) == ({}, 0)
            """)

    def test_numpy_is_not_imported_unasked(self):
        self.run_script("""
            import random, sys

            generator = random.Random(1)
            look = lambda: (generator.random(), {"numpy", "pandas"} & sys.modules.keys())
            assert call(look) == look() == (random.Random(1).random(), set())
            """)
