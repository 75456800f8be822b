"""A resumed `map` notices what has changed since, and harms none of it."""

import os
import shutil
import signal

from fixture import HOLD, TowlineTest

# Shell text for tasks: note the run of item $0 where a scratch folder does not hide it.
NOTE = 'echo "$0" >> "$HOME/ran"; '
LARGE = 5 << 20


class Changes(TowlineTest):
    def write(self, name, text):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def read(self, name):
        return (self.home / name).read_text()

    def setUp(self):
        super().setUp()
        self.write("a", "A")
        self.write("b", "B")

    def map(self, *arguments, stdin="a\nb\n", **options):
        return self.towline(
            "map", "--data", "state", *arguments, local=True, stdin=stdin, **options
        )

    def ran(self):
        """The items that have run since the last call."""
        items = "".join(sorted(self.words("ran")))
        self.write("ran", "")
        return items


class Inputs(Changes):
    CAT = ("sh", "-c", NOTE + 'cat "$0"')

    def test_an_edited_file_runs_again_and_keeps_its_index(self):
        self.assertEqual((self.map(*self.CAT).err, self.ran()), ("", "ab"))
        self.write("b", "C")
        self.write("c", "D")
        says = "reusing 1 result; running 2 items: 1 new, 1 with a changed file (b)"
        self.assertEqual(self.map(*self.CAT, stdin="a\nb\nc\n", says=says).out, "ACD")
        self.assertEqual(self.map(*self.CAT, says="reusing 2 results; running 0 items").out, "AC")
        self.assertEqual(self.ran(), "bc")
        self.assertEqual(self.towline("wait", "--data", "state", "default", local=True).out, "ACD")

    def test_content_counts_and_times_do_not(self):
        self.map(*self.CAT)
        before = (self.home / "a").stat()
        os.utime(self.write("a", "X"), ns=(before.st_atime_ns, before.st_mtime_ns))
        os.utime(self.home / "b", (1, 1))
        self.assertEqual((self.map(*self.CAT).out, self.ran()), ("XB", "aab"))

    def test_a_large_file_is_known_by_its_times(self):
        job = ["sh", "-c", NOTE + 'tail -c 1 "$0"']
        first, second = (self.write(name, "x" * LARGE) for name in "ab")
        self.map(*job)
        before = first.stat()
        os.utime(self.write("a", "x" * (LARGE - 1) + "y"), ns=(0, before.st_mtime_ns))
        shutil.copy2(second, self.home / "copy")
        (self.home / "copy").replace(second)
        self.assertEqual((self.map(*job).out, self.ran()), ("yx", "aab"))

    def test_a_field_a_folder_and_a_word_name_files_too(self):
        self.write("tree/deep/leaf", "L")
        self.write("in/z.txt", "Z")
        job = ["--csv", "--shell", "echo {id} >> ran; cat in/{id}.txt; grep -r . {path}; true"]
        rows = "id,path\nx,a\ny,tree\nz,.\n"
        self.map(*job, stdin=rows)
        for name, item in [("a", "x"), ("tree/deep/leaf", "y"), ("in/z.txt", "z"), ("b", "")]:
            self.ran()
            self.write(name, "new")
            self.map(*job, stdin=rows)
            self.assertEqual(self.ran(), item, name)

    def test_what_a_task_does_to_its_input_is_no_change(self):
        for group, program in [("edit", "sed -i s/$/+/"), ("remove", "gzip -f")]:
            job = ["--group", group, "sh", "-c", f'{NOTE} {program} "$0"']
            self.map(*job)
            self.map(*job, says="reusing 2 results; running 0 items")
            self.write("a", "new")
            self.map(*job)
            self.assertEqual(self.ran(), "aab")

    def test_outputs_and_shared_logs_are_no_inputs(self):
        self.write("log", "")
        self.write("common", "")
        script = "echo {in} | tee -a {log} common >> ran; cp {in} {out}; cp {in} {in}.2"
        job = ["--csv", "-j1", "--shell", script]
        rows = "in,out,log\na,a.1,log\nb,b.1,log\n"
        self.map(*job, stdin=rows)
        for name in ["a.1", "b.2", "log", "common"]:
            self.write(name, "mine")
        self.map(*job, stdin=rows)
        self.assertEqual((self.ran(), self.read("a.1"), self.read("b.2")), ("ab", "mine", "mine"))

    def test_however_a_word_names_it(self):
        jobs = {
            "in/a.fa": ["grep", "-c", ">", "in/{}.fa"],
            "in/a.fq": ["--shell", "grep -c '>' in/{}.fq"],
            "deep/a/leaf": ["grep", "-r", ".", "deep/{}"],
            "my files/a": ["--shell", 'cat "my files"/{}'],
            "day=1/a": ["--shell", "cat day=1/{}"],
            "a.home": ["--shell", "cat ~/{}.home"],
            "sub/a.txt": ["--shell", "cd sub && cat {}.txt"],
            "dir/a/x.txt": ["--shell", "cd dir/{} && cat *.txt"],
            "up/down/a": ["--shell", "cd up && cd down && cat {}"],
            "in/a.log": ["--shell", 'echo "==> in/{}.log"; cat in/{}.log'],
            "in/a.txt": ["gzip", "-f", "in/{}.txt"],
        }
        for name, job in jobs.items():
            with self.subTest(name):
                self.write(name, ">old")
                self.map("--group", name, *job, stdin="a\n")
                self.map("--group", name, *job, stdin="a\n", says="running 0 items")
                self.write(name, ">newer")
                self.map("--group", name, *job, stdin="a\n", says="1 with a changed file")

    def test_a_folder_that_its_task_writes_into(self):
        job = ["sh", "-c", NOTE + 'tee "$0/out" < "$0/in"']
        for name in ["x/in", "y/in"]:
            self.write(name, "1")
        self.map(*job, stdin="x\ny\n")
        for name in ["x/in", "y/out", "y/of a later step"]:
            self.write(name, "2")
        run = self.map(*job, stdin="x\ny\n", says="1 with a changed file (x/in)")
        self.assertEqual((run.out, self.ran()), ("21", "xxy"))
        self.assertIn("may be its output (y)", run.err)

        for number in range(300):
            self.write(f"z/{number}", "")
        self.write("z/in", "")
        self.map(*job, stdin="z\n")
        self.map(*job, stdin="z\n", says="cannot be checked (z)")

    def test_a_folder_of_results_and_one_that_is_named_by_chance_are_no_inputs(self):
        self.write("out/old", "")
        self.write("test/old", "")
        job = ["--csv", "-j1", "--shell", "echo {in} >> ran; cp {in} {to}"]
        rows = "in,to,split\na,out,test\nb,out,train\n"
        self.map(*job, stdin=rows)
        for name in ["out/a", "out/old", "test/new"]:
            self.write(name, "mine")
        self.map(*job, stdin=rows)
        self.assertEqual(self.ran(), "ab")

    def test_what_may_be_an_output_is_named_and_left_alone(self):
        jobs = {
            "a.1": ["--csv", "cp", "{in}", "{out}"],
            "a.2": ["--csv", "cp", "{in}", "{in}.2"],
            "a.3": ["--csv", "echo", "{in}.3"],
        }
        self.write("a.1", "of an earlier run")
        self.write("a.2", "of an earlier run")
        for name, job in jobs.items():
            self.map("--group", name, *job, stdin="in,out\na,a.1\n")
            self.write(name, "mine")
            says = f"may be its output ({name}); running 0 items"
            self.map("--group", name, *job, stdin="in,out\na,a.1\n", says=says)
            self.assertEqual(self.read(name), "mine")

    def test_so_is_the_only_file_among_the_fields(self):
        self.write("old", "of an earlier run")
        job = ["--csv", "sh", "-c", '[ "$0" = 2 ] || echo made > "$1"', "{id}", "{out}"]
        rows = "id,out\n1,old\n2,new\n"
        self.map(*job, stdin=rows)
        for name in ["old", "new"]:
            self.write(name, "mine")
        self.map(*job, stdin=rows, says="2 with a new or changed file that may be its output")
        self.assertEqual(self.read("old") + self.read("new"), "minemine")

    def test_neither_the_store_nor_a_neighbour_is_an_input(self):
        self.map("--group", "whole", "ls", stdin=f"{self.home}/in\n", status=1)
        self.write("in/a", "")
        self.map("--group", "whole", "ls", stdin=f"{self.home}/in\n", says="changed file")
        self.map("--group", "part", "echo", "{//}", "{/}", stdin="in/a\n")
        self.write("in/b", "")
        self.map("--group", "part", "echo", "{//}", "{/}", stdin="in/a\n", says="running 0 items")
        inside = ["map", "--data", "in/state", "ls"]
        self.towline(*inside, local=True, stdin="in\n")
        self.towline(*inside, local=True, stdin="in\n", says="1 result; running 0 items")

    def test_an_item_that_is_only_written_to_is_an_output(self):
        self.map("--shell", "echo made > {}")
        self.write("a", "mine")
        self.map("--shell", "echo made > {}")
        self.assertEqual(self.read("a"), "mine")

    def test_a_file_that_comes_runs_and_one_that_goes_is_named(self):
        self.map(*self.CAT, stdin="a\nc\n", status=1)
        self.map(*self.CAT, stdin="a\nc\n", status=1, says="reusing 2 results: 1 failed;")
        self.write("c", "C")
        (self.home / "a").unlink()
        run = self.map(*self.CAT, stdin="a\nc\n", says="gone or cannot be checked (a)")
        self.assertEqual(run.out, "AC")

    def test_at_most_once_is_asked_first(self):
        self.map("--at-most-once", *self.CAT)
        self.write("a", "new")
        self.map("--at-most-once", *self.CAT, status=2, says="a has changed")
        self.assertEqual(self.ran(), "ab")
        self.assertEqual(self.map("--retry-failed", says="changed file (a)").out, "newB")

    def test_sent_files(self):
        job = ["--send", "{}", "sh", "-c", NOTE + 'tail -c 1 "$0"']
        self.write("b", "x" * LARGE)
        self.map(*job)
        self.map(*job, says="running 0 items")
        self.write("a", "1")
        self.write("b", "x" * (LARGE - 1) + "2")
        self.assertEqual((self.map(*job).out, self.ran()), ("12", "aabb"))

    def test_a_sent_file_that_its_worker_could_not_see_is_not_new(self):
        job = ["--send", "{}", "cat", "{/}"]
        self.serve()
        items = {"stdin": f"{self.home}/a\n"}
        self.towline("map", "--detach", "--group", "g", *job, **items)
        (self.home / "a").rename(self.home / "hidden")
        self.worker("w")
        self.assertEqual(self.towline("wait", "g").out, "A")
        (self.home / "hidden").rename(self.home / "a")
        self.towline("map", "--group", "g", *job, **items, says="1 result; running 0 items")

    def test_an_unfinished_task_gets_the_file_as_it_is_now(self):
        job = ["-j1", "--send", "{}", "sh", "-c", f'cat "$0"; cd; {HOLD}']
        process = self.start("map", "--data", "state", *job, local=True, stdin="a\nb\n")
        self.await_started(1)
        process.send_signal(signal.SIGINT)
        self.finish(process, 130)
        self.write("b", "new")
        self.go()
        says = "running 2 items: 1 unfinished, 1 with a changed file (b)"
        self.assertEqual(self.map(*job, says=says).out, "Anew")

    def test_a_handler_runs_again_for_a_file_that_is_newer_than_its_result(self):
        self.map("--handler", "echo")
        finished = self.write("clock", "").stat().st_ctime + 0.1
        self.until(lambda: self.write("b", "new").stat().st_ctime > finished)
        self.map("--handler", "echo", says="reusing 1 result; running 1 item: 1 with a changed")


