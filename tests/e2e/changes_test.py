"""A resumed `map` notices what has changed since, and harms none of it."""

import os
import shutil
import signal

from changes import LARGE, NOTE, Changes
from fixture import HOLD

KEEP = ("--if-unsure", "keep")
RERUN = ("--if-unsure", "rerun")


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
            "parts/a_1.csv": ["--shell", "cat parts/{}_*.csv"],
            "parts/a_2": ["--shell", "cat parts/{}_[0-9]"],
            "parts/x/a": ["--shell", "cat parts/*/{}"],
            "parts/a_3": ["echo", "parts/{}_*3"],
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
        self.map(*job, stdin="x\ny\n", status=2, says="y has changed since task 1 (y) ran")
        run = self.map(*KEEP, *job, stdin="x\ny\n", says="1 with a changed file (x/in)")
        self.assertEqual((run.out, self.ran()), ("21", "xxy"))
        self.assertIn("may not be its input (y)", run.err)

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

    def test_what_may_be_an_output_is_asked_about(self):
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
            says = f"{name} has changed since task 0"
            self.map("--group", name, *job, stdin="in,out\na,a.1\n", status=2, says=says)
            says = f"may not be its input ({name}); running 0 items"
            self.map(*KEEP, "--group", name, *job, stdin="in,out\na,a.1\n", says=says)
            self.assertEqual(self.read(name), "mine")

    def test_so_is_the_only_file_among_the_fields(self):
        self.write("old", "of an earlier run")
        job = ["--csv", "sh", "-c", '[ "$0" = 2 ] || echo made > "$1"', "{id}", "{out}"]
        rows = "id,out\n1,old\n2,new\n"
        self.map(*job, stdin=rows)
        for name in ["old", "new"]:
            self.write(name, "mine")
        self.map(*KEEP, *job, stdin=rows, says="2 with a changed file that may not be its input")
        self.assertEqual(self.read("old") + self.read("new"), "minemine")

    def test_a_field_that_is_edited_in_place_runs_again_if_asked(self):
        job = ["--csv", "sed", "-i", "s/$/{mark}/", "{file}"]
        rows = "file,mark\na,1\nb,2\n"
        self.map(*job, stdin=rows)
        self.write("a", "new")
        self.map(*job, stdin=rows, status=2, says="give --if-unsure rerun")
        self.map(*RERUN, *job, stdin=rows, says="1 with a changed file (a)")
        self.map(*job, stdin=rows, says="running 0 items")
        self.assertEqual(self.read("a") + self.read("b"), "new1B2")

    def test_what_a_wildcard_matches(self):
        job = ["--shell", "echo {} >> ran; cat in/{}_*"]
        for name in ["in/a_1", "in/*_1", "in/b_1"]:
            self.write(name, "1")
        self.map(*job, stdin="a\n*\nb\n")
        self.ran()
        self.write("in/a_2", "2")
        self.assertEqual((self.map(*job, stdin="a\n*\nb\n").out, self.ran()), ("1211", "a"))

    def test_a_folder_or_pattern_for_all_items_is_asked_about(self):
        litter = "touch $0/.lock; mkdir -p $0/__pycache__; date +%N > $0/__pycache__/x; "
        jobs = {
            "model": ["sh", "-c", litter + "cat $0/x.fa", "model"],
            "ref": ["--shell", "cat ref/*.fa; : {}"],
        }
        for name, job in jobs.items():
            self.write(f"{name}/x.fa", "1")
            job = ["--group", name, *job]
            self.map(*job)
            self.map(*job, says="running 0 items")
            self.write(f"{name}/x.fa", "22")
            self.map(*job, status=2, says="may or may not be its input")
            self.assertEqual(self.map(*RERUN, *job, stdin="a\n").out, "22")
            self.map(*job, status=2, says="has changed since task 1")
            self.assertEqual(self.map(*KEEP, *job).out, "221")
            self.map(*job, says="running 0 items")
            (self.home / name / "x.fa").unlink()
            self.map(*job, status=2, says="may or may not be its input")

    def test_also_if_it_is_a_link_that_leads_elsewhere_or_is_too_large(self):
        for version in "12":
            self.write(f"v{version}/{version}", "")
        link = self.home / "latest"
        link.symlink_to("v1")
        self.map("ls", "latest")
        link.unlink()
        link.symlink_to("v2")
        self.map("ls", "latest", status=2, says="latest has changed")
        for number in range(10_001):
            (self.home / f"v2/{number}").touch()
        self.map(*KEEP, "ls", "latest", says="cannot be checked (latest")

    def test_also_for_a_link_in_it_and_for_a_file_that_keeps_its_size_and_time(self):
        os.utime(self.write("v1/weights", "1"), (1, 1))
        (self.home / "model").mkdir()
        link = self.home / "model/current"
        link.symlink_to("../v1")
        self.map("ls", "model")
        self.edit_later("v2/weights", "2")
        os.utime(self.home / "v2/weights", (1, 1))
        link.unlink()
        link.symlink_to("../v2")
        self.map("ls", "model", status=2, says="model has changed")

    def test_an_item_below_a_folder_that_the_command_names(self):
        job = ["sh", "-c", 'cat "$0/$1"', "root"]
        self.write("root/x", "1")
        self.map(*job, stdin="x\n")
        self.write("root/y", "2")
        self.map(*job, stdin="x\ny\n", says="reusing 1 result; running 1 item: 1 new")
        self.write("root/x", "3")
        self.assertEqual(self.map(*job, stdin="x\ny\n").out, "32")

    def test_a_folder_of_logs_that_an_interrupted_task_wrote_last(self):
        self.write("logs/run", "")
        job = ["-j1", "sh", "-c", f'echo >> "$1/run"; [ "$0" != c ] || {{ {HOLD}; }}', "{}", "logs"]
        process = self.start("map", "--data", "state", *job, local=True, stdin="a\nb\nc\n")
        self.await_started(1)
        self.until(
            lambda: (
                self.towline("status", "--data", "state", "default", "--json", local=True).objects[
                    0
                ]["succeeded"]
                == 2
            )
        )
        process.send_signal(signal.SIGINT)
        self.finish(process, 130)
        self.go()
        self.map(*job, stdin="a\nb\nc\n", says="reusing 2 results; running 1 item")

    def test_but_not_one_of_results_or_of_the_items(self):
        for name in ["out/old", "in/a", "in/b"]:
            self.write(name, "1")
        job = ["sh", "-c", 'cp "$0" "$2"', "{}", "in", "out"]
        self.map(*job, stdin="in/a\nin/b\n")
        self.edit_later("out/a", "mine")
        self.write("in/c", "")
        self.map(*job, stdin="in/a\nin/b\nin/c\n", says="2 results; running 1 item: 1 new")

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
        self.edit_later("b", "new")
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

    def test_so_is_what_it_imports(self):
        files = {
            "tools/main.py": "import os, helper  # not from other\n"
            "from pack import (\n    member,\n)\n"
            "import sys\nsys.path.insert(0, 'src')\nimport inserted, on_path\n",
            "src/inserted.py": "",
            "lib/on_path.py": "",
            "train.py": "",
            "tools/helper.py": "import deep.er.est\n",
            "tools/deep/er/est.py": "",
            "tools/pack/__init__.py": "from .inner import *\n",
            "tools/pack/inner.py": "",
            "tools/pack/member.py": "",
            "tools/run.sh": '. "$(dirname "$0")/lib.sh"\n/usr/bin/python3 tools/main.py\n'
            "echo ' # ' && /usr/bin/python3 -m train\n",
            "tools/lib.sh": "",
            "inline.py": "",
        }
        for name, text in {**files, "tools/other.py": "", "tools/pack/other.py": ""}.items():
            self.write(name, text)
        self.env["PYTHONPATH"] = "lib"
        job = ["--shell", "sh tools/run.sh {} && /usr/bin/python3 -c 'import inline'"]
        self.map(*job)
        for name, text in files.items():
            self.write(name, text + "# edited")
            self.map(*job, status=2, says=f"before {name} was changed")
            self.write(name, text)
        for name in ["tools/other.py", "tools/pack/other.py"]:
            self.write(name, "# edited")
        self.map(*job, says="reusing 2 results; running 0 items")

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
