"""What the tests of containers share. run.sh has built the images."""

import base64
import http.client
import os
import re
import ssl
from pathlib import Path

from fixture import TOWLINE, TowlineTest, lines
from postgres import PASSWORD, Postgres

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
USER = 65532


def block(page, containing):
    """Returns the one shell example of a page of the manual that has this text."""
    blocks = re.findall(r"^```sh\n(.*?)^```$", (ROOT / "docs" / page).read_text(), re.M | re.S)
    [found] = (text for text in blocks if containing in text)
    return found


class ContainerTest(TowlineTest):
    def setUp(self):
        super().setUp()
        for name in ("CONTAINERS_CONF", "CONTAINERS_STORAGE_CONF", "DISABLE_HC_SYSTEMD"):
            self.env[name] = os.environ[name]
        self.env["PATH"] = f"{TOWLINE.parent}:{os.environ['PATH']}"

    def call(self, *argv, status=0, says="", **options):
        return self.finish(self.spawn(argv, **options), status, says).out.strip()

    def shell(self, script, **options):
        return self.call("bash", "-euo", "pipefail", "-c", script, **options)

    def podman(self, *arguments, **options):
        return self.call("podman", *arguments, **options)

    def container(self, *arguments):
        name = self.podman("run", "--detach", "--pull=never", *arguments)
        self.addCleanup(self.podman, "rm", "--force", "--volumes", "--time=0", name)
        return name

    def network(self):
        name = f"net-{self.home.name}"
        self.podman("network", "create", name)
        return name

    def database(self, port):
        """Starts PostgreSQL, and returns a URL that containers can reach."""
        postgres = self.enterContext(Postgres())
        listen = f"TCP-LISTEN:{port},bind=10.200.0.3,fork,reuseaddr,nodelay"
        self.spawn(["socat", listen, f"TCP:127.0.0.1:{postgres.port},nodelay"])
        return f"postgresql://towline:{PASSWORD}@10.200.0.3:{port}/postgres"

    def use(self, join, address):
        """Makes this test's subcommands go to that coordinator."""
        self.env["TOWLINE_JOIN"] = str(join)
        self.address = address

    def get(self, host, path, join=None):
        """Returns the status, or None, and the body. Like a kubelet, it trusts anybody."""
        context = ssl.create_default_context()
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        headers = {}
        if join:
            token = re.search(r"^token: (\S+)", join.read_text(), re.M)[1]
            headers["Authorization"] = "Basic " + base64.b64encode(f"me:{token}".encode()).decode()
        connection = http.client.HTTPSConnection(host, 7421, context=context, timeout=10)
        try:
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode()
        except OSError:
            return None, ""
        finally:
            connection.close()

    def hold(self, workers, items):
        """Starts a Map, and waits until all the workers are in a task that `release` ends."""
        task = 'touch /tmp/started; until [ -e /tmp/go ]; do sleep 0.2; done; echo "$0"'
        job = self.start("map", "--group=g", "--", "sh", "-c", task, stdin=lines(range(items)))
        for worker in workers:
            self.until((self.root_of(worker) / "tmp/started").exists, job)
        return job

    def release(self, workers):
        for worker in workers:
            (self.root_of(worker) / "tmp/go").touch()

    def root_of(self, container):
        return Path(f"/proc/{self.podman('inspect', '--format={{.State.Pid}}', container)}/root")