class Scripts(Changes):
    def test_an_edited_script_is_another_command(self):
        self.env["PATH"] += f":{self.home}/bin"
        jobs = {
            "run.sh": ["./run.sh"],
            "plain": ["sh", "plain"],
            "piped.sh": ["--shell", "cat {}|./piped.sh"],
            "bin/tool": ["tool"],
            "home.sh": ["--shell", "~/home.sh"],
            "here.sh": ["--shell", "$PWD/here.sh"],
            "my tool": ["--shell", '"./my tool"'],
            "sub/inner.sh": ["--shell", "cd sub && ./inner.sh"],
            "settings": ["grep", "-v", "--file=settings"],
        }
        for name, job in jobs.items():
            with self.subTest(name):
                self.write(name, "#!/bin/sh\necho old\n").chmod(0o755)
                self.map("--group", name, *job)
                os.utime(self.home / name, (1, 1))
                self.map("--group", name, *job, says="reusing 2")
                self.write(name, "#!/bin/sh\necho new\n")
                self.map("--group", name, *job, status=2, says=f"{name} was changed; give --retry")

    def test_an_edit_during_the_run_excuses_no_later_one(self):
        script = self.write("job", HOLD)
        process = self.start(
            "map", "--data", "state", "-j2", "sh", "job", local=True, stdin="a\nb\n"
        )
        self.await_started(2)
        os.utime(script, (1, 1))
        self.go()
        self.finish(process)
        self.map("sh", "job", says="reusing 2")
        self.write("job", "echo new")
        self.map("sh", "job", status=2, says="job was changed")

    def test_a_file_of_the_command_that_comes_is_named_unless_tasks_made_it(self):
        job = ["--shell", "[ -f extra ] && cat extra; echo {} | tee -a log"]
        self.map(*job)
        self.assertNotIn("come or gone", self.map(*job).err)
        self.write("extra", "")
        self.map(*job, says="names extra, which has come or gone")

    def test_wait_does_not_run_the_rest_with_another_script(self):
        self.write("job.sh", HOLD)
        process = self.start("map", "--data", "state", "sh", "job.sh", local=True, stdin="a\n")
        self.await_started(1)
        process.send_signal(signal.SIGINT)
        self.finish(process, 130)
        self.write("job.sh", "echo new")
        refused = {"status": 2, "says": "job.sh was changed"}
        self.towline("wait", "--data", "state", "default", local=True, **refused)

    def test_a_corrected_script_keeps_what_has_succeeded(self):
        self.write("run.sh", '[ "$1" = a ] && echo old')
        self.map("sh", "run.sh", status=1)
        self.write("run.sh", "echo new")
        says = "keeping 1 result that the group made before run.sh was changed"
        self.assertEqual(self.map("--retry-failed", "sh", "run.sh", says=says).out, "old\nnew\n")
        self.assertEqual(self.map("sh", "run.sh").out, "old\nnew\n")
        self.assertEqual(self.map("--fresh", "sh", "run.sh").out, "new\nnew\n")


