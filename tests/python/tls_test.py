"""TLS and join files. Each setting is tried in the command line, which is C++, and in Python."""

import contextlib
import os
import shutil
import socket
import stat
import sys
from unittest import mock

from postgres import Postgres
from secured import SecuredTest, flags_of

import towline
from towline import errors


class BothTest(SecuredTest):
    def connects(self, env=None, **options):
        self.command("workers", *flags_of(options), env=env)
        with mock.patch.dict(os.environ, env or {}):
            towline.Client(**options).close()

    def fails(self, words, status=3, **options):
        """The command's only line, and Python's error, name the cause. Returns both."""
        run = self.command("workers", *flags_of(options), status=status)
        self.assertRegex(run.err, rf"\Atowline: .*({words}).*\n\Z")
        kind = errors.UnauthenticatedError if status == 3 else errors.InvalidArgumentError
        with self.assertRaisesRegex(kind, words) as caught:
            towline.Client(**options)
        return run.err + str(caught.exception)


class JoinFileTest(BothTest):
    def test_a_join_file_is_all_that_another_machine_needs(self):
        # The workers are first, as in a Compose file.
        shared = self.home / "shared/worker.join"
        stranger = {"HOME": str(self.home / "elsewhere")}
        worker = self.launch("worker", "--exec", "--join", shared, env=stranger)
        host = self.python_worker("--pickle", env=stranger | {"TOWLINE_JOIN": str(shared)})
        for process in worker, host:
            self.await_log(process, "shared/worker.join")
        server = self.serve("--tls-auto", "--worker-join", shared)
        self.assertIn(str(self.join("admin")), server.err)
        for path in [shared, *self.credentials.iterdir()]:
            self.assertEqual(stat.S_IMODE(path.stat().st_mode), 0o600, path)

        env = stranger | {"TOWLINE_JOIN": str(self.join("client"))}
        run = self.command("map", "echo", stdin="a\nb\n", env=env, says="$TOWLINE_JOIN")
        self.assertEqual(run.out, "a\nb\n")
        with towline.Executor(join=self.join("client")) as pool:
            self.assertEqual(pool.submit(len, bytes(5 << 20)).result(), 5 << 20)
        # The default token is still an admin's.
        self.connects(address=self.address, tls_ca=self.credentials / "ca.pem")

    def test_old_join_files_outlast_a_restart_at_another_address(self):
        self.serve("--tls-auto", "--advertise", "head.invalid")
        old = shutil.copy(self.join("client"), self.home / "old.join")
        self.assertIn(self.address.replace("127.0.0.1", "address: head.invalid"), old.read_text())
        self.server.destroy()
        self.serve("--tls-auto", listen="127.0.0.2:0")
        self.assertIn("address: head.invalid:", self.join("client").read_text())
        self.connects(join=old, address=self.address)
        self.connects({"TOWLINE_JOIN": str(old), "TOWLINE_ADDRESS": self.address})
        # A tool that knows nothing of join files finds the advertised name.
        self.connects(address=self.address, tls_ca=old, tls_name="head.invalid")

    def test_the_flag_beats_the_variables_and_an_embedded_run_ignores_them(self):
        self.serve("--tls-auto")
        stale = {"TOWLINE_TOKEN": "old", "TOWLINE_TLS_CA": "gone", "TOWLINE_JOIN": "gone"}
        self.connects(stale | {"TOWLINE_ADDRESS": self.reserve_address()}, join=self.join("client"))
        run = self.command("map", "--data", "local", "--group", "g", "echo", stdin="a\n", env=stale)
        self.assertEqual(run.out, "a\n")
        with mock.patch.dict(os.environ, stale), towline.Executor(1) as pool:
            self.assertEqual(pool.submit(abs, -1).result(), 1)

    def test_the_nodes_of_a_team_get_the_way_in(self):
        self.serve("--tls-auto")
        node = "import os, towline; os.chdir('/'); towline.Client().close()"
        team = ["--team", "t", "--size", 1, "--join", "data/credentials/client.join"]
        self.command("run", *team, "--", sys.executable, "-c", node, env={"TOWLINE_TOKEN": "old"})

    def test_standbys_share_an_identity_that_was_made_beforehand(self):
        url = self.enterContext(Postgres()).new_schema()
        addresses = [self.reserve_address(), self.reserve_address()]
        self.command("credentials", "made", "--advertise", ",".join(addresses))
        self.command("serve", "--store", url, "--tls-auto", status=2, says="--credentials DIR")
        servers = []
        for address in addresses:
            folder = shutil.copytree(self.home / "made", self.home / address)
            before = {path: path.stat().st_ino for path in folder.iterdir()}
            flags = ["--listen", address, "--store", url, "--tls-auto", "--credentials", folder]
            servers.append(self.launch("serve", *flags, env={"HOME": "/proc"}))
            self.until(lambda: servers[-1].out, servers[-1])
            self.assertEqual({path: path.stat().st_ino for path in folder.iterdir()}, before)
        self.launch("worker", "--join", "made/worker.join")
        with towline.Client(join=self.home / "made/client.join") as client:
            self.assertEqual(client.launch("echo", b"first"), b"first")
            servers[0].terminate()
            self.finish(servers[0])
            self.assertEqual(client.launch("echo", b"second"), b"second")

    def test_the_default_address_is_this_machine(self):
        self.command("credentials", self.credentials)
        self.assertIn(f"address: {socket.gethostname()}:7420\n", self.join("worker").read_text())

    def test_a_join_file_reads_as_editors_save_it(self):
        self.serve("--tls-auto")
        text, copy = self.join("client").read_text(), self.home / "copy"
        for data in [
            text.replace("\n", "\r\n").encode("utf-8-sig"),
            text.encode("utf-16"),
            text.replace("\n", " \n\n    ").rstrip().encode(),
        ]:
            copy.write_bytes(data)
            self.connects(join=copy)

    def test_a_damaged_join_file_is_refused_and_not_quoted(self):
        self.command("credentials", self.credentials, "--advertise", self.address)
        text, copy, token = (
            self.join("client").read_text(),
            self.home / "copy",
            self.token("client"),
        )
        for damaged, words in [
            (text.partition("-----BEGIN")[0], "cut short"),
            (text[:-100], "cut short"),
            (token, "line 1: expected"),
            (text.replace("token: ", "token: two "), "must hold one token"),
            (text.replace("\ntoken", " token"), "must be HOST:PORT"),
            (text.replace("address", "#"), "has no address"),
        ]:
            copy.write_text(damaged)
            self.assertNotIn(token, self.fails(words, status=2, join=copy))
        self.assertNotIn(token, self.fails("not its content", status=2, join=text))


