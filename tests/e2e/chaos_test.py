"""A Map of 100,000 tasks, while processes are killed and frozen and connections are cut.

A seed picks the faults and their places in the Map: --test_env=CHAOS_SEED=N tries another.
"""

import os
import queue
import random
import signal
import subprocess
import threading
import time

from fixture import TIMEOUT_SECONDS, TowlineTest, lines
from proxy import Proxy

TASKS = 100_000
SEED = int(os.environ.get("CHAOS_SEED", "1"))
ITEMS = [f"item-{index}" for index in range(TASKS)]


class Chaos(TowlineTest):
    def setUp(self):
        super().setUp()
        self.random = random.Random(f"{SEED} {self.id()}")
        self.serve()
        port = int(self.address.split(":")[1])
        self.client_proxy, self.worker_proxy = Proxy(port), Proxy(port)
        self.addCleanup(self.client_proxy.close)
        self.addCleanup(self.worker_proxy.close)
        self.pool = {name: self.start_worker(name) for name in ["a", "b", "c"]}
        self.towline("workers", "--wait", len(self.pool))

    def start_worker(self, name):
        flags = ["--address", self.worker_proxy.address, "--name", name, "--slots", 2]
        return self.start("worker", *flags, local=True)

    def freeze(self, process):
        process.send_signal(signal.SIGSTOP)
        time.sleep(self.random.uniform(0.05, 0.3))  # The length of the fault.
        process.send_signal(signal.SIGCONT)

    def kill_worker(self):
        name = self.random.choice(list(self.pool))
        self.assertIsNone(self.pool[name].poll(), self.pool[name].err)
        self.pool[name].destroy()
        self.pool[name] = self.start_worker(name)

    def kill_coordinator(self):
        self.assertIsNone(self.server.poll(), self.server.err)
        self.restart()

    def schedule(self):
        faults = 3 * [
            self.kill_worker,
            self.kill_coordinator,
            lambda: self.freeze(self.random.choice(list(self.pool.values()))),
            lambda: self.freeze(self.server),
            self.client_proxy.cut,
            self.worker_proxy.cut,
        ]
        self.random.shuffle(faults)
        return faults

    def map_through_faults(self, *flags):
        """Feeds the Map a stretch for each fault, which strikes once that stretch is under way."""
        flags = ["--address", self.client_proxy.address, "--handler", "echo", *flags]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = self.start("map", *flags, local=True, **pipes)
        stretches = queue.SimpleQueue()

        def feed():
            with process.stdin:
                for stretch in iter(stretches.get, None):
                    process.stdin.write(lines(stretch).encode())
                    process.stdin.flush()

        threading.Thread(target=feed, daemon=True).start()
        results = []

        def read_up_to(count):
            watchdog = threading.Timer(TIMEOUT_SECONDS, process.kill)
            watchdog.start()
            while len(results) < count and (line := process.stdout.readline()):
                results.append(line.decode().rstrip("\n"))
            watchdog.cancel()

        faults = self.schedule()
        size = -(-TASKS // len(faults))
        for start, fault in zip(range(0, TASKS, size), faults, strict=True):
            # The second part is on its way to the coordinator and the workers as the fault strikes.
            middle = start + self.random.randrange(size // 4, size // 2)
            stretches.put(ITEMS[start:middle])
            read_up_to(start + 1)
            self.assertEqual(len(results), start + 1, f"seed {SEED}: {process.err}")
            stretches.put(ITEMS[middle : start + size])
            time.sleep(self.random.uniform(0, 0.005))
            fault()
        stretches.put(None)
        read_up_to(TASKS + 1)
        self.finish(process)
        return results

    def check(self, results):
        self.assertEqual(len(results), TASKS, f"seed {SEED}")
        wrong = [pair for pair in zip(results, ITEMS, strict=True) if pair[0] != pair[1]]
        self.assertEqual(wrong[:5], [], f"seed {SEED}")

    def test_unnamed_group(self):
        self.check(self.map_through_faults())

    def test_named_group(self):
        self.check(self.map_through_faults("--group", "g"))
        self.restart()
        group = self.group("g")
        self.assertEqual((group["total"], group["succeeded"]), (TASKS, TASKS))
        self.assertTrue(sorted(self.towline("wait", "g").out.split()) == sorted(ITEMS))