class Returns(Changes):
    COPY = ("--send", "{}", "--return", "out/{}", "sh", "-c", NOTE + 'cp "$0" out/')

    def test_an_edited_file_is_kept_and_a_missing_one_is_written(self):
        self.write("out/a", "from long ago")
        self.map(*self.COPY)
        self.assertEqual(self.read("out/a"), "A")
        finished = self.write("clock", "").stat().st_ctime + 0.1
        self.until(lambda: self.write("out/a", "mine").stat().st_ctime > finished)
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
        started = (self.home / "started").stat().st_ctime + 0.1
        self.until(lambda: self.write("out/a", "mine").stat().st_ctime > started)
        self.go()
        self.finish(process, 1, says="out/a has changed since the task was submitted")
        self.assertEqual(self.read("out/a"), "mine")

    def test_an_output_in_a_sent_folder_is_no_input(self):
        job = ["--send", "{}", "--return", "{}/out", "cp", "{}/in", "{}/out"]
        for text in "12":  # The second time, the output is sent too.
            self.write("x/in", text)
            self.map(*job, stdin="x\n")
            finished = self.write("clock", "").stat().st_ctime + 0.1
            self.until(lambda t=finished: self.write("x/out", "mine").stat().st_ctime > t)
            self.map(*job, stdin="x\n", says="kept x/out")
            self.assertEqual(self.read("x/out"), "mine")
            (self.home / "x/out").unlink()
            self.map(*job, stdin="x\n", says="running 0 items")
            self.assertEqual(self.read("x/out"), text)

    def test_an_edit_after_a_failure_is_kept(self):
        job = ["--return", "{}.o", "--shell", "grep -q good {} && cp {} {}.o"]
        self.map(*job, stdin="a\n", status=1)
        finished = self.write("a", "good").stat().st_ctime + 0.1
        self.until(lambda: self.write("a.o", "mine").stat().st_ctime > finished)
        self.map(*job, stdin="a\n", status=2, says="would replace your changes to a.o")

    def test_a_retry_does_not_write_over_an_edit(self):
        job = ["--return", "{}.o", "--shell", "grep good {} > {}.o"]
        self.map(*job, stdin="a\n", status=1)
        self.map("--retry-failed", *job, stdin="a\n", status=1)
        finished = self.write("clock", "").stat().st_ctime + 0.1
        self.until(lambda: self.write("a.o", "mine").stat().st_ctime > finished)
        self.map("--retry-failed", *job, stdin="a\n", status=2, says="your changes to a.o")

    def test_an_old_file_that_is_moved_into_place_is_kept(self):
        self.write("mine/a", "mine")
        self.map(*self.COPY)
        (self.home / "out").rename(self.home / "made")
        (self.home / "mine").rename(self.home / "out")
        self.map(*self.COPY, status=1, says="out/a has changed")
        self.assertEqual(self.read("out/a"), "mine")

    def test_a_file_that_goes_there_and_back(self):
        job = ["--send", "{}", "--return", "{}", "sh", "-c", NOTE + 'sed -i s/$/+/ "$0"']
        self.map(*job)
        self.map(*job, says="running 0 items")
        self.write("b", "new")
        self.map(*job)
        self.assertEqual((self.read("a"), self.read("b"), self.ran()), ("A+", "new+", "abb"))


