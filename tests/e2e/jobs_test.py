"""The four jobs of docs/recipes.md, each from start to end."""

import os
import random
import signal
import subprocess

from fixture import HOLD, SANITIZED, TowlineTest, lines


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


class BatchThatGoesWrong(TowlineTest):
    # One process for each file. The 2,500th holds the run up, for the reboot.
    CONVERT = f"""
        echo "$1" >> ran
        case $1 in *[05]00.jpg) [ -e fixed ] || {{ echo "cannot decode $1" >&2; exit 9; }}; esac
        [ "$1" != in/2499.jpg ] || {{ {HOLD}; }}
        echo "$2"
    """
    MAP = ("map", "--data", "state", "--group", "thumbs")

    def make_files(self, numbers):
        names = [f"in/{number}.jpg" for number in numbers]
        for name in names:
            (self.home / name).touch()
        return names

    def convert(self, names, *flags):
        command = ["./convert", "{}", "{.}.png"]
        return self.start(*self.MAP, *flags, "--", *command, stdin=lines(names), local=True)

    def await_runs(self, count):
        """Waits in steps, so that a slow machine has the time, and without reading the file."""
        ran = self.home / "ran"
        for step in range(100, count, 100):
            self.until(lambda s=step: ran.exists() and ran.stat().st_size >= s * len("in/0.jpg\n"))
        self.until(lambda: len(self.words("ran")) >= count)

    def take_runs(self):
        runs = self.words("ran")
        (self.home / "ran").unlink()
        return runs

    def test_reboot_then_resume_then_retry(self):
        (self.home / "in").mkdir()
        script(self.home / "convert", self.CONVERT)
        names = self.make_files(range(5000))
        process = self.convert(names, "-j1")
        self.await_runs(2500)
        self.until(lambda: process.out.endswith("in/2498.png\n"), process)
        process.destroy()
        self.assertEqual(self.take_runs(), names[:2500])

        unfinished = names[2499:] + self.make_files(range(5000, 5050))
        names = names[:2499] + unfinished
        random.Random(7).shuffle(names)
        bad = [name for name in names if name.endswith(("000.jpg", "500.jpg"))]
        self.go()
        process = self.convert(names)
        self.await_runs(len(unfinished))
        run = self.finish(process, 1, says="10 of 5050 tasks failed")
        self.assertCountEqual(self.take_runs(), unfinished)
        self.assertTrue(run.out == lines(n[:-3] + "png" for n in names if n not in bad))

        failed = ["status", "--data", "state", "thumbs", "--failed"]
        why = {
            task["item"]: task["last_error_line"]
            for task in self.towline(*failed, "--json", local=True).objects
        }
        self.assertEqual(why, {name: f"cannot decode {name}" for name in bad})
        self.assertRegex(
            self.towline(*failed, local=True).out,
            r"\n500 +in/500.jpg +error .*exit code 9: cannot decode in/500.jpg\n",
        )

        (self.home / "fixed").touch()
        run = self.finish(self.convert(names, "--retry-failed"))
        self.assertCountEqual(self.take_runs(), bad)
        self.assertTrue(run.out == lines(name[:-3] + "png" for name in names))


