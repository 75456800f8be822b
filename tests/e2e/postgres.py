"""A PostgreSQL server on loopback, in a private folder.

As a program it prints the server's URL, and stops it when nobody reads its stdout any more. An
argument is the folder in which it makes its own.
"""

import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PASSWORD = "open-sesame"


def programs():
    """The folder of the server's programs, which Debian keeps off the PATH."""
    if initdb := shutil.which("initdb"):
        return Path(initdb).resolve().parent
    if folders := sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")):
        return folders[-1].parent
    raise RuntimeError("PostgreSQL is not installed; `make test` installs it")


class Postgres:
    def __init__(self, parent_folder="/tmp"):
        self.parent_folder = parent_folder

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(dir=self.parent_folder)).absolute()
        # It refuses to run as root.
        self.user = "nobody" if os.geteuid() == 0 else None
        if self.user:
            shutil.chown(self.folder, self.user)
        # Bound, so that the port stays ours while the server restarts.
        self.holder = socket.socket()
        self.holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.holder.bind(("127.0.0.1", 0))
        self.port = self.holder.getsockname()[1]
        self.url = f"postgresql://towline:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        password = self.folder / "password"
        password.write_text(PASSWORD)
        password.chmod(0o644)
        initdb = ["initdb", "--no-sync", "--no-locale", "-U", "towline", "-A", "md5"]
        if self.spawn(*initdb, "--pwfile", password, "data").wait() != 0:
            raise RuntimeError(self.log())
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self.holder.close()
        shutil.rmtree(self.folder)

    def spawn(self, program, *arguments):
        with open(self.folder / "log", "ab") as log:
            argv = [programs() / program, *arguments]
            return subprocess.Popen(
                argv, cwd=self.folder, user=self.user, env={}, stdout=log, stderr=log
            )

    def log(self):
        return (self.folder / "log").read_text()

    def start(self):
        listen = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self.server = self.spawn("postgres", "-D", "data", *listen)
        while self.spawn("pg_isready", "-q", *listen[:4], "-U", "towline").wait() != 0:
            if self.server.poll() is not None:
                raise RuntimeError(self.log())
            time.sleep(0.02)

    def stop(self):
        """Stops it as a crash would, so that the next start has to recover."""
        self.server.send_signal(signal.SIGQUIT)
        self.server.wait()

    def sql(self, statement):
        argv = [programs() / "psql", "-XAtq", "-v", "ON_ERROR_STOP=1", "-c", statement, self.url]
        return subprocess.check_output(argv, text=True).strip()

    def new_schema(self):
        """Returns the URL of a store that is empty."""
        name = f"test{time.monotonic_ns()}"
        self.sql(f"CREATE SCHEMA {name}")
        return f"{self.url}?options=-csearch_path%3D{name}"


if __name__ == "__main__":
    with Postgres(*sys.argv[1:]) as postgres:
        print(postgres.url, flush=True)
        watcher = select.poll()
        watcher.register(sys.stdout, 0)
        watcher.poll()
