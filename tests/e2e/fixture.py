"""Real Towline processes in a private folder, which all end with their test."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

TOWLINE = Path(os.environ.get("TOWLINE", "cli/towline")).absolute()
SANITIZED = b"__asan_init" in TOWLINE.read_bytes()

# Only a test that fails waits this long.
TIMEOUT_SECONDS = 60

# Shell text for tasks: note the start of item $0, and wait for the file `go`.
HOLD = 'echo "$0" >> started; until [ -e go ]; do sleep 0.02; done'


def lines(items):
    return "".join(f"{item}\n" for item in items)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Process(subprocess.Popen):
    """The leader of a new session. Unless told otherwise, it writes its output to files."""

    def __init__(self, argv, log, **options):
        self.log = log
        with open(f"{log}.out", "wb") as out, open(f"{log}.err", "wb") as err:
            options = {"stdout": out, "stderr": err, **options}
            super().__init__(argv, start_new_session=True, **options)

    def read(self, suffix):
        return Path(f"{self.log}.{suffix}").read_bytes().decode(errors="surrogateescape")

    @property
    def out(self):
        return self.read("out")

    @property
    def err(self):
        return self.read("err")

    @property
    def objects(self):
        return [json.loads(line) for line in self.out.splitlines()]

    def peak_mib(self):
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    def destroy(self):
        """Sends SIGKILL to its process group."""
        if self.returncode is None:
            os.killpg(self.pid, signal.SIGKILL)
            self.wait()
        for pipe in filter(None, [self.stdin, self.stdout]):
            with contextlib.suppress(BrokenPipeError):
                pipe.close()


class TowlineTest(unittest.TestCase):
    def setUp(self):
        # Not Bazel's folder, whose path is too long for a Unix socket.
        self.home = Path(self.enterContext(tempfile.TemporaryDirectory(dir="/tmp"))).resolve()
        self.logs = (self.home / f"log{number}" for number in itertools.count())
        (self.home / "tmp").mkdir()
        self.env = {
            "HOME": str(self.home),
            "TMPDIR": str(self.home / "tmp"),
            "PATH": f"{TOWLINE.parent}:/usr/bin:/bin",
        }
        self.address = self.reserve_address()

    def reserve_address(self):
        """Returns a free address that nobody else is given, even between two coordinators."""
        holder = self.enterContext(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{holder.getsockname()[1]}"

    def spawn(self, argv, stdin="", env=None, **options):
        """`stdin` is text, bytes, or what subprocess takes. `env` adds to the private one."""
        log = next(self.logs)
        if isinstance(stdin, str):
            stdin = stdin.encode(errors="surrogateescape")
        if isinstance(stdin, bytes):
            log.write_bytes(stdin)
            stdin = self.enterContext(log.open("rb"))
        options = {"cwd": self.home, "stdin": stdin, "env": self.env | (env or {}), **options}
        process = Process([str(word) for word in argv], log, **options)
        self.addCleanup(process.destroy)
        return process

    def start(self, subcommand, *arguments, local=False, **options):
        """Starts a subcommand for this test's coordinator, or with `local` for none."""
        address = [] if local else ["--address", self.address]
        return self.spawn([TOWLINE, subcommand, *address, *arguments], **options)

    def finish(self, process, status=0, says=""):
        """Waits for a process, and checks its exit status and a part of its stderr."""
        self.until(lambda: process.poll() is not None, process)
        self.assertEqual(process.returncode, status, f"{process.args}\n{process.err[-3000:]}")
        self.assertIn(says, process.err)
        return process

    def towline(self, *arguments, status=0, says="", **options):
        return self.finish(self.start(*arguments, **options), status, says)

    def until(self, condition, process=None):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (value := condition()):
            if time.monotonic() > deadline:
                self.fail(f"timed out: {process.args}\n{process.err}" if process else "timed out")
            time.sleep(0.003)
        return value

    def serve(self, *arguments, listen=None, **options):
        flags = ["--listen", listen or self.address, "--data", self.home / "data"]
        self.server = server = self.start("serve", *flags, *arguments, local=True, **options)
        self.until(lambda: server.out.endswith("\n") or server.poll() is not None, server)
        self.assertRegex(server.out, r"^listening on \S+\n$", server.err)
        self.address = server.out.split()[-1]
        return server

    def restart(self):
        """`kill -9` of the coordinator, and a new one in its place."""
        self.server.destroy()
        self.serve()

    def worker(self, name, *arguments, slots=2):
        worker = self.start("worker", "--exec", "--name", name, "--slots", slots, *arguments)
        self.until(lambda: self.workers().get(name, {}).get("state") == "active", worker)
        return worker

    def workers(self):
        return {worker["name"]: worker for worker in self.towline("workers", "--json").objects}

    def group(self, name):
        return self.towline("status", name, "--json").objects[0]

    def words(self, name):
        """The words in a file that tasks append to."""
        path = self.home / name
        return path.read_text().split() if path.exists() else []

    def await_started(self, count):
        self.until(lambda: len(self.words("started")) >= count)

    def go(self):
        (self.home / "go").touch()