class SweepFromASpreadsheet(TowlineTest):
    SHEET = (
        "\ufeffSweep for the paper;;\r\n;;\r\nLR;Batch Size;Note\r\n"
        '0,1;32;"plain, small"\r\n;;\r\n0,01;064;"two\nlines"\r\n1e-3;128;\r\n'
    )
    TRAIN = f"""
        mkdir "gpu$CUDA_VISIBLE_DEVICES" || exit
        echo "lr $1 batch $2 on $CUDA_VISIBLE_DEVICES"
        {HOLD}
        rmdir "gpu$CUDA_VISIBLE_DEVICES"
        echo "done $1"
    """

    def setUp(self):
        super().setUp()
        script(self.home / "train", self.TRAIN)

    def test_sweep_is_left_and_followed(self):
        self.serve()
        self.start("worker", "--exec", "--slots", 4, env={"CUDA_VISIBLE_DEVICES": "5,7"})
        flags = ["--csv", "--group", "sweep", "--resource", "gpu=1"]
        laptop = self.start("map", *flags, "./train", "{lr}", "{batch_size}", stdin=self.SHEET)
        self.await_started(2)
        self.until(lambda: self.group("sweep")["total"] == 3)
        laptop.send_signal(signal.SIGHUP)
        self.finish(laptop, 128 + signal.SIGHUP, says="detached")

        logs = self.start("logs", "sweep", "-f")
        self.until(lambda: logs.out.count("\n") == 2, logs)
        self.assertCountEqual([line[-4:] for line in logs.out.splitlines()], ["on 5", "on 7"])
        self.assertRegex(logs.out, r"\[1 LR=0,01 Batch Size=064 .*\] lr 0,01 batch 064 on")
        self.assertRegex(self.towline("status", "sweep").out, r"Running:\n.*\n0 .*LR=0,1 ")
        self.go()
        said = [
            line.partition("] ")[2].split(" on ")[0] for line in self.finish(logs).out.splitlines()
        ]
        begun = ["lr 0,1 batch 32", "lr 0,01 batch 064", "lr 1e-3 batch 128"]
        self.assertCountEqual(said, [*begun, "done 0,1", "done 0,01", "done 1e-3"])

    def test_grid_on_this_machines_gpus(self):
        grid = ["--param", "lr=1,2", "--param", "batch=8,16"]
        command = ["./train", "{lr}", "{batch}"]
        env = {"CUDA_VISIBLE_DEVICES": "2,3,4"}
        process = self.start("map", *grid, "--gpus", "2,4", *command, local=True, env=env)
        self.await_started(2)
        self.assertEqual(sorted(path.name for path in self.home.glob("gpu*")), ["gpu2", "gpu4"])
        self.go()
        self.assertRegex(
            self.finish(process).out, r"(?s)1 batch 8.*1 batch 16.*2 batch 8.*2 batch 16"
        )
        wanting = ["map", *grid, "--resource", "gpu=1", *command]
        self.towline(*wanting, local=True, status=2, says="this machine offers 0")

    def test_output_outlives_a_time_out_and_a_lost_worker(self):
        self.serve()
        worker = self.worker("doomed", "--adoption-grace", "1ms")
        chatty = ["sh", "-c", 'echo "$0 began"; echo "$0 warned" >&2; exec sleep 600']
        self.towline("submit", "--group", "g", "--timeout", "1s", *chatty, "slow")
        self.towline("submit", "--group", "g", "--at-most-once", *chatty, "lost")
        self.until(lambda: self.group("g")["failed"] == 1)
        self.until(lambda: self.towline("logs", "g", 1).err == "lost warned\n")
        worker.destroy()
        self.towline("wait", "g", status=1)
        self.restart()
        for index, name in enumerate(["slow", "lost"]):
            run = self.towline("logs", "g", index, says=f"{name} warned\ntowline: task {index} (")
            self.assertEqual(run.out, f"{name} began\n")
        failures = self.towline("status", "--failed", "--json").objects
        self.assertEqual([task["reason"] for task in failures], ["timed_out", "worker_lost"])


