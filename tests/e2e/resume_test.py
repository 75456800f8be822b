"""Named groups: corrections, starting over, and several commands on one data folder."""

import signal

from fixture import HOLD, TowlineTest


class Corrections(TowlineTest):
    def map(self, *arguments, **options):
        return self.towline("map", "--data", "state", *arguments, local=True, **options)

    @staticmethod
    def say(word, fails_on="none"):
        return ["sh", "-c", f'echo "$0" >> ran; [ "$0" != {fails_on} ] && echo {word} "$0"']

    def interrupt(self, *arguments, stdin):
        """Leaves the first item cut short, and the others waiting."""
        process = self.start("map", "--data", "state", "-j1", *arguments, local=True, stdin=stdin)
        self.await_started(1)
        process.send_signal(signal.SIGINT)
        self.finish(process, 130)

    def test_corrected_command_becomes_the_groups(self):
        self.map(*self.say("old", fails_on="b"), stdin="a\nb\n", status=1)
        self.map(*self.say("new"), stdin="a\nb\n", status=2, says="give --retry-failed")
        run = self.map("--retry-failed", *self.say("new"), stdin="c\nb\na\n")
        self.assertEqual(run.out, "new c\nnew b\nold a\n")
        self.assertEqual(self.map(*self.say("new"), stdin="a\nd\n").out, "old a\nnew d\n")
        self.assertCountEqual(self.words("ran"), "abbcd")

    def test_unfinished_items_get_the_correction_before_they_start(self):
        self.interrupt("sh", "-c", HOLD, stdin="a\nb\nc\n")
        run = self.map("--retry-failed", *self.say("new"), stdin="a\nb\n", says="corrected 3")
        self.assertEqual(run.out, "new a\nnew b\n")
        run = self.towline("wait", "--data", "state", "default", local=True)
        self.assertEqual((run.out, self.words("started")), ("new a\nnew b\nnew c\n", ["a"]))

    def test_unfinished_items_get_a_corrected_script_and_input(self):
        hold = f"cd {self.home}; {HOLD}"
        for name, text in {"run.sh": hold, "a": "1", "b": "2"}.items():
            (self.home / name).write_text(text)
        job = ["--send", "run.sh", "--send", "{}", "sh", "run.sh"]
        self.interrupt(*job, stdin="a\nb\n")
        (self.home / "run.sh").write_text('cat "$1"')
        (self.home / "b").write_text("3")
        self.map(*job, stdin="a\nb\n", status=2, says="a file of --send was changed")
        self.assertEqual(self.map("--retry-failed").out, "13")

    def test_failures_that_the_list_leaves_out_stay_failed(self):
        self.map("sh", "-c", 'echo "$0" >> ran; false', stdin="a\nb\n", status=1)
        self.assertEqual(self.map("--retry-failed", *self.say("new"), stdin="b\n").out, "new b\n")
        self.assertCountEqual(self.words("ran"), "abb")
        self.assertEqual(self.map("--retry-failed").out, "new a\nnew b\n")

    def test_without_a_command_flags_amend_the_groups(self):
        script = 'echo "$A$B {x}"; [ "$TOWLINE_ATTEMPT" = 2 ] || [ {x} = ok ]'
        self.map("--param", "x=ok,late", "--env", "A=1", "--shell", script, status=1)
        run = self.map(
            "--retry-failed", "--retries", 1, "--env", "B=2", stdin="x\n", says="not read"
        )
        self.assertEqual(run.out, "1 ok\n12 late\n")

    def test_corrected_command_needs_no_list(self):
        self.map(*self.say("old", fails_on="b"), stdin="a\nb\n", status=1)
        self.assertEqual(self.map("--retry-failed", *self.say("new")).out, "old a\nnew b\n")

    def test_a_record_is_known_however_its_file_spells_it(self):
        self.map("--csv", *self.say("x"), "{n}", stdin="n,m\n1,2\n3,4\n")
        self.map("--csv", *self.say("x"), "{n}", stdin='\ufeffN;m\r\n5;6\r\n3;"4"\r\n')
        self.assertCountEqual(self.words("ran"), "135")

    def test_mistyped_field_changes_nothing(self):
        self.map("--param", "x=1", "echo", "{x}")
        for flag in ["--fresh", "--retry-failed"]:
            self.map(flag, "--param", "x=1", "echo", "{y}", status=2, says="{y}")
            run = self.towline("status", "--data", "state", "default", local=True)
            self.assertRegex(run.out, r"(?s)default +succeeded +1 .*Command: echo {x}\n")

    def test_fresh(self):
        self.interrupt("sh", "-c", HOLD, stdin="a\nb\n")
        self.assertEqual(self.map("--fresh", *self.say("new"), stdin="a\n").out, "new a\n")
        self.map("--fresh", *self.say("new"), stdin="a\n")
        self.assertEqual((self.words("started"), self.words("ran")), (["a"], ["a", "a"]))

    def test_a_difference_is_named(self):
        (self.home / "sub").mkdir()
        self.map("echo", stdin="a\n")
        self.map("--retries", 1, "echo", stdin="a\n", says="only new items get the changed options")
        self.map("--env", "A=1", "echo", stdin="a\n", status=2, says="another --env")
        self.map("--workdir", "sub", "echo", stdin="a\n", status=2, says=f"run in {self.home};")
        self.map("--retry-failed", "--handler", "echo", stdin="a\n", status=2, says="--fresh")
        self.map("--retry-failed", "--group", "absent", status=3, says="absent")

    def test_command_too_long_for_the_note(self):
        command = ["sh", "-c", "[ -e go ] #" + "x" * 70_000]
        self.map(*command, stdin="a\n", status=1)
        self.go()
        self.map("--retry-failed", status=2, says="give it again")
        self.map("--retry-failed", *command, stdin="a\n")


