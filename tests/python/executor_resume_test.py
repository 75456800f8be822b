"""An Executor with a `group`, over several runs of a script. identity_* has what makes a call."""

import os
import shutil
import sys
import textwrap

import executor_rig as rig
from fixture import is_alive

HEAD = """
import os, sys, towline, executor_tasks as tasks

def ran(word):
    tasks.note(os.environ["HOME"] + "/ran", word)

def open_pool(**options):
    return towline.Executor(group="g", **eval(os.environ["WHERE"]), **options)
"""

SWEEP = """
FACTOR = 2

def helper(n):
    return n * FACTOR

def trial(n):
    ran(n)
    if n == 5:
        tasks.hold(os.environ["HOME"])
    return helper(n)

with open_pool() as pool:
    print(list(pool.map(trial, range(8))), pool.submit(abs, -1).result())
"""


class Contract:
    def start_script(self, source, *arguments, folder=None):
        (script := (folder or self.home) / "script.py").write_text(HEAD + textwrap.dedent(source))
        (self.home / "ran").unlink(missing_ok=True)
        env = {"WHERE": repr(self.where())}
        return self.spawn([sys.executable, script, *arguments], env=env, cwd=script.parent)

    def run_script(self, source, *arguments, **options):
        """Returns what it has printed, the calls that ran, and what it has said."""
        program = self.finish(self.start_script(source, *arguments, **options))
        said = [line for line in program.err.splitlines() if "calls so far" not in line]
        return program.out.strip(), sorted(self.words("ran")), "\n".join(said)

    def test_a_change_reruns_what_it_affects_and_says_so(self):
        self.go()
        doubled, everything = f"{list(range(0, 16, 2))} 1", list("01234567")
        self.assertEqual(self.run_script(SWEEP), (doubled, everything, ""))
        reused = "towline: group g: 9 of 9 calls are reused"
        self.assertEqual(self.run_script("\n\n# A comment.\n" + SWEEP), (doubled, [], reused))
        out, ran, said = self.run_script(SWEEP.replace("FACTOR = 2", "FACTOR = 3"))
        self.assertEqual((out, ran), (f"{list(range(0, 24, 3))} 1", everything))
        self.assertEqual(said, "towline: group g: 1 of 9 calls are reused; changed: FACTOR")
        self.assertEqual(self.run_script(SWEEP)[:2], (doubled, []))

    def test_a_call_that_runs_again_gets_each_futures_own_value(self):
        source = """
            import functools

            def join(table):
                ran("join")
                assert "go" in os.listdir(os.environ["HOME"])
                return sorted(table)

            def pair(first, second):
                assert "go" in os.listdir(os.environ["HOME"])
                return first + second

            with open_pool() as pool:
                futures = {name: pool.submit(str.upper, name) for name in sys.argv[1]}
                joined = pool.submit(join, {*futures.items()})
                paired = functools.partial(pair, futures["a"])
                if sys.argv[1] == "abc":
                    pool.submit(paired, futures["b"])
                else:
                    print(joined.result(), *pool.map(paired, [futures["b"]]))
            """
        self.run_script(source, "abc")
        self.go()
        expected = "[('a', 'A'), ('b', 'B'), ('c', 'C')] AB"
        self.assertEqual(self.run_script(source, "cba")[:2], (expected, ["join"]))
        for order in "bca", "cab", "acb":
            self.assertEqual(self.run_script(source, order)[:2], (expected, []))

    def test_a_map_counts_by_the_globals_that_reading_its_items_has_set(self):
        source = """
            stats = {}

            def items():
                stats["mean"] = int(sys.argv[1])
                yield 10

            with open_pool() as pool:
                print(*pool.map(lambda n: n - stats["mean"], items()))
            """
        self.assertEqual([self.run_script(source, mean)[0] for mean in (1, 2)], ["9", "8"])

    def test_items_are_matched_one_by_one_and_repeats_by_their_count(self):
        source = """
            def draw(item):
                ran(item)
                return os.urandom(4).hex()

            with open_pool() as pool:
                items = sys.argv[1]
                if sys.argv[2] == "submit":
                    values = [pool.submit(draw, item).result() for item in items]
                else:
                    values = pool.map(draw, items, chunksize=int(sys.argv[2]))
                print(*sorted(map(str.__add__, items, values)))
            """
        first, ran, _ = self.run_script(source, "aabc", 1)
        self.assertEqual((len(set(first.split())), ran), (4, list("aabc")))
        self.assertEqual(self.run_script(source, "caba", 3)[:2], (first, []))
        self.assertEqual(self.run_script(source, "acab", "submit")[:2], (first, []))
        self.assertEqual(self.run_script(source, "aaadb", 2)[1], ["a", "d"])

    def test_failed_calls_run_again_and_graphs_resume(self):
        source = """
            import numpy

            def step(name, *inputs):
                ran(name)
                if name == "b" and not os.path.exists(os.environ["HOME"] + "/go"):
                    raise KeyError(name)
                return numpy.ones(1 << 16) + sum(inputs)

            with open_pool() as pool:
                a = pool.submit(step, "a", pool.put(numpy.ones(1 << 16)))
                b, c = (pool.submit(step, name, a) for name in ("b", sys.argv[1]))
                d = pool.submit(step, "d", b, c)
                print(repr(d.exception()) if d.exception() else next(pool.map(numpy.max, [d])))
            """
        for ran in list("abc"), ["b"]:
            self.assertEqual(self.run_script(source, "c")[:2], ("KeyError('b')", ran))
        self.go()
        self.assertEqual(self.run_script(source, "c")[:2], ("7.0", ["b", "d"]))
        self.assertEqual(self.run_script(source, "c")[:2], ("7.0", []))
        self.assertEqual(self.run_script(source, "e")[:2], ("7.0", ["d", "e"]))

    def test_a_changed_file_reruns_its_call_and_the_dependants(self):
        source = """
            def convert(source, target):
                ran(source)
                with open(source) as old, open(target, "w") as new:
                    return new.write(old.read())

            def double(size):
                ran("double")
                return 2 * size

            with open_pool() as pool:
                sizes = [pool.submit(convert, name, name + ".out") for name in ("x", "y")]
                print(*pool.map(double, sizes))
            """
        for name in "xy":
            (self.home / name).write_text(name)
        self.assertEqual(self.run_script(source)[:2], ("2 2", ["double", "double", "x", "y"]))
        (self.home / "x").touch()
        self.assertEqual(self.run_script(source)[:2], ("2 2", []))
        (self.home / "y").write_text("yyy")
        out, ran, said = self.run_script(source)
        self.assertEqual((out, ran), ("2 6", ["double", "y"]))
        self.assertRegex(said, r"2 of 4 calls are reused; changed: \S*y$")
        self.assertEqual(self.run_script(source)[:2], ("2 6", []))
        for name in "y", "y.out":
            (self.home / name).unlink()
        said = "towline: group g: 4 of 4 calls are reused; reused without the file: y"
        self.assertEqual(self.run_script(source), ("2 6", [], said))

    def test_an_input_is_watched_in_a_folder_of_outputs(self):
        source = """
            from pathlib import Path

            def train(folder, rate):
                (folder / f"model{rate}").write_text("")
                return rate * int((folder / "input").read_text())

            with open_pool() as pool:
                print(*pool.map(train, [Path("mixed")] * 2, [1, 2]))
            """
        (self.home / "mixed").mkdir()
        for text, expected in ("1", "1 2"), ("5", "5 10"):
            (self.home / "mixed/input").write_text(text)
            self.assertEqual(self.run_script(source)[0], expected)
        self.assertIn("2 of 2", self.run_script(source)[2])

    def test_a_module_counts_as_its_file_is_and_not_as_it_was_imported(self):
        source = """
            import pathlib, settings

            file = pathlib.Path(settings.__file__)
            file.write_text(file.read_text().replace("1", sys.argv[1]))
            with open_pool(py_modules=[settings]) as pool:
                print(pool.submit(settings.rate).result())
            """
        for rate in "100", "1":
            text = "RATE = 1\nALL = {'rate': RATE}\ndef rate(): return ALL['rate']"
            (self.home / "settings.py").write_text(text)
            self.assertEqual(self.run_script(source, rate)[0], rate)

    def test_a_version_hides_no_edit_from_later_calls_that_have_none(self):
        source = """
            class Model:
                def predict(self):
                    return 10

            def train():
                ran("train")
                return Model()

            def keep(model):
                ran("keep")
                return model

            with open_pool() as pool:
                pinned = pool.options(version="1")
                model = pinned.submit(keep, pinned.submit(train))
                print(pool.submit(lambda m: ran("use") or m.predict(), model).result())
            """
        self.assertEqual(self.run_script(source)[:2], ("10", ["keep", "train", "use"]))
        self.assertEqual(self.run_script(source.replace('"train"', '"new"'))[:2], ("10", []))
        said = "towline: group g: 2 of 3 calls are reused; changed: Model"
        self.assertEqual(self.run_script(source.replace("10", "20")), ("20", ["use"], said))

    def test_the_summary_is_corrected_at_the_end(self):
        source = """
            with open_pool() as pool:
                pool.submit(abs, 1).result()
                if sys.argv[1:]:
                    tasks.hold(os.environ["HOME"])
                    pool.submit(abs, 2)
            """
        self.run_script(source)
        program = self.start_script(source, "more")
        self.until(lambda: "1 of 1 calls so far are reused" in program.err, program)
        self.go()
        self.assertIn("1 of 2 calls are reused", self.finish(program).err)

    def test_version_and_the_initializer_count(self):
        source = """
            def work():
                ran(sys.argv[1] + "BODY")
                return tasks.setting

            with open_pool(initializer=tasks.configure, initargs=[sys.argv[2]]) as pool:
                print(pool.options(version=sys.argv[1]).submit(work).result())
            """
        self.assertEqual(self.run_script(source, "v1", "p")[:2], ("p", ["v1BODY"]))
        edited = source.replace("BODY", "NEW")
        self.assertEqual(self.run_script(edited, "v1", "p")[:2], ("p", []))
        self.assertEqual(self.run_script(edited, "v2", "p")[:2], ("p", ["v2NEW"]))
        self.assertEqual(self.run_script(edited, "v2", "q")[:2], ("q", ["v2NEW"]))

    def test_what_has_an_actor_runs_again_and_says_why(self):
        source = """
            class Counter:
                def add(self, n):
                    return n + 1

            def work(n):
                ran("work")
                return n

            with open_pool() as pool:
                added = pool.actor(Counter).add(pool.submit(work, 1))
                print(*pool.map(work, [5, added, 6]))
            """
        self.assertEqual(self.run_script(source)[:2], ("5 2 6", 4 * ["work"]))
        out, ran, said = self.run_script(source)
        self.assertEqual((out, ran), ("5 2 6", ["work"]))
        self.assertIn("a call of work runs again in every run: it has the Future of a call", said)

    def test_the_command_line_shows_and_releases_the_group(self):
        source = """
            def shout(n):
                print("call", n)
                return 1 / n

            with open_pool() as pool:
                for n in 0, 1:
                    pool.submit(shout, n)
            """
        self.run_script(source)
        self.assertIn("shout", self.command("status", "g").out)
        logs = self.command("logs", "g")
        self.assertIn("ZeroDivisionError", logs.out + logs.err)
        self.assertIn("call 1", logs.out)
        self.command("release", "g")
        self.assertEqual(self.run_script(source)[2], "")

    def test_another_programs_group_is_left_alone(self):
        self.make_other_group()
        self.finish(self.start_script(SWEEP), 1, "is not an Executor's")


