"""Tokens change under a running coordinator, and show up nowhere."""

import os
import shutil
from pathlib import Path

from fixture import HOLD
from secured import SecuredTest

import towline
from towline import errors

FIRST, SECOND, THIRD = (letter * 8 + "0123456789abcdef" * 2 for letter in "xyz")
SECRETS = ["TOKEN", "TOKEN_FILE", "JOIN", "STORE", "TLS_CERT", "TLS_KEY"]


class ReloadTest(SecuredTest):
    def setUp(self):
        super().setUp()
        self.tokens = self.home / "tokens"

    def rewrite(self, path, text, says="reloaded"):
        count = self.server.err.count(says)
        path.write_text(text)
        self.await_log(self.server, says, count + 1)

    def client(self, token):
        return self.enterContext(towline.Client(self.address, token=token))

    def test_a_revoked_or_demoted_token_loses_its_streams(self):
        self.tokens.write_text(f"client {FIRST}\nworker {SECOND}\nclient {THIRD}\n")
        self.serve("--role-tokens", self.tokens)
        worker = self.start("worker", "--name", "w", env={"TOWLINE_TOKEN": SECOND})
        listener = self.start("listen", "--from-start", "news", env={"TOWLINE_TOKEN": FIRST})
        demoted = self.client(THIRD)
        demoted.publish("news", demoted.launch("echo", b"old"))
        self.until(lambda: listener.out, listener)

        self.rewrite(self.tokens, f"read-only {THIRD}\n")
        self.finish(listener, 3, "the token is wrong")
        self.await_log(worker, "the token is wrong")
        self.assertNotEqual(self.workers().get("w", {}).get("state"), "active")
        with self.assertRaises(errors.PermissionDeniedError):
            demoted.launch("echo")
        for process in self.server, worker, listener:
            self.assertNotIn("0123456789abcdef", process.err)

    def test_a_rotation_fails_no_call_and_repeats_no_task(self):
        self.serve("--tls-auto")
        copies = {role: shutil.copy(self.join(role), self.home) for role in ("worker", "client")}
        self.launch("worker", "--exec", "--join", copies["worker"])
        job = self.launch("map", "--join", copies["client"], "sh", "-c", HOLD, stdin="a\n")
        client = self.enterContext(towline.Client(join=copies["client"]))
        self.await_started(1)

        tokens, fresh = self.credentials / "tokens", f"worker {FIRST}\nclient {SECOND}\n"
        self.rewrite(tokens, tokens.read_text() + fresh)
        self.until(lambda: (self.token("worker"), self.token("client")) == (FIRST, SECOND))
        for role, copy in copies.items():
            shutil.copy(self.join(role), copy)
        self.rewrite(tokens, fresh)
        self.until(lambda: not self.join("read-only").exists())
        self.go()
        self.finish(job)
        self.assertEqual(client.launch("echo", b"on"), b"on")
        self.assertEqual(self.words("started"), ["a"])

    def test_a_broken_file_keeps_the_last_good_tokens(self):
        good = f"\ufeff# Ours.\r\nClient\t{FIRST}  # Nightly.\r\n\r\nclient {SECOND}"
        self.tokens.write_text(good)
        self.serve("--role-tokens", self.tokens)
        for text, words in [
            ("", "has no line of `ROLE TOKEN`"),
            (f"client {FIRST[:20]}", "ends in the middle of a token"),
            (f"client {FIRST}\n{SECOND} client\n", "line 2: expected `ROLE TOKEN`"),
        ]:
            self.rewrite(self.tokens, text, says=words)
            self.client(SECOND)
        self.tokens.unlink()
        self.await_log(self.server, "cannot open")
        self.client(FIRST)
        self.assertNotIn("0123456789", self.server.err)

    def test_a_bad_file_stops_the_start(self):
        for text, words in [
            ("client short\n", "line 1: a token needs at least 16 characters"),
            (f"client {FIRST}\nadmin {FIRST}\n", "line 2: an earlier line has the same token"),
            ("".join(f"client {FIRST}{n}\n" for n in range(1001)), "more than 1000 tokens"),
        ]:
            self.tokens.write_text(text)
            flags = ["--listen", self.address, "--role-tokens", self.tokens]
            self.command("serve", *flags, status=2, says=words)

    def test_the_single_token_can_be_replaced(self):
        self.serve()
        path = self.home / ".config/towline/token"
        old, local = path.read_text(), self.client(None)
        self.rewrite(path, "", says="keeping the last good token file")
        self.client(old)
        self.rewrite(path, FIRST)
        self.assertEqual(local.list_groups(), [])
        with self.assertRaisesRegex(errors.UnauthenticatedError, "the token is wrong"):
            self.client(old)


class SecrecyTest(SecuredTest):
    def test_no_task_inherits_a_credential_and_no_command_line_has_one(self):
        self.serve("--tls-auto", "--tls-client-ca", self.authority("ca"))
        member, token = self.leaf("member", by="ca"), self.token("worker")
        env = {
            "TOWLINE_JOIN": str(self.join("read-only")),
            "TOWLINE_TOKEN": token,
            "TOWLINE_TOKEN_FILE": "",
            "TOWLINE_STORE": "postgresql://towline:password@127.0.0.1/towline",
            "TOWLINE_TLS_CERT": str(member["tls_cert"]),
            "TOWLINE_TLS_KEY": str(member["tls_key"]),
            "HARMLESS": "yes",
        }
        (self.home / "spy.py").write_text(
            "import os, towline\n"
            "at_start = open('/proc/self/environ').read()\n"
            "towline.handler('env')(lambda: dict(os.environ, AT_START=at_start))\n"
        )
        self.launch("worker", "--exec", env=env)
        supervisor = self.python_worker("spy.py", "--pickle", env=env)
        client_env = env | {"TOWLINE_TOKEN": self.token("client")}
        printed = self.command("map", "--", "sh", "-c", "env", stdin="a\n", env=client_env).out
        seen = [dict(line.split("=", 1) for line in printed.splitlines())]
        with towline.Client(join=self.join("client"), **member) as client:
            seen.append(client.launch("env", returns=dict))
        with towline.Executor(join=self.join("client"), **member) as pool:
            seen.append(pool.submit(lambda: dict(os.environ)).result())
        for environment in seen:
            self.assertEqual(environment["HARMLESS"], "yes")
            self.assertEqual([name for name in SECRETS if f"TOWLINE_{name}" in environment], [])
            self.assertNotIn(token, str(environment))

        threads = Path(f"/proc/{supervisor.pid}/task")
        children = [pid for path in threads.glob("*/children") for pid in path.read_text().split()]
        self.assertEqual(len(children), 2)
        for pid in children:
            self.assertNotIn(token, Path(f"/proc/{pid}/cmdline").read_text())
