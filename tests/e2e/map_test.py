"""`towline map` with no server, and the command line as such."""

import os
import pty
import select
import signal
import subprocess

from fixture import HOLD, SANITIZED, TOWLINE, TowlineTest, is_alive, lines


class LocalTest(TowlineTest):
    def map(self, *arguments, **options):
        return self.towline("map", *arguments, local=True, **options)

    def start_map(self, *arguments, **options):
        return self.start("map", *arguments, local=True, **options)


class Usage(LocalTest):
    def test_version(self):
        self.assertEqual(self.towline("--version", local=True).out, "towline 0.1.0\n")

    def test_every_subcommand_has_help_with_an_example(self):
        listing = self.towline("--help", local=True).out.split("\n\n")[2]
        names = [line.split()[0] for line in listing.splitlines()]
        self.assertGreaterEqual(len(names), 11)
        for name in names:
            example = self.towline(name, "--help", local=True).out.partition("Example:")[2]
            self.assertIn(f"towline {name}", example)

    def test_mistakes_are_named(self):
        for arguments, says in [
            (["mpa"], "no subcommand `mpa`"),
            (["map"], "give a command"),
            (["map", "--jbos", "2", "true"], "--jbos"),
            (["map", "-j", "0", "true"], "-j must be"),
            (["map", "--timeout", "soon", "true"], "--timeout `soon`"),
            (["map", "--handler", "echo", "true"], "not both"),
            (["map", "--handler", "resize"], "`resize` needs a cluster"),
            (["map", "--require", "gpu=a100", "true"], "--require needs a cluster"),
            (["map", "--detach", "true"], "--detach needs a cluster"),
            (["map", "--at-most-once", "--retries", "1", "true"], "not both"),
            (["map", "--env", "UNSET", "true"], "UNSET"),
            (["map", "--address", "nowhere", "true"], "HOST:PORT"),
            (["wait", "--data", "d"], "GROUP"),
            (["status", "--data", "absent"], "no data folder absent"),
            (["status", "--data", "."], "no data folder ."),
            (["map", "--retry-failed", "true"], "--retry-failed needs --data"),
            (["map", "--data", "d", "--retry-failed", "--fresh", "true"], "not both"),
            (["map", "--json", "--tag", "true"], "--json goes with neither"),
            (["map", "--handler", "echo", "--send", "x"], "are for commands"),
            (["map", "echo", ":::", "a", "b"], "`:::` is GNU parallel's"),
            (["map", "zcat {} | wc -l"], "give --shell"),
            (["map", "--address", "h:1", "--detach", "--return-to", "d", "true"], "`towline wait`"),
        ]:
            with self.subTest(arguments):
                self.towline(*arguments, local=True, stdin="a\n", status=2, says=says)


class Input(LocalTest):
    def test_files_as_people_save_them(self):
        for data in ["\ufeffa b\r\n\r\né".encode(), "a b\r\né\r\n".encode("utf-16")]:
            self.assertEqual(self.map("echo", stdin=data).out, "a b\né\n")

    def test_no_items(self):
        self.assertEqual(self.map("false").out, "")

    def test_closed_input_is_an_error(self):
        for words in ["map echo", "queue put --data d q"]:
            self.finish(self.spawn(["sh", "-c", f"towline {words} <&-"]), 2, "cannot read the")

    def test_header_of_a_table(self):
        table = "Speed km/h,\nname,speed km/h\na,5\n"
        self.assertEqual(self.map("--csv", "echo", "{speed km/h}", stdin=table).out, "5\n")
        self.map("--csv", "echo", "{1}", stdin="a,b\nc,d\n", status=2, says="--no-header")

    def test_nul_separated_items_are_untouched(self):
        items = "a\nb\r\0\udcff\0"
        self.assertEqual(self.map("-0", "--handler", "echo", stdin=items).out, items)

    def test_items_before_bad_input_are_finished(self):
        run = self.map("echo", stdin="a\nb\0c\n", status=2, says="line 2 of the input has a NUL")
        self.assertEqual(run.out, "a\n")

    def test_endless_line_is_refused(self):
        with open("/dev/zero", "rb") as zeros:
            text = self.spawn(["tr", "\\0", "x"], stdin=zeros, stdout=subprocess.PIPE)
        self.map("echo", stdin=text.stdout, status=2, says="limit of 16 MiB")

    def test_output_begins_before_input_ends(self):
        process = self.start_map("echo", stdin=subprocess.PIPE, bufsize=0)
        process.stdin.write(b"first\n")
        self.until(lambda: process.out == "first\n", process)
        process.stdin.close()
        self.finish(process)

    def test_endless_input_takes_bounded_memory_and_ends_with_its_reader(self):
        source = self.spawn(["yes", "x" * 999], stdout=subprocess.PIPE)
        process = self.start_map("--handler", "echo", stdin=source.stdout, stdout=subprocess.PIPE)
        for _ in range(50 if SANITIZED else 600):
            self.assertEqual(len(process.stdout.read(1_000_000)), 1_000_000, process.err)
        if not SANITIZED:
            self.assertLess(process.peak_mib(), 450)
        process.stdout.close()
        self.assertEqual(self.finish(process, 128 + signal.SIGPIPE).err, "")
        self.assertEqual(os.listdir(self.home / "tmp"), [])