class EmbeddedTest(Contract, rig.Embedded):
    def where(self):
        return {"max_workers": 1}

    def command(self, *words):
        return self.towline(words[0], "--data", ".towline", *words[1:], local=True)

    def make_other_group(self):
        self.towline("map", "--data", ".towline", "--group", "g", "true", stdin="a\n", local=True)

    def test_after_a_kill_only_what_is_left_runs_even_in_another_place(self):
        (old := self.home / "old").mkdir()
        program = self.start_script(SWEEP, folder=old)
        self.await_started(1)
        status = ["status", "--data", old / ".towline", "g", "--json"]
        self.until(
            lambda: '"succeeded":5' in self.towline(*status, local=True).out.replace(" ", "")
        )
        second = self.spawn([sys.executable, "script.py"], cwd=old, env={"WHERE": "{}"})
        self.finish(second, 1, "another towline is using the data folder")
        program.destroy()
        self.until(lambda: not is_alive(self.words("started")[0]))
        self.go()
        shutil.move(old, new := self.home / "new")
        out, ran, said = self.run_script(SWEEP, folder=new)
        self.assertEqual((out, ran), (f"{list(range(0, 16, 2))} 1", list("567")))
        self.assertEqual(said, "towline: group g: 5 of 9 calls are reused")
        self.until(lambda: not os.listdir(self.home / "tmp"))

    def test_what_another_group_has_left_does_not_run(self):
        program = self.start_script(SWEEP)
        self.await_started(1)
        program.destroy()
        self.go()
        source = 'print(towline.Executor(group="other").submit(abs, -1).result())'
        self.assertEqual(self.run_script(source)[:2], ("1", []))


