"""A signal to a worker and to all its processes costs the running tasks nothing."""

import itertools
import signal

from fixture import TowlineTest, lines
from process_tree import VICTIMS, send, shut_down

SIGNALS = signal.SIGTERM, signal.SIGHUP, signal.SIGINT
WHOLE = "first second"

# Runs the script whose number is the item.
VICTIM = "exec sh victim{}"
ITEMS = lines(range(len(VICTIMS)))


class Shutdown(TowlineTest):
    def setUp(self):
        super().setUp()
        for number, script in enumerate(VICTIMS.values()):
            (self.home / f"victim{number}").write_text(f"{script}; [ ! -e go ] || echo")

    def shut_down_in_every_way(self, start, status):
        """Each process that `start` returns must start all VICTIMS once more."""
        for number, root_first in itertools.product(SIGNALS, [True, False]):
            count = len(self.words("started")) + len(VICTIMS)
            process = start()
            self.until(lambda n=count: len(self.words("started")) == n, process)
            shut_down(self, process, number, root_first=root_first)
            self.assertEqual(self.finish(process, status(number)).out, "")
        self.go()

    def local(self, *arguments, **options):
        flags = ["--data", "state", "-j", len(VICTIMS)]
        return self.spawn(["towline", *arguments[:-1], *flags, *arguments[-1]], **options)

    def check_resumes(self, start):
        self.shut_down_in_every_way(start, lambda number: 128 + number)
        self.assertEqual(self.finish(start()).out, lines([WHOLE] * len(VICTIMS)))

    def test_map_runs_the_tasks_again(self):
        self.check_resumes(lambda: self.local("map", ["--shell", VICTIM], stdin=ITEMS))

    def test_wait_runs_the_tasks_again(self):
        first = self.local("map", ["--shell", VICTIM], stdin=ITEMS)
        self.await_started(len(VICTIMS))
        first.terminate()
        self.finish(first, 143)
        self.check_resumes(lambda: self.local("wait", ["default"]))

    def test_a_pipeline_runs_the_items_again(self):
        spec = f'stages {{ name: "a" shell: "{VICTIM}" parallelism: {len(VICTIMS)} }}'
        (self.home / "spec").write_text(spec)
        self.check_resumes(lambda: self.local("pipeline", "run", ["spec"], stdin=ITEMS))

    def submit(self, *flags, items=ITEMS):
        self.serve()
        self.towline("map", "--detach", "--group", "g", *flags, "--shell", VICTIM, stdin=items)

    def start_worker(self):
        return self.start("worker", "--exec", "--slots", len(VICTIMS))

    def test_a_worker_gives_the_tasks_back(self):
        self.submit()
        self.shut_down_in_every_way(self.start_worker, lambda _: 0)
        self.start_worker()
        self.assertEqual(self.towline("wait", "g").out, lines([WHOLE] * len(VICTIMS)))

    def test_an_at_most_once_task_fails_and_does_not_start_again(self):
        self.submit("--at-most-once")
        worker = self.start_worker()
        self.await_started(len(VICTIMS))
        shut_down(self, worker, signal.SIGTERM, root_first=False)
        self.finish(worker)
        results = self.towline("wait", "g", "--json", status=1).objects
        self.assertEqual([each.get("reason") for each in results], ["worker_lost"] * len(VICTIMS))
        self.assertEqual(len(self.words("started")), len(VICTIMS))

    def test_a_command_that_alone_is_killed_fails(self):
        self.submit(items="0\n")
        self.start_worker()
        self.await_started(1)
        send(map(int, self.words("started")), signal.SIGTERM)
        self.towline("wait", "g", status=1, says="signal 15")

    def test_a_drain_keeps_successes_and_failures(self):
        (self.home / "victim1").write_text(f"{VICTIMS['dies']}; exit 1")
        self.submit(items="0\n1\n")
        worker = self.start_worker()
        self.await_started(2)
        worker.terminate()
        self.until(lambda: "draining" in worker.err)
        self.go()
        self.finish(worker)
        results = self.towline("wait", "g", "--json", status=1).objects
        self.assertEqual([result["exit_code"] for result in results], [0, 1])
