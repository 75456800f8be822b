"""The token that a client finds by itself leaves the machine only under TLS."""

import dataclasses
import subprocess
import sys
import unittest
from pathlib import Path

from fixture import TOWLINE
from support import PythonTest

from towline._net.endpoint import Endpoint
from towline._net.route import Route

# A network that has no interface but loopback, where this address is.
ELSEWHERE = "192.0.2.1"
SET_UP = f'ip link set lo up && ip address add {ELSEWHERE} dev lo && exec "$@"'
IN_OWN_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c", SET_UP, "sh"]


def can_have_own_network():
    return subprocess.run(["env", *IN_OWN_NETWORK, "true"], check=False).returncode == 0


class DecisionTest(PythonTest):
    def test_where_it_goes(self):
        path = self.home / ".config/towline/token"
        path.parent.mkdir(parents=True)
        path.write_text("secret")
        found = Route.load(Endpoint.resolve())
        named = Route.load(Endpoint.resolve(token_file=path))
        secure = dataclasses.replace(found, roots_source="the CA file")
        bearer = ("authorization", "Bearer secret")
        for here in [
            "127.0.0.1:1",
            "127.8.9.1:1",
            "[::1]:1",
            "localhost:1",
            "0.0.0.0:1",
            "unix:/s",
        ]:
            self.assertIn(bearer, found.metadata(here))
        for away in ["192.0.2.1:1", "[2001:db8::1]:1", "head:1", "127.0.0.1.example:1"]:
            self.assertNotIn(bearer, found.metadata(away))
            self.assertIn(bearer, named.metadata(away))
            self.assertIn(bearer, secure.metadata(away))


@unittest.skipUnless(can_have_own_network(), "needs unshare, ip and user namespaces")
class OtherMachineTest(PythonTest):
    def start_coordinator(self, *flags):
        argv = [TOWLINE, "serve", "--listen", "0.0.0.0:7420", "--data", "data", "--plaintext"]
        path = {"PATH": f"{self.env['PATH']}:/usr/sbin:/sbin"}
        self.server = self.spawn([*IN_OWN_NETWORK, *argv, *flags], env=path)
        self.until(lambda: "listening" in self.server.out, self.server)

    def connect(self, address, status=0, says="", **env):
        """With the command line, and with Python."""
        enter = [
            "nsenter",
            "--target",
            self.server.pid,
            "--user",
            "--net",
            "--preserve-credentials",
        ]
        env["TOWLINE_ADDRESS"] = address
        self.finish(self.spawn([*enter, TOWLINE, "workers"], env=env), 3 * status, says)
        python = [sys.executable, "-c", "import towline; towline.Client()"]
        self.finish(self.spawn([*enter, *python], env=env), status, says)

    def test_it_is_withheld_unless_it_is_named(self):
        self.start_coordinator()
        path = str(Path(self.home, ".config/towline/token"))
        says = f"the one in {path} leaves this machine only under TLS"
        self.connect("127.0.0.1:7420")
        self.connect(f"{ELSEWHERE}:7420", status=1, says=says)
        self.connect(f"127.0.0.1:1,{ELSEWHERE}:7420", status=1, says=says)
        self.connect(f"{ELSEWHERE}:1,127.0.0.1:7420")
        self.connect(f"{ELSEWHERE}:7420", TOWLINE_TOKEN_FILE=path)

    def test_a_coordinator_without_tokens_needs_none(self):
        path = self.home / ".config/towline/token"
        path.parent.mkdir(parents=True)
        path.write_text("secret")
        self.start_coordinator("--no-auth")
        self.connect(f"{ELSEWHERE}:7420")
