"""What a script defines works in an Executor's calls as it does in the script."""

import sys
import unittest

from support import PythonTest


class ScriptTest(PythonTest):
    def test_main_is_one_namespace_in_a_worker(self):
        self.finish(
            self.python("""
            import dataclasses, enum, functools, sqlite3, threading, typing, xml.dom.minidom
            import towline

            model = None
            state = {}
            db = sqlite3.connect(":memory:")
            lock = threading.Lock()
            stream = (n for n in range(3))
            calls = 0
            scale = 1
            words = ["a"]
            large = list(range(100_000))
            Id = typing.NewType("Id", int)

            class Color(enum.Enum):
                RED = 1

            class Shape:
                kinds = []
                unit = None

                @functools.cached_property
                def area(self):
                    return 0

            @dataclasses.dataclass(frozen=True)
            class Point(Shape):
                x: Id
                color: Color = Color.RED

                def moved(self):
                    return Point(self.x + scale)

            Shape.kinds.append(Point)

            class Trouble(Exception):
                pass

            def connect():
                global db
                db = sqlite3.connect(":memory:")

            def start(name):
                global model
                model = name
                state["ready"] = True
                Shape.unit = "mm"
                globals()["late"] = "theirs"
                connect()

            def look():
                return model, state, Shape.unit, late, db.execute("select 1").fetchone()

            def count():
                global calls
                with lock:
                    calls += 1
                return calls

            @functools.cache
            def fibonacci(n):
                return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

            def complain():
                raise Trouble("here")

            with towline.Executor(1, initializer=start, initargs=["big"]) as pool:
                def call(*parts):
                    return pool.submit(*parts).result()

                late = "ours"
                expected = ("big", {"ready": True}, "mm", "theirs", (1,))
                assert call(look) == expected
                model = state["other"] = "changed here"
                assert list(pool.map(lambda _: look(), [0])) == [expected]
                assert [call(count) for _ in range(3)] == [1, 2, 3] and calls == 0

                moved = Point.moved
                assert call(Point.moved, Point(1)) == Point(2) and Point.moved is moved
                assert call(dataclasses.asdict, Point(1)) == {"x": 1, "color": Color.RED}
                assert call(lambda: Shape().area) == 0
                scale = 10
                assert list(pool.map(Point.moved, [Point(1)])) == [Point(11)]
                assert call(lambda: words) == ["a"]
                words.append("b")
                assert call(lambda: words) == ["a", "b"]
                assert [call(lambda n: large[n], n) for n in (5, 6)] == [5, 6]
                assert call(fibonacci, 80) == 23416728348467685
                assert call(lambda: xml.dom.minidom.parseString("<a/>").firstChild.tagName) == "a"
                assert type(pool.submit(complain).exception()) is Trouble

                def count():
                    return "redefined"

                assert call(count) == "redefined"
                assert "global `stream`" in pool.submit(lambda: stream).exception().__notes__[-1]
            """)
        )

    def test_what_a_script_defines_or_imports_works_as_if_it_were_imported(self):
        (self.home / "library.py").write_text("MARK = object(); numbers = (n for n in range(9))")
        program = self.python("""
            import abc, dataclasses, functools, typing, library, towline
            from library import MARK, numbers
            from random import random

            class Pair(typing.NamedTuple):
                left: int

            class Base(abc.ABC, typing.Generic[typing.AnyStr]):
                @abc.abstractmethod
                def size(self) -> int: ...

            class Box(Base[str]):
                def size(self):
                    return super().size() or 1

            @dataclasses.dataclass(slots=True)
            class Slim:
                pair: Pair

            @functools.singledispatch
            def describe(thing):
                return "thing"

            describe.register(Slim, lambda slim: "slim")

            with towline.Executor(1, max_tasks_per_child=1) as pool:
                print(pool.submit(lambda: [Slim(Pair(Box().size())), describe(Slim(0))]).result())
                print(pool.submit(lambda: [MARK is library.MARK, next(numbers)]).result())
                print(len(set(pool.map(lambda _: random(), range(2)))))
            """)
        self.assertEqual(
            self.finish(program).out, "[Slim(pair=Pair(left=1)), 'slim']\n[True, 0]\n2\n"
        )

    def test_c_code_that_imports_can_be_called(self):
        program = self.python("""
            import time, towline

            print(towline.Executor(1).submit(lambda: time.strptime("1999", "%Y")[0]).result())
            """)
        self.assertEqual(self.finish(program).out, "1999\n")

    def test_enums_hooks_and_markers_give_what_they_do_in_the_script(self):
        self.finish(
            self.python("""
            import contextvars, dataclasses, datetime, enum, towline

            class Size(enum.Enum):
                SMALL = TINY = (1, 2)
                LARGE = (3, 4)

                def __init__(self, width, height):
                    self.area = width * height

            class Labelled(int, enum.Enum):
                def __new__(cls, number, label):
                    member = int.__new__(cls, number * 10)
                    member._value_, member.label = number, label
                    return member

            class Level(Labelled):
                LOW = (1, "low")

            class Access(enum.IntFlag):
                NONE, READ, WRITE, BOTH = 0, 1, 2, 3

            class Day(datetime.date, enum.Enum):
                FIRST = (2001, 2, 3)

            class Word(enum.StrEnum):
                name = enum.auto()

            class Steps(list, enum.Enum):
                ALL = [1, 2]

            plugins = {}

            class Plugin:
                def __init_subclass__(cls, key):
                    plugins[key] = cls

            class Csv(Plugin, key="csv"):
                suffix = ".csv"

            class Tagged(type):
                def __new__(meta, name, bases, body):
                    return super().__new__(meta, name, bases, body | {"tag": body["tag"] * 2})

            class Leaf(metaclass=Tagged):
                tag = "a"

            MISSING = ABSENT = object()
            request = contextvars.ContextVar("request", default="none")

            @dataclasses.dataclass
            class Row:
                cell: object = MISSING

            def is_missing(value=MISSING):
                return value is MISSING is ABSENT

            def extend():
                class Json(Plugin, key="json"): ...
                return sorted(plugins)

            calls = [
                lambda: (Size.TINY, Size.LARGE.area, Size((3, 4)), [*Size.__members__], [*Size]),
                lambda: (Level.LOW, Level(1).label, Level.LOW + 1, Level.LOW.value),
                lambda: (Access.BOTH, Access.NONE, ~Access.READ, [*Access], Access(7)),
                lambda: (Day.FIRST, Day.FIRST.month, Word("name"), f"{Word.name}", [*Steps.ALL]),
                lambda: (Csv.suffix, plugins, plugins["csv"] is Csv),
                lambda: (Leaf.tag, type(Leaf)),
                lambda: (is_missing(), is_missing(Row().cell), request.get()),
                lambda: Row.__annotations__,
                extend,
            ]
            with towline.Executor(1) as pool:
                for call in calls:
                    there, here = pool.submit(call).result(), call()
                    assert there == here, (there, here)
            """)
        )

    def test_type_parameters_are_no_obstacle(self):
        program = self.python("""
            import towline
            from typing import Callable, Generic, NewType, ParamSpec, TypeVarTuple

            P, Ts, Id = ParamSpec("P"), TypeVarTuple("Ts"), NewType("Id", int)

            class Row(Generic[*Ts]): ...

            def call(function: Callable[P, Id], *args: P.args, **kwargs: P.kwargs) -> Row[*Ts]:
                return function(*args, **kwargs)

            print(towline.Executor(1).submit(lambda: (call(Id, 3), Row[int, str], Id)).result())
            """)
        self.assertEqual(self.finish(program).out, "(3, __main__.Row[int, str], __main__.Id)\n")

    @unittest.skipIf(sys.version_info < (3, 14), "needs annotations that are evaluated late")
    def test_aliases_and_forward_references(self):
        program = self.python("""
            import dataclasses, towline

            type Nest[T] = T | list[Nest[T]]

            @dataclasses.dataclass
            class Tree:
                children: list[Tree]

            def first[T, **P](nest: Nest[T]) -> T:
                return nest[0]

            pool = towline.Executor(1)
            print(pool.submit(lambda: (first([Tree([])]), Nest.__value__)).result())
            """)
        self.assertEqual(self.finish(program).out, "(Tree(children=[]), T | list[Nest[T]])\n")

    def test_a_child_of_multiprocessing_can_send_its_script(self):
        program = self.python("""
            import contextlib, dataclasses, multiprocessing, typing, towline

            T = typing.TypeVar("T")

            @dataclasses.dataclass
            class Box(typing.Generic[T]):
                content: T

            @contextlib.contextmanager
            def boxed():
                yield Box(1)

            def task():
                with boxed() as box:
                    return box

            def child():
                with towline.Executor(1) as pool:
                    print(pool.submit(task).result() == Box(1))

            if __name__ == "__main__":
                multiprocessing.get_context("spawn").Process(target=child).start()
            """)
        self.assertEqual(self.finish(program).out, "True\n", program.err)