class Commands(LocalTest):
    def test_placeholders(self):
        words = ["{}", "{.}", "{/}", "{//}", "{/.}", "{#}", "{%}", "{{}}", "{x}"]
        run = self.map("-j1", "echo", *words, stdin="logs/app.1.log\n")
        self.assertEqual(run.out, "logs/app.1.log logs/app.1 app.1.log logs app.1 1 1 {} {x}\n")

    def test_an_item_is_one_word_of_data(self):
        items = ["$(touch x); `touch x`", "'a  b\"", "{#}", "*"]
        self.assertEqual(self.map("printf", "%s\n", stdin=lines(items)).out, lines(items))

    def test_dry_run(self):
        run = self.map("--dry-run", "touch", "{.}.png", stdin="a b.jpg\nc.jpg\n")
        self.assertEqual(run.out, "touch 'a b.png'\ntouch c.png\n")
        self.assertFalse((self.home / "c.png").exists())

    def test_environment_and_folder(self):
        (self.home / "sub").mkdir()
        flags = ["--env", "A=1", "--workdir", "sub"]
        script = 'echo "$A $TOWLINE_INDEX [$TOWLINE_TOKEN] $(pwd)"'
        run = self.map(*flags, "sh", "-c", script, stdin="x\n", env={"TOWLINE_TOKEN": "secret"})
        self.assertEqual(run.out, f"1 0 [] {self.home}/sub\n")
        run = self.map("--workdir", "absent", "--json", "true", stdin="x\n", status=1)
        self.assertRegex(run.objects[0]["message"], "^cannot enter the folder .*absent")
        self.assertEqual(run.objects[0]["stack_trace"], "")

    def test_folders_of_returned_files_are_made(self):
        self.map("--return", "a/b/{}", "touch", "a/b/{}", stdin="x\n")
        self.assertTrue((self.home / "a/b/x").exists())

    def test_output_that_cannot_be_kept_ends_its_command(self):
        script = "ulimit -f 16000; towline map --shell 'head -c {} /dev/zero; sleep 600'"
        self.finish(self.spawn(["sh", "-c", script], stdin="50M\n"), 1, "the worker's TMPDIR")

    def test_command_that_does_not_exist(self):
        self.map("no-such-program", stdin="x\n", status=1, says="not found: no-such-program")
        self.map("./run {}", stdin="x\n", status=1, says="--shell")

    def test_retries(self):
        script = 'echo "$TOWLINE_ATTEMPT"; [ "$TOWLINE_ATTEMPT" = 3 ]'
        self.assertEqual(self.map("--retries", 2, "sh", "-c", script, stdin="x\n").out, "3\n")
        self.map("--retries", 1, "sh", "-c", script, stdin="x\n", status=1, says="after 2 attempts")

    def test_fail_fast_does_not_wait_for_earlier_tasks(self):
        script = '[ "$0" != 1 ] || exit 7; sleep 600'
        run = self.map("-j2", "--fail-fast", "sh", "-c", script, stdin=lines(range(50)), status=1)
        self.assertIn("task 1 (1) failed", run.err)
        self.assertIn("1 of 50 tasks failed, 49 cancelled", run.err)

    def test_ctrl_c_ends_the_commands(self):
        process = self.start_map("sh", "-c", "echo $$ >> started; sleep 600", stdin="x\n")
        self.await_started(1)
        os.killpg(process.pid, signal.SIGINT)
        self.finish(process, 130)
        self.until(lambda: not is_alive(self.words("started")[0]))
        self.assertEqual(os.listdir(self.home / "tmp"), [])


