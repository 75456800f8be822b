"""The guarantees, with processes that die and a disk that fills."""

import resource
import signal
import subprocess

from fixture import HOLD, TowlineTest, is_alive, lines


class Faults(TowlineTest):
    def setUp(self):
        super().setUp()
        self.serve()


class CoordinatorDies(Faults):
    def test_what_was_acknowledged_survives_unless_it_is_not_durable(self):
        self.towline("submit", "--group", "kept", "echo", "here")
        self.towline("submit", "--group", "fleeting", "--no-durable", "true")
        self.restart()
        self.worker("w")
        self.assertEqual(self.towline("wait", "kept").out, "here\n")
        self.towline("wait", "fleeting", status=3)

    def test_map_and_wait_ride_through_and_nothing_runs_twice(self):
        self.worker("w", slots=6)
        command = ["sh", "-c", f'[ "$0" -lt 3 ] || {{ {HOLD}; }}; echo "$0"']
        items = lines(range(6))
        self.towline("map", "--detach", "--group", "g", *command, stdin=items)
        readers = [self.start("map", *command, stdin=items), self.start("wait", "g")]
        self.until(lambda: all(reader.out == "0\n1\n2\n" for reader in readers))
        self.await_started(6)
        self.server.destroy()
        self.go()
        self.serve()
        self.assertEqual([self.finish(reader).out for reader in readers], [items, items])
        self.assertCountEqual(self.words("started"), "334455")

    def test_a_client_gives_up_in_the_end(self):
        self.worker("w")
        process = self.start("map", "--patience", "300ms", "sh", "-c", HOLD, stdin="a\n")
        self.await_started(1)
        self.server.destroy()
        self.finish(process, 3, says=self.address)

    def test_a_worker_notices_that_it_froze(self):
        worker = self.worker("w")
        self.server.send_signal(signal.SIGSTOP)
        self.until(lambda: "keeps trying to connect" in worker.err, worker)

    def test_full_disk_is_never_acknowledged_and_then_recovered_from(self):
        self.worker("w")
        flags = ["--group", "g", "--handler", "echo"]
        patient = self.start("map", *flags, stdin=subprocess.PIPE, bufsize=0)
        patient.stdin.write(b"before\n")
        self.until(lambda: patient.out == "before\n", patient)

        room = resource.prlimit(self.server.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(self.server.pid, resource.RLIMIT_FSIZE, (1, room[1]))
        patient.stdin.write(b"during\n")
        patient.stdin.close()
        hasty = self.towline("submit", "--patience", "1s", "true", status=3, says="store")
        self.assertEqual((hasty.out, patient.out), ("", "before\n"))

        resource.prlimit(self.server.pid, resource.RLIMIT_FSIZE, room)
        self.assertEqual(self.finish(patient).out, "before\nduring\n")
        self.towline("submit", *flags, "after")
        self.restart()
        self.assertEqual(self.towline("wait", "g").out, "before\nduring\nafter\n")


class WorkerLeaves(Faults):
    def hold_two_tasks(self, *worker_flags):
        """Returns a worker that runs the first of two tasks, which have no retries."""
        worker = self.worker("old", *worker_flags, slots=1)
        self.towline("map", "--detach", "--group", "g", "sh", "-c", HOLD, stdin="a\nb\n")
        self.await_started(1)
        return worker

    def finish_elsewhere(self):
        self.go()
        self.worker("new")
        return [task["worker"] for task in self.towline("wait", "g", "--json").objects]

    def drain(self, worker):
        worker.terminate()
        self.until(lambda: self.workers()["old"]["state"] == "draining")

    def test_sigterm_finishes_what_has_started_and_takes_nothing_new(self):
        worker = self.hold_two_tasks()
        self.drain(worker)
        self.go()
        self.finish(worker)
        self.assertEqual(self.finish_elsewhere(), ["old", "new"])
        self.assertEqual(self.words("started"), ["a", "b"])

    def test_draining_costs_no_retry_however_often(self):
        self.towline("submit", "--group", "g", "sh", "-c", HOLD)
        for count in range(1, 6):  # More often than a task may lose its worker.
            worker = self.worker("old", "--grace", "10ms")
            self.await_started(count)
            worker.terminate()
            self.finish(worker)
        self.assertEqual(self.finish_elsewhere(), ["new"])

    def test_second_signal_stops_at_once(self):
        worker = self.hold_two_tasks("--grace", "1h")
        self.drain(worker)
        # Signals that come together count as one.
        self.until(lambda: worker.terminate() or "stopping" in worker.err, worker)
        self.until(lambda: worker.poll() is not None, worker)
        self.assertEqual(self.finish_elsewhere(), ["new", "new"])

    def test_tasks_of_a_killed_worker_run_elsewhere(self):
        self.hold_two_tasks("--adoption-grace", "100ms").destroy()
        self.assertEqual(self.finish_elsewhere(), ["new", "new"])

    def test_tasks_of_a_frozen_worker_run_elsewhere(self):
        self.hold_two_tasks("--adoption-grace", "100ms").send_signal(signal.SIGSTOP)
        self.assertEqual(self.finish_elsewhere(), ["new", "new"])

    def test_status_says_that_the_worker_of_a_running_task_is_away(self):
        worker = self.worker("old", "--adoption-grace", "1h")
        self.towline("submit", "sh", "-c", HOLD)
        self.await_started(1)
        self.assertRegex(self.towline("status", "default").out, r"\n0 .* old  ")
        worker.destroy()
        self.until(lambda: "old (disconnected)" in self.towline("status", "default").out)

    def test_at_most_once_fails_instead(self):
        worker = self.worker("old", "--adoption-grace", "100ms")
        self.towline("submit", "--at-most-once", "sh", "-c", HOLD)
        self.await_started(1)
        worker.destroy()
        self.worker("new")
        (task,) = self.towline("wait", "default", "--json", status=1).objects
        self.assertEqual((task["reason"], len(self.words("started"))), ("worker_lost", 1))

    def test_a_task_that_kills_its_worker_fails_alone(self):
        script = 'if [ "$0" = 3 ]; then kill -9 "$WORKER"; sleep 600; fi; sleep 0.05'
        process = self.start("map", "--json", "sh", "-c", script, stdin=lines(range(8)))
        start = f"WORKER=$$ exec towline worker --exec --slots 4 --name w --address {self.address}"
        for _ in range(20):
            worker = self.spawn(["sh", "-c", start])
            self.until(lambda w=worker: w.poll() is not None or process.poll() is not None, process)
            if process.poll() is not None:
                break
        failures = [task for task in self.finish(process, 1).objects if not task["ok"]]
        self.assertEqual([(t["item"], t["reason"]) for t in failures], [("3", "worker_lost")])


class NoProcessOutlives(Faults):
    def start_family(self, *flags):
        """Runs a command that ignores SIGTERM, with a child in a session of its own."""
        worker = self.worker("w")
        script = "trap '' TERM; setsid sleep 600 & echo $$ $! >> started; wait"
        self.towline("submit", *flags, "sh", "-c", script)
        self.await_started(2)
        return worker

    def await_their_end(self):
        self.until(lambda: not any(map(is_alive, self.words("started"))))

    def test_cancel(self):
        self.start_family()
        self.towline("cancel", "default")
        self.await_their_end()

    def test_time_out(self):
        self.start_family("--timeout", "1s")
        self.await_their_end()
        (task,) = self.towline("wait", "default", "--json", status=1).objects
        self.assertEqual(task["reason"], "timed_out")

    def test_death_of_the_worker(self):
        self.start_family().send_signal(signal.SIGKILL)
        self.await_their_end()


class BrokenWorker(Faults):
    def test_it_is_paused_while_another_runs_the_same_group(self):
        self.worker("sound", slots=1)
        script = f'[ -z "$BROKEN" ] || exit 9; [ "$0" = 0 ] || {{ {HOLD}; }}'
        self.towline("map", "--detach", "--group", "g", "sh", "-c", script, stdin=lines(range(500)))
        self.await_started(1)
        self.start("worker", "--exec", "--name", "broken", "--slots", 1, env={"BROKEN": "1"})
        self.until(lambda: self.workers().get("broken", {}).get("state") == "paused")
        self.assertLess(self.group("g")["failed"], 50)

    def test_inputs_that_fail_anywhere_pause_nobody(self):
        self.worker("w")
        run = self.start("map", "--group", "g", "false", stdin=lines(range(100)))
        states = set()
        self.until(lambda: states.add(self.workers()["w"]["state"]) or run.poll() is not None)
        self.assertEqual((states, self.group("g")["failed"]), ({"active"}, 100))
