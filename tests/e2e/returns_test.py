"""A named group replaces no file that the user has changed."""

import os

from changes import LARGE, NOTE, Changes
from fixture import HOLD


class Returns(Changes):
    COPY = ("--send", "{}", "--return", "out/{}", "sh", "-c", NOTE + 'cp "$0" out/')

    def test_an_edited_file_is_kept_and_a_missing_one_is_written(self):
        self.write("out/a", "from long ago")
        self.map(*self.COPY)
        self.assertEqual(self.read("out/a"), "A")
        self.edit_later("out/a", "mine")
        (self.home / "out/b").unlink()
        self.map(*self.COPY, says="kept out/a, which differs from what task 0 (a) returned")
        self.towline("wait", "--data", "state", "default", local=True, says="kept out/a")
        self.assertEqual((self.read("out/a"), self.read("out/b"), self.ran()), ("mine", "B", "ab"))
        self.assertCountEqual(os.listdir(self.home / "out"), "ab")

    def test_a_new_result_replaces_only_the_old_one(self):
        self.map(*self.COPY)
        self.write("a", "2")
        self.map(*self.COPY)
        self.assertEqual(self.read("out/a"), "2")
        self.write("a", "3")
        self.write("out/a", "mine")
        self.map(*self.COPY, status=2, says="would replace your changes to out/a")
        self.assertEqual(self.read("out/a"), "mine")
        (self.home / "out/a").unlink()
        self.map(*self.COPY)
        self.assertEqual(self.read("out/a"), "3")

    def test_a_file_made_while_the_task_runs_is_kept(self):
        job = [*self.COPY[:-1], f'cp "$0" out/; cd; {HOLD}']
        process = self.start("map", "--data", "state", *job, local=True, stdin="a\n")
        self.await_started(1)
        self.edit_later("out/a", "mine")
        self.go()
        self.finish(process, 1, says="out/a has changed since the task was submitted")
        self.assertEqual(self.read("out/a"), "mine")

    def test_an_output_in_a_sent_folder_is_no_input(self):
        job = ["--send", "{}", "--return", "{}/out", "cp", "{}/in", "{}/out"]
        for text in "12":  # The second time, the output is sent too.
            self.write("x/in", text)
            self.map(*job, stdin="x\n")
            self.edit_later("x/out", "mine")
            self.map(*job, stdin="x\n", says="kept x/out")
            self.assertEqual(self.read("x/out"), "mine")
            (self.home / "x/out").unlink()
            self.map(*job, stdin="x\n", says="running 0 items")
            self.assertEqual(self.read("x/out"), text)

    def test_an_edit_after_a_failure_is_kept(self):
        job = ["--return", "{}.o", "--shell", "grep -q good {} && cp {} {}.o"]
        self.map(*job, stdin="a\n", status=1)
        self.write("a", "good")
        self.write("a.o", "mine")
        self.map(*job, stdin="a\n", status=2, says="would replace your changes to a.o")

    def test_a_retry_does_not_write_over_an_edit(self):
        job = ["--return", "{}.o", "--shell", "grep good {} > {}.o"]
        self.map(*job, stdin="a\n", status=1)
        self.map("--retry-failed", *job, stdin="a\n", status=1)
        self.write("a.o", "mine")
        self.map("--retry-failed", *job, stdin="a\n", status=2, says="your changes to a.o")

    def test_an_old_file_that_is_moved_into_place_is_kept(self):
        self.write("mine/a", "mine")
        self.map(*self.COPY)
        (self.home / "out").rename(self.home / "made")
        (self.home / "mine").rename(self.home / "out")
        self.map(*self.COPY, status=1, says="out/a has changed")
        self.assertEqual(self.read("out/a"), "mine")

    def test_so_is_one_that_takes_the_place_of_a_replaced_file(self):
        for group, returned in [("file", "out/deep/{}"), ("folder", "out/")]:
            for name in ["out/deep/a", "mine/a"]:
                self.edit_later(name, name)
            job = ["--group", group, "--send", "{}", "--return", returned, "--shell"]
            job.append("mkdir -p out/deep; cp {} out/deep")
            self.map(*job, stdin="a\n")
            self.assertEqual(self.read("out/deep/a"), self.read("a"))
            (self.home / "out/deep").rename(self.home / group)
            (self.home / "mine").rename(self.home / "out/deep")
            self.map(*job, stdin="a\n", status=1, says="out/deep/a has changed")
            self.write("a", group)
            self.map(*job, stdin="a\n", status=2, says="your changes to out/deep/a")
            self.assertEqual(self.read("out/deep/a"), "mine/a")

    def test_after_a_detach_only_what_was_in_place_is_replaced(self):
        for name in ["out/a", "out/b", "other/out/a", "mine/a"]:
            self.write(name, name)
        self.edit_later("pause", "")
        self.serve()
        self.worker("w")
        self.towline("map", "--detach", "--group", "g", *self.COPY, stdin="a\nb\n")
        self.towline("wait", "g", "--index", 0)
        self.towline("wait", "g")
        self.towline("wait", "g", "--return-to", "other")
        self.assertEqual([self.read(n) for n in ["out/a", "out/b", "other/out/a"]], list("ABA"))
        (self.home / "out").rename(self.home / "made")
        (self.home / "mine").rename(self.home / "out")
        self.towline("wait", "g", status=1, says="out/a has changed")
        self.assertEqual(self.read("out/a"), "mine/a")

    def test_the_folder_does_not_keep_what_earlier_runs_sent_and_returned(self):
        for text in "1234":
            self.write("a", text * LARGE)
            self.map(*self.COPY, stdin="a\n")
        self.map(*self.COPY, stdin="a\n")
        blobs = [path for path in (self.home / "state/blobs").iterdir() if path.is_file()]
        self.assertEqual(len(blobs), 2)

    def test_a_file_that_goes_there_and_back(self):
        job = ["--send", "{}", "--return", "{}", "sh", "-c", NOTE + 'sed -i s/$/+/ "$0"']
        self.map(*job)
        self.map(*job, says="running 0 items")
        self.write("b", "new")
        self.map(*job)
        self.assertEqual((self.read("a"), self.read("b"), self.ran()), ("A+", "new+", "abb"))