class Output(LocalTest):
    FIRST_ENDS_LAST = f'[ "$0" = b ] || {{ {HOLD}; }}; echo "$0"'

    def test_outputs_are_whole_and_in_input_order(self):
        script = f'echo "$0"1; echo "$0"1 >&2; {HOLD}; echo "$0"2; echo "$0"2 >&2'
        process = self.start_map("-j3", "sh", "-c", script, stdin="a\nb\nc\n")
        self.await_started(3)
        self.go()
        self.finish(process)
        self.assertEqual([process.out, process.err], ["a1\na2\nb1\nb2\nc1\nc2\n"] * 2)

    def test_unordered(self):
        process = self.start_map(
            "-j2", "--unordered", "sh", "-c", self.FIRST_ENDS_LAST, stdin="a\nb\n"
        )
        self.until(lambda: process.out == "b\n", process)
        self.go()
        self.assertEqual(self.finish(process).out, "b\na\n")

    def test_failures_are_named_without_escapes(self):
        run = self.map("test", "ok", "=", stdin="ok\n\x1b[2Jbad\nok\n", status=1)
        self.assertRegex(run.err, r"task 1 \(\\x1b\[2Jbad\) failed.*exit code 1\n.*1 of 3 tasks")

    def test_json(self):
        script = r'printf "\377"; echo é >&2; exit "$0"'
        good, bad = self.map("--json", "sh", "-c", script, stdin="0\n4\n", status=1).objects
        self.assertEqual((good["ok"], good["stdout_base64"], good["stderr"]), (True, "/w==", "é\n"))
        self.assertEqual((bad["index"], bad["item"], bad["exit_code"]), (1, "4", 4))
        self.assertEqual((bad["ok"], bad["reason"], bad["attempts"]), (False, "error", 1))

    def test_closed_pipe_is_noticed_between_outputs(self):
        process = self.start_map(
            "-j2", "sh", "-c", self.FIRST_ENDS_LAST, stdin="b\na\n", stdout=subprocess.PIPE
        )
        self.assertEqual(process.stdout.readline(), b"b\n")
        process.stdout.close()
        self.finish(process, 128 + signal.SIGPIPE)

    def test_closed_pipe_is_noticed_by_way_of_stderr(self):
        for source, script in [("seq 2", "[ {} = 1 ] || sleep 600;"), ("yes 1", "")]:
            pipeline = f"{source} | towline map --shell '{script} echo {{}} >&2' 2>&1 | head -1"
            run = self.finish(self.spawn(["bash", "-c", pipeline + "; echo ${PIPESTATUS[1]}"]))
            self.assertEqual(run.out, "1\n141\n")

    def test_ctrl_c_while_nobody_reads(self):
        process = self.start_map("seq", stdin="300000\n", stdout=subprocess.PIPE)
        self.assertEqual(process.stdout.readline(), b"1\n")
        process.send_signal(signal.SIGINT)
        self.finish(process, 130)

    def test_output_that_cannot_be_written(self):
        with open("/dev/full", "wb") as full:
            self.map("echo", stdin="a\n", stdout=full, status=3, says="No space left")

    def test_progress_on_a_terminal(self):
        ours, theirs = pty.openpty()
        self.addCleanup(os.close, ours)
        self.addCleanup(os.close, theirs)
        process = self.start_map(
            "-j2", "sh", "-c", self.FIRST_ENDS_LAST, stdin="a\nb\n", stderr=theirs
        )
        self.until(
            lambda: select.select([ours], [], [], 0)[0] and b"1/2 done" in os.read(ours, 999)
        )
        self.go()
        self.assertEqual(self.finish(process).out, "a\nb\n")