class NoSharedFilesystem(TowlineTest):
    """A task that is sent files runs in a scratch folder, so it can see no others."""

    FILES = ("--send", "shout", "--send", "{}", "--return", "out/{/.}.up")
    SHOUT = ("./shout", "{}", "out/{/.}.up")

    def setUp(self):
        super().setUp()
        self.serve()
        self.worker("w")
        script(
            self.home / "shout", '[ ! -e unsent ] && ! grep -q bad "$1" && tr a-z A-Z <"$1" >"$2"'
        )
        (self.home / "unsent").touch()
        (self.home / "in").mkdir()

    def write(self, **texts):
        for name, text in texts.items():
            (self.home / "in" / f"{name}.txt").write_text(text)
        return lines(f"in/{name}.txt" for name in texts)

    def returned(self, folder="out"):
        return {path.name: path.read_text() for path in (self.home / folder).iterdir()}

    def test_send_return_and_correct_an_input(self):
        items = self.write(a="small", b="bad", c="large" * 1_000_000)
        job = ["--group", "g", *self.FILES, *self.SHOUT]
        self.towline("map", *job, stdin=items, status=1, says="task 1 (in/b.txt) failed")
        self.assertTrue(self.returned() == {"a.up": "SMALL", "c.up": "LARGE" * 1_000_000})

        self.write(b="mended")
        (self.home / "in/a.txt").unlink()  # What has succeeded is not read again.
        self.towline("map", "--retry-failed", *job, stdin=items)
        self.assertEqual(self.returned()["b.up"], "MENDED")

        self.towline("wait", "g", "--return-to", "copy")
        self.assertTrue(self.returned("copy/out") == self.returned())

    def test_a_file_is_replaced_at_once(self):
        (self.home / "out").mkdir()
        (self.home / "out/a.up").write_text("OLD")
        with open(self.home / "out/a.up") as reader:
            self.towline("map", *self.FILES, *self.SHOUT, stdin=self.write(a="new"))
            self.assertEqual((reader.read(), self.returned()), ("OLD", {"a.up": "NEW"}))

    def test_a_path_cannot_leave_the_folder(self):
        flags = ["--return-to", "out", "--send", "shout", "--return", "{}"]
        for path in ["../escaped", str(self.home / "escaped")]:
            self.towline("map", *flags, "touch", stdin=path, status=2, says="escaped")
        (self.home / "out").mkdir()
        (self.home / "out/link").symlink_to(self.home)
        self.towline("map", *flags, "touch", stdin="link/escaped", status=1, says="link")
        self.assertFalse((self.home / "escaped").exists())

    def test_two_tasks_cannot_return_one_path(self):
        flags = ["--send", "{}", "--return", "out/same"]
        items = self.write(a="first", b="second")
        says = "task 1 (in/b.txt) failed to return its files: task 0 has returned out/same too"
        self.towline("map", *flags, "cp", "{}", "out/same", stdin=items, status=1, says=says)
        self.assertEqual(self.returned(), {"same": "first"})

    def test_items_that_would_return_one_path_are_caught_before_they_run(self):
        job = ["--return", "out/{/}", "touch", "out/{/}"]
        says = "items 1 and 3 would return the same path, out/x"
        for flags in [[], ["--dry-run"], ["--group", "g", "--detach"]]:
            self.towline("map", *flags, *job, stdin="a/x\na/y\nb/x\n", status=2, says=says)
        self.assertEqual(self.group("g")["total"], 2)

    def test_tasks_can_share_a_folder(self):
        flags = ["--send", "{}", "--return", "{//}/", "--return-to", "back"]
        self.towline("map", *flags, "true", stdin=self.write(a="1", b="2"))
        self.assertEqual(self.returned("back/in"), {"a.txt": "1", "b.txt": "2"})


class PipeCitizen(TowlineTest):
    def map(self, *arguments, **options):
        return self.start("map", *arguments, local=True, **options)

    def test_head_ends_an_endless_map(self):
        for flags in ["", "--unordered", "--line-buffer"]:
            pipeline = f"yes | towline map {flags} echo | head -3; echo ${{PIPESTATUS[1]}}"
            run = self.finish(self.spawn(["bash", "-c", pipeline]))
            self.assertEqual((run.out, run.err), ("y\ny\ny\n141\n", ""))
        self.assertEqual(os.listdir(self.home / "tmp"), [])

    def test_a_gibibyte_passes_through_bounded_memory(self):
        mebibytes = 64 if SANITIZED else 1024
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = self.map("head", "-c", "{}M", "/dev/zero", **pipes)
        process.stdin.write(b"%d\n" % mebibytes)
        process.stdin.flush()
        zeros = bytes(1 << 20)
        for _ in range(mebibytes):
            self.assertTrue(process.stdout.read(len(zeros)) == zeros)
        if not SANITIZED:
            self.assertLess(process.peak_mib(), 200)
        process.stdin.close()
        self.assertEqual(process.stdout.read(), b"")
        self.finish(process)

    def test_binary_output_is_untouched(self):
        data = random.Random(1).randbytes(300_000) + b"\r\n\0\xef\xbb\xbf"
        (self.home / "data").write_bytes(data)
        out = self.finish(self.map("cat", stdin="data\ndata\n")).out
        self.assertTrue(out.encode(errors="surrogateescape") == data * 2)

    def test_tasks_do_not_eat_the_list(self):
        process = self.map("--shell", "cat; echo {}", stdin=subprocess.PIPE, bufsize=0)
        for count in range(1, 4):
            process.stdin.write(b"item\n")
            self.until(lambda count=count: process.out == "item\n" * count, process)

    def test_file_names_arrive_intact(self):
        names = ["a  b", "it's", '"q"', "two\nlines", "$(touch x)`touch x`", "caf\udce9", "*", "\\"]
        for name in names:
            (self.home / name).write_text(name + "\0", errors="surrogateescape")
        items = "".join(name + "\0" for name in names)
        scripts = [["--shell", text] for text in ["cat {} | cat", "cat '{}'", 'cat "{}"', "cat"]]
        for command in [["cat"], ["--send", "{}", "cat"], *scripts]:
            self.assertEqual(self.finish(self.map("-0", *command, stdin=items)).out, items, command)
        self.assertFalse((self.home / "x").exists())