class Expiry(TowlineTest):
    def expire(self, group):
        expired = f"group `{group}` expired at 20"
        self.until(lambda: expired in self.start_and_wait("status", group).err)

    def start_and_wait(self, *arguments):
        process = self.start(*arguments)
        process.wait()
        return process

    def setUp(self):
        super().setUp()
        self.serve()
        self.worker("w")

    def test_an_index_is_not_handed_out_again(self):
        self.towline("submit", "--group", "jobs", "--keep", "1ms", "echo", "first")
        self.expire("jobs")
        self.restart()
        run = self.towline(
            "submit", "--group", "jobs", "--key", "k", "echo", "next", says="expired"
        )
        self.assertEqual(run.out, "jobs:1\n")
        expired = {"status": 3, "says": "task 0 of group `jobs` expired at 20"}
        self.towline("wait", "jobs", "--index", 0, **expired)
        self.towline("submit", "--after", "jobs:0", "true", **expired)
        self.towline("submit", "--after", "jobs", "true")
        self.assertEqual(self.towline("wait", "jobs").out, "next\n")
        self.assertEqual(self.towline("logs", "jobs", "-f").out, "next\n")
        self.towline("wait", "default")

    def test_map_says_that_its_group_has_expired(self):
        job = ["--group", "g", "--shell", "echo {#}{}; [ {} = a ]"]
        self.towline("map", "--detach", "--keep", "1s", *job, stdin="a\nb\n")
        self.expire("g")
        run = self.towline("map", *job, stdin="a\nb\n", status=1, says="`g` expired at 20")
        self.assertEqual(run.out, "3a\n4b\n")
        self.assertEqual(self.towline("map", "--retry-failed", *job[:2], "echo").out, "3a\nb\n")
        self.assertEqual(self.towline("map", "--fresh", *job, stdin="a\n").out, "1a\n")
