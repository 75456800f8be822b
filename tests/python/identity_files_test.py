"""Which files a call names, and which changes of those make it run again."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import numpy
import pandas

import towline
from towline.executor.identity import Ledger, Unidentifiable, files, observe, record
from towline.executor.identity.identifier import Identifier

LARGE = 4 * 1024 * 1024 + 1


def write(name, text=""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def append(name):
    with open(name, "a") as file:
        file.write("line\n")


class FilesTest(unittest.TestCase):
    def setUp(self):
        self.top = Path(self.enterContext(tempfile.TemporaryDirectory())).resolve()
        (self.top / "first").mkdir()
        self.enterContext(contextlib.chdir(self.top / "first"))
        self.identifier = Identifier(lambda _: None, (), [])
        self.records = []

    def paths(self, *arguments):
        return self.identifier.value(arguments).paths

    def names(self, *arguments):
        return [files.name_of(path) for path in self.paths(*arguments)]

    def ask(self, *arguments, call=b"call"):
        ledger = Ledger()
        for earlier in self.records:
            ledger.add(earlier)
        return ledger.revision(call, self.paths(*arguments))

    def changed(self, *arguments, call=b"call"):
        return self.ask(*arguments, call=call)[1]

    def run_call(self, *arguments, does=lambda: None, call=b"call", worker=contextlib.nullcontext):
        revision, paths = self.ask(*arguments, call=call)[0], self.paths(*arguments)
        with worker():
            before = observe(paths)
            does()
            self.records.append(record(call, revision, before))
        return revision


class NamingTest(FilesTest):
    def test_paths_and_strings_that_name_files_are_found_at_any_depth(self):
        for name in "a", "b", "c", "d", "e", "in/f":
            write(name)
        frame = pandas.DataFrame({"file": ["d"] + ["none"] * 100})
        arguments = (
            {"key": ["a", Path("absent")]},
            {"b"},
            numpy.array(["c"]),
            frame,
            numpy.str_("e"),
        )
        self.assertEqual(self.names(*arguments), ["a", "absent", "b", "c", "d", "e"])
        self.assertEqual(self.names("in/*.csv"), ["in"])
        write("zebra")
        self.assertEqual(self.names("in/f*", "ze*", "*", "zz*", "a * b"), ["in", "in/f*", "ze*"])
        self.assertEqual(self.names(os.path.abspath("in/f")), [os.path.abspath("in/f")])
        self.assertEqual(
            self.names("", "/", "in/g", "a/\0", "/\ud800", "/dev/null", "a/" * 3000), []
        )

    def test_an_item_keeps_its_key_when_its_file_comes_or_goes(self):
        items = ["a", ("a", 1), *map(str, range(2000))]
        without = self.identifier.items(items)
        write("a")
        first, second, *rest = self.identifier.items(items)
        self.assertEqual([first.digest, second.digest, *rest], without)
        self.assertEqual({first.paths, second.paths}, {(f"{os.getcwd()}/./a",)})

    def test_code_names_files_but_its_keys_and_separators_do_not(self):
        for name in "config.yaml", "data/1.csv", "loss/x", "mode":
            write(name)

        def trial(n, row):
            return "/".join(["config.yaml", f"data/{n}.csv", ".", row["loss"]]), open(mode=n)

        paths = self.identifier.function(trial).paths
        self.assertEqual([*map(files.name_of, paths)], ["config.yaml", "data"])

    def test_names_are_looked_up_in_the_folders_of_the_code_and_of_the_arguments(self):
        write("data/raw/a.csv"), write("data/b.csv"), write("more/raw/a.csv")

        def trial(folder, name):
            return Path("data", "raw", "a.csv"), Path(folder, "raw", "a.csv"), Path("data", name)

        known = self.identifier.function(trial)
        self.assertIn("data/raw/a.csv", map(files.name_of, known.paths))
        [item] = self.identifier.items([("more", "b.csv")], known)
        self.assertLess({"data/b.csv", "more/raw/a.csv"}, {*map(files.name_of, item.paths)})

    def test_too_many_files_are_a_reason(self):
        names = [f"{n}.txt" for n in range(513)]
        for name in names:
            write(name)
        self.assertEqual(len(self.paths(names[1:])), 512)
        with self.assertRaisesRegex(Unidentifiable, "over 512 files"):
            self.paths(names)

    def test_a_worker_imports_little(self):
        code = "import sys, towline.executor.identity; print(*sys.modules)"
        environment = {"PYTHONPATH": str(Path(towline.__file__).parents[1])}
        output = subprocess.check_output([sys.executable, "-BSc", code], env=environment, text=True)
        self.assertEqual({"dis", "json", "logging", "pickle"} & {*output.split()}, set())


class ChangeTest(FilesTest):
    def test_a_small_file_counts_by_content_and_no_revision_returns(self):
        write("a", "1")
        revisions = [self.run_call("a")]
        os.utime("a", (1, 1))
        self.assertEqual(self.ask("a"), (b"", None))
        for text in "2121":
            write("a", text)
            os.utime("a", (1, 1))
            self.assertEqual(self.changed("a"), "a")
            self.assertEqual(self.ask("a"), self.ask("a"))  # So a running call is adopted.
            revisions.append(self.run_call("a"))
            self.assertEqual(self.ask("a"), (revisions[-1], None))
        self.assertEqual(len({*revisions}), 5)
        self.assertEqual(self.ask("a", call=b"other"), (b"", None))

    def test_a_digest_is_not_kept_while_a_write_could_leave_the_times_as_they_are(self):
        write("a", "1")
        status = os.stat("a")
        with (
            mock.patch("os.stat", return_value=status),
            mock.patch("time.time_ns", return_value=status.st_ctime_ns),
        ):
            before = files.look_at("a")
            with open("a", "w") as file:
                file.write("2")
            self.assertNotEqual(files.look_at("a").state, before.state)

    def test_a_large_file_counts_by_size_and_times(self):
        write("a", "x" * LARGE)
        self.run_call("a")
        shutil.copy2("a", "copy")
        os.replace("copy", "a")
        self.assertIsNone(self.changed("a"))
        os.utime("a", (1, 1))
        self.assertEqual(self.changed("a"), "a")

    def test_a_folder_counts_by_its_entries_without_hidden_ones(self):
        write("in/deep/a", "1")
        os.symlink("..", "in/deep/circle")
        self.run_call("in")
        write("in/.hidden")
        self.assertIsNone(self.changed("in"))
        for change in lambda: write("in/deep/a", "2"), lambda: write("in/b"), Path("in/b").unlink:
            change()
            self.assertEqual(self.changed("in"), "in")
            self.run_call("in")

    def test_a_wildcard_counts_by_what_it_matches(self):
        for wildcard, folder in ("*.csv", ""), ("*/*.csv", "in/"), ("**/*.csv", "in/deep/"):
            write(f"{folder}a.csv", "1")
            self.run_call(wildcard)
            write(f"{folder}other.txt")
            self.assertIsNone(self.changed(wildcard))
            for name in "a", "b":
                write(f"{folder}{name}.csv", "2")
                self.assertEqual(self.changed(wildcard), wildcard)
                self.run_call(wildcard)

    def test_a_large_folder_that_many_calls_read_or_write(self):
        for n in range(1000):
            write(f"in/{n}"), write(f"out/{n}")
        calls = [bytes([n]) for n in range(8)]
        for call in calls:
            self.run_call("in", "out", call=call, does=lambda c=call: write(f"out/new{c[0]}"))
        self.assertEqual({self.changed("in", "out", call=call) for call in calls}, {None})
        append("in/999")
        self.assertEqual({self.changed("in", "out", call=call) for call in calls}, {"in"})

    def test_an_input_that_is_gone_is_no_change_but_one_that_has_appeared_is(self):
        write("a")
        self.run_call(Path("a"), Path("b"))
        os.remove("a")
        self.assertIsNone(self.changed(Path("a"), Path("b")))
        write("b")
        self.assertEqual(self.changed(Path("a"), Path("b")), "b")

    def test_what_a_call_does_to_its_own_input_is_no_change(self):
        write("edited", "1"), write("packed", "1")
        self.run_call("edited", "packed", does=lambda: (append("edited"), os.remove("packed")))
        self.assertIsNone(self.changed("edited", "packed"))
        write("packed", "2")
        self.assertEqual(self.changed("edited", "packed"), "packed")
        write("edited", "2")
        self.assertEqual(self.changed("edited", "packed"), "edited")

    def test_outputs_are_not_watched(self):
        write("own/input")
        arguments, outputs = (Path("a"), "b", "own"), ("a", "b", "own/output")
        self.run_call(*arguments, does=lambda: [*map(write, outputs)])
        for name in outputs:
            append(name)
        self.assertIsNone(self.changed(*arguments))
        append("own/input")
        self.assertEqual(self.changed(*arguments), "own")

    def test_what_several_calls_write_is_watched_only_by_those_that_read_it(self):
        write("log"), os.mkdir("out")
        for call in b"1", b"2":
            self.run_call(
                "log", "out", call=call, does=lambda c=call: (append("log"), write(f"out/{c}"))
            )
        self.run_call("out", call=b"reader")
        append("log"), write("out/of a call that was killed")
        self.assertEqual([self.changed("log", "out", call=c) for c in (b"1", b"2")], [None, None])
        self.assertEqual(self.changed("out", call=b"reader"), "out")

    def test_one_edit_under_several_calls_does_not_make_an_input_an_output(self):
        write("a", "1")
        before = observe(self.paths("a"))
        write("a", "2")
        self.records += [record(call, b"", before) for call in (b"call", b"other")]
        write("a", "3")
        self.assertEqual(self.changed("a"), "a")

    def test_a_copied_checkout_has_the_same_files(self):
        write("a", "1"), write("in/b", "2")
        self.run_call("a", Path("in"))
        shutil.copytree(".", self.top / "second", copy_function=shutil.copy)
        os.chdir(self.top / "second")
        self.assertEqual(self.ask("a", Path("in")), (b"", None))
        write("in/b", "3")
        self.assertEqual(self.changed("a", Path("in")), "in")

    def test_a_damaged_record_is_refused(self):
        for damaged in b"", b"[2]", b"\xff", b'[2,"","","",0,{}]':
            with self.assertRaisesRegex(ValueError, "damaged"):
                Ledger().add(damaged)


class ClusterTest(FilesTest):
    @contextlib.contextmanager
    def elsewhere(self):
        """A worker on another machine has the folder `theirs` in place of the caller's."""
        (self.top / "theirs").mkdir(exist_ok=True)
        os.rename(self.top / "first", self.top / "away")
        os.rename(self.top / "theirs", self.top / "first")
        with mock.patch.object(files, "machine", return_value="another"):
            yield
        os.rename(self.top / "first", self.top / "theirs")
        os.rename(self.top / "away", self.top / "first")

    def test_a_file_that_only_one_side_has_is_no_change(self):
        write("mine"), write(self.top / "theirs/yours")
        self.run_call("mine", Path("yours"), worker=self.elsewhere)
        self.assertEqual(self.ask("mine", Path("yours")), (b"", None))

    def test_a_worker_with_another_copy_runs_again_once_for_each_change(self):
        write(self.top / "theirs/a", "theirs")
        write("a", "0")
        self.run_call("a", worker=self.elsewhere)
        for text in "12":
            write("a", text)
            self.assertEqual(self.changed("a"), "a")
            revision = self.run_call("a", worker=self.elsewhere)
            self.assertEqual(self.ask("a"), (revision, None))