class ClusterTest(Contract, rig.OnCluster):
    def setUp(self):
        super().setUp()
        self.host(1)

    def where(self):
        return {"address": self.address}

    def command(self, *words):
        return self.towline(*words)

    def make_other_group(self):
        self.towline("submit", "--group", "g", "true")

    def test_running_calls_go_on_and_are_adopted(self):
        program = self.start_script(SWEEP)
        self.await_started(1)
        program.destroy()
        again = self.start_script(SWEEP)
        self.until(lambda: "reused" in again.err, again)
        self.go()
        self.assertEqual(self.finish(again).out, f"{list(range(0, 16, 2))} 1\n")
        self.assertEqual(sorted(self.words("ran")), ["6", "7"])
        self.assertNotIn("still running", again.err)

    def test_calls_that_are_not_adopted_are_named_and_ended(self):
        program = self.start_script(SWEEP)
        self.await_started(1)
        program.destroy()
        again = self.start_script("with open_pool() as pool: pool.submit(abs, -2)")
        self.until(lambda: "towline cancel g " in again.err, again)
        self.assertIn("--index=5", again.err)
        self.host(1)
        self.finish(again)
        self.until(lambda: not is_alive(self.words("started")[0]))

    def test_a_worker_with_another_copy_of_a_module_fails_the_call(self):
        source = """
            import deployed

            with open_pool(initializer=exec, initargs=[sys.argv[1]]) as pool:
                print(*pool.map(lambda _: deployed.f(), [0]))
            """
        (theirs := self.home / "site-packages").mkdir()
        (theirs / "deployed.py").write_text("def f(): return 1  # A comment.\ndef g(): pass")
        add = f"import sys; sys.path.insert(0, '{theirs}')"
        (mine := self.home / "mine").mkdir()
        (mine / "deployed.py").write_text("def f(): return 1")
        self.assertEqual(self.run_script(source, add, folder=mine)[0], "1")
        (mine / "deployed.py").write_text("def f(): return 22")
        program = self.start_script(source, add, folder=mine)
        self.finish(program, 1, "another version of the module `deployed`")
        (theirs / "deployed.py").write_text("def f(): return 22")
        self.assertEqual(self.run_script(source, add, folder=mine)[0], "22")
