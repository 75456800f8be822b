"""Live output, tags, and what a terminal shows."""

import fcntl
import os
import pty
import select
import signal
import struct
import subprocess
import termios

from fixture import HOLD, TowlineTest, lines


class OutputTest(TowlineTest):
    def start_map(self, *arguments, **options):
        return self.start("map", *arguments, local=True, **options)

    def local(self, subcommand, *arguments, **options):
        return self.towline(subcommand, "--data", "state", *arguments, local=True, **options)


class Lines(OutputTest):
    def test_lines_come_as_they_appear_whole_and_once(self):
        script = f'echo one; echo oops >&2; printf "half "; {HOLD}; printf "$0"'
        process = self.start_map(
            "-j2", "--line-buffer", "--tag", "sh", "-c", script, stdin="a\nb\n"
        )
        self.until(lambda: process.out.count("\n") == process.err.count("\n") == 2, process)
        self.assertCountEqual(process.out.splitlines(), ["a\tone", "b\tone"])
        self.go()
        self.assertCountEqual(self.finish(process).out.splitlines()[2:], ["a\thalf a", "b\thalf b"])
        self.assertCountEqual(process.err.splitlines(), ["a\toops", "b\toops"])

    def test_a_flood_loses_no_line(self):
        process = self.start_map(
            "--line-buffer", "sh", "-c", f"echo 0; {HOLD}; seq $0", stdin="900000"
        )
        self.until(lambda: process.out == "0\n", process)
        self.go()
        self.assertTrue(self.finish(process).out == lines(range(900_001)))

    def test_a_flood_begins_at_once_and_ends_with_its_reader(self):
        script = f"seq $0; {HOLD}"
        options = {"stdin": "900000", "stdout": subprocess.PIPE}
        process = self.start_map("--line-buffer", "sh", "-c", script, **options)
        self.until(lambda: select.select([process.stdout], [], [], 0)[0], process)
        self.assertEqual(process.stdout.readline(), b"1\n")
        process.stdout.close()
        self.finish(process, 128 + signal.SIGPIPE)

    def test_unended_lines_of_two_tasks_are_not_joined(self):
        run = self.finish(self.start_map("-j1", "--line-buffer", "printf", stdin="a\nb\n"))
        self.assertEqual(run.out, "a\nb")

    def test_tag_without_line_buffer(self):
        run = self.local("map", "--tag", "--param", "x=1,2", "printf", r"{x}\r\n50%%\r99%%")
        expected = "".join(f"x={x}\t{x}\r\nx={x}\t50%\rx={x}\t99%\n" for x in "12")
        self.assertEqual([run.out, self.local("wait", "default", "--tag").out], [expected] * 2)
        run = self.finish(self.start_map("--tag", "--handler", "echo", stdin="a\tb\n"))
        self.assertEqual(run.out, "a\\tb\ta\tb\n")

    def test_flags_may_follow_a_script(self):
        run = self.finish(self.start_map("--shell", "echo {} | rev", "--tag", stdin="ab\n"))
        self.assertEqual(run.out, "ab\tba\n")

    def test_a_task_that_is_not_in_the_list_is_not_shown(self):
        self.serve()
        self.worker("w")
        job = ["--group", "g", "sh", "-c", f"echo $0; {HOLD}"]
        self.towline("map", "--detach", *job, stdin="other\n")
        self.until(lambda: self.towline("logs", "g").out == "other\n")
        process = self.start("map", "--line-buffer", *job, stdin="mine\n")
        self.until(lambda: "mine" in process.out, process)
        self.go()
        self.assertEqual(self.finish(process).out, "mine\n")


class Logs(OutputTest):
    def test_finished_tasks_come_in_order(self):
        self.local("map", "sh", "-c", "echo $0; exit $0", stdin="0\n7\n", status=1)
        run = self.local("logs", "default", "-f", says="task 1 (7) failed")
        self.assertEqual(run.out, "[0 0] 0\n[1 7] 7\n")
        self.assertEqual(self.local("logs", "default", "--no-tag").out, "0\n7\n")
        self.local("logs", "default", 2, status=3, says="2")
        self.local("logs", "default", "first", status=2, says="INDEX `first`")

    def test_earlier_attempts_are_kept_but_not_earlier_generations(self):
        script = f'echo "try $TOWLINE_ATTEMPT"; [ $TOWLINE_ATTEMPT = 2 ] || {{ {HOLD}; }}; false'
        flags = ["--data", "state", "--retries", 1, "--line-buffer"]
        process = self.start_map(*flags, "sh", "-c", script, stdin="a\n")
        self.until(lambda: process.out == "try 1\n", process)
        self.go()
        self.assertEqual(self.finish(process, 1, says="started again").out, "try 1\ntry 2\n")
        self.assertEqual(self.local("logs", "default").out, "try 1\ntry 2\n")
        self.assertEqual(self.local("map", "--retry-failed", "--line-buffer", "echo").out, "a\n")
        self.assertEqual(self.local("logs", "default").out, "a\n")

    def test_follow_takes_in_tasks_that_come_later(self):
        script = f'echo "$0"; [ "$0" = b ] || {{ {HOLD}; }}'
        flags = ["--data", "state", "-j2"]
        process = self.start_map(*flags, "sh", "-c", script, stdin=subprocess.PIPE, bufsize=0)
        process.stdin.write(b"a\n")
        self.await_started(1)
        logs = self.start("logs", "--data", "state", "default", "-f", local=True)
        self.until(lambda: logs.out == "a\n", logs)
        process.stdin.write(b"b\n")
        self.until(lambda: logs.out.endswith("b\n"), logs)
        self.go()
        self.assertEqual(self.finish(logs).out.count("\n"), 2)


class Terminal(OutputTest):
    def open_terminal(self, columns):
        """Returns the end to write to, and a function that gives all that it has shown."""
        ours, theirs = pty.openpty()
        self.addCleanup(os.close, ours)
        self.addCleanup(os.close, theirs)
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
        shown = bytearray()

        def read():
            while select.select([ours], [], [], 0)[0]:
                shown.extend(os.read(ours, 4096))
            return shown.decode(errors="replace")

        return theirs, read

    def test_colour_only_where_it_is_wanted(self):
        self.local("map", "false", stdin="a\n", status=1)
        self.assertNotIn("\x1b", self.local("status").out)
        for env, coloured in [({}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)]:
            terminal, read = self.open_terminal(100)
            self.local("status", stdout=terminal, env=env)
            self.until(lambda read=read: read().count("\n") == 2)
            self.assertEqual(("\x1b[31mfailed" in read(), "\x1b" in read()), (coloured, coloured))

    def test_progress_fits_the_terminal(self):
        for columns, start in [
            (100, "[####################...................."),
            (20, "1/2 done"),
        ]:
            terminal, read = self.open_terminal(columns)
            script = f'[ "$0" = b ] || {{ {HOLD}; }}'
            options = {"stdin": "a\nb\n", "stderr": terminal, "env": {"NO_COLOR": "1"}}
            self.start_map("-j2", "sh", "-c", script, **options)
            self.until(lambda read=read, start=start: f"\r\x1b[K{start}" in read())
            self.assertLess(max(map(len, read().split("\r\x1b[K"))), columns)
