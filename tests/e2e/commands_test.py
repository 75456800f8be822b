"""The worker's side of commands: GPUs, files, live output and draining."""

import os

from fixture import HOLD, TowlineTest, lines

# Notes the task's GPUs, and fails if another running task has one of them.
USE_GPUS = """
for gpu in $(echo "$CUDA_VISIBLE_DEVICES" | tr , ' '); do mkdir "gpu$gpu" || exit 9; done
echo "$CUDA_VISIBLE_DEVICES"; sleep 0.02
for gpu in $(echo "$CUDA_VISIBLE_DEVICES" | tr , ' '); do rmdir "gpu$gpu"; done # {}
"""


class GpuTest(TowlineTest):
    def test_tasks_get_distinct_gpus_among_the_inherited(self):
        self.serve()
        inherited = {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}
        self.start("worker", "--exec", "--slots", 8, "--gpus", "0,1,3", env=inherited)
        self.towline("workers", "--wait", 1)
        flags = ["--env", "CUDA_VISIBLE_DEVICES=0", "--shell", USE_GPUS]
        ones = self.start("map", "--resource", "gpu=1", *flags, stdin=lines(range(12)))
        twos = self.start("map", "--resource", "gpu=2", *flags, stdin=lines(range(4)))
        self.assertLessEqual(set(self.finish(ones).out.split()), {"4", "5", "7"})
        self.assertLessEqual(set(self.finish(twos).out.split()), {"4,5", "4,7", "5,7"})
        self.assertEqual(len(ones.out.split() + twos.out.split()), 16)
        self.assertEqual(self.towline("map", *flags, stdin="a\n").out, "\n")

    def test_worker_refuses_gpus_that_it_may_not_use(self):
        inherited = {"CUDA_VISIBLE_DEVICES": "4"}
        self.towline("worker", "--exec", "--gpus", "1", env=inherited, status=2, says="not among")


class ClusterTest(TowlineTest):
    def setUp(self):
        super().setUp()
        self.serve()

    def topics(self):
        """Those of live output that have an event."""
        listener = self.start("listen", "--from-start", "--json", "towline.group.*.output.*", "end")
        self.towline("emit", "end", mark := os.urandom(8).hex())
        self.until(lambda: mark in listener.out and listener.out.endswith("\n"), listener)
        return {event["topic"].rpartition(".")[2] for event in listener.objects} - {"end"}

    def test_large_files_pass_in_bounded_memory(self):
        worker = self.worker("w")
        size = 96 << 20
        for name in ["model", "input"]:
            with (self.home / name).open("wb") as file:
                file.write(name.encode())
                file.truncate(size)
        flags = ["--send", "model", "--send", "{}", "--return", "out/{}"]
        before = worker.peak_mib()
        self.towline("map", *flags, "--shell", "head -c 5 model >> {}; mv {} out", stdin="input\n")
        with (self.home / "out/input").open("rb") as file:
            self.assertEqual(
                (file.read(5), file.seek(size), file.read()), (b"input", size, b"model")
            )
        self.assertLess(worker.peak_mib() - before, 80)
        self.assertEqual(list((self.home / "tmp").iterdir()), [])

    def test_missing_return_fails_the_task_and_keeps_its_output(self):
        self.worker("w")
        flags = ["--send", "tmp", "--return", "a", "--return", "b", "--shell", "touch a; echo"]
        run = self.towline("map", *flags, stdin="x\n", status=1, says="did not make b")
        self.assertEqual(run.out, "x\n")
        self.assertFalse((self.home / "a").exists())

    def test_chatty_task_leaves_the_others_output_and_success_removes_it(self):
        self.worker("w")
        script = f"case $0 in quiet) echo early;; *) head -c 30000000 /dev/zero;; esac; {HOLD}"
        flags = ["--group", "g", "--detach", "sh", "-c", script]
        self.towline("map", *flags, stdin="quiet\nchatty\n")
        self.await_started(2)
        self.until(lambda: self.topics() == {"0", "1"})
        self.assertIn("early", self.towline("logs", "g", 0).out)
        self.go()
        self.until(lambda: self.topics() == set())
        self.assertEqual(self.towline("logs", "g", 0).out, "early\n")

    def test_outage_neither_stalls_a_printing_task_nor_keeps_its_worker(self):
        worker = self.worker("w", "--grace", "10ms")
        script = f"echo begun; {HOLD}; head -c 30000000 /dev/zero; echo done >> started; sleep 100"
        self.towline("submit", "sh", "-c", script)
        self.until(lambda: self.topics() == {"0"})
        self.server.destroy()
        self.go()
        self.await_started(2)
        worker.terminate()
        self.finish(worker)

    def test_drain_tells_what_it_waits_for(self):
        self.worker("w")
        self.towline("map", "--group", "g", "--detach", "sh", "-c", HOLD, stdin="a\nb\n")
        self.await_started(2)
        self.towline("drain", "W", status=3, says="did you mean w?")
        told = self.towline("drain", "w", "--timeout", "10ms", status=3, says="goes on draining")
        self.assertRegex(told.out, r"waiting for 2 tasks\n  task 0 of g, running .*\n  task 1 of g")
        waiting = self.start("drain", "w", "--wait")
        self.until(lambda: waiting.out, waiting)
        self.go()
        self.assertIn("w: has left", self.finish(waiting).out)
        self.assertEqual(self.group("g")["succeeded"], 2)
        self.assertIn("no workers", self.towline("workers").out)
