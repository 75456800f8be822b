"""A call sees the data of the user's own modules as it is when the call is made."""

import sys
import textwrap

from support import PythonTest

SETTINGS = """
    import ctypes, enum, logging, os, sqlite3, threading

    X = 0
    PLACE = os.environ.get("PLACE")
    CONFIG = {"rate": 1, "tags": {"a", "b", "c", "d"}}
    LOCAL = {"place": PLACE, "tags": {"a", "b", "c", "d"}}
    AUTO, MANUAL = object(), object()
    MODE = MANUAL
    LOCK, LOG, FILE = threading.Lock(), logging.getLogger("own"), open(__file__)
    LIBRARY = ctypes.CDLL("libm.so.6")
    STATE = {"db": sqlite3.connect(":memory:"), "limit": 1}

    class Unset:
        pass

    UNSET = Unset()

    class Color(enum.Enum):
        RED, BLUE = 1, 2

    class Base:
        rate = 1

    class Model(Base):
        def predict(self):
            return self.rate, X
    """

HELPER = """
    import functools, importlib, sqlite3, settings
    from mimetypes import suffix_map
    from settings import CONFIG

    MODEL = connection = None
    TABLE = {n: str(n) for n in range(50_000)}
    STEPS = {"x": lambda: settings.X}
    calls = 0

    def load(name):
        global MODEL
        MODEL = name

    def model():
        return MODEL

    def logged(function):
        @functools.wraps(function)
        def wrapper():
            return function()
        return wrapper

    @logged
    def through():
        return model(), CONFIG["rate"]

    def default(config=CONFIG):
        return config["rate"]

    def late():
        from settings import X
        import settings as other
        return X, other.CONFIG["rate"]

    def indirect(get=CONFIG.get):
        return importlib.import_module("settings").X, globals()["MODEL"], get("rate")

    def step():
        return STEPS["x"]()

    def named(name):
        return getattr(settings, name, None)

    def lookup(key):
        return TABLE[key]

    def count():
        global calls
        calls += 1
        return calls, settings.X

    def query():
        global connection
        connection = connection or sqlite3.connect(":memory:")
        return connection.execute("select 1").fetchone()

    @functools.cache
    def cached():
        return model()

    @functools.cache
    def unrelated():
        return count()[0]

    def tune():
        load("theirs")
        CONFIG["rate"] = "theirs"
    """

PRELUDE = """
            import helper, settings
            settings.X = 1  # Before Towline is imported.
            import towline

            pool = towline.Executor(1)

            def call(*parts):
                return pool.submit(*parts).result()

            def check(function, *arguments):
                there, here = call(function, *arguments), function(*arguments)
                assert there == here, (function, there, here)
"""