class DataFolder(LocalTest):
    GROUP = ("--data", "state", "--group", "g")
    NOTE = ("sh", "-c", 'echo "$0" >> started; echo "$0!"')

    def on_folder(self, subcommand, *arguments, **options):
        return self.towline(subcommand, "--data", "state", *arguments, local=True, **options)

    def test_only_new_items_run_and_all_print_in_the_new_order(self):
        self.map(*self.GROUP, *self.NOTE, stdin="a\nb\na\n")
        run = self.map(*self.GROUP, *self.NOTE, stdin="c\na\na\nb\na\n")
        self.assertEqual(run.out, "c!\na!\na!\nb!\na!\n")
        self.assertCountEqual(self.words("started"), "aaabc")

    def test_changed_command_is_refused_before_anything_runs(self):
        self.map(*self.GROUP, "echo", stdin="a\n")
        self.map(*self.GROUP, *self.NOTE, stdin="new\n", status=2, says="another command: echo")
        self.assertEqual(self.words("started"), [])
        self.on_folder("release", "g")
        self.assertEqual(self.map(*self.GROUP, *self.NOTE, stdin="a\n").out, "a!\n")

    def test_resumes_after_ctrl_c_and_after_a_crash(self):
        command = [*self.GROUP, "-j1", "sh", "-c", Output.FIRST_ENDS_LAST + ' | tee -a "ended"']
        for round_number, number in enumerate([signal.SIGINT, signal.SIGKILL], 1):
            process = self.start_map(*command, stdin="b\na\n")
            self.await_started(round_number)
            self.until(lambda process=process: process.out == "b\n")
            os.killpg(process.pid, number)
            if number == signal.SIGINT:
                self.finish(process, 130, says="towline wait --data state g")
            process.wait()
        self.assertIn("towline wait --data state g", self.on_folder("status").out)
        self.go()
        self.assertEqual(self.map(*command, stdin="b\na\n").out, "b\na\n")
        self.assertEqual(self.words("ended").count("b"), 1)

    def test_status_retry_and_wait(self):
        self.map(*self.GROUP, "ls", stdin="state\nlater\n", status=1, says="--retry-failed")
        self.assertRegex(self.on_folder("status", "g", "--failed").out, r"\n1 +later +error .*code")
        (self.home / "later").touch()
        self.assertEqual(self.on_folder("retry", "g").out, "g: 1 task will run again\n")
        self.map("--data", "state", "--group", "other", "sleep", stdin="0.1\n")
        self.assertEqual(self.on_folder("status", "g", "--json").objects[0]["waiting"], 1)
        self.assertEqual(self.on_folder("wait", "g", "--index", 1).out, "later\n")

    def test_group_keeps_its_number_of_jobs(self):
        count = os.cpu_count() + 1
        command = ["sh", "-c", f"[ -e fixed ] || exit; {HOLD}"]
        self.map(*self.GROUP, "-j", count, *command, stdin=lines(range(count)), status=1)
        (self.home / "fixed").touch()
        later = [["map", *self.GROUP, "--retry-failed", *command], ["wait", "--data", "state", "g"]]
        for round_number, arguments in enumerate(later, 1):
            process = self.start(*arguments, local=True)
            self.await_started(round_number * count)
            process.send_signal(signal.SIGINT)
            self.finish(process, 130)

    def test_queue_starts_a_folder(self):
        self.on_folder("queue", "get", "q", status=2, says="no data folder")
        self.on_folder("queue", "put", "q", "--close", stdin="a\n")
        self.assertEqual(self.on_folder("queue", "get", "q").out, "a\n")

    def test_namespaces(self):
        self.map(*self.GROUP, "--namespace", "team", "echo", stdin="a\n")
        self.on_folder("wait", "g", status=3)
        self.assertEqual(self.on_folder("wait", "g", "--namespace", "team").out, "a\n")

    def test_closed_standard_streams_do_not_reach_the_store(self):
        script = f'exec "$0" map {" ".join(self.GROUP)} echo >&- 2>&-'
        self.finish(self.spawn(["sh", "-c", script, TOWLINE], stdin="a\n"), 3)
        self.assertEqual(self.on_folder("wait", "g").out, "a\n")