class CertificateTest(BothTest):
    def setUp(self):
        super().setUp()
        self.ca = self.authority("ca")
        self.own = self.leaf("head", by="ca")

    def test_each_mistake_of_a_client_is_named(self):
        server = self.serve(*flags_of(self.own))
        at = {"address": self.address}
        self.connects(**at, tls_ca=self.ca)
        self.connects({"SSL_CERT_FILE": str(self.ca)}, **at, tls_ca="system")
        self.fails("it speaks TLS", **at)
        other = self.authority("other")
        self.fails("not signed by an authority in the CA file .*other.pem", **at, tls_ca=other)
        self.fails("not for the name `tail`", **at, tls_ca=self.ca, tls_name="tail")
        self.fails("has no certificate", status=2, **at, tls_ca=self.own["tls_key"])
        self.assertEqual(server.err.count("TLS connection failed"), 1)

    def test_a_plaintext_coordinator_is_named_even_beside_one_that_is_down(self):
        self.serve()
        self.fails("it does not speak TLS", address=self.address, tls_ca=self.ca)
        both = {"address": f"{self.address},{self.reserve_address()}", "tls_ca": self.ca}
        self.command("workers", *flags_of(both), status=3, says="does not speak TLS")
        with self.assertRaisesRegex(errors.UnavailableError, "does not speak TLS"):
            towline.Client(**both)

    def test_a_silent_address_is_given_up_without_a_second_handshake(self):
        self.serve(*flags_of(self.own))
        silent = [self.enterContext(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        first, second = (f"127.0.0.1:{each.getsockname()[1]}" for each in silent)
        command = self.launch("workers", "--address", first, "--tls-ca", self.ca)
        with mock.patch("towline._net.handshake.explain") as explain:
            towline.Client(address=f"{second},{self.address}", tls_ca=self.ca).close()
        explain.assert_not_called()

        # Connections cannot be counted, since newer gRPC makes a second one by itself. So those
        # after the first get plaintext, which a look at the handshake would report.
        self.enterContext(silent[0].accept()[0])
        silent[0].setblocking(False)

        def has_ended():
            with contextlib.suppress(BlockingIOError, ConnectionError):
                self.enterContext(silent[0].accept()[0]).sendall(b"plaintext")
            return command.poll() is not None

        self.until(has_ended, command)
        self.finish(command, 3, says=f"no coordinator at {first}")

    def test_an_expired_authority_is_named(self):
        old = self.authority("old", days=-1)
        self.serve(*flags_of(self.leaf("heir", by="old")))
        self.fails("has expired", address=self.address, tls_ca=old)

    def test_workers_say_why_and_connect_once_the_file_is_mended(self):
        self.serve(*flags_of(self.own))
        trust = self.authority("other")
        flags = flags_of({"address": self.address, "tls_ca": trust})
        workers = [self.launch("worker", *flags), self.python_worker("worker_handlers", *flags)]
        for worker in workers:
            self.await_log(worker, "not signed by an authority")
        shutil.copy(self.ca, trust)
        self.command("workers", "--wait", 2, *flags)

    def test_mutual_tls(self):
        self.serve("--tls-auto", "--tls-client-ca", self.ca)
        join = {"join": self.join("client")}
        member = self.leaf("member", by="ca")
        for path in member.values():
            path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
        self.connects(**join, **member)
        variables = {f"TOWLINE_{name.upper()}": str(path) for name, path in member.items()}
        self.connects(variables, **join)
        self.fails("wants a client certificate", **join)
        self.authority("other")
        stranger = self.leaf("stranger", by="other")
        self.fails("refuses the client certificate", **join, **stranger)
        self.fails("does not match", status=2, **join, **member | {"tls_key": stranger["tls_key"]})
        (self.home / "wrong").write_text("wrong")
        self.fails("the token is wrong", **join, **member, token_file=self.home / "wrong")

    def test_a_renewed_certificate_needs_no_restart(self):
        server = self.serve(*flags_of(self.own))
        client = self.enterContext(towline.Client(self.address, tls_ca=self.ca, patience=0))
        root = self.authority("root")
        chain = self.authority("middle", by="root").read_text()
        fresh = self.leaf("fresh", by="middle", days=2)
        text = fresh["tls_cert"].read_text() + chain
        self.own["tls_cert"].write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
        self.await_log(server, "keeping the last good certificate and key")
        self.connects(address=self.address, tls_ca=self.ca)
        shutil.copy(fresh["tls_key"], self.own["tls_key"])
        self.await_log(server, "is valid only until")
        self.connects(address=self.address, tls_ca=root)
        self.fails("not signed", address=self.address, tls_ca=self.ca)
        self.assertEqual(client.list_workers(), [])

    def test_each_mistake_of_an_operator_is_named(self):
        own, expired = flags_of(self.own), self.leaf("expired", by="ca", days=-1)
        self.openssl("pkey", "-in", "head.key", "-aes128", "-passout", "pass:x", "-out", "locked")
        for flags, words in [
            (flags_of(expired), "expired.pem expired on"),
            ([*own, "--tls-key", "ca.key"], "the key ca.key does not match"),
            ([*own, "--tls-key", "locked"], "has a passphrase"),
            ([*own, "--tls-client-ca", "ca.key"], "has no certificate"),
            (own[:2], "both --tls-cert and --tls-key"),
            ([*own, "--tls-auto"], "not both"),
            ([*own, "--plaintext"], "not both"),
            ([*own, "--listen", "unix:socket"], "takes no TLS"),
            (["--tls-client-ca", "ca.pem"], "needs --tls-auto"),
            (["--advertise", "head"], "need --tls-auto"),
            (["--tls-auto", "--advertise", "0.0.0.0"], "cannot advertise"),
        ]:
            self.command("serve", "--listen", self.address, *flags, status=2, says=words)