class ModulesTest(PythonTest):
    def setUp(self):
        super().setUp()
        for name, source in {"settings": SETTINGS, "helper": HELPER}.items():
            (self.home / f"{name}.py").write_text(textwrap.dedent(source))

    def run_script(self, source):
        return self.finish(self.python(PRELUDE + source))

    def test_every_way_to_the_data_sees_every_kind_of_change(self):
        self.run_script("""
            def inner():
                import settings
                return settings.X

            for change in '''
                pass; settings.X = 2; helper.load("big"); settings.CONFIG["rate"] = 3
                settings.Base.rate = 4; settings.Model.rate = 5; del settings.Model.rate
                settings.X = 0; settings.NEW = 6; del settings.NEW; del settings.PLACE
                helper.STEPS["x"] = lambda: -settings.Base.rate; original = helper.model
                helper.model = lambda: "patched"; helper.model = original; helper.load("small")
            '''.strip().replace("\\n", ";").split(";"):
                exec(change.strip())
                for function in (
                    *(lambda: settings.X, inner, settings.Model().predict, helper.through),
                    *(helper.default, helper.late, helper.indirect, helper.step),
                    lambda: hasattr(settings, "PLACE"),
                ):
                    check(function)
                check(helper.named, "NEW")
            settings.X = 7
            assert list(pool.map(helper.named, ["X"])) == [7]
            """)

    def test_packages_with_relative_imports(self):
        (self.home / "app/parts").mkdir(parents=True)
        (self.home / "app/config.py").write_text("A = B = C = 0")
        (self.home / "app/parts/work.py").write_text(
            "def read():\n"
            "    from .. import config\n"
            "    from ..config import B\n"
            "    import app.config\n"
            "    return config.A, B, app.config.C\n"
        )
        self.run_script("""
            import importlib
            read = importlib.import_module("app.parts.work").read
            assert call(read) == (0, 0, 0)
            vars(importlib.import_module("app.config")).update(A=1, B=2, C=3)
            assert call(read) == (1, 2, 3)
            """)

    def test_markers_enums_and_the_objects_of_libraries_keep_their_identity(self):
        self.run_script("""
            import mimetypes
            from settings import AUTO

            mimetypes.suffix_map[".a"] = ".b"
            settings.MODE = AUTO
            settings.CONFIG.update(unset=settings.UNSET, color=settings.Color.BLUE)
            assert all(call(lambda mode: (
                settings.MODE is settings.AUTO is AUTO is mode,
                settings.CONFIG["unset"] is settings.UNSET,
                settings.CONFIG["color"] is settings.Color.BLUE,
                settings.CONFIG is helper.CONFIG,
                helper.suffix_map is mimetypes.suffix_map,
            ), AUTO))
            """)

    def test_what_is_tied_to_a_process_stays_its_own(self):
        program = self.run_script("""
            def look():
                with settings.LOCK:
                    assert settings.LIBRARY.fegetround() == 0
                    settings.STATE["db"].execute("select 1")
                    return settings.STATE["limit"], settings.LOG.name, settings.FILE.fileno() > 0

            assert helper.query() == call(helper.query) == (1,)
            settings.STATE["limit"] = 2
            with settings.LOCK:
                assert call(look) == (2, "own", True)
            """)
        self.assertEqual(program.err, "")

    def test_what_a_call_or_the_initializer_sets_stays_its_own(self):
        program = self.python(
            PRELUDE
            + """
            assert call(helper.count) == (1, 1)
            settings.X = 2
            assert call(helper.count) == (2, 2)
            helper.calls = 10
            assert [call(helper.count), call(helper.count)] == [(11, 2), (12, 2)]

            pool = towline.Executor(1, initializer=helper.tune)
            assert call(helper.through) == ("theirs", "theirs")
            helper.load("ours")
            helper.CONFIG["rate"] = "ours"
            assert call(helper.through) == ("theirs", "theirs")
            helper.CONFIG = {"rate": "new"}
            assert call(helper.through) == ("theirs", "new")
            """
        )
        self.finish(program, says="have changed the global `helper.CONFIG` in place")

    def test_a_call_that_is_overtaken_sees_the_data_of_its_own_time(self):
        self.run_script("""
            import executor_tasks as tasks

            def second_time(first=helper.model):
                tasks.succeed_at(2, "log", lambda: (tasks.wait_for("go"), 1 / 0))
                return first()

            early = pool.options(retries=1).submit(second_time)
            helper.load("later")
            late = pool.options(priority=1).submit(helper.model)
            late.running()  # The coordinator has it.
            tasks.note("go", "")
            assert (early.result(), late.result()) == (None, "later")
            """)

    def test_a_large_table_is_sent_only_once_it_has_changed(self):
        self.run_script("""
            from towline.executor import watch

            watch._SCAN_SHARE, scans = 1e-9, []  # Time brings no scan.
            scan = watch.Watch._scan
            watch.Watch._scan = lambda self, place: scans.append(place.path) or scan(self, place)
            assert [call(helper.lookup, n) for n in range(50)] == list(map(str, range(50)))
            assert scans.count("helper:TABLE") <= 4 and pool._life.pool().sender._stored == 0

            pool = towline.Executor(1)
            for word in "abcd":
                futures = [pool.submit(helper.lookup, 1) for _ in range(10)]
                assert {future.result() for future in futures} == {helper.TABLE[1]}
                helper.TABLE[1] = word
            """)

    def test_a_cached_function_forgets_when_the_data_changes(self):
        self.run_script("""
            import functools

            @functools.cache
            def cached():
                return settings.X, helper.cached(), helper.unrelated()

            assert call(cached) == (1, None, 1)
            for name in "big", "small":
                helper.load(name)
                assert call(cached) == (1, name, 1)
            """)

    def test_a_worker_keeps_what_its_import_has_found_on_its_machine(self):
        self.serve()
        command = [sys.executable, "-m", "towline.worker", "--pickle", "--processes", 1]
        self.spawn([*command, "--address", self.address], env={"PLACE": "there"})
        source = """
            import os

            pool = towline.Executor(address=os.environ["TOWLINE_ADDRESS"], py_modules=[helper])
            look = lambda: (settings.X, settings.PLACE, settings.LOCAL["place"])
            assert call(look) == (1, "there", "there")
            settings.PLACE = "chosen"
            assert call(look) == (1, "chosen", "there")
            """
        self.finish(self.python(PRELUDE + source, env={"PLACE": "here"}))