class OnACluster(TowlineTest):
    def setUp(self):
        super().setUp()
        self.serve()
        self.worker("w", slots=1)

    def test_a_running_task_is_restarted_for_a_command_but_not_for_options(self):
        detach = ["map", "--group", "g", "--detach"]
        self.towline(*detach, "sh", "-c", HOLD, stdin="a\nb\n")
        self.await_started(1)
        self.towline(*detach, "--retry-failed", "--timeout", "1h", says="corrected 1 unfinished")
        self.towline(*detach, "--retry-failed", "echo", stdin="a\nb\n", says="corrected 2")
        self.assertEqual(self.towline("wait", "g").out, "a\nb\n")
        self.assertEqual(self.words("started"), ["a"])

    def test_tasks_of_submit_keep_their_commands(self):
        self.towline("map", "--group", "g", "false", stdin="a\n", status=1)
        self.towline("submit", "--group", "g", "ls", "absent")
        self.towline("wait", "g", status=1, says="task 1 (ls absent) failed")
        run = self.towline("map", "--group", "g", "--retry-failed", "echo", status=1)
        self.assertEqual(run.out, "a\n")
        self.towline("submit", "--group", "other", "true")
        self.towline("map", "--group", "other", "true", stdin="a\n", status=2, says="other than")


class SharedFolder(TowlineTest):
    # Longer than the path of a socket can be.
    FOLDER = "d" * 120

    def begin(self, subcommand, *arguments, **options):
        return self.start(subcommand, "--data", self.FOLDER, *arguments, local=True, **options)

    def setUp(self):
        super().setUp()
        script = f'echo "$0 began"; {HOLD}; echo "$0 ended"'
        self.host = self.begin("map", "-j1", "sh", "-c", script, stdin="a\nb\n")
        self.await_started(1)

    def test_commands_reach_a_running_map(self):
        (group,) = self.finish(self.begin("status", "--json")).objects
        self.assertEqual((group["running"], group["waiting"]), (1, 1))
        self.finish(self.begin("cancel", "default", "--index", 1))
        logs = self.begin("logs", "default", "-f")
        self.until(lambda: logs.out == "[0 a] a began\n", logs)
        self.go()
        self.finish(self.host, 1, says="1 cancelled")
        self.assertEqual(self.finish(logs).out, "[0 a] a began\n[0 a] a ended\n")

    def test_a_second_map_is_refused(self):
        self.finish(self.begin("map", "true", stdin="a\n"), 3, says="another towline is using")

    def test_wait_takes_over_from_a_map_that_dies(self):
        waiting = self.begin("wait", "default", "--line-buffer", "-j1")
        self.until(lambda: waiting.out == "a began\n", waiting)
        self.host.destroy()
        self.go()
        ending = ["a ended", "b began", "b ended"]
        self.assertEqual(self.finish(waiting).out.splitlines(), ["a began", "a began", *ending])

    def test_logs_ends_with_the_map(self):
        logs = self.begin("logs", "default", 0, "-f")
        self.until(lambda: logs.out == "a began\n", logs)
        self.host.destroy()
        self.finish(logs, says="nothing runs until")
        self.assertEqual(self.finish(self.begin("logs", "default", 0)).out, "a began\n")
