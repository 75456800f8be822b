"""`towline pipeline`, with real processes."""

import os
import signal
import subprocess
from pathlib import Path

from fixture import HOLD, SANITIZED, TowlineTest, is_alive, lines

# Fails for the item "bad" until there is a file `mended`.
PICKY = """shell: 'if [ {} = bad ] && [ ! -e mended ]; then echo no >&2; exit 7; fi; echo {}'"""

ECHOES = """
    stages { name: "a" handler: "echo" parallelism: 64 ordered: true }
    stages { name: "b" handler: "echo" parallelism: 64 ordered: true emit: EMIT_LINES }
    stages { name: "c" handler: "echo" parallelism: 64 ordered: true }
"""


class Pipelines(TowlineTest):
    local = True

    def launch(self, spec, *arguments, **options):
        (self.home / "etl.textproto").write_text(spec)
        return self.start(
            "pipeline", "run", "etl.textproto", *arguments, local=self.local, **options
        )

    def run_spec(self, *arguments, status=0, says="", **options):
        return self.finish(self.launch(*arguments, **options), status, says)


class Embedded(Pipelines):
    def test_the_example_joins_two_sensors_by_timestamp(self):
        spec, log = (Path(f"examples/sensors.{end}").read_text() for end in ["textproto", "log"])
        run = self.run_spec(
            spec, "--profile", stdin=log + " \n", says="stage `pair` dropped 3 items"
        )
        self.assertEqual(run.out, "take 001.jpg again\ntake 003.jpg again\n")
        self.assertRegex(run.err, r"(?s)frame +11 .*turn +11 .*pair +4 .*blurred +4 .*report +2 ")
        dot = self.towline("pipeline", "graph", "etl.textproto", local=True).out
        self.assertIn('"turn" -> "pair";', dot)
        self.run_spec(spec, stdin="noon gyro 1\n", status=2, says="`noon gyro 1` does not begin")

    def test_the_first_spec_of_the_manual(self):
        manual = Path("docs/pipeline-specs.md").read_text()
        spec = manual.partition("```textproto\n")[2].partition("```")[0]
        (self.home / "logs").mkdir()
        (self.home / "logs/a b").write_text("abc")
        self.assertRegex(self.run_spec(spec, stdin="logs\n").out, r"^ba7816bf\w+  logs/a b\n$")

    def test_order_is_kept_where_asked(self):
        # The first item ends only when the second has been through the next stage, or has begun.
        spec = """stages {{ name: "a" parallelism: 2 ordered: {}
            shell: 'touch {{}}; until [ {{}} = 2 ] || [ -e {} ]; do sleep 0.02; done; echo {{}}' }}
            stages {{ name: "b" shell: 'touch seen{{}}; echo {{}}' }}"""
        self.assertEqual(
            self.run_spec(spec.format("true", "3"), stdin="1\n2\n3\n").out, "1\n2\n3\n"
        )
        (self.home / "seen2").unlink()
        self.assertEqual(self.run_spec(spec.format("false", "seen2"), stdin="1\n2\n").out, "2\n1\n")

    def test_stages_split_filter_fan_out_and_merge(self):
        spec = """
            stages { name: "count" command: "seq" emit: EMIT_LINES }
            stages { name: "even" shell: '[ $(({} % 2)) = 1 ] || echo even {}' outputs: "all" }
            stages { name: "note" shell: 'echo {} >> noted; echo noise' emit: EMIT_INPUT
                     inputs: "count" outputs: "all" }
            stages { name: "last" shell: 'echo "$GREETING" {}' environment: "GREETING=hi" }
            queues { name: "count" max_items: 1 }"""
        output = self.run_spec(spec, stdin="4\n0\n1\n").out.splitlines()
        self.assertCountEqual(output, [f"hi {n}" for n in [1, 2, 3, 4, 1, "even 2", "even 4"]])
        self.assertEqual(self.words("noted"), list("12341"))

    def test_items_stay_data(self):
        spec = 'stages { name: "a" shell: "printf %s {}" } stages { name: "b" handler: "echo" }'
        items = "$(touch x) `touch x`; '\"\0two\nlines\0\udcff{}\0"
        self.assertEqual(self.run_spec(spec, "-0", stdin=items).out, items)
        self.assertFalse((self.home / "x").exists())

    def test_a_failure_is_reported_and_the_rest_go_on(self):
        spec = f'stages {{ name: "a" {PICKY} retries: 1 retry_backoff {{ nanos: 1 }} }}'
        run = self.run_spec(spec, stdin="x\nbad\ny\n", status=1, says="1 item failed")
        self.assertEqual(run.out, "x\ny\n")
        self.assertRegex(run.err, r"^no\ntowline: stage `a` \(bad\) failed .*2 attempts: .*7")
        slow = 'stages { name: "a" command: "sleep" timeout { nanos: 50000000 } }'
        run = self.launch(slow, "--fail-fast", stdin=subprocess.PIPE, bufsize=0)
        run.stdin.write(b"600\n")
        self.finish(run, 1, says="(600) failed")

    def test_a_zip_stays_in_step_after_a_failure_and_a_filter(self):
        spec = f"""
            stages {{ name: "picky" {PICKY} parallelism: 3 outputs: ["picky", "stdout"] }}
            stages {{ name: "left" shell: '[ {{}} = skip ] || echo L{{}}' }}
            stages {{ name: "right" command: ["echo", "R{{}}"] inputs: "stdin" parallelism: 3 }}
            stages {{ name: "both" command: "echo" inputs: ["left", "right"] join: JOIN_ZIP }}"""
        run = self.run_spec(spec, "--data", "d", stdin="1\nbad\nskip\n2\n", status=1)
        self.assertCountEqual(run.out.splitlines(), ["1", "skip", "2", "L1\tR1", "L2\tR2"])
        self.assertIn("1 failed item kept; see: ", run.err)

    def test_a_join_that_starves_says_so(self):
        spec = """
            timestamped: true
            stages { name: "never" command: "true" }
            stages { name: "join" handler: "echo" inputs: ["never", "stdin"] join: JOIN_TIMESTAMP }
            queues { name: "stdin" max_items: 2 }"""
        run = self.launch(spec, stdin=lines(range(100)))
        self.until(lambda: "nothing comes from `never`, while `stdin` is filling" in run.err, run)

    def test_endless_input_is_held_back_and_a_closed_pipe_ends_it(self):
        source = self.spawn(["yes", "x" * 1000], stdout=subprocess.PIPE)
        run = self.launch(ECHOES, stdin=source.stdout, stdout=subprocess.PIPE)
        for _ in range(20_000):
            self.assertEqual(len(run.stdout.readline()), 1001)
        written = int(Path(f"/proc/{source.pid}/io").read_text().split()[3])
        self.assertLess(written // 1001, 20_000 + 15_000)
        self.assertTrue(SANITIZED or run.peak_mib() < 150, run.peak_mib())
        run.stdout.close()
        self.assertEqual(self.finish(run, 141).err, "")
        self.assertEqual(os.listdir(self.home / "tmp"), [])

    def test_a_data_folder_keeps_the_run_and_its_failures(self):
        spec = f"""stages {{ name: "a" shell: 'echo {{}} >> ran; echo {{}}' }}
                   stages {{ name: "b" {PICKY} }}"""

        def run(items, *flags, **options):
            return self.run_spec(spec, "--data", "d", *flags, stdin=lines(items), **options).out

        self.assertEqual(run(["x", "bad"], status=1, says="--retry-failed"), "x\n")
        peek = ["get", "--data", "d", "--peek", "--json", "pipeline/etl/b.failed"]
        [kept] = self.towline("queue", *peek, local=True).objects
        self.assertEqual(kept["data"], "bad")
        self.assertRegex(kept["metadata"]["towline.error"], r"exit code 7$")
        for other in [["x"], ["y", "bad", "z"]]:
            self.assertEqual(run(other, status=2, says="does not begin with the 2 line"), "")
        self.assertEqual(run(["x", "bad", "y"], status=1, says="after line 2"), "y\n")
        renamed = spec.replace('"b"', '"c"')
        self.run_spec(renamed, "--data", "d", status=2, says="items in the queue pipeline/etl/b.f")
        (self.home / "mended").touch()
        self.assertEqual(run(["x", "bad", "y"], "--retry-failed"), "bad\n")
        self.assertEqual(run(["z"], "--new-input"), "z\n")
        self.assertEqual(run(["z"], says="nothing was left to do"), "")
        self.assertEqual(run(["x"], "--fresh"), "x\n")
        self.assertEqual(self.words("ran"), ["x", "bad", "y", "z", "x"])
        self.towline("pipeline", "release", "etl", "--data", "d", local=True)
        self.assertEqual(self.towline("queue", "list", "--data", "d", "--json", local=True).out, "")

    def test_a_large_split_goes_on_where_it_was_killed(self):
        spec = """stages { name: "count" command: ["seq", "-f", "%01000g"] emit: EMIT_LINES }
                  queues { name: "stdout" max_items: 40 }"""
        output = []
        for _ in range(3):
            run = self.launch(spec, "--data", "d", stdin="1000\n", stdout=subprocess.PIPE)
            output += [run.stdout.readline() for _ in range(100)]
            run.kill()
            output += [line for line in run.stdout if line.endswith(b"\n")]
            run.wait()
        output += self.run_spec(spec, "--data", "d", stdin="1000\n").out.split()
        self.assertEqual(sorted(set(map(int, output))), list(range(1, 1001)))
        self.assertLessEqual(len(output), 1000 + 3 * 40)

    def test_bad_specs_and_flags_are_refused_before_anything_starts(self):
        first = 'stages { name: "a" command: "touch" }\n'
        for rest, flags, says in [
            ("stages { nmae: 'b' }", [], "etl.textproto:2:"),
            ("stages { name: 'b' shell: 'x' inputs: 'c' }", [], "etl.textproto:2: stage `b`"),
            ("stages { name: 'b' handler: 'resize' }", [], "`b` needs a cluster"),
            ("queues { name: 'a' external: true }", [], "`a` needs --data, or --address"),
            ("", ["--name", "n"], "--name needs --data or --address"),
            ("", ["--data", "d", "--name", "a/b"], "needs another --name"),
            ("", ["--fresh"], "need --data"),
        ]:
            with self.subTest(says):
                self.run_spec(first + rest, *flags, stdin="ran\n", status=2, says=says)
        for path, says in [("absent", "No such file"), (".", "directory"), ("/dev/zero", "1 MiB")]:
            self.towline("pipeline", "graph", path, local=True, status=2, says=says)
        self.assertFalse((self.home / "ran").exists())
        self.run_spec(first, stdin=b"ran\nb\0\n", status=2, says="line 2 of the input")
        self.assertTrue((self.home / "ran").exists())

    def test_a_spec_can_be_utf_16(self):
        (self.home / "wide").write_text('\n\nstages { name: "é" }', encoding="utf-16")
        self.towline("pipeline", "graph", "wide", local=True, status=2, says="wide:3: stage `é`")


class OnACluster(Pipelines):
    local = False

    def setUp(self):
        super().setUp()
        self.serve()

    def queues(self):
        return {q["name"]: q for q in self.towline("queue", "list", "--json").objects}

    def hold(self, *flags):
        """Starts a run whose one task waits, and returns it and the task's process id."""
        count = len(self.words("pids"))
        script = f"echo $$ >> pids; {HOLD}; echo $0"
        spec = f"stages {{ name: 'a' command: ['sh', '-c', '{script}'] }}"
        run = self.launch(spec, *flags, stdin="x\n")
        self.until(lambda: len(self.words("pids")) > count, run)
        return run, self.words("pids")[-1]

    def test_ctrl_c_leaves_nothing_behind(self):
        self.worker("w")
        run, pid = self.hold()
        run.send_signal(signal.SIGINT)
        self.assertEqual(self.finish(run, 130).err, "")
        self.until(lambda: not is_alive(pid))
        self.assertEqual(self.queues(), {})
        self.assertEqual(self.towline("status", "--json").objects, [])

    def test_ctrl_c_does_not_wait_for_a_coordinator_that_is_gone(self):
        self.worker("w")
        run, _ = self.hold("--patience", "1h")
        self.server.destroy()
        run.send_signal(signal.SIGINT)
        self.finish(run, 130)

    def test_an_item_outlasts_any_number_of_runners(self):
        self.worker("w")
        for _ in range(7):
            self.hold("--name", "n")[0].destroy()
        self.go()
        self.assertEqual(self.finish(self.hold("--name", "n")[0]).out, "x\n")

    def test_a_named_run_is_resumed_or_taken_over(self):
        self.worker("w")
        run, _ = self.hold("--name", "n")
        run.send_signal(signal.SIGINT)
        self.finish(run, 130, says="to resume")
        run, _ = self.hold("--name", "n")
        self.towline("cancel", f"@{self.towline('status', '--json').objects[0]['id']}")
        self.finish(run, 3, says="to resume")
        killed, orphan = self.hold("--name", "n")
        killed.destroy()
        ousted, _ = self.hold("--name", "n")
        self.until(lambda: not is_alive(orphan))
        last, _ = self.hold("--name", "n")
        self.finish(ousted, 3, says="another runner")
        self.go()
        self.assertEqual(self.finish(last).out, "x\n")

    def test_a_stage_says_why_it_waits(self):
        spec = """stages { name: "a" handler: "resize" }
            stages { name: "b" handler: "echo" inputs: "stdin"
                required_labels { key: "gpu" value: "big" } resources { key: "x" value: 1 } }"""
        self.worker("w")
        run = self.launch(spec, stdin="item\n")
        self.until(lambda: "stage `a` waits: no worker has handler `resize`" in run.err, run)
        self.until(lambda: "stage `b` waits" in run.err, run)
        self.worker("fit", "--label", "gpu=big", "--resource", "x=1")
        self.until(lambda: run.out == "item\n", run)

    def test_every_item_comes_out_once_whichever_process_is_killed(self):
        count = 30_000
        spec = ECHOES.replace('name: "c"', 'name: "c" outputs: "out"')
        spec += 'queues { name: "out" external: true }'
        self.towline("queue", "create", "out", "--max-items", 1000)
        worker = self.worker("w")
        run = self.launch(spec, "--name", "n", stdin=lines(range(count)))
        output = ""
        # The bounds of the queues keep the run from ending before the last kill.
        for victim in ["runner", "worker", "coordinator"] * 2:
            output += self.towline("queue", "get", "out", "--count", 4000).out
            self.assertIsNone(run.poll(), run.err)
            if victim == "runner":
                run.destroy()
                run = self.launch(spec, "--name", "n", stdin=lines(range(count)))
            elif victim == "worker":
                worker.destroy()
                worker = self.worker("w")
            else:
                self.restart()
        output += self.towline("queue", "get", "out").out
        self.finish(run)
        self.assertTrue(output == lines(range(count)))

    def test_external_queues_feed_a_join(self):
        spec = """
            stages { name: "pair" command: ["echo", "{cam}+{imu}"] inputs: ["cam", "imu"]
                     join: JOIN_TIMESTAMP tolerance { nanos: 100000000 } }
            queues: [{ name: "cam" external: true }, { name: "imu" external: true }]"""
        self.run_spec(spec, status=2, says="--name, so that items taken from it are kept")
        self.worker("w")
        run = self.launch(spec, "--name", "n")
        for name, items in [("cam", "1.1,a\n2.5,b\n"), ("imu", "1970-01-01T00:00:01Z c\n2 d\n")]:
            self.towline("queue", "put", name, "--timestamped", "--close", stdin=items)
        self.assertEqual(self.finish(run).out, "1.1,a+1970-01-01T00:00:01Z c\n2.5,b+\n")

    def test_a_large_item_passes(self):
        self.worker("w")
        item = "x" * (5 << 20) + "\n"
        self.assertTrue(self.run_spec(ECHOES, stdin=item).out == item)
