"""An object that several of the script's globals hold is one object in a process."""

from support import PythonTest

PRELUDE = """
            import numpy, towline

            pool = towline.Executor(1)

            def call(*parts):
                return pool.submit(*parts).result()

            class Model:
                def __init__(self, size=2):
                    self.weights, self.name = numpy.zeros(size), "first"

            class Optimizer:
                def __init__(self, model):
                    self.params, self.rate = [model.weights], 1

                def step(self):
                    self.params[0] += self.rate

            def train():
                optimizer.step()
                return model.weights[0]
"""


class SharingTest(PythonTest):
    def run_script(self, source):
        return self.finish(self.python(PRELUDE + source))

    def test_it_stays_one_whatever_the_caller_changes(self):
        self.run_script("""
            for size in 2, 1000, 100_000:
                model = Model(size)
                optimizer, params = Optimizer(model), model.weights
                assert [call(train), call(train), call(lambda: params[0])] == [1, 2, 2]
                optimizer.rate = 10
                assert call(train) == 12
                model.name = "second"
                assert call(train) == 22
                optimizer = Optimizer(model)
                assert call(train) == 23
                params[0] = 100
                assert call(lambda: params[0]) == 100 and call(train) == 101
                assert call(lambda: params is model.weights)
                model = Model(size)
                assert call(train) == 0 and call(lambda: params[0]) == 102
                del params
            """)

    def test_calls_that_each_use_one_of_the_globals(self):
        self.run_script("""
            for limit in None, 1:
                pool = towline.Executor(1, max_tasks_per_child=limit)
                model = Model()
                optimizer = Optimizer(model)
                call(lambda: optimizer.step())
                assert call(lambda: model.weights[0]) == (0 if limit else 1)
                model.weights[0] = 5
                assert call(lambda: optimizer.params[0][0]) == 5
                assert call(train) == 6
            """)

    def test_an_equal_object_in_the_place_of_a_part(self):
        self.run_script("""
            model = Model()
            optimizer = Optimizer(Model())
            shares = lambda: optimizer.params[0] is model.weights
            assert not call(shares)
            optimizer.params[0] = model.weights
            assert call(shares)
            model.weights = model.weights.copy()
            assert not call(shares)
            model.weights = optimizer.params[0]
            assert call(shares)
            """)

    def test_every_kind_of_part_and_holder(self):
        self.run_script("""
            import collections, functools, weakref

            class Node:
                def __init__(self):
                    self.items, self.me = [], self
                def __hash__(self): return 1
                def add(self, item): self.items.append(item)

            def counter(count=0):
                def bump():
                    nonlocal count
                    count += 1
                    return count
                return bump

            node, one, many, table, members = Node(), [1], [1, 2], {"a": 1}, {1}
            queue, raw, bump = collections.deque([1]), bytearray(1), counter()
            weak, ordered = weakref.WeakSet([node]), collections.OrderedDict(a=1, b=2)
            every = lambda: (node, one, many, table, members, queue, raw, bump, weak, ordered)

            def change():
                node.items = ["new"]
                for part in one, many, table, members, queue, raw, weak, ordered:
                    part.clear()
                return bump()

            assert call(change) == 1
            holder, add, append = every(), node.add, functools.partial(list.append, one)

            class Registry:
                entries = many

            def look(default=table):
                assert all(a is b for a, b in zip(holder, every()))
                assert Registry.entries is many and default is table
                add(1), append(2)
                return node.items, one, sum(map(len, holder[2:7] + holder[8:])), holder[7]()

            assert call(lambda: look()) == (["new", 1], [2], 0, 2)
            """)

    def test_a_part_is_made_once_and_is_free_to_end(self):
        self.run_script("""
            import weakref, executor_tasks as tasks

            first = [tasks.Counted(b""), Model()]
            second, watcher = first.copy(), weakref.ref(first[1])
            assert call(lambda: (first[0] is second[0], tasks.loads)) == (True, 1)
            del first[1], second[1]
            assert watcher() is None
            """)

    def test_a_class_that_holds_the_list_of_its_instances(self):
        self.run_script("""
            instances = []

            class Base:
                every, options, kinds = instances, {}, []

            class Sub(Base):
                options = Base.options

            Base.kinds.append(Sub)
            instances.append(Sub())
            for look in (
                lambda: instances is instances[0].every and instances[0].options is Base.options,
                lambda: Base.every is instances and Base.options is Sub.options,
                lambda: Sub.options is Base.options and Sub.every is instances,
            ):
                with towline.Executor(1) as pool:
                    assert call(look)
            """)

    def test_a_part_follows_a_function_that_changes_in_place(self):
        self.run_script("""
            def act(value=1): return value

            steps = [act]
            plan = {"steps": steps}
            assert call(lambda: plan["steps"] is steps)
            act.__defaults__ = (2,)
            assert call(lambda: steps[0]()) == 2
            assert call(lambda: plan["steps"] is steps)
            """)

    def test_nothing_else_is_sent_or_reset(self):
        self.run_script("""
            import os, pandas, executor_tasks as tasks

            rows = [{"n": n} for n in range(10_000)] + [tasks.Counted(os.urandom(1 << 20))]
            frame, other = pandas.DataFrame({"a": [0]}), pandas.DataFrame({"a": [0]})

            def look():
                rows[0]["n"] += 1
                frame.loc[0, "a"] += 1
                return row is rows[turn], tasks.loads, rows[0]["n"], frame.a[0], other.a[0]

            for turn, row in enumerate(rows[:4]):
                other.loc[0, "a"] = turn
                assert call(look) == (True, 1, turn + 1, turn + 1, turn)
            sender = pool._life.pool().sender
            assert sender._stored == 2 and len(sender.recipes._latest[0][1].header) < 10_000

            rows.append(n for n in "ab")  # Has no pickle.
            row = rows[5]
            assert call(lambda: row) == {"n": 5}
            """)

    def test_with_an_initializer(self):
        self.run_script("""
            model = Model()
            optimizer = Optimizer(model)

            def load():
                model.weights[0] = 50

            pool = towline.Executor(1, initializer=load)
            assert call(train) == 51
            optimizer.rate = 2
            assert call(train) == 53

            def replace():
                global model
                optimizer.params[0][0] = model.weights[0] + 7
                model = Model()

            pool = towline.Executor(1, initializer=replace)
            assert call(train) == 0 and call(lambda: optimizer.params[0][0]) == 9
            """)
